"""Casts from integers to floats, which round once the integers have more digits than the floats."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import BITS, is_float, is_integer
from hypergraph.index import interval, product
from hypergraph.wire import Array, Wire

_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_MAX_DEPTH = 4


def may_round(wire: Wire) -> bool:
    """Whether this is a cast of integers that are not known to fit."""
    if not isinstance(wire.op, ops.Cast) or wire.dtype not in _DIGITS or not is_integer(wire.operands[0].dtype):
        return False
    return largest(wire.operands[0]) > 1 << _DIGITS[wire.dtype]


def exact_casts(wires: Iterable[Wire]) -> list[str]:
    """What reading floats as reals takes for granted about these casts.

    In 32 bits or more such a cast rounds no worse than any arithmetic, which matters only if the result is compared
    or made an integer again.
    """
    dtypes = set()
    for wire in wires:
        is_exacting = not is_float(wire.dtype) or wire.op.jumps
        dtypes |= {cast.dtype for cast in wire.inputs if is_exacting and may_round(cast)}
        if may_round(wire) and BITS[wire.dtype] == 16:
            dtypes.add(wire.dtype)
    return [f"integers that are cast to {dtype} are at most 2^{_DIGITS[dtype]} in size" for dtype in sorted(dtypes)]


def largest(x: Array, depth: int = _MAX_DEPTH) -> float:
    """A bound on the size of the entries."""
    op, operands = x.wire.op, x.wire.operands
    if x.dtype == "bool":
        return 1
    if isinstance(op, ops.Constant):
        return abs(float(op.value))
    if x.wire is b.POSITION:
        return max(map(abs, interval(x.index[0])))
    if isinstance(op, ops.Table) and op.data is not None:
        return float(np.abs(op.data).max(initial=0))
    if isinstance(op, ops.TopK):
        return interval(operands[0].shape[-1])[1] - 1
    bound: float = 2 ** BITS[x.dtype]
    if depth and is_integer(x.dtype):
        sizes = [largest(operand, depth - 1) for operand in operands[op.selects or slice(None)]]
        if op.selects or isinstance(op, ops.Cast):
            bound = min(bound, max(sizes))
        elif op == ops.Map("add"):
            bound = min(bound, sum(sizes))
        elif isinstance(op, ops.Contract):
            bound = min(bound, math.prod(sizes) * interval(product(x.wire.targets))[1])
    return bound
