"""Pointwise functions, sums and products. Operands broadcast by having dimensions of size one."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.wire import Array, Wire
from rewrite.capturing.operators.elementwise import clamp_shares_ties
from rewrite.lowering.code import Line, names_in
from rewrite.lowering.positional import literal
from rewrite.lowering.scopes import apart, layout, nominal, used, variable, volume
from rewrite.lowering.views import is_plain, view
from rewrite.lowering.writer import Writer

_FIRST_AT_TIES = {
    "clamp_min": "torch.where(({0} < {1}) | {1}.isnan(), {1}, {0})",
    "clamp_max": "torch.where(({0} > {1}) | {1}.isnan(), {1}, {0})",
}
"""Clamps that give the first operand the whole gradient at a tie, whichever the version of torch."""
_LOG2_E = math.log2(math.e)
_ARITHMETIC = {
    "+": {0: "{0}.add_({1})", 1: "{1}.add_({0})"},
    "-": {0: "{0}.sub_({1})"},
    "*": {0: "{0}.mul_({1})", 1: "{1}.mul_({0})"},
    "/": {0: "{0}.div_({1})"},
}


def elementwise(
    w: Writer,
    template: str,
    xs: Sequence[Array],
    *,
    dtype: str | None = None,
    numbers: Collection[int] = (),
    in_place: Mapping[int, str] | None = None,
) -> Array:
    """`numbers` are the operands that may be Python numbers. `in_place` has templates that overwrite an operand."""
    axes = layout(xs)
    sizes = [nominal(xs[0].shape[k]) for k in axes]
    # Pairwise work on short vectors is vectorised along the long axis, at the price of transposing small operands.
    turn = w.depth and len(axes) > 2 and sizes[-1] <= 16 < sizes[-2] and 8 * max(map(volume, xs)) <= math.prod(sizes)
    axes = [axes[-1], *axes[:-1]] if turn else axes
    texts: list[str] = []
    tensors = sum(value_of(x) is None or k not in numbers for k, x in enumerate(xs))
    for k, x in enumerate(xs):
        value = value_of(x)
        if value is not None and k in numbers and (tensors or k):
            texts.append(literal(value, x.dtype))
        else:
            text = view(w, x, apart(axes), trim=True)
            texts.append(w.bind(f"{text}.contiguous()", "turned", shares=names_in(text)[:1]) if turn else text)
    overwrites = [
        (name, text.format(*texts))
        for k, text in (in_place or {}).items()
        if (name := spare(w, xs[k], axes)) and all(t == texts[k] or name not in names_in(t) for t in texts)
    ]
    line = Line((), template.format(*texts), overwrites=tuple(overwrites))
    return w.assign(line, xs[0].shape, apart(axes), dtype or xs[-1].dtype)


def spare(w: Writer, x: Array, axes: Collection[int]) -> str | None:
    """The variable of `x`, if it has room for a result over these axes."""
    name = variable(x)
    return name if name in w.owned and len(used(x)) == len(axes) and is_plain(x) else None


def arithmetic(w: Writer, a: Array, sign: str, b: Array) -> Array:
    return elementwise(w, f"{{0}} {sign} {{1}}", [a, b], numbers=(0, 1), in_place=_ARITHMETIC[sign])


def multiply(w: Writer, factors: Sequence[Array], divisors: Sequence[Array] = ()) -> Array:
    first, *rest = sorted(factors, key=volume) if len(factors) > 2 else factors
    for x in rest:
        if value_of(first) == -1:
            first = elementwise(w, "-{0}", [x], in_place={0: "{0}.neg_()"})
        else:
            first = arithmetic(w, first, "*", x)
    for x in divisors:
        first = arithmetic(w, first, "/", x)
    return first


def cast(w: Writer, wire: Wire) -> Array:
    x = w.read(wire.operands[0])
    dims = apart(used(x))
    # Once the module has been converted, the two datatypes may be one, and then `to` does not copy.
    line = Line((), f"{view(w, x, dims)}.to({w.dtype(wire.dtype)})", shares=tuple(filter(None, [variable(x)])))
    may_alias = w.floating in (x.dtype, wire.dtype) and "float" in x.dtype and "float" in wire.dtype
    if not may_alias:
        line.shares = ()
    return w.assign(line, x.shape, dims, wire.dtype, owned=not may_alias or spare(w, x, used(x)) is not None)


def pointwise(w: Writer, wire: Wire, op: ops.Map) -> Array:
    name, function = op.name, op.function
    if name == "where":
        return _where(w, *wire.operands)
    xs = [w.read(x) for x in wire.operands]
    source = variable(xs[0])
    if name == "copy" or (name == "detach" and not source):
        return xs[0]
    if name == "detach":
        assert source is not None
        whole = xs[0].wire
        line = Line((), f"{source}.detach()", shares=(source,))
        return xs[0].over(w.assign(line, whole.shape, apart(range(len(whole.shape))), whole.dtype, owned=False))
    if name == "exp" and w.depth and not w.compiled and _is_large_float32(xs[0]):
        # On a CPU, `exp` can be several times slower than `exp2`, above all on the −∞ of a mask.
        return elementwise(w, f"({{0}} * {_LOG2_E}).exp2_()", xs, in_place={0: f"{{0}}.mul_({_LOG2_E}).exp2_()"})
    if name in _FIRST_AT_TIES and clamp_shares_ties() and value_of(xs[1]) is None:
        if value_of(xs[0]) is None:
            return elementwise(w, _FIRST_AT_TIES[name], xs)
        xs.reverse()
    if function.arity:
        in_place = {0: function.in_place} if function.in_place else None
        return elementwise(w, function.torch, xs, dtype=wire.dtype, numbers=function.numbers, in_place=in_place)
    result = xs[0]
    for x in xs[1:]:
        result = elementwise(w, function.torch, [result, x])
    return result


def _is_large_float32(x: Array) -> bool:
    return x.dtype == "float32" and volume(x) >= 1 << 13


def _where(w: Writer, condition: Array, a: Array, b: Array) -> Array:
    a, b = w.read(a), w.read(b)
    while w.is_waiting(condition.wire) and condition.wire.op == ops.Map("not"):
        condition, a, b = condition.over(condition.wire.operands[0]), b, a
    numbers = (2,) if value_of(b) is not None else (1,)
    in_place = {2: "{2}.masked_fill_({0}, {1})"} if numbers == (1,) and value_of(a) is not None else None
    return elementwise(w, "torch.where({0}, {1}, {2})", [w.read(condition), a, b], numbers=numbers, in_place=in_place)
