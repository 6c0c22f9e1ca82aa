"""The figures and settings of one run, in the form that the pages use."""

import math
import os
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import tomli_w

from buffer.errors import ConfigError
from trainer.report.charts import Point
from trainer.report.settings import with_defaults
from trainer.run_folder.best import Best, read_best
from trainer.run_folder.config_files import public, read_config
from trainer.run_folder.identity import existing_run
from trainer.run_folder.layout import BEST, EVAL, METRICS, holds_evaluation
from trainer.run_folder.records import EvaluationLine, RecordReader, StepLine

Line = TypeVar("Line", StepLine, EvaluationLine)


def rounded(value: float) -> str:
    """To two places, or to two digits if those would hide more than a float's rounding error."""
    return f"{value:.2g}" if 1e-9 < abs(value) < 0.01 else f"{value:.2f}"


class RunSummary:
    def __init__(self, run_dir: Path) -> None:
        identity = existing_run(run_dir)
        self.finished = identity.finished_step is not None
        # What it was trained on, which may differ even where the settings name the same files.
        self.inputs = identity.locked.get("data.train"), identity.model, identity.task_code
        if holds_evaluation(run_dir):
            raise ConfigError(
                f"{run_dir} holds an evaluation, and no training to report on. Its figures are in {EVAL}, and "
                "python -m trainer.episodes reads it with --eval."
            )
        self.folder = Path(os.path.realpath(run_dir))
        self.records = RecordReader(self.folder)

        # Every number of metrics.jsonl by its key, and those of eval.jsonl under "eval/".
        self.series: dict[str, list[Point]] = defaultdict(list)
        self.steps = self._read_series(METRICS, StepLine, "")
        if not self.steps and self.records.unreadable:
            raise ConfigError(
                f"No line of {run_dir / METRICS} is as the trainer writes it. Restore the file."
            )
        if not self.steps:
            raise ConfigError(f"{run_dir / METRICS} has no step to report on. Let the run complete one.")
        self.evaluations = self._read_series(EVAL, EvaluationLine, "eval/")

        stored: dict[str, Any] = {}
        self.config_problem = ""
        try:
            # Earlier releases left private text in config.toml, so it is masked here too.
            stored = public(read_config(self.folder))
        except ConfigError as error:
            self.config_problem = str(error)
        self.config = tomli_w.dumps(stored)
        self.settings = with_defaults(stored) if stored else {}
        self.name = str(self.settings.get("run.name", self.folder.name))
        self.is_supervised = self.steps[0].reward_mean is None
        # The key of the figure that says most about the run.
        self.figure = "loss" if self.is_supervised else "reward_mean"

    def change(self, until: float = math.inf) -> tuple[float, float, int]:
        """The mean of `figure` over the first few steps, that over the last few, and how many steps each covers."""
        values = [value for step, value in self.series[self.figure] if step <= until] or [math.nan]
        span = max(1, min(5, len(values) // 2))
        return fmean(values[:span]), fmean(values[-span:]), span

    def best(self) -> Best | None:
        """That of the run's best/, or else its best evaluation if it had several."""
        if (kept := read_best(self.folder / BEST)) or len(
            points := self.series.get(f"eval/{self.figure}", ())
        ) < 2:
            return kept
        step, value = (min if self.is_supervised else max)(points, key=lambda point: point[1])
        return Best(int(step), self.figure, value, "")

    def _read_series(self, name: str, kind: type[Line], prefix: str) -> list[Line]:
        lines = []
        for line, fields in self.records.lines_with_fields(name, kind):
            lines.append(line)
            for key, value in fields.items():
                if isinstance(value, int | float):
                    self.series[prefix + key].append((line.step, value))
        return lines
