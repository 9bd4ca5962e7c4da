"""What the checker requires of a wire before it gives it a meaning. Anything follows from one that has no value."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from hypergraph import ops
from hypergraph.definitions import unfold
from hypergraph.dtypes import is_float
from hypergraph.index import nonnegative
from hypergraph.wire import Array, Wire, walk
from rules.induction import checked
from rules.proof import ProofError


def require_well_formed(arrays: Sequence[Array], known: set[Wire]) -> None:
    """Raise `ProofError`, or add the wires behind some arrays to `known`."""
    new = [w for w in walk((x.wire for x in arrays), known.__contains__) if w not in known]
    for x in [*arrays, *(x for wire in new for x in wire.operands)]:
        if not x.is_whole and not x.in_bounds():
            raise ProofError(f"a read may be out of range: {x}")
    for s in {s for x in arrays for s in x.free} | {s for wire in new for s in wire.free}:
        if s.kind == "local" or (s.kind == "size" and not all(isinstance(n, int) for n in (*s.lows, *s.highs))):
            raise ProofError(f"{s.name} is neither a loop's counter nor a size with fixed bounds")
    for wire in new:
        _require_value(wire)
    known.update(new)


def _require_value(wire: Wire) -> None:
    op = wire.op
    if isinstance(op, ops.Constant):
        whole = isinstance(op.value, Fraction) and op.value.denominator == 1
        if wire.shape or not (is_float(wire.dtype) or whole) or (wire.dtype == "bool" and op.value not in (0, 1)):
            raise ProofError("a constant must be one number of its datatype")
    elif isinstance(op, ops.Scan):
        checked(wire)
    elif isinstance(op, ops.Defined):
        require_well_formed([unfold(wire)], set(wire.inputs))
    elif isinstance(op, ops.Gather) or (isinstance(op, ops.Reduce) and op.name != "prod" and "int" in wire.dtype):
        has_entry = all(nonnegative(n - 1) for n in wire.operands[0].shape[wire.degree :])
        if not has_entry and 0 not in wire.shape:
            raise ProofError(f"a {op.label} may have no entry to take")
