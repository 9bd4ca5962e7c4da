"""What each operator of the language computes, as wires.

An operator gets arrays that have the batch axes first and its targets last, and returns such arrays.
A complex array is a `Complex` pair of real ones.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, TypeAlias

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import apply
from hypergraph.definitions import define
from hypergraph.errors import AxisError
from hypergraph.exact import Exact, snap
from hypergraph.index import Ix, Shape, positions, product
from hypergraph.ops import Type
from hypergraph.wire import Array, Wire

Initial: TypeAlias = tuple[str, float]
"""("uniform", bound), ("normal", deviation) or ("constant", value)."""


class Complex(NamedTuple):
    real: Array
    imaginary: Array


class Sparse(NamedTuple):
    """An array that is zero, and counts as empty, wherever `filled` is false."""

    values: Array
    filled: Array


class Call(Protocol):
    """One use of an operator."""

    batch: Shape
    results: Sequence[Type]
    """The target axes and the datatype of each result. That of a complex one is the datatype of its parts."""

    def weight(self, role: str, shape: Shape, initial: Initial | None, buffer: bool = False) -> Array: ...

    def effect(self, make: Callable[[int], Wire]) -> Wire:
        """Record the wire that `make` gives for the next serial number."""


@dataclass(frozen=True)
class Operator:
    build: Callable[..., Any]
    empty: float | None = None
    """What an empty entry along a target axis counts as, if the operator can skip such entries."""
    keeps_empty: bool = False
    """Whether the result has the operand's axes, and is empty where that is."""
    learned: bool = False
    by_parts: bool = False
    """Whether it acts on the real and the imaginary parts of complex arrays separately."""


OPERATORS: dict[str, Operator] = {}


def operator(**traits: Any) -> Callable[[Callable[..., Any]], None]:
    def register(build: Callable[..., Any]) -> None:
        OPERATORS[build.__name__.lstrip("_")] = Operator(build, **traits)

    return register


def _targets(call: Call, x: Array) -> range:
    return range(len(call.batch), x.rank)


def _flat(call: Call, x: Array) -> Array:
    return x.reshape((*call.batch, product(x.shape[len(call.batch) :])))


def _whole(call: Call) -> Shape:
    return (*call.batch, *call.results[0].shape)


def _bound(fan_in: Ix) -> Initial:
    """As torch's linear layers start. Weights whose size is still symbolic get a usual small value."""
    return ("uniform", fan_in**-0.5) if isinstance(fan_in, int) else ("normal", 0.02)


@operator(by_parts=True)
def _view(call: Call, x: Array) -> Array:
    return x


@operator(by_parts=True)
def _fill(call: Call, x: Array, *, value: Exact) -> Array:
    """The builder has put `value` in the empty entries."""
    return x


@operator(empty=0)
def _einsum(call: Call, *xs: Array | Complex, signature: tuple[tuple[int, ...], ...]) -> Array | Complex:
    """`signature` numbers the target axes of each operand, and equal numbers are summed together."""
    batch = [("batch", k) for k in range(len(call.batch))]
    sums: tuple[list[Array], list[Array]] = ([], [])
    for choice in itertools.product(*(enumerate(x if isinstance(x, Complex) else [x]) for x in xs)):
        power = sum(imaginary for imaginary, _ in choice)
        term = b.einsum([(x, [*batch, *labels]) for (_, x), labels in zip(choice, signature, strict=True)], batch)
        sums[power % 2].append(b.neg(term) if power % 4 >= 2 else term)
    return Complex(b.add(*sums[0]), b.add(*sums[1])) if sums[1] else sums[0][0]


@operator(by_parts=True)
def _add(call: Call, *xs: Array) -> Array:
    return b.add(*xs)


@operator()
def _pointwise(call: Call, *xs: Array, name: str) -> Array:
    return b.pointwise(name, *xs)


@operator()
def _cast(call: Call, x: Array) -> Array:
    return b.cast(x, call.results[0].dtype)


@operator()
def _constant(call: Call, *, value: Exact | Ix, power: Exact = Fraction(1)) -> Array:
    dtype = call.results[0].dtype
    if power != 1 and isinstance(value, int | Fraction):
        exact = isinstance(power, Fraction) and power.denominator == 1 and abs(power) <= 64
        value = Fraction(value) ** power if exact else snap(math.pow(value, float(power)))  # type: ignore[operator]
    elif power != 1:
        return b.pointwise("pow", b.constant(value, dtype, _whole(call)), power)
    return b.constant(value, dtype, _whole(call))


@operator()
def _position(call: Call, *, value: Ix) -> Array:
    """`value` is an expression in the result's positions. As a boolean, it is whether that is not negative."""
    return (b.holds if call.results[0].dtype == "bool" else b.position)(call.batch, value)


