"""The workers that the trainer starts itself, together with their vLLM servers."""

import logging
import secrets
import sys
import time
from typing import Protocol

import anyio

from buffer.client.consumer import Consumer, Overview
from buffer.errors import ConfigError, SaltstreamError
from buffer.settings import REDIS_URL
from trainer.launch.placement import Placement
from trainer.launch.supervisor import Exit, Restarts, Service, python_environment
from trainer.launch.turns import Turns
from trainer.launch.vllm_servers import VllmServer, physical
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.layout import LOGS
from trainer.settings import Config

log = logging.getLogger(__name__)

POLLS_A_LEASE = 10
FROZEN_LEASES = 2  # a worker is killed this many leases after its heartbeat has expired
STARTUP_SECONDS = 120


class RunView(Protocol):
    taken: int  # the last step that has its batch

    async def overview(self) -> Overview: ...


class OwnWorkers:
    def __init__(
        self,
        config: Config,
        placement: Placement,
        folder: RunFolder,
        url: str,
        run: RunView,
        threads: int,
        *,
        is_remote: bool = False,
    ) -> None:
        """`is_remote` is for a node that has no trainer."""
        self.config = config
        self.is_remote = is_remote
        self.finishing = False  # whether the run is over, so that workers are expected to exit
        self.trainer_loaded = anyio.Event()
        self.alive: list[str] = []  # the names of all workers that have a heartbeat, outside ones too
        # How often `alive` has been read. Silence is measured in polls and not in seconds, so that no worker is
        # taken for frozen while Redis is down.
        self.polls = 0
        self.errors: list[SaltstreamError] = []  # one for each worker that was given up on
        self._run = run
        self._folder = folder
        self._placement = placement
        self._prefix = f"own{secrets.token_hex(2)}"
        places = placement.engines if config.engine.devices else []
        self.servers = [
            VllmServer(config, folder.path, index, place, threads, self._restarts())
            for index, place in enumerate(places)
        ]
        # On a shared GPU, vLLM starts after the trainer has loaded. Otherwise it would count the memory that the
        # trainer takes meanwhile as its own.
        if placement.trainer_shares:
            for server in self.servers:
                server.start_after = self.trainer_loaded
        self.workers = [self._worker(index, url, threads) for index in range(placement.workers)]

    def turns(self, consumer: Consumer) -> Turns | None:
        """How the trainer borrows the memory of the engines on its GPU. None if no engine lends it."""
        if not self._placement.takes_turns:
            return None
        sleepers = [server for server in self.servers if server.place.takes_turns]
        return Turns(consumer, self._taking_turns, sleepers)

    async def watch(self) -> None:
        """Follow who has a heartbeat, and end the run when nobody is left to generate."""
        while self.workers:
            self.alive = [worker.report.name for worker in (await self._run.overview()).workers]
            self.polls += 1
            outsiders = not self.is_remote and any(not name.startswith(self._prefix) for name in self.alive)
            if len(self.errors) == len(self.workers) and not outsiders and not self.finishing:
                raise self.errors[-1]
            await anyio.sleep(self.config.redis.lease_s / POLLS_A_LEASE)

    def _taking_turns(self) -> list[str]:
        return [worker.redis_name for worker in self.workers if worker.takes_turns and not worker.given_up]

    def _restarts(self) -> Restarts:
        return Restarts(self.config.generator.max_restarts, lambda: self._run.taken)

    def _worker(self, index: int, url: str, threads: int) -> "_Worker":
        worker = _Worker(self, index, f"{self._prefix}.{index}", self._restarts())
        worker.log = self._folder.path / LOGS / f"worker-{index}.log"
        worker.environment = environment = python_environment(threads) | {REDIS_URL: url}
        engines = [*self.servers, *self.config.engine.urls]
        place = None
        if engines and isinstance(engine := engines[index % len(engines)], str):
            worker.command += ["--engine", engine]
        elif engines and isinstance(engine, VllmServer):
            worker.command += ["--engine", engine.url]
            worker.start_after, place = engine.started, engine.place
        elif self._placement.engines:
            place = self._placement.engines[index]
            worker.command += ["--memory-share", str(place.share)] if place.share else []
            environment["CUDA_VISIBLE_DEVICES"] = physical(place.devices)
        if place and place.takes_turns:
            worker.takes_turns = True
            worker.command.append("--takes-turns")
        return worker


class _Worker(Service):
    def __init__(self, pool: OwnWorkers, index: int, redis_name: str, restarts: Restarts) -> None:
        self.name = f"Worker {index}"
        self.command = [sys.executable, "-m", "rollout.worker", f"--run={pool.config.run.name}"]
        self.command += ["--name", redis_name, "--wait", str(pool.config.redis.timeout_s)]
        self._pool = pool
        self.redis_name = redis_name
        self._restarts = restarts
        self.takes_turns = self.given_up = False

    async def until_frozen(self) -> None:
        pool = self._pool
        starting_until, last_seen = time.monotonic() + STARTUP_SECONDS, pool.polls
        # After a restart, the heartbeat of the process that this one replaces may not have expired yet.
        earlier = set(pool.alive)
        while time.monotonic() < starting_until or pool.polls - last_seen <= POLLS_A_LEASE * FROZEN_LEASES:
            if any(name.startswith(f"{self.redis_name}-") and name not in earlier for name in pool.alive):
                starting_until, last_seen = 0, pool.polls
            await anyio.sleep(0.05)

    def should_restart(self, ended: Exit) -> bool:
        if self._pool.finishing:
            return False
        bad_input = ended.code == ConfigError.exit_code
        if not (bad_input or ended.permanent) and self._restarts.allow():
            # A worker exits with 0 when the run finishes, which a remote node learns only afterwards.
            if ended.code or not self._pool.is_remote:
                log.warning(f"Restarting {self.name.lower()}. {ended.reason}")
            return True
        self.given_up = True
        kind = ConfigError if bad_input else SaltstreamError
        self._pool.errors.append(kind(f"No worker is left. {self.name} ({self.log}) stopped: {ended.reason}"))
        if len(self._pool.errors) < len(self._pool.workers):
            log.warning(f"{self.name} stopped for good: {ended.reason}")
        return False
