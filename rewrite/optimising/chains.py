"""Chains of norms and pointwise edges, each as a loop over tiles that becomes one kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hypergraph import ops
from hypergraph.build import materialise
from hypergraph.deadline import Deadline
from hypergraph.dtypes import is_float
from hypergraph.wire import Array, Wire, children, replace, walk
from rewrite.egraph.saturation import refusal_of, steps_of
from rewrite.lowering import kernel_obstacle
from rewrite.optimising.candidates import Candidate, instances
from rewrite.optimising.cost import CostModel, is_view, schedule
from rewrite.optimising.tiling.loops import Plan, as_scan, tile
from rewrite.optimising.tiling.pulling import Derivation, Puller
from rewrite.optimising.tiling.regions import Region
from rules.proof import Step
from rules.signs import SignAnalysis

_BLOCK, _LONGEST_ROW = 2048, 8192
"""The entries that one program works on, and the most that it may reduce."""
_BY_ROWS = ("rms_norm", "layer_norm", "softmax", "log_softmax")


def can_chain(wire: Wire, costs: CostModel) -> bool:
    if not wire.operands or not wire.op.broadcasts or is_view(wire) or wire.dtype == "float64":
        return False
    if (costs.freeze and costs.is_fixed(wire)) or not any(is_float(w.dtype) for w in (wire, *wire.inputs)):
        return False
    row = wire.operands[0].shape[wire.degree :]
    reduces = isinstance(wire.op, ops.Contract | ops.Reduce) and costs.matmul_sides(wire) is None
    short = all(isinstance(n, int) for n in row) and costs.count(row) <= _LONGEST_ROW
    return wire.is_pointwise or (short and (reduces or wire.op.label in _BY_ROWS))


@dataclass
class Chains:
    """Without `always`, a chain is fused only where that is predicted to pay."""

    costs: CostModel
    always: bool
    deadline: Deadline
    _known: dict[Wire, Candidate | None] = field(default_factory=dict)

    def fused(self, roots: Sequence[Wire]) -> tuple[Candidate | None, dict[Wire, Array]]:
        """The roots with their chains as scans, if they have any, and the plain edges of each kind of scan."""
        kernels: dict[Wire, tuple[Wire, dict[Wire, Wire]]] = {}
        plain: dict[Wire, Array] = {}
        steps: list[Step] = []
        for root, members in self._chains(roots):
            outside = [w for w in walk([root], lambda w: w not in members) if w not in members and w.shape]  # noqa: B023
            given = [w for w in outside if not isinstance(w.op, ops.Position)]
            blanks = {w: Wire(ops.Input(w.type, f"_{k}")) for k, w in enumerate(given)}
            image = replace([root], blanks)
            if image[root] not in self._known and not self.deadline.passed:
                self._known[image[root]] = self._tiled(image[root], frozenset(image[w] for w in members))
            if (tiled := self._known.get(image[root])) is not None:
                real = {blank: w for w, blank in blanks.items()}
                kernels[root] = tiled.roots[0], real
                plain |= as_scan(tiled.roots[0], image[root])
                steps += instances(tiled.steps, real)
        if not kernels:
            return None, {}
        image = {}
        for wire in walk(roots):
            if wire in kernels:
                scan, real = kernels[wire]
                image[wire] = replace([scan], {blank: image[w] for blank, w in real.items()})[scan]
            else:
                image[wire] = wire.with_inputs(image[w] for w in wire.inputs)
        return Candidate(tuple(image[w] for w in roots), tuple(steps)), plain

    def _chains(self, roots: Sequence[Wire]) -> Iterator[tuple[Wire, set[Wire]]]:
        """Each last edge, with the edges that nothing else reads."""
        order = schedule(roots, set())
        readers: dict[Wire, set[Wire | None]] = defaultdict(set, {root: {None} for root in roots})
        for wire in order:
            for source in children(wire):
                readers[source].add(wire)
        last: dict[Wire | None, Wire] = {}
        members: dict[Wire, set[Wire]] = defaultdict(set)
        for wire in (w for w in reversed(order) if can_chain(w, self.costs)):
            ends = {last.get(reader) for reader in readers[wire]}
            last[wire] = (ends.pop() if len(ends) == 1 else None) or wire
            members[last[wire]].add(wire)
        return ((root, wires) for root, wires in members.items() if len(wires) > 1 or root.op.label in _BY_ROWS[:2])

    def _tiled(self, root: Wire, members: frozenset[Wire]) -> Candidate | None:
        costs = self.costs
        axes = [k for k in range(root.degree) if root.shape[k] != 1 and _follows(root, k, members)]
        block = max(costs.count(w.operands[0].shape) for w in members) // costs.count(root.shape[k] for k in axes) or 1
        tiles: list[tuple[int, int]] = []
        for k in reversed(axes):
            step, extent = 1 << max(0, (_BLOCK // block).bit_length() - 1), root.shape[k]
            step = min(step, 1 << (extent - 1).bit_length()) if isinstance(extent, int) else step
            block *= step
            if not isinstance(extent, int) or step < extent or (k == axes[0] and not tiles):
                tiles.insert(0, (k, step))
        if not tiles or block > 2 * _LONGEST_ROW:
            return None
        region = Region(root, members, root, frozenset())
        (tiled,), derivation = tile([root], region, Plan(tuple(tiles), None, name="chain"), costs, SignAnalysis())
        scans = [w for w in schedule([tiled], set()) if isinstance(w.op, ops.Scan)]
        if len(scans) != 1 or kernel_obstacle(scans[0], costs.target):
            return None
        pays = costs.total([tiled]).seconds + costs.target.host_seconds < costs.total([root]).seconds
        if not (self.always or pays) or refusal_of(derivation.steps, [(root, tiled)]):
            return None
        return Candidate((tiled,), tuple(steps_of(*derivation.steps)))


def _follows(root: Wire, k: int, members: frozenset[Wire]) -> bool:
    """Whether a tile along an axis needs only a tile of each reduction in a chain."""
    probe = ops.Scan("probe", (0,), (root.shape[k],), 2, 0)
    puller = Puller(Derivation(set(members)), {probe.start})
    part = puller.resolved(materialise(puller.tile(root.array.narrow(k, probe.start.ix, probe.length))))
    return all(w.is_pointwise for w in walk([part]) if w in members)