@operator()
def _arange(call: Call) -> Array:
    return b.cast(b.arange(*call.results[0].shape), call.results[0].dtype).expand(_whole(call))


@operator(empty=-math.inf, keeps_empty=True)
def _softmax(call: Call, x: Array, *, log: bool = False) -> Array:
    return define("log_softmax" if log else "softmax", [_flat(call, x)], len(call.batch)).reshape(x.shape)


@operator(empty=-math.inf)
def _max(call: Call, x: Array) -> Array:
    return b.reduce("max", x, _targets(call, x))


@operator(empty=math.inf)
def _min(call: Call, x: Array) -> Array:
    return b.reduce("min", x, _targets(call, x))


@operator(empty=1)
def _prod(call: Call, x: Array) -> Array:
    return b.reduce("prod", x, _targets(call, x))


@operator()
def _mean(call: Call, x: Array) -> Array:
    return b.reduce("mean", x, _targets(call, x))


@operator(empty=0, keeps_empty=True)
def _shares(call: Call, x: Array, *, eps: Exact) -> Array:
    total = b.reduce("sum", x, _targets(call, x), keep=True)
    return b.div(x, b.add(total, eps) if eps else total)


@operator(empty=0, keeps_empty=True)
def _l2_norm(call: Call, x: Array) -> Array:
    return b.mul(x, b.pointwise("rsqrt", b.reduce("sum", b.mul(x, x), _targets(call, x), keep=True)))


@operator(learned=True)
def _norm(call: Call, x: Array, *explicit: Array, centred: bool, eps: Exact, gain: bool, bias: bool) -> Array:
    """`explicit` holds the gain and the bias, if they are wires."""
    shape, batch_rank = x.shape[len(call.batch) :], len(call.batch)
    roles = [(role, start) for role, start, present in (("weight", 1.0, gain), ("bias", 0.0, bias)) if present]
    affine = list(explicit) or [call.weight(role, shape, ("constant", v)).expand(x.shape) for role, v in roles]
    inside = len(affine) if centred and gain else int(gain)
    result = define("layer_norm" if centred else "rms_norm", [x, *affine[:inside]], batch_rank, eps=eps)
    return b.add(result, *affine[inside:])


@operator(empty=0, keeps_empty=True)
def _causal_mask(call: Call, x: Array, *, fill: Exact) -> Array:
    """The last query sees the last key, so queries may follow a cache of keys."""
    *_, query, key = positions(x.shape)
    return b.where(b.holds(x.shape, query + x.shape[-1] - x.shape[-2] - key), x, fill)


@operator(empty=0)
def _causal_weights(call: Call, x: Array) -> Array:
    *_, query, key = positions(x.shape)
    kept = b.where(b.holds(x.shape, query - key), x, 0)
    return b.div(kept, b.add(b.reduce("sum", kept, [-1], keep=True), Fraction(1, 10**8)))


@operator(empty=0, learned=True)
def _linear(call: Call, x: Array, *, bias: bool, per: int = 0, flat: bool = True) -> Array:
    """The first `per` targets choose among matrices. The layout is torch's."""
    batch_rank = len(call.batch)
    own, ins, outs = x.shape[batch_rank:][:per], x.shape[batch_rank + per :], call.results[0].shape[per:]
    stored = (product(outs), product(ins)) if flat else (*outs, *ins)
    matrix = call.weight("weight", (*own, *stored), _bound(product(ins))).reshape((*own, *outs, *ins))
    batch, shared, inputs, outputs = (
        [(part, k) for k in range(n)] for part, n in enumerate((batch_rank, per, len(ins), len(outs)))
    )
    result = b.einsum([(x, batch + shared + inputs), (matrix, shared + outputs + inputs)], batch + shared + outputs)
    if not bias:
        return result
    return b.add(result, call.weight("bias", (*own, product(outs)), _bound(product(ins))).reshape((*own, *outs)))


@operator(learned=True)
def _embedding(call: Call, tokens: Array, *, count: Ix) -> Array:
    shape = call.results[0].shape
    table = call.weight("weight", (count, product(shape)), ("normal", 0.02))
    return b.gather(table.move(0, -1), [tokens.insert(-1)]).reshape(_whole(call))


@operator(learned=True)
def _parameter(call: Call, *, initial: tuple[str, Exact] | None, buffer: bool = False) -> Array:
    start = initial and (initial[0], float(initial[1]))
    return call.weight("", call.results[0].shape, start, buffer).expand(_whole(call))


