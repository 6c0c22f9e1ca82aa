"""The `Caller` of a task's process. It can give a reward function the main thread, and can end a call by force.

A call that times out is interrupted, so that it frees its locks and stops computing. Its process is then replaced once
its other groups have finished. That ends a call which ignored the interruption, and any programs that it started.
"""

import asyncio
import ctypes
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import anyio

from buffer.errors import SaltstreamError
from buffer.text import printable
from rollout.errors import EpisodeError, Interrupted, TaskRaised, TimedOut
from rollout.tasks.calls import CALLER, Caller, PlainCall, busy_thread, is_async
from rollout.tasks.processes.protocol import Notice, Retire, Stuck
from rollout.threads import MAIN_THREAD, CallQueue

STOP_SECONDS = 0.2  # for a call to end once it has been interrupted
NO_ALARMS = (
    "The task tried to set an alarm with `signal` off the main thread, which fails. Only plain reward functions get a "
    "main thread: score in one of those, or turn the library's own timeout off (math-verify: parsing_timeout=None, "
    "timeout_seconds=None), since env.timeout_s covers it"
)


class _WantedAlarm(EpisodeError):
    pass


@dataclass
class Shared:
    """What all the calls in one process have in common."""

    tell: Callable[[Notice], None]
    is_fork: bool  # and so costs next to nothing to replace
    groups: Counter[str] = field(default_factory=Counter)  # the jobs of each group that are being played
    stalled_at: float = 0.0  # when some call last let go of the GIL after holding it for long
    main_thread: asyncio.Lock = field(default_factory=asyncio.Lock)
    rewards_set_alarms: bool = False
    watchers: set[asyncio.Task[None]] = field(default_factory=set)  # of calls that were cancelled


class GuardedCaller(Caller):
    def __init__(self, shared: Shared, timeout_s: float, group: str, *, alone: bool = False) -> None:
        """It is `alone` if its reward functions have the process to themselves."""
        super().__init__(timeout_s, group)
        self.wanted_alarm = False
        self._shared = shared
        self._alone = alone

    async def call(
        self, name: str, function: Callable[[], Any], *, completions: int = 1, on: CallQueue | None = None
    ) -> Any:
        began, self.wanted_alarm = time.monotonic(), False
        try:
            result = await super().call(name, function, completions=completions, on=on)
        except TaskRaised as error:
            if self.wanted_alarm:
                raise _WantedAlarm(f"{NO_ALARMS}\n{error}") from None
            raise
        except (TimedOut, Interrupted) as error:
            await self._stop()
            if self._shared.stalled_at > began and len(self._shared.groups) > 1:
                raise Interrupted(f"Some prompt's code held the GIL, and {error}") from None
            raise
        except anyio.get_cancelled_exc_class():
            if busy_thread(self._plain_call):
                watcher = asyncio.create_task(
                    self._stop_later(self._plain_call, self.timeout_s * completions)
                )
                self._shared.watchers.add(watcher)
                watcher.add_done_callback(self._shared.watchers.discard)
            raise
        # A checker that has caught even our error would score right answers 0, so its result cannot be used.
        if self.wanted_alarm:
            raise _WantedAlarm(NO_ALARMS)
        return result

    async def call_reward(self, function: Callable[[], Any], completions: int) -> Any:
        """Groups that share a process cannot all have its main thread, so they ask for it only to set alarms."""
        if is_async(function):
            return await super().call_reward(function, completions)
        if not (self._alone or self._shared.rewards_set_alarms):
            try:
                return await super().call_reward(function, completions)
            except _WantedAlarm:
                self._shared.rewards_set_alarms = True
        async with self._shared.main_thread:
            # Even a cancelled call has the main thread until it returns.
            with anyio.CancelScope(shield=True):
                try:
                    return await self.call(
                        "The reward function", function, completions=completions, on=MAIN_THREAD
                    )
                except SaltstreamError as error:
                    if busy_thread(self._plain_call):
                        self._shared.tell(Stuck(printable(str(error))))
                    raise

    async def _stop(self) -> None:
        """End a call that has timed out, as far as that can be done."""
        self.close()
        if not await _interrupt(self._plain_call) or self._has_blocked_loop:
            self._shared.tell(Retire(left_running_by=self._group))
        elif self._shared.is_fork:
            self._shared.tell(Retire())

    async def _stop_later(self, cancelled: PlainCall | None, seconds: float) -> None:
        """Nobody waits for a call that was cancelled. It may use up its time, but must not run for ever."""
        await anyio.sleep(seconds)
        if not await _interrupt(cancelled):
            self._shared.tell(Retire(left_running_by=self._group))


async def _interrupt(call: PlainCall | None) -> bool:
    """Whether the call has ended. It gets a SystemExit as soon as it runs Python code again."""
    if thread := busy_thread(call):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
        with anyio.CancelScope(shield=True):
            await anyio.sleep(STOP_SECONDS)
    return not busy_thread(call)


class AlarmOffMainThread(BaseException):
    """It is no Exception, so that a checker's `except Exception` cannot turn it into a score and cache that."""


def notice_alarms() -> None:
    """Wraps `signal.signal`, whose own error is too easily caught. Call this before the task is imported."""
    set_handler = signal.signal

    @wraps(set_handler)
    def noticing(signalnum: int, handler: Any) -> Any:
        caller, is_alarm = CALLER.get(None), signalnum in (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
        if is_alarm and isinstance(caller, GuardedCaller) and threading.get_ident() != MAIN_THREAD.ident:
            caller.wanted_alarm = True
            raise AlarmOffMainThread("signal only works in main thread of the main interpreter")
        return set_handler(signalnum, handler)

    signal.signal = noticing
