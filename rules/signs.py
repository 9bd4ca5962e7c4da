"""The domain of ranges: which signs and infinities a wire's entries can have, under the normal form's total reading."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.dtypes import BITS, LOWEST, is_float, is_integer
from hypergraph.exact import Irrational
from hypergraph.index import interval, nonnegative, positions
from hypergraph.passes.interpret import Interpreter
from hypergraph.passes.loop import Loop
from hypergraph.signs import (
    ANY,
    FINITE,
    NAMED,
    NONNEGATIVE,
    NONZERO,
    POSITIVE,
    Signs,
    product_signs,
    signs_between,
    sum_signs,
)
from hypergraph.wire import Array, Wire, children, ordered
from rules.intervals import Intervals

__all__ = ["ANY", "FINITE", "NAMED", "NONNEGATIVE", "NONZERO", "POSITIVE", "SignAnalysis", "Signs", "sum_signs"]


def wraps(dtype: str) -> bool:
    """Whether arithmetic in a datatype is too narrow to be read as exact."""
    return dtype not in LOWEST and dtype != "bool" and not (dtype.startswith("int") and BITS[dtype] >= 32)


def keeps_value(source: str, target: str) -> bool:
    """Whether a cast is read as the identity."""
    if target in LOWEST:
        return "complex" not in source
    widens = is_integer(source) and BITS[source] < BITS[target] and not target.startswith("uint")
    return is_integer(target) and (source == "bool" or widens)


class SignAnalysis(Interpreter[Signs]):
    """Inputs, weights and the results of opaque calls are finite. `facts` may say more about any leaf."""

    def __init__(self, facts: Mapping[Wire, Signs] | None = None) -> None:
        super().__init__(facts)
        self._facts = dict(facts or {})

    def given(self, more: Mapping[Wire, Signs]) -> SignAnalysis:
        """An analysis that also knows about some leaves that this one has not met, or about carries."""
        child = SignAnalysis({**self._facts, **more})
        child.values = {w: s for w, s in self.values.items() if not w.in_loop} | child.values
        return child

    def read(self, x: Array) -> Signs:
        if isinstance(x.wire.op, ops.Position) and x.dtype != "bool":
            return signs_between(*interval(x.index[0]))
        return self.value(x.wire)

    def of(self, wire: Wire) -> Signs:
        return self.value(wire)

    def carries(self, scan: Wire) -> dict[Wire, Signs]:
        """The signs that each carry keeps through all steps."""
        # Each trial of the body would otherwise work out again all that comes before the loop, earlier loops included.
        outside = [w for w in children(scan) if not w.in_loop]
        for wire in ordered(outside, lambda w: () if w in self.values else children(w)):
            self.value(wire)
        loop = Loop.of(scan)
        state = {slot.wire: self.read(x) for slot, x in zip(loop.carries, loop.first, strict=True)}
        while True:
            body = self.given(state)
            grown = {slot: state[slot] | body.read(x) for slot, x in zip(state, loop.following, strict=True)}
            if grown == state:
                return state
            state = grown

    def edge(self, wire: Wire) -> Signs:
        if wire.dtype == "bool":
            return NONNEGATIVE
        found = ANY if wraps(wire.dtype) and wire.operands else super().edge(wire)
        return found if is_float(wire.dtype) else found & FINITE or FINITE

    def on_other(self, wire: Wire, op: ops.Op) -> Signs:
        if op.selects is None:
            return FINITE
        return frozenset[int]().union(*map(self.read, wire.operands[op.selects]))

    def on_constant(self, wire: Wire, op: ops.Constant) -> Signs:
        size = op.value.ratio if isinstance(op.value, Irrational) else op.value
        if size != size:
            return ANY
        sign = (size > 0) - (size < 0)
        return frozenset([2 * sign if abs(size) == math.inf else sign])

    def on_table(self, wire: Wire, op: ops.Table) -> Signs:
        if (data := op.data) is None:
            return FINITE
        tests = [data == -math.inf, data < 0, data == 0, data > 0, data == math.inf]
        return frozenset(s for s, test in zip(range(-2, 3), tests, strict=True) if test.any()) or FINITE

    def on_draw(self, wire: Wire, op: ops.Draw) -> Signs:
        return FINITE if op.name == "normal" else NONNEGATIVE

    def on_carry(self, wire: Wire, op: ops.Carry) -> Signs:
        return ANY

    def on_map(self, wire: Wire, op: ops.Map) -> Signs:
        operands = [self.read(x) for x in wire.operands]
        if table := op.function.signs:
            return frozenset[int]().union(*(table[sign + 2] for sign in operands[0]))
        if op.extreme:
            choose = max if op.extreme > 0 else min
            return functools.reduce(lambda a, b: frozenset(choose(x, y) for x in a for y in b), operands)
        if op.name == "add":
            total = functools.reduce(sum_signs, operands)
            if total == FINITE and not wire.varies and (ends := Intervals().value(wire)):
                return signs_between(*ends)
            # This keeps a masked softmax finite, and with it every later layer.
            return total - {1, 2} if _is_below_peak(wire) else total
        if op.selects is not None:
            return self.on_other(wire, op)
        if not all(signs <= FINITE for signs in operands):
            return ANY
        return POSITIVE if op.name == "pow" and operands[0] == POSITIVE and is_float(wire.dtype) else FINITE

    def on_cast(self, wire: Wire, op: ops.Cast) -> Signs:
        (x,) = wire.operands
        return self.read(x) if keeps_value(x.dtype, op.dtype) else FINITE

    def on_contract(self, wire: Wire, op: ops.Contract) -> Signs:
        found = POSITIVE
        for x in dict.fromkeys(wire.operands):
            is_even_power = wire.operands.count(x) % 2 == 0
            found = product_signs(found, frozenset(map(abs, self.read(x))) if is_even_power else self.read(x))
        found = sum_signs(found, found) if wire.targets else found
        return found | {0} if _may_be_empty(wire) else found

    def on_reduce(self, wire: Wire, op: ops.Reduce) -> Signs:
        entries = self.read(wire.operands[0])
        if op.extreme:
            return entries | {-2 * op.extreme} if _may_be_empty(wire) else entries
        if entries <= NONNEGATIVE:
            return entries | {1}
        return FINITE if entries <= FINITE else ANY

    def on_scatter(self, wire: Wire, op: ops.Scatter) -> Signs:
        base, _, source = map(self.read, wire.operands)
        return base | (sum_signs(base, sum_signs(source, source)) if op.add else source)

    def on_topk(self, wire: Wire, op: ops.TopK) -> Signs:
        return NONNEGATIVE

    def on_scan(self, wire: Wire, op: ops.Scan) -> Signs:
        state = self.carries(wire)
        if wire.port < op.carries:
            return list(state.values())[wire.port]
        return self.given(state).read(wire.operands[op.carries + wire.port])


def _may_be_empty(reduction: Wire) -> bool:
    return not all(nonnegative(n - 1) for n in reduction.targets)


def _is_below_peak(total: Wire) -> bool:
    """Whether a sum is `x − m`, where `m` is a maximum that `x` takes part in."""
    x, negated = total.operands[0], total.operands[-1]
    product = negated.wire
    is_product = product.op == ops.Contract() and product.is_pointwise and len(product.operands) == 2
    if len(total.operands) != 2 or not is_product or value_of(product.operands[0]) != -1:
        return False
    pending = [negated.over(product.operands[1])]
    for _ in range(16):
        if not pending:
            break
        peak = pending.pop()
        op, operands = peak.wire.op, peak.wire.operands
        if peak == x:
            return True
        if isinstance(op, ops.Map) and op.name in ("copy", "detach", "maximum", "clamp_min"):
            pending += [peak.over(y) for y in operands]
        elif op == ops.Reduce("max") and (row := operands[0]).wire is x.wire and row.rank == peak.wire.batch_rank + 1:
            along = (p for p, n in zip(positions(x.shape), x.shape, strict=True) if n == row.shape[-1])
            if any(row.at((*peak.index, p)) == x.index for p in along):
                return True
    return False
