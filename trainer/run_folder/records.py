"""Writes and reads the run folder's `.jsonl` files and `audit/`.

A resume goes back to a checkpoint, and what was recorded after that checkpoint is then removed.
"""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from buffer.errors import ConfigError
from buffer.messages import Batch, DecodedTrajectory, Group, pack_groups, unpack_groups
from buffer.policy import staleness
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.layout import AUDIT, EVAL, LEDGER, METRICS, SAMPLES

log = logging.getLogger(__name__)

T = TypeVar("T")


class StepLine(Struct, frozen=True):
    """The fields of a line of metrics.jsonl that readers rely on."""

    step: int
    time: float
    step_seconds: float
    wait_seconds: float
    train_seconds: float
    sampled_tokens: int
    # A supervised run has neither of these.
    reward_mean: float | None = None
    staleness_max: int = 0
    # These two are absent if the run was stopped before it had published the step.
    publish_seconds: float = 0.0
    paused_seconds: float = 0.0


class EvaluationLine(Struct, frozen=True):
    """The fields of a line of eval.jsonl that readers rely on."""

    step: int
    reward_mean: float | None = None  # a supervised run has none


class LedgerLine(Struct, frozen=True):
    """The fields of a line of ledger.jsonl that readers rely on. A skipped prompt has only the first two."""

    prompt_id: str
    outcome: str
    step: int = 0
    start_version: int = 0
    worker: str = ""
    started_at: float = 0.0
    seconds: float = 0.0


class _Numbered(Struct):
    step: int


class RecordReader:
    """Reads the `.jsonl` files, also while a trainer writes them. A missing file has no lines."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        # By file, how many lines were left out. A kill can leave half a line at the end of a file.
        self.unreadable: Counter[str] = Counter()

    def lines(self, name: str, kind: type[T]) -> Iterator[T]:
        path, decode = self._run_dir / name, msgspec.json.Decoder(kind).decode
        try:
            with suppress(FileNotFoundError), path.open("rb") as file:
                for text in filter(bytes.strip, file):
                    try:
                        yield decode(text)
                    except ValueError:
                        self.unreadable[name] += 1
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}. Correct that.") from None

    def lines_with_fields(self, name: str, kind: type[T]) -> Iterator[tuple[T, dict[str, Any]]]:
        """Each line as a `kind`, and with it all of the line's fields."""
        for fields in self.lines(name, dict[str, Any]):
            try:
                yield msgspec.convert(fields, kind), fields
            except ValueError:
                self.unreadable[name] += 1


def last_logged_step(run_dir: Path) -> int:
    return max((line.step for line in RecordReader(run_dir).lines(METRICS, _Numbered)), default=0)


def outcomes(run_dir: Path) -> Counter[str]:
    """How many of the ledger's prompts had each outcome."""
    return Counter(line.outcome for line in RecordReader(run_dir).lines(LEDGER, LedgerLine))


def audited_groups(run_dir: Path) -> dict[int, list[Group]]:
    """The groups of each step, in order. Only a run with `run.audit` keeps them."""
    steps = {}
    for step, path in _audit_files(run_dir):
        try:
            steps[step] = unpack_groups(path.read_bytes())
        except (OSError, ValueError, KeyError, RecursionError) as error:
            raise ConfigError(f"{path} is missing or damaged ({error}). Restore it.") from None
    return steps


def _audit_files(run_dir: Path) -> list[tuple[int, Path]]:
    paths = (run_dir / AUDIT).glob("step-*.msgpack")
    return sorted((int(path.stem[5:]), path) for path in paths if path.stem[5:].isdecimal())


def survives(written_at: int, resumed_after: int) -> bool:
    """Whether the record of step `written_at` is kept when the run resumes after step `resumed_after`.

    A run that starts again from step 0 keeps nothing, not even its first evaluation, because any of its
    settings may have changed.
    """
    return resumed_after > 0 and written_at <= resumed_after


class Records:
    """Appends to the files, after cutting them back to the `lengths` that the checkpoint at `step` noted."""

    def __init__(self, folder: RunFolder, step: int, lengths: dict[str, int], *, audit: bool) -> None:
        self._folder = folder
        self._audit = audit
        self._files = {}
        for name in (METRICS, LEDGER, SAMPLES):
            self._cut(name, lengths.get(name, 0))
            self._files[name] = (folder.path / name).open("ab", buffering=0)
        self._lengths = self._measure()
        # The lines of eval.jsonl, by step.
        self.evaluated = {
            line.step: fields
            for line, fields in RecordReader(folder.path).lines_with_fields(EVAL, _Numbered)
            if survives(line.step, step)
        }
        if (folder.path / EVAL).exists():
            write_evaluations(folder, self.evaluated.values())
        for written_at, path in _audit_files(folder.path):
            if written_at > step:
                folder.discard(path)

    def append(self, batch: Batch, metrics: dict[str, Any], sample: DecodedTrajectory) -> None:
        self._folder.check_owner()
        if self._audit:
            path = self._folder.path / AUDIT / f"step-{batch.step:06d}.msgpack"
            with self._folder.creating(path) as staged:
                staged.write_bytes(pack_groups(batch.groups))
        for name, lines in ((LEDGER, _ledger_lines(batch)), (SAMPLES, [sample]), (METRICS, [metrics])):
            data = msgspec.json.Encoder().encode_lines(lines)
            with self._folder.writing(self._folder.path / name):
                # An earlier attempt that failed may have left part of its lines.
                self._files[name].truncate(self._lengths[name])
                while data:
                    data = data[self._files[name].write(data) :]
        self._lengths = self._measure()

    def add_evaluation(self, result: dict[str, Any]) -> None:
        self.evaluated[result["step"]] = result
        write_evaluations(self._folder, self.evaluated.values())

    def sync_to_disk(self) -> dict[str, int]:
        """Put the files on disk, and return their lengths."""
        with self._folder.writing(self._folder.path / LEDGER):
            for file in self._files.values():
                os.fsync(file.fileno())
        return self._lengths

    def _measure(self) -> dict[str, int]:
        return {name: os.fstat(file.fileno()).st_size for name, file in self._files.items()}

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _cut(self, name: str, length: int) -> None:
        """Truncate a copy and swap it in, so that a frozen trainer with the old file open cannot add to it."""
        path = self._folder.path / name
        with self._folder.creating(path, durable=True) as staged:
            staged.touch()
            if length and path.exists():
                shutil.copyfile(path, staged)
            if staged.stat().st_size < length:
                log.warning(
                    f"{path} is shorter than it was at the checkpoint, so it lacks some earlier steps"
                )
                length = staged.read_bytes().rfind(b"\n") + 1
            os.truncate(staged, length)


def write_evaluations(folder: RunFolder, results: Iterable[dict[str, Any]]) -> None:
    folder.write_text(EVAL, msgspec.json.Encoder().encode_lines(results).decode())


def _ledger_lines(batch: Batch) -> Iterator[dict[str, Any]]:
    for skip in batch.skipped:
        error = {"error": skip.error} if skip.error else {}
        yield {"prompt_id": skip.prompt_id, "epoch": skip.epoch, "outcome": skip.reason, **error}
    for group in batch.groups:
        yield {
            "prompt_id": group.prompt_id,
            "epoch": group.epoch,
            "outcome": "trained",
            "step": batch.step,
            "start_version": group.start_version,
            "staleness": staleness(batch.step, group.start_version),
            "salt": group.salt_text,
            "worker": group.worker,
            "started_at": round(group.started_at, 3),
            "seconds": round(group.seconds, 3),
        }
