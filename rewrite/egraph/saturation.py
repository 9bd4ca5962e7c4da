"""The search: rounds of matching and rewriting, within a budget, with a log for the proof."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from hypergraph.build import materialise, through_copy
from hypergraph.errors import AxisError
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire, walk
from rewrite.egraph.budget import Budget
from rewrite.egraph.engine import Engine
from rewrite.egraph.queries import Query, queries, reading
from rules.checker import Checker
from rules.congruence import Congruence
from rules.declare import Context, Derived, Match, Rule, lemma
from rules.normal.terms import work_limit
from rules.proof import Induction, Lemma, Proof, ProofError, Step

_GAIN = 0.97
"""A rewrite counts as an improvement if what it adds costs at most this share of what it replaces."""
_LARGE, _PATIENCE, _PROGRESS = 800, 2, 0.95
"""Beyond so many terms, so many rounds have to bring the best cost down to this share."""


@dataclass(frozen=True)
class Use:
    """One application of a law. It becomes a `Lemma` only if a proof needs it."""

    law: str
    left: Wire
    right: Wire
    steps: tuple[Step, ...] = ()
    """Those that prove it, if one lemma does not."""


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
    slack: float = 3.0
    """A rewrite that does not improve is still tried if it costs at most this many times as much."""
    in_floats: bool = True
    """Whether the result will be run, so that the side conditions for floats apply."""
    rounds: int = 0
    stop: str = "not run"
    blocked: dict[Wire, None] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    """The rules that made an ill-formed wire, each with the error. The search goes on without that rewrite."""

    def __post_init__(self) -> None:
        self.engine = Engine(list(queries(self.rules, self.in_floats)), self.context)
        self.log: list[Use | Step] = []
        self._detours: dict[Wire, int] = {}
        self._seen: set[tuple[Query, tuple[int, ...]]] = set()
        self._peers: dict[tuple[Rule, int], dict[tuple[Wire, int], None]] = defaultdict(dict)
        self._replayed: Congruence[int] = Congruence()
        self._replayed_steps = 0

    def add(self, roots: Iterable[Wire], detours: int = 0) -> None:
        for root in roots:
            self._detours.update(dict.fromkeys(self.engine.add(root), detours))

    def include(self, steps: Iterable[Use | Step], equal: Iterable[tuple[Wire, Wire]]) -> None:
        """Take in equalities that were derived outside the e-graph, with the steps that prove them."""
        self.log += steps
        for a, b in equal:
            self.add([a, b])
            self.engine.union(a, b)

    def run(self, budget: Budget, nodes: int = 0, best: Callable[[], float] | None = None) -> None:
        """`nodes` raises the budget's limit on terms. A large e-graph stops once the cost that is `best` stays put."""
        nodes = max(nodes, budget.nodes)
        self.stop = "saturated"
        costs: list[float] = []
        while batch := [match for match in self.engine.matches() if match not in self._seen]:
            self.rounds += 1
            self._seen.update(batch)
            terms = self.engine.terms
            for query, row in batch:
                if query.pattern.peers:
                    self._peers[query.rule, row[2]][terms[row[0]], row[1]] = None
            # Rules that always pay go first, and the rest in order of their distance from the original.
            batch.sort(key=lambda match: (not match[0].rule.terminates, self._detours[terms[match[1][0]]]))
            for query, row in batch:
                if budget.exhausted or len(self.engine.terms) > nodes:
                    self.stop = budget.exhausted or f"node limit ({nodes:,}) reached"
                    return
                budget.spend()
                try:
                    self._apply(query, row, budget)
                except AxisError as error:
                    self.faults[query.rule.law] = str(error)
            if best is not None and len(self.engine.terms) > _LARGE:
                costs.append(best())
                if len(costs) > _PATIENCE and costs[-1] > _PROGRESS * costs[-1 - _PATIENCE]:
                    self.stop = f"no gain in the last {_PATIENCE} rounds"
                    return

    def explain(self, pairs: Sequence[tuple[Wire, Wire]]) -> list[Step]:
        """The logged steps that join each pair, in an order in which the checker can take them."""
        for number in range(self._replayed_steps, len(self.log)):
            for a, b in merged_by(self.log[number]):
                self._replayed.merge(a, b, number)
        self._replayed_steps = len(self.log)
        if not all(self._replayed.same(a, b) for a, b in pairs):
            raise AssertionError("the e-graph joined two wires that its log does not")
        return [step for number in sorted(self._replayed.explain(pairs)) for step in steps_of(self.log[number])]

    def _apply(self, query: Query, row: tuple[int, ...], budget: Budget) -> None:
        rule = query.rule
        match, matched = self._among_peers(rule, *row) if query.pattern.peers else self._single(query, row)
        if match is None:
            return
        if query.blocked:
            self.blocked[match.read.wire] = None
            return
        detours = max(self._detours[w] for w in matched)
        for result in rule.rewrite(match):
            right, steps = result if isinstance(result, Derived) else (materialise(result), ())
            use = Use(rule.law, match.root, right, steps)
            if right is match.root or self.vetoes(use):
                continue
            if rule.terminates:
                taken: float = detours
            elif match.peers:
                taken = budget.detours
            else:
                taken = detours + self._detour(matched, match.root, through_copy(right))
            if taken <= budget.detours:
                self.add([right], int(taken))
                self.engine.union(matched[0], right)
                self.log.append(use)

    def _single(self, query: Query, row: tuple[int, ...]) -> tuple[Match | None, list[Wire]]:
        found, matched = query.found(row, self.engine.terms)
        return Match(found.wire, found.slots, self.context, found=found), matched

    def _among_peers(self, rule: Rule, term: int, slot: int, shared: int) -> tuple[Match | None, list[Wire]]:
        root, source = self.engine.terms[term], self.engine.terms[shared]
        group = self._peers[rule, shared]
        if len(group) < 2 or not source.shape or self._detours[root]:
            return None, []
        peers = tuple((reading(w, k, source), k) for w, k in group if not self._detours[w])
        return Match(reading(root, slot, source), (slot,), self.context, peers), [root]

    def _detour(self, matched: list[Wire], root: Wire, result: Array) -> float:
        """Zero if a rewrite lowers the cost, one if it may lead to one that does, and else infinitely many."""
        known = {w for wire in (root, *matched) for w in wire.inputs}
        added = [w for w in walk([result.wire], known.__contains__) if w not in known]
        before, after = sum(map(self.price, matched)), sum(map(self.price, added))
        if after <= _GAIN * before and before > 0:
            return 0
        ahead = self.context.freeze and any(w.operands and self.context.is_fixed(w) for w in added)
        return 1 if before > self.floor and (after <= self.slack * before or ahead) else math.inf


