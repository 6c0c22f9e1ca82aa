"""The folders of published weights: their names, and which may be deleted."""

import re
from collections.abc import Collection
from pathlib import Path

from buffer.messages import new_lineage
from trainer.storage.folder import RunFolder

FOLDER = "weights"
KEEP = 2


def version_path(run_dir: Path, lineage: str, version: int) -> Path:
    return run_dir / FOLDER / f"v{version:06d}-{lineage}"


def parse(name: str) -> tuple[str, int] | None:
    """The lineage and version of a folder with this name."""
    match = re.fullmatch(r"v(\d+)-([0-9a-f]{15})", name)
    return (match[2], int(match[1])) if match else None


def published(run_dir: Path) -> list[tuple[str, int]]:
    """Oldest first."""
    return sorted(filter(None, (parse(path.name) for path in (run_dir / FOLDER).glob("v*"))))


def lineage_after(run_dir: Path, lineage: str, step: int) -> str:
    """The lineage to resume under: the checkpoint's own, or a new one if later versions were published."""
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
