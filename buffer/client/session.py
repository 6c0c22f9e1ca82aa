"""The trainer's hold on a run in Redis.

Only one trainer at a time may write to a run. Its calls are numbered, so that it notices if Redis has missed or
forgotten one.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from buffer.client.connection import RedisConnection, check_format
from buffer.errors import ConfigError, RedisUnavailable, Replaced, SaltstreamError
from buffer.messages import FORMAT, Prompt, image_keys, names_only
from buffer.settings import RedisSettings
from buffer.waiting import Reminder, keep_trying

log = logging.getLogger(__name__)
T = TypeVar("T")


class RedisOutOfSync(RedisUnavailable):
    """Redis does not hold what the trainer put there."""


class _Grant(Struct):
    term: int = 0
    replaced: bool = False
    format: int = FORMAT
    holder: str = ""
    deadline: int = 0


class _Verdict(Struct):
    fault: Literal["replaced", "out_of_order"] | None = None
    lost: Literal["behind", "empty"] | None = None


_LOSSES = {
    "empty": "Redis came back empty.",
    "behind": "Redis came back with older data than the trainer had written.",
    None: "Redis received the trainer's calls out of order.",
}


class Session:
    """Runs the trainer's actions one at a time, and calls `repair` if one failed or Redis lost data."""

    def __init__(
        self, connection: RedisConnection, settings: RedisSettings, repair: Callable[[], Awaitable[object]]
    ) -> None:
        self._connection = connection
        self._settings = settings
        self._repair = repair
        self._term = 0
        self._serial = self._confirmed = 0
        self._needs_repair = self._explained = False
        self._lock = anyio.Lock()
        self.lease_ms = int(1000 * settings.lease_s)

    async def acquire(self, home: str) -> None:
        """Take the run. If a trainer from another `home` has it, wait for its lease to end, or fail if it renews."""
        args = {
            "home": home,
            "format": FORMAT,
            "lease_ms": self.lease_ms,
            "term": self._term,
            "serial": self._serial,
        }
        first_deadline = None
        remind = Reminder(delay=0)
        while True:
            raw = await keep_trying(lambda: self._connection.call("acquire", args), self._settings.timeout_s)
            grant = msgspec.json.decode(raw, type=_Grant)
            check_format(grant.format)
            if grant.replaced:
                raise Replaced
            if grant.term:
                self._term = grant.term
                return
            first_deadline = first_deadline or grant.deadline
            if grant.deadline > first_deadline:
                raise ConfigError(
                    f"This run already has a live trainer ({grant.holder}). Stop it, or set another run.name. "
                    "A copy of a run's folder can take another name once it has a run.dir of its own."
                )
            remind(f"Waiting to see whether this run's last trainer ({grant.holder}) is alive")
            await anyio.sleep(0.2)

    async def resign(self) -> None:
        """Let the next trainer start without waiting for the lease to end. It is tried only once."""
        with anyio.move_on_after(2, shield=True), suppress(SaltstreamError):
            await self._connection.call("resign", {"term": self._term})

    async def do(self, action: Callable[[], Awaitable[T]]) -> T:
        """Run `action`, which may `call`. After a failure, repair Redis and run it again."""

        async def attempt() -> T:
            async with self._lock:
                try:
                    if self._needs_repair:
                        await self._repair()
                    # The flag stays set if the action fails, or is cancelled half-way.
                    self._needs_repair = True
                    result = await action()
                except RedisOutOfSync as error:
                    await self._explain(str(error))
                    raise
                self._needs_repair = False
                return result

        return await keep_trying(attempt, self._settings.timeout_s)

    async def call(self, op: str, reply: type[T], prompts: Sequence[Prompt] = (), **args: Any) -> T:
        """The images of `prompts` are written first, each under a key of its own."""
        blobs = {key: file for prompt in prompts for key, file in image_keys(prompt.images).items()}
        args["prompts"] = [replace(prompt, images=names_only(prompt.images)) for prompt in prompts]
        self._serial += 1
        order = {"term": self._term, "serial": self._serial, "confirmed": self._confirmed}
        raw = await self._connection.call(op, order | args, blobs)
        verdict = msgspec.json.decode(raw, type=_Verdict)
        if verdict.fault == "replaced":
            raise Replaced
        if verdict.fault:
            raise RedisOutOfSync(_LOSSES[verdict.lost])
        if verdict.lost and not self._explained:
            await self._explain(_LOSSES[verdict.lost])
        self._confirmed, self._explained = self._serial, False
        return msgspec.json.decode(raw, type=reply)

    async def _explain(self, loss: str) -> None:
        evicted = (await self._connection.info()).get("evicted_keys")
        cause = f" It has evicted {evicted} keys: set maxmemory-policy to noeviction." if evicted else ""
        log.warning(f"{loss}{cause} Rebuilding it from the trainer's state.")
        self._explained = True
