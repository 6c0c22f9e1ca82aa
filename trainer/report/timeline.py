"""The geometry of the report's timeline, in SVG units."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainer.report.charts import RIGHT, Scale, Ticks, round_steps
from trainer.run_folder.records import LedgerLine, StepLine

WIDTH, LEFT, STEPS = 1000, 84, 12
LABEL_WIDTH = 34


@dataclass(frozen=True)
class Bar:
    x: float
    y: float
    width: float
    height: float
    version: int
    text: str


@dataclass(frozen=True)
class Timeline:
    first_step: int
    height: float
    rows: Ticks
    bars: list[Bar]
    syncs: list[tuple[float, int, bool]]  # when each version was announced, and whether its label fits
    x_ticks: Ticks


def timeline(steps: Sequence[StepLine], groups: Sequence[LedgerLine]) -> Timeline:
    """Lay out the last steps since the latest resume. Groups that overlap in time go on separate tracks."""
    first = max(0, len(steps) - STEPS)
    for index in range(first + 1, len(steps)):
        # A step that began over a second after the one before had ended is the first after a resume.
        if steps[index].time - steps[index].step_seconds > steps[index - 1].time + 1:
            first = index
    # `groups` has only the ledger's last lines, so the steps whose groups are not all there are left out.
    if groups and groups[0].step > steps[first].step:
        first = next((i for i in range(first, len(steps)) if steps[i].step > groups[0].step), len(steps) - 1)
    steps = steps[first:]
    began, ended = steps[0].time - steps[0].step_seconds, steps[-1].time + steps[-1].publish_seconds
    began = max(began, min([steps[0].time - steps[0].train_seconds, *(group.started_at for group in groups)]))
    x = Scale(began, max(ended, began + 1e-3), LEFT, WIDTH - RIGHT)

    def bar(start: float, seconds: float, y: float, height: float, version: int, text: str) -> Bar:
        left, right = (x(min(max(at, began), ended)) for at in (start, start + seconds))
        return Bar(left, y, max(1.0, round(right - left, 1)), height, version, f"{text}: {seconds:.2f} s")

    bars = []
    for s in steps:
        bars.append(bar(s.time - s.train_seconds, s.train_seconds, 22, 18, s.step - 1, f"Step {s.step}"))
        text = f"Engines paused {s.paused_seconds:.2f} s since the last. Publishing version {s.step}"
        bars.append(bar(s.time, s.publish_seconds, 46, 12, s.step, text))
    ends: list[float] = []
    placed = []
    for group in sorted((g for g in groups if g.started_at + g.seconds > began), key=lambda g: g.started_at):
        track = next((n for n, end in enumerate(ends) if end <= group.started_at), len(ends))
        ends[track : track + 1] = [group.started_at + group.seconds]
        placed.append((track, group))
    pitch = min(9.0, 240 / max(len(ends), 1))
    for track, g in placed:
        text = f"Prompt {g.prompt_id} on {g.worker}, from version {g.start_version}, for step {g.step}"
        top = round(66 + track * pitch, 1)
        bars.append(bar(g.started_at, g.seconds, top, 0.8 * pitch, g.start_version, text))
    syncs, labelled = [], 0.0
    for s in steps:
        at = x(s.time + s.publish_seconds)
        syncs.append((at, s.step, fits := at - labelled >= LABEL_WIDTH))
        labelled = at if fits else labelled
    return Timeline(
        steps[0].step,
        round(66 + max(14, len(ends) * pitch) + 26),
        [(35, "training"), (56, "publishing"), (76, "generation")],
        bars,
        syncs,
        [(x(began + at), f"{at:.4g} s") for at in round_steps(0, ended - began) if began + at <= ended],
    )
