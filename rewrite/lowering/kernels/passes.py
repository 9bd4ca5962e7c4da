"""Which values get a tile of their own, which accumulators are updated in place, and what is done only once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from hypergraph.index import symbols_of
from rewrite.lowering.kernels import tiles
from rewrite.lowering.kernels.grid import entries
from rewrite.lowering.kernels.tiles import Assign, Expression, Loop, Read, Statement, Tile, TileProgram, Work

_MOST_NODES = 96
"""In one statement. A value that is used twice is spelt twice, so there has to be a limit."""
_WORTH_KEEPING = 1 << 12
"""The entries of an operand from which the order of the grid is changed, so as to load it less often."""
_AFTER_A_REDUCTION = ("add", "mul", "neg", "cast", "maximum", "minimum")
"""A reduction's code is unrolled, so only what is this cheap joins it."""


def inlined(value: Expression, definition: Assign) -> Expression:
    """`value`, with a tile's definition in the place of each read of it."""

    def change(node: Expression) -> Expression:
        if isinstance(node, Read) and node.source is definition.tile:
            return definition.value.moved(dict(zip(definition.axes, node.index, strict=True)))
        return node

    return value.rewritten(change)


def fixed_tiles(program: TileProgram) -> set[Tile]:
    """The tiles that are assigned in one place, and are no loop's accumulator."""
    counts = Counter(s.tile for s in program.work() if isinstance(s, Assign))
    carried = {tile for loop in tiles.loops_in(program.body) for pair in loop.carries.items() for tile in pair}
    return {tile for tile, count in counts.items() if count == 1} - carried


def readers_of(program: TileProgram) -> dict[Tile, dict[Work, None]]:
    readers: dict[Tile, dict[Work, None]] = defaultdict(dict)
    for statement in program.work():
        for tile, _ in tiles.tile_reads(statement.value):
            readers[tile][statement] = None
    return readers


def blocks_of(program: TileProgram) -> list[list[Statement]]:
    """Inner blocks come before outer ones."""
    return [
        *reversed([loop.body for loop in tiles.loops_in(program.body)]),
        program.body,
        program.renewal,
        program.setup,
    ]


def fuse(program: TileProgram) -> None:
    """Drop the tiles that nothing reads, and compute in its reader a tile that has only one."""
    fixed, readers = fixed_tiles(program), readers_of(program)
    # Reductions go second, when it is known how much would follow each.
    for can_join in (_joins_pointwise, _joins_reduction):
        for block in blocks_of(program):
            for statement in reversed(list(block)):
                if not isinstance(statement, Assign) or statement.tile not in fixed:
                    continue
                users = list(readers[statement.tile])
                if len(users) > 1 or not all(user in block and can_join(statement, user) for user in users):
                    continue
                block.remove(statement)
                for user in users:
                    user.value = inlined(user.value, statement)
                for tile, _ in tiles.tile_reads(statement.value):
                    readers[tile].pop(statement, None)
                    readers[tile].update(dict.fromkeys(users))
    used = {node.source for s in program.work() for node in s.value.nodes() if isinstance(node, Read)}
    program.reads = [buffer for buffer in program.reads if buffer in used]


def _size(value: Expression) -> int:
    return sum(1 for _ in value.nodes())


def _reads_once(definition: Assign, user: Work) -> bool:
    """Whether the user needs each entry of a tile at just one of its points."""
    reads = [read for tile, read in tiles.tile_reads(user.value) if tile is definition.tile]
    size = _size(user.value) + len(reads) * _size(definition.value)
    return len(set(reads)) == 1 and len(definition.axes) == len(tiles.domain(user)) and size <= _MOST_NODES


def _joins_pointwise(definition: Assign, user: Work) -> bool:
    is_product = isinstance(tiles.reduction_in(user.value), tiles.Product)
    return tiles.reduction_in(definition.value) is None and not is_product and _reads_once(definition, user)


def _joins_reduction(definition: Assign, user: Work) -> bool:
    if not isinstance(user, Assign) or user.unless or tiles.reduction_in(user.value):
        return False
    nodes = list(user.value.nodes())
    calls = [node.function for node in nodes if isinstance(node, tiles.Call)]
    is_cheap = len(calls) <= 3 and all(function in _AFTER_A_REDUCTION for function in calls)
    is_read_once = sum(tile is definition.tile for tile, _ in tiles.tile_reads(user.value)) == 1
    gathers = any(isinstance(node, tiles.Gather) for node in nodes)
    return is_cheap and is_read_once and not gathers and _reads_once(definition, user)


