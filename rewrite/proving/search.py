"""`prove`: the order in which a proof and a counterexample are looked for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from hypergraph.deadline import Deadline, OutOfTime, require_timeout
from hypergraph.differentiating import NotDifferentiable
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.printing import formula
from rewrite.capturing import LOCK
from rewrite.lifting import Unreadable
from rewrite.proving import interfaces, results
from rewrite.proving.advice import about_the_interface, about_the_search
from rewrite.proving.backward import about_gradients, with_gradients
from rewrite.proving.checking import resting_on
from rewrite.proving.constants import matching_constants
from rewrite.proving.distributions import refute_random
from rewrite.proving.draws import match_draws
from rewrite.proving.facts import facts_of, infinities_of, infinities_tested, is_broken
from rewrite.proving.folds import without_folds
from rewrite.proving.kernels import left_open, with_breaches
from rewrite.proving.locating import describe
from rewrite.proving.padding import has_padded_rows, padding_fills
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
from rules.checker import Checker, check, in_words, on_shared_weights
from rules.conventions import leaf_name
from rules.equations import Equation
from rules.masks import NO_EMPTY_ROW
from rules.proof import Fact, Proof

_MOST_SIGNS = 6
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
    writes: bool = True,
    timeout: float = 60,
    progress: Callable[[str], None] | None = None,
) -> Verdict:
    """Prove two models equal for all inputs and weights, or show where they differ, or say "unknown".

    `weights` turns the left state_dict into the right one. `assume` lists signs, as in "scale >= 0".
    `rules` are the user's own equations. `backward` compares the gradients of all float inputs and parameters too.
    `writes=False` compares the results alone, and not what the models store. `timeout` is in seconds, and starts
    after capture.
    """
    require_timeout(timeout)
    if weights is not None and not callable(weights):
        raise RewriteError("weights= must be a function from the left side's state_dict to the right side's")
    report = progress or (lambda _: None)
    decide = functools.partial(_verdict, weights=weights, assume=assume, rules=rules, report=report)
    with LOCK:
        call, deadline = Call(args, kwargs, dynamic_shapes, writes), Deadline(timeout)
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
    mapped, notes = traced(weights, *sides) if weights else (None, [])
    deadline = Deadline(timeout)
    book = rulebook(rules, deadline)
    claim = _claim(sides, call, mapped, assume, deadline)
    claim = dataclasses.replace(claim, notes=(*claim.notes, *notes, *about_gradients(sides)))

    def decide(claim: Proof) -> tuple[Verdict, Witness]:
        with deadline.enforced():
            problem = Problem.of(claim, sides, call, deadline)
            if (verdict := left_open(problem, deadline)) is None:
                verdict = _Search(problem, book, deadline, report).run()
        report("running the example")
        witness = Witness(problem)
        return witness.heard(verdict), witness

    verdict, witness = decide(claim)
    if verdict.proof and NO_EMPTY_ROW in verdict.assumptions and witness.has_empty_row():
        verdict, witness = decide(dataclasses.replace(claim, empty_rows=True))
    if not verdict and weights is None:
        verdict = witness.at_present_weights(verdict)
    verdict = dataclasses.replace(
        verdict,
        weights={wire.op.label: formula(x) for wire, x in claim.weights},
        unmatched=unmatched(witness.problem.left, witness.problem.right),
    )
    return with_breaches(verdict, witness.problem), claim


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
    fills = padding_fills(graphs)
    claim = Proof(
        left,
        right,
        conventions=True,
        weights=mapped or (),
        facts=tuple(facts),
        infinities=infinities,
        empty_rows=has_padded_rows(graphs, fills),
        fills=fills,
        notes=tuple(notes),
    )
    return dataclasses.replace(claim, constants=matching_constants(on_shared_weights(claim), deadline.share(0.3)))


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
            return self._unknown("the time ran out before a proof or a counterexample was found")

    def _decide(self) -> Verdict:
        problem, deadline = self.problem, self.deadline
        if mismatch := interfaces.mismatch(problem, deadline):
            if isinstance(mismatch, Counterexample):
                return self._different(mismatch)
            return Verdict("unknown", mismatch, advice=about_the_interface(problem))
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
        turned: Pairing | None = None
        if ordinary:
            if found := self._first_look(*ordinary):
                return self._different(found)
            pairing = forward = ByValue(matched.left, ordinary[1])
            if effort <= _CHEAP:
                backward = ByValue(matched.right, ordinary[1])
                ours, theirs = backward.parts_in(matched.left), forward.parts_in(matched.right)
                turned = backward if ours else None
                if ours > 2 + theirs and self._turned(turned, GLANCE):
                    return self._equal()
        for tried, share, points, seconds in ((QUICK, 0.3, 100, 1), (THOROUGH, 0.4, 200, 8), (PATIENT, 0.8, 400, 20)):
            run = ordinary[1] if ordinary else None
            if self._with_folds(run, tried) or self._sweep(pairing, tried, share) or self._with_rules(run, tried):
                return self._equal()
            if self._turned(turned, tried):
                return self._equal()
            if found := self._refute(points, seconds):
                return self._different(found)
            if self._with_plainer_inputs(pairing, tried) or self._as_written(run, tried):
                return self._equal()
        return self._unknown("no proof and no counterexample was found")

    def _sweep(self, pairing: Pairing, effort: Effort, share: float) -> bool:
        assert self.sweep
        self.report("looking for a proof")
        with contextlib.suppress(OutOfTime):
            return self.sweep.run(pairing, effort, self.deadline.share(share))
        return False

    def _turned(self, pairing: Pairing | None, effort: Effort) -> bool:
        """Sweep over the left side instead, if it works on parts of the right side's arrays."""
        assert self.sweep
        if pairing:
            sweep = Sweep(self.sweep.checker, (self.sweep.right, self.sweep.left))
            with contextlib.suppress(OutOfTime):
                return sweep.run(pairing, effort, self.deadline.share(0.3))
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

    def _as_written(self, run: Run | None, effort: Effort) -> bool:
        """Try again with each constant as it is, as taking it for another may have hidden what it is made of."""
        claim = self.claim
        # Where positions alone empty a row, a fill that is not read row by row is left as the number that it is.
        keeps_fills = claim.empty_rows and has_padded_rows([claim.left, claim.right], claim.fills)
        if claim.constants or claim.fills or keeps_fills:
            plain = dataclasses.replace(claim, constants=(), fills=(), empty_rows=claim.empty_rows and not keeps_fills)
            with contextlib.suppress(OutOfTime):
                return self._go_on(Checker(plain), (), run, effort, self.deadline.share(0.2))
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
        if self.sweep and not self.sweep.done:
            if self.sweep.gave_up:
                lines.append(f"One attempt stopped because {self.sweep.gave_up}.")
            lines += self.sweep.smallest_left()
            suspect = describe((self.sweep.left, self.sweep.right), self.sweep.suspects())
        ran_out = self.deadline.passed or bool(self.sweep and self.sweep.gave_up)
        is_too_large = bool(self.obstacle) and not self.problem.blind
        advice = (*self._signs_that_prove_it(), *about_the_search(self.problem, ran_out, is_too_large))
        return Verdict("unknown", "\n".join(lines), suspect=suspect, advice=advice)

    def _signs_that_prove_it(self) -> Iterator[str]:
        """Advice that has been tried: to assume that what is positive in the example always is."""
        problem, known = self.problem, {fact.wire for fact in self.claim.facts}
        given = problem.sides[0].tensors(problem.call)
        signs = (Fact(w, "positive") for w, x in given.items() if x.is_floating_point() and not x.is_meta)
        facts = [
            fact for fact in signs if fact.wire not in known and not is_broken(fact, problem.sides[0], problem.call)
        ]
        if 0 < len(facts) <= _MOST_SIGNS:
            with contextlib.suppress(OutOfTime):
                checker = Checker(dataclasses.replace(self.claim, facts=(*self.claim.facts, *facts)))
                if Sweep(checker).run(ByStructure(checker.left, checker.right), QUICK, self.deadline.share(0.5, 2)):
                    yield f"assume={[f'{leaf_name(fact.wire)} > 0' for fact in facts]} gives a proof."
