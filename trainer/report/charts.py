"""The geometry of the report's line charts, in SVG units. The template draws them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

WIDTH, HEIGHT = 480, 220
LEFT, RIGHT, TOP, BOTTOM = 58, 18, 16, 34
MOST_POINTS = 240
MOST_MARKS = 40
# A task may log any number. A larger one than this is drawn as this, so that no sum overflows.
HUGE = 1e30
RANGE = " ({:.4g} to {:.4g})"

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
    rough = max((high - low) / 5, abs(high) / 1000, smallest)
    rough = rough if rough > 1 / HUGE else 0.2
    size = next(s for m in (1, 2, 5, 10) if (s := m * 10.0 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / size)
    return [n * size for n in range(first, max(first + 1, math.ceil(high / size)) + 1)]


@dataclass(frozen=True)
class Curve:
    points: list[Point]
    # The lowest and highest value at some steps. They are drawn as a band, or with `bars` as error bars.
    spread: list[tuple[float, float, float]] = field(default_factory=list)
    bars: bool = False


@dataclass(frozen=True)
class Line:
    name: str
    colour: int
    points: list[tuple[float, float, str]]  # with the text shown on hovering
    spread: list[tuple[float, float, float]]
    bars: bool

    @property
    def marks(self) -> list[tuple[float, float, str]]:
        """The points that can be hovered over. The last is always one."""
        return self.points[:: -math.ceil(len(self.points) / MOST_MARKS)]


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    lines: list[Line]
    x_ticks: Ticks
    y_ticks: Ticks
    events: Ticks


def chart(
    title: str,
    note: str,
    curves: dict[str, Curve],
    steps: tuple[int, int],
    unit: str = "number",
    events: Sequence[tuple[float, str]] = (),
) -> Chart:
    """`unit` is number, amount (from 0), count, percent or log. An empty curve keeps its colour, and has no line.

    Each of the `events` is a step and a word, and gets an upright line.
    """
    first, last = steps
    floor, ceiling = {"log": (1e-8, HUGE), "percent": (0, 1)}.get(unit, (-HUGE, HUGE))

    def thinned(points: Iterable[Point]) -> list[Point]:
        return _thin(
            [(x, y if floor < y < ceiling else min(max(y, floor), ceiling)) for x, y in points], unit
        )

    parts = {
        name: [
            thinned(curve.points),
            *(thinned((one[0], one[end]) for one in curve.spread) for end in (1, 2)),
        ]
        for name, curve in curves.items()
    }
    place = math.log10 if unit == "log" else float
    values = [place(y) for own in parts.values() for points in own for _, y in points] or [0.0]
    values += {"amount": [0.0], "count": [0.0], "percent": [0.0, 1.0]}.get(unit, [])
    # A flat line is put in the middle of a range that can be read.
    margin = max(abs(values[0]) / 10, 0.1) if min(values) == max(values) != 0 else 0
    levels = round_steps(min(values) - margin, max(values) + margin, 1 if unit in ("count", "log") else 0)
    x, y = Scale(first, last, LEFT, WIDTH - RIGHT), Scale(levels[0], levels[-1], HEIGHT - BOTTOM, TOP)
    label = {"log": "1e{:g}", "percent": "{:.0%}"}.get(unit, "{:.5g}").format
    lines = []
    for colour, (name, (points, lows, highs)) in enumerate(parts.items()):
        ranges = {at: (low, high) for (at, low), (_, high) in zip(lows, highs, strict=True)}
        drawn = [
            (
                x(at),
                y(place(value)),
                f"step {at:.0f}: {value:.4g}" + (RANGE.format(*ranges[at]) if at in ranges else ""),
            )
            for at, value in points
        ]
        spread = [(x(at), y(place(low)), y(place(high))) for at, (low, high) in ranges.items()]
        lines += [Line(name, colour, drawn, spread, curves[name].bars)] if points else []
    x_ticks = [(x(step), f"{step:.0f}") for step in round_steps(first, last, 1) if first <= step <= last]
    marked = [(x(step), word) for step, word in events if first <= step <= last]
    return Chart(title, note, lines, x_ticks, [(y(level), label(level)) for level in levels], marked)


def _thin(points: list[Point], unit: str) -> list[Point]:
    """Merge neighbours in a long run. Counts keep their maximum, so that a step over the staleness bound shows."""
    size, merge = math.ceil(len(points) / MOST_POINTS) or 1, max if unit == "count" else fmean
    chunks = (points[at : at + size] for at in range(0, len(points), size))
    return [(chunk[-1][0], merge([y for _, y in chunk])) for chunk in chunks]