def update_in_place(program: TileProgram) -> None:
    """Write each accumulator's next value over it as soon as the old one is dead, or else at the end of the step."""
    fixed = fixed_tiles(program)
    for loop in tiles.loops_in(program.body):
        for carry, following in loop.carries.items():
            definitions = {s.tile: s for s in loop.body if isinstance(s, Assign)}
            last = definitions[following]
            source = last.value
            if isinstance(source, Read) and source.source in fixed and len(source.index) == len(carry.axes):
                assert isinstance(source.source, Tile)
                earlier = definitions.get(source.source)
                if earlier is not None and _overwrite(loop, carry, earlier, tiles.axes_in(source)):
                    loop.body.remove(last)
                    continue
            if not _overwrite(loop, carry, last, carry.axes):
                loop.body.append(Assign(carry, tiles.whole(following)))
        loop.carries = {}


def _overwrite(loop: Loop, carry: Tile, definition: Assign, axes: tiles.Axes) -> bool:
    """Have a definition, whose axes are these of the carry's, write to the carry. Returns whether that was safe."""
    value = definition.value.moved({own: axis.ix for own, axis in zip(definition.axes, axes, strict=True)})
    later = list(tiles.work_in(loop.body[loop.body.index(definition) + 1 :]))
    is_read_later = any(tile is carry for s in later for tile, _ in tiles.tile_reads(s.value))
    if is_read_later or any(tile is carry and read != tiles.whole(carry) for tile, read in tiles.tile_reads(value)):
        return False
    renamed = _renaming(definition.tile, carry, [axes.index(axis) for axis in carry.axes])
    for statement in later:
        statement.value = statement.value.rewritten(renamed)
    definition.tile, definition.value = carry, value
    return True


def _renaming(old: Tile, new: Tile, order: list[int]) -> Callable[[Expression], Expression]:
    def change(node: Expression) -> Expression:
        if isinstance(node, Read) and node.source is old:
            return Read(new.dtype, new, tuple(node.index[k] for k in order))
        return node

    return change


def hoist(program: TileProgram) -> None:
    """Move to the setup what every program of the grid would compute alike."""
    program.setup = _taken_out(program, _invariants(program, program.grid))


def hoist_from_runs(program: TileProgram) -> None:
    """Put together the programs that lay out the same operand of a product, such as one block of its weights."""
    if len(program.grid) < 2 or any(tiles.loops_in(program.body)):
        return
    shared = {first: _invariants(program, [x for x in program.grid if x != first]) for first in program.grid}
    operands = {tile for s in program.work() for tile, _ in _multiplied(s)}
    sizes = {first: sum(entries(s.axes) for s in found if s.tile in operands) for first, found in shared.items()}
    first = max(sizes, key=sizes.__getitem__)
    if sizes[first] >= _WORTH_KEEPING:
        program.grid.sort(key=lambda dimension: dimension != first)
        program.renewal = _taken_out(program, shared[first])


def _multiplied(statement: Work) -> list[tuple[Tile, Read]]:
    product = tiles.reduction_in(statement.value)
    return tiles.tile_reads(product) if isinstance(product, tiles.Product) else []


def _invariants(program: TileProgram, dimensions: Sequence[tiles.Range]) -> list[Assign]:
    """The statements of the body that do not depend on some dimensions of the grid."""
    fixed, counters = fixed_tiles(program), {s for dimension in dimensions for s in dimension.symbols}
    ready = {statement.tile for statement in program.setup if isinstance(statement, Assign)}
    found = []
    for statement in program.body:
        if not isinstance(statement, Assign) or statement.tile not in fixed:
            continue
        symbols = statement.value.symbols.union(*(symbols_of(tiles.extent(axis)) for axis in statement.axes))
        if counters.isdisjoint(symbols) and all(tile in ready for tile, _ in tiles.tile_reads(statement.value)):
            ready.add(statement.tile)
            found.append(statement)
    return found


def _taken_out(program: TileProgram, statements: Sequence[Assign]) -> list[Statement]:
    program.body = [statement for statement in program.body if statement not in statements]
    return list(statements)
