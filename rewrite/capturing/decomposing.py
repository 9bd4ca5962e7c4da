"""Asking torch about a call: how it is spelled in other operators, and whether its result is a view."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rewrite.capturing import private
from rewrite.capturing.operators.registry import operator_name, unbind
from rewrite.capturing.private import OpOverload, tree_leaves, tree_map
from rewrite.capturing.sizes import Sizes

_SAME_GRADIENTS = frozenset(
    """addcmul addcdiv lerp smooth_l1_loss huber_loss soft_margin_loss logit xlogy glu pixel_shuffle pixel_unshuffle
    channel_shuffle rot90 trace linalg_cross _weight_norm_interface deg2rad rad2deg addr addmv count_nonzero nansum
    isin take block_diag upsample_linear1d upsample_bilinear2d upsample_trilinear3d grid_sampler_2d
    affine_grid_generator vdot special_xlog1py special_entr renorm multi_margin_loss _unsafe_masked_index
    _chunk_cat""".split()
)
"""Operators with kernels of their own, whose Python decompositions have the same values and gradients."""

_FOR_EACH: dict[str, Callable[..., Tensor]] = {
    "addcmul": lambda x, y, z, value: x.addcmul(y, z, value=value),
    "addcdiv": lambda x, y, z, value: x.addcdiv(y, z, value=value),
    "norm": lambda x, order, dtype: torch.linalg.vector_norm(x, order, dtype=dtype),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "copy": lambda x, source, non_blocking: source,
    "zero": torch.zeros_like,
}
"""What the `_foreach` operators do to one tensor, where that is not torch's function of the same name."""


def decompose(op: OpOverload, arguments: Mapping[str, Any], slots: Sequence[Any], sizes: Sizes) -> GraphModule | None:
    """A graph that takes the `slots` among the arguments. A composite operator *is* its decomposition."""
    if op.namespace != "aten":
        return None
    if operator_name(op).startswith("_foreach_"):
        return _traced(functools.partial(_one_by_one, op), op, arguments, slots, sizes, {})
    if operator_name(op) in _SAME_GRADIENTS and private.python_decomposition(op):
        return _traced(private.python_decomposition(op), op, arguments, slots, sizes, {})
    return _traced(op.decompose, op, arguments, slots, sizes, {}) if private.is_composite(op) else None


class Decompositions:
    """Traces a call once for each layout of its arguments, as a loop makes the same call at every step."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._known: dict[Hashable, GraphModule | None] = {}

    def of(self, op: OpOverload, arguments: Mapping[str, Any], slots: Sequence[Any]) -> GraphModule | None:
        examples = [slot.example for slot in slots]
        mode = private.fake_mode_of(examples)
        if mode is None or not all(map(private.is_plain_fake, examples)):
            return decompose(op, arguments, slots, self._sizes)
        constants = repr(tree_map(lambda x: ... if hasattr(x, "example") else x, dict(arguments)))
        key = op, constants, tuple((x.shape, x.stride(), x.dtype, x.device) for x in examples)
        if key not in self._known:
            self._known[key] = decompose(op, arguments, slots, self._sizes)
        elif (module := self._known[key]) is not None:
            # Which values are views of which is read from their examples, so those are made anew.
            rerun = torch.fx.Interpreter(module, garbage_collect_values=False)
            with mode, torch.no_grad():
                rerun.run(*examples)
            for node, value in rerun.env.items():
                node.meta["val"] = value
        return self._known[key]


def _one_by_one(op: OpOverload, *args: Any, **kwargs: Any) -> list[Tensor] | None:
    """A `_foreach` operator, as a call for each tensor of its lists."""
    name = operator_name(op).removeprefix("_foreach_")
    plain = name.removesuffix("_")
    results = []
    for k in range(len(next(x for x in args if isinstance(x, list)))):
        operands = [x[k] if isinstance(x, list) else x for x in args]
        function = _FOR_EACH.get(plain) or getattr(torch, plain)
        result = function(*operands, **kwargs)
        results.append(result if plain == name else operands[0].copy_(result))
    return results if plain == name else None


def with_casts(
    op: OpOverload, arguments: Mapping[str, Any], slots: Sequence[Any], sizes: Sizes, autocast: Mapping[str, Any]
) -> GraphModule | None:
    """As `decompose`, with the casts that autocast makes. It is on for these types of device, with these datatypes."""
    # A custom operator may make calls of its own, which autocast would change unseen.
    return _traced(op, op, arguments, slots, sizes, autocast) if op.namespace == "aten" else None


def _traced(
    body: Callable[..., Any],
    op: OpOverload,
    arguments: Mapping[str, Any],
    slots: Sequence[Any],
    sizes: Sizes,
    autocast: Mapping[str, Any],
) -> GraphModule | None:
    def run(*examples: Any) -> Any:
        supply = iter(examples)
        args, kwargs = unbind(op, tree_map(lambda x: next(supply) if hasattr(x, "example") else x, dict(arguments)))
        with contextlib.ExitStack() as regions:
            for device in {x.device.type for x in examples if isinstance(x, Tensor)} - {"meta"}:
                regions.enter_context(torch.autocast(device, autocast.get(device), device in autocast, False))
            return body(*args, **kwargs)

    mode = private.fake_mode_of([slot.example for slot in slots])
    guards = mode.shape_env.guards if mode and mode.shape_env else []
    before = len(guards)
    try:
        with mode or contextlib.nullcontext(), private.python_dispatcher(), torch.no_grad():
            # Each argument is an object of its own, as the tracer tells them apart by identity.
            examples = [s.example.detach() if isinstance(s.example, Tensor) else s.example for s in slots]
            with private.size_tests() as tests:
                module: GraphModule = private.make_fx(run, "real" if mode else "fake")(*examples)
    except Exception:
        # The call then stays opaque, which the graph reports.
        return None
    # `torch.cross`, for one, is spelled by which axis has size 3. Tests against 0 and 1 only choose strides.
    unequal = [test for test in tests if getattr(test, "rel_op", "") == "!=" and {0, 1}.isdisjoint(test.args)]
    return module if len(guards) == before and all(map(sizes.certain, unequal)) else None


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
    return bool(views) and private.share_storage(views[0], first)


@functools.cache
def _may_alias(op: OpOverload) -> bool:
    declared = any(r.alias_info for r in private.schema(op).returns)
    return declared or operator_name(op) in ("type_as", "einsum")
