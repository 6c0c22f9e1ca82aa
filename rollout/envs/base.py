"""An environment as the episode loop sees it, and the loop that plays one."""

import inspect
import logging
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from rollout.chat.conversation import Conversation, Reply
from rollout.chat.messages import Message, Row, as_messages, as_reward, row_messages
from rollout.envs.step import Step
from rollout.envs.user_code import TaskCaller, TaskRaised
from rollout.errors import EpisodeError, HeldUp

log = logging.getLogger(__name__)


class Environment:
    """One episode of a task. Subclasses reach the user's code only through `caller`."""

    tools: list[dict[str, Any]] | None = None  # JSON schemas, for the chat template

    def __init__(self, target: Any, args: dict[str, Any], row: Row, caller: TaskCaller) -> None:
        self._target = target
        self._args = args
        self._row = row
        self._caller = caller

    async def play(self, conversation: Conversation) -> float:
        """Returns the sum of the steps' rewards."""
        context, reward = conversation.opening(await self.reset(), self.tools), 0.0
        while True:
            reply = await conversation.ask(context)
            step = await self.step(reply)
            reward += step.reward
            if step.done or not conversation.has_turns():
                return reward if step.done else conversation.end("max_turns", reward)
            context = conversation.after(reply, step.observations)
            if not conversation.has_room(context):
                return conversation.end("length", reward)

    async def reset(self) -> list[Message]:
        return row_messages(self._row)

    async def step(self, reply: Reply) -> Step:
        raise NotImplementedError

    async def close(self) -> None:
        pass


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
            as_messages(step.observations or [], "Step.observations"), as_reward(step.reward), bool(step.done)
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
            *_, (frame, _) = traceback.walk_tb(error.original.__traceback__)
            if "get_running_loop" not in frame.f_code.co_names:  # or else it failed for want of an event loop
                raise
            self._instance = await self._caller.call("__init__()", construct, on_loop=True)
        if inspect.iscoroutinefunction(self._instance.step):
            self._caller.release()

    async def _call(self, name: str, *args: object) -> Any:
        return await self._caller.call(f"{name}()", partial(getattr(self._instance, name), *args))
