"""The doubling form of a fold that acts on each entry of its state, as Hillis and Steele's scan has it.

The states obey `h[t] = b[t] + a[t]·h[t − d]` for `d = 1`. Putting that equation into itself doubles `d`, and once `d`
is the whole length, `b` is the states.
"""

from __future__ import annotations

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import nonnegative
from hypergraph.passes.loop import Loop
from hypergraph.wire import Array, Wire, replace
from rules.laws.folds.common import NoLaw, Rewritten, at_last_step
from rules.laws.folds.linear import LinearStep, Recurrence, times
from rules.proof import REACHED, Induction, Lemma, Step

_LAW = "folds: doubling form"


def doubled(scan: Wire) -> Rewritten:
    loop = Loop.of(scan)
    linear, (count,), carries = LinearStep(loop, whole_states=True), loop.op.highs, loop.op.carries
    if not isinstance(count, int):
        raise NoLaw("its length is not fixed")
    parts = [_gains_and_addends(*pair, count) for pair in zip(linear.for_all_steps(count), loop.first, strict=True)]

    # The same fold, with its states after and before each step as its outputs.
    op = ops.Scan("states", (0,), (count,), 1, carries)
    held = [b.carry(op, slot, x) for slot, x in enumerate(loop.first)]
    now = [[x.select(0, op.start.ix) for x in part] for part in parts]
    following = [b.add(times(gain, x), addend) for x, (gain, addend) in zip(held, now, strict=True)]
    plain = Loop.of(Wire(op, [*loop.first, *following, *(x.insert(0) for x in (*following, *held))]))
    lasts, after, before = (plain.results[k * carries : (k + 1) * carries] for k in range(3))
    probes = ((slot, probe) for slot, own in enumerate(linear.recurrences) for probe in own.probes)
    seen = [(before if probe.reads[0].sees == "before" else after)[slot] for slot, probe in probes]
    claims = tuple(map(b.materialise, [*lasts, *linear.outputs(seen)]))

    known: dict[Wire, Wire] = {}
    solved: dict[Wire, Wire] = {}
    lemmas: list[Step] = []
    for slot, ((gains, addends), first) in enumerate(zip(parts, loop.first, strict=True)):
        if b.value_of(first) != 0:
            addends = b.add(addends, b.pad(times(gains.select(0, 0), first).insert(0), 0, 0, count - 1))
        states, distance = after[slot], 1
        known[lasts[slot].wire] = b.materialise(states.select(0, count - 1))
        known[before[slot].wire] = b.materialise(b.concat([first.insert(0), states.narrow(0, 0, count - 1)], 0))
        known[states.wire] = equation = _from_earlier(states, gains, addends, distance)
        while distance < count:
            cuts = frozenset(x.wire for x in (states, gains, addends) if x.wire.operands)
            twice = replace([equation], {states.wire: equation})[equation]
            addends = b.add(addends, times(gains, _delayed(addends, distance, 0)))
            gains, distance = times(gains, _delayed(gains, distance, 1)), 2 * distance
            equation = _from_earlier(states, gains, addends, distance)
            lemmas.append(Lemma(_LAW, twice, equation, cuts))
        solved[states.wire] = equation
    invariants = tuple(at_last_step(x, first) for x, first in zip(after, loop.first, strict=True))
    steps = [
        Induction(_LAW, scan, REACHED, plain.carries, claims, linear.cuts, plain.wire, stride=1),
        Induction(_LAW, plain.wire, REACHED, invariants, tuple(known[x.wire] for x in plain.results), linear.cuts),
    ]
    others = {old: replace([new], solved)[new] for old, new in known.items()}
    image = replace(claims, others | solved)
    return Rewritten([(x.wire, image[w]) for x, w in zip(loop.results, claims, strict=True)], [*steps, *lemmas])


def _gains_and_addends(steps: Recurrence, first: Array, count: int) -> tuple[Array, Array]:
    one, zero = (b.constant(value, first.dtype, (count, *first.shape)) for value in (1, 0))
    addends = [times(write.key.select(-1, 0), write.value).move(-1, 0) for write in steps.writes]
    return steps.gate.select(-1, 0).move(-1, 0) if steps.gate else one, b.add(*addends or [zero])


def _delayed(x: Array, distance: int, fill: int) -> Array:
    return b.pad(x.narrow(0, 0, x.shape[0] - distance), 0, distance, 0, fill)


def _from_earlier(states: Array, gains: Array, addends: Array, distance: int) -> Wire:
    earlier = [times(gains, _delayed(states, distance, 0))] if nonnegative(states.shape[0] - 1 - distance) else []
    return b.materialise(b.add(addends, *earlier))
