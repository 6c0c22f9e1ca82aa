"""Plays a user's agent: a function that calls the model through one of the HTTP APIs in `agent_apis/`.

A call whose messages continue an earlier reply is built from that reply's own tokens. Any other,
such as one with an edited history, is rendered afresh and starts a new sequence.
"""

import itertools
import re
import secrets
from array import array
from functools import partial

import anyio

from buffer.errors import first_error
from buffer.messages import Finish
from rollout.chat.conversation import Reply
from rollout.chat.messages import Message
from rollout.chat.tool_calls import ParsedReply, call_id
from rollout.errors import EpisodeError, TaskRaised
from rollout.limits import as_metrics
from rollout.tasks.adapters.agent_history import AgentHistory
from rollout.tasks.agent_apis.forms import Answer, ApiError, Call, ToolUse
from rollout.tasks.agent_apis.server import Exchange, ended, endpoint
from rollout.tasks.step import score_and_metrics
from rollout.tasks.task import Environment


class AgentEnvironment(Environment):
    async def play(self) -> None:
        self._history = AgentHistory()
        self._limit: Finish | None = None
        self._call_ids = map(call_id, itertools.count())
        try:
            async with endpoint() as (base_url, exchanges), anyio.create_task_group() as tasks:

                async def serve() -> None:
                    async for exchange in exchanges:
                        tasks.start_soon(self._settle, exchange)

                tasks.start_soon(serve)
                await self._run_agent(base_url)
                tasks.cancel_scope.cancel()
        except ExceptionGroup as errors:
            # An engine's failure ends the episode, whatever the agent catches.
            raise first_error(errors) from None
        self.conversation.finish = self._limit or "done"

    async def _run_agent(self, base_url: str) -> None:
        agent = partial(self.task.target, self.row, base_url, **self.task.args)
        try:
            result = await self.caller.call("The agent", agent)
        except TaskRaised:
            # If we refused a call at a limit and the agent let that error through, the episode is merely unfinished.
            if self._history.turns and self._limit:
                return
            raise
        score, metrics = score_and_metrics(result)
        self.conversation.add_score(score, {}, as_metrics(metrics, "The agent's result"))

    async def _settle(self, exchange: Exchange) -> None:
        try:
            call, context, shown = await self._prompt(exchange.call)
            exchange.settle(len(context) if exchange.only_count else await self._answer(call, context, shown))
        except ApiError as error:
            exchange.settle(error)
        finally:
            exchange.settle(ended())

    async def _prompt(self, call: Call) -> "tuple[Call, array[int], list[Message]]":
        """Returns the call with its whole history, its tokens, and the messages that no earlier turn has shown."""
        try:
            call = self._history.in_full(call)
            if turn := self._history.continued_by(call.messages, call.tools):
                shown = call.messages[len(turn.messages) :]
                return call, await self.conversation.after(turn.reply, shown), shown
            return call, self.conversation.opening(call.messages, call.tools), call.messages
        except EpisodeError as error:
            raise ApiError(str(error)) from None

    async def _answer(self, call: Call, context: "array[int]", shown: list[Message]) -> Answer:
        conversation = self.conversation
        if not conversation.has_turns():
            self._limit = "max_turns"
            raise ApiError("The episode has used generator.max_turns calls.", "max_turns_exceeded")
        if not conversation.has_room(context):
            self._limit = "length"
            message = f"The messages have {len(context)} tokens, which fills generator.max_context_tokens."
            raise ApiError(message, "context_length_exceeded")
        with self.caller.off_the_clock():
            reply = await conversation.ask(context, shown, call.max_tokens, call.stop)
            answer = await self._read(call, reply)
        self._history.add(call, reply, answer)
        return answer

    async def _read(self, call: Call, reply: Reply) -> Answer:
        stops = sorted((stop for stop in call.stop if stop in reply.text), key=reply.text.index)
        parsed = await self.conversation.read(
            reply, call.tools if call.may_call_tools else None, tuple(stops)
        )
        reasoning_tokens = min(len(self.conversation.chat.encode(parsed.reasoning)), len(reply.tokens))
        if call.think_tags_in_text and self.conversation.chat.reasons_in_think_tags:
            parsed = _with_think_tags(parsed, reply.text.partition(stops[0])[0] if stops else reply.text)
        return Answer(
            id=f"reply_{secrets.token_hex(8)}",
            text=parsed.content,
            reasoning=parsed.reasoning,
            tool_uses=[ToolUse(next(self._call_ids), use.name, use.arguments) for use in parsed.calls or ()],
            cut_off=not reply.stopped,
            stop_string=stops[0] if stops else None,
            prompt_tokens=len(reply.context),
            reply_tokens=len(reply.tokens),
            reasoning_tokens=reasoning_tokens,
        )


def _with_think_tags(parsed: ParsedReply, text: str) -> ParsedReply:
    """The reasoning put back in the content, as it was sampled. Only the calls stay apart."""
    if not parsed.calls:
        return ParsedReply(text, "", parsed.calls)
    thought = re.match(r"(.*?)</think>\s*", text, re.DOTALL)
    if thought and thought[1].strip().removeprefix("<think>").strip() == parsed.reasoning:
        return ParsedReply((thought[0] + parsed.content).rstrip(), "", parsed.calls)
    return parsed
