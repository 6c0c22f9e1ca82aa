"""All that leaves the trainer after a step: weights, records, checkpoints and the final model.

It reads the learner's weights in place, while the next step's backward pass runs. The loop must
let it finish before the next update.
"""

import logging
import time
from pathlib import Path

import anyio
import msgspec

from buffer.consumer import Consumer
from buffer.messages import Batch, Position, Probe, Weights
from buffer.transcript import Transcript, transcribe
from trainer import checkpoints, evaluation
from trainer.folder import RunFolder
from trainer.identity import FINAL
from trainer.metrics import FleetMeter, Metrics, warn_of_mismatch
from trainer.prepare import Prepared
from trainer.progress import Progress
from trainer.publisher import Publisher
from trainer.records import Records
from trainer.team import Team
from trainer.trackers import Trackers

log = logging.getLogger(__name__)

PROBE_TEXT = "At 7 the harbour opened, and the first of 24 boats left with its nets, ice and a small dog."
PROBE_TOKENS = 24


class Outputs:
    def __init__(
        self,
        run: Prepared,
        folder: RunFolder,
        team: Team,
        consumer: Consumer,
        records: Records,
        publisher: Publisher,
        trackers: Trackers,
    ) -> None:
        self._run = run
        self._folder = folder
        self._team = team
        self._consumer = consumer
        self._records = records
        self._publisher = publisher
        self._trackers = trackers
        self._progress = Progress(run.config.trainer.steps)
        self._probe = Probe([], [])
        self._probe_tokens = list(run.chat.encode(PROBE_TEXT))[
            : min(PROBE_TOKENS, run.spec.max_context_tokens - 1)
        ]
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
        await anyio.to_thread.run_sync(self.take_probe)
        spec = msgspec.structs.replace(
            self._run.spec, chat_folder=await self._publisher.put_chat(self._run.chat)
        )
        weights, _ = await self._write_version()
        kept = await self._consumer.start(run_id, msgspec.json.encode(spec).decode(), weights, position)
        self._meter = FleetMeter(await self._consumer.overview())
        return kept

    def take_probe(self) -> float:
        """Call it between passes, since sharded weights allow one at a time. Returns its seconds."""
        began = time.monotonic()
        self._probe = self._team.probe(self._probe_tokens)
        return time.monotonic() - began

    def note_step(self, batch: Batch, metrics: Metrics) -> None:
        """The learner now holds the weights after `batch`."""
        self._position, self._unrecorded = batch.position, (batch, metrics)
        self.updating = False

    async def write_step(self) -> None:
        if self._unrecorded is None or self._meter is None:
            return
        config, (_, metrics), began = self._run.config, self._unrecorded, time.monotonic()
        weights, metrics["publish_bytes"] = await self._write_version()
        await self._consumer.publish(weights)
        metrics["publish_seconds"] = time.monotonic() - began
        overview = await self._consumer.overview()
        self._progress.engines([worker.report for worker in overview.workers])
        metrics |= self._meter.since_last(overview)
        if sample := await anyio.to_thread.run_sync(self._record):
            await self._consumer.show(sample)
        await self._publisher.prune({worker.loading for worker in overview.workers})
        every = config.trainer.checkpoint_every
        if self.step == config.trainer.steps or (every and self.step % every == 0):
            await anyio.to_thread.run_sync(self.checkpoint)
            await self._consumer.checkpointed(self.step)

    async def evaluate(self) -> None:
        dataset, settings = self._run.evaluation, self._run.config.trainer
        if dataset and evaluation.is_due(self.step, settings) and self.step not in self._records.evaluated:
            result = await evaluation.evaluate(self._consumer, dataset, self.step, settings)
            await anyio.to_thread.run_sync(self._records.add_evaluation, result)
            self._progress.evaluation(result)
            self._trackers.add(result, "eval/")

    def checkpoint(self) -> None:
        """Save the last completed step, if that is not done yet. It needs no Redis."""
        self._record()
        if self.step > self._saved_step and not self.updating:
            lengths = self._records.secure()
            checkpoints.save(
                self._folder, self._publisher.lineage, self._position, lengths, self._team.save_state
            )
            self._saved_step = self.step
            checkpoints.prune(self._folder, self.step, self._run.config.trainer.keep_checkpoints)

    def write_final(self) -> Path:
        final = self._folder.path / FINAL
        with self._folder.creating(final, durable=True) as staged:
            self._team.save_weights(staged)
            self._run.tokenizer.save_pretrained(staged)
        return final

    async def _write_version(self) -> tuple[Weights, int]:
        location, size = await self._publisher.put_version(self.step)
        return Weights(self._publisher.lineage, self.step, location, self._probe), size

    def _record(self) -> Transcript | None:
        if self._unrecorded is None:
            return None
        batch, metrics = self._unrecorded
        sample = transcribe(batch, self._run.chat.decode)
        self._records.append(batch, metrics, sample)
        self._unrecorded = None
        self._progress.step(metrics)
        self._trackers.add(metrics)
        warn_of_mismatch(batch, metrics)
        return sample
