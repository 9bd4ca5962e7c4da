"""The closed form, read backwards: a sum over earlier positions with a weight that decays is a fold.

In `Σⱼ [j ≤ i]·w(i, j)·q(i)·k(j)`, the gate is taken to be `w(t, t − 1)`. Whether the weights really are the products
of those gates is for the checker to say.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import reapply
from hypergraph.dtypes import is_float
from hypergraph.index import Ix, positions
from hypergraph.passes.axes import inlined, keep, spread, used
from hypergraph.wire import Array, Wire
from rules.laws.folds.common import NoLaw, Rewritten, at_last_step
from rules.laws.folds.linear import times
from rules.proof import REACHED, Induction, Lemma


class MaskedSum:
    """A contraction whose axis `later` takes a sum along `earlier`, up to its own position less `lag`.

    Its factors share one shape: the axes of the result, then all that are summed. A sum over the positions that are
    still to come, as a gradient's is, is one too if both axes are read `backwards`.
    """

    def __init__(self, wire: Wire, later: int, earlier: int, backwards: bool = False) -> None:
        self.given, self.backwards = wire, backwards
        if backwards:
            wire = Wire(wire.op, [_flipped(_flipped(x, later), earlier) for x in wire.operands], wire.batch_rank)
        self.wire, self.later, self.earlier = wire, later, earlier
        self.factors: list[Array] = []
        self.lag: int | None = None
        pending = list(wire.operands)
        while pending:
            x = pending.pop()
            parts = self._parts(x) if self._spans_both(x) else None
            if parts is None:
                self.factors.append(x)
                continue
            # An inner sum brings axes of its own.
            for extent in parts[0].shape[x.rank :] if parts else ():
                self.factors, pending = ([y.insert(-1, extent) for y in ys] for ys in (self.factors, pending))
            pending += parts

    @staticmethod
    def of(wire: Wire) -> MaskedSum | None:
        if not isinstance(wire.op, ops.Contract) or wire.in_loop or not is_float(wire.dtype):
            return None
        shape = wire.operands[0].shape
        for earlier in range(wire.batch_rank, len(shape)):
            for later in (k for k in range(wire.batch_rank) if shape[k] == shape[earlier]):
                for backwards in (False, True):
                    if (found := MaskedSum(wire, later, earlier, backwards)).lag is not None:
                        return found
        return None

    @property
    def length(self) -> Ix:
        return self.wire.shape[self.later]

    def _spans_both(self, x: Array) -> bool:
        return {self.later, self.earlier} <= used(x)

    def _parts(self, x: Array) -> list[Array] | None:
        """Factors whose product is `x`, once the mask is noted. None if there are none to find."""
        op = x.wire.op
        if isinstance(op, ops.Contract) or op == ops.Map("copy"):
            return inlined(x)
        if isinstance(op, ops.Cast) and self._is_mask(inlined(x)[0]):
            return []
        if op == ops.Map("exp") and (exponent := self._unmasked(inlined(x)[0], -math.inf)):
            return [b.pointwise("exp", exponent)]
        shown = self._unmasked(x, 0) if op == ops.Map("where") else None
        return [shown] if shown else None

    def _unmasked(self, x: Array, fill: float) -> Array | None:
        """What `x` holds under the mask, if it holds `fill` elsewhere."""
        if x.wire.op == ops.Map("where"):
            mask, yes, no = inlined(x)
            for shown, hidden, test in ((yes, no, mask), (no, yes, b.pointwise("not", mask))):
                if b.value_of(hidden) == fill and self._is_mask(test):
                    return shown
        if x.wire.op == ops.Map("add") and fill == -math.inf:
            terms = inlined(x)
            for k, term in enumerate(terms):
                if rest := self._unmasked(term, fill):
                    return b.add(*terms[:k], rest, *terms[k + 1 :])
        return None

    def _is_mask(self, x: Array) -> bool:
        at = positions(x.shape)
        lag = at[self.later] - at[self.earlier] - x.index[0] if x.wire is b.HOLDS else None
        if not isinstance(lag, int) or lag not in (0, 1):
            return False
        self.lag = max(lag, self.lag or 0)
        return True

    def as_fold(self) -> tuple[Wire, Rewritten]:
        """The fold, and the sum as its output."""
        wire, later, earlier, count = self.wire, self.later, self.earlier, self.length
        shape = self.factors[0].shape
        one = b.constant(1, wire.dtype, shape)
        decays = [x for x in self.factors if self._spans_both(x)]
        written = [x for x in self.factors if earlier in used(x) and x not in decays]
        reading = [x for x in self.factors if earlier not in used(x)]
        axes = sorted(used(*decays, *written) - {later, earlier})
        op = ops.Scan("step", (0,), (count,), 1, 1)
        first = b.constant(0, wire.dtype, [shape[k] for k in axes])
        state = b.carry(op, 0, first)

        def now(x: Array, time: int) -> Array:
            return keep(x, [time, *axes]).select(0, op.start.ix)

        gated = times(state, self._gates(decays, axes).select(0, op.start.ix)) if decays else state
        following = b.add(gated, times(now(one, earlier), *(now(x, earlier) for x in written)))
        result = [k for k in range(wire.batch_rank) if k != later]
        domain = [*result, *(k for k in range(wire.batch_rank, len(shape)) if k != earlier)]
        weights = [keep(x, [later, *domain]).select(0, op.start.ix) for x in (one, *reading)]
        seen = spread(gated if self.lag else following, [domain.index(k) for k in axes], weights[0].shape)
        inside = [x for x in weights if any(k >= len(result) for k in used(x))]
        total = b.contract([*([times(*inside)] if inside else []), seen], len(domain) - len(result))
        output = times(total, *(keep(x, range(len(result))) for x in weights if x not in inside))
        fold = b.scan(op, [first], [following], [output.insert(0)])[1].wire

        at = positions(shape)
        summand = b.where(b.holds(shape, at[later] - at[earlier]), times(one, *decays, *written), 0)
        states = b.contract([keep(summand, [later, *axes, earlier])], 1)
        stepwise = b.materialise(wire.array.move(later, 0))

        def as_given(steps: Wire) -> Wire:
            x = steps.array.move(0, later)
            return b.materialise(_flipped(x, later) if self.backwards else x)

        law, invariant = "folds: masked sum", at_last_step(states, first)
        steps = [Induction(law, fold.sibling(0), REACHED, (invariant,), (None, stepwise), self._cuts())]
        given, back = self.given, as_given(stepwise)
        cuts = frozenset(given.inputs if self.backwards else [given])
        moves = [Lemma("symmetry: axis order", given, back, cuts)] if back is not given else []
        return fold.sibling(0), Rewritten([(given, as_given(fold))], [*steps, *moves])

    def _gates(self, decays: Sequence[Array], axes: Sequence[int]) -> Array:
        """The weight that each position gives to the one before it. The first has none before it."""
        square = [keep(x, [self.later, self.earlier, *axes]) for x in decays]
        shape = (self.length - 1, *square[0].shape[2:])
        diagonals = [_diagonal(x, shape) for x in square]
        gates = times(*diagonals)
        return b.pad(gates, 0, 1, 0, 1) if gates.uses(0) else gates.select(0, 0).insert(0, self.length)

    def _cuts(self) -> frozenset[Wire]:
        """The factors that run along one of the two axes, and what the weights are made from entry by entry."""
        spelled, pending = set[Wire](), [x for x in self.factors if self._spans_both(x)]
        while pending:
            x = pending.pop()
            if x.wire.is_pointwise and x.wire not in spelled and not used(x).isdisjoint((self.later, self.earlier)):
                spelled.add(x.wire)
                pending += inlined(x)
        sources = {*(x.wire for x in self.factors), *(source for w in spelled for source in w.inputs)}
        return frozenset(w for w in sources - spelled if w.operands)


def _flipped(x: Array, k: int) -> Array:
    return x.narrow(k, x.shape[k] - 1, x.shape[k], -1)


def _diagonal(x: Array, shape: Sequence[Ix]) -> Array:
    """`x[t + 1, t]`, computed without the rest of `x`."""

    def alone(whole: Array, part: Array) -> Array:
        if not {0, 1} <= used(whole) or not whole.wire.operands:
            return part
        if not whole.wire.is_pointwise:
            raise NoLaw("its weights do not come entry by entry from the two positions")
        operands = [alone(y, z) for y, z in zip(inlined(whole), inlined(part), strict=True)]
        return reapply(whole.wire, operands)

    return alone(x, x.reindex(shape, lambda t, *p: (t + 1, t, *p)))
