"""A proof of equivariance: the action slides through the graph one edge at a time, and the checker accepts each."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from hypergraph import ops
from hypergraph.build import materialise
from hypergraph.definitions import unfold
from hypergraph.index import Ix, axis, symbols_of
from hypergraph.wire import Array, Wire, replace, walk
from rewrite.proving.deadline import Deadline
from rules.checker import Checker
from rules.conventions import real
from rules.normal.terms import time_limit
from rules.proof import Lemma, Proof, ProofError

Move: TypeAlias = Callable[[Array, int], Array]
"""A reindexing of one axis that keeps its length."""

_MOST_FAILURES = 6


def slide(claim: Proof, moves: Sequence[Move], marked: Mapping[Wire, int], deadline: Deadline) -> Proof | None:
    """Steps for a claim whose left side moves the marked axes of the inputs, and whose right side moves the outputs."""
    checker = Checker(claim)
    axes = {real(wire): frozenset([k]) for wire, k in marked.items()}
    length = next(wire.shape[k] for wire, k in marked.items())
    each = len(checker.goals) // len(moves)
    for turn, move in enumerate(moves):
        goals = checker.goals[turn * each : (turn + 1) * each]
        if not _Slide(checker, move, axes, length, deadline).reaches(goals):
            return None
    return dataclasses.replace(claim, steps=checker.explain(checker.goals))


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
            if wire in self.image or acted[wire] is wire or acted[wire] not in needed or _in_loop(wire):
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
            with time_limit(min(self.deadline.left, 10)):
                self.checker.accept(Lemma("sliding", left, right, cuts))
        except ProofError:
            return False
        return True


def _in_loop(wire: Wire) -> bool:
    return any(s.kind == "loop" for s in wire.free)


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
        kept = len(wire.shape) if isinstance(wire.op, ops.Concat) else wire.degree
        axes[wire] = frozenset(k for x in wire.operands for k in _reading(x, axes) if k < kept)


def _reading(x: Array, axes: Mapping[Wire, frozenset[int]]) -> frozenset[int]:
    symbols = {s for k in axes.get(x.wire, ()) for s in symbols_of(x.index[k])}
    return frozenset(k for k, n in enumerate(x.shape) if axis(k, n) in symbols)
