"""Blocks in registers: their padding, their datatypes, and how they are loaded and lined up.

Each axis is padded to a power of two. The padding may hold anything, so whatever reduces an axis first asks
for it to be `filled`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from hypergraph.build import POSITION, value_of
from hypergraph.dtypes import BITS, is_float
from hypergraph.index import Ix, Symbol, axis, interval, substitute, symbols_of
from hypergraph.wire import Array, Wire
from rewrite.lowering.code import Line, Names, grouped, listed, spell, tupled
from rewrite.lowering.kernels.reading import HALVES, Obstacle, is_in_memory
from rewrite.lowering.positional import Predicate, literal
from rewrite.lowering.scopes import Scopes, apart, held, variable

MOST_ENTRIES = 1 << 17
"""A larger block is far beyond what the registers of a multiprocessor hold."""
RESERVED = ("tl", "triton", "WIDE", "PRECISION", "BFLOAT16", "torch", "F", "device", "dtype")


@dataclass
class Pointer:
    """An array in memory."""

    name: str
    strides: dict[int, str]


@dataclass
class Usage:
    """What a kernel needs of a multiprocessor."""

    largest: int = 0
    """The bytes of its largest block, in float32."""
    computed: int = 0
    """The same, among the blocks that it works out and so must hold in registers."""
    rows: int = 0
    """The most rows in a product on the tensor cores."""
    multiplications: int = 0
    """The most multiplications in a float32 product, which is unrolled in registers."""
    staged: dict[str, tuple[int, bool]] = field(default_factory=dict)
    """The operands of its matrix products: each one's size, and whether a loop loads it anew at every step."""


def working(dtype: str) -> str:
    """The datatype that arithmetic is done in."""
    if dtype not in ("float32", "bool", "int64", "int32", "int16", "int8", "uint8", *HALVES):
        raise Obstacle(f"it works in {dtype}")
    return "float32" if is_float(dtype) else dtype


def type_text(dtype: str) -> str:
    return {"bool": "tl.int1", "bfloat16": "BFLOAT16"}.get(dtype, f"tl.{dtype}")


def axes_of(*xs: Array) -> list[int]:
    return [k for k in range(xs[0].rank) if any(x.uses(k) for x in xs)]


