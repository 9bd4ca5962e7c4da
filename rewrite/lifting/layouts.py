"""A tensor as a kernel sees it, and the loads and stores that one program makes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from hypergraph import index as ix
from hypergraph.dtypes import BITS, is_float
from hypergraph.index import Ix, Symbol
from rewrite.lifting import terms as t
from rewrite.lifting.errors import Unreadable
from rewrite.lifting.terms import Kind, Term


@dataclass(frozen=True, eq=False)
class Buffer:
    """The tensor that is operand `number` of a launch. Addresses count entries from its first one.

    It lies `start` entries into a block of memory that holds `room`, and that other tensors may share.
    """

    name: str
    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    start: int
    room: int

    def __str__(self) -> str:
        return f"{self.name}#{self.number}"

    @property
    def kind(self) -> Kind:
        return "float" if is_float(self.dtype) else "bool" if self.dtype == "bool" else "int"

    @property
    def limits(self) -> tuple[float, float]:
        """The range of a narrow integer. Wider ones are taken not to overflow."""
        bits, unsigned = BITS[self.dtype], self.dtype.startswith("u")
        if bits >= 32:
            return (0 if unsigned else -math.inf), math.inf
        return (0, 2**bits - 1) if unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    @property
    def span(self) -> int:
        """One more than the last address."""
        return 0 if 0 in self.shape else 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def size(self) -> int:
        return math.prod(n for n, stride in zip(self.shape, self.strides, strict=True) if stride or n == 0)

    @property
    def dense(self) -> bool:
        """Whether every address below the span is an entry."""
        return self.size == self.span

    @cached_property
    def axes(self) -> list[int]:
        """The axes along which the address changes, from the longest stride down."""
        axes = sorted((k for k, n in enumerate(self.shape) if n > 1 and self.strides[k]), key=lambda k: self.strides[k])
        covered = 0
        for k in axes:
            if self.strides[k] <= covered:
                raise Unreadable(f"the entries of {self.name} overlap in memory")
            covered += (self.shape[k] - 1) * self.strides[k]
        return axes[::-1]

    def address(self, position: Sequence[Ix]) -> Ix:
        return sum((p * stride for p, stride in zip(position, self.strides, strict=True)), 0)

    def position(self, address: Ix) -> tuple[list[Ix], Term]:
        """The entry at an address, and the condition that there is one."""
        position: list[Ix] = [0] * len(self.shape)
        for k in self.axes:
            position[k], address = address // self.strides[k], address % self.strides[k]
        inside = [t.within(p, n) for p, n in zip(position, self.shape, strict=True)]
        return position, t.every([*inside, t.equal(address, 0)])

    def gathering(self, address: Ix) -> tuple[View, list[Ix], Term]:
        """As `position`, for an address with loaded terms. The condition covers only the axes that have none.

        Such a term goes to the axis of its stride. The axes above join that one if nothing else moves along them,
        since the index may then be a flat one.
        """
        loaded = [(m, c) for m, c in ix.terms_of(address) if not all(t.is_static(a.ix) for a in m)]
        fixed, _ = self.position(rest := address - ix.from_terms(loaded))
        moves: dict[int, Ix] = {}
        for monomial, c in loaded:
            if (k := next((k for k in self.axes if c % self.strides[k] == 0), None)) is None:
                raise Unreadable(f"a loaded index into {self.name} does not follow its strides")
            moves[k] = moves.get(k, 0) + ix.from_terms([(monomial, c // self.strides[k])])
        groups: list[list[int]] = []
        for k in reversed(self.axes):
            last = groups[-1] if groups else []
            follows = last and self.strides[k] == self.strides[last[0]] * self.shape[last[0]]
            if follows and last[-1] in moves and k not in moves and fixed[k] == 0:
                last.insert(0, k)
            else:
                groups.append([k])
        view = View(self, tuple(map(tuple, reversed(groups))))
        position = view.carried([fixed[group[-1]] + moves.get(group[-1], 0) for group in view.groups])
        inside = [t.within(p, n) for p, n in zip(position, view.shape, strict=True) if t.is_static(p)]
        return view, position, t.every([*inside, t.equal(rest, self.address(fixed))])


@dataclass(frozen=True)
class View:
    """A buffer with each group of its axes joined into one."""

    buffer: Buffer
    groups: tuple[tuple[int, ...], ...]

    def __str__(self) -> str:
        return f"{self.buffer}{self.groups}"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.buffer.shape[k] for k in group) for group in self.groups)

    @property
    def limits(self) -> tuple[float, float]:
        return self.buffer.limits

    def position(self, entry: Sequence[Ix]) -> list[Ix]:
        """Where an entry of the buffer lies in the view."""
        strides = self.buffer.strides
        return [sum((entry[k] * (strides[k] // strides[group[-1]]) for k in group), 0) for group in self.groups]

    def carried(self, position: Sequence[Ix]) -> list[Ix]:
        """The entry that memory has at a position. A sum with a loaded term may run past its row, into the next.

        A loaded index that stands alone is taken to be valid, as one that torch is given has to be.
        """
        position, strides = list(position), [self.buffer.strides[group[-1]] for group in self.groups]
        for k in reversed(range(1, len(position))):
            n = self.shape[k]
            if t.is_static(position[k]) or _stays_in_axis(position[k], n):
                continue
            if strides[k - 1] != n * strides[k]:
                raise Unreadable(
                    f"an index that it works out from loaded ones may reach the gaps in {self.buffer.name}"
                )
            position[k - 1], position[k] = position[k - 1] + position[k] // n, position[k] % n
        return position


def _stays_in_axis(x: Ix, length: int) -> bool:
    """Whether an index is known to, or is as it was loaded, which is taken to."""
    value, (low, high) = t.bare(t.integer(x)), ix.bounds(x)
    if value.op == "where":
        return all(_stays_in_axis(choice.ix, length) for choice in value.args[1:])
    return value.op in ("read", "gather") or (low >= 0 and high < length)


@dataclass(frozen=True, eq=False)
class Counter:
    """The number of a step of the loop at `source`."""

    symbol: Symbol
    source: str


@dataclass(frozen=True, eq=False)
class Access:
    """A load, a store or an atomic reduction, made at each program id, step and lane at which `mask` holds.

    The mask includes the branches and loop bounds around it. `number` is its turn in the program.
    """

    kind: Literal["load", "store", "sum", "max", "min"]
    number: int
    buffer: Buffer
    address: Ix
    mask: Term
    value: Term | None
    programs: tuple[Ix, ...]
    counters: tuple[Counter, ...]
    lanes: tuple[Symbol, ...]
    source: str

    def __str__(self) -> str:
        return f"{self.kind}{self.number}"

    @property
    def limits(self) -> tuple[float, float]:
        return self.buffer.limits

    @property
    def scope(self) -> tuple[Symbol, ...]:
        """The variables that say which program makes it, and in which step."""
        return (*t.variables_of(self.programs), *(c.symbol for c in self.counters))

    @property
    def variables(self) -> tuple[Symbol, ...]:
        return (*self.scope, *self.lanes)
