"""Copies published versions to `weights.url`, and deletes them there.

A folder's manifest is uploaded last, so a version that has one is complete. A whole version and the patches after it
form a chain. Each version in a chain is rebuilt from those before it, so a chain is only ever deleted as a whole.
"""

import secrets
import tempfile
from collections.abc import Collection
from pathlib import Path

from buffer.errors import ConfigError
from rollout.errors import StoreUnavailable, WeightsUnreadable
from rollout.model.weights import store
from rollout.model.weights.files import MANIFEST, read_manifest
from trainer.run_folder import versions


def check_store(url: str) -> None:
    """Check that we can use the store, by writing a file there and deleting it."""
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

    def __init__(self, url: str) -> None:
        self.url = url
        # The names of the folders in each chain, oldest first.
        self._chains: list[list[str]] = []

    def put(self, folder: Path) -> None:
        for name in (*read_manifest(folder).files, MANIFEST):
            store.upload(folder / name, f"{self.url}/{folder.name}/{name}")

    def put_version(self, folder: Path) -> None:
        # All the versions that earlier trainers of this run left count as one chain.
        if not self._chains:
            names = store.names_in(self.url)
            self._chains.append([name for name in names if versions.parse(name) and name != folder.name])
        self.put(folder)
        if versions.is_whole(folder):
            self._chains.append([])
        self._chains[-1].append(folder.name)

    def prune(self, in_use: Collection[str]) -> None:
        """Delete each chain that has none of the newest versions, and none of the URLs `in_use` by workers."""
        newest = [name for chain in self._chains for name in chain][-versions.KEEP :]
        for chain in self._chains:
            if not any(name in newest or f"{self.url}/{name}" in in_use for name in chain):
                while chain:
                    store.remove(f"{self.url}/{chain[-1]}")
                    chain.pop()
        self._chains = [chain for chain in self._chains if chain]
