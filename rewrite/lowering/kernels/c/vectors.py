"""The expressions of one statement, as C for one vector of its points."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from hypergraph.dtypes import is_float
from hypergraph.index import Ix, Symbol, symbols_of
from rewrite.lowering.code import grouped, spell
from rewrite.lowering.kernels import tiles
from rewrite.lowering.kernels.c import functions
from rewrite.lowering.kernels.c.functions import kind, storage
from rewrite.lowering.kernels.c.lanes import PADDING, Slope, fits_a_lane, gather_slope, is_linear, slope
from rewrite.lowering.kernels.c.layout import Layout
from rewrite.lowering.kernels.tiles import Expression, Obstacle, Read, Tile, TileProgram

_SMALL_STEP = 1 << 20
_ALIASING = 128


@dataclass(frozen=True)
class Memory:
    """Where the tiles and buffers of a program lie."""

    program: TileProgram
    layout: Layout
    real: str
    """The datatype of all its floats."""

    def text(self, x: Ix, names: Mapping[Symbol, str] | None = None) -> str:
        known = {s: self.program.name(s) for s in symbols_of(x)}
        return spell(x, known | dict(names or {}), truncating=True).replace(" // ", " / ")

    def inside(self, margins: Iterable[Ix]) -> str:
        return " && ".join(f"{self.text(margin)} >= 0" for margin in margins)

    def held_as(self, tile: Tile) -> str:
        return storage({"reals": self.real, "flags": "bool", "integers": "int64"}[kind(tile.dtype)])

    def capacities(self, tile: Tile) -> dict[Symbol, int]:
        """The room along each axis of a tile, from the slowest in memory to the contiguous one."""
        if not all(math.isfinite(axis.most) for axis in tile.axes):
            raise Obstacle(f"it holds a whole axis of size {max((a.most, str(tiles.extent(a))) for a in tile.axes)[1]}")
        lane = self.layout.tiles[tile]
        room = {axis: max(1, int(axis.most) + 1) for axis in sorted(tile.axes, key=self.layout.walked.__contains__)}
        if lane is not None:
            room[lane] = math.ceil(room.pop(lane) / PADDING) * PADDING
        return room

    def pitches(self, tile: Tile) -> dict[Symbol, int]:
        """The capacities as they lie in memory. Rows that are a large power of two apart would share cache sets."""
        room, lane = self.capacities(tile), self.layout.tiles[tile]
        is_aliased = lane is not None and len(room) > 1 and room[lane] % _ALIASING == 0
        return room | {lane: room[lane] + PADDING} if lane is not None and is_aliased else room

    def place(self, read: Read) -> tuple[str, str, Ix]:
        """The array that a read is from, the name of its type, and the offset in it."""
        if not isinstance(read.source, Tile):
            return read.source.name, storage(read.dtype), read.index[0]
        at, offset = dict(zip(read.source.axes, read.index, strict=True)), 0
        for axis, room in self.pitches(read.source).items():
            offset = offset * room + at[axis]  # type: ignore[assignment]
        return f"t->{read.source.name}", self.held_as(read.source), offset


@dataclass
class Vectors:
    """The lanes beyond the end of the lane axis may hold anything."""

    memory: Memory
    lane: Symbol | None
    known: dict[Expression, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    _numbers: itertools.count[int] = field(default_factory=itertools.count)

    @cached_property
    def live(self) -> str:
        """How many lanes are inside the lane axis."""
        if self.lane is None:
            return "1"
        length = tiles.extent(self.lane)
        if isinstance(length, int) and length % PADDING == 0:
            return "LANES"
        self.lines.insert(0, f"const long live = most(0, least(LANES, {self.memory.text(length - self.lane.ix)}));")
        return "live"

    def bind(self, vector_type: str, text: str) -> str:
        name = f"v{next(self._numbers)}"
        self.lines.append(f"{vector_type} {name} = {text};")
        return name

    def value(self, x: Expression) -> str:
        """A variable or a constant."""
        if isinstance(x, tiles.Literal):
            return functions.number(float(x.value) if is_float(x.dtype) else int(x.value), x.dtype)  # type: ignore[arg-type]
        if x not in self.known:
            text = self._text(x)
            self.known[x] = text if text.isidentifier() else self.bind(kind(x.dtype), text)
        return self.known[x]

    def _text(self, x: Expression) -> str:
        if isinstance(x, tiles.Call):
            return functions.spelling(x).template.format(*map(self.value, x.operands))
        if isinstance(x, tiles.Mask):
            return x.predicate.text(self._not_negative)
        if isinstance(x, tiles.Position):
            return self._positions(x.value)
        if isinstance(x, tiles.Gather):
            return self._gather(x)
        assert isinstance(x, Read)
        return self._load(x, slope(self.memory.place(x)[2], self.lane), {})

    def _at(self, x: Ix, lane: str, names: Mapping[Symbol, str] | None = None) -> str:
        """An index at some lane of the vector."""
        moved = {} if self.lane is None else {self.lane: f"{self.lane.name} + {lane}"}
        return self.memory.text(x, moved | dict(names or {}))

    def _lane_by_lane(self, vector_type: str, entry: str) -> str:
        name = self.bind(vector_type, "{0}")
        self.lines.append(f"for (int l = 0; l < {self.live}; l++) {name}[l] = {entry};")
        return name

    def _small_step(self, x: Ix) -> int | None:
        line = slope(x, self.lane)
        is_small = line is not None and not line.floors and isinstance(line.step, int) and abs(line.step) < _SMALL_STEP
        return line.step if is_small else None  # type: ignore[return-value, union-attr]

    def _in_all_lanes(self, x: Ix) -> str:
        """An index that `fits_a_lane`, as a vector."""
        names = {s: f"(flag){self.memory.program.name(s)}" for s in symbols_of(x)}
        return self.memory.text(
            x, {s: f"{name} + lane_numbers()" if s is self.lane else name for s, name in names.items()}
        )

    def _not_negative(self, x: Ix) -> str:
        if (step := self._small_step(x)) is None:
            if fits_a_lane(x):
                return f"{self._in_all_lanes(x)} >= 0"
            return self._lane_by_lane("flags", f"-({self._at(x, 'l')} >= 0)")
        return f"not_negative({self.memory.text(x)}, {step})" if step else f"all_flags({self.memory.text(x)} >= 0)"

    def _positions(self, x: Ix) -> str:
        if (step := self._small_step(x)) is None:
            if fits_a_lane(x):
                return f"CONVERT({self._in_all_lanes(x)}, integers)"
            return self._lane_by_lane("integers", self._at(x, "l"))
        first = f"all_integers({self.memory.text(x)})"
        return f"{first} + CONVERT(lane_numbers() * {step}, integers)" if step else first

    def _count(self, read: Read, step: Ix) -> str:
        """A tile's own lane axis is padded, so whole vectors of it can be touched."""
        source = read.source
        if isinstance(source, Tile) and step == 1:
            return "LANES"
        return "1" if step == 0 else self.live

    def _load(self, read: Read, line: Slope | None, names: Mapping[Symbol, str]) -> str:
        array, name, offset = self.memory.place(read)
        margins = read.margins if isinstance(read, tiles.Padded) else ()
        entry = f"{array}[{self._at(offset, 'l', names)}]"
        entry = f"{self._inside(margins, 'l')} ? {entry} : 0" if margins else entry
        slow = f"({{ raw_{name} x = {{0}}; for (int l = 0; l < {self.live}; l++) x[l] = {entry}; from_{name}(x); }})"
        if line is None or not all(is_linear(margin, self.lane) for margin in margins):
            return slow
        step = self.memory.text(line.step, names)
        quick = f"load_{name}(&{array}[{self.memory.text(offset, names)}], {step}, {self._count(read, line.step)})"
        tests = [self._one_piece(line, names)] if line.floors else []
        if crossed := [margin for margin in margins if self.lane in symbols_of(margin)]:
            tests += [self._inside(crossed, "0"), self._inside(crossed, f"{self.live} - 1")]
        text = f"{' && '.join(tests)} ? {quick} : {slow}" if tests else quick
        if others := [margin for margin in margins if margin not in crossed]:
            return f"{self.memory.inside(others)} ? ({text}) : {functions.number(0, read.dtype)}"
        return text

    def _inside(self, margins: Iterable[Ix], lane: str) -> str:
        return " && ".join(f"{self._at(margin, lane)} >= 0" for margin in margins)

    def _one_piece(self, line: Slope, names: Mapping[Symbol, str]) -> str:
        """A quotient is monotone, so it is the same in all lanes if it is in the first and the last."""
        ends = (
            (self.memory.text(floor.ix, names), self._at(floor.ix, f"{self.live} - 1", names)) for floor in line.floors
        )
        return " && ".join([f"{self.live} > 0", *(f"{first} == {last}" for first, last in ends)])

    def _gather(self, x: tiles.Gather) -> str:
        line = gather_slope(x, self.lane)
        lane = "l" if line is None else "0"
        names = {slot: f"{self.value(index)}[{lane}]" for slot, index in zip(x.slots, x.operands, strict=True)}
        inside = " && ".join(f"(uint64_t){names[s]} < {grouped(self.memory.text(tiles.extent(s)))}" for s in x.slots)
        if line is not None:
            return f"{inside} ? ({self._load(x, line, names)}) : {functions.number(0, x.dtype)}"
        array, name, offset = self.memory.place(x)
        entries = self._lane_by_lane(f"raw_{name}", f"{inside} ? {array}[{self._at(offset, 'l', names)}] : 0")
        return f"from_{name}({entries})"

    def store(self, place: Read, value: str) -> None:
        array, name, offset = self.memory.place(place)
        line = slope(offset, self.lane)
        if line is None or line.floors:
            entries = self.bind(f"raw_{name}", f"to_{name}({value})")
            each = f"for (int l = 0; l < {self.live}; l++) {array}[{self._at(offset, 'l')}] = {entries}[l];"
            self.lines.append(each)
            return
        count = self._count(place, line.step)
        address = f"&{array}[{self.memory.text(offset)}]"
        self.lines.append(f"store_{name}({address}, {self.memory.text(line.step)}, {count}, {value});")
