"""The tile program: what one nest of scans computes, in a form that any printer can spell.

A statement does the same thing at every point of its axes. An axis is a symbol that knows its extent, so a ragged
tile is one whose extent mentions a loop's length. Nothing here is padded, and nothing is laid out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from hypergraph.exact import Exact
from hypergraph.index import Ix, Shape, Symbol, product, substitute, symbol, symbols_of
from hypergraph.ops import Op
from hypergraph.wire import Wire
from rewrite.lowering.positional import Predicate

Axes: TypeAlias = tuple[Symbol, ...]
HALVES = ("float16", "bfloat16")


class Obstacle(Exception):
    """Why a nest of scans cannot be a kernel."""


def new_axis(name: str, length: Ix) -> Symbol:
    return symbol(name, "axis", (0,), (length - 1,))


def extent(axis: Symbol) -> Ix:
    return axis.highs[0] + 1


@dataclass(eq=False)
class Tile:
    """A variable of the program. In a kernel it never reaches main memory."""

    name: str
    dtype: str
    axes: Axes


@dataclass(eq=False)
class Buffer:
    """The array in main memory that holds a wire. It is addressed by `rank` indices."""

    name: str
    dtype: str
    wire: Wire
    rank: int


@dataclass(frozen=True)
class Expression:
    """A value at each point of a statement's axes."""

    dtype: str
    operands: tuple[Expression, ...] = field(default=(), kw_only=True)

    def indices(self) -> Iterable[Ix]:
        """The index expressions in this node, without those of its operands."""
        return ()

    def with_indices(self, change: Callable[[Ix], Ix]) -> Expression:
        return self

    def nodes(self) -> Iterator[Expression]:
        yield self
        for operand in self.operands:
            yield from operand.nodes()

    def rewritten(self, change: Callable[[Expression], Expression]) -> Expression:
        """The expression with every node changed, operands first."""
        if not self.operands:
            return change(self)
        return change(replace(self, operands=tuple(x.rewritten(change) for x in self.operands)))

    def moved(self, values: Mapping[Symbol, Ix]) -> Expression:
        return self.rewritten(lambda node: node.with_indices(lambda x: substitute(x, values)))

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The axes, counters and sizes that the value depends on."""
        own = map(symbols_of, self.indices())
        return frozenset().union(*own, *(x.symbols for x in self.operands))


@dataclass(frozen=True)
class Literal(Expression):
    value: Exact


@dataclass(frozen=True)
class Position(Expression):
    """The value of an index expression."""

    value: Ix

    def indices(self) -> Iterable[Ix]:
        return (self.value,)

    def with_indices(self, change: Callable[[Ix], Ix]) -> Expression:
        return replace(self, value=change(self.value))


@dataclass(frozen=True)
class Mask(Expression):
    """Whether a predicate on positions holds."""

    predicate: Predicate

    def indices(self) -> Iterable[Ix]:
        return self.predicate.tests

    def with_indices(self, change: Callable[[Ix], Ix]) -> Expression:
        return replace(self, predicate=self.predicate.mapped(change))


@dataclass(frozen=True)
class Read(Expression):
    """An entry of a buffer, or of a tile. A tile in registers is indexed only by whole axes."""

    source: Tile | Buffer
    index: Shape

    def indices(self) -> Iterable[Ix]:
        return self.index

    def with_indices(self, change: Callable[[Ix], Ix]) -> Expression:
        return replace(self, index=tuple(map(change, self.index)))


@dataclass(frozen=True)
class Gather(Read):
    """A read in whose index each of `slots` stands for an operand. Outside a slot's bounds it is zero."""

    slots: tuple[Symbol, ...]


@dataclass(frozen=True)
class Padded(Read):
    """A read of a buffer that has zeros around it. It is in the buffer only where none of `margins` is negative."""

    margins: Shape

    def indices(self) -> Iterable[Ix]:
        return (*self.index, *self.margins)

    def with_indices(self, change: Callable[[Ix], Ix]) -> Expression:
        return replace(self, index=tuple(map(change, self.index)), margins=tuple(map(change, self.margins)))


@dataclass(frozen=True)
class Call(Expression):
    """A pointwise function of the graph, or "cast", "neg", "mul", "div" or "weight".

    "weight" is `exp` of a number that is not positive, beside a weight of one. It may flush subnormal results.
    """

    function: str


@dataclass(frozen=True)
class Reduction(Expression):
    """The "add", "mul", "maximum", "minimum", "and" or "or" of an operand over some axes."""

    function: str
    axes: Axes

    @property
    def symbols(self) -> frozenset[Symbol]:
        lengths = (symbols_of(extent(axis)) for axis in self.axes)
        return super().symbols.difference(self.axes).union(*lengths)


@dataclass(frozen=True)
class Product(Reduction):
    """The sum of the product of two operands. Each has all the summed axes, and may be rounded to `precision`."""

    precision: str


