"""Fetches a published version into local folders: the patches that lead to it, or else the whole of it.

Most versions are published only as a patch. If version 4 is whole and 5 and 6 are patches, an engine that has
version 4 gets those two patches. A new engine gets a copy of version 4 to which both have been applied. Nothing is
handed out before all of its checksums match.
"""

import errno
import fcntl
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import xxhash
from msgspec import Struct

from buffer.errors import ConfigError
from rollout.errors import WeightsUnreadable
from rollout.model.weights import patches, store
from rollout.model.weights.deltas import apply_delta
from rollout.model.weights.files import MANIFEST, Manifest, checksums, parse_manifest, reading

PREFIX = "saltstream-weights-"
LONGEST_CHAIN = 256
# An engine that is further behind than this loads a whole version, which then takes less memory.
MOST_PATCHES = 8


class Fetched(Struct, frozen=True):
    """A version as local folders, which last until the next fetch succeeds."""

    # The checksum of the version's manifest. It is empty if there is no manifest.
    id: str
    # Either the folder of the whole version, or the folders of the patches that lead to it, oldest first.
    whole: str = ""
    patches: list[str] = []

    @property
    def newest(self) -> str:
        return self.whole or self.patches[-1]


class _Version(Struct, frozen=True):
    location: str
    id: str
    manifest: Manifest

    @classmethod
    def at(cls, location: str) -> "_Version":
        path = f"{location}/{MANIFEST}"
        text = store.read(path) if store.is_url(location) else Path(path).read_bytes()
        return cls(location, xxhash.xxh3_128_hexdigest(text), parse_manifest(text))

    def names(self, *, of_patch: bool) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(patches.PREFIX) == of_patch]

    def history(self) -> Iterator["_Version"]:
        """This version and those before it, newest first."""
        version = self
        for _ in range(LONGEST_CHAIN + 1):
            yield version
            if not (manifest := version.manifest).previous:
                return
            version = self.at(f"{self.location.rpartition('/')[0]}/{manifest.previous}")
            if manifest.patch_from not in ("", version.id):
                raise ValueError(f"{manifest.previous} is not the version that the next patch was made from")


class Mirror:
    def __init__(self) -> None:
        # This count grows as long as a fetch makes progress.
        self.progress = 0
        self._root: Path | None = None
        # A fetch that was cancelled keeps running on its thread, and must not overlap the next one.
        self._lock = threading.Lock()

    def fetch(self, location: str, held: str = "") -> Fetched:
        """Fetch the version at `location`. `held` is the id of the version that the caller has, and can patch."""
        if not store.is_url(location) and not Path(location, MANIFEST).exists():
            # A trainer of the user's own may publish a folder straight from `save_pretrained`.
            return Fetched("", location)
        with self._lock, reading(location):
            version = _Version.at(location)
            # If a patch is lost or damaged, a later whole version may make up for it.
            with suppress(WeightsUnreadable, OSError, ValueError):
                if held and (chain := _patches_since(held, version)):
                    return Fetched(version.id, patches=self._patches(chain))
            return Fetched(version.id, self._whole(version))

    def _patches(self, chain: list[_Version]) -> list[str]:
        if not store.is_url(chain[0].location):
            return [self._verified(version, version.names(of_patch=True)) for version in chain]
        with self._new_folder() as folder:
            return [self._copy(v, v.names(of_patch=True), folder / str(n)) for n, v in enumerate(chain)]

    def _whole(self, version: _Version) -> str:
        if version.names(of_patch=False) and not store.is_url(version.location):
            return self._verified(version, version.manifest.files)
        chain = []
        for base in version.history():
            if names := base.names(of_patch=False):
                break
            chain.append(base)
        else:
            raise ValueError("no whole version comes before it")
        with self._new_folder() as folder:
            self._copy(base, names if chain else base.manifest.files, folder)
            for later in reversed(chain):
                # Only the newest patch stays in the folder, because the read-back uses its sample.
                for file in patches.patch_files(folder):
                    file.unlink()
                patches.apply_to_files(self._copy(later, later.names(of_patch=True), folder), folder)
            return str(folder)

    def _copy(self, version: _Version, names: Iterable[str], folder: Path) -> str:
        folder.mkdir(exist_ok=True)
        for name in names:
            if store.is_url(version.location):
                self._download(version, name, folder / name)
            else:
                shutil.copyfile(Path(version.location, name), folder / name)
            self._verified(version, [name], folder)
        return str(folder)

    def _download(self, version: _Version, name: str, file: Path) -> None:
        deltas = []
        for base in version.history():
            if base.manifest.files[name].whole:
                break
            deltas.append(f"{base.location}/{name}.delta")
        store.download(f"{base.location}/{name}", file, self._advance)
        for url in reversed(deltas):
            store.download(url, delta := file.with_name(".delta"), self._advance)
            apply_delta(delta, file)
            delta.unlink()

    def _verified(self, version: _Version, names: Iterable[str], copy: Path | None = None) -> str:
        for name, digest in checksums(Path(copy or version.location), names):
            if digest != version.manifest.files[name].checksum:
                raise ValueError(f"{name} does not match its checksum")
            self._advance()
        return version.location

    def _advance(self) -> None:
        self.progress += 1

    @contextmanager
    def _new_folder(self) -> Iterator[Path]:
        """Yields an empty folder. Once the caller has filled it without an error, the previous folder is deleted."""
        self._root = root = self._root or _scratch_folder(self)
        folder = Path(tempfile.mkdtemp(dir=root))
        try:
            yield folder
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise ConfigError(
                    f"{root.parent} has no room for a copy of the weights. Free some, or set TMPDIR for the engine."
                ) from None
            raise
        for old in set(root.iterdir()) - {folder}:
            shutil.rmtree(old, ignore_errors=True)


def _patches_since(held: str, version: _Version) -> list[_Version]:
    """The patches that lead from `held` to `version`, oldest first. The list is empty if no short chain does."""
    chain = []
    for earlier in islice(version.history(), MOST_PATCHES):
        chain.append(earlier)
        if not earlier.manifest.patch_from:
            break
        if earlier.manifest.patch_from == held:
            return chain[::-1]
    return []


def _scratch_folder(owner: object) -> Path:
    """A folder under $TMPDIR, which is locked while `owner` lives. Unlocked folders of killed processes are deleted."""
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
