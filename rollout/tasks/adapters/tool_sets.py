"""Plays `Tools`: functions, the methods of the episode's own instance of a class, and sessions of MCP servers.

The model is shown its own mistakes in a call. Which of a tool's exceptions it is shown depends on the kind of tool, and
any other fails the episode.
"""

import inspect
import json
import logging
from bdb import BdbQuit
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import msgspec

from buffer.errors import SaltstreamError
from rollout.chat.image_files import is_pillow
from rollout.chat.images import holds_pixels, is_image
from rollout.chat.messages import Message, as_messages, row_messages
from rollout.errors import EpisodeError
from rollout.tasks.adapters.functions import FunctionsEnvironment
from rollout.tasks.calls import is_async
from rollout.tasks.tools.declared import Tool, ToolClass

log = logging.getLogger(__name__)

Shown = tuple[type[Exception], ...]
_FROM_FUNCTIONS: Shown = (ValueError, ArithmeticError, LookupError)  # what bad arguments usually cause
_FROM_METHODS: Shown = (Exception,)  # classes that were written for TRL rely on this
_NEVER_SHOWN = (ConnectionError, SaltstreamError, BdbQuit)


class ToolsEnvironment(FunctionsEnvironment):
    _exit: Callable[[], Any] | None = None  # of an instance that is a context manager

    async def play(self) -> None:
        declared = self.task.toolset
        assert declared is not None
        self.runners = {
            one.name: partial(self._use, one, one.function, _FROM_FUNCTIONS) for one in declared.functions
        }
        if declared.tool_class:
            await self._create(declared.tool_class)
        async with AsyncExitStack() as sessions:
            for server in declared.servers:
                session = await sessions.enter_async_context(server.session(self.caller.timeout_s))
                self.tools = [*(self.tools or ()), *session.schemas]
                for name in (schema["function"]["name"] for schema in session.schemas):
                    if name in self.runners:
                        raise EpisodeError(
                            f"{server.name} has a tool {name!r}, and so has the task. Rename one"
                        )
                    self.runners[name] = partial(session.call, self.conversation.album, name)
            await super().play()

    async def reset(self) -> list[Message]:
        """As in TRL, the instance's `reset` gets the row's columns, and any text from it ends the last message."""
        if not hasattr(instance := self.submission.environment, "reset"):
            return await super().reset()
        parameters = inspect.signature(instance.reset).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        columns = {name: value for name, value in self.row.items() if takes_any or name in parameters}
        added = await self.caller.call("reset()", partial(instance.reset, **columns))
        *earlier, last = as_messages(self.row.get("prompt") or "", "The prompt")
        said = [{"role": "user", "content": "" if added is None else added}]
        [extra] = self.conversation.as_messages(said, "What reset() returns")
        opening = [*earlier, last | {"content": last["content"] + extra["content"]}]
        self.submission.prompt = row_messages({"prompt": opening})
        return self.submission.prompt

    async def close(self) -> None:
        if self._exit:
            try:
                await self.caller.call("__exit__()", self._exit)
            except SaltstreamError as error:
                log.warning(f"An environment failed to close: {error}")

    async def _create(self, declared: ToolClass) -> None:
        self.has_state = True
        instance = self.submission.environment = await self.caller.call("__init__()", declared.factory)
        for enter, leave in (("__aenter__", "__aexit__"), ("__enter__", "__exit__")):
            if hasattr(instance, leave) and not self._exit:
                await self.caller.call(f"{enter}()", getattr(instance, enter))
                self._exit = partial(getattr(instance, leave), None, None, None)
        for tool in declared.tools:
            self.runners[tool.name] = partial(self._use, tool, getattr(instance, tool.name), _FROM_METHODS)

    async def _use(
        self, tool: Tool, function: Callable[..., Any], shown: Shown, arguments: dict[str, Any]
    ) -> str:
        try:
            function = partial(function, **tool.checked(arguments))
        except msgspec.ValidationError as error:
            return f"Error: {error}"
        self.has_state = True
        attempt = _awaited if is_async(function) else _called
        result = await self.caller.call(f"The tool {tool.name}", partial(attempt, function, shown))
        if isinstance(result, str):
            return result
        [message] = self.conversation.as_messages(
            [{"role": "tool", "content": result}], f"What {tool.name} returns"
        )
        return str(message["content"])


def as_text(result: Any) -> str:
    with suppress(TypeError, ValueError):
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_plain)
    return str(result)


def _plain(value: Any) -> str:
    if is_pillow(value):
        raise EpisodeError(
            "A tool's result has an image inside other data. Return it alone, or in a list with texts"
        )
    return str(value)


def _as_content(result: Any) -> Any:
    """Text, unless it is an image, or a list that has one. A dict that only names an image is data like any other."""

    def is_shown(part: Any) -> bool:
        return is_pillow(part) or (is_image(part) and any(map(holds_image, part.values())))

    def holds_image(value: Any) -> bool:
        return any(map(holds_pixels, value.values() if isinstance(value, dict) else [value]))

    parts = list(result) if isinstance(result, list | tuple) else [result]
    return parts if any(map(is_shown, parts)) else as_text(result)


def _called(function: Callable[[], Any], shown: Shown) -> Any:
    try:
        return _as_content(function())
    except shown as error:
        return _for_the_model(error)


async def _awaited(function: Callable[[], Any], shown: Shown) -> Any:
    try:
        return _as_content(await function())
    except shown as error:
        return _for_the_model(error)


def _for_the_model(error: Exception) -> str:
    """Raises an error that is not of the model's making. HTTP clients raise their own class from a ConnectionError."""
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ if cause.__suppress_context__ else cause.__context__
    if any(isinstance(cause, _NEVER_SHOWN) for cause in causes):
        raise error
    return f"Error: {error}"
