"""The manifest of a folder of weights or a checkpoint, and the checks that come before one is loaded."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash
from msgspec import Meta, Struct
from safetensors import SafetensorError, safe_open

from buffer.errors import is_disk_full
from rollout.errors import WeightsUnreadable
from rollout.model.cores import usable_cores
from rollout.model.weights.store import is_url

MANIFEST = "manifest.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
MOST_THREADS = 8

# A relative path without "..", so that a manifest cannot point outside its folder.
Name = Annotated[str, Meta(pattern=r"\A\w[\w.-]*(/\w[\w.-]*)*\Z")]


class Entry(Struct, frozen=True, omit_defaults=True):
    checksum: str
    # This is False only in a store of format 1, where `<name>.delta` stands in for the file.
    whole: bool = True


class Manifest(Struct, frozen=True):
    files: dict[Name, Entry]
    # If this version has a patch, `previous` names the folder beside it that the patch applies to.
    previous: Name | None = None
    # The checksum of that folder's manifest, which serves as the id of its weights.
    patch_from: str = ""


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def checksums(folder: Path, names: Iterable[str]) -> Iterator[tuple[str, str]]:
    with ThreadPoolExecutor(min(usable_cores(), MOST_THREADS)) as threads:
        yield from threads.map(lambda name: (name, checksum(folder / name)), names)


def write_manifest(folder: Path, **further_fields: object) -> None:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / MANIFEST)
    names = (str(path.relative_to(folder)) for path in paths)
    files = {name: Entry(digest) for name, digest in checksums(folder, names)}
    (folder / MANIFEST).write_bytes(msgspec.json.encode({"files": files, "previous": None, **further_fields}))


def read_manifest(folder: Path) -> Manifest:
    return parse_manifest((folder / MANIFEST).read_bytes())


def parse_manifest(text: bytes) -> Manifest:
    fields = msgspec.json.decode(text, type=dict)
    # A checkpoint of format 1 has a bare checksum for each file.
    if fields.get("format") == 1:
        files = msgspec.convert(fields.get("files"), dict[str, str])
        fields["files"] = {name: {"checksum": digest} for name, digest in files.items()}
    return msgspec.convert(fields, Manifest)


def verify_manifest(folder: Path) -> None:
    files = read_manifest(folder).files
    for name, digest in checksums(folder, files):
        if digest != files[name].checksum:
            raise ValueError(f"{name} does not match its checksum")


def is_adapter(folder: Path | str) -> bool:
    return (Path(folder) / ADAPTER_CONFIG).exists()


def weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        names = json.loads((folder / INDEX).read_text())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    return [folder / (ADAPTER_WEIGHTS if is_adapter(folder) else WEIGHTS)]


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Turns whatever damaged files can raise into one error."""
    try:
        yield
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        if is_disk_full(error):
            raise WeightsUnreadable(
                f"The disk is full, so the weights in {location} were not fetched. Free some space in $TMPDIR."
            ) from None
        advice = " Engines must see the run folder at the same path as the trainer, or else set weights.url. "
        advice += "A vLLM server that spans several hosts also needs a TMPDIR that they share."
        raise WeightsUnreadable(
            f"The weights in {location} are missing or damaged ({error}).{'' if is_url(location) else advice}"
        ) from None


def check_folder(path: str) -> dict[str, Any]:
    """The config of the model or adapter, once every file is seen to be there at its full length."""
    with reading(path):
        for file in weight_files(Path(path)):
            with safe_open(file, "numpy"):
                pass
        return dict(json.loads(Path(path, ADAPTER_CONFIG if is_adapter(path) else "config.json").read_text()))
