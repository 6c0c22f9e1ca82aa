"""An engine's local copy of weights that were published at a URL.

A file is brought up to date by deltas where they lead from the copy at hand, and otherwise from its
last full copy. No folder is handed out before all of its checksums match.
"""

import fcntl
import functools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from rollout.errors import WeightsUnreadable
from rollout.weights import store
from rollout.weights.deltas import apply_delta
from rollout.weights.files import MANIFEST, Manifest, checksum, verify_checksums

PREFIX = "saltstream-weights-"
LONGEST_CHAIN = 256


class Mirror:
    def __init__(self) -> None:
        self._root: Path | None = None
        self._held: dict[str, Path] = {}  # the local files, by checksum
        self._lock = threading.Lock()  # a cancelled fetch keeps running, and could overlap the next

    def fetch(self, location: str) -> str:
        """A local folder with the files at `location`. It lasts until the next fetch succeeds."""
        if not store.is_url(location):
            verify_checksums(location)
            return location
        with self._lock:
            self._root = self._root or _scratch_folder(self)
            try:
                return self._build(self._root, location, self._held)
            except WeightsUnreadable:
                if not self._held:
                    raise
                return self._build(self._root, location, {})  # the fault may be in our copy, or in one delta

    def _build(self, root: Path, location: str, held: dict[str, Path]) -> str:
        folder = Path(tempfile.mkdtemp(dir=root))
        manifest_at = functools.cache(
            lambda url: msgspec.json.decode(store.read(f"{url}/{MANIFEST}"), type=Manifest)
        )
        try:
            files = manifest_at(location).files
            for name, entry in files.items():
                _obtain(name, location, manifest_at, held, folder / name)
                if checksum(folder / name) != entry.checksum:
                    raise ValueError(f"{name} does not match its checksum")
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, OSError | ValueError | KeyError):
                raise WeightsUnreadable(
                    f"The weights at {location} cannot be copied to {root}: {error}"
                ) from None
            raise
        for old in set(root.iterdir()) - {folder}:
            shutil.rmtree(old, ignore_errors=True)
        self._held = {entry.checksum: folder / name for name, entry in files.items()}
        return str(folder)


def _obtain(
    name: str, location: str, manifest_at: Callable[[str], Manifest], held: dict[str, Path], file: Path
) -> None:
    """Walk back through the versions to a copy that we hold or can download, then apply the deltas since."""
    deltas: list[str] = []
    while (entry := manifest_at(location).files[name]).checksum not in held:
        if entry.whole and entry.delta_from not in held:
            store.download(f"{location}/{name}", file)
            break
        deltas.append(f"{location}/{name}.delta")
        if len(deltas) > LONGEST_CHAIN:
            raise ValueError(f"{name} has no full copy")
        if entry.delta_from in held:
            os.link(held[entry.delta_from], file)
            break
        location = f"{location.rpartition('/')[0]}/{manifest_at(location).previous}"
    else:
        os.link(held[entry.checksum], file)

    delta, result = file.with_name(".delta"), file.with_name(".result")
    for url in reversed(deltas):
        store.download(url, delta)
        apply_delta(file, delta, result)
        result.replace(file)
        delta.unlink()


def _scratch_folder(owner: object) -> Path:
    """A folder under $TMPDIR, locked while it is in use. Those of killed processes are cleared away."""
    for other in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError):
            _remove(other, _lock(other))
    new = Path(tempfile.mkdtemp(prefix="saltstream-"))
    descriptor = _lock(new)
    folder = new.rename(new.with_name(PREFIX + new.name.removeprefix("saltstream-")))
    weakref.finalize(owner, _remove, folder, descriptor)
    return folder


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path, descriptor: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)
