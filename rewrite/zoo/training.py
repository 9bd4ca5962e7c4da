"""A term's graph as a module to train: with buffers, and with dropout that `eval()` turns off."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn

from hypergraph import AxisError, Hypergraph, build, ops
from hypergraph.wire import Array, Wire
from rewrite.lowering import lower


def trainable(graph: Hypergraph) -> nn.Module:
    if free := sorted({s.name for wire in graph.weights.values() for s in wire.free}):
        raise AxisError(f"the weights' shapes need values for the settings {', '.join(free)}")
    training = build.argument(len(graph.inputs), (), "bool")

    def switched(wire: Wire, _: list[Array]) -> Array | None:
        """Outside training, a mask of dropout is replaced by its mean."""
        if isinstance(wire.op, ops.Draw) and wire.op.name == "bernoulli":
            return build.where(training, wire.array, dict(wire.op.params)["p"])
        return None

    random = any(isinstance(wire.op, ops.Draw) for wire in graph.effects)
    if random:
        graph = dataclasses.replace(
            graph.rebuild(switched), inputs=(*graph.inputs, training.wire), effects=graph.effects
        )
    module: nn.Module = lower(graph).module
    if random:
        module.register_forward_pre_hook(_with_mode)
    for name, value in list(module.named_parameters()):
        if name not in graph.parameters:
            path, _, last = name.rpartition(".")
            delattr(module.get_submodule(path), last)
            module.get_submodule(path).register_buffer(last, value.data)
    return module


def _with_mode(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*args, torch.tensor(module.training, device=args[0].device if args else None))
