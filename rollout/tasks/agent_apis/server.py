"""Serves the APIs on loopback, under an unguessable address for each episode."""

import asyncio
import math
import re
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

import anyio
from aiohttp import web
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from rollout.limits import IMAGE_BYTES, MAX_TEXT
from rollout.tasks.agent_apis import anthropic, chat_completions, responses
from rollout.tasks.agent_apis.fields import Earlier, Fields
from rollout.tasks.agent_apis.forms import Answer, ApiError, Call, Json
from rollout.tasks.agent_apis.unused import UnusedFields


class Api(Protocol):
    """What the module of each API has."""

    def read(self, body: Fields) -> Call: ...

    def whole(self, call: Call, answer: Answer) -> Json: ...

    def stream(self, call: Call, answer: Answer) -> Iterator[str]: ...

    def refusal(self, error: ApiError) -> Json: ...


SAMPLING_ROUTES: dict[str, Api] = {
    "chat/completions": chat_completions,
    "responses": responses,
    "messages": anthropic,
}
COUNTING_ROUTES: dict[str, Api] = {"responses/input_tokens": responses, "messages/count_tokens": anthropic}
ROUTES = SAMPLING_ROUTES | COUNTING_ROUTES
MAX_BODY = 8 * MAX_TEXT + 2 * IMAGE_BYTES  # a client sends all the images of its history again with each call

Outcome = Answer | int | ApiError  # a number is the count of a prompt's tokens


def ended() -> ApiError:
    return ApiError("No episode is running at this address.", "episode_ended", 404)


class Exchange:
    """A call that is waiting for its episode to answer."""

    def __init__(self, call: Call, *, only_count: bool) -> None:
        self.call = call
        self.only_count = only_count
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

    def settle(self, outcome: Outcome) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


@dataclass
class _Episode:
    inbox: MemoryObjectSendStream[Exchange]
    exchanges: dict[int, Exchange] = field(default_factory=dict)  # by a hash of the request
    earlier: Earlier = field(default_factory=dict)


class _Server:
    """It opens its port only when the first episode asks for an address."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.episodes: dict[str, _Episode] = {}
        app = web.Application(client_max_size=MAX_BODY)
        app.add_routes([web.route("*", "/{path:.*}", self._handle)])
        self.runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
        self._unused = UnusedFields(warn)
        self._port = 0
        self._starting = anyio.Lock()

    async def port(self) -> int:
        async with self._starting:
            if not self._port:
                with anyio.CancelScope(shield=True):
                    await self.runner.setup()
                    listener = socket.create_server(("127.0.0.1", 0))
                    await web.SockSite(self.runner, listener, backlog=4096).start()
                    self._port = listener.getsockname()[1]
        return self._port

    async def _handle(self, http: web.Request) -> web.Response:
        key, _, route = http.match_info["path"].partition("/")
        route = re.sub(r"^(v1/)+", "", route)  # the address ends in /v1, and Anthropic's client adds another
        is_anthropic = "anthropic-version" in http.headers
        api: Api = ROUTES.get(route) or (anthropic if is_anthropic else chat_completions)
        try:
            self._episode(key)
            if http.method == "GET" and route == "models":
                return web.json_response(anthropic.models() if is_anthropic else chat_completions.models())
            if http.method != "POST" or route not in ROUTES:
                served = ", ".join(f"POST /{name}" for name in ROUTES)
                message = (
                    f"{http.method} /{route:.100} is not served. An agent can use {served} and GET /models."
                )
                raise ApiError(message, "unknown_route", 404)
            exchange = await self._submit(http, key, route)
        except ApiError as error:
            return web.json_response(api.refusal(error), status=error.status)
        outcome = await asyncio.shield(exchange.outcome)
        if isinstance(outcome, ApiError):
            return web.json_response(api.refusal(outcome), status=outcome.status)
        if isinstance(outcome, int):
            kind = {"object": "response.input_tokens"} if api is responses else {}
            return web.json_response(kind | {"input_tokens": outcome})
        if exchange.call.stream:
            return web.Response(
                text="".join(api.stream(exchange.call, outcome)), content_type="text/event-stream"
            )
        return web.json_response(api.whole(exchange.call, outcome))

    def _episode(self, key: str) -> _Episode:
        if key not in self.episodes:
            raise ended()
        return self.episodes[key]

    async def _submit(self, http: web.Request, key: str, route: str) -> Exchange:
        try:
            body = await http.read()
        except web.HTTPRequestEntityTooLarge:
            raise ApiError(f"The request has over {MAX_BODY} bytes. Shorten it.", "too_large", 413) from None
        episode, digest = self._episode(key), hash((route, body))  # it may have ended while the body arrived
        # A client may time out, as during a weight sync, and send the request again. It then gets the reply that is
        # already being sampled, because a second one would be trained on though the agent never saw the first.
        if http.headers.get("x-stainless-retry-count", "0") != "0" and digest in episode.exchanges:
            return episode.exchanges[digest]
        fields = Fields.decode(body, episode.earlier)
        exchange = Exchange(ROUTES[route].read(fields), only_count=route in COUNTING_ROUTES)
        for name in (*fields.unread(), *_options_outside_the_body(http)):
            self._unused.note(name)
        episode.exchanges[digest] = exchange
        episode.inbox.send_nowait(exchange)
        return exchange


def _options_outside_the_body(http: web.Request) -> Iterator[str]:
    # Anthropic's client adds ?beta=true to every call of `client.beta`, which by itself asks for nothing.
    yield from (f"the query parameter {name}" for name in http.query if name != "beta")
    yield from (f"the header {name}" for name in ("anthropic-beta", "openai-beta") if http.headers.get(name))


_server: ContextVar[_Server] = ContextVar("server")


@asynccontextmanager
async def agent_server(warn: Callable[[str], None]) -> AsyncIterator[None]:
    """Code inside this block may open an `endpoint`."""
    server = _Server(warn)
    token = _server.set(server)
    try:
        yield
    finally:
        _server.reset(token)
        if server.runner.server:
            with anyio.CancelScope(shield=True):
                await server.runner.cleanup()


@asynccontextmanager
async def endpoint() -> AsyncIterator[tuple[str, MemoryObjectReceiveStream[Exchange]]]:
    """A base URL, and the calls that arrive at it."""
    server, key = _server.get(), secrets.token_urlsafe(24)
    url = f"http://127.0.0.1:{await server.port()}/{key}/v1"
    send, receive = anyio.create_memory_object_stream[Exchange](math.inf)
    server.episodes[key] = _Episode(send)
    try:
        with send, receive:
            yield url, receive
    finally:
        for exchange in server.episodes.pop(key).exchanges.values():
            exchange.settle(ended())
