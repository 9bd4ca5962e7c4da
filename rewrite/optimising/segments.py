"""Searching a large graph piece by piece, and identical pieces once."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from hypergraph import ops
from hypergraph.dtypes import is_float
from hypergraph.passes.users import downstream
from hypergraph.wire import Wire, children, replace, walk
from rewrite.optimising import variants
from rewrite.optimising.candidates import Candidate, instances
from rewrite.optimising.cost import CostModel
from rewrite.optimising.exploring import Explorer, SearchLog
from rewrite.optimising.scheduling import schedule
from rules.laws import sliding, symmetry

LARGE = 60
"""Graphs with more edges than this are cut into pieces."""
_SMALLEST_PIECE = 8
_PIECES_IN_A_LAYER = 2
"""A graph with more is cut at any size, or a later norm's sums slide back through the layers before it."""
_SLIDING = (sliding.slide_slice, sliding.select_part, symmetry.compose_reindexings)


def explore(explorer: Explorer, roots: Sequence[Wire]) -> list[Candidate]:
    """As `Explorer.explore`.

    Slices are slid first, through the whole graph: they can cross any number of pieces, and what they
    make needless is then not searched.
    """
    edges = sum(bool(w.operands) for w in walk(roots))
    slid = Candidate(tuple(roots), ())
    if _wastes(roots, explorer.costs):
        roomy = dataclasses.replace(explorer, nodes=8 * edges + explorer.budget.nodes)
        (slid,) = roomy.explore(roots, rules=_SLIDING, tile=False)
    pieces = [(ends, blanks_for(ends, given)) for ends, given in _pieces(slid.roots)]
    if edges <= LARGE and len(pieces) <= _PIECES_IN_A_LAYER:
        return [Candidate(c.roots, slid.steps + c.steps) for c in variants.explore(explorer, slid.roots)]
    keys = [tuple(map(replace(ends, blanks).__getitem__, ends)) for ends, blanks in pieces]
    counts = Counter(keys)
    known = _explore_each(explorer, counts)
    count = max((len(candidates) for candidates, _ in known.values()), default=1)
    changes: list[dict[Wire, Wire]] = [{} for _ in range(count)]
    steps = [list(slid.steps) for _ in range(count)]
    for (ends, blanks), key in zip(pieces, keys, strict=True):
        candidates, log = known.get(key) or ([Candidate(key, ())] * count, SearchLog())
        real = {placeholder: wire for wire, placeholder in blanks.items()}
        for candidate, change, so_far in zip(candidates, changes, steps, strict=True):
            image = replace(candidate.roots, {p: change.get(w, w) for p, w in real.items()})
            change |= {old: image[new] for old, new in zip(ends, candidate.roots, strict=True)}
            so_far += instances(candidate.steps, real)
        image = replace([*log.blocked, *log.untiled], real)
        explorer.log.blocked |= dict.fromkeys(image[w] for w in log.blocked)
        like = f" (and in {counts[key] - 1} like layers)" if counts[key] > 1 else ""
        explorer.log.untiled |= {image[w]: why + like for w, why in log.untiled.items()}
        log.untiled = {}
    found = zip(changes, steps, strict=True)
    return [Candidate(tuple(change.get(w, w) for w in slid.roots), tuple(own)) for change, own in found]


def _explore_each(
    explorer: Explorer, counts: Counter[tuple[Wire, ...]]
) -> dict[tuple[Wire, ...], tuple[list[Candidate], SearchLog]]:
    """The pieces that take longest in all go first, in case the time runs out."""
    known = {}
    for number, key in enumerate(sorted(counts, key=lambda key: -counts[key] * explorer.costs.total(key).seconds), 1):
        if explorer.is_late():
            break
        explorer.progress(f"searching piece {number} of {len(counts)}")
        own = explorer.anew()
        known[key] = variants.explore(own, key), own.log
        explorer.log.include(own.log)
    return known


def _wastes(roots: Sequence[Wire], costs: CostModel) -> bool:
    """Whether some edge computes more than all its readers take together."""
    taken: Counter[Wire] = Counter({root: costs.size(root) for root in roots})
    for wire in walk(roots):
        for x in dict.fromkeys(wire.operands):
            taken[x.wire] += costs.read(x)
    return any(w.operands and w.batch_rank and size < costs.size(w) for w, size in taken.items())


def _pieces(roots: Sequence[Wire]) -> Iterator[tuple[list[Wire], set[Wire]]]:
    """The results of each piece, and what it takes from earlier ones.

    The cuts are at wires that everything passes through and that several edges read, as a residual stream is.
    Masks and other work that mixes no weights with inputs belong to each piece that needs them.
    """
    wires = schedule(roots, set())
    inputs = [w for w in wires if isinstance(w.op, ops.Input)]
    weights = [w for w in wires if isinstance(w.op, ops.Weight)]
    on_inputs = downstream(wires, inputs, children)
    on_weights = downstream(wires, [*weights, *(w for w in inputs if is_float(w.dtype))], children)
    active = dict.fromkeys(w for w in wires if w in on_weights and w in on_inputs and w.operands)
    reads = [(w, v) for v in active for w in dict.fromkeys(children(v)) if w in active]
    passing: Counter[int] = Counter()
    for wire, reader in reads:
        passing[wire.depth + 1] += 1
        passing[reader.depth] -= 1
    deepest = max((w.depth for w in wires), default=0)
    crossing = list(itertools.accumulate(passing[depth] for depth in range(deepest + 1)))
    readers, at_depth = Counter(w for w, _ in reads), Counter(w.depth for w in active)
    groups: list[list[Wire]] = [[]]
    for wire in sorted(active, key=lambda w: w.depth):
        groups[-1].append(wire)
        alone = at_depth[wire.depth] == 1 and not crossing[wire.depth]
        if alone and readers[wire] > 1 and len(groups[-1]) >= _SMALLEST_PIECE and wire.op.label == "add":
            groups.append([])
    piece = {w: k for k, group in enumerate(groups) for w in group}
    needed = {*roots, *(w for w, v in reads if piece[w] != piece[v])}
    for k, group in enumerate(groups):
        if ends := [w for w in group if w in needed]:
            yield ends, {w for v in group for w in children(v) if piece.get(w, k) != k}


def blanks_for(ends: Sequence[Wire], given: set[Wire]) -> dict[Wire, Wire]:
    """Leaves that stand for a piece's inputs, weights and draws, numbered as they are met."""
    blanks: dict[Wire, Wire] = {}
    for wire in walk(ends, given.__contains__):
        if wire in given:
            blanks[wire] = Wire(ops.Input(wire.type, f"_{len(blanks)}"))
        elif isinstance(wire.op, ops.Weight):
            blanks[wire] = Wire(ops.Weight(wire.type, f"_{len(blanks)}"))
        elif isinstance(wire.op, ops.Draw):
            blanks[wire] = Wire(dataclasses.replace(wire.op, serial=len(blanks)))
    return blanks
