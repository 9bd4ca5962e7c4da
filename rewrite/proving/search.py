"""`prove`: the order in which a proof and a counterexample are looked for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hypergraph.deadline import Deadline, OutOfTime
from hypergraph.differentiating import NotDifferentiable
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.printing import formula
from rewrite.capturing import LOCK
from rewrite.lifting import Unreadable
from rewrite.proving import interfaces, results
from rewrite.proving.backward import about_gradients, with_gradients
from rewrite.proving.checking import resting_on
from rewrite.proving.distributions import refute_random
from rewrite.proving.draws import match_draws
from rewrite.proving.facts import facts_of, infinities_of, infinities_tested, is_broken
from rewrite.proving.folds import without_folds
from rewrite.proving.kernels import left_open, with_breaches
from rewrite.proving.locating import describe
from rewrite.proving.pairing import ByStructure, ByValue, Pairing
from rewrite.proving.points import Point, Run, Undefined
from rewrite.proving.problem import MOST_EFFORT, Problem
from rewrite.proving.refuting import Refuter
from rewrite.proving.saturating import saturated
from rewrite.proving.sides import Call, Side
from rewrite.proving.sweep import GLANCE, PATIENT, QUICK, THOROUGH, Effort, Sweep
from rewrite.proving.user_rules import Rule, Rulebook
from rewrite.proving.verdict import Counterexample, Verdict
from rewrite.proving.weights import Conversion, WeightMap, inferred, traced, unmatched
from rewrite.proving.witness import Witness
from rules.checker import Checker, check, in_words
from rules.conventions import leaf_name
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
    backward: bool = False,
    timeout: float = 60,
    progress: Callable[[str], None] | None = None,
) -> Verdict:
    """Prove two models equal for all inputs and weights, or show where they differ, or say "unknown".

    `weights` turns the left state_dict into the right one. `assume` lists signs, as in "scale >= 0".
    `rules` are the user's own equations. `backward` compares the gradients of all float inputs and parameters too.
    `timeout` is in seconds, and starts after capture.
    """
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise RewriteError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if weights is not None and not callable(weights):
        raise RewriteError("weights= must be a function from the left side's state_dict to the right side's")
    report = progress or (lambda _: None)
    decide = functools.partial(_verdict, weights=weights, assume=assume, rules=rules, report=report)
    with LOCK:
        call, deadline = Call(args, kwargs, dynamic_shapes), Deadline(timeout)
        verdict, claim = decide((left, right), call, timeout=timeout / 2 if backward else timeout)
        if not backward or claim is None or verdict.status == "different":
            return verdict
        try:
            both, _ = decide(*with_gradients((left, right), claim, call), timeout=max(deadline.left, timeout / 2))
            # Only the first verdict has seen what the models write to their arguments.
            return both if verdict or both.status == "different" else verdict
        except NotDifferentiable as error:
            return Verdict("unknown", f"the gradients could not be compared\n{error}")


def _verdict(
    models: tuple[Any, Any],
    call: Call,
    weights: Conversion | None,
    assume: str | Iterable[str],
    rules: Sequence[Rule | Equation],
    timeout: float,
    report: Callable[[str], None],
) -> tuple[Verdict, Proof | None]:
    """The verdict, and the claim that it is about."""
    report("capturing the two sides")
    try:
        graphs = call.capture(models[0]), call.capture(models[1])
    except Unreadable as error:
        return Verdict("unknown", f"a Triton kernel could not be read\n{error}"), None
    interfaces.require_same_inputs(*graphs)
    sides = Side(models[0], graphs[0]), Side(models[1], results.aligned(*graphs))
    mapped = traced(weights, *sides) if weights else None
    deadline = Deadline(timeout)
    book = rulebook(rules, deadline)
    claim = _claim(sides, call, mapped, assume, deadline)
    claim = dataclasses.replace(claim, notes=(*claim.notes, *about_gradients(sides)))
    with deadline.enforced():
        problem = Problem.of(claim, sides, call, deadline)
        if (verdict := left_open(problem, deadline)) is None:
            verdict = _Search(problem, book, deadline, report).run()
    if verdict.status != "different":
        report("running the example")
        verdict = _witnessed(verdict, problem)
    verdict = dataclasses.replace(
        verdict,
        weights={wire.op.label: formula(x) for wire, x in claim.weights},
        unmatched=unmatched(problem.left, problem.right),
    )
    return with_breaches(verdict, problem), claim


def rulebook(rules: Sequence[Rule | Equation], deadline: Deadline) -> Rulebook:
    """The user's rules, each proved within a small share of the time."""
    return Rulebook(rules, lambda left, right: prove(left, right, timeout=max(0.01, min(deadline.left / 4, 4))))


