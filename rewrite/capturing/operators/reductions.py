"""Sums, extremes, moments, norms, running totals and sorting."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

from hypergraph import build as b
from hypergraph import definitions
from hypergraph.dtypes import is_float
from hypergraph.index import Ix, nonnegative, positions, product
from hypergraph.wire import Array
from rewrite.capturing.operators.elementwise import minus, power
from rewrite.capturing.operators.registry import Call, axes_of, handles, require, widened
from rewrite.capturing.positional import combine, convert, join, negate


@handles("prod")
@handles("sum mean", "linear")
def _total(call: Call, x: Array, dim: Any = None, keep: bool = False) -> Array:
    require(call.dtype != "bool")
    axes = axes_of(x, dim)
    if call.name == "mean" and axes:
        # The sum could overflow 16 bits where the mean does not.
        total = b.reduce("sum", widened(call.array(x)), axes, keep)
        return call.array(b.divide(total, product(x.shape[k] for k in axes)))
    return b.reduce("prod" if call.name == "prod" else "sum", call.array(x), axes, keep)


@handles("amax amin max.default min.default")
def _extreme(call: Call, x: Array, dim: Any = None, keep: bool = False) -> Array:
    return b.reduce(call.name[-3:], x, axes_of(x, dim), keep)


@handles("aminmax")
def _both_extremes(call: Call, x: Array, *, dim: int | None = None, keepdim: bool) -> list[Array]:
    return [b.reduce(name, x, axes_of(x, dim), keepdim) for name in ("min", "max")]


@handles("any all")
def _quantify(call: Call, x: Array, dim: Any = None, keep: bool = False) -> Array:
    require(dim != [] and 0 not in x.shape)
    x = convert(x, "bool")
    if (value := b.value_of(x)) is not None:
        return b.constant(value, call.dtype, call.shape)
    return call.array(b.reduce("max" if call.name == "any" else "min", x, axes_of(x, dim), keep))


def _ranked(x: Array, count: Ix, dim: int, largest: bool, stable: bool, sorts: bool = False) -> Array:
    """A sort takes NaN to be the largest number, while a search for either extreme finds it first."""
    require(x.rank)
    key = x if is_float(x.dtype) else convert(x, "int64")
    return b.top_positions(
        key if largest else minus(key), count, dim, stable, sorts and not largest and is_float(x.dtype)
    )


@handles("argmax argmin", ignores="keepdim")
def _argmax(call: Call, x: Array, dim: int | None) -> Array:
    x, dim = (x.reshape([product(x.shape)]), 0) if dim is None else (x, dim)
    return _ranked(x, 1, dim, call.name == "argmax", True).reshape(call.shape)


@handles("max.dim min.dim")
def _extreme_and_place(call: Call, x: Array, dim: int, keep: bool) -> list[Array]:
    place = _ranked(x, 1, dim, call.name == "max", True).reshape(call.shape)
    return [b.reduce(call.name, x, [dim], keep), place]


@handles("topk")
def _topk(call: Call, x: Array, count: Ix, dim: int, largest: bool, ordered: bool) -> list[Array]:
    if not ordered:
        call.context.note("topk(sorted=False) gives its results in sorted order")
    places = _ranked(x, count, dim, largest, False, sorts=True)
    return [b.take_along(x, places, dim), places]


@handles("sort argsort")
def _sort(call: Call, x: Array, *, stable: bool = False, dim: int, descending: bool) -> Any:
    require(x.rank)
    places = _ranked(x, x.shape[dim], dim, descending, stable, sorts=True)
    return places if call.name == "argsort" else [b.take_along(x, places, dim), places]


@handles("kthvalue", ignores="keepdim")
def _kth(call: Call, x: Array, k: int, dim: int) -> list[Array]:
    places = _ranked(x, k, dim, False, False, sorts=True).narrow(dim, k - 1, 1)
    return [b.take_along(x, places, dim).reshape(call.shape), places.reshape(call.shape)]


@handles("softmax _safe_softmax special_softmax log_softmax special_log_softmax")
@handles("_softmax _log_softmax", ignores="half_to_float")
def _softmax(call: Call, x: Array, dim: int) -> Array:
    require(x.rank)
    x = call.array(x)
    if call.name == "_safe_softmax":
        return safe_softmax(call, x, dim)
    return definitions.along("log_softmax" if "log" in call.name else "softmax", x, dim)


def safe_softmax(call: Call, x: Array, dim: int) -> Array:
    """A fully masked row gives zeros, and no NaN in the gradient either."""
    empty = b.pointwise("eq", call.context.detach(b.reduce("max", x, [dim], keep=True)), -math.inf)
    return b.where(empty, 0, definitions.along("softmax", b.where(empty, 0, x), dim))


@handles("logsumexp special_logsumexp", ignores="keepdim")
def _logsumexp(call: Call, x: Array, dim: Any) -> Array:
    axes = axes_of(x, dim)
    moved, batch_rank = b.to_back(call.array(x), axes), x.rank - len(axes)
    rows = moved.reshape((*moved.shape[:batch_rank], product(moved.shape[batch_rank:])))
    return definitions.define("logsumexp", [rows], batch_rank).reshape(call.shape)


@handles("logaddexp")
def _logaddexp(call: Call, x: Array, y: Array) -> Array:
    both = b.concat([part.insert(-1) for part in b.broadcast(call.array(x), call.array(y))], -1)
    return definitions.define("logsumexp", [both], both.rank - 1)


@handles("cumsum", "linear")
def _cumsum(call: Call, x: Array, dim: int) -> Array:
    x = call.array(x)
    if not x.rank or b.value_of(x) == 0:
        return x
    if isinstance(b.value_of(x), Fraction):
        return combine("mul", x, call.array(b.position(x.shape, positions(x.shape)[dim] + 1)))
    return definitions.along("cumsum", x, dim)


@handles("cumprod logcumsumexp")
def _running(call: Call, x: Array, dim: int) -> Array:
    return definitions.along(call.name, call.array(x), dim) if x.rank else call.array(x)


@handles("cummax cummin")
def _running_extreme(call: Call, x: Array, dim: int) -> list[Array]:
    require(x.rank and is_float(x.dtype))
    signed = minus if call.name == "cummin" else lambda y: y
    rows = definitions.prefixes(signed(x).move(dim, -1), -math.inf)
    # Of equal entries the last counts, so each prefix is searched from its end.
    *lead, i, j = positions(rows.shape)
    backwards = rows.reindex(rows.shape, [*lead, i, (i - j) % rows.shape[-1]])
    places = b.sub(b.arange(x.shape[dim]), b.top_positions(backwards, 1, -1, True).select(-1, 0))
    return [signed(definitions.along("cummax", signed(x), dim)), places.move(-1, dim)]


@handles("diff")
def _diff(call: Call, x: Array, times: int, dim: int, before: Array | None, after: Array | None) -> Array:
    x = join([call.array(part) for part in (before, x, after) if part is not None], dim)
    for _ in range(times):
        require(x.shape[dim] != 0)
        later, earlier = (x.narrow(dim, start, x.shape[dim] - 1) for start in (1, 0))
        x = negate(b.pointwise("eq", later, earlier)) if x.dtype == "bool" else combine("add", later, minus(earlier))
    return x


def moments(x: Array, axes: list[int], correction: Any = 0) -> tuple[Array, Array]:
    """The mean and the variance, with the axes kept."""
    mean = b.reduce("mean", x, axes, keep=True)
    centred = b.sub(x, mean)
    count = b.constant(product(x.shape[k] for k in axes), x.dtype)
    freedom = combine("add", count, b.constant(-correction, x.dtype))
    require(not isinstance(left := b.value_of(freedom), Fraction) or left > 0)
    return mean, b.div(b.reduce("sum", b.mul(centred, centred), axes, keep=True), freedom)


def root(x: Array) -> Array:
    """The square root in a norm, which has the gradient zero at zero. `relu` stops the infinite one there."""
    return b.pointwise("sqrt", b.pointwise("relu", x))


@handles("var std var_mean std_mean", ignores="keepdim")
def _variance(call: Call, x: Array, *, dim: Any = None, unbiased: bool | None = None, correction: Any = 1) -> Any:
    mean, variance = moments(widened(x), axes_of(x, dim), correction if unbiased is None else unbiased)
    spread = call.array(root(variance) if call.name.startswith("std") else variance).reshape(call.shape)
    return [spread, call.array(mean).reshape(call.shape)] if call.name.endswith("mean") else spread


def vector_norm(call: Call, x: Array, order: Any, axes: list[int]) -> Array:
    """With the axes kept, and in float32 at least."""
    x = widened(x)
    if order == 2:
        return root(b.reduce("sum", b.mul(x, x), axes, keep=True))
    if order == 0:
        return b.reduce("sum", convert(convert(x, "bool"), x.dtype), axes, keep=True)
    size = b.pointwise("abs", x)
    if order in (1, math.inf, -math.inf):
        return b.reduce("sum" if order == 1 else "max" if order > 0 else "min", size, axes, keep=True)
    require(order > 1)
    total = b.reduce("sum", power(size, call.array(order, x.dtype)), axes, keep=True)
    return power(b.pointwise("relu", total), call.array(1 / order, x.dtype))


@handles("linalg_vector_norm norm", ignores="keepdim")
def _norm(call: Call, x: Array, order: Any, dim: Any = None) -> Array:
    norm = vector_norm(call, call.array(x), 2 if order is None else order, axes_of(x, dim))
    return call.array(norm).reshape(call.shape)


@handles("dist")
def _dist(call: Call, x: Array, y: Array, order: Any) -> Array:
    return _norm(call, b.sub(call.array(x), call.array(y)), order)


@handles("cdist _cdist_forward")
def _cdist(call: Call, x: Array, y: Array, order: float, mode: Any) -> Array:
    # torch's modes: by a matrix product if either side has over 25 rows, always, and never.
    is_small = all(nonnegative(25 - z.shape[-2]) for z in (x, y))
    if order == 2 and (mode == 1 or (mode in (0, None) and not is_small)):
        x, y = call.array(x), call.array(y)
        left, right = (b.reduce("sum", b.mul(z, z), [-1]) for z in (x, y))
        return root(b.add(b.add(b.matmul(b.mul(x, -2), y.move(-1, -2)), right.insert(-2)), left.insert(-1)))
    gaps = b.sub(x.insert(-2), y.insert(-3))
    return call.array(vector_norm(call, gaps, order, [gaps.rank - 1])).reshape(call.shape)


@handles("cosine_similarity")
def _cosine(call: Call, x: Array, y: Array, dim: int, eps: float) -> Array:
    both = b.broadcast(call.array(x), call.array(y))
    axes = axes_of(both[0], dim)
    norms = [b.pointwise("clamp_min", call.array(vector_norm(call, z, 2, axes)), call.array(eps)) for z in both]
    return b.reduce("sum", b.mul(*map(b.div, both, norms)), axes)
