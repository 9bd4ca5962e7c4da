"""The steps of a proof, each with its two sides as formulas and as drawings, and what differs between them."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import hypergraph
from hypergraph import Hypergraph, ops
from hypergraph.drawing.axes import with_axes_of
from hypergraph.graph import Origin
from hypergraph.wire import Wire, children, walk
from rules.calculation import Entry, entries
from rules.proof import Induction, Lemma, Proof

_MOST_DRAWN = 40
_MOST_SHOWN = 200
_MOST_EDGES = 24

Text = list[tuple[str, bool]]
"""The pieces of a line, each with whether it changes in the step."""


@dataclass(frozen=True)
class Shown:
    number: int
    heading: str
    lines: list[Text]
    again: list[int]
    pictures: list[str]


@dataclass(frozen=True)
class Stage:
    """Steps in a row by one law."""

    law: str
    steps: list[Shown]

    @property
    def count(self) -> int:
        return sum(1 + len(step.again) for step in self.steps)


def stages(proof: Proof) -> tuple[list[Stage], int]:
    """The stages, and how many steps they leave out. The first step of each stage is the first to be drawn."""
    found = entries(proof)
    proof = dataclasses.replace(proof, left=with_axes_of(proof.left, proof.left))
    groups = [list(g) for _, g in itertools.groupby(found[:_MOST_SHOWN], lambda e: proof.steps[e.number - 1].law)]
    turns = sorted((turn, entry.number) for group in groups for turn, entry in enumerate(group))
    drawn = {number for _, number in turns[:_MOST_DRAWN]}
    shown = [[_shown(proof, entry, entry.number in drawn) for entry in group] for group in groups]
    left_out = sum(1 + len(entry.again) for entry in found[_MOST_SHOWN:])
    return [Stage(proof.steps[steps[0].number - 1].law, steps) for steps in shown], left_out


def _shown(proof: Proof, entry: Entry, with_pictures: bool) -> Shown:
    step, (heading, *lines) = proof.steps[entry.number - 1], entry.lines
    texts = _compared(*lines) if isinstance(step, Lemma) else [[(line, False)] for line in lines]
    pictures = list(_pictures(proof, step, entry)) if with_pictures and isinstance(step, Lemma | Induction) else []
    return Shown(entry.number, heading, texts, entry.again, pictures)


def _compared(before: str, after: str) -> list[Text]:
    start = before.index(" = ") + 3
    words = [re.findall(r"[\w.]+(?:\[[^][]*\])?|.", line[start:]) for line in (before, after)]
    texts: list[Text] = [[(line[:start], False)] for line in (before, after)]
    for kind, a, b, c, d in difflib.SequenceMatcher(None, *words, autojunk=False).get_opcodes():
        texts[0].append(("".join(words[0][a:b]), kind != "equal"))
        texts[1].append(("".join(words[1][c:d]), kind != "equal"))
    return [[piece for piece in text if piece[0]] for text in texts]


def _pictures(proof: Proof, step: Lemma | Induction, entry: Entry) -> Iterator[str]:
    if isinstance(step, Lemma):
        ends = [[step.left], [step.right]]
    else:
        claims = {step.scan.sibling(port): claim for port, claim in enumerate(step.claims) if claim}
        ends = [list(claims.values()), list(claims)]
    cuts = step.cuts - {*ends[0], *ends[1]}
    graphs = [_part(proof, roots, cuts.__contains__, entry) for roots in ends]
    inner = [
        set(walk(roots, set(g.inputs).__contains__)) - set(g.inputs) for g, roots in zip(graphs, ends, strict=True)
    ]
    for graph, own, other in zip(graphs, inner, reversed(inner), strict=True):
        changed = {wire for wire in own - other if wire.operands}
        if isinstance(step, Induction) and step.scan.sibling(0) in {w.sibling(0) for w in changed}:
            changed = {wire for wire in changed if isinstance(wire.op, ops.Scan) and wire.op == step.scan.op}
        yield hypergraph.draw(graph, flat=True, marked=changed, width=760)


def _part(proof: Proof, roots: Sequence[Wire], is_cut: Callable[[Wire], bool], entry: Entry) -> Hypergraph:
    """The edges nearest to the roots, as far as the cuts. What they read stands as inputs, under its name."""
    edges, frontier = set[Wire](), list(roots)
    while frontier and len(edges) < _MOST_EDGES:
        wire = frontier.pop(0)
        if wire.operands and not is_cut(wire) and wire not in edges:
            edges.add(wire)
            frontier += children(wire)
    read = dict.fromkeys(w for wire in walk(roots) if wire in edges for w in children(wire) if w not in edges)
    inputs = tuple(
        w for w in (*read, *(r for r in roots if r not in edges)) if w.operands or isinstance(w.op, ops.Input)
    )
    names = {wire: Origin(entry.names.get(wire) or wire.op.label) for wire in inputs}
    origins = {**proof.right.origins, **proof.left.origins, **names}
    return Hypergraph(inputs, tuple(root.array for root in roots), origins=origins, meta=proof.left.meta)
