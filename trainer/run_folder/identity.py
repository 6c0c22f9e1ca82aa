"""`run.json`: which run a folder holds, and the settings that a resume must not change."""

import hashlib
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from buffer.errors import ConfigError
from rollout.model.weights.files import ADAPTER_WEIGHTS, checksum
from trainer.run_folder.config_files import stored_settings
from trainer.run_folder.fingerprint import Fingerprint
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.layout import IDENTITY, REPLACED_BY_A_RUN
from trainer.settings import Config, value_of

log = logging.getLogger(__name__)

FORMAT = 3
"""Version of the run folder's layout and of every file in it."""


_ADAPTER = "trainer.lora.start_from"
# A resume may not change these. That would reorder prompts, or mix groups that were sampled or scored differently.
# `resumed_identity` has the two exceptions: a copy may have another run.name, and a model another path.
LOCKED = (
    "run.name",
    "run.seed",
    "run.audit",
    "model.name",
    "env.name",
    "env.routes",
    "env.args",
    "env.reward_weights",
    "env.unfinished_reward",
    "generator.n_samples_per_prompt",
    "generator.temperature",
    "generator.top_p",
    "generator.top_k",
    "generator.stop",
    "generator.chat_template",
    "generator.chat_template_kwargs",
    "generator.image_kwargs",
    "trainer.batch_size",
    "trainer.optimizer",
    "trainer.lora.rank",
    "trainer.lora.alpha",
    "trainer.lora.target_modules",
    _ADAPTER,
)
# These locked settings were added later. A run from before then has behaved as if they had these values.
_LOCKED_LATER = {
    "env.reward_weights": "null",
    "generator.top_p": "1.0",
    "generator.top_k": "0",
    "generator.chat_template": "null",
    "generator.image_kwargs": "null",
    "env.unfinished_reward": "null",
    "trainer.optimizer": "null",
    _ADAPTER: "null",
}
_OTHER_DATA = (
    "has other rows or tasks, or there is a change in data.weights, data.eval_fraction, data.system_prompt "
    "or data.transform"
)


class Split(Struct, frozen=True):
    """Which rows a run does not train on. It never changes during a run, or tickets would stand for other rows."""

    fraction: float = 0.0  # data.eval_fraction
    # This seed chooses the hold-out. Before format 3 of the run folder, it was run.seed.
    seed: int = 0
    # The ids of the training rows whose prompts are evaluated too, by the position of their source in data.train.
    left_out: dict[int, list[str]] = {}


class Parent(Struct, frozen=True):
    """Where a branch began."""

    source: str  # run.from
    run_id: str
    step: int


class Identity(Struct, frozen=True):
    format: int
    run_id: str
    # The value of each setting in LOCKED as JSON, or as a hash where it could be long or secret.
    locked: dict[str, str]
    finished_step: int | None = None
    # The fingerprint of the initial model. It is empty until that model has been loaded once.
    model: Fingerprint = {}
    parent: Parent | None = None
    # The next three are the fields of `split`.
    eval_fraction: float = 0.0
    hold_out_seed: int | None = None
    left_out: dict[int, list[str]] = {}
    # The hash of the task's code that scored the groups in Redis. Earlier releases kept none.
    task_code: str = ""

    @property
    def split(self) -> Split:
        seed = int(self.locked.get("run.seed", 0)) if self.hold_out_seed is None else self.hold_out_seed
        return Split(self.eval_fraction, seed, self.left_out)

    @property
    def first_step(self) -> int:
        """The step that the run starts after: 0, or for a branch the step of its parent's checkpoint."""
        return self.parent.step if self.parent else 0


def new_identity(config: Config, data_fingerprint: str, split: Split | None = None) -> Identity:
    split = split or Split(config.data.eval_fraction)
    locked = {name: msgspec.json.encode(value_of(config, name), order="sorted").decode() for name in LOCKED}
    locked["env.args"] = hashlib.sha256(locked["env.args"].encode()).hexdigest()
    if not config.generator.image_kwargs:  # an empty table changes no image
        locked["generator.image_kwargs"] = "null"
    locked["data.train"] = data_fingerprint
    # The initial adapter is locked by its contents and not by its path, so it may be moved.
    if adapter := config.trainer.lora.start_from:
        try:
            locked[_ADAPTER] = checksum(Path(adapter, ADAPTER_WEIGHTS))
        except OSError as error:
            raise ConfigError(
                f"Cannot read {error.filename}: {error.strerror}. Give a whole adapter."
            ) from None
    return Identity(
        FORMAT,
        secrets.token_hex(6),
        locked,
        eval_fraction=split.fraction,
        hold_out_seed=split.seed,
        left_out=split.left_out,
    )


