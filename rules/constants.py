"""Two values that depend on no input, and that agree to their rounding, may be taken as one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import is_float
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Evaluator, Values
from hypergraph.exact import Irrational, times
from hypergraph.graph import Hypergraph
from hypergraph.index import nonnegative, product
from hypergraph.passes.interpret import Interpreter
from hypergraph.printing import formula
from hypergraph.wire import Array, Wire, walk
from rules.proof import ProofError

EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
_MOST_ENTRIES = 1 << 25
_COARSEST = 2.0**-6
"""However badly a formula rounds, two constants are apart if they differ by more than this share of their size."""
_LOUDEST = 4.0
"""The largest amplitude that a wave is credited with. A larger entry may be a mask's fill, which excuses no other."""


def is_constant(wire: Wire) -> bool:
    """Whether a wire holds floats that follow from the graph alone, and few enough of them to compute."""
    return not wire.varies and not wire.free and wire.dtype in EPSILON and _is_computable(wire)


def _is_computable(root: Wire) -> bool:
    for wire in walk([root]):
        is_blind = isinstance(wire.op, ops.Table) and wire.op.data is None
        is_small = nonnegative(_MOST_ENTRIES - product(wire.shape))
        if is_blind or not is_small or isinstance(wire.op, ops.Opaque | ops.Scan | ops.Carry):
            return False
    return True


class RoundingBounds(Interpreter[Values]):
    """How far torch's value of a constant may lie from the exact one, entry by entry: a running error analysis."""

    def __init__(self) -> None:
        super().__init__()
        self.exact = Evaluator({})

    def read(self, x: Array) -> Values:
        if not is_float(x.dtype):
            return np.zeros(())
        return Evaluator({x.wire: self.value(x.wire)}).read(x)

    def edge(self, wire: Wire) -> Values:
        if not is_float(wire.dtype):
            return np.zeros(())
        with np.errstate(all="ignore"):
            return np.broadcast_to(np.nan_to_num(super().edge(wire), posinf=0), self.shape(wire.shape))

    def on_constant(self, wire: Wire, op: ops.Constant) -> Values:
        return self._last_place(wire) / 2

    def on_table(self, wire: Wire, op: ops.Table) -> Values:
        """A table was computed too, and how is not known. It gets the errors of an exponential and of a sine."""
        values = self.exact.value(wire)
        if wire.dtype not in ("float32", "float64"):
            return self._last_place(wire)
        relative = self._last_place(wire) * (2 + np.abs(np.log(np.where(values == 0, 1, np.abs(values)))))
        finite = values[np.isfinite(values)]
        swings = finite.min(initial=0) < 0 < finite.max(initial=0)
        if not swings:
            return np.asarray(relative)
        # The error of a wave grows with its angle, and so with the position along the table's longest axis.
        is_matrix = sum(n > 1 for n in values.shape) > 1
        position = np.indices(values.shape, sparse=True)[int(np.argmax(values.shape))] if is_matrix else 0
        amplitude = min(np.abs(finite).max(), _LOUDEST)
        return np.asarray(relative + (2 + position) * EPSILON[wire.dtype] * amplitude)

    def on_contract(self, wire: Wire, op: ops.Op) -> Values:
        sizes = [np.abs(self.exact.read(x)) for x in wire.operands]
        swollen = [size + self.read(x) for size, x in zip(sizes, wire.operands, strict=True)]
        plain, most = (op.compute(xs, wire.batch_rank, self.shape(wire.shape)) for xs in (sizes, swollen))
        return np.asarray(most - plain + EPSILON.get(wire.dtype, 0) * plain)

    def on_other(self, wire: Wire, op: ops.Op) -> Values:
        """Move each operand in turn by its bound. A jump that rounding may set off is no rounding error."""
        operands, value = [self.exact.read(x) for x in wire.operands], self.exact.value(wire)
        bound = np.zeros(value.shape) if op.selects else self._last_place(wire)
        for k, x in enumerate(wire.operands):
            if is_float(x.dtype) and not op.jumps:
                moves = ([*operands[:k], operands[k] + sign * self.read(x), *operands[k + 1 :]] for sign in (1, -1))
                bound = bound + np.fmax(*(np.abs(op.compute(xs, wire.batch_rank, value.shape) - value) for xs in moves))
        return bound

    def _last_place(self, wire: Wire) -> Values:
        return np.asarray(EPSILON.get(wire.dtype, 0) * np.abs(self.exact.value(wire)))

    def distance(self, x: Array, y: Array) -> float | None:
        """The largest difference between two constant arrays, or None if their rounding does not explain it."""
        ours, theirs = self.exact.read(x), self.exact.read(y)
        size = np.abs(ours[np.isfinite(ours)]).max(initial=0)
        with np.errstate(all="ignore"):
            gap = np.where(ours == theirs, 0, np.abs(ours - theirs))
        agree = gap <= np.minimum(self.read(x) + self.read(y), _COARSEST * size)
        return float(gap.max(initial=0)) if agree.all() else None


