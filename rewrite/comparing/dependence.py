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
from hypergraph.evaluate import Values
from hypergraph.passes.interpret import Interpreter
from hypergraph.passes.unroll import Primitives
from hypergraph.wire import Array, Wire
from rewrite.comparing.graphs import cone, dims, grid
from rewrite.comparing.spans import TooLarge

_MOST_CELLS = 3e8


class _Facts(NamedTuple):
    value: Values
    """NaN where an entry is not known."""
    needs: Values
    """With one more axis, for the marks."""


def dependence(arrays: Sequence[Array], marks: Mapping[Wire, Values], count: int, deadline: Deadline) -> list[Values]:
    """For each array, whether each entry can depend on each of `count` marks."""
    arrays = [*map(Primitives().read, arrays)]
    wires = cone(arrays)
    last = {source: wire for wire in wires for source in wire.inputs} | {x.wire: None for x in arrays}
    analysis = _Dependence(marks, count)
    for wire in wires:
        deadline.check()
        with np.errstate(all="ignore"):
            analysis.value(wire)
        for source in set(wire.inputs):
            if last[source] is wire:
                del analysis.values[source]
    return [analysis.read(x).needs for x in arrays]


class _Dependence(Interpreter[_Facts]):
    def __init__(self, marks: Mapping[Wire, Values], count: int) -> None:
        super().__init__()
        self.marks, self.count = marks, count

    def read(self, x: Array) -> _Facts:
        places, flat = grid(x), np.zeros((1,) * x.rank, int)
        if isinstance(x.wire.op, ops.Position):
            return self._known((places[0] >= 0 if x.dtype == "bool" else places[0]).astype(float))

        def taken(values: Values) -> Values:
            index = [place if n > 1 else flat for place, n in zip(places, values.shape, strict=False)]
            _allow(np.broadcast_shapes(*(place.shape for place in index)) + values.shape[len(index) :])
            return np.asarray(values[tuple(index)] if index else values.reshape(flat.shape + values.shape))

        return _Facts(*map(taken, self.value(x.wire)))

    def edge(self, wire: Wire) -> _Facts:
        rank = len(wire.shape)
        if 0 in wire.shape or any(0 in x.shape and wire.op != ops.Concat() for x in wire.operands):
            value, needs = self._known(_unknown(rank))
            needs = needs | any(0 not in x.shape for x in wire.operands)
        else:
            value, needs = super().edge(wire)
        value = _compact(np.asarray(value, np.result_type(value, np.float32)), rank)
        if needs.any() and not np.isnan(value).all():
            needs = needs & np.isnan(value)[..., None]
        return _Facts(value, _compact(needs, rank))

    def on_other(self, wire: Wire, op: ops.Op) -> _Facts:
        """Each entry may depend on all that its batch position reads."""
        batch, rank, xs = wire.batch_rank, len(wire.shape), [*map(self.read, wire.operands)]
        needs = self._known(_unknown(batch)).needs
        for x in xs:
            needs = needs | x.needs.any(tuple(range(batch, x.needs.ndim - 1)))
        needs = needs.reshape(*needs.shape[:-1], *(1,) * (rank - batch), self.count)
        return _Facts(op.compute([xs[0].value], batch, ()) if op.extreme else _unknown(rank), needs)

    def on_input(self, wire: Wire, op: ops.Input) -> _Facts:
        marks = _compact(self.marks[wire], len(wire.shape))
        return _Facts(_unknown(marks.ndim), marks[..., None] == np.arange(self.count))

    def on_constant(self, wire: Wire, op: ops.Constant) -> _Facts:
        return self._known(np.array(float(op.value)))

    def on_table(self, wire: Wire, op: ops.Table) -> _Facts:
        return self.on_other(wire, op) if op.data is None or op.data.dtype.kind == "c" else self._known(op.data)

    def on_map(self, wire: Wire, op: ops.Map) -> _Facts:
        xs = [*map(self.read, wire.operands)]
        if op.name != "where":
            needs = functools.reduce(np.logical_or, (x.needs for x in xs))
            return _Facts(_mapped(op.function, [x.value for x in xs]), needs)
        test, (a, b) = xs[0].value, xs[1:]
        needs = xs[0].needs | (a.needs & (test != 0)[..., None]) | (b.needs & (test != 1)[..., None])
        agreed = np.where(a.value == b.value, a.value, math.nan)
        return _Facts(np.where(test == 1, a.value, np.where(test == 0, b.value, agreed)), needs)

    def on_cast(self, wire: Wire, op: ops.Cast) -> _Facts:
        value, needs = self.read(wire.operands[0])
        kept = np.sign(np.abs(value)) if op.dtype == "bool" else np.where(np.isin(value, (0, 1)), value, math.nan)
        return _Facts(kept if op.jumps else value, needs)

    def on_contract(self, wire: Wire, op: ops.Contract) -> _Facts:
        return _contracted(wire, [*map(self.read, wire.operands)])

    def on_concat(self, wire: Wire, op: ops.Concat) -> _Facts:
        values, needs = zip(*map(self.read, wire.operands), strict=True)
        return _Facts(_end_to_end(values, wire, ()), _end_to_end(needs, wire, (self.count,)))

    def on_gather(self, wire: Wire, op: ops.Gather) -> _Facts:
        source, *indices = map(self.read, wire.operands)
        if any(np.isnan(x.value).any() for x in indices):
            return self.on_other(wire, op)
        index = [*np.indices(dims(wire), sparse=True), *(x.value.astype(int) for x in indices)]
        return _Facts(*(part[tuple(i % n for i, n in zip(index, part.shape, strict=False))] for part in source))

    def on_scatter(self, wire: Wire, op: ops.Scatter) -> _Facts:
        base, index, source = map(self.read, wire.operands)
        if np.isnan(index.value).any():
            return self.on_other(wire, op)
        _allow((*dims(wire), self.count))
        needs = np.broadcast_to(base.needs, (*dims(wire), self.count)).copy()
        at = (*np.indices(dims(wire.operands[1]), sparse=True)[:-1], index.value.astype(int) % dims(wire)[-1])
        if not op.add:
            needs[at] = False
        np.logical_or.at(needs, at, source.needs)
        return _Facts(_unknown(len(wire.shape)), needs)

    def _known(self, value: Values) -> _Facts:
        return _Facts(value, np.zeros((1,) * value.ndim + (self.count,), bool))


