"""The checker: replays a proof with the normal form and congruence closure, and searches for nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction

from hypergraph import ops
from hypergraph.build import materialise, value_of
from hypergraph.dtypes import is_float
from hypergraph.errors import AxisError
from hypergraph.graph import Hypergraph, Origin, is_effect, is_random
from hypergraph.index import Ix, nonnegative
from hypergraph.wire import Array, Wire, walk
from rules import conventions, definedness, theorems
from rules.congruence import Congruence
from rules.constants import identified
from rules.coupling import require_independent
from rules.induction import obligations, require_values
from rules.masks import read_masks
from rules.normal.equality import difference
from rules.normal.normaliser import Normaliser
from rules.normal.terms import TooHard
from rules.proof import Axiom, Fact, Induction, Instance, Lemma, Proof, ProofError, Step
from rules.ranges import input_ranges
from rules.signs import ANY, FINITE, NAMED, POSITIVE, SignAnalysis, Signs
from rules.wellformed import require_well_formed

Pair = tuple[Wire, Wire]


def check(proof: Proof) -> tuple[str, ...]:
    """Raise `ProofError` unless the proof shows its two graphs equal. Returns what that rests on."""
    checker = Checker(proof)
    for number, step in enumerate(proof.steps, 1):
        try:
            checker.accept(step)
        except ProofError as error:
            raise ProofError(f"step {number} ({step.law}) fails: {error}") from None
    for number, (a, b) in enumerate(checker.goals):
        if not checker.same(a, b):
            raise ProofError(f"after its last step, the proof has not joined the two sides of result {number}")
    return checker.assumptions(proof.steps)


class Checker:
    """Accepts steps one at a time. They speak of the wires of `left` and `right`, the graphs as read."""

    def __init__(self, proof: Proof) -> None:
        self.proof = proof
        self._classes: Congruence[int] = Congruence()
        self._accepted: list[tuple[Step, list[Pair]]] = []
        self._exposed: dict[Step, list[Wire]] = {}
        """For each step of a verdict's proof, the operations that it may need to be defined."""
        self._valid: set[Wire] = set()
        self._notes: list[str] = []
        with _refusals():
            self._read()
        self._originals = originals = [self.left, self.right] if proof.conventions else [self.left]
        self.needed = set().union(*map(conventions.needed, originals))
        self._ranges = {w: n for graph in originals for w, n in conventions.index_ranges(graph).items()}
        self._domains = conventions.domains(self.needed)
        variances = [w for graph in originals for k, w in graph.weights.items() if k.endswith("running_var")]
        facts = dict.fromkeys(variances if proof.conventions else (), POSITIVE)
        facts |= {self._leaf(fact.wire): NAMED[fact.sign] for fact in proof.facts}
        for leaf, sign in proof.infinities:
            known = facts.get(self._leaf(leaf), FINITE)
            facts[self._leaf(leaf)] = known | {2 * sign} if sign in known & {1, -1} else known
        self.signs = SignAnalysis(facts)
        ranges, self._ignored = input_ranges(originals, self.signs)
        self._ranges |= ranges
        self._unmet = [*self._ranges, *self._domains]
        """These must join their classes before the first lemma, so that equal wires share what is known of them."""

    def same(self, a: Wire, b: Wire) -> bool:
        return self._classes.same(a, b)

    def accept(self, step: Step) -> None:
        """Verify a step and merge what it shows equal, or raise `ProofError` and change nothing."""
        with _refusals():
            if isinstance(step, Lemma):
                pairs, rests_on = [(step.left, step.right)], self._lemma(step)
            elif isinstance(step, Induction):
                pairs = [(step.scan.sibling(k), w) for k, w in enumerate(step.claims) if w is not None]
                rests_on = self._induction(step)
            else:
                pairs, rests_on = self._instance(step), []
        for a, b in pairs:
            require_values(a.free ^ b.free)
        self._accepted.append((step, rests_on))
        for a, b in pairs:
            self._classes.merge(a, b, len(self._accepted) - 1)

    def explain(self, pairs: Iterable[Pair]) -> tuple[Step, ...]:
        """The accepted steps that it takes to join these pairs."""
        used: set[int] = set()
        pending = list(pairs)
        while new := self._classes.explain(pending) - used:
            used |= new
            pending = [pair for k in new for pair in self._accepted[k][1]]
        return tuple(self._accepted[k][0] for k in sorted(used))

    def assumptions(self, steps: Iterable[Step]) -> tuple[str, ...]:
        """All that some accepted steps rest on, in words."""
        proof = self.proof
        operators = {type(w.op) for graph in self._originals for w in graph.wires}
        has_variances = any(name.endswith("running_var") for graph in self._originals for name in graph.weights)
        conditional = {
            "running variances are positive": has_variances and proof.conventions,
            "indices are valid": operators & {ops.Gather, ops.Scatter},
            "ties in top-k are broken alike": ops.TopK in operators,
            "equal in distribution, with draws matched one to one": any(map(is_random, self.left.wires)),
            "the right side's weights are made from the left's, by the map in the proof": proof.weights,
        }
        notes = [*proof.left.assumptions, *proof.right.assumptions, *self._notes]
        notes += [note for note, applies in conditional.items() if applies]
        notes += [theorems.STATEMENTS[s.theorem[0]] for s in steps if isinstance(s, Lemma) and s.theorem]
        notes += map(in_words, proof.facts)
        notes += [f"axiom: {axiom.name}" for axiom in proof.axioms]
        for number, (a, b) in enumerate(zip(proof.left.outputs, proof.right.outputs, strict=True)):
            if a.dtype != b.dtype:
                notes.append(f"output {number} is {a.dtype} on the left and {b.dtype} on the right")
        if proof.conventions:
            exposed = dict.fromkeys(wire for step in steps for wire in self._exposed.get(step, ()))
            notes += [*self._finite_leaves(exposed), *self._refused_labels(exposed), *self._defined_operations(exposed)]
        return tuple(dict.fromkeys([*notes, *proof.notes]))

    def _finite_leaves(self, wires: Iterable[Wire]) -> Iterator[str]:
        """What was taken as finite, although one of these wires compares something made of it with an infinity."""
        seen = (pair for wire in wires for pair in definedness.infinities_seen(wire, everywhere=True))
        leaves = dict.fromkeys(leaf for leaf, sign in seen if 2 * sign not in self.signs.of(leaf))
        names = [conventions.leaf_name(leaf) for leaf in leaves if isinstance(leaf.op, ops.Input)]
        if len(names) < len(leaves):
            names.append("each weight")
        yield from (f"{name} is finite, although a comparison with an infinity could see otherwise" for name in names)

    def _refused_labels(self, wires: Iterable[Wire]) -> Iterator[str]:
        """The labels that one of these wires tests for, and that no input holds since they are no valid indices."""
        for wire in wires:
            for x, other in (wire.operands, wire.operands[::-1]) if wire.op == ops.Map("eq") else ():
                label, size = value_of(other), self._ranges.get(x.wire)
                if not isinstance(x.wire.op, ops.Input) or not isinstance(label, Fraction) or size is None:
                    continue
                if label < 0 or nonnegative(int(label) - size):
                    name = conventions.leaf_name(x.wire)
                    yield f"{name} holds no label {label} to ignore, as a side takes it for an invalid index"

    def _defined_operations(self, wires: Iterable[Wire]) -> Iterator[str]:
        """One line for each place in the source, however many layers run it."""
        hazards = {wire: hazard for wire in wires if (hazard := definedness.hazard_of(wire, self.signs))}
        origins = {**self.right.origins, **self.left.origins}
        places: dict[tuple[str, str, str], list[Origin]] = {}
        for wire, hazard in hazards.items():
            alike = (w for w in (wire, *self._classes.members(wire)) if w in origins and w.op == wire.op)
            origin = next((origins[w] for w in alike), Origin(wire.op.label))
            places.setdefault((origin.label, origin.source, hazard), []).append(origin)
        for (_, _, hazard), found in places.items():
            others = len({origin.module for origin in found}) - 1
            yield f"{found[0].shareable} is defined: it never {hazard}" + (
                f", here or in {others} more modules" if others else ""
            )

    def _read(self) -> None:
        proof = self.proof
        self.left, self.right = proof.left, proof.right
        replacements = (x for _, x in (*proof.weights, *proof.draws, *proof.constants))
        self._validate([*self.left.results, *self.right.results, *replacements])
        if proof.axioms and not proof.conventions:
            self.left = vouched_for(self.left, proof.axioms)
        if proof.conventions:
            self.left, self.right, self._notes = as_read(proof)
        elif proof.weights or proof.draws or [w.op for w in self.left.effects] != [w.op for w in self.right.effects]:
            raise ProofError("a form must keep the weights, the draws and the impure calls of its original")
        elif proof.masks:
            self.left, self._notes = read_masks(self.left, exactly=True)
        if self.left.inputs != self.right.inputs:
            raise ProofError("the two graphs take different inputs")
        if [target for target, _ in self.left.updates] != [target for target, _ in self.right.updates]:
            raise ProofError("the two graphs write to different inputs or weights")
        if [x.type for x in self.left.results] != [x.type for x in self.right.results]:
            raise ProofError("the two graphs give results of different shapes or datatypes")
        pairs = zip(self.left.results, self.right.results, strict=True)
        self.goals = [(materialise(a), materialise(b)) for a, b in pairs]
        self.goals += [] if proof.conventions else zip(self.left.effects, self.right.effects, strict=True)

    def _leaf(self, wire: Wire) -> Wire:
        if not isinstance(wire.op, ops.Input | ops.Weight):
            raise ProofError("a fact must be about an input or a weight")
        return conventions.real(wire) if self.proof.conventions else wire

    def _validate(self, arrays: list[Array]) -> None:
        """Simplifying an index relies on every read being in range, so no wire is used before that is known."""
        require_well_formed(arrays, self._valid)

    def _normaliser(
        self, cuts: frozenset[Wire], signs: SignAnalysis, unroll: bool = False, defined: bool = False
    ) -> Normaliser:
        for wire in self._unmet:
            self._classes.find(wire)
        self._unmet = []
        members = self._classes.members

        def extent(wire: Wire) -> Ix | None:
            return next((self._ranges[w] for w in members(wire) if w in self._ranges), None)

        def ignored(wire: Wire) -> int | None:
            return next((self._ignored[w] for w in members(wire) if w in self._ignored), None)

        def fact(wire: Wire) -> Signs:
            users = (user for w in members(wire) for user in self._domains.get(w, ()))
            return ANY.intersection(*map(definedness.domain_of, users)) if defined else ANY

        return Normaliser(cuts, self._classes.find, signs, extent, fact, unroll, ignored=ignored)

    def _rests_on(self, step: Step, normaliser: Normaliser) -> list[Pair]:
        if self.proof.conventions:
            narrowed = (w for wire in normaliser.narrowed for w in self._classes.members(wire))
            users = sorted((user for w in narrowed for user in self._domains.get(w, ())), key=lambda w: w.digest)
            self._exposed.setdefault(step, []).extend([*definedness.exposed(normaliser.spelled, self.needed), *users])
        alike = ((w, used) for used in dict.fromkeys(normaliser.informed) for w in self._classes.members(used))
        pairs = [(w, used) for w, used in alike if w in self._ranges or w in self._domains]
        return pairs + [(alike[0], w) for alike in normaliser.leaves.values() for w in alike[1:]]

    def _lemma(self, step: Lemma) -> list[Pair]:
        sides = [step.left.array, step.right.array]
        if step.left.type != step.right.type or any(isinstance(x.wire.op, ops.Position) for x in sides):
            raise ProofError("its two sides have different types")
        self._validate(sides)
        if step.theorem is not None:
            if self.proof.conventions or not theorems.holds(step):
                raise ProofError(f"it is no use of the theorem {step.theorem[0]!r} in the proof of a form")
            return []
        normaliser = self._normaliser(step.cuts, self.signs, step.unroll, step.defined)
        normaliser.write_out = step.write_out
        left, right = (step.defined and self._is_needed(x.wire) for x in sides)
        if (rest := difference(normaliser, sides[0], sides[1], (left, right))) is not None:
            raise ProofError(f"the normal forms differ by {str(rest)[:300]}")
        return self._rests_on(step, normaliser)

    def _is_needed(self, wire: Wire) -> bool:
        return wire in self.needed or (wire.op == ops.Map("copy") and wire.inputs[0] in self.needed)

    def _induction(self, step: Induction) -> list[Pair]:
        stated = [x for x in step.invariants if x is not None] + [w.array for w in step.claims if w is not None]
        stated += [side.array for aid in step.aids for side in (aid.left, aid.right)]
        self._validate([step.scan.array, (step.beside or step.scan).array, *stated])
        duties = list(obligations(step))
        signs = self.signs.given(self.signs.carries(step.beside or step.scan))
        by_cuts = {cuts: self._normaliser(cuts, signs) for cuts in dict.fromkeys(d.cuts or step.cuts for d in duties)}
        for duty in duties:
            rest = difference(by_cuts[duty.cuts or step.cuts], duty.left, duty.right, context=duty.given)
            if rest is not None:
                raise ProofError(f"{duty.what} is off by {str(rest)[:300]}")
        return [pair for normaliser in by_cuts.values() for pair in self._rests_on(step, normaliser)]

    def _instance(self, step: Instance) -> list[Pair]:
        if not 0 <= step.axiom < len(self.proof.axioms):
            raise ProofError(f"there is no axiom number {step.axiom}")
        self._validate(list(step.operands))
        return instantiate(self.proof.axioms[step.axiom], step.operands, self.proof.conventions)