def identified(graphs: Sequence[Hypergraph], pairs: Sequence[tuple[Wire, Array]]) -> tuple[list[Hypergraph], list[str]]:
    """The graphs with each of some constants replaced by one that agrees with it, and a line for each pair."""
    bounds, notes = RoundingBounds(), []
    for wire, x in pairs:
        if wire.type != x.type or not is_constant(wire) or not is_constant(x.wire):
            raise ProofError("only a constant may be taken as another, and only as one of its type")
        try:
            distance = bounds.distance(wire.array, x)
        except RewriteError as error:
            raise ProofError(f"a constant has no value: {error}") from None
        if distance is None:
            raise ProofError(f"{_named(wire.array, graphs)} and {_named(x, graphs)} differ by more than their rounding")
        if x.wire is not wire or distance:  # A table that repeats itself exactly assumes nothing.
            notes.append(
                f"{_named(wire.array, graphs)} is taken as {_named(x, graphs)}; "
                f"they agree to their rounding, within {distance:.1e}"
            )
    return [_replaced(graph, dict(pairs)) for graph in graphs] if pairs else list(graphs), notes


def _replaced(graph: Hypergraph, constants: Mapping[Wire, Array]) -> Hypergraph:
    def change(wire: Wire, operands: list[Array]) -> Array | None:
        op = wire.op
        if not isinstance(op, ops.Defined) or wire in constants:
            return constants.get(wire)
        # A literal may also be the scale of an attention, or the epsilon of a norm.
        params = dict(op.params)
        for name, literal in literals_in(wire).items():
            if literal in constants and (value := _folded(constants[literal])) is not None:
                params[name] = value
        if params == dict(op.params):
            return None
        return Wire(dataclasses.replace(op, params=tuple(params.items())), operands, wire.batch_rank).array

    return graph.rebuild(change)


def literals_in(wire: Wire) -> dict[str, Wire]:
    """The real parameters of a defined operator, each as a constant."""
    params = wire.op.params if isinstance(wire.op, ops.Defined) and is_float(wire.dtype) else ()
    return {name: b.constant(x, wire.dtype).wire for name, x in params if isinstance(x, Fraction | Irrational)}


def _folded(x: Array) -> Fraction | Irrational | None:
    """The exact value of a product of numbers, their reciprocals and their square roots."""
    op, parts = x.wire.op, [_folded(y) for y in x.wire.operands]
    known = [part for part in parts if part is not None]
    if isinstance(op, ops.Constant):
        return None if isinstance(op.value, float) else op.value
    if len(known) < len(parts) or not x.wire.is_pointwise:
        return None
    if isinstance(op, ops.Contract):
        return functools.reduce(times, known)
    if isinstance(first := known[0], Fraction) and first > 0:
        return 1 / first if op == ops.Map("recip") else Irrational(first, 2) if op == ops.Map("sqrt") else None
    return None


def _named(x: Array, graphs: Sequence[Hypergraph]) -> str:
    origin = next((graph.origins[x.wire] for graph in graphs if x.wire in graph.origins), None)
    if isinstance(x.wire.op, ops.Constant):
        return f"the literal {float(x.wire.op.value):.17g}"
    if isinstance(x.wire.op, ops.Table):
        return f"the table {origin.label if origin else x.wire.op.digest[:8]}{list(x.wire.shape)}"
    return formula(x, width=60) + (f" ({origin.shareable.source})" if origin and origin.source else "")
