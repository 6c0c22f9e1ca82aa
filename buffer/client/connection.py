"""One process's connection to a run in Redis.

redis-py's own retries are off, since they can repeat a write unseen. Each call here is tried once
and raises `RedisUnavailable`; the two sides of the buffer know what is safe to do next.
"""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from typing import Any

import anyio
import msgspec
import redis.asyncio.retry
import redis.retry
from redis import exceptions
from redis.backoff import NoBackoff

from buffer.cli import without_password
from buffer.errors import ConfigError, RedisUnavailable
from buffer.messages import FORMAT
from buffer.settings import RUN_NAME
from buffer.waiting import keep_trying

log = logging.getLogger(__name__)

OLDEST_REDIS = (6, 0)
REPLY_SECONDS = 30.0
LONGEST_BLOCK_SECONDS = 10.0
ORPHAN_SECONDS = 600  # tokens expire after this if their worker dies before committing them


class RedisConnection:
    def __init__(self, url: str, run: str, script: str) -> None:
        if not re.match(RUN_NAME, run):
            raise ConfigError(f"{run!r} cannot name a run. Use up to 64 letters, digits, '_', '.' or '-'.")
        self.address = without_password(url)
        self.prefix = f"saltstream:{run}:"
        options: dict[str, Any] = {
            "socket_timeout": REPLY_SECONDS,
            "socket_connect_timeout": 5,
            "protocol": 2,
        }
        try:
            self._redis: Any = redis.asyncio.Redis.from_url(
                url, retry=redis.asyncio.retry.Retry(NoBackoff(), 0), **options
            )
            self._blocking = redis.Redis.from_url(url, retry=redis.retry.Retry(NoBackoff(), 0), **options)
        except ValueError:
            raise ConfigError(
                f"{self.address!r} is not a Redis URL. Write it as redis://[user:password@]host:port, "
                "with any special character of the password percent-encoded."
            ) from None
        folder = resources.files("buffer.client") / "lua"
        self._script = (folder / "common.lua").read_text() + (folder / f"{script}.lua").read_text()
        self._sha = hashlib.sha1(self._script.encode(), usedforsecurity=False).hexdigest()

    async def connect(self, seconds: float) -> None:
        """Wait for Redis to answer, and refuse one that could not keep a run."""
        try:
            info = await keep_trying(self.info, seconds)
        except RedisUnavailable as error:
            raise ConfigError(str(error)) from None
        check_server(info, self.address)

    async def info(self) -> dict[str, Any]:
        with self._translated():
            try:
                return dict(await self._redis.info())
            except exceptions.ResponseError as error:
                raise ConfigError(f"Redis at {self.address} cannot be used: {error}") from None

    async def call(self, op: str, args: dict[str, Any], blobs: dict[str, bytes] | None = None) -> bytes:
        """Run one operation of the script. `blobs` are keys to write first, in the same round trip."""
        command = (self._sha, 0, self.prefix, op, msgspec.json.encode(args))

        async def send() -> bytes:
            if not blobs:
                return bytes(await self._redis.evalsha(*command))
            pipeline = self._redis.pipeline(transaction=False)
            for name, blob in blobs.items():  # a memoryview is not copied into the command
                pipeline.set(self.prefix + name, memoryview(blob), nx=True, ex=ORPHAN_SECONDS)
            replies = await pipeline.evalsha(*command).execute(raise_on_error=False)
            for reply in replies:
                if isinstance(reply, Exception):
                    raise reply
            return bytes(replies[-1])

        with self._translated():
            try:
                return await send()
            except exceptions.NoScriptError:
                await self._redis.script_load(self._script)
                return await send()

    async def fetch(self, keys: list[str]) -> list[bytes | None]:
        """Read large values. The blocking client, in a thread, does so twice as fast as the asyncio one."""
        pipeline = self._blocking.pipeline(transaction=False)
        for key in keys:  # a single MGET would block other clients until Redis had copied every value
            pipeline.get(key)
        with self._translated():
            return await anyio.to_thread.run_sync(pipeline.execute, abandon_on_cancel=True)

    async def runs(self) -> list[str]:
        """The names of all runs in this Redis."""
        with self._translated():
            keys = [key async for key in self._redis.scan_iter("saltstream:*:run", count=10_000)]
        return sorted(key.decode(errors="replace").split(":")[1] for key in keys if key.count(b":") == 2)

    async def wait(self, cursors: dict[str, str], seconds: float) -> None:
        """Block until one of the streams has grown past its cursor, or `seconds` have passed."""
        millis = max(1, int(1000 * min(seconds, LONGEST_BLOCK_SECONDS)))
        try:
            with self._translated():
                await self._redis.xread(cursors, count=1, block=millis)
        except RedisUnavailable:
            await anyio.sleep(0.05)  # the caller's next call will fail too, and is retried there

    async def close(self) -> None:
        self._blocking.close()
        with anyio.move_on_after(2, shield=True):
            await self._redis.aclose()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        where = f"Redis at {self.address}"
        try:
            yield
        except (exceptions.AuthenticationError, exceptions.NoPermissionError) as error:
            raise ConfigError(
                f"{where} denied access ({error}). Check the URL's user and password."
            ) from None
        except (exceptions.ConnectionError, exceptions.TimeoutError, OSError) as error:
            reason = str(error).rstrip(".")
            raise RedisUnavailable(
                f"Cannot reach {where} ({reason}). Start it, or correct the URL."
            ) from None
        except exceptions.InvalidResponse:
            raise ConfigError(f"The server at {self.address} is not Redis. Correct the URL.") from None
        except exceptions.ResponseError as error:
            # redis-py has a class for only some of Redis's error codes, and Redis 6 nests them in a script's error.
            codes = set(re.findall(r"\b[A-Z]{3,}\b", str(error)))
            if isinstance(error, exceptions.OutOfMemoryError) or "OOM" in codes:
                raise RedisUnavailable(f"{where} is full. Raise its maxmemory, or free some.") from None
            if isinstance(error, exceptions.ReadOnlyError) or codes & {"MISCONF", "BUSY", "READONLY"}:
                raise RedisUnavailable(f"{where} refuses writes: {error}") from None
            raise


def check_server(info: dict[str, Any], address: str) -> None:
    version = str(info["redis_version"])
    if tuple(map(int, version.split(".")[:2])) < OLDEST_REDIS:
        raise ConfigError(f"Redis at {address} is version {version}. Use 6.0 or newer.")
    if info.get("cluster_enabled"):
        raise ConfigError(f"Redis at {address} is a cluster. Use a single server.")
    policy = info.get("maxmemory_policy", "noeviction")
    if policy != "noeviction":
        problem = (
            f"Redis at {address} has maxmemory-policy {policy}, which deletes a run's data when memory "
            "is short. Run: CONFIG SET maxmemory-policy noeviction"
        )
        if info.get("maxmemory"):
            raise ConfigError(problem)
        log.warning(problem)


def check_format(found: int) -> None:
    if found > FORMAT:
        raise ConfigError(f"This run's Redis data has format {found}, from a newer Saltstream. Upgrade.")
