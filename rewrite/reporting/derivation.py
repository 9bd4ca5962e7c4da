"""The steps of a proof, each with its two sides as formulas and as drawings, and what differs between them."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import hypergraph
from hypergraph import Hypergraph, RewriteError, ops
from hypergraph.drawing.axes import with_axes_of
from hypergraph.drawing.subject import carry_name
from hypergraph.graph import Origin
from hypergraph.wire import Wire, children, walk
from rewrite.notebook import cell
from rules.calculation import Entry, entries
from rules.proof import Induction, Lemma, Proof

_MOST_DRAWN = 40
_MOST_SHOWN = 200
_MOST_EDGES = 24

Text = list[tuple[str, bool]]
"""The pieces of a line, each with whether it changes in the step."""


@dataclass(frozen=True, eq=False, repr=False)
class Shown:
    """A step of a proof, which shows itself in a notebook."""

    proof: Proof
    entry: Entry

    @property
    def law(self) -> str:
        return self.proof.steps[self.entry.number - 1].law

    @property
    def lines(self) -> list[Text]:
        lines = self.entry.lines[1:]
        is_lemma = isinstance(self.proof.steps[self.entry.number - 1], Lemma)
        return _compared(*lines) if is_lemma and len(lines) == 2 else [[(line, False)] for line in lines]

    @cached_property
    def pictures(self) -> list[str]:
        """The two sides as SVG, unless the step is a use of the user's own rule."""
        step = self.proof.steps[self.entry.number - 1]
        return list(_pictures(self.proof, step, self.entry)) if isinstance(step, Lemma | Induction) else []

    def _repr_html_(self) -> str:
        return cell(repr(self), list(zip(("this", "equals this"), self.pictures, strict=False)))

    def __repr__(self) -> str:
        return f"{self.entry.number}. " + "\n".join(self.entry.lines)


@dataclass(frozen=True)
class Stage:
    """Steps in a row by one law."""

    law: str
    steps: list[Shown]

    @property
    def count(self) -> int:
        return sum(1 + len(step.entry.again) for step in self.steps)


def steps(proof: Proof, law: str = "") -> list[Shown]:
    """The different steps of a proof, or those whose law has these words in its name."""
    if not isinstance(proof, Proof):
        raise RewriteError(f"steps takes the .proof of a form or of an equal verdict, not {proof!r:.60}")
    proof = dataclasses.replace(proof, left=with_axes_of(proof.left, proof.left))
    return [step for step in (Shown(proof, entry) for entry in entries(proof)) if law in step.law]


def stages(proof: Proof) -> tuple[list[Stage], set[Shown], int]:
    """The stages, the steps to draw, and how many are left out. The first of each stage is the first to be drawn."""
    found = steps(proof)
    groups = [Stage(law, list(group)) for law, group in itertools.groupby(found[:_MOST_SHOWN], lambda step: step.law)]
    turns = sorted((pair for stage in groups for pair in enumerate(stage.steps)), key=lambda pair: pair[0])
    return groups, {step for _, step in turns[:_MOST_DRAWN]}, Stage("", found[_MOST_SHOWN:]).count


def _compared(before: str, after: str) -> list[Text]:
    start = before.index(" = ") + 3
    words = [re.findall(r"[\w.]+(?:\[[^][]*\])?|.", line[start:]) for line in (before, after)]
    texts: list[Text] = [[(line[:start], False)] for line in (before, after)]
    for kind, a, b, c, d in difflib.SequenceMatcher(None, words[0], words[1], autojunk=False).get_opcodes():
        texts[0].append(("".join(words[0][a:b]), kind != "equal"))
        texts[1].append(("".join(words[1][c:d]), kind != "equal"))
    return [[piece for piece in text if piece[0]] for text in texts]


def _pictures(proof: Proof, step: Lemma | Induction, entry: Entry) -> Iterator[str]:
    names = dict(entry.names)
    if isinstance(step, Lemma):
        ends = [[step.left], [step.right]]
        stops = [step.cuts - {step.left, step.right}] * 2
    else:
        scan, results = step.scan.op, [step.scan.sibling(port) for port in range(step.scan.ports)]
        claims = {result: claim for result, claim in zip(results, step.claims, strict=False) if claim}
        ends = [list(claims.values()), list(claims)]
        # A claim may read the last value of another carry, as a sum reads the maximum.
        carried = results[: scan.carries] if isinstance(scan, ops.Scan) else []
        names |= {result: f"last {carry_name(result, result.port)}" for result in carried}
        stops = [step.cuts.difference(ends[0]).union(carried), step.cuts.difference(results)]
    graphs = [_part(proof, roots, cuts, names) for roots, cuts in zip(ends, stops, strict=True)]
    inner = [set(walk((x.wire for x in g.outputs), g.inputs.__contains__)) - set(g.inputs) for g in graphs]
    for graph, own, other in zip(graphs, inner, reversed(inner), strict=True):
        changed = {wire for wire in own - other if wire.operands and wire.op != ops.Map("copy")}
        # The frame of a loop is marked in the place of all that it holds.
        held = {
            w for scan in changed if isinstance(scan.op, ops.Scan) for w in walk(scan.inputs) if scan.op.start in w.free
        }
        yield hypergraph.draw(graph, flat=True, marked=changed - held)


def _part(proof: Proof, roots: Sequence[Wire], cuts: Collection[Wire], names: Mapping[Wire, str]) -> Hypergraph:
    """The edges nearest to the roots, as far as the cuts. What they read stands as inputs, under its name."""
    edges, frontier = set[Wire](), list(roots)
    while frontier and len(edges) < _MOST_EDGES:
        wire = frontier.pop(0)
        if wire.operands and wire not in cuts and wire not in edges:
            edges.add(wire)
            frontier += children(wire)
    read = dict.fromkeys(w for wire in walk(roots) if wire in edges for w in children(wire) if w not in edges)
    inputs = tuple(
        w for w in (*read, *(r for r in roots if r not in edges)) if w.operands or isinstance(w.op, ops.Input)
    )
    named = {wire: Origin(names.get(wire) or wire.op.label) for wire in inputs}
    origins = {**proof.right.origins, **proof.left.origins, **named}
    return Hypergraph(inputs, tuple(root.array for root in roots), origins=origins, meta=proof.left.meta)
