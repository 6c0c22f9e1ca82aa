"""One process's connection to a run in Redis.

redis-py's own retries are off, because they can repeat a write without our knowing. Each call here is tried once,
and raises `RedisUnavailable` if it fails. The caller knows what is safe to do next.
"""

import hashlib
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from typing import Any
from urllib.parse import unquote_plus

import anyio
import msgspec
import redis.asyncio.retry
import redis.retry
from redis import exceptions
from redis.backoff import NoBackoff

from buffer.errors import ConfigError, RedisUnavailable
from buffer.messages import FORMAT
from buffer.settings import RUN_NAME
from buffer.text import without_password
from buffer.waiting import keep_trying

log = logging.getLogger(__name__)

OLDEST_REDIS = (6, 0)
REPLY_SECONDS = 30.0
LONGEST_BLOCK_SECONDS = 10.0
# If a worker dies between writing a group's tokens and committing the group, the tokens expire after this time.
ORPHAN_SECONDS = 600
DEFAULT_LARGEST_VALUE = 2**29

# A URL that is shared with another program may set these. They say how that program's client decodes replies, retries
# and pools its sockets, and not which server to use. This client has its own way to do each.
_CLIENT_OPTIONS = re.compile(
    r"decode_responses|encoding(_errors)?|legacy_responses|protocol|retry(_on_\w+)?|max_connections|timeout"
)
# These errors mean that the server is not the primary. After a failover, its address may lead to the new primary.
_FAILOVER_CODES = {"READONLY", "MASTERDOWN", "UNBLOCKED"}


