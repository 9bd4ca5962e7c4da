"""Which axis of each tile and statement lies along the lanes of a vector, and what the program then costs.

Costs are in multiply-adds of one vector of 64 bytes, whatever the machine, so that the source is the same on all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from hypergraph.index import Floor, Ix, Symbol, atoms_of, compute, symbols_of
from rewrite.lowering.kernels import grid, passes, tiles
from rewrite.lowering.kernels.c import functions
from rewrite.lowering.kernels.c.lanes import (
    PADDING,
    fits_a_lane,
    gather_slope,
    is_linear,
    rows_of,
    sides_of,
    slope,
    transposed_run,
    walked_axis,
)
from rewrite.lowering.kernels.tiles import Assign, Expression, Loop, Read, Tile, TileProgram, Work, extent

_LANE_BY_LANE = 24
_AT_THE_EDGES = 10
"""What a padded row's first and last vectors, which are loaded lane by lane, add to each of its vectors."""
_TRANSPOSING = 10
_DIVISION = 10
_HIDDEN_LOADS = 1
"""What a product saves on its loads by walking along rows."""
_ACROSS_LANES = 16
"""The cost of reducing the lanes of a vector to one."""
_BARRIER = 10_000
"""The cost of waiting for the other threads."""
_POINTS = 7
"""A prime, so that the points do not all fall at the same place in a mask's blocks."""


@dataclass
class Layout:
    tiles: dict[Tile, Symbol | None]
    """The axis of each tile that is contiguous."""
    lanes: dict[Work, Symbol | None]
    walked: set[Symbol]
    """The axes of tiles that a product's innermost loop runs along. Such an axis is the next after the contiguous."""
    cost: float
    multiply_adds: float
    """In the program's products, if no step is skipped."""
    is_team: bool
    """Whether the threads work together, by sharing out each statement of the sole program."""


def lay_out(program: TileProgram, sizes: Mapping[Symbol, int]) -> Layout:
    """The cheapest layout that is found. A load that gains nothing from a tile of its own moves to its readers."""
    planner = _Planner(program, sizes)
    seeds = ({t: _seed(t, family) for t in program.tiles()} for family in grid.families(program) or [frozenset()])
    chosen = min(map(planner.improved, seeds), key=planner.total)
    planner.drop_copies(chosen)
    passes.hoist_from_runs(program)
    planner.count_runs()
    chosen = planner.improved({tile: chosen[tile] for tile in program.tiles()})
    planner.bypass_copies(chosen)
    lanes = {statement: planner.best(statement, chosen)[1] for statement in program.work()}
    walked = {axis for statement, lane in lanes.items() for axis in _walked_in_tiles(statement, lane)}
    cost, waiting = planner.total(chosen), _BARRIER * sum(planner.runs[statement] for statement in lanes)
    is_team = program.programs == 1 and any(tiles.loops_in(program.body)) and 8 * waiting < cost
    return Layout(chosen, lanes, walked, cost + waiting if is_team else cost, planner.multiply_adds(), is_team)


def _walked_in_tiles(statement: Work, lane: Symbol | None) -> Iterator[Symbol]:
    if (walked := walked_axis(statement, lane)) is not None:
        for tile, read in tiles.tile_reads(statement.value):
            yield from (own for own, axis in zip(tile.axes, tiles.axes_in(read), strict=True) if axis is walked[0])


def _seed(tile: Tile, family: grid.Family) -> Symbol | None:
    return next((axis for axis in tile.axes if axis in family), tile.axes[-1] if tile.axes else None)


def is_double(program: TileProgram) -> bool:
    return any(node.dtype == "float64" for statement in program.work() for node in statement.value.nodes())


