"""Assembles a run from its folder, starts the services that it needs, and shuts them down again."""

import logging
import os
from collections import Counter
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing, suppress
from functools import partial
from pathlib import Path

import anyio
import msgspec
import torch
from anyio.to_thread import run_sync

from buffer.client.consumer import Consumer
from buffer.errors import ConfigError, Replaced, SaltstreamError, first_error
from rollout.model.cores import usable_cores
from trainer.launch.cpu_threads import divide_cores
from trainer.launch.preflight import CheckedRun
from trainer.launch.services import services, until_signal
from trainer.launch.workers import OwnWorkers
from trainer.learner.export import Export
from trainer.learner.learner_group import LearnerGroup
from trainer.learner.teacher import RemoteTeacher
from trainer.loop import Trainer
from trainer.losses import learning_rate
from trainer.monitoring.metrics import WorkerMeter
from trainer.monitoring.progress import Progress
from trainer.monitoring.run_log import RunLog
from trainer.monitoring.stall import StallWatch
from trainer.monitoring.trackers import Trackers
from trainer.publish import versions
from trainer.publish.publisher import Publisher
from trainer.report import page
from trainer.run_folder import checkpoints, final
from trainer.run_folder.checkpoints import Checkpointer
from trainer.run_folder.config_files import stored_settings, write_config
from trainer.run_folder.episode_files import EpisodeWriter
from trainer.run_folder.fingerprint import model_fingerprint
from trainer.run_folder.folder import RunFolder, WriteFailed
from trainer.run_folder.identity import Identity, read_identity, write_identity
from trainer.run_folder.layout import FINAL, LEDGER, REDIS_URL_FILE, REPORT
from trainer.run_folder.records import Records, outcomes

log = logging.getLogger(__name__)


