"""The domain of values: the reference meaning of a graph, in numpy. All floats are computed in float64."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from hypergraph import ops
from hypergraph.dtypes import numpy_dtype as numpy_dtype
from hypergraph.errors import AxisError, RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.index import Shape, Symbol, axis, compute, interval, sizes_in, terms_of
from hypergraph.ops import Values as Values
from hypergraph.passes.interpret import Interpreter
from hypergraph.wire import Array, Wire

Call: TypeAlias = Callable[[Wire, list[Values]], Values]


def evaluate(
    graph: Hypergraph, args: Sequence[Any], weights: Mapping[str, Any] | None = None, *, seed: int = 0
) -> list[Values]:
    """The outputs of a graph. Symbolic sizes are read off the arguments and weights."""
    if len(args) != len(graph.inputs):
        raise AxisError(f"the graph takes {len(graph.inputs)} arguments, but was given {len(args)}")
    if missing := sorted(graph.weights.keys() - (weights or {}).keys()):
        raise RewriteError(f"no value was given for the weights {', '.join(missing)}")
    leaves = dict(zip(graph.inputs, args, strict=True)) | {w: (weights or {})[k] for k, w in graph.weights.items()}
    evaluator = Evaluator(leaves, seed=seed)
    return [np.array(evaluator.read(x)) for x in graph.outputs]


class Evaluator(Interpreter[Values]):
    """Computes wires on demand and remembers them.

    `known` gives the leaves, and may give any other wire. `call` computes what numpy cannot: opaque calls
    and casts to narrow floats.
    """

    def __init__(
        self,
        known: Mapping[Wire, Any],
        sizes: Mapping[Symbol, int] | None = None,
        *,
        seed: int = 0,
        call: Call | None = None,
    ) -> None:
        super().__init__({w: np.asarray(value, numpy_dtype(w.dtype)) for w, value in known.items()}, sizes)
        self.seed, self.call = seed, call
        self.sizes = sizes_in(((wire.shape, value.shape) for wire, value in self.values.items()), self.sizes)
        for wire, value in self.values.items():
            if value.shape != self.shape(wire.shape):
                raise AxisError(f"{wire.op.label} should have shape {list(wire.shape)}, not {list(value.shape)}")

    def read(self, x: Array) -> Values:
        return np.broadcast_to(self._compact(x), self.shape(x.shape))

    def edge(self, wire: Wire) -> Values:
        with np.errstate(all="ignore"):
            result = np.asarray(self._compute(wire), numpy_dtype(wire.dtype))
        return np.broadcast_to(result, self.shape(wire.shape))

    def _compute(self, wire: Wire) -> Any:
        """The value before it is broadcast, which is where a subclass may disturb it."""
        return super().edge(wire)

    def on_other(self, wire: Wire, op: ops.Op) -> Any:
        return op.compute([self.read(x) for x in wire.operands], wire.batch_rank, self.shape(wire.shape))

    def on_map(self, wire: Wire, op: ops.Op) -> Any:
        return op.compute([self._compact(x) for x in wire.operands], wire.batch_rank, self.shape(wire.shape))

    def on_cast(self, wire: Wire, op: ops.Cast) -> Any:
        return self.on_opaque(wire, op) if op.quantises else self.on_map(wire, op)

    def on_opaque(self, wire: Wire, op: ops.Op) -> Any:
        return self.call(wire, [self.read(x) for x in wire.operands]) if self.call else self.on_other(wire, op)

    def on_draw(self, wire: Wire, op: ops.Draw) -> Any:
        return op.sample(self.seed, self.shape(wire.shape))

    def on_position(self, wire: Wire, op: ops.Position) -> Any:
        """It is endless, so `read` computes its entries."""
        return 0

    def join(self, wire: Wire, parts: Sequence[Values]) -> Values:
        return np.concatenate([np.zeros((0, *self.shape(wire.shape[1:])), numpy_dtype(wire.dtype)), *parts])

    def _compact(self, x: Array) -> Values:
        """The entries of `x`, with size one along the axes that it ignores."""
        shape = self.shape(x.shape)
        if 0 in shape:
            return np.zeros(shape, numpy_dtype(x.dtype))
        if x.wire.shape and not isinstance(x.wire.op, ops.Position):
            if x.is_whole:
                return self.value(x.wire)
            if (view := self._strided(x, shape)) is not None:
                return view
        grids = {
            axis(k, n): grid for k, (n, grid) in enumerate(zip(x.shape, np.indices(shape, sparse=True), strict=True))
        }
        index = tuple(np.asarray(compute(part, {**self.sizes, **grids})) for part in x.index)
        if isinstance(x.wire.op, ops.Position):
            result = index[0] >= 0 if x.dtype == "bool" else index[0]
        else:
            result = self.value(x.wire) if x.is_whole else self.value(x.wire)[index]
        return np.reshape(result, np.shape(result) or (1,) * x.rank)

    def _strided(self, x: Array, shape: tuple[int, ...]) -> Values | None:
        """The entries of `x` with no copy, if its reindexing is affine and in range."""
        if x.free or (affine := _affine(x.index, x.shape, x.wire.shape)) is None:
            return None
        start, slopes = affine
        value = self.value(x.wire)
        strides = [sum(a * b for a, b in zip(slope, value.strides, strict=True)) for slope in slopes]
        compact = [n if any(slope) else 1 for n, slope in zip(shape, slopes, strict=True)]
        corner = value[tuple(slice(k, k + 1) for k in start)]
        return np.lib.stride_tricks.as_strided(corner, compact, strides, writeable=False)


@lru_cache(1 << 12)
def _affine(index: Shape, shape: Shape, source: Shape) -> tuple[list[int], list[list[int]]] | None:
    """Where a reindexing of fixed sizes starts, and how far it moves for a step along each axis."""
    axes = [(axis(k, n),) for k, n in enumerate(shape)]
    tables = [dict(terms_of(part)) for part in index]
    if any(table.keys() - {(), *axes} for table in tables):
        return None
    if not all(
        interval(part)[0] >= 0 and interval(n - 1 - part)[0] >= 0 for part, n in zip(index, source, strict=True)
    ):
        return None
    return [table.get((), 0) for table in tables], [[table.get(k, 0) for table in tables] for k in axes]
