"""The private Redis: on loopback with a random password, kept in the run folder, always at one URL."""

import itertools
import logging
import os
import secrets
import shutil
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import anyio

from buffer.errors import ConfigError, RedisUnavailable, SaltstreamError
from buffer.link import Link
from trainer.children import Child, free_port
from trainer.folder import RunFolder

log = logging.getLogger(__name__)

URL_FILE = "redis.url"
START_SECONDS = 120
ANSWER_SECONDS = 2


def find_server() -> str:
    path = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
    program = shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)
    if program is None:
        raise ConfigError(
            "redis-server is not on PATH. Install it (apt install redis-server, brew install redis, or "
            "conda install -c conda-forge redis-server), or set redis.url to a running one."
        )
    return program


def _in_use(port: int) -> bool:
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(("127.0.0.1", port))
        except OSError:
            return True
    return False


class _Server:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._data = folder.path / "redis"
        self._child: Child | None = None
        try:
            known = urlsplit((folder.path / URL_FILE).read_text().strip())
            port, password = known.port, known.password
        except (OSError, ValueError):
            port = password = None
        self._port = port or free_port()
        self._password = password if password and password.isalnum() else secrets.token_hex(16)

    @property
    def url(self) -> str:
        return f"redis://default:{self._password}@127.0.0.1:{self._port}/0"

    async def start(self) -> None:
        """Use the server of an earlier trainer while it lives, since both would write the same files."""
        with anyio.move_on_after(10):
            while _in_use(self._port) and not await self._answers():
                await anyio.sleep(0.1)
        if _in_use(self._port) and not await self._answers():
            log.warning(f"Another program has port {self._port}, so the private Redis moves. See {URL_FILE}")
            self._port = free_port()
        self._folder.write_text(URL_FILE, self.url + "\n", 0o600)
        if not _in_use(self._port):
            await self._launch()

    async def supervise(self, frozen_s: float) -> None:
        unanswered = 0.0
        for tick in itertools.count():
            await anyio.sleep(0.2)
            if self._child and self._child.exit_code is None and (unanswered or tick % 10 == 0):
                unanswered = 0.0 if await self._answers() else unanswered + ANSWER_SECONDS
                if unanswered > frozen_s:
                    await self._child.stop(grace=0)
                    unanswered = 0.0
            if (self._child is None or self._child.exit_code is not None) and not _in_use(self._port):
                self._folder.check_owner()
                log.warning("The private Redis has stopped. Starting it again")
                await self._launch()

    async def stop(self) -> None:
        if self._child:
            await self._child.stop()

    async def _launch(self) -> None:
        """A server that exits by itself cannot read its data. The trainer can rebuild that."""
        for attempt in range(5):
            await self.stop()
            with self._folder.writing(self._data):
                self._data.mkdir(0o700, exist_ok=True)
                settings = f"bind 127.0.0.1\nport {self._port}\nrequirepass {self._password}\n"
                self._folder.write_text("redis/redis.conf", settings + 'appendonly yes\nsave ""\n', 0o600)
                command = [find_server(), str(self._data / "redis.conf"), "--dir", str(self._data)]
                child = self._child = Child(command, self._folder.path / "logs" / "redis.log")
            with anyio.move_on_after(START_SECONDS):
                while child.exit_code is None:
                    if await self._answers():
                        return
                    await anyio.sleep(0.02)
            if attempt == 1 and (child.exit_code or 0) > 0:
                log.warning(
                    f"The private Redis cannot start on its saved data, so it starts empty. See {child.log}"
                )
                self._folder.discard(self._data)
        raise SaltstreamError(f"The private Redis does not start. {child.last_words()}")

    async def _answers(self) -> bool:
        link = Link(self.url, "any", "trainer")
        try:
            with anyio.move_on_after(ANSWER_SECONDS):
                return not (await link.info()).get("loading")
        except (RedisUnavailable, ConfigError):
            pass
        finally:
            await link.close()
        return False


@asynccontextmanager
async def private_redis(folder: RunFolder, lease_s: float) -> AsyncIterator[str]:
    """Yields the URL of a Redis that is restarted whenever it dies, or is silent for three leases."""
    server = _Server(folder)
    try:
        await server.start()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.supervise, 3 * lease_s)
            yield server.url
            tasks.cancel_scope.cancel()
    finally:
        await server.stop()
