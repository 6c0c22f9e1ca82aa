"""The run folder's `.jsonl` files. After a resume they describe the surviving history alone."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from buffer.messages import Batch, pack_groups
from buffer.policy import staleness
from buffer.transcript import Transcript
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import AUDIT, EVAL, LEDGER, METRICS, SAMPLES

log = logging.getLogger(__name__)


def survives(written_at: int, resumed_after: int) -> bool:
    """Whether a step's record outlives a resume. From step 0 none does, since any setting may have changed."""
    return resumed_after > 0 and written_at <= resumed_after


def outcomes(run_dir: Path) -> Counter[str]:
    """How many of the ledger's prompts had each outcome."""
    counts: Counter[str] = Counter()
    with suppress(OSError), (run_dir / LEDGER).open("rb") as ledger:
        for line in ledger:
            with suppress(msgspec.DecodeError, KeyError, TypeError):
                counts[msgspec.json.decode(line)["outcome"]] += 1
    return counts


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
        self.evaluated: dict[int, str] = {}  # each step's line
        if (folder.path / EVAL).exists():
            for line in (folder.path / EVAL).read_text(errors="replace").splitlines():
                with suppress(msgspec.DecodeError, KeyError, TypeError):
                    if survives(at := msgspec.json.decode(line)["step"], step):
                        self.evaluated[at] = line
            self._write_evaluations()
        for path in (folder.path / AUDIT).glob("step-*.msgpack"):
            if int(path.stem.removeprefix("step-")) > step:
                folder.discard(path)

    def append(self, batch: Batch, metrics: dict[str, Any], sample: Transcript) -> None:
        self._folder.check_owner()
        if self._audit:
            path = self._folder.path / AUDIT / f"step-{batch.step:06d}.msgpack"
            with self._folder.creating(path) as staged:
                staged.write_bytes(pack_groups(batch.groups))
        for name, lines in ((LEDGER, _ledger_lines(batch)), (SAMPLES, [sample]), (METRICS, [metrics])):
            data = msgspec.json.Encoder().encode_lines(lines)
            with self._folder.writing(self._folder.path / name):
                self._files[name].truncate(self._lengths[name])  # drops what a failed attempt left
                while data:
                    data = data[self._files[name].write(data) :]
        self._lengths = self._measure()

    def add_evaluation(self, result: dict[str, Any]) -> None:
        self.evaluated[result["step"]] = msgspec.json.encode(result).decode()
        self._write_evaluations()

    def _write_evaluations(self) -> None:
        self._folder.write_text(EVAL, "".join(f"{line}\n" for line in self.evaluated.values()))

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
