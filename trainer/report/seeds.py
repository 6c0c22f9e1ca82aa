"""Runs that differ only in their seed, which a comparison draws as one."""

from collections.abc import Sequence
from statistics import fmean

from trainer.report.charts import Curve
from trainer.report.settings import differences
from trainer.report.summary import RunSummary

# These say which run it is and where it goes, and change nothing that it learns.
_PLACES = {
    "run.name",
    "run.dir",
    "redis.url",
    "weights.url",
    "engine.urls",
    "engine.devices",
    "track.prometheus_port",
}


class Seeds:
    def __init__(self, runs: list[RunSummary]) -> None:
        self.runs = runs

    def curve(self, key: str) -> Curve:
        """One run's values, with any standard errors. Or the mean of several, with their lowest and highest.

        A mean has only the steps that every run has, or it would jump where one of them ends.
        """
        by_step = [dict(run.series.get(key, ())) for run in self.runs]
        if not by_step[1:]:
            errors = dict(self.runs[0].series.get(key.replace("eval/", "eval/stderr/", 1), ()))
            known = [
                (step, value)
                for step, value in by_step[0].items()
                if key.startswith("eval/") and step in errors
            ]
            return Curve(
                list(by_step[0].items()), [(x, y - errors[x], y + errors[x]) for x, y in known], bars=True
            )
        shared = {x: [own[x] for own in by_step] for x in by_step[0] if all(x in own for own in by_step)}
        return Curve(
            [(x, fmean(ys)) for x, ys in shared.items()], [(x, min(ys), max(ys)) for x, ys in shared.items()]
        )

    @property
    def seeds(self) -> list[int]:
        return [run.settings.get("run.seed", 0) for run in self.runs]


def by_seed(runs: Sequence[RunSummary]) -> list[Seeds]:
    found: list[Seeds] = []
    for run in runs:
        alike = next((one for one in found if _is_another_seed(run, one)), None)
        if alike:
            alike.runs.append(run)
        else:
            found.append(Seeds([run]))
    return found


def _is_another_seed(run: RunSummary, others: Seeds) -> bool:
    first = others.runs[0]
    if not (run.settings and first.settings) or run.settings["run.seed"] in others.seeds:
        return False
    return run.inputs == first.inputs and differences([run.folder, first.folder]).keys() - _PLACES == {
        "run.seed"
    }
