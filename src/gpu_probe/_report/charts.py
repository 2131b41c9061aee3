"""Computes the geometry of the HTML page's charts. The template draws them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

WIDTH, HEIGHT = 360, 200
LEFT, RIGHT, TOP, BOTTOM = 48, 340, 28, 166
MAX_MARKED = 4
_BINS = 40
_MAX_POINTS = 120

Point = tuple[float, float]


class Curve(NamedTuple):
    points: Sequence[Point]
    label: str = ""
    """Only a curve that should be highlighted has a label."""


@dataclass
class Chart:
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[str] = field(default_factory=list)
    marked: list[tuple[str, str]] = field(default_factory=list)
    """The points and the label of each highlighted curve."""
    bars: list[tuple[float, float, float, bool]] = field(default_factory=list)
    """Each bar's left edge, top and width, and whether it is below the limit."""
    rules: list[tuple[float, str]] = field(default_factory=list)


def curves(title: str, x_label: str, drawn: Sequence[Curve], by_size: bool = False) -> Chart | None:
    """Lays out a line chart. With `by_size`, x is in bytes, on a logarithmic axis."""
    lines = (curve for curve in drawn if len({x for x, _ in curve.points}) > 1)  # One point would draw nothing.
    kept = [Curve([(math.log2(x) if by_size else x, y) for x, y in c.points], c.label) for c in lines]
    if not kept:
        return None
    xs, ys = zip(*(point for curve in kept for point in curve.points), strict=True)
    size_step = next(step for step in (1, 2, 5, 10, 20) if 5 * step >= max(xs) - min(xs)) if by_size else None
    x_at, x_ticks = _axis(min(xs), max(xs), LEFT, RIGHT, size_step)
    y_at, y_ticks = _axis(min(0, *ys), max(ys), BOTTOM, TOP)
    chart = Chart(title, x_label, _labelled(x_at, x_ticks, _size if by_size else _number), _labelled(y_at, y_ticks))
    for curve in kept:
        few = [*curve.points[:: math.ceil(len(curve.points) / _MAX_POINTS)], curve.points[-1]]
        points = " ".join(f"{x_at(x):.1f},{y_at(y):.1f}" for x, y in few)
        if curve.label and len(chart.marked) < MAX_MARKED:
            chart.marked.append((points, curve.label))
        else:
            chart.lines.append(points)
    return chart


def histogram(title: str, unit: str, values: Sequence[float], limit: float | None, expected: float | None) -> Chart:
    marks = {name: value for name, value in (("limit", limit), ("expected", expected)) if value}
    x_at, x_ticks = _axis(
        0.99 * min(*values, *marks.values(), math.inf), 1.01 * max(*values, *marks.values(), 0), LEFT, RIGHT
    )
    width = (RIGHT - LEFT) / _BINS
    counts = Counter[tuple[int, bool]]()
    for value, times in Counter(values).items():
        counts[min(int((x_at(value) - LEFT) / width), _BINS - 1), value < (limit or 0)] += times
    y_at, y_ticks = _axis(0, max(*counts.values(), 4), BOTTOM, TOP)
    chart = Chart(title, unit, _labelled(x_at, x_ticks), _labelled(y_at, y_ticks))
    # One outlier among thousands must still be visible.
    tops = {key: min(y_at(count), BOTTOM - 5) for key, count in counts.most_common()}
    chart.bars = [(round(LEFT + at * width, 1), round(top, 1), round(width, 1), low) for (at, low), top in tops.items()]
    chart.rules = [(round(x_at(value), 1), f"{name} {_number(value)}") for name, value in marks.items()]
    return chart


def _axis(
    low: float, high: float, start: float, end: float, step: float | None = None
) -> tuple[Callable[[float], float], list[float]]:
    """Returns a function that maps a value to its position, and round values for the ticks."""
    high = high if high > low else low + 1
    if not step:
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= high - low)
    ticks = [number * step for number in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return lambda value: start + (end - start) * (value - low) / (high - low), ticks


def _number(value: float) -> str:
    if abs(value) >= 1e6:
        return f"{value / 1e6:.4g} M"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _size(power: float) -> str:
    return f"{2 ** (power % 10):.0f} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB')[int(power // 10)]}"


def _labelled(
    at: Callable[[float], float], ticks: Sequence[float], name: Callable[[float], str] = _number
) -> list[tuple[float, str]]:
    return [(round(at(tick), 1), name(tick)) for tick in ticks]