def warn_of_other_hold_out(trained: Identity, config: Config) -> None:
    """Warn that the run `trained` may have seen rows that `config` holds out. Their data differs, so we cannot tell."""
    if config.data.eval_fraction > trained.eval_fraction:
        log.warning(
            f"The run that trained these weights had other data, and data.eval_fraction = {trained.eval_fraction:g}. "
            "If its data shares rows with this, it may have trained on rows that are held out now."
        )


def read_identity(folder: Path) -> Identity | None:
    """The folder's run.json, or None if a new run may start there."""
    path = folder / IDENTITY
    if not path.exists():
        for name in REPLACED_BY_A_RUN:
            if (folder / name).exists():
                raise ConfigError(
                    f"{folder} is not a run folder, and its {name} would be overwritten. Set run.dir."
                )
        return None
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        if fields.get("format", 0) > FORMAT:
            raise ConfigError(f"{folder} has format {fields['format']}, from a newer Saltstream. Upgrade.")
        return msgspec.convert(fields, Identity, str_keys=True)
    except (OSError, TypeError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path} is damaged ({error}). Restore it, or set another run.dir.") from None


def write_identity(folder: RunFolder, identity: Identity) -> None:
    text = msgspec.json.format(msgspec.json.encode(replace(identity, format=FORMAT))).decode()
    folder.write_text(IDENTITY, text + "\n")


def existing_run(folder: Path) -> Identity:
    identity = read_identity(folder) if (folder / IDENTITY).is_file() else None
    if identity is None:
        raise ConfigError(f"{folder} is not a run folder. Give a run's run.dir, such as runs/demo.")
    return identity


def resumed_identity(
    stored: Identity, wanted: Identity, folder: Path, fingerprint: Callable[[str], Fingerprint]
) -> Identity:
    """The identity that the run in `folder` goes on with. A change that would corrupt it is refused.

    A copy of a run's folder gets a new id. If it kept the id, a vLLM server, the store at `weights.url` and the
    trackers could not tell the copy's versions from the original's.
    """
    former = _former_place(folder)
    may_change = ("model.name", "run.name") if former else ("model.name",)
    locked = _LOCKED_LATER | stored.locked
    for name, was in locked.items():
        if (now := wanted.locked.get(name, was)) != was and name not in may_change:
            hashed = {"env.args": "has changed", "data.train": _OTHER_DATA, _ADAPTER: "has changed"}
            raise _refusal(folder, f"{name} {hashed.get(name, f'was {was} and is now {now}')}")
    if stored.split != wanted.split:
        raise _refusal(folder, f"data.train {_OTHER_DATA}")
    model = check_model(stored, wanted, folder, fingerprint)
    renamed = stored.locked["run.name"] != wanted.locked["run.name"]
    is_copy = renamed or (former is not None and _run_id_in(former) == stored.run_id)
    locked |= {name: wanted.locked[name] for name in may_change}
    return replace(stored, run_id=wanted.run_id if is_copy else stored.run_id, locked=locked, model=model)


def check_model(
    stored: Identity, wanted: Identity, folder: Path, fingerprint: Callable[[str], Fingerprint]
) -> Fingerprint:
    """Refuse another model than the one that the run began with. Returns that one's fingerprint, if it is known."""
    was, now = (msgspec.json.decode(identity.locked["model.name"]) for identity in (stored, wanted))
    # A folder of format 1 has stored no fingerprint, so it is taken from the model's old path.
    before, after = stored.model or fingerprint(was), fingerprint(now)
    differing = [part for part in before if before[part] != after.get(part, before[part])]
    if was == now:
        # At the same path only the weights must match, so that a user can correct the config or the tokenizer.
        if "weights" in differing:
            raise _refusal(folder, f"model.name is still {now!r}, but that now has other weights")
    elif not before:
        raise ConfigError(
            f"Cannot resume {folder}: model.name was {was!r}, which is gone, so {now!r} cannot be compared with it. "
            "Put the model or a link to it at the old path for one resume. After that it may move."
        )
    elif not after:
        raise _refusal(folder, f"model.name was {was!r} and is now {now!r}, whose files are not on this host")
    elif differing:
        raise _refusal(
            folder, f"model.name was {was!r} and is now {now!r}, which differs in its {differing[0]}"
        )
    return before


def _refusal(folder: Path, change: str) -> ConfigError:
    return ConfigError(
        f"Cannot resume {folder}: {change}. Change it back, or start a new run with another run.name or run.dir."
    )


def _former_place(folder: Path) -> Path | None:
    """Where the folder was when its run last started, if it has been copied or moved from there."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        former = Path(stored_settings(folder)["run"]["dir"])
        if not (former.exists() and former.samefile(folder)):
            return former
    return None


def _run_id_in(folder: Path) -> str | None:
    with suppress(ConfigError, OSError):
        return existing_run(folder).run_id
    return None
