"""An expression of a tile program as loop-free edges, which are then spelt as those outside loops are."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hypergraph import build, ops
from hypergraph.exact import reciprocal
from hypergraph.index import Ix, Shape, positions, substitute
from hypergraph.wire import Array, Wire
from rewrite.lowering.kernels import tiles
from rewrite.lowering.kernels.tiles import Axes, Buffer, Expression, Tile
from rewrite.lowering.positional import Predicate

_REDUCERS = {"maximum": "max", "or": "max", "minimum": "min", "and": "min", "mul": "prod"}


@dataclass(frozen=True)
class Domain:
    """The arrays that have a dimension for each of some axes. `values` has what each tile and buffer now holds."""

    axes: Axes
    values: Mapping[Tile | Buffer, Array]

    @property
    def shape(self) -> Shape:
        return tuple(map(tiles.extent, self.axes))

    def array(self, x: Expression) -> Array:
        return _SPELLINGS[type(x)](self, x)

    def index(self, x: Ix) -> Ix:
        """An index in terms of the arrays' positions."""
        return substitute(x, dict(zip(self.axes, positions(self.shape), strict=True)))

    def at(self, x: Array, index: Shape) -> Array:
        return x.reindex(self.shape, tuple(map(self.index, index)))

    def mask(self, predicate: Predicate | Ix) -> Array:
        if not isinstance(predicate, Predicate):
            return build.holds(self.shape, self.index(predicate))
        parts = [self.mask(part) for part in predicate.parts]
        return _edge(ops.Map(predicate.joint), *parts) if parts[1:] else parts[0]


def _edge(op: ops.Op, *operands: Array, targets: int = 0) -> Array:
    """Unlike `build`, this keeps the axes as the program has them."""
    return Wire(op, operands, operands[0].rank - targets).array


def _reciprocal(x: Array) -> Array:
    """A factor that is spelt as a division."""
    if (inverse := reciprocal(build.value_of(x))) is None:
        return _edge(ops.Map("recip"), x)
    return Array(Wire(ops.Divisor(ops.Type((), x.dtype), inverse)), (), x.shape)


def _call(domain: Domain, x: tiles.Call) -> Array:
    operands = [domain.array(operand) for operand in x.operands]
    match x.function:
        case "cast":
            return _edge(ops.Cast(x.dtype), *operands)
        case "mul":
            return _edge(ops.Contract(), *operands)
        case "neg":
            return _edge(ops.Contract(), build.constant(-1, x.dtype, domain.shape), *operands)
        case "div":
            return _edge(ops.Contract(), operands[0], _reciprocal(operands[1]))
        case "weight":
            return _edge(ops.Map("exp"), *operands)
    return _edge(ops.Map(x.function), *operands)


def _factors(x: Expression) -> Sequence[Expression]:
    if isinstance(x, tiles.Call) and x.function == "mul":
        return [factor for operand in x.operands for factor in _factors(operand)]
    return [x]


def _reduction(domain: Domain, x: tiles.Reduction) -> Array:
    wider = Domain(domain.axes + x.axes, domain.values)
    if x.function == "add":
        factors = [wider.array(factor) for operand in x.operands for factor in _factors(operand)]
        return _edge(ops.Contract(), *factors, targets=len(x.axes))
    return _edge(ops.Reduce(_REDUCERS[x.function]), wider.array(x.operands[0]), targets=len(x.axes))


def _library(domain: Domain, x: tiles.Library) -> Array:
    operands = []
    for operand, point in zip(x.operands, x.points, strict=True):
        own = Domain(tiles.axes_at(point), domain.values)
        operands.append(own.array(operand).reshape(tiles.shape_at(point)))
    return domain.at(Wire(x.op, operands, x.batch_rank, x.port).array, x.index)


_SPELLINGS: dict[type[Expression], Callable[[Domain, Any], Array]] = {
    tiles.Literal: lambda domain, x: build.constant(x.value, x.dtype, domain.shape),
    tiles.Position: lambda domain, x: build.position(domain.shape, domain.index(x.value)),
    tiles.Mask: lambda domain, x: domain.mask(x.predicate),
    tiles.Read: lambda domain, x: domain.at(domain.values[x.source], x.index),
    tiles.Call: _call,
    tiles.Reduction: _reduction,
    tiles.Product: _reduction,
    tiles.Library: _library,
}
