"""Plays a task that reward functions score: `Tools`, or the functions alone, which is the same with no tools.

The episode ends with the first reply that calls no tool. The model is shown its own mistakes in a call, and the errors
that bad arguments usually cause. Any other error in a tool fails the episode.
"""

import inspect
import json
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from rollout.chat.conversation import Reply
from rollout.chat.messages import Message, as_messages
from rollout.chat.tool_calls import ParsedReply, ToolCall, call_id
from rollout.tasks.submission import reply_as_in_trl, results_as_in_trl
from rollout.tasks.task import Environment
from rollout.threads import on_main_thread

UNREADABLE = "Error: the call is malformed or unfinished. Write it again, in the format for tool calls."
_BAD_ARGUMENTS = (ValueError, ArithmeticError, LookupError)


class FunctionsEnvironment(Environment):
    _prompt_tokens = 0
    _results: list[Message] = []  # of the last turn's calls

    async def step(self, reply: Reply) -> list[Message] | None:
        parsed = ParsedReply(reply.text, "", [])
        if self.task.parses_replies:
            parsed = await self.conversation.read(reply, self.task.tools)
        await self._submit(reply, parsed)
        if parsed.calls == []:
            return None
        results = [(call.name, await self._run(call)) for call in parsed.calls or ()]
        observations = [
            {"role": "tool", "tool_call_id": call_id(number), "name": name, "content": content}
            for number, (name, content) in enumerate(results or [("unknown", UNREADABLE)])
        ]
        self._results = as_messages(observations, "What the tools returned")
        return self._results

    async def _submit(self, reply: Reply, parsed: ParsedReply) -> None:
        """Each reply is submitted in turn, since a limit may make any of them the last."""
        submission, chat = self.submission, self.conversation.chat
        submission.text, submission.content, submission.reasoning = (
            reply.text,
            parsed.content,
            parsed.reasoning,
        )
        if any(reward.in_trl_form for reward in self.task.rewards):
            self._prompt_tokens = self._prompt_tokens or len(reply.context)
            submission.tokens = [*reply.context[self._prompt_tokens :], *reply.tokens]
            submission.plain_text = chat.plain_text(reply.tokens)
            submission.messages += results_as_in_trl(self._results)
            submission.messages.append(
                await on_main_thread(reply_as_in_trl, chat, reply, parsed, self.task.tools)
            )

    async def _run(self, call: ToolCall) -> str:
        tools = self.task.target.by_name
        if (tool := tools.get(call.name)) is None:
            return f"Error: there is no such tool. Use one of: {', '.join(tools)}."
        try:
            function = partial(tool.function, **tool.checked(call.arguments))
        except msgspec.ValidationError as error:
            return f"Error: {error}"
        self.has_state = True
        attempt = _awaited if inspect.iscoroutinefunction(function) else _called
        return str(await self.caller.call(f"The tool {call.name}", partial(attempt, function)))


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
