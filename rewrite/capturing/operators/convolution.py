"""Convolutions, pooling and resampling: windows, which are reindexings, under a reduction."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from hypergraph import build as b
from hypergraph import definitions, ops
from hypergraph.dtypes import is_float
from hypergraph.index import Ix, Shape, exact_quotient, nonnegative, positions, product
from hypergraph.wire import Array, Wire
from rewrite.capturing.operators.registry import Call, handles, require, widened
from rewrite.capturing.operators.views import along, padded, replace_slice

_MAX_UNROLLED_WINDOW = 8


def _each(values: Any, count: int) -> tuple[int, ...]:
    listed = [values] if isinstance(values, int) else list(values)
    require(all(isinstance(value, int) for value in listed))
    return tuple(listed * count if len(listed) == 1 else listed)


def _pad(x: Array, k: int, before: Ix, after: Ix, value: float = 0) -> Array:
    return padded(x, k % x.rank, before, after, "constant", b.constant(value, x.dtype))


@handles("conv1d conv2d conv3d")
def _conv(
    call: Call, x: Array, kernel: Array, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    x, kernel, count = call.array(x), call.array(kernel), kernel.rank - 2
    stride, dilation = _each(stride, count), _each(dilation, count)
    if isinstance(padding, str):
        widths = _each(kernel.shape[2:], count)
        reach = [d * (w - 1) if padding == "same" else 0 for d, w in zip(dilation, widths, strict=True)]
        for k, total in enumerate(reach):
            x = _pad(x, k - count, 0, total % 2)
        padding = [total // 2 for total in reach]
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    return _convolved(call, "convolution", x, kernel, bias, groups, options)


def _convolved(
    call: Call, name: str, x: Array, kernel: Array, bias: Any, groups: int, options: dict[str, Any]
) -> Array:
    count = kernel.rank - 2
    batch_rank = x.rank - count - 1
    operands = [x, kernel.expand(x.shape[:batch_rank] + kernel.shape)]
    each = {key: _each(value, count) for key, value in options.items()}
    result = definitions.define(name, operands, batch_rank, **each, groups=groups)
    return result if bias is None else b.add(result, call.array(bias).reshape((*bias.shape, *[1] * count)))


@handles("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed(
    call: Call, x: Array, kernel: Array, bias: Any, stride: Any, padding: Any, extra: Any, groups: int, dilation: Any
) -> Array:
    x, kernel = call.array(x), call.array(kernel)
    ins, outs = kernel.shape[0] // groups, kernel.shape[1]
    swapped = kernel.reindex(
        (outs * groups, ins, *kernel.shape[2:]), lambda o, i, *w: (o // outs * ins + i, o % outs, *w)
    )
    options = {"stride": stride, "padding": padding, "output_padding": extra, "dilation": dilation}
    return _convolved(call, "transposed_convolution", x, swapped, bias, groups, options)


def _spread(x: Array, k: int, step: int, start: Ix, extent: Ix) -> Array:
    k %= x.rank
    return replace_slice(b.constant(0, x.dtype, (*x.shape[:k], extent, *x.shape[k + 1 :])), x, k, start, step)


@handles("convolution")
def _convolution(
    call: Call,
    x: Array,
    kernel: Array,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Array:
    if transposed:
        return _transposed(call, x, kernel, bias, stride, padding, extra, groups, dilation)
    return _conv(call, x, kernel, bias, stride, padding, dilation, groups)


def _windows(x: Array, space: Shape, options: Sequence[Any], fill: float) -> Array:
    """`x[..., *space, *window]`, for a window, stride, padding and dilation. What lies beyond the end is `fill`."""
    count = len(space)
    window, stride, padding, dilation = (_each(option, count) for option in options)
    for k, (n, w, s, p, d) in enumerate(zip(space, window, stride, padding, dilation, strict=True), -count):
        beyond = (n - 1) * s + d * (w - 1) + 1 - p - x.shape[k]
        x = _pad(x, k, p, p if nonnegative(p - beyond) else beyond if nonnegative(beyond) else p + s, fill)
    lead = x.rank - count
    p_all = positions((*x.shape[:lead], *space, *window))
    taps = zip(p_all[lead : x.rank], stride, p_all[x.rank :], dilation, strict=True)
    return x.reindex((*x.shape[:lead], *space, *window), (*p_all[:lead], *(i * s + w * d for i, s, w, d in taps)))


def _largest(windows: Array, count: int) -> Array:
    """The maximum over the last axes. In a small window a tie's gradient goes to the first entry, as in torch."""
    for _ in range(count):
        width = windows.shape[-1]
        if isinstance(width, int) and width <= _MAX_UNROLLED_WINDOW:
            entries = [windows.select(-1, k) for k in range(width)]
            windows = functools.reduce(lambda x, y: b.pointwise("clamp_min", x, y), entries)
        else:
            windows = b.reduce("max", windows, [-1])
    return windows


