"""The two models as the user gave them: their example values, and running them in plain torch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph
from hypergraph.wire import Wire
from rewrite.capturing import Signature, capture, state_of
from rewrite.capturing.signature import take_apart
from rewrite.proving.points import to_numpy


@dataclass(frozen=True)
class Call:
    """Example arguments."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None

    def capture(self, model: Any) -> Hypergraph:
        return capture(model, self.args, kwargs=self.kwargs, dynamic_shapes=self.dynamic_shapes)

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

    def examples(self, call: Call) -> dict[Wire, Callable[[], Values]]:
        """The values that the leaves have now, each converted only when it is asked for."""
        tensors = dict(zip(self.graph.inputs, call.tensors(self.graph), strict=False))
        tensors |= {wire: self.state[name] for name, wire in self.graph.weights.items() if name in self.state}
        return {w: functools.partial(_values, t, w) for w, t in tensors.items() if not t.is_meta}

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
                state[name] = widened(torch.zeros((), dtype=own.dtype).expand(own.shape) if own.is_meta else own)
        return state

    def replay(self, call: Call, state: Mapping[str, Tensor]) -> list[Values] | None:
        """What the model itself returns in float64, or None if it cannot be run so."""
        model = self.model.module() if isinstance(self.model, torch.export.ExportedProgram) else self.model
        if type(model).__module__.startswith("hypergraph."):
            return None
        results: list[Tensor] = []
        try:
            model, args, kwargs = copy.deepcopy((model, call.args, dict(call.kwargs or {})))
            if isinstance(owner := getattr(model, "__self__", model), nn.Module):
                owner.cpu().double().load_state_dict(state)
            with torch.no_grad():
                take_apart(model(*args, **kwargs), results)
        except Exception:  # A model may refuse float64, the CPU or copying in any way.
            return None
        order = self.graph.meta.get("order", range(len(results)))
        return [to_numpy(_as_pairs(results[k])) for k in order if k < len(results)]


def widened(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def to_tensor(values: Values, like: Tensor | None = None) -> Tensor:
    tensor = torch.from_numpy(np.array(values[tuple(slice(None if step else 1) for step in values.strides)]))
    tensor = (
        tensor.expand(values.shape) if tensor.numel() < values.size > 1 << 20 else tensor.expand(values.shape).clone()
    )
    pairs = like is not None and like.is_complex() and not tensor.is_complex()
    return torch.view_as_complex(tensor) if pairs else tensor


def _as_pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _values(tensor: Tensor, wire: Wire) -> Values:
    return to_numpy(tensor if "complex" in wire.dtype else _as_pairs(tensor))