def _claim(
    sides: tuple[Side, Side], call: Call, mapped: WeightMap | None, assume: str | Iterable[str], deadline: Deadline
) -> Proof:
    """What is to be proved, and from what. With no map of weights, one is inferred."""
    left, right = graphs = sides[0].graph, sides[1].graph
    facts, notes = [], []
    for fact in facts_of(assume, graphs):
        name, holds = leaf_name(fact.wire), not any(is_broken(fact, side, call) for side in sides)
        if holds or fact.wire not in left.inputs:
            facts.append(fact)
        if not holds and fact.wire in left.inputs:
            notes.append(f"{name} is not {fact.sign} in the example, so that was not assumed")
        elif not holds:
            notes.append(f"{name} is not {fact.sign} at present, so the verdict does not cover the present weights")
    if mapped is None:
        with contextlib.suppress(OutOfTime):
            mapped = inferred(*sides, deadline.share(0.5))
        if mapped:
            notes.append("the map of weights was inferred from their present values")
    infinities = tuple(dict.fromkeys((*infinities_of(sides, call), *infinities_tested(graphs))))
    return Proof(
        left,
        right,
        conventions=True,
        weights=mapped or (),
        facts=tuple(facts),
        infinities=infinities,
        notes=tuple(notes),
    )


def _witnessed(verdict: Verdict, problem: Problem) -> Verdict:
    """The verdict, after both models have been run on the example."""
    witness = Witness(problem)
    testimony = witness.testimony()
    if testimony.contradicts:
        return witness.refutation(testimony, verdict)
    if not verdict.proof:
        return verdict
    if testimony.failure and witness.is_invalid():
        reason = f"the example lies outside what a proof would cover, as {testimony.failure}"
        return Verdict("unknown", f"{reason}\nGive an example that both sides accept.")
    proof = dataclasses.replace(verdict.proof, notes=verdict.proof.notes + testimony.notes)
    assumptions = verdict.assumptions + testimony.notes
    return dataclasses.replace(verdict, proof=proof, assumptions=assumptions, warnings=testimony.warnings)


