"""The open loops of a tile program that is being built. Each statement goes into the outermost one that it can."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from fractions import Fraction

from hypergraph.build import POSITION, value_of
from hypergraph.index import (
    Atom,
    Floor,
    Ix,
    Shape,
    Symbol,
    axis,
    interval,
    nonnegative,
    product,
    substitute,
    symbols_of,
    terms_of,
)
from hypergraph.passes.axes import axes_of, keep
from hypergraph.wire import Array, Wire
from rewrite.lowering.kernels import tiles
from rewrite.lowering.kernels.reading import is_immediate, is_in_memory, resolve, without_padding
from rewrite.lowering.kernels.tiles import HALVES, Axes, Buffer, Expression, Obstacle, Read, Tile
from rewrite.lowering.positional import Predicate

_DATATYPES = ("float64", "float32", *HALVES, "bool", "int64", "int32", "int16", "int8", "uint8")


def stem(hint: str) -> str:
    return "_".join(re.findall("[a-z]+", hint.lower()))[-24:].lstrip("_") or "tile"


def cast(x: Expression, dtype: str) -> Expression:
    return x if x.dtype == dtype else tiles.Call(dtype, "cast", operands=(x,))


@dataclass(frozen=True)
class Language:
    """What a tile program has to know of its printer."""

    functions: Container[str]
    """The pointwise functions that it can spell. Others are made from these."""
    addresses: Callable[[Wire], Shape]
    """Where each entry of a wire lies in its buffer, in terms of the wire's positions."""
    has_tensors: bool = False
    """Whether a tile is a library's tensor, and not registers.

    Then it keeps its datatype, can be read at any index and can be passed to the library, and there is no grid.
    """


@dataclass(frozen=True)
class Held:
    """A value in a tile, whose axes are the axes `dims` of the wire or array that it stands for."""

    tile: Tile
    dims: tuple[int, ...]

    def at(self, point: Shape) -> Read:
        return Read(self.tile.dtype, self.tile, tuple(point[k] for k in self.dims))


@dataclass
class Block:
    symbols: set[Symbol] = field(default_factory=set)
    statements: list[tiles.Statement] = field(default_factory=list)
    values: dict[Wire | Array, Held] = field(default_factory=dict)


