"""The training loop: take a batch, compute its gradient, update, publish, log, checkpoint and evaluate.

The slow parts overlap. During the backward pass of step n, the batch of step n + 1 is fetched and packed, and step
n - 1 is published, logged, copied for a checkpoint and evaluated:

    fetch and pack      [batch 2]        [batch 3]
    train               [backward 1][up] [backward 2][up] [backward 3]
    after the update    [step 0]         [step 1]         [step 2]

The work after an update reads that update's weights, so the next update waits for it. Only the files of a checkpoint
may take longer, since they are written from a copy.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Generic, Protocol, TypeVar

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync

from buffer.client.consumer import Consumer
from buffer.messages import Batch, Position, Probe
from rollout.model.allocator import return_freed_memory
from trainer import evaluation
from trainer.algorithms.steps import Annotator
from trainer.data.dataset import Dataset
from trainer.learner.learner import ForwardStats
from trainer.learner.learner_group import LearnerGroup
from trainer.learner.schedule import learning_rate
from trainer.monitoring.metrics import Metrics, step_metrics
from trainer.monitoring.run_log import RunLog
from trainer.prefix_tree.packing import RankBatch, pack_for_ranks
from trainer.publish.publisher import Publisher
from trainer.run_folder.checkpoints import Checkpointer, State
from trainer.settings import TrainerSettings

T = TypeVar("T")
PackedUpdate = list[RankBatch]
"""The samples of one optimizer update, as a share for each rank."""

# Memory that has been freed is returned to the system once in this many steps.
TRIM_EVERY = 16


class SharedGpu(Protocol):
    """A GPU whose memory the trainer and the engines use by turns."""

    async def take_gpu(self) -> None: ...

    def return_gpu(self) -> None: ...


class _Background(Generic[T]):
    """Work that starts in the background at once. If it fails, so does the task group, which ends the loop."""

    def __init__(self, background: TaskGroup, work: Callable[..., Awaitable[T]], *arguments: Any) -> None:
        self._done = anyio.Event()
        background.start_soon(self._run, partial(work, *arguments))

    async def result(self) -> T:
        await self._done.wait()
        return self._result

    async def _run(self, work: Callable[[], Awaitable[T]]) -> None:
        self._result = await work()
        self._done.set()


@dataclass
class Trainer:
    settings: TrainerSettings
    consumer: Consumer
    annotator: Annotator
    learners: LearnerGroup
    publisher: Publisher
    log: RunLog
    checkpoints: Checkpointer
    eval_set: Dataset | None
    # Where the run stands after the last completed update.
    position: Position
    save_final: Callable[[], None]
    # It is given each evaluation's figures, while the weights are still those that were evaluated.
    keep_if_best: Callable[[Metrics], None] = lambda _: None
    # The setting eval.pass_on.
    pass_on: str | None = None
    # A branch begins at its parent's step, and is evaluated there too.
    first_step: int = 0
    turns: SharedGpu | None = None
    # While this is true, the weights are ahead of `position` and must not be saved.
    _updating: bool = False
    _checkpoint_files: _Background[None] | None = None

    async def train(self) -> None:
        async with anyio.create_task_group() as background:
            after_update = _Background(background, self._save_final_and_evaluate)
            next_batch = _Background(background, self._fetch_and_pack)
            ended = time.monotonic()
            while packed := await next_batch.result():
                batch, (first, *others) = packed
                next_batch = _Background(background, self._fetch_and_pack)
                if self.turns:
                    # The engines cannot sleep while the last step's evaluation needs them.
                    await after_update.result()
                    await self.turns.take_gpu()

                began = time.monotonic()
                first_stats = await run_sync(self.learners.backward, first, True)
                await after_update.result()
                stats, metrics, probe = await self._update(batch.step, first_stats, others)
                if self.turns:
                    self.turns.return_gpu()

                metrics |= step_metrics(batch, stats, waited_from=ended, began=began)
                ended = time.monotonic()
                self.log.add_step(batch, metrics)
                self.position, self._updating = batch.position, False
                after_update = _Background(background, self._after_update, probe, metrics, background)

    def save(self) -> None:
        """Log and checkpoint the last completed step, unless that has been done. This needs no Redis."""
        self.log.flush()
        if not self._updating:
            self.checkpoints.save(self.position)

    async def _fetch_and_pack(self) -> tuple[Batch, list[PackedUpdate]] | None:
        """The next batch, split into its updates. Returns None once every step has had its batch."""
        if self.consumer.taken >= self.settings.steps:
            return None
        batch, count = await self.consumer.next_batch(), self.settings.updates_per_batch
        files = {name: file for group in batch.groups for name, file in group.images.items()}
        updates = []
        for number in range(count):
            samples = await self.annotator.annotate(batch.groups[number::count])
            shares = await run_sync(pack_for_ranks, samples, self.learners.limits)
            updates.append([share.with_images(files) for share in shares])
        return batch, updates

    async def _update(
        self, step: int, first: ForwardStats, others: list[PackedUpdate]
    ) -> tuple[list[ForwardStats], Metrics, Probe]:
        """Apply the gradient that is there, and then compute and apply those of the batch's other updates."""
        # A signal has cut the backward pass short. Its gradient must not be applied, so wait to be cancelled.
        if self.learners.interrupted.is_set():
            await anyio.sleep_forever()
        # Weights in the middle of a step cannot be saved, so from here a signal lets the step finish.
        with anyio.CancelScope(shield=True):
            self._updating = True
            stats, norms = [first], [await run_sync(self.learners.update, step)]
            for update in others:
                stats.append(await run_sync(self.learners.backward, update, False))
                norms.append(await run_sync(self.learners.update, step))
            # The probe belongs to publishing, but sharded ranks cannot compute it beside a backward pass.
            began = time.monotonic()
            probe = await run_sync(self.learners.probe, self.publisher.probe_tokens)
        metrics = {
            "step": step,
            "lr": learning_rate(step, self.settings),
            "grad_norm": fmean(norms),
            "trainer_probe_seconds": time.monotonic() - began,
        }
        return stats, metrics, probe

    async def _after_update(self, probe: Probe, metrics: Metrics, background: TaskGroup) -> None:
        step, every = self.position.step, self.settings.checkpoint_every
        metrics |= await self.publisher.publish(step, probe)
        # The step is logged before its checkpoint, which notes how long the logs are.
        await self.log.write_step()
        if step == self.settings.steps or (every and step % every == 0):
            await self._checkpoint(background)
        if step % TRIM_EVERY == 0:
            await run_sync(return_freed_memory)
        await self._save_final_and_evaluate()

    async def _checkpoint(self, background: TaskGroup) -> None:
        """Begin a checkpoint once the previous one is written. This returns as soon as the weights may change."""
        if self._checkpoint_files:
            await self._checkpoint_files.result()
        trains_on = self.position.step < self.settings.steps
        state, copied = await run_sync(partial(self.checkpoints.begin, self.position, copy=trains_on))
        self._checkpoint_files = _Background(background, self._write_checkpoint, state)
        if not copied:
            await self._checkpoint_files.result()

    async def _write_checkpoint(self, state: State) -> None:
        await run_sync(self.checkpoints.finish, state)
        await self.consumer.checkpointed(state.position.step)

    async def _save_final_and_evaluate(self) -> None:
        """Do each if it is due. The next update waits for this, so one version plays the whole evaluation."""
        step = self.position.step
        # The model is saved first, so that it is not lost if the evaluation fails.
        if step == self.settings.steps:
            await run_sync(self.save_final)
        due = step == self.first_step or evaluation.is_due(step, self.settings)
        if self.eval_set and due and not self.log.has_evaluation(step):
            result = await evaluation.evaluate(
                self.consumer, self.eval_set, step, self.settings, self.pass_on
            )
            await run_sync(self.keep_if_best, result[0])
            await self.log.write_evaluation(*result)
