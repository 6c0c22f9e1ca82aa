"""The report on one run."""

from collections import Counter, deque
from datetime import timedelta
from pathlib import Path

from buffer.messages import DecodedTrajectory
from trainer.report import curves, timeline
from trainer.report.browser import Browser, spread
from trainer.report.notices import notices
from trainer.report.seeds import Seeds
from trainer.report.summary import RunSummary, rounded
from trainer.report.templates import fill
from trainer.run_folder.layout import LEDGER, SAMPLES
from trainer.run_folder.records import LedgerLine

SHOWN_SAMPLES, TIMELINE_GROUPS = 6, 400


def render(run_dir: Path) -> str:
    run = RunSummary(run_dir)
    outcomes: Counter[str] = Counter()
    last_groups: deque[LedgerLine] = deque(maxlen=TIMELINE_GROUPS)
    for line in run.records.lines(LEDGER, LedgerLine):
        outcomes[line.outcome] += 1
        if line.outcome == "trained":
            last_groups.append(line)
    sampled = {step.step for step in spread(run.steps, SHOWN_SAMPLES)}
    samples = [sample for sample in run.records.lines(SAMPLES, DecodedTrajectory) if sample.step in sampled]
    return fill(
        "page.html",
        run=run,
        notices=notices(run),
        figures=_figures(run, outcomes),
        sections=curves.of_run(run),
        browser=Browser(run.folder),
        timeline=timeline.timeline(run.steps, last_groups),
        samples=samples[::-1],
        wide=timeline,
    )


def _figures(run: RunSummary, outcomes: Counter[str]) -> list[tuple[str, str, str]]:
    """A name, a value and a remark for each."""
    steps = run.steps
    first, last, span = run.change()
    seconds = sum(step.step_seconds for step in steps)
    waiting = sum(step.wait_seconds for step in steps) / (seconds or 1)
    others = ", ".join(f"{count} {name}" for name, count in outcomes.items() if name != "trained")
    compared = f"first and last {span} steps" if span > 1 else "first and last step"
    staleness = max(step.staleness_max for step in steps)
    bound = run.settings.get("trainer.fully_async.max_staleness_steps")
    time, name = str(timedelta(seconds=round(seconds))), "loss" if run.is_supervised else "reward"
    figures = [(name.capitalize(), f"{rounded(first)} → {rounded(last)}", compared)]
    if evaluations := (curve := Seeds([run]).curve(f"eval/{run.figure}")).points:
        (_, before), (step, after) = evaluations[0], evaluations[-1]
        error = "".join(f", ± {rounded(high - after)}" for at, _, high in curve.spread if at == step)
        value = f"{rounded(before)} → {rounded(after)}" if evaluations[1:] else rounded(after)
        figures.insert(0, (f"Held-out {name}", value, f"at step {step:.0f}{error}"))
    if best := run.best():
        kept = ", kept in best/" if best.conditions else ""
        figures.append(("Best step", str(best.step), f"{best.figure} {best.value:.3g}{kept}"))
    if run.is_supervised:
        tokens = sum(step.sampled_tokens for step in steps)
        return [
            *figures,
            ("Time", time, ""),
            ("Conversations seen", f"{outcomes['trained']:,}", f"{tokens:,} tokens with loss"),
        ]
    return [
        *figures,
        ("Time", time, f"{waiting:.0%} of it waiting for batches"),
        ("Groups trained", f"{outcomes['trained']:,}", f"skipped: {others or 'none'}"),
        ("Highest staleness", str(staleness), "" if bound is None else f"bound {bound}"),
        ("Sampled tokens", f"{sum(step.sampled_tokens for step in steps):,}", "in the groups trained on"),
    ]
