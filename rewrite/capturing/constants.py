"""Tensors that no input enters: as index expressions where every entry confirms one, and else as tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import LOWEST, is_float, is_integer
from hypergraph.exact import Exact
from hypergraph.wire import Array, Wire
from rewrite.capturing.fitting import fit_integers, fit_mask
from rewrite.capturing.operators import operator_name, unbind
from rewrite.capturing.operators.complex import Complex
from rewrite.capturing.positional import is_predicate
from rewrite.capturing.sizes import dtype_name

MAX_FOLDED_ENTRIES = 1 << 25


@dataclass(eq=False)
class Recipe:
    """How torch itself computes a constant. It is followed only on demand.

    An integer or a truth value that comes from floats, such as a bucket number, depends on torch's rounding.
    """

    function: Callable[..., Any] | None
    arguments: Any = ()
    value: Any = None

    @staticmethod
    def of(tensor: Tensor) -> Recipe:
        return Recipe(None, value=tensor.detach())

    @staticmethod
    def after(op: OpOverload, arguments: Mapping[str, Any], result: Any, known: Callable[[Any], Any]) -> Recipe | None:
        """The recipe of a call's result, if it is small enough and each argument is `known`."""
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or "empty" in operator_name(op):
            return None
        if any(
            known(x) is ... for value in arguments.values() for x in (value if isinstance(value, list) else [value])
        ):
            return None
        counts = [x.numel() for x in tree_leaves(result) if isinstance(x, Tensor)]
        if not all(isinstance(count, int) and count <= MAX_FOLDED_ENTRIES for count in counts):
            return None

        def run(values: dict[str, Any]) -> Any:
            values = tree_map(lambda x: torch.device("cpu") if isinstance(x, torch.device) else x, values)
            if op._schema.is_mutable:
                values = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, values)
            args, kwargs = unbind(op, values)
            return op(*args, **kwargs)

        return Recipe(run, tree_map(known, dict(arguments)))

    def pick(self, number: int) -> Recipe:
        return Recipe(lambda results: results[number], self)

    def follow(self) -> Any:
        values: dict[Recipe, Any] = {}
        pending = [self]
        while pending:
            recipe = pending[-1]
            missing = [x for x in tree_leaves(recipe.arguments) if isinstance(x, Recipe) and x not in values]
            if missing and recipe.value is None:
                pending += missing
            elif pending.pop() not in values:
                if recipe.value is not None or recipe.function is None:
                    values[recipe] = recipe.value.cpu()
                else:
                    with torch.device("cpu"):
                        values[recipe] = recipe.function(tree_map(lambda x: _looked_up(x, values), recipe.arguments))
        self.value = values[self]
        return self.value


def _looked_up(x: Any, values: Mapping[Recipe, Any]) -> Any:
    return values[x] if isinstance(x, Recipe) else x


def settle(value: Any, recipe: Recipe | None, op: OpOverload) -> Any:
    """A constant mask or index that could not be followed symbolically, classified by its entries."""
    if recipe is None or not isinstance(value, Array) or not (value.dtype == "bool" or is_integer(value.dtype)):
        return value
    if (
        not value.wire.operands
        or is_predicate(value)
        or any(r.alias_info for r in op._schema.returns)
        and (not op._schema.is_mutable and not isinstance(value.wire.op, ops.Cast))
    ):
        return value
    rounded = any(is_float(x.dtype) for x in value.wire.operands)
    if value.dtype != "bool" and not rounded and isinstance(value.wire.op, ops.Map | ops.Cast):
        return value
    tensor = recipe.follow()
    return _fitted(tensor) or (_table(tensor) if rounded else value)


def table_of(tensor: Tensor) -> ops.Table:
    return ops.Table.of(_data(tensor), dtype_name(tensor.dtype))


def constant_array(tensor: Tensor, exact: Callable[[float, bool], Exact]) -> Array | Complex:
    if tensor.is_complex():
        return Complex(_table(tensor.resolve_conj().real), _table(tensor.resolve_conj().imag))
    data, dtype = _data(tensor), dtype_name(tensor.dtype)
    if not is_float(dtype):
        return _fitted(tensor) or _table(tensor)
    if dtype in LOWEST and data.size and (data == data.flat[0]).all():
        return b.constant(exact(float(data.flat[0]), dtype != "float64"), dtype, data.shape)
    if (mask := as_mask(tensor, exact)) is not None:
        return mask
    if dtype in LOWEST and data.size > 2 and (np.abs(data) <= 1 << 24).all() and (data == np.round(data)).all():
        counted = fit_integers(data.astype(np.int64))
        if counted is not None:
            return b.cast(counted, dtype)
    return _table(tensor)


def as_mask(tensor: Tensor, exact: Callable[[float, bool], Exact]) -> Array | None:
    """A tensor of zero and one other value, which vary in a pattern that a predicate describes."""
    data, dtype = _data(tensor), dtype_name(tensor.dtype)
    filled = data != 0
    others = data[filled]
    if sum(n > 1 for n in data.shape) < 2 or others.size in (0, data.size) or not (others == others[0]).all():
        return None
    pattern = fit_mask(filled)
    if pattern is None or dtype == "bool":
        return pattern
    value = exact(float(others[0]), dtype != "float64") if is_float(dtype) else int(others[0])
    return b.where(pattern, b.constant(value, dtype), b.constant(0, dtype))


def _data(tensor: Tensor) -> np.ndarray[Any, Any]:
    narrow = tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64)
    return (tensor.float() if narrow else tensor).numpy(force=True)


def _table(tensor: Tensor) -> Array:
    return Wire(table_of(tensor)).array


def _fitted(tensor: Tensor) -> Array | None:
    data = _data(tensor)
    if tensor.dtype == torch.bool:
        return fit_mask(data)
    found = fit_integers(data.astype(np.int64)) if tensor.dtype != torch.uint64 else None
    return None if found is None else b.cast(found, dtype_name(tensor.dtype))
