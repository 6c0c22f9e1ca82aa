"""Training as a job for the launcher. It assembles the parts of the loop from the run's folder, and runs the loop."""

import logging
from collections import Counter
from contextlib import AsyncExitStack, closing, suppress

import anyio
from anyio.to_thread import run_sync

from buffer.client.consumer import Consumer
from buffer.errors import ConfigError, Replaced, SaltstreamError
from trainer.algorithms.steps import Annotator
from trainer.launch.launcher import Services, launch
from trainer.launch.preflight import CheckedRun
from trainer.launch.saving import Saving, write_report
from trainer.learner.learner_group import LearnerGroup
from trainer.learner.schedule import learning_rate
from trainer.loop import Trainer
from trainer.monitoring.metrics import WorkerMeter
from trainer.monitoring.progress import Progress
from trainer.monitoring.run_log import RunLog
from trainer.monitoring.stall import StallWatch
from trainer.monitoring.trackers import Trackers
from trainer.publish.publisher import Publisher
from trainer.run_folder import versions
from trainer.run_folder.config_files import stored_settings
from trainer.run_folder.layout import FINAL, LEDGER, REDIS_URL_FILE
from trainer.run_folder.records import outcomes
from trainer.run_folder.writer import RunWriter

log = logging.getLogger(__name__)


class TrainJob:
    def __init__(self, run: CheckedRun, writer: RunWriter, learners: LearnerGroup) -> None:
        self._run = run
        self._learners = learners
        self._writer = writer
        self._folder = writer.folder
        self._state = writer.state
        self._trainer: Trainer | None = None

    async def run(self) -> bool:
        """Returns False if a signal stopped the run. If it ends early, its last step is saved where possible."""
        self._writer.begin()
        async with AsyncExitStack() as files:
            try:
                async with launch(self._run, self._folder, self._on_signal) as services:
                    try:
                        await self._train(services, files)
                        return True
                    finally:
                        # The step is saved before the workers are stopped. They may take seconds, and whoever
                        # sent the signal may kill us by then.
                        if self._trainer and self._learners.interrupted.is_set():
                            with anyio.CancelScope(shield=True):
                                await run_sync(self._trainer.save)
            except Exception as error:
                if self._trainer and not isinstance(error, Replaced):
                    with suppress(SaltstreamError):
                        self._trainer.save()
                raise
            step = (self._trainer or self._state).position.step
            if self._trainer and step:
                write_report(self._folder)
        skips = self._skips() if self._trainer else ""
        log.info(f"Stopped after step {step}. {skips}The same command resumes the run")
        return False

    def _on_signal(self) -> None:
        log.info("Stopping. The last completed step will be saved")
        self._learners.interrupted.set()

    async def _train(self, services: Services, files: AsyncExitStack) -> None:
        consumer, workers, writer = services.consumer, services.workers, self._writer
        run, folder, learners, run_id = self._run, self._folder, self._learners, writer.identity.run_id
        config, settings, position = run.config, run.config.trainer, self._state.position
        shares, takes_turns = run.placement.trainer_shares, run.placement.takes_turns
        await run_sync(learners.load, config, writer.checkpoint, shares, takes_turns)
        workers.trainer_loaded.set()
        await run_sync(writer.note_model)
        self._warn_of_new_schedule()
        records = files.enter_context(closing(writer.open_records()))
        trackers = files.enter_context(closing(Trackers(config, run_id, position.step)))
        lineage = await self._choose_lineage(consumer)
        publisher = Publisher(config, folder, learners, consumer, lineage)
        self._announce(position.step, await publisher.open_run(run_id, run.spec, run.chat, position))
        # The new code is noted only now that Redis has dropped any groups that the old code scored.
        writer.note_task_code(run.spec.task_code)
        saving = await run_sync(Saving, run, writer, learners)
        meter = WorkerMeter(await consumer.overview())
        run_log = RunLog(
            consumer,
            records,
            Progress(settings.steps),
            trackers,
            meter,
            run.chat.decode,
            writer.open_episodes(),
            run.dataset.prompt_at,
            StallWatch(config),
            config.engine.probe_tolerance,
            resumed=position.step > writer.identity.first_step,
        )
        self._trainer = Trainer(
            settings,
            consumer,
            Annotator(config, run.tokenizer),
            learners,
            publisher,
            run_log,
            saving.checkpointer(lineage, records),
            run.evaluation,
            position,
            saving.write_final,
            keep_if_best=saving.keep_if_best,
            pass_on=config.eval.pass_on,
            first_step=writer.identity.first_step,
            turns=workers.turns(consumer),
        )

        await self._trainer.train()
        await services.finish()
        writer.finish(self._trainer.position.step)
        write_report(folder)
        log.info(f"Finished. {self._skips()}The trained model is in {folder.path / FINAL}")

    async def _choose_lineage(self, consumer: Consumer) -> str:
        path, state, seen = self._folder.path, self._state, (await consumer.overview()).newest
        if edited := self._writer.identity.task_code not in ("", self._run.spec.task_code):
            log.info(
                "The task's code has changed, so the groups that are not yet trained on are played again"
            )
        # The groups in Redis are kept only if this folder has the weights that sampled them. Otherwise an audit
        # could not check them.
        newest_here = dict(versions.published(path)).get(seen[0], -1)
        consumer.keep_groups = newest_here >= min(seen[1], state.position.step) and not edited
        # A new lineage also voids the groups in flight, which outside workers are playing with the old code.
        return versions.lineage_after(
            path,
            state.lineage,
            state.position.step,
            seen,
            untouched=self._writer.was_untouched and not edited,
        )

    def _skips(self) -> str:
        """A sentence on the prompts that the whole run has skipped. Empty if there are none."""
        try:
            counts = outcomes(self._folder.path)
        except ConfigError:
            return ""
        del counts["rested"]  # those were not given up on
        skipped = counts - Counter(trained=counts["trained"])
        if not skipped:
            return ""
        reasons = ", ".join(f"{count} as {reason}" for reason, count in skipped.most_common())
        return f"{skipped.total()} of {counts.total()} prompts were skipped, {reasons}: see {LEDGER}. "

    def _warn_of_new_schedule(self) -> None:
        settings, step = self._run.config.trainer, self._state.position.step
        was = stored_settings(self._folder.path).get("trainer", {}).get("steps", settings.steps)
        if step and settings.lr_schedule != "constant" and was != settings.steps:
            log.warning(
                f"trainer.steps was {was}, so the {settings.lr_schedule} schedule now runs to step {settings.steps}. "
                f"The learning rate goes on at {learning_rate(step + 1, settings):.3g}"
            )

    def _announce(self, step: int, kept: int) -> None:
        config = self._run.config
        bound = config.trainer.fully_async.max_staleness_steps
        mode = f"async with staleness up to {bound}" if config.trainer.fully_async.is_async else "synchronous"
        sharded = f", over {self._learners.ranks.size} ranks" if self._learners.ranks.size > 1 else ""
        resumed = f", resuming after step {step} with {kept} groups kept" if step or kept else ""
        log.info(
            f"Training {config.model.name} on {len(self._run.dataset)} prompts, {mode}{sharded}{resumed}"
        )
        where = "" if config.redis.url else f", and its Redis URL is in {REDIS_URL_FILE} there"
        log.info(f"The run {config.run.name!r} is in {self._folder.path}{where}")
