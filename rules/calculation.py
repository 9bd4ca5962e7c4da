"""A proof, written out as a calculation."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hypergraph import ops
from hypergraph.index import product
from hypergraph.printing import formula, subscript
from hypergraph.wire import Wire, walk
from rules.proof import Induction, Lemma, Proof, Step


class Entry(NamedTuple):
    """A step in words, with the later steps that differ from it only in their names, as in repeated layers."""

    number: int
    lines: list[str]
    again: list[int]
    names: dict[Wire, str]
    """What the lines call the wires at which they stop."""


def entries(proof: Proof) -> list[Entry]:
    names = _Names(proof)
    found: dict[str, Entry] = {}
    for number, step in enumerate(proof.steps, 1):
        lines = list(_lines(proof, step, number, names))
        if not lines:
            continue
        pattern = re.sub(r"\d+", "", "".join(line.strip() for line in lines))
        if pattern in found:
            found[pattern].again.append(number)
        else:
            cuts = (wire for wire in getattr(step, "cuts", ()) if names.classes.get(wire) in names.names)
            found[pattern] = Entry(number, lines, [], {wire: names.names[names.classes[wire]] for wire in cuts})
    return list(found.values())


def calculation(proof: Proof, most: int | None = None) -> str:
    """Each step with its law. Steps that differ only in their names are shown once."""
    shown = entries(proof)
    text: list[str] = []
    for number, lines, again, _ in shown[:most]:
        listed = ", ".join(map(str, again)) if len(again) <= 4 else f"{again[0]}, {again[1]}, … {again[-1]}"
        text += [f"{number:>2}. {lines[0]}", *(f"    {line}" for line in lines[1:])]
        if again:
            text.append(f"    and likewise in {'steps' if len(again) > 1 else 'step'} {listed}")
    if hidden := sum(1 + len(entry.again) for entry in shown[len(shown) if most is None else most :]):
        text.append(f"    and {hidden} more steps: print the proof to see them")
    if not text:
        return "The two sides are the same " + (
            "formula, with its arrays laid out otherwise." if proof.steps else "graph."
        )
    return "\n".join([*text, "The rest is the same on both sides."])


def _lines(proof: Proof, step: Step, number: int, names: _Names) -> Iterator[str]:
    if isinstance(step, Lemma):
        namer = names.namer(step.cuts - {step.left, step.right})
        head = f"t{number}{subscript(step.left.shape)}"
        left, right = formula(step.left.array, namer), formula(step.right.array, namer)
        # A formula shows no copies, casts or order of axes, nor how much of an array is computed.
        saving = _saving(step) if left == right else None
        is_shown = left != right or saving is not None
        names.join(f"t{number}" if is_shown else None, step.left, step.right)
        if is_shown:
            yield f"by {step.law}" + _place(proof, step.left, step.right)
            yield f"{head} = {left}" + (f", {saving}" if saving else "")
        if left != right:
            yield f"{' ' * len(head)} = {right}"
    elif isinstance(step, Induction):
        namer = names.namer(step.cuts)
        yield f"by {step.law}, with induction on {step.reached}"
        for slot, invariant in enumerate(step.invariants):
            if invariant:
                yield f"carry{slot}{subscript(invariant.shape)} = {formula(invariant, namer)}"
        for port, claim in enumerate(step.claims):
            if claim:
                yield f"so t{number}.{port}{subscript(claim.shape)} = {formula(claim.array, namer)}"
                names.join(f"t{number}.{port}", claim, step.scan.sibling(port))
    else:
        axiom = proof.axioms[step.axiom] if 0 <= step.axiom < len(proof.axioms) else None
        yield f"by {step.law}"
        for a, b in zip(axiom.left.outputs, axiom.right.outputs, strict=False) if axiom else ():
            yield f"{formula(a)} = {formula(b)}"
        namer = names.namer(frozenset(x.wire for x in step.operands))
        yield "at " + ", ".join(f"x{k} := {formula(x, namer)}" for k, x in enumerate(step.operands))


def _saving(step: Lemma) -> str | None:
    """Which array has shrunk in a step, if one has."""
    old, new = (set(walk([side], step.cuts.__contains__)) for side in (step.left, step.right))
    for gone, made in itertools.product(*(sorted(side, key=lambda w: w.digest) for side in (old - new, new - old))):
        if gone.op == made.op and gone.operands and product(gone.shape) != product(made.shape):
            return f"computed for {list(made.shape)} and no longer for all of {list(gone.shape)}"
    return None


def _place(proof: Proof, *wires: Wire) -> str:
    origins = (graph.origins.get(wire) for graph in (proof.left, proof.right) for wire in wires)
    return next((f", in {origin.module}" for origin in origins if origin and origin.module), "")


class _Names:
    """One name for all the wires that earlier steps and congruence have shown equal."""

    def __init__(self, proof: Proof) -> None:
        self.origins = {**proof.right.origins, **proof.left.origins}
        self.classes: dict[Wire, Wire] = {}
        self.names: dict[Wire, str] = {}
        self.count = 0

    def join(self, name: str | None, first: Wire, second: Wire) -> None:
        chief = self.chief(first)
        name = name or self.names.get(chief) or self.names.get(self.chief(second))
        self.classes[second] = self.classes[self.chief(second)] = chief
        if name:
            self.names[chief] = name

    def chief(self, root: Wire) -> Wire:
        for wire in walk([root], self.classes.__contains__):
            if wire not in self.classes:
                alike = wire.with_inputs(self.classes[w] for w in wire.inputs) if wire.operands else wire
                self.classes[wire] = self.classes.get(alike, alike)
        return self.classes[root]

    def namer(self, cuts: frozenset[Wire]) -> Callable[[Wire], str | None]:
        def name(wire: Wire) -> str | None:
            if wire not in cuts or not wire.operands:
                return None
            chief = self.chief(wire)
            if chief not in self.names:
                self.count += 1
                label = self.origins[wire].label if wire in self.origins else wire.op.label
                plain = re.findall(r"[A-Za-z_]\w*", label.removeprefix("aten."))
                self.names[chief] = f"{plain[0] if plain and not isinstance(wire.op, ops.Opaque) else 'y'}_{self.count}"
            return self.names[chief]

        return name
