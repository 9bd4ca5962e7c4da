"""Operators that fold or rank the entries along their target axes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hypergraph.index import Ix, Symbol, nonnegative, substitute
from hypergraph.ops.record import Op, Type, Types, Values

_WORTH_PLANNING = 4096
"""With fewer terms than this, finding the order of an einsum takes longer than running it."""


@dataclass(frozen=True)
class Contract(Op):
    """The product of the operands, summed over the target axes. With none of those it is a plain product."""

    kind = "contract"
    reduces = True
    entrywise = True

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(len(set(operands)) == 1 and operands[0].dtype != "bool", "numbers of one type", operands)
        return (Type((), operands[0].dtype),)

    def compute(self, operands: Sequence[Values], batch_rank: int, shape: tuple[int, ...]) -> Any:
        domain = np.broadcast_shapes(*(x.shape for x in operands))
        terms: list[Any] = []
        varying: set[int] = set()
        for x in operands:
            # An axis along which an operand repeats is left out, so that a broadcast is never stored.
            axes = [k for k, n in enumerate(x.shape) if n == 0 or (n > 1 and x.strides[k])]
            terms += [x[tuple(slice(None) if k in axes else 0 for k in range(x.ndim))], axes]
            varying.update(axes)
        kept = [k for k in range(batch_rank) if k in varying]
        repeats = math.prod(n for k, n in enumerate(domain) if k >= batch_rank and k not in varying)
        plan = len(domain) > batch_rank and math.prod(domain) > _WORTH_PLANNING
        total = np.einsum(*terms, kept, optimize=plan) * repeats
        return np.reshape(total, [n if k in varying else 1 for k, n in enumerate(domain[:batch_rank])])

    def flops(self, arity: int, read: int, written: int) -> int:
        sums = read != written
        return read * (arity if sums else max(1, arity - 1))

    @property
    def commutes(self) -> bool:
        return True


@dataclass(frozen=True)
class Reduce(Op):
    """The "max", "min" or "prod" over the target axes. On booleans, "max" is any and "min" is all."""

    kind = "reduce"
    reduces = True
    name: str

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(self.name in ("max", "min", "prod") and len(operands) == 1, "one operand", operands)
        return (Type((), operands[0].dtype),)

    def compute(self, operands: Sequence[Values], batch_rank: int, shape: tuple[int, ...]) -> Any:
        return getattr(np, self.name)(operands[0], axis=tuple(range(batch_rank, operands[0].ndim)))

    def flops(self, arity: int, read: int, written: int) -> int:
        return read

    @property
    def extreme(self) -> int:
        return {"max": 1, "min": -1}.get(self.name, 0)

    @property
    def selects(self) -> slice | None:
        return slice(None) if self.extreme else None


@dataclass(frozen=True)
class TopK(Op):
    """The positions of the `k` largest entries, largest first. If `stable`, ties go to the earlier entry.

    NaN counts as the largest, unless `nan_last`, as in an ascending sort, which ranks the negated entries.
    """

    kind = "topk"
    family = "gather and scatter"
    ranks = True
    k: Ix
    stable: bool = False
    nan_last: bool = False

    def infer(self, operands: Sequence[Type]) -> Types:
        fits = len(operands) == 1 and len(operands[0].shape) == 1 and nonnegative(operands[0].shape[0] - self.k)
        self.require(fits, f"one vector of at least {self.k} entries", operands)
        return (Type((self.k,), "int64"),)

    def compute(self, operands: Sequence[Values], batch_rank: int, shape: tuple[int, ...]) -> Any:
        (x,) = operands
        if self.nan_last:
            return np.argsort(-x, -1, kind="stable")[..., : shape[-1]]
        # numpy sorts upwards. Reversing before and after keeps ties in their order.
        from_the_end = np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1]
        return (x.shape[-1] - 1 - from_the_end)[..., : shape[-1]]

    def flops(self, arity: int, read: int, written: int) -> int:
        return 8 * read

    def resized(self, sizes: Mapping[Symbol, Ix]) -> Self:
        return dataclasses.replace(self, k=substitute(self.k, sizes))

    @property
    def jumps(self) -> bool:
        return True
