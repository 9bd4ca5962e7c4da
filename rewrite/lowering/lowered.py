"""The way in: `lower`, and what it returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire
from rewrite.lowering.kernels.gpu.launching import Device
from rewrite.lowering.kernels.launching import launcher_for
from rewrite.lowering.program import Program, write
from rewrite.lowering.replaying import can_replay

if TYPE_CHECKING:
    from torch import nn

BACKENDS = ("torch", "c", "inductor", "triton")


class Lowered:
    """A graph as code."""

    def __init__(self, graph: Hypergraph, program: Program, original: object, keep: Sequence[str]) -> None:
        self.graph, self.program, self._original, self._keep = graph, program, original, keep
        self.source = program.source
        """A Python file that needs only torch, and Triton if it has kernels."""
        self.notes = program.notes
        """What the backend could not do as asked, and why."""

    def running(self, program: Program) -> Lowered:
        """The same model with other code."""
        return Lowered(self.graph, program, self._original, self._keep)

    @cached_property
    def module(self) -> nn.Module:
        """Shares the original's tensors. With no original, it makes weights on torch's default device."""
        from rewrite.lowering.module import Rewritten

        return Rewritten(self.graph, self.program, self._original, self._keep)


def lower(
    graph: Hypergraph,
    *,
    backend: str = "torch",
    original: object = None,
    freeze: bool = False,
    target: Device | None = None,
    keep: Sequence[str] = (),
    for_gradients: Mapping[Wire, Array] | None = None,
    as_kernel: Callable[[Wire], bool] = lambda _: True,
    own_calls: Literal["none", "unchanged", "all"] = "none",
    account: Sequence[str] = (),
    channels_last: bool = False,
) -> Lowered:
    """Write a graph as code. `original` is the model that it came from, whose weights the module shares.

    The code returns the activations in `keep` after the outputs. `for_gradients` pairs kinds of scan with equal
    arrays for autograd to go through in their place. `own_calls` says which of the calls that a captured model made
    are made again: those whose edges are "unchanged", or "all" of them, for a graph that is just as it was captured.
    `account` has the lines of a comment at the head of the file.
    `as_kernel` says which scans are worth a C kernel. With `channels_last`, the images between kernels have their
    channels last in memory even if the graph alone does not show that this pays.
    """
    if backend not in BACKENDS:
        raise RewriteError(f"there is no backend called {backend!r}: choose from {', '.join(BACKENDS)}")
    launcher = launcher_for(backend, target, as_kernel)
    kept = [x for name in keep for x in graph.activations[name]]
    transcript = None if own_calls == "none" else graph.transcript
    whole = dataclasses.replace(graph, outputs=(*graph.outputs, *kept), transcript=transcript)
    verbatim = own_calls == "all" and not keep and can_replay(graph)
    options = {
        "compiled": backend == "inductor",
        "freeze": freeze,
        "verbatim": verbatim,
        "channels_last": channels_last,
    }
    return Lowered(graph, write(whole, launcher, for_gradients or {}, account, **options), original, keep)
