"""Recurrences in proofs. The sweep does not look into a scan, so each is first swapped for what a law makes of it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from hypergraph import ops
from hypergraph.build import HOLDS, materialise
from hypergraph.deadline import Deadline
from hypergraph.graph import Hypergraph
from hypergraph.index import Ix
from hypergraph.passes.axes import used
from hypergraph.passes.loop import Loop
from hypergraph.passes.users import downstream
from hypergraph.wire import Array, Wire, replace
from rules.checker import Checker
from rules.declare import lemma
from rules.laws import folds
from rules.proof import REACHED, Induction, Lemma, Proof, ProofError, Step

_SPELLINGS: dict[tuple[str, bool], folds.Decays] = {
    ("cumsum", False): "differences",
    ("cumsum", True): "segment sums",
    ("cumprod", False): "ratios",
    ("cumprod", True): "segment products",
}
"""The closed form's decays, by the running operator that they use and whether its operand is masked."""
_MOST_GUESSES = 8
_MOST_PEELED = 3
_SECONDS = 3.0
"""For one induction."""


Law: TypeAlias = Callable[[Wire], folds.Rewritten]
Way: TypeAlias = Callable[[Checker, list[Hypergraph], Deadline], None]


def without_folds(claim: Proof, deadline: Deadline) -> Iterator[tuple[Checker, list[Hypergraph]]]:
    """Checkers, each with two graphs that it has accepted as equal to the claim's and that have fewer folds apart."""
    if not any(isinstance(w.op, ops.Scan) for graph in (claim.left, claim.right) for w in graph.wires):
        return
    seen = set()
    for ways in _plans([claim.left, claim.right]):
        checker = Checker(claim)
        graphs = [checker.left, checker.right]
        seen.add(tuple(graph.results for graph in graphs))
        for way in ways:
            way(checker, graphs, deadline)
        if (key := tuple(graph.results for graph in graphs)) not in seen:
            seen.add(key)
            yield checker, graphs


def _plans(graphs: Sequence[Hypergraph]) -> Iterator[list[Way]]:
    """What to do to the folds, likeliest first. The edges outside them hint at the form that the other side has."""
    wires = [w for graph in graphs for w in graph.wires]
    lengths = [Loop.of(w).op.highs[0] for graph in graphs for w in _folds(graph)]
    longest = max((n for n in lengths if isinstance(n, int)), default=0)
    running = {(w.op.label, w.inputs[0].op.label == "where") for w in wires if w.op.label in ("cumsum", "cumprod")}
    spellings = sorted(_SPELLINGS, key=lambda key: (key in running, key in running and key[1]), reverse=True)
    closing = [_each(partial(folds.closed, decays=_SPELLINGS[key])) for key in spellings[:2]]
    triangles = {x.shape[axes[0]] for w in wires for x in w.operands if (axes := _triangle(x))}
    chunks = sorted((n for n in triangles if isinstance(n, int) and 1 < n < longest), reverse=True)

    if all(map(_folds, graphs)):
        yield [_side_by_side]
        yield [_each(partial(_peeled, lengths=lengths), once=True), _side_by_side]
    for length, close in itertools.product(chunks, closing):
        yield [_unpeel, _each(partial(_in_chunks, length=length, least=longest), once=True), close, _parts_last]
    if not triangles and not running:
        yield [_unpeel, _level_by_level]
    yield from ([_unpeel, close] for close in closing)
    yield [_unpeel, _each(folds.closed)]
    yield [_each(folds.unrolled)]


def _triangle(x: Array) -> list[int]:
    """The two axes of a mask that compares positions along axes of one length, if `x` is one."""
    axes = sorted(used(x)) if x.wire is HOLDS else []
    return axes if len(axes) == 2 and x.shape[axes[0]] == x.shape[axes[1]] else []


def _peeled(scan: Wire, lengths: Collection[Ix]) -> folds.Rewritten:
    """A fold that is a little longer than another has its first steps written out."""
    (count,) = Loop.of(scan).op.highs
    extra = next((k for k in range(1, _MOST_PEELED + 1) if count - k in lengths), None)
    if extra is None:
        raise folds.NoLaw("no other fold is a little shorter")
    return folds.split(scan, range(1, extra + 1))


