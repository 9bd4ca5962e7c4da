"""Sums and contractions, as matrix products with their scales and addends fused."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction

import opt_einsum

from hypergraph import build, ops
from hypergraph.build import value_of
from hypergraph.dtypes import is_float
from hypergraph.exact import reciprocal
from hypergraph.index import positions, product
from hypergraph.wire import Array, Wire
from rewrite.lowering.code import Line, float_text, grouped, names_in, tupled
from rewrite.lowering.elementwise import arithmetic, elementwise, multiply, spare
from rewrite.lowering.scopes import apart, nominal, used, volume
from rewrite.lowering.views import is_plain, view
from rewrite.lowering.writer import Writer, multiple


@dataclass
class _Extras:
    """A factor and a term that the last step of a contraction takes if it can. It clears what it takes."""

    scale: Fraction | float = Fraction(1)
    addend: Array | None = None
    order: Sequence[int] = ()
    """The axes of the result, in the order in which an output of the graph wants them."""


def add(w: Writer, wire: Wire) -> Array:
    """Negations become subtractions, and one matrix product takes another term as its bias."""
    plus, minus = [], []
    for x in wire.operands:
        scaled = multiple(x.wire) if w.is_waiting(x.wire) else None
        if scaled is not None and scaled[0] == -1:
            minus.append(x.over(scaled[1]))
        else:
            plus.append(x)
    fused = next((x for x in plus if _is_fusable(w, x) and _has_sum(w, x.wire)), None)
    if fused is not None:
        plus.remove(fused)
    terms = [(x, "+") for x in sorted(map(w.read, plus), key=volume)] if fused else [(w.read(x), "+") for x in plus]
    if fused is not None and terms:
        at = positions(fused.wire.shape)
        point = [0 if p == 0 else at[fused.index.index(p)] for p in positions(fused.shape)]
        addend = terms.pop(0)[0].reindex(fused.wire.shape, point)
        terms.append((fused.over(contract(w, fused.wire, addend)), "+"))
    elif fused is not None:
        terms.append((w.read(fused), "+"))
    terms += [(w.read(x), "-") for x in minus]
    if len(terms) > 2:
        terms.sort(key=lambda term: volume(term[0]))
    first = next((term for term in terms if term[1] == "+"), terms[0])
    terms.remove(first)
    result = first[0] if first[1] == "+" else elementwise(w, "-{0}", [first[0]])
    for x, sign in terms:
        result = arithmetic(w, result, sign, x)
    return result


def _is_fusable(w: Writer, x: Array) -> bool:
    """Whether `x` is a whole contraction, with its axes in any order, that has one reader."""
    if not (w.is_waiting(x.wire) and isinstance(x.wire.op, ops.Contract) and w.is_sole(x.wire)):
        return False
    moving = [p for p in positions(x.shape) if p != 0]
    same = len(moving) == len(x.index) and set(moving) == set(x.index) and product(x.shape) == product(x.wire.shape)
    return same and is_float(x.dtype)


def _has_sum(w: Writer, wire: Wire) -> bool:
    scaled = multiple(wire)
    inner = scaled[1].wire if scaled is not None and _is_fusable(w, scaled[1]) else wire
    return inner.operands[0].rank > inner.batch_rank


def contract(w: Writer, wire: Wire, addend: Array | None = None) -> Array:
    scaled = multiple(wire)
    if scaled is not None and _is_fusable(w, scaled[1]) and _has_sum(w, wire):
        value, x = scaled
        if addend is None or x.is_whole:
            scale = value if isinstance(value, Fraction) else float(value)
            return x.over(_contract(w, x.wire, _Extras(scale, addend)))
    return _contract(w, wire, _Extras(Fraction(1), addend))


def _contract(w: Writer, wire: Wire, extras: _Extras) -> Array:
    shape, batch_rank = wire.operands[0].shape, wire.batch_rank
    summed = {k for k in range(batch_rank, len(shape)) if shape[k] != 1}
    if 0 in shape:
        zero = build.constant(0, wire.dtype, wire.shape)
        return extras.addend or zero
    extras.order = w.wanted.get(wire, ())
    if extras.addend is not None:
        extras.addend = extras.addend.reindex(shape, positions(shape)[:batch_rank])
    factors, divisors = [], []
    for x in wire.operands:
        if w.is_waiting(x.wire) and x.wire.op == ops.Map("recip") and not any(map(x.uses, summed)):
            divisors.append(w.read(x.over(x.wire.operands[0])))
        elif isinstance(x.wire.op, ops.Divisor) and wire.is_pointwise and (divisor := reciprocal(value_of(x))):
            divisors.append(build.constant(divisor, x.dtype, x.shape))
        elif (value := value_of(x := w.read(x))) is not None:
            extras.scale *= value if isinstance(value, Fraction) else float(value)
        else:
            factors.append(x)
    for k in sorted(k for k in summed if not any(x.uses(k) for x in factors)):
        summed.remove(k)
        factors.append(w.expand(build.constant(shape[k], wire.dtype, shape)))
    if summed:
        inside = [x for x in factors if any(map(x.uses, summed))]
        outside = [x for x in factors if x not in inside]
        factors = [_sum_of_products(w, inside, summed, _Extras() if outside or divisors else extras), *outside]
    if extras.scale != 1 or not factors:
        exact = Fraction(extras.scale) if math.isfinite(extras.scale) else extras.scale
        factors.insert(0, build.constant(exact, wire.dtype, shape))
    result = multiply(w, factors, divisors)
    if extras.addend is not None:
        result = arithmetic(w, result, "+", extras.addend)
    return result.reindex(wire.shape, [*positions(wire.shape), *[0] * (len(shape) - batch_rank)])


def _sum_of_products(w: Writer, xs: list[Array], summed: set[int], extras: _Extras) -> Array:
    path: Sequence[Sequence[int]] = [range(len(xs))]
    if len(xs) > 2:
        terms = ["".join(opt_einsum.get_symbol(k) for k in used(x)) for x in xs]
        kept = "".join(opt_einsum.get_symbol(k) for k in sorted({k for x in xs for k in used(x)} - summed))
        shapes = [[nominal(x.shape[k]) for k in used(x)] for x in xs]
        path, _ = opt_einsum.contract_path(f"{','.join(terms)}->{kept}", *shapes, shapes=True)
    for step in path:
        group, xs = [xs[k] for k in step], [x for k, x in enumerate(xs) if k not in step]
        while len(group) > 2:
            group[:2] = [multiply(w, group[:2])]
        ending = {k for k in summed if any(x.uses(k) for x in group) and not any(x.uses(k) for x in xs)}
        last = _Extras() if xs else extras
        xs.append(_pair(w, group[0], group[1], ending, last) if len(group) == 2 else _sum(w, group[0], ending, last))
    return xs[0]


def _sum(w: Writer, x: Array, summed: Collection[int], extras: _Extras) -> Array:
    if not summed:
        return x
    axes = used(x)
    count = product(x.shape[k] for k in summed)
    # A mean in 16 bits is rounded only once, and does not overflow where the sum would.
    mean = is_float(x.dtype) and isinstance(count, int) and extras.scale == Fraction(1, count)
    if mean:
        extras.scale = Fraction(1)
    dims = [axes.index(k) for k in axes if k in summed]
    options = "" if is_float(x.dtype) else f", dtype={w.dtype(x.dtype)}"
    text = f"{view(w, x, apart(axes))}.{'mean' if mean else 'sum'}({tupled(dims) if dims[1:] else dims[0]}{options})"
    return w.assign(text, x.shape, apart(k for k in axes if k not in summed), x.dtype)


def _pair(w: Writer, a: Array, b: Array, summed: set[int], extras: _Extras) -> Array:
    a, b = (_sum(w, x, [k for k in summed if not y.uses(k)], _Extras()) for x, y in ((a, b), (b, a)))
    if max(set(used(a)) - set(used(b)), default=-1) > max(set(used(b)) - set(used(a)), default=-1):
        a, b = b, a
    shared = [k for k in used(max(a, b, key=volume)) if a.uses(k) and b.uses(k)]
    batch, inner = [k for k in shared if k not in summed], [k for k in shared if k in summed]
    rows, columns = ([k for k in used(x) if k not in shared] for x in (a, b))
    if inner and not columns and a.dtype in ("float16", "bfloat16"):
        # A matrix product rounds only its sums. Its entry may be subtracted from this one, under an exponential.
        wide = [elementwise(w, "{0}.float()", [x], dtype="float32") for x in (a, b)]
        total = _sum(w, multiply(w, wide), inner, extras)
        return elementwise(w, f"{{0}}.to({w.dtype(a.dtype)})", [total], dtype=a.dtype)
    if not inner or not columns:
        return _sum(w, multiply(w, [a, b]), inner, extras)
    if extras.order and volume(a) + volume(b) < nominal(product(a.shape[k] for k in batch + rows + columns)):
        # Copying or repeating the operands costs less than transposing the result.
        a, b, batch, rows, columns = _in_order(a, b, extras.order)
    elif w.channels_last and extras.order and extras.order[-1] in rows:
        a, b, rows, columns = b, a, columns, rows
    lead = [batch] if batch else []
    dims = [*lead, rows, columns]
    addend = extras.addend
    if addend is not None:
        fits = all(len({addend.uses(k) for k in group}) <= 1 for group in dims)
        addend = addend if fits and set(used(addend)) <= {*batch, *rows, *columns} else None
    scale, extras.scale = (extras.scale, Fraction(1)) if is_float(a.dtype) else (1, extras.scale)
    if addend is not None:
        extras.addend = None
    is_bias = addend is not None and set(used(addend)) == set(columns)
    if not batch and scale == 1 and (is_bias or (addend is None and used(b)[-1] in inner)):
        # Rows that lie together in memory need not be merged.
        split = apart(rows) if rows and is_plain(a) and used(a) == rows + inner else [tuple(rows)]
        operands = [view(w, a, [*split, inner]), view(w, b, [columns, inner])]
        operands += [] if addend is None else [view(w, addend, [columns])]
        return w.assign(f"F.linear({', '.join(operands)})", a.shape, [*split, columns], a.dtype)
    left, right = view(w, a, [*lead, rows, inner], full=True), view(w, b, [*lead, inner, columns], full=True)
    if addend is None and scale == 1:
        return w.assign(f"{left} @ {right}", a.shape, dims, a.dtype)
    method = "baddbmm" if batch else "addmm"
    options = f", alpha={float_text(float(scale))}" if scale != 1 else ""
    if addend is None:
        zero = view(w, build.constant(0, a.dtype), [])
        return w.assign(f"torch.{method}({zero}, {left}, {right}, beta=0{options})", a.shape, dims, a.dtype)
    term = view(w, addend, dims)
    line = Line((), f"torch.{method}({term}, {left}, {right}{options})")
    if (name := spare(w, addend, batch + rows + columns)) and name not in names_in(f"{left} {right}"):
        line.overwrites = ((name, f"{grouped(term)}.{method}_({left}, {right}{options})"),)
    return w.assign(line, a.shape, dims, a.dtype)


def _in_order(a: Array, b: Array, order: Sequence[int]) -> tuple[Array, Array, list[int], list[int], list[int]]:
    """Operands, batch, rows and columns of a product whose result is as near to this order as is efficient."""
    axes = [k for k in order if a.uses(k) or b.uses(k)]
    a, b = (b, a) if a.uses(next(k for k in reversed(axes) if a.uses(k) != b.uses(k))) else (a, b)
    batch, rows, columns = list(axes), list[int](), list[int]()
    for group, other in ((columns, a), (rows, b)):
        while batch and not other.uses(batch[-1]):
            group.insert(0, batch.pop())
    thick = all(nominal(product(a.shape[k] for k in group)) >= 32 for group in (rows, columns))
    # An operand is repeated without a copy only if it ignores the whole batch.
    if not thick or any(len({x.uses(k) for k in batch}) > 1 for x in (a, b)):
        rows, columns = ([k for k in axes if not other.uses(k)] for other in (b, a))
        batch = [k for k in axes if a.uses(k) and b.uses(k)]
    return a, b, batch, rows, columns
