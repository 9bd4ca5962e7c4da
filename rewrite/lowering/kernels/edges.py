"""Each operator of the graph as an expression of the tile program."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from hypergraph import ops
from hypergraph.build import constant, value_of
from hypergraph.dtypes import is_float, is_integer
from hypergraph.exact import reciprocal
from hypergraph.index import Shape, interval, positions, product, symbol, symbols_of
from hypergraph.ops.formula import OPERANDS
from hypergraph.wire import Array, Wire, walk
from rewrite.lowering.kernels import tiles
from rewrite.lowering.kernels.blocks import Blocks, cast
from rewrite.lowering.kernels.tiles import HALVES, Axes, Call, Expression, Literal, Obstacle, Reduction
from rewrite.lowering.positional import Predicate
from rewrite.lowering.writer import multiple

_REDUCERS = {"max": "maximum", "min": "minimum", "prod": "mul"}
_ON_BOOLEANS = {"max": "or", "min": "and", "prod": "and"}
_ROUNDINGS = ("floor", "round", "floordiv", "mod")


def compute(b: Blocks, wire: Wire, point: Shape) -> Expression:
    """The entry of a wire whose operands are ready. `point` has a position for each axis of the first operand."""
    op = wire.op
    _check_rounding(b, wire)
    if isinstance(op, ops.Cast):
        return _cast(b, b.read(wire.operands[0], point), op.dtype)
    if isinstance(op, ops.Gather):
        return _gather(b, wire, point[: wire.batch_rank])
    reduced = b.axes_of(point[wire.batch_rank :])
    if isinstance(op, ops.Map):
        value = _pointwise(b, wire, op.name, point)
    elif isinstance(op, ops.Contract):
        value = _contract(b, wire, point, reduced)
    elif isinstance(op, ops.Reduce):
        function = (_ON_BOOLEANS if wire.dtype == "bool" else _REDUCERS)[op.name]
        value = _reduce(function, b.operand(wire.operands[0], point), reduced)
    elif isinstance(op, ops.TopK) and op == ops.TopK(1, op.stable):
        value = _argmax(b, b.operand(wire.operands[0], point), reduced)
    else:
        raise Obstacle(f"a kernel has no {op.label} that fits")
    return cast(value, wire.dtype) if b.compares else value


def is_for_library(wire: Wire) -> bool:
    """Whether a tensor library has a better way than the expressions here, or the only one."""
    is_einsum = isinstance(wire.op, ops.Contract) and bool(wire.targets) and len(wire.operands) > 2
    return is_einsum or not isinstance(wire.op, ops.Map | ops.Cast | ops.Contract | ops.Reduce)


def library_call(b: Blocks, wire: Wire, point: Shape) -> Expression:
    """The entry of a wire at a point of its own shape."""
    points = tuple(b.point(x.shape) for x in wire.operands)
    operands = tuple(map(b.read, wire.operands, points))
    op = wire.op.resized(b.known)
    return tiles.Library(wire.dtype, op, wire.batch_rank, wire.port, points, point, operands=operands)


def rounds(wire: Wire) -> bool:
    """Whether an edge makes whole numbers of floats."""
    to_whole = wire.op.label in _ROUNDINGS or (isinstance(wire.op, ops.Cast) and is_integer(wire.dtype))
    return to_whole and is_float(wire.operands[0].dtype)


def is_reproducible(wire: Wire) -> bool:
    """Whether an edge gives the same bits in a kernel as in torch."""
    if isinstance(wire.op, ops.Map):
        return wire.op.function.rounding == "none" or (wire.op.name == "add" and len(wire.operands) == 2)
    return isinstance(wire.op, ops.Cast | ops.Gather | ops.Concat) or bool(wire.op.extreme)


def _check_rounding(b: Blocks, wire: Wire) -> None:
    """A last bit that differs from torch's would move the result of a rounding by a whole step."""
    if not rounds(wire) or b.language.has_tensors:
        return
    inner = b.inner
    for w in walk(wire.inputs, lambda w: inner.isdisjoint(w.free)):
        if is_float(w.dtype) and not inner.isdisjoint(w.free) and not is_reproducible(w):
            raise Obstacle(f"it rounds the result of a {w.op.label}, whose last bit may not be torch's")


def _call(function: str, *operands: Expression, dtype: str = "") -> Expression:
    return Call(dtype or operands[-1].dtype, function, operands=operands)


