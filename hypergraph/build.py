"""Array functions in the style of numpy that make wires. Operands broadcast, but datatypes must match."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from typing import TypeAlias

from hypergraph import ops
from hypergraph.broadcast import apply
from hypergraph.dtypes import is_float, is_integer
from hypergraph.errors import AxisError
from hypergraph.exact import Exact, Irrational, reciprocal, snap
from hypergraph.index import Index, Ix, Shape, interval, nonnegative, positions, product, symbols_of
from hypergraph.ops import Type
from hypergraph.ops.formula import OPERANDS, Formula
from hypergraph.wire import Array, Wire

Operand: TypeAlias = Array | Index | int | float | Fraction | Irrational
"""A number takes the datatype of the arrays beside it."""

POSITION = Wire(ops.Position(Type((1,), "int64")))
HOLDS = Wire(ops.Position(Type((1,), "bool")))


def argument(number: int, shape: Sequence[Ix], dtype: str = "float32") -> Array:
    return Wire(ops.Input(Type(tuple(shape), dtype), str(number))).array


def weight(name: str, shape: Sequence[Ix], dtype: str = "float32") -> Array:
    return Wire(ops.Weight(Type(tuple(shape), dtype), name)).array


def constant(value: Exact | Ix, dtype: str, shape: Sequence[Ix] = ()) -> Array:
    """One number throughout. A float is snapped to an exact value."""
    if isinstance(value, Index):
        return cast(position(shape, value), dtype)
    exact = Fraction(value) if isinstance(value, int) else snap(value) if isinstance(value, float) else value
    if not is_float(dtype) and not (isinstance(exact, Fraction) and exact.denominator == 1):
        raise AxisError(f"{value} is not a value of {dtype}")
    return Array(Wire(ops.Constant(Type((), dtype), exact)), (), tuple(shape))


def position(shape: Sequence[Ix], value: Ix) -> Array:
    """The int64 array that holds an expression in `positions(shape)`."""
    return constant(value, "int64", shape) if isinstance(value, int) else Array(POSITION, (value,), tuple(shape))


def arange(length: Ix) -> Array:
    return position((length,), positions((length,))[0])


def holds(shape: Sequence[Ix], value: Ix) -> Array:
    """The mask of where an expression in `positions(shape)` is not negative."""
    if (always := nonnegative(value)) or nonnegative(-1 - value):
        return constant(int(always), "bool", shape)
    return Array(HOLDS, (value,), tuple(shape))


def value_of(x: Array) -> Exact | None:
    """The number that fills `x`, if it is a constant."""
    return x.wire.op.value if isinstance(x.wire.op, ops.Constant) else None


def expression_of(x: Array) -> Ix | None:
    """The expression in `positions(x.shape)` that an int64 array holds, if it is one."""
    value = value_of(x)
    if isinstance(value, Fraction) and x.dtype == "int64":
        return value.numerator
    return x.index[0] if x.wire is POSITION else None


def broadcast(*operands: Operand) -> list[Array]:
    arrays = [x for x in operands if isinstance(x, Array)]
    rank = max(x.rank for x in arrays)
    columns = zip(*((1,) * (rank - x.rank) + x.shape for x in arrays), strict=True)
    shape = tuple(next((n for n in column if n != 1), 1) for column in columns)
    return [x.expand(shape) if isinstance(x, Array) else constant(x, arrays[-1].dtype, shape) for x in operands]


def pointwise(name: str, *operands: Operand) -> Array:
    """A function from `POINTWISE`. Arithmetic and logic on positions fold into index expressions."""
    xs = broadcast(*operands)
    return _fold(name, xs) or apply(ops.Map(name), xs, xs[0].rank)


def add(*operands: Operand) -> Array:
    return pointwise("add", *operands) if len(operands) > 1 else broadcast(*operands)[0]


def mul(*operands: Operand) -> Array:
    xs = broadcast(*operands)
    return _fold("mul", xs) or contract(xs, 0)


def neg(x: Array) -> Array:
    value = value_of(x)
    return constant(-value, x.dtype, x.shape) if isinstance(value, Fraction | float) else mul(-1, x)


def sub(a: Operand, b: Operand) -> Array:
    a, b = broadcast(a, b)
    return add(a, neg(b))


def div(a: Operand, b: Operand) -> Array:
    """Division by a constant becomes a product with its reciprocal."""
    a, b = broadcast(a, b)
    return mul(a, reciprocal(value_of(b)) or pointwise("recip", b))


def divide(a: Operand, b: Operand) -> Array:
    """As `div`, but generated code still divides wherever a product with the reciprocal would round otherwise."""
    a, b = broadcast(a, b)
    inverse = reciprocal(value_of(b))
    if inverse is None or abs(math.frexp(float(inverse))[0]) == 0.5:
        return div(a, b)
    return mul(a, Array(Wire(ops.Divisor(Type((), a.dtype), inverse)), (), a.shape))


def computed(formula: Formula, variables: Mapping[Formula, Array]) -> Array:
    """A formula from an operator's record, as wires. Its numbers take the datatype of the last variable."""
    like = list(variables.values())[-1]
    return formula.compute(
        variables,
        lambda number: constant(number, like.dtype, like.shape),
        lambda name, *operands: mul(*operands) if name == "mul" else pointwise(name, *operands),
    )


