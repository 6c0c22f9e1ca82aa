"""Stops a computation that runs too long, such as a regular expression that backtracks without end."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def cpu_time_limit(seconds: float) -> Iterator[None]:
    """Raises TimeoutError inside the block. Only a signal can interrupt a pattern, so it needs the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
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
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        # With the default handler, a signal that arrives late would end the process.
        signal.signal(signal.SIGVTALRM, handler if callable(handler) else signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
