"""Axes that run through a whole program: joining those that are one in memory, and sharing some out over the grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeAlias

from networkx.utils import UnionFind

from hypergraph.index import Floor, Ix, Symbol, atoms_of, compute, exact_quotient, substitute, symbol, symbols_of
from rewrite.lowering.kernels import tiles
from rewrite.lowering.kernels.tiles import Axes, Expression, Read, Reduction, Store, Tile, TileProgram, extent

Family: TypeAlias = frozenset[Symbol]
"""Axes of several statements that are one, because a tile that is made along one is read along another."""

_FREE_SIZE = 1024
_ENOUGH_PROGRAMS = 32
_LEAST_WORK = 1 << 10
"""The entries of a program, below which it is not split just to have more programs."""
_SMALL_OPERAND = 1 << 17
PANEL_COLUMNS, _DEEP, _SMALL_PANEL = 16, 2048, 1 << 13
"""A panel has twice as many columns unless it is deep. Weights with few entries are one panel."""
_PRODUCT_ROWS = 64
"""A matrix product keeps this many rows together, to share the loads of its other operand."""


def families(program: TileProgram) -> list[Family]:
    """In the order in which they first appear."""
    joined: UnionFind[Symbol] = UnionFind()
    axes: dict[Symbol, None] = {}
    for statement in program.work():
        axes |= dict.fromkeys(tiles.domain(statement))
        for tile, read in tiles.tile_reads(statement.value):
            for pair in zip(tile.axes, tiles.axes_in(read), strict=True):
                joined.union(*pair)
    members: dict[Symbol, list[Symbol]] = {}
    for axis in axes:
        members.setdefault(joined[axis], []).append(axis)
    return [frozenset(group) for group in members.values()]


def typical(x: Ix) -> int:
    """The largest value of a size or a length, or a likely one if there is no limit."""
    return int(compute(x, {s: int(max(s.least, min(s.most, _FREE_SIZE))) for s in symbols_of(x)}))


def entries(axes: Iterable[Symbol]) -> int:
    return math.prod(typical(extent(axis)) for axis in axes)


def _reindex(program: TileProgram, axes: Mapping[Symbol, Symbol | None], values: Mapping[Symbol, Ix]) -> None:
    """Swap some axes for others or for none. `values` gives the old positions in terms of the new."""

    def swapped(old: Axes) -> Axes:
        return tuple(new for new in (axes.get(axis, axis) for axis in old) if new is not None)

    def change(node: Expression) -> Expression:
        if isinstance(node, Read) and isinstance(node.source, Tile):
            return replace(node, index=tuple(axis.ix for axis in swapped(tiles.axes_in(node))))
        if isinstance(node, Reduction):
            return replace(node, axes=swapped(node.axes))
        return node.with_indices(lambda x: substitute(x, values))

    for tile in program.tiles():
        tile.axes = swapped(tile.axes)
    for statement in program.work():
        statement.value = statement.value.rewritten(change)
        if isinstance(statement, Store):
            statement.place = replace(
                statement.place, index=tuple(substitute(x, values) for x in statement.place.index)
            )
        if not isinstance(statement, tiles.Assign):
            statement.axes = swapped(statement.axes)


def coalesce(program: TileProgram) -> None:
    """Make one axis of two that always go together and follow each other in memory, as an image's rows and columns."""
    while any(_coalesced(program, *pair) for pair in itertools.permutations(families(program), 2)):
        pass


