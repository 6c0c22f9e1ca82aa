"""The names of everything in a run folder. docs/run-folder.md says what each holds."""

import os
from pathlib import Path

IDENTITY = "run.json"
CONFIG = "config.toml"
PRIVATE = "private.toml"

METRICS = "metrics.jsonl"
LEDGER = "ledger.jsonl"
SAMPLES = "samples.jsonl"
EVAL = "eval.jsonl"
EPISODES = "episodes"
AUDIT = "audit"
REPORT = "report.html"

CHECKPOINTS = "checkpoints"
FINAL = "final"
BEST = "best"
VERSIONS = "weights"

REDIS = "redis"
REDIS_URL_FILE = "redis.url"
LOGS = "logs"
NODES = "nodes"  # under Slurm, a folder with the logs of each node of engines

# A run replaces or deletes these. So a folder that has one of them, and no run.json, cannot become a run folder.
REPLACED_BY_A_RUN = (
    *(CONFIG, PRIVATE, REPORT, METRICS, LEDGER, SAMPLES, EVAL),
    *(FINAL, BEST, AUDIT, VERSIONS, CHECKPOINTS, EPISODES, REDIS),
)


def holds_evaluation(run_dir: Path) -> bool:
    """Whether `python -m trainer.evaluate` wrote this folder, which then has no training steps."""
    return os.path.exists(run_dir / EVAL) and not os.path.exists(run_dir / METRICS)
