"""When one graph's random draws may be replaced by the other's without changing its distribution."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from hypergraph import ops
from hypergraph.evaluate import Evaluator
from hypergraph.index import nonnegative, product
from hypergraph.wire import Array, Wire, walk
from rules.conventions import is_injective
from rules.proof import ProofError

_MOST_LISTED = 1 << 22


def require_independent(draws: Sequence[tuple[Wire, Array]]) -> None:
    """Each draw must become entries of draws like it, rearranged or joined, and no entry may be used twice."""
    users: dict[Wire, list[Array]] = {}
    for draw, x in draws:
        for wire in walk([x.wire]):
            if isinstance(draw.op, ops.Draw) and isinstance(wire.op, ops.Draw):
                if dataclasses.replace(draw.op, type=wire.op.type, serial=wire.op.serial) != wire.op:
                    raise ProofError("matched draws must have one distribution")
                users.setdefault(wire, []).append(x)
            elif not isinstance(draw.op, ops.Draw) or not isinstance(wire.op, ops.Concat):
                raise ProofError("a draw may be replaced only by entries of other draws")
    doubtful = {w for w, xs in users.items() if len(xs) > 1 or xs[0].wire.operands or not is_injective(xs[0])}
    arrays = [x for _, x in draws if any(w in doubtful for w in walk([x.wire]))]
    if arrays and not _are_distinct(arrays):
        raise ProofError("the draws are not matched one to one")


def _are_distinct(arrays: Sequence[Array]) -> bool:
    """Number every entry of the draws, and see that no number is read twice."""
    wires = list(walk(x.wire for x in arrays))
    if any(x.free for x in arrays) or not nonnegative(_MOST_LISTED - sum(product(x.shape) for x in (*wires, *arrays))):
        return False
    numbers, count = {}, 0
    for draw in (w for w in wires if not w.operands):
        shape = Evaluator({}).shape(draw.shape)
        numbers[draw] = count + np.arange(math.prod(shape)).reshape(shape)
        count += math.prod(shape)
    if any("float" not in w.dtype for w in wires):
        return False
    evaluator = Evaluator(numbers)
    read = np.concatenate([evaluator.read(x).ravel() for x in arrays])
    return bool(np.unique(read).size == read.size)
