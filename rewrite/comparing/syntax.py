"""Whether two models are the same expression."""

from __future__ import annotations

from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from hypergraph import Hypergraph, Term
from rewrite.capturing.exporting import trace
from rewrite.comparing.cuts import Block
from rewrite.comparing.findings import Finding


def same_syntax(left: Block, right: Block) -> Finding:
    """A term is its formula. Torch code is the calls that it makes, whatever its names and the order of its lines."""
    kinds = [_kind(block.model) for block in (left, right)]
    if kinds == ["a term", "a term"]:
        if left.model == right.model:
            return Finding("equal", "the two terms are the same formula")
        texts = [str(left.model), str(right.model)]
        start = max(0, next((k for k, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), 0) - 15)
        a, b = (_excerpt(text, start, start + 50) for text in texts)
        return Finding(
            "different", f"the left has {a} where the right has {b}" if a != b else "they differ in axes or datatypes"
        )
    if left.own.digest != right.own.digest:
        return Finding("different", f"they are written differently: {_first_difference(left.own, right.own)}")
    if left.model is right.model or kinds == ["a hypergraph", "a hypergraph"]:
        return Finding("equal", f"both sides are the same {kinds[0].removeprefix('a ')}")
    if kinds[0] != kinds[1]:
        if "a hypergraph" in kinds:
            return Finding("unknown", "a hypergraph does not keep the expression that it was made from")
        return Finding("different", f"the left is {kinds[0]}, and the right is {kinds[1]}")
    numbers: dict[str, int] = {}
    if _expression(left, numbers) == _expression(right, numbers):
        return Finding("equal", "both make the same calls on the same arguments")
    return Finding("different", "they make different calls, though those leave no trace in the hypergraph")


def _excerpt(text: str, start: int, stop: int) -> str:
    return f"{'…' if start else ''}{text[start:stop]}{'…' if stop < len(text) else ''}"


def _kind(model: Any) -> str:
    return "a term" if isinstance(model, Term) else "a hypergraph" if isinstance(model, Hypergraph) else "torch code"


def _first_difference(left: Hypergraph, right: Hypergraph) -> str:
    for name, graph, other in (("left", left, right), ("right", right, left)):
        known = set(other.wires)
        if alone := [w for w in graph.wires if w.operands and w not in known]:
            return f"only the {name} has this {graph.origin(alone[0])}"
    return "they return different things"


def _expression(block: Block, numbers: dict[str, int]) -> int:
    """A number that two programs share if their results are the same nest of calls."""
    model, call = block.model, block.call
    if not isinstance(model, ExportedProgram):
        model = trace(model, call.args, call.kwargs or {}, call.dynamic_shapes).program
    found: dict[Node, int] = {}
    specs = iter(model.graph_signature.input_specs)
    for node in model.graph.nodes:
        if node.op == "placeholder":
            spec = next(specs)
            weight = spec.kind.name in ("PARAMETER", "BUFFER")
            own = sum(s.kind == spec.kind for s in model.graph_signature.input_specs[: len(found)])
            text = f"{spec.kind.name} {spec.target.removeprefix('model.') if weight else own}"
        else:
            text = repr((node.op, str(node.target), map_arg((node.args, node.kwargs), lambda x: f"#{found[x]}")))
        found[node] = numbers.setdefault(text, len(numbers))
    return found[node]
