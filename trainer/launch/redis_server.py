"""The private Redis: on loopback with a random password, kept in the run folder, always at one URL."""

import errno
import logging
import os
import secrets
import shutil
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import anyio

from buffer.client.connection import RedisConnection
from buffer.errors import ConfigError, RedisUnavailable, SaltstreamError
from buffer.waiting import Reminder
from trainer.launch.supervisor import Exit, Service, free_port, supervise
from trainer.run_folder.folder import RunFolder, WriteFailed
from trainer.run_folder.layout import LOGS, PRIVATE, REDIS, REDIS_URL_FILE
from trainer.run_folder.state import private_redis_url

log = logging.getLogger(__name__)

# This variable has the address by which other hosts reach this one. With it, Redis listens on every interface.
REDIS_HOST = "SALTSTREAM_REDIS_HOST"
ERASE_SECONDS = 30
START_SECONDS = 120
ANSWER_SECONDS = 2
# A disk with less than this to spare counts as full, since we know only roughly how much Redis failed to write.
SPARE_BYTES = 2**20


def find_server(otherwise: str = "or set redis.url to a running one") -> str:
    path = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
    program = shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)
    if program is None:
        raise ConfigError(
            "redis-server is not on PATH. Install it (apt install redis-server, brew install redis, or "
            f"conda install -c conda-forge redis-server), {otherwise}."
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


class _RedisServer(Service):
    name = "The private Redis"

    def __init__(self, folder: RunFolder, frozen_s: float) -> None:
        self._data = folder.path / REDIS
        self.command = [find_server(), str(self._data / "redis.conf"), "--dir", str(self._data)]
        self.log = folder.path / LOGS / "redis.log"
        self.ready = anyio.Event()
        self._folder = folder
        self._host = os.environ.get(REDIS_HOST)
        self._frozen_s = frozen_s
        self._failed_starts = 0  # in a row
        try:
            known = urlsplit(private_redis_url(folder.path) or "")
            port, password = known.port, known.password
        except (OSError, ValueError):
            port = password = None
        self._port = port or free_port()
        self._password = password if password and password.isalnum() else secrets.token_hex(16)

    @property
    def url(self) -> str:
        return f"redis://default:{self._password}@{self._host or '127.0.0.1'}:{self._port}/0"

    async def claim_port(self) -> None:
        """Settle on a port. If this run's earlier server still answers there, it is used for as long as it lives."""
        with anyio.move_on_after(10):
            while _in_use(self._port) and not await self._answers():
                await anyio.sleep(0.1)
        if await self._answers() and await self._is_ours():
            self.ready.set()
        elif _in_use(self._port):
            log.warning(
                f"Another program has port {self._port}, so the private Redis moves. See {REDIS_URL_FILE}"
            )
            self._port, self._password = free_port(), secrets.token_hex(16)
        self._folder.write_text(REDIS_URL_FILE, self.url + "\n", 0o600)

    async def before_start(self) -> None:
        remind = Reminder()
        # An earlier server must have gone first, or the two would write the same files.
        while _in_use(self._port):
            if not self.ready.is_set():
                remind(f"The private Redis is waiting for port {self._port}")
            await anyio.sleep(0.2)
        self._folder.check_owner()
        with self._folder.writing(self._data):
            self._data.mkdir(0o700, exist_ok=True)
        bind = "0.0.0.0" if self._host else "127.0.0.1"
        settings = f'bind {bind}\nport {self._port}\nrequirepass {self._password}\nappendonly yes\nsave ""\n'
        self._folder.write_text(f"{REDIS}/redis.conf", settings, 0o600)
        # The start counts as failed until `until_frozen` gets an answer.
        self._failed_starts += 1

    async def until_frozen(self) -> None:
        with anyio.move_on_after(START_SECONDS):
            while not await self._answers():
                await anyio.sleep(0.02)
            self.ready.set()
            self._failed_starts = 0
        # Silence is counted in unanswered probes and not by the clock. Otherwise a trainer that was itself
        # paused would take Redis for frozen when it woke up.
        silence = 0.0
        while silence <= self._frozen_s and not self._failed_starts:
            await anyio.sleep(0.2 if silence else ANSWER_SECONDS)
            silence = 0.0 if await self._answers() else silence + ANSWER_SECONDS

    def should_restart(self, ended: Exit) -> bool:
        self._check_room(0)
        if self._failed_starts == 0:
            log.warning("The private Redis has stopped. Starting it again")
        elif self._failed_starts == 2 and ended.code > 0:
            # Its saved data is probably damaged. The trainer can rebuild all that the run needs.
            log.warning(
                f"The private Redis cannot start on its saved data, so it starts empty. See {self.log}"
            )
            self._folder.discard(self._data)
        elif self._failed_starts == 5:
            raise SaltstreamError(f"The private Redis does not start. {ended.reason}")
        return True

    async def erase_private_text(self) -> None:
        """Remove the task's arguments from Redis's files. Workers got them through Redis, and they may be secret."""
        if not (self.ready.is_set() and (self._folder.path / PRIVATE).exists()):
            return
        connection = RedisConnection(self.url, "any", "trainer")
        try:
            with anyio.move_on_after(ERASE_SECONDS, shield=True), suppress(SaltstreamError):
                self._folder.check_owner()
                await connection.erase_settings()
        finally:
            await connection.close()

    def _check_room(self, size: int) -> None:
        with suppress(OSError):
            if shutil.disk_usage(self._data).free < size + SPARE_BYTES:
                raise WriteFailed(self._data, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))

    async def _is_ours(self) -> bool:
        """Whether the server keeps its data in this folder. That of a copied folder has the same port and password."""
        connection = RedisConnection(self.url, "any", "trainer")
        try:
            with anyio.move_on_after(ANSWER_SECONDS), suppress(SaltstreamError, OSError):
                return self._data.samefile(await connection.data_folder())
        finally:
            await connection.close()
        return False

    async def _answers(self) -> bool:
        connection = RedisConnection(self.url, "any", "trainer")
        try:
            with anyio.move_on_after(ANSWER_SECONDS):
                info = await connection.info()
                # A Redis that cannot save refuses writes, and its clients would retry for minutes on a full disk.
                if info.get("aof_last_write_status") == "err":
                    self._check_room(info.get("aof_buffer_length", 0))
                return not info.get("loading")
        except (RedisUnavailable, ConfigError):
            pass
        finally:
            await connection.close()
        return False


@asynccontextmanager
async def private_redis(folder: RunFolder, lease_s: float) -> AsyncIterator[str]:
    """Yields the URL of a Redis that is restarted whenever it dies, or is silent for three leases."""
    server, lifetime = _RedisServer(folder, 3 * lease_s), anyio.CancelScope(shield=True)

    async def keep_running() -> None:
        # Redis is shielded from Ctrl-C, because everything else needs it while shutting down.
        with lifetime:
            await supervise(server, folder)

    await server.claim_port()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(keep_running)
        try:
            await server.ready.wait()
            yield server.url
        finally:
            try:
                await server.erase_private_text()
            finally:
                lifetime.cancel()
