"""`gradient`: the backward pass of a model, as a hypergraph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from hypergraph.build import weight
from hypergraph.differentiating import gradient_for, trainable
from hypergraph.dtypes import is_float
from hypergraph.graph import Hypergraph
from hypergraph.wire import Wire
from rewrite.capturing import capture, require_drop_in
from rewrite.capturing.gradients import keeping_backward_passes, without_marks


def gradient(
    model: Any, args: Sequence[Any] = (), *, kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Hypergraph:
    """A graph that takes the model's inputs, then a cotangent for each float result, and gives the gradients.

    Those of the float inputs come first, and then those of the parameters. `meta["gradients"]` names them.
    """
    with keeping_backward_passes():
        graph = capture(model, args, kwargs=kwargs, dynamic_shapes=dynamic_shapes)
    require_drop_in(graph)
    return without_marks(gradient_for(graph, sources_of(model, graph)))


def sources_of(model: Any, graph: Hypergraph) -> list[Wire]:
    """The float inputs, and the parameters in the module's own order, whether or not the graph reads them."""
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, nn.Module):
        return trainable(graph)
    used = graph.parameters
    parameters = [
        used.get(name) or weight(name, x.shape, str(x.dtype).removeprefix("torch.")).wire
        for name, x in owner.named_parameters()
    ]
    return [wire for wire in (*graph.inputs, *parameters) if is_float(wire.dtype)]
