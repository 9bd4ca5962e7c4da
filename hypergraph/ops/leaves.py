"""Operators with no operands."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Self

import numpy as np

from hypergraph.dtypes import is_float
from hypergraph.exact import Exact
from hypergraph.index import Ix, Symbol
from hypergraph.ops.record import Op, Params, Type, Types, Values


@dataclass(frozen=True)
class Leaf(Op):
    """An operator with no operands."""

    broadcasts = False
    type: Type

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(not operands, "no operands", operands)
        return (self.type,)

    def resized(self, sizes: Mapping[Symbol, Ix]) -> Self:
        return dataclasses.replace(self, type=self.type.resized(sizes))


@dataclass(frozen=True)
class Input(Leaf):
    """An argument, named by its position among the flattened arguments: "0", "1" and so on."""

    kind = "input"
    variable = True
    name: str


@dataclass(frozen=True)
class Weight(Leaf):
    """A parameter or buffer, by its `state_dict` name."""

    kind = "weight"
    variable = True
    name: str


@dataclass(frozen=True)
class Constant(Leaf):
    """One exact number."""

    kind = "constant"
    value: Exact

    def compute(self, operands: Sequence[Values], batch_rank: int, shape: tuple[int, ...]) -> Any:
        if isinstance(self.value, Fraction) and not is_float(self.type.dtype):
            return self.value.numerator
        return float(self.value)


@dataclass(frozen=True)
class Divisor(Constant):
    """The constant `1 / c`, where the model divides by `c`. In floats, `x / 7` is not `x * (1 / 7)`."""


@dataclass(frozen=True)
class Table(Leaf):
    """A fixed array, identified by its content. On the meta device it has none, and `digest` is its name."""

    kind = "table"
    digest: str
    data: Values | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def of(data: Values, dtype: str) -> Table:
        """`data` may be wider than `dtype`, as numpy lacks bfloat16."""
        data = np.array(data, order="C")
        data.flags.writeable = False
        digest = hashlib.sha256(str(data.dtype).encode() + data.tobytes()).hexdigest()
        return Table(Type(data.shape, dtype), digest, data)

    def compute(self, operands: Sequence[Values], batch_rank: int, shape: tuple[int, ...]) -> Any:
        return super().compute(operands, batch_rank, shape) if self.data is None else self.data


@dataclass(frozen=True)
class Position(Leaf):
    """An endless array, read at any integer `i`: as int64 it holds `i`, and as bool `i >= 0`.

    So an `arange` and a positional mask are reindexings, and slide like any other.
    """

    kind = "position"


@dataclass(frozen=True)
class Draw(Leaf):
    """Independent random numbers. `serial` is the draw's identity and its turn among the graph's effects.

    `name` is "bernoulli" (one with probability `p`, else zero), "uniform" (in [0, 1)) or "normal".
    """

    kind = "draw"
    variable = True
    name: str
    serial: int
    params: Params = ()

    @property
    def is_random(self) -> bool:
        return True

    def sample(self, seed: int, shape: tuple[int, ...]) -> Values:
        generator = np.random.default_rng([seed, self.serial])
        if self.name == "normal":
            return generator.standard_normal(shape)
        uniform = generator.random(shape)
        return uniform < float(dict(self.params)["p"]) if self.name == "bernoulli" else uniform


@dataclass(frozen=True)
class Carry(Leaf):
    """Inside a scan, the value of carry `slot` at the start of a step."""

    kind = "carry"
    loop: Symbol
    slot: int
