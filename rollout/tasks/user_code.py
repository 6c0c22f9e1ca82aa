"""Calls into the user's code, kept off this process's own event loop and held to a timeout.

Plain functions run on a thread of their episode's own, so thread-bound objects such as SQLite
connections work. Coroutines share a second event loop, so even one that blocks cannot stop
its own timeout.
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
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from buffer.text import shortened
from rollout.errors import HeldUp, TaskRaised, TimedOut
from rollout.limits import ERROR_CHARS

BLOCKED_SECONDS = 0.25
CALLER: ContextVar["TaskCaller"] = ContextVar("caller")  # inside the user's code: the one that called it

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
    summary = shortened("".join(traceback.format_exception_only(error)).strip(), ERROR_CHARS)
    frames = _users_frames(traceback.extract_tb(error.__traceback__))
    return f"{summary}\nTraceback (most recent call last):\n{frames}{summary}" if frames else summary


def _raised(error: BaseException) -> TaskRaised:
    raised = TaskRaised(format_error(error))
    raised.__cause__ = error
    return raised


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


_GROUPS: "WeakKeyDictionary[asyncio.Task[Any], str]" = (
    WeakKeyDictionary()
)  # whose code each asyncio task runs


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
    task = asyncio.Task(coroutine, loop=loop, **options)
    if caller := CALLER.get(None):
        _GROUPS[task] = caller.group
    return task


class _SharedLoop(threading.Thread):
    """The event loop for coroutines. One that a coroutine blocks is left behind for a new one."""

    _current: "_SharedLoop | None" = None

    def __init__(self) -> None:
        super().__init__(name="environments", daemon=True)
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(_new_task)
        self.blocked_by: str | None = None
        self.start()

    @classmethod
    def current(cls) -> "_SharedLoop":
        if cls._current is None or cls._current.blocked_by is not None:
            cls._current = cls()
        return cls._current

    def run(self) -> None:
        self.loop.run_forever()

    async def call(self, function: Callable[[], Any], caller: "TaskCaller") -> Any:
        try:
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(_guarded(function, caller), self.loop)
            )
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise TaskRaised("CancelledError: the task's own code cancelled the call") from None

    async def check(self, caller: "TaskCaller") -> None:
        """If the loop does not answer, note whose call is holding it."""
        holder = asyncio.current_task(self.loop)
        with anyio.move_on_after(BLOCKED_SECONDS):
            await self.call(int, caller)
            return
        if holder and self.blocked_by is None:
            self.blocked_by = _GROUPS.get(holder, "")


class CallQueue:
    """Calls for one thread, which makes them in order."""

    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any], TaskCaller] | None] = (
            queue.SimpleQueue()
        )
        self.ident = 0

    def run(self) -> None:
        self.ident = threading.get_ident()
        for future, function, caller in iter(self.calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    CALLER.set(caller)
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(_raised(error))


async def _guarded(start: Callable[[], Any], caller: "TaskCaller") -> Any:
    task = asyncio.current_task()
    assert task is not None
    _GROUPS[task] = caller.group
    CALLER.set(caller)
    try:
        result = start()
        return await result if inspect.isawaitable(result) else result
    except BaseException as error:  # SystemExit would otherwise stop the loop for every episode
        if task.cancelling():
            raise asyncio.CancelledError from None
        raise _raised(error) from error


class TaskCaller:
    """Makes the calls of one episode of `group`. A failure of the code becomes an `EpisodeError`."""

    def __init__(self, timeout_s: float, group: str) -> None:
        self.group = group
        self.timed_out = self.blocked_loop = False
        self._timeout_s = self._each_s = timeout_s
        self._limit = f"env.timeout_s = {timeout_s:g}"
        self._thread: CallQueue | None = None
        self._loop: _SharedLoop | None = None
        self._clock = anyio.CancelScope()
        self._waits = 0
        self._on_threads: list[
            tuple[Future[Any], CallQueue, anyio.CancelScope]
        ] = []  # calls that may still run

    async def call(
        self, name: str, function: Callable[[], Any], *, on_loop: bool = False, on: CallQueue | None = None
    ) -> Any:
        """A plain function runs on the episode's own thread, unless `on_loop` or `on` says otherwise."""
        thread: CallQueue | _SharedLoop | None = None
        with anyio.move_on_after(self._timeout_s) as self._clock:
            if not (on_loop or is_async(function)):
                thread, future = on or self._own_thread(), Future[Any]()
                self._on_threads = [call for call in self._on_threads if not call[0].done()]
                self._on_threads.append((future, thread, self._clock))
                thread.calls.put((future, function, self))
                result: Awaitable[Any] = await asyncio.wrap_future(future)
                if not inspect.isawaitable(result):
                    return result
                function = lambda: result  # noqa: E731
            thread = self._loop = self._loop or _SharedLoop.current()
            return await self._loop.call(function, self)

        self.release()  # the thread is still busy, so later calls get a new one
        frame = sys._current_frames().get(thread.ident or 0) if thread else None
        stuck = _users_frames(traceback.extract_stack(frame)) if frame else ""
        if isinstance(thread, _SharedLoop):
            self._loop = None
            await thread.check(self)
            self.blocked_loop = thread.blocked_by is not None
            if thread.blocked_by not in (None, self.group):
                raise HeldUp(
                    f"{name} was held up by another episode's coroutine, which blocked the event loop"
                )
        self.timed_out = True
        raise TimedOut(
            f"{name} took longer than {self._limit}"
            + (f"\nIt was held up here:\n{stuck.rstrip()}" if stuck else "")
        )

    async def score(self, name: str, function: Callable[[], Any]) -> Any:
        """Call a reward function, which keeps no state and so may run on any thread."""
        return await self.call(name, function)

    def allow_for(self, completions: int) -> None:
        """Later calls score that many completions, and get the time of each."""
        if completions > 1:
            self._timeout_s = self._each_s * completions
            self._limit = f"env.timeout_s = {self._each_s:g} for each of {completions} completions"

    def running(self) -> int:
        """The id of a thread that is still in one of these calls, or 0."""
        return next((thread.ident for future, thread, _ in self._on_threads if future.running()), 0)

    @property
    def deadline(self) -> float:
        """When the time of the calls that are still running is up."""
        latest = anyio.current_time() + self._timeout_s  # an agent's clock may be stopped
        return min([latest, *(clock.deadline for future, _, clock in self._on_threads if future.running())])

    def _own_thread(self) -> CallQueue:
        if self._thread is None:
            self._thread = CallQueue()
            threading.Thread(target=self._thread.run, name="environment", daemon=True).start()
        return self._thread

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

    def release(self) -> None:
        if self._thread:
            self._thread.calls.put(None)
            self._thread = None
