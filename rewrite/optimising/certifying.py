"""From what the search found to proofs that the checker accepts, and which activations survive in each."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
from collections import Counter
from collections.abc import Iterable, Sequence

from hypergraph import ops
from hypergraph.build import materialise, through_copy
from hypergraph.deadline import Deadline
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire, walk
from rewrite.egraph.saturation import accept, merged_by
from rewrite.optimising.candidates import Candidate
from rewrite.optimising.exploring import DISTRUSTED
from rewrite.proving.user_rules import Rulebook, UserLaws
from rules.checker import Checker, vouched_for
from rules.congruence import Congruence
from rules.masks import read_masks
from rules.proof import Lemma, Proof, ProofError, Step


def kept_names(graph: Hypergraph, keep: Iterable[str]) -> tuple[str, ...]:
    """The activations that some paths or shell patterns name, with every call of each module."""
    if not isinstance(keep, Iterable):
        raise RewriteError(f"keep takes the paths of submodules, such as ['layers.0.mlp'], not {keep!r}")
    paths = {name: name.partition("@")[0] for name in graph.activations}
    chosen: set[str] = set()
    for wanted in [keep] if isinstance(keep, str) else keep:
        if not isinstance(wanted, str):
            raise RewriteError(f"keep takes the paths of submodules as text, not a {type(wanted).__name__}")
        found = [name for name, path in paths.items() if wanted in (name, path)]
        found = found or [name for name, path in paths.items() if fnmatch.fnmatchcase(path, wanted)]
        if not found:
            near = difflib.get_close_matches(wanted, paths, 5, 0) if paths else ["none"]
            raise RewriteError(f"there is no activation {wanted!r} to keep. The nearest are: {', '.join(near)}")
        chosen.update(found)
    return tuple(name for name in paths if name in chosen)


class Certifier:
    """A candidate has a wire for each of `roots`: the results, the activations to keep and the effects."""

    def __init__(self, graph: Hypergraph, keep: Sequence[str], book: Rulebook, deadline: Deadline) -> None:
        self._graph, self._keep, self._deadline = graph, keep, deadline
        # A custom call may be rewritten only on the word of an axiom, which the proof then always lists.
        stated = [example for rule, example in book.examples.items() if rule.axiom]
        self._vouching = tuple(axiom for axiom in stated if vouched_for(graph, [axiom]) is not graph)
        graph, nothing = vouched_for(graph, self._vouching), Hypergraph((), ())
        self.laws = UserLaws(book, Checker(Proof(nothing, nothing, axioms=self._vouching)), deadline)
        with deadline.share(0.5).enforced():
            self.read, _ = read_masks(graph, exactly=True)
        if any(name not in self.read.activations for name in keep):
            self.read = graph
        self._reads_masks = self.read is not graph
        arrays = [*self.read.results, *(x for name in keep for x in self.read.activations[name])]
        self.roots = [*map(materialise, arrays), *self.read.effects]
        self.refused: Counter[str] = Counter()
        """For each law, how many times the checker has refused a form because of it."""
        self.refusals: list[str] = []

    def proofs(self, stages: Sequence[Candidate]) -> list[Proof]:
        """A proof for each stage, whose steps go on from the one before, until one is refused. Raises `OutOfTime`."""
        self._deadline.check()
        proofs: list[Proof] = []
        steps: list[Step] = []
        with self._deadline.enforced():
            shipped = self._graph_of(stages[-1].roots)[0]
            checker = Checker(
                Proof(self._graph, shipped, axioms=self.laws.checker.proof.axioms, masks=self._reads_masks)
            )
            for stage in stages:
                # A copy of a whole wire is that wire.
                ends = [materialise(through_copy(w)) for w in stage.roots]
                copies = [(a, b) for a, b in zip(stage.roots, ends, strict=True) if a is not b]
                last = [Lemma("symmetry: axis order", a, b, frozenset([b])) for a, b in copies]
                if not self._accepts(checker, [*stage.steps, *last]):
                    break
                goals = list(zip(self.roots, ends, strict=True))
                if not all(checker.same(a, b) for a, b in goals):
                    self.refusals.append("a form was left out, as its steps do not join it to the original")
                    break
                steps += stage.steps
                graph = self._named(*self._graph_of(stage.roots), steps)
                proof = checker.proof.with_steps(checker.explain(goals), len(self._vouching))
                proofs.append(dataclasses.replace(proof, right=graph))
        return proofs

    def _accepts(self, checker: Checker, steps: Sequence[Step]) -> bool:
        laws: dict[str, ProofError] = {}
        for step in steps:
            self._deadline.check()
            try:
                accept(checker, step)
            except ProofError as error:
                self._deadline.check()
                # Later lemmas stand on their own, so all the bad ones come out at once. Inductions build on others.
                if not laws or isinstance(step, Lemma):
                    laws.setdefault(step.law, error)
        for law, why in laws.items():
            self.refusals.append(f"a rewrite was left out, as the checker refused it ({law}): {why}"[:300])
            self.refused[law] = min(self.refused[law] + 1, DISTRUSTED)
        return not laws

    def _graph_of(self, roots: Sequence[Wire]) -> tuple[Hypergraph, list[Array]]:
        """The graph with these roots, and its kept activations."""
        read, count = self.read, len(self.roots) - len(self.read.effects)
        arrays = list(map(through_copy, roots[:count]))
        graph = dataclasses.replace(read.with_results(arrays[: len(read.results)]), effects=tuple(roots[count:]))
        return graph, arrays[len(read.results) :]

    def _named(self, graph: Hypergraph, kept: Sequence[Array], steps: Sequence[Step]) -> Hypergraph:
        """Each new wire takes the origin and the names of an original one that it equals."""
        classes: Congruence[int] = Congruence()
        for a, b in (pair for step in steps for pair in merged_by(step)):
            classes.merge(a, b, 0)
        wires = list(dict.fromkeys([*graph.wires, *walk(x.wire for x in kept)]))
        for wire in (*wires, *self.read.wires):
            classes.find(wire)
        known = {classes.find(w): origin for w, origin in self.read.origins.items()}
        twins = {classes.find(w): w.array for w in wires}
        for wire in (w for w in self.read.wires if classes.find(w) not in twins):
            # The same values may be there with their axes in another order.
            copies = (w.operands[0] for w in classes.members(wire) if w.op == ops.Map("copy"))
            moved = (x.over(twins[classes.find(x.wire)]) for x in copies if classes.find(x.wire) in twins)
            twins |= {classes.find(wire): x for x in list(moved)[:1]}
        activations, rest = {}, iter(kept)
        for name, arrays in self.read.activations.items():
            if name in self._keep:
                activations[name] = tuple(next(rest) for _ in arrays)
            elif all(classes.find(x.wire) in twins for x in arrays):
                activations[name] = tuple(x.over(twins[classes.find(x.wire)]) for x in arrays)
        origins = {w: known[classes.find(w)] for w in wires if classes.find(w) in known}
        return dataclasses.replace(graph, origins=origins, activations=activations)
