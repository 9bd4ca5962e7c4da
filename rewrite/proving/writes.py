"""A graph without what its model stores, for comparing results alone."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

from hypergraph.exact import snap
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array
from rewrite.capturing import Signature
from rewrite.capturing.constants import constant_array
from rewrite.capturing.signature import Layout


def has_writes(graph: Hypergraph) -> bool:
    return bool(graph.updates or Signature.of(graph).afterwards)


def without_writes(graph: Hypergraph, model: Any) -> Hypergraph:
    """One call, and only what it returns. A cache that is outside the state_dict starts as it is now."""
    if not has_writes(graph):
        return graph
    signature, notes = Signature.of(graph), ["only the results are compared, and not what either side stores"]
    meta = {**graph.meta, "signature": dataclasses.replace(signature, afterwards=(), stored=()).to_json()}
    graph = dataclasses.replace(graph, outputs=graph.outputs[: _count(signature.result)], updates=(), meta=meta)
    starts = {}
    for name in graph.meta.get("transient", ()):
        try:
            tensor = operator.attrgetter(name)(getattr(model, "__self__", model))
        except AttributeError:  # A saved graph has no values, so its cache may hold anything.
            continue
        if name in graph.weights and not tensor.is_meta and isinstance(x := constant_array(tensor, snap), Array):
            starts[graph.weights[name]] = x
            notes.append(f"{name} is outside the state_dict, and starts at its present value")
    graph = graph.rebuild(lambda wire, _: starts.get(wire))
    return dataclasses.replace(graph, assumptions=(*graph.assumptions, *notes), meta={**meta, "writes": False})


def _count(layout: Layout) -> int:
    """How many of a graph's outputs a layout holds."""
    return sum(map(_count, layout[3])) if len(layout) == 4 else int(layout in (["tensor"], ["size"]))
