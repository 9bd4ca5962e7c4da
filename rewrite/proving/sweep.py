"""The search for a proof: pair wires, prove each pair from the inputs upward, and merge it.

Each lemma is cut at wires that are already merged, so it stays small however deep the model is. When it
fails, the cuts move towards the inputs.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hypergraph import ops
from hypergraph.broadcast import reapply
from hypergraph.build import materialise
from hypergraph.deadline import Deadline, OutOfTime
from hypergraph.dtypes import is_float
from hypergraph.graph import Hypergraph
from hypergraph.printing import formula
from hypergraph.signs import NONNEGATIVE
from hypergraph.wire import Array, Wire, walk
from hypergraph.wire import replace as with_wires
from rewrite.proving.locating import first_apart
from rewrite.proving.naming import law_of
from rewrite.proving.pairing import Pairing
from rules.checker import Checker
from rules.proof import Lemma, ProofError

_LEFT, _RIGHT, _BOTH = 1, 2, 3
_COPY = ops.Map("copy")


@dataclass(frozen=True)
class Effort:
    """How hard to try one pair: how far back the cuts may go, and for how many seconds each attempt may run."""

    depths: tuple[int, ...]
    seconds: float
    unroll: bool = False
    patience: float = math.inf
    """How many seconds of a pass may go into attempts that fail."""


QUICK = Effort((0, 1, 2, 4), 0.7)
GLANCE = Effort(QUICK.depths, QUICK.seconds, patience=2.5)
THOROUGH = Effort((0, 1, 2, 3, 4, 6, 9, 14, 24, 48), 3.0, unroll=True)
PATIENT = Effort((0, 1, 2, 4, 9, 48), 30.0, unroll=True)


class Sweep:
    """`graphs` stand in for the checker's own, to whose results theirs have been shown equal."""

    def __init__(self, checker: Checker, graphs: Sequence[Hypergraph] = ()) -> None:
        self.checker = checker
        self.left, self.right = graphs or (checker.left, checker.right)
        self.goals = [
            (materialise(a), materialise(b)) for a, b in zip(self.left.results, self.right.results, strict=True)
        ]
        self.ours = set(self.left.wires)
        self.image: dict[Wire, Wire] = {}
        """Each right wire, written over left wires as far as it has been shown equal to them."""
        self.proved: dict[Wire, Wire] = {}
        self.stuck: list[tuple[Wire, Wire]] = []
        """Pairs that seem equal and were not proved, inputs first."""
        self.gave_up = ""
        self._originals: dict[Wire, list[Wire]] = defaultdict(list)
        self._wasted = 0.0
        self._failed: dict[tuple[object, ...], float] = {}

    @property
    def done(self) -> bool:
        return all(self.checker.same(a, b) for a, b in self.checker.goals)

    def run(self, pairing: Pairing, effort: Effort, deadline: Deadline) -> bool:
        """One pass over the right graph. What earlier passes proved is kept."""
        self.stuck, self._wasted = [], 0.0
        self._originals.clear()
        for wire in self.right.wires:
            deadline.check()
            moved = self._moved(wire)
            if wire.operands and moved not in self.ours and wire not in self.proved and moved.varies:
                self._pair(wire, moved, pairing, effort, deadline)
            self.image[wire] = self.proved.get(wire, moved)
            self._originals[self.image[wire]].append(wire)
        widest = replace(effort, depths=(*effort.depths, 16, 64), seconds=2 * effort.seconds)
        for goal, wire in self.goals:
            moved = self.image.get(wire) or self._moved(wire)
            if not self.checker.same(goal, wire) and not self._prove(goal, wire, moved, widest, deadline):
                self.stuck.append((goal, moved))
                return False
        return True

    def suspects(self) -> tuple[Wire, Wire]:
        """The first wires of each graph that feed an open goal and have no counterpart."""
        results = zip(self.left.results, self.right.results, self.goals, strict=True)
        roots = next([a.wire, b.wire] for a, b, goal in results if not self.checker.same(*goal))
        source = {w: x.inputs[0] if x.op == _COPY else x for w, x in self.image.items()}
        matched = self.ours.intersection(source.values())
        return first_apart(roots, lambda side, w: (source.get(w) if side else w) in matched, lambda w: source.get(w, w))

    def smallest_left(self) -> list[str]:
        """The smallest pair of expressions that was not proved, as formulas."""
        if not self.stuck:
            return []
        regions = [(pair, self.cuts(*pair, 0)) for pair in self.stuck]
        pair, cuts = min(regions, key=lambda region: sum(1 for _ in walk(region[0], region[1].__contains__)))
        names = {w: f"y{k}" for k, w in enumerate(w for w in walk(pair, cuts.__contains__) if w in cuts)}
        return ["The smallest pair left:", *(f"  {formula(w.array, names.get)}" for w in pair)]

    def cuts(self, left: Wire, right: Wire, depth: int) -> frozenset[Wire]:
        """The wires that both sides read, after looking `depth` edges further back than the nearest."""
        order = itertools.count()
        marks: dict[Wire, tuple[int, int]] = {}
        heap: list[tuple[int, int, Wire]] = []

        def reach(wire: Wire, side: int, behind: int) -> None:
            if wire not in marks:
                heapq.heappush(heap, (-wire.depth, next(order), wire))
            old = marks.get(wire, (0, behind))
            marks[wire] = (old[0] | side, min(old[1], behind))

        reach(left, _LEFT, 0)
        reach(right, _RIGHT, 0)
        cuts = []
        # What only one side reads is spelled out, but not to the bottom of a deep model.
        allowance = 16 + 8 * depth
        while heap:
            wire = heapq.heappop(heap)[2]
            side, behind = marks[wire]
            shared = side == _BOTH and wire not in (left, right)
            known = wire in self._originals and wire in self.ours and wire not in (left, right)
            if known and not shared:
                allowance -= 1
            stops = behind >= depth if shared else known and allowance < 0
            # Masks and tables are always spelled out: what they are is often the reason for an equation.
            if wire.operands and stops and wire.varies and not (wire.dtype == "bool" and depth):
                cuts.append(wire)
            else:
                for source in wire.inputs:
                    reach(source, side, behind + 1 if shared and wire.op != _COPY else behind)
        return frozenset(cuts)

    def _moved(self, wire: Wire) -> Wire:
        inputs = tuple(self.image[w] for w in wire.inputs)
        return wire if inputs == wire.inputs else wire.with_inputs(inputs)

    def _pair(self, wire: Wire, moved: Wire, pairing: Pairing, effort: Effort, deadline: Deadline) -> None:
        views = list(dict.fromkeys(itertools.chain(self._slid(moved), pairing.guesses(wire, moved))))
        for view in views:
            target = materialise(view)
            if view.wire not in self.ours:
                target = with_wires([target], self.image)[target]
            if self.checker.same(target, wire) or self._prove(target, wire, moved, effort, deadline):
                self.proved[wire] = target
                return
        self.stuck += [(materialise(view), moved) for view in views[:1]]

    def _slid(self, moved: Wire) -> Iterator[Array]:
        """A left wire that is the same edge, but for reading directly what this one reads through copies."""
        if any(w.op == _COPY for w in moved.inputs):
            direct = [x.over(x.wire.operands[0]) if x.wire.op == _COPY else x for x in moved.operands]
            if (view := reapply(moved, direct)).wire in self.ours:
                yield view

    def _prove(self, left: Wire, wire: Wire, moved: Wire, effort: Effort, deadline: Deadline) -> bool:
        for variants in self._attempts(left, wire, moved, effort):
            for lemma in variants:
                deadline.check()
                key = (lemma.unroll, lemma.defined, lemma.write_out, *self._pattern(lemma))
                seconds = min(effort.seconds, deadline.left)
                if self._failed.get(key, 0) < seconds:
                    limit = Deadline(seconds)
                    if self._accepts(lemma, seconds):
                        return True
                    self._failed[key] = seconds if limit.left <= 0 else math.inf
                    self._wasted += seconds - limit.left
                    if self._wasted > effort.patience:
                        raise OutOfTime
                if self._failed.get(key) != math.inf:
                    break  # The other variants are as large, and would run out of time too.
        return False

    def _accepts(self, lemma: Lemma, seconds: float) -> bool:
        try:
            with Deadline(seconds).enforced():
                self.checker.accept(lemma)
        except ProofError as error:
            self.gave_up = self.gave_up if "differ" in str(error) or lemma.unroll or lemma.write_out else str(error)
            return False
        return True

    def _attempts(self, left: Wire, wire: Wire, moved: Wire, effort: Effort) -> Iterator[Iterator[Lemma]]:
        choices: list[frozenset[Wire]] = []
        for depth in sorted(set(effort.depths)):
            if (cuts := self.cuts(left, moved, depth)) not in choices:
                choices.append(cuts)
                if effort.unroll:
                    yield (replace(lemma, write_out=True) for lemma in self._variants(left, wire, moved, cuts, False))
                yield self._variants(left, wire, moved, cuts, False)
                for other in (cuts | self._scales(left, moved, cuts), self._behind_masks(cuts)):
                    if other not in choices:
                        choices.append(other)
                        yield self._variants(left, wire, moved, other, False)
            if not cuts:
                break
        for cuts in choices if effort.unroll else ():
            yield self._variants(left, wire, moved, cuts, True)

    def _behind_masks(self, cuts: frozenset[Wire]) -> frozenset[Wire]:
        """The cuts, with each masked softmax spelled out as far as its scores, so that its zeros show."""
        signs = self.checker.signs.of

        def is_plain(w: Wire) -> bool:
            may_be_masked = -2 in signs(w) or signs(w) == NONNEGATIVE
            return is_float(w.dtype) and w.varies and not may_be_masked

        moved: set[Wire] = set()
        for cut in cuts:
            cone = list(walk([cut], is_plain))
            moved.update(filter(is_plain, cone) if any(-2 in signs(w) for w in cone) else [cut])
        return frozenset(w for w in moved if w.operands)

    def _scales(self, left: Wire, right: Wire, cuts: frozenset[Wire]) -> frozenset[Wire]:
        """The outermost maxima that one side has alone. A scale that keeps floats in range could be any number."""

        def is_size(w: Wire) -> bool:
            if w.op == ops.Map("add"):
                return all(is_size(x) or not x.varies for x in w.inputs)
            return bool(w.op.extreme) or (w.op.reduces and [x.op for x in w.inputs] == [ops.Map("abs")])

        def is_scale(w: Wire) -> bool:
            return w.varies and w not in (left, right) and self.checker.signs.of(w) <= NONNEGATIVE and is_size(w)

        ours, theirs = (set(walk([root], lambda w: w in cuts or is_scale(w))) for root in (left, right))
        return frozenset(w for w in ours ^ theirs if w not in cuts and is_scale(w))

    def _variants(self, left: Wire, wire: Wire, moved: Wire, cuts: frozenset[Wire], unroll: bool) -> Iterator[Lemma]:
        law = law_of(left, moved, cuts)
        yield Lemma(law, left, moved, cuts, unroll, defined=True)
        if moved is not wire:
            # Only the graph's own wires are known to be defined, and they may be the easier to spell out.
            theirs = [w for cut in cuts for w in self._originals.get(cut, ())]
            if len(theirs) >= len(cuts):
                yield Lemma(law, left, wire, cuts.union(theirs), unroll, defined=True)
        if (left in self.checker.needed) != (moved in self.checker.needed):
            yield Lemma(law, left, moved, cuts, unroll)

    def _pattern(self, lemma: Lemma) -> list[object]:
        """A lemma without the names of its unknowns, so that repeated layers fail only once."""
        numbers: dict[Wire, int] = {}
        pattern: list[object] = []
        for wire in walk([lemma.left, lemma.right], lemma.cuts.__contains__):
            numbers[wire] = len(numbers)
            if wire in lemma.cuts or isinstance(wire.op, ops.Weight):
                pattern.append((wire.type, self.checker.signs.of(wire), numbers.get(self.image.get(wire, wire))))
            else:
                reads = tuple((numbers[x.wire], x.index, x.shape) for x in wire.operands)
                pattern.append((wire.op, wire.batch_rank, wire.port, reads))
        return pattern
