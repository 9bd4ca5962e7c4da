"""Operators without weights: signatures, reindexings, pointwise functions, reductions and selection."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from hypergraph.errors import AxisError
from hypergraph.exact import Exact, Irrational, snap
from hypergraph.index import Ix, Shape, positions
from hypergraph.ops import POINTWISE
from hypergraph.terms.axes import Axes, Axis, Pattern, Size, axes, axis_of, bind, label, pattern, shape_of, size_of
from hypergraph.terms.term import Broadcasted, Composed, Parallel, Rearrangement, Term, Weave
from hypergraph.wire import unflatten

Ends = Sequence[Weave]


def leaf(operator: str, inputs: Ends, outputs: Ends, text: str = "", requires: Shape = (), /, **params: Any) -> Term:
    return Broadcasted(operator, tuple(inputs), tuple(outputs), tuple(params.items()), requires, text)


def over(dtype: str, *targets: Axis, bound: Ix | None = None) -> Weave:
    """An array that an operator sees whole."""
    return Weave(dtype, targets, tuple(range(len(targets))), bound=bound)


def woven(dtype: str, signature: str, sizes: Mapping[str, Size]) -> Weave:
    """An array with its targets in brackets, such as "[channel] height width"."""
    shape = pattern(signature)
    if not shape.targets:
        raise AxisError(f"mark the axes to work on with brackets, as in '[a] b', in {signature!r}")
    every = shape.axes(bind([shape], sizes))
    batch = [axis for k, axis in enumerate(every) if k not in shape.targets]
    return Weave(dtype, every, shape.targets, positions(shape_of(batch)))


def exact(value: float | Fraction | Irrational) -> Exact:
    if isinstance(value, Fraction | Irrational):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise AxisError(f"expected a number, but was given {value!r}")
    return Fraction(int(value)) if isinstance(value, numbers.Integral) else snap(float(value))


def typed(shape: Axes, dtype: str = "real") -> Term:
    """The identity on one wire, which states its last axes and its datatype."""
    whole = axes(shape)
    source = Weave(dtype, whole, (), positions(shape_of(whole)))
    return leaf("view", [source], [Weave(dtype, whole)], f"typed({list(whole)}, {dtype!r})")


def reindex(inputs: Axes, outputs: Axes, where: Callable[..., Sequence[Ix]], *, padded: bool = False) -> Term:
    """`out[p] = x[where(*p)]`, for a quasi-affine `where`. If `padded`, what lies outside is empty."""
    before, after = axes(inputs), axes(outputs)
    point = tuple(size_of(x) for x in where(*positions(shape_of(after))))
    text = f"reindex({list(before)} -> {list(after)})"
    return leaf("view", [Weave("any", before, (), point, padded)], [Weave("any", after)], text)


def einsum(signature: str, /, **sizes: Size) -> Term:
    """A product of arrays, summed over the labels that the result lacks: `einsum("q d, x d -> q x")`."""
    operands, result, bound = _signature(signature, sizes)
    summed = list(dict.fromkeys(name for p in operands for name in p.labels if name not in result.labels))
    text = f"einsum({signature!r})"
    if len(operands) == 1 and not summed:
        return _view(operands[0], result, bound, text)
    batch_axes = tuple(bound[name] for name in result.labels)
    at = dict(zip(result.labels, positions(shape_of(batch_axes)), strict=True))
    weaves = [
        Weave(
            "any",
            tuple(bound[name] for name in p.labels),
            tuple(k for k, name in enumerate(p.labels) if name in summed),
            tuple(at[name] for name in p.labels if name in at),
        )
        for p in operands
    ]
    labels = tuple(tuple(summed.index(name) for name in p.labels if name in summed) for p in operands)
    product = leaf("einsum", weaves, [Weave("any", batch_axes)], text, signature=labels)
    if all(len(group) == 1 for p in (*operands, result) for group in p.groups):
        return product
    split = Parallel(tuple(_view(p, _ungrouped(p), bound, text) for p in operands))
    return Composed((split, product, _view(_ungrouped(result), result, bound, text)))


def view(signature: str, /, **sizes: Size) -> Term:
    """Transpose, split, merge, repeat or take a diagonal: `view("x (h d) -> h x d", h=8)`."""
    operands, result, bound = _signature(signature, sizes)
    if len(operands) != 1 or not set(operands[0].labels) <= set(result.labels):
        raise AxisError(f"a view has one operand and keeps all its axes, unlike {signature!r}; einsum can sum")
    return _view(operands[0], result, bound, f"view({signature!r})")


def _signature(text: str, sizes: Mapping[str, Size]) -> tuple[list[Pattern], Pattern, dict[str, Axis]]:
    if text.count("->") != 1:
        raise AxisError(f"the signature {text!r} needs one '->', as in 'i k, k j -> i j'")
    left, right = text.split("->")
    operands, result = [pattern(part) for part in left.split(",")], pattern(right)
    if len(set(result.labels)) != len(result.labels) or any(p.targets for p in (*operands, result)):
        raise AxisError(f"the signature {text!r} must have no brackets, and a result with distinct axes")
    return operands, result, bind([*operands, result], sizes)


def _ungrouped(shape: Pattern) -> Pattern:
    """Repeated labels stay repeated in the operand of a product, so here each gets an axis."""
    return Pattern(tuple((name,) for name in shape.labels), ())


def _view(source: Pattern, result: Pattern, bound: Mapping[str, Axis], text: str) -> Term:
    after = result.axes(bound)
    at: dict[str, Ix] = {}
    for group, position in zip(result.groups, positions(shape_of(after)), strict=True):
        at |= zip(group, unflatten(position, [bound[name].size for name in group]), strict=True)
    point: list[Ix] = []
    for group in source.groups:
        point.append(0)
        for name in group:
            point[-1] = point[-1] * bound[name].size + at[name]
    return leaf("view", [Weave("any", source.axes(bound), (), tuple(point))], [Weave("any", after)], text)


def split(*lengths: Size, along: str = "[a]") -> Term:
    """Cut an axis into consecutive parts, one wire each."""
    weave, parts = _one_target("any", along), [axis_of(length) for length in lengths]
    (k,), total = weave.targets, sum(shape_of(parts), 0)
    whole = (*weave.axes[:k], Axis(f"({' + '.join(p.name for p in parts)})", total), *weave.axes[k + 1 :])
    pieces: list[Term] = []
    start: Ix = 0
    for part in parts:
        after = (*whole[:k], part, *whole[k + 1 :])
        point = [x + start if n == k else x for n, x in enumerate(positions(shape_of(after)))]
        pieces.append(leaf("view", [Weave("any", whole, (), tuple(point))], [Weave("any", after)], f"split{(*parts,)}"))
        start += part.size
    return Composed((Rearrangement((0,) * len(parts), 1), Parallel(tuple(pieces))))


def concat(count: int = 2, along: str = "[a]") -> Term:
    """Join arrays end to end along the marked axis."""
    weave = _one_target("any", along)
    (k,) = weave.targets
    parts = [label(f"{weave.axes[k].name}{'′' * n}") for n in range(count)]
    whole = Axis(f"({' + '.join(p.name for p in parts)})", sum(shape_of(parts), 0))
    *inputs, output = (
        Weave("any", (*weave.axes[:k], axis, *weave.axes[k + 1 :]), (k,), weave.reindexing) for axis in (*parts, whole)
    )
    return leaf("concat", inputs, [output])


def _one_target(dtype: str, signature: str) -> Weave:
    weave = woven(dtype, signature, {})
    if len(weave.targets) != 1:
        raise AxisError(f"mark exactly one axis in {signature!r}")
    return weave


def fill(value: float = 0) -> Term:
    """Put a number in the empty entries that padding or a sparse axis has made."""
    return leaf("fill", [over("any")], [over("any")], value=exact(value))


def elementwise(name: str) -> Term:
    """A function of each entry, such as "relu", "silu", "gelu", "tanh", "exp", "maximum" or "where"."""
    if name not in POINTWISE:
        raise AxisError(f"there is no pointwise function {name!r}; there are: {', '.join(POINTWISE)}")
    function = POINTWISE[name]
    value = over({"float": "real", "bool": "bool"}.get(function.on, "any"))
    inputs = [over("bool"), value, value] if name == "where" else [value] * (function.arity or 2)
    return leaf("pointwise", inputs, [over("bool") if function.test else value], name, name=name)


def add(count: int = 2) -> Term:
    return leaf("add", [over("any")] * count, [over("any")])


def multiply(count: int = 2) -> Term:
    return leaf("einsum", [over("any")] * count, [over("any")], "multiply", signature=((),) * count)


def constant(value: float | Fraction | Size, power: float = 1) -> Term:
    """`value ** power`, with whatever axes its user needs. `value` may be a size."""
    number = exact(value) if isinstance(value, numbers.Real | Irrational) else size_of(value)  # type: ignore[arg-type]
    text = f"constant({value})" if power == 1 else f"constant({value}, {power})"
    return leaf("constant", [], [over("real")], text, value=number, power=exact(power))


def scale(value: float | Fraction | Size, power: float = 1) -> Term:
    """Multiply by `value ** power`: `scale(d, -0.5)`."""
    return Composed((Parallel((Rearrangement((0,), 1), constant(value, power))), multiply()))


def cast(dtype: str) -> Term:
    return leaf("cast", [over("any")], [over(dtype)], f"cast({dtype!r})")


def reduce(name: str, signature: str = "[a]", /, **sizes: Size) -> Term:
    """The "sum", "mean", "max", "min" or "prod" over the marked axes."""
    if name not in ("sum", "mean", "max", "min", "prod"):
        raise AxisError(f"there is no reduction {name!r}; there are: sum, mean, max, min, prod")
    weave = woven("real" if name == "mean" else "any", signature, sizes)
    ends = [weave], [Weave(weave.dtype, tuple(weave.axes[k] for k in weave.batch))], f"reduce({name!r}, {signature!r})"
    return leaf("einsum", *ends, signature=(tuple(range(len(weave.targets))),)) if name == "sum" else leaf(name, *ends)


def softmax(signature: str = "[a]", /, *, log: bool = False, **sizes: Size) -> Term:
    """Over the marked axes together: `softmax("[a] b")` normalises the columns of a matrix."""
    weave = woven("real", signature, sizes)
    return leaf("softmax", [weave], [weave], f"softmax({signature!r})", log=log)


def shares(signature: str = "[a]", /, *, eps: float = 0, **sizes: Size) -> Term:
    """`x / (sum(x) + eps)` over the marked axes."""
    weave = woven("real", signature, sizes)
    return leaf("shares", [weave], [weave], eps=exact(eps))


def causal_mask(fill: float = -math.inf) -> Term:
    """On scores `[query, key]`, before a softmax: hide later keys. The last query sees every key."""
    scores = over("real", label("query"), label("key"))
    return leaf("causal_mask", [scores], [scores], fill=exact(fill))


def causal_weights() -> Term:
    """On weights `[query, key]`, after a softmax: zero the later keys, and divide each row by its sum + 1e-8."""
    weights = over("real", label("query"), label("key"))
    return leaf("causal_weights", [weights], [weights])


def top_k(k: Size) -> Term:
    """The `k` largest entries of the last axis, largest first, and then their positions."""
    whole, part = label("a"), axis_of(k)
    results = [over("real", part), over("integer", part, bound=whole.size)]
    return leaf("top_k", [over("real", whole)], results, f"top_k({part})", (whole.size - part.size,))


def select() -> Term:
    """From positions `[k]` and values `[a]`, the values at those positions."""
    whole, part = label("a"), label("k")
    return leaf("select", [over("integer", part, bound=whole.size), over("real", whole)], [over("real", part)])


def sparse() -> Term:
    """From values `[k]` and distinct positions `[k]`, a sparse axis: the other entries are empty."""
    whole, part = label("a"), label("k")
    return leaf("sparse", [over("real", part), over("integer", part, bound=whole.size)], [over("real", whole)])


def chosen() -> Term:
    """From positions `[k]`, the boolean mask of those positions."""
    whole = label("a")
    return leaf("chosen", [over("integer", label("k"), bound=whole.size)], [over("bool", whole)])
