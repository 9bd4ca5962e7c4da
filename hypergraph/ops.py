"""The primitive operators. Each sees only the target axes of its operands; see `wire.Wire`."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from hypergraph.dtypes import is_integer
from hypergraph.errors import AxisError
from hypergraph.exact import Exact
from hypergraph.index import Ix, Shape, Symbol, nonnegative, symbol
from hypergraph.pointwise import POINTWISE


class Type(NamedTuple):
    shape: Shape
    dtype: str


Types: TypeAlias = tuple[Type, ...]
Params: TypeAlias = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Op:
    """An operator. Its fields are all that there is to know about it, and are what a file stores."""

    broadcasts: ClassVar[bool] = True
    """Whether an edge may repeat it along tiled axes."""

    def infer(self, operands: Sequence[Type]) -> Types:
        """The types of the results, from the target axes and datatypes of the operands."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        return str(getattr(self, "name", type(self).__name__.lower()))

    def require(self, holds: bool, what: str, operands: Sequence[Type]) -> None:
        if not holds:
            found = ", ".join(f"{dtype}{list(shape)}" for shape, dtype in operands)
            raise AxisError(f"{self.label} needs {what}, but was given {found or 'nothing'}")


@dataclass(frozen=True)
class Leaf(Op):
    """An operator with no operands."""

    broadcasts: ClassVar[bool] = False
    type: Type

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(not operands, "no operands", operands)
        return (self.type,)


@dataclass(frozen=True)
class Input(Leaf):
    """An argument, named by its position among the flattened arguments: "0", "1" and so on."""

    name: str


@dataclass(frozen=True)
class Weight(Leaf):
    """A parameter or buffer, by its `state_dict` name."""

    name: str


@dataclass(frozen=True)
class Constant(Leaf):
    """One exact number."""

    value: Exact


@dataclass(frozen=True)
class Table(Leaf):
    """A fixed array, identified by its content. On the meta device it has none, and `digest` is its name."""

    digest: str
    data: np.ndarray[Any, Any] | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def of(data: np.ndarray[Any, Any], dtype: str) -> Table:
        """`data` may be wider than `dtype`, as numpy lacks bfloat16."""
        data = np.array(data, order="C")
        data.flags.writeable = False
        digest = hashlib.sha256(str(data.dtype).encode() + data.tobytes()).hexdigest()
        return Table(Type(data.shape, dtype), digest, data)


@dataclass(frozen=True)
class Position(Leaf):
    """An endless array, read at any integer `i`: as int64 it holds `i`, and as bool `i >= 0`.

    So an `arange` and a positional mask are reindexings, and slide like any other.
    """


@dataclass(frozen=True)
class Draw(Leaf):
    """Independent random numbers. `serial` is the draw's identity and its turn among the graph's effects.

    `name` is "bernoulli" (one with probability `p`, else zero), "uniform" (in [0, 1)) or "normal".
    """

    name: str
    serial: int
    params: Params = ()


@dataclass(frozen=True)
class Carry(Leaf):
    """Inside a scan, the value of carry `slot` at the start of a step."""

    loop: Symbol
    slot: int


@dataclass(frozen=True)
class Map(Op):
    """A function from `pointwise.POINTWISE`."""

    name: str

    def infer(self, operands: Sequence[Type]) -> Types:
        function = POINTWISE.get(self.name)
        if function is None:
            raise AxisError(f"there is no pointwise function called {self.name!r}")
        count = len(operands)
        self.require(count == function.arity if function.arity else count >= 2, "other operands", operands)
        self.require(not any(t.shape for t in operands), "no target axes", operands)
        values = operands[1:] if self.name == "where" else operands
        self.require(self.name != "where" or operands[0].dtype == "bool", "a boolean condition", operands)
        self.require(len({t.dtype for t in values}) == 1, "one datatype", operands)
        self.require(function.takes(values[0].dtype), "another datatype", operands)
        return (Type((), "bool" if function.test else values[0].dtype),)


@dataclass(frozen=True)
class Cast(Op):
    """The operand in another datatype."""

    dtype: str

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(len(operands) == 1 and not operands[0].shape, "one operand with no target axes", operands)
        return (Type((), self.dtype),)


@dataclass(frozen=True)
class Contract(Op):
    """The product of the operands, summed over the target axes. With none of those it is a plain product."""

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(len(set(operands)) == 1 and operands[0].dtype != "bool", "numbers of one type", operands)
        return (Type((), operands[0].dtype),)


@dataclass(frozen=True)
class Reduce(Op):
    """The "max", "min" or "prod" over the target axes. On booleans, "max" is any and "min" is all."""

    name: str

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(self.name in ("max", "min", "prod") and len(operands) == 1, "one operand", operands)
        return (Type((), operands[0].dtype),)


