"""Calls into the user's code, each off our own event loop and held to `env.timeout_s`.

A plain function is one that is not `async`. An episode's plain functions all run on one thread of its own, so that
objects such as SQLite connections work. Its coroutines run on the shared loop.
"""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import anyio

from rollout.errors import Interrupted, TaskRaised, TimedOut
from rollout.tasks.shared_loop import SharedLoop
from rollout.tasks.tracebacks import format_error, format_stack
from rollout.threads import CallQueue

CALLER: ContextVar["Caller"] = ContextVar("caller")
"""Inside the user's code: the caller that called it."""


PlainCall = tuple[Future[Any], CallQueue]
"""A call of a plain function, and the queue of the thread that makes it."""


def busy_thread(call: PlainCall | None) -> int:
    """The id of the thread that is still in this call, or 0."""
    return call[1].ident if call and call[0].running() else 0


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Caller:
    """Makes the calls of one episode of `group`, one at a time. A failure of the code becomes an `EpisodeError`."""

    def __init__(self, timeout_s: float, group: str) -> None:
        self.timeout_s = timeout_s
        self._group = group
        self._thread: CallQueue | None = None
        self._loop: SharedLoop | None = None
        self._plain_call: PlainCall | None = None  # the latest
        self._has_blocked_loop = False
        self._clock = anyio.CancelScope()
        self._waits = 0

    async def call(
        self, name: str, function: Callable[[], Any], *, completions: int = 1, on: CallQueue | None = None
    ) -> Any:
        """A call that scores several `completions` has the time of each. `on` replaces the episode's own thread."""
        place: CallQueue | SharedLoop | None = None
        with anyio.move_on_after(self.timeout_s * completions) as self._clock:
            if not is_async(function):
                place = on or self._own_thread()
                self._plain_call = place.submit(partial(self._on_thread, function)), place
                result = await asyncio.wrap_future(self._plain_call[0])
                if not inspect.isawaitable(result):
                    return result
                # It was a plain wrapper around a coroutine function, such as a lambda.
                function = lambda: result  # noqa: E731
            place = self._loop = self._loop or SharedLoop.current()
            return await place.call(partial(self._as_caller, function), self._group)

        stack = format_stack(place.ident if place else None)
        if isinstance(place, SharedLoop):
            self._loop, blocker = None, await place.blocked_by()
            self._has_blocked_loop = blocker == self._group
            if blocker not in (None, self._group):
                raise Interrupted(
                    f"{name} was held up by another episode's coroutine, which blocked the event loop"
                )
        raise TimedOut(
            f"{name} took longer than env.timeout_s = {self.timeout_s:g}"
            + (f" for each of {completions} completions" if completions > 1 else "")
            + (f"\nIt was held up here:\n{stack}" if stack else "")
        )

    async def call_reward(self, function: Callable[[], Any], completions: int) -> Any:
        return await self.call("The reward function", function, completions=completions)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """The running call is waiting for the model, so its clock stops. Afterwards its timeout starts afresh."""
        self._waits += 1
        self._clock.deadline = math.inf
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits:
                self._clock.deadline = anyio.current_time() + self.timeout_s

    def close(self) -> None:
        """Let the episode's thread end. A later call would get a new one."""
        if self._thread:
            self._thread.close()
            self._thread = None

    def _own_thread(self) -> CallQueue:
        # A call that timed out or was cancelled may still be running, and close() must not queue behind it.
        if busy_thread(self._plain_call):
            self.close()
        if self._thread is None:
            self._thread = CallQueue()
            threading.Thread(target=self._thread.run, name="environment", daemon=True).start()
        return self._thread

    def _on_thread(self, function: Callable[[], Any]) -> Any:
        try:
            return self._as_caller(function)
        except BaseException as error:
            raise TaskRaised(format_error(error)) from None

    def _as_caller(self, function: Callable[[], Any]) -> Any:
        CALLER.set(self)
        return function()
