"""Sends each step's metrics to the run folder, the terminal and the trackers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from anyio.to_thread import run_sync

from buffer.client.consumer import Consumer
from buffer.messages import Batch, DecodedTrajectory, Episode, Prompt, episodes_of, in_run
from trainer.episode_view import decode_one, with_previews
from trainer.monitoring.metrics import Metrics, WorkerMeter, named_metrics, warn_of_mismatch
from trainer.monitoring.progress import Progress
from trainer.monitoring.stall import StallWatch
from trainer.monitoring.trackers import Trackers
from trainer.run_folder.episode_files import EpisodeWriter
from trainer.run_folder.records import Records


@dataclass
class RunLog:
    consumer: Consumer
    records: Records
    progress: Progress
    trackers: Trackers
    workers: WorkerMeter
    decode: Callable[[list[int]], str]
    episodes: EpisodeWriter
    prompt_at: Callable[[int], Prompt]
    stall: StallWatch
    # The setting engine.probe_tolerance.
    tolerance: float | None = None
    # Whether the next step is the first after a resume.
    resumed: bool = False
    _pending: tuple[Batch, Metrics] | None = None

    def add_step(self, batch: Batch, metrics: Metrics) -> None:
        """Hold a step until `write_step` or `flush` writes it. The caller may add to `metrics` meanwhile."""
        if self.resumed:
            metrics["resumed"], self.resumed = True, False
        self._pending = batch, metrics

    async def write_step(self) -> None:
        """Write the held step, with the workers' figures."""
        assert self._pending is not None
        overview = await self.consumer.overview()
        self._pending[1].update(self.workers.since_last(overview))
        self.progress.engines([worker.report for worker in overview.workers])
        if sample := await run_sync(self.flush):
            await self.consumer.show(sample)

    def flush(self) -> DecodedTrajectory | None:
        """Write the held step as it is, without Redis. Returns the trajectory that was kept as its sample."""
        if self._pending is None:
            return None
        batch, metrics = self._pending
        episodes = []
        for group in batch.groups:
            own = in_run(episodes_of(group), batch.step, self.prompt_at(group.ticket))
            episodes += with_previews(own, group.images)
        self.episodes.write(batch.step, episodes)
        metrics |= named_metrics(episodes)
        self.records.append(batch, metrics, sample := decode_one(batch, self.decode))
        self._pending = None
        self.progress.step(metrics)
        self.trackers.add(metrics)
        warn_of_mismatch(batch, metrics, self.tolerance)
        self.stall.add_step(batch, metrics)
        return sample

    def has_evaluation(self, step: int) -> bool:
        return step in self.records.evaluated

    async def write_evaluation(self, result: Metrics, episodes: list[Episode]) -> None:
        await run_sync(partial(self.episodes.write, result["step"], episodes, evaluation=True))
        await run_sync(self.records.add_evaluation, result)
        self.progress.evaluation(result)
        self.trackers.add(result, "eval/")
