"""The page that compares runs."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from trainer.report import curves
from trainer.report.notices import notices
from trainer.report.settings import differences
from trainer.report.summary import RunSummary
from trainer.report.templates import fill


def compare(run_dirs: Sequence[Path]) -> str:
    distinct = {os.path.realpath(run_dir): run_dir for run_dir in run_dirs}
    runs = _labelled([RunSummary(run_dir) for run_dir in distinct.values()])
    return fill(
        "comparison.html",
        runs=runs,
        notices=[f"{label}: {notice}" for label, run in runs.items() for notice in notices(run)],
        differences=differences([run.folder for run in runs.values()]),
        sections=curves.of_runs(runs),
    )


def _labelled(runs: Sequence[RunSummary]) -> dict[str, RunSummary]:
    """The runs by name. Two runs named demo are told apart by their paths, as "demo (a/run)" and "demo (b/run)"."""
    names = Counter(run.name for run in runs)
    labelled = {}
    for run in runs:
        common = os.path.commonpath([other.folder.parent for other in runs if other.name == run.name])
        labelled[run.name if names[run.name] == 1 else f"{run.name} ({run.folder.relative_to(common)})"] = run
    return labelled
