"""Copies published versions to `weights.url`, as deltas where those are smaller.

A folder's manifest is written last, so a version that has one is complete. Every version can be
rebuilt from the last full copy before it, and nothing in such a chain is deleted while it is needed.
"""

import secrets
import tempfile
from collections.abc import Collection
from pathlib import Path

import msgspec

from buffer.errors import ConfigError
from rollout.errors import StoreUnavailable, WeightsUnreadable
from rollout.weights import store
from rollout.weights.deltas import write_delta
from rollout.weights.files import MANIFEST, Entry, Manifest, read_manifest
from trainer.weights import versions

SMALL_FILE = 2**12  # bytes; such a file always goes whole


def check_store(url: str) -> None:
    """Write a file there and delete it."""
    target = f"{url}/check-{secrets.token_hex(6)}"
    with tempfile.NamedTemporaryFile() as file:
        try:
            store.upload(Path(file.name), target)
            store.remove(target)
        except WeightsUnreadable:
            raise ConfigError(
                f"Cannot write to {url}: its bucket or folder does not exist. Check weights.url."
            ) from None
        except (StoreUnavailable, OSError) as error:
            raise ConfigError(f"{error} Check weights.url, and that its server is running.") from None


class Uploads:
    """`url` is this run's own folder in the store. Each method is safe to repeat after a failure."""

    def __init__(self, url: str, full_every: int) -> None:
        self.url = url
        self._full_every = full_every
        self._chains: list[list[str]] = []  # each is a full copy, then the deltas that follow it
        self._chain_bytes = 0
        self._previous: Path | None = None

    def put_whole(self, folder: Path) -> None:
        self._put(folder, None, whole=True)

    def put_version(self, folder: Path) -> int:
        """Returns the bytes that an engine on the version before must download."""
        if not self._chains:  # versions that earlier trainers left count as one chain, and are pruned as one
            names = store.names_in(self.url)
            self._chains.append([name for name in names if versions.parse(name) and name != folder.name])
        size = sum(file.stat().st_size for file in folder.iterdir())
        full = (
            self._previous is None or len(self._chains[-1]) >= self._full_every or self._chain_bytes >= size
        )
        sent, has_all = self._put(folder, self._previous, whole=full)
        if has_all:
            self._chains.append([])
        self._chains[-1].append(folder.name)
        self._chain_bytes = 0 if has_all else self._chain_bytes + sent
        self._previous = folder
        return sent

    def prune(self, in_use: Collection[str]) -> None:
        """`in_use` has the URLs that workers are loading."""
        newest = [name for chain in self._chains for name in chain][-versions.KEEP :]
        for chain in self._chains:
            if not any(name in newest or f"{self.url}/{name}" in in_use for name in chain):
                while chain:
                    store.remove(f"{self.url}/{chain[-1]}")
                    chain.pop()
        self._chains = [chain for chain in self._chains if chain]

    def _put(self, folder: Path, previous: Path | None, *, whole: bool) -> tuple[int, bool]:
        """Returns the bytes to download after `previous`, and whether every file went whole."""
        before = read_manifest(previous).files if previous else {}
        entries, sent = {}, 0
        with tempfile.NamedTemporaryFile() as temporary:
            scratch = Path(temporary.name)
            for name, entry in read_manifest(folder).files.items():
                url, size, start = f"{self.url}/{folder.name}/{name}", (folder / name).stat().st_size, ""
                if previous and name in before and SMALL_FILE < size == (previous / name).stat().st_size:
                    write_delta(previous / name, folder / name, scratch)
                    if scratch.stat().st_size < size:
                        store.upload(scratch, f"{url}.delta")
                        size, start = scratch.stat().st_size, before[name].checksum
                entries[name] = Entry(entry.checksum, whole or not start, start)
                if entries[name].whole:
                    store.upload(folder / name, url)
                sent += size
            scratch.write_bytes(msgspec.json.encode(Manifest(entries, previous.name if previous else None)))
            store.upload(scratch, f"{self.url}/{folder.name}/{MANIFEST}")
        return sent, all(entry.whole for entry in entries.values())
