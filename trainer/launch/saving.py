"""What RL and supervised training both save: checkpoints, `final/`, `best/` and the report."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import msgspec

from buffer.errors import SaltstreamError
from trainer.launch.preflight import CheckedModel
from trainer.learner.learner_group import LearnerGroup
from trainer.model_files.export import Export
from trainer.report import page
from trainer.run_folder import checkpoints
from trainer.run_folder.best import BestModel
from trainer.run_folder.checkpoints import Checkpointer
from trainer.run_folder.folder import RunFolder, WriteFailed
from trainer.run_folder.layout import REPORT
from trainer.run_folder.records import Records
from trainer.run_folder.writer import RunWriter

log = logging.getLogger(__name__)


class Saving:
    def __init__(self, run: CheckedModel, writer: RunWriter, learners: LearnerGroup) -> None:
        self._config, self._writer, self._learners = run.config, writer, learners
        self._export = Export(run.config, run.tokenizer, run.chat.stop_tokens)
        figure = run.config.trainer.keep_best
        self._best = BestModel(writer.folder, figure, _conditions(run, writer)) if figure else None

    def checkpointer(self, lineage: str, records: Records) -> Checkpointer:
        writer, keep = self._writer, self._config.trainer.keep_checkpoints
        snapshots = self._learners.snapshot, self._write_snapshot
        return Checkpointer(
            writer.folder, lineage, records, *snapshots, keep, writer.state.position.step, writer.identity
        )

    def write_final(self) -> None:
        self._writer.write_final(self._write_model)

    def keep_if_best(self, result: dict[str, Any]) -> None:
        """Call this before the evaluation is recorded, so that a kill in between has it played again."""
        if self._best:
            self._best.consider(result, self._write_model)

    def _write_snapshot(self, checkpoint: Path) -> None:
        self._learners.save_snapshot(checkpoint)
        self._export.complete(checkpoint / checkpoints.MODEL)

    def _write_model(self, folder: Path) -> None:
        self._learners.save_weights(folder)
        self._export.complete(folder)


def write_report(folder: RunFolder) -> None:
    try:
        folder.write_text(REPORT, page.render(folder.path))
        log.info(f"The report is {folder.path / REPORT}")
    except WriteFailed as error:
        log.warning(f"{error.problem}, then run: python -m trainer.report {folder.path}")
    except SaltstreamError as error:
        log.warning(f"No report was written. {error}")


def _conditions(run: CheckedModel, writer: RunWriter) -> str:
    """A hash of what decides an evaluation's figures, apart from the weights."""
    config, generator = run.config, run.config.generator
    # The initial model is known by its fingerprint, since its folder may move.
    identity = writer.identity
    locked = {
        name: value for name, value in identity.locked.items() if name not in ("run.name", "model.name")
    }
    limits = generator.max_turns, generator.max_new_tokens, generator.max_context_tokens
    playing = limits, generator.eval_samples, config.env.max_observation_tokens, config.eval
    rows = run.evaluation and run.evaluation.fingerprint
    parts = locked, identity.model, rows, playing, config.trainer.pass_reward, identity.task_code
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()
