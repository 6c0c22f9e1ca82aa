"""Which curves the pages draw, for one run and for several."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from trainer.report.charts import Chart, Curve, Point, chart
from trainer.report.seeds import Seeds
from trainer.report.summary import RunSummary

MOST_CHARTS = 100  # the most that one section draws


@dataclass(frozen=True)
class Plot:
    title: str
    note: str
    keys: dict[str, str]  # for the name of each line, its key in `RunSummary.series`
    unit: str = "number"


def _both(key: str) -> dict[str, str]:
    return {"training": key, "evaluation": f"eval/{key}"}


LEARNING = (
    Plot("Reward", "The mean over a step's episodes.", _both("reward_mean")),
    Plot(
        "Loss",
        "A supervised loss should fall. RL's training loss need not, since its advantages are new in each step.",
        _both("loss"),
    ),
    Plot("KL", "To the initial model, for each token.", {"": "kl"}, "amount"),
    Plot(
        "Entropy", "Of the model's next token. Near 0, it has stopped exploring.", {"": "entropy"}, "amount"
    ),
    Plot("Reply length", "The mean, in tokens.", {"": "reply_tokens_mean"}, "amount"),
    Plot("Turns", "The mean number of replies in an episode.", {"": "turns_mean"}, "amount"),
    Plot(
        "Groups with no variance",
        "All of such a group's rewards are equal, so it teaches nothing.",
        {"": "zero_variance_fraction"},
        "percent",
    ),
    Plot(
        "Episodes that fell short",
        "Those that ran out of tokens, that a limit ended, and that have no score.",
        {name: f"{name}_fraction" for name in ("truncated", "unfinished", "unscored")},
        "percent",
    ),
    Plot("Distance from the teacher", "The student's logprob less the teacher's.", {"": "teacher_kl"}),
    Plot(
        "Clipped tokens",
        "Those that the loss clipped, truncated or masked.",
        {"": "clip_fraction"},
        "percent",
    ),
    Plot("Learning rate", "As the optimizer applied it.", {"": "lr"}, "amount"),
    Plot("Gradient norm", "Before clipping.", {"": "grad_norm"}, "amount"),
)
SYSTEM = (
    Plot(
        "Staleness",
        "Versions between a group's start and its training.",
        {"mean": "staleness_mean", "highest": "staleness_max"},
        "count",
    ),
    Plot(
        "Logprob gap",
        "Trainer against engine. For groups begun at the trainer's own version it should be noise.",
        {"all tokens": "logprob_gap", "current version": "logprob_gap_fresh"},
        "log",
    ),
    Plot(
        "Cache hits",
        "Prompt tokens that the engine did not compute again.",
        {"": "cache_hit_rate"},
        "percent",
    ),
    Plot(
        "Environment time", "Seconds that an episode spent in its task's code.", {"": "env_seconds"}, "amount"
    ),
)


@dataclass(frozen=True)
class Section:
    title: str
    charts: list[Chart]
    left_out: list[str]  # the titles of the charts beyond MOST_CHARTS
    repeats: list[
        tuple[str, str]
    ]  # the title of each chart that is not drawn, and that of the one with its curves


Drawing = tuple[str, dict[str, Curve]]
"""A chart's title, and its curves by name."""


def of_run(run: RunSummary) -> list[Section]:
    """The charts of one run, where a figure's training and evaluation lines share a chart."""

    def draw(plot: Plot) -> list[Drawing]:
        curves: dict[str, Curve] = {}
        for name, key in plot.keys.items():
            curve = Seeds([run]).curve(key)
            # Two figures that were always equal share a line.
            twin = next((other for other, drawn in curves.items() if curve.points and drawn == curve), None)
            curves = {
                f"{other} = {name}" if other == twin else other: drawn for other, drawn in curves.items()
            }
            curves |= {} if twin else {name: curve}
        return [(plot.title, curves)]

    events = [(step - 1, "resumed") for step, _ in run.series.get("resumed", ())]
    return _sections([run], draw, events + [(best.step, "best") for best in [run.best()] if best])


def of_runs(runs: Mapping[str, Seeds]) -> list[Section]:
    """The charts of a comparison. Each has a line for every run, so training and evaluation get a chart each."""

    def draw(plot: Plot) -> list[Drawing]:
        return [
            (
                f"{plot.title}, {name}" if name not in ("", "training") else plot.title,
                {label: seeds.curve(key) for label, seeds in runs.items()},
            )
            for name, key in plot.keys.items()
        ]

    return _sections([run for seeds in runs.values() for run in seeds.runs], draw, [])


def _span(runs: Sequence[RunSummary]) -> tuple[int, int]:
    """The range of the x axis, from the evaluation before the first step to the last step. A branch begins late."""
    first = min(run.steps[0].step for run in runs) - 1
    return first, max(record.step for run in runs for record in (run.steps[0], run.steps[-1]))


def _sections(
    runs: Sequence[RunSummary], draw: Callable[[Plot], list[Drawing]], events: list[tuple[float, str]]
) -> list[Section]:
    keys = sorted({key.removeprefix("eval/") for run in runs for key in run.series})

    def each(pattern: str) -> list[Plot]:
        return [Plot(key, "", _both(key)) for key in keys if re.fullmatch(pattern, key, re.DOTALL)]

    passes = sorted(
        (key for key in keys if re.fullmatch(r"pass@\d+(/.*)?", key)),
        key=lambda key: int(key[5:].partition("/")[0]),
    )
    sections, span = [], _span(runs)
    first_drawn: dict[tuple[Point, ...], str] = {}  # the title of the chart that has each curve
    for title, plots in {
        "Learning": LEARNING,
        "Rewards by name, unweighted": each("reward/.*"),
        "Reward by task": each("task/.*/reward_mean"),
        "Evaluation's pass@k": [Plot(key, "", {"": f"eval/{key}"}, "percent") for key in passes],
        "Metrics from tasks": each("metric/.*"),
        "System": SYSTEM,
    }.items():
        charts, repeats = [], []
        for plot in plots[:MOST_CHARTS]:
            for name, curves in draw(plot):
                lines = [tuple(curve.points) for curve in curves.values() if curve.points]
                # Flat lines are equal only by chance, as when two things never happened.
                is_flat = all(len({y for _, y in line}) == 1 for line in lines)
                if not is_flat and all(line in first_drawn for line in lines):
                    repeats.append((name, first_drawn[lines[0]]))
                elif lines:
                    first_drawn = dict.fromkeys(lines, name) | first_drawn
                    charts.append(chart(name, plot.note, curves, span, plot.unit, events))
        if charts or repeats:
            sections.append(Section(title, charts, [plot.title for plot in plots[MOST_CHARTS:]], repeats))
    return sections
