"""Points close to a graph's own thresholds, where random points would hardly ever land."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hypergraph import build, ops
from hypergraph.deadline import Deadline
from hypergraph.dtypes import is_float
from hypergraph.wire import Array, Wire
from rewrite.proving.points import Point, Run, Undefined
from rewrite.proving.problem import Problem
from rewrite.proving.sampling import Recipe
from rules.definedness import is_comparison


def boundaries(problem: Problem, deadline: Deadline) -> Iterator[Point]:
    """For each branch or kink that only one side has, points on either side of where it turns."""
    sampler = problem.sampler
    sizes = sampler.sizes(3)
    if problem.effort(sizes) > 2e6:
        return
    shared = set(problem.left.wires) & set(problem.right.wires)
    margins = [m for w in (*problem.left.wires, *problem.right.wires) if w not in shared for m in _margins(w)]
    ends = [sampler.draw(Recipe(scale), sizes, k) for k, scale in enumerate((1, 1, 1, 10, 10, 1e3, 1e3, 1e6, 1e-3))]
    for margin in margins[:32]:
        try:
            yield from _crossing(margin, ends, deadline)
        except Undefined:
            continue


def _margins(wire: Wire) -> list[Array]:
    """Arrays whose sign decides which way an operation goes."""
    op, operands = wire.op, wire.operands
    if not operands or not is_float(operands[0].dtype) or wire.in_loop:
        return []
    if is_comparison(wire) or (op.entrywise and op.extreme):
        return [build.sub(operands[0], x) for x in operands[1:]]
    # A square turns where its base does, and squared distances are how narrow bumps are written.
    is_square = isinstance(op, ops.Contract) and operands == (operands[0], operands[0])
    return [operands[0]] if is_square or (op.entrywise and op.family == "maxima") else []


def _crossing(margin: Array, ends: list[Point], deadline: Deadline) -> Iterator[Point]:
    """Bisect between two points at which one entry of the margin has opposite signs."""

    def signs(point: Point) -> np.ndarray[tuple[int, ...], np.dtype[np.bool_]]:
        return np.ravel(Run(point, deadline).results([margin])[0] > 0)

    start, first = ends[0], signs(ends[0])
    end = next((point for point in ends[1:] if np.any(signs(point) != first)), None)
    if end is None:
        return
    entry = int(np.argmax(signs(end) != first))

    def between(t: float) -> Point:
        floats = {w: x for w, x in start.values.items() if x.dtype.kind == "f"}
        return start.with_values({w: x + t * (end.values[w] - x) for w, x in floats.items()})

    low, high = 0.0, 1.0
    for step in range(1, 33):
        middle = (low + high) / 2
        low, high = (middle, high) if signs(between(middle))[entry] == first[entry] else (low, middle)
        if step % 8 == 0:
            yield from (between(low), between(high))
