"""The search: rounds of matching in egglog and rewriting in Python, within budgets, with a log for the proof."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from hypergraph.build import materialise
from hypergraph.errors import AxisError
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire, walk
from rewrite.egraph.budget import Budget
from rewrite.egraph.engine import Engine
from rules.checker import Checker
from rules.congruence import Congruence
from rules.declare import Blocked, Context, Match, Pattern, Rule, lemma
from rules.laws.sliding import is_narrowed
from rules.proof import Induction, Lemma, Proof, ProofError, Step

_GAIN = 0.97
"""A rewrite counts as an improvement if what it adds costs at most this share of what it replaces."""
_SLACK = 3.0
"""One that does not improve is still tried if it costs at most this many times as much."""


@dataclass(frozen=True)
class Use:
    """One application of a law. It becomes a `Lemma` only if a proof needs it."""

    law: str
    left: Wire
    right: Wire


@dataclass
class Search:
    """An e-graph of wires that grows from some roots."""

    rules: Sequence[Rule]
    context: Context
    price: Callable[[Wire], float]
    vetoes: Callable[[Use], bool] = lambda _: False
    """Whether a rewrite is not to be made, since the checker would refuse it."""
    floor: float = 0
    """No detour is made around edges that cost less than this, as there is nothing to gain there."""
    rounds: int = 0
    stop: str = "not run"
    blocked: dict[Wire, None] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    """The rules that made an ill-formed wire, each with the error. The search goes on without that rewrite."""

    def __post_init__(self) -> None:
        self.engine = Engine(self.rules, lambda x: is_narrowed(x, self.context))
        self._log: list[Use | Step] = []
        self._detours: dict[Wire, int] = {}
        self._seen: set[tuple[Rule, tuple[int, ...]]] = set()
        self._peers: dict[tuple[Rule, int], dict[tuple[Wire, int], None]] = defaultdict(dict)
        self._replayed: Congruence[int] = Congruence()
        self._replayed_steps = 0

    def add(self, roots: Iterable[Wire], detours: int = 0) -> None:
        for root in roots:
            self._detours.update(dict.fromkeys(self.engine.add(root), detours))

    def include(self, steps: Iterable[Use | Step], equal: Iterable[tuple[Wire, Wire]]) -> None:
        """Take in equalities that were derived outside the e-graph, with the steps that prove them."""
        self._log += steps
        for a, b in equal:
            self.add([a, b])
            self.engine.union(a, b)

    def run(self, budget: Budget, nodes: int = 0) -> None:
        """`nodes` raises the budget's limit on terms, for this e-graph."""
        nodes = max(nodes, budget.nodes)
        self.stop = "saturated"
        while batch := [match for match in self.engine.matches() if match not in self._seen]:
            self.rounds += 1
            self._seen.update(batch)
            for rule, row in batch:
                if rule.pattern.peers:
                    self._peers[rule, row[2]][self.engine.terms[row[0]], row[1]] = None
            # Rules that always pay go first, and the rest in order of their distance from the original.
            batch.sort(key=lambda match: (not match[0].terminates, self._detours[self.engine.terms[match[1][0]]]))
            for rule, row in batch:
                if budget.exhausted or len(self.engine.terms) > nodes:
                    self.stop = budget.exhausted or f"node limit ({nodes:,}) reached"
                    return
                budget.spend()
                try:
                    self._apply(rule, row, budget)
                except AxisError as error:
                    self.faults[rule.law] = str(error)

    def explain(self, pairs: Sequence[tuple[Wire, Wire]]) -> list[Step]:
        """The logged steps that join each pair, in an order in which the checker can take them."""
        for number in range(self._replayed_steps, len(self._log)):
            for a, b in merged_by(self._log[number]):
                self._replayed.merge(a, b, number)
        self._replayed_steps = len(self._log)
        if not all(self._replayed.same(a, b) for a, b in pairs):
            raise AssertionError("the e-graph joined two wires that its log does not")
        return [as_step(self._log[number]) for number in sorted(self._replayed.explain(pairs))]

    def _apply(self, rule: Rule, row: tuple[int, ...], budget: Budget) -> None:
        terms = self.engine.terms
        matched: list[Wire] = []
        if rule.pattern.peers:
            group = self._peers[rule, row[2]]
            if len(group) < 2 or not terms[row[2]].shape or self._detours[terms[row[0]]]:
                return
            peers = tuple((_reading(w, k, terms[row[2]]), k) for w, k in group if not self._detours[w])
            root, slots, matched = _reading(terms[row[0]], row[1], terms[row[2]]), row[1:2], [terms[row[0]]]
        else:
            (root, slots), peers = _assemble(rule.pattern, iter(row), terms, matched), ()
        detours = max(self._detours[w] for w in matched)
        for result in rule.rewrite(Match(root, slots, self.context, peers)):
            if isinstance(result, Blocked):
                self.blocked[result.wire] = None
                continue
            right = materialise(result)
            if right is root or self.vetoes(Use(rule.law, root, right)):
                continue
            extra = 0 if rule.terminates or peers else self._detour(matched, root, result)
            if extra is not None and detours + extra <= budget.detours:
                self.add([right], budget.detours if peers and not rule.terminates else detours + extra)
                self.engine.union(matched[0], right)
                self._log.append(Use(rule.law, root, right))

    def _detour(self, matched: list[Wire], root: Wire, result: Array) -> int | None:
        """Zero if a rewrite lowers the cost, one if it may lead to one that does, and None if that is unlikely."""
        known = {w for wire in (root, *matched) for w in wire.inputs}
        added = [w for w in walk([result.wire], known.__contains__) if w not in known]
        before, after = sum(map(self.price, matched)), sum(map(self.price, added))
        if after <= _GAIN * before and before > 0:
            return 0
        ahead = self.context.freeze and any(w.operands and self.context.is_fixed(w) for w in added)
        return 1 if before > self.floor and (after <= _SLACK * before or ahead) else None


def as_step(entry: Use | Step) -> Step:
    return lemma(entry.law, entry.left, entry.right) if isinstance(entry, Use) else entry


def refusal_of(steps: Iterable[Use | Step], equal: Iterable[tuple[Wire, Wire]]) -> str | None:
    """Why the checker does not accept a derivation that was made outside the e-graph, or None if it does."""
    nothing = Hypergraph((), ())
    checker = Checker(Proof(nothing, nothing))
    try:
        for step in steps:
            checker.accept(as_step(step))
    except ProofError as error:
        return f"the checker refused a step: {error}"
    return None if all(checker.same(a, b) for a, b in equal) else "the steps do not join it to its other form"


def merged_by(step: Use | Step) -> list[tuple[Wire, Wire]]:
    if isinstance(step, Induction):
        return [(step.scan.sibling(port), w) for port, w in enumerate(step.claims) if w is not None]
    assert isinstance(step, Use | Lemma)
    return [(step.left, step.right)]


def _reading(wire: Wire, slot: int, source: Wire) -> Wire:
    """The wire, with `source` in the place of the equal wire that it reads in a slot."""
    old = wire.inputs[slot]
    return wire if old is source else wire.with_inputs(source if w is old else w for w in wire.inputs)


def _assemble(
    pattern: Pattern, row: Iterator[int], terms: Sequence[Wire], matched: list[Wire]
) -> tuple[Wire, tuple[int, ...]]:
    """The wire that a match describes, and the slots of its matched operands."""
    wire, slots = terms[next(row)], []
    matched.append(wire)
    for operand in pattern.operands:
        slots.append(next(row))
        wire = _reading(wire, slots[-1], _assemble(operand, row, terms, matched)[0])
    return wire, tuple(slots)
