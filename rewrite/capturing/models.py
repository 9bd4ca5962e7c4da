"""The kinds of model that can be captured."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from rewrite.capturing.exporting import adopt, trace
from rewrite.capturing.lock import holding_lock
from rewrite.capturing.ranges import widest_graph


@holding_lock()
def capture(
    model: Any,
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Hypergraph:
    """The hypergraph of a module, a function of tensors, an exported program or a term.

    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export.export`. The calls that were not understood
    are listed in the result's `.opaque`. The model and torch's random state are left as they were.
    """
    if isinstance(model, Hypergraph):
        return model
    if isinstance(model, ExportedProgram):
        return widest_graph(adopt(model))
    if type(model).__module__.startswith("hypergraph.") and hasattr(model, "graph"):
        graph: Hypergraph = model.graph()
        return graph
    if isinstance(model, type):
        raise RewriteError(f"{model.__name__} is a class. Pass an instance of it: {model.__name__}(...)")
    if not callable(model):
        raise RewriteError(
            f"a {type(model).__name__} is not a model. "
            "Pass an nn.Module, a function of tensors, an ExportedProgram, a Term or a Hypergraph."
        )
    if not isinstance(args, tuple | list):
        raise RewriteError(f"args must be a tuple of example inputs, not a {type(args).__name__}: write (x,) for one")
    return widest_graph(trace(model, args, kwargs or {}, dynamic_shapes))


def require_drop_in(graph: Hypergraph) -> None:
    """Refuse a graph that cannot stand in for its model, though it has the values of one call."""
    for reason in graph.meta.get("unkept", ()):
        raise RewriteError(f"cannot replace this model: {reason}")


def state_of(model: Any) -> dict[str, Tensor]:
    """The model's own parameters and persistent buffers, by `state_dict` name. Graphs and functions have none."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module):
        state = owner.state_dict(keep_vars=True)
    else:
        state = owner.state_dict if isinstance(owner, ExportedProgram) else {}
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}
