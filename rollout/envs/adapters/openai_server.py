"""Serves `/v1/chat/completions` on loopback, under an unguessable address for each episode."""

import asyncio
import json
import math
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio
from aiohttp import web
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from rollout.chat.messages import MAX_TEXT
from rollout.envs.adapters.openai_api import Answer, ApiError, ChatRequest, parse_request

ENDED = ApiError("No episode is running at this address.", "episode_ended")


class Exchange:
    """A request that is waiting for its episode to answer."""

    def __init__(self, request: ChatRequest) -> None:
        self.request = request
        self.outcome: asyncio.Future[Answer | ApiError] = asyncio.get_running_loop().create_future()

    def settle(self, outcome: Answer | ApiError) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class _Server:
    """It opens its port only when the first episode asks for an address."""

    def __init__(self) -> None:
        self.episodes: dict[str, tuple[MemoryObjectSendStream[Exchange], dict[int, Exchange]]] = {}
        app = web.Application(client_max_size=8 * MAX_TEXT)
        app.add_routes(
            [
                web.post("/{key}/v1/chat/completions", self._complete),
                web.get("/{key}/v1/models", self._models),
            ]
        )
        self.runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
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

    async def _models(self, http: web.Request) -> web.Response:
        if http.match_info["key"] not in self.episodes:
            return web.json_response(ENDED.body, status=404)
        return web.json_response(
            {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "you"}]}
        )

    async def _complete(self, http: web.Request) -> web.Response:
        body = await http.read() if http.match_info["key"] in self.episodes else b""
        if http.match_info["key"] not in self.episodes:
            return web.json_response(ENDED.body, status=404)
        inbox, exchanges = self.episodes[http.match_info["key"]]
        # A client that timed out, during a sync perhaps, gets the reply that is already on its way.
        retry = http.headers.get("x-stainless-retry-count", "0") != "0" and hash(body) in exchanges
        if not retry:
            try:
                inbox.send_nowait(exchange := Exchange(parse_request(body)))
            except ApiError as error:
                return web.json_response(error.body, status=400)
            exchanges[hash(body)] = exchange
        exchange = exchanges[hash(body)]
        outcome, request = await asyncio.shield(exchange.outcome), exchange.request
        if isinstance(outcome, ApiError):
            return web.json_response(outcome.body, status=400)
        if not request.stream:
            return web.json_response(outcome.whole(request))
        events = [*map(json.dumps, outcome.chunks(request)), "[DONE]"]
        return web.Response(
            text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream"
        )


_server: ContextVar[_Server] = ContextVar("server")


@asynccontextmanager
async def agent_server() -> AsyncIterator[None]:
    """Tasks started inside this may open an `endpoint`."""
    server = _Server()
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
    """A base URL, and the requests that arrive at it."""
    server, key = _server.get(), secrets.token_urlsafe(24)
    url = f"http://127.0.0.1:{await server.port()}/{key}/v1"
    send, receive = anyio.create_memory_object_stream[Exchange](math.inf)
    server.episodes[key] = (send, {})
    try:
        with send, receive:
            yield url, receive
    finally:
        for exchange in server.episodes.pop(key)[1].values():
            exchange.settle(ENDED)
