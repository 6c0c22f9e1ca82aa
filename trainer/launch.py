"""Puts a run together from its folder, starts what it was not given, and takes it all down again."""

import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

import anyio
import msgspec
import torch
from anyio.to_thread import run_sync

from buffer.consumer import Consumer
from buffer.errors import ConfigError, Replaced, SaltstreamError, first_error
from buffer.messages import Position
from trainer import checkpoints, versions
from trainer.config import to_toml
from trainer.folder import RunFolder
from trainer.identity import CONFIG, FILE, REPORT, Identity
from trainer.loop import train
from trainer.outputs import Outputs
from trainer.prepare import Prepared
from trainer.publisher import Publisher
from trainer.records import Records
from trainer.redis_server import URL_FILE, private_redis
from trainer.report import page
from trainer.team import Team
from trainer.threads import divide_cores, usable_cores
from trainer.trackers import Trackers
from trainer.workers import OwnWorkers, own_workers

log = logging.getLogger(__name__)


class Launch:
    """One trainer process's stint on a run, in a folder that it owns."""

    def __init__(self, run: Prepared, folder: RunFolder, identity: Identity, team: Team) -> None:
        self._run = run
        self._team = team
        self._folder = folder
        self._identity = identity
        self._checkpoint = checkpoints.newest_good(folder.path)
        self._position = self._checkpoint.manifest.position if self._checkpoint else Position()
        self._outputs: Outputs | None = None
        settings = run.config.trainer
        fewest = self._position.step + -(-len(self._position.open) // settings.batch_size)
        if settings.steps < fewest:
            raise ConfigError(
                f"Cannot resume {folder.path} with trainer.steps = {settings.steps}: it has issued prompts for "
                f"{fewest} steps. Set at least that many."
            )

    async def run(self) -> bool:
        """False after a signal. Whatever stops the run early, the last completed step is saved if it can be."""
        async with AsyncExitStack() as files:
            try:
                async with _until_signal(self._team.interrupted.set), self._services() as (consumer, workers):
                    await self._train(consumer, workers, files)
                    return True
            except ExceptionGroup as errors:
                self._folder.check_owner()
                error = first_error(errors)
                if self._outputs and not isinstance(error, Replaced):
                    with suppress(SaltstreamError):
                        self._outputs.checkpoint()
                raise error from None
            if self._outputs:
                self._outputs.checkpoint()
                if self._outputs.step:
                    self._write_report()
        step = self._outputs.step if self._outputs else self._position.step
        log.info(f"Stopped after step {step}. The same command resumes the run")
        return False

    @asynccontextmanager
    async def _services(self) -> AsyncIterator[tuple[Consumer, OwnWorkers]]:
        config, folder = self._run.config, self._folder
        own_threads, worker_threads = divide_cores(config, usable_cores())
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(own_threads)
        self._write_identity()
        async with AsyncExitStack() as stack:
            url = config.redis.url or await stack.enter_async_context(
                private_redis(folder, config.redis.lease_s)
            )
            consumer = Consumer(url, config.run.name, config.rules, self._run.dataset.prompt_at)
            stack.push_async_callback(consumer.close)
            await consumer.acquire(folder.home)
            tasks = await stack.enter_async_context(anyio.create_task_group())
            stack.callback(tasks.cancel_scope.cancel)
            tasks.start_soon(consumer.keep_alive)
            yield (
                consumer,
                await stack.enter_async_context(
                    own_workers(config, self._run.placement, folder, url, consumer, worker_threads)
                ),
            )

    async def _train(self, consumer: Consumer, workers: OwnWorkers, files: AsyncExitStack) -> None:
        run, folder, checkpoint, step = self._run, self._folder, self._checkpoint, self._position.step
        config, manifest = run.config, checkpoint.manifest if checkpoint else None
        log.info(f"Placement: {run.placement.summary}")
        await run_sync(
            self._team.load, config, checkpoint.path if checkpoint else None, run.placement.trainer_shares
        )
        workers.trainer_loaded.set()
        folder.write_text(CONFIG, to_toml(config))
        checkpoints.prune(folder, step, config.trainer.keep_checkpoints)
        records = Records(folder, step, manifest.records if manifest else {}, audit=config.run.audit)
        files.enter_context(closing(records))
        lineage = versions.lineage_after(folder.path, manifest.lineage if manifest else "", step)
        trackers = files.enter_context(closing(Trackers(config, self._identity.run_id, step)))
        publisher = Publisher(config, folder, self._team, self._identity.run_id, lineage)
        outputs = Outputs(run, folder, self._team, consumer, records, publisher, trackers)
        kept = await outputs.start(self._identity.run_id, self._position)
        self._outputs = outputs
        self._announce(step, kept)

        await train(consumer, self._team, outputs, config.trainer.steps)
        final = await run_sync(outputs.write_final)
        workers.finishing = True
        await consumer.finish()
        self._write_identity(finished_step=outputs.step)
        self._write_report()
        log.info(f"Finished. The trained model is in {final}")

    def _write_report(self) -> None:
        try:
            self._folder.write_text(REPORT, page.render(self._folder.path))
            log.info(f"The report is {self._folder.path / REPORT}")
        except SaltstreamError as error:
            log.warning(f"No report was written. {error}")

    def _write_identity(self, finished_step: int | None = None) -> None:
        identity = msgspec.structs.replace(self._identity, finished_step=finished_step)
        self._folder.write_text(FILE, msgspec.json.format(msgspec.json.encode(identity)).decode() + "\n")

    def _announce(self, step: int, kept: int) -> None:
        config = self._run.config
        bound = config.trainer.fully_async.max_staleness_steps
        mode = f"async with staleness up to {bound}" if config.trainer.fully_async.is_async else "synchronous"
        sharded = f", over {self._team.ranks.size} ranks" if self._team.ranks.size > 1 else ""
        resumed = f", resuming after step {step} with {kept} groups kept" if step or kept else ""
        log.info(
            f"Training {config.model.name} on {len(self._run.dataset)} prompts, {mode}{sharded}{resumed}"
        )
        where = config.redis.url is None and f", and its Redis URL is in {URL_FILE} there"
        log.info(f"The run {config.run.name!r} is in {self._folder.path}{where or ''}")


@asynccontextmanager
async def _until_signal(on_signal: Callable[[], None]) -> AsyncIterator[None]:
    """Cancel the body on Ctrl-C or SIGTERM. A second signal is not caught."""

    async def listen() -> None:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            await anext(signals)
        log.info("Stopping. The last completed step will be saved")
        on_signal()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        if threading.current_thread() is threading.main_thread():
            tasks.start_soon(listen)
        yield
        tasks.cancel_scope.cancel()
