"""What must hold for an `Induction` step to be right."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hypergraph import ops
from hypergraph.index import Ix, Symbol, substitute, symbols_of
from hypergraph.wire import Array, Wire, free_in, walk
from rules.proof import Induction, ProofError


class Obligation(NamedTuple):
    """Two arrays that must be equal wherever all of `given` are non-negative."""

    what: str
    left: Array
    right: Array
    given: frozenset[Ix] = frozenset()


def obligations(step: Induction) -> Iterator[Obligation]:
    scan, op = step.scan, step.scan.op
    if not isinstance(op, ops.Scan) or len(step.invariants) != op.carries or len(step.claims) != scan.ports:
        raise ProofError("an induction needs a scan, an invariant for each carry and a claim for each result")
    count, start, own = op.carries, op.start.ix, {op.start, *symbols_of(op.length)}
    first, following = scan.operands[:count], scan.operands[count : 2 * count]
    results = [scan.sibling(port).array for port in range(scan.ports)]
    slots = [Wire(ops.Carry(x.type, op.start, k)) for k, x in enumerate(first)]
    loose = [k for k, invariant in enumerate(step.invariants) if invariant is None]
    known = {k: x for k, x in enumerate(step.invariants) if x is not None}
    if step.reached.kind != "loop" or step.reached.lows or step.reached.highs or step.reached in scan.free:
        raise ProofError("the position of an invariant must be a new loop symbol with no bounds")
    for k, x in known.items():
        # Apart from the loose carries, an invariant may not look at the step that is being taken.
        probe = _instance(x, {}, {slots[j]: first[j] for j in loose})
        if x.type != first[k].type or not probe.free.isdisjoint(own):
            raise ProofError(f"invariant {k} does not fit its carry")

    def state(position: Ix, values: list[Array] | tuple[Array, ...]) -> dict[int, Array]:
        given = {slots[j]: values[j] for j in loose}
        return {k: _instance(x, {step.reached: position}, given) for k, x in known.items()}

    for low in op.lows:
        latest = frozenset(low - other for other in op.lows)
        for k, x in state(low, first).items():
            yield Obligation(f"invariant {k} at the start", x, first[k], latest)
    before = {slots[k]: x for k, x in state(start, [slot.array for slot in slots]).items()}
    after = [_instance(x, {}, before) for x in following]
    for k, x in state(start + op.length, after).items():
        yield Obligation(f"invariant {k} after a step", after[k], x)
    for port, claim in enumerate(step.claims):
        if claim is None:
            continue
        if claim.type != results[port].type or not claim.free.isdisjoint({*own, step.reached}) or port in loose:
            raise ProofError(f"claim {port} does not fit its result")
        if port >= count:
            part = claim.array.narrow(0, start - op.lows[0], op.length)
            yield Obligation(
                f"output {port - count} of a step", _instance(scan.operands[count + port], {}, before), part
            )
            continue
        for high in op.highs:
            ends = frozenset([*(other - high for other in op.highs), *(high - low for low in op.lows)])
            yield Obligation(f"result {port}", state(high, results)[port], claim.array, ends)
            for low in op.lows:
                empty = frozenset([low - high - 1])
                yield Obligation(f"result {port} of no steps", first[port], claim.array, empty)


def _instance(x: Array, values: Mapping[Symbol, Ix], carries: Mapping[Wire, Array]) -> Array:
    """An array with a symbol of its reindexings, and some carries, replaced."""
    changing = {*values, *(op.loop for slot in carries if isinstance(op := slot.op, ops.Carry))}
    image = dict(carries)

    def moved(y: Array) -> Array:
        if not free_in(y.shape).isdisjoint(values):
            raise ProofError("no size may depend on the position of an invariant")
        y = Array(y.wire, tuple(substitute(part, values) for part in y.index), y.shape)
        if any(not free_in(s.lows + s.highs).isdisjoint(values) for part in y.index for s in symbols_of(part)):
            raise ProofError("no bound may depend on the position of an invariant")
        return y.over(image[y.wire]) if y.wire in image else y

    for wire in walk([x.wire], lambda w: w.free.isdisjoint(changing)):
        if wire.operands and not wire.free.isdisjoint(changing):
            if isinstance(wire.op, ops.Scan):
                raise ProofError("an induction cannot look into a nested scan that uses its carries or its position")
            image[wire] = Wire(wire.op, [moved(y) for y in wire.operands], wire.degree, wire.port).array
    return moved(x)