class Blocks:
    def __init__(self, language: Language) -> None:
        self.language = language
        self.stack = [Block()]
        self.buffers: dict[Wire, Buffer] = {}
        self.known: dict[Symbol, Ix] = {}
        """The lengths of steps that are all full, and the counters of loops with one step."""
        self.turns: dict[Symbol, Ix] = {}
        """Each counter, and each length that is known, in terms of numbers of steps."""
        self.compares = False
        """Whether the kernel compares floats, so that it has to round them as torch does."""
        self._levels: dict[Tile, int] = {}
        self._numbers = itertools.count(1)
        self._order: dict[Symbol, int] = {}

    @property
    def inner(self) -> set[Symbol]:
        """The counters and lengths of the open loops."""
        return {s for block in self.stack for s in block.symbols}

    def working(self, dtype: str) -> str:
        """The datatype that arithmetic is done in."""
        if self.language.has_tensors:
            return dtype
        if dtype not in _DATATYPES:
            raise Obstacle(f"it works in {dtype}")
        return "float32" if dtype in HALVES else dtype

    def resolve(self, x: Array, spelling: Callable[[Wire], None] = lambda _: None) -> Array:
        """`x` as something that the language can read."""
        return x if self.language.has_tensors else resolve(x, self.inner, spelling)

    def name(self, hint: str) -> str:
        """An identifier from any text. It ends in a number, so it is no keyword or library name of any language."""
        return f"{stem(hint)}_{next(self._numbers)}"

    def simplified(self, x: Ix) -> Ix:
        terms = terms_of(substitute(x, self.known))
        return sum((c * product(map(self._aligned, monomial)) for monomial, c in terms), 0)

    def _aligned(self, atom: Atom) -> Ix:
        """A quotient such as `(start + i) // 64` is the same all through a tile that starts at a multiple of 64."""
        if not isinstance(atom, Floor) or self.turns.keys().isdisjoint(atom.symbols):
            return atom.ix
        varying = symbols_of(substitute(atom.ix, self.turns))
        return substitute(atom.ix, {s: 0 for s in atom.symbols - varying if s.kind == "axis"})

    def point(self, shape: Iterable[Ix]) -> Shape:
        """A new axis for each extent, or zero where that is one."""
        point: list[Ix] = []
        for length in map(self.simplified, shape):
            if length == 1:
                point.append(0)
                continue
            new = tiles.new_axis(f"i{len(self._order)}", length)
            self._order[new] = len(self._order)
            point.append(new.ix)
        return tuple(point)

    def axes(self, symbols: Iterable[Symbol]) -> Axes:
        """The axes among some symbols, oldest first."""
        return tuple(sorted((s for s in symbols if s.kind == "axis"), key=self._order.__getitem__))

    def axes_of(self, point: Shape) -> Axes:
        return self.axes(s for part in point for s in symbols_of(part))

    def level(self, symbols: Iterable[Symbol], read: Iterable[Tile] = ()) -> int:
        """The innermost block that holds any of these."""
        needed = set(symbols)
        needed.update(s for a in self.axes(needed) for s in symbols_of(tiles.extent(a)))
        of_symbols = (k for k, block in enumerate(self.stack) if not needed.isdisjoint(block.symbols))
        return max([0, *of_symbols, *(self._levels[tile] for tile in read)])

    def level_of(self, value: Expression) -> int:
        return self.level(value.symbols, (tile for tile, _ in tiles.tile_reads(value)))

    def assign(self, value: Expression, hint: str, axes: Axes | None = None, level: int | None = None) -> Read:
        """A new tile. By default it has the axes along which the value varies."""
        tile = Tile(self.name(hint), value.dtype, self.axes(value.symbols) if axes is None else axes)
        self._levels[tile] = self.level_of(value) if level is None else level
        self.stack[self._levels[tile]].statements.append(tiles.Assign(tile, value))
        return tiles.whole(tile)

    def hold(self, key: Wire | Array, value: Read, point: Shape, level: int | None = None) -> Held:
        """Record that the entry of `key` at `point` is a read of a tile, which changes at each step of `level`."""
        assert isinstance(value.source, Tile)
        if level is not None:
            self._levels[value.source] = level
        held = Held(value.source, tuple(map(point.index, value.index)))
        self.stack[self.level(key.free, [value.source])].values[key] = held
        return held

    def held(self, key: Wire | Array) -> Held | None:
        """A loop hides what those outside it hold for the same counter."""
        return next((block.values[key] for block in self.stack[self.level(key.free) :] if key in block.values), None)

    def is_ready(self, x: Array) -> bool:
        """Whether nothing remains to be computed for a resolved array."""
        if self.held(x.wire) is not None or is_immediate(x) or is_in_memory(x, self.inner):
            return True
        return not self.language.has_tensors and without_padding(x, self.inner) is not None

    def read(self, x: Array, point: Shape) -> Expression:
        """The entry of an array that is ready. It may have 16 bits where the array was widened from those."""
        x = self.resolve(x)
        if (held := self.held(x.wire)) is not None:
            return held.at(tuple(map(self.simplified, x.at(point))))
        return self._immediate(x, point) if is_immediate(x) else self._loaded(x, point)

    def operand(self, x: Array, point: Shape) -> Expression:
        return cast(self.read(x, point), self.working(x.dtype))

    def _immediate(self, x: Array, point: Shape) -> Expression:
        if (value := value_of(x)) is not None:
            return tiles.Literal(self.working(x.dtype), value)
        here = {axis(k, n): p for k, (n, p) in enumerate(zip(x.shape, point, strict=True))}
        if x.wire is POSITION:
            return tiles.Position("int64", self.simplified(substitute(x.index[0], here)))
        predicate = Predicate.of(x)
        assert predicate is not None
        predicate = predicate.mapped(lambda test: self.simplified(substitute(test, here)))
        for truth, claim in ((1, predicate), (0, ~predicate)):
            if all(interval(test)[0] >= 0 for test in claim.tests):
                return tiles.Literal("bool", Fraction(truth))
        return tiles.Mask("bool", predicate)

    def _loaded(self, x: Array, point: Shape) -> Read:
        """Each part of memory is loaded once, in the order of its own axes, whoever reads it."""
        order = axes_of(x.index, x.shape)
        part = keep(x, order)
        if (held := self.held(part)) is None:
            own = self.point(part.shape)
            held = self.hold(part, self.assign(self.memory(part, own), "loaded"), own)
        return held.at(tuple(point[k] for k in order))

    def memory(self, x: Array, point: Shape) -> Read:
        """The entry of an array in its buffer."""
        self.working(x.dtype)
        if not (self.language.has_tensors or x.in_bounds()):
            raise Obstacle("it cannot be shown to stay inside its arrays")
        x, margins = without_padding(x, self.inner) or (x, ())
        address = Array(x.wire, self.language.addresses(x.wire), x.wire.shape).at(x.at(point))
        if x.wire not in self.buffers:
            self.buffers[x.wire] = Buffer(self.name("array"), x.dtype, x.wire, len(address))
        buffer, index = self.buffers[x.wire], tuple(map(self.simplified, address))
        margins = tuple(map(self.simplified, Array(x.wire, margins, x.shape).at(point)))
        margins = tuple(margin for margin in margins if not nonnegative(margin))
        return tiles.Padded(x.dtype, buffer, index, margins) if margins else Read(x.dtype, buffer, index)
