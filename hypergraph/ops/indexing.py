"""Operators that move entries about. Those that follow positions alone are reindexings, and no operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hypergraph.dtypes import is_integer
from hypergraph.errors import AxisError
from hypergraph.ops.record import Op, Type, Types, Values


@dataclass(frozen=True)
class Concat(Op):
    """The operands end to end along their one target axis."""

    kind = "concat"
    family = "bifunctoriality"

    def infer(self, operands: Sequence[Type]) -> Types:
        fits = len({t.dtype for t in operands}) == 1 and all(len(t.shape) == 1 for t in operands)
        self.require(fits, "vectors of one datatype", operands)
        return (Type((sum((t.shape[0] for t in operands), 0),), operands[0].dtype),)

    def compute(self, operands: Sequence[Values], batch_rank: int, shape: tuple[int, ...]) -> Any:
        return np.concatenate(operands, -1)

    @property
    def selects(self) -> slice | None:
        return slice(None)


@dataclass(frozen=True)
class Gather(Op):
    """`source[i, j, ...]`, with one integer operand for each target axis of the source. None is negative."""

    kind = "gather"
    family = "gather and scatter"
    indices = slice(1, None)

    def infer(self, operands: Sequence[Type]) -> Types:
        fits = len(operands) > 1 and len(operands[0].shape) == len(operands) - 1
        fits = fits and all(not t.shape and is_integer(t.dtype) for t in operands[1:])
        self.require(fits, "a source and one integer for each of its target axes", operands)
        return (Type((), operands[0].dtype),)

    def compute(self, operands: Sequence[Values], batch_rank: int, shape: tuple[int, ...]) -> Any:
        source, *indices = operands
        _check_indices(indices, source.shape[batch_rank:])
        return source[(*np.indices(shape, sparse=True), *indices)]

    @property
    def selects(self) -> slice | None:
        return slice(1)


@dataclass(frozen=True)
class Scatter(Op):
    """From `base[n]`, `index[k]` and `source[k]`: `base`, with `source` written or added at `index`."""

    kind = "scatter"
    family = "gather and scatter"
    indices = slice(1, 2)
    add: bool

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(len(operands) == 3 and all(len(t.shape) == 1 for t in operands), "three vectors", operands)
        base, index, source = operands
        fits = is_integer(index.dtype) and index.shape == source.shape and base.dtype == source.dtype
        self.require(fits, "a base, integer positions and a value for each position", operands)
        return (base,)

    def compute(self, operands: Sequence[Values], batch_rank: int, shape: tuple[int, ...]) -> Any:
        base, index, source = operands
        _check_indices([index], base.shape[-1:])
        result, at = base.copy(), (*np.indices(index.shape, sparse=True)[:-1], index)
        if self.add:
            np.add.at(result, at, source)
        else:
            result[at] = source
        return result

    @property
    def selects(self) -> slice | None:
        return None if self.add else slice(0, None, 2)


def _check_indices(indices: Sequence[Values], extents: Sequence[int]) -> None:
    for index, extent in zip(indices, extents, strict=True):
        if index.size and not 0 <= index.min() <= index.max() < extent:
            raise AxisError(f"indices from {index.min()} to {index.max()} do not fit an axis of size {extent}")
