"""The prices by which graphs are extracted. Each is the cost model's prediction, bent by what is wanted."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from hypergraph import ops
from hypergraph.definitions import DEFINITIONS
from hypergraph.passes.axes import inlined, used
from hypergraph.wire import Array, Wire
from rewrite.optimising.chains import can_chain, is_large
from rewrite.optimising.cost import CostModel
from rewrite.optimising.scheduling import is_loop, is_view, schedule

Price = Callable[[Wire], float]
NEVER, TIE_BREAK = 1e6, 1e-9
_NOVELTY = 1.03
"""An edge that the original lacks is priced this much higher, so that noise in the model changes nothing."""
_DOUBT = 1.25
"""Unless kernels were asked for, one must be predicted to beat the tuned library calls by this factor."""
_IN_A_CHAIN = 0.5
"""About the share of its time that an edge still takes once it is fused with its neighbours, after the search."""
_OPAQUE_SECONDS = 100.0


@dataclass(frozen=True)
class Preferences:
    """`kernels` and `room` are an `Explorer`'s. With `has_rules`, the user has said what some calls compute."""

    costs: CostModel
    original: Collection[Wire]
    kernels: bool
    room: float | None
    has_rules: bool

    def time(self, wire: Wire) -> float:
        return self._seconds(wire) if wire in self.original else _NOVELTY * self._seconds(wire) + TIE_BREAK

    def total(self, roots: Sequence[Wire]) -> float:
        shares = {edge: call.share for call in self.costs.own_calls(roots, {}).values() for edge in call.edges}
        edges = {(w.op, w.operands): w for w in schedule(roots, set())}.values()
        return sum(shares.get(w, 1) * self.time(w) for w in edges)

    def without(self, unwanted: Callable[[Wire], object]) -> Price:
        return lambda w: NEVER if unwanted(w) else self.time(w)

    def _seconds(self, wire: Wire) -> float:
        costs, seconds = self.costs, self.costs.seconds(wire)
        if self.has_rules and isinstance(wire.op, ops.Opaque):
            # Its time is a guess, and a user who says what it computes wants it looked into.
            return _OPAQUE_SECONDS + seconds
        if self.room is not None and costs.edge(wire).peak_bytes > self.room:
            return NEVER
        if costs.fused and not self.kernels and is_loop(wire):
            return _DOUBT * seconds + costs.target.host_seconds
        if costs.native and can_chain(wire, costs) and is_large(wire, costs):
            return _IN_A_CHAIN * seconds
        # A GPU library's fused attention is for 16-bit floats, and a user who names Triton wants kernels.
        is_unwanted = costs.fused and wire.op.label == "attention" and (self.kernels or wire.dtype == "float32")
        return NEVER if is_unwanted else seconds

    def streamed(self, wire: Wire) -> float:
        """The price if intermediates stayed in fast memory, and nothing could be left to a fused call."""
        costs, name = self.costs, wire.op.label
        if isinstance(wire.op, ops.Defined) and name in ("softmax", "log_softmax", "logsumexp", "attention"):
            if wire in self.original and not DEFINITIONS[name].safe(wire):
                return 0
            return 2 * NEVER if name == "attention" else NEVER
        if (costs.freeze and costs.is_fixed(wire)) or (costs.fused and wire.op == ops.Cast("float32")):
            return TIE_BREAK
        # What is gathered from, joined, or read in a small part such as its diagonal, has to be stored whole.
        stores = isinstance(wire.op, ops.Gather | ops.Concat)
        whole = [x for x in wire.operands if (stores and x.wire.operands) or costs.is_thin(x)]
        moved = sum(costs.size(x.wire) for x in whole) + (0 if is_view(wire) else costs.size(wire) / 16)
        # A loop scales its own tiles, even if another has scaled the same ones.
        scaled = sum(costs.count(x.wire.shape) for x in wire.operands if _is_scaled_too_soon(x, wire))
        return (costs.arithmetic(wire)[0] + scaled + 100 * moved) / costs.target.vector_flops + TIE_BREAK

    def others(self) -> list[Price]:
        """For forms that differ in substance: with no new library call or loop, or with the least of something."""
        costs = self.costs

        def with_no_new(*kinds: type[ops.Op]) -> Price:
            return self.without(lambda w: isinstance(w.op, kinds) and w not in self.original)

        def memory(wire: Wire) -> float:
            cost = costs.edge(wire)
            return (costs.size(wire) if cost.kernels else 0) + cost.peak_bytes + self.time(wire)

        def arithmetic(wire: Wire) -> float:
            return costs.edge(wire).flops + self.time(wire)

        def products(wire: Wire) -> float:
            calls = 0 if costs.is_fixed(wire) else costs.edge(wire).kernels / 100
            return calls + 1 if costs.matmul_sides(wire) else calls

        plain = [with_no_new(ops.Defined), with_no_new(ops.Scan), with_no_new(ops.Defined, ops.Scan)]
        return [*plain, memory, arithmetic, products]


def _is_scaled_too_soon(x: Array, total: Wire) -> bool:
    """Whether an operand of a sum has a factor that could be applied after it, as a softmax's normaliser can."""
    if not total.targets or total.op != ops.Contract() or x.wire.op != ops.Contract() or not x.wire.is_pointwise:
        return False
    return any(max(used(factor), default=-1) < total.batch_rank for factor in inlined(x))
