"""Asking torch about a call: how it is spelled in other operators, and whether its result is a view."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves, tree_map

from rewrite.capturing.operators import operator_name, unbind

_SAME_GRADIENTS = frozenset(
    """addcmul addcdiv lerp smooth_l1_loss huber_loss soft_margin_loss logit xlogy glu pixel_shuffle pixel_unshuffle
    channel_shuffle rot90 trace linalg_cross _weight_norm_interface deg2rad rad2deg addr addmv count_nonzero nansum
    isin take block_diag lstm gru rnn_tanh rnn_relu upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d""".split()
)
"""Operators with kernels of their own, whose Python decompositions have the same values and gradients."""


def decompose(op: OpOverload, arguments: Mapping[str, Any], slots: Sequence[Any]) -> GraphModule | None:
    """A graph that takes the `slots` among the arguments. A composite operator *is* its decomposition."""
    from torch._decomp import decomposition_table
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import detect_fake_mode
    from torch.fx.experimental.proxy_tensor import make_fx

    if op.namespace != "aten":
        return None
    if operator_name(op) in _SAME_GRADIENTS and op in decomposition_table:
        body = decomposition_table[op]
    elif op._can_decompose():
        body = op.decompose
    else:
        return None

    def run(*examples: Any) -> Any:
        supply = iter(examples)
        args, kwargs = unbind(op, tree_map(lambda x: next(supply) if hasattr(x, "example") else x, dict(arguments)))
        return body(*args, **kwargs)

    mode = detect_fake_mode([slot.example for slot in slots])
    guards = mode.shape_env.guards if mode and mode.shape_env else []
    before = len(guards)
    try:
        # With oneDNN, a float32 LSTM would be spelled as one fused call.
        plain = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
        with mode or contextlib.nullcontext(), enable_python_dispatcher(), torch.no_grad(), plain:
            # Each argument is an object of its own, as the tracer tells them apart by identity.
            examples = [s.example.detach() if isinstance(s.example, Tensor) else s.example for s in slots]
            module: GraphModule = make_fx(run, tracing_mode="real" if mode else "fake")(*examples)
    except Exception:
        # The call then stays opaque, which the graph reports.
        return None
    return module if len(guards) == before else None


def shares_memory(op: OpOverload, examples: Mapping[str, Any], result: Any, trusts_storage: bool) -> bool:
    """Whether a call's result is a view of its first argument. That of `reshape` or `to` is only sometimes."""
    first = next(iter(examples.values()))
    if not isinstance(first, Tensor) or first.layout != torch.strided:
        return False
    if "dropout" in operator_name(op) and isinstance(result, Tensor):
        # Idle dropout returns its very argument, though its stand-in for tracing makes a copy.
        return not examples.get("train") or examples.get("p") == 0
    if not trusts_storage and _may_alias(op) and hasattr(first, "fake_mode"):
        args, kwargs = unbind(op, examples)
        with first.fake_mode:
            result = op(*args, **kwargs)
    views = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.layout == torch.strided]
    return bool(views) and views[0].untyped_storage()._cdata == first.untyped_storage()._cdata


@functools.cache
def _may_alias(op: OpOverload) -> bool:
    declared = any(r.alias_info for r in op._schema.returns)
    return declared or operator_name(op) in ("type_as", "einsum")
