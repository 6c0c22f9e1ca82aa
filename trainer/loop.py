"""The training loop: take a batch, update, publish, log, checkpoint.

Two things go on during each backward pass. The next batch is fetched and packed, and the previous step is
published, logged, copied for a checkpoint and evaluated. Those need that step's weights, so the next update waits
for them. The checkpoint's files are written from the copy, while later steps train.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectSendStream
from anyio.to_thread import run_sync

from buffer.client.consumer import Consumer
from buffer.messages import Batch, Position
from rollout.model.allocator import return_freed_memory
from trainer import evaluation
from trainer.data.dataset import Dataset
from trainer.learner.learner import RankBatch
from trainer.learner.learner_group import LearnerGroup
from trainer.learner.teacher import RemoteTeacher
from trainer.losses import learning_rate
from trainer.monitoring.metrics import Metrics, step_metrics
from trainer.monitoring.run_log import RunLog
from trainer.publish.publisher import Publisher
from trainer.run_folder.checkpoints import Checkpointer, State
from trainer.settings import TrainerSettings

TRIM_EVERY = 16  # steps


class SharedGpu(Protocol):
    """A GPU whose memory the trainer and the engines have by turns."""

    async def take_gpu(self) -> None: ...

    def return_gpu(self) -> None: ...


@dataclass
class Trainer:
    settings: TrainerSettings
    consumer: Consumer
    learners: LearnerGroup
    publisher: Publisher
    log: RunLog
    checkpoints: Checkpointer
    eval_set: Dataset | None
    position: Position  # after the last completed update
    save_final: Callable[[], None]
    updating: bool = False  # the weights are between two steps, and must not be saved
    pass_on: str | None = None  # eval.pass_on
    first_step: int = 0  # a branch begins at its parent's, and is evaluated there too
    teacher: RemoteTeacher | None = None
    turns: SharedGpu | None = None
    _writing: anyio.Semaphore = field(default_factory=lambda: anyio.Semaphore(1))  # taken for each checkpoint

    async def train(self) -> None:
        send, batches = anyio.create_memory_object_stream[tuple[Batch, list[RankBatch]]]()
        async with anyio.create_task_group() as background, batches:
            background.start_soon(self._fetch_batches, send)
            last_step_done = _start(background, self._evaluate)
            ended = time.monotonic()
            async for batch, rank_batches in batches:
                if self.turns:
                    await last_step_done.wait()  # an evaluation still needs the engines
                    await self.turns.take_gpu()
                began = time.monotonic()
                stats = await run_sync(self.learners.backward, rank_batches)
                await last_step_done.wait()
                metrics = await self._update(batch)
                if self.turns:
                    self.turns.return_gpu()
                metrics |= step_metrics(batch, stats, waited_from=ended, began=began)
                ended = time.monotonic()
                self.log.add_step(batch, metrics)
                self.position, self.updating = batch.position, False
                last_step_done = _start(background, partial(self._after_update, metrics, background))

    def save(self) -> None:
        """Log and checkpoint the last completed step, unless that is done. It needs no Redis."""
        self.log.flush()
        if not self.updating:
            self.checkpoints.save(self.position)

    async def _fetch_batches(self, send: MemoryObjectSendStream[tuple[Batch, list[RankBatch]]]) -> None:
        with send:
            while self.consumer.taken < self.settings.steps:
                batch = await self.consumer.next_batch()
                groups = await self.teacher.score(batch.groups) if self.teacher else batch.groups
                await send.send((batch, await run_sync(self.learners.pack_for_ranks, groups)))

    async def _update(self, batch: Batch) -> Metrics:
        if self.learners.interrupted.is_set():  # Ctrl-C cut the backward pass short, so wait to be cancelled
            await anyio.sleep_forever()
        with anyio.CancelScope(shield=True):
            self.updating = True
            grad_norm = await run_sync(self.learners.update, batch.step)
            probe_seconds = await run_sync(self.publisher.take_probe)
        rate = learning_rate(batch.step, self.settings)
        return {
            "step": batch.step,
            "lr": rate,
            "grad_norm": grad_norm,
            "trainer_probe_seconds": probe_seconds,
        }

    async def _after_update(self, metrics: Metrics, background: TaskGroup) -> None:
        step, every = self.position.step, self.settings.checkpoint_every
        metrics |= await self.publisher.publish(step)
        await self.log.write_step()  # before the checkpoint, which notes how long the logs are
        if step == self.settings.steps or (every and step % every == 0):
            await self._checkpoint(background)
        if step % TRIM_EVERY == 0:
            await run_sync(return_freed_memory)
        await self._evaluate()

    async def _checkpoint(self, background: TaskGroup) -> None:
        """Returns as soon as the weights may change. It first waits for the checkpoint before to be written."""
        await self._writing.acquire()
        trains_on = self.position.step < self.settings.steps
        state, copied = await run_sync(partial(self.checkpoints.begin, self.position, copy=trains_on))
        written = _start(background, partial(self._write_checkpoint, state))
        if not copied:
            await written.wait()

    async def _write_checkpoint(self, state: State) -> None:
        await run_sync(self.checkpoints.finish, state)
        await self.consumer.checkpointed(state.position.step)
        self._writing.release()

    async def _evaluate(self) -> None:
        """The next update waits for this, so that a single version produces the whole evaluation."""
        step = self.position.step
        if step == self.settings.steps:  # first, so that an evaluation that fails cannot cost the model
            await run_sync(self.save_final)
        due = step == self.first_step or evaluation.is_due(step, self.settings)
        if self.eval_set and due and not self.log.has_evaluation(step):
            result = await evaluation.evaluate(
                self.consumer, self.eval_set, step, self.settings, self.pass_on
            )
            await self.log.write_evaluation(*result)


def _start(tasks: TaskGroup, job: Callable[[], Awaitable[None]]) -> anyio.Event:
    """Returns an event that is set once the job has succeeded."""
    done = anyio.Event()

    async def run() -> None:
        await job()
        done.set()

    tasks.start_soon(run)
    return done
