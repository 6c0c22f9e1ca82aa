"""Plays a class with `step`, and perhaps `reset` and `close`."""

import inspect
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from buffer.errors import SaltstreamError
from rollout.chat.conversation import Reply
from rollout.chat.messages import Message, row_messages
from rollout.errors import EpisodeError
from rollout.limits import as_metrics, as_reward
from rollout.tasks.step import Step
from rollout.tasks.task import Environment

log = logging.getLogger(__name__)


class ClassEnvironment(Environment):
    _instance: Any = None

    async def reset(self) -> list[Message]:
        await self._create(partial(self.task.target, self.row, **self.task.args))
        opening = await self._call("reset") if hasattr(self._instance, "reset") else None
        if opening is None:
            return row_messages(self.row)
        return self.conversation.as_messages(opening, "What reset() returns")

    async def step(self, reply: Reply) -> list[Message] | None:
        if self.task.parses_replies:
            parsed = await self.conversation.read(reply, None)
            step = await self._call("step", parsed.content, reasoning_content=parsed.reasoning)
        else:
            step = await self._call("step", reply.text)
        if not isinstance(step, Step):
            raise EpisodeError(f"step() must return a rollout.Step, not {step!r:.80}")
        if not isinstance(notes := step.notes or {}, Mapping):
            raise EpisodeError(f"Step.notes must be a dict from names to text, not {notes!r:.80}")
        self.conversation.log.add_notes(notes)
        observations = self._observations(step.observations, "Step.observations")
        reward, metrics = as_reward(step.reward), as_metrics(step.metrics or {}, "Step.metrics")
        parts = {
            name: as_reward(part) for name, part in as_metrics(step.rewards or {}, "Step.rewards").items()
        }
        self.conversation.add_score(reward, parts, metrics)
        return None if step.done else observations

    async def close(self) -> None:
        if hasattr(self._instance, "close"):
            try:
                await self._call("close")
            except SaltstreamError as error:
                log.warning(f"An environment failed to close: {error}")

    def _observations(self, given: Any, what: str) -> list[Message]:
        return self.conversation.as_messages(given or [], what, cut=True)

    async def _create(self, construct: Callable[[], Any]) -> None:
        self._instance = await self.caller.call("__init__()", construct)
        # Thousands of async episodes can be open at once, and none needs its thread any more.
        if inspect.iscoroutinefunction(self._instance.step):
            self.caller.close()

    async def _call(self, name: str, *args: object, **named: object) -> Any:
        return await self.caller.call(f"{name}()", partial(getattr(self._instance, name), *args, **named))
