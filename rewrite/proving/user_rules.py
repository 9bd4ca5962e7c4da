"""The user's own equations: proved or taken as axioms, then used from left to right."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hypergraph import build, ops
from hypergraph.deadline import Deadline
from hypergraph.errors import AxisError, RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.ops import Type
from hypergraph.wire import Array, Wire, replace, walk
from rewrite.capturing import capture
from rewrite.proving.verdict import Verdict
from rules import conventions
from rules.checker import Checker, instantiate
from rules.equations import Equation, commutes
from rules.proof import Axiom, Instance, Lemma, Proof, ProofError, Step

Prover = Callable[[Hypergraph, Hypergraph], Verdict]


class Rule:
    """An equation for `prove(rules=...)`: a function that returns its two sides.

    `sides` is an `Equation` over hypergraph arrays, or a function of torch tensors, for which `examples` are
    example inputs. It is used at whatever shapes it is met. An `axiom` is taken on trust, and the verdict
    lists it; any other rule is proved first.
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
            both = Hypergraph(tuple(x.wire for x in variables), tuple(self.sides.sides(*variables)))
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
    """Checks rules when it is made, and then rewrites graphs with them."""

    def __init__(self, rules: Sequence[Rule | Equation], prover: Prover) -> None:
        self.rules = [rule if isinstance(rule, Rule) else Rule(rule) for rule in rules]
        self._prover = prover
        self._instances: dict[tuple[Rule, tuple[Type, ...]], Axiom | Proof | None] = {}
        self._patterns: dict[Rule, Hypergraph] = {}
        for rule in self.rules:
            example = rule.example()
            verdict = prover(example.left, example.right)
            if verdict.status == "different":
                raise RewriteError(f"the rule {rule.name!r} is false.\n{verdict}")
            if verdict.status == "unknown" and not rule.axiom:
                raise RewriteError(
                    f"the rule {rule.name!r} could not be proved. If you vouch for it, pass it as "
                    f"Rule(..., axiom=True), and the verdict will list it.\n{verdict}"
                )
            pattern = self._patterns[rule] = conventions.read(example.left)[0]
            if not pattern.outputs[0].wire.operands or not set(pattern.inputs) <= set(walk([pattern.outputs[0].wire])):
                raise RewriteError(f"the left side of the rule {rule.name!r} must be an operation on all its variables")

    def apply(self, claim: Proof, sides: Sequence[int], deadline: Deadline) -> tuple[Checker, list[Hypergraph]] | None:
        """The graphs with some sides rewritten, and a checker that has accepted that. None if no rule applies."""
        checker = Checker(claim)
        graphs = [checker.left, checker.right]
        steps: list[Step] = []
        for side in sides:
            image: dict[Wire, Wire] = {}
            for wire in graphs[side].wires:
                deadline.check()
                image[wire] = wire.with_inputs(image[w] for w in wire.inputs) if wire.operands else wire
                for rule in self.rules:
                    if found := self._rewrite(rule, image[wire], checker):
                        image[wire], steps = found[0], steps + found[1]
            results = [Array(image[x.wire], x.index, x.shape) for x in graphs[side].results]
            origins = {image[w]: origin for w, origin in graphs[side].origins.items() if w in image}
            graphs[side] = dataclasses.replace(graphs[side].with_results(results), origins=origins, effects=())
        return (checker, graphs) if steps else None

    def _rewrite(self, rule: Rule, wire: Wire, checker: Checker) -> tuple[Wire, list[Step]] | None:
        pattern = self._patterns[rule]
        root = pattern.outputs[0].wire
        for bound in itertools.islice(_matches(root.array, wire.array, {}), 8):
            operands = [build.materialise(bound[variable]) for variable in pattern.inputs]
            basis = self._instance(rule, tuple(w.type for w in operands))
            if basis is None:
                continue
            try:
                (left, right), steps = self._steps(rule, basis, operands, checker)
                if not checker.same(left, wire):
                    steps.append(Lemma("Yoneda sliding", wire, left, frozenset(x.wire for x in bound.values())))
                for step in steps:
                    checker.accept(step)
            except ProofError:
                continue
            return right, steps
        return None

    def _instance(self, rule: Rule, types: tuple[Type, ...]) -> Axiom | Proof | None:
        if (rule, types) not in self._instances:
            try:
                sides = rule.at(types)
            except RewriteError:  # A loose match may offer shapes that the rule's own operators refuse.
                self._instances[rule, types] = None
            else:
                self._instances[rule, types] = sides if rule.axiom else self._prover(sides.left, sides.right).proof
        return self._instances[rule, types]

    def _steps(
        self, rule: Rule, basis: Axiom | Proof, operands: list[Wire], checker: Checker
    ) -> tuple[tuple[Wire, Wire], list[Step]]:
        """The two sides at these operands, and the steps that join them."""
        if isinstance(basis, Axiom):
            axioms = checker.proof.axioms + (basis,) * (basis not in checker.proof.axioms)
            checker.proof = dataclasses.replace(checker.proof, axioms=axioms)
            arrays = tuple(w.array for w in operands)
            return instantiate(basis, arrays)[0], [Instance(f"the axiom {rule.name}", axioms.index(basis), arrays)]
        own = Checker(basis)
        lemmas = [step for step in basis.steps if isinstance(step, Lemma)]
        roots = [*own.goals[0], *(w for step in lemmas for w in (step.left, step.right, *step.cuts))]
        image = replace(roots, dict(zip(own.left.inputs, operands, strict=True)))
        steps: list[Step] = []
        for step in lemmas:
            cuts = frozenset([*operands, *(image[w] for w in step.cuts)])
            steps.append(
                dataclasses.replace(step, law=rule.name, left=image[step.left], right=image[step.right], cuts=cuts)
            )
        return (image[own.goals[0][0]], image[own.goals[0][1]]), steps


def _matches(pattern: Array, x: Array, bound: dict[Wire, Array]) -> Iterator[dict[Wire, Array]]:
    """Values for the variables that give a pattern the same operators as `x`. The checker settles the rest."""
    wanted, wire = pattern.wire, x.wire
    if isinstance(wanted.op, ops.Input):
        used = x
        for k in reversed(range(x.rank)):
            used = used if x.uses(k) else used.select(k, 0)
        choices = [x] if pattern.is_whole else []
        for value in dict.fromkeys([*choices, wire.array, used]) if wanted not in bound else [bound[wanted]]:
            yield from [{**bound, wanted: value}] * (value.wire is wire)
    elif not wanted.operands:
        yield from [bound] * (wanted.op.label == wire.op.label)
    elif wanted.op.label == wire.op.label and len(wanted.operands) == len(wire.operands):
        pointwise = pattern.is_whole and all(y.rank == wire.degree for y in wire.operands) and wire.op.broadcasts
        operands = [x.over(y) for y in wire.operands] if pointwise else list(wire.operands)
        for order in [operands, operands[::-1]] if commutes(wire) else [operands]:
            found = [bound]
            for part, y in zip(wanted.operands, order, strict=True):
                found = [more for known in found for more in _matches(part, y, known)][:32]
            yield from found
