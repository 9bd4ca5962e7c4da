"""`prove`: the order in which a proof and a counterexample are looked for."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hypergraph.deadline import Deadline, OutOfTime
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph, is_random
from hypergraph.printing import formula
from hypergraph.wire import walk
from rewrite.proving import interfaces, results
from rewrite.proving.distributions import refute_random
from rewrite.proving.draws import match_draws
from rewrite.proving.folds import without_folds
from rewrite.proving.knowledge import facts_of
from rewrite.proving.locating import describe
from rewrite.proving.pairing import ByStructure, ByValue, Pairing
from rewrite.proving.points import Point, Run, Undefined
from rewrite.proving.problem import MOST_EFFORT, Problem
from rewrite.proving.refuting import Refuter
from rewrite.proving.sides import Call, Side
from rewrite.proving.sweep import GLANCE, PATIENT, QUICK, THOROUGH, Effort, Sweep
from rewrite.proving.user_rules import Rule, Rulebook
from rewrite.proving.verdict import Counterexample, Verdict
from rewrite.proving.weights import Conversion, inferred, traced, unmatched
from rules.checker import Checker, check
from rules.equations import Equation
from rules.proof import Fact, Proof

_CHEAP = 2e7
_DEEP = 300
"""Graphs that store more numbers, or are deeper, are first paired by structure, which needs no evaluation."""


def prove(
    left: Any,
    right: Any,
    args: tuple[Any, ...] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    weights: Conversion | None = None,
    assume: str | Iterable[str] = (),
    rules: Sequence[Rule | Equation] = (),
    timeout: float = 60,
    progress: Callable[[str], None] | None = None,
) -> Verdict:
    """Prove two models equal for all inputs and weights, or show where they differ, or say "unknown".

    `weights` turns the left state_dict into the right one. `assume` lists signs, as in "scale >= 0".
    `rules` are the user's own equations. `timeout` is in seconds, and starts after capture.
    """
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise RewriteError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if weights is not None and not callable(weights):
        raise RewriteError("weights= must be a function from the left side's state_dict to the right side's")
    report = progress or (lambda _: None)
    call = Call(args, kwargs, dynamic_shapes)
    report("capturing the two sides")
    graphs = call.capture(left), call.capture(right)
    interfaces.require_same_inputs(*graphs)
    graphs = graphs[0], results.aligned(*graphs)
    sides = Side(left, graphs[0]), Side(right, graphs[1])
    facts = facts_of(assume, graphs)
    mapped = traced(weights, *sides) if weights else ()
    deadline = Deadline(timeout)
    book = Rulebook(rules, lambda a, b: prove(a, b, timeout=max(0.01, min(deadline.left / 4, 4))))
    with contextlib.suppress(OutOfTime):
        mapped = mapped if weights else inferred(*sides, deadline.share(0.5))
    claim = Proof(*graphs, conventions=True, weights=mapped, facts=facts)
    with deadline.enforced():
        problem = Problem.of(claim, sides, call, deadline)
        verdict = _Search(problem, book, deadline, report).run()
    notes = ("the map of weights was inferred from their present values",) * bool(mapped and not weights)
    return dataclasses.replace(
        verdict,
        assumptions=(*verdict.assumptions, *notes),
        weights={wire.op.label: formula(x) for wire, x in mapped},
        unmatched=unmatched(problem.left, problem.right),
    )


class _Search:
    def __init__(self, problem: Problem, book: Rulebook, deadline: Deadline, report: Callable[[str], None]) -> None:
        self.problem, self.book, self.deadline, self.report = problem, book, deadline, report
        self.claim = problem.claim
        self.refuter = Refuter(problem)
        self.sweep: Sweep | None = None
        self.notes: tuple[str, ...] = ()
        self.obstacle = ""
        """Why no counterexample could be looked for."""
        self.random = any(map(is_random, walk(x.wire for x in problem.results)))

    def run(self) -> Verdict:
        try:
            return self._decide()
        except OutOfTime:
            return self._unknown(
                "the time ran out before a proof or a counterexample was found; a longer timeout may help"
            )

    def _decide(self) -> Verdict:
        problem, deadline = self.problem, self.deadline
        if mismatch := interfaces.mismatch(problem, deadline):
            return self._different(mismatch) if isinstance(mismatch, Counterexample) else self._unknown(mismatch)
        self.sweep = Sweep(Checker(self.claim))
        deadline.check()
        if self.sweep.done:
            return self._equal()
        if self.random and (draws := match_draws(problem, deadline)):
            self.claim = dataclasses.replace(self.claim, draws=draws)
            self.sweep = Sweep(Checker(self.claim))
        matched = Problem.of(self.claim, problem.sides, problem.call, deadline) if self.claim.draws else problem
        sizes = matched.sampler.sizes(3)
        effort = matched.effort(sizes)
        pairing: Pairing = ByStructure(matched.left, matched.right)
        large = effort > _CHEAP or max((x.wire.depth for x in matched.results), default=0) > _DEEP
        if large and not self.book.rules and self._sweep(pairing, GLANCE, 0.4):
            return self._equal()
        self.report("evaluating the two sides")
        ordinary = matched.ordinary(sizes, deadline) if effort <= MOST_EFFORT else None
        if effort > MOST_EFFORT:
            self.obstacle = "the graphs are too large to evaluate; a counterexample may be found at smaller sizes"
        elif problem.blind:
            self.obstacle = f"the buffer {formula(problem.blind[0].array)} has no value on the meta device"
        if ordinary:
            if found := self._first_look(*ordinary):
                return self._different(found)
            pairing = forward = ByValue(matched.left, ordinary[1])
            if effort <= _CHEAP and self._turned(forward, ByValue(matched.right, ordinary[1]), matched):
                return self._equal()
        for tried, share, points, seconds in ((QUICK, 0.3, 100, 1), (THOROUGH, 0.4, 200, 8), (PATIENT, 0.8, 400, 20)):
            run = ordinary[1] if ordinary else None
            if self._with_folds(run, tried) or self._sweep(pairing, tried, share) or self._with_rules(run, tried):
                return self._equal()
            if self._with_plain_indices(pairing, tried):
                return self._equal()
            if found := self._refute(points, seconds):
                return self._different(found)
        return self._unknown("no proof and no counterexample was found")

    def _sweep(self, pairing: Pairing, effort: Effort, share: float) -> bool:
        assert self.sweep
        self.report("looking for a proof")
        with contextlib.suppress(OutOfTime):
            return self.sweep.run(pairing, effort, self.deadline.share(share))
        return False

    def _turned(self, forward: ByValue, backward: ByValue, problem: Problem) -> bool:
        """Sweep over the left side instead, if it is the one that works in parts."""
        assert self.sweep
        ours, theirs = (set(a.wires) - set(b.wires) for a, b in itertools.permutations((problem.left, problem.right)))
        if sum(bool(backward.wholes(w)) for w in ours) > 2 + sum(bool(forward.wholes(w)) for w in theirs):
            sweep = Sweep(self.sweep.checker, (self.sweep.right, self.sweep.left))
            with contextlib.suppress(OutOfTime):
                return sweep.run(backward, GLANCE, self.deadline.share(0.3))
        return False

    def _with_plain_indices(self, pairing: Pairing, effort: Effort) -> bool:
        """Try again, with the narrower reading of "indices are valid" in which none is negative."""
        sampler, known = self.problem.sampler, {fact.wire for fact in self.claim.facts}
        indices = sampler.index_bounds(sampler.sizes(3))
        facts = tuple(Fact(w, "nonnegative") for w in self.problem.left.inputs if w in indices and w not in known)
        if facts:
            sweep = Sweep(Checker(dataclasses.replace(self.claim, facts=self.claim.facts + facts)))
            with contextlib.suppress(OutOfTime):
                if sweep.run(pairing, effort, self.deadline.share(0.3)):
                    self.sweep = sweep
                    names = ", ".join(f"args[{fact.wire.op.label}]" for fact in facts)
                    self.notes = (f"no index in {names} counts from the back, or is a label to ignore",)
                    return True
        return False

    def _with_rules(self, run: Run | None, effort: Effort) -> bool:
        """A rule that swaps two things undoes itself if used on both sides, so each side is also tried alone."""
        for sides in ((0, 1), (0,), (1,)) if self.book.rules else ():
            with contextlib.suppress(OutOfTime):
                deadline = self.deadline.share(0.2)
                found = self.book.apply(self.claim, sides, deadline)
                if found and self._go_on(*found, run, effort, deadline):
                    return True
        return False

    def _with_folds(self, run: Run | None, effort: Effort) -> bool:
        with contextlib.suppress(OutOfTime):
            for found in without_folds(self.claim, self.deadline.share(0.5)):
                with contextlib.suppress(OutOfTime):
                    if self._go_on(*found, run, effort, self.deadline.share(0.2)):
                        return True
        return False

    def _go_on(
        self, checker: Checker, graphs: Sequence[Hypergraph], run: Run | None, effort: Effort, deadline: Deadline
    ) -> bool:
        """Sweep two graphs that the checker has accepted in the place of the claim's."""
        sweep = Sweep(checker, graphs)
        pairing: Pairing = ByStructure(sweep.left, sweep.right)
        with contextlib.suppress(Undefined):
            if run and run.results([*sweep.left.results, *sweep.right.results]):
                pairing = ByValue(sweep.left, run)
        if sweep.run(pairing, effort, deadline):
            self.sweep = sweep
        return self.sweep is sweep

    def _first_look(self, point: Point, run: Run) -> Counterexample | None:
        """Most differences show at once, and then no time goes into a proof."""
        if self.obstacle:
            return None
        if self.random:
            return None if self.claim.draws else refute_random(self.problem, self.deadline, 1)
        if found := self.refuter.at(point, run, self.deadline):
            return found
        return self.refuter.search(16, self.deadline, 0.1, thorough=False)

    def _refute(self, points: int, seconds: float) -> Counterexample | None:
        if self.obstacle:
            return None
        self.report("looking for a counterexample")
        if self.random:
            with contextlib.suppress(OutOfTime):
                return refute_random(self.problem, self.deadline.share(0.3), points // 16)
            return None
        return self.refuter.search(points, self.deadline, min(self.deadline.left * 0.4, seconds), thorough=True)

    def _equal(self) -> Verdict:
        assert self.sweep
        checker = self.sweep.checker
        proof = dataclasses.replace(checker.proof, steps=checker.explain(checker.goals))
        count = len(proof.steps)
        how = f"proved in {count} step{'s' * (count != 1)}" if count else "the two hypergraphs are the same"
        sense = "in distribution, " * self.random
        assumptions = (
            interfaces.sizes_covered(proof.left, proof.right),
            *(check(proof) if proof.axioms else checker.assumptions),
            *results.nesting(proof.left, proof.right),
            *self.notes,
        )
        return Verdict("equal", f"{sense}for all inputs and weights; {how}", proof, assumptions=assumptions)

    def _different(self, example: Counterexample) -> Verdict:
        how = "in distribution" if example.statistic else "on the counterexample"
        facts = tuple(f"assumed: {fact.wire.op.label} is {fact.sign}" for fact in self.claim.facts)
        return Verdict("different", f"the two sides differ {how}", counterexample=example, assumptions=facts)

    def _unknown(self, reason: str) -> Verdict:
        lines, suspect, refuter = [reason], None, self.refuter
        if self.obstacle:
            lines.append(f"No counterexample was looked for, as {self.obstacle}.")
        elif refuter.tried:
            lines.append(f"{refuter.tried} points were tried, and both sides were defined at {refuter.defined}.")
        lines += [f"An apparent difference did not count: {refuter.unconfirmed}."] * bool(refuter.unconfirmed)
        graphs: Sequence[Hypergraph] = (self.problem.left, self.problem.right)
        if calls := sorted({name for graph in graphs for name in graph.opaque}):
            lines.append(f"Nothing is known of {', '.join(calls)}; rules= can state an axiom.")
        if self.sweep and not self.sweep.done:
            lines += [f"One attempt stopped because {self.sweep.gave_up}."] * bool(self.sweep.gave_up)
            lines += self.sweep.smallest_left()
            suspect = describe((self.sweep.left, self.sweep.right), self.sweep.suspects())
        return Verdict("unknown", "\n".join(lines), suspect=suspect)
