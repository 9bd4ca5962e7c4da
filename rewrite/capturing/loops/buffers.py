"""Lists and buffers that a loop fills. Each write is a concatenation, and has to take constant time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hypergraph import ops
from hypergraph.index import Ix, nonnegative, positions, symbols_of
from hypergraph.wire import Array, Wire

MAX_PIECES = 8
"""A write copies this many parts of the buffer at most, and otherwise refers to them. `flattened` undoes that."""


def pieces(x: Array, k: int) -> list[Array]:
    """A view, cut along its axis `k` where its wire was joined along that axis."""
    if not isinstance(x.wire.op, ops.Concat):
        return [x]
    along = positions(x.shape)[k]
    start: Ix = x.index[-1] - along
    if any(s.kind == "axis" for s in symbols_of(start)):
        return [x]
    found: list[Array] = []
    stop, offset = start + x.shape[k], 0 * start
    for part in x.wire.operands:
        end = offset + part.shape[-1]
        if not nonnegative(start - end) and not nonnegative(offset - stop):
            low, high = _ordered(start, offset), _ordered(stop, end)
            if low is None or high is None:
                return [x]
            cut = x.narrow(k, low[1] - start, high[0] - low[1])
            found.append(part.reindex(cut.shape, (*cut.index[:-1], cut.index[-1] - offset)))
        offset = end
    return found or [x]


def _ordered(x: Ix, y: Ix) -> tuple[Ix, Ix] | None:
    return (x, y) if nonnegative(y - x) else (y, x) if nonnegative(x - y) else None


def read_back(x: Array) -> Array:
    """A view of one position along a concatenation, as a view of the part that holds it."""
    while isinstance(x.wire.op, ops.Concat) and isinstance(at := x.index[-1], int) and 0 not in x.shape:
        for part in x.wire.operands:
            length = part.shape[-1]
            if not isinstance(length, int):
                return x
            if at < length:
                break
            at -= length
        x = part.reindex(x.shape, (*x.index[:-1], at))
    return x


def flattened(whole: Wire, is_earlier_version: Callable[[Wire, Wire], bool]) -> list[Array]:
    """The parts of a concatenation, with those of its earlier versions in their place."""
    parts, pending = [], [(x, whole) for x in reversed(whole.operands)]
    while pending:
        x, reader = pending.pop()
        inner = pieces(x, x.rank - 1) if is_earlier_version(x.wire, reader) else [x]
        if inner == [x]:
            parts.append(x)
        else:
            pending += [(y, x.wire) for y in reversed(inner)]
    return parts


def merged(parts: Sequence[Array]) -> list[Array]:
    """The parts of a concatenation, with each run of evenly spaced steps of a scan's output as one view."""
    runs: list[list[Array]] = []
    for x in parts:
        if runs and _continues(runs[-1], x):
            runs[-1].append(x)
        else:
            runs.append([x])
    return [_as_one(run) for run in runs]


def _continues(run: Sequence[Array], x: Array) -> bool:
    last, op = run[-1], x.wire.op
    if not isinstance(op, ops.Scan) or x.wire.port < op.carries:
        return False
    if (x.wire, x.shape, x.index[1:]) != (last.wire, last.shape, last.index[1:]):
        return False
    gap = x.index[0] - last.index[0]
    return isinstance(gap, int) and (len(run) == 1 or gap == last.index[0] - run[-2].index[0])


def _as_one(run: Sequence[Array]) -> Array:
    first = run[0]
    if len(run) == 1:
        return first
    *lead, length = first.shape
    steps = first.insert(-2, len(run))
    time = steps.index[0] + (run[1].index[0] - first.index[0]) * positions(steps.shape)[-2]
    return Array(first.wire, (time, *steps.index[1:]), steps.shape).reshape((*lead, len(run) * length))
