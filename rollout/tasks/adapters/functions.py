"""Plays a task that reward functions score. The episode ends with the first reply that calls no tool.

Reward functions alone are such a task with no tools. `tool_sets.py` adds those of `Tools`.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from rollout.chat.conversation import Reply
from rollout.chat.messages import Message, as_messages
from rollout.chat.tool_calls import ParsedReply, ToolCall, call_id
from rollout.tasks.submission import reply_as_in_trl, results_as_in_trl
from rollout.tasks.task import Environment
from rollout.threads import on_main_thread

UNREADABLE = "Error: the call is malformed or unfinished. Write it again, in the format for tool calls."

RunTool = Callable[[dict[str, Any]], Awaitable[str]]
"""Takes the model's arguments, and returns what the model is told."""


class FunctionsEnvironment(Environment):
    runners: dict[str, RunTool] = {}  # by the tool's name
    _prompt_tokens = 0
    _results: list[Message] = []  # of the last turn's calls

    async def reset(self) -> list[Message]:
        self.submission.prompt = await super().reset()
        return self.submission.prompt

    async def step(self, reply: Reply) -> list[Message] | None:
        parsed = ParsedReply(reply.text, "", [])
        if self.task.parses_replies:
            parsed = await self.conversation.read(reply, self.tools)
        await self._submit(reply, parsed)
        if parsed.calls == []:
            return None
        self._results = await self.run_calls(parsed.calls)
        return self._results

    async def run_calls(self, calls: list[ToolCall] | None) -> list[Message]:
        """None stands for a call that could not be read."""
        results = [(call.name, self.conversation.observed(await self._run(call))) for call in calls or ()]
        observations = [
            {"role": "tool", "tool_call_id": call_id(number), "name": name, "content": content}
            for number, (name, content) in enumerate(results or [("unknown", UNREADABLE)])
        ]
        return as_messages(observations, "What the tools returned")

    async def _submit(self, reply: Reply, parsed: ParsedReply) -> None:
        """Each reply is submitted in turn, since a limit may make any of them the last."""
        submission, chat = self.submission, self.conversation.chat
        submission.text, submission.content, submission.reasoning = (
            reply.text,
            parsed.content,
            parsed.reasoning,
        )
        if any(reward.takes_messages for reward in self.task.rewards):
            self._prompt_tokens = self._prompt_tokens or len(reply.context)
            submission.tokens = [*reply.context.tokens[self._prompt_tokens :], *reply.tokens]
            submission.plain_text = chat.plain_text(reply.tokens)
            submission.messages += results_as_in_trl(self._results)
            submission.messages.append(await on_main_thread(reply_as_in_trl, chat, reply, parsed, self.tools))

    async def _run(self, call: ToolCall) -> str:
        if call.name not in self.runners:
            return f"Error: there is no such tool. Use one of: {', '.join(self.runners)}."
        return await self.runners[call.name](call.arguments)
