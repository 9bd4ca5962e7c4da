"""How many of its positions a loop that skips steps is predicted to need."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping

import numpy as np

from hypergraph import ops
from hypergraph.build import POSITION
from hypergraph.evaluate import Evaluator, Values
from hypergraph.index import Ix, compute, substitute, symbols_of
from hypergraph.passes.axes import inlined, used
from hypergraph.wire import Array, Wire, free_in, walk

# The search does not look at the data, as a form has to serve any. These shares of an axis are taken to be needed.
_PADDED = 0.75
_FILLED = 0.5
"""Where positions are compared with a length, as in a part-filled cache."""
_DOCUMENT = 0.1
"""Where each row has a mask of its own: what one row sees. A tile needs that, and as many more as it has rows."""


def _data(wire: Wire) -> list[Wire]:
    return [w for w in walk([wire]) if not w.operands and not isinstance(w.op, ops.Constant | ops.Position)]


def has_data(wire: Wire) -> bool:
    """Whether a wire depends on more than positions and constants."""
    return bool(_data(wire))


def is_known(wire: Wire, example: Container[Wire] = ()) -> bool:
    """Whether a wire can be worked out from positions, constants, tables and the inputs in `example`."""
    return all(w in example or (isinstance(w.op, ops.Table) and w.op.data is not None) for w in _data(wire))


def expected_positions(
    needed: Array, loop: ops.Scan, value: Callable[[Ix], int], example: Mapping[Wire, Values] = {}
) -> tuple[list[int], int]:
    """The needed positions, and how many the loop's range has. `value` gives the sizes and the steps of outer loops."""
    sizes = {s: value(s.ix) for s in needed.free | free_in(loop.lows + loop.highs)}
    for symbol, high in ((s, high) for s in sorted(sizes) for high in s.highs if s.kind == "loop"):
        # An outer step that has no value is taken at its last start and its full length, which may not fit together.
        excess = max(0, sizes[symbol] - compute(high, sizes))
        sizes |= {start: sizes[start] - excess for start in symbols_of(high) if start.kind == "loop"}
    evaluator = Evaluator(example, sizes)
    (extent,), low, high = (
        evaluator.shape(needed.shape),
        max(evaluator.shape(loop.lows)),
        min(evaluator.shape(loop.highs)),
    )
    counts = [float(extent)]

    def by_position(x: Array, neutral: bool) -> Values:
        if is_known(x.wire, example):
            return evaluator.read(x)
        if not used(x):  # A test for a whole tile, which is expected to change nothing.
            return np.full(extent, neutral)
        if x.wire.op in (ops.Map("and"), ops.Map("or")):
            every = x.wire.op.label == "and"
            return np.asarray((np.all if every else np.any)([by_position(y, every) for y in inlined(x)], axis=0))
        across = (n for w in walk([x.wire], lambda w: not w.in_loop) if w.op.reduces for n in w.targets)
        rows = max((value(n) for n in across if any(s.kind == "loop" for s in symbols_of(n))), default=0)
        share = _FILLED if POSITION in walk([x.wire]) else _PADDED
        counts.append(rows + _DOCUMENT * extent if rows else share * extent)
        return np.full(extent, True)

    allowed = low + np.flatnonzero(by_position(needed, True)[low:high])
    return allowed[-math.ceil(min(counts)) :].tolist(), high - low


def is_sparse(needed: Array, loop: ops.Scan, value: Callable[[Ix], int]) -> bool:
    """Whether skipping steps is expected to save more than the loop's range does, halfway through the outer loops."""
    outer = (s for s in needed.free if s.kind == "loop" and not any(t.kind == "loop" for t in free_in(s.highs)))
    halfway = {start: value(start.ix) // 2 for start in outer}
    expected, every = expected_positions(needed, loop, lambda x: value(substitute(x, halfway)))
    return len(expected) < 0.9 * every
