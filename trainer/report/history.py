"""Reads what the report shows. A line that is torn or damaged is left out and counted."""

import os
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import msgspec
import tomli_w
from msgspec import Struct

from buffer.errors import ConfigError
from buffer.status.folder import holds_evaluation
from trainer.config.stored import public
from trainer.report.charts import Point
from trainer.report.settings import with_defaults
from trainer.run_folder.identity import CONFIG, EVAL, METRICS, existing_run

T = TypeVar("T")
Record = TypeVar("Record", "StepRecord", "Evaluation")


class StepRecord(Struct, frozen=True):
    step: int
    time: float
    reward_mean: float
    staleness_max: int
    step_seconds: float
    wait_seconds: float
    train_seconds: float
    sampled_tokens: int
    publish_seconds: float = 0.0  # the step on which a run was stopped may not have been published
    paused_seconds: float = 0.0


class Evaluation(Struct, frozen=True):
    step: int
    reward_mean: float


class Outcome(Struct, frozen=True):
    prompt_id: str
    outcome: str
    step: int = 0
    start_version: int = 0
    worker: str = ""
    started_at: float = 0.0
    seconds: float = 0.0


class History:
    def __init__(self, run_dir: Path) -> None:
        self.finished = existing_run(run_dir).finished_step is not None
        self.folder = Path(os.path.realpath(run_dir))
        self.unreadable: Counter[str] = Counter()
        # Every number of metrics.jsonl by its key, and those of eval.jsonl under "eval/".
        self.series: dict[str, list[Point]] = defaultdict(list)
        self.steps = self._read_series(METRICS, StepRecord, "")
        if not self.steps and self.unreadable:
            raise ConfigError(
                f"No line of {run_dir / METRICS} is as the trainer writes it. Restore the file."
            )
        if holds_evaluation(run_dir):
            raise ConfigError(
                f"{run_dir} holds an evaluation, and no training to report on. Its figures are in {EVAL}, and "
                "python -m trainer.episodes reads it with --eval."
            )
        if not self.steps:
            raise ConfigError(f"{run_dir / METRICS} has no step to report on. Let the run complete one.")
        self.evaluations = self._read_series(EVAL, Evaluation, "eval/")
        text = b"".join(self._raw_lines(CONFIG)).decode("utf-8-sig", "replace")
        try:
            stored = public(tomllib.loads(text))  # earlier releases left private text in the file
        except (tomllib.TOMLDecodeError, RecursionError):
            stored, self.unreadable[CONFIG] = {}, len(text.splitlines())
        self.config = tomli_w.dumps(stored)
        self.settings = with_defaults(stored) if stored else {}
        self.name = str(self.settings.get("run.name", self.folder.name))

    def reward_change(self) -> tuple[float, float, int]:
        """The mean reward of the first few steps and of the last few, and how many steps that is."""
        span = max(1, min(5, len(self.steps) // 2))
        rewards = [step.reward_mean for step in self.steps]
        return fmean(rewards[:span]), fmean(rewards[-span:]), span

    def lines(self, name: str, kind: type[T]) -> Iterator[T]:
        decode = msgspec.json.Decoder(kind).decode
        for line in filter(bytes.strip, self._raw_lines(name)):
            try:
                yield decode(line.removeprefix(b"\xef\xbb\xbf"))
            except ValueError:
                self.unreadable[name] += 1

    def _read_series(self, name: str, kind: type[Record], prefix: str) -> list[Record]:
        records = []
        for line in self.lines(name, dict[str, Any]):
            try:
                records.append(record := msgspec.convert(line, kind))
            except ValueError:
                self.unreadable[name] += 1
                continue
            for key, value in line.items():
                if isinstance(value, int | float):
                    self.series[prefix + key].append((record.step, value))
        return records

    def _raw_lines(self, name: str) -> Iterator[bytes]:
        try:
            with (self.folder / name).open("rb") as file:
                yield from file
        except FileNotFoundError:
            return
        except OSError as error:
            raise ConfigError(f"Cannot read {self.folder / name}: {error.strerror}. Correct that.") from None
