"""The folders of published weights: their names, and which may be deleted."""

import re
from collections.abc import Collection
from pathlib import Path

from buffer.messages import new_lineage
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.layout import VERSIONS

KEEP = 2


def version_path(run_dir: Path, lineage: str, version: int) -> Path:
    return run_dir / VERSIONS / f"v{version:06d}-{lineage}"


def parse(name: str) -> tuple[str, int] | None:
    """The lineage and version of a folder with this name."""
    match = re.fullmatch(r"v(\d+)-([0-9a-f]{15})", name)
    return (match[2], int(match[1])) if match else None


def published(run_dir: Path) -> list[tuple[str, int]]:
    """The lineage and number of each version in the run folder, oldest first."""
    return sorted(filter(None, (parse(path.name) for path in (run_dir / VERSIONS).glob("v*"))))


def lineage_after(run_dir: Path, lineage: str, step: int, seen: tuple[str, int], *, untouched: bool) -> str:
    """The lineage to resume under. The checkpoint's own goes on only if no engine can have seen a later version.

    Both the run folder and Redis must confirm that. `seen` is the newest lineage and version that Redis knows of. If
    Redis is empty, it cannot tell us whether a later version was published. Nor can a folder that is not
    `untouched`, since it may be a copy whose original has trained on.
    """
    newest_known = [(published(run_dir) or [("", 0)])[-1], seen]
    if lineage and untouched and all(name == lineage and version <= step for name, version in newest_known):
        return lineage
    return new_lineage(after=max(lineage, *(name for name, _ in newest_known)))


def is_whole(path: Path) -> bool:
    """Whether a version's folder has all of its weights, and not only a patch."""
    return any(path.glob("*.safetensors"))


def prune(folder: RunFolder, in_use: Collection[str], keep: int = KEEP) -> None:
    """Delete old versions, except those that live workers are loading and those that a kept patch is built on."""
    needed = False
    for age, (lineage, version) in enumerate(reversed(published(folder.path))):
        path = version_path(folder.path, lineage, version)
        if needed or age < keep or str(path) in in_use:
            needed = not is_whole(path)
        else:
            folder.discard(path)
