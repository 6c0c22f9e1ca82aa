"""Plays a `Tools` task. The model's mistakes are shown to it; the tools' own failures are errors."""

import inspect
import json
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from rollout.chat.conversation import Reply
from rollout.chat.messages import Message, as_messages
from rollout.chat.tool_calls import ToolCall, call_id
from rollout.tasks.adapters.rewards import Reward, RewardEnvironment
from rollout.tasks.step import Step

UNREADABLE = "Error: the call is malformed or unfinished. Write it again, in the format for tool calls."
_BAD_ARGUMENTS = (ValueError, ArithmeticError, LookupError)


class ToolEnvironment(RewardEnvironment):
    @property
    def _rewards(self) -> list[Reward]:
        return list(self._target.reward)

    async def reset(self) -> list[Message]:
        self.tools = self._target.schemas
        return await super().reset()

    async def step(self, reply: Reply) -> Step:
        assert reply.parsed is not None
        calls = reply.parsed.calls
        if calls == []:
            return Step(done=True)
        results = [(call.name, await self._run(call)) for call in calls or ()]
        observations = [
            {"role": "tool", "tool_call_id": call_id(number), "name": name, "content": content}
            for number, (name, content) in enumerate(results or [("unknown", UNREADABLE)])
        ]
        return Step(as_messages(observations, "What the tools returned"))

    async def _run(self, call: ToolCall) -> str:
        tool = self._target.by_name.get(call.name)
        if tool is None:
            return f"Error: there is no such tool. Use one of: {', '.join(self._target.by_name)}."
        try:
            function = partial(tool.function, **tool.checked(call.arguments))
        except msgspec.ValidationError as error:
            return f"Error: {error}"
        attempt = _awaited if inspect.iscoroutinefunction(function) else _called
        return str(await self._caller.call(f"The tool {call.name}", partial(attempt, function)))


def _as_text(result: Any) -> str:
    with suppress(TypeError, ValueError):
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return str(result)


def _called(function: Any) -> str:
    try:
        return _as_text(function())
    except _BAD_ARGUMENTS as error:
        return f"Error: {error}"


async def _awaited(function: Any) -> str:
    try:
        return _as_text(await function())
    except _BAD_ARGUMENTS as error:
        return f"Error: {error}"
