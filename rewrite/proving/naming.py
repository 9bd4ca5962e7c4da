"""Which law a step is an instance of, judged by the operators that it changes. The name is only for readers."""

from __future__ import annotations

from collections import Counter

from hypergraph import ops
from hypergraph.wire import Wire, walk

_FAMILIES = (
    *("gather and scatter", "exp and log", "maxima", "selection", "angle sums", "powers"),
    *("bifunctoriality", "distributivity", "associativity"),
)
"""The most telling first."""


def law_of(left: Wire, right: Wire, cuts: frozenset[Wire]) -> str:
    regions = [
        [w for w in walk([root], cuts.__contains__) if w.operands and w not in cuts and w.op != ops.Map("copy")]
        for root in (left, right)
    ]
    a, b = (Counter(w.op.label for w in region) for region in regions)
    changed = [w.op for region in regions for w in region if a[w.op.label] != b[w.op.label]]
    laws = sorted({op.family for op in changed}.intersection(_FAMILIES), key=_FAMILIES.index)
    if defined := sorted({op.label for op in changed if isinstance(op, ops.Defined)}):
        laws = [f"the definition of {' and '.join(defined)}", *(() if "attention" in defined else laws)]
    if laws:
        return ", ".join(laws[:2])
    if len(regions[0]) > 1 and set(a) <= {"add", "contract"}:
        return "associativity" if len(a) == 1 else "distributivity"
    reads = [Counter((x.index, x.shape) for w in region for x in w.operands) for region in regions]
    return "symmetry" if reads[0] == reads[1] else "Yoneda sliding"
