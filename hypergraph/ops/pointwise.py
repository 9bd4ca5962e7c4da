"""Operators on single entries."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hypergraph.dtypes import LOWEST, is_float, numpy_dtype
from hypergraph.errors import AxisError
from hypergraph.ops.functions import POINTWISE, Pointwise
from hypergraph.ops.record import Op, Type, Types, Values


@dataclass(frozen=True)
class Map(Op):
    """A pointwise function, by its name in `POINTWISE`."""

    kind = "map"
    entrywise = True
    name: str

    @property
    def function(self) -> Pointwise:
        if self.name not in POINTWISE:
            raise AxisError(f"there is no pointwise function called {self.name!r}")
        return POINTWISE[self.name]

    def infer(self, operands: Sequence[Type]) -> Types:
        function, count = self.function, len(operands)
        self.require(count == function.arity if function.arity else count >= 2, "other operands", operands)
        self.require(not any(t.shape for t in operands), "no target axes", operands)
        values = operands[1:] if self.name == "where" else operands
        self.require(self.name != "where" or operands[0].dtype == "bool", "a boolean condition", operands)
        self.require(len({t.dtype for t in values}) == 1, "one datatype", operands)
        self.require(function.takes(values[0].dtype), "another datatype", operands)
        return (Type((), "bool" if function.test else values[0].dtype),)

    def compute(self, operands: Sequence[Values], batch_rank: int, shape: tuple[int, ...]) -> Any:
        return self.function.numpy(*operands)

    def flops(self, arity: int, read: int, written: int) -> int:
        calls = 1 if self.function.arity else arity - 1
        return calls * written * self.function.flops

    @property
    def selects(self) -> slice | None:
        return self.function.selects

    @property
    def extreme(self) -> int:
        return self.function.extreme

    @property
    def family(self) -> str:
        return self.function.family

    @property
    def commutes(self) -> bool:
        return self.function.commutes

    @property
    def jumps(self) -> bool:
        return self.function.jumps


@dataclass(frozen=True)
class Cast(Op):
    """The operand in another datatype."""

    kind = "cast"
    entrywise = True
    dtype: str

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(len(operands) == 1 and not operands[0].shape, "one operand with no target axes", operands)
        return (Type((), self.dtype),)

    def compute(self, operands: Sequence[Values], batch_rank: int, shape: tuple[int, ...]) -> Any:
        if self.quantises:
            return super().compute(operands, batch_rank, shape)
        return operands[0].astype(numpy_dtype(self.dtype))

    @property
    def quantises(self) -> bool:
        """Whether it rounds to a float that is too narrow to stand for the reals. numpy has none of those."""
        return is_float(self.dtype) and self.dtype not in LOWEST

    @property
    def jumps(self) -> bool:
        return self.dtype not in LOWEST