class Registers(Scopes):
    """An array here is a block in a variable of the kernel, an immediate, or a read of a wire in `pointers`."""

    def __init__(self, widened: set[Ix]) -> None:
        super().__init__(Names(RESERVED), None)
        self.widened = widened
        """The extents that a matrix product sums over, which need at least 16 entries."""
        self.exact: dict[Symbol, Ix] = {}
        """The lengths of the steps that are all full."""
        self.pointers: dict[Wire, Pointer] = {}
        self.blocks: set[Wire] = set()
        self.zeroed: set[str] = set()
        """Variables whose padding is zero."""
        self.loaded: set[str] = set()
        self.usage = Usage()

    @property
    def inner(self) -> set[Symbol]:
        return {s for s in self.symbols if s.kind == "loop"}

    def in_memory(self, x: Array) -> bool:
        return x.wire not in self.blocks and is_in_memory(x, self.inner)

    def padded(self, extent: Ix) -> int:
        low, high = interval(extent)
        if low < 1 or high > MOST_ENTRIES:
            raise Obstacle(f"it holds a whole axis of size {extent}")
        return max(1 << (int(high) - 1).bit_length(), 16 if extent in self.widened else 1)

    def block_shape(self, x: Array, axes: Iterable[int]) -> list[int]:
        shape = [self.padded(x.shape[k]) for k in axes]
        if math.prod(shape) > MOST_ENTRIES:
            raise Obstacle(f"it holds a block of {' × '.join(map(str, shape))} entries")
        self.usage.largest = max(self.usage.largest, 4 * math.prod(shape))
        return shape

    def spell(self, x: Ix, names: Mapping[Symbol, str] | None = None) -> str:
        return spell(substitute(x, self.exact), self.symbols | dict(names or {}), truncating=True)

    def block(self, text: str, like: Array, axes: Sequence[int], dtype: str) -> Array:
        """A new variable with a dimension for each of some axes of `like`."""
        self.usage.computed = max(self.usage.computed, 4 * math.prod(self.block_shape(like, axes)))
        return self.holding(self.bind(text, self.hint), like, axes, dtype)

    def holding(self, name: str, like: Array, axes: Sequence[int], dtype: str) -> Array:
        result = held(name, like.shape, apart(axes), dtype)
        self.blocks.add(result.wire)
        return result

    def steps(self, x: Array, axes: Sequence[int]) -> dict[Symbol, str]:
        """The positions along each axis, lined up with a block over `axes`."""
        ranges = {k: self.bind(f"tl.arange(0, {self.padded(x.shape[k])})", "steps") for k in axes}
        return {axis(k, x.shape[k]): _spread(name, [k], axes) for k, name in ranges.items()}

    def ragged(self, x: Array, axes: Iterable[int]) -> list[int]:
        return [k for k in axes if substitute(x.shape[k], self.exact) != self.padded(x.shape[k])]

    def inside(self, x: Array, axes: Sequence[int], among: Iterable[int]) -> list[str]:
        """Tests that leave out the padding of the axes `among`."""
        steps = self.steps(x, axes)
        return [f"({steps[axis(k, x.shape[k])]} < {self.spell(x.shape[k])})" for k in self.ragged(x, among)]

    def pointer(self, wire: Wire, hint: str) -> Pointer:
        if wire not in self.pointers:
            working(wire.dtype)
            name = self.declare(hint, 0)
            strides = {k: self.declare(f"{name}_stride{k}", 0) for k in range(len(wire.shape))}
            self.pointers[wire] = Pointer(name, strides)
        return self.pointers[wire]

    def address(self, x: Array, axes: Sequence[int]) -> str:
        """A block of pointers to the entries of `x`. The scalar part is added first."""
        pointer, steps = self.pointer(x.wire, "array"), self.steps(x, axes)
        scalar, moving = [pointer.name], []
        for k, stride in pointer.strides.items():
            origin = substitute(x.index[k], dict.fromkeys(steps, 0))
            scalar += [f"{grouped(self.spell(origin))} * {stride}"] if origin != 0 else []
            if (rest := x.index[k] - origin) != 0:
                moving.append(f"{grouped(self.spell(rest, steps))} * {stride}")
        offsets = [self.bind(" + ".join(moving), f"{pointer.name}_offsets")] if moving else []
        return " + ".join(scalar + offsets)

    def load(self, x: Array, axes: Sequence[int], address: str, tests: Sequence[str] = ()) -> Array:
        mask = " & ".join([*self.inside(x, axes, axes), *tests])
        self.block_shape(x, axes)
        text = f"tl.load({address}, mask={mask}, other=0)" if mask else f"tl.load({address})"
        name = self.bind(text + ".to(BFLOAT16)" * (x.dtype == "bfloat16"), f"{self.pointers[x.wire].name}_tile")
        self.zeroed.add(name)
        self.loaded.add(name)
        return self.holding(name, x, axes, x.dtype)

    def fetch(self, x: Array, order: Sequence[int]) -> Array:
        """`x` in a variable. If it has to be loaded or worked out, its dimensions come in this order."""
        if x.wire in self.blocks:
            return x
        axes = [k for k in order if x.uses(k)]
        if self.in_memory(x):
            return self.load(x, axes, self.address(x, axes))
        if (value := value_of(x)) is not None:
            dtype = working(x.dtype)
            text = f"tl.full((), {literal(value, x.dtype)}, {type_text(dtype)})"
            return self.holding(self.bind(text, "constant"), x, [], dtype)
        if x.wire is POSITION:
            return self.holding(self.bind(self.integers(x, x.index[0], axes), "positions"), x, axes, "int32")
        predicate = Predicate.of(x)
        assert predicate is not None
        axes = [k for k in axes if axis(k, x.shape[k]) in predicate.symbols]
        return self.holding(self.bind(self.test(x, predicate, axes), "mask"), x, axes, "bool")

    def integers(self, x: Array, value: Ix, axes: Sequence[int]) -> str:
        if any(math.isfinite(end) and abs(end) >= 1 << 31 for end in interval(value)):
            raise Obstacle("it computes positions that need more than 32 bits")
        text = self.spell(value, self.steps(x, axes))
        return text if any(s.kind == "axis" for s in symbols_of(value)) else f"tl.zeros((), tl.int32) + {grouped(text)}"

    def test(self, x: Array, predicate: Predicate, axes: Sequence[int]) -> str:
        texts = [
            self.test(x, part, axes) if isinstance(part, Predicate) else f"{self.integers(x, part, axes)} >= 0"
            for part in predicate.parts
        ]
        return texts[0] if len(texts) == 1 else (" & " if predicate.joint == "and" else " | ").join(map(grouped, texts))

    def text(self, x: Array, axes: Sequence[int], dtype: str, full: bool = False) -> str:
        """`x` in a datatype, lined up with a block over `axes`. It has that block's whole shape if `full`."""
        value = value_of(x)
        if full and value is not None:
            return f"tl.full({tupled(self.block_shape(x, axes))}, {literal(value, x.dtype)}, {type_text(dtype)})"
        x = self.fetch(x, axes)
        text = str(variable(x))
        if x.dtype != dtype:
            text = self.bind(f"({text} != 0)" if dtype == "bool" else f"{text}.to({type_text(dtype)})", text)
        has = [next(k for k in axes if axis(k, x.shape[k]).ix == part) for part in x.index]
        ordered = [k for k in axes if k in has]
        if has != ordered:
            text = self.bind(f"tl.permute({text}, {tupled(map(has.index, ordered))})", f"{text}_t")
        text = _spread(text, ordered, axes)
        if full and len(ordered) < len(axes):
            text = f"tl.broadcast_to({text}, {tupled(self.block_shape(x, axes))})"
        return text

    def unless(self, skip: str | None, x: Array, axes: Sequence[int], keep: str, fill: str) -> Array:
        """`x` where `keep` holds and `fill` elsewhere. Nothing is done on a tile that passes the scalar test `skip`."""
        dtype = x.dtype if x.wire in self.blocks and x.dtype not in HALVES else working(x.dtype)
        text = self.text(x, axes, dtype, full=True)
        choice = f"tl.where({keep}, {text}, tl.full((), {fill}, {type_text(dtype)}))"
        if skip is None:
            return self.block(choice, x, axes, dtype)
        level = self.level(f"{skip} {choice}")
        scope = self.stack[level]
        if choice not in scope.bound:
            name = scope.bound[choice] = self.declare("masked", level)
            scope.lines += [Line((name,), text), Line((), f"if not {grouped(skip)}:", body=[Line((name,), choice)])]
        return self.holding(scope.bound[choice], x, axes, dtype)

    def filled(self, x: Array, axes: Sequence[int], reduced: Iterable[int], fill: str) -> Array:
        """`x` as a block over `axes`, with `fill` in the padding of the axes `reduced`."""
        x = self.fetch(x, axes)
        ragged = self.ragged(x, reduced)
        if not ragged or (fill == "0" and variable(x) in self.zeroed and all(map(x.uses, ragged))):
            return x
        whole = [f"{self.spell(x.shape[k])} == {self.padded(x.shape[k])}" for k in ragged]
        may_be_whole = all(interval(x.shape[k])[1] == self.padded(x.shape[k]) for k in ragged)
        skip = " and ".join(whole) if may_be_whole else None
        return self.unless(skip, x, axes, " & ".join(self.inside(x, axes, ragged)), fill)

    def stage(self, x: Array, axes: Sequence[int], dtype: str) -> None:
        name = str(variable(x))
        streamed = name in self.loaded and self.levels[name] > 0
        self.usage.staged[name] = math.prod(self.block_shape(x, axes)) * BITS[dtype] // 8, streamed


def _spread(text: str, has: Sequence[int], axes: Sequence[int]) -> str:
    """A block over some of `axes`, with a dimension of size one for each of the others."""
    if not has or len(has) == len(axes):
        return text
    return f"{text}[{listed(':' if k in has else 'None' for k in axes)}]"
