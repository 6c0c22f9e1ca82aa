"""The folders of published weights: their names, and which may be deleted."""

import re
from collections.abc import Collection
from pathlib import Path

from buffer.messages import new_lineage
from trainer.folder import RunFolder

FOLDER = "weights"
KEEP = 2


def version_path(run_dir: Path, lineage: str, version: int) -> Path:
    return run_dir / FOLDER / f"v{version:06d}-{lineage}"


def published(run_dir: Path) -> list[tuple[str, int]]:
    """Lineage and version, oldest first."""
    names = (re.fullmatch(r"v(\d+)-([0-9a-f]{15})", path.name) for path in (run_dir / FOLDER).glob("v*"))
    return sorted((name[2], int(name[1])) for name in names if name)


def lineage_after(run_dir: Path, lineage: str, step: int) -> str:
    """The lineage to continue under from a checkpoint: its own, unless that would be a rollback."""
    newest, version = (published(run_dir) or [("", 0)])[-1]
    if lineage and newest == lineage and version <= step:
        return lineage
    return new_lineage(after=max(lineage, newest))


def prune(folder: RunFolder, in_use: Collection[str]) -> None:
    """Keep the newest versions, and the one that each live worker is loading."""
    for lineage, version in published(folder.path)[:-KEEP]:
        path = version_path(folder.path, lineage, version)
        if str(path) not in in_use:
            folder.discard(path)