class _Pool(redis.asyncio.ConnectionPool):
    """A pool whose sockets can all be renewed, without disturbing a call that is using one."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # A connection that is not in this set opens a new socket before its next call.
        self.current: set[Any] = set()

    async def ensure_connection(self, connection: Any) -> None:
        if connection not in self.current:
            await connection.disconnect(nowait=True)
            self.current.add(connection)
        await super().ensure_connection(connection)


class RedisConnection:
    def __init__(self, url: str, run: str, script: str) -> None:
        if not re.match(RUN_NAME, run):
            raise ConfigError(f"{run!r} cannot name a run. Use up to 64 letters, digits, '_', '.' or '-'.")
        self.address = without_password(url)
        self.prefix = f"saltstream:{run}:"
        url, self._ignored_options = _without_client_options(url)
        options: dict[str, Any] = {
            "socket_timeout": REPLY_SECONDS,
            "socket_connect_timeout": 5,
            "protocol": 2,
        }
        try:
            self._pool = _Pool.from_url(url, retry=redis.asyncio.retry.Retry(NoBackoff(), 0), **options)
            self._redis: Any = redis.asyncio.Redis.from_pool(self._pool)
            self._blocking = redis.Redis.from_url(url, retry=redis.retry.Retry(NoBackoff(), 0), **options)
            # Making a connection object checks the URL's options, and opens no socket.
            for pool in (self._redis.connection_pool, self._blocking.connection_pool):
                pool.connection_class(**pool.connection_kwargs)
        except (ValueError, TypeError, AttributeError, exceptions.RedisError) as error:
            if named := re.search(r"(?:argument|value for) '(\w+)'", str(error)):
                raise ConfigError(
                    f"The option {named[1]} of the Redis URL {self.address!r} cannot be used. Correct it, or remove it."
                ) from None
            raise ConfigError(
                f"{self.address!r} is not a Redis URL. Write it as redis://[user:password@]host:port, "
                "with any special character of the password percent-encoded."
            ) from None
        folder = resources.files("buffer.client") / "lua"
        self._script = (folder / "common.lua").read_text() + (folder / f"{script}.lua").read_text()
        self._sha = hashlib.sha1(self._script.encode(), usedforsecurity=False).hexdigest()

    async def connect(self, seconds: float, *, quiet: bool = False) -> None:
        """Wait for Redis to answer, and refuse one that could not keep a run."""
        try:
            info = await keep_trying(self.info, seconds)
        except RedisUnavailable as error:
            raise ConfigError(str(error)) from None
        if self._ignored_options and not quiet:
            log.info(
                f"Ignoring {', '.join(self._ignored_options)} in the Redis URL: Saltstream sets that itself"
            )
        if info:
            check_server(info, self.address)
        elif not quiet:
            log.warning(
                f"Redis at {self.address} does not let this user run INFO, so it goes unchecked. It must be a single "
                "server of version 6.0 or newer, with maxmemory-policy noeviction. Grant +info to have that checked."
            )

    async def info(self) -> dict[str, Any]:
        """The reply to INFO. It is empty if this user may not ask, or if the server has the command turned off."""
        with self._translated():
            try:
                return dict(await self._redis.info())
            except exceptions.ResponseError as error:
                # The error then names the command, as in "no permissions to run the 'info' command".
                if re.search(r"['`]info['`]", str(error), re.IGNORECASE):
                    return {}
                raise ConfigError(f"Redis at {self.address} cannot be used: {error}") from None

    async def data_folder(self) -> str:
        """Where the server keeps its files."""
        with self._translated():
            return str((await self._redis.config_get("dir")).get("dir", ""))

    async def erase_settings(self) -> None:
        """Remove the workers' settings from a server of our own, and from its log on disk. A resume sets them again."""
        keys = [f"saltstream:{run}:run" for run in await self.runs()]
        with self._translated():
            for key in keys:
                await self._redis.hdel(key, "spec")
            # A rewrite of the log that Redis has already begun would still have the settings, so ours must follow it.
            await self._until_rewritten()
            await self._redis.bgrewriteaof()
            await self._until_rewritten()

    async def _until_rewritten(self) -> None:
        while (state := await self.info())["aof_rewrite_in_progress"] or state["aof_rewrite_scheduled"]:
            await anyio.sleep(0.02)

    async def largest_value(self) -> int:
        """The most bytes that Redis takes in one value. If this user may not ask, we assume Redis's default."""
        with self._translated(), suppress(exceptions.ResponseError):
            reply = await self._redis.config_get("proto-max-bulk-len")
            return int(reply.get("proto-max-bulk-len") or DEFAULT_LARGEST_VALUE)
        return DEFAULT_LARGEST_VALUE

    async def call(self, op: str, args: dict[str, Any], blobs: dict[str, bytes] | None = None) -> bytes:
        """Run one operation of the script. `blobs` are keys to write first, in the same round trip."""
        command = (self._sha, 0, self.prefix, op, msgspec.json.encode(args))

        async def send() -> bytes:
            if not blobs:
                return bytes(await self._redis.evalsha(*command))
            pipeline = self._redis.pipeline(transaction=False)
            # redis-py sends a memoryview as it is, where it would copy bytes into the command.
            for name, blob in blobs.items():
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
        # A single MGET would block other clients until Redis had copied every value.
        for key in keys:
            pipeline.get(key)
        with self._translated():
            values = await anyio.to_thread.run_sync(pipeline.execute, abandon_on_cancel=True)
        # A missing value may mean that a failover has left this socket on the old server. Since the socket is only
        # used for reading, it would never get an error to say so.
        if None in values:
            self._reconnect()
        return values

    async def fetch_images(self, names: Collection[str]) -> dict[str, bytes] | None:
        """None if Redis has lost one."""
        files = await self.fetch([f"{self.prefix}image:{name}" for name in names]) if names else []
        return {name: file for name, file in zip(names, files, strict=True) if file} if all(files) else None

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
            # The caller's next call will fail too, and the caller retries that one.
            await anyio.sleep(0.05)

    async def close(self) -> None:
        self._blocking.close()
        with anyio.move_on_after(2, shield=True):
            await self._redis.aclose()

    def _reconnect(self) -> None:
        """Have the next calls look the address up again."""
        self._pool.current.clear()
        self._blocking.connection_pool.disconnect(inuse_connections=False)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """Turn redis-py's errors into `RedisUnavailable` if waiting may help, and into `ConfigError` if not."""
        where = f"Redis at {self.address}"
        try:
            yield
        except exceptions.AuthenticationError as error:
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
            if (
                isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError)
                or codes & _FAILOVER_CODES
            ):
                self._reconnect()
                raise RedisUnavailable(
                    f"{where} is a replica, and the URL must lead to the primary: {error}"
                ) from None
            if "MISCONF" in codes:
                raise RedisUnavailable(
                    f"{where} refuses writes, since it cannot save. If its disk is full, free some space: {error}"
                ) from None
            if codes & {"BUSY", "NOREPLICAS"}:
                raise RedisUnavailable(f"{where} refuses writes: {error}") from None
            if isinstance(error, exceptions.NoPermissionError) or re.search("ACL|user executing", str(error)):
                raise ConfigError(
                    f"{where} denied access ({error}). Give the URL's user ~saltstream:* +@all -@dangerous."
                ) from None
            raise


def _without_client_options(url: str) -> tuple[str, list[str]]:
    """The URL without `_CLIENT_OPTIONS`, and the names of the options that were removed."""
    address, _, query = url.partition("?")
    options = {unquote_plus(option.partition("=")[0]): option for option in query.split("&")}
    removed = [name for name in options if _CLIENT_OPTIONS.fullmatch(name)]
    kept = "&".join(option for name, option in options.items() if name not in removed)
    return (f"{address}?{kept}" if removed else url), removed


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
        raise ConfigError(
            f"This run's Redis data has format {found}, from a newer Saltstream. Upgrade this one."
        )
