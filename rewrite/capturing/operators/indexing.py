"""Reading and writing at positions that are themselves tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import along
from hypergraph.dtypes import is_float, is_integer
from hypergraph.index import Ix, exact_quotient, nonnegative, positions, product
from hypergraph.wire import Array
from rewrite.capturing.operators.registry import Call, handles, require, widened
from rewrite.capturing.operators.views import from_front, replace_slice, slice_start
from rewrite.capturing.positional import combine, convert, negate, select, wrapped

_MAX_EDGES = 256
_MAX_PAIRS = 1 << 20


def _gather(source: Array, indices: Sequence[Array]) -> Array:
    """As `build.gather`. An axis along which the source does not vary needs no index."""
    indices, lead = b.broadcast(*indices), source.rank - len(indices)
    zero = b.constant(0, "int64", indices[0].shape)
    return b.gather(source, [x if source.uses(lead + k) else zero for k, x in enumerate(indices)])


def _looked_up(x: Array, axes: Sequence[int], indices: Sequence[Array], place: int) -> Array:
    """`x` with `axes` indexed, and the axes of the indices put at `place` among the others."""
    indices = b.broadcast(*indices)
    source, others = b.to_back(x, axes), x.rank - len(axes)
    for _ in range(indices[0].rank):
        source = source.insert(place)
    for _ in range(others - place):
        indices = [index.insert(-1) for index in indices]
    return _gather(source, indices)


def _advanced(x: Array, indices: Sequence[Array | None]) -> tuple[list[int], list[Array], int]:
    """The axes that are indexed, their indices, and where numpy's rule puts the indices' own axes."""
    given = {k: index for k, index in enumerate(indices) if index is not None}
    require(given and all(index.dtype not in ("bool", "uint8") for index in given.values()))
    axes = list(given)
    adjacent = axes[-1] - axes[0] == len(axes) - 1
    return axes, b.broadcast(*(wrapped(index, x.shape[k]) for k, index in given.items())), axes[0] if adjacent else 0


def _unmasked(call: Call, x: Array, indices: Sequence[Array | None]) -> tuple[Array, Sequence[Array | None]]:
    """Indexing by one mask, as indexing the axes that it covers, flattened, by the positions that it selects."""
    given = [(k, index) for k, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype != "bool":
        return x, indices
    ((k, mask),) = given
    flat = x.reshape((*x.shape[:k], product(mask.shape), *x.shape[k + mask.rank :]))
    return flat, [*[None] * k, call.context.selected(mask)]


@handles("index _unsafe_index")
def _index(call: Call, x: Array, indices: Sequence[Array | None]) -> Array:
    x, indices = _unmasked(call, x, indices)
    return _looked_up(x, *_advanced(x, indices))


@handles("masked_select")
def _masked_select(call: Call, x: Array, mask: Array) -> Array:
    x, mask = b.broadcast(x, mask)
    return _index(call, x, [mask])


@handles("nonzero argwhere nonzero_numpy where.default")
def _nonzero(call: Call, x: Array) -> Array | list[Array]:
    require(x.rank)
    flat = call.context.selected(convert(x, "bool"))
    rows = [
        flat if k == x.rank - 1 else b.pointwise("floordiv", flat, product(x.shape[k + 1 :])) for k in range(x.rank)
    ]
    rows[1:] = [b.pointwise("mod", row, extent) for row, extent in zip(rows[1:], x.shape[1:], strict=True)]
    return b.concat([row.insert(1) for row in rows], 1) if call.name in ("nonzero", "argwhere") else rows


@handles("index_select")
def _index_select(call: Call, x: Array, dim: int, index: Array) -> Array:
    require(x.rank)
    return _looked_up(x, [dim], [convert(index, "int64")], dim % x.rank).reshape(call.shape)


@handles("embedding")
def _embedding(call: Call, table: Array, index: Array, padding: int, by_frequency: bool, sparse: bool) -> Array:
    require(not by_frequency and not sparse)
    index = convert(index, "int64")
    rows = _looked_up(table, [0], [index], 0)
    if padding < 0 or (frozen := call.context.detach(rows)) == rows:
        return rows
    return b.where(combine("eq", index, b.constant(padding, "int64")).insert(-1), frozen, rows)


@handles("embedding_bag.padding_idx")
def _bags(
    call: Call,
    table: Array,
    index: Array,
    starts: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Array | None,
    has_end: bool,
    padding: int | None,
) -> list[Array]:
    """Only bags of one length, as a 2-D input gives. The other three results serve only torch's backward pass."""
    count = call.shape[0]
    length = exact_quotient(index.shape[0], count)
    require(length is not None and mode in (0, 1) and not (by_frequency or sparse or has_end) and padding is None)
    assert length is not None
    require(convert(starts, "int64") == b.position((count,), positions((count,))[0] * length))
    call.context.note("only the first result of embedding_bag is used")
    rows = _looked_up(table, [0], [convert(index, "int64")], 0)
    rows = rows if weights is None else b.mul(rows, weights.insert(-1))
    result = b.reduce("mean" if mode else "sum", widened(rows).reshape((count, length, table.shape[1])), [1])
    return [call.array(result), *(b.constant(0, kind.dtype, kind.shape) for kind in call.types[1:])]