class _Planner:
    def __init__(self, program: TileProgram, sizes: Mapping[Symbol, int]) -> None:
        self.program, self.width = program, PADDING // 2 if is_double(program) else PADDING
        known = {size: sizes.get(size, grid.typical(size.ix)) for size in program.sizes}
        self.points = [dict(known) for _ in range(_POINTS)]
        self.values = self.points[_POINTS // 2]
        self.count_runs()

    def count_runs(self) -> None:
        program = self.program
        programs = math.prod(self._enter(dimension) for dimension in program.grid)
        self.runs = dict(self._runs(program.setup, 1)) | dict(self._runs(program.body, programs))
        if program.renewal:
            self.runs |= self._runs(program.renewal, self._value(program.grid[0].count))
        self._forget()

    def _forget(self) -> None:
        self.readers = passes.readers_of(self.program)
        self.touched = {s: _tiles_of(s) for s in self.program.work()}
        fixed = passes.fixed_tiles(self.program)
        loads = (s for s in self.touched if isinstance(s, Assign) and s.tile in fixed and tiles.is_load(s.value))
        self.copies = {copy.tile: copy for copy in loads}
        self.known: dict[tuple[Work, tuple[Symbol | None, ...]], tuple[float, Symbol | None]] = {}

    def _enter(self, steps: tiles.Range) -> float:
        """The mean number of steps, over some points that are spread through the outer loops."""
        counts = []
        for k, values in enumerate(self.points):
            low, high = (int(f(compute(x, values) for x in xs)) for f, xs in ((max, steps.lows), (min, steps.highs)))
            count = max(1, math.ceil((high - low) / steps.step))
            values[steps.start] = low + count * (2 * k + 1) // (2 * _POINTS) * steps.step
            if steps.length is not None:
                values[steps.length] = max(1, math.ceil((high - low) / count))
            counts.append(count)
        return sum(counts) / _POINTS

    def _value(self, x: Ix) -> int:
        return int(compute(x, self.values))

    def _runs(self, block: Sequence[tiles.Statement], times: float) -> Iterator[tuple[Work, float]]:
        for statement in block:
            if isinstance(statement, Loop):
                yield from self._runs(statement.body, times * self._enter(statement.range))
            else:
                yield statement, times / 8 if isinstance(statement, Assign) and statement.unless else times

    def total(self, chosen: Mapping[Tile, Symbol | None]) -> float:
        return sum(self.best(statement, chosen)[0] for statement in self.touched)

    def multiply_adds(self) -> float:
        products = (s for s in self.touched if isinstance(tiles.reduction_in(s.value), tiles.Product))
        return sum(self.runs[s] * math.prod(self._value(extent(a)) for a in tiles.domain(s)) for s in products)

    def improved(self, chosen: dict[Tile, Symbol | None]) -> dict[Tile, Symbol | None]:
        """Change one tile at a time, for as long as that helps."""
        for _ in range(3):
            before = dict(chosen)
            for tile in (tile for tile in chosen if len(tile.axes) > 1):
                affected = [statement for statement, touched in self.touched.items() if tile in touched]
                costs = {}
                for axis in (chosen[tile], *tile.axes):
                    chosen[tile] = axis
                    costs[axis] = sum(self.best(statement, chosen)[0] for statement in affected)
                chosen[tile] = min(costs, key=costs.__getitem__)
            if chosen == before:
                break
        return chosen

    def drop_copies(self, chosen: Mapping[Tile, Symbol | None]) -> None:
        for block in passes.blocks_of(self.program):
            for copy in [s for s in block if isinstance(s, Assign) and s.tile in self.copies]:
                readers = {reader: reader.value for reader in self.readers[copy.tile]}
                before = sum(self.best(statement, chosen)[0] for statement in (copy, *readers))
                for reader in readers:
                    reader.value = passes.inlined(reader.value, copy)
                if sum(self._best(reader, chosen)[0] for reader in readers) <= before:
                    block.remove(copy)
                    self._forget()
                else:
                    for reader, value in readers.items():
                        reader.value = value

    def bypass_copies(self, chosen: Mapping[Tile, Symbol | None]) -> None:
        """A reader whose lanes run across those of a copy reads the buffer itself, if they run along that."""
        for statement in self.touched:
            _, lane = self.best(statement, chosen)
            statement.value = statement.value.rewritten(partial(self._cheaper_read, lane=lane, chosen=chosen))
        self._forget()

    def _cheaper_read(self, x: Expression, lane: Symbol | None, chosen: Mapping[Tile, Symbol | None]) -> Expression:
        if not isinstance(x, Read) or not isinstance(x.source, Tile) or x.source not in self.copies:
            return x
        return min(x, passes.inlined(x, self.copies[x.source]), key=lambda read: _node_cost(read, lane, chosen))

    def best(self, statement: Work, chosen: Mapping[Tile, Symbol | None]) -> tuple[float, Symbol | None]:
        """The least cost of all the runs of a statement, and its lane axis for that."""
        key = statement, tuple(chosen[tile] for tile in self.touched[statement])
        if key not in self.known:
            self.known[key] = self._best(statement, chosen)
        return self.known[key]

    def _best(self, statement: Work, chosen: Mapping[Tile, Symbol | None]) -> tuple[float, Symbol | None]:
        every = tiles.domain(statement)
        own: Sequence[Symbol | None] = statement.axes[::-1] or (None,)
        if isinstance(statement, Assign):
            own = [chosen[statement.tile]]
        options = ((self._cost(statement, lane, chosen), lane) for lane in (*own, *every[len(statement.axes) :]))
        cost, lane = min(options, key=lambda option: option[0])
        return cost * self.runs[statement], lane

    def _cost(self, statement: Work, lane: Symbol | None, chosen: Mapping[Tile, Symbol | None]) -> float:
        def vectors(axes: tiles.Axes) -> float:
            return math.prod(math.ceil(self._value(extent(a)) / (self.width if a is lane else 1)) for a in axes)

        def of(x: Expression) -> float:
            if isinstance(x, tiles.Reduction):
                return 0
            own = _node_cost(x, lane, chosen)
            if own >= _LANE_BY_LANE:
                own = _node_cost(self._cheaper_read(x, lane, chosen), lane, chosen)
            return own + sum(map(of, set(x.operands)))

        if transposed_run(statement, lane):
            return vectors(statement.axes) * _TRANSPOSING
        written = _access_cost(statement.place, lane, chosen) if isinstance(statement, tiles.Store) else 1
        each = of(statement.value) + written
        reduction = tiles.reduction_in(statement.value)
        if reduction is None:
            return vectors(statement.axes) * each
        step = sum(map(of, reduction.operands))
        if (rows := rows_of(statement, lane)) is not None:
            # A block of sums shares its loads, and is as slow with too few rows as with enough.
            walked = walked_axis(statement, lane)
            loads = max(0, step - _HIDDEN_LOADS if walked else step) / 10
            # A load behind a test is not shared, but made again for each sum.
            tested = [x for x in reduction.operands if isinstance(x, tiles.Padded) and not (walked and x is walked[1])]
            loads += sum(1 + of(x) for x in tested)
            # Nor does the arithmetic hide any part of one that goes lane by lane.
            loads += sum(of(x) / 6 for x in reduction.operands if of(x) >= _LANE_BY_LANE)
            step = (1 + loads) * max(1, 4 / self._value(extent(rows)))
        elif sides_of(statement, lane):
            step = 1 + step / 5
        else:
            step += functions.combining(reduction).cost + 0.5
        each += _ACROSS_LANES if lane in reduction.axes else 0
        return vectors(statement.axes) * (each + vectors(reduction.axes) * step)


def _tiles_of(statement: Work) -> list[Tile]:
    written = [statement.tile] if isinstance(statement, Assign) else []
    return list(dict.fromkeys([*written, *(tile for tile, _ in tiles.tile_reads(statement.value))]))


def _node_cost(x: Expression, lane: Symbol | None, chosen: Mapping[Tile, Symbol | None]) -> float:
    if isinstance(x, Read):
        return _access_cost(x, lane, chosen)
    if isinstance(x, tiles.Call):
        return functions.spelling(x).cost
    return sum(_index_cost(index, lane) for index in x.indices())


def _index_cost(x: Ix, lane: Symbol | None) -> float:
    if is_linear(x, lane):
        return 2
    divisions = sum(isinstance(a, Floor) and lane in a.symbols for a in atoms_of(x))
    return 2 + _DIVISION * divisions if fits_a_lane(x) else 2 * _LANE_BY_LANE


def _access_cost(read: Read, lane: Symbol | None, chosen: Mapping[Tile, Symbol | None]) -> float:
    if isinstance(read.source, Tile):
        along = [own for own, axis in zip(read.source.axes, tiles.axes_in(read), strict=True) if axis is lane]
        return 0.5 if along in ([], [chosen[read.source]]) else _LANE_BY_LANE
    line = gather_slope(read, lane) if isinstance(read, tiles.Gather) else slope(read.index[0], lane)
    if line is None or any(grid.typical(floor.bottom) < PADDING for floor in line.floors):
        return 2 * _LANE_BY_LANE
    if isinstance(read, tiles.Padded) and any(lane in symbols_of(margin) for margin in read.margins):
        plain = _access_cost(Read(read.dtype, read.source, read.index), lane, chosen)
        return plain + (_AT_THE_EDGES if all(is_linear(x, lane) for x in read.margins) else 2 * _LANE_BY_LANE)
    conversion = 0 if read.dtype in ("float32", "float64") else 3
    divisions = sum(isinstance(atom, Floor) for atom in atoms_of(read.index[0])) / 2 + 3 * len(line.floors)
    return (
        conversion
        + divisions
        + (0.5 if line.step == 0 else 1 if line.step == 1 else 3 if line.step in (2, -1) else _LANE_BY_LANE)
    )
