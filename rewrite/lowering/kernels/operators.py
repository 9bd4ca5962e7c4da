"""Each operator as Triton code on blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

from hypergraph import build, ops
from hypergraph.build import value_of
from hypergraph.dtypes import is_float
from hypergraph.index import axis, positions, product
from hypergraph.ops import POINTWISE
from hypergraph.wire import Array, Wire
from rewrite.lowering.code import grouped, listed, tupled
from rewrite.lowering.kernels.reading import HALVES, Obstacle, resolve
from rewrite.lowering.kernels.registers import Registers, axes_of, type_text, working
from rewrite.lowering.positional import Predicate, literal
from rewrite.lowering.writer import multiple

# Triton's integer division rounds towards zero.
_ROUNDED_UP = "({0} % {1} != 0) & (({0} < 0) != ({1} < 0))"
_ON_INTEGERS = {
    "mod": "tl.where(" + _ROUNDED_UP + ", {0} % {1} + {1}, {0} % {1})",
    "floordiv": "tl.where(" + _ROUNDED_UP + ", {0} // {1} - 1, {0} // {1})",
}


def compute(r: Registers, wire: Wire, xs: Sequence[Array]) -> Array:
    """The block of a wire, given its operands as blocks, immediates and reads of memory."""
    op = wire.op
    if isinstance(op, ops.Map):
        result = _pointwise(r, wire, op.name, xs)
    elif isinstance(op, ops.Cast):
        axes = axes_of(xs[0] if r.in_memory(xs[0]) else r.fetch(xs[0], range(xs[0].rank)))
        # Only float32 converts directly to and from each of the other types.
        middle = working(xs[0].dtype) if op.dtype not in HALVES else "float32"
        text = grouped(r.text(xs[0], axes, middle))
        text = f"{text} != 0" if op.dtype == "bool" else f"{text}.to({type_text(working(op.dtype) and op.dtype)})"
        result = r.block(text, xs[0], axes, op.dtype)
    elif isinstance(op, ops.Contract):
        result = _contract(r, wire, xs)
    elif isinstance(op, ops.Reduce) and op.name != "prod":
        result = _reduce(r, op.name, xs[0], [k for k in axes_of(xs[0]) if k >= wire.degree], working(wire.dtype))
    elif isinstance(op, ops.Gather):
        result = _gather(r, wire, xs[0], xs[1:])
    elif isinstance(op, ops.TopK) and op.k == 1 and not op.nan_last:
        result = _reduce(r, "argmax", xs[0], [k for k in axes_of(xs[0]) if k >= wire.degree], working(xs[0].dtype))
    else:
        raise Obstacle(f"Triton has no {op.label} that fits")
    return result.reindex(wire.shape, [*positions(wire.shape)[: wire.degree], *[0] * (result.rank - wire.degree)])


def _apply(r: Registers, template: str, xs: Sequence[Array], dtypes: Sequence[str], result: str) -> Array:
    order = range(xs[0].rank)
    numbers = template.count(" ") == 2 and is_float(result) and any(value_of(x) is None for x in xs)
    xs = [x if numbers and value_of(x) is not None else r.fetch(x, order) for x in xs]
    axes = axes_of(*xs)
    texts = [
        r.text(x, axes, dtype) if (value := value_of(x)) is None else literal(value, dtype)
        for x, dtype in zip(xs, dtypes, strict=True)
    ]
    return r.block(template.format(*texts), xs[0], axes, result)


def _fold(r: Registers, template: str, xs: Sequence[Array], dtype: str) -> Array:
    return functools.reduce(lambda a, b: _apply(r, template, [a, b], [dtype] * 2, dtype), xs)


def _pointwise(r: Registers, wire: Wire, name: str, xs: Sequence[Array]) -> Array:
    dtype = working(wire.operands[-1].dtype)
    if name == "where":
        return _masked(r, *xs) or _apply(r, "tl.where({0}, {1}, {2})", xs, ["bool", dtype, dtype], dtype)
    if name == "pow":
        return _power(r, xs, dtype)
    template = POINTWISE[name].triton or (None if is_float(dtype) else _ON_INTEGERS.get(name))
    if name == "exp" and _is_weight(r, wire.array):
        # This is one instruction, as it flushes subnormal results to zero. Beside a weight of one, those do not count.
        template = "tl.exp2(1.4426950408889634 * {0})"
    if template is None:
        raise Obstacle(f"Triton has no {name} of {dtype}")
    if not POINTWISE[name].arity:
        return _fold(r, template, xs, dtype)
    return _apply(r, template, xs, [dtype] * len(xs), working(wire.dtype))


def _power(r: Registers, xs: Sequence[Array], dtype: str) -> Array:
    power, base = value_of(xs[1]), value_of(xs[0])
    if (
        isinstance(power, Fraction)
        and power.denominator == 1
        and 1 <= abs(power) <= 16
        and (power > 0 or is_float(dtype))
    ):
        text = " * ".join(["{0}"] * abs(power.numerator))
        return _apply(r, f"({text})" if power > 0 else f"1.0 / ({text})", xs[:1], [dtype], dtype)
    fractional = isinstance(power, Fraction) and power.denominator != 1
    if is_float(dtype) and (fractional or (base is not None and 0 < float(base) != 1)):
        return _apply(r, "tl.exp2({1} * tl.log2({0}) + 0.0)", xs, [dtype] * 2, dtype)
    raise Obstacle("it takes a power of a base that may be negative")


def _masked(r: Registers, condition: Array, a: Array, b: Array) -> Array | None:
    """A positional mask, which is evaluated only on the tiles that straddle its edge."""
    keep = None if condition.wire in r.blocks else Predicate.of(condition)
    if keep is None or (value_of(a) is None) == (value_of(b) is None):
        return None
    keep, x, fill = (keep, a, value_of(b)) if value_of(a) is None else (~keep, b, value_of(a))
    assert fill is not None
    x = r.fetch(x, range(x.rank))
    axes = axes_of(x)
    skip = keep.throughout(r.spell)
    moving = {s for s in keep.symbols if s.kind == "axis"}
    if skip is None or keep.symbols.isdisjoint(r.inner) or not moving <= {axis(k, x.shape[k]) for k in axes}:
        return None
    if not is_float(x.dtype):
        return None
    return r.unless(skip, x, axes, r.test(x, keep, axes), literal(fill, "float32"))


def _reduce(r: Registers, name: str, x: Array, reduced: Sequence[int], dtype: str) -> Array:
    if not reduced:
        return build.constant(0, "int64", x.shape) if name == "argmax" else x
    held = "int32" if dtype == "bool" else dtype
    x = r.fetch(x, range(x.rank))
    axes = sorted({*axes_of(x), *reduced})
    x = r.block(r.text(x, axes, held, full=True), x, axes, held) if x.dtype != held else x
    if name == "sum":
        fill = "0"
    elif is_float(held):
        fill = 'float("inf")' if name == "min" else 'float("-inf")'
    else:
        bits = int(held.lstrip("uint")) - (held[0] != "u")
        fill = str((1 << bits) - 1 if name == "min" else -(1 << bits) * (held[0] != "u"))
    text = r.text(r.filled(x, axes, reduced, fill), axes, held, full=True)
    for k in reversed(reduced):
        function = f"{name}_or_nan" if is_float(held) and name != "sum" else f"tl.{name}"
        text = f"{function}({text}, {axes.index(k)})"
    kept = [k for k in axes if k not in reduced]
    if name == "argmax":
        return r.block(text, x, kept, "int32")
    return r.block(
        f"{text} != 0" if dtype == "bool" else text if is_float(dtype) else f"{text}.to(tl.{dtype})", x, kept, dtype
    )


def _contract(r: Registers, wire: Wire, xs: Sequence[Array]) -> Array:
    dtype, shape = working(wire.dtype), xs[0].shape
    if (scaled := multiple(wire)) and scaled[0] == -1:
        return _apply(r, "-{0}", [xs[wire.operands.index(scaled[1])]], [dtype], dtype)
    summed = [k for k in axes_of(*xs) if k >= wire.degree]
    inside = [x for x in xs if any(map(x.uses, summed))]
    factors = [x for x in xs if x not in inside]
    repeats = product(n for k, n in enumerate(shape) if k >= wire.degree and k not in summed)
    factors += [build.position(shape, repeats)] * (repeats != 1)
    if inside:
        total = _dot(r, wire, xs, summed) if is_float(dtype) else None
        factors.append(total or _reduce(r, "sum", _fold(r, "{0} * {1}", inside, dtype), summed, dtype))
    return _fold(r, "{0} * {1}", sorted(factors, key=lambda x: len(axes_of(x))), dtype)


def _dot(r: Registers, wire: Wire, xs: Sequence[Array], summed: list[int]) -> Array | None:
    """A matrix product, if the factors fall into two sides that each have axes of their own."""
    inside = [x for x in xs if any(map(x.uses, summed))]
    kept = [k for k in axes_of(*inside) if k not in summed]
    if not kept:
        return None
    right = [x for x in inside if x.uses(kept[-1])]
    left = [x for x in inside if x not in right]
    if not left:
        return None
    batch = [k for k in axes_of(*left) if k in kept and k in axes_of(*right)]
    rows, columns = ([k for k in axes_of(*side) if k in kept and k not in batch] for side in (left, right))
    if not rows or not all(k in axes_of(*left) and k in axes_of(*right) for k in summed):
        return None
    if math.prod(r.block_shape(left[0], summed)) < 16:
        r.widened.add(left[0].shape[summed[-1]])
    dtype = _operand_type(r, wire, xs, inside)
    if dtype in HALVES:
        r.usage.rows = max(r.usage.rows, math.prod(r.block_shape(left[0], rows)))
    else:
        count = math.prod(r.padded(left[0].shape[k]) for k in (*batch, *rows, *columns, *summed))
        r.usage.multiplications = max(r.usage.multiplications, count)
    texts = []
    for side, groups in ((left, [batch, rows, summed]), (right, [batch, summed, columns])):
        axes = [k for group in groups for k in group]
        x = r.filled(_fold(r, "{0} * {1}", side, "float32"), axes, summed, "0")
        r.stage(x, axes, dtype)
        texts.append(r.text(x, axes, dtype, full=True))
        if any(len(group) > 1 for group in groups):
            merged = [math.prod(r.block_shape(x, group)) for group in groups if group]
            texts[-1] = f"tl.reshape({texts[-1]}, {tupled(merged)})"
    text = f"tl.dot({listed(texts)}{', input_precision=PRECISION' * (dtype == 'float32')})"
    axes = batch + rows + columns
    if any(len(group) > 1 for group in (batch, rows, columns)):
        text = f"tl.reshape({text}, {tupled(r.block_shape(left[0], axes))})"
    return r.block(text, left[0], axes, "float32")


def _operand_type(r: Registers, wire: Wire, xs: Sequence[Array], inside: Sequence[Array]) -> str:
    """16 bits, if the operands were that narrow before a cast or are weights between zero and one."""
    if wire.dtype in HALVES:
        return wire.dtype
    narrow = {x.dtype for x in inside} & set(HALVES)
    others = [y for x, y in zip(xs, wire.operands, strict=True) if x in inside and x.dtype not in HALVES]
    bounded = all(_is_weight(r, resolve(y, r.inner)) for y in others)
    return narrow.pop() if len(narrow) == 1 and len(inside) == 2 and bounded else "float32"


def _is_weight(r: Registers, x: Array) -> bool:
    """Whether `x` is `exp(s - m)` with `m` at least the maximum of `s`, as in a softmax."""
    if x.wire.op != ops.Map("exp"):
        return False
    total = x.wire.operands[0].wire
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
    if isinstance(wire.op, ops.Map) and wire.op.name in ("maximum", "clamp_min", "detach", "copy"):
        return any(_bounds(peak.over(y), x) for y in wire.operands)
    if wire.op != ops.Reduce("max"):
        return False
    (row,) = wire.operands
    spread = [k for k in range(x.rank) if x.uses(k) and not peak.uses(k)]
    if tuple(x.shape[k] for k in spread) != row.shape[wire.degree :]:
        return False
    return row.reindex(x.shape, (*peak.index, *(positions(x.shape)[k] for k in spread))) == x


def _gather(r: Registers, wire: Wire, source: Array, indices: Sequence[Array]) -> Array:
    """A load whose address has the indices in it. An index that is out of range reads zero, and no memory."""
    indices = [r.fetch(x, range(x.rank)) for x in indices]
    axes = sorted({*axes_of(*indices), *(k for k in axes_of(source) if k < wire.degree)})
    names, tests = r.steps(indices[0], axes), []
    for k, x in enumerate(indices, wire.degree):
        text = names[axis(k, source.shape[k])] = r.text(x, axes, "int64", full=True)
        tests += [f"({text} >= 0)", f"({text} < {r.spell(source.shape[k])})"]
    pointer = r.pointer(source.wire, "array")
    terms = [f"{grouped(r.spell(source.index[k], names))} * {stride}" for k, stride in pointer.strides.items()]
    # The product with zero gives the address its whole shape, even if the source ignores an index.
    spread = [] if source.uses(wire.degree) else [f"0 * {text}"]
    return r.load(source, axes, " + ".join([pointer.name, *terms, *spread]), tests)
