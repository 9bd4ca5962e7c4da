"""Softmax, norms, convolution and attention, each defined once in terms of the primitives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import apply
from hypergraph.dtypes import LOWEST
from hypergraph.errors import AxisError
from hypergraph.exact import Exact, Irrational
from hypergraph.index import exact_quotient, nonnegative, positions
from hypergraph.wire import Array, Wire


@dataclass(frozen=True)
class Definition:
    """`body(batch_rank, *operands, **params)` spells the operator out, over `batch_rank` batch axes."""

    body: Callable[..., Array]
    safe: Callable[[Wire], bool]
    """Whether running the body gives the library's values and gradients in floating point too."""


DEFINITIONS: dict[str, Definition] = {}


def define(name: str, operands: Sequence[Array], batch_rank: int, **params: Any) -> Array:
    """One edge for a defined operator. The operands must share their first `batch_rank` axes."""
    result = DEFINITIONS[name].body(batch_rank, *operands, **params)
    op = ops.Defined(name, ops.Type(result.shape[batch_rank:], result.dtype), tuple(sorted(params.items())))
    return apply(op, operands, batch_rank)


@lru_cache(1 << 12)
def unfold(wire: Wire) -> Array:
    """What a `Defined` edge stands for."""
    op = wire.op
    assert isinstance(op, ops.Defined)
    if op.name not in DEFINITIONS:
        raise AxisError(f"there is no defined operator called {op.name!r}")
    result = DEFINITIONS[op.name].body(wire.batch_rank, *wire.operands, **dict(op.params))
    if result.type != wire.type:
        raise AxisError(f"{op.name} gives {result.dtype}{list(result.shape)}, not {wire.dtype}{list(wire.shape)}")
    return result


def along(name: str, x: Array, number: int) -> Array:
    """ "softmax", "log_softmax" or one of `RUNNING`, along any axis."""
    return define(name, [x.move(number, -1)], x.rank - 1).move(-1, number)


def definition(safe: Callable[[Wire], bool] = lambda _: True) -> Callable[[Callable[..., Array]], None]:
    def register(body: Callable[..., Array]) -> None:
        DEFINITIONS[body.__name__.lstrip("_")] = Definition(body, safe)

    return register


def _wide(x: Array) -> Array:
    """Libraries work on 16-bit floats in float32."""
    return b.cast(x, "float32") if x.dtype in ("float16", "bfloat16") else x


def _peak(x: Array) -> Array:
    return b.pointwise("detach", b.reduce("max", x, [-1], keep=True))


def _log_total(shifted: Array) -> Array:
    return b.pointwise("log", b.reduce("sum", b.pointwise("exp", shifted), [-1], keep=True))


@definition()
def _softmax(batch_rank: int, x: Array) -> Array:
    wide = _wide(x)
    weights = b.pointwise("exp", b.sub(wide, _peak(wide)))
    return b.cast(b.div(weights, b.reduce("sum", weights, [-1], keep=True)), x.dtype)


@definition()
def _log_softmax(batch_rank: int, x: Array) -> Array:
    wide = _wide(x)
    shifted = b.sub(wide, _peak(wide))
    return b.cast(b.sub(shifted, _log_total(shifted)), x.dtype)


@definition()
def _logsumexp(batch_rank: int, x: Array) -> Array:
    wide = _wide(x)
    # The floor under the shift gives a row of −∞ the result −∞, as in torch.
    shift = b.pointwise("clamp_min", _peak(wide), LOWEST[wide.dtype])
    return b.cast(b.add(_log_total(b.sub(wide, shift)), shift), x.dtype).select(-1, 0)


RUNNING = ("cumsum", "cumprod", "cummax", "logcumsumexp")
"""Reductions of every prefix. A library takes linear time over them, and their definitions quadratic."""


def prefixes(x: Array, fill: float) -> Array:
    """A row for each position of the last axis: the entries up to there, and `fill` after them."""
    spread = x.insert(-2, x.shape[-1])
    *_, i, j = positions(spread.shape)
    return b.where(b.holds(spread.shape, i - j), spread, fill)


@definition(safe=lambda _: False)
def _cumsum(batch_rank: int, x: Array) -> Array:
    return b.reduce("sum", prefixes(x, 0), [-1])


