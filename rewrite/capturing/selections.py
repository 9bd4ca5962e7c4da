"""`x[mask]` and `nonzero`, whose lengths depend on the data, turned into arrays of fixed size.

While the program is read, the number of selected entries is a size symbol like any other. Afterwards each axis of
that size is widened to the whole mask, and the entries that were not selected are left out wherever it is reduced.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import reapply
from hypergraph.dtypes import is_float
from hypergraph.graph import Hypergraph
from hypergraph.index import Ix, Symbol, axis, exact_quotient, linear_in, positions, product, substitute, symbol
from hypergraph.ops import Type
from hypergraph.wire import Array, Wire, free_in
from rewrite.capturing.positional import convert
from rewrite.capturing.sizes import SizeError

_NAME = "selected"


def selected(mask: Array) -> Array:
    """The row-major positions at which a mask holds."""
    flat = mask.reshape([product(mask.shape)])
    count = symbol(f"{_NAME} {b.materialise(flat).digest.hex()}", "size", (0,), ())
    return Wire(ops.Opaque(_NAME, "", (Type((count.ix,), "int64"),)), [flat]).array


def is_open(x: Array) -> bool:
    """Whether `x` is a result of `selected`."""
    return isinstance(x.wire.op, ops.Opaque) and x.wire.op.name == _NAME


def widen_selections(graph: Hypergraph, selections: Sequence[Array]) -> Hypergraph:
    """`selections` are all that `selected` gave, in order. A wire may have the size of one without reading it."""
    if not selections:
        return graph
    widening = _Widening(x.shape[0] for x in selections)
    for x in graph.results:
        if widening.counts_in(x.shape):
            raise _refusal(f"the result of {graph.origin(x.wire)} has a size that depends on the values in a tensor")
        widening.require_rows(x, str(graph.origin(x.wire)))
    activations = {
        path: xs
        for path, xs in graph.activations.items()
        if not any(widening.counts_in((*x.shape, *x.index, *x.wire.shape)) for x in xs)
    }
    wide = dataclasses.replace(graph, outputs=(*selections, *graph.outputs), activations=activations)
    wide = wide.rebuild(lambda wire, operands: widening.edge(wire, operands, str(graph.origin(wire))))
    wide = dataclasses.replace(wide, outputs=wide.outputs[len(selections) :])
    return wide.with_results([widening.array(x) for x in wide.results])


def _refusal(problem: str) -> SizeError:
    return SizeError(f"cannot capture the model: {problem}. Keep sizes fixed: use torch.where(mask, x, 0) for x[mask].")


def _summed(source: Array, index: Array, extent: Ix) -> Array | None:
    """What a scatter adds to each of `extent` places, if its index is a row or a column of a flattened mask."""
    *lead, count = source.shape
    others, place = exact_quotient(count, extent), positions(index.shape)[-1]
    if others and b.expression_of(index) == place % extent:
        return b.reduce("sum", source.reshape((*lead, others, extent)), [-2])
    if others and b.expression_of(index) == place // others:
        return b.reduce("sum", source.reshape((*lead, extent, others)), [-1])
    return None


class _Widening:
    def __init__(self, counts: Iterable[Ix]) -> None:
        self.symbols = free_in(tuple(counts))
        self.masks: dict[Ix, Array] = {}

    def counts_in(self, expressions: Iterable[Ix]) -> frozenset[Symbol]:
        return free_in(tuple(expressions)) & self.symbols

    def require_rows(self, x: Array, origin: str) -> None:
        """The selected entries must be read in step, never by number, as their numbers are about to change."""
        rows = {axis(k, n).ix: n for k, n in enumerate(x.shape) if self.counts_in([n])}
        moving = {s for row in rows for s in row.symbols}
        fits = all(any(n == s.ix for s in self.symbols) for n in rows.values())
        for part, extent in zip(x.index, x.wire.shape, strict=True):
            if self.counts_in([extent]):
                fits &= rows.get(part) == extent  # type: ignore[arg-type]
            elif not isinstance(part, int):
                counted = self.counts_in([part])
                is_count = x.wire is b.POSITION and len(counted) == 1 and linear_in(part, *counted) is not None
                fits &= part.symbols.isdisjoint(moving) and (not counted or is_count)
        if not fits:
            raise _refusal(f"{origin} depends on the order or the number of the entries that a mask selects")

    def array(self, x: Array) -> Array:
        shape = tuple(self.masks[n].shape[0] if n in self.masks else n for n in x.shape)
        moved = {axis(k, n): p for k, (n, p) in enumerate(zip(x.shape, positions(shape), strict=True))}
        index = tuple(substitute(part, moved) for part in x.index)
        for count in self.counts_in(index):
            slope, rest = linear_in(index[0], count) or (0, 0)
            total = b.reduce("sum", convert(self.masks[count.ix], "int64"), [0]).expand(shape)
            total = total if slope == 1 else b.mul(total, b.position(shape, slope))
            return total if rest == 0 else b.add(total, b.position(shape, rest))
        return Array(x.wire, index, shape)

    def filled(self, x: Array, like: Array, axes: Sequence[int], value: float) -> Array:
        """`x`, with `value` wherever one of these axes of `like` is not selected."""
        for k in axes:
            if like.shape[k] in self.masks:
                x = b.where(self.masks[like.shape[k]].reindex(x.shape, [positions(x.shape)[k]]), x, value)
        return x

    def edge(self, wire: Wire, operands: list[Array], origin: str) -> Array | None:
        if wire.free.isdisjoint(self.symbols):
            return None
        for x in wire.operands:
            self.require_rows(x, origin)
        op, old, new = wire.op, wire.operands, [self.array(x) for x in operands]
        batch = range(wire.batch_rank)
        if is_open(wire.array) and not self.counts_in(old[0].shape):
            self.masks[wire.shape[0]] = new[0]
            return b.arange(new[0].shape[0])
        if isinstance(op, ops.Map):
            # An entry that was not selected could turn into NaN, which would reach the gradients.
            by_a_number = op.name in ("floordiv", "mod") and bool(b.value_of(new[1]))
            partial = op.function.partial and not by_a_number
            guarded = [self.filled(x, old[0], batch, 1) if partial and b.value_of(x) is None else x for x in new]
            return b.pointwise(op.name, *guarded)
        if isinstance(op, ops.Contract):
            targets = range(wire.batch_rank, old[0].rank)
            kept = [self.filled(x, old[0], [k for k in targets if x is new[0] or x.uses(k)], 0) for x in new]
            return b.contract(kept, len(targets)) if targets else b.mul(*kept)
        if isinstance(op, ops.Reduce) and (is_float(wire.dtype) or wire.dtype == "bool"):
            ends = (0, 1) if wire.dtype == "bool" else (-math.inf, math.inf)
            neutral = {"max": ends[0], "min": ends[1], "prod": 1}[op.name]
            return reapply(wire, [self.filled(new[0], old[0], range(wire.batch_rank, old[0].rank), neutral)])
        if isinstance(op, ops.Gather) and not self.counts_in(old[0].shape[wire.batch_rank :]):
            valid = [x if b.expression_of(x) is not None else self.filled(x, old[1], batch, 0) for x in new[1:]]
            result = b.gather(new[0], valid)
            return self.filled(result, old[1], batch, 0) if is_float(wire.dtype) else result
        if isinstance(op, ops.Scatter) and not self.counts_in(old[0].shape) and old[1].shape[-1] in self.masks:
            return self._scatter(op, old[1], *new)
        if self.counts_in([*wire.shape[wire.batch_rank :], *(n for x in old for n in x.shape[wire.batch_rank :])]):
            raise _refusal(f"{origin} works along an axis whose size depends on the values in a tensor")
        return reapply(wire, new)

    def _scatter(self, op: ops.Scatter, like: Array, base: Array, index: Array, source: Array) -> Array:
        last, mask = index.rank - 1, self.masks[like.shape[-1]]
        if base.shape == source.shape and b.expression_of(index) == positions(index.shape)[last]:
            return b.where(mask, b.add(base, source) if op.add else source, base)
        if op.add and (total := _summed(self.filled(source, like, [last], 0), index, base.shape[last])):
            return total if b.value_of(base) == 0 else b.add(base, total)
        if op.add:
            index = index if b.expression_of(index) is not None else self.filled(index, like, [last], 0)
            return b.scatter(base, index, self.filled(source, like, [last], 0), last, add=True)
        # The entries that were not selected go to a spare place.
        spare = b.where(mask, index, b.constant(base.shape[last], "int64"))
        return b.scatter(b.pad(base, last, 0, 1), spare, source, last).narrow(last, 0, base.shape[last])
