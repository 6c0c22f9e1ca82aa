"""What calls into the task gain in a process of their own: a main thread, and the process's end when they overrun.

Python cannot stop a thread. So a call that times out is left running, and its process is replaced once its other
groups have finished. That also ends any programs that the call started.
"""

import asyncio
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import anyio

from buffer.errors import SaltstreamError
from buffer.text import printable
from rollout.errors import EpisodeError, HeldUp, Interrupted, TaskRaised, TimedOut
from rollout.tasks.calls import CALLER, Caller, is_async
from rollout.tasks.processes.protocol import Notice, Retire, Stuck
from rollout.threads import MAIN_THREAD, CallQueue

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
    groups: Counter[str] = field(default_factory=Counter)  # the jobs of each group that are being played
    stalled_at: float = 0.0  # when some call last let go of the GIL after holding it for long
    main_thread: asyncio.Lock = field(default_factory=asyncio.Lock)
    rewards_set_alarms: bool = False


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
        except (TimedOut, HeldUp) as error:
            self._shared.tell(Retire())
            if self._shared.stalled_at > began and len(self._shared.groups) > 1:
                raise Interrupted(f"Some prompt's code held the GIL, and {error}") from None
            raise
        except anyio.get_cancelled_exc_class():
            asyncio.get_running_loop().call_later(
                self.timeout_s * completions, self._retire_if_running, self._plain_call
            )
            raise
        # A checker that catches the error of `signal` would score right answers 0, so its result cannot be used.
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
                    if self._plain_call and self._plain_call.running():
                        self._shared.tell(Stuck(printable(str(error))))
                    raise

    def _retire_if_running(self, cancelled_call: Future[Any] | None) -> None:
        """Nobody waits for a call that was cancelled, so nothing else would notice if it never ended."""
        if cancelled_call and cancelled_call.running():
            self._shared.tell(Retire())


def notice_alarms() -> None:
    """Wraps `signal.signal`, because code that catches its error leaves no other trace. Call it before the import."""
    set_handler = signal.signal

    @wraps(set_handler)
    def noticing(signalnum: int, handler: Any) -> Any:
        caller = CALLER.get(None)
        if isinstance(caller, GuardedCaller) and threading.current_thread() is not threading.main_thread():
            caller.wanted_alarm |= signalnum in (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
        return set_handler(signalnum, handler)

    signal.signal = noticing
