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
    try:
        found = pullback(outputs, cotangents, sources)
    except NotDifferentiable as error:
        raise RewriteError(f"{graph.origin(error.wire)} cannot be differentiated, as {error.why}") from None
    gradients = [x or b.constant(0, w.dtype, w.shape) for x, w in zip(found, sources, strict=True)]
    meta = {"gradients": [name_of(source, graph) for source in sources], "buffers": graph.meta.get("buffers", [])}
    return Hypergraph(
        (*graph.inputs, *(x.wire for x in cotangents)),
        tuple(gradients),
        graph.effects,
        origins=_origins(graph, gradients),
        assumptions=graph.assumptions,
        meta=meta,
    )


def trainable(graph: Hypergraph) -> list[Wire]:
    """The float inputs, and then the float parameters in the order of their names."""
    parameters = [wire for _, wire in sorted(graph.parameters.items())]
    return [wire for wire in (*graph.inputs, *parameters) if is_float(wire.dtype)]


def name_of(source: Wire, graph: Hypergraph) -> str:
    return f"args[{source.op.label}]" if source in graph.inputs else source.op.label


def _origins(graph: Hypergraph, gradients: Sequence[Array]) -> dict[Wire, Origin]:
    """A new edge belongs to the line of a forward value that it reads, or else to that of the gradient it follows."""
    origins = dict(graph.origins)
    for wire in walk(x.wire for x in gradients):
        known = sorted((w for w in wire.inputs if w in origins and w.operands), key=lambda w: w not in graph.origins)
        if wire not in origins and known:
            near = origins[known[0]]
            origins[wire] = Origin(f"gradient of {near.label.removeprefix('gradient of ')}", near.module, near.source)
    return origins
