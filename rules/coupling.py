"""When one graph's random draws may be replaced by the other's without changing its distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from hypergraph import build, ops
from hypergraph.dtypes import is_float
from hypergraph.evaluate import Evaluator
from hypergraph.index import nonnegative, product
from hypergraph.wire import Array, Wire, walk
from rules.conventions import is_injective
from rules.proof import ProofError

_MOST_LISTED = 1 << 22


def mirror(draw: Wire) -> Wire:
    """A draw turned round: `−x` for a normal one, and `1 − x` for the others."""
    minus, one = (build.constant(k, draw.dtype, draw.shape) for k in (-1, 1))
    negated = Wire(ops.Contract(), [minus, draw.array], len(draw.shape))
    return negated if draw.op.label == "normal" else Wire(ops.Map("add"), [one, negated.array], len(draw.shape))


def law(draw: Wire, mirrored: bool = False) -> tuple[object, ...]:
    """What says how a draw, or its mirror image, is distributed."""
    assert isinstance(draw.op, ops.Draw)
    params = dict(draw.op.params)
    if mirrored and draw.op.name == "bernoulli" and isinstance(params.get("p"), Fraction):
        params["p"] = 1 - params["p"]
    elif mirrored and (params or draw.op.name not in ("normal", "uniform")):
        return ()
    return draw.op.name, *sorted(params.items())


def require_independent(draws: Sequence[tuple[Wire, Array]]) -> None:
    """Each draw must become entries of draws like it, rearranged or joined, and no entry may be used twice.

    It may also become entries of the mirror image of one draw.
    """
    if not all(isinstance(draw.op, ops.Draw) for draw, _ in draws):
        raise ProofError("only a draw may be replaced by draws")
    plain = [_unmirrored(x) for _, x in draws]
    users: dict[Wire, list[Array]] = {}
    for (draw, given), x in zip(draws, plain, strict=True):
        for wire in walk([x.wire]):
            if isinstance(wire.op, ops.Draw):
                if law(draw) != law(wire, mirrored=x is not given):
                    raise ProofError("matched draws must have one distribution")
                users.setdefault(wire, []).append(x)
            elif not isinstance(wire.op, ops.Concat):
                raise ProofError("a draw may be replaced only by entries of other draws")
    doubtful = {w for w, xs in users.items() if len(xs) > 1 or xs[0].wire.operands or not is_injective(xs[0])}
    arrays = [x for x in plain if any(w in doubtful for w in walk([x.wire]))]
    if arrays and not _are_distinct(arrays):
        raise ProofError("the draws are not matched one to one")


def _unmirrored(x: Array) -> Array:
    """The same entries of the draw itself, if `x` reads the mirror image of one."""
    for draw in walk([x.wire]):
        if isinstance(draw.op, ops.Draw) and is_float(draw.dtype) and mirror(draw) is x.wire:
            return Array(draw, x.index, x.shape)
    return x


def _are_distinct(arrays: Sequence[Array]) -> bool:
    """Number every entry of the draws, and see that no number is read twice."""
    wires = list(walk(x.wire for x in arrays))
    sizes = [product(x.shape) for x in (*(w.array for w in wires), *arrays)]
    if any(x.free for x in arrays) or not nonnegative(_MOST_LISTED - sum(sizes, 0)):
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
