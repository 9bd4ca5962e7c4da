"""The derivative of each primitive, and of the defined operators that have a better one than their definition's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import DEFINITIONS, along, define
from hypergraph.index import Ix, product
from hypergraph.ops.formula import COTANGENT, OPERANDS, RESULT
from hypergraph.passes.axes import inlined, keep, spread, used
from hypergraph.wire import Array, Wire


class Share(NamedTuple):
    """Part of the gradient of an array: the product of some factors of its shape."""

    of: Array
    factors: list[Array]


Derivative: TypeAlias = Callable[[Wire, Array], Iterator[Share]]
"""From an edge and the gradient of its result, the shares of its operands."""

_GEOMETRY = ("stride", "padding", "dilation")
DERIVATIVES: dict[str, Derivative] = {}
"""By the kind of a primitive, or the name of a defined operator."""


def _derivative(name: str) -> Callable[[Derivative], Derivative]:
    return lambda function: DERIVATIVES.setdefault(name, function)


def _over_targets(x: Array, wire: Wire) -> Array:
    """An array over an edge's batch axes, repeated along the target axes of its first operand."""
    return spread(x, range(x.rank), wire.operands[0].shape)


def _total(x: Array, wire: Wire) -> Array:
    return _over_targets(b.contract([x], len(wire.targets)), wire)


@_derivative("map")
def _map(wire: Wire, gradient: Array) -> Iterator[Share]:
    function, operands = ops.POINTWISE[wire.op.label], wire.operands
    variables = {**dict(zip(OPERANDS, operands, strict=False)), RESULT: wire.array, COTANGENT: gradient}
    for x, formula in zip(operands, function.derivative, strict=True):
        if formula is not None:
            yield Share(x, [b.computed(formula, variables)])


@_derivative("cast")
def _cast(wire: Wire, gradient: Array) -> Iterator[Share]:
    (x,) = wire.operands
    yield Share(x, [b.cast(gradient, x.dtype)])


@_derivative("contract")
def _contract(wire: Wire, gradient: Array) -> Iterator[Share]:
    for k, x in enumerate(wire.operands):
        yield Share(x, [_over_targets(gradient, wire), *wire.operands[:k], *wire.operands[k + 1 :]])


@_derivative("reduce")
def _reduce(wire: Wire, gradient: Array) -> Iterator[Share]:
    (x,), gradient = wire.operands, _over_targets(gradient, wire)
    if wire.op.extreme:
        # Entries that tie share the gradient evenly.
        wins = b.cast(b.pointwise("eq", x, _over_targets(wire.array, wire)), x.dtype)
        yield Share(x, [b.div(gradient, _total(wins, wire)), wins])
        return
    # The product of the other entries, with no division by a zero.
    is_zero = b.pointwise("eq", x, 0)
    zeros, nonzero = b.cast(is_zero, "int64"), b.where(is_zero, 1, x)
    others = b.div(b.reduce("prod", nonzero, range(wire.batch_rank, x.rank), keep=True), nonzero)
    yield Share(x, [gradient, b.where(b.pointwise("eq", _total(zeros, wire), zeros), others, 0)])


@_derivative("concat")
def _concat(wire: Wire, gradient: Array) -> Iterator[Share]:
    start: Ix = 0
    for x in wire.operands:
        yield Share(x, [gradient.narrow(-1, start, x.shape[-1])])
        start += x.shape[-1]


@_derivative("gather")
def _gather(wire: Wire, gradient: Array) -> Iterator[Share]:
    """The batch axes along which the source repeats, as an embedding's table does, all write to one table."""
    source, *indices = wire.operands
    if len(indices) == 1 and all(source.uses(k) or n == 1 for k, n in enumerate(wire.shape)):
        # Each row gives one entry. As a comparison and not a scatter, this tiles with what is around it.
        is_picked = b.pointwise("eq", _over_targets(b.cast(indices[0], "int64"), wire), b.arange(wire.targets[0]))
        yield Share(source, [b.where(is_picked, _over_targets(gradient, wire), 0)])
        return
    own = sorted(k for k in used(source) if k < wire.batch_rank)
    shared = [k for k in range(wire.batch_rank) if k not in own]
    table = keep(source, [*own, *range(wire.batch_rank, source.rank)])
    flat = b.cast(indices[0], "int64")
    for index, extent in zip(indices[1:], wire.targets[1:], strict=True):
        flat = b.add(b.mul(flat, extent), b.cast(index, "int64"))
    lead = table.shape[: len(own)]
    rows = (*lead, product(wire.shape[k] for k in shared))
    index, values = (keep(x, own + shared).reshape(rows) for x in (flat, gradient))
    zeros = b.constant(0, source.dtype, (*lead, product(wire.targets)))
    yield Share(table, [b.scatter(zeros, index, values, -1, add=True).reshape(table.shape)])


