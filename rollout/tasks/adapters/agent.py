"""Plays a user's agent: a function that calls the model through one of the HTTP APIs in `agent_apis/`.

A call whose messages continue an earlier reply is built from that reply's own tokens. Any other,
such as one with an edited history, is rendered afresh and starts a new sequence.

A call's `model` names its role. The agent's result must list the roles if it used more than one name.
"""

import itertools
import re
import secrets
import traceback
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import anyio

from buffer.errors import first_error
from buffer.messages import Finish
from buffer.text import printable
from rollout.chat.conversation import Context, Reply
from rollout.chat.messages import Message
from rollout.chat.tool_calls import ParsedReply, call_id
from rollout.errors import EpisodeError, TaskRaised
from rollout.limits import as_metrics, as_reward, check_names
from rollout.tasks.adapters.agent_history import AgentHistory, Turn
from rollout.tasks.agent_apis.forms import Answer, ApiError, Call, ToolUse
from rollout.tasks.agent_apis.server import Exchange, ended, endpoint
from rollout.tasks.step import apart_from_notes, score_and_metrics
from rollout.tasks.task import Environment


class _Prompt(NamedTuple):
    call: Call  # with its whole history
    context: Context
    shown: list[Message]  # the messages that no earlier turn has shown
    follows: Turn | None


class AgentEnvironment(Environment):
    async def play(self) -> None:
        self._history = AgentHistory(self.conversation.album)
        self._limit: Finish | None = None  # the last at which we refused a call
        self._stuck: set[str] = set()  # the roles that have had no call answered since one was refused
        self._refusals: set[str] = set()  # the messages that those calls got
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
        # A role that is not trained, such as a judge, may hit a limit without making the players' episode unfinished.
        is_stuck = any(self.conversation.roles.get(role, 0) is not None for role in self._stuck)
        self.conversation.finish = self._limit if self._limit and is_stuck else "done"

    async def _run_agent(self, base_url: str) -> None:
        agent = partial(self.task.target, self.row, base_url, **self.task.args)
        try:
            result = await self.caller.call("The agent", agent)
        except TaskRaised as error:
            # If we refused a call at a limit and the agent let that error through, the episode is merely unfinished.
            if self._history.turns and (self._stuck or self._carries_refusal(error)):
                self._stuck.update(self.conversation.called_roles)
                self.conversation.log.remark(f"The agent raised {str(error).splitlines()[0]}")
                return
            raise
        score, logged = score_and_metrics(result)
        roles = logged.pop("roles", None)
        metrics, notes = apart_from_notes(logged.items())
        self.conversation.log.add_notes(notes)
        self.conversation.roles = roles = _checked_roles(roles, self.conversation.called_roles)
        parts = {role: reward for role, reward in roles.items() if reward is not None}
        self.conversation.add_score(score, parts, as_metrics(dict(metrics), "The agent's result"))

    def _carries_refusal(self, error: TaskRaised) -> bool:
        """An answered call may have run beside the refused one, so it does not show that the agent got round the limit.

        Each client has its own class of error, but all of them repeat our message.
        """
        whole = "".join(traceback.format_exception(error.__context__, limit=0))
        return any(message in whole for message in self._refusals)

    def _refusal(self, limit: Finish, message: str, code: str) -> ApiError:
        self._limit = limit
        self._refusals.add(message)
        return ApiError(message, code)

    async def _settle(self, exchange: Exchange) -> None:
        try:
            prompt = await self._prompt(exchange.call)
            exchange.settle(len(prompt.context) if exchange.only_count else await self._answer(prompt))
        except ApiError as error:
            exchange.settle(error)
        finally:
            exchange.settle(ended())

    async def _prompt(self, call: Call) -> _Prompt:
        conversation = self.conversation
        try:
            call = self._history.in_full(call)
            turn = self._history.continued_by(call.messages, call.tools)
            shown = [
                message | {"content": conversation.observed(message["content"])}
                if message["role"] == "tool"
                else message
                for message in call.messages[len(turn.messages) if turn else 0 :]
            ]
            context = (
                await conversation.after(turn.reply, shown)
                if turn
                else await conversation.opening(shown, call.tools)
            )
            return _Prompt(call, context, shown, turn)
        except EpisodeError as error:
            raise ApiError(str(error)) from None

    async def _answer(self, prompt: _Prompt) -> Answer:
        conversation, (call, context, shown, _) = self.conversation, prompt
        # An agent may try again and again at a limit, and only the first attempt's messages are worth keeping.
        role = _role(call.model)
        unseen = [] if role in self._stuck else shown
        self._stuck.add(role)
        if conversation.lacks_turns(unseen):
            raise self._refusal(
                "max_turns", "The episode has used generator.max_turns calls.", "max_turns_exceeded"
            )
        if conversation.lacks_room(context, unseen):
            message = f"The messages have {len(context)} tokens, which fills generator.max_context_tokens."
            raise self._refusal("length", message, "context_length_exceeded")
        self._stuck.remove(role)  # it has got round any earlier limit, as by summarising its history
        with self.caller.off_the_clock():
            introduce = partial(self._introduce, prompt)
            reply = await conversation.ask(context, shown, call.max_tokens, call.stop, role, introduce)
            answer = await self._read(call, reply)
        self._history.add(call, reply, answer)
        return answer

    def _introduce(self, prompt: _Prompt) -> None:
        """Say where a call's context comes from, unless it simply goes on from the reply before."""
        log = self.conversation.log
        if prompt.follows and prompt.follows.reply.number != len(log.replies):
            log.remark(f"This goes on from reply {prompt.follows.reply.number}")
        elif log.replies and not prompt.follows:
            log.remark(self._history.describe_new(prompt.call.messages))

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


def _role(model: object) -> str:
    return printable(str(model))


def _checked_roles(given: Any, called: list[str]) -> dict[str, float | None]:
    """A name that the result does not list might be a judge's or an opponent's, and must not share the score."""
    if given is not None and not isinstance(given, Mapping):
        raise EpisodeError(f'"roles" must be a dict from names to rewards or None, not {given!r:.80}')
    check_names(given or {}, '"roles"')
    roles = {
        _role(name): None if value is None else as_reward(value) for name, value in (given or {}).items()
    }
    if (roles or len(called) > 1) and (unlisted := [name for name in called if name not in roles]):
        raise EpisodeError(
            f"The agent called the model as {', '.join(map(repr, called)):.200}, and its result gives no reward to "
            f'{unlisted[-1]!r:.80}. Every call reaches the model in training. List each name, as in {{"score": 1.0, '
            '"roles": {"player": 1.0, "judge": None}}, where a role with None is not trained. Another model needs an '
            "address of its own"
        )
    return roles


def _with_think_tags(parsed: ParsedReply, text: str) -> ParsedReply:
    """The reasoning put back in the content, as it was sampled. Only the calls stay apart."""
    if not parsed.calls:
        return ParsedReply(text, "", parsed.calls)
    thought = re.match(r"(.*?)</think>\s*", text, re.DOTALL)
    if thought and thought[1].strip().removeprefix("<think>").strip() == parsed.reasoning:
        return ParsedReply((thought[0] + parsed.content).rstrip(), "", parsed.calls)
    return parsed
