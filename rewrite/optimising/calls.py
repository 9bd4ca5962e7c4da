"""What the model's own calls cost, where that is less than the edges that spell them out."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from hypergraph import ops
from hypergraph.dtypes import BITS
from hypergraph.graph import Hypergraph, Origin
from hypergraph.wire import Wire
from rewrite.capturing.transcript import TorchCall, Transcript
from rewrite.lowering.matching import Match, Matcher, repeats
from rewrite.optimising.cost import CostModel
from rewrite.optimising.figures import Cost
from rewrite.optimising.library import cpu_flops
from rewrite.optimising.scheduling import OwnCall, schedule

_STREAMING = re.compile("cdist|pool|upsample")
"""Operators whose kernels store nothing between their operands and their result, however large that would be."""
_RECURRENT = {"lstm": 0.05, "gru": 0.6, "rnn_tanh": 0.6, "rnn_relu": 0.6}
"""The share of a Python loop's overhead that is left when torch runs the loop. An LSTM has one fused kernel."""
_POOLING = 60
"""How many times longer than their arithmetic torch's pools take on a CPU."""
_SELECTING = ("index", "masked_select", "where", "nonzero", "nonzero_numpy", "argwhere")
_SELECTED = 0.25
"""The share of its entries that a mask is taken to select."""
_COPYING = ("reshape", "flatten", "contiguous", "clone", "repeat", "repeat_interleave", "tile")
_KERNELS = (ops.Defined, ops.TopK, ops.Scan, ops.Opaque, ops.Draw)


class OwnCalls:
    """Prices a graph as lowering will write it."""

    def __init__(self, original: Hypergraph, costs: CostModel) -> None:
        self._original, self._costs = original, costs
        self._transcript: Transcript = original.transcript
        self._matcher = Matcher(self._transcript)

    def cheaper(self, roots: Sequence[Wire], origins: Mapping[Wire, Origin]) -> dict[Wire, OwnCall]:
        """The calls that stand under the roots and are faster than their edges."""
        found = {}
        for wire, match in self._matcher.cover(roots, origins, lambda _: True).items():
            inputs = tuple(dict.fromkeys(match.inputs))
            edges = {(w.op, w.operands): w for w in schedule([wire], set(inputs)) if self._costs.edge(w).kernels}
            if len(edges) > 1:
                spelled_out = self._costs.total([wire], inputs)
                cost = self._cost(match, list(edges.values()), spelled_out)
                if cost.seconds < spelled_out.seconds:
                    share = cost.seconds / spelled_out.seconds
                    calls = match.pattern.calls
                    found[wire] = OwnCall(calls[-1], inputs, tuple(edges.values()), cost, share, len(calls) > 1)
        return found

    def wasted_copies(self) -> Cost:
        """What the model spends on storing repeats, such as those of shared heads. An edge reads them in place."""
        total = Cost()
        for call in self._transcript.calls:
            for x in (value.array for value in call.results):
                if call.origin.label in _COPYING and x and repeats(x):
                    total += self._one_pass(0, 2 * self._costs.count(x.shape) * BITS[x.dtype] // 8)
        return total

    def is_guess(self, graph: Hypergraph) -> bool:
        """Whether a graph replaces a call whose price depends on the data, or on a kernel that is not modelled."""
        return bool(self._guessed) and not self._guessed <= self._standing(graph)

    @cached_property
    def _guessed(self) -> set[TorchCall]:
        guessed = set(filter(_is_guessed, self._transcript.calls))
        return guessed and guessed & self._standing(self._original)

    def _standing(self, graph: Hypergraph) -> set[TorchCall]:
        matches = self._matcher.cover(self._costs.roots(graph), graph.origins, lambda _: True)
        return {call for match in matches.values() for call in match.pattern.calls}

    def _cost(self, match: Match, edges: Sequence[Wire], spelled_out: Cost) -> Cost:
        costs, calls = self._costs, match.pattern.calls
        if len(calls) > 1:
            part = spelled_out.repeated(_SELECTED)
            seconds = part.seconds + len(calls) * costs.target.launch_seconds
            return replace(part, peak_bytes=_SELECTED * part.peak_bytes, seconds=seconds, kernels=len(calls))
        name, result = calls[0].origin.label, match.edges[-1]
        largest = max(costs.count(w.shape) for w in (*match.inputs, result))

        def is_kernel(wire: Wire) -> bool:
            is_stored = costs.count(wire.shape) > 2 * largest and not _STREAMING.search(name)
            return is_stored or bool(costs.matmul_sides(wire)) or isinstance(wire.op, _KERNELS)

        kernels = list(filter(is_kernel, edges))
        flops = sum(costs.arithmetic(w)[0] for w in edges if w not in kernels)
        if not costs.target.gpu:
            flops += sum(
                (cpu_flops(w) or 0) * costs.count(w.shape) for w in edges if not kernels and w.op.label != "where"
            )
            flops *= _POOLING if "pool" in name and "adaptive" not in name else 1
        if not kernels:
            return self._one_pass(flops, sum(map(costs.read, match.operands.values())) + costs.size(result))
        # The rest, such as a bias, is done on the way.
        total = Cost(flops, seconds=flops / costs.target.vector_flops)
        for wire in kernels:
            cost = costs.edge(wire)
            if name in _RECURRENT and isinstance(wire.op, ops.Scan):
                arithmetic = cost.flops / costs.target.matmul_flops.get(wire.dtype, costs.target.vector_flops)
                cost = replace(cost, seconds=arithmetic + _RECURRENT[name] * max(0, cost.seconds - arithmetic))
            is_result = len(kernels) == 1 and costs.size(wire) <= costs.size(result)
            total += replace(cost, peak_bytes=cost.peak_bytes + (0 if is_result else costs.size(wire)))
        return total

    def _one_pass(self, flops: float, moved: int) -> Cost:
        target = self._costs.target
        busy = max(flops / target.vector_flops, moved / target.bandwidth(moved / 2))
        return Cost(flops, moved, 0, busy + target.launch_seconds, 1)


def _is_guessed(call: TorchCall) -> bool:
    name = call.origin.label
    selects = name in _SELECTING and any(x.array is None for x in call.results)
    return selects or name in _RECURRENT or bool(_STREAMING.search(name))
