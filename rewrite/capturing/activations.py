"""What each submodule returns: marking it in the trace, and nesting it again afterwards."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.traceback import annotate, preserve_node_meta

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from rewrite.capturing.private import NO_OP
from rewrite.capturing.signature import Layout, put_together, take_apart


@contextlib.contextmanager
def marking(model: Any) -> Iterator[dict[str, Layout]]:
    """Mark each tensor that a submodule returns, after its own hooks. Gives the layout of each call's result."""
    paths = {module: path for path, module in model.named_modules() if path} if isinstance(model, nn.Module) else {}
    calls: collections.Counter[str] = collections.Counter()
    trees: dict[str, Layout] = {}

    def mark(module: nn.Module, inputs: Any, result: Any) -> None:
        path, tensors = paths[module], list[Tensor]()
        name = f"{path}@{calls[path]}" if calls[path] else path
        calls[path] += 1
        # A result that has no layout, such as a function, cannot be an activation.
        with contextlib.suppress(RewriteError):
            trees[name] = take_apart(result, tensors)
            with annotate({"returned": name}), preserve_node_meta():
                for tensor in tensors:
                    NO_OP(tensor)

    with contextlib.ExitStack() as hooks:
        for module in paths:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(mark))
        yield trees


def returned_by(node: Node) -> str | None:
    """The call whose result a node marks."""
    return (node.meta.get("custom") or {}).get("returned") if node.target is NO_OP else None


def nest_activation(graph: Hypergraph, path: str, tensors: Sequence[Tensor]) -> Any:
    """The values of `graph.activations[path]`, nested as that module returns them."""
    layout = graph.meta.get("activation_trees", {}).get(path)
    if layout is None:
        return tensors[0] if len(tensors) == 1 else tuple(tensors)
    return put_together(layout, iter(tensors))
