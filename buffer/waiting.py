"""Ways to wait that are never silent: each has a deadline, or says what it is waiting for."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import anyio

from buffer.errors import SaltstreamError, Unavailable

log = logging.getLogger(__name__)
T = TypeVar("T")

REMINDER_SECONDS = 30.0


class Reminder:
    """Logs the reason for a long wait, first after `delay` seconds and then at intervals."""

    def __init__(self, delay: float = REMINDER_SECONDS) -> None:
        self._due = time.monotonic() + delay

    def __call__(self, message: str) -> None:
        if time.monotonic() >= self._due:
            log.info(message)
            self._due = time.monotonic() + REMINDER_SECONDS


@contextmanager
def reminding(message: str) -> Iterator[None]:
    """Logs the message at intervals, for as long as the block waits."""
    timer: asyncio.TimerHandle

    def remind() -> None:
        nonlocal timer
        log.info(message)
        timer = loop.call_later(REMINDER_SECONDS, remind)

    loop = asyncio.get_running_loop()
    timer = loop.call_later(REMINDER_SECONDS, remind)
    try:
        yield
    finally:
        timer.cancel()


class Signal:
    """Wakes the tasks that wait for some shared state to change."""

    def __init__(self) -> None:
        self._event = anyio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = anyio.Event()

    def next(self) -> anyio.Event:
        """An event that the next change sets. Get it before reading the state, so that no change is missed."""
        return self._event

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()


async def keep_trying(
    action: Callable[[], Awaitable[T]], seconds: float, on: type[SaltstreamError] = Unavailable
) -> T:
    """Repeat `action` with back-off while it raises `on`, for `seconds` from its first failure."""
    deadline = None
    pause = 0.05
    remind = Reminder(delay=1.0)
    while True:
        try:
            return await action()
        except on as error:
            deadline = deadline or time.monotonic() + seconds
            if time.monotonic() >= deadline:
                raise
            remind(f"Retrying for up to {deadline - time.monotonic():.0f} s more: {error}")
        await anyio.sleep(pause)
        pause = min(2 * pause, 1.0)


@asynccontextmanager
async def in_background(*jobs: Callable[[], Coroutine[Any, Any, object]]) -> AsyncIterator[None]:
    """Run `jobs` while the body runs, and cancel them when it ends. A job that fails cancels the body."""
    async with anyio.create_task_group() as tasks:
        for job in jobs:
            tasks.start_soon(job)
        yield
        tasks.cancel_scope.cancel()
