"""Run folders with chosen contents, for what a tiny model would take too long to produce."""

import json

import msgspec
import tomli_w

from buffer.messages import Episode
from trainer.run_folder.episode_files import EpisodeWriter
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import FORMAT, Identity

STEP = {
    "time": 100.0,
    "reward_mean": 0.5,
    "grad_norm": 1.0,
    "staleness_max": 0,
    "step_seconds": 2.0,
    "wait_seconds": 1.0,
    "train_seconds": 1.0,
    "sampled_tokens": 10,
}


def run_folder(path, steps, config=None, evaluations=()):
    """`steps` maps each step to the metrics that it has beside `STEP`."""
    path.mkdir(parents=True)
    (path / "run.json").write_bytes(msgspec.json.encode(Identity(FORMAT, "id", {})))
    (path / "config.toml").write_text(tomli_w.dumps(config or {"run": {"name": path.name}}))
    lines = (STEP | {"step": step} | metrics for step, metrics in steps.items())
    (path / "metrics.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(lines))
    (path / "eval.jsonl").write_text("".join(json.dumps(line) + "\n" for line in evaluations))
    return path


def episode(reward, task="sums", reply="4", **changes):
    fields = {
        "step": 1,
        "prompt_id": "0",
        "task": task,
        "messages": [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": reply}],
        "reward": reward,
        "rewards": {"correct": reward},
        "turn_rewards": [reward],
        "metrics": {},
        "finish": "done",
    }
    return Episode(**fields | changes)


def keep(path, steps, evaluation=False):
    """Stores each step's episodes as the trainer does."""
    folder = RunFolder(path)
    with folder.owned(60):
        writer = EpisodeWriter(folder, 10**8, 1000)
        for step, episodes in steps.items():
            stamped = [msgspec.structs.replace(one, step=step) for one in episodes]
            writer.write(step, stamped, evaluation=evaluation)
