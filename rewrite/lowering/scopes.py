"""The variables of a program that is being written, and the open loops that its lines go into."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from hypergraph import ops
from hypergraph.index import Ix, Shape, Symbol, compute, positions, product, symbols_of
from hypergraph.wire import Array, Wire
from rewrite.lowering.code import Line, Names, names_in, spell, tupled

Dims: TypeAlias = Sequence[Sequence[int]]
"""The dimensions of a tensor, each as the axes of an array that are merged into it."""


@dataclass(eq=False)
class Scope:
    """The function's own level, or the body of a loop."""

    symbols: dict[Symbol, str] = field(default_factory=dict)
    lines: list[Line] = field(default_factory=list)
    values: dict[Wire, Array] = field(default_factory=dict)
    """The wires that are done, each as a reindexing of a variable, a constant or positions."""
    bound: dict[str, str] = field(default_factory=dict)
    """Variables by the text that they were given, so that it is written once."""
    called: dict[Hashable, list[str]] = field(default_factory=dict)
    """The variables of each of the model's own calls that has been made again."""


class Scopes:
    """A line goes into the outermost scope that has all the names it uses, which hoists what is invariant."""

    def __init__(self, names: Names, floating: str | None) -> None:
        self.names = names
        self.floating = floating
        """The datatype that is spelt `dtype`, and so follows the arguments."""
        self.stack = [Scope()]
        self.levels: dict[str, int] = {"device": 0, "dtype": 0, "in_place": 0}
        self.counts: dict[str, float] = {}
        """The number of entries that each variable keeps alive."""
        self.owned: set[str] = set()
        """Variables that hold a dense tensor which the program made itself."""
        self.starts: set[str] = set()
        """The loop counters."""
        self.compiled = False
        """Whether the code will run under torch.compile."""
        self.hint, self.comment = "t", ""

    @property
    def depth(self) -> int:
        return len(self.stack) - 1

    @property
    def symbols(self) -> dict[Symbol, str]:
        return {s: name for scope in self.stack for s, name in scope.symbols.items()}

    def value(self, wire: Wire) -> Array | None:
        """What holds a wire, if that is done. A loop hides those outside it that have the same counter."""
        for scope in reversed(self.stack):
            if wire in scope.values or not wire.free.isdisjoint(scope.symbols):
                return scope.values.get(wire)
        return None

    def spell(self, x: Ix, more: Mapping[Symbol, str] | None = None) -> str:
        return str(x) if isinstance(x, int) else spell(x, {**self.symbols, **(more or {})})

    def sizes(self, shape: Iterable[Ix]) -> str:
        return tupled(map(self.spell, shape))

    def dtype(self, dtype: str) -> str:
        return "dtype" if dtype == self.floating else f"torch.{dtype}"

    def made(self, dtype: str) -> str:
        """The keyword arguments of a call that makes a tensor."""
        return f"dtype={self.dtype(dtype)}, device=device"

    def level(self, text: str) -> int:
        return max((self.levels.get(name, 0) for name in names_in(text)), default=0)

    def declare(self, hint: str, level: int, shape: Iterable[Ix] = (), shares: Iterable[str] = ()) -> str:
        name, count = self.names.new(hint), product(shape)
        unbounded = any(s.kind == "size" for s in symbols_of(count))
        self.levels[name] = level
        self.counts[name] = max([math.inf if unbounded else nominal(count), *(self.counts.get(x, 0) for x in shares)])
        return name

    def bind(self, text: str, hint: str, shape: Iterable[Ix] = (), shares: Sequence[str] = ()) -> str:
        """A variable for an expression that is never overwritten."""
        if text.isidentifier():
            return text
        level = self.level(text)
        scope = self.stack[level]
        if text not in scope.bound:
            scope.bound[text] = self.declare(hint, level, shape, shares)
            scope.lines.append(Line((scope.bound[text],), text, shares=tuple(shares), is_view=bool(shares)))
        return scope.bound[text]

    def assign(
        self, line: Line | str, shape: Shape, dims: Dims, dtype: str, owned: bool = True, hint: str = ""
    ) -> Array:
        """Give a line a new variable as its target. The result is the array of `shape` that the variable holds."""
        line = Line((), line) if isinstance(line, str) else line
        level = self.level(line.text)
        name = self.declare(hint or self.hint, level, extents(shape, dims), line.shares)
        line.targets, line.comment, self.comment = (name,), self.comment, ""
        self.stack[level].lines.append(line)
        if owned:
            self.owned.add(name)
        return held(name, shape, dims, dtype)