class Launcher:
    """Runs a new or resumed run, in a folder that this process owns."""

    def __init__(
        self, run: CheckedRun, folder: RunFolder, identity: Identity, learners: LearnerGroup
    ) -> None:
        self._run = run
        self._learners = learners
        self._folder = folder
        self._identity = identity
        self._checkpoint, self._state = checkpoints.newest_good(folder.path)
        self._untouched = checkpoints.is_untouched(folder.path, self._state)  # before we write anything
        self._trainer: Trainer | None = None
        if identity.parent and not self._checkpoint:  # it would start from the initial model
            raise ConfigError(
                f"The branch in {folder.path} has no checkpoint. Restore one, or set another run.dir."
            )
        position = self._state.position
        settings = run.config.trainer
        fewest = checkpoints.fewest_steps(position, settings.batch_size)
        if settings.steps < fewest:
            raise ConfigError(
                f"Cannot resume {folder.path} with trainer.steps = {settings.steps}: it has issued prompts for "
                f"{fewest} steps. Set at least that many."
            )

    async def run(self) -> bool:
        """False after a signal. Whatever stops the run early, the last completed step is saved if it can be."""
        async with AsyncExitStack() as files:
            try:
                async with (
                    until_signal(self._on_signal),
                    self._services() as (consumer, workers),
                ):
                    try:
                        await self._train(consumer, workers, files)
                        return True
                    finally:
                        # Workers may take seconds to stop, and whoever sent the signal may not wait for that.
                        if self._trainer and self._learners.interrupted.is_set():
                            with anyio.CancelScope(shield=True):
                                await run_sync(self._trainer.save)
            except ExceptionGroup as errors:
                self._folder.check_owner()
                error = first_error(errors)
                if self._trainer and not isinstance(error, Replaced):
                    with suppress(SaltstreamError):
                        self._trainer.save()
                raise error from None
            step = (self._trainer or self._state).position.step
            if self._trainer and step:
                self._write_report()
        skips = self._skips() if self._trainer else ""
        log.info(f"Stopped after step {step}. {skips}The same command resumes the run")
        return False

    def _on_signal(self) -> None:
        log.info("Stopping. The last completed step will be saved")
        self._learners.interrupted.set()

    def _services(self) -> AbstractAsyncContextManager[tuple[Consumer, OwnWorkers]]:
        config, folder = self._run.config, self._folder
        own_threads, worker_threads = divide_cores(config, self._run.placement.workers, usable_cores())
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(own_threads)
        stored = read_identity(folder.path)
        if stored and stored.run_id != self._identity.run_id and self._checkpoint:
            log.info("This folder is a copy, and goes on as a run of its own")
            if (
                folder.path / REDIS_URL_FILE
            ).exists():  # or the original's outside workers would join the copy
                folder.discard(folder.path / REDIS_URL_FILE)
        if stored and (folder.path / FINAL).exists():
            step = final.step_of(folder.path / FINAL, stored)
            if not step == self._state.position.step == config.trainer.steps:
                final.set_aside(folder, step)
        self._write_identity()
        return services(self._run, folder, worker_threads)

    async def _train(self, consumer: Consumer, workers: OwnWorkers, files: AsyncExitStack) -> None:
        run, folder, learners, run_id = self._run, self._folder, self._learners, self._identity.run_id
        config, settings, position = run.config, run.config.trainer, self._state.position
        log.info(f"Placement: {run.placement.summary}")
        shares, takes_turns = run.placement.trainer_shares, run.placement.takes_turns
        await run_sync(learners.load, config, self._checkpoint, shares, takes_turns)
        workers.trainer_loaded.set()
        if not self._identity.model:  # only now is a model from the Hub sure to be on this host
            model = await run_sync(model_fingerprint, config.model.name)
            self._identity = msgspec.structs.replace(self._identity, model=model)
            self._write_identity()
        self._warn_of_new_schedule()
        write_config(folder, config)
        checkpoints.prune(folder, position.step, settings.keep_checkpoints)
        records = Records(folder, position.step, self._state.records, audit=config.run.audit)
        files.enter_context(closing(records))
        trackers = files.enter_context(closing(Trackers(config, run_id, position.step)))
        export = await run_sync(Export, config, run.tokenizer, run.chat.stop_tokens)
        lineage = await self._choose_lineage(consumer)
        publisher = Publisher(config, folder, learners, consumer, lineage)
        self._announce(position.step, await publisher.open_run(run_id, run.spec, run.chat, position))
        # Only now has Redis dropped the groups that other code scored.
        self._identity = msgspec.structs.replace(self._identity, task_code=run.spec.task_code)
        self._write_identity()
        meter = WorkerMeter(await consumer.overview())
        run_log = RunLog(
            consumer,
            records,
            Progress(settings.steps),
            trackers,
            meter,
            run.chat.decode,
            EpisodeWriter(folder, position.step, config.run.episodes_mb),
            run.dataset.task_of,
            StallWatch(config),
            config.engine.probe_tolerance,
        )
        saver = Checkpointer(
            folder,
            lineage,
            records,
            learners.snapshot,
            partial(self._write_snapshot, export),
            settings.keep_checkpoints,
            position.step,
            self._identity,
        )
        self._trainer = Trainer(
            settings,
            consumer,
            learners,
            publisher,
            run_log,
            saver,
            run.evaluation,
            position,
            partial(self._write_final, export),
            pass_on=config.eval.pass_on,
            first_step=self._identity.first_step,
            teacher=RemoteTeacher(config, run.tokenizer) if config.teacher.url else None,
            turns=workers.turns,
        )

        await self._trainer.train()
        workers.finishing = True
        await consumer.finish()
        self._write_identity(finished_step=self._trainer.position.step)
        self._write_report()
        log.info(f"Finished. {self._skips()}The trained model is in {folder.path / FINAL}")

    async def _choose_lineage(self, consumer: Consumer) -> str:
        path, state, seen = self._folder.path, self._state, (await consumer.overview()).newest
        # The groups in Redis are kept only if this folder published their weights, or no audit could find those.
        newest_here = dict(versions.published(path)).get(seen[0], -1)
        if edited := self._identity.task_code not in ("", self._run.spec.task_code):
            log.info(
                "The task's code has changed, so the groups that are not yet trained on are played again"
            )
        consumer.keep_groups = newest_here >= min(seen[1], state.position.step) and not edited
        # A new lineage also voids the groups in flight, which outside workers are playing with the old code.
        return versions.lineage_after(
            path, state.lineage, state.position.step, seen, untouched=self._untouched and not edited
        )

    def _skips(self) -> str:
        """A sentence on the prompts that the whole run has skipped. Empty if there are none."""
        counts = outcomes(self._folder.path)
        skipped = counts - Counter(trained=counts["trained"])
        reasons = ", ".join(f"{count} as {reason}" for reason, count in skipped.most_common())
        return (
            reasons
            and f"{skipped.total()} of {counts.total()} prompts were skipped, {reasons}: see {LEDGER}. "
        )

    def _warn_of_new_schedule(self) -> None:
        settings, step = self._run.config.trainer, self._state.position.step
        was = stored_settings(self._folder.path).get("trainer", {}).get("steps", settings.steps)
        if step and settings.lr_schedule != "constant" and was != settings.steps:
            log.warning(
                f"trainer.steps was {was}, so the {settings.lr_schedule} schedule now runs to step {settings.steps}. "
                f"The learning rate goes on at {learning_rate(step + 1, settings):.3g}"
            )

    def _write_snapshot(self, export: Export, checkpoint: Path) -> None:
        self._learners.save_snapshot(checkpoint)
        export.complete(checkpoint / checkpoints.MODEL)

    def _write_final(self, export: Export) -> None:
        """One that is there holds these very weights, since any other was set aside at the start."""
        if not (self._folder.path / FINAL).exists():
            with self._folder.creating(self._folder.path / FINAL, durable=True) as staged:
                self._learners.save_weights(staged)
                export.complete(staged)

    def _write_report(self) -> None:
        path = self._folder.path
        try:
            self._folder.write_text(REPORT, page.render(path))
            log.info(f"The report is {path / REPORT}")
        except WriteFailed as error:
            log.warning(f"{error.problem}, then run: python -m trainer.report {path}")
        except SaltstreamError as error:
            log.warning(f"No report was written. {error}")

    def _write_identity(self, finished_step: int | None = None) -> None:
        write_identity(self._folder, msgspec.structs.replace(self._identity, finished_step=finished_step))

    def _announce(self, step: int, kept: int) -> None:
        config = self._run.config
        bound = config.trainer.fully_async.max_staleness_steps
        mode = f"async with staleness up to {bound}" if config.trainer.fully_async.is_async else "synchronous"
        sharded = f", over {self._learners.ranks.size} ranks" if self._learners.ranks.size > 1 else ""
        resumed = f", resuming after step {step} with {kept} groups kept" if step or kept else ""
        log.info(
            f"Training {config.model.name} on {len(self._run.dataset)} prompts, {mode}{sharded}{resumed}"
        )
        where = config.redis.url is None and f", and its Redis URL is in {REDIS_URL_FILE} there"
        log.info(f"The run {config.run.name!r} is in {self._folder.path}{where or ''}")
