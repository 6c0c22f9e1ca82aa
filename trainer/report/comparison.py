"""The page that compares runs."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from trainer.report import curves
from trainer.report.charts import RANGE
from trainer.report.notices import notices
from trainer.report.seeds import Seeds, by_seed
from trainer.report.settings import differences
from trainer.report.summary import RunSummary, rounded
from trainer.report.templates import fill


def compare(run_dirs: Sequence[Path]) -> str:
    distinct = {os.path.realpath(run_dir): run_dir for run_dir in run_dirs}
    runs = [RunSummary(run_dir) for run_dir in distinct.values()]
    labels = _labels(runs)
    lines = {_label(seeds, labels): seeds for seeds in by_seed(runs)}
    differing = differences([seeds.runs[0].folder for seeds in lines.values()])
    if len(lines) < len(runs):
        differing["run.seed"] = [", ".join(map(str, seeds.seeds)) for seeds in lines.values()]
    return fill(
        "comparison.html",
        lines=lines,
        cells={label: _cells(seeds) for label, seeds in lines.items()},
        most_steps=max(len(run.steps) for run in runs),
        notices=[f"{labels[run]}: {notice}" for run in runs for notice in notices(run)],
        differences=differing,
        sections=curves.of_runs(lines),
    )


def _labels(runs: Sequence[RunSummary]) -> dict[RunSummary, str]:
    """Their names. Two runs named demo are told apart by their paths, as "demo (a/run)" and "demo (b/run)"."""
    names = Counter(run.name for run in runs)
    labels = {}
    for run in runs:
        common = os.path.commonpath([other.folder.parent for other in runs if other.name == run.name])
        labels[run] = run.name if names[run.name] == 1 else f"{run.name} ({run.folder.relative_to(common)})"
    return labels


def _label(seeds: Seeds, labels: dict[RunSummary, str]) -> str:
    others = len(seeds.runs) - 1
    return labels[seeds.runs[0]] + (f" and {others} more seed{'s' * (others > 1)}" if others else "")


def _cells(seeds: Seeds) -> tuple[str, str, str]:
    """The steps, the change in training, and the last evaluation that all of the seeds have had."""
    runs, first = seeds.runs, seeds.runs[0]
    last = min(run.steps[-1].step for run in runs)
    steps = f"{first.steps[0].step} to {last}"
    before, after, _ = map(fmean, zip(*(run.change(last) for run in runs), strict=True))
    name, curve, evaluation = "loss " * first.is_supervised, seeds.curve(f"eval/{first.figure}"), "none"
    for step, value in curve.points[-1:]:
        ranges = (
            f" ± {high - value:.2g}" if curve.bars else RANGE.format(low, high)
            for at, low, high in curve.spread
            if at == step
        )
        evaluation = f"{name}{value:.4g}{''.join(ranges)} at step {step:.0f}"
    unfinished = "" if all(run.finished for run in runs) else ", not finished"
    return steps + unfinished, f"{name}{rounded(before)} → {rounded(after)}", evaluation
