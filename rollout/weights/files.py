"""The manifest of a folder of weights or a checkpoint, and the checks that come before one is loaded."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash
from msgspec import Meta, Struct
from safetensors import SafetensorError, safe_open

from rollout.errors import WeightsUnreadable

MANIFEST = "manifest.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"

# A relative path without "..", so that a manifest cannot point outside its folder.
Name = Annotated[str, Meta(pattern=r"\A\w[\w.-]*(/\w[\w.-]*)*\Z")]


class Entry(Struct, frozen=True, omit_defaults=True):
    checksum: str
    whole: bool = True  # the folder has the full file
    delta_from: str = ""  # if set, `<name>.delta` is there too, and applies to the file with this checksum


class Manifest(Struct, frozen=True):
    files: dict[Name, Entry]
    previous: Name | None = None  # the folder beside this one that the deltas start from


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def write_manifest(folder: Path, **further_fields: object) -> None:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / MANIFEST)
    files = {str(path.relative_to(folder)): Entry(checksum(path)) for path in paths}
    (folder / MANIFEST).write_bytes(msgspec.json.encode({"files": files, "previous": None, **further_fields}))


def read_manifest(folder: Path) -> Manifest:
    fields = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=dict)
    if fields.get("format") == 1:  # such a checkpoint has a bare checksum for each file
        files = msgspec.convert(fields.get("files"), dict[str, str])
        fields["files"] = {name: {"checksum": digest} for name, digest in files.items()}
    return msgspec.convert(fields, Manifest)


def verify_manifest(folder: Path) -> None:
    for name, entry in read_manifest(folder).files.items():
        if checksum(folder / name) != entry.checksum:
            raise ValueError(f"{name} does not match its checksum")


def is_adapter(folder: Path | str) -> bool:
    return (Path(folder) / ADAPTER_CONFIG).exists()


@contextmanager
def _reading(path: str) -> Iterator[Path]:
    try:
        yield Path(path)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise WeightsUnreadable(
            f"The weights in {path} are missing or damaged ({error}). Engines must see the run folder "
            "at the same path as the trainer, or else set weights.url."
        ) from None


def verify_checksums(path: str) -> None:
    """A folder without a manifest, such as one straight from `save_pretrained`, passes."""
    with _reading(path) as folder:
        if (folder / MANIFEST).exists():
            verify_manifest(folder)


def check_folder(path: str) -> dict[str, Any]:
    """The config of the model or adapter, once every file is seen to be there at its full length."""
    with _reading(path) as folder:
        config = ADAPTER_CONFIG if is_adapter(folder) else "config.json"
        names = [ADAPTER_WEIGHTS if is_adapter(folder) else WEIGHTS]
        if (folder / INDEX).exists():
            names = json.loads((folder / INDEX).read_text())["weight_map"].values()
        for name in set(names):
            with safe_open(folder / name, "numpy"):
                pass
        return dict(json.loads((folder / config).read_text()))