@_derivative("scatter")
def _scatter(wire: Wire, gradient: Array) -> Iterator[Share]:
    base, index, source = wire.operands
    overwritten = b.scatter(gradient, index, b.constant(0, source.dtype, source.shape), -1)
    yield Share(base, [gradient if wire.op == ops.Scatter(add=True) else overwritten])
    yield Share(source, [b.take_along(gradient, index, -1)])


@_derivative("softmax")
def _softmax(wire: Wire, gradient: Array) -> Iterator[Share]:
    mean = _over_targets(b.contract([gradient, wire.array], 1), wire)
    yield Share(wire.operands[0], [wire.array, b.sub(gradient, mean)])


@_derivative("log_softmax")
def _log_softmax(wire: Wire, gradient: Array) -> Iterator[Share]:
    yield Share(wire.operands[0], [b.sub(gradient, b.mul(b.pointwise("exp", wire.array), _total(gradient, wire)))])


@_derivative("logsumexp")
def _logsumexp(wire: Wire, gradient: Array) -> Iterator[Share]:
    (x,) = wire.operands
    yield Share(x, [_over_targets(gradient, wire), b.pointwise("exp", b.sub(x, _over_targets(wire.array, wire)))])


@_derivative("cumsum")
def _cumsum(wire: Wire, gradient: Array) -> Iterator[Share]:
    def flipped(x: Array) -> Array:
        return x.narrow(-1, x.shape[-1] - 1, x.shape[-1], -1)

    yield Share(wire.operands[0], [flipped(along("cumsum", flipped(gradient), -1))])


@_derivative("cummax")
def _cummax(wire: Wire, gradient: Array) -> Iterator[Share]:
    """Of entries that tie, the latest has the gradient."""
    (x,) = wire.operands
    records = b.where(b.pointwise("eq", x, wire.array), b.cast(b.arange(x.shape[-1]), "float64"), 0)
    latest = b.cast(along("cummax", records, -1), "int64")
    yield Share(x, [b.scatter(b.constant(0, x.dtype, x.shape), latest, gradient, -1, add=True)])


def _options(wire: Wire) -> dict[str, Any]:
    assert isinstance(wire.op, ops.Defined)
    return dict(wire.op.params)


def _swapped(kernel: Array, rank: int, groups: int) -> Array:
    """The kernel of the transposed map: within each group, the input and output channels trade places."""
    outs, ins = kernel.shape[rank] // groups, kernel.shape[rank + 1]
    shape = (*kernel.shape[:rank], ins * groups, outs, *kernel.shape[rank + 2 :])

    def source(*p: Ix) -> tuple[Ix, ...]:
        return (*p[:rank], p[rank] // ins * outs + p[rank + 1], p[rank] % ins, *p[rank + 2 :])

    return kernel.reindex(shape, source)


def _kernel_share(x: Array, kernel: Array, rank: int, options: dict[str, Any], gradient: Array) -> Share:
    """A convolution is one contraction of windows with taps, so the taps' gradient is another."""
    windows, taps = inlined(DEFINITIONS["convolution"].body(rank, x, kernel, **options))
    return Share(taps, [spread(gradient, range(gradient.rank), taps.shape), windows])


@_derivative("convolution")
def _convolution(wire: Wire, gradient: Array) -> Iterator[Share]:
    (x, kernel), rank, options = wire.operands, wire.batch_rank, _options(wire)
    spans = zip(x.shape[rank + 1 :], kernel.shape[rank + 2 :], *(options[key] for key in _GEOMETRY), strict=True)
    unread = tuple(
        (n + 2 * padding - dilation * (taps - 1) - 1) % stride for n, taps, stride, padding, dilation in spans
    )
    operands = [gradient, _swapped(kernel, rank, options["groups"])]
    yield Share(x, [define("transposed_convolution", operands, rank, **options, output_padding=unread)])
    yield _kernel_share(x, kernel, rank, options, gradient)


@_derivative("transposed_convolution")
def _transposed_convolution(wire: Wire, gradient: Array) -> Iterator[Share]:
    (x, kernel), rank = wire.operands, wire.batch_rank
    options = {key: value for key, value in _options(wire).items() if key != "output_padding"}
    swapped = _swapped(kernel, rank, options["groups"])
    result = define("convolution", [gradient, swapped], rank, **options)
    # An output padding beyond the stride makes room for more windows than `x` has entries.
    padded = x
    for k in range(rank + 1, x.rank):
        padded, result = b.pad(padded, k, 0, result.shape[k] - x.shape[k]), result.narrow(k, 0, x.shape[k])
    yield Share(x, [result])
    yield _kernel_share(gradient, swapped, rank, options, padded)
