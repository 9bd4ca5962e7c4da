"""The gradient of a whole model, as a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from hypergraph import build as b
from hypergraph.differentiating.pullback import NotDifferentiable, pullback
from hypergraph.dtypes import is_float
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph, Origin
from hypergraph.terms.from_graph import term_from
from hypergraph.terms.term import Term
from hypergraph.wire import Array, Wire, walk

Model = TypeVar("Model", Term, Hypergraph)


def gradient(model: Model) -> Model:
    """The backward pass, which takes the inputs and then a cotangent for each float output.

    It gives the gradients of the float inputs, and then those of the parameters in the order of their names.
    """
    if isinstance(model, Term):
        return term_from(gradient(model.graph()))
    return gradient_for(model, trainable(model))


def gradient_for(graph: Hypergraph, sources: Sequence[Wire]) -> Hypergraph:
    """The backward pass to some inputs and weights. `meta["gradients"]` names them."""
    outputs = [x for x in graph.outputs if is_float(x.dtype)]
    if not outputs or not sources:
        raise RewriteError(
            f"the model has no gradient, as it has no float {'input or parameter' if outputs else 'result'}"
        )
    cotangents = [b.argument(len(graph.inputs) + k, *x.type) for k, x in enumerate(outputs)]
    origins = dict(graph.origins)
    gradients = derived(outputs, cotangents, sources, origins)
    meta = {"gradients": [name_of(source, graph) for source in sources], "buffers": graph.meta.get("buffers", [])}
    return Hypergraph(
        (*graph.inputs, *(x.wire for x in cotangents)),
        tuple(gradients),
        graph.effects,
        origins=origins,
        assumptions=graph.assumptions,
        meta=meta,
    )


def trainable(graph: Hypergraph) -> list[Wire]:
    """The float inputs, and then the float parameters in the order of their names."""
    parameters = [wire for _, wire in sorted(graph.parameters.items())]
    return [wire for wire in (*graph.inputs, *parameters) if is_float(wire.dtype)]


def name_of(source: Wire, graph: Hypergraph) -> str:
    return f"args[{source.op.label}]" if source in graph.inputs else source.op.label


def derived(
    results: Sequence[Array], cotangents: Sequence[Array], sources: Sequence[Wire], origins: dict[Wire, Origin]
) -> list[Array]:
    """The gradients of the sources, whose edges join `origins`.

    A new edge belongs to the line of the forward edge whose derivative made it.
    """
    made: list[tuple[Wire, list[Array]]] = []
    try:
        found = pullback(results, cotangents, sources, made)
    except NotDifferentiable as error:
        where = origins.get(error.wire) or error.wire.op.label
        raise NotDifferentiable(error.wire, error.why, str(where)) from None
    gradients = [x or b.constant(0, w.dtype, w.shape) for x, w in zip(found, sources, strict=True)]
    for edge, arrays in made:
        if near := origins.get(edge):
            origin = Origin(f"gradient of {near.label}", near.module, near.source)
            new = [wire for wire in walk((x.wire for x in arrays), origins.__contains__) if wire.operands]
            origins.update({wire: origin for wire in new if wire not in origins})
    # What is left adds up shares, and goes with the first of them.
    for wire in walk(x.wire for x in gradients):
        if near := next((origins[w] for w in wire.inputs if w in origins and w.operands), None):
            origins.setdefault(wire, near)
    return gradients