class _Search:
    def __init__(self, problem: Problem, book: Rulebook, deadline: Deadline, report: Callable[[str], None]) -> None:
        self.problem, self.book, self.deadline, self.report = problem, book, deadline, report
        self.claim = problem.claim
        self.refuter = Refuter(problem)
        self.sweep: Sweep | None = None
        self.obstacle = ""
        """Why no counterexample could be looked for."""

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
        if self.problem.is_random and (draws := match_draws(problem, deadline)):
            self.claim = dataclasses.replace(self.claim, draws=draws)
            self.sweep = Sweep(Checker(self.claim))
        matched = Problem.of(self.claim, problem.sides, problem.call, deadline) if self.claim.draws else problem
        sizes = matched.sampler.sizes(3)
        effort = matched.effort(sizes)
        pairing: Pairing = ByStructure(matched.left, matched.right)
        large = effort > _CHEAP or max((x.wire.depth for x in matched.results), default=0) > _DEEP
        if large and not self.book.examples and self._sweep(pairing, GLANCE, 0.4):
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
            if found := self._refute(points, seconds):
                return self._different(found)
            if self._with_plainer_inputs(pairing, tried):
                return self._equal()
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

    def _with_plainer_inputs(self, pairing: Pairing, effort: Effort) -> bool:
        """Try again, with no negative index and no infinity that the example lacks. The checker lists both."""
        problem, claim = self.problem, self.claim
        indices = problem.sampler.index_bounds(problem.sampler.sizes(3)).keys() - {fact.wire for fact in claim.facts}
        plain = (Fact(w, "nonnegative") for w in problem.left.inputs if w in indices)
        facts = (*claim.facts, *(fact for fact in plain if not is_broken(fact, problem.sides[0], problem.call)))
        infinities = infinities_of(problem.sides, problem.call) if claim.infinities else ()
        if (facts, infinities) != (claim.facts, claim.infinities):
            sweep = Sweep(Checker(dataclasses.replace(claim, facts=facts, infinities=infinities)))
            with contextlib.suppress(OutOfTime):
                if sweep.run(pairing, effort, self.deadline.share(0.3)):
                    self.sweep = sweep
                    return True
        return False

    def _with_rules(self, run: Run | None, effort: Effort) -> bool:
        """With no rules of the user's, the e-graph waits until the normal form has had a thorough try."""
        if not self.book.examples and effort is not THOROUGH:
            return False
        with contextlib.suppress(OutOfTime):
            self.report("rewriting both sides")
            for found in saturated(self.claim, self.book, self.deadline.share(0.2)):
                with contextlib.suppress(OutOfTime):
                    if self._go_on(*found, run, effort, self.deadline.share(0.15)):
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
        if self.problem.is_random:
            return None if self.claim.draws else refute_random(self.problem, self.deadline, 1)
        if found := self.refuter.at(point, run, self.deadline):
            return found
        return self.refuter.search(16, self.deadline, 0.1, thorough=False)

    def _refute(self, points: int, seconds: float) -> Counterexample | None:
        if self.obstacle:
            return None
        self.report("looking for a counterexample")
        if self.problem.is_random:
            with contextlib.suppress(OutOfTime):
                return refute_random(self.problem, self.deadline.share(0.3), points // 16)
            return None
        return self.refuter.search(points, self.deadline, min(self.deadline.left * 0.4, seconds), thorough=True)

    def _equal(self) -> Verdict:
        assert self.sweep
        checker = self.sweep.checker
        proof = checker.proof.with_steps(checker.explain(checker.goals))
        count = len(proof.steps)
        how = {0: "the two hypergraphs are the same", 1: "proved in 1 step"}.get(count, f"proved in {count} steps")
        sense = "in distribution, " if self.problem.is_random else ""
        assumptions = resting_on(proof, check(proof) if proof.axioms else checker.assumptions(proof.steps))
        return Verdict("equal", f"{sense}for all inputs and weights; {how}", proof, assumptions=assumptions)

    def _different(self, example: Counterexample) -> Verdict:
        how = "in distribution" if example.statistic else "on the counterexample"
        facts = (*map(in_words, self.claim.facts), *self.claim.notes)
        return Verdict("different", f"the two sides differ {how}", counterexample=example, assumptions=facts)

    def _unknown(self, reason: str) -> Verdict:
        lines, suspect, refuter = [reason, *(f"Note that {note}." for note in self.claim.notes)], None, self.refuter
        if self.obstacle:
            lines.append(f"No counterexample was looked for, as {self.obstacle}.")
        elif refuter.tried:
            lines.append(f"{refuter.tried} points were tried, and both sides were defined at {refuter.defined}.")
        if refuter.unconfirmed:
            lines.append(f"An apparent difference did not count: {refuter.unconfirmed}.")
        graphs: Sequence[Hypergraph] = (self.problem.left, self.problem.right)
        if calls := sorted({name for graph in graphs for name in graph.opaque}):
            lines.append(f"Nothing is known of {', '.join(calls)}; rules= can state an axiom.")
        if self.sweep and not self.sweep.done:
            if self.sweep.gave_up:
                lines.append(f"One attempt stopped because {self.sweep.gave_up}.")
            lines += self.sweep.smallest_left()
            suspect = describe((self.sweep.left, self.sweep.right), self.sweep.suspects())
        return Verdict("unknown", "\n".join(lines), suspect=suspect)