def in_simpler_functions(wire: Wire) -> Array | None:
    """A map of floats as other functions, for a kernel whose language lacks it."""
    function = ops.POINTWISE[wire.op.label]
    formula = function.recipe or function.definition
    if formula is None or not is_float(wire.dtype):
        return None
    return computed(formula, dict(zip(OPERANDS, wire.operands, strict=False)))


def where(condition: Array, a: Operand, b: Operand) -> Array:
    return pointwise("where", condition, *broadcast(a, b))


def cast(x: Array, dtype: str) -> Array:
    value = value_of(x)
    if x.dtype == dtype:
        return x
    if value is not None and (value in (0, 1) or (dtype in ("float32", "float64", "int64") and _is_small(value))):
        return constant(value, dtype, x.shape)
    return apply(ops.Cast(dtype), [x], x.rank)


def materialise(x: Array) -> Wire:
    """A wire that holds `x`: its own, or a "copy" edge."""
    return x.wire if x.is_whole else Wire(ops.Map("copy"), [x], x.rank)


def through_copy(wire: Wire) -> Array:
    """The inverse of `materialise`."""
    return wire.operands[0] if wire.op == ops.Map("copy") else wire.array


def contract(operands: Sequence[Array], targets: int) -> Array:
    """The product of arrays of one shape, summed over the last `targets` axes."""
    first, batch_rank = operands[0], operands[0].rank - targets
    if len(operands) == 1 and all(n == 1 for n in first.shape[batch_rank:]):
        return first.reshape(first.shape[:batch_rank])
    return apply(ops.Contract(), operands, batch_rank)


def einsum(operands: Sequence[tuple[Array, Sequence[Hashable]]], output: Sequence[Hashable]) -> Array:
    """Each operand comes with a label for each axis. Labels missing from `output` are summed."""
    sizes: dict[Hashable, Ix] = {}
    for x, labels in operands:
        for label, extent in zip(labels, x.shape, strict=True):
            if sizes.setdefault(label, extent) == 1:
                sizes[label] = extent
            elif extent not in (1, sizes[label]):
                raise AxisError(f"axis {label!r} has size {sizes[label]} in one operand and {extent} in another")
    order = [*output, *(label for label in sizes if label not in output)]
    shape = tuple(sizes[label] for label in order)
    at = dict(zip(order, positions(shape), strict=True))
    spread = [
        x.reindex(shape, [0 if n == 1 else at[label] for label, n in zip(labels, x.shape, strict=True)])
        for x, labels in operands
    ]
    return contract(spread, len(order) - len(output))


