"""The end of `forward`: laying the outputs out as the model does, and storing what it writes."""

from __future__ import annotations

from collections.abc import Sequence

from hypergraph.passes.users import downstream
from hypergraph.wire import Wire
from rewrite.capturing.placing import Placement
from rewrite.lowering.code import Line, listed, tupled
from rewrite.lowering.scopes import apart, variable, whole
from rewrite.lowering.views import inverse, is_plain, tensor, view
from rewrite.lowering.writer import Writer, output_orders


def returning(names: Sequence[str]) -> Line:
    return Line((), f"return {names[0] if len(names) == 1 else tupled(names)}")


def before_update(w: Writer, target: Wire) -> str:
    """The variable to write an update to. The graph reads a copy, if the backward pass may need the old value."""
    place = variable(w.read(target.array))
    assert place is not None
    old = w.declare(f"old_{place}", 0, target.shape)
    text = f"{place}.clone() if torch.is_grad_enabled() else {place}"
    w.stack[0].lines.append(Line((old,), text, shares=(place,), effect=True))
    w.stack[0].values[target] = whole(old, target.type)
    return place


def stored_and_returned(w: Writer, places: Sequence[str], freeze: bool) -> list[Line]:
    """Write the updates to their places, and return the outputs."""
    graph, count = w.graph, len(w.graph.outputs)
    names = [w.declare("output" if k < count else "update", 0) for k in range(len(graph.results))]
    written = {target: place for (target, _), place in zip(graph.updates, places, strict=True)}
    placements: Sequence[Placement] = graph.transcript.placements if graph.transcript else ()
    views = {k: text for k, placement in enumerate(placements) if (text := _as_view(w, placement, names, written))}
    lines = _apart(w, {k: name for k, name in enumerate(names) if k not in views}, places, freeze)
    for (target, place), name in zip(written.items(), names[count:], strict=True):
        quiet = "" if target in graph.inputs else ".detach()"
        lines.append(Line((), f"{place}{quiet}.copy_({name}{quiet})"))
    lines += [Line((names[k],), text, effect=True) for k, text in views.items()]
    return [*lines, returning(names[:count])]


def _as_view(w: Writer, placement: Placement, outputs: Sequence[str], written: dict[Wire, str]) -> str | None:
    """An output that the model returns as a view of an argument, a weight or another output."""
    base = placement.base
    if base is None or placement.arrays is None or not is_plain(placement.arrays[0]):
        return None
    if isinstance(base, Wire) and base not in w.graph.wires:
        return None
    name = outputs[base] if isinstance(base, int) else written.get(base) or variable(w.read(base.array))
    held, own = placement.arrays
    text = tensor(w, own.over(inverse(held, whole(str(name), held.type))))
    return f"{text}.detach()" if placement.is_detached else text


def _apart(w: Writer, names: dict[int, str], places: Sequence[str], freeze: bool) -> list[Line]:
    """The caller may write to these results, so each shares no memory with an argument, a weight or another."""
    graph = w.graph
    orders = [*output_orders(graph), *(range(x.rank) for _, x in graph.updates)]
    values = {k: w.read(graph.results[k]) for k in names}
    texts = {k: view(w, x, apart(orders[k]), full=True) for k, x in values.items()}
    memory: dict[str, set[str]] = {}
    for line in w.stack[0].lines:
        shared = set().union(*(memory.get(name, {name}) for name in line.shares))
        memory |= {name: {name, *shared} for name in line.targets}
    taken = {"weights", *(variable(w.read(wire.array)) for wire in graph.inputs), *places}
    varying = downstream(graph.wires, graph.inputs) if freeze else None
    lines = []
    for k, text in texts.items():
        source = variable(values[k]) or text
        roots = memory.get(source, {source})
        is_folded = varying is not None and graph.results[k].wire not in varying
        must_copy = is_folded or not taken.isdisjoint(roots)
        taken |= roots
        text += ".clone(memory_format=torch.contiguous_format)" if must_copy else ".contiguous()"
        order = list(orders[k])
        if order != sorted(order):
            text += f".permute({listed(map(order.index, sorted(order)))})"
        lines.append(Line((names[k],), text, effect=is_folded))
    return lines
