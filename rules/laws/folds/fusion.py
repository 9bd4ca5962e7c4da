"""Map fusion: moving the work on a fold's inputs out of its step, or into it."""

from __future__ import annotations

from collections.abc import Mapping

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import reapply
from hypergraph.passes.axes import inlined, slid, used
from hypergraph.passes.loop import Loop
from hypergraph.passes.users import downstream
from hypergraph.wire import Array, Wire, replace
from rules.declare import lemma
from rules.laws.folds.common import Rewritten, all_steps, body_of
from rules.proof import Lemma, Step


def _remade(scan: Wire, image: Mapping[Wire, Wire], steps: list[Step]) -> Rewritten:
    return Rewritten([(x.wire, image[scan].sibling(x.wire.port)) for x in Loop.of(scan).results if steps], steps)


def unfused(scan: Wire) -> Rewritten:
    """`fold(step∘f) = fold(step)∘map(f)`: what a step computes from its input alone is done for all steps first."""
    loop, inside = Loop.of(scan), body_of(scan)
    stateful = downstream(inside, [w for w in inside if not w.op.broadcasts])
    read = dict.fromkeys(w for v in (*(w for w in inside if w in stateful), scan) for w in v.inputs)
    mapped = [w for w in read if w.in_loop and w not in stateful and w.op != ops.Map("copy")]
    whole = all_steps(loop, [w.array for w in mapped], {})
    change = {w: b.materialise(x.select(0, loop.op.start.ix)) for w, x in zip(mapped, whole, strict=True)}
    outside = frozenset(v for w in inside for v in w.inputs if not v.in_loop and v.operands)
    steps: list[Step] = [Lemma("folds: map fusion", old, new, outside) for old, new in change.items()]
    return _remade(scan, replace([scan], change), steps)


def fused(scan: Wire) -> Rewritten:
    """The same law from right to left, for arrays that are far larger than what they are made from."""
    start, image, steps = Loop.of(scan).op.start, dict[Wire, Wire](), list[Step]()

    def in_step(x: Array) -> Array:
        if x.wire.in_loop or start not in x.free or not _is_outer_product(x.wire.array):
            return x
        part = slid(x)
        return part.over(reapply(part.wire, [in_step(y) for y in part.wire.operands]))

    for wire in body_of(scan):
        operands = [in_step(x) for x in wire.operands]
        new = Wire(wire.op, operands, wire.batch_rank, wire.port)
        if new is not wire:
            steps.append(lemma("folds: map fusion", wire, new))
        image[wire] = new.with_inputs(image.get(w, w) for w in new.inputs)
    return _remade(scan, {scan: scan.with_inputs(image.get(w, w) for w in scan.inputs)}, steps)


def _is_outer_product(x: Array) -> bool:
    """Whether pointwise edges make an array from others that each lack some of its axes."""
    if not x.wire.is_pointwise:
        return False
    return all(used(y) != used(x) or _is_outer_product(y) for y in inlined(x))
