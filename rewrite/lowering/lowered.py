"""The way in: `lower`, and what it returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire
from rewrite.lowering.kernels.launching import Device, launch
from rewrite.lowering.program import Program, write

if TYPE_CHECKING:
    from torch import nn

BACKENDS = ("torch", "inductor", "triton")


class Lowered:
    """A graph as code."""

    def __init__(self, graph: Hypergraph, program: Program, original: object, keep: Sequence[str]) -> None:
        self._graph, self._program, self._original, self._keep = graph, program, original, keep
        self.source = program.source
        """A Python file that needs only torch, and Triton if it has kernels."""
        self.notes = program.notes
        """What the backend could not do as asked, and why."""

    @cached_property
    def module(self) -> nn.Module:
        """Shares the original's tensors. With no original, it makes weights on torch's default device."""
        from rewrite.lowering.module import Rewritten

        return Rewritten(self._graph, self._program, self._original, self._keep)


def lower(
    graph: Hypergraph,
    *,
    backend: str = "torch",
    original: object = None,
    freeze: bool = False,
    target: Device | None = None,
    keep: Sequence[str] = (),
    for_gradients: Mapping[Wire, Array] | None = None,
) -> Lowered:
    """Write a graph as code. `original` is the model that it came from, whose weights the module shares.

    The code returns the activations in `keep` after the outputs. `for_gradients` pairs kinds of scan with equal
    arrays for autograd to go through in their place.
    """
    if backend not in BACKENDS:
        raise RewriteError(f"there is no backend called {backend!r}: choose from {', '.join(BACKENDS)}")
    launcher = partial(launch, target=target) if backend == "triton" else None
    whole = dataclasses.replace(graph, outputs=(*graph.outputs, *(x for name in keep for x in graph.activations[name])))
    options = {"compiled": backend == "inductor", "freeze": freeze}
    return Lowered(graph, write(whole, launcher, for_gradients or {}, **options), original, keep)
