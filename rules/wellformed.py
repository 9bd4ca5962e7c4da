"""What the checker requires of a wire before it gives it a meaning. Anything follows from one that has no value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from hypergraph import ops
from hypergraph.definitions import unfold
from hypergraph.dtypes import is_float
from hypergraph.index import axis, compute, nonnegative, symbols_of
from hypergraph.wire import Array, Wire, walk
from rules.induction import checked
from rules.proof import ProofError

_MOST_LISTED = 1 << 24


def require_well_formed(arrays: Sequence[Array], known: set[Wire]) -> None:
    """Raise `ProofError`, or add the wires behind some arrays to `known`."""
    new = [w for w in walk((x.wire for x in arrays), known.__contains__) if w not in known]
    for x in [*arrays, *(x for wire in new for x in wire.operands)]:
        if not x.is_whole and not x.in_bounds() and not _every_read_fits(x):
            raise ProofError(f"a read may be out of range: {x}")
    for s in {s for x in arrays for s in x.free} | {s for wire in new for s in wire.free}:
        if s.kind == "local" or (s.kind == "size" and not all(isinstance(n, int) for n in (*s.lows, *s.highs))):
            raise ProofError(f"{s.name} is neither a loop's counter nor a size with fixed bounds")
    for wire in new:
        _require_value(wire)
    known.update(new)


def _every_read_fits(x: Array) -> bool:
    """Try each position, for an index with more divisions than reasoning about its bounds can follow."""
    extents = {axis(k, n): n for k, n in enumerate(x.shape) if isinstance(n, int) and n > 0}
    if len(extents) != x.rank or len(x.index) != len(x.wire.shape):
        return False
    for part, size in zip(x.index, x.wire.shape, strict=True):
        used = sorted(symbols_of(part))
        if not isinstance(size, int) or not extents.keys() >= set(used):
            return False
        shape = [extents[position] for position in used]
        if math.prod(shape) > _MOST_LISTED:
            return False
        # Python's own integers, which cannot overflow.
        grids = (grid.astype(object) for grid in np.indices(shape, sparse=True))
        reads = np.asarray(compute(part, dict(zip(used, grids, strict=True))))
        if reads.min() < 0 or reads.max() >= size:
            return False
    return True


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
        has_entry = all(nonnegative(n - 1) for n in wire.targets)
        if not has_entry and 0 not in wire.shape:
            raise ProofError(f"a {op.label} may have no entry to take")
