"""An MCP server's tools, through the `mcp` package. MCP has no reset, so each episode opens a session of its own."""

import asyncio
import json
import math
import shlex
import shutil
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from functools import cache
from typing import Any

import anyio

from buffer.errors import SaltstreamError, first_error
from buffer.text import without_password
from rollout.chat.images import Album
from rollout.errors import EpisodeError, TimedOut
from rollout.tasks.agent_apis.forms import Json, tool_schema

STARTS_AT_ONCE = 2  # of one command in one process. Hundreds that start together would time each other out
# The client starts a command as the leader of a new process group, and leaves the group alone if the leader exits.
_THEN_END_ITS_CHILDREN = '"$@" || echo "The MCP server $1 exited with the code $?" >&2; kill -KILL -$$'


class MCP:
    """A URL, or a command that speaks MCP on its standard input and output, and is started for each episode.

    A command gets few of our environment variables, such as PATH, and those in `env`. A URL gets the `headers`.
    """

    def __init__(
        self,
        command_or_url: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        try:
            from mcp import Client  # noqa: F401
        except ImportError:
            raise ImportError(
                'rollout.MCP needs version 2 of the mcp package. Run: pip install "mcp>=2,<3"'
            ) from None
        words = (
            shlex.split(command_or_url) if isinstance(command_or_url, str) else list(map(str, command_or_url))
        )
        self._url = words[0] if words and words[0].startswith(("http://", "https://")) else ""
        if not (self._url or (words and shutil.which(words[0]))):
            raise ValueError(
                f"rollout.MCP needs a URL that begins with http, or a command. {words[:1]} is neither"
            )
        if env if self._url else headers:
            raise ValueError("rollout.MCP takes `env` only with a command, and `headers` only with a URL")
        self._words, self._env, self._headers = words, dict(env or {}), dict(headers or {})
        self._starting = nullcontext() if self._url else asyncio.Semaphore(STARTS_AT_ONCE)
        self._hung_starts = 0
        # Further arguments, or a URL's query, may hold a key.
        self.name = f"The MCP server {without_password(self._url).partition('?')[0] or shlex.join(words[:2])}"

    @asynccontextmanager
    async def session(self, timeout_s: float) -> AsyncIterator["Session"]:
        """If the server fails or keeps us waiting, the block ends with an EpisodeError that says so."""
        finished = False
        try:
            # The client's own scopes are open for the whole block, so no timeout could begin or end inside it. This
            # one is around them, and its deadline is set only while we wait for the server.
            with anyio.CancelScope() as clock:
                session = Session(self.name, clock, timeout_s)
                async with AsyncExitStack() as stack:
                    async with self._turn_to_start():
                        with session.waiting("start a session"):
                            await session.open(await stack.enter_async_context(self._client(stack, session)))
                    try:
                        yield session
                        finished = True
                    finally:
                        clock.deadline = min(clock.deadline, anyio.current_time() + timeout_s)
        except Exception as errors:
            if isinstance(error := first_error(errors), SaltstreamError):
                raise error from None
            if not finished:  # a server that fails as we leave has done the episode no harm
                log = "" if self._url else ". Its own output is in the worker's log"
                raise EpisodeError(f"{self.name} failed{session.doing()}: {error!r:.500}{log}") from None
        if clock.cancelled_caught and not finished:
            self._hung_starts += not session.schemas
            raise TimedOut(f"{self.name} took longer than env.timeout_s = {timeout_s:g}{session.doing()}")

    @asynccontextmanager
    async def _turn_to_start(self) -> AsyncIterator[None]:
        """If a start hangs, those that wait behind it fail too, instead of taking turns to hang."""
        hung_starts = self._hung_starts
        async with self._starting:
            if self._hung_starts > hung_starts:
                raise TimedOut(
                    f"{self.name} took longer than env.timeout_s to start, for an episode before this one"
                )
            yield

    def _client(self, stack: AsyncExitStack, session: "Session") -> Any:
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.stdio import stdio_client
        from mcp.client.streamable_http import streamable_http_client

        if self._url:
            http = httpx2.AsyncClient(headers=self._headers, timeout=None, verify=_certificates())
            stack.push_async_callback(http.aclose)
            transport = streamable_http_client(self._url, http_client=http)
        else:
            arguments = ["-c", _THEN_END_ITS_CHILDREN, "sh", *self._words]
            parameters = StdioServerParameters(command="/bin/sh", args=arguments, env=self._env)
            transport = stdio_client(parameters, sys.__stderr__ or sys.stderr)
        return Client(transport, message_handler=session.notice)


@cache
def _certificates() -> Any:
    """Loading them takes longer than all the rest of a session."""
    import httpx2

    return httpx2.create_ssl_context()


class Session:
    def __init__(self, name: str, clock: anyio.CancelScope, timeout_s: float) -> None:
        self.schemas: list[Json] = []
        self._name, self._clock, self._timeout_s = name, clock, timeout_s
        self._asked = self._unreadable = ""

    @contextmanager
    def waiting(self, to: str) -> Iterator[None]:
        self._asked, self._clock.deadline = to, anyio.current_time() + self._timeout_s
        yield
        self._asked, self._clock.deadline = "", math.inf

    def doing(self) -> str:
        asked = f" when asked to {self._asked}" if self._asked else ""
        return asked + (
            f", after it sent something that is not MCP ({self._unreadable})" if self._unreadable else ""
        )

    async def notice(self, message: Any) -> None:
        """A line that is not MCP may be a stray print, so it is only named if the server then fails."""
        if isinstance(message, Exception):
            self._unreadable = " ".join(str(message).split())[:300]

    async def open(self, client: Any) -> None:
        self._client, cursor = client, None
        while True:
            page = await client.list_tools(cursor=cursor)
            self.schemas += [
                tool_schema(tool.name, tool.description, tool.input_schema) for tool in page.tools
            ]
            if not (cursor := page.next_cursor):
                break
        if not self.schemas:
            raise EpisodeError(f"{self._name} lists no tools")

    async def call(self, album: Album, name: str, arguments: Json) -> str:
        """The model is shown an error that the tool reports, and the server's refusal of its arguments."""
        from mcp import MCPError
        from mcp.types import INVALID_PARAMS

        with self.waiting(f"run {name}"):
            try:
                result = await self._client.call_tool(name, arguments)
            except MCPError as error:
                if error.code != INVALID_PARAMS:
                    raise
                return f"Error: {error.message}"
        text = result_text(result.model_dump(mode="json"), f"{self._name}'s tool {name}", album)
        return f"Error: {text}" if result.is_error else text


def result_text(result: Json, source: str, album: Album) -> str:
    """The text of a tool's result in MCP's form, with a mark for each image."""
    texts = []
    for part in result.get("content") or ():
        text = (
            part.get("uri") if part.get("type") == "resource_link" else part.get("resource", part).get("text")
        )
        if part.get("type") == "image":
            text = album.add({"data": part.get("data")})
        if not isinstance(text, str):
            raise EpisodeError(
                f"{source} returned a part of the type {part.get('type')!r:.40}. Only text and images are supported"
            )
        texts.append(text)
    if not texts and (structured := result.get("structured_content")) is not None:
        return json.dumps(structured, ensure_ascii=False)
    return "\n".join(texts)
