"""The backend of `torch.compile(model, backend="rewrite")`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hypergraph.errors import RewriteError
from rewrite.capturing import capture
from rewrite.optimising import optimize

OPTIONS = ("target", "backend", "timeout")
MAX_VARIANTS = 16
"""How many shapes of one graph are optimised. Each takes a search of its own."""


def backend(
    module: torch.fx.GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Optimise each graph that dynamo finds, at its first call with each set of shapes.

    The weights are among the graph's inputs, and autograd differentiates the form as it does any torch code.
    """
    if unknown := sorted((options or {}).keys() - set(OPTIONS)):
        raise RewriteError(f"the rewrite backend has no option {unknown[0]!r}; it has: {', '.join(OPTIONS)}")
    variants: dict[Hashable, Callable[..., Any]] = {}

    def specialise(args: tuple[Any, ...]) -> Callable[..., Any]:
        try:
            graph = capture(module.forward, args)
        except RewriteError as error:
            return as_it_is(str(error))
        storages = [x.untyped_storage().data_ptr() for x in args if isinstance(x, Tensor)]
        if any(storages.count(storages[graph.inputs.index(target)]) > 1 for target, _ in graph.updates):
            return as_it_is("it writes to an input that shares memory with another")
        # A graph with weights of its own must share them with its module.
        return optimize(module.forward if graph.weights else graph, args, **(options or {})).module

    def as_it_is(reason: str) -> Callable[..., Any]:
        warnings.warn(f"the rewrite backend runs a graph unoptimised: {reason}", stacklevel=2)
        return module.forward

    def run(*args: Any) -> Any:
        key = tuple((x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in args)
        if key not in variants:
            if len(variants) >= MAX_VARIANTS:
                return as_it_is(f"it has met over {MAX_VARIANTS} shapes. Use rewrite.optimize with dynamic_shapes.")(
                    *args
                )
            variants[key] = specialise(args)
        return variants[key](*args)

    return run
