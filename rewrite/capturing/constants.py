"""Tensors that no input enters: as index expressions where every entry confirms one, and else as tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import LOWEST, is_float, is_integer
from hypergraph.exact import Exact
from hypergraph.wire import Array, Wire
from rewrite.capturing import private
from rewrite.capturing.casts import may_round
from rewrite.capturing.fitting import fit_integers, fit_mask
from rewrite.capturing.operators.complex import Complex
from rewrite.capturing.operators.registry import operator_name, unbind
from rewrite.capturing.positional import is_predicate
from rewrite.capturing.private import OpOverload, tree_leaves, tree_map, tree_map_only
from rewrite.capturing.sizes import dtype_name

MAX_FOLDED_ENTRIES = 1 << 25
_MAX_MASK_ENTRIES = 1 << 20
_LOWEST_BIAS = -1000
"""A mask that fills with less stays a selection, in which the checker can read the fill as −∞."""
_LONG_DIAGONAL = 256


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
        varies = torch.Tag.nondeterministic_seeded in op.tags or any(s in operator_name(op) for s in ("empty", "file"))
        if op.namespace != "aten" or varies:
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
            if private.schema(op).is_mutable:
                values = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, values)
            args, kwargs = unbind(op, values)
            return op(*args, **kwargs)

        return Recipe(run, tree_map(known, dict(arguments)))

    @staticmethod
    def filled(value: Any, like: Any) -> Recipe | None:
        """The recipe of a constant array, such as `torch.ones_like` makes from a tensor that has none."""
        number = b.value_of(value) if isinstance(value, Array) else None
        if number not in (0, 1) or not isinstance(count := like.numel(), int) or count > MAX_FOLDED_ENTRIES:
            return None
        return Recipe(lambda _: torch.full(like.shape, int(number == 1), dtype=like.dtype))

    def pick(self, number: int) -> Recipe:
        return Recipe(lambda results: results[number], self)

    def with_write(self, value: Recipe, whole: Tensor, view: Tensor) -> Recipe:
        """This tensor after `value` is stored in a view of it. `whole` and `view` give the layout in memory."""
        size, strides, part = whole.shape, whole.stride(), (view.shape, view.stride(), view.storage_offset())

        def run(both: list[Tensor]) -> Tensor:
            result = torch.empty_strided(size, strides, dtype=both[0].dtype).copy_(both[0])
            result.as_strided(*part).copy_(both[1])
            return result

        return Recipe(run, [self, value])

    def follow(self) -> Any:
        needs: dict[Recipe, list[Recipe]] = {}
        pending = [self]
        while pending:
            if (recipe := pending.pop()) not in needs:
                arguments = tree_leaves(recipe.arguments) if recipe.value is None else ()
                needs[recipe] = [x for x in arguments if isinstance(x, Recipe)]
                pending += needs[recipe]
        readers = Counter(x for inputs in needs.values() for x in inputs)
        values: dict[Recipe, Any] = {}
        for recipe in TopologicalSorter(needs).static_order():
            if recipe.value is None and recipe.function is not None:
                with torch.device("cpu"):
                    values[recipe] = recipe.function(tree_map_only(Recipe, values.__getitem__, recipe.arguments))
            else:
                values[recipe] = recipe.value.cpu()
            for x in needs[recipe]:
                readers[x] -= 1
                if not readers[x]:
                    del values[x]
        self.value = values[self]
        return self.value


def rounded(value: Any, recipe: Recipe | None, name: str, exact: Callable[[float, bool], Exact]) -> Any:
    """A constant whole number or truth value that has just come from floats, or floats that are too narrow for
    the integers that they have just come from, as torch finds them."""
    if recipe is None or not isinstance(value, Array):
        return value
    if value.dtype in ("float16", "bfloat16") and may_round(value.wire):
        return constant_array(recipe.follow(), exact)
    if not any(is_float(x.dtype) for x in value.wire.operands):
        return value
    if is_float(value.dtype) and name not in ("floor", "ceil", "round", "trunc", "floor_divide"):
        return value
    return constant_array(recipe.follow(), exact)


def classified(value: Array, recipe: Recipe, exact: Callable[[float, bool], Exact]) -> Array:
    """A constant mask or index that could not be followed symbolically, as its entries describe it."""
    wire = value.wire
    if not wire.operands or is_predicate(value):
        return value
    if value.dtype == "bool" or is_integer(value.dtype):
        return _fitted(recipe.follow()) or value
    selects = wire.op == ops.Map("where") and not (is_predicate(wire.operands[0]) and not wire.inputs[2].operands)
    if value.dtype in LOWEST and (selects or isinstance(wire.op, ops.Concat | ops.Scatter)):
        return as_mask(recipe.follow(), exact) or _irregular_mask(recipe.follow()) or value
    return value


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
    if mask := as_mask(tensor, exact) or _irregular_mask(tensor):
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


def _irregular_mask(tensor: Tensor) -> Array | None:
    """A table of zero and one negative value, such as Swin's. It is one wire however its axes are split or repeated."""
    data = _data(tensor)
    if not data.size or not _LOWEST_BIAS < data.min() < 0 or not np.isin(data, (0, data.min())).all():
        return None
    varying = [bool((data != data.take([0], k)).any()) for k in range(data.ndim)]
    core = data[tuple(slice(None) if varies else slice(1) for varies in varying)]
    if sum(varying) < 2 or core.size > _MAX_MASK_ENTRIES:
        return None
    # Adding zero turns −0 into 0.
    table = ops.Table.of(core.ravel() + core.dtype.type(0), dtype_name(tensor.dtype))
    return Wire(table).array.reshape(core.shape).expand(data.shape)


def _data(tensor: Tensor) -> np.ndarray[Any, Any]:
    narrow = tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64)
    return (tensor.float() if narrow else tensor).numpy(force=True)


def _table(tensor: Tensor) -> Array:
    """A large table that is constant along its diagonals, as relative positions are, keeps one entry for each."""
    is_large = tensor.dim() >= 2 and min(tensor.shape[-2:]) >= _LONG_DIAGONAL
    if is_large and torch.equal(tensor[..., 1:, 1:], tensor[..., :-1, :-1]):
        line = _table(torch.cat([tensor[..., 1:, 0].flip(-1), tensor[..., 0, :]], -1))
        return line.reindex(tensor.shape, lambda *p: (*p[:-2], p[-1] - p[-2] + tensor.shape[-2] - 1))
    return Wire(table_of(tensor)).array


def _fitted(tensor: Tensor) -> Array | None:
    data = _data(tensor)
    if tensor.dtype == torch.bool:
        return fit_mask(data)
    found = fit_integers(data.astype(np.int64)) if tensor.dtype != torch.uint64 else None
    return None if found is None else b.cast(found, dtype_name(tensor.dtype))
