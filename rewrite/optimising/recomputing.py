"""Searching a model together with its gradients: what is small is kept, and what is large is computed again.

Each large intermediate is searched with its gradient and their readers, as one piece, and identical pieces once.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import networkx as nx

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import DEFINITIONS, along
from hypergraph.dtypes import LOWEST, is_float
from hypergraph.passes.users import downstream, users
from hypergraph.wire import Array, Wire, children, replace, walk
from rewrite.optimising.candidates import Candidate, instances, substituted
from rewrite.optimising.cost import CostModel
from rewrite.optimising.exploring import Explorer
from rewrite.optimising.scheduling import is_loop, schedule
from rewrite.optimising.segments import LARGE, blanks_for
from rewrite.optimising.tiling.families import FamilyTiler, large_wires
from rewrite.optimising.variants import rewritten
from rules.proof import Lemma, Step

NODES = 1000
"""The most terms in one e-graph. Each piece takes two, and must leave some of the budget for its tiles."""
_FOR_MEMORY = 1.2
"""Tiles win even if they are predicted to take this much longer. What is stored stays until the backward pass."""
_Piece = tuple[tuple[Wire, ...], frozenset[Wire]]
"""Results over blank leaves, and those of the leaves that come after the forward pass."""


def explore(
    explorer: Explorer, roots: Sequence[Wire], gradients: range, cotangents: Collection[Wire]
) -> list[Candidate]:
    """As `Explorer.explore`. The roots at the places `gradients` may read the cotangents, and no other may."""
    costs, wires = explorer.costs, schedule(roots, set())
    late = downstream(wires, cotangents, children)
    known: dict[_Piece, tuple[Candidate, Candidate]] = {}
    changes: list[dict[Wire, Wire]] = [{}, {}]
    steps: list[list[Step]] = [[], []]
    for ends, given in _pieces(wires, roots, costs):
        blanks = blanks_for(ends, given)
        image = replace(ends, blanks)
        piece = tuple(image[w] for w in ends), frozenset(blanks[w] for w in blanks if w in late)
        if piece not in known and not explorer.is_late():
            explorer.progress(f"searching piece {len(known) + 1} with its gradients")
            known[piece] = _fastest_and_leanest(explorer, piece, ends[0])
        real = {blank: wire for wire, blank in blanks.items()}
        for candidate, change, so_far in zip(known.get(piece, ()), changes, steps, strict=False):
            image = replace(candidate.roots, real)
            change |= {old: image[new] for old, new in zip(ends, candidate.roots, strict=True)}
            so_far += instances(candidate.steps, real)
    found = [Candidate(substituted(roots, change), tuple(own)) for change, own in zip(changes, steps, strict=True)]
    if not explorer.variety:
        del found[1:]
    if sum(bool(w.operands) for w in wires) <= LARGE and not explorer.is_late():
        found.append(explorer.rearranged(roots))

    def has_forward_pass(candidate: Candidate) -> bool:
        results = (w for k, w in enumerate(candidate.roots) if k not in gradients)
        return set(cotangents).isdisjoint(walk(results))

    return list(filter(has_forward_pass, found))


def _pieces(wires: Sequence[Wire], roots: Sequence[Wire], costs: CostModel) -> Iterator[tuple[list[Wire], set[Wire]]]:
    """The results of each piece, and what it takes from the rest. A mask belongs to each piece that needs it."""
    floats = (w for w in wires if isinstance(w.op, ops.Input | ops.Weight) and is_float(w.dtype))
    active, readers = downstream(wires, floats, children), users(wires, children)
    large = [w for w in large_wires(wires, costs) if w in active]
    links: nx.Graph[Wire] = nx.Graph()
    links.add_nodes_from(large)
    links.add_edges_from((wire, w) for wire in large for w in wire.inputs if w in links)
    # The library's attention has no large wire, but its gradient has those of its definition.
    calls = {w: set(walk([_attention(w).wire], w.inputs.__contains__)) for w in wires if w.op.label == "attention"}
    taken: set[Wire] = set()
    for cluster in nx.connected_components(links):
        inside = cluster | {reader for w in cluster for reader in readers[w]}
        inside |= {call for call, body in calls.items() if not body.isdisjoint(cluster)}
        for wire in wires:
            if wire.is_pointwise and wire in active and all(w in inside or w not in active for w in wire.inputs):
                inside.add(wire)
        if not inside.isdisjoint(taken) or any(map(is_loop, inside)):
            continue
        taken |= inside
        ends = [w for w in wires if w in inside and (w in roots or not inside.issuperset(readers[w]))]
        yield ends, {v for w in inside for v in w.inputs if v in active and v not in inside}


def _fastest_and_leanest(explorer: Explorer, piece: _Piece, name: Wire) -> tuple[Candidate, Candidate]:
    """The leanest stores nothing large, if that can be. The notes call the piece by `name`."""
    (roots, late), costs = piece, explorer.costs
    own = explorer.anew()
    stored = own.rearranged(roots)
    tiled: Candidate | str = stored
    if large_wires(schedule(stored.roots, set()), costs) or any(w.op.label == "attention" for w in walk(stored.roots)):
        spelled = Candidate(roots, ())
        for rewrite in (_spelled_attention, _shared_weights, _with_row_totals):
            spelled = rewritten(spelled, rewrite, own)
        streamed = own.rearranged(spelled.roots, streamed=True)
        tiled = FamilyTiler(costs, own.budget, own.room, late).tiled(streamed.roots)
        if isinstance(tiled, Candidate):
            tiled = Candidate(tiled.roots, spelled.steps + streamed.steps + tiled.steps)
    explorer.log.include(own.log)
    if isinstance(tiled, str) or not explorer.trusts(tiled.steps):
        explorer.log.untiled |= {name: tiled} if isinstance(tiled, str) else {}
        return stored, stored
    total = explorer.preferences(roots).total
    is_worth = explorer.kernels or total(tiled.roots) < _FOR_MEMORY * total(stored.roots)
    return tiled if is_worth else stored, tiled


def _attention(wire: Wire) -> Array:
    assert isinstance(wire.op, ops.Defined)
    return DEFINITIONS["attention"].body(wire.batch_rank, *wire.operands, **dict(wire.op.params), for_gradient=True)


def _spelled_attention(wire: Wire, costs: CostModel) -> Lemma | None:
    """The library's attention as its gradient has it, so that the two passes share their row totals."""
    return _spelling(wire, _attention(wire), wire.inputs) if wire.op.label == "attention" else None


