"""The user's own equations: proved or taken as axioms, and then laws of the e-graph like any other."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hypergraph import build
from hypergraph.deadline import Deadline
from hypergraph.errors import AxisError, RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.ops import Type
from hypergraph.wire import Array, Wire, replace, walk
from rewrite.capturing import capture
from rewrite.proving.pairing import ByStructure
from rewrite.proving.sweep import THOROUGH, Sweep
from rewrite.proving.verdict import Verdict
from rules import conventions, declare
from rules.checker import Checker, instantiate
from rules.declare import Derived, Found, Match
from rules.equations import Equation, pattern_of
from rules.proof import Axiom, Instance, Lemma, Proof, ProofError, Step

_MOST_READINGS = 16
"""How many ways to read a match's operands as the variables of a rule are tried."""

Prover = Callable[[Hypergraph, Hypergraph], Verdict]


class Rule:
    """An equation for `rules=`: a function that returns its two sides.

    `sides` is an `Equation` over hypergraph arrays, or a function of torch tensors, for which `examples` are
    example inputs. It is used at whatever shapes it is met. An `axiom` is taken on trust, and the verdict
    or the form lists it; any other rule is proved first.
    """

    def __init__(self, sides: Equation | Callable[..., Any], *examples: Tensor, axiom: bool = False) -> None:
        self.sides, self.examples, self.axiom = sides, examples, axiom
        self.name = sides.name if isinstance(sides, Equation) else getattr(sides, "__name__", "rule").replace("_", " ")
        if not isinstance(sides, Equation) and not (callable(sides) and examples):
            raise RewriteError(
                f"{sides!r} is not a rule. Declare it with @equation, or give a function of tensors its "
                "example inputs: Rule(function, x, y)"
            )

    def at(self, types: Sequence[Type]) -> Axiom:
        """The two sides as graphs that take these types."""
        if isinstance(self.sides, Equation):
            variables = [build.argument(k, *t) for k, t in enumerate(types)]
            both = Hypergraph(tuple(x.wire for x in variables), tuple(self.sides.sides(*variables)[:2]))
        else:
            if any(not isinstance(n, int) for t in types for n in t.shape):
                raise RewriteError("a rule over torch tensors needs sizes that are numbers")
            blanks = (
                torch.empty([n for n in t.shape if isinstance(n, int)], dtype=getattr(torch, t.dtype), device=x.device)
                for t, x in zip(types, self.examples, strict=True)
            )
            both = capture(self.sides, tuple(blanks))
        if len(both.outputs) != 2 or both.outputs[0].type != both.outputs[1].type or both.weights or both.updates:
            raise RewriteError(f"the rule {self.name!r} must return two arrays of one type, made from its arguments")
        left, right = (Hypergraph(both.inputs, (x,), origins=both.origins) for x in both.outputs)
        return Axiom(self.name, left, right)

    def example(self) -> Axiom:
        if self.examples or not isinstance(self.sides, Equation):
            return self.at([Type(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for x in self.examples])
        for rank in (2, 1, 3):
            try:
                return self.at([Type((3,) * rank, "float32")] * self.sides.arity)
            except AxisError:
                continue
        raise RewriteError(f"the rule {self.name!r} needs example inputs to tell its shapes: Rule(equation, x, y)")


class Rulebook:
    """Checks some rules when it is made. A false one is refused, and so is one that is neither proved nor an axiom."""

    def __init__(self, rules: Sequence[Rule | Equation], prover: Prover) -> None:
        if not isinstance(rules, Sequence) or isinstance(rules, str):
            raise RewriteError(f"rules= takes a list of rules, not a {type(rules).__name__}")
        self.prover = prover
        self.examples: dict[Rule, Axiom] = {}
        for given in rules:
            rule = given if isinstance(given, Rule) else Rule(given)
            example = self.examples[rule] = rule.example()
            verdict = prover(example.left, example.right)
            if verdict.status == "different":
                raise RewriteError(f"the rule {rule.name!r} is false.\n{verdict}")
            if verdict.status == "unknown" and not rule.axiom:
                raise RewriteError(
                    f"the rule {rule.name!r} could not be proved. If you vouch for it, pass it as "
                    f"Rule(..., axiom=True), and the result will list it.\n{verdict}"
                )
            if not _is_pattern(example.left):
                raise RewriteError(f"the left side of the rule {rule.name!r} must be an operation on all its variables")

    @property
    def key(self) -> tuple[object, ...]:
        """What tells these rules from others in a cache."""
        return tuple((rule.name, rule.axiom, e.left.digest, e.right.digest) for rule, e in self.examples.items())


class UserLaws:
    """A rulebook as laws for one search. Each use is given to `checker` as it is made, which collects the axioms.

    A proof uses a rule in both directions. A form uses it from left to right, as the right side may be undefined
    where the left is not.
    """

    def __init__(self, book: Rulebook, checker: Checker, deadline: Deadline) -> None:
        self._book, self.checker, self._deadline = book, checker, deadline
        self._for_verdict = checker.proof.conventions
        self._basis = functools.cache(self._basis_at)
        self.forward = [self._law(rule, 0) for rule in book.examples]
        reversible = [rule for rule, example in book.examples.items() if _is_pattern(example.right)]
        self.backward = [self._law(rule, 1) for rule in reversible] if self._for_verdict else []

    def _law(self, rule: Rule, side: int) -> declare.Rule:
        example = self._book.examples[rule]
        source = (example.left, example.right)[side]
        source = conventions.read(source)[0] if self._for_verdict else source
        (root,) = source.outputs
        clears = len(source.opaque) > len((example.right, example.left)[side].opaque)

        def rewrite(match: Match) -> Iterator[Derived]:
            assert match.found is not None
            choices: dict[Wire, list[Array]] = {}
            for variable, readings in _readings(root, match.found, match.root.array):
                choices.setdefault(variable, readings)
            for arrays in itertools.islice(itertools.product(*map(choices.__getitem__, source.inputs)), _MOST_READINGS):
                if derived := self._derived(rule, side, match.root, arrays):
                    yield derived
                    return

        return declare.Rule(rule.name, "your rule", rule.name, pattern_of(root.wire), rewrite, terminates=clears)

    def _derived(self, rule: Rule, side: int, matched: Wire, arrays: Sequence[Array]) -> Derived | None:
        """The other side at these values of the variables, if the checker finds the matched wire to be this side."""
        operands = [build.materialise(x) for x in arrays]
        basis = self._basis(rule, tuple(w.type for w in operands))
        if basis is None:
            return None
        before = self.checker.proof
        try:
            sides, steps = self._steps(rule, basis, operands)
            if sides[side] is not matched:
                steps.append(Lemma("Yoneda sliding", matched, sides[side], frozenset(x.wire for x in arrays)))
            # The match is checked first, so that a reading which does not fit leaves no axiom behind.
            for step in sorted(steps, key=lambda step: isinstance(step, Instance)):
                self.checker.accept(step)
        except ProofError:
            self.checker.proof = before
            return None
        return Derived(sides[1 - side], tuple(steps))

    def _basis_at(self, rule: Rule, types: tuple[Type, ...]) -> Axiom | Proof | None:
        """Why the rule holds at these types, or None if that cannot be said."""
        try:
            sides = rule.at(types)
        except RewriteError:  # A loose match may offer shapes that the rule's own operators refuse.
            return None
        if rule.axiom:
            return sides
        if self._for_verdict:
            return self._book.prover(sides.left, sides.right).proof
        try:
            sweep = Sweep(Checker(Proof(sides.left, sides.right)))
        except ProofError:  # The sides make different custom calls, which only an axiom can trade.
            return None
        if not sweep.run(ByStructure(sweep.left, sweep.right), THOROUGH, self._deadline):
            return None
        return dataclasses.replace(sweep.checker.proof, steps=sweep.checker.explain(sweep.checker.goals))

    def _steps(self, rule: Rule, basis: Axiom | Proof, operands: list[Wire]) -> tuple[tuple[Wire, Wire], list[Step]]:
        """The two sides at these operands, and the steps that join them."""
        if isinstance(basis, Axiom):
            axioms = self.checker.proof.axioms
            axioms = axioms if basis in axioms else (*axioms, basis)
            self.checker.proof = dataclasses.replace(self.checker.proof, axioms=axioms)
            arrays = tuple(w.array for w in operands)
            (sides,) = instantiate(basis, arrays, self._for_verdict)
            return sides, [Instance(f"the axiom {rule.name}", axioms.index(basis), arrays)]
        own = Checker(basis)
        (goal,) = own.goals
        lemmas = [step for step in basis.steps if isinstance(step, Lemma)]
        roots = [*goal, *(w for step in lemmas for w in (step.left, step.right, *step.cuts))]
        image = replace(roots, dict(zip(own.left.inputs, operands, strict=True)))
        steps: list[Step] = []
        for step in lemmas:
            cuts = frozenset([*operands, *(image[w] for w in step.cuts)])
            left, right = image[step.left], image[step.right]
            steps.append(dataclasses.replace(step, law=rule.name, left=left, right=right, cuts=cuts))
        return (image[goal[0]], image[goal[1]]), steps


def _is_pattern(side: Hypergraph) -> bool:
    root = side.outputs[0].wire
    return bool(root.operands) and set(side.inputs) <= set(walk([root]))


def _readings(part: Array, found: Found, x: Array) -> Iterator[tuple[Wire, list[Array]]]:
    """For each variable under a part of a side, the arrays that it may stand for. The checker settles which."""
    wire = x.wire
    if not part.wire.operands:
        varying = x
        for k in reversed(range(x.rank)):
            varying = varying if x.uses(k) else varying.select(k, 0)
        readings = [x, wire.array, varying] if part.is_whole else [wire.array, varying, x]
        yield part.wire, list(dict.fromkeys(readings))
        return
    operands = [x.over(y) for y in wire.operands] if part.is_whole and wire.is_pointwise else wire.operands
    for inner, slot, below in zip(part.wire.operands, found.slots, found.operands, strict=False):
        yield from _readings(inner, below, operands[slot])
