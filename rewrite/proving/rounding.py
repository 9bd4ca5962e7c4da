"""Telling a difference from rounding error.

The graphs are run again with noise, a thousand times larger than float64's rounding, on everything that
goes into or comes out of an inexact operation. Each pattern of noise is used with both signs. What the
noise does to a result bounds what rounding did to it, provided that no operation hides the noise: so
each branch, kink and saturating function is also tried well beyond the noise on its operands.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from hypergraph import ops
from hypergraph.deadline import Deadline
from hypergraph.dtypes import is_float
from hypergraph.evaluate import Values
from hypergraph.signs import ANY
from hypergraph.wire import Array, Wire
from rewrite.proving.gaps import gap
from rewrite.proving.points import Point, Run, Undefined, is_defined, is_real
from rules.definedness import is_comparison

GAIN = 1024
NOISE = GAIN * 2.0**-52
MARGIN = 16
"""A difference counts if it is this many times what the noise does."""

_TINY, _HUGE = 1e-290, 1e290


def trusted(
    arrays: Sequence[Array], point: Point, deadline: Deadline, coarse: Collection[Wire] = ()
) -> list[tuple[Values, Values]]:
    """The value of each array, and for each entry a bound on its error. Raises `Undefined` if there is none.

    `coarse` are tables whose entries were themselves rounded to float32.
    """
    runs = [_Noisy(point, deadline, coarse, seed, sign) for seed, sign in ((0, 0), (1, 1), (1, -1), (2, 1), (2, -1))]
    results = [run.results(arrays) for run in runs]
    if not all(map(is_defined, results)):
        raise Undefined("a result is not a number")
    with np.errstate(all="ignore"):
        for records in zip(*(run.records for run in runs), strict=True):
            deadline.check()
            _check_steady(records[0][0], [r[1] for r in records], [r[2] for r in records], runs[0])
        return [(values[0], MARGIN * _spread(values)) for values in zip(*results, strict=True)]


class _Noisy(Run):
    """With `sign` zero there is no noise. In any case an overflow is not a number."""

    def __init__(self, point: Point, deadline: Deadline, coarse: Collection[Wire], pattern: int, sign: int) -> None:
        super().__init__(point, deadline)
        self.records: list[tuple[Wire, list[Values], Values]] = []
        self._generator, self._sign = np.random.default_rng(pattern), sign
        self._coarse = coarse
        self._overflowed = False
        self._handed: dict[Array, list[Values]] = {}

    def _compact(self, x: Array) -> Values:
        return self._handed[x].pop() if self._handed.get(x) else super()._compact(x)

    def _compute(self, wire: Wire) -> Any:
        op = wire.op
        if isinstance(op, ops.Constant) and is_float(wire.dtype):
            value = np.asarray(super()._compute(wire))
            exact = isinstance(op.value, float) or (
                isinstance(op.value, Fraction) and Fraction(float(value)) == op.value
            )
            return value if exact else self._shaken(value, underflow=True)
        if wire in self._coarse:
            table = np.asarray(super()._compute(wire), np.float64)
            return np.where(table * 256 % 1 == 0, table, self._shaken(table, 2.0**-22))
        if isinstance(op, ops.Leaf | ops.Defined | ops.Scan):
            return super()._compute(wire)
        operands = [self._compact(x) for x in wire.operands]
        rounds = _rounds(wire, operands)
        shaken = _to_shake(wire, operands) if rounds else ()
        given = [self._shaken(x) if k in shaken else x for k, x in enumerate(operands)]
        result = self._apply(wire, given)
        if rounds and isinstance(op, ops.Opaque) and self.precision > NOISE:
            given = [self._shaken(x, self.precision * GAIN / MARGIN) for x in operands]
            result = self._shaken(self._apply(wire, given), self.precision * GAIN / MARGIN)
        elif rounds and is_real(wire):
            result = self._guarded(wire, operands, result)
        # A comparison with a NaN is false, in torch as here, unless that NaN stands for an overflow.
        if not is_real(wire) and not is_defined(operands) and (self._overflowed or not is_comparison(wire)):
            raise Undefined(f"{op.label} is given something that is not a number")
        if _may_hide(wire):
            self.records.append((wire, given, result))
        return result

    def _apply(self, wire: Wire, operands: Sequence[Values]) -> Values:
        for x, value in zip(wire.operands, operands, strict=True):
            self._handed.setdefault(x, []).append(value)
        try:
            return np.asarray(super()._compute(wire))
        finally:
            self._handed.clear()

    def _guarded(self, wire: Wire, operands: Sequence[Values], result: Values) -> Values:
        """A rounded result, with its noise. Underflow shows as noise too."""
        if isinstance(wire.op, ops.Map):
            ordinary: Any = True
            for x in operands:
                ordinary = ordinary & np.isfinite(x)
            if (
                wire.op.function.domain != ANY
            ):  # At zero these are infinite exactly, and that is how some masks are made.
                ordinary = ordinary & (operands[0] != 0)
            self._overflowed |= bool(np.any(ordinary & np.isinf(result)))
            result = np.where(ordinary & np.isinf(result), math.nan, result)
            if _cancels(wire.op):
                return np.asarray(
                    self._shaken(result) + (self._shaken(operands[0]) - operands[0] if ordinary.all() else 0)
                )
            return self._shaken(result, underflow=wire.op.name != "add" and ordinary & (operands[0] != 0))
        sizes = [np.abs(x[np.isfinite(x) & (x != 0)]) for x in operands if x.dtype.kind == "f"]
        power = math.prod(self.shape(wire.targets)) if isinstance(wire.op, ops.Reduce) else 1
        if np.prod([x.max(initial=1) for x in sizes]) ** power > _HUGE:
            raise Undefined(f"{wire.op.label} may overflow")
        return self._shaken(result, underflow=np.prod([x.min(initial=1) for x in sizes]) ** power < _TINY)

    def _shaken(self, x: Values, level: float = NOISE, underflow: Any = False) -> Values:
        if not self._sign or x.dtype.kind not in "fc":
            return x
        # No entry gets a noise near zero, which would understate its error.
        noise = self._generator.random(x.shape) - 0.5
        noise = self._sign * (noise + np.copysign(0.5, noise))
        shaken: Values = x * (1 + level * noise)
        return shaken + _TINY * noise * (underflow & (np.abs(x) < _TINY)) if np.any(underflow) else shaken


def _rounds(wire: Wire, operands: Sequence[Values]) -> bool:
    """Whether float64 may get an operation wrong. Sums and products of short binary fractions are exact."""
    op = wire.op
    if not any(is_real(x) for x in wire.operands):
        return isinstance(op, ops.Opaque)
    if any(x.dtype.kind == "c" for x in operands):
        return True
    if isinstance(op, ops.Contract) or op in (ops.Map("add"), ops.Scatter(add=True)):
        if isinstance(op, ops.Contract) and wire.is_pointwise:
            signs = sum(x.size == 1 and abs(x.item()) == 1 for x in operands)
            if signs >= len(operands) - 1:
                return False
        for unit in (1, 1 / 16):
            short = all(x.flat[0] % unit == 0 and not np.any(x % unit) for x in operands if x.size)
            if short and np.prod([np.abs(x / unit).max(initial=1) for x in operands]) < 2**32:
                return False
        return True
    if isinstance(op, ops.Map):
        return op.function.rounding != "none"
    return isinstance(op, ops.Opaque) or op == ops.Reduce("prod")


def _cancels(op: ops.Op) -> bool:
    return isinstance(op, ops.Map) and op.function.rounding == "cancels"


def _to_shake(wire: Wire, operands: Sequence[Values]) -> Collection[int]:
    """The operands whose noise stands for the rounding inside an operation."""
    if wire.op == ops.Map("add") and len(operands) == 2:
        # One addition errs only relative to its result, so a row less its maximum keeps an exact zero.
        return ()
    if isinstance(wire.op, ops.Contract):
        # Each term of a sum needs noise of its own, and gets it from any one operand that varies with the term.
        targets = range(wire.batch_rank, wire.operands[0].rank)
        whole = [k for k, x in enumerate(wire.operands) if all(map(x.uses, targets))]
        if whole:
            return [min(whole, key=lambda k: operands[k].size)]
    return range(len(operands))


def _may_hide(wire: Wire) -> bool:
    op = wire.op
    if not wire.operands or not is_float(wire.operands[0].dtype):
        return False
    if isinstance(op, ops.Map):
        return op.name != "add" and (op.selects is None or bool(op.extreme))
    return op.jumps


def _spread(values: Sequence[Values]) -> Values:
    """How far the noisy runs lie from the first, which has no noise."""
    spread: Values = np.maximum.reduce(np.broadcast_arrays(*(gap(values[0], x) for x in values[1:])))
    return spread


def _check_steady(wire: Wire, operands: Sequence[list[Values]], results: Sequence[Values], plain: _Noisy) -> None:
    """Raise `Undefined` if the noise on an operation's operands could do far more than it was seen to do."""
    op = wire.op
    if not op.entrywise:
        if any(not np.array_equal(x, results[0]) for x in results):
            raise Undefined(f"rounding decides the result of {op.label}")
        return
    if is_comparison(wire):
        # An entry that is compared with itself carries the same noise on both sides.
        gaps = [np.nan_to_num(np.where(a == b, 0, a - b), nan=math.inf, posinf=math.inf) for a, b in operands]
        spread = _spread(gaps)
        if np.any((spread > 0) & (np.abs(gaps[0]) <= MARGIN * spread)):
            raise Undefined("rounding decides a comparison")
        return

    def function(values: Sequence[Values]) -> Values:
        if isinstance(op, ops.Map):
            return np.asarray(op.function.numpy(*values))
        return plain._call(wire, list(values))

    allowed = 64 * MARGIN * (_spread(results) + NOISE * np.abs(results[0]) + _TINY)
    if _cancels(op):
        allowed = allowed + 64 * MARGIN * NOISE * np.abs(operands[0][0])
    for k, x in enumerate(operands[0]):
        reach = MARGIN * _spread([given[k] for given in operands])
        if not reach.any():
            continue
        for moved in (x - reach, x + reach):
            swung = function([*operands[0][:k], np.where(np.isfinite(moved), moved, x), *operands[0][k + 1 :]])
            if np.any(np.abs(swung.astype(np.float64) - results[0]) > allowed):
                raise Undefined(f"{op.label} may hide a rounding error")
