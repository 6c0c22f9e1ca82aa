"""What the report says. Every value passes through the template's escaping, so model text stays text."""

from datetime import timedelta
from pathlib import Path
from statistics import fmean

import jinja2

from buffer.cli import printable
from trainer.report import charts, timeline
from trainer.report.history import History

SAMPLES = 6


def render(run_dir: Path) -> str:
    history = History(run_dir)
    config = history.settings
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    last = len(history.samples) - 1
    chosen = {round(n * last / (SAMPLES - 1)) for n in range(SAMPLES) if history.samples}
    bound = config.get("trainer", {}).get("fully_async", {}).get("max_staleness_steps")
    return templates.get_template("page.html").render(
        name=config.get("run", {}).get("name", run_dir.name),
        model=config.get("model", {}).get("name", ""),
        history=history,
        figures=_figures(history, bound),
        charts=_charts(history),
        timeline=timeline.timeline(history.steps, history.last_groups),
        samples=[history.samples[index] for index in sorted(chosen, reverse=True)],
        size=charts,
        wide=timeline,
    )


def _figures(history: History, bound: int | None) -> list[tuple[str, str, str]]:
    """A name, a value and a remark for each."""
    steps, span = history.steps, max(1, min(5, len(history.steps) // 2))
    first, last = (fmean(step.reward_mean for step in part) for part in (steps[:span], steps[-span:]))
    seconds = sum(step.step_seconds for step in steps)
    waiting = sum(step.wait_seconds for step in steps) / (seconds or 1)
    others = ", ".join(f"{count} {name}" for name, count in history.outcomes.items() if name != "trained")
    compared = f"first and last {span} steps" if span > 1 else "first and last step"
    staleness = max(step.staleness_max for step in steps)
    return [
        ("Reward", f"{first:.2f} → {last:.2f}", compared),
        ("Time", str(timedelta(seconds=round(seconds))), f"{waiting:.0%} of it waiting for batches"),
        ("Groups trained", f"{history.outcomes['trained']:,}", f"skipped: {others or 'none'}"),
        ("Highest staleness", str(staleness), "" if bound is None else f"bound {bound}"),
        ("Sampled tokens", f"{sum(step.sampled_tokens for step in steps):,}", "in the groups trained on"),
    ]


def _charts(history: History) -> list[charts.Chart]:
    def of(name: str) -> list[charts.Point]:
        return [(step.step, value) for step in history.steps if (value := getattr(step, name)) is not None]

    last = max(1, *(step.step for step in history.steps))
    evaluation = [(float(result.step), result.reward_mean) for result in history.evaluations]
    return [
        charts.chart(
            "Reward",
            "The mean over a step's trajectories.",
            {"training": of("reward_mean"), "evaluation": evaluation},
            last,
        ),
        charts.chart(
            "Staleness",
            "Versions between a group's start and its training.",
            {"mean": of("staleness_mean"), "highest": of("staleness_max")},
            last,
            "count",
        ),
        charts.chart(
            "Logprob gap",
            "Trainer against engine. For groups begun at the trainer's own version it should be noise.",
            {"all tokens": of("logprob_gap"), "current version": of("logprob_gap_fresh")},
            last,
            "log",
        ),
        charts.chart(
            "Cache hits",
            "Prompt tokens that the engine did not compute again.",
            {"hit rate": of("cache_hit_rate")},
            last,
            "percent",
        ),
    ]
