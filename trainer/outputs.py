"""All that leaves the trainer after a step: weights, records, checkpoints and the final model.

It reads the learner's weights in place, while the next step's backward pass runs. The loop must
let it finish before the next update.
"""

import logging
import time
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec

from buffer.consumer import Consumer
from buffer.messages import Batch, Position, Weights
from trainer import checkpoints, evaluation, versions
from trainer.folder import RunFolder
from trainer.learner import Learner
from trainer.metrics import FleetMeter, Metrics, progress_line, warn_of_mismatch
from trainer.model_io import save_state, save_weights
from trainer.prepare import Prepared
from trainer.records import Records

log = logging.getLogger(__name__)

PROBE_TEXT = "At 7 the harbour opened, and the first of 24 boats left with its nets, ice and a small dog."
PROBE_TOKENS = 24


def _show(line: str) -> None:
    with suppress(OSError):  # a closed pipe must not cost the run
        print(line, flush=True)


class Outputs:
    def __init__(
        self,
        run: Prepared,
        folder: RunFolder,
        learner: Learner,
        consumer: Consumer,
        records: Records,
        lineage: str,
    ) -> None:
        self._run = run
        self._folder = folder
        self._learner = learner
        self._consumer = consumer
        self._records = records
        self._lineage = lineage
        self._probe = list(run.chat.encode(PROBE_TEXT))[: min(PROBE_TOKENS, run.spec.max_context_tokens - 1)]
        self.updating = False  # the weights are past one step, and not yet noted as the next
        self._position = Position()
        self._saved_step = 0
        self._unrecorded: tuple[Batch, Metrics] | None = None
        self._meter: FleetMeter | None = None

    @property
    def step(self) -> int:
        return self._position.step

    async def start(self, run_id: str, position: Position) -> int:
        """Publish the starting weights and open the run. Returns how many earlier groups still count."""
        self._position, self._saved_step = position, position.step
        weights, _ = await anyio.to_thread.run_sync(self._write_version)
        spec = msgspec.json.encode(self._run.spec).decode()
        kept = await self._consumer.start(run_id, spec, weights, position)
        self._meter = FleetMeter(await self._consumer.overview())
        return kept

    def note_step(self, batch: Batch, metrics: Metrics) -> None:
        """The learner now holds the weights after `batch`."""
        self._position, self._unrecorded = batch.position, (batch, metrics)
        self.updating = False

    async def write_step(self) -> None:
        if self._unrecorded is None or self._meter is None:
            return
        config, (_, metrics), began = self._run.config, self._unrecorded, time.monotonic()
        weights, metrics["trainer_probe_seconds"] = await anyio.to_thread.run_sync(self._write_version)
        await self._consumer.publish(weights)
        metrics["publish_seconds"] = time.monotonic() - began
        overview = await self._consumer.overview()
        metrics |= self._meter.since_last(overview)
        await anyio.to_thread.run_sync(self._record)
        if not config.run.audit:
            await anyio.to_thread.run_sync(
                versions.prune, self._folder, {w.loading for w in overview.workers}
            )
        every = config.trainer.checkpoint_every
        if self.step == config.trainer.steps or (every and self.step % every == 0):
            await anyio.to_thread.run_sync(self.checkpoint)
            await self._consumer.checkpointed(self.step)

    async def evaluate(self) -> None:
        dataset, settings = self._run.evaluation, self._run.config.trainer
        if dataset and evaluation.is_due(self.step, settings) and self.step not in self._records.evaluated:
            result = await evaluation.evaluate(self._consumer, dataset, self.step, settings)
            await anyio.to_thread.run_sync(self._records.add_evaluation, result)
            _show(evaluation.progress_line(result))

    def checkpoint(self) -> None:
        """Save the last completed step, if that is not done yet. It needs no Redis."""
        self._record()
        if self.step > self._saved_step and not self.updating:
            lengths = self._records.secure()
            checkpoints.save(
                self._folder,
                self._lineage,
                self._position,
                lengths,
                lambda path: save_state(self._learner, path),
            )
            self._saved_step = self.step
            checkpoints.prune(self._folder, self.step, self._run.config.trainer.keep_checkpoints)

    def write_final(self) -> Path:
        final = self._folder.path / "final"
        with self._folder.creating(final, durable=True) as staged:
            save_weights(self._learner.model, staged)
            self._run.tokenizer.save_pretrained(staged)
        return final

    def _record(self) -> None:
        if self._unrecorded:
            batch, metrics = self._unrecorded
            self._records.append(batch, metrics)
            self._unrecorded = None
            _show(progress_line(metrics, self._run.config.trainer.steps))
            warn_of_mismatch(batch, metrics)

    def _write_version(self) -> tuple[Weights, float]:
        """Also returns the seconds that its probe took."""
        path = versions.version_path(self._folder.path, self._lineage, self.step)
        with self._folder.creating(path) as staged:
            save_weights(self._learner.model, staged, self._run.spec.dtype)
        began = time.monotonic()
        probe = self._learner.probe(self._probe)
        return Weights(self._lineage, self.step, str(path), probe), time.monotonic() - began