def _mapped(function: ops.Pointwise, values: list[Values]) -> Values:
    unknown = functools.reduce(np.logical_or, map(np.isnan, values))
    result = np.asarray(function.numpy(*(x.astype(np.float64) for x in values)), np.float64)
    if function.is_positive:
        # An underflow is not a zero.
        unknown = unknown | ((result == 0) & np.isfinite(values[0]))
    result = np.where(unknown, math.nan, result)
    for x in () if function.absorbs is None else values:
        result = np.where(x == function.absorbs, x, result)
    return result


def _contracted(wire: Wire, xs: list[_Facts]) -> _Facts:
    """A term with a factor that is known to be zero adds nothing."""
    shape, batch = dims(wire.operands[0]), wire.batch_rank
    live = [_compact(x.value != 0, len(shape)) for x in xs]

    def total(arrays: Sequence[Values], dtype: type = np.float32) -> Values:
        """The sum of the products, over the target axes that some array varies along."""
        sizes = [max(x.shape[k] for x in arrays if k < x.ndim) for k in range(max(x.ndim for x in arrays))]
        kept = [k for k in range(len(sizes)) if not batch <= k < len(shape)]
        _allow([sizes[k] for k in kept])
        terms: list[Any] = []
        for x in arrays:
            terms += [x.squeeze().astype(dtype), [k for k, n in enumerate(x.shape) if n > 1]]
        result = np.einsum(*terms, [k for k in kept if sizes[k] > 1], optimize=math.prod(sizes) > 4096)
        return np.reshape(result, [sizes[k] for k in kept])

    needs = xs[0].needs[(slice(1),) * batch + (0,) * (len(shape) - batch)] & False
    for x in xs:
        needs = needs | (total([x.needs, *live]) > 0) if x.needs.any() else needs
    terms = total(live, np.float64)
    if any(np.isnan(x.value).all() for x in xs):
        return _Facts(np.where(terms == 0, 0, math.nan), needs)
    known = [mask & ~np.isnan(x.value) for mask, x in zip(live, xs, strict=True)]
    # With a flat array of ones among the factors, both counts run over every term.
    ones = np.ones((1,) * batch + shape[batch:], bool)
    settled = total([ones, *live], np.float64) == total([ones, *known], np.float64)
    value = total([ones, *(np.where(np.isnan(x.value), 0, x.value) for x in xs)], np.float64)
    return _Facts(np.where(settled, value, math.nan), needs)


def _end_to_end(parts: Sequence[Values], wire: Wire, extra: tuple[int, ...]) -> Values:
    lead = np.broadcast_shapes(*(x.shape[: wire.batch_rank] for x in parts))
    _allow((*lead, dims(wire)[-1], *extra))
    spread = (np.broadcast_to(x, (*lead, dims(y)[-1], *extra)) for x, y in zip(parts, wire.operands, strict=True))
    return np.concatenate(list(spread), wire.batch_rank)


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
