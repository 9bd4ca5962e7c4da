"""Forms as points: predicted time against predicted peak memory, on logarithmic scales."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from xml.etree.ElementTree import Element

from hypergraph.drawing import svg
from rewrite.optimising.cost import Cost, amount

_LEFT, _RIGHT, _TOP, _BOTTOM = 74, 520, 34, 280


def plot(points: Sequence[tuple[str, Cost, bool]]) -> str:
    """Each point has a name, a cost and whether it is the original. Points too close to tell apart share a label."""
    g = Element("g")
    x_of, xs = _scale([cost.peak_bytes for _, cost, _ in points], 2, 1, _LEFT, _RIGHT)
    y_of, ys = _scale([cost.seconds for _, cost, _ in points], 10, 1e-9, _BOTTOM, _TOP)
    for value in xs:
        svg.add(g, "path", "rule", d=f"M{x_of(value):.1f} {_TOP}V{_BOTTOM}")
        svg.centred(g, x_of(value), _BOTTOM + 13, amount(value), "small", "faint")
    for value in ys:
        words = Cost(seconds=value).rows()["time"]
        svg.line(g, "rule", (_LEFT, y_of(value)), (_RIGHT, y_of(value)))
        svg.text(g, _LEFT - 8 - svg.width_of(words, "small"), y_of(value), words, "small", "faint")
    svg.text(g, 16, 14, "predicted time")
    svg.centred(g, (_LEFT + _RIGHT) / 2, _BOTTOM + 33, "predicted peak memory")
    labels: list[tuple[float, float, list[str]]] = []
    for name, cost, original in points:
        x, y = x_of(cost.peak_bytes), y_of(cost.seconds)
        svg.tip(svg.add(g, "circle", "box" if original else "f0", cx=x, cy=y, r=5), f"{name}\n{cost}")
        if near := next((names for a, b, names in labels if abs(a - x) < 100 and abs(b - y) < 15), None):
            near.append(name)
        else:
            labels.append((x, y, [name]))
    for x, y, names in labels:
        svg.text(g, x + 8, y - 7, svg.clean(", ".join(names), 20))
    return svg.document(g, _RIGHT + 90, _BOTTOM + 48, "auto", "The forms' predicted time against their peak memory")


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
