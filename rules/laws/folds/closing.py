"""The closed form of a linear fold: each state is a sum over the earlier steps, weighted by the gates since."""

from __future__ import annotations

from typing import Literal, TypeAlias

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import along
from hypergraph.index import positions
from hypergraph.passes.axes import inlined
from hypergraph.passes.loop import Loop
from hypergraph.wire import Array, Wire
from rules.laws.folds.blocks import applied, dot
from rules.laws.folds.common import NoLaw, Rewritten, at_last_step, by_induction
from rules.laws.folds.linear import LinearStep, Read, Recurrence, times
from rules.proof import REACHED, Induction

Decays: TypeAlias = Literal["segment products", "ratios", "segment sums", "differences"]
"""How the product of the gates between two steps is spelled.

It is a running product over those steps alone, or a ratio of two from the start; or else the exponential of the same
in running sums of logarithms. All but the first hold only for gates that are known to be positive.
"""


def closed(scan: Wire, decays: Decays = "segment products") -> Rewritten:
    loop = Loop.of(scan)
    linear, (count,) = LinearStep(loop), loop.op.highs
    forms = [_ClosedForm(*pair, decays) for pair in zip(linear.for_all_steps(count), loop.first, strict=True)]
    sums = [b.add(*map(form.taken, probe.reads)).move(-1, 0) for form in forms for probe in form.steps.probes]
    results = [*(form.states.select(0, count - 1) for form in forms), *linear.outputs(sums)]
    invariants = tuple(at_last_step(form.states, first) for form, first in zip(forms, loop.first, strict=True))
    cuts = linear.cuts.union(*(form.unknowns for form in forms)).difference(*(form.opened for form in forms))
    claims = tuple(map(b.materialise, results))
    return by_induction(Induction("folds: closed form", scan, REACHED, invariants, claims, cuts))


class _ClosedForm:
    """`since` ends in `[later, earlier, key]`, and has the products of the gates after one step up to the other.

    `ever` ends in `[step, key]`, and has those from the start.
    """

    def __init__(self, steps: Recurrence, first: Array, decays: Decays) -> None:
        if not steps.writes or any(write.feedback for write in steps.writes):
            raise NoLaw("its step writes nothing, or writes back what it reads")
        self.steps, self.first = steps, steps.layout.keyed(first).insert(-2)
        self.unknowns: list[Wire] = []
        self.opened: list[Wire] = []
        self.ever = b.constant(1, first.dtype, steps.writes[0].key.shape)
        self.since = self.ever.insert(-2, self.ever.shape[-2])
        if steps.gate is not None:
            self._multiply(steps.gate, decays)
        weights = _from(self.since, 0)
        written = (applied(times(weights, w.key.insert(-3)).move(-1, 0), w.value) for w in steps.writes)
        after = b.add(*(x.move(0, -1) for x in written), times(self.ever, self.first))
        self.states = steps.layout.unkeyed(after.move(-2, 0))

    def _multiply(self, gates: Array, decays: Decays) -> None:
        if decays == "segment products":
            self.since, self.ever = self._segments("cumprod", gates, 1), self._running("cumprod", gates, -2)
            return
        if decays == "ratios":
            self.ever = self._running("cumprod", gates, -2)
            self.since = b.div(self.ever.insert(-2), self.ever.insert(-3))
            return
        logs = b.pointwise("log", gates)
        if gates.wire.op == ops.Map("exp"):
            (logs,) = inlined(gates)
            self.opened.append(gates.wire)
            if logs.wire.operands:
                self.unknowns.append(logs.wire)
        if logs.uses(logs.rank - 2):
            total = self._running("cumsum", logs, -2)
        else:
            total = b.mul(b.cast(b.position(logs.shape, positions(logs.shape)[-2] + 1), logs.dtype), logs)
        if decays == "segment sums":
            between = self._segments("cumsum", logs, 0)
        else:
            between = b.sub(total.insert(-2), total.insert(-3))
        self.since, self.ever = b.pointwise("exp", between), b.pointwise("exp", total)

    def _segments(self, name: str, x: Array, unit: int) -> Array:
        return self._running(name, _from(x.insert(-2, x.shape[-2]), 1, unit), -3)

    def _running(self, name: str, x: Array, number: int) -> Array:
        result = along(name, x, number)
        self.unknowns.append(result.wire)
        return result

    def taken(self, read: Read) -> Array:
        """What a read sums at each step, which is the last axis."""
        since, ever = _from(self.since, int(read.sees == "gated")), self.ever
        if read.sees == "before":
            count = ever.shape[-2]
            since = b.pad(since.narrow(-3, 0, count - 1), -3, 1, 0)
            ever = b.pad(ever.narrow(-2, 0, count - 1), -2, 1, 0, 1)
        scores = [dot(read.weights.insert(-2), times(since, write.key.insert(-3))) for write in self.steps.writes]
        written = (applied(x, write.value) for x, write in zip(scores, self.steps.writes, strict=True))
        return b.add(*written, dot(read.weights, times(ever, self.first)))


def _from(table: Array, lag: int, fill: int = 0) -> Array:
    """A table where the later step is at least `lag` after the earlier one."""
    *_, later, earlier, _ = positions(table.shape)
    return b.where(b.holds(table.shape, later - earlier - lag), table, fill)
