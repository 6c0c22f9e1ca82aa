"""An environment as the episode loop sees it, and the loop that plays one."""

import inspect
import logging
import math
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from rollout.chat.conversation import Conversation, Reply
from rollout.chat.messages import Message, Row, as_messages, row_messages
from rollout.errors import EpisodeError, HeldUp, TaskRaised
from rollout.tasks.completion import Completion
from rollout.tasks.step import Step, Submission, Verdict, as_metrics, as_reward
from rollout.tasks.user_code import TaskCaller

log = logging.getLogger(__name__)

HURRIED_CLOSE_SECONDS = 5.0  # after a failure or a cancellation
REASONING = "reasoning_content"  # a parameter of this name gets a reply's reasoning, apart from its answer


class Environment:
    """One episode of a task. Subclasses reach the user's code only through `caller`.

    `play` runs in the worker. The methods that it calls run where the task's code is, so their results are plain data.
    """

    tools: list[dict[str, Any]] | None = None  # JSON schemas, for the chat template
    parses_replies = False  # whether `step` needs `Reply.parsed`
    # Whether it has reward functions that score each episode, and any that score the whole group.
    scores_episodes = scores_groups = False

    def __init__(
        self, target: Any, args: dict[str, Any], row: Row, caller: TaskCaller, max_turns: int
    ) -> None:
        self._target = target
        self._args = args
        self._row = row
        self._caller = caller
        self._max_turns = max_turns

    async def play(self, conversation: Conversation) -> None:
        shown = await self.reset()
        context = conversation.opening(shown, self.tools)
        self.completion = Completion(conversation.chat, self.tools)
        while True:
            reply = await conversation.ask(context, shown)
            if self.parses_replies:
                reply = replace(reply, parsed=conversation.read(reply, self.tools))
            step = await self.step(reply)
            if self.scores_episodes or self.scores_groups:
                self.completion.add(shown, reply)
            else:
                verdict = Verdict(reward=step.reward, rewards={**step.rewards}, metrics={**step.metrics})
                record_verdict(verdict, conversation)
            if step.done:
                return
            if not conversation.has_turns():
                conversation.finish = "max_turns"
                return
            context = conversation.after(reply, shown := step.observations)
            if not conversation.has_room(context):
                conversation.finish = "length"
                return

    async def reset(self) -> list[Message]:
        return row_messages(self._row)

    async def step(self, reply: Reply) -> Step:
        raise NotImplementedError

    async def join_group(self) -> None:
        """Called before the group's episodes, on the instance that will score them together."""

    async def score(self, shown: list[Submission], together: bool) -> list[Verdict]:
        """Call the reward functions that see the group, if `together`, and else the others on one episode."""
        raise NotImplementedError

    async def close(self) -> None:
        pass

    async def run_agent(self, base_url: str) -> Verdict:
        """An agent has this in place of `reset` and `step`."""
        raise NotImplementedError

    def off_the_clock(self) -> AbstractContextManager[None]:
        return self._caller.off_the_clock()

    async def finish(self) -> None:
        """Close the environment, and let its thread go."""
        if self._caller.running():  # a cancelled call still has the thread, so close() needs another
            self._caller.release()
        try:
            await self.close()
        finally:
            self._caller.release()


def record_verdict(verdict: Verdict, conversation: Conversation) -> None:
    """Add it to the episode's last turn."""
    if verdict.error:
        raise EpisodeError(verdict.error)
    conversation.log.add_figures(verdict.rewards, verdict.metrics)
    conversation.partly_scored |= verdict.partial
    if verdict.reward is not None:
        as_reward((conversation.reward or 0.0) + verdict.reward)  # the limit holds for the sum too
        conversation.reward_last_turn(verdict.reward)


@asynccontextmanager
async def closing(environment: Environment) -> AsyncIterator[Environment]:
    """The environment is closed however the episode ends."""
    patience = HURRIED_CLOSE_SECONDS
    try:
        yield environment
        patience = math.inf
    finally:
        with anyio.move_on_after(patience, shield=True):
            await environment.finish()


@asynccontextmanager
async def judging(environment: Environment) -> AsyncIterator[Environment]:
    """Keeps an environment ready to score a group, if its task has such rewards, while the group is played."""
    if not environment.scores_groups:
        yield environment
        return
    async with closing(environment):
        await environment.join_group()
        yield environment


class ClassEnvironment(Environment):
    """A class with `step`, and perhaps `reset` and `close`."""

    _instance: Any = None

    async def reset(self) -> list[Message]:
        await self._create(partial(self._target, self._row, **self._args))
        opening = await self._call("reset") if hasattr(self._instance, "reset") else None
        return row_messages(self._row) if opening is None else as_messages(opening, "What reset() returns")

    async def step(self, reply: Reply) -> Step:
        if self.parses_replies and reply.parsed:
            step = await self._call("step", reply.parsed.content, **{REASONING: reply.parsed.reasoning})
        else:
            step = await self._call("step", reply.text)
        if not isinstance(step, Step):
            raise EpisodeError(f"step() must return a rollout.Step, not {step!r:.80}")
        return Step(
            as_messages(step.observations or [], "Step.observations"),
            as_reward(step.reward),
            bool(step.done),
            as_metrics(step.metrics or {}, "Step.metrics"),
            {name: as_reward(part) for name, part in as_metrics(step.rewards or {}, "Step.rewards").items()},
        )

    async def close(self) -> None:
        if hasattr(self._instance, "close"):
            try:
                await self._call("close")
            except (EpisodeError, HeldUp) as error:
                log.warning(f"An environment failed to close: {error}")

    async def _create(self, construct: Callable[[], Any]) -> None:
        try:
            self._instance = await self._caller.call("__init__()", construct)
        except TaskRaised as error:
            *_, (frame, _) = traceback.walk_tb(getattr(error.__cause__, "__traceback__", None))
            if "get_running_loop" not in frame.f_code.co_names:  # or else it failed for want of an event loop
                raise
            self._instance = await self._caller.call("__init__()", construct, on_loop=True)
        if inspect.iscoroutinefunction(self._instance.step):
            self._caller.release()

    async def _call(self, name: str, *args: object, **named: object) -> Any:
        return await self._caller.call(f"{name}()", partial(getattr(self._instance, name), *args, **named))
