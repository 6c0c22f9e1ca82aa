"""Makes calls on one particular thread."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class CallQueue:
    """The thread that calls `run` makes the submitted calls, in order.

    Unlike a ThreadPoolExecutor, it can be the main thread, and a call that hangs does not keep Python from exiting.
    """

    def __init__(self) -> None:
        self.ident = 0  # of that thread, once it runs
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        self._calls.put((future, function))
        return future

    def close(self) -> None:
        """`run` returns after the calls that were submitted before this."""
        self._calls.put(None)

    def run(self) -> None:
        self.ident = threading.get_ident()
        for future, function in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)


MAIN_THREAD = CallQueue()
"""Python handles signals only on the main thread. A task's process keeps that thread free to run this queue."""


async def on_main_thread(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """In a process that does not run `MAIN_THREAD`, such as the worker, the function is simply called."""
    call = partial(function, *arguments, **options)
    return await asyncio.wrap_future(MAIN_THREAD.submit(call)) if MAIN_THREAD.ident else call()
