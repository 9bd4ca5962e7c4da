"""Giving a module the parameters and buffers of the original, or new ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hypergraph.dtypes import BITS, is_float
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.wire import Wire
from rewrite.capturing import private
from rewrite.lowering.hooks import part

MOST_BYTES = 1 << 32
"""New weights that need more memory than this are made on the meta device."""


def adopt(root: nn.Module, graph: Hypergraph, original: object) -> None:
    if isinstance(original, nn.Module):
        _mirror(root, original)
    elif isinstance(original, torch.export.ExportedProgram):
        for name, value in original.state_dict.items():
            place(root, name, value)
        for name in graph.meta.get("transient", ()):
            value = original.constants[name]
            assert isinstance(value, Tensor)
            place(root, name, value)
    else:
        _create(root, graph)
    for name in graph.meta.get("transient", ()):
        owner, key = _owner(root, name)
        private.transient_buffers(owner).add(key)


def place(root: nn.Module, name: str, value: Tensor) -> None:
    owner, key = _owner(root, name)
    if isinstance(value, nn.Parameter):
        private.parameters(owner)[key] = value
    else:
        private.buffers(owner)[key] = value


def _owner(root: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, key = name.rpartition(".")
    return part(root, path), key


def _mirror(root: nn.Module, original: nn.Module) -> None:
    for path, module in original.named_modules(remove_duplicate=False):
        owner = part(root, path)
        private.parameters(owner).update(private.parameters(module))
        private.buffers(owner).update(private.buffers(module))
        private.transient_buffers(owner).update(private.transient_buffers(module))
        owner.training = module.training


def _create(root: nn.Module, graph: Hypergraph) -> None:
    shapes = {name: [n for n in wire.shape if isinstance(n, int)] for name, wire in graph.weights.items()}
    for name, wire in graph.weights.items():
        if len(shapes[name]) < len(wire.shape):
            raise RewriteError(f"cannot create the weight {name} with shape {list(wire.shape)}. Fix its sizes first.")
    total = sum(torch.Size(shapes[name]).numel() * BITS[wire.dtype] // 8 for name, wire in graph.weights.items())
    parameters, written = graph.parameters, {target for target, _ in graph.updates}
    made: dict[str, Tensor] = {}
    for name, wire in graph.weights.items():
        value = torch.zeros(
            shapes[name], dtype=getattr(torch, wire.dtype), device="meta" if total > MOST_BYTES else None
        )
        trained = is_float(wire.dtype) and name in parameters and wire not in written
        _initialise(value, name, wire, graph.meta.get("initial", {}), trained)
        made[name] = nn.Parameter(value) if trained else value
    made |= {alias: made[name] for alias, name in graph.meta.get("aliases", {}).items() if name in made}
    for name, value in made.items():
        place(root, name, value)


def _initialise(value: Tensor, name: str, wire: Wire, initial: Mapping[str, Any], trained: bool) -> None:
    """With nothing said, a matrix starts as `nn.Linear` starts one, and anything else that is trained as ones."""
    usual = ["uniform", max(1, value.shape[1:].numel()) ** -0.5] if value.dim() > 1 else ["constant", 1]
    match initial.get(name, usual if trained else ["constant", 0]):
        case ["uniform", bound] if is_float(wire.dtype):
            value.uniform_(-bound, bound)
        case ["normal", std] if is_float(wire.dtype):
            value.normal_(0, std)
        case ["constant", number]:
            value.fill_(number)
        case other:
            raise RewriteError(f"{other!r} is no way to start the weight {name}: use uniform, normal or constant")
