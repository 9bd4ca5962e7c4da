"""One e-graph over both sides, for pairs that the normal form leaves open."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection

from hypergraph import ops
from hypergraph.build import through_copy
from hypergraph.deadline import Deadline
from hypergraph.graph import Hypergraph
from hypergraph.index import Ix, compute, symbols_of
from hypergraph.wire import Wire, walk
from rewrite.egraph.budget import Budget
from rewrite.egraph.extraction import Extractor
from rewrite.egraph.saturation import Search, Use
from rewrite.proving.user_rules import Rulebook, UserLaws
from rules.checker import Checker
from rules.declare import Context
from rules.laws import RULES, symmetry
from rules.proof import Proof, ProofError

_BUDGET = {"work": 2000, "nodes": 1500, "detours": 6}
_USUAL_SIZE = 64
_AVOIDED = 1000.0


def saturated(claim: Proof, book: Rulebook, deadline: Deadline) -> list[tuple[Checker, list[Hypergraph]]]:
    """Other spellings of the two sides, each with a checker that has replayed the chain of rewrites up to them.

    If the e-graph joins the sides, the first spelling is the same for both. Otherwise the normal form goes on.
    """
    checker = Checker(claim)
    laws = UserLaws(book, checker, deadline)
    given = [*laws.forward, *laws.backward]
    rules = [*given, symmetry.swap, symmetry.compose_reindexings] if given else RULES
    search = Search(rules, Context(checker.signs, _usual, _is_fixed), lambda wire: 1.0, in_floats=False, slack=_AVOIDED)
    sides = [[goal[side] for goal in checker.goals] for side in (0, 1)]
    roots = [*sides[0], *sides[1]]
    with contextlib.closing(search.engine):
        search.add(roots)
        search.run(Budget(deadline, **_BUDGET), 2 * len(search.engine.terms))
        forward = {law.law for law in laws.forward}
        rewritten = {use.left for use in search.log if isinstance(use, Use) and use.law in forward}
        # The sides share the most; or the rules have gone from left to right, on both sides or on one.
        avoided = [set(), rewritten, *(rewritten.intersection(walk(side)) for side in sides)]
        classes = search.engine.classes()
        spellings = dict.fromkeys(
            tuple(map(Extractor(search.engine.terms, classes, _price(wires), _usual).best(roots).__getitem__, roots))
            for wires in (avoided if rewritten else avoided[:1])
        )
    found = []
    for spelling in (new for new in spellings if list(new) != roots):
        replay = Checker(checker.proof)
        with contextlib.suppress(ProofError):  # A law that the checker refuses gives no spelling.
            for step in search.explain(list(zip(roots, spelling, strict=True))):
                deadline.check()
                replay.accept(step)
            count = len(checker.goals)
            found.append((replay, [_with(checker.left, spelling[:count]), _with(checker.right, spelling[count:])]))
    return found


def _price(avoided: Collection[Wire]) -> Callable[[Wire], float]:
    return lambda wire: _AVOIDED if wire in avoided else 10.0 if isinstance(wire.op, ops.Opaque) else 1.0


def _with(graph: Hypergraph, results: tuple[Wire, ...]) -> Hypergraph:
    return dataclasses.replace(graph.with_results([*map(through_copy, results)]), effects=())


def _usual(size: Ix) -> int:
    return int(compute(size, dict.fromkeys(symbols_of(size), _USUAL_SIZE)))


def _is_fixed(wire: Wire) -> bool:
    """Nothing is computed ahead of time in a proof."""
    return False
