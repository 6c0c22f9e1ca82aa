"""Calls into the user's code, kept off the worker's event loop and held to a timeout.

Plain functions run on a thread of their episode's own, so thread-bound objects such as SQLite
connections work. Coroutines share a second event loop, so even one that blocks cannot stop
heartbeats, weight syncs or its own timeout.
"""

import asyncio
import importlib
import inspect
import math
import queue
import selectors
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anyio

from rollout.errors import EpisodeError, HeldUp

BLOCKED_SECONDS = 0.25

_NOT_THE_USERS = (
    str(Path(__file__).parents[1]),
    str(Path(asyncio.__file__).parent),
    threading.__file__,
    "<frozen",
    selectors.__file__,
    importlib.__file__,
)


def _users_frames(frames: traceback.StackSummary) -> str:
    return "".join(traceback.format_list([f for f in frames if not f.filename.startswith(_NOT_THE_USERS)]))


def format_error(error: BaseException) -> str:
    """One line that names the exception, then the user's part of its traceback."""
    summary = "".join(traceback.format_exception_only(error)).strip()
    frames = _users_frames(traceback.extract_tb(error.__traceback__))
    return f"{summary}\nTraceback (most recent call last):\n{frames}{summary}" if frames else summary


class TaskRaised(EpisodeError):
    """The user's code raised `original`."""

    def __init__(self, original: BaseException) -> None:
        super().__init__(format_error(original))
        self.original = original


class _SharedLoop(threading.Thread):
    """The event loop for coroutines. One that a coroutine blocks is left behind for a new one."""

    _current: "_SharedLoop | None" = None

    def __init__(self) -> None:
        super().__init__(name="environments", daemon=True)
        self.loop = asyncio.new_event_loop()
        self.blocked_by: str | None = None
        self.start()

    @classmethod
    def current(cls) -> "_SharedLoop":
        if cls._current is None or cls._current.blocked_by is not None:
            cls._current = cls()
        return cls._current

    def run(self) -> None:
        self.loop.run_forever()

    async def call(self, function: Callable[[], Any], owner: str) -> Any:
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(_guarded(function, owner), self.loop)
        )

    async def check(self) -> None:
        """If the loop does not answer, note whose call is holding it."""
        holder = asyncio.current_task(self.loop)
        with anyio.move_on_after(BLOCKED_SECONDS):
            await self.call(int, "")
            return
        if holder and self.blocked_by is None:
            self.blocked_by = holder.get_name()


class _CallThread(threading.Thread):
    """A thread that runs calls in order. It cannot hold up the process's exit."""

    def __init__(self) -> None:
        super().__init__(name="environment", daemon=True)
        self.calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        for future, function in iter(self.calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(TaskRaised(error))


async def _guarded(start: Callable[[], Any], owner: str) -> Any:
    task = asyncio.current_task()
    assert task is not None
    task.set_name(owner)
    try:
        result = start()
        return await result if inspect.isawaitable(result) else result
    except BaseException as error:  # SystemExit would otherwise stop the loop for every episode
        if task.cancelling():
            raise asyncio.CancelledError from None
        raise TaskRaised(error) from None


class TaskCaller:
    """Makes one episode's calls, for the group `owner`. A failure of the code becomes an `EpisodeError`."""

    def __init__(self, timeout_s: float, owner: str) -> None:
        self._timeout_s = timeout_s
        self._owner = owner
        self._thread: _CallThread | None = None
        self._loop: _SharedLoop | None = None
        self._clock = anyio.CancelScope()
        self._waits = 0
        self._last: Future[Any] | None = None

    async def call(self, name: str, function: Callable[[], Any], *, on_loop: bool | None = None) -> Any:
        thread: threading.Thread | None = None
        with anyio.move_on_after(self._timeout_s) as self._clock:
            if not (inspect.iscoroutinefunction(function) if on_loop is None else on_loop):
                thread = self._thread = self._thread or _CallThread()
                future = self._last = Future()
                self._thread.calls.put((future, function))
                result: Awaitable[Any] = await asyncio.wrap_future(future)
                if not inspect.isawaitable(result):
                    return result
                function = lambda: result  # noqa: E731
            thread = self._loop = self._loop or _SharedLoop.current()
            return await self._loop.call(function, self._owner)

        self.release()  # a thread cannot be interrupted, so later calls get a new one
        frame = sys._current_frames().get(thread.ident or 0) if thread else None
        stuck = _users_frames(traceback.extract_stack(frame)) if frame else ""
        if isinstance(thread, _SharedLoop):
            self._loop = None
            await thread.check()
            if thread.blocked_by not in (None, self._owner):
                raise HeldUp(
                    f"{name} was held up by another episode's coroutine, which blocked the event loop"
                )
        raise EpisodeError(
            f"{name} took longer than env.timeout_s = {self._timeout_s:g}"
            + (f"\nIt was held up here:\n{stuck.rstrip()}" if stuck else "")
        )

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """The running call is waiting for us. Its timeout starts afresh afterwards."""
        self._waits += 1
        self._clock.deadline = math.inf
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits:
                self._clock.deadline = anyio.current_time() + self._timeout_s

    def release_if_busy(self) -> None:
        if self._last and self._last.running():
            self.release()

    def release(self) -> None:
        if self._thread:
            self._thread.calls.put(None)
            self._thread = None