def matmul(a: Array, b: Array) -> Array:
    """Over the last two axes, broadcast over the others."""
    if a.shape[-1] != b.shape[-2]:
        raise AxisError(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    return contract(broadcast(a.insert(-2), b.move(-1, -2).insert(-3)), 1)


def to_back(x: Array, axes: Sequence[int]) -> Array:
    axes = [k % x.rank for k in axes]
    return x.permute([*(k for k in range(x.rank) if k not in axes), *axes])


def reduce(name: str, x: Array, axes: Sequence[int], keep: bool = False) -> Array:
    """The "sum", "mean", "max", "min" or "prod" over some axes, which stay with size one if `keep`."""
    if not axes:
        return x
    moved = to_back(x, axes)
    if name in ("sum", "mean"):
        result = contract([moved], len(axes))
        result = div(result, product(x.shape[k] for k in axes)) if name == "mean" else result
    else:
        result = apply(ops.Reduce(name), [moved], x.rank - len(axes))
    for k in sorted(k % x.rank for k in axes) if keep else ():
        result = result.insert(k)
    return result


def concat(parts: Sequence[Array], number: int) -> Array:
    moved = [x.move(number, -1) for x in parts if x.shape[number] != 0]
    if len(moved) <= 1:
        return moved[0].move(-1, number) if moved else parts[0]
    return apply(ops.Concat(), moved, moved[0].rank - 1).move(-1, number)


def pad(x: Array, number: int, before: Ix, after: Ix, value: Exact | int = 0) -> Array:
    k = number % x.rank
    ends = [constant(value, x.dtype, (*x.shape[:k], n, *x.shape[k + 1 :])) for n in (before, after)]
    return concat([ends[0], x, ends[1]], k)


def gather(source: Array, indices: Sequence[Array]) -> Array:
    """`out[p] = source[p, indices[0][p], ...]`. The leading axes of `source` broadcast with the indices."""
    targets = source.shape[source.rank - len(indices) :]
    lead = constant(0, "int64", source.shape[: source.rank - len(indices)])
    lead, *indices = broadcast(lead, *indices)
    source = source.expand(lead.shape + targets)
    known = [e for x in indices if (e := expression_of(x)) is not None]
    inside = (nonnegative(e) and nonnegative(n - 1 - e) for e, n in zip(known, targets, strict=True))
    if len(known) == len(indices) and all(inside):
        return source.reindex(lead.shape, (*positions(lead.shape), *known))
    return apply(ops.Gather(), [source, *indices], lead.rank)


def take_along(source: Array, index: Array, number: int) -> Array:
    """As `torch.gather`, for arrays that agree or broadcast on the other axes."""
    k = number % source.rank
    return gather(source.move(k, -1).insert(k), [index])


def scatter(base: Array, index: Array, source: Array, number: int, add: bool = False) -> Array:
    """As `torch.scatter`, for arrays that agree on the other axes."""
    moved = [x.move(number, -1) for x in (base, index, source)]
    return apply(ops.Scatter(add), moved, base.rank - 1).move(-1, number)


def top_positions(x: Array, k: Ix, number: int, stable: bool = False, nan_last: bool = False) -> Array:
    """Where the `k` largest entries along an axis are. `take_along` gives their values."""
    return apply(ops.TopK(k, stable, nan_last), [x.move(number, -1)], x.rank - 1).move(-1, number)


def carry(loop: ops.Scan, slot: int, like: Array) -> Array:
    return Wire(ops.Carry(like.type, loop.start, slot)).array


def scan(loop: ops.Scan, first: Sequence[Array], following: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
    """The last values of the carries, then the joined per-step outputs."""
    wire = Wire(loop, [*first, *following, *outputs])
    return [wire.sibling(port).array for port in range(wire.ports)]


def _is_small(value: Exact | None) -> bool:
    """Whether a value is an integer that every wide datatype holds exactly."""
    return isinstance(value, Fraction) and value.denominator == 1 and abs(value) <= 1 << 24


def _fold(name: str, xs: Sequence[Array]) -> Array | None:
    shape, values = xs[0].shape, [value_of(x) for x in xs]
    if name == "where" and values[0] is not None:
        return xs[1] if values[0] else xs[2]
    if name == "not" and xs[0].wire is HOLDS:
        return holds(shape, -1 - xs[0].index[0])
    if name == "not" and values[0] is not None:
        return constant(int(not values[0]), "bool", shape)
    if name in ("and", "or") and any(value is not None for value in values):
        decisive = int(name == "or")
        rest = [x for x, value in zip(xs, values, strict=True) if value is None]
        if decisive in values or not rest:
            return constant(decisive if decisive in values else 1 - decisive, "bool", shape)
        return rest[0] if len(rest) == 1 else pointwise(name, *rest)
    known = [e for x in xs if is_integer(x.dtype) and (e := expression_of(x)) is not None]
    return _fold_positions(name, known, shape) if len(known) == len(xs) else None


def _fold_positions(name: str, xs: Sequence[Ix], shape: Shape) -> Array | None:
    varying = [any(s.kind != "size" for s in symbols_of(x)) for x in xs]
    if name == "add":
        return position(shape, sum(xs, 0))
    if name == "mul" and sum(varying) <= 1:
        return position(shape, product(xs))
    if name in ("floordiv", "mod") and not varying[1] and interval(xs[1])[0] > 0:
        return position(shape, xs[0] // xs[1] if name == "floordiv" else xs[0] % xs[1])
    if name in ("lt", "le"):
        return holds(shape, xs[1] - xs[0] - (name == "lt"))
    if name == "eq":
        return pointwise("and", holds(shape, xs[1] - xs[0]), holds(shape, xs[0] - xs[1]))
    return None
