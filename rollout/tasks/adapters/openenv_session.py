"""One session with an OpenEnv server. Its protocol is JSON over a WebSocket, so we need none of its packages."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import aiohttp
import anyio
import msgspec
from msgspec import Struct

from buffer.text import without_password
from buffer.waiting import reminding
from rollout.errors import EpisodeError, TimedOut
from rollout.tasks.agent_apis.forms import Json

FIRST_PAUSE, LONGEST_PAUSE = 0.005, 0.5  # between attempts to get a session from a server that is full
FULL_TIMEOUTS = 10  # a server that frees no session for this many times env.timeout_s has failed


class Outcome(Struct):
    observation: Json
    reward: bool | float | None = None
    done: bool = False


class BadAction(Exception):
    """The model's reply is no action that the server takes."""


class _Full(Exception):
    pass


class _Answer(Struct):
    type: str
    data: Json


class _Schemas(Struct):
    action: Json


class Server:
    def __init__(self, url: str) -> None:
        self.name = f"The OpenEnv server {without_password(url)}"
        self.url = url.rstrip("/")
        self._action_schema: Json | None = None
        self._queue = asyncio.Lock()
        self._last_opened = 0.0  # when one of our episodes last got a session

    @asynccontextmanager
    async def session(self, reset: Json, timeout_s: float) -> AsyncIterator[tuple["Session", Outcome]]:
        """Waits for a session if the server has none free. Gives it with the outcome of its reset."""
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http:
            session = Session(self, http, timeout_s)
            try:
                first = await self._in_turn(session, reset, timeout_s)
                self._last_opened = anyio.current_time()
                yield session, first
            finally:
                with anyio.move_on_after(1, shield=True):
                    await session.close()

    async def _in_turn(self, session: "Session", reset: Json, timeout_s: float) -> Outcome:
        """Only the first in the queue asks a full server again, so that a group's episodes follow each other."""
        if not self._queue.locked():
            with suppress(_Full):
                return await session.open(reset)
        pause, queued_at = FIRST_PAUSE, anyio.current_time()
        async with self._queue:
            with reminding(f"{self.name} has no free session. Its max_concurrent_envs limits the run"):
                while anyio.current_time() < max(queued_at, self._last_opened) + FULL_TIMEOUTS * timeout_s:
                    with suppress(_Full):
                        return await session.open(reset)
                    await anyio.sleep(pause := min(2 * pause, LONGEST_PAUSE))
        raise TimedOut(
            f"{self.name} had no free session for {FULL_TIMEOUTS} times env.timeout_s. Raise its max_concurrent_envs"
        )

    async def action_schema(self, http: aiohttp.ClientSession) -> Json:
        if self._action_schema is None:
            async with http.get(f"{self.url}/schema", raise_for_status=True) as response:
                self._action_schema = msgspec.json.decode(await response.read(), type=_Schemas).action
        return self._action_schema


class Session:
    def __init__(self, server: Server, http: aiohttp.ClientSession, timeout_s: float) -> None:
        self._server, self._http, self._timeout_s = server, http, timeout_s
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        # We always listen, or the server's pings would go unanswered while the model writes, and it would hang up.
        self._next_message: asyncio.Future[aiohttp.WSMessage]

    async def open(self, reset: Json) -> Outcome:
        await self.close()
        with self._asking("reset"):
            self._socket = await self._http.ws_connect(f"{self._server.url}/ws")
            self._next_message = asyncio.ensure_future(self._socket.receive())
            return msgspec.convert(await self._exchange("reset", reset), Outcome)

    async def step(self, action: Json) -> Outcome:
        with self._asking("take a step"):
            return msgspec.convert(await self._exchange("step", action), Outcome)

    async def action_schema(self) -> Json:
        with self._asking("describe its actions"):
            return await self._server.action_schema(self._http)

    async def close(self) -> None:
        if self._socket:
            self._next_message.cancel()
            await asyncio.wait([self._next_message])
            await self._socket.close()

    async def _exchange(self, kind: str, data: Json) -> Json:
        assert self._socket is not None
        # A server that refuses a session says why and hangs up, perhaps before we have sent anything.
        with suppress(ConnectionError):
            await self._socket.send_str(json.dumps({"type": kind, "data": data}))
        message = await self._next_message
        if message.type != aiohttp.WSMsgType.TEXT:
            raise ConnectionError(message.data if message.type == aiohttp.WSMsgType.ERROR else "it hung up")
        self._next_message = asyncio.ensure_future(self._socket.receive())
        answer = msgspec.json.decode(message.data, type=_Answer)
        if answer.type != "error":
            return answer.data
        code, details = answer.data.get("code"), answer.data.get("errors") or answer.data.get("message")
        if (code, kind) == ("CAPACITY_REACHED", "reset"):
            raise _Full
        if (code, kind) == ("VALIDATION_ERROR", "step"):
            raise BadAction(_described(details))
        raise ConnectionError(f"{code}: {details}")

    @contextmanager
    def _asking(self, to: str) -> Iterator[None]:
        name = self._server.name
        with anyio.move_on_after(self._timeout_s) as clock:
            try:
                yield
            except (aiohttp.ClientError, OSError) as error:
                raise EpisodeError(without_password(f"{name} failed when asked to {to}: {error}")) from None
            except msgspec.DecodeError as error:
                raise EpisodeError(
                    f"{name} sent something that is not OpenEnv when asked to {to}: {error}"
                ) from None
        if clock.cancelled_caught:
            raise TimedOut(f"{name} took longer than env.timeout_s = {self._timeout_s:g} when asked to {to}")


def _described(errors: Any) -> str:
    """Pydantic's errors, such as "guess: Input should be a valid integer"."""
    with suppress(TypeError, KeyError):
        return "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in errors)
    return str(errors)
