"""The way in: `lower`, and what it returns."""

from __future__ import annotations

from functools import cached_property, partial
from typing import TYPE_CHECKING

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from rewrite.lowering.kernels.launching import Device, launch
from rewrite.lowering.program import Program, write

if TYPE_CHECKING:
    from torch import nn

BACKENDS = ("torch", "inductor", "triton")


class Lowered:
    """A graph as code."""

    def __init__(self, graph: Hypergraph, program: Program, original: object) -> None:
        self._graph, self._program, self._original = graph, program, original
        self.source = program.source
        """A Python file that needs only torch, and Triton if it has kernels."""
        self.notes = program.notes
        """What the backend could not do as asked, and why."""

    @cached_property
    def module(self) -> nn.Module:
        """Shares the original's tensors. With no original, it makes weights on torch's default device."""
        from rewrite.lowering.module import Rewritten

        return Rewritten(self._graph, self._program, self._original)


def lower(
    graph: Hypergraph,
    *,
    backend: str = "torch",
    original: object = None,
    freeze: bool = False,
    target: Device | None = None,
) -> Lowered:
    """Write a graph as code. `original` is the model that it came from, whose weights the module shares."""
    if backend not in BACKENDS:
        raise RewriteError(f"there is no backend called {backend!r}: choose from {', '.join(BACKENDS)}")
    launcher = partial(launch, target=target) if backend == "triton" else None
    return Lowered(graph, write(graph, compiled=backend == "inductor", freeze=freeze, launcher=launcher), original)
