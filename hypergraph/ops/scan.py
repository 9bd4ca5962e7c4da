"""The one loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hypergraph.index import Ix, Shape, Symbol, nonnegative, symbol, symbols_of
from hypergraph.ops.record import Op, Type, Types


@dataclass(frozen=True)
class Scan(Op):
    """`for start in range(max(lows), min(highs), step)`, where a step covers `length` positions.

    The operands are the carries' first values, then their next values, then the per-step outputs. All but
    the first values may use `start`, `length` and `Carry` leaves. The results are the carries' last values,
    then each per-step output joined along its first axis, whose size is `length`.
    """

    kind = "scan"
    broadcasts = False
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

    @property
    def symbols(self) -> frozenset[Symbol]:
        """Those that the loop binds."""
        return frozenset([self.start, *symbols_of(self.length)])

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
