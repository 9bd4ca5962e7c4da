"""The expressions of a tile program as Triton blocks.

Each axis is padded to a power of two. The padding may hold anything, so whatever reduces an axis fills it first.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hypergraph.dtypes import BITS, is_float
from hypergraph.index import Ix, Symbol, interval, substitute, symbols_of
from hypergraph.ops import POINTWISE
from rewrite.lowering.code import Line, grouped, listed, spell, tupled
from rewrite.lowering.kernels import grid, passes, tiles
from rewrite.lowering.kernels.tiles import HALVES, Axes, Expression, Obstacle, Read, Tile, TileProgram, extent
from rewrite.lowering.positional import literal

MOST_ENTRIES = 1 << 17
"""A larger block is far beyond what the registers of a multiprocessor hold."""
_LEAST_SUMMED = 16
# Triton's integer division rounds towards zero.
_ROUNDED_UP = "({0} % {1} != 0) & (({0} < 0) != ({1} < 0))"
_ON_INTEGERS = {
    "mod": "tl.where(" + _ROUNDED_UP + ", {0} % {1} + {1}, {0} % {1})",
    "floordiv": "tl.where(" + _ROUNDED_UP + ", {0} // {1} - 1, {0} // {1})",
}
FUNCTIONS = {
    **{name: function.triton for name, function in POINTWISE.items() if function.triton},
    **{"neg": "-{0}", "mul": "{0} * {1}", "div": "{0} / {1}"},
    "weight": "tl.exp2(1.4426950408889634 * {0})",
}
_REDUCERS = {"add": "tl.sum", "maximum": "tl.max", "minimum": "tl.min", "or": "tl.max", "and": "tl.min"}
_ON_FLOATS = {"add": "tl.sum", "maximum": "max_or_nan", "minimum": "min_or_nan"}


class Block(NamedTuple):
    """An expression with a dimension for each of some axes."""

    text: str
    axes: Axes


@dataclass
class Usage:
    """What a kernel needs of a multiprocessor."""

    largest: int = 0
    """The bytes of its largest block, in float32."""
    computed: int = 0
    """The same, among the blocks that it works out and so must hold in registers."""
    rows: int = 0
    """The most rows in a product on the tensor cores."""
    multiplications: dict[str, int] = field(default_factory=dict)
    """By precision, the most multiplications in a product. Without tensor cores they are unrolled in registers."""
    staged: dict[str, tuple[int, bool]] = field(default_factory=dict)
    """The operands of its matrix products: each one's size, and whether a loop loads it anew at every step."""


def type_text(dtype: str) -> str:
    if dtype == "float64":
        raise Obstacle("it works in float64")
    return {"bool": "tl.int1", "bfloat16": "BFLOAT16"}.get(dtype, f"tl.{dtype}")


def strides(buffer: tiles.Buffer) -> list[str]:
    return [f"{buffer.name}_stride{k}" for k in range(buffer.rank)]


