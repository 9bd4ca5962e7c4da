"""Which marks of the inputs each entry can depend on, by following the graph and its known constants.

Arrays here have size one along each axis on which they do not vary, so the cost follows the marks, not the widths.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hypergraph import ops
from hypergraph.deadline import Deadline
from hypergraph.dtypes import LOWEST
from hypergraph.evaluate import Values
from hypergraph.ops import POINTWISE
from hypergraph.wire import Array, Wire, walk
from rewrite.comparing.graphs import Spelling, dims, grid
from rewrite.comparing.spans import TooLarge

_MOST_CELLS = 3e8
_ABSORBING = {"add": -math.inf, "and": 0, "or": 1, "minimum": -math.inf, "clamp_max": -math.inf}
"""Where the graph is defined, one operand with this value settles the result."""


class _Facts(NamedTuple):
    value: Values
    """NaN where an entry is not known."""
    needs: Values
    """With one more axis, for the marks."""


def dependence(arrays: Sequence[Array], marks: Mapping[Wire, Values], count: int, deadline: Deadline) -> list[Values]:
    """For each array, whether each entry can depend on each of `count` marks."""
    arrays = [*map(Spelling({}, {}).array, arrays)]
    wires = list(walk(x.wire for x in arrays))
    last = {source: wire for wire in wires for source in wire.inputs} | {x.wire: None for x in arrays}
    analysis = _Analysis(marks, count)
    for wire in wires:
        deadline.check()
        with np.errstate(all="ignore"):
            analysis.visit(wire)
        for source in set(wire.inputs):
            if last[source] is wire:
                analysis.facts.pop(source, None)
    return [analysis.read(x).needs for x in arrays]


class _Analysis:
    def __init__(self, marks: Mapping[Wire, Values], count: int) -> None:
        self.marks, self.count = marks, count
        self.facts: dict[Wire, _Facts] = {}

    def read(self, x: Array) -> _Facts:
        places, flat = grid(x), np.zeros((1,) * x.rank, int)
        if isinstance(x.wire.op, ops.Position):
            return _Facts((places[0] >= 0 if x.dtype == "bool" else places[0]) * 1.0, self._nothing(x.rank))

        def taken(values: Values) -> Values:
            index = [place if n > 1 else flat for place, n in zip(places, values.shape, strict=False)]
            _allow(np.broadcast_shapes(*(place.shape for place in index)) + values.shape[len(index) :])
            return np.asarray(values[tuple(index)] if index else values.reshape(flat.shape + values.shape))

        return _Facts(*map(taken, self.facts[x.wire]))

    def visit(self, wire: Wire) -> None:
        if isinstance(wire.op, ops.Position):
            return
        rank = len(wire.shape)
        if 0 in wire.shape or any(0 in x.shape and not isinstance(wire.op, ops.Concat) for x in wire.operands):
            value, needs = _unknown(rank), self._nothing(rank) | any(0 not in x.shape for x in wire.operands)
        else:
            value, needs = self._compute(wire, [*map(self.read, wire.operands)])
        value = _compact(np.asarray(value, np.result_type(value, np.float32)), rank)
        if not np.isnan(value).all():
            needs = needs & np.isnan(value)[..., None] if needs.any() else needs
        self.facts[wire] = _Facts(value, _compact(needs, rank))

    def _nothing(self, rank: int) -> Values:
        return np.zeros((1,) * rank + (self.count,), bool)

    def _compute(self, wire: Wire, xs: list[_Facts]) -> _Facts:
        op, degree, rank = wire.op, wire.degree, len(wire.shape)
        match op:
            case ops.Input() if wire in self.marks:
                return _Facts(_unknown(rank), _compact(self.marks[wire], rank)[..., None] == np.arange(self.count))
            case ops.Constant(value=number):
                return _Facts(np.array(float(number)), self._nothing(0))
            case ops.Table(data=data) if data is not None and data.dtype.kind != "c":
                return _Facts(data, self._nothing(rank))
            case ops.Map(name="where"):
                test, (a, b) = xs[0].value, xs[1:]
                needs = xs[0].needs | (a.needs & (test != 0)[..., None]) | (b.needs & (test != 1)[..., None])
                agreed = np.where(a.value == b.value, a.value, math.nan)
                return _Facts(np.where(test == 1, a.value, np.where(test == 0, b.value, agreed)), needs)
            case ops.Map(name=name):
                return _Facts(
                    _mapped(name, [x.value for x in xs]), functools.reduce(np.logical_or, (x.needs for x in xs))
                )
            case ops.Cast(dtype=dtype):
                value = xs[0].value
                kept = np.sign(np.abs(value)) if dtype == "bool" else np.where(np.isin(value, (0, 1)), value, math.nan)
                return _Facts(value if dtype in LOWEST else kept, xs[0].needs)
            case ops.Contract():
                return _contracted(wire, xs)
            case ops.Concat():
                value = _end_to_end([x.value for x in xs], wire, ())
                return _Facts(value, _end_to_end([x.needs for x in xs], wire, (self.count,)))
            case ops.Gather() if not any(np.isnan(x.value).any() for x in xs[1:]):
                tiles = np.indices(dims(wire), sparse=True)
                index = [*tiles, *(x.value.astype(int) for x in xs[1:])]
                return _Facts(*(part[tuple(i % n for i, n in zip(index, part.shape, strict=False))] for part in xs[0]))
            case ops.Scatter() if not np.isnan(xs[1].value).any():
                shape = dims(wire.operands[1])
                _allow((*dims(wire), self.count))
                needs = np.broadcast_to(xs[0].needs, (*dims(wire), self.count)).copy()
                at = (*np.indices(shape, sparse=True)[:-1], xs[1].value.astype(int) % dims(wire)[-1])
                if not op.add:
                    needs[at] = False
                np.logical_or.at(needs, at, xs[2].needs)
                return _Facts(_unknown(rank), needs)
        needs = self._nothing(degree)
        for x in xs:
            needs = needs | x.needs.any(tuple(range(degree, x.needs.ndim - 1)))
        needs = needs.reshape(*needs.shape[:-1], *(1,) * (rank - degree), self.count)
        if isinstance(op, ops.Reduce) and op.name != "prod":
            return _Facts(getattr(np, op.name)(xs[0].value, tuple(range(degree, xs[0].value.ndim))), needs)
        return _Facts(_unknown(rank), needs)


def _mapped(name: str, values: list[Values]) -> Values:
    unknown = functools.reduce(np.logical_or, map(np.isnan, values))
    result = np.asarray(POINTWISE[name].numpy(*(x.astype(np.float64) for x in values)), np.float64)
    if name in ("exp", "sigmoid", "softplus"):
        # An underflow is not a zero.
        unknown = unknown | ((result == 0) & np.isfinite(values[0]))
    result = np.where(unknown, math.nan, result)
    for x in values if name in _ABSORBING else ():
        result = np.where(x == _ABSORBING[name], x, result)
    return result


def _contracted(wire: Wire, xs: list[_Facts]) -> _Facts:
    """A term with a factor that is known to be zero adds nothing."""
    shape, degree = dims(wire.operands[0]), wire.degree
    live = [_compact(x.value != 0, len(shape)) for x in xs]

    def total(arrays: Sequence[Values], dtype: type = np.float32) -> Values:
        """The sum of the products, over the target axes that some array varies along."""
        sizes = [max(x.shape[k] for x in arrays if k < x.ndim) for k in range(max(x.ndim for x in arrays))]
        kept = [k for k in range(len(sizes)) if not degree <= k < len(shape)]
        _allow([sizes[k] for k in kept])
        terms: list[Any] = []
        for x in arrays:
            terms += [x.squeeze().astype(dtype), [k for k, n in enumerate(x.shape) if n > 1]]
        result = np.einsum(*terms, [k for k in kept if sizes[k] > 1], optimize=math.prod(sizes) > 4096)
        return np.reshape(result, [sizes[k] for k in kept])

    needs = xs[0].needs[(slice(1),) * degree + (0,) * (len(shape) - degree)] & False
    for x in xs:
        needs = needs | (total([x.needs, *live]) > 0) if x.needs.any() else needs
    terms = total(live, np.float64)
    if any(np.isnan(x.value).all() for x in xs):
        return _Facts(np.where(terms == 0, 0, math.nan), needs)
    known = [mask & ~np.isnan(x.value) for mask, x in zip(live, xs, strict=True)]
    # With a flat array of ones among the factors, both counts run over every term.
    ones = np.ones((1,) * degree + shape[degree:], bool)
    settled = total([ones, *live], np.float64) == total([ones, *known], np.float64)
    value = total([ones, *(np.where(np.isnan(x.value), 0, x.value) for x in xs)], np.float64)
    return _Facts(np.where(settled, value, math.nan), needs)


def _end_to_end(parts: list[Values], wire: Wire, extra: tuple[int, ...]) -> Values:
    lead = np.broadcast_shapes(*(x.shape[: wire.degree] for x in parts))
    _allow((*lead, dims(wire)[-1], *extra))
    spread = (np.broadcast_to(x, (*lead, dims(y)[-1], *extra)) for x, y in zip(parts, wire.operands, strict=True))
    return np.concatenate(list(spread), wire.degree)


def _compact(x: Values, rank: int) -> Values:
    for k in range(rank):
        first = x[(slice(None),) * k + (slice(1),)]
        if x.shape[k] > 1 and (not x.strides[k] or ((x == first) | ((x != x) & (first != first))).all()):
            x = first
    return x


def _unknown(rank: int) -> Values:
    return np.full((1,) * rank, math.nan)


def _allow(shape: Sequence[int]) -> None:
    if math.prod(shape) > _MOST_CELLS:
        raise TooLarge
