"""A backward pass that keeps what is small from the forward pass, and computes what is large again.

While the two passes share a large intermediate, neither can be tiled alone. Apart, each gradient is one loop.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import define, unfold
from hypergraph.passes.users import downstream
from hypergraph.wire import Wire, walk
from rewrite.optimising.candidates import Candidate
from rewrite.optimising.cost import CostModel
from rules.proof import Lemma

_SMALLEST = 1 << 16
"""An intermediate with fewer entries is kept."""
_SWELL = 4
"""An intermediate is large from where it has this many times the entries of each of its inputs."""


def recomputing(roots: Sequence[Wire], gradients: range, cotangents: Collection[Wire], costs: CostModel) -> Candidate:
    """The same roots, of which those at the places `gradients` share no large wire with the others."""
    wires = list(walk(roots))
    late = downstream(wires, cotangents)
    early = [wire for wire in wires if wire not in late]
    large = _large(early, costs)
    steps: list[Lemma] = []
    spelled = {w: _with_row_totals(w, large, costs) for w in large if w.op.label in ("softmax", "log_softmax")}
    for wire, body in spelled.items():
        steps.append(Lemma("definition: spell out", wire, body, frozenset(wire.inputs)))
        inside = [w for w in walk([body], wire.inputs.__contains__) if w not in wire.inputs]
        large.update(dict.fromkeys(w for w in inside if w.operands and w.shape == wire.shape))
    forward = set(walk([*early, *spelled.values()]))
    image: dict[Wire, Wire] = {}

    def apart(source: Wire) -> Wire:
        """Equal wires are one object, so a second computation has to start from another wire."""
        if source in large or not source.shape or isinstance(source.op, ops.Position):
            return twin(source) if source in large else source
        kept = Wire(ops.Map("detach"), [source.array], len(source.shape))
        steps.append(Lemma("symmetry: a kept value", source, kept, frozenset([source])))
        return kept

    def twin(wire: Wire) -> Wire:
        if wire not in image:
            image[wire] = twin(spelled[wire]) if wire in spelled else wire.with_inputs(map(apart, wire.inputs))
        return image[wire]

    for wire in walk((roots[k] for k in gradients), forward.__contains__):
        if wire not in forward:
            image[wire] = wire.with_inputs(twin(w) if w in large else image.get(w, w) for w in wire.inputs)
    changed = (image.get(root, root) if k in gradients else root for k, root in enumerate(roots))
    return Candidate(tuple(changed), tuple(dict.fromkeys(steps)))


def _with_row_totals(softmax: Wire, large: Collection[Wire], costs: CostModel) -> Wire:
    """A softmax from what is small enough to keep: each row's log-sum-exp, or else its maximum and its sum.

    The first takes one pass. But beside a large finite mask it would lose the count of a row that is masked whole.
    """
    (x,) = softmax.operands
    feeding = [w for w in walk([x.wire], lambda w: w not in large or bool(w.targets)) if w in large and not w.targets]
    added = [y for w in feeding for y in w.operands[w.op.selects or slice(None)] if w.op.label in ("add", "where")]
    values = {y: b.value_of(y) for y in added if y.wire not in large}
    is_mild = all(costs.is_fixed(y.wire) if v is None else not -math.inf < float(v) < -1e3 for y, v in values.items())
    if not is_mild or x.dtype not in ("float32", "float64"):
        return b.materialise(unfold(softmax))
    shifted = b.sub(x, define("logsumexp", [x], softmax.batch_rank).insert(-1))
    return b.materialise(b.pointwise("exp", shifted) if softmax.op.label == "softmax" else shifted)


def _large(wires: Sequence[Wire], costs: CostModel) -> dict[Wire, None]:
    large: dict[Wire, None] = {}
    for wire in (w for w in wires if w.operands and w.op.broadcasts and not w.in_loop):
        entries = costs.count(wire.shape)
        swells = all(_SWELL * costs.count(w.shape) <= entries for w in wire.inputs)
        stays = any(w in large and costs.count(w.shape) <= entries for w in wire.inputs)
        if entries >= _SMALLEST and (swells or stays):
            large[wire] = None
    return large
