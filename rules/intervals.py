"""The domain of intervals, for arrays that a formula makes from constants and positions, such as `1 − 2^(−5 − i)`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from hypergraph import ops
from hypergraph.dtypes import is_float
from hypergraph.index import interval
from hypergraph.passes.interpret import Interpreter
from hypergraph.wire import Array, Wire

Interval: TypeAlias = tuple[float, float] | None
"""Finite bounds on every entry, if any are known."""

_SLACK = 1e-12
"""Each bound is moved outwards by this share, which is far more than the rounding of one operation in float64."""


def _around(values: Iterable[float]) -> Interval:
    ends = [float(x) for x in values]
    if not all(map(math.isfinite, ends)):
        return None
    low, high = min(ends), max(ends)
    return low - abs(low) * _SLACK - 1e-300, high + abs(high) * _SLACK + 1e-300


def _sum(x: Interval, y: Interval) -> Interval:
    return x and y and _around([x[0] + y[0], x[1] + y[1]])


def _product(x: Interval, y: Interval) -> Interval:
    return x and y and _around(p * q for p in x for q in y)


class Intervals(Interpreter[Interval]):
    def read(self, x: Array) -> Interval:
        is_position = isinstance(x.wire.op, ops.Position) and x.dtype != "bool"
        return _around(interval(x.index[0])) if is_position else self.value(x.wire)

    def on_other(self, wire: Wire, op: ops.Op) -> Interval:
        return None

    on_scan = on_defined = on_other

    def on_constant(self, wire: Wire, op: ops.Constant) -> Interval:
        return _around([float(op.value)]) if abs(float(op.value)) < 1e300 else None

    def on_cast(self, wire: Wire, op: ops.Cast) -> Interval:
        return self.read(wire.operands[0]) if op.dtype in ("float32", "float64") else None

    def on_contract(self, wire: Wire, op: ops.Contract) -> Interval:
        is_product = wire.is_pointwise and is_float(wire.dtype)
        return functools.reduce(_product, map(self.read, wire.operands)) if is_product else None

    def on_map(self, wire: Wire, op: ops.Map) -> Interval:
        operands = [self.read(x) for x in wire.operands]
        if not is_float(wire.dtype) or (first := operands[0]) is None:
            return None
        if op.name == "add":
            return functools.reduce(_sum, operands)
        with np.errstate(all="ignore"):
            # Both are monotone in each operand, so their extremes lie at the corners.
            if op.name == "pow" and first[0] > 0 and operands[1]:
                return _around(np.power(base, exponent) for base in first for exponent in operands[1])
            if op.function.slope == 1 and op.function.rounding != "cancels" and len(operands) == 1:
                return _around(op.function.numpy(np.array(first)))
        return None
