"""Stops a computation that runs too long, such as a regular expression that backtracks without end."""

import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from rollout.threads import MAIN_THREAD

T = TypeVar("T")


def within_cpu_seconds(seconds: float, compute: Callable[[], T]) -> T:
    """The result of `compute`, or else TimeoutError.

    Only a signal can interrupt a regular expression, so the limit needs the main thread. Where that cannot be had,
    as in a script that runs a worker on another thread, there is no limit.
    """
    if threading.current_thread() is threading.main_thread():
        return _with_timer(seconds, compute)
    if MAIN_THREAD.ident:
        return MAIN_THREAD.submit(partial(_with_timer, seconds, compute)).result()
    return compute()


def _with_timer(seconds: float, compute: Callable[[], T]) -> T:
    deadline = time.thread_time() + seconds

    def check(*_: object) -> None:
        # The timer also counts the time of other threads, so it may go off before this one has had its share.
        if time.thread_time() > deadline:
            # Stop it first, or a second error could interrupt the clean-up below.
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise TimeoutError(f"it took over {seconds:g} s")

    handler = signal.signal(signal.SIGVTALRM, check)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds / 10)
    try:
        return compute()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        # With the default handler, a signal that arrives late would end the process.
        signal.signal(signal.SIGVTALRM, handler if callable(handler) else signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
