"""Stand-ins for the recurrent layers while a model is traced.

To find the shapes of a layer's results, export runs every step of it. That takes seconds for each thousand steps, and
fixes the length. A stand-in runs one step, and the real operator is put back in the exported program.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from rewrite.capturing import private

_LIBRARY = torch.library.Library("hypergraph_rewrite", "FRAGMENT")  # type: ignore[no-untyped-call]


def _one_step(real: Any, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    batch_first = rest[-1]
    steps = x.transpose(0, 1) if batch_first else x
    output, *states = real(steps[:1], *rest[:-1], False)
    # torch 2.11 traces an LSTM's last states with an axis too many.
    states = [state.new_empty(start.shape) for state, start in zip(states, private.tree_leaves(rest[0]), strict=True)]
    output = output.new_empty((steps.shape[0], *output.shape[1:]))
    return output.transpose(0, 1) if batch_first else output, *states


def _define(name: str) -> Any:
    real = getattr(torch.ops.aten, name).input
    _LIBRARY.define(name + str(private.schema(real)).removeprefix(f"aten::{name}.input"))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, functools.partial(_one_step, real), "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
    return getattr(torch.ops.hypergraph_rewrite, name).default


_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_STAND_INS = {getattr(torch, name): _define(name) for name in _NAMES}
_REAL = {_STAND_INS[getattr(torch, name)]: getattr(torch.ops.aten, name).input for name in _NAMES}


def for_tracing(function: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    """The overload for a packed sequence has its batch sizes among the arguments, and no stand-in."""
    is_padded = len(args) == 9 and isinstance(args[3], bool) and private.is_fake(args[0])
    return _STAND_INS.get(function, function) if is_padded else function


def restore_operators(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            node.target = _REAL.get(node.target, node.target)
