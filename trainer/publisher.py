"""Puts each version where engines will look for it, and removes those that none needs any more."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from anyio.to_thread import run_sync

from buffer.waiting import keep_trying
from rollout.chat import Chat
from rollout.weights.files import seal
from trainer import versions
from trainer.folder import RunFolder
from trainer.settings import Config
from trainer.team import Team
from trainer.uploads import Uploads

T = TypeVar("T")


class Publisher:
    def __init__(self, config: Config, folder: RunFolder, team: Team, run_id: str, lineage: str) -> None:
        self.lineage = lineage
        self._config = config
        self._folder = folder
        self._team = team
        url, full_every = config.weights.url, config.weights.full_every
        self._uploads = Uploads(f"{url}/{run_id}", full_every) if url else None

    async def put_chat(self, chat: Chat) -> str:
        """Returns its location."""
        path = self._folder.path / versions.FOLDER / "chat"
        with self._folder.creating(path, durable=True) as staged:
            staged.mkdir()
            chat.save(staged)
            seal(staged)
        if uploads := self._uploads:
            await self._in_store(lambda: uploads.put_whole(path))
        return self._location(path)

    async def put_version(self, version: int) -> tuple[str, int]:
        """Returns its location, and the bytes that an engine on the version before must read."""
        path = versions.version_path(self._folder.path, self.lineage, version)
        size = await run_sync(self._write, path)
        if uploads := self._uploads:
            size = await self._in_store(lambda: uploads.put_version(path))
        return self._location(path), size

    async def prune(self, in_use: Collection[str]) -> None:
        if not self._config.run.audit:
            await run_sync(versions.prune, self._folder, in_use)
        if uploads := self._uploads:
            await self._in_store(lambda: uploads.prune(in_use))

    def _write(self, path: Path) -> int:
        with self._folder.creating(path) as staged:
            self._team.save_weights(staged, self._config.model.dtype or "float32")
            seal(staged)
            return sum(file.stat().st_size for file in staged.iterdir())

    def _location(self, path: Path) -> str:
        return f"{self._uploads.url}/{path.name}" if self._uploads else str(path)

    async def _in_store(self, action: Callable[[], T]) -> T:
        def as_owner() -> T:
            with self._folder.writing(f"a version for {self._config.weights.url}"):
                self._folder.check_owner()
                return action()

        return await keep_trying(
            lambda: run_sync(as_owner, abandon_on_cancel=True), self._config.engine.timeout_s
        )
