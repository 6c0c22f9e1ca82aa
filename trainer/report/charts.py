"""The geometry of the report's charts, in SVG units. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from trainer.report.history import Outcome, Step

WIDTH, HEIGHT = 480, 220
LEFT, RIGHT, TOP, BOTTOM = 48, 14, 10, 34
MOST_POINTS = 240
TIMELINE_WIDTH, TIMELINE_LEFT, TIMELINE_STEPS = 1000, 84, 12

Point = tuple[float, float]
Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def round_steps(low: float, high: float, smallest: float = 0.0) -> list[float]:
    """About five round values that enclose the range."""
    rough = max(((high - low) or abs(high) or 1) / 5, smallest)
    size = next(s for m in (1, 2, 5, 10) if (s := m * 10.0 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / size)
    return [n * size for n in range(first, max(first + 1, math.ceil(high / size)) + 1)]


@dataclass(frozen=True)
class Line:
    name: str
    points: list[tuple[float, float, str]]  # with the text shown on hovering


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    lines: list[Line]
    x_ticks: Ticks
    y_ticks: Ticks


def chart(
    title: str, note: str, series: dict[str, list[Point]], last_step: int, unit: str = "number"
) -> Chart:
    """`unit` is number, count, percent or log."""
    floor = 1e-8 if unit == "log" else -math.inf
    thinned = {name: _thin([(x, max(y, floor)) for x, y in points], unit) for name, points in series.items()}
    place = math.log10 if unit == "log" else float
    values = [place(y) for points in thinned.values() for _, y in points] or [0.0]
    extra = {"log": [], "percent": [0.0, 1.0]}.get(unit, [0.0])
    levels = round_steps(min(values + extra), max(values + extra), 1 if unit in ("count", "log") else 0)
    x, y = Scale(0, last_step, LEFT, WIDTH - RIGHT), Scale(levels[0], levels[-1], HEIGHT - BOTTOM, TOP)
    label = {"log": "1e{:g}", "percent": "{:.0%}"}.get(unit, "{:.4g}").format
    return Chart(
        title,
        note,
        [
            Line(
                name,
                [
                    (x(step), y(place(value)), f"{name}, step {step:.0f}: {value:.3g}")
                    for step, value in points
                ],
            )
            for name, points in thinned.items()
        ],
        [(x(step), f"{step:.0f}") for step in round_steps(0, last_step, 1) if step <= last_step],
        [(y(level), label(level)) for level in levels],
    )


def _thin(points: list[Point], unit: str) -> list[Point]:
    """Merge neighbours in a long run. Counts keep their maximum, so that no breach is averaged away."""
    size, merge = math.ceil(len(points) / MOST_POINTS) or 1, max if unit == "count" else fmean
    chunks = (points[at : at + size] for at in range(0, len(points), size))
    return [(chunk[-1][0], merge([y for _, y in chunk])) for chunk in chunks]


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
    syncs: list[tuple[float, int]]  # when each version was announced
    x_ticks: Ticks


def timeline(steps: Sequence[Step], groups: Sequence[Outcome]) -> Timeline:
    """The last steps of the last stint. Groups that overlap in time go on separate tracks."""
    first = max(0, len(steps) - TIMELINE_STEPS)
    for index in range(first + 1, len(steps)):
        if steps[index].time - steps[index].step_seconds > steps[index - 1].time + 1:  # the run was resumed
            first = index
    if groups and groups[0].step > steps[first].step:
        first = next((i for i in range(first, len(steps)) if steps[i].step > groups[0].step), len(steps) - 1)
    steps = steps[first:]
    began, ended = steps[0].time - steps[0].step_seconds, steps[-1].time + steps[-1].publish_seconds
    x = Scale(began, max(ended, began + 1e-3), TIMELINE_LEFT, TIMELINE_WIDTH - RIGHT)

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
        bars.append(
            bar(g.started_at, g.seconds, round(66 + track * pitch, 1), 0.8 * pitch, g.start_version, text)
        )
    return Timeline(
        steps[0].step,
        round(66 + max(14, len(ends) * pitch) + 26),
        [(35, "training"), (56, "publishing"), (76, "generation")],
        bars,
        [(x(s.time + s.publish_seconds), s.step) for s in steps],
        [(x(began + at), f"{at:.4g} s") for at in round_steps(0, ended - began) if began + at <= ended],
    )
