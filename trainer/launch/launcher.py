"""The launcher: it starts Redis, vLLM servers and workers, supervises them during a job, and stops them after it.

Training (`train_job.py`) and evaluation alone (`eval_job.py`) are each the body of an `async with launch(...)`.
"""

import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

import anyio
import torch

from buffer.client.consumer import Consumer
from buffer.errors import first_error
from buffer.waiting import in_background
from rollout.cli import stop_signals
from rollout.model.cores import usable_cores
from trainer.launch.cpu_threads import divide_cores
from trainer.launch.preflight import CheckedRun
from trainer.launch.redis_server import private_redis
from trainer.launch.supervisor import supervise
from trainer.launch.workers import OwnWorkers
from trainer.run_folder.folder import RunFolder

log = logging.getLogger(__name__)

ECHO_SECONDS = 1  # handlers are changed only after this, since a signal in between would kill the process


@dataclass(frozen=True)
class Services:
    consumer: Consumer
    workers: OwnWorkers

    async def finish(self) -> None:
        """Tell all workers that the job is done, so that they exit and are not restarted."""
        self.workers.finishing = True
        await self.consumer.finish()


@asynccontextmanager
async def launch(
    run: CheckedRun, folder: RunFolder, on_signal: Callable[[], None]
) -> AsyncIterator[Services]:
    """Keep the services running for the body. A signal cancels the body, and the code after it then runs."""
    config = run.config
    own_threads, worker_threads = divide_cores(config, run.placement.workers, usable_cores())
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(own_threads)
    log.info(f"Placement: {run.placement.summary}")
    try:
        async with until_signal(on_signal), AsyncExitStack() as stack:
            url = config.redis.url
            if not url:
                url = await stack.enter_async_context(private_redis(folder, config.redis.lease_s))
            consumer = Consumer(url, config.run.name, config.rules, run.dataset.prompt_at)
            stack.push_async_callback(consumer.close)
            await consumer.acquire(folder.home)

            workers = OwnWorkers(config, run.placement, folder, url, consumer, worker_threads)
            children = (partial(supervise, child, folder) for child in (*workers.servers, *workers.workers))
            async with in_background(consumer.keep_alive), in_background(workers.watch, *children):
                yield Services(consumer, workers)
    except ExceptionGroup as errors:
        # If another trainer has taken the folder, that is the cause of whatever failed.
        folder.check_owner()
        raise first_error(errors) from None


@asynccontextmanager
async def until_signal(on_signal: Callable[[], None]) -> AsyncIterator[None]:
    """Cancel the body on Ctrl-C, SIGTERM or SIGHUP. A second Ctrl-C is not caught, nor SIGTERM without torchrun."""

    async def listen() -> None:
        with anyio.open_signal_receiver(*stop_signals()) as signals:
            received = await anext(signals)
            on_signal()
            tasks.cancel_scope.cancel()
            # A scheduler signals a job's processes more than once, and torchrun passes its own signals on as well.
            if repeats := received == signal.SIGTERM and "TORCHELASTIC_RUN_ID" in os.environ:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(ECHO_SECONDS)
        if repeats:
            signal.signal(signal.SIGTERM, lambda *_: None)
        # A terminal that closes sends SIGHUP twice: once through the shell, and once by itself.
        if received == signal.SIGHUP:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)

    async with anyio.create_task_group() as tasks:
        if threading.current_thread() is threading.main_thread():
            tasks.start_soon(listen)
        yield
        tasks.cancel_scope.cancel()
