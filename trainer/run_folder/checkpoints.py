"""Checkpoint folders: written whole, checked before use, and bounded in number."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from buffer.errors import ConfigError, SaltstreamError
from buffer.messages import Position
from rollout.model.weights.files import MANIFEST, verify_manifest, write_manifest
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import FORMAT, Identity, existing_run
from trainer.run_folder.layout import CHECKPOINTS, IDENTITY, METRICS
from trainer.run_folder.records import Records

log = logging.getLogger(__name__)

MODEL = "model"  # the folder inside a checkpoint that holds the weights and the tokenizer


class State(Struct, frozen=True):
    """Where the run stood. These are further fields of a checkpoint's manifest."""

    lineage: str
    position: Position
    records: dict[str, int]  # the length of each .jsonl file
    stamp: str = ""  # see `_stamp`
    # A copy of run.json, so that the checkpoint can be used outside its run's folder. Earlier releases saved none.
    run: Identity | None = None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: State
    run: Identity


def _stamp(run_dir: Path) -> str:
    """The inode and the change time of the metrics file.

    The system sets both, and no program can copy them. So the stamp changes when a step is logged, and also
    when the folder is replaced by a copy, even one that keeps every byte and modification time.
    """
    try:
        status = (run_dir / METRICS).stat()
    except OSError:
        return "missing"
    return f"{status.st_ino}:{status.st_ctime_ns}"


def is_untouched(run_dir: Path, state: State) -> bool:
    """Whether this is the very folder that `state` was saved in, with no step logged since."""
    return state.stamp == _stamp(run_dir)


def fewest_steps(position: Position, batch_size: int) -> int:
    """The step by which every prompt that has been issued can be trained on."""
    return position.step + -(-len(position.open) // batch_size)


def path_of(run_dir: Path, step: int) -> Path:
    return run_dir / CHECKPOINTS / f"step-{step:06d}"


def saved(run_dir: Path) -> list[Path]:
    """The run's checkpoints, newest first."""
    found = [path for path in (run_dir / CHECKPOINTS).glob("step-*") if path.name[5:].isdecimal()]
    return sorted(found, key=_step, reverse=True)


def newest_step(run_dir: Path) -> int | None:
    return max(map(_step, saved(run_dir)), default=None)


def newest_good(run_dir: Path) -> tuple[Path | None, State]:
    """The newest checkpoint that is not damaged, and its state. A run with none gets the state of a new run."""
    paths = saved(run_dir)
    for path in paths:
        try:
            return path, _verified_state(path)
        except (FileNotFoundError, ValueError, msgspec.DecodeError) as error:
            log.warning(f"The checkpoint {path} is damaged: {error}")
        except OSError as error:
            # This checkpoint may be good, and resuming from an older one would delete it.
            raise SaltstreamError(
                f"Cannot read the checkpoint {path}: {error}. Correct that, or delete it."
            ) from None
    if paths:
        raise SaltstreamError(
            f"Every checkpoint in {run_dir / CHECKPOINTS} is damaged. Restore one, or start again in another run.dir."
        )
    return None, State("", Position(), {})


def is_run(path: Path) -> bool:
    """Whether this is a run folder. A model's folder, which has a config.json, may happen to have a run.json too."""
    return os.path.isfile(path / IDENTITY) and not os.path.exists(path / "config.json")


def is_checkpoint(path: Path) -> bool:
    return os.path.isdir(path / MODEL) and os.path.exists(path / MANIFEST)


def find(path: Path, setting: str) -> Checkpoint | None:
    """The checkpoint that a user names in `setting`, by its folder or as the newest of a run. None for other paths."""
    if is_run(path):
        newest, state = newest_good(path)
        if newest is None:
            raise ConfigError(f"{setting}: the run in {path} has no checkpoint. Let it save one.")
        return Checkpoint(newest, state, state.run or existing_run(path))
    if not path.exists() and path.parent.name == CHECKPOINTS and path.parent.is_dir():
        kept = ", ".join(kept.name for kept in reversed(saved(path.parents[1]))) or "none"
        raise ConfigError(
            f"{setting}: there is no {path}. That run has kept {kept} (trainer.keep_checkpoints)."
        )
    if not is_checkpoint(path):
        return None
    try:
        state = _verified_state(path)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise ConfigError(f"{setting}: the checkpoint {path} is damaged: {error}. Give another.") from None
    run_dir = path.resolve().parent.parent
    if not (state.run or (run_dir / IDENTITY).is_file()):
        raise ConfigError(
            f"{setting}: {path} is from an earlier release, and needs its run. Give it in that folder."
        )
    return Checkpoint(path, state, state.run or existing_run(run_dir))


def _verified_state(path: Path) -> State:
    verify_manifest(path)
    return msgspec.json.decode((path / MANIFEST).read_bytes(), type=State)


@dataclass
class Checkpointer:
    """Saves checkpoints, one at a time. `begin` takes a snapshot, and `finish` writes it while training goes on."""

    folder: RunFolder
    lineage: str
    records: Records
    # This takes a snapshot of the weights and the optimizer. See `LearnerGroup.snapshot`.
    snapshot: Callable[[bool], bool]
    # This saves the snapshot and the tokenizer in a folder.
    write_snapshot: Callable[[Path], None]
    keep: int  # trainer.keep_checkpoints
    step: int  # the step of the newest checkpoint
    run: Identity

    def begin(self, position: Position, *, copy: bool) -> tuple[State, bool]:
        """Returns the state to give to `finish`, and whether the weights were copied and so may change meanwhile."""
        state = State(self.lineage, position, self.records.sync_to_disk(), _stamp(self.folder.path), self.run)
        return state, self.snapshot(copy)

    def finish(self, state: State) -> None:
        step = state.position.step
        with self.folder.creating(path_of(self.folder.path, step), durable=True) as staged:
            staged.mkdir()
            self.write_snapshot(staged)
            write_manifest(staged, format=FORMAT, **msgspec.structs.asdict(state))
        self.step = step
        prune(self.folder, step, self.keep)

    def save(self, position: Position) -> None:
        """Begin and finish a checkpoint at once, unless this step is saved already."""
        if position.step > self.step:
            self.finish(self.begin(position, copy=False)[0])


def prune(folder: RunFolder, step: int, keep: int) -> None:
    """Delete all but the newest `keep` checkpoints up to `step`.

    Any checkpoint after `step` is deleted too. It must be damaged, or the run would have resumed from it.
    """
    paths = saved(folder.path)
    kept = [path for path in paths if _step(path) <= step][:keep]
    for path in paths:
        if path not in kept:
            folder.discard(path)


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))
