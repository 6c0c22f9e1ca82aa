"""The lines that a run prints. On a terminal a step's line also has a bar and the time that is left."""

import logging
import sys
from collections import deque
from contextlib import suppress
from datetime import timedelta
from statistics import fmean
from typing import Any

from buffer.messages import WorkerReport

log = logging.getLogger(__name__)

BAR = 10
_OF_RL = "reward {reward_mean:.3f}  staleness {staleness_max}  cache hits {cache_hit_rate:.0%}"


class Progress:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._seconds: deque[float] = deque(maxlen=30)
        self._shown = 0
        self._relayed: set[str] = set()

    def engines(self, reports: list[WorkerReport]) -> None:
        """Print each of the engines' notes and warnings once, since few people read a worker's own log."""
        for report in reports:
            for level, text in (
                (logging.INFO, report.note),
                (logging.WARNING, report.warning),
                *((logging.WARNING, warning) for warning in report.task_warnings),
                (logging.WARNING, report.sync_warning),
            ):
                if text and text not in self._relayed:
                    self._relayed.add(text)
                    log.log(level, f"{text} [worker {report.name}]")

    def step(self, metrics: dict[str, Any]) -> None:
        step, seconds = metrics["step"], metrics["step_seconds"]
        self._shown += 1
        # The first step's time includes starting the engines, so it is left out of the estimate.
        if self._shown == 2:
            self._seconds.clear()
        self._seconds.append(seconds)
        form = _OF_RL if "reward_mean" in metrics else "loss {loss:.4f}"
        line = (
            f"step {step:>{len(str(self._steps))}}/{self._steps}  {form.format_map(metrics)}  {seconds:.1f} s"
        )
        line += _shortfalls(metrics)
        for name in ("skipped", "rested"):
            line += f"  {name} {count}" if (count := metrics.get(f"{name}_prompts")) else ""
        if sys.stdout.isatty():
            left = timedelta(seconds=round(fmean(self._seconds) * (self._steps - step)))
            line = f"{line:61} [{'#' * (BAR * step // self._steps):.<{BAR}}] ETA {left}"
        _show(line)

    def evaluation(self, result: dict[str, Any]) -> None:
        if "reward_mean" not in result:
            _show(f"eval after step {result['step']}: loss {result['loss']:.4f}")
            return
        passes = "  ".join(f"{name} {result[name]:.3f}" for name in result if name.startswith("pass@"))
        passes += _shortfalls(result)
        failed = f"  ({result['failed_prompts']} prompts failed)" if result["failed_prompts"] else ""
        _show(f"eval after step {result['step']}: reward {result['reward_mean']:.3f}  {passes}{failed}")


def _shortfalls(figures: dict[str, Any]) -> str:
    shares = {name: figures.get(f"{name}_fraction") for name in ("truncated", "unfinished", "unscored")}
    return "".join(f"  {name} {max(share, 0.01):.0%}" for name, share in shares.items() if share)


def _show(line: str) -> None:
    # Training goes on even if the terminal or the pipe has closed.
    with suppress(OSError):
        print(line, flush=True)