@definition(safe=lambda _: False)
def _cumprod(batch_rank: int, x: Array) -> Array:
    return b.reduce("prod", prefixes(x, 1), [-1])


@definition(safe=lambda _: False)
def _cummax(batch_rank: int, x: Array) -> Array:
    return b.reduce("max", prefixes(x, -math.inf), [-1])


@definition(safe=lambda _: False)
def _logcumsumexp(batch_rank: int, x: Array) -> Array:
    return DEFINITIONS["logsumexp"].body(batch_rank + 1, prefixes(x, -math.inf))


def _normalised(batch_rank: int, x: Array, eps: Exact) -> Array:
    squares = b.reduce("mean", b.mul(x, x), range(batch_rank, x.rank), keep=True)
    return b.mul(x, b.pointwise("rsqrt", b.add(squares, eps)))


@definition()
def _rms_norm(batch_rank: int, x: Array, *gain: Array, eps: Exact) -> Array:
    return b.cast(b.mul(_normalised(batch_rank, _wide(x), eps), *map(_wide, gain)), x.dtype)


@definition()
def _layer_norm(batch_rank: int, x: Array, *affine: Array, eps: Exact) -> Array:
    """`affine` is nothing, a gain, or a gain and a bias."""
    wide = _wide(x)
    centred = b.sub(wide, b.reduce("mean", wide, range(batch_rank, x.rank), keep=True))
    scaled = b.mul(_normalised(batch_rank, centred, eps), *map(_wide, affine[:1]))
    return b.cast(b.add(scaled, *map(_wide, affine[1:])), x.dtype)


def _shows_diagonal(mask: Array) -> bool:
    """Whether positions alone let each query see the key that is as far from the end. Then no row is empty."""

    def holds(x: Array) -> bool:
        if x.wire.op in (ops.Map("and"), ops.Map("or")):
            return (all if x.wire.op.label == "and" else any)(holds(x.over(y)) for y in x.wire.operands)
        return x.wire is b.HOLDS and nonnegative(x.index[0])

    ahead = mask.shape[-1] - mask.shape[-2]
    return nonnegative(ahead) and holds(mask.reindex(mask.shape[:-1], lambda *p: (*p, p[-1] + ahead)))


def _may_be_empty(masks: Sequence[Array], causal: bool) -> bool:
    return any(causal or not _shows_diagonal(mask) for mask in masks)


@definition(safe=lambda wire: not _may_be_empty(wire.operands[3:], dict(getattr(wire.op, "params", ()))["causal"]))
def _attention(
    batch_rank: int, q: Array, k: Array, v: Array, *mask: Array, scale: Exact, causal: bool, for_gradient: bool = False
) -> Array:
    """As `scaled_dot_product_attention`. A mask says where to look if boolean, and is added otherwise.

    `for_gradient` keeps the NaNs of an empty row's softmax out of the gradients too.
    """
    scores = _wide(b.mul(b.matmul(q, k.move(-1, -2)), scale))
    if causal:
        *_, i, j = positions(scores.shape)
        scores = b.where(b.holds(scores.shape, i - j), scores, -math.inf)
    for m in mask:
        scores = b.where(m, scores, -math.inf) if m.dtype == "bool" else b.add(scores, b.cast(m, scores.dtype))
    if not _may_be_empty(mask, causal):
        return b.matmul(b.cast(along("softmax", scores, -1), v.dtype), v)
    is_empty = b.pointwise("eq", _peak(scores), -math.inf)
    scores = b.where(is_empty, 0, scores) if for_gradient else scores
    return b.where(is_empty, 0, b.matmul(b.cast(along("softmax", scores, -1), v.dtype), v))