def _fold(function: str, operands: Sequence[Expression]) -> Expression:
    return functools.reduce(functools.partial(_call, function), operands)


def _fold_cheapest_first(b: Blocks, function: str, operands: Sequence[Expression]) -> Expression:
    """What can be combined outside a loop is, and then the operands with the fewest axes."""
    if len(operands) <= 2:
        return _fold(function, operands)
    first, *middle, last = sorted(operands, key=lambda x: (b.level_of(x), len(b.axes(x.symbols))))
    for x in middle:
        first = b.assign(_call(function, first, x), function)
    return _call(function, first, last)


def _reduce(function: str, x: Expression, axes: Axes) -> Expression:
    if function not in ("add", "mul"):  # A maximum of equal values is that value.
        axes = tuple(a for a in axes if a in x.symbols or interval(tiles.extent(a))[0] < 1)
    return Reduction(x.dtype, function, axes, operands=(x,)) if axes else x


def _cast(b: Blocks, x: Expression, dtype: str) -> Expression:
    """A 16-bit float converts directly only to and from the datatype that it is worked on in."""
    return cast(cast(cast(x, b.working(x.dtype)), b.working(dtype)), dtype)


def _pointwise(b: Blocks, wire: Wire, name: str, point: Shape) -> Expression:
    xs = [b.operand(x, point) for x in wire.operands]
    if name == "where" and isinstance(xs[0], Literal):
        return xs[1] if xs[0].value else xs[2]
    if name == "where" and (masked := _masked(b, *xs)) is not None:
        return masked
    if name == "add":
        return _sum(b, wire.operands, xs, point)
    if name == "pow" and not b.language.has_tensors:
        return _power(*xs)
    if name == "exp" and _is_weight(wire):
        return _call("weight", *xs)
    inner = b.resolve(wire.operands[0])
    if f"{name}_{inner.wire.op.label}" in b.language.functions and b.held(inner.wire) and not b.compares:
        # The language has the two functions in one, as for mish.
        return _call(f"{name}_{inner.wire.op.label}", b.operand(inner.wire.operands[0], inner.at(point)))
    return _applied(b, name, *xs)


def _applied(b: Blocks, name: str, *xs: Expression) -> Expression:
    """A function, in simpler ones if the kernel's language lacks it."""
    if name == "mul" or not ops.POINTWISE[name].arity:
        return _fold(name, xs)
    function, dtype = ops.POINTWISE[name], xs[-1].dtype
    formula = function.recipe or function.definition
    if name in b.language.functions or formula is None or not is_float(dtype):
        return _call(name, *xs, dtype="bool" if function.test else dtype)
    return formula.compute(
        dict(zip(OPERANDS, xs, strict=False)),
        lambda number: b.read(constant(number, dtype), ()),
        lambda inner, *operands: b.assign(_applied(b, inner, *operands), inner),
    )


def _power(base: Expression, exponent: Expression) -> Expression:
    dtype = base.dtype
    power = exponent.value if isinstance(exponent, Literal) else None
    if isinstance(power, Fraction) and power.denominator == 1 and 1 <= abs(power) <= 16:
        repeated = _fold("mul", [base] * abs(power.numerator))
        if power > 0:
            return repeated
        if is_float(dtype):
            return _call("recip", repeated)
    if isinstance(power, Fraction) and power.denominator != 1:
        # Of all negative bases, only −∞ has a power that is a number.
        infinite = _call("eq", base, Literal(dtype, -math.inf), dtype="bool")
        base = _call("where", infinite, Literal(dtype, math.inf), base)
    elif not (is_float(dtype) and isinstance(base, Literal) and 0 < float(base.value) != 1):
        return _call("pow", base, exponent)
    return _call("exp", _call("mul", exponent, _call("log", base)))


def _masked(b: Blocks, condition: Expression, first: Expression, second: Expression) -> Expression | None:
    """A positional mask, which is applied only to the tiles that straddle its edge."""
    if not isinstance(condition, tiles.Mask) or isinstance(first, Literal) == isinstance(second, Literal):
        return None
    if isinstance(second, Literal):
        keep, x, fill = condition.predicate, first, second
    else:
        keep, x, fill = ~condition.predicate, second, first  # type: ignore[assignment]
    return _on_edge_tiles(b, keep, x, lambda y: _call("where", tiles.Mask("bool", keep), y, fill))


