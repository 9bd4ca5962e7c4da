"""A convolution of an upsampled image works on the small one, where taps that read the same entry are added first."""

from __future__ import annotations

from collections.abc import Iterator

from hypergraph import build as b
from hypergraph.definitions import define
from hypergraph.dtypes import is_float
from hypergraph.index import Floor, Ix, atoms_of, exact_quotient, positions, product
from hypergraph.passes.axes import plain_axis
from hypergraph.wire import Array
from rules.declare import Match, Pattern, rule
from rules.laws.linear import options_of
from rules.properties import Property as Is


def repeats(x: Array, number: int) -> int:
    """How many times in a row an array has each entry along an axis."""
    divisors = {a.bottom for part in x.index for a in atoms_of(part) if isinstance(a, Floor)}
    for times in sorted((n for n in divisors if isinstance(n, int)), reverse=True):
        if (length := exact_quotient(x.shape[number], times)) is not None:
            split = x.reshape((*x.shape[:number], length, times, *x.shape[number + 1 :]))
            if not split.uses(number + 1):
                return times
    return 1


def _of_repeats(i: int, j: int, k: int, n: int) -> Array:
    times, groups = 2 + i % 3, 1 + n % 2
    x = b.argument(0, (groups * i, n + 3)).insert(2, times).reshape((groups * i, (n + 3) * times))
    options = {"stride": (1,), "padding": (k % 2,), "dilation": (1,), "groups": groups}
    return define("convolution", [x, b.weight("kernel", (groups * j, i, 2 + j % 4))], 0, **options)


@rule("algebra", Pattern("convolution", when=Is.FINITE), _of_repeats)
def convolve_before_upsampling(m: Match) -> Iterator[Array]:
    """`conv(x[· // f], k) = convᵀ(x, Σ_{r < f} k[r − ·])` with a stride of `f`."""
    (x, kernel), batch, options = m.root.operands, m.root.batch_rank, options_of(m.root)
    space, taps = range(batch + 1, x.rank), kernel.shape[batch + 2 :]
    factors = [repeats(x, k) for k in space]
    reaches = [n - 1 for n in taps]
    cropped = tuple(reach - padding for reach, padding in zip(reaches, options["padding"], strict=True))
    is_plain = {*options["stride"], *options["dilation"]} == {1} and is_float(x.dtype)
    if product(factors) == 1 or not is_plain or not all(isinstance(n, int) and n >= 0 for n in cropped):
        return
    widths = [reach + factor for reach, factor in zip(reaches, factors, strict=True)]
    shape, rank = (*kernel.shape[: batch + 2], *widths, *taps), len(space)
    at = positions(shape)
    lead, wide, narrow = at[: batch + 2], at[batch + 2 : -rank], at[-rank:]
    meets = []
    for k, number in enumerate(space):
        x = x.narrow(number, 0, x.shape[number] // factors[k], factors[k])
        repeat = wide[k] - reaches[k] + narrow[k]
        meets.append(b.pointwise("and", b.holds(shape, repeat), b.holds(shape, factors[k] - 1 - repeat)))
    mask = b.pointwise("and", *meets) if meets[1:] else meets[0]
    merged = b.contract([kernel.reindex(shape, (*lead, *narrow)), b.cast(mask, kernel.dtype)], rank)
    options |= {"stride": tuple(factors), "padding": cropped, "output_padding": (0,) * rank}
    yield define("transposed_convolution", [x, merged], batch, **options)


def _of_a_concatenation(i: int, j: int, k: int, n: int) -> Array:
    x = b.concat([b.argument(0, (i, n + 3)), b.argument(1, (k, n + 3))], 0)
    options = {"stride": (1 + i % 2,), "padding": (k % 2,), "dilation": (1,), "groups": 1}
    return define("convolution", [x, b.weight("kernel", (j, i + k, 3))], 0, **options)


def channel_parts(m: Match) -> list[Array]:
    """The parts of a convolution's image, if that is a concatenation along the channels."""
    x, channel = m.root.operands[0], m.root.batch_rank
    if m.slot != 0 or plain_axis(x, -1) != channel:
        return []
    return [x.narrow(channel, 0, part.shape[-1]).over(part) for part in x.wire.operands]


@rule("bifunctoriality", Pattern("convolution", (Pattern("concat"),)), _of_a_concatenation)
def split_channels(m: Match) -> Iterator[Array]:
    """`conv([a b], [k l]) = conv(a, k) + conv(b, l)`, as after a U-Net's skip connection."""
    kernel, batch, options = m.root.operands[1], m.root.batch_rank, options_of(m.root)
    start: Ix = 0
    terms = []
    for part in channel_parts(m) if options["groups"] == 1 else ():
        terms.append(
            define("convolution", [part, kernel.narrow(batch + 1, start, part.shape[batch])], batch, **options)
        )
        start = start + part.shape[batch]
    if terms:
        yield b.add(*terms)