def steps_of(*entries: Use | Step) -> Iterator[Step]:
    for entry in entries:
        if isinstance(entry, Use):
            yield from entry.steps or [lemma(entry.law, entry.left, entry.right)]
        else:
            yield entry


def accept(checker: Checker, step: Step) -> None:
    """As `Checker.accept`, but a step that is far harder than usual is refused, and so costs only itself."""
    with work_limit(15_000 if isinstance(step, Lemma) else 60_000):
        checker.accept(step)


def refusal_of(steps: Iterable[Use | Step], equal: Iterable[tuple[Wire, Wire]]) -> str | None:
    """Why the checker does not accept a derivation that was made outside the e-graph, or None if it does."""
    nothing = Hypergraph((), ())
    checker = Checker(Proof(nothing, nothing))
    try:
        for step in steps_of(*steps):
            accept(checker, step)
    except ProofError as error:
        return f"the checker refused a step: {error}"
    return None if all(checker.same(a, b) for a, b in equal) else "the steps do not join it to its other form"


def merged_by(step: Use | Step) -> list[tuple[Wire, Wire]]:
    if isinstance(step, Induction):
        return [(step.scan.sibling(port), w) for port, w in enumerate(step.claims) if w is not None]
    return [(step.left, step.right)] if isinstance(step, Use | Lemma) else []
