"""Recurrences in proofs. The sweep does not look into a scan, so each is first swapped for what a law makes of it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from hypergraph import ops
from hypergraph.build import materialise
from hypergraph.deadline import Deadline
from hypergraph.graph import Hypergraph
from hypergraph.passes.loop import Loop
from hypergraph.passes.users import downstream
from hypergraph.wire import Array, Wire, replace
from rules.checker import Checker
from rules.laws import folds
from rules.proof import REACHED, Induction, Proof, ProofError

_MOST_GUESSES = 8
_SECONDS = 3.0
"""For one induction."""


def without_folds(claim: Proof, deadline: Deadline) -> Iterator[tuple[Checker, list[Hypergraph]]]:
    """Checkers, each with two graphs that it has accepted as equal to the claim's and that have fewer folds apart."""
    if not any(isinstance(w.op, ops.Scan) for graph in (claim.left, claim.right) for w in graph.wires):
        return
    for way in (_side_by_side, partial(_each, folds.closed), partial(_each, folds.unrolled)):
        checker = Checker(claim)
        graphs = [checker.left, checker.right]
        way(checker, graphs, deadline)
        if graphs != [checker.left, checker.right]:
            yield checker, graphs


def _folds(graph: Hypergraph) -> list[Wire]:
    return folds.folds_in(x.wire for x in graph.results)


def _swapped(graph: Hypergraph, change: Mapping[Wire, Wire]) -> Hypergraph:
    image = replace([x.wire for x in graph.results], change)
    return graph.with_results([Array(image[x.wire], x.index, x.shape) for x in graph.results])


def _accepts(checker: Checker, step: Induction, deadline: Deadline) -> bool:
    deadline.check()
    with contextlib.suppress(ProofError), deadline.share(1, _SECONDS).enforced():
        checker.accept(step)
        return True
    return False


def _each(
    law: Callable[[Wire], folds.Rewritten], checker: Checker, graphs: list[Hypergraph], deadline: Deadline
) -> None:
    tried: set[Wire] = set()
    while scan := next((w for graph in graphs for w in _folds(graph) if w not in tried), None):
        tried.add(scan)
        with contextlib.suppress(folds.NoLaw, ProofError):
            equal, (step,) = law(scan)
            if isinstance(step, Induction) and _accepts(checker, step, deadline):
                graphs[:] = [_swapped(graph, dict(equal)) for graph in graphs]


def _side_by_side(checker: Checker, graphs: list[Hypergraph], deadline: Deadline) -> None:
    """The homomorphism law, which fuses a map into a fold if the two carry the same states."""
    tried: set[tuple[Wire, ...]] = set()
    while True:
        own = [[w for w in _folds(graphs[k]) if w not in _folds(graphs[1 - k])] for k in (0, 1)]
        if (pair := next((pair for pair in itertools.product(*own) if pair not in tried), None)) is None:
            return
        tried.add(pair)
        shared = frozenset(w for w in set(graphs[0].wires) & set(graphs[1].wires) if w.operands and not w.in_loop)
        loops = list(map(Loop.of, pair))
        changes = [_follow(checker, loops[k], loops[1 - k], graphs[1 - k], shared, deadline) for k in (0, 1)]
        side = min((0, 1), key=lambda k: (not changes[k], pair[k].ports - len(changes[k])))
        graphs[side] = _swapped(graphs[side], changes[side]) if changes[side] else graphs[side]


def _follow(
    checker: Checker, loop: Loop, guide: Loop, graph: Hypergraph, cuts: frozenset[Wire], deadline: Deadline
) -> dict[Wire, Wire]:
    """Results of `loop`, each with the equal wire that `graph` makes from the results of `guide`."""
    if loop.op.highs != guide.op.highs:
        return {}
    lasts, joined = guide.results[: guide.op.carries], guide.results[guide.op.carries :]
    ending = {x.wire: slot.wire for x, slot in zip(lasts, guide.carries, strict=True)}
    opening = {x.wire: slot.wire for x, slot in zip(guide.first, guide.carries, strict=True) if x.is_whole}
    # The map between the states is what comes after the one fold, or what leads into the other.
    maps = [_moved(x, ending) for x in _after(graph, lasts, joined)]
    options = [[y for y in dict.fromkeys([*maps, _moved(x, opening)]) if y.type == x.type] for x in loop.first]
    outputs = [x.move(k, 0) for x in _after(graph, joined, lasts) for k in range(x.rank)]
    for invariants in itertools.islice(itertools.product(*options), _MOST_GUESSES):
        same = all(x in guide.carries for x in invariants)
        step = partial(Induction, f"folds: {'map fusion' if same else 'homomorphism'}", loop.wire, REACHED, invariants)
        claims: list[Wire | None] = [materialise(_moved(x, {v: w for w, v in ending.items()})) for x in invariants]
        claims += [None] * len(loop.outputs)
        if not _accepts(checker, step(tuple(claims), cuts, guide.wire), deadline):
            continue
        for port, result in list(enumerate(loop.results))[loop.op.carries :]:
            for x in [x for x in outputs if x.type == result.type][:_MOST_GUESSES]:
                only = tuple(materialise(x) if k == port else None for k in range(len(claims)))
                if _accepts(checker, step(only, cuts, guide.wire), deadline):
                    claims[port] = only[port]
                    break
        return {x.wire: claim for x, claim in zip(loop.results, claims, strict=True) if claim is not None}
    return {}


def _moved(x: Array, change: Mapping[Wire, Wire]) -> Array:
    return Array(replace([x.wire], change)[x.wire], x.index, x.shape)


def _after(graph: Hypergraph, sources: Sequence[Array], barred: Sequence[Array]) -> list[Array]:
    """The arrays that a graph makes from some of the sources and none of the barred, nearest first."""
    starts = [x.wire for x in sources]
    later = downstream(graph.wires, starts).difference(starts)
    spoilt = downstream(graph.wires, [*(x.wire for x in barred), *(w for w in later if isinstance(w.op, ops.Scan))])
    reached = dict.fromkeys([*starts, *(w for w in graph.wires if w in later and w not in spoilt)])
    reads = [*(w.array for w in reached), *graph.results, *(x for wire in graph.wires for x in wire.operands)]
    return [x for x in dict.fromkeys(reads) if x.wire in reached and all(s.kind != "loop" for s in x.free)]