def _in_chunks(scan: Wire, length: int, least: int) -> folds.Rewritten:
    """A loop over positions is cut into chunks. A shorter one is over chunks already, and is written out."""
    (count,) = Loop.of(scan).op.highs
    if isinstance(count, int) and count >= least:
        return folds.split(scan, range(length, count, length))
    return folds.unrolled(scan)


def _folds(graph: Hypergraph) -> list[Wire]:
    return folds.folds_in(x.wire for x in graph.results)


def _swapped(graph: Hypergraph, change: Mapping[Wire, Wire]) -> Hypergraph:
    image = replace([x.wire for x in graph.results], change)
    return graph.with_results([Array(image[x.wire], x.index, x.shape) for x in graph.results])


def _accepts(checker: Checker, step: Step, deadline: Deadline) -> bool:
    deadline.check()
    with contextlib.suppress(ProofError), deadline.share(1, _SECONDS).enforced():
        checker.accept(step)
        return True
    return False


def _each(law: Law, once: bool = False) -> Way:
    """Apply a law to every fold that it fits. If `once`, the folds that it makes are left as they are."""

    def apply(checker: Checker, graphs: list[Hypergraph], deadline: Deadline) -> None:
        tried: set[Wire] = set()
        while scan := next((w for graph in graphs for w in _folds(graph) if w not in tried), None):
            tried.add(scan)
            with contextlib.suppress(folds.NoLaw, ProofError):
                equal, steps = _only_used(law(scan), graphs)
                if all(_accepts(checker, step, deadline) for step in steps):
                    graphs[:] = [_swapped(graph, dict(equal)) for graph in graphs]
                    tried.update(folds.folds_in(new for _, new in equal) if once else ())

    return apply


def _parts_last(checker: Checker, graphs: list[Hypergraph], deadline: Deadline) -> None:
    """The sweep looks for each wire of the second graph among the slices of the first."""
    graphs.sort(key=lambda graph: len(graph.wires))


def _only_used(form: folds.Rewritten, graphs: Sequence[Hypergraph]) -> folds.Rewritten:
    """A single induction need not claim a result that nothing reads, which may be the hard one."""
    step, *more = form.steps
    if more or not isinstance(step, Induction):
        return form
    equal = {old: new for old, new in form.equal if any(old in graph.wires for graph in graphs)}
    claims = tuple(equal.get(step.scan.sibling(port)) for port in range(step.scan.ports))
    return folds.Rewritten(list(equal.items()), [dataclasses.replace(step, claims=claims)])


def _unpeel(checker: Checker, graphs: list[Hypergraph], deadline: Deadline) -> None:
    def unpeeled(scan: Wire) -> folds.Rewritten:
        return folds.unpeeled(scan, [w for graph in graphs for w in graph.wires])

    _each(unpeeled, once=True)(checker, graphs, deadline)


def _level_by_level(checker: Checker, graphs: list[Hypergraph], deadline: Deadline) -> None:
    """The doubling form, with each level sought on the other side. By their values, late levels look all alike."""
    lemmas: list[Lemma] = []

    def doubled(scan: Wire) -> folds.Rewritten:
        form = folds.doubled(scan)
        lemmas.extend(step for step in form.steps if isinstance(step, Lemma))
        return form

    side = int(bool(_folds(graphs[0])))
    _each(doubled)(checker, graphs, deadline)
    made = {w for step in lemmas for w in (*step.cuts, step.right)}
    ours = set(graphs[1 - side].wires)
    found: list[Wire] = []
    for level in (w for w in graphs[1 - side].wires if w in made):
        guesses = ((materialise(x), w) for w in graphs[side].wires if w not in ours for x in _views(level, w))
        for same, other in list(itertools.islice(guesses, _MOST_GUESSES)):
            step = lemma("folds: doubling form", same, other)
            if _accepts(checker, dataclasses.replace(step, cuts=step.cuts.union(found)), deadline):
                graphs[side] = _swapped(graphs[side], {other: same})
                ours.add(same)
                found.append(level)
                break


def _views(wire: Wire, like: Wire) -> list[Array]:
    """The wire with its axes in the orders that give it the type of another."""
    orders = itertools.permutations(range(len(wire.shape))) if Counter(wire.shape) == Counter(like.shape) else ()
    return [x for x in map(wire.array.permute, itertools.islice(orders, 120)) if x.type == like.type]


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