def _coalesced(program: TileProgram, outer: Family, inner: Family) -> bool:
    width = extent(min(inner))
    if any(s.kind == "loop" for s in symbols_of(width * extent(min(outer)))) or typical(width) < 1:
        return False
    pairs: dict[Symbol, Symbol] = {}
    indices: list[Ix] = []
    for statement in program.work():
        groups = [statement.axes, tiles.domain(statement)[len(statement.axes) :]]
        for group in groups:
            rows, columns = ([axis for axis in group if axis in family] for family in (outer, inner))
            if len(rows) != len(columns) or len(rows) > 1 or (rows and pairs.setdefault(*rows, *columns) != columns[0]):
                return False
        nodes = [*statement.value.nodes(), *([statement.place] if isinstance(statement, Store) else [])]
        in_tiles = [read for _, read in tiles.tile_reads(statement.value)]
        if any((row in read.symbols) != (column in read.symbols) for read in in_tiles for row, column in pairs.items()):
            return False  # As in a product, where a row that is kept meets a column that is summed.
        indices += [x for node in set(nodes).difference(in_tiles) for x in node.indices()]
        if isinstance(statement, tiles.Assign) and statement.unless and not outer.isdisjoint(statement.axes):
            return False
    if len(set(pairs.values())) < len(pairs):
        return False
    # Moving one row down has to be the same as moving a row's width along.
    values: dict[Symbol, Ix] = {}
    for row, column in pairs.items():
        values |= {row: 0, column: row.ix * width + column.ix}
    if any(substitute(x, values) != x for x in indices):
        return False
    axes: dict[Symbol, Symbol | None] = dict.fromkeys(pairs)
    for row, column in pairs.items():
        axes[column] = merged = tiles.new_axis(column.name, extent(row) * width)
        values[column] = merged.ix
    if any(isinstance(a, Floor) and not a.symbols.isdisjoint(values) for x in indices for a in atoms_of(x)):
        return False
    _reindex(program, axes, values)
    return True


def _parallel(program: TileProgram) -> list[Family]:
    """The families along which no entry depends on another, from the slowest in memory to the fastest."""
    work = program.work()
    stores = [statement for statement in work if isinstance(statement, Store)]
    domains = [(statement.axes, tiles.domain(statement)) for statement in work]

    def is_parallel(family: Family) -> bool:
        is_kept = all(len(family.intersection(own)) == len(family.intersection(every)) <= 1 for own, every in domains)
        is_fixed = all(s.kind == "size" for s in symbols_of(extent(min(family))))
        return is_kept and is_fixed and all(not family.isdisjoint(store.axes) for store in stores)

    return sorted(filter(is_parallel, families(program)), key=lambda family: -_stride(program, family))


