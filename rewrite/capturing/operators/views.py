"""Operators that only move entries about."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hypergraph import build as b
from hypergraph.index import Index, Ix, feasible, nonnegative, positions, product
from hypergraph.wire import Array, unflatten
from rewrite.capturing.loops.buffers import MAX_PIECES, pieces, read_back
from rewrite.capturing.operators.registry import Call, axes_of, handles, require
from rewrite.capturing.positional import join, select, wrapped
from rewrite.capturing.sizes import SizeError


def from_front(position: Any, extent: Ix) -> Ix:
    """A position that may count from the back."""
    require(isinstance(position, int | Index))
    if nonnegative(position):
        return position  # type: ignore[no-any-return]
    require(nonnegative(-1 - position))
    return position + extent  # type: ignore[no-any-return]


def slice_start(start: Any, extent: Ix) -> Ix:
    first = from_front(start or 0, extent)
    if nonnegative(-first):
        return 0
    if nonnegative(first - extent):
        return extent
    require(nonnegative(first) and nonnegative(extent - first))
    return first


def replace_slice(base: Array, value: Array, number: int, start: Ix, step: Ix = 1) -> Array:
    if step != 1 and value.shape[number] not in (0, 1):
        span = base.narrow(number, start, (value.shape[number] - 1) * step + 1)
        hit = b.holds(span.shape, -(positions(span.shape)[number] % step))
        value = select(hit, along(value, number, span.shape[number], lambda i: i // step), span)
    stop = start + value.shape[number]
    return join([*_pieces(base, number, 0, start), value, *_pieces(base, number, stop, base.shape[number])], number)


def _pieces(x: Array, k: int, start: Ix, stop: Ix) -> list[Array]:
    """A slice, cut where `x` was joined along that axis, so that tile-by-tile writes make one flat concatenation."""
    if stop == start:
        return []
    whole = x.narrow(k, start, stop - start)
    cut = pieces(whole, k % x.rank)
    return cut if len(cut) <= MAX_PIECES else [whole]


@handles("alias clone contiguous lift_fresh positive resolve_neg resolve_conj conj real", "linear")
def _same(call: Call, x: Array) -> Array:
    return x


@handles("detach", "linear")
def _detach(call: Call, x: Array) -> Array:
    return call.context.detach(x)


@handles("to _to_copy type_as", ignores="other")
def _to(call: Call, x: Array) -> Array:
    return call.array(x)


@handles("copy fill", "linear", ignores="self")
def _copy(call: Call, source: Any) -> Array:
    require(not call.examples["self"].is_complex() or isinstance(source, Array))
    return call.array(source).expand(call.shape)


@handles("view reshape _unsafe_view view_as reshape_as ravel", "linear", ignores="size shape other")
@handles("flatten unflatten unsqueeze", "linear", ignores="start_dim end_dim dim sizes")
def _reshape(call: Call, x: Array) -> Array:
    require(x.dtype == call.dtype)
    return x.reshape(call.shape)


@handles("squeeze", "linear")
def _squeeze(call: Call, x: Array, dim: Any = None) -> Array:
    for k in axes_of(x, dim) if dim != [] else ():
        if x.shape[k] != 1 and feasible([x.shape[k] - 1, 1 - x.shape[k]]):
            raise SizeError(f"the rank of the result depends on whether {x.shape[k]} is 1. Use reshape or indexing.")
    return x.reshape(call.shape)


@handles("expand expand_as broadcast_to", "linear", ignores="size other")
def _expand(call: Call, x: Array) -> Array:
    return x.expand(call.shape)


@handles("permute", "linear")
def _permute(call: Call, x: Array, order: list[int]) -> Array:
    return x.permute(order)


@handles("transpose swapaxes swapdims mT", "linear")
def _transpose(call: Call, x: Array, first: int = -2, second: int = -1) -> Array:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@handles("t numpy_T", "linear")
def _reverse_axes(call: Call, x: Array) -> Array:
    return x.permute(range(x.rank)[::-1])


@handles("movedim.int moveaxis.int", "linear")
def _move(call: Call, x: Array, source: int, destination: int) -> Array:
    return x.move(source, destination) if x.rank else x


@handles("select", "linear")
def _select(call: Call, x: Array, dim: int, position: Any) -> Array:
    if isinstance(position, Array):
        return b.gather(x.move(dim, -1), [wrapped(position, x.shape[dim])])
    return read_back(x.select(dim, from_front(position, x.shape[dim])))


@handles("slice", "linear", ignores="end")
def _slice(call: Call, x: Array, dim: int, start: Any, step: Ix) -> Array:
    return read_back(x.narrow(dim, slice_start(start, x.shape[dim]), call.shape[dim], step))


@handles("narrow.default", "linear")
def _narrow(call: Call, x: Array, dim: int, start: Any, length: Ix) -> Array:
    return x.narrow(dim, from_front(start, x.shape[dim]), length)


@handles("split split_with_sizes unsafe_split unsafe_split_with_sizes", "linear", ignores="split_size split_sizes")
@handles("chunk unsafe_chunk tensor_split.sections", "linear", ignores="chunks sections")
def _split(call: Call, x: Array, dim: int) -> list[Array]:
    lengths = [t.shape[dim] for t in call.types]
    return [x.narrow(dim, sum(lengths[:k], 0), length) for k, length in enumerate(lengths)]


@handles("unbind", "linear")
def _unbind(call: Call, x: Array, dim: int) -> list[Array]:
    return [x.select(dim, k) for k in range(len(call.types))]


@handles("cat concat concatenate", "linear")
def _cat(call: Call, pieces: list[Array], dim: int) -> Array:
    # An empty vector may be joined to anything.
    kept = [call.array(x) for x in pieces if x.rank == len(call.shape)]
    return join(kept, dim)


@handles("stack", "linear")
def _stack(call: Call, pieces: list[Array], dim: int) -> Array:
    return join([call.array(x).insert(dim) for x in pieces], dim)


def along(x: Array, dim: int, extent: Ix, source: Any) -> Array:
    """`out[..., i, ...] = x[..., source(i), ...]`."""
    k = dim % x.rank
    return x.reindex((*x.shape[:k], extent, *x.shape[k + 1 :]), lambda *p: (*p[:k], source(p[k]), *p[k + 1 :]))


@handles("repeat tile", "linear", ignores="repeats dims")
def _repeat(call: Call, x: Array) -> Array:
    require(0 not in x.shape)
    return x.reindex(call.shape, lambda *p: [i % n for i, n in zip(p[len(p) - x.rank :], x.shape, strict=True)])


@handles("repeat_interleave.self_int", "linear", ignores="output_size")
def _interleave(call: Call, x: Array, count: Ix, dim: int | None) -> Array:
    require(nonnegative(count - 1))
    x, dim = (x.reshape([product(x.shape)]), 0) if dim is None else (x, dim)
    return along(x, dim, call.shape[dim], lambda i: i // count)


@handles("flip", "linear")
def _flip(call: Call, x: Array, dims: list[int]) -> Array:
    for k in dims if x.rank else ():
        x = x.narrow(k, x.shape[k] - 1, x.shape[k], -1)
    return x


@handles("roll", "linear")
def _roll(call: Call, x: Array, shifts: list[Ix], dims: list[int]) -> Array:
    require(0 not in x.shape)
    x = x if dims else x.reshape([product(x.shape)])
    for shift, k in zip(shifts, dims or [0], strict=True):
        x = along(x, k, x.shape[k], lambda i, shift=shift, n=x.shape[k]: (i - shift) % n)
    return x.reshape(call.shape)


@handles("unfold", "linear", ignores="size")
def _windows(call: Call, x: Array, dim: int, step: Ix) -> Array:
    require(x.rank)
    k = dim % x.rank
    return x.reindex(call.shape, lambda *p: (*p[:k], p[k] * step + p[-1], *p[k + 1 : -1]))


@handles("diagonal", "linear")
def _diagonal(call: Call, x: Array, offset: int, first: int, second: int) -> Array:
    moved = b.to_back(x, [first, second])
    return moved.reindex(call.shape, lambda *p: (*p[:-1], p[-1] + max(-offset, 0), p[-1] + max(offset, 0)))


@handles("diag_embed", "linear")
def _embed_diagonal(call: Call, x: Array, offset: int, first: int, second: int) -> Array:
    line = padded(x, x.rank - 1, max(-offset, 0), max(offset, 0), "constant", call.array(0))
    rows = line.insert(-1, line.shape[-1])
    *_, i, j = positions(rows.shape)
    square = select(b.pointwise("eq", b.position(rows.shape, j - i), offset), rows, call.array(0))
    order = [k for k in range(rows.rank) if k not in (first % rows.rank, second % rows.rank)]
    order += [first % rows.rank, second % rows.rank]
    return square.permute([order.index(k) for k in range(rows.rank)])


@handles("tril triu", "linear")
def _triangle(call: Call, x: Array, offset: Ix) -> Array:
    *_, i, j = positions(x.shape)
    return select(b.holds(x.shape, i + offset - j if call.name == "tril" else j - i - offset), x, call.array(0))


@handles("as_strided", ignores="size")
def _as_strided(call: Call, x: Array, strides: list[Ix], offset: Ix | None) -> Array:
    example = call.examples["self"]
    require(example.is_contiguous())
    start = 0 if offset is None else offset - call.context.sizes.of(example.storage_offset())
    flat = sum((i * stride for i, stride in zip(positions(call.shape), strides, strict=True)), start)
    require(nonnegative(flat) and nonnegative(product(x.shape) - 1 - flat))
    return x.reindex(call.shape, unflatten(flat, x.shape))


@handles("pad constant_pad_nd")
def _pad(call: Call, x: Array, widths: list[Ix], *, mode: str = "constant", value: Any = None) -> Array:
    for k, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        x = padded(x, x.rank - 1 - k, before, after, mode, call.array(value or 0))
    return x


@handles(" ".join(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)))
def _edge_pad(call: Call, x: Array, widths: list[Ix]) -> Array:
    return _pad(call, x, widths, mode="reflect" if call.name.startswith("reflection") else "replicate")


def padded(x: Array, k: int, before: Ix, after: Ix, mode: str, fill: Array) -> Array:
    """A negative width crops."""
    n = x.shape[k]
    cuts: Sequence[Ix] = [0 if nonnegative(width) else -width for width in (before, after)]
    require(all(map(nonnegative, cuts)) and (mode == "constant" or cuts == [0, 0]))
    before, after = before + cuts[0], after + cuts[1]
    if mode == "circular":
        return along(x, k, before + n + after, lambda i: (i - before) % n)
    if mode == "constant":
        ends = [fill.expand((*x.shape[:k], width, *x.shape[k + 1 :])) for width in (before, after)]
    elif mode == "reflect":
        ends = [x.narrow(k, before, before, -1), x.narrow(k, n - 2, after, -1)]
    else:
        ends = [x.narrow(k, 0, before, 0), x.narrow(k, n - 1, after, 0)]
    return join([ends[0], x.narrow(k, cuts[0], n - cuts[0] - cuts[1]), ends[1]], k)
