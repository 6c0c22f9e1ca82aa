"""The workers that the trainer starts itself, and restarts within a limit."""

import logging
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from buffer.consumer import Consumer
from buffer.errors import ConfigError, SaltstreamError
from buffer.settings import REDIS_URL
from rollout import probe
from trainer.children import Child, Restarts, python_environment
from trainer.folder import RunFolder
from trainer.placement import Placement
from trainer.servers import OwnServer, physical
from trainer.settings import Config

log = logging.getLogger(__name__)

FROZEN_LEASES = 3  # a worker that has been silent for this many is killed
STARTUP_SECONDS = 120


class OwnWorkers:
    def __init__(
        self,
        config: Config,
        placement: Placement,
        folder: RunFolder,
        url: str,
        consumer: Consumer,
        threads: int,
    ) -> None:
        self.finishing = False  # from now on, a worker that exits is meant to
        self.trainer_loaded = anyio.Event()
        self._config = config
        self._placement = placement
        self._folder = folder
        self._consumer = consumer
        self._tag = secrets.token_hex(2)
        self._alive: list[str] = []
        self._polls = 0
        self._remaining = config.generator.workers or 0
        self._last_error: SaltstreamError | None = None
        self._environment = python_environment(threads) | {REDIS_URL: url}
        self.servers = [
            OwnServer(config, folder, index, threads, placement.engines[index].share)
            for index in range(len(config.engine.devices))
        ]

    async def keep_serving(self, server: OwnServer) -> None:
        if self._placement.trainer_shares:  # vLLM would count what the trainer allocates meanwhile as its own
            await self.trainer_loaded.wait()
        await server.keep_running(self.new_restarts())

    def new_restarts(self) -> Restarts:
        return Restarts(self._config.generator.max_restarts, lambda: self._consumer.taken)

    async def watch(self) -> None:
        """Follow who has a heartbeat, and end the run when nobody is left to generate."""
        while self._config.generator.workers:
            self._alive = [worker.report.name for worker in (await self._consumer.overview()).workers]
            self._polls += 1
            outsiders = [name for name in self._alive if not name.startswith(f"own{self._tag}")]
            if self._last_error and not self._remaining and not outsiders and not self.finishing:
                raise self._last_error
            await anyio.sleep(self._config.redis.lease_s / 10)

    async def keep_running(self, index: int) -> None:
        config, name = self._config, f"own{self._tag}.{index}"
        command = [sys.executable, "-m", "rollout.worker", f"--run={config.run.name}", "--name", name]
        command += ["--wait", str(config.redis.timeout_s)]
        environment = self._environment
        if urls := [server.url for server in self.servers] + config.engine.urls:
            command += ["--engine", urls[index % len(urls)]]
            if index % len(urls) < len(self.servers):
                await self.servers[index % len(urls)].started.wait()
        elif self._placement.engines:
            place = self._placement.engines[index]
            environment = environment | {"CUDA_VISIBLE_DEVICES": physical(place.devices)}
            command += ["--memory-share", str(place.share)] if place.share else []
        restarts = self.new_restarts()
        while True:
            with self._folder.writing(self._folder.path / "logs"):
                child = Child(command, self._folder.path / "logs" / f"worker-{index}.log", environment)
            try:
                await self._wait(child, name)
            finally:
                await child.stop()
            if self.finishing:
                return
            words = child.last_words()
            hopeless = child.exit_code == ConfigError.exit_code or probe.FAILED in words
            if hopeless or not restarts.allow():
                break
            log.warning(f"Restarting worker {index}. {words}")
        kind = ConfigError if child.exit_code == ConfigError.exit_code else SaltstreamError
        self._last_error = kind(f"No worker is left. Worker {index} ({child.log}) stopped: {words}")
        self._remaining -= 1
        if self._remaining:
            log.warning(f"Worker {index} stopped for good: {words}")

    async def _wait(self, child: Child, name: str) -> None:
        """Until it exits, or is killed for being frozen. Time counts in polls, which stop with Redis."""
        lease_s = self._config.redis.lease_s
        starting_until, last_seen = time.monotonic() + STARTUP_SECONDS, self._polls
        earlier = set(self._alive)  # its predecessor's heartbeat may not have lapsed yet
        while child.exit_code is None:
            if any(alive.startswith(f"{name}-") and alive not in earlier for alive in self._alive):
                starting_until, last_seen = 0, self._polls
            elif time.monotonic() > starting_until and self._polls - last_seen > 10 * (FROZEN_LEASES - 1):
                log.warning(
                    f"Worker {name} has had no heartbeat for {FROZEN_LEASES * lease_s:g} s. Killing it"
                )
                await child.stop(grace=0)
            await anyio.sleep(0.05)


@asynccontextmanager
async def own_workers(
    config: Config, placement: Placement, folder: RunFolder, url: str, consumer: Consumer, threads: int
) -> AsyncIterator[OwnWorkers]:
    workers = OwnWorkers(config, placement, folder, url, consumer, threads)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(workers.watch)
        for server in workers.servers:
            tasks.start_soon(workers.keep_serving, server)
        for index in range(config.generator.workers or 0):
            tasks.start_soon(workers.keep_running, index)
        yield workers
        tasks.cancel_scope.cancel()
