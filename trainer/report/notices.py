"""What a reader must know before trusting a run's curves."""

from itertools import groupby

from trainer.monitoring.gradient import had_no_gradient
from trainer.report.summary import RunSummary

MOST_RANGES = 6


def notices(run: RunSummary) -> list[str]:
    damaged = [
        f"Lines of {file} that could not be read and are left out: {count}."
        for file, count in run.records.unreadable.items()
    ]
    if run.config_problem:
        damaged.append(run.config_problem)
    return _no_gradient(run) + damaged


def _no_gradient(run: RunSummary) -> list[str]:
    shares = dict(run.series.get("zero_variance_fraction", []))
    norms = run.series.get("grad_norm", [])
    idle = [int(step) for step, norm in norms if had_no_gradient(norm, shares.get(step), run.settings.get)]
    if not idle:
        return []
    if len(idle) == len(run.steps):
        text = "Every step had no gradient, so the model learned nothing from its rewards."
    else:
        text = f"{len(idle):,} of {len(run.steps):,} steps had no gradient: {_ranges(idle)}."
    if equal := sum(shares.get(step) == 1 for step in idle):
        text += (
            f" In {'all' if equal == len(idle) else f'{equal:,}'} of them, each group's rewards were all equal."
            " The task may be too hard or too easy, or its reward may not tell replies apart."
        )
    return [text]


def _ranges(steps: list[int]) -> str:
    """[1, 2, 3, 7] gives "1 to 3, 7"."""
    # Subtracting each step's index gives [1, 1, 1, 4], which is constant along a stretch of consecutive steps.
    stretches = [
        [step for _, step in part] for _, part in groupby(enumerate(steps), lambda at: at[1] - at[0])
    ]
    shown = [f"{part[0]} to {part[-1]}" if len(part) > 1 else str(part[0]) for part in stretches]
    return ", ".join(shown[:MOST_RANGES]) + (" and later ones" if len(shown) > MOST_RANGES else "")
