"""Checkpoint folders: written whole, checked before use, and bounded in number."""

import logging
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct

from buffer.errors import SaltstreamError
from buffer.messages import Position
from rollout.weights.files import checksum
from trainer.folder import RunFolder
from trainer.identity import FORMAT

log = logging.getLogger(__name__)

FOLDER, MANIFEST = "checkpoints", "manifest.json"


class Manifest(Struct, frozen=True):
    format: int
    lineage: str
    position: Position
    records: dict[str, int]  # the length of each .jsonl file
    files: dict[str, str]  # the checksum of each file beside this one


class Checkpoint(Struct, frozen=True):
    path: Path
    manifest: Manifest


def saved(run_dir: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in (run_dir / FOLDER).glob("step-*") if path.name[5:].isdecimal()]
    return sorted(found, key=_step, reverse=True)


def newest_good(run_dir: Path) -> Checkpoint | None:
    paths = saved(run_dir)
    for path in paths:
        try:
            manifest = msgspec.json.decode((path / MANIFEST).read_bytes(), type=Manifest)
            for name, expected in manifest.files.items():
                if checksum(path / name) != expected:
                    raise ValueError(f"{name} does not match its checksum")
            return Checkpoint(path, manifest)
        except (FileNotFoundError, ValueError, msgspec.DecodeError) as error:
            log.warning(f"The checkpoint {path} is damaged: {error}")
        except OSError as error:  # it may be good, and going back would delete it
            raise SaltstreamError(
                f"Cannot read the checkpoint {path}: {error}. Correct that, or delete it."
            ) from None
    if paths:
        raise SaltstreamError(
            f"Every checkpoint in {run_dir / FOLDER} is damaged. Restore one, or delete that folder to start again."
        )
    return None


def save(
    folder: RunFolder,
    lineage: str,
    position: Position,
    records: dict[str, int],
    write: Callable[[Path], None],
) -> None:
    with folder.creating(folder.path / FOLDER / f"step-{position.step:06d}", durable=True) as staged:
        staged.mkdir()
        write(staged)
        files = {
            str(path.relative_to(staged)): checksum(path) for path in staged.rglob("*") if path.is_file()
        }
        (staged / MANIFEST).write_bytes(
            msgspec.json.encode(Manifest(FORMAT, lineage, position, records, files))
        )


def prune(folder: RunFolder, step: int, keep: int) -> None:
    """Keep the newest `keep` up to `step`. A later one is damaged, and from an abandoned history."""
    paths = saved(folder.path)
    kept = [path for path in paths if _step(path) <= step][:keep]
    for path in paths:
        if path not in kept:
            folder.discard(path)


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))
