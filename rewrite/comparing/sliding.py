"""A proof of equivariance: the action slides through the graph one edge at a time, and the checker accepts each."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from hypergraph import ops
from hypergraph.build import argument, materialise
from hypergraph.deadline import Deadline
from hypergraph.definitions import unfold
from hypergraph.graph import Hypergraph
from hypergraph.index import Ix, axis, symbols_of
from hypergraph.passes.axes import axes_of
from hypergraph.wire import Array, Wire, replace, walk
from rewrite.comparing.actions import Move
from rules.checker import Checker
from rules.conventions import real
from rules.proof import Lemma, Proof, ProofError

Marked: TypeAlias = Mapping[Wire, frozenset[int]]
"""The axes of each input that a move acts on."""

_MOST_FAILURES = 6


def slide(claim: Proof, moves: Sequence[Move], marked: Marked, length: Ix, deadline: Deadline) -> Proof | None:
    """Steps for a claim whose left side moves the marked axes of the inputs, and whose right side moves the outputs."""
    checker = Checker(claim)
    axes = {real(wire): each for wire, each in marked.items()}
    count = len(checker.goals) // len(moves)
    for turn, move in enumerate(moves):
        goals = checker.goals[turn * count : (turn + 1) * count]
        if not _Slide(checker, move, axes, length, deadline).reaches(goals):
            return None
    return dataclasses.replace(claim, steps=checker.explain(checker.goals))


def with_draws_as_inputs(graph: Hypergraph, marked: Marked, length: Ix) -> tuple[Hypergraph, Marked]:
    """A draw's entries are independent and alike, so it may be permuted along with the wires that it meets."""
    draws = [w for w in graph.wires if isinstance(w.op, ops.Draw)]
    if not draws:
        return graph, marked
    axes = dict(marked)
    for wire in graph.wires:
        if any(w in axes for w in wire.inputs):
            _follow(wire, axes)
    reached = set(axes)
    for wire in reversed(graph.wires):
        moving = {axis(k, wire.shape[k]) for k in axes.get(wire, ()) if k < wire.batch_rank}
        for x in (x for x in wire.operands if x.wire not in reached):
            found = (k for k, part in enumerate(x.index) if moving & symbols_of(part) and x.wire.shape[k] == length)
            axes[x.wire] = axes.get(x.wire, frozenset()).union(found)
    inputs = {w: argument(len(graph.inputs) + k, w.shape, w.dtype) for k, w in enumerate(draws)}
    graph = graph.rebuild(lambda wire, _: inputs.get(wire))
    graph = dataclasses.replace(graph, inputs=(*graph.inputs, *(x.wire for x in inputs.values())), meta={})
    return graph, {**marked, **{x.wire: axes[w] for w, x in inputs.items() if axes.get(w)}}


class _Slide:
    def __init__(
        self, checker: Checker, move: Move, axes: Mapping[Wire, frozenset[int]], length: Ix, deadline: Deadline
    ) -> None:
        self.checker, self.move, self.length, self.deadline = checker, move, length, deadline
        self.axes = dict(axes)
        """For each wire that the inputs reach, the axes that descend from the marked ones."""
        self.image = {wire: self._moved(wire) for wire in axes}
        """Each such wire of the model, as it is when the inputs are moved."""
        self.cuts = set(axes)

    def reaches(self, goals: Sequence[tuple[Wire, Wire]]) -> bool:
        acted = replace([right for _, right in goals], dict(self.image))
        needed = set(walk(left for left, _ in goals))
        written: dict[Wire, Wire] = {}
        failures = 0
        for wire in walk(right for _, right in goals):
            if wire in self.image or acted[wire] is wire or acted[wire] not in needed or wire.in_loop:
                continue
            _follow(wire, self.axes)
            self.image[wire] = written[acted[wire]] = self._rewritten(wire)
            lengths = {wire.shape[k] for k in self.axes[wire]}
            if self.length in lengths or not lengths:
                if self._accepts(self._moved(wire), self.image[wire]):
                    self.image[wire] = written[acted[wire]] = self._moved(wire)
                    self.cuts.add(wire)
                elif (failures := failures + 1) > _MOST_FAILURES:
                    return False
        return all(self._accepts(replace([left], written)[left], right) for left, right in goals)

    def _rewritten(self, wire: Wire) -> Wire:
        if isinstance(wire.op, ops.Scan):
            return replace([wire], self.image)[wire]
        return wire.with_inputs(self.image.get(w, w) for w in wire.inputs)

    def _moved(self, wire: Wire) -> Wire:
        x = wire.array
        for k in sorted(self.axes[wire]):
            x = self.move(x, k) if wire.shape[k] == self.length else x
        return materialise(x)

    def _accepts(self, left: Wire, right: Wire) -> bool:
        self.deadline.check()
        if self.checker.same(left, right):
            return True
        # The cuts are the nearest wires that the unmoved side reads too, other than the one being proved.
        cuts = frozenset(w for w in walk([left, right], self.cuts.__contains__) if w in self.cuts and w.operands)
        try:
            with self.deadline.share(1, 10).enforced():
                self.checker.accept(Lemma("sliding", left, right, cuts))
        except ProofError:
            return False
        return True


def _follow(wire: Wire, axes: dict[Wire, frozenset[int]]) -> None:
    """Find the axes of a wire that descend from the marked axes of its operands."""
    if isinstance(wire.op, ops.Defined):
        body = unfold(wire)
        for inner in walk([body.wire], axes.__contains__):
            if inner not in axes and any(w in axes for w in inner.inputs):
                _follow(inner, axes)
        axes[wire] = _reading(body, axes)
    elif not wire.op.broadcasts:
        lengths = {w.shape[k] for w in wire.inputs for k in axes.get(w, ())}
        axes[wire] = frozenset(k for k, n in enumerate(wire.shape) if n in lengths)
    else:
        kept = len(wire.shape) if isinstance(wire.op, ops.Concat) else wire.batch_rank
        axes[wire] = frozenset(k for x in wire.operands for k in _reading(x, axes) if k < kept)


def _reading(x: Array, axes: Mapping[Wire, frozenset[int]]) -> frozenset[int]:
    return frozenset(axes_of(tuple(x.index[k] for k in axes.get(x.wire, ())), x.shape))
