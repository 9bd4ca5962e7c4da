"""Operators with weights or randomness, convolution, and rotary positions."""

from __future__ import annotations

from fractions import Fraction

from hypergraph.errors import AxisError
from hypergraph.index import Ix, positions
from hypergraph.terms.arrays import einsum, exact, leaf, over, woven
from hypergraph.terms.axes import Axes, Axis, Size, axes, axis_of, bind, label, pattern, shape_of, size_of
from hypergraph.terms.term import Composed, Term, Weave
from hypergraph.terms.wiring import identity


def _named(term: Term, name: str | None) -> Term:
    return term if name is None else term.named(name)


def linear(inputs: Axes, outputs: Axes, *, bias: bool = False, per: Axes = (), name: str | None = None) -> Term:
    """A learned map of the last axes, stored as `nn.Linear` stores it. Each position of `per` has its own."""
    own, before, after = axes(per), axes(inputs), axes(outputs)
    ends = [over("real", *own, *before)], [over("real", *own, *after)]
    return _named(leaf("linear", *ends, f"linear({list(before)} -> {list(after)})", bias=bias, per=len(own)), name)


def embedding(count: Size, outputs: Axes, *, name: str | None = None) -> Term:
    """A learned array for each integer below `count`."""
    size, after = size_of(count), axes(outputs)
    ends = [over("integer", bound=size)], [over("real", *after)]
    return _named(leaf("embedding", *ends, f"embedding({size} -> {list(after)})", (size - 1,), count=size), name)


def parameter(
    signature: str,
    /,
    *,
    initial: tuple[str, float] = ("normal", 0.02),
    buffer: bool = False,
    name: str | None = None,
    **sizes: Size,
) -> Term:
    """A weight as a wire. It starts "normal", "uniform" or "constant". A `buffer` is stored but not trained."""
    if initial[0] not in ("normal", "uniform", "constant"):
        raise AxisError(f"a weight starts 'normal', 'uniform' or 'constant', not {initial[0]!r}")
    shape = pattern(signature)
    result = over("real", *shape.axes(bind([shape], sizes)))
    start = (initial[0], exact(initial[1]))
    return _named(leaf("parameter", [], [result], f"parameter({signature!r})", initial=start, buffer=buffer), name)


def rms_norm(
    signature: str = "[m]", /, *, eps: float = 1e-6, gain: bool = True, name: str | None = None, **sizes: Size
) -> Term:
    weave = woven("real", signature, sizes)
    params = {"centred": False, "eps": exact(eps), "gain": gain, "bias": False}
    return _named(leaf("norm", [weave], [weave], f"rms_norm({signature!r})", **params), name)


def layer_norm(
    signature: str = "[m]",
    /,
    *,
    eps: float = 1e-5,
    gain: bool = True,
    bias: bool = True,
    name: str | None = None,
    **sizes: Size,
) -> Term:
    weave = woven("real", signature, sizes)
    params = {"centred": True, "eps": exact(eps), "gain": gain, "bias": bias}
    return _named(leaf("norm", [weave], [weave], f"layer_norm({signature!r})", **params), name)


def dropout(rate: float | Fraction = 0.1) -> Term:
    """Each occurrence draws afresh, and for every entry."""
    chance = exact(rate)
    if not 0 <= float(chance) <= 1:
        raise AxisError(f"a dropout rate lies between 0 and 1, unlike {rate}")
    chance = chance if isinstance(chance, Fraction) else Fraction(float(chance))
    return leaf("dropout", [over("real")], [over("real")], f"dropout({rate})", rate=chance)


def windows(window: Axes, *, stride: int = 1, padding: int = 0, dilation: int = 1) -> Term:
    """The additive reindexing of a convolution: `out[y, c, w] = x[stride·y + dilation·w − padding, c]`.

    Each axis of `window` slides along one axis of the input. The lengths `y` are derived.
    """
    if min(stride, dilation) < 1 or padding < 0:
        raise AxisError("a stride and a dilation are positive, and a padding is not negative")
    taps, channel = axes(window), label("channel")
    suffixes = [str(k + 1) if len(taps) > 1 else "" for k in range(len(taps))]
    space = [label(f"x{suffix}") for suffix in suffixes]
    slack = [x.size + 2 * padding - dilation * (w.size - 1) - 1 for x, w in zip(space, taps, strict=True)]
    after = (*(Axis(f"y{s}", n // stride + 1) for s, n in zip(suffixes, slack, strict=True)), channel, *taps)
    at, rank = positions(shape_of(after)), len(taps)
    point: list[Ix] = [stride * at[k] + dilation * at[rank + 1 + k] - padding for k in range(rank)]
    source = Weave("any", (*space, channel), (), (*point, at[rank]), padded=padding > 0)
    return leaf("view", [source], [Weave("any", after)], f"windows({list(taps)})", tuple(slack))


def convolution(
    inputs: Size,
    outputs: Size,
    window: Axes,
    *,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    bias: bool = False,
    name: str | None = None,
) -> Term:
    """`windows`, then a linear map, on `[*space, channel]`. The weight is stored as torch's convolutions store it."""
    before, after = (axis_of(inputs), *axes(window)), axis_of(outputs)
    text = f"linear({list(before)} -> [{after}])"
    mix = leaf("linear", [over("real", *before)], [over("real", after)], text, bias=bias, flat=False)
    return windows(window, stride=stride, padding=padding, dilation=dilation) @ _named(mix, name)


def as_complex(*, interleaved: bool = True) -> Term:
    """`2n` reals as `n` complex numbers: neighbours, or else the two halves of the axis."""
    reals = label("reals")
    ends = [over("real", reals)], [over("complex", Axis("pairs", reals.size // 2))]
    return leaf("as_complex", *ends, "as_complex (of an even axis)", (-(reals.size % 2),), interleaved=interleaved)


def as_real(*, interleaved: bool = True) -> Term:
    pairs = label("pairs")
    return leaf("as_real", [over("complex", pairs)], [over("real", 2 * pairs)], interleaved=interleaved)


def rotations(base: float = 10000, *, start: Size = 0, stretch: float = 1, context: int = 4096) -> Term:
    """The complex table `[position, pair]` of `exp(i · (start + position) · base ** (−pair / pairs))`.

    A `stretch` is YaRN's: pairs that turn less than once in `context` positions are slowed by that factor,
    those that turn over 32 times not at all, and those between in proportion.
    """
    if not (base > 1 and stretch > 0 and context > 0):
        raise AxisError("a rotation needs a base above 1, and a positive stretch and context")
    table = over("complex", label("position"), label("pairs"))
    params = {"base": exact(base), "stretch": exact(stretch), "context": context}
    return leaf("rotations", [], [table], start=size_of(start), **params)


def rotary(signature: str = "[x] d", table: Term | None = None, *, interleaved: bool = True) -> Term:
    """Turn the last axis, as complex numbers, by the position along the marked axis."""
    shape = pattern(signature)
    if len(shape.targets) != 1 or shape.targets[0] == len(shape.groups) - 1 or len(shape.labels) != len(shape.groups):
        raise AxisError(f"mark the one axis of positions, before the last axis, as in '[x] h d', in {signature!r}")
    names = " ".join(shape.labels)
    turn = einsum(f"{names}, {shape.labels[shape.targets[0]]} {shape.labels[-1]} -> {names}")
    pairs, reals = as_complex(interleaved=interleaved), as_real(interleaved=interleaved)
    return Composed((pairs, identity() * (table or rotations()), turn, reals))