def held(name: str, shape: Shape, dims: Dims, dtype: str) -> Array:
    """The array that a variable holds. It ignores the axes that are not in `dims`."""
    index, at = [], positions(shape)
    for group in dims:
        flat: Ix = 0
        for k in group:
            flat = flat * shape[k] + at[k]
        index.append(flat)
    return Array(Wire(ops.Input(ops.Type(extents(shape, dims), dtype), name)), tuple(index), shape)


def whole(name: str, kind: ops.Type) -> Array:
    """The array that a variable holds in its own shape."""
    return held(name, kind.shape, apart(range(len(kind.shape))), kind.dtype)


def variable(x: Array) -> str | None:
    return x.wire.op.name if isinstance(x.wire.op, ops.Input) else None


def extents(shape: Shape, dims: Dims) -> Shape:
    return tuple(product(shape[k] for k in group) for group in dims)


def apart(axes: Iterable[int]) -> list[tuple[int, ...]]:
    """A dimension for each axis."""
    return [(k,) for k in axes]


def _typical(x: Ix) -> dict[Symbol, int]:
    return {
        s: int(max(s.least, min(s.most, 128))) if s.kind != "axis" and s.least > 0 else (128 if s.kind == "size" else 0)
        for s in symbols_of(x)
    }


def nominal(x: Ix) -> int:
    """A typical value of a size, for choices that affect only speed."""
    return int(compute(x, _typical(x)))


def flat_index(x: Array) -> Ix:
    """Where each entry of `x` lies in its wire, in row-major order."""
    flat: Ix = 0
    for part, extent in zip(x.index, x.wire.shape, strict=True):
        flat = flat * extent + part
    return flat


def used(x: Array) -> list[int]:
    """The axes along which `x` varies, from the slowest in memory to the fastest, if its wire is contiguous."""
    flat = flat_index(x)
    origin = _typical(flat)

    def stride(k: int) -> float:
        (position,) = symbols_of(positions(x.shape)[k])
        steps = (1, max(1, nominal(x.shape[k]) - 1))
        moves = (abs(compute(flat, origin | {position: n}) - compute(flat, origin)) / n for n in steps)
        return float(next((move for move in moves if move), 0))

    axes = [k for k in range(x.rank) if x.shape[k] != 1 and x.uses(k)]
    return axes if isinstance(x.wire.op, ops.Position) else sorted(axes, key=lambda k: -stride(k))


def volume(x: Array) -> int:
    """About how many different entries `x` has."""
    return nominal(product(x.shape[k] for k in range(x.rank) if x.uses(k)))


def layout(xs: Sequence[Array], also: Iterable[int] = ()) -> list[int]:
    """The axes that any array uses, and `also`, in the order that the largest has them in memory."""
    order: list[int] = []
    ranked = sorted(xs, key=lambda x: (isinstance(x.wire.op, ops.Position), -volume(x)))
    for axes in [*map(used, ranked), *([k] for k in also)]:
        for n, k in enumerate(axes):
            if k not in order:
                low = max((order.index(j) + 1 for j in axes[:n]), default=0)
                high = min((order.index(j) for j in axes[n:] if j in order), default=len(order))
                order.insert(max((p + 1 for p in range(low, high) if order[p] < k), default=low), k)
    return order
