"""One statement of a tile program as a nest of C loops over vectors."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from hypergraph.index import Symbol, product, substitute
from rewrite.lowering.kernels import tiles
from rewrite.lowering.kernels.c import functions
from rewrite.lowering.kernels.c.functions import kind
from rewrite.lowering.kernels.c.lanes import PADDING, rows_of, sides_of, transposed_run, walked_axis
from rewrite.lowering.kernels.c.vectors import Memory, Vectors
from rewrite.lowering.kernels.grid import entries
from rewrite.lowering.kernels.tiles import Assign, Range, Reduction, Work, extent

_DEPTH, _SHORT = 128, 8
_WORTH_UNROLLING = 12
"""The nodes of a reduction's operand, up to which several vectors of it are summed side by side."""


class Statements:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.program, self.text = memory, memory.program, memory.text
        self.rows: list[str] = []
        self.depth = 0
        self.loops: list[Range] = []
        self.fetched: set[tiles.Tile | tiles.Buffer] = set()

    def add(self, *lines: str) -> None:
        self.rows += ["    " * self.depth + line for line in lines]

    @contextlib.contextmanager
    def block(self, *heads: str, end: str = "}") -> Iterator[None]:
        """One pair of braces, under any number of loops and tests."""
        *outer, last = heads or [""]
        before = self.depth
        for head in outer:
            self.add(head)
            self.depth += 1
        self.add(f"{last} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.add(end)
        self.depth = before

    def over(self, axes: Iterable[Symbol], lane: Symbol | None) -> list[str]:
        """A loop for each axis, with that over the lane axis innermost."""
        loops = []
        for axis in sorted(axes, key=lambda axis: axis is lane):
            name = axis.name
            step = f"{name} += LANES" if axis is lane else f"{name}++"
            loops.append(f"for (long {name} = 0; {name} < {self.text(extent(axis))}; {step})")
        return loops

    def shared(self, loops: Sequence[str]) -> list[str]:
        """In a team, the turns of these loops are shared out, and all the threads wait for the last."""
        if not self.memory.layout.is_team:
            return list(loops)
        if not loops:
            return ['_Pragma("omp single")']
        return [f'_Pragma("omp for collapse({len(loops)}) schedule(static)") {loops[0]}', *loops[1:]]

    def work(self, statement: Work) -> None:
        lane, reduction = self.memory.layout.lanes[statement], tiles.reduction_in(statement.value)
        if lane is not None and (run := transposed_run(statement, lane)):
            self.transpose(statement, lane, run)
        elif reduction is None:
            loops = self.over(statement.axes, lane)
            # Every thread has to know whether to skip a step.
            count = max(1, len(loops) - 1)
            with self.block(
                *(loops if isinstance(statement, tiles.Skip) else self.shared(loops[:count]) + loops[count:])
            ):
                self.finish(statement, lane, {})
        elif lane is not None and lane in statement.axes:
            self.side_by_side(statement, reduction, lane)
        elif lane is not None and (sides := sides_of(statement, lane)):
            self.dot_products(statement, reduction, lane, *sides)
        else:
            self.across_lanes(statement, reduction, lane)

    def transpose(self, statement: Work, lane: Symbol, run: tiles.Axes) -> None:
        """A square at a time. The last overlaps the one before it, and rows beyond the end repeat the last."""
        assert isinstance(statement, Assign) and isinstance(statement.value, tiles.Read)
        array, name, offset = self.memory.place(statement.value)
        length, height = entries(run), self.text(extent(lane))
        loops = self.over((axis for axis in statement.axes if axis not in (lane, *run)), None)
        loops.append(f"for (long first = 0; first < {height}; first += LANES)")
        with self.block(*self.shared(loops), f"for (long along = 0; along < {length}; along += LANES)"):
            self.add(f"const long corner = least(along, {length} - LANES);", "reals square[LANES];")
            with self.block("UNROLL EACH_LANE"):
                row = self.text(substitute(offset, dict.fromkeys(run, 0)))
                self.add(f"const long {lane.name} = least(first + l, {height} - 1);")
                self.add(f"square[l] = load_{name}(&{array}[{row} + corner], 1, LANES);")
            self.add("transpose(square);")
            with self.block("UNROLL EACH_LANE"):
                self.add(f"const long {lane.name} = first, {_unflattened('(uint32_t)(corner + l)', run)};")
                vectors = Vectors(self.memory, lane)
                vectors.store(tiles.whole(statement.tile), "square[l]")
                self.add(*vectors.lines)

    def finish(self, statement: Work, lane: Symbol | None, known: dict[tiles.Expression, str]) -> None:
        """Compute one vector of a statement, and put it in its place."""
        vectors = Vectors(self.memory, lane, known)
        value = vectors.value(statement.value)
        if isinstance(statement, tiles.Require):
            vectors.lines.append(f"if (!all_hold({value}, {vectors.live})) fault |= 1;")
        elif isinstance(statement, tiles.Skip):
            vectors.lines.append(f"if (!{value}[0]) continue;")
        else:
            vectors.store(tiles.whole(statement.tile) if isinstance(statement, Assign) else statement.place, value)
        self.add(*vectors.lines)

    def accumulate(
        self,
        reduction: Reduction,
        lane: Symbol | None,
        total: str,
        in_block: bool = False,
        known: Mapping[tiles.Expression, str] | None = None,
    ) -> None:
        vectors = Vectors(self.memory, lane, dict(known or {}))
        factors = list(map(vectors.value, reduction.operands))
        is_shared = in_block and kind(reduction.dtype) == "reals"
        term = " * ".join(f"IN_REGISTER({x})" if is_shared else x for x in factors)
        if lane in reduction.axes and vectors.live == "live":
            padded = f"where_{kind(reduction.dtype)}(first_lanes(live), {term}, {functions.neutral(reduction)})"
            term = vectors.bind(kind(reduction.dtype), f"live == LANES ? {term} : {padded}")
        self.add(*vectors.lines, f"{total} = {functions.combining(reduction).template.format(total, term)};")

    def across_lanes(self, statement: Work, reduction: Reduction, lane: Symbol | None) -> None:
        """A reduction whose own axis lies along the lanes."""
        with self.block(*([] if isinstance(statement, tiles.Skip) else self.shared(self.over(statement.axes, None)))):
            self.add(f"{kind(reduction.dtype)} sum = {functions.neutral(reduction)};")
            if lane is not None and _has_four_chains(reduction, lane):
                self.in_four_chains(reduction, lane)
            else:
                with self.block(*self.over(reduction.axes, lane)):
                    self.accumulate(reduction, lane, "sum")
            if lane is not None:
                self.fold_lanes(reduction, "sum")
            self.finish(statement, None, {reduction: "sum"})

    def fold_lanes(self, reduction: Reduction, total: str) -> None:
        folded = functions.combining(reduction).template.format(total, f"SWAPPED({total}, half)")
        self.add(f"UNROLL for (int half = LANES / 2; half; half /= 2) {total} = {folded};")

    def dot_products(self, statement: Work, product: Reduction, lane: Symbol, rows: Symbol, columns: Symbol) -> None:
        """A block of them shares its loads. Positions beyond an end repeat the last, and are not stored."""
        height, width = (self.text(extent(axis)) for axis in (rows, columns))
        most = int(columns.most) + 1
        across = math.ceil(most / math.ceil(most / 4))
        outer = self.over((axis for axis in statement.axes if axis not in (rows, columns)), None)
        outer += [
            f"for (long top = 0; top < {height}; top += down)",
            f"for (long left = 0; left < {width}; left += across)",
        ]
        position = (
            f"const long {rows.name} = least(top + r, {height} - 1), {columns.name} = least(left + c, {width} - 1);"
        )
        with self.block():
            self.add(f"enum {{ across = {across}, down = LEAST(SUMS / across, 4) }};")
            with self.block(*self.shared(outer)):
                self.add(f"{kind(product.dtype)} sum[down][across];")
                self.add(f"EACH_SUM sum[r][c] = {functions.neutral(product)};")
                with self.block(*self.over(product.axes, lane), "EACH_SUM"):
                    self.add(position)
                    self.accumulate(product, lane, "sum[r][c]", in_block=True)
                with self.block("EACH_SUM"):
                    self.add(f"if (top + r >= {height} || left + c >= {width}) continue;", position)
                    self.fold_lanes(product, "sum[r][c]")
                    self.finish(statement, None, {product: "sum[r][c]"})

    def in_four_chains(self, reduction: Reduction, lane: Symbol) -> None:
        """One running sum would wait for each addition before the next."""
        self.add(f"{kind(reduction.dtype)} parts[4] = {{sum, sum, sum, sum}};")
        along = f"for (long first = 0; first < {self.text(extent(lane))}; first += 4 * LANES)"
        others = self.over((axis for axis in reduction.axes if axis is not lane), None)
        with self.block(*others, along, "UNROLL for (int c = 0; c < 4; c++)"):
            self.add(f"const long {lane.name} = first + c * LANES;")
            self.accumulate(reduction, lane, "parts[c]")
        joined = functions.combining(reduction).template.format("sum", "parts[c]")
        self.add(f"UNROLL for (int c = 0; c < 4; c++) sum = {joined};")

    def side_by_side(self, statement: Work, reduction: Reduction, lane: Symbol) -> None:
        """A block of sums stays in registers. Rows beyond a ragged end repeat the last, and are not stored."""
        assert isinstance(statement, Assign)
        rows, room = rows_of(statement, lane), self.memory.capacities(statement.tile)
        is_light = sum(1 for _ in reduction.nodes()) <= _WORTH_UNROLLING
        stacked = () if rows is None else _stacked_rows(statement, lane, rows)
        height = self.text(product(map(extent, stacked)))
        down = "1" if rows is None else f"DOWN(across, {math.prod(room[axis] for axis in stacked)})"
        outer = self.over((axis for axis in statement.axes if axis not in (lane, *stacked)), None)
        walked = walked_axis(statement, lane)
        depth = _long_axis(statement, reduction) if rows is not None and not walked else None
        innermost = walked[0] if walked else depth
        steps = self.over((axis for axis in reduction.axes if axis is not innermost), None)
        if len(steps) > 1 and innermost is None and extent(reduction.axes[-1]) in range(_SHORT):
            steps[-1] = f"UNROLL {steps[-1]}"
        if depth is not None:
            whole, name = self.text(extent(depth)), depth.name
            outer.append(f"for (long deep = 0; deep < {whole}; deep += {_DEPTH})")
            steps.append(f"for (long {name} = deep; {name} < least(deep + {_DEPTH}, {whole}); {name}++)")
        columns = f"for (long first = 0; first < {self.text(extent(lane))}; first += across * LANES)"
        # Each part of a long axis adds to the sums of the one before it.
        outer = self.shared([*outer, columns]) if depth is None else [*outer, *self.shared([columns])]
        position, skip = f"const long {lane.name} = first + c * LANES", []
        if rows is not None and isinstance(extent(rows), int):
            outer.append(f"EACH_BLOCK({height})")
            position += f", {_unflattened('(uint32_t)(top + r)' if stacked[1:] else 'top + r', stacked)}"
            skip = ["if (r >= rows) continue;"]
        elif rows is not None:
            outer.append(f"for (long top = 0; top < {height}; top += down)")
            position += f", {rows.name} = least(top + r, {height} - 1)"
        with self.block():
            self.add(f"enum {{ across = {f'ACROSS({room[lane]})' if is_light else 1}, down = {down} }};")
            with self.block(*outer):
                self.add(f"{kind(reduction.dtype)} sum[down][across];")
                self.add(f"EACH_SUM sum[r][c] = {functions.neutral(reduction)};")
                if depth is not None:
                    with self.block("if (deep) EACH_SUM"):
                        vectors = Vectors(self.memory, lane)
                        so_far = vectors.value(tiles.whole(statement.tile))
                        self.add(*skip, f"{position};", *vectors.lines, f"sum[r][c] = {so_far};")
                with self.block(*steps):
                    if rows is not None:
                        self.prefetch(reduction, lane, rows)
                    if rows is not None and len(steps) > 1 and innermost is None:
                        self.add("LOAD_AFRESH;")
                    inner, known = self.find_rows(*walked, [*skip, f"{position};"]) if walked else ([], {})
                    with self.block(*inner, "EACH_SUM"):
                        self.add(*skip, f"{position};")
                        self.accumulate(reduction, lane, "sum[r][c]", rows is not None, known)
                with self.block("EACH_SUM"):
                    is_ragged = rows is not None and not skip
                    self.add(*([f"if (top + r >= {height}) continue;"] if is_ragged else skip), f"{position};")
                    self.finish(statement, lane, {reduction: "sum[r][c]"})

    def find_rows(
        self, axis: Symbol, read: tiles.Read, opening: Sequence[str]
    ) -> tuple[list[str], dict[tiles.Expression, str]]:
        """Point at each row of a block. Returns the loop that walks along them, and how to spell the read in it."""
        array, name, offset = self.memory.place(read)
        start = f"&{array}[{self.text(substitute(offset, {axis: 0}))}]"
        if isinstance(read, tiles.Padded):
            self.add(f"static const {name}_t zeros[{extent(axis)}];")
            start = f"{self.memory.inside(read.margins)} ? {start} : zeros"
        self.add(f"const {name}_t *row[down];")
        with self.block("EACH_SUM"):
            self.add(*opening, f"row[r] = {start};")
        (loop,) = self.over([axis], None)
        return [f'_Pragma("GCC unroll 2") {loop}'], {read: f"load_{name}(&row[r][{axis.name}], 0, 1)"}

    def prefetch(self, product: Reduction, lane: Symbol, rows: Symbol) -> None:
        """Fetch what the loop's next step will multiply by, for one row of the block at each turn."""
        for read in filter(tiles.is_load, product.operands if self.loops else ()):
            assert isinstance(read, tiles.Read)
            steps = self.loops[-1]
            if lane not in read.symbols and steps.start in read.symbols and read.source not in self.fetched:
                self.fetched.add(read.source)
                ahead = {steps.start: f"{self.program.name(steps.start)} + {steps.step}"}
                ahead[rows] = f"top + ({product.axes[-1].name} & (down - 1))"
                self.add(f"__builtin_prefetch(&{read.source.name}[{self.text(read.index[0], ahead)}]);")


def _unflattened(flat: str, axes: tiles.Axes) -> str:
    """Declarations of the positions along some axes of fixed extents, from their number in row-major order."""
    positions = []
    for k, axis in enumerate(axes):
        within = entries(axes[k + 1 :])
        position = flat if within == 1 else f"{flat} / {within}"
        positions.append(f"{axis.name} = {position} % {extent(axis)}" if k else f"{axis.name} = {position}")
    return ", ".join(positions)


def _stacked_rows(statement: Work, lane: Symbol, rows: Symbol) -> tiles.Axes:
    """The rows of a small image are too short to fill the blocks of a convolution, so they are taken end to end."""
    walked = walked_axis(statement, lane)
    product = tiles.reduction_in(statement.value)
    assert product is not None
    shared = [x.symbols for x in product.operands if lane in x.symbols]
    others = [a for a in statement.axes if a not in (lane, rows) and not any(a in symbols for symbols in shared)]
    axes = tuple(axis for axis in statement.axes if axis in (rows, *others[-1:]))
    is_short = all(isinstance(extent(axis), int) for axis in axes) and entries([rows]) < PADDING
    return axes if walked and is_short else (rows,)


def _has_four_chains(reduction: Reduction, lane: Symbol) -> bool:
    length, is_light = extent(lane), sum(1 for _ in reduction.nodes()) <= _WORTH_UNROLLING
    return is_light and isinstance(length, int) and length % (4 * PADDING) == 0 and entries(reduction.axes) >= 256


def _long_axis(statement: Assign, product: Reduction) -> Symbol | None:
    """An axis so long that a product takes it in parts, which stay in the cache for all the blocks of rows."""
    length = extent(product.axes[-1])
    is_long = isinstance(length, int) and length >= 4 * _DEPTH
    is_alone = statement.value is product and all(tile is not statement.tile for tile, _ in tiles.tile_reads(product))
    return product.axes[-1] if is_long and is_alone else None