@handles("masked_scatter")
def _masked_scatter(call: Call, x: Array, mask: Array, source: Array) -> Array:
    require(0 not in source.shape)
    x, mask = (y.expand(call.shape).reshape([product(call.shape)]) for y in (x, mask))
    places = b.pointwise("maximum", b.add(along("cumsum", convert(mask, "int64"), 0), -1), 0)
    return select(mask, _looked_up(source.reshape([product(source.shape)]), [0], [places], 0), x).reshape(call.shape)


def _cropped(x: Array, shape: Sequence[Ix], spared: int | None = None) -> Array:
    return x.reindex([x.shape[k] if k == spared else n for k, n in enumerate(shape)], lambda *p: p)


@handles("gather")
def _gather_along(call: Call, x: Array, dim: int, index: Array, *, sparse_grad: bool) -> Array:
    require(x.rank and x.rank == index.rank and not sparse_grad)
    k = dim % x.rank
    return _gather(_cropped(x, index.shape, k).move(k, -1).insert(k), [convert(index, "int64")])


@handles("take_along_dim")
def _take_along(call: Call, x: Array, index: Array, dim: int | None) -> Array:
    if dim is None:
        x, index, dim = x.reshape([product(x.shape)]), index.reshape([product(index.shape)]), 0
    return b.take_along(x, wrapped(index, x.shape[dim]), dim)


@handles("one_hot", ignores="num_classes")
def _one_hot(call: Call, index: Array) -> Array:
    return convert(combine("eq", index.insert(-1), b.arange(call.shape[-1])), call.dtype)


@handles("histc")
def _histogram(call: Call, x: Array, bins: Any, low: Any, high: Any) -> Array:
    """Only of whole numbers, as the bin of any other depends on rounding."""
    if isinstance(x.wire.op, ops.Cast) and x.dtype in ("float32", "float64"):
        x = x.over(x.wire.operands[0])
    require(is_integer(x.dtype) and all(isinstance(n, int) and abs(n) <= 1 << 10 for n in (bins, low, high)))
    require(low < high)
    x = convert(x, "int64").reshape([product(x.shape)])
    inside = b.pointwise("maximum", b.pointwise("minimum", x, high), low)
    place = b.add(inside, -low)
    if bins != high - low + 1:  # Otherwise each whole number has a bin to itself.
        place = b.pointwise("minimum", b.pointwise("floordiv", b.mul(place, bins), high - low), bins - 1)
    return b.scatter(b.constant(0, call.dtype, [bins]), place, call.array(b.pointwise("eq", x, inside)), 0, True)


@handles("bincount")
def _bincount(call: Call, x: Array, weights: Array | None, length: Ix) -> Array:
    """Only of entries that are known to be below `length`, as those of `topk` are."""
    require(call.shape == (length,))
    counted = call.array(1 if weights is None else call.context.detach(weights)).expand(x.shape)
    return b.scatter(b.constant(0, call.dtype, call.shape), convert(x, "int64"), counted, 0, True)


@handles("searchsorted.Tensor", ignores="out_int32")
def _search(call: Call, edges: Array, x: Array, *, right: bool, side: str | None = None) -> Array:
    """The number of edges that each entry has passed. NaN has passed them all."""
    require(edges.dtype == x.dtype != "bool" and nonnegative(_MAX_EDGES - edges.shape[-1]))
    call.context.note("the boundaries of searchsorted and bucketize are sorted")
    is_short = b.pointwise(
        "lt" if right or side == "right" else "le", x.insert(-1), edges.insert(-2) if x.rank else edges
    )
    return call.array(b.reduce("sum", convert(negate(is_short), "int64"), [-1]))


@handles("bucketize.Tensor", ignores="out_int32")
def _bucketize(call: Call, x: Array, edges: Array, *, right: bool) -> Array:
    return _search(call, edges, x, right=right)


def _scatter_extreme(name: str, x: Array, index: Array, source: Array, k: int, include_self: bool) -> Array:
    """Each place looks at every entry of the source, so this is only for small arrays."""
    require(is_float(x.dtype) and index.shape[:k] + index.shape[k + 1 :] == x.shape[:k] + x.shape[k + 1 :])
    require(nonnegative(_MAX_PAIRS - product(index.shape) * x.shape[k]))
    x, index, source = (y.move(k, -1) for y in (x, convert(index, "int64"), _cropped(source, index.shape)))
    hits = combine("eq", index.insert(-2), b.arange(x.shape[-1]).insert(1))
    offered = b.where(hits, source.insert(-2), -math.inf if name == "max" else math.inf)
    if include_self:
        return b.reduce(name, b.concat([x.insert(-1), offered], -1), [-1]).move(-1, k)
    return b.where(b.reduce("max", hits, [-1]), b.reduce(name, offered, [-1]), x).move(-1, k)


