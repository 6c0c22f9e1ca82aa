"""Writes each version where engines look for it, announces it, and removes those that none needs any more."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from anyio.to_thread import run_sync

from buffer.client.consumer import Consumer
from buffer.messages import Position, Probe, Weights
from buffer.waiting import keep_trying
from rollout.chat.template import Chat
from rollout.model.weights.files import write_manifest
from rollout.model.weights.patches import patch_files
from rollout.settings import WorkerSpec
from trainer.publish import versions
from trainer.publish.uploads import Uploads
from trainer.publish.writer import VersionWriter, WeightSource
from trainer.run_folder.folder import RunFolder
from trainer.settings import Config

T = TypeVar("T")

PROBE_TEXT = "At 7 the harbour opened, and the first of 24 boats left with its nets, ice and a small dog."
PROBE_TOKENS = 24


class Publisher:
    def __init__(
        self, config: Config, folder: RunFolder, learners: WeightSource, consumer: Consumer, lineage: str
    ) -> None:
        self._config = config
        self._folder = folder
        self._learners = learners
        self._consumer = consumer
        self._lineage = lineage
        self._probe = Probe([], [])
        self._uploads: Uploads | None = None
        self._writer = VersionWriter(config, learners)

    async def open_run(self, run_id: str, spec: WorkerSpec, chat: Chat, position: Position) -> int:
        """Publish the tokenizer and the starting weights. Returns how many groups in Redis are still good."""
        if url := self._config.weights.url:
            self._uploads = Uploads(f"{url}/{run_id}")
        path = self._folder.path / versions.FOLDER / "chat"
        with self._folder.creating(path, durable=True) as staged:
            staged.mkdir()
            chat.save(staged)
            write_manifest(staged)
        await self._in_store(lambda uploads: uploads.put(path))
        spec = msgspec.structs.replace(spec, chat_folder=self._location(path))
        length = min(PROBE_TOKENS, spec.max_context_tokens - 1)
        self._probe = Probe(list(chat.encode(PROBE_TEXT))[:length], [])
        await run_sync(self.take_probe)
        weights, _ = await self._put(position.step)
        return await self._consumer.start(run_id, msgspec.json.encode(spec).decode(), weights, position)

    def take_probe(self) -> float:
        """Score the probe text, and return the seconds that took. Sharded ranks can do so only between passes."""
        began = time.monotonic()
        self._probe = self._learners.probe(self._probe.tokens)
        return time.monotonic() - began

    async def publish(self, version: int) -> dict[str, float]:
        """Write and announce a version, and delete the unused ones. Returns the metrics of publishing."""
        began = time.monotonic()
        # Making room first lowers the peak on disk, and the new files reuse the memory that cached the old ones.
        await self._prune(versions.KEEP - 1)
        weights, size = await self._put(version)
        await self._consumer.publish(weights)
        metrics = {"publish_bytes": size, "publish_seconds": time.monotonic() - began}
        in_use = await self._prune(versions.KEEP)
        await self._in_store(lambda uploads: uploads.prune(in_use))
        return metrics

    async def _prune(self, keep: int) -> set[str]:
        """Delete unused versions from the run folder. Returns the locations of those that workers are loading."""
        in_use = {worker.loading for worker in (await self._consumer.overview()).workers}
        if not self._config.run.audit:
            await run_sync(versions.prune, self._folder, in_use, keep)
        return in_use

    async def _put(self, version: int) -> tuple[Weights, int]:
        """Write and upload a version. Also returns the bytes that an engine on the version before must read."""
        path = versions.version_path(self._folder.path, self._lineage, version)
        await run_sync(self._write, path, version)
        await self._in_store(lambda uploads: uploads.put_version(path))
        size = sum(file.stat().st_size for file in patch_files(path) or path.iterdir())
        return Weights(self._lineage, version, self._location(path), self._probe), size

    def _write(self, path: Path, version: int) -> None:
        with self._folder.creating(path) as staged:
            self._writer.write(staged, path.name, version)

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