def in_words(fact: Fact) -> str:
    line = f"assumed: {conventions.leaf_name(fact.wire)} is {fact.sign}"
    is_index = fact.sign == "nonnegative" and not is_float(fact.wire.dtype)
    return f"{line}, so no index in it counts from the back, or is a label to ignore" if is_index else line


def instantiate(axiom: Axiom, operands: tuple[Array, ...], read: bool = True) -> list[Pair]:
    """The pairs of wires that an axiom makes equal, for these arrays as its inputs."""
    sides = [conventions.read(graph)[0] if read else vouched_for(graph, [axiom]) for graph in (axiom.left, axiom.right)]
    if any([w.type for w in graph.inputs] != [x.type for x in operands] for graph in sides):
        raise ProofError(f"the operands do not fit the axiom {axiom.name}")
    left, right = (_substituted(graph, dict(zip(graph.inputs, operands, strict=True))).results for graph in sides)
    if [x.type for x in left] != [x.type for x in right] or any(is_random(w) for g in sides for w in g.wires):
        raise ProofError(f"the axiom {axiom.name} is not an equation between deterministic arrays of one type")
    return [(materialise(a), materialise(b)) for a, b in zip(left, right, strict=True)]


def vouched_for(graph: Hypergraph, axioms: Sequence[Axiom]) -> Hypergraph:
    """The graph in which each custom call that an axiom speaks of is a function of its operands, and no effect."""
    named = {name for axiom in axioms for side in (axiom.left, axiom.right) for name in side.opaque}

    def pure(wire: Wire, operands: list[Array]) -> Array | None:
        if isinstance(op := wire.op, ops.Opaque) and op.is_effect and not op.is_random and op.name in named:
            return Wire(dataclasses.replace(op, serial=None), operands, 0, wire.port).array
        return None

    return graph.rebuild(pure) if any(w.op.is_effect and w.op.label in named for w in graph.wires) else graph


