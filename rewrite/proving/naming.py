"""Which law a step is an instance of, judged by the operators that it changes. The name is only for readers."""

from __future__ import annotations

from collections import Counter

from hypergraph import ops
from hypergraph.wire import Wire, walk

_FAMILIES = {
    "gather and scatter": {"gather", "scatter", "topk"},
    "exp and log": {
        "exp",
        "expm1",
        "log",
        "log1p",
        "sigmoid",
        "tanh",
        "silu",
        "softplus",
        "elu",
        "erf",
        "gelu",
        "gelu_tanh",
    },
    "maxima": {"max", "min", "maximum", "minimum", "clamp_min", "clamp_max", "relu", "abs", "sign"},
    "selection": {"where", "and", "or", "not", "lt", "le", "eq"},
    "angle sums": {"sin", "cos"},
    "powers": {"recip", "sqrt", "rsqrt", "pow"},
    "bifunctoriality": {"concat"},
    "distributivity": {"add"},
    "associativity": {"contract", "prod"},
}


def law_of(left: Wire, right: Wire, cuts: frozenset[Wire]) -> str:
    regions = [
        [w for w in walk([root], cuts.__contains__) if w.operands and w not in cuts and w.op != ops.Map("copy")]
        for root in (left, right)
    ]
    a, b = (Counter(w.op.label for w in region) for region in regions)
    changed = set((a - b) + (b - a))
    defined = sorted(changed & {w.op.label for region in regions for w in region if isinstance(w.op, ops.Defined)})
    laws = [f"the definition of {' and '.join(defined)}"] * bool(defined)
    laws += [name for name, labels in _FAMILIES.items() if labels & changed]
    if laws:
        return ", ".join(laws[: 1 + (len(laws) > 1 and not (defined and "attention" in defined))])
    if len(regions[0]) > 1 and set(a) <= {"add", "contract"}:
        return "associativity" if len(a) == 1 else "distributivity"
    reads = [Counter((x.index, x.shape) for w in region for x in w.operands) for region in regions]
    return "symmetry" if reads[0] == reads[1] else "Yoneda sliding"