def _scattered(call: Call, x: Array, index: Array, source: Array, k: int, add: bool) -> Array:
    if not add and b.value_of(source) is None:
        call.context.note("where a scatter writes twice to one place, the later value stays")
    require(x.dtype != "bool" or not add)
    return b.scatter(x, index, source, k, add)


@handles("scatter scatter_add scatter_reduce")
def _scatter(
    call: Call, x: Array, dim: int, index: Array, source: Any, *, reduce: str | None = None, include_self: bool = True
) -> Array:
    require(x.rank and x.rank == index.rank and reduce in (None, "add", "sum", "mean", "amax", "amin"))
    if reduce in ("amax", "amin"):
        return _scatter_extreme(reduce[1:], x, index, source, dim % x.rank, include_self)
    if reduce == "mean" or not include_self:
        require(is_float(x.dtype))
        count = _scatter(call, b.constant(0, x.dtype, x.shape), dim, index, 1, reduce="sum")
        kept = x if include_self else b.where(b.pointwise("eq", count, 0), x, 0)
        total = _scatter(call, kept, dim, index, source, reduce="sum")
        return b.div(total, b.pointwise("maximum", b.add(count, int(include_self)), 1)) if reduce == "mean" else total
    k, source = dim % x.rank, call.array(source)
    source = _cropped(source, index.shape) if source.rank else source.expand(index.shape)
    add = call.name != "scatter" or reduce is not None
    corner = _scattered(call, _cropped(x, index.shape, k), convert(index, "int64"), source, k, add)
    for j in reversed(range(x.rank)):
        corner = replace_slice(_cropped(x, (*corner.shape[:j], *x.shape[j:])), corner, j, 0)
    return corner


@handles("index_fill")
def _index_fill(call: Call, x: Array, dim: int, index: Array, value: Any) -> Array:
    require(x.rank)
    places = wrapped(index, x.shape[dim]).reshape([product(index.shape)])
    hit = b.scatter(b.constant(0, "bool", [x.shape[dim]]), places, b.constant(1, "bool", places.shape), 0)
    return select(hit.reindex(x.shape, [positions(x.shape)[dim]]), call.array(value), x)


@handles("index_add index_copy")
def _index_write(call: Call, x: Array, dim: int, index: Array, source: Any, *, alpha: Any = 1) -> Array:
    require(x.rank)
    k, count = dim % x.rank, product(index.shape)
    index = convert(index, "int64")
    shape = (*x.shape[:k], count, *x.shape[k + 1 :])
    source = call.array(source) if alpha == 1 else b.mul(call.array(source), call.array(alpha))
    spread = index.reshape([count]).reindex(shape, [positions(shape)[k]])
    return _scattered(call, x, spread, source.expand(shape), k, call.name == "index_add")


@handles("index_put _unsafe_index_put")
def _index_put(call: Call, x: Array, indices: Sequence[Array | None], values: Array, add: bool) -> Array:
    values = call.array(values)
    given = [(k, index) for k, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == "bool":
        ((k, mask),) = given
        rest = x.rank - k - mask.rank
        if all(n == 1 for n in values.shape[: max(values.rank - rest, 0)]):
            values = values.reshape(values.shape[max(values.rank - rest, 0) :])
            return select(mask.reshape((*mask.shape, *[1] * rest)), b.add(x, values) if add else values, x)
    x, indices = _unmasked(call, x, indices)
    axes, places, at = _advanced(x, indices)
    base, others, inner = b.to_back(x, axes), x.rank - len(axes), places[0].shape
    flat = places[0]
    for k, place in zip(axes[1:], places[1:], strict=True):
        flat = b.add(b.mul(flat, x.shape[k]), place)
    lead = base.shape[:others]
    shape, rows = (*lead[:at], *inner, *lead[at:]), (*lead, product(inner))
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    values = b.to_back(values, range(at, at + len(inner))).reshape(rows)
    line = base.reshape((*lead, product(base.shape[others:])))
    result = _scattered(call, line, flat.reshape(rows[-1:]).expand(rows), values, -1, add).reshape(base.shape)
    order = [*(k for k in range(x.rank) if k not in axes), *axes]
    return result.permute([order.index(k) for k in range(x.rank)]).reshape(call.shape)


@handles("slice_scatter", ignores="end")
def _slice_scatter(call: Call, x: Array, value: Array, dim: int, start: Any, step: Ix) -> Array:
    k = dim % x.rank
    return replace_slice(x, call.array(value), k, slice_start(start, x.shape[k]), step)


@handles("select_scatter")
def _select_scatter(call: Call, x: Array, value: Array, dim: int, position: Any) -> Array:
    k = dim % x.rank
    return replace_slice(x, call.array(value).insert(k), k, from_front(position, x.shape[k]))


@handles("fill_diagonal")
def _fill_diagonal(call: Call, x: Array, value: Any, wrap: bool) -> Array:
    require(x.rank == 2 and not wrap)
    return select(combine("eq", *(b.position(x.shape, p) for p in positions(x.shape))), call.array(value), x)