class Registers:
    def __init__(self, program: TileProgram) -> None:
        self.program, self.usage = program, Usage()
        self.fixed = passes.fixed_tiles(program)
        self.lines: list[Line] = []
        self.bound: dict[str, str] = {}
        """Variables by the text that they were given."""
        self.loaded: dict[str, bool] = {}
        """The tiles that are plain loads, whose padding is zero, each with whether it is in a loop."""
        self.ranges: dict[int, str] = {}
        self._count = 0
        reductions = (tiles.reduction_in(statement.value) for statement in program.work())
        summed = {x.axes[-1] for x in reductions if isinstance(x, tiles.Product)}
        self._wide = {axis for family in grid.families(program) if family & summed for axis in family}

    def new(self, hint: str) -> str:
        self._count += 1
        return f"{hint}{self._count}"

    def bind(self, text: str, hint: str = "t") -> str:
        if not text.isidentifier() and text not in self.bound:
            self.bound[text] = self.new(hint)
            self.lines.append(Line((self.bound[text],), text))
        return self.bound.get(text, text)

    def padded(self, axis: Symbol) -> int:
        low, high = interval(extent(axis))
        if low < 1 or high > MOST_ENTRIES:
            raise Obstacle(f"it holds a whole axis of size {extent(axis)}")
        return max(1 << (int(high) - 1).bit_length(), _LEAST_SUMMED if axis in self._wide else 1)

    def shape(self, axes: Iterable[Symbol]) -> list[int]:
        shape = list(map(self.padded, axes))
        if math.prod(shape) > MOST_ENTRIES:
            raise Obstacle(f"it holds a block of {' × '.join(map(str, shape))} entries")
        self.usage.largest = max(self.usage.largest, 4 * math.prod(shape))
        return shape

    def spell(self, x: Ix, axes: Axes = (), names: Mapping[Symbol, str] | None = None) -> str:
        """An index expression, lined up with a block over `axes`."""
        known = {s: self.program.name(s) for s in symbols_of(x)}
        for axis in symbols_of(x).intersection(axes):
            steps = self.ranges.setdefault(self.padded(axis), f"steps{self.padded(axis)}")
            known[axis] = self.spread(Block(steps, (axis,)), axes)
        return spell(x, known | dict(names or {}), truncating=True)

    def inside(self, axes: Axes, among: Iterable[Symbol]) -> list[str]:
        """Tests that leave out the padding of the axes `among`."""
        ragged = [axis for axis in among if extent(axis) != self.padded(axis)]
        return [f"({self.spell(axis.ix, axes)} < {self.spell(extent(axis))})" for axis in ragged]

    def spread(self, x: Block, axes: Axes, full: bool = False) -> str:
        """`x` lined up with a block over `axes`. It has that block's whole shape if `full`."""
        text, ordered = x.text, tuple(axis for axis in axes if axis in x.axes)
        if ordered != x.axes:
            text = self.bind(f"tl.permute({text}, {tupled(map(x.axes.index, ordered))})")
        if ordered and len(ordered) < len(axes):
            text = f"{self.bind(text)}[{listed(':' if axis in ordered else 'None' for axis in axes)}]"
        return f"tl.broadcast_to({text}, {tupled(self.shape(axes))})" if full and len(ordered) < len(axes) else text

    def value(self, x: Expression, order: Axes) -> Block:
        """What has to be loaded or worked out gets its dimensions in this order."""
        if isinstance(x, Read) and isinstance(x.source, Tile):
            return Block(x.source.name, tiles.axes_in(x))
        if isinstance(x, tiles.Product):
            return self._product(x, order)
        if isinstance(x, tiles.Reduction):
            return self._reduction(x, order)
        axes = tuple(axis for axis in order if axis in x.symbols)
        size = 4 * math.prod(self.shape(axes))
        if isinstance(x, Read):
            return Block(self._load(x, axes), axes)
        if isinstance(x, tiles.Literal):
            return Block(f"tl.full((), {literal(x.value, x.dtype)}, {type_text(x.dtype)})", ())
        if isinstance(x, tiles.Mask):
            return Block(x.predicate.text(lambda test: f"{self._integers(test, axes)} >= 0"), axes)
        if isinstance(x, tiles.Position):
            return Block(f"{grouped(self._integers(x.value, axes))}.to(tl.int64)", axes)
        assert isinstance(x, tiles.Call)
        if x.function != "cast":
            self.usage.computed = max(self.usage.computed, size)
        return Block(self._call(x, axes), axes)

    def operand(self, x: Expression, axes: Axes) -> str:
        block = self.value(x, axes)
        return self.spread(block._replace(text=self.bind(block.text)), axes)

    def _call(self, x: tiles.Call, axes: Axes) -> str:
        given = x.operands[-1]
        if x.function == "cast":
            is_position = isinstance(given, tiles.Position)
            text = grouped(self._integers(given.value, axes)) if is_position else self.operand(given, axes)  # type: ignore[attr-defined]
            return f"{text} != 0" if x.dtype == "bool" else f"{text}.to({type_text(x.dtype)})"
        template = FUNCTIONS.get(x.function) or (None if is_float(given.dtype) else _ON_INTEGERS.get(x.function))
        if template is None:
            raise Obstacle(f"Triton has no {x.function} of {given.dtype}")
        takes_numbers = x.function in ("add", "mul", "div") and is_float(x.dtype)
        takes_numbers = takes_numbers and not all(isinstance(y, tiles.Literal) for y in x.operands)
        texts = [
            literal(y.value, y.dtype) if takes_numbers and isinstance(y, tiles.Literal) else self.operand(y, axes)
            for y in x.operands
        ]
        return template.format(*texts)

    def _integers(self, value: Ix, axes: Axes) -> str:
        if any(math.isfinite(end) and abs(end) >= 1 << 31 for end in interval(value)):
            raise Obstacle("it computes positions that need more than 32 bits")
        text = self.spell(value, axes)
        return f"tl.zeros((), tl.int32) + {grouped(text)}" if symbols_of(value).isdisjoint(axes) else text

    def address(self, x: Read, axes: Axes, names: Mapping[Symbol, str]) -> str:
        """A block of pointers. The scalar part is added first."""
        assert isinstance(x.source, tiles.Buffer)
        type_text(x.dtype)
        scalar, moving = [x.source.name], []
        for index, stride in zip(x.index, strides(x.source), strict=True):
            origin = substitute(index, dict.fromkeys([*axes, *names], 0))
            if origin != 0:
                scalar.append(f"{grouped(self.spell(origin))} * {stride}")
            if index != origin:
                moving.append(f"{grouped(self.spell(index - origin, axes, names))} * {stride}")
        return " + ".join(scalar + ([self.bind(" + ".join(moving), "offsets")] if moving else []))

    def _load(self, x: Read, axes: Axes) -> str:
        names, tests = {}, self.inside(axes, axes)
        for slot, index in zip(x.slots, x.operands, strict=True) if isinstance(x, tiles.Gather) else ():
            names[slot] = self.bind(self.spread(self.value(index, axes), axes, full=True))
            tests += [f"({names[slot]} >= 0)", f"({names[slot]} < {self.spell(extent(slot))})"]
        for margin in x.margins if isinstance(x, tiles.Padded) else ():
            tests.append(f"({self.spell(margin, axes)} >= 0)")
        address = self.address(x, axes, names)
        if isinstance(x, tiles.Padded) and (unused := set(axes).difference(*map(symbols_of, x.index))):
            address += "".join(f" + 0 * {self.spell(axis.ix, axes)}" for axis in sorted(unused))  # The mask has it.
        if names and not any(symbols_of(index) & names.keys() for index in x.index):
            address += f" + 0 * {next(iter(names.values()))}"  # The source is the same at every index.
        text = f"tl.load({address}, mask={' & '.join(tests)}, other=0)" if tests else f"tl.load({address})"
        return f"{text}.to(BFLOAT16)" if x.dtype == "bfloat16" else text

    def _filled(self, x: Block, axes: Axes, reduced: Axes, fill: str, dtype: str) -> str:
        """`x` over `axes`, with `fill` in the padding of the axes `reduced`. A full tile is left as it is."""
        ragged = [axis for axis in reduced if extent(axis) != self.padded(axis)]
        if not ragged or (fill == "0" and x.text in self.loaded and set(ragged) <= set(x.axes)):
            return self.spread(x, axes, full=True)
        text = self.bind(self.spread(x, axes, full=True))
        choice = f"tl.where({' & '.join(self.inside(axes, ragged))}, {text}, tl.full((), {fill}, {type_text(dtype)}))"
        if any(axis.most + 1 != self.padded(axis) for axis in ragged):
            return self.bind(choice, "filled")
        if choice not in self.bound:
            name = self.bound[choice] = self.new("filled")
            short = " or ".join(f"{self.spell(extent(axis))} < {self.padded(axis)}" for axis in ragged)
            self.lines += [Line((name,), text), Line((), f"if {short}:", body=[Line((name,), choice)])]
        return self.bound[choice]

    def _reduction(self, x: tiles.Reduction, order: Axes) -> Block:
        function = (_ON_FLOATS if is_float(x.dtype) else _REDUCERS).get(x.function)
        if function is None:
            raise Obstacle("Triton has no product over an axis")
        kept = tuple(axis for axis in order if axis in x.symbols)
        block = self.value(x.operands[0], kept + x.axes)
        axes = block.axes + tuple(axis for axis in x.axes if axis not in block.axes)
        dtype = "int32" if x.dtype == "bool" else x.dtype
        text = block.text if dtype == x.dtype else f"{self.bind(block.text)}.to(tl.int32)"
        text = self._filled(Block(self.bind(text), block.axes), axes, x.axes, _neutral(x.function, dtype), dtype)
        for position in sorted(map(axes.index, x.axes), reverse=True):
            text = f"{function}({text}, {position})"
        text = f"{text} != 0" if x.dtype == "bool" else text if is_float(dtype) else f"{text}.to(tl.{dtype})"
        return Block(text, tuple(axis for axis in axes if axis not in x.axes))

    def _product(self, x: tiles.Product, order: Axes) -> Block:
        left, right = (side.symbols for side in x.operands)
        batch, rows, columns = (
            tuple(a for a in order if a in own) for own in (left & right, left - right, right - left)
        )
        if x.precision in HALVES:
            self.usage.rows = max(self.usage.rows, math.prod(self.shape(rows)))
        count = math.prod(map(self.padded, batch + rows + columns + x.axes))
        self.usage.multiplications[x.precision] = max(self.usage.multiplications.get(x.precision, 0), count)
        sides = zip(x.operands, ([batch, rows, x.axes], [batch, x.axes, columns]), strict=True)
        texts = [self._factor(side, groups, x) for side, groups in sides]
        text = f"tl.dot({listed(texts)}{'' if x.precision in HALVES else ', input_precision=PRECISION'})"
        axes = batch + rows + columns
        self.usage.computed = max(self.usage.computed, 4 * math.prod(self.shape(axes)))
        if len(batch) > 1 or len(rows) != 1 or len(columns) != 1:
            text = f"tl.reshape({text}, {tupled(self.shape(axes))})"
        return Block(text, axes)

    def _factor(self, side: Expression, groups: Sequence[Axes], product: tiles.Product) -> str:
        """One side of a product, with a dimension for each group of axes. The first, the batch, may be absent."""
        axes = tuple(axis for group in groups for axis in group)
        block = self.value(side, axes)
        size = math.prod(self.shape(axes)) * BITS[product.precision] // 8
        self.usage.staged[block.text] = size, self.loaded.get(block.text, False)
        text = self._filled(block, axes, product.axes, "0", side.dtype)
        if side.dtype != product.precision:
            text = f"{text}.to({type_text(product.precision)})"
        groups = groups if groups[0] else groups[1:]
        if any(len(group) != 1 for group in groups):
            text = f"tl.reshape({text}, {tupled(math.prod(self.shape(group)) for group in groups)})"
        return text


def _neutral(function: str, dtype: str) -> str:
    if function in ("add", "or", "and"):
        return "1" if function == "and" else "0"
    if is_float(dtype):
        return 'float("inf")' if function == "minimum" else 'float("-inf")'
    low = 0 if dtype.startswith("u") else -(1 << BITS[dtype] - 1)
    return str(low + (1 << BITS[dtype]) - 1 if function == "minimum" else low)
