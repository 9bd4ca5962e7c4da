"""Linear maps compose: a sum or a mixing of channels that follows a convolution moves into it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import define
from hypergraph.index import Ix, axis, linear_in, positions, product
from hypergraph.passes.axes import axes_of, keep, spread, summed, used
from hypergraph.wire import Array, Wire
from rules.declare import Derived, Match, Pattern, lemma, rule
from rules.proof import Lemma
from rules.properties import Property as Is

_OF_A_CONVOLUTION = (Pattern("convolution"),)
_SHARING = "associativity: windows share their middle"


class _Window(NamedTuple):
    """Along one axis of space, output `p` sums the positions `start + step·p + w` for `w` below `width`."""

    start: int
    step: int
    width: int
    outputs: Ix
    outer: int | None
    inner: int | None
    """The axes of the reader that `p` and `w` are."""


def options_of(convolution: Wire) -> dict[str, Any]:
    assert isinstance(convolution.op, ops.Defined)
    return dict(convolution.op.params)


def _convolved(i: int, j: int, k: int, n: int) -> Array:
    operands = [b.argument(0, (i, 4 * n + 8)), b.weight("kernel", (j + 1, i, 3))]
    return define("convolution", operands, 0, stride=(1 + i % 2,), padding=(k % 2,), dilation=(1 + j % 2,), groups=1)


def _mixed(i: int, j: int, k: int, n: int) -> Array:
    return b.matmul(b.weight("mix", (k, j + 1)), _convolved(i, j, k, n))


def _pooled(i: int, j: int, k: int, n: int) -> Array:
    return b.reduce("sum", _convolved(i, j, k, n).narrow(1, 0, 4).reshape((j + 1, 2, 2)), [2])


@rule("algebra", Pattern("contract", (Pattern("convolves"),), when=Is.FINITE), _mixed)
def mix_channels(m: Match) -> Iterator[Array]:
    """`Σₒ r[m, o]·conv(x, k)[o] = conv(x, Σₒ r[m, o]·k[o])[m]`, as for a scale or a sum of the channels."""
    wire, read, rank = m.read.wire, m.read, m.root.batch_rank
    (x, kernel), batch = wire.operands, wire.batch_rank
    channel = read.index[batch]
    mixing = sorted({*axes_of((channel,), read.shape), *used(*m.others)})
    elsewhere = axes_of(read.index[:batch] + read.index[batch + 1 :], read.shape)
    inner = range(rank, read.rank)
    only_scales = not inner and mixing == axes_of((channel,), read.shape) and channel in positions(read.shape)
    if set(mixing) & set(elsewhere) or not set(inner) <= set(mixing) or used(kernel) & set(range(batch)):
        return
    # In groups, each channel sees other inputs. So channels can be scaled there, and not mixed.
    keeps_channels = only_scales and product(read.shape[k] for k in mixing) == wire.shape[batch]
    if not mixing or (options_of(wire)["groups"] != 1 and not keeps_channels):
        return
    outer = [k for k in mixing if k < rank]
    taps = kernel.shape[batch + 1 :]
    domain = (*read.shape, *taps)
    order = [*outer, *range(read.rank, len(domain)), *inner]
    weights = kernel.reindex(domain, (*[0] * batch, channel, *positions(domain)[read.rank :]))
    factors = [weights, *(spread(y, range(y.rank), domain) for y in m.others)]
    sizes = [read.shape[k] for k in outer]
    mixed = summed([keep(y, order) for y in factors], len(outer) + len(taps)).reshape((product(sizes), *taps))
    result = define(wire.op.label, [x, mixed.expand(x.shape[:batch] + mixed.shape)], batch, **options_of(wire))
    by_axes = result.reshape((*result.shape[:batch], *sizes, *result.shape[batch + 1 :]))
    at = positions(read.shape)
    whole = by_axes.reindex(read.shape, (*read.index[:batch], *(at[k] for k in outer), *read.index[batch + 1 :]))
    yield keep(whole, range(rank))


@rule("algebra", Pattern("sum", _OF_A_CONVOLUTION, when=Is.FINITE), _pooled)
def pool_first(m: Match) -> Iterator[Array | Derived]:
    """`Σ_w conv(x, k)[a·p + w] = conv(Σ_w x[· + w], k)[p]`, with `a` times the stride: a pool or a mean goes first."""
    if not (windows := _windows(m)):
        return
    wire, options = m.read.wire, options_of(m.read.wire)
    x, kernel = wire.operands
    # The checker takes the sums that share their middles one axis at a time.
    quick, steps = x, []
    for k, window in enumerate(windows):
        number = wire.batch_rank + 1 + k
        stride, padding, dilation = (options[name][k] for name in ("stride", "padding", "dilation"))
        extent = (window.outputs - 1) * stride * window.step + dilation * (kernel.shape[number + 1] - 1) + 1
        x, plain = (_window_sums(y, number, window, stride, padding, extent) for y in (x, quick))
        shared = _overlapping(quick, number, window.start - padding, window.width, extent) if stride == 1 else None
        if shared is not None and plain.is_whole:
            steps.append(Lemma(_SHARING, plain.wire, b.materialise(shared), frozenset([quick.wire])))
            plain = b.materialise(shared).array
        quick = plain
    unpadded = {**options, "padding": (0,) * len(windows)}
    slow, fast = (_strided(m, windows, y, kernel, unpadded) for y in (x, quick))
    pooling = lemma("algebra: pool first", m.root, b.materialise(slow))
    yield Derived(b.materialise(fast), (pooling, *steps)) if steps else slow


def _window_sums(x: Array, number: int, window: _Window, stride: int, padding: int, count: Ix) -> Array:
    x = b.pad(x, number, padding, padding)
    shape = (*x.shape[:number], count, *x.shape[number + 1 :], window.width)
    *at, offset = positions(shape)
    at[number] += stride * (window.start + offset)
    return b.contract([x.reindex(shape, at)], 1)


def _overlapping(x: Array, number: int, start: int, width: int, count: Ix) -> Array | None:
    """The sums of a few long windows, each one further along an axis that is zero beyond its ends.

    They share all but their first and last entries, so `x` is read once and never padded whole.
    """
    length = x.shape[number]
    if not isinstance(count, int) or not isinstance(length, int) or not 1 < count <= width // 4:
        return None
    x, fringe = x.move(number, -1), count - 1
    if start + fringe < 0 or start + width > length:
        return None
    shape = (*x.shape[:-1], count, fringe)
    *_, window, entry = positions(shape)

    def edge(first: int, inside: Ix) -> Array:
        low, high = max(first, 0), min(first + fringe, length)
        part = b.pad(x.narrow(-1, low, high - low), -1, low - first, first + fringe - high)
        return b.where(b.holds(shape, inside), part.insert(-2, count), 0)

    ends = b.add(edge(start, entry - window), edge(start + width, window - 1 - entry))
    shared = b.contract([x.narrow(-1, start + fringe, width - fringe)], 1)
    return b.add(shared.insert(-1), b.contract([ends], 1)).move(-1, number)


@rule("algebra", Pattern("sum", _OF_A_CONVOLUTION, when=Is.FINITE), _pooled)
def pool_kernel(m: Match) -> Iterator[Array]:
    """`Σ_w conv(x, k)[a·p + w] = conv(x, Σ_w k[· − w])[p]`: a pool after a convolution is one strided convolution."""
    windows = _windows(m)
    wire, options = m.read.wire, options_of(m.read.wire)
    x, kernel = wire.operands
    if not windows or any(window.start for window in windows) or set(options["dilation"]) != {1}:
        return
    if all(window.outputs == 1 for window in windows):
        return
    for k, (window, stride) in enumerate(zip(windows, options["stride"], strict=True)):
        number, reach = wire.batch_rank + 2 + k, stride * (window.width - 1)
        shape = (*kernel.shape[:number], kernel.shape[number] + reach, *kernel.shape[number + 1 :], window.width)
        *at, offset = positions(shape)
        at[number] += reach - stride * offset
        kernel = b.contract([b.pad(kernel, number, reach, reach).reindex(shape, at)], 1)
    yield _strided(m, windows, x, kernel, options)


def _transposed(i: int, j: int, k: int, n: int) -> Array:
    operands = [b.argument(0, (i, n + 5)), b.weight("kernel", (j + 1, i, 3 + k % 2))]
    options = {"stride": (2,), "padding": (k % 3,), "output_padding": (i % 2,), "dilation": (1,)}
    return define("transposed_convolution", operands, 0, **options, groups=1)


_OF_A_TRANSPOSED = Pattern("sum", (Pattern("transposed_convolution"),), when=Is.FINITE)


@rule("algebra", _OF_A_TRANSPOSED, lambda i, j, k, n: b.reduce("sum", _transposed(i, j, k, n), [1]))
def sum_transposed(m: Match) -> Iterator[Array]:
    """`Σₚ convᵀ(x, k)[p] = Σₜ k[t]·Σᵢ x[i]`, over those `i` that tap `t` sends into the sum."""
    wire, options, windows = m.read.wire, options_of(m.read.wire), _windows(m)
    x, kernel = wire.operands
    for k, window in enumerate(windows):
        number = wire.batch_rank + 1 + k
        stride, padding, dilation = (options[name][k] for name in ("stride", "padding", "dilation"))
        extent, taps = x.shape[number], kernel.shape[number + 1]
        if window.outputs != 1 or not isinstance(extent, int) or not isinstance(taps, int):
            return
        # Tap `t` sends `i` to `stride·i + dilation·t − padding`.
        shape = (*x.shape[:number], taps, *x.shape[number + 1 :], extent)
        *at, i = positions(shape)
        offset = stride * i + dilation * at[number] - padding - window.start
        inside = b.pointwise("and", b.holds(shape, offset), b.holds(shape, window.width - 1 - offset))
        x = b.contract([x.reindex(shape, (*at[:number], i, *at[number + 1 :])), b.cast(inside, x.dtype)], 1)
    if windows:
        yield _strided(m, windows, x, kernel, _unpadded(len(windows), options["groups"]), [1] * len(windows))


def _pooled_transposed(i: int, j: int, k: int, n: int) -> Array:
    return b.reduce("sum", _transposed(i, j, k, n).narrow(1, 0, 8).reshape((j + 1, 2, 4)), [2])


@rule("algebra", _OF_A_TRANSPOSED, _pooled_transposed)
def pool_transposed(m: Match) -> Iterator[Array]:
    """A pool whose step is a multiple of a transposed convolution's stride makes it a plain strided convolution."""
    wire, options, windows = m.read.wire, options_of(m.read.wire), _windows(m)
    x, kernel = wire.operands
    strides = []
    for k, window in enumerate(windows):
        number = wire.batch_rank + 1 + k
        stride, padding, dilation = (options[name][k] for name in ("stride", "padding", "dilation"))
        taps = kernel.shape[number + 1]
        if window.outputs == 1 or window.step % stride or not isinstance(taps, int):
            return
        # Output `p` reads the inputs `p·step/stride + u`, for `u` from `first` to `last`.
        shift = window.start + padding
        first, last = -((dilation * (taps - 1) - shift) // stride), (shift + window.width - 1) // stride
        shape = (*kernel.shape[: number + 1], last - first + 1, *kernel.shape[number + 2 :], taps)
        *at, t = positions(shape)
        offset = stride * (first + at[number + 1]) + dilation * t - shift
        inside = b.pointwise("and", b.holds(shape, offset), b.holds(shape, window.width - 1 - offset))
        by_tap = kernel.reindex(shape, (*at[: number + 1], t, *at[number + 2 :]))
        kernel = b.contract([by_tap, b.cast(inside, kernel.dtype)], 1)
        strides.append(window.step // stride)
        needed = (window.outputs - 1) * strides[-1] + last - first + 1
        margin = max(-first, last, 0) + strides[-1]
        x = b.pad(x, number, margin, margin).narrow(number, margin + first, needed)
    if windows:
        yield _strided(m, windows, x, kernel, _unpadded(len(windows), options["groups"]), strides)


def _unpadded(rank: int, groups: int) -> dict[str, Any]:
    return {"padding": (0,) * rank, "dilation": (1,) * rank, "groups": groups}


def _windows(m: Match) -> list[_Window]:
    """How a sum reads each axis of a convolution's space. Nothing, unless it sums some windows there evenly."""
    read, rank, batch = m.read, m.root.batch_rank, m.read.wire.batch_rank
    taken = set(axes_of(read.index[: batch + 1], read.shape))
    windows = []
    for index in read.index[batch + 1 :]:
        axes = axes_of((index,), read.shape)
        inner = next((k for k in axes if k >= rank and k not in used(*m.others)), None)
        outer = next((k for k in axes if k != inner), None)
        (slope, rest), width = _along(index, read, inner), 1 if inner is None else read.shape[inner]
        step, start = _along(rest, read, outer)
        if not (isinstance(start, int) and isinstance(step, int) and isinstance(width, int)):
            return []
        if slope != 1 or step <= 0 or taken & set(axes):
            return []
        taken.update(axes)
        windows.append(_Window(start, step, width, 1 if outer is None else read.shape[outer], outer, inner))
    return windows if any(window.inner is not None for window in windows) else []


def _along(index: Ix, x: Array, number: int | None) -> tuple[Ix, Ix]:
    """The slope of an index along an axis of `x`, and what is left of it. It is 0 where the index is not linear."""
    return (1, index) if number is None else linear_in(index, axis(number, x.shape[number])) or (0, index)


def _strided(
    m: Match, windows: Sequence[_Window], x: Array, kernel: Array, options: dict[str, Any], strides: Sequence[int] = ()
) -> Array:
    """The root, from a convolution that has summed the windows already."""
    read, batch = m.read, m.read.wire.batch_rank
    strides = strides or [stride * window.step for stride, window in zip(options["stride"], windows, strict=True)]
    result = define("convolution", [x, kernel], batch, **{**options, "stride": tuple(strides)})
    at = positions(read.shape)
    space = [0 if window.outer is None else at[window.outer] for window in windows]
    pooled = result.reindex(read.shape, (*read.index[: batch + 1], *space))
    left = [k for k in range(read.rank) if k not in [window.inner for window in windows]]
    return b.contract([keep(y, left) for y in (pooled, *m.others)], len(left) - m.root.batch_rank)
