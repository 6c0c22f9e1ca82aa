"""Writes each version where engines look for it, announces it, and deletes those that no engine needs any more.

A version's folder holds a patch, the whole weights, or both. docs/deployment.md has the format.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
from anyio.to_thread import run_sync

from buffer.client.consumer import Consumer
from buffer.messages import Position, Probe, Weights
from buffer.waiting import keep_trying
from rollout.chat.template import Chat
from rollout.model.weights.files import MANIFEST, checksum, write_manifest
from rollout.model.weights.patches import patch_files
from rollout.settings import Dtype, WorkerSpec
from trainer.publish.uploads import Uploads
from trainer.run_folder import versions
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.layout import VERSIONS
from trainer.settings import Config

T = TypeVar("T")

PROBE_TEXT = "At 7 the harbour opened, and the first of 24 boats left with its nets, ice and a small dog."
PROBE_TOKENS = 24


class WeightSource(Protocol):
    """A `LearnerGroup`, or a `FrozenModel`."""

    def probe(self, tokens: list[int]) -> Probe: ...

    def save_weights(self, folder: Path, dtype: Dtype) -> None: ...

    def save_patch(self, folder: Path) -> bool: ...


class Publisher:
    def __init__(
        self, config: Config, folder: RunFolder, learners: WeightSource, consumer: Consumer, lineage: str
    ) -> None:
        self._config = config
        self._folder = folder
        self._learners = learners
        self._consumer = consumer
        self._lineage = lineage
        self._uploads: Uploads | None = None
        # The fields of a manifest that tie a patch to the last version.
        self._link: dict[str, str] = {}
        self._since_whole = 0
        # Every version is announced with its logprobs for these tokens, which `open_run` chooses.
        self.probe_tokens: list[int] = []

    async def open_run(self, run_id: str, spec: WorkerSpec, chat: Chat, position: Position) -> int:
        """Publish the tokenizer and the starting weights. Returns how many groups in Redis are still good."""
        if url := self._config.weights.url:
            self._uploads = Uploads(f"{url}/{run_id}")
        path = self._folder.path / VERSIONS / "chat"
        with self._folder.creating(path, durable=True) as staged:
            staged.mkdir()
            chat.save(staged)
            write_manifest(staged)
        await self._in_store(lambda uploads: uploads.put(path))
        spec = msgspec.structs.replace(spec, chat_folder=self._location(path))
        length = min(PROBE_TOKENS, spec.max_context_tokens - 1)
        self.probe_tokens = list(chat.encode(PROBE_TEXT))[:length]
        probe = await run_sync(self._learners.probe, self.probe_tokens)
        path = await self._write_and_upload(position.step)
        weights = Weights(self._lineage, position.step, self._location(path), probe)
        return await self._consumer.start(run_id, msgspec.json.encode(spec).decode(), weights, position)

    async def publish(self, version: int, probe: Probe) -> dict[str, float]:
        """Write and announce a version, and delete the unused ones. Returns the metrics of publishing."""
        began = time.monotonic()
        # Deleting an old version first lowers the peak on disk, and lets the new files reuse its page cache.
        await self._prune(versions.KEEP - 1)
        path = await self._write_and_upload(version)
        # An engine that has the previous version reads only the patch, if there is one.
        size = sum(file.stat().st_size for file in patch_files(path) or path.iterdir())
        await self._consumer.publish(Weights(self._lineage, version, self._location(path), probe))
        metrics = {"publish_bytes": size, "publish_seconds": time.monotonic() - began}
        in_use = await self._prune(versions.KEEP)
        await self._in_store(lambda uploads: uploads.prune(in_use))
        return metrics

    def write(self, version: int) -> Path:
        """Write a version into the run folder, and return its path. Call this for every version in turn."""
        config = self._config
        path = versions.version_path(self._folder.path, self._lineage, version)
        whole_is_due = self._since_whole >= config.weights.full_every or version == config.trainer.steps
        with self._folder.creating(path) as staged:
            staged.mkdir(parents=True)
            patched = bool(self._link) and self._learners.save_patch(staged)
            whole = not patched or whole_is_due or config.run.audit
            if whole:
                self._learners.save_weights(staged, config.model.dtype or "float32")
            write_manifest(staged, **(self._link if patched else {}))
            self._link = {"previous": path.name, "patch_from": checksum(staged / MANIFEST)}
        self._since_whole = 1 if whole else self._since_whole + 1
        return path

    async def _write_and_upload(self, version: int) -> Path:
        path = await run_sync(self.write, version)
        await self._in_store(lambda uploads: uploads.put_version(path))
        return path

    async def _prune(self, keep: int) -> set[str]:
        """Delete unused versions from the run folder. Returns the locations of those that workers are loading."""
        in_use = {worker.loading for worker in (await self._consumer.overview()).workers}
        if not self._config.run.audit:
            await run_sync(versions.prune, self._folder, in_use, keep)
        return in_use

    def _location(self, path: Path) -> str:
        return f"{self._uploads.url}/{path.name}" if self._uploads else str(path)

    async def _in_store(self, action: Callable[[Uploads], T]) -> T | None:
        """Act on the store at `weights.url`, if there is one, and retry while it cannot be reached."""
        if (uploads := self._uploads) is None:
            return None

        def as_owner() -> T:
            with self._folder.writing(f"a version for {self._config.weights.url}"):
                self._folder.check_owner()
                return action(uploads)

        return await keep_trying(
            lambda: run_sync(as_owner, abandon_on_cancel=True), self._config.engine.timeout_s
        )
