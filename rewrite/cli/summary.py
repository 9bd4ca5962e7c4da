"""What `rewrite show` reports."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from hypergraph import Hypergraph, Term, ops
from hypergraph.index import Ix, product
from hypergraph.wire import Wire
from rules.conventions import type_name

_MAX_LISTED = 12


@dataclass(frozen=True)
class Summary:
    """`cost` is what `optimising.describe` predicts."""

    name: str
    model: Any
    graph: Hypergraph
    cost: Any

    @property
    def parameters(self) -> Ix:
        """A tied weight counts once, and buffers do not count. A module's count even if its forward skips them."""
        if hasattr(self.model, "named_parameters"):
            return int(sum(p.numel() for p in {id(p): p for _, p in self.model.named_parameters()}.values()))
        return sum((product(wire.shape) for wire in self.graph.parameters.values()), 0)

    @property
    def operators(self) -> dict[str, int]:
        edges = (wire for wire in self.graph.wires if wire.operands and wire.port == 0)
        return dict(Counter(map(_kind, edges)).most_common())

    def to_json(self) -> dict[str, Any]:
        graph = self.graph
        return {
            "model": self.name,
            "inputs": [type_name(wire) for wire in graph.inputs],
            "outputs": [type_name(x) for x in graph.outputs],
            "parameters": _number(self.parameters),
            "weights": {name: type_name(wire) for name, wire in graph.weights.items()},
            "updates": [target.op.label for target, _ in graph.updates],
            "settings": [s.name for s in graph.sizes],
            "sizes": {k: _number(n) for k, n in self.model.sizes.items()} if isinstance(self.model, Term) else {},
            "edges": sum(self.operators.values()),
            "operators": self.operators,
            "opaque": list(graph.opaque),
            "assumptions": list(graph.assumptions),
            "cost": self.cost.to_json(),
            "digest": graph.digest,
        }

    def __str__(self) -> str:
        facts, count = self.to_json(), self.parameters
        rows = {
            "inputs": [", ".join(facts["inputs"])],
            "outputs": [", ".join(facts["outputs"])],
            "parameters": [f"{count:,}" if isinstance(count, int) else str(count)],
            "weights": [f"{name}: {kind}" for name, kind in facts["weights"].items()],
            "updates": facts["updates"],
            "sizes": [", ".join(f"{name}={size}" for name, size in facts["sizes"].items())],
            "free sizes": [", ".join(facts["settings"])],
            "edges": [f"{facts['edges']:,}: " + ", ".join(f"{n} {kind}" for kind, n in self.operators.items())],
            "opaque": list(dict.fromkeys(facts["opaque"])),
            "assumes": facts["assumptions"],
        }
        lines = [self.name]
        for title, entries in rows.items():
            if len(entries) > _MAX_LISTED:
                entries = [*entries[:_MAX_LISTED], f"and {len(entries) - _MAX_LISTED:,} more"]
            lines += [f"  {'' if k else title:<12}{entry}" for k, entry in enumerate(entries) if entry]
        head, *kernels = str(self.cost).removeprefix("predicted: ").splitlines()
        return "\n".join([*lines, f"  {'predicted':<12}{head}", *(f"    {line}" for line in kernels)])


def _kind(wire: Wire) -> str:
    if isinstance(wire.op, ops.Contract):
        return "multiply" if wire.is_pointwise else "sum" if len(wire.operands) == 1 else "contract"
    return wire.op.label


def _number(n: Ix) -> int | str:
    return n if isinstance(n, int) else str(n)
