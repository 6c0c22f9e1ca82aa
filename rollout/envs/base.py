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
from rollout.chat.messages import Message, Row, as_messages, as_reward, row_messages
from rollout.envs.step import GroupScores, Step, as_metrics
from rollout.envs.user_code import TaskCaller
from rollout.errors import EpisodeError, HeldUp, TaskRaised

log = logging.getLogger(__name__)

HURRIED_CLOSE_SECONDS = 5.0  # after a failure or a cancellation


class Environment:
    """One episode of a task. Subclasses reach the user's code only through `caller`.

    `play` runs in the worker. The methods that it calls run where the task's code is, so their results are plain data.
    """

    tools: list[dict[str, Any]] | None = None  # JSON schemas, for the chat template
    parses_replies = False  # whether `step` needs `Reply.parsed`
    scores_groups = False  # whether `score_group` must follow the group's episodes

    def __init__(
        self, target: Any, args: dict[str, Any], row: Row, caller: TaskCaller, max_turns: int
    ) -> None:
        self._target = target
        self._args = args
        self._row = row
        self._caller = caller
        self._max_turns = max_turns

    async def play(self, conversation: Conversation) -> float:
        """Returns the sum of the steps' rewards."""
        shown = await self.reset()
        context, reward = conversation.opening(shown, self.tools), 0.0
        while True:
            reply = await conversation.ask(context, shown)
            if self.parses_replies:
                reply = replace(reply, parsed=conversation.read(reply, self.tools))
            step = await self.step(reply)
            reward += record(step, conversation)
            if step.done:
                conversation.answer = reply
            if step.done or not conversation.has_turns():
                return reward if step.done else conversation.end("max_turns", reward)
            context = conversation.after(reply, shown := step.observations)
            if not conversation.has_room(context):
                return conversation.end("length", reward)

    async def reset(self) -> list[Message]:
        return row_messages(self._row)

    async def step(self, reply: Reply) -> Step:
        raise NotImplementedError

    async def join_group(self) -> None:
        """Called before the group's episodes, on the instance that will score them together."""

    async def score_group(self, replies: list[Reply]) -> GroupScores:
        """`replies` are the last of each episode that the task itself ended."""
        raise NotImplementedError

    async def close(self) -> None:
        pass

    async def run_agent(self, base_url: str) -> Step:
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


def record(step: Step, conversation: Conversation) -> float:
    """Note the figures of the turn that has just ended, and return its reward."""
    conversation.reward_last_turn(step.reward)
    conversation.log.add_figures(step.rewards, step.metrics)
    return step.reward


async def play_episode(environment: Environment, conversation: Conversation) -> float:
    """The environment is closed however the episode ends."""
    patience = HURRIED_CLOSE_SECONDS
    try:
        reward = await environment.play(conversation)
        patience = math.inf
        return reward
    finally:
        with anyio.move_on_after(patience, shield=True):
            await environment.finish()


@asynccontextmanager
async def judging(environment: Environment) -> AsyncIterator[None]:
    """Keeps an environment ready to score a group, if its task has such rewards, while the group is played."""
    if not environment.scores_groups:
        yield
        return
    try:
        await environment.join_group()
        yield
    finally:
        with anyio.move_on_after(HURRIED_CLOSE_SECONDS, shield=True):
            await environment.finish()


class ClassEnvironment(Environment):
    """A class with `step`, and perhaps `reset` and `close`."""

    _instance: Any = None

    async def reset(self) -> list[Message]:
        await self._create(partial(self._target, self._row, **self._args))
        opening = await self._call("reset") if hasattr(self._instance, "reset") else None
        return row_messages(self._row) if opening is None else as_messages(opening, "What reset() returns")

    async def step(self, reply: Reply) -> Step:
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

    async def _call(self, name: str, *args: object) -> Any:
        return await self._caller.call(f"{name}()", partial(getattr(self._instance, name), *args))
