"""Which long reductions can share one pass over their axis, and which maximum stabilises which sum."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import LOWEST
from hypergraph.index import Ix, symbols_of
from hypergraph.passes.axes import keep
from hypergraph.passes.users import downstream
from hypergraph.wire import Array, Wire, walk
from rewrite.optimising.cost import CostModel
from rewrite.optimising.sparsity import has_data
from rewrite.optimising.tiling.pulling import PROBE, Derivation, probe
from rewrite.optimising.tiling.shifts import Dependence, separate
from rules.block_masks import is_intricate
from rules.signs import FINITE, SignAnalysis

WIDEST = 256
"""The longest axis that a kernel holds whole."""
NEUTRAL = {"contract": 0, "max": -math.inf, "min": math.inf}


@dataclass
class Pass:
    """Reductions that share one loop, each with the axis that is split."""

    extent: Ix
    across: set[Wire]
    """What they read that is the same for all tiles."""
    axes: dict[Wire, int] = field(default_factory=dict)
    stabilised: dict[Wire, Dependence] = field(default_factory=dict)
    stabilisers: dict[Wire, Wire] = field(default_factory=dict)
    """Each wire that stands for a maximum which only keeps exponentials in range, with that maximum."""
    floors: dict[Wire, list[Array]] = field(default_factory=dict)
    """For such a maximum, the other values that the shift is at least."""

    def floor(self, peak: Wire) -> Array:
        """Where a running maximum starts. It is finite, which keeps a tile of −∞ from giving ∞ − ∞."""
        start = b.constant(LOWEST[peak.dtype], peak.dtype, peak.shape)
        for other in self.floors.get(peak, ()):
            start = b.pointwise("maximum", start, b.pointwise("detach", other))
        return start


def accumulator(wire: Wire) -> str:
    return "float32" if wire.dtype in ("float16", "bfloat16") and isinstance(wire.op, ops.Contract) else wire.dtype


def _penalises(wire: Wire) -> bool:
    """Whether a wire masks with a finite number, as under padding. Its condition then empties no tile."""
    fills = [b.value_of(x) for x in wire.operands[1:]] if wire.op == ops.Map("where") else []
    return -math.inf not in fills and any(float(fill or 0) < -1 for fill in fills)


def _zeroes(wire: Wire) -> bool:
    """Whether a wire is zero wherever a mask says so."""
    if isinstance(wire.op, ops.Cast):
        return wire.inputs[0].dtype == "bool" and wire.dtype in LOWEST
    return wire.op == ops.Map("where") and 0 in map(b.value_of, wire.operands[1:]) and not _penalises(wire)


@dataclass
class Passes:
    """`step` is the length of a tile. Without `online`, a sum never shares the pass of a maximum that it uses."""

    derivation: Derivation
    costs: CostModel
    signs: SignAnalysis
    step: int
    online: bool

    def long_axis(self, wire: Wire, nested: bool) -> int | None:
        if wire not in self.derivation.inside or wire.op.label not in NEUTRAL or wire.dtype not in LOWEST:
            return None
        shape = wire.operands[0].shape
        k = max(range(wire.batch_rank, len(shape)), key=lambda k: self.costs.value(shape[k]), default=None)
        if k is None or any(s.kind == "loop" for s in symbols_of(shape[k])):
            return None
        if self.costs.fused and (self.costs.value(shape[k]) > WIDEST or not isinstance(shape[k], int)):
            return k
        produced = any(x.uses(k) and x.wire in self.derivation.inside for x in wire.operands)
        grows = self.costs.value(shape[k]) >= min(self.step, WIDEST // 2)
        return k if produced and grows and not nested else None

    def first_pass(self, roots: Sequence[Wire], nested: bool = False) -> Pass | None:
        """The reductions that can run together before any other."""
        axes: dict[Wire, int] = {}
        across: set[Wire] = set()
        pending, seen = list(roots), set()
        while pending:
            wire = pending.pop()
            if wire in seen or wire not in self.derivation.inside:
                continue
            seen.add(wire)
            if (k := self.long_axis(wire, nested)) is None:
                pending += wire.inputs
            else:
                axes[wire] = k
                across |= (found := self._across(wire, k))
                pending += found
        group: Pass | None = None
        for wire in sorted(axes, key=lambda w: (w.depth, w.digest)):
            extent = wire.operands[0].shape[axes[wire]]
            earlier = [w for w in self.cone([wire]) if w in axes and w is not wire]
            group = group or Pass(extent, across)
            if extent == group.extent and (not earlier or self._joins(roots, wire, earlier, group)):
                group.axes[wire] = axes[wire]
        return group

    def cone(self, roots: Iterable[Wire]) -> list[Wire]:
        return [w for w in walk(roots, lambda w: not self.derivation.slides(w)) if self.derivation.slides(w)]

    def _across(self, wire: Wire, k: int) -> set[Wire]:
        """What a reduction reads that is the same for all its tiles."""

        def is_fixed(w: Wire) -> bool:
            return all(s.name != PROBE for s in w.free)

        tiles = (probe(x, k, self.derivation.inside)[0] for x in wire.operands)
        return set(filter(is_fixed, walk(tiles, is_fixed)))

    def _joins(self, roots: Sequence[Wire], wire: Wire, earlier: list[Wire], group: Pass) -> bool:
        """Whether a sum can share the pass of the one maximum that it uses. If so, that is recorded."""
        peak = earlier[0]
        if not self.online or len(earlier) > 1 or peak not in group.axes or peak.op.extreme != 1:
            return False
        cone = self.cone(roots)
        names, users, floors = {peak}, downstream(cone, [peak]), []
        for w in cone:
            own = [x for x in w.operands if x.wire in users]
            is_shift = w.op.label in ("detach", "clamp_min", "maximum") and len(own) == 1 and own[0].is_whole
            if is_shift and own[0].wire in names:
                names.add(w)
                floors += [x for x in w.operands if x not in own and b.value_of(x) != LOWEST[w.dtype]]
        found = separate(wire.operands, names, users) if isinstance(wire.op, ops.Contract) else None
        if found is None or any(found.r.uses(k) for k in range(wire.batch_rank, found.r.rank)):
            return False
        group.stabilised[wire] = found._replace(
            r=keep(Array(peak, found.r.index, found.r.shape), range(wire.batch_rank))
        )
        group.stabilisers.update(dict.fromkeys(names, peak))
        group.floors[peak] = floors
        return True

    def cuts(self, roots: Iterable[Wire], group: Pass) -> frozenset[Wire]:
        """Where spelling out may stop: at wires that are finite, hold no mask and use no reduction of the pass."""
        cone = self.cone(roots)
        soft = downstream(cone, group.axes)
        for w in cone:
            inputs = w.inputs[1:] if _penalises(w) else w.inputs
            is_tabulated = any(isinstance(v.op, ops.Table) and v.dtype == "bool" for v in inputs)
            masked = b.HOLDS in inputs or is_tabulated or _zeroes(w) or not soft.isdisjoint(inputs)
            # A comparison of floats, or a test of data for a whole row, is a mask whatever went into it.
            closed = w.dtype == "bool" and (w.inputs[0].dtype in LOWEST or (w in group.across and has_data(w)))
            closed |= is_intricate(w)  # Its table of blocks says where it is empty.
            closed |= isinstance(w.op, ops.Defined)  # It is computed whole, so its zeros save little.
            # However its index was worked out, an entry of a table is just a number.
            closed |= isinstance(w.op, ops.Gather) and w.inputs[0] not in soft
            if (masked and not closed) or not self.signs.of(w) <= FINITE:
                soft.add(w)
        return frozenset(v for w in soft for v in w.inputs if v not in soft and v.operands)