@dataclass(frozen=True)
class Concat(Op):
    """The operands end to end along their one target axis."""

    def infer(self, operands: Sequence[Type]) -> Types:
        fits = len({t.dtype for t in operands}) == 1 and all(len(t.shape) == 1 for t in operands)
        self.require(fits, "vectors of one datatype", operands)
        return (Type((sum((t.shape[0] for t in operands), 0),), operands[0].dtype),)


@dataclass(frozen=True)
class Gather(Op):
    """`source[i, j, ...]`, with one integer operand for each target axis of the source. None is negative."""

    def infer(self, operands: Sequence[Type]) -> Types:
        fits = len(operands) > 1 and len(operands[0].shape) == len(operands) - 1
        fits = fits and all(not t.shape and is_integer(t.dtype) for t in operands[1:])
        self.require(fits, "a source and one integer for each of its target axes", operands)
        return (Type((), operands[0].dtype),)


@dataclass(frozen=True)
class Scatter(Op):
    """From `base[n]`, `index[k]` and `source[k]`: `base`, with `source` written or added at `index`."""

    add: bool

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(len(operands) == 3 and all(len(t.shape) == 1 for t in operands), "three vectors", operands)
        base, index, source = operands
        fits = is_integer(index.dtype) and index.shape == source.shape and base.dtype == source.dtype
        self.require(fits, "a base, integer positions and a value for each position", operands)
        return (base,)


@dataclass(frozen=True)
class TopK(Op):
    """The positions of the `k` largest entries, largest first. If `stable`, ties go to the earlier entry."""

    k: Ix
    stable: bool = False

    def infer(self, operands: Sequence[Type]) -> Types:
        fits = len(operands) == 1 and len(operands[0].shape) == 1 and nonnegative(operands[0].shape[0] - self.k)
        self.require(fits, f"one vector of at least {self.k} entries", operands)
        return (Type((self.k,), "int64"),)


@dataclass(frozen=True)
class Defined(Op):
    """An operator that `definitions.DEFINITIONS` spells out in primitives, and that a library may run fused."""

    name: str
    result: Type
    params: Params = ()

    def infer(self, operands: Sequence[Type]) -> Types:
        return (self.result,)


@dataclass(frozen=True)
class Opaque(Op):
    """A call that is not understood, with whole arrays as operands.

    `arguments` is JSON text that places the operands among the call's other arguments. A custom,
    mutating or random call has a `serial`, as a draw has, so it is never merged, dropped or reordered.
    """

    broadcasts: ClassVar[bool] = False
    name: str
    arguments: str
    results: Types
    serial: int | None = None
    random: bool = False

    def infer(self, operands: Sequence[Type]) -> Types:
        self.require(self.serial is not None or not self.random, "a serial number, as it is random", operands)
        return self.results


@dataclass(frozen=True)
class Scan(Op):
    """`for start in range(max(lows), min(highs), step)`, where a step covers `length` positions.

    The operands are the carries' first values, then their next values, then the per-step outputs. All but
    the first values may use `start`, `length` and `Carry` leaves. The results are the carries' last values,
    then each per-step output joined along its first axis, whose size is `length`.
    """

    broadcasts: ClassVar[bool] = False
    name: str
    lows: Shape
    highs: Shape
    step: int
    carries: int

    @property
    def start(self) -> Symbol:
        return symbol(self.name, "loop", self.lows, tuple(high - 1 for high in self.highs))

    @property
    def length(self) -> Ix:
        """`min(step, min(highs) - start)`, as a symbol of its own."""
        if self.step == 1:
            return 1
        left = (high - self.start.ix for high in self.highs)
        return symbol(f"{self.name}_len", "loop", (1,), (self.step, *left)).ix

    def infer(self, operands: Sequence[Type]) -> Types:
        count, outputs = self.carries, operands[2 * self.carries :]
        self.require(bool(self.lows and self.highs) and self.step > 0, "a range and a positive step", operands)
        fits = 0 <= 2 * count <= len(operands) and list(operands[:count]) == list(operands[count : 2 * count])
        self.require(fits, "carries that keep their types", operands)
        whole = self.highs[0] - self.lows[0]
        if outputs:
            fits = len(self.lows) == len(self.highs) == 1 and nonnegative(whole)
            fits = fits and all(t.shape[:1] == (self.length,) for t in outputs)
            self.require(fits, "one range, and per-step outputs as long as a step", operands)
        return (*operands[:count], *(Type((whole, *t.shape[1:]), t.dtype) for t in outputs))
