"""Results that do not depend on what they are made from, such as a softmax over one entry.

Over the reals the work before them is dead. In floats it could still have made a NaN, so a form that leaves it out
tests its inputs when it runs.
"""

from __future__ import annotations

from collections.abc import Sequence

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import is_float
from hypergraph.wire import Array, Wire, walk
from rewrite.egraph.saturation import refusal_of
from rewrite.optimising.candidates import Candidate
from rules.proof import Lemma
from rules.properties import subtracts

LAW = "algebra: a constant result"
_DEPTH = 5
"""How many edges back the reason for a constant is looked for."""


def without_dead_work(roots: Sequence[Wire]) -> Candidate:
    image: dict[Wire, Wire] = {}
    steps = []
    for old in walk(roots):
        wire = image[old] = old.with_inputs(image[w] for w in old.inputs)
        if wire.in_loop or not is_float(wire.dtype) or (value := _guess(wire)) is None:
            continue
        near = _near(wire)
        cuts = frozenset(w for v in near for w in v.inputs if w not in near and w.operands)
        step = Lemma(LAW, wire, b.materialise(value), cuts)
        if refusal_of([step], []) is None:
            image[old] = step.right
            steps.append(step)
    return Candidate(tuple(image[w] for w in roots), tuple(steps))


def _guess(wire: Wire) -> Array | None:
    """What an edge would be, if it is of a kind that can forget its operand. The checker says whether it does."""
    name, operands = wire.op.label, wire.operands
    if not operands or not wire.op.broadcasts:
        return None
    zero = b.constant(0, wire.dtype, wire.shape)
    if name in ("softmax", "log_softmax", "layer_norm") and _is_entrywise(wire):
        if name == "softmax":
            return b.constant(1, wire.dtype, wire.shape)
        return operands[2] if len(operands) == 3 else zero
    if name == "add" and len(operands) == 2 and subtracts(operands[1]):
        is_taken_from_itself = any(operands[0].wire in w.inputs for w in _near(operands[1].wire))
        return zero if is_taken_from_itself else None
    if wire.is_pointwise and _bounds(wire) and any(map(_bounds, wire.inputs)):
        return next((x for x in operands if b.value_of(x) is not None), zero)
    return None


def _bounds(wire: Wire) -> bool:
    return isinstance(wire.op, ops.Map) and (bool(wire.op.extreme) or wire.op.name == "relu")


def _is_entrywise(wire: Wire) -> bool:
    return bool(wire.operands) and wire.op.broadcasts and all(n == 1 for n in wire.targets)


def _near(root: Wire) -> set[Wire]:
    """The entrywise edges that lead to a wire."""
    wires = walk([root], lambda w: not _is_entrywise(w) or w.depth < root.depth - _DEPTH)
    return {w for w in wires if _is_entrywise(w) and w.depth >= root.depth - _DEPTH}
