"""The two models as the user gave them: their example values, and running them in plain torch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph
from hypergraph.wire import Wire
from rewrite.capturing import Signature, capture, state_of
from rewrite.capturing.kernels import opening_operators
from rewrite.proving.points import to_numpy
from rewrite.proving.running import CannotRun, Outcome, run_copy, widened
from rewrite.proving.writes import without_writes


@dataclass(frozen=True)
class Call:
    """Example arguments."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None
    writes: bool = True
    """Whether what a model stores is among its graph's results."""

    def capture(self, model: Any, into_operators: bool = True) -> Hypergraph:
        graph = self._capture(model, into_operators)
        return graph if self.writes else without_writes(graph, model)

    def _capture(self, model: Any, into_operators: bool) -> Hypergraph:
        """A custom operator that launches Triton kernels is looked into, and stays a call if that fails."""
        run = functools.partial(capture, model, self.args, kwargs=self.kwargs, dynamic_shapes=self.dynamic_shapes)
        if not into_operators:
            return run()
        try:
            with opening_operators() as opened:
                return run()
        except RewriteError as error:
            if not opened:
                raise
            graph, note = run(), f"{opened[-1]} stays a call, as its kernel could not be read: {error}"
            return dataclasses.replace(graph, assumptions=(*graph.assumptions, note))

    def tensors(self, graph: Hypergraph) -> list[Tensor]:
        """One for each input of a graph, or none if the arguments were not needed to make it."""
        try:
            return Signature.of(graph).flatten(self.args, dict(self.kwargs or {})) if self.args or self.kwargs else []
        except RewriteError:
            return []


@dataclass(frozen=True, eq=False)
class Side:
    model: Any
    graph: Hypergraph

    @functools.cached_property
    def state(self) -> dict[str, Tensor]:
        return state_of(self.model)

    def tensors(self, call: Call) -> dict[Wire, Tensor]:
        """The values that the leaves have now."""
        tensors = dict(zip(self.graph.inputs, call.tensors(self.graph), strict=False))
        return tensors | {wire: self.state[name] for name, wire in self.graph.weights.items() if name in self.state}

    def examples(self, call: Call) -> dict[Wire, Callable[[], Values]]:
        """The same for numpy, each converted only when it is asked for."""
        return {w: functools.partial(values_of, t, w) for w, t in self.tensors(call).items() if not t.is_meta}

    def whole_state(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A state_dict with these values, and the model's own for the rest. Tied names share one value."""
        aliases, fixed = self.graph.meta.get("aliases", {}), self.graph.meta.get("fixed", {})
        state = {name: values[name] for name in self.graph.weights if name in values}
        for name, own in self.state.items():
            given = None if name in fixed else values.get(aliases.get(name, name))
            if given is not None and own.is_complex() and not given.is_complex():
                given = torch.view_as_complex(given.contiguous())
            if given is not None and given.shape == own.shape:
                state[name] = given
            elif name not in state:
                state[name] = widened(torch.zeros((), dtype=own.dtype).expand(own.shape) if own.is_meta else own.cpu())
        return state

    def replay(self, call: Call, state: Mapping[str, Tensor]) -> list[Values] | None:
        """The graph's results as the model itself gives them in float64, or None if it cannot be run so."""
        try:
            with torch.no_grad():
                outcome = run_copy(self.model, call.args, call.kwargs or {}, state, widened)
        except CannotRun:
            return None
        return [to_numpy(as_pairs(x)) for x in self.results_in(outcome)]

    def results_in(self, outcome: Outcome) -> list[Tensor]:
        """The graph's results, as a run of the model gives them."""
        outputs = outcome.outputs
        order = [k for k in self.graph.meta.get("order", range(len(self.graph.outputs))) if k < len(outputs)]
        leaves = {str(k): x for k, x in enumerate(outcome.inputs)} | outcome.state
        return [*(outputs[k] for k in order), *(leaves[target.op.label] for target, _ in self.graph.updates)]


def to_tensor(values: Values, like: Tensor | None = None) -> Tensor:
    tensor = torch.from_numpy(np.array(values[tuple(slice(None if step else 1) for step in values.strides)]))
    tensor = (
        tensor.expand(values.shape) if tensor.numel() < values.size > 1 << 20 else tensor.expand(values.shape).clone()
    )
    pairs = like is not None and like.is_complex() and not tensor.is_complex()
    return torch.view_as_complex(tensor) if pairs else tensor


def as_pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def values_of(tensor: Tensor, wire: Wire) -> Values:
    return to_numpy(tensor if "complex" in wire.dtype else as_pairs(tensor))