@operator()
def _dropout(call: Call, x: Array, *, rate: Fraction) -> Array:
    if rate in (0, 1):
        return b.mul(x, 0) if rate else x
    kept = call.effect(lambda serial: Wire(ops.Draw(x.type, "bernoulli", serial, (("p", 1 - rate),))))
    return b.mul(x, kept.array, 1 / (1 - rate))


@operator(by_parts=True)
def _concat(call: Call, *xs: Array) -> Array:
    return b.concat(xs, -1)


@operator(empty=-math.inf)
def _top_k(call: Call, x: Array) -> list[Array]:
    chosen = b.top_positions(x, call.results[0].shape[0], -1)
    return [b.take_along(x, chosen, -1), chosen]


@operator()
def _select(call: Call, at: Array, x: Array) -> Array:
    """`x[at]`, where `at` may have target axes of its own."""
    for _ in _targets(call, at):
        x = x.insert(-2)
    return b.gather(x, [at])


def _marks(call: Call, at: Array) -> Array:
    return b.scatter(b.constant(0, "bool", _whole(call)), at, b.constant(1, "bool", at.shape), -1)


@operator()
def _chosen(call: Call, at: Array) -> Array:
    return _marks(call, at)


@operator()
def _sparse(call: Call, values: Array, at: Array) -> Sparse:
    return Sparse(b.scatter(b.constant(0, values.dtype, _whole(call)), at, values, -1), _marks(call, at))


@operator()
def _as_complex(call: Call, x: Array, *, interleaved: bool) -> Complex:
    (count,), dtype = call.results[0]
    x = b.cast(x, dtype)
    return Complex(*(x.narrow(-1, k, count, 2) if interleaved else x.narrow(-1, k * count, count) for k in (0, 1)))


@operator()
def _as_real(call: Call, z: Complex, *, interleaved: bool) -> Array:
    joined = b.concat([x.insert(-1) for x in z] if interleaved else z, -1)
    return b.cast(joined.reshape(_whole(call)), call.results[0].dtype)


@operator()
def _rotations(
    call: Call,
    *,
    base: Exact,
    start: Ix = 0,
    stride: Ix = 1,
    stretch: Exact = Fraction(1),
    context: int = 0,
    ramp: tuple[Exact | int, ...] = (),
) -> Complex:
    """`exp(i · position · base ** (-pair / pairs))`. YaRN slows the pairs along `ramp`, or that of `context`."""
    (length, pairs), dtype = call.results[0]
    wide = "float64" if dtype == "float64" else "float32"
    pair = b.cast(b.arange(pairs), wide)
    speed = b.pointwise("pow", base, b.neg(b.div(pair, pairs)))
    if stretch != 1:
        if not ramp:
            if not isinstance(pairs, int):
                raise AxisError(f"a stretched rotation needs a value for its {pairs} pairs")
            fast, slow = (pairs * math.log(context / (2 * math.pi * turns), float(base)) for turns in (32, 1))
            ramp = (max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1))
        rising = b.div(b.sub(pair, ramp[0]), snap(max(float(ramp[1]) - float(ramp[0]), 1e-3)))
        slowed = b.pointwise("clamp_max", b.pointwise("clamp_min", rising, 0), 1)
        speed = b.mul(speed, b.add(b.mul(slowed, snap(1 / float(stretch) - 1)), 1))
    at = b.cast(b.position((length,), (start + positions((length,))[0]) * stride), wide)
    angle = b.mul(at.insert(-1), speed)
    return Complex(*(b.cast(b.pointwise(part, angle), dtype).expand(_whole(call)) for part in ("cos", "sin")))


@operator()
def _primitive(call: Call, *xs: Array, op: ops.Op) -> list[Array]:
    """An edge of a hypergraph, as it is."""
    if isinstance(op, ops.Input | ops.Weight | ops.Position):
        raise AxisError(f"{op.label} cannot be an operator of a term")
    if op.broadcasts:
        return [apply(op, xs, len(call.batch))]
    if isinstance(op, ops.Draw):
        drawn = dataclasses.replace(op, type=Type(_whole(call), op.type.dtype))
        return [call.effect(lambda serial: Wire(dataclasses.replace(drawn, serial=serial))).array]
    if isinstance(op, ops.Constant | ops.Table):
        return [Wire(op).array.expand(_whole(call))]
    if call.batch:
        raise AxisError(f"{op.label} cannot be broadcast over {list(call.batch)}")
    if isinstance(op, ops.Opaque) and op.serial is not None:
        wire = call.effect(lambda serial: Wire(dataclasses.replace(op, serial=serial), xs))
    else:
        wire = Wire(op, xs)
    return [wire.sibling(port).array for port in range(wire.ports)]
