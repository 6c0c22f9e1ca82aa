"""A node that only generates. Its engines and workers are supervised as they would be beside the trainer."""

import os
from contextlib import aclosing
from functools import partial
from pathlib import Path

import anyio
from msgspec.structs import replace

from buffer.client.connection import RedisConnection
from buffer.client.consumer import Overview
from buffer.client.snapshot import take_snapshot
from buffer.errors import RedisUnavailable
from buffer.waiting import in_background, keep_trying
from rollout.model.cores import usable_cores
from trainer.config.parse import from_arguments
from trainer.launch.gpus import find_gpus
from trainer.launch.launcher import until_signal
from trainer.launch.placement import place_engines, place_on_cpu
from trainer.launch.supervisor import supervise
from trainer.launch.vllm_servers import check_servers
from trainer.launch.workers import OwnWorkers
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.layout import CONFIG, NODES
from trainer.run_folder.state import private_redis_url
from trainer.settings import Config
from trainer.slurm.job import ENDING_SECONDS


class _Onlooker:
    """Sees what the trainer's `Consumer` sees of the workers, and changes nothing."""

    def __init__(self, url: str, config: Config) -> None:
        self.taken = 0
        self._connection = RedisConnection(url, config.run.name, "status")
        self._seconds = config.redis.timeout_s

    async def overview(self) -> Overview:
        try:
            snapshot = await take_snapshot(self._connection)
        except RedisUnavailable:
            # Redis ends with the trainer, and then the job is about to end this node's step.
            await anyio.sleep(ENDING_SECONDS)
            snapshot = await keep_trying(partial(take_snapshot, self._connection), self._seconds)
        self.taken = snapshot.taken
        return Overview(snapshot.live_workers)

    async def aclose(self) -> None:
        await self._connection.close()


async def generate(run_dir: Path) -> None:
    """Runs until a signal, with the settings that the trainer has stored."""
    config = from_arguments([str(run_dir / CONFIG)])
    config = replace(config, generator=replace(config.generator, workers=config.generator.workers or None))
    if config.engine.devices:
        check_servers(config)
    placement = place_engines(config, gpus) if (gpus := find_gpus()) else place_on_cpu(config)[1]
    url = config.redis.url or str(private_redis_url(run_dir))
    folder = RunFolder(run_dir / NODES / os.environ["SLURMD_NODENAME"])
    with folder.writing(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)

    async with until_signal(lambda: None), aclosing(_Onlooker(url, config)) as run:
        threads = max(1, usable_cores() // placement.workers)
        workers = OwnWorkers(config, placement, folder, url, run, threads, is_remote=True)
        children = (partial(supervise, child, folder) for child in (*workers.servers, *workers.workers))
        async with in_background(*children):
            await workers.watch()
