"""Points on logarithmic scales: forms by their time and memory, and allocations by their error and bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from hypergraph.drawing import svg

_LEFT, _RIGHT, _TOP, _BOTTOM = 74, 520, 34, 280


class Scale(NamedTuple):
    """Its ticks are powers of `base`, and anything below `least` is drawn there."""

    title: str
    base: int
    least: float
    words: Callable[[float], str]


class Point(NamedTuple):
    """A `hollow` point is one to compare the others with."""

    name: str
    x: float
    y: float
    tip: str
    hollow: bool = False


def plot(points: Sequence[Point], across: Scale, up: Scale, joined: bool = False) -> str:
    """Points too close to tell apart share a label. If `joined`, a line runs through those of each kind."""
    g = Element("g")
    x_of, xs = _scale([point.x for point in points], across.base, across.least, _LEFT, _RIGHT)
    y_of, ys = _scale([point.y for point in points], up.base, up.least, _BOTTOM, _TOP)
    for value in xs:
        svg.add(g, "path", "rule", d=f"M{x_of(value):.1f} {_TOP}V{_BOTTOM}")
        svg.centred(g, x_of(value), _BOTTOM + 13, across.words(value), "small", "faint")
    for value in ys:
        svg.line(g, "rule", (_LEFT, y_of(value)), (_RIGHT, y_of(value)))
        svg.text(g, _LEFT - 8 - svg.width_of(up.words(value), "small"), y_of(value), up.words(value), "small", "faint")
    svg.text(g, 16, 14, up.title)
    svg.centred(g, (_LEFT + _RIGHT) / 2, _BOTTOM + 33, across.title)
    for hollow in {point.hollow for point in points} if joined else ():
        corners = (f"{x_of(point.x):.1f} {y_of(point.y):.1f}" for point in points if point.hollow == hollow)
        svg.add(g, "path", "stem" if hollow else "a0", d="M" + "L".join(corners))
    labels: list[tuple[float, float, list[str]]] = []
    for point in points:
        x, y = x_of(point.x), y_of(point.y)
        svg.tip(svg.add(g, "circle", "box" if point.hollow else "f0", cx=x, cy=y, r=5), point.tip)
        if not point.name:
            continue
        beside = ((a, names) for a, b, names in labels if abs(b - y) < 15)
        if near := next((names for a, names in beside if abs(a - x) < 16 + _width(names, point.name)), None):
            near.append(point.name)
        else:
            labels.append((x, y, [point.name]))
    for x, y, names in labels:
        svg.text(g, x + 8, y - 7, svg.clean(", ".join(names), 20))
    return svg.document(g, _RIGHT + 90, _BOTTOM + 48, "auto", f"A plot of {up.title} against {across.title}")


def _width(names: Sequence[str], other: str) -> float:
    """That of the wider of two labels."""
    return max(svg.width_of(", ".join(names)), svg.width_of(other))


def _scale(
    values: Sequence[float], base: int, least: float, start: float, end: float
) -> tuple[Callable[[float], float], list[float]]:
    """Where a value lies between two ends, and at most seven round values that span all."""
    logs = [math.log(max(value, least), base) for value in values]
    low, high = math.floor(min(logs) - 0.05), math.ceil(max(logs) + 0.05)
    step = math.ceil((high - low) / 6)
    high += (low - high) % step
    ticks = [float(base) ** power for power in range(low, high + 1, step)]
    if base == 10 and high - low <= 2:
        ticks = [tick * times for tick in ticks[:-1] for times in (1, 2, 5)] + ticks[-1:]

    def place(value: float) -> float:
        return start + (end - start) * (math.log(max(value, least / base), base) - low) / (high - low)

    return place, ticks
