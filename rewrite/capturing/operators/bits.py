"""Logic, and shifts and masks of integers. By constants these are divisions, as packed weights are also unpacked."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from hypergraph import build as b
from hypergraph.dtypes import BITS, is_integer
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Evaluator
from hypergraph.wire import Array
from rewrite.capturing.operators.registry import Call, handles, require
from rewrite.capturing.positional import convert, join, negate, select

_MAX_PIECES = 32
_f = b.pointwise


@handles(" ".join(f"logical_{f} bitwise_{f} __{f}__" for f in ("and", "or", "xor")))
def _logic(call: Call, x: Any, y: Any) -> Array:
    name = call.name.strip("_").rpartition("_")[2]
    if call.dtype == "bool" or call.name.startswith("logical"):
        x, y = call.array(x, "bool"), call.array(y, "bool")
        return call.array(select(x, negate(y), y) if name == "xor" else _f(name, x, y))
    x, y = b.broadcast(call.array(x), call.array(y))
    for bits, mask in ((x, y), (y, x)) if name == "and" else ():
        if (masks := _numbers(mask)) and all(map(_is_one_run, masks[1])):
            return _piecewise(_masked, bits, *masks)
    return _f(f"bitwise_{name}", x, y)


@handles("logical_not bitwise_not __invert__")
def _not(call: Call, x: Array) -> Array:
    if x.dtype == "bool" or call.name == "logical_not":
        return call.array(negate(convert(x, "bool")))
    return _f("bitwise_xor", x, -1 if x.dtype.startswith("int") else 2 ** BITS[x.dtype] - 1)


@handles("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__")
def _shift(call: Call, x: Any, places: Any) -> Array:
    require(is_integer(call.dtype))
    x, places = b.broadcast(call.array(x), call.array(places))
    counts = _numbers(places)
    require(counts and all(0 <= count < BITS[x.dtype] for count in counts[1]))
    assert counts is not None
    return _piecewise(_raised if "left" in call.name or "lshift" in call.name else _lowered, x, *counts)


def _numbers(x: Array) -> tuple[int, list[int]] | None:
    """If `x` is a constant that varies along one short axis at most: that axis, and its entries."""
    axes = [k for k in range(x.rank) if x.uses(k)]
    if x.wire.varies or len(axes) > 1 or 0 in x.shape:
        return None
    length = x.shape[axes[0]] if axes else 1
    if not isinstance(length, int) or length > _MAX_PIECES:
        return None
    line = x.reindex([length], lambda i: [i if k in axes else 0 for k in range(x.rank)])
    # An opaque call, or a table on the meta device, has no value here.
    with contextlib.suppress(RewriteError):
        return None if line.free or line.wire.free else (axes[0] if axes else 0, Evaluator({}).read(line).tolist())
    return None


def _piecewise(function: Callable[[Array, int], Array], x: Array, axis: int, numbers: list[int]) -> Array:
    if len(numbers) == 1:
        return function(x, numbers[0])
    return join([function(x.narrow(axis, k, 1), number) for k, number in enumerate(numbers)], axis)


def _largest(dtype: str) -> int:
    return (1 << BITS[dtype] - 1) - 1 if dtype.startswith("int") else (1 << BITS[dtype]) - 1


def _is_one_run(mask: int) -> bool:
    """Whether the bits that are set are next to each other, as in 0x0F or 0xF0."""
    return mask > 0 and (mask + (mask & -mask)) & mask == 0


def _masked(x: Array, mask: int) -> Array:
    lowest, beyond = mask & -mask, 1 << mask.bit_length()
    if beyond <= _largest(x.dtype):
        x = _f("mod", x, beyond)
    elif x.dtype.startswith("int"):
        return _f("bitwise_and", x, mask)
    return x if lowest == 1 else b.mul(_f("floordiv", x, lowest), lowest)


def _lowered(x: Array, count: int) -> Array:
    if 1 << count > _largest(x.dtype):
        return b.where(_f("lt", x, 0), b.constant(-1, x.dtype), 0)
    return _f("floordiv", x, 1 << count) if count else x


def _raised(x: Array, count: int) -> Array:
    """The bits that leave at the top are lost, which code that extends a sign relies on."""
    require(BITS[x.dtype] < 64)
    values = 1 << BITS[x.dtype]
    negatives = values - 1 - _largest(x.dtype)
    wide = b.mul(convert(x, "int64"), 1 << count)
    wrapped = b.add(_f("mod", b.add(wide, negatives), values), -negatives) if negatives else _f("mod", wide, values)
    return b.cast(wrapped, x.dtype)
