"""A task as the episode loop sees it, whichever form the user wrote it in."""

import difflib
import inspect
import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio

from buffer.errors import ConfigError
from rollout.errors import EpisodeError, HeldUp
from rollout.loading import load_object
from rollout.settings import EnvSettings
from rollout.step import Message, Row, Step
from rollout.user_code import Caller, describe

log = logging.getLogger(__name__)

BUILT_IN = {"stock": "rollout.tasks.stock:Stock", "gsm8k": "rollout.tasks.gsm8k:Gsm8k"}
PROMPT_COLUMNS = ("prompt", "messages", "question")
HURRIED_CLOSE_SECONDS = 5.0


def row_messages(row: Row) -> list[Message]:
    """The opening messages that a row holds."""
    prompt = next((row[column] for column in PROMPT_COLUMNS if row.get(column) is not None), None)
    if prompt is None:
        raise EpisodeError(f"It has no prompt: name a column {' or '.join(PROMPT_COLUMNS)}")
    messages = _messages(prompt, "The prompt")
    if not any(str(message.get("content") or "").strip() for message in messages):
        raise EpisodeError("The prompt is empty")
    return messages


def _messages(value: object, what: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if isinstance(value, list | tuple) and all(
        isinstance(m, dict)
        and isinstance(m.get("role"), str)
        and (isinstance(m.get("content"), str) or "tool_calls" in m)
        for m in value
    ):
        return list(value)
    raise EpisodeError(f'{what} must be text or a list of {{"role": ..., "content": ...}}, not {value!r:.80}')


def _reward(value: Any) -> float:
    try:
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise EpisodeError(f"A reward must be a finite number, not {value!r:.80}")


class Environment:
    """One episode's instance of a task. Every call is timed, and its result checked."""

    def __init__(self, instance: Any, row: Row, caller: Caller) -> None:
        self._instance = instance
        self._row = row
        self._caller = caller

    async def reset(self) -> list[Message]:
        opening = await self._call("reset") if hasattr(self._instance, "reset") else None
        return row_messages(self._row) if opening is None else _messages(opening, "What reset() returns")

    async def step(self, action: str) -> Step:
        step = await self._call("step", action)
        if not isinstance(step, Step):
            raise EpisodeError(f"step() must return a rollout.Step, not {step!r:.80}")
        return Step(
            _messages(step.observations or [], "Step.observations"), _reward(step.reward), bool(step.done)
        )

    async def close(self) -> None:
        if hasattr(self._instance, "close"):
            try:
                await self._call("close")
            except (EpisodeError, HeldUp) as error:
                log.warning(f"An environment failed to close: {error}")

    async def _call(self, name: str, *args: object) -> Any:
        return await self._caller.call(f"{name}()", partial(getattr(self._instance, name), *args))


class _Scored(Environment):
    """A reward function, as an environment of one turn."""

    async def step(self, action: str) -> Step:
        reward = await self._caller.call("The reward function", partial(self._instance, action, self._row))
        return Step(reward=_reward(reward), done=True)


class Task:
    """What `env.name` names: a class with `step`, or a reward function."""

    def __init__(self, settings: EnvSettings, workdir: str) -> None:
        name = settings.name or ""
        if ":" not in name and name not in BUILT_IN:
            near = difflib.get_close_matches(name, BUILT_IN, 1)
            raise ConfigError(
                f"env.name must be {', '.join(BUILT_IN)}, module:attr or file.py:attr"
                + (f", not {name!r}." if name else ". Set it.")
                + (f" Did you mean {near[0]}?" if near else "")
            )
        self._settings = settings
        self._target: Any = load_object("env.name", BUILT_IN.get(name, name), workdir)
        self._is_class = inspect.isclass(self._target)
        if not (hasattr(self._target, "step") if self._is_class else callable(self._target)):
            raise ConfigError(f"env.name: {name} must be a class with a step method, or a reward function.")
        positional = ("row",) if self._is_class else ("completion", "row")
        try:
            inspect.signature(self._target).bind(*positional, **settings.args)
        except TypeError as error:
            call = ", ".join([*positional, *(f"{key}=..." for key in settings.args)])
            raise ConfigError(f"Cannot call {name}({call}): {error}. Correct it, or env.args.") from None

    @property
    def opens_itself(self) -> bool:
        """Whether an episode's first messages are known only once it runs."""
        return self._is_class and hasattr(self._target, "reset")

    def own_rows(self) -> list[Row] | None:
        """The rows that the task brings, through a static or class method `prompts(**args)`."""
        prompts = self._hook("prompts")
        try:
            return list(prompts(**self._settings.args)) if prompts else None
        except Exception as error:
            raise ConfigError(
                f"{self._settings.name} could not make its prompts. {describe(error)}"
            ) from None

    def check_row(self, row: Row) -> None:
        """Let the task object to a row before the run, through a static method `check_row(row)`."""
        try:
            if check := self._hook("check_row"):
                check(row)
        except Exception as error:
            raise EpisodeError(str(error) if isinstance(error, ValueError) else describe(error)) from None

    @asynccontextmanager
    async def open(self, row: Row, group: str) -> AsyncIterator[Environment]:
        caller = Caller(self._settings.timeout_s, group)
        environment = None
        hurry = HURRIED_CLOSE_SECONDS
        try:
            environment = await self._create(row, caller)
            yield environment
            hurry = math.inf
        except anyio.get_cancelled_exc_class():
            caller.release()  # its thread may be in the middle of a call
            raise
        finally:
            if environment:
                with anyio.move_on_after(hurry, shield=True):
                    await environment.close()
            caller.release()

    async def _create(self, row: Row, caller: Caller) -> Environment:
        target = partial(self._target, **self._settings.args)
        if not self._is_class:
            return _Scored(target, row, caller)
        try:
            instance = await caller.call("__init__()", partial(target, row))
        except EpisodeError as error:
            if not str(error).startswith("RuntimeError: no running event loop"):
                raise
            instance = await caller.call("__init__()", partial(target, row), on_loop=True)
        if inspect.iscoroutinefunction(instance.step):
            caller.release()
        return Environment(instance, row, caller)

    def _hook(self, name: str) -> Callable[..., Any] | None:
        """An ordinary method of that name is the environment's own business."""
        found = inspect.getattr_static(self._target, name, None)
        return getattr(self._target, name) if isinstance(found, staticmethod | classmethod) else None
