"""Plays a user's agent: a function that talks to the model through the OpenAI chat API.

A request whose messages continue an earlier reply is built from that reply's own tokens. Any other,
such as one with an edited history, is rendered afresh and starts a new sequence.
"""

from functools import partial
from typing import Any

import anyio

from buffer.errors import first_error
from rollout.chat.conversation import Conversation, Finish, Reply
from rollout.chat.messages import Message, as_reward
from rollout.chat.tool_calls import ToolCall, parse_tool_calls
from rollout.envs.adapters.openai_api import Answer, ApiError, ChatRequest
from rollout.envs.adapters.openai_server import ENDED, Exchange, endpoint
from rollout.envs.base import Environment
from rollout.errors import EpisodeError, TaskRaised


def _gist(message: Message) -> tuple[object, ...]:
    """What must be unchanged for a message to count as the same one."""
    calls = [(c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", ())]
    return message["role"], message["content"], calls


class AgentEnvironment(Environment):
    async def play(self, conversation: Conversation) -> float:
        self._conversation = conversation
        self._answered: list[tuple[list[object], Reply]] = []  # the tools and messages up to each reply
        self._limit: Finish | None = None
        self._calls = 0
        try:
            async with endpoint() as (base_url, exchanges), anyio.create_task_group() as tasks:

                async def serve() -> None:
                    async for exchange in exchanges:
                        tasks.start_soon(self._answer, exchange)

                tasks.start_soon(serve)
                reward = await self._reward(base_url)
                tasks.cancel_scope.cancel()
        except ExceptionGroup as errors:
            raise first_error(
                errors
            ) from None  # an engine's failure ends the episode, whatever the agent catches
        return conversation.end(self._limit, reward) if self._limit else reward

    async def run_agent(self, base_url: str) -> float:
        agent = partial(self._target, self._row, base_url, **self._args)
        return as_reward(await self._caller.call("The agent", agent))

    async def _reward(self, base_url: str) -> float:
        try:
            return await self.run_agent(base_url)
        except TaskRaised:
            if self._answered and self._limit:  # it was refused a call, and gave up: no reward was earned
                return 0.0
            raise

    async def _answer(self, exchange: Exchange) -> None:
        try:
            exchange.settle(await self._complete(exchange.request))
        except ApiError as error:
            exchange.settle(error)
        finally:
            exchange.settle(ENDED)

    async def _complete(self, request: ChatRequest) -> Answer:
        conversation = self._conversation
        history: list[object] = [request.tools, *map(_gist, request.messages)]
        earlier = [
            (known, reply) for known, reply in reversed(self._answered) if history[: len(known)] == known
        ]
        try:
            if earlier:
                known, reply = max(earlier, key=lambda found: len(found[0]))
                context = conversation.after(reply, request.messages[len(known) - 1 :])
            else:
                context = conversation.opening(request.messages, request.tools)
        except EpisodeError as error:
            raise ApiError(str(error)) from None
        if not conversation.has_turns():
            self._limit = "max_turns"
            raise ApiError(
                "The episode has used generator.max_turns calls.",
                "max_turns_exceeded",
            )
        if not conversation.has_room(context):
            self._limit = "length"
            message = f"The messages have {len(context)} tokens, which fills generator.max_context_tokens."
            raise ApiError(message, "context_length_exceeded")

        most = request.max_completion_tokens or request.max_tokens
        with self.off_the_clock():
            reply = await conversation.ask(context, most, request.stop_strings)
        text = reply.text
        for stop in request.stop_strings:
            text = text.partition(stop)[0]
        calls: list[ToolCall] | None = None
        if request.tools and request.tool_choice != "none":
            text, calls = parse_tool_calls(text)
        gist: Any = ("assistant", text, [(call.name, call.arguments) for call in calls or ()])
        self._answered.append(([*history, gist], reply))
        self._calls += len(calls or ())
        return Answer(text, calls or [], self._calls, reply.stopped, len(context), len(reply.tokens))
