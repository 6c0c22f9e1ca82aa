"""The event loop on which the user's coroutines run.

All groups of a process share it, because a client or a semaphore that a module creates is tied to one loop. It is not
the loop that plays the episodes, so a coroutine that blocks it cannot stop its own timeout.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from rollout.errors import TaskRaised
from rollout.tasks.tracebacks import format_error

BLOCKED_SECONDS = 0.25  # without an answer, after which the loop counts as blocked

_GROUP: ContextVar[str] = ContextVar("group")


class SharedLoop(threading.Thread):
    _current: "SharedLoop | None" = None

    def __init__(self) -> None:
        super().__init__(name="environments", daemon=True)
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(self._new_task)
        self._groups: WeakKeyDictionary[asyncio.Task[Any], str] = WeakKeyDictionary()
        self._blocked_by: str | None = None
        self.start()

    @classmethod
    def current(cls) -> "SharedLoop":
        """A loop that was found blocked is left behind, and new episodes get a new one."""
        if cls._current is None or cls._current._blocked_by is not None:
            cls._current = cls()
        return cls._current

    def run(self) -> None:
        while True:
            # asyncio lets a SystemExit in any task end the loop. That task has failed with it, and the rest go on.
            with suppress(BaseException):
                self._loop.run_forever()

    async def call(self, function: Callable[[], Any], group: str) -> Any:
        """Call `function` on this loop, and await its result there."""
        running = asyncio.run_coroutine_threadsafe(self._guarded(function, group), self._loop)
        try:
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise TaskRaised("CancelledError: the task's own code cancelled the call") from None

    async def blocked_by(self) -> str | None:
        """The group whose coroutine keeps this loop from running, or None if it does run."""
        holder = asyncio.current_task(self._loop)
        with anyio.move_on_after(BLOCKED_SECONDS) as patience:
            await self.call(lambda: None, "")
        if patience.cancelled_caught and holder and self._blocked_by is None:
            self._blocked_by = self._groups.get(holder, "")
        return self._blocked_by

    def _new_task(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
    ) -> "asyncio.Task[Any]":
        """A task that the user's code starts, as `asyncio.gather` does, belongs to the same group as that code."""
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._groups[task] = _GROUP.get("")
        return task

    async def _guarded(self, function: Callable[[], Any], group: str) -> Any:
        task = asyncio.current_task()
        assert task is not None
        self._groups[task] = group
        _GROUP.set(group)
        try:
            result = function()
            return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            if task.cancelling():
                raise asyncio.CancelledError from None
            raise TaskRaised(format_error(error)) from None