@handles("avg_pool1d avg_pool2d avg_pool3d")
def _avg_pool(
    call: Call, x: Array, window: Any, stride: Any, padding: Any, ceil: bool, counts_padding: bool, divisor: Any = None
) -> Array:
    require(is_float(x.dtype))
    count = int(call.name[-2])
    space, axes, padding = call.shape[-count:], range(-count, 0), _each(padding, count)
    total = b.reduce("sum", _windows(widened(x), space, [window, stride or window, padding, 1], 0), axes)
    if divisor or (not ceil and (counts_padding or not any(padding))):
        return call.array(b.divide(total, divisor or product(_each(window, count))))
    extents = [n + 2 * p if counts_padding else n for n, p in zip(x.shape[-count:], padding, strict=True)]
    ones = b.constant(1, total.dtype, extents)
    inside = _windows(ones, space, [window, stride or window, 0 if counts_padding else padding, 1], 0)
    return call.array(b.div(total, b.reduce("sum", inside, axes)))


def _bins(x: Array, k: int, count: Ix) -> list[Array]:
    """The bins of adaptive pooling along one axis, in runs of equal width. The entries of a bin are the last axis."""
    n, k = x.shape[k], k % x.rank
    if (width := exact_quotient(n, count)) is not None:
        return [x.reshape((*x.shape[:k], count, width, *x.shape[k + 1 :])).move(k + 1, -1)]
    require(isinstance(n, int) and isinstance(count, int))
    edges = [(i * n // count, ((i + 1) * n + count - 1) // count) for i in range(int(str(count)))]
    return [x.narrow(k, start, stop - start).move(k, -1).insert(k) for start, stop in edges]


@handles("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", ignores="output_size")
@handles("_adaptive_avg_pool2d _adaptive_avg_pool3d", ignores="output_size")
def _adaptive_avg_pool(call: Call, x: Array) -> Array:
    axes, x = range(-int(call.name[-2]), 0), widened(x)
    if all(call.shape[k] == 1 for k in axes):
        return call.array(b.reduce("mean", x, axes, keep=True))
    for k in axes:
        x = b.concat([b.reduce("mean", run, [-1]) for run in _bins(x, k, call.shape[k])], k)
    return call.array(x)


@handles("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", ignores="output_size")
def _adaptive_max_pool(call: Call, x: Array) -> list[Array]:
    count = int(call.name[-2])
    places = b.arange(product(x.shape[-count:])).reshape(x.shape[-count:]).expand(x.shape)
    for k in range(-1, -count - 1, -1):
        runs = list(zip(_bins(x, k, call.shape[k]), _bins(places, k, call.shape[k]), strict=True))
        x = b.concat([_largest(run, 1) for run, _ in runs], k)
        places = b.concat([_place_of_largest(*pair) for pair in runs], k)
    return [x, places]


def _place_of_largest(windows: Array, places: Array) -> Array:
    return b.take_along(places, b.top_positions(windows, 1, -1, stable=True), -1).select(-1, 0)


@handles("max_pool1d max_pool2d max_pool3d", ignores="ceil_mode")
@handles("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices", ignores="ceil_mode")
def _max_pool(call: Call, x: Array, window: Any, stride: Any, padding: Any, dilation: Any) -> Array | list[Array]:
    require(is_float(x.dtype))
    count = int(call.name[len("max_pool")])
    options = [_each(option, count) for option in (window, stride or window, padding, dilation)]
    places = b.arange(product(x.shape[-count:])).reshape(x.shape[-count:]).expand(x.shape)
    for k in range(-1, -count - 1, -1):
        line, at = (
            _windows(z.move(k, -1), call.shape[k:][:1], [option[k] for option in options], fill)
            for z, fill in ((x, -math.inf), (places, 0))
        )
        x, places = _largest(line, 1).move(-1, k), _place_of_largest(line, at).move(-1, k)
    return [x, places] if call.name.endswith("indices") else x


def _patch_grid(size: Sequence[Ix], window: Any, dilation: Any, padding: Any, stride: Any) -> Shape:
    options = zip(size, *(_each(option, 2) for option in (window, dilation, padding, stride)), strict=True)
    return tuple((n + 2 * p - d * (w - 1) - 1) // s + 1 for n, w, d, p, s in options)


@handles("im2col")
def _patches(call: Call, x: Array, window: Any, dilation: Any, padding: Any, stride: Any) -> Array:
    space = _patch_grid(x.shape[-2:], window, dilation, padding, stride)
    return b.to_back(_windows(x, space, [window, stride, padding, dilation], 0), [-4, -3]).reshape(call.shape)


@handles("col2im")
def _fold(call: Call, x: Array, size: Any, window: Any, dilation: Any, padding: Any, stride: Any) -> Array:
    x = x.reshape((*call.shape[:-2], *_each(window, 2), *_patch_grid(size, window, dilation, padding, stride)))
    options = zip(size, *(_each(option, 2) for option in (window, dilation, padding, stride)), strict=True)
    for k, (n, w, d, p, s) in enumerate(options):
        taps = [_spread(x.select(k - 4, tap), k - 2, s, tap * d, n + 2 * p) for tap in range(w)]
        x = b.add(*taps).narrow(k - 2, p, n)
    return x


@handles(" ".join(f"upsample_nearest{n}d _upsample_nearest_exact{n}d" for n in (1, 2, 3)), ignores="output_size")
def _nearest(call: Call, x: Array, first: Any, second: Any = None, third: Any = None) -> Array:
    scales = first if isinstance(first, list) else [first, second, third]
    for k, scale in zip(range(2, x.rank), scales, strict=False):
        times = exact_quotient(call.shape[k], x.shape[k])
        if times is not None and scale in (None, times):
            x = along(x, k, call.shape[k], lambda i, times=times: i // times)
        else:
            x = b.take_along(x, _nearest_places(call, x.shape[k], k, scale), k)
    return x


def _nearest_places(call: Call, extent: Ix, k: int, scale: float | None) -> Array:
    """At a ratio that is not whole, which entry is nearest depends on how torch rounds. So torch is asked."""
    require(isinstance(extent, int) and isinstance(call.shape[k], int) and isinstance(scale, float | None))
    rank = len(call.shape)
    shape: Any = [1, 1, *(extent if j == k else 1 for j in range(2, rank))]
    sizes = [call.shape[k] if j == k else 1 for j in range(2, rank)]
    line = torch.arange(int(str(extent)), dtype=torch.float32, device="cpu").reshape(shape)
    places = call.op.overloadpacket.default(line, sizes, *(scale if j == k else None for j in range(2, rank)))
    return Wire(ops.Table.of(places.long().numpy(), "int64")).array
