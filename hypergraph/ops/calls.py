"""Operators that stand for a library's call."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from hypergraph.index import Ix, Symbol
from hypergraph.ops.record import Op, Params, Type, Types


@dataclass(frozen=True)
class Defined(Op):
    """An operator that `definitions.DEFINITIONS` spells out in primitives, and that a library may run fused."""

    kind = "defined"
    name: str
    result: Type
    params: Params = ()

    def infer(self, operands: Sequence[Type]) -> Types:
        return (self.result,)

    def resized(self, sizes: Mapping[Symbol, Ix]) -> Self:
        return dataclasses.replace(self, result=self.result.resized(sizes))


@dataclass(frozen=True)
class Opaque(Op):
    """A call that is not understood, with whole arrays as operands.

    `arguments` is JSON text that places the operands among the call's other arguments. A custom,
    mutating or random call has a `serial`, as a draw has, so it is never merged, dropped or reordered.
    """

    kind = "opaque"
    broadcasts = False
    name: str
    arguments: str
    results: Types
    serial: int | None = None
    random: bool = False

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(self.serial is not None or not self.random, "a serial number, as it is random", operands)
        return self.results

    def resized(self, sizes: Mapping[Symbol, Ix]) -> Self:
        return dataclasses.replace(self, results=tuple(t.resized(sizes) for t in self.results))

    @property
    def is_random(self) -> bool:
        return self.random
