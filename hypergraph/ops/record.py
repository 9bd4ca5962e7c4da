"""The columns of an operator's record. Analyses read these, and need not know which operator they have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from hypergraph.errors import AxisError, RewriteError
from hypergraph.index import Ix, Shape, Symbol, substitute


class Type(NamedTuple):
    shape: Shape
    dtype: str

    def resized(self, sizes: Mapping[Symbol, Ix]) -> Type:
        return Type(tuple(substitute(n, sizes) for n in self.shape), self.dtype)


Types: TypeAlias = tuple[Type, ...]
Params: TypeAlias = tuple[tuple[str, Any], ...]
Values: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Op:
    """An operator. Its fields tell it from others of its class, and are what a file stores."""

    kind: ClassVar[str]
    """The method of an `Interpreter` that gives this operator its meaning."""
    broadcasts: ClassVar[bool] = True
    """Whether an edge may repeat it along batch axes."""
    reduces: ClassVar[bool] = False
    """Whether it folds all its target axes into one number, whatever their order."""
    entrywise: ClassVar[bool] = False
    """Whether, with no target axes, it is arithmetic on single entries."""
    ranks: ClassVar[bool] = False
    """Whether its result is distinct positions, in the order of its operand's entries."""
    variable: ClassVar[bool] = False
    """Whether it is a leaf whose value differs from one call to the next."""
    indices: ClassVar[slice] = slice(0)
    """The operands that are positions in the target axes of the first."""

    def infer(self, operands: Sequence[Type]) -> Types:
        """The types of the results, from the target axes and datatypes of the operands."""
        raise NotImplementedError

    def compute(self, operands: Sequence[Values], batch_rank: int, shape: tuple[int, ...]) -> Any:
        """The reference value, which broadcasts to `shape`. An entrywise operator's operands need only broadcast."""
        raise RewriteError(f"the reference evaluator has no value for {self.label}")

    def flops(self, arity: int, read: int, written: int) -> int:
        """The arithmetic for `arity` operands, the first with `read` entries, and a result with `written`."""
        return written

    def resized(self, sizes: Mapping[Symbol, Ix]) -> Self:
        """The same operator, with these values for the symbols in its fields."""
        return self

    @property
    def label(self) -> str:
        return str(getattr(self, "name", self.kind))

    @property
    def selects(self) -> slice | None:
        """If each entry of the result is a copy of an entry of an operand, the operands that it may come from."""
        return None

    @property
    def extreme(self) -> int:
        """1 for a maximum, −1 for a minimum, and 0 for anything else."""
        return 0

    @property
    def commutes(self) -> bool:
        """Whether the order of the operands changes neither the value nor the gradient."""
        return False

    @property
    def family(self) -> str:
        """The laws that a proof names when a step changes this operator."""
        return "maxima" if self.extreme else "associativity" if self.reduces else ""

    @property
    def jumps(self) -> bool:
        """Whether the result can move by a whole step when an operand moves by its last bit."""
        return False

    @property
    def is_effect(self) -> bool:
        """Whether it has a turn among the graph's effects, so that it is never merged, dropped or reordered."""
        return getattr(self, "serial", None) is not None

    @property
    def is_random(self) -> bool:
        return False

    def require(self, holds: bool, what: str, operands: Sequence[Type]) -> None:
        if not holds:
            found = ", ".join(f"{dtype}{list(shape)}" for shape, dtype in operands)
            raise AxisError(f"{self.label} needs {what}, but was given {found or 'nothing'}")
