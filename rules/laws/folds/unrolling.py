"""Folds written out, cut into parts, or joined with a first step that was peeled off."""

from __future__ import annotations

from collections.abc import Sequence

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import positions
from hypergraph.passes.loop import Loop
from hypergraph.wire import Array, Wire, walk
from rules.laws.folds.common import NoLaw, Rewritten, body_of, by_induction
from rules.proof import REACHED, Induction, Lemma, Step
from rules.stepping import in_parts, part_of, written_out


def unrolled(scan: Wire) -> Rewritten:
    """A fold of a fixed length is its steps, written out."""
    return by_induction(_spelled("folds: unrolling", scan, written_out(Loop.of(scan)), ()))


def split(scan: Wire, breaks: Sequence[int]) -> Rewritten:
    """A fold is the fold over its later steps, from the state that the earlier ones leave."""
    return by_induction(_spelled("folds: splitting", scan, in_parts(Loop.of(scan), breaks), tuple(breaks)))


def _spelled(law: str, scan: Wire, results: Sequence[Array], breaks: tuple[int, ...]) -> Induction:
    nothing = (None,) * Loop.of(scan).op.carries
    return Induction(law, scan, REACHED, nothing, tuple(map(b.materialise, results)), unroll=True, breaks=breaks)


def unpeeled(scan: Wire, others: Sequence[Wire] = ()) -> Rewritten:
    """A fold that starts from what one more step would make of zeros is the longer fold, but for that step.

    Any of the `others` that puts one more entry ahead of an output is taken to be the longer output.
    """
    loop = Loop.of(scan)
    (count,), carries = loop.op.highs, loop.op.carries
    zeros = [b.constant(0, x.dtype, x.shape) for x in loop.first]
    longer = part_of(loop, loop.op.name, -1, count + 1, zeros)
    reads = [x for wire in (*body_of(longer.wire), longer.wire) for x in wire.operands]
    if list(loop.first) == zeros or not all(x.in_bounds() for x in reads):
        raise NoLaw("its inputs have no earlier step")
    joined, (cutting,) = split(longer.wire, [1])
    rest = Loop.of(next(w for w in reversed([*walk([joined[0][1]])]) if isinstance(w.op, ops.Scan)))
    outside = frozenset(v for w in body_of(scan) for v in w.inputs if v.operands and not v.in_loop)
    law, claims = "folds: peeling", tuple(x.wire for x in rest.results)
    steps: list[Step] = [Induction(law, scan, REACHED, rest.carries, claims, outside, rest.wire, stride=1), cutting]
    equal = [(x.wire, y.wire) for x, y in zip(loop.results[:carries], longer.results, strict=False)]
    for port, (whole, parts) in list(enumerate(joined))[carries:]:
        later = b.materialise(parts.array.narrow(0, 1, count))
        steps.append(Lemma(law, claims[port], later, outside))
        equal.append((loop.results[port].wire, later.with_inputs([whole])))
        output = loop.results[port].wire
        for wire in (w for w in others if isinstance(w.op, ops.Concat) and w.inputs[1:] == (output,)):
            x, along = wire.operands[1], positions(wire.shape)[-1]
            if wire.shape[-1] == count + 1 and x.index[0] == positions(x.shape)[-1]:
                view = b.materialise(Array(parts, (along, *x.index[1:]), wire.shape))
                steps.append(Lemma(law, wire, view, outside))
                equal.append((wire, view.with_inputs([whole]) if view is not parts else whole))
    return Rewritten(equal, steps)
