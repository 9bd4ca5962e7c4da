"""One question for the prover, with all that the search for a proof and for a counterexample share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hypergraph import ops
from hypergraph.deadline import Deadline
from hypergraph.dtypes import is_float
from hypergraph.graph import Hypergraph, is_random
from hypergraph.index import Symbol
from hypergraph.wire import Array, Wire, walk
from rewrite.capturing import Signature
from rewrite.proving.points import Point, Run, Undefined, effort, is_defined
from rewrite.proving.sampling import Sampler, is_blind
from rewrite.proving.sides import Call, Side, to_tensor
from rewrite.proving.verdict import Counterexample, Where
from rules import conventions
from rules.checker import as_read
from rules.proof import Proof

MOST_EFFORT = 4e8
"""Graphs are not evaluated if that would store more numbers than this."""


@dataclass(eq=False)
class Problem:
    """`left` and `right` are the graphs as the checker reads them, and `sides` what the user gave."""

    left: Hypergraph
    right: Hypergraph
    sides: tuple[Side, Side]
    call: Call
    claim: Proof
    signs: Mapping[Wire, str]
    deadline: Deadline | None = None

    @staticmethod
    def of(claim: Proof, sides: tuple[Side, Side], call: Call, deadline: Deadline | None = None) -> Problem:
        left, right, _ = as_read(claim)
        variances = [w for graph in (left, right) for name, w in graph.weights.items() if name.endswith("running_var")]
        signs = dict.fromkeys(variances, "positive") | {conventions.real(fact.wire): fact.sign for fact in claim.facts}
        return Problem(left, right, sides, call, claim, signs, deadline)

    @cached_property
    def sampler(self) -> Sampler:
        given = self.sides[1].examples(self.call) | self.sides[0].examples(self.call)
        examples = {conventions.real(w): value for w, value in given.items()}
        # A buffer that one side takes at its present value cannot vary on the other.
        fixed = {name for side in self.sides for name in side.graph.meta.get("fixed", {})}
        pinned = {w: value() for w, value in examples.items() if isinstance(w.op, ops.Weight) and w.op.name in fixed}
        infinities = [(conventions.real(leaf), sign) for leaf, sign in self.claim.infinities]
        return Sampler([self.left, self.right], self.signs, examples, pinned, self.deadline, infinities)

    @property
    def results(self) -> tuple[Array, ...]:
        return (*self.left.results, *self.right.results)

    @cached_property
    def is_random(self) -> bool:
        return any(map(is_random, walk(x.wire for x in self.results)))

    @property
    def blind(self) -> list[Wire]:
        return [w for w in self.sampler.leaves if is_blind(w)]

    @property
    def coarse(self) -> set[Wire]:
        """The float tables of one side alone. The other may hold the same numbers, rounded otherwise."""
        alone = set(self.left.wires) ^ set(self.right.wires)
        return {w for w in alone if isinstance(w.op, ops.Table) and is_float(w.dtype)}

    def effort(self, sizes: Mapping[Symbol, int]) -> float:
        try:
            return effort(self.sampler.wires, sizes)
        except OverflowError:
            return math.inf

    def evaluated(self, point: Point, deadline: Deadline) -> Run | None:
        """A run of both graphs, if both are defined at the point."""
        run = Run(point, deadline)
        try:
            return run if is_defined(run.results(self.results)) else None
        except Undefined:
            return None

    def ordinary(self, sizes: Mapping[Symbol, int], deadline: Deadline) -> tuple[Point, Run] | None:
        """Both graphs at a point of ordinary magnitudes, with nothing special about it."""
        runs: list[Run] = []

        def defined(point: Point) -> bool:
            run = self.evaluated(point, deadline)
            runs[:] = [run] if run else runs
            return run is not None

        point = self.sampler.settle(sizes, defined)
        return (point, runs[0]) if point else None

    def result_name(self, number: int) -> str:
        if number < (count := len(self.left.outputs)):
            layout = Signature.of(self.left).result
            # A model that comes with its gradients returns them under their names.
            names = layout[2] if "cotangents" in (self.call.kwargs or {}) and len(layout) == 4 else ()
            return str(names[number]) if len(names) == count else f"output {number}"
        return f"the value written to {conventions.leaf_name(self.left.updates[number - count][0])}"

    def counterexample(self, point: Point, where: Where, deadline: Deadline, **findings: Any) -> Counterexample:
        """A point in the user's terms."""
        left, right = self.sides
        given = dict(zip(left.graph.inputs, self.call.tensors(left.graph), strict=False))
        tensors = [to_tensor(point.values[conventions.real(w)], given.get(w)) for w in left.graph.inputs]
        args, kwargs = Signature.of(left.graph).call(tensors)
        weights = {w: to_tensor(value) for w, value in point.values.items() if isinstance(w.op, ops.Weight)}
        anywhere = {w.op.label: tensor for w, tensor in weights.items()}
        own = [{k: weights[w] for k, w in graph.weights.items() if w in weights} for graph in (self.left, self.right)]
        state = left.whole_state(anywhere | own[0])
        sources = {w for _, x in self.claim.weights for w in walk([x.wire]) if isinstance(w.op, ops.Weight)}
        known = {w: point.values.get(conventions.real(w), state.get(w.op.label)) for w in sources}
        run = Run(Point({w: np.asarray(x) for w, x in known.items()}, point.sizes), deadline)
        made = {w.op.label: to_tensor(run.read(x)) for w, x in self.claim.weights}
        right_state = right.whole_state(anywhere | state | own[1] | made)
        return Counterexample(args, kwargs, state, right_state, where, (left.graph, right.graph), **findings)