@dataclass(frozen=True)
class Library(Expression):
    """The entry at `index` of an edge that the language's library computes. Each operand has a point of its own."""

    op: Op
    batch_rank: int
    port: int
    points: tuple[Shape, ...]
    index: Shape

    def indices(self) -> Iterable[Ix]:
        return self.index

    @property
    def symbols(self) -> frozenset[Symbol]:
        bound = [axis for point in self.points for axis in axes_at(point)]
        return super().symbols.difference(bound).union(*(symbols_of(extent(axis)) for axis in bound))


@dataclass(eq=False)
class Assign:
    """With `unless`, a test on counters, the statement is skipped where it would change nothing."""

    tile: Tile
    value: Expression
    unless: Predicate | None = None

    @property
    def axes(self) -> Axes:
        return self.tile.axes


@dataclass(eq=False)
class Store:
    place: Read
    axes: Axes
    value: Expression


@dataclass(eq=False)
class Require:
    """The value says that an index from the user's data is in range."""

    axes: Axes
    value: Expression


@dataclass(eq=False)
class Skip:
    """The rest of this step of the loop is left out, unless the value holds."""

    value: Expression
    axes: Axes = ()


@dataclass(frozen=True)
class Range:
    """`for start in range(max(lows), min(highs), step)`. `length` is None if every step is full."""

    start: Symbol
    length: Symbol | None
    lows: Shape
    highs: Shape
    step: int
    descending: bool = False

    @property
    def symbols(self) -> set[Symbol]:
        return {self.start} if self.length is None else {self.start, self.length}

    @property
    def count(self) -> Ix:
        """The number of steps, for a range with one end on each side."""
        return (self.highs[0] - self.lows[0] + self.step - 1) // self.step

    @property
    def lengths(self) -> Shape:
        """A step's length is the least of these."""
        return (self.step, *(high - self.start.ix for high in self.highs))


@dataclass(eq=False)
class Loop:
    range: Range
    body: list[Statement]
    carries: dict[Tile, Tile] = field(default_factory=dict)
    """Each accumulator with its next value, unless `passes.update_in_place` has made those assignments."""
    only: Tile | None = None
    """A mask along the range. If there is one, steps start and end anywhere, so as to cover just where it holds."""


Work: TypeAlias = Assign | Store | Require | Skip
Statement: TypeAlias = Work | Loop


@dataclass
class TileProgram:
    """`body` runs once for each point of `grid`, in any order. What `setup` assigns is the same for them all."""

    reads: list[Buffer]
    writes: list[Buffer]
    sizes: list[Symbol]
    names: dict[Symbol, str]
    """An identifier for each size, counter and length."""
    grid: list[Range]
    body: list[Statement]
    setup: list[Statement] = field(default_factory=list)
    renewal: list[Statement] = field(default_factory=list)
    """Comes before `body`, and depends only on the grid's first dimension. It need run only when that has moved."""

    @property
    def programs(self) -> Ix:
        return product(dimension.count for dimension in self.grid)

    def work(self) -> list[Work]:
        return list(work_in([*self.setup, *self.renewal, *self.body]))

    def tiles(self) -> list[Tile]:
        return list(dict.fromkeys(s.tile for s in self.work() if isinstance(s, Assign)))

    def name(self, s: Symbol) -> str:
        return self.names.get(s, s.name)


def work_in(block: Iterable[Statement]) -> Iterator[Work]:
    for statement in block:
        if isinstance(statement, Loop):
            yield from work_in(statement.body)
        else:
            yield statement


def loops_in(block: Iterable[Statement]) -> Iterator[Loop]:
    for statement in block:
        if isinstance(statement, Loop):
            yield statement
            yield from loops_in(statement.body)


def whole(tile: Tile) -> Read:
    return Read(tile.dtype, tile, tuple(axis.ix for axis in tile.axes))


def axes_at(point: Shape) -> Axes:
    """The axes of a point, which has a whole axis or zero in each place."""
    return tuple(axis for part in point for axis in symbols_of(part))


def shape_at(point: Shape) -> Shape:
    return tuple(product(map(extent, symbols_of(part))) for part in point)


def axes_in(read: Read) -> Axes:
    """The axes by which a tile of a kernel is read."""
    return axes_at(read.index)


def is_load(value: Expression) -> bool:
    return isinstance(value, Read) and not isinstance(value, Gather) and isinstance(value.source, Buffer)


def tile_reads(value: Expression) -> list[tuple[Tile, Read]]:
    return [(x.source, x) for x in value.nodes() if isinstance(x, Read) and isinstance(x.source, Tile)]


def reduction_in(value: Expression) -> Reduction | None:
    """A statement has at most one."""
    return next((node for node in value.nodes() if isinstance(node, Reduction)), None)


def domain(statement: Work) -> Axes:
    """The statement's own axes, then those that it reduces."""
    reduction = reduction_in(statement.value)
    return statement.axes + (reduction.axes if reduction else ())
