"""Fourier transforms and their windows. Every transform is made of that of a real vector."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from hypergraph import build as b
from hypergraph.definitions import define
from hypergraph.exact import Irrational
from hypergraph.wire import Array
from rewrite.capturing.operators.complex import Complex, as_complex, side_by_side
from rewrite.capturing.operators.registry import Call, handles, require
from rewrite.capturing.operators.views import padded

MAX_LENGTH = 2048
"""The reference value of a transform takes the square of its length in memory, so longer ones stay opaque."""


def _of_real(x: Array, k: int) -> Complex:
    if b.value_of(x) == 0:
        return Complex(x, x)
    both = define("fourier", [x.move(k, -1)], x.rank - 1)
    return Complex(*(both.select(-1, part).move(-1, k) for part in (0, 1)))


def _transform(z: Complex, k: int, inverse: bool) -> Complex:
    """Without its normalisation. The inverse is the transform with the real and imaginary parts swapped."""
    if inverse:
        swapped = _transform(Complex(z.imag, z.real), k, inverse=False)
        return Complex(swapped.imag, swapped.real)
    p, q = _of_real(z.real, k), _of_real(z.imag, k)
    return p if b.value_of(z.imag) == 0 else Complex(b.sub(p.real, q.imag), b.add(p.imag, q.real))


def _fitted(x: Array, k: int, length: int) -> Array:
    """Cut short, or padded with zeros."""
    if b.value_of(x) == 0:
        return b.constant(0, x.dtype, (*x.shape[:k], length, *x.shape[k + 1 :]))
    return x if x.shape[k] == length else padded(x, k, 0, length - x.shape[k], "constant", b.constant(0, x.dtype))


def _whole_spectrum(half: Array, k: int, length: int) -> Array:
    """The frequencies of a real signal that have a mirror image count twice, and the images not at all."""
    half, inner = _fitted(half, k, length // 2 + 1), (length - 1) // 2
    twice = b.mul(half.narrow(k, 1, inner), 2)
    last = half.narrow(k, 1 + inner, length // 2 - inner)
    return _fitted(b.concat([half.narrow(k, 0, 1), twice, last], k), k, length)


def _normalised(z: Complex, count: int, norm: str | None, inverse: bool) -> Complex:
    if norm == "ortho":
        return z.map(lambda part: b.mul(part, count**-0.5))
    divides = (norm == "forward") != inverse
    return z.map(lambda part: b.div(part, count)) if divides else z


@handles(" ".join(f"fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir") for axes in ("", "2", "n")), "native")
def _fft(call: Call, x: Any, lengths: Any, dim: Any, norm: str | None) -> Array | Complex:
    require(call.dtype in ("float32", "float64"))
    z, inverse, is_real = as_complex(call, x), call.name.startswith("fft_i"), "rfft" in call.name
    rank = z.real.rank
    lengths = [lengths] if isinstance(lengths, int) else lengths
    require(rank and (lengths is None or isinstance(lengths, list)))
    dim = [dim] if isinstance(dim, int) else range(-len(lengths or z.real.shape), 0) if dim is None else dim
    axes, count = [k % rank for k in dim], 1
    for k, given in zip(axes, lengths or [-1] * len(axes), strict=True):
        is_half = is_real and k == axes[-1]
        length: Any = call.shape[k] if inverse or not is_half else z.real.shape[k] if given == -1 else given
        require(isinstance(length, int) and length <= MAX_LENGTH)
        resize = _whole_spectrum if is_half and inverse else _fitted
        z = _transform(Complex(resize(z.real, k, length), resize(z.imag, k, length)), k, inverse)
        count *= length
    z = _normalised(z, count, norm, inverse)
    if is_real:
        return z.real if inverse else z.map(lambda part: part.narrow(axes[-1], 0, call.shape[axes[-1]]))
    return z


@handles("stft.default", "native", ignores="onesided")
def _stft(
    call: Call,
    x: Any,
    length: int,
    hop: int | None,
    width: int | None,
    window: Any,
    normalised: bool,
    return_complex: bool | None,
    align_to_window: bool | None = None,
) -> Array | Complex:
    """torch pads the signal, for `center`, before it makes this call."""
    require(isinstance(x, Array) and not isinstance(window, Complex) and not align_to_window and length <= MAX_LENGTH)
    hop, width = hop or length // 4, width or length
    *lead, frequencies, count = call.shape if return_complex else call.shape[:-1]
    frames = call.array(x).reindex((*lead, count, length), lambda *p: (*p[:-2], p[-2] * hop + p[-1]))
    if window is not None or width != length:
        window, before = call.array(1 if window is None else window).expand([width]), (length - width) // 2
        frames = b.mul(frames, b.pad(window, 0, before, length - width - before))
    z = _normalised(_of_real(frames, -1), length, "ortho" if normalised else None, inverse=False)
    z = z.map(lambda part: part.narrow(-1, 0, frequencies).move(-1, -2))
    return z if return_complex else side_by_side(z)


def _cosine_window(call: Call, periodic: bool, terms: Sequence[float]) -> Array:
    """`Σ terms[k]·cos(2πk·i / period)`."""
    (length,) = call.shape
    require(isinstance(length, int) and length > 1)
    places = call.array(b.arange(length))
    period: Any = length if periodic else length - 1
    waves = [
        b.mul(b.pointwise("cos", b.mul(places, Irrational(Fraction(2 * k, period), pi=Fraction(1)))), call.exact(term))
        for k, term in enumerate(terms[1:], 1)
    ]
    return b.add(*waves, call.exact(terms[0]))


@handles("hann_window blackman_window", ignores="window_length")
def _window(call: Call, periodic: bool = True) -> Array:
    return _cosine_window(call, periodic, (0.5, -0.5) if call.name == "hann_window" else (0.42, -0.5, 0.08))


@handles("hamming_window", ignores="window_length")
def _hamming(call: Call, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46) -> Array:
    return _cosine_window(call, periodic, (alpha, -beta))