def _stride(program: TileProgram, family: Family, loads: bool = True) -> int:
    """About the least that a step along an axis moves in the largest arrays that the program writes or `loads`."""
    accesses = [statement.place for statement in program.work() if isinstance(statement, Store)]
    nodes = (node for statement in program.work() if loads for node in statement.value.nodes())
    accesses += [node for node in nodes if isinstance(node, Read) and not isinstance(node.source, Tile)]
    sizes = {x: entries(s for s in x.symbols if s.kind == "axis") for x in accesses if not family.isdisjoint(x.symbols)}
    strides = []
    for access in (x for x, size in sizes.items() if 2 * size >= max(sizes.values())):
        stride = 0
        for part in access.index:
            # Far from the ends, where a padded read wraps around.
            here = {s: typical(extent(s)) // 2 if s.kind == "axis" else 0 for s in symbols_of(part) if s.kind != "size"}
            before = here | {axis: here[axis] - 1 for axis in family.intersection(here)}
            stride = stride * _FREE_SIZE + typical(substitute(part, here) - substitute(part, before))
        strides.append(abs(stride))
    return min(filter(None, strides), default=0)


def overwritable(program: TileProgram) -> list[tiles.Buffer]:
    """The buffers that could also hold the result, as the last statement writes just where its program has read."""
    *_, last = work = program.work()
    if not isinstance(last, Store) or sum(isinstance(s, Store) for s in work) > 1 or any(tiles.loops_in(program.body)):
        return []
    same: dict[Symbol, Ix] = {axis: min(family).ix for family in families(program) for axis in family}
    if len({same[axis] for axis in last.axes}) < len(last.axes):
        return []
    reads = [node for statement in work for node in statement.value.nodes() if isinstance(node, Read)]
    place = last.place.moved(same)
    elsewhere = {x.source for x in reads if replace(x, source=last.place.source).moved(same) != place}
    return [buffer for buffer in program.reads if buffer not in elsewhere]


def share_out(program: TileProgram, room: int, least_run: int) -> None:
    """Add axes to the grid until a program works on about `room` entries at a time, and there are enough programs.

    A program keeps at least `least_run` entries of the axis that is contiguous in memory.
    """
    for name in [min(family).name for family in _parallel(program)]:
        family = next(family for family in families(program) if min(family).name == name)
        if (step := _step(program, family, room, least_run)) is not None:
            _split(program, family, step)


def _step(program: TileProgram, family: Family, room: int, least_run: int) -> int | None:
    """How much of an axis one program should have, or None for all of it."""
    work = [statement for statement in program.work() if not family.isdisjoint(statement.axes)]
    length = typical(extent(min(family)))
    largest = max(entries(_held_at_once(statement)) for statement in work)
    others = (
        statement for statement in program.work() if statement not in work and tiles.reduction_in(statement.value)
    )
    if isinstance(extent(min(family)), int) and any(4 * entries(tiles.domain(other)) > largest for other in others):
        return None  # Each program would repeat too much.
    step = room * length // largest
    has_loops = any(tiles.loops_in(program.body))
    if (missing := _ENOUGH_PROGRAMS // max(1, typical(program.programs))) > 1:
        least = _LEAST_WORK // (4 if has_loops else 1) * length // largest
        step = min(step, max(length // missing, least))
    reductions = (tiles.reduction_in(statement.value) for statement in work)
    products = [x for x in reductions if isinstance(x, tiles.Product)]
    for product in products:
        for own, other in itertools.permutations(side.symbols for side in product.operands):
            if family.isdisjoint(other) and not family.isdisjoint(own):
                beside = entries(axis for axis in own - other - family if axis.kind == "axis")
                step = max(step, _PRODUCT_ROWS // beside)
                # A small operand that is the same for every program is laid out once, if it is not split.
                is_shared = all(s.kind != "loop" for s in _sources(program, product, family))
                is_smaller = entries(own) < entries(other) * typical(program.programs)
                # A convolution with its channels last takes a panel of its weights through the whole image.
                is_last = len(product.axes) > 1 and _stride(program, family, loads=False) == 1
                columns = PANEL_COLUMNS if entries(product.axes) > _DEEP else 2 * PANEL_COLUMNS
                if is_shared and is_last and entries(own) > _SMALL_PANEL and length > columns:
                    return columns
                if is_shared and is_smaller and entries(own) <= _SMALL_OPERAND:
                    step = max(step, length)
    if _stride(program, family) == 1:
        step = max(step, least_run)
    if step >= length and isinstance(extent(min(family)), int):
        return None
    return 1 << max(step, 1).bit_length() - 1


def _sources(program: TileProgram, product: tiles.Product, family: Family) -> set[Symbol]:
    """The symbols in the definition of the operand of a product that has an axis."""
    read = {tile for tile, x in tiles.tile_reads(product) if not family.isdisjoint(x.symbols)}
    definitions = (s.value for s in program.work() if isinstance(s, tiles.Assign) and s.tile in read)
    return {symbol for value in definitions for symbol in value.symbols}


def _held_at_once(statement: tiles.Work) -> Axes:
    """A product takes its summed axes a step at a time."""
    is_product = isinstance(tiles.reduction_in(statement.value), tiles.Product)
    return statement.axes if is_product else tiles.domain(statement)


def _split(program: TileProgram, family: Family, step: int) -> None:
    whole, name = extent(min(family)), f"block_{min(family).name}"
    start = symbol(name, "loop", (0,), (whole - 1,))
    length = None
    if exact_quotient(whole, step) is None:
        length = symbol(f"{name}_length", "loop", (1,), (step, whole - start.ix))
    axes = {axis: tiles.new_axis(axis.name, length.ix if length else step) if step > 1 else None for axis in family}
    _reindex(program, axes, {old: start.ix + (new.ix if new else 0) for old, new in axes.items()})
    program.grid.append(tiles.Range(start, length, (0,), (whole,), step))
