"""The reference meaning of every primitive, in numpy. All floats are computed in float64."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from hypergraph import ops
from hypergraph.definitions import unfold
from hypergraph.dtypes import LOWEST, is_float
from hypergraph.errors import AxisError, RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.index import Shape, Symbol, axis, compute, interval, linear_in, symbols_of, terms_of
from hypergraph.pointwise import POINTWISE
from hypergraph.wire import Array, Wire, walk

Values: TypeAlias = np.ndarray[Any, Any]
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


class Evaluator:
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
        self.values = {w: np.asarray(value, numpy_dtype(w.dtype)) for w, value in known.items()}
        self.sizes, self.seed, self.call = dict(sizes or {}), seed, call
        self._outer: tuple[Evaluator, frozenset[Symbol]] | None = None
        for wire, value in self.values.items():
            for extent, actual in zip(wire.shape, value.shape, strict=False):
                unknown = [s for s in symbols_of(extent) if s not in self.sizes]
                if len(unknown) == 1 and (line := linear_in(extent, unknown[0])):
                    self.sizes[unknown[0]] = (actual - compute(line[1], self.sizes)) // compute(line[0], self.sizes)
        for wire, value in self.values.items():
            if value.shape != self.shape(wire.shape):
                raise AxisError(f"{wire.op.label} should have shape {list(wire.shape)}, not {list(value.shape)}")

    def shape(self, shape: Shape) -> tuple[int, ...]:
        try:
            return tuple(compute(n, self.sizes) for n in shape)
        except KeyError as error:
            raise AxisError(f"the size {error.args[0]} has no value") from None

    def read(self, x: Array) -> Values:
        return np.broadcast_to(self._compact(x), self.shape(x.shape))

    def value(self, root: Wire) -> Values:
        if root not in self.values:
            for wire in walk([root], lambda w: w in self.values or isinstance(w.op, ops.Scan) or self._is_outer(w)):
                if wire in self.values or isinstance(wire.op, ops.Position):
                    continue
                if self._outer and self._is_outer(wire):
                    self.values[wire] = self._outer[0].value(wire)
                    continue
                with np.errstate(all="ignore"):
                    result = np.asarray(self._compute(wire), numpy_dtype(wire.dtype))
                self.values[wire] = np.broadcast_to(result, self.shape(wire.shape))
        return self.values[root]

    def _is_outer(self, wire: Wire) -> bool:
        return self._outer is not None and wire.free.isdisjoint(self._outer[1])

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

    def _compute(self, wire: Wire) -> Any:
        op, degree, operands = wire.op, wire.degree, wire.operands
        match op:
            case ops.Constant(value=value):
                return float(value) if is_float(wire.dtype) or not hasattr(value, "numerator") else value.numerator
            case ops.Table(data=data) if data is not None:
                return data
            case ops.Draw():
                return self._draw(op)
            case ops.Map(name=name):
                return POINTWISE[name].numpy(*map(self._compact, operands))
            case ops.Cast(dtype=dtype) if dtype in LOWEST or not is_float(dtype):
                return self._compact(operands[0]).astype(numpy_dtype(dtype))
            case ops.Contract():
                return self._contract(wire)
            case ops.Reduce(name=name):
                return getattr(np, name)(self.read(operands[0]), axis=tuple(range(degree, operands[0].rank)))
            case ops.Concat():
                return np.concatenate([self.read(x) for x in operands], -1)
            case ops.Gather():
                source, *indices = map(self.read, operands)
                _check_indices(indices, source.shape[degree:])
                return source[(*np.indices(source.shape[:degree], sparse=True), *indices)]
            case ops.Scatter(add=add):
                base, index, source = map(self.read, operands)
                _check_indices([index], base.shape[-1:])
                base, at = base.copy(), (*np.indices(index.shape, sparse=True)[:-1], index)
                if add:
                    np.add.at(base, at, source)
                else:
                    base[at] = source
                return base
            case ops.TopK():
                x = self.read(operands[0])
                order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1]
                return order[..., : self.shape(wire.shape)[-1]]
            case ops.Defined():
                return self.read(unfold(wire))
            case ops.Scan():
                return self._scan(wire, op)
            case ops.Opaque() | ops.Cast() if self.call:
                return self.call(wire, [self.read(x) for x in operands])
        raise RewriteError(f"the reference evaluator has no value for {op.label}")

    def _contract(self, wire: Wire) -> Values:
        shape = self.shape(wire.operands[0].shape)
        terms: list[Any] = []
        for x in map(self._compact, wire.operands):
            used = [k for k, n in enumerate(x.shape) if n != 1]
            terms += [x.reshape([x.shape[k] for k in used]), used]
        seen = {k for used in terms[1::2] for k in used}
        kept = [k for k in range(wire.degree) if k in seen]
        repeats = math.prod(n for k, n in enumerate(shape) if k >= wire.degree and k not in seen)
        terms.append(kept)
        result: Values = np.einsum(*terms, optimize=len(shape) > wire.degree and math.prod(shape) > 4096) * repeats
        return np.reshape(result, [n if k in seen else 1 for k, n in enumerate(shape[: wire.degree])])

    def _draw(self, op: ops.Draw) -> Values:
        generator, shape = np.random.default_rng([self.seed, op.serial]), self.shape(op.type.shape)
        if op.name == "normal":
            return generator.standard_normal(shape)
        return (
            generator.random(shape) < float(dict(op.params)["p"]) if op.name == "bernoulli" else generator.random(shape)
        )

    def _scan(self, wire: Wire, op: ops.Scan) -> Values:
        count, stop = op.carries, min(self.shape(op.highs))
        slots = [Wire(ops.Carry(x.type, op.start, k)) for k, x in enumerate(wire.operands[:count])]
        state = [self.read(x) for x in wire.operands[:count]]
        joined = [wire.sibling(port) for port in range(count, wire.ports)]
        parts = [[np.zeros((0, *self.shape(w.shape[1:])), numpy_dtype(w.dtype))] for w in joined]
        for start in range(max(self.shape(op.lows)), stop, op.step):
            own = {op.start: start, **dict.fromkeys(symbols_of(op.length), min(op.step, stop - start))}
            body = copy.copy(self)
            body.values, body.sizes = dict(zip(slots, state, strict=True)), self.sizes | own
            body._outer = (self, frozenset(own))
            results = [body.read(x) for x in wire.operands[count:]]
            state = results[:count]
            for part, value in zip(parts, results[count:], strict=True):
                part.append(value)
        for port, value in enumerate([*state, *map(np.concatenate, parts)]):
            self.values[wire.sibling(port)] = value
        return self.values[wire]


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


def numpy_dtype(dtype: str) -> str:
    return "float64" if is_float(dtype) else "complex128" if "complex" in dtype else dtype


def _check_indices(indices: Sequence[Values], extents: Sequence[int]) -> None:
    for index, extent in zip(indices, extents, strict=True):
        if index.size and not 0 <= index.min() <= index.max() < extent:
            raise AxisError(f"indices from {index.min()} to {index.max()} do not fit an axis of size {extent}")