@definition()
def _convolution(
    batch_rank: int,
    x: Array,
    kernel: Array,
    *,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
) -> Array:
    """Targets: `x[channel, *space]` and `kernel[out, channel / groups, *window]`, as in torch."""
    for k, width in enumerate(padding):
        x = b.pad(x, batch_rank + 1 + k, width, width)
    outs, ins, *window = kernel.shape[batch_rank:]
    per_group = exact_quotient(outs, groups)
    if per_group is None or ins * groups != x.shape[batch_rank]:
        raise AxisError(f"a kernel of {list(kernel.shape[batch_rank:])} in {groups} groups misfits {list(x.shape)}")
    spans = zip(x.shape[batch_rank + 1 :], window, stride, dilation, strict=True)
    space = [(n - d * (w - 1) - 1) // s + 1 for n, w, s, d in spans]
    shape = (*x.shape[:batch_rank], outs, *space, ins, *window)
    p = positions(shape)
    batch, out, at, offset = p[:batch_rank], p[batch_rank], p[batch_rank + 1 : x.rank], p[x.rank + 1 :]
    taps = [i * s + w * d for i, s, w, d in zip(at, stride, offset, dilation, strict=True)]
    windows = x.reindex(shape, (*batch, out // per_group * ins + p[x.rank], *taps))
    return b.contract([windows, kernel.reindex(shape, (*batch, out, *p[x.rank :]))], 1 + len(window))


CONVOLUTIONS = ("convolution", "transposed_convolution")


@definition(safe=lambda _: False)
def _transposed_convolution(
    batch_rank: int,
    x: Array,
    kernel: Array,
    *,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    output_padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
) -> Array:
    """A convolution with the flipped kernel, over `x` spread out with zeros. The kernel's axes are a convolution's."""
    for k, (step, cropped, extra, gap) in enumerate(zip(stride, padding, output_padding, dilation, strict=True)):
        number, taps = batch_rank + 1 + k, kernel.shape[batch_rank + 2 + k]
        shape = (*x.shape[:number], (x.shape[number] - 1) * step + 1, *x.shape[number + 1 :])
        at = list(positions(shape))
        is_hit = b.holds(shape, -(at[number] % step))
        at[number] //= step
        reach = gap * (taps - 1)
        x = b.pad(b.where(is_hit, x.reindex(shape, at), 0), number, reach, reach + extra)
        x = x.narrow(number, cropped, x.shape[number] - 2 * cropped)
        kernel = kernel.narrow(number + 1, taps - 1, taps, -1)
    plain = {"stride": (1,) * len(stride), "padding": (0,) * len(stride)}
    return define("convolution", [x, kernel], batch_rank, **plain, dilation=dilation, groups=groups)


@definition(safe=lambda _: False)
def _dispatch(batch_rank: int, x: Array, choice: Array, matrices: Array) -> Array:
    """`matrices[choice] @ x`, on targets `x[in]` and `matrices[count, out, in]`. Each matrix runs on its own rows."""
    chosen = b.gather(matrices.move(batch_rank, -1), [choice.insert(-1).insert(-1)])
    return b.contract(b.broadcast(x.insert(-2), chosen), 1)


@definition(safe=lambda _: False)
def _fourier(batch_rank: int, x: Array) -> Array:
    """The discrete Fourier transform of a real `x[n]`, as `[n, 2]`: real and imaginary parts."""
    places = b.cast(b.arange(x.shape[-1]), "float64")
    angles = b.div(b.mul(places.insert(1), places, Irrational(Fraction(2), pi=Fraction(1))), x.shape[-1])
    waves = (b.pointwise("cos", angles), b.neg(b.pointwise("sin", angles)))
    parts = [b.contract(b.broadcast(x.insert(-2), b.cast(wave, x.dtype)), 1) for wave in waves]
    return b.concat([part.insert(-1) for part in parts], -1)


@definition(safe=lambda _: False)
def _triangular_solve(batch_rank: int, matrix: Array, values: Array, *, unit: bool) -> Array:
    """The `x[n, m]` with `matrix @ x = values`, where only the lower triangle counts. If `unit`, the diagonal is 1."""
    count = matrix.shape[-1]
    if not isinstance(count, int):
        raise AxisError(f"a triangular system needs a fixed size, not {count}")
    rows: list[Array] = []
    for i in range(count):
        row, coefficients = values.narrow(-2, i, 1), matrix.narrow(-2, i, 1)
        if rows:
            row = b.sub(row, b.matmul(coefficients.narrow(-1, 0, i), b.concat(rows, -2)))
        rows.append(row if unit else b.div(row, coefficients.narrow(-1, i, 1)))
    return b.concat(rows, -2)
