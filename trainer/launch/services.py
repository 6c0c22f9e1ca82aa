"""Starts what training and evaluation both need: Redis, vLLM servers and workers."""

import signal
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio

from buffer.client.consumer import Consumer
from buffer.waiting import in_background
from rollout.cli import stop_signals
from trainer.launch.preflight import CheckedRun
from trainer.launch.redis_server import private_redis
from trainer.launch.supervisor import supervise
from trainer.launch.workers import OwnWorkers
from trainer.run_folder.folder import RunFolder


@asynccontextmanager
async def services(
    run: CheckedRun, folder: RunFolder, worker_threads: int
) -> AsyncIterator[tuple[Consumer, OwnWorkers]]:
    """They are supervised while the body runs, and stopped after it."""
    config = run.config
    async with AsyncExitStack() as stack:
        url = config.redis.url or await stack.enter_async_context(private_redis(folder, config.redis.lease_s))
        consumer = Consumer(url, config.run.name, config.rules, run.dataset.prompt_at)
        stack.push_async_callback(consumer.close)
        await consumer.acquire(folder.home)
        workers = OwnWorkers(config, run.placement, folder, url, consumer, worker_threads)
        children = (partial(supervise, child, folder) for child in (*workers.servers, *workers.workers))
        async with in_background(consumer.keep_alive), in_background(workers.watch, *children):
            yield consumer, workers


@asynccontextmanager
async def until_signal(on_signal: Callable[[], None]) -> AsyncIterator[None]:
    """Cancel the body on Ctrl-C, SIGTERM or SIGHUP. A second Ctrl-C or SIGTERM is not caught."""

    async def listen() -> None:
        with anyio.open_signal_receiver(*stop_signals()) as signals:
            received = await anext(signals)
        if (
            received == signal.SIGHUP
        ):  # a terminal that closes sends it twice: through the shell, and by itself
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        on_signal()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        if threading.current_thread() is threading.main_thread():
            tasks.start_soon(listen)
        yield
        tasks.cancel_scope.cancel()