def _shared_weights(wire: Wire, costs: CostModel) -> Lemma | None:
    """The gradient of a log-softmax or a log-sum-exp has the softmax, by way of a logarithm that may be −∞."""
    if wire.op != ops.Map("exp"):
        return None
    (exponent,) = wire.operands
    if exponent.wire.op.label == "log_softmax":
        (x,) = exponent.wire.operands
        return _spelling(wire, exponent.over(along("softmax", x, -1)), [x.wire])
    return None


def _with_row_totals(wire: Wire, costs: CostModel) -> Lemma | None:
    """A softmax or its logarithm from what is small enough to keep: each row's maximum and its sum.

    The floor under the maximum keeps the weights finite whatever a mask hides, which their proofs need.
    """
    name = wire.op.label
    if name not in ("softmax", "log_softmax", "logsumexp"):
        return None
    (x,) = wire.operands
    wide = b.cast(x, "float32") if x.dtype in ("float16", "bfloat16") else x
    peak = b.pointwise("detach", b.reduce("max", wide, [-1], keep=True))
    shift = b.pointwise("clamp_min", peak, LOWEST[wide.dtype])
    shifted = b.sub(wide, shift)
    weights = b.pointwise("exp", shifted)
    total = b.reduce("sum", weights, [-1], keep=True)
    if name == "softmax":
        result = b.div(weights, total)
    elif name == "log_softmax":
        result = b.sub(shifted, b.pointwise("log", total))
    else:
        result = b.add(b.pointwise("log", total), shift).select(-1, 0)
    return _spelling(wire, b.cast(result, x.dtype), wire.inputs)


def _spelling(wire: Wire, body: Array, cuts: Collection[Wire]) -> Lemma:
    return Lemma("definition: spell out", wire, b.materialise(body), frozenset(w for w in cuts if w.dtype != "bool"))