def _sum(b: Blocks, terms: Sequence[Array], values: Sequence[Expression], point: Shape) -> Expression:
    """A term that is zero wherever a positional mask holds is added last, and only to the tiles where it fails."""
    for k, term in enumerate(terms):
        if (found := _added_mask(b, term, point)) is not None:
            keep, bias = found
            rest = _fold_cheapest_first(b, "add", [*values[:k], *values[k + 1 :]])
            return _on_edge_tiles(b, keep, rest, functools.partial(_plus, bias)) or _plus(values[k], rest)
    return _fold_cheapest_first(b, "add", values)


def _plus(term: Expression, x: Expression) -> Expression:
    return _call("add", x, term)


def _added_mask(b: Blocks, term: Array, point: Shape) -> tuple[Predicate, Expression] | None:
    """If a term is `where(mask, 0, number)`, the positions where it is zero, and the term."""
    term = b.resolve(term)
    if term.wire.op != ops.Map("where") or b.held(term.wire) is None:
        return None
    condition, first, second = (b.operand(x, term.at(point)) for x in term.wire.operands)
    if not (isinstance(condition, tiles.Mask) and isinstance(first, Literal) and isinstance(second, Literal)):
        return None
    for keep, zero, fill in ((condition.predicate, first, second), (~condition.predicate, second, first)):
        if zero.value == 0:
            return keep, _call("where", tiles.Mask("bool", keep), zero, fill)
    return None


def _on_edge_tiles(
    b: Blocks, keep: Predicate, x: Expression, change: Callable[[Expression], Expression]
) -> Expression | None:
    """`change(x)`, if there is a test for the tiles where `keep` holds throughout, on which that is `x`."""
    everywhere, level = keep.throughout(), b.level(keep.symbols)
    if everywhere is None or level == 0 or not set(b.axes(keep.symbols)) <= x.symbols:
        return None
    level = max(level, b.level_of(x))
    copy = b.assign(x, "masked", level=level)
    assert isinstance(copy.source, tiles.Tile)
    b.stack[level].statements.append(tiles.Assign(copy.source, change(copy), unless=everywhere))
    return copy


def _argmax(b: Blocks, x: Expression, axes: Axes) -> Expression:
    """The first position of the largest entry, or of a NaN."""
    if not axes:
        return Literal("int64", Fraction(0))
    x = cast(x, "int32") if x.dtype == "bool" else x
    hit = _call("eq", x, b.assign(_reduce("maximum", x, axes), "largest"), dtype="bool")
    if is_float(x.dtype):
        hit = _call("or", hit, _call("isnan", x, dtype="bool"))
    # Minima of floats are the cheaper, and these floats are exact.
    dtype = "float32" if interval(axes[0].ix)[1] < 1 << 24 else "int64"
    position = cast(tiles.Position("int64", axes[0].ix), dtype)
    candidates = _call("where", hit, position, Literal(dtype, Fraction(1 << 62)))
    return cast(b.assign(_reduce("minimum", candidates, axes), "first"), "int64")


def _contract(b: Blocks, wire: Wire, point: Shape, reduced: Axes) -> Expression:
    dtype = b.working(wire.dtype)
    factors = [(x, b.read(x, point)) for x in wire.operands]
    summed = tuple(a for a in reduced if any(a in value.symbols for _, value in factors))
    inside = [(x, value) for x, value in factors if not value.symbols.isdisjoint(summed)]
    outside = [x for x, value in factors if value.symbols.isdisjoint(summed)]
    above: list[Expression] = []
    if inside:
        total = _product(b, wire, inside, summed) if is_float(dtype) else None
        total = total or _reduce("add", _fold("mul", [cast(value, dtype) for _, value in inside]), summed)
        above.append(b.assign(total, "total"))
    if (repeats := product(tiles.extent(a) for a in reduced if a not in summed)) != 1:
        above.append(cast(tiles.Position("int64", repeats), dtype))
    below: list[Expression] = []
    negative = False
    for x in outside:
        if value_of(x) == -1:
            negative = not negative
        elif (divisor := _divisor(b, x, point)) is not None:
            below.append(divisor)
        else:
            above.append(b.operand(x, point))
    value = _fold_cheapest_first(b, "mul", above) if above else Literal(dtype, Fraction(1))
    value = _fold("div", [value, *below])
    return _call("neg", value) if negative else value


