"""Reads what the report shows. A line that is torn or damaged is left out and counted."""

import tomllib
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from buffer.errors import ConfigError
from buffer.transcript import Transcript
from trainer.storage.identity import CONFIG, EVAL, LEDGER, METRICS, SAMPLES, existing_run

T = TypeVar("T")

TIMELINE_GROUPS = 400


class StepRecord(Struct, frozen=True):
    step: int
    time: float
    reward_mean: float
    staleness_max: int
    staleness_mean: float
    cache_hit_rate: float
    step_seconds: float
    wait_seconds: float
    train_seconds: float
    sampled_tokens: int
    publish_seconds: float = 0.0  # the step on which a run was stopped may not have been published
    paused_seconds: float = 0.0
    logprob_gap: float | None = None
    logprob_gap_fresh: float | None = None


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
        self._run_dir = run_dir
        self.finished = existing_run(run_dir).finished_step is not None
        self.unreadable: Counter[str] = Counter()
        self.steps = list(self._lines(METRICS, StepRecord))
        if not self.steps and self.unreadable:
            raise ConfigError(
                f"No line of {run_dir / METRICS} is as the trainer writes it. Restore the file."
            )
        if not self.steps:
            raise ConfigError(f"{run_dir / METRICS} has no step to report on. Let the run complete one.")
        self.evaluations = list(self._lines(EVAL, Evaluation))
        self.samples = list(self._lines(SAMPLES, Transcript))
        self.outcomes: Counter[str] = Counter()
        self.last_groups: deque[Outcome] = deque(maxlen=TIMELINE_GROUPS)
        for line in self._lines(LEDGER, Outcome):
            self.outcomes[line.outcome] += 1
            if line.outcome == "trained":
                self.last_groups.append(line)
        self.config = b"".join(self._raw_lines(CONFIG)).decode("utf-8-sig", "replace")
        try:
            self.settings = tomllib.loads(self.config)
        except tomllib.TOMLDecodeError:
            self.settings, self.unreadable[CONFIG] = {}, len(self.config.splitlines())

    def _lines(self, name: str, kind: type[T]) -> Iterator[T]:
        decode = msgspec.json.Decoder(kind).decode
        for line in filter(bytes.strip, self._raw_lines(name)):
            try:
                yield decode(line.removeprefix(b"\xef\xbb\xbf"))
            except ValueError:
                self.unreadable[name] += 1

    def _raw_lines(self, name: str) -> Iterator[bytes]:
        try:
            with (self._run_dir / name).open("rb") as file:
                yield from file
        except FileNotFoundError:
            return
        except OSError as error:
            raise ConfigError(
                f"Cannot read {self._run_dir / name}: {error.strerror}. Correct that."
            ) from None