def _substituted(graph: Hypergraph, leaves: Mapping[Wire, Array]) -> Hypergraph:
    if any(leaf.type != x.type for leaf, x in leaves.items()):
        raise ProofError("an array does not have the type of the leaf that it replaces")
    return graph.rebuild(lambda wire, _: leaves.get(wire)) if leaves else graph


def on_shared_weights(proof: Proof) -> tuple[Hypergraph, Hypergraph]:
    """The two graphs, with the right one's weights made from the left one's."""
    return proof.left, _substituted(proof.right, dict(proof.weights))


def as_read(proof: Proof) -> tuple[Hypergraph, Hypergraph, list[str]]:
    """The graphs as a verdict reads them, the right one on the left one's weights and draws, and what that took.

    A draw that is not listed stands for the left's draw with the same serial, shape and law, if there is one.
    """
    for leaf, x in proof.weights:
        if not isinstance(leaf.op, ops.Weight) or any(
            is_effect(w) or isinstance(w.op, ops.Input) for w in walk([x.wire])
        ):
            raise ProofError("a weight may be replaced only by a function of weights")
    graphs, notes = identified(on_shared_weights(proof), proof.constants)
    (left, ours), (right, theirs) = (conventions.read(graph, proof.empty_rows, proof.fills) for graph in graphs)
    draws = {w: w.array for w in right.wires if isinstance(w.op, ops.Draw)} | dict(proof.draws)
    require_independent(list(draws.items()))
    return left, _substituted(right, dict(proof.draws)), notes + ours + theirs


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (TooHard, AxisError) as error:
        raise ProofError(str(error)) from None
    except RecursionError:
        raise ProofError("the expressions are nested too deeply") from None