def _divisor(b: Blocks, x: Array, point: Shape) -> Expression | None:
    """`y`, if the factor `x` is `1 / y`. The graph has no quotients, but a quotient rounds only once."""
    if isinstance(x.wire.op, ops.Divisor):
        divisor = reciprocal(x.wire.op.value)
        return None if divisor is None else Literal(b.working(x.dtype), divisor)
    x = b.resolve(x)
    if x.wire.op == ops.Map("recip") and b.held(x.wire) is not None:
        return b.operand(x.wire.operands[0], x.at(point))
    return None


def _product(b: Blocks, wire: Wire, factors: Sequence[tuple[Array, Expression]], summed: Axes) -> Expression | None:
    """A matrix product, if the factors fall into two sides that each have an axis of their own."""
    values = [value for _, value in factors]
    kept = [a for a in b.axes(frozenset().union(*(x.symbols for x in values))) if a not in summed]
    columns = [a for a in kept if not all(a in x.symbols for x in values)]
    if not columns:
        return None
    dtype, sides = b.working(wire.dtype), []
    for is_right in (False, True):
        side = [x for x in values if (columns[-1] in x.symbols) == is_right]
        sides.append(side[0] if len(side) == 1 else _fold("mul", [cast(x, dtype) for x in side]))
    left, right = (side.symbols for side in sides)
    if not set(kept) & (left - right) or not set(summed) <= left & right:
        return None
    operands = tuple(side if isinstance(side, tiles.Read) else b.assign(side, "factor") for side in sides)
    return tiles.Product(dtype, "add", summed, _precision(b, wire, factors), operands=operands)


def _precision(b: Blocks, wire: Wire, factors: Sequence[tuple[Array, Expression]]) -> str:
    """16 bits, if the factors were that narrow before a cast or are weights between zero and one."""
    narrow = {value.dtype for _, value in factors} & set(HALVES)
    bounded = all(value.dtype in HALVES or _is_weight(b.resolve(x).wire) for x, value in factors)
    return narrow.pop() if len(narrow) == 1 and len(factors) == 2 and bounded else wire.dtype


def _is_weight(wire: Wire) -> bool:
    """Whether a wire is `exp(s - m)` with `m` at least the maximum of `s`, as in a softmax."""
    if wire.op != ops.Map("exp"):
        return False
    total = wire.operands[0].wire
    if total.op != ops.Map("add") or len(total.operands) != 2:
        return False
    for scores, shift in (total.operands, total.operands[::-1]):
        scaled = multiple(shift.wire)
        if scaled and scaled[0] == -1 and _bounds(shift.over(scaled[1]), scores):
            return True
    return False


def _bounds(peak: Array, x: Array) -> bool:
    """Whether each entry of `peak` is a maximum over entries that include that of `x`."""
    wire = peak.wire
    if wire.op.label in ("maximum", "clamp_min", "detach", "copy"):
        return any(_bounds(peak.over(y), x) for y in wire.operands)
    if wire.op != ops.Reduce("max"):
        return False
    (row,) = wire.operands
    spread = [k for k in range(x.rank) if x.uses(k) and not peak.uses(k)]
    if tuple(x.shape[k] for k in spread) != row.shape[wire.batch_rank :]:
        return False
    return row.reindex(x.shape, (*peak.index, *(positions(x.shape)[k] for k in spread))) == x


def require_in_range(b: Blocks, wire: Wire, point: Shape) -> list[Expression]:
    """The indices of a gather, each checked against the axis that it selects from."""
    source, *indices = wire.operands
    values = [cast(b.operand(x, point), "int64") for x in indices]
    for value, length in zip(values, source.shape[wire.batch_rank :], strict=True):
        low = _call("le", Literal("int64", Fraction(0)), value, dtype="bool")
        high = _call("lt", value, tiles.Position("int64", b.simplified(length)), dtype="bool")
        inside = _call("and", low, high)
        b.stack[b.level_of(inside)].statements.append(tiles.Require(b.axes(inside.symbols), inside))
    return values


def _gather(b: Blocks, wire: Wire, point: Shape) -> Expression:
    source = b.resolve(wire.operands[0])
    lengths = map(b.simplified, source.shape[wire.batch_rank :])
    slots = tuple(symbol(b.name("slot"), "local", (0,), (length - 1,)) for length in lengths)
    if any(s.kind == "loop" for slot in slots for s in symbols_of(slot.highs[0])):
        raise Obstacle("it gathers from a ragged tile")
    entry = b.memory(source, (*point, *(slot.ix for slot in slots)))
    return tiles.Gather(entry.dtype, entry.source, entry.index, slots, operands=tuple(require_in_range(b, wire, point)))
