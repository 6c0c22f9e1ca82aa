"""`run.json`: which run a folder holds, and the settings that a resume must not change."""

import hashlib
import logging
import secrets
import tomllib
from pathlib import Path

import msgspec
from msgspec import Struct

from buffer.errors import ConfigError
from rollout.settings import Dtype
from trainer.config.parse import value_of
from trainer.settings import Config

log = logging.getLogger(__name__)

FORMAT = 2
"""Version of the run folder's layout and of every file in it."""

FILE, CONFIG, FINAL, REPORT, AUDIT = "run.json", "config.toml", "final", "report.html", "audit"
METRICS, LEDGER, SAMPLES, EVAL = "metrics.jsonl", "ledger.jsonl", "samples.jsonl", "eval.jsonl"
_OURS = (CONFIG, FINAL, REPORT, AUDIT, METRICS, LEDGER, SAMPLES, EVAL, "weights", "checkpoints", "redis")

# Changing one would reorder prompts, or mix groups that were sampled or scored differently.
LOCKED = (
    "run.name",
    "run.seed",
    "run.audit",
    "model.name",
    "env.name",
    "env.routes",
    "env.args",
    "generator.n_samples_per_prompt",
    "generator.temperature",
    "generator.stop",
    "generator.chat_template_kwargs",
    "trainer.batch_size",
    "trainer.lora.rank",
    "trainer.lora.alpha",
    "trainer.lora.target_modules",
)


class Identity(Struct, frozen=True):
    format: int
    run_id: str
    locked: dict[str, str]  # as JSON, or as a hash where that could be long or secret
    finished_step: int | None = None


def new_identity(config: Config, data_fingerprint: str) -> Identity:
    locked = {name: msgspec.json.encode(value_of(config, name), order="sorted").decode() for name in LOCKED}
    locked["env.args"] = hashlib.sha256(locked["env.args"].encode()).hexdigest()
    return Identity(FORMAT, secrets.token_hex(6), locked | {"data.train": data_fingerprint})


def read_identity(folder: Path) -> Identity | None:
    path = folder / FILE
    if not path.exists():
        for name in _OURS:
            if (folder / name).exists():
                raise ConfigError(
                    f"{folder} is not a run folder, and its {name} would be overwritten. Set run.dir."
                )
        return None
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        if fields.get("format", 0) > FORMAT:
            raise ConfigError(f"{folder} has format {fields['format']}, from a newer Saltstream. Upgrade.")
        return msgspec.convert(fields, Identity)
    except (OSError, TypeError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path} is damaged ({error}). Restore it, or set another run.dir.") from None


def existing_run(folder: Path) -> Identity:
    identity = read_identity(folder) if (folder / FILE).is_file() else None
    if identity is None:
        raise ConfigError(f"{folder} is not a run folder. Give a run's run.dir, such as runs/demo.")
    return identity


def stored_precision(folder: Path) -> tuple[Dtype, Dtype] | None:
    """The `trainer.compute_dtype` and `model.dtype` that the run last had."""
    try:
        stored = tomllib.loads((folder / CONFIG).read_text(encoding="utf-8"))
        dtypes = (stored["trainer"]["compute_dtype"], stored["model"]["dtype"])
        return msgspec.convert(dtypes, tuple[Dtype, Dtype])
    except (OSError, ValueError, KeyError, TypeError, msgspec.ValidationError):
        log.warning(
            f"{folder / CONFIG} is missing or damaged, so the run's precision is chosen anew. To keep it, set "
            "trainer.compute_dtype and model.dtype."
        )
        return None


def check_unchanged(stored: Identity, wanted: Identity, folder: Path) -> None:
    for name, was in stored.locked.items():
        if (now := wanted.locked.get(name, was)) != was:
            hashed = {"env.args": "has changed", "data.train": "has other rows"}
            change = hashed.get(name, f"was {was} and is now {now}")
            raise ConfigError(
                f"Cannot resume {folder}: {name} {change}. Change it back, or start a new run with another "
                "run.name or run.dir."
            )
