"""The statements of a tile program as Python loops.

When no gradient is needed they fill preallocated results and work in place. Otherwise each tile is recomputed in the
backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hypergraph import build, ops
from hypergraph.index import Ix, positions
from hypergraph.wire import Array, Wire
from rewrite.lowering.blocks import finished
from rewrite.lowering.code import Line, grouped, listed, tupled
from rewrite.lowering.elementwise import spare
from rewrite.lowering.kernels import passes, tiles
from rewrite.lowering.kernels.blocks import Language
from rewrite.lowering.kernels.eager.expressions import Domain
from rewrite.lowering.kernels.nests import program_of
from rewrite.lowering.kernels.tiles import Assign, Buffer, Loop, Range, Store, Tile
from rewrite.lowering.positional import Predicate, axis_symbols, literal
from rewrite.lowering.scopes import Dims, Scope, apart, extents, held, layout, used, variable
from rewrite.lowering.views import view
from rewrite.lowering.writer import Writer

_LANGUAGE = Language(ops.POINTWISE, lambda wire: positions(wire.shape), has_tensors=True)


@dataclass(frozen=True)
class Variable:
    name: str
    dims: Dims


def write_scan(w: Writer, scan: Wire) -> list[Variable]:
    """Add the lines of a scan to the innermost scope. Returns the variable that holds each of its results."""
    program = program_of(scan, _LANGUAGE)
    printer = _Printer(w, program)
    printer.statements(program.body)
    return [printer.results[buffer] for buffer in program.writes]


class _Printer:
    def __init__(self, w: Writer, program: tiles.TileProgram) -> None:
        self.w, self.readers = w, passes.readers_of(program)
        self.values: dict[Tile | Buffer, Array] = {buffer: buffer.wire.array for buffer in program.reads}
        self.accumulators: dict[Tile, Variable] = {}
        self.results: dict[Buffer, Variable] = {}
        self.is_checkpointed = False
        self.depth = w.depth
        for x in self.values.values():
            w.schedule(x)

    def array(self, statement: tiles.Work) -> Array:
        return Domain(statement.axes, self.values).array(statement.value)

    def statements(self, block: Sequence[tiles.Statement]) -> None:
        for statement in block:
            if isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, Assign):
                self.assign(statement, block)
            elif isinstance(statement, Store) and self.w.depth == self.depth:
                self.return_accumulator(statement)

    def assign(self, statement: Assign, block: Sequence[tiles.Statement]) -> None:
        skipping = self.masked(statement, statement.unless) if statement.unless else None
        x = self.values[statement.tile] = skipping or self.array(statement)
        readers = list(self.readers[statement.tile])
        # A sole reader may have a call that does both, as `addmm` does for a product and a sum.
        if len(readers) > 1 or any(reader not in block for reader in readers):
            self.w.schedule(x)

    def masked(self, statement: Assign, unless: Predicate) -> Array | None:
        """Put or add a number where a positional mask fails, and do nothing on a tile where it holds throughout."""
        w, domain = self.w, Domain(statement.axes, self.values)
        x, nodes = w.expand(self.values[statement.tile]), list(statement.value.nodes())
        keep = next(node.predicate for node in nodes if isinstance(node, tiles.Mask)).mapped(domain.index)
        fill = [literal(node.value, node.dtype) for node in nodes if isinstance(node, tiles.Literal)][-1]
        adds = isinstance(statement.value, tiles.Call) and statement.value.function == "add"
        source, axes = variable(x), used(x)
        symbols = axis_symbols(x, axes)
        if source is None or w.compiled or any(s.kind == "axis" and s not in symbols for s in keep.symbols):
            return None
        inside = grouped(unless.text(lambda test: f"{w.spell(test)} >= 0", ("and", "or")))
        text, outside = view(w, x, apart(axes)), (~keep).tensor(w, symbols)
        method, operands = "masked_fill", f"{outside}, {fill}"
        if adds:
            method, operands = "add", f"torch.where({outside}, {fill}, {view(w, build.constant(0, x.dtype), [])})"
        fresh, in_place = (f"{text} if {inside} else {text}.{method}{mark}({operands})" for mark in ("", "_"))
        edges = keep.edges(symbols)
        if not adds and axes and edges and all(slopes[-1] for _, slopes in edges):
            half_spaces = listed(tupled([w.spell(offset), tupled(slopes)]) for offset, slopes in edges)
            in_place = f"hide({text}, {fill}, {half_spaces})"
        name = spare(w, x, axes)
        line = Line((), fresh, shares=(source,), overwrites=((name, in_place),) if name else ())
        return w.adopt(w.assign(line, x.shape, apart(axes), x.dtype, owned=name is not None, hint="masked"))

    def return_accumulator(self, store: Store) -> None:
        """The variable that it ended in is the result, with no copy."""
        ((tile, _),) = tiles.tile_reads(store.value)
        numbers = [k for k, part in enumerate(store.place.index) if part != 0]
        assert isinstance(store.place.source, Buffer)
        self.results[store.place.source] = Variable(self.accumulators[tile].name, apart(numbers))

    def loop(self, loop: Loop) -> None:
        w, level = self.w, self.w.depth + 1
        wanted = view(w, w.expand(self.values[loop.only]), [range(len(loop.only.axes))], True) if loop.only else None
        firsts = [w.expand(self.values[carry]) for carry in loop.carries]
        texts = [self.settled(x, apart(range(x.rank))) for x in firsts]
        header, scope, head = self.open(loop.range, wanted)
        names = [w.declare("carry", level, x.shape) for x in firsts]
        for carry, name, x in zip(loop.carries, names, firsts, strict=True):
            self.accumulators[carry] = Variable(name, apart(range(x.rank)))
            self.values[carry] = w.adopt(held(name, x.shape, apart(range(x.rank)), x.dtype))
        recompute = not self.is_checkpointed and _holds_a_tile(loop)
        self.is_checkpointed |= recompute
        w.stack.append(scope)
        self.statements(loop.body)

        stores = [statement for statement in loop.body if isinstance(statement, Store)]
        ends = [*(self.values[following] for following in loop.carries.values()), *map(self.part, stores)]
        w.schedule(*ends)
        followings, parts = [w.read(x) for x in ends[: len(names)]], [w.read(x) for x in ends[len(names) :]]
        layouts = [_layout_of_part(x) for x in parts]
        results = [self.settled(x, apart(range(x.rank))) for x in followings]
        results += [self.settled(x, dims) for x, dims in zip(parts, layouts, strict=True)]
        if w.compiled:
            results = [w.bind(text, "part") for text in results]
        body = scope.lines
        if recompute:
            body, results = _checkpointed(w, body, results)
            self.is_checkpointed = False

        sources = tuple(filter(None, map(variable, (*firsts, *followings))))
        before = [Line((name,), text, shares=sources, host=True) for name, text in zip(names, texts, strict=True)]
        after = []
        for store, x, dims, text in zip(stores, parts, layouts, results[len(names) :], strict=True):
            starting, ending = self.join(store, x, dims, loop.range)
            before.append(starting)
            body.append(Line((), f"{starting.targets[0]}.append({text})"))
            after.append(ending)
        if names:
            body.append(Line((), f"{listed(names)} = {listed(results[: len(names)])}"))
        body = [*head, *finished(w, body, level, in_tiles=True)]
        w.stack.pop()
        w.levels |= dict.fromkeys(names, level - 1)
        w.stack[-1].lines += [*before, Line((), header, body=body), *after]

    def settled(self, x: Array, dims: Dims) -> str:
        """Under torch.compile, one layout at every step saves a second compilation."""
        return view(self.w, x, dims, full=True) + (".contiguous()" if self.w.compiled else "")

    def open(self, steps: Range, wanted: str | None) -> tuple[str, Scope, list[Line]]:
        """The `for` of a loop, the scope of its body, and the lines which that starts with."""
        w, level = self.w, self.w.depth + 1
        lows, highs = [w.spell(x) for x in steps.lows], [w.spell(x) for x in steps.highs]
        limits = [_extreme("max", lows), _extreme("min", highs), steps.step]
        start = w.declare(steps.start.name, level)
        length = w.declare(f"{start}_len", level)
        w.starts.add(start)
        scope = Scope({steps.start: start} | ({steps.length: length} if steps.length else {}))
        if wanted:
            return f"for {start}, {length} in needed_steps({listed([wanted, *limits])}):", scope, []
        head = []
        if steps.length:
            lengths = (w.spell(x, scope.symbols) for x in steps.lengths)
            head.append(Line((length,), f"min({listed(lengths)})", host=True))
        if steps.step == 1:
            limits = limits[1:2] if steps.lows == (0,) else limits[:2]
        return f"for {start} in range({listed(limits)}):", scope, head

    def part(self, store: Store) -> Array:
        """What a step stores, with every axis of the buffer. The steps are joined along the first."""
        others = store.place.index[1:]
        along = [axis for axis in store.axes if axis.ix not in others]
        return self.array(store).reshape([tiles.extent(along[0]) if along else 1, *tiles.shape_at(others)])

    def join(self, store: Store, part: Array, dims: Dims, steps: Range) -> tuple[Line, Line]:
        """The lines that start and end the joining of a loop's parts."""
        w, buffer = self.w, store.place.source
        assert isinstance(buffer, Buffer)
        shape: tuple[Ix, ...] = (steps.highs[0] - steps.lows[0], *part.shape[1:])
        stored, along = extents(shape, dims), [list(group) for group in dims].index([0])
        name, pieces = (w.declare(hint, w.depth - 1, stored) for hint in ("joined", "parts"))
        self.results[buffer] = Variable(name, dims)
        self.values[buffer] = w.adopt(held(name, shape, dims, part.dtype))
        starting = f"Parts({w.sizes(stored)}, {along}, in_place, {w.made(part.dtype)})"
        return Line((pieces,), starting, host=True), Line((name,), f"{pieces}.joined()", host=True)


def _extreme(function: str, values: Sequence[str]) -> str:
    return values[0] if len(values) == 1 else f"{function}({listed(values)})"


def _layout_of_part(x: Array) -> Dims:
    order = layout([x], (k for k, n in enumerate(x.shape) if n != 1))
    return apart(order if 0 in order else [0, *order])


def _holds_a_tile(loop: Loop) -> bool:
    """Whether the body does a tile's work, and is neither a step of a recurrence nor a mere wrapper of other loops."""
    if loop.carries:
        return loop.range.step > 1
    inner = [statement for statement in loop.body if isinstance(statement, Loop)]
    joined = {s.place.source for x in inner if not x.carries for s in x.body if isinstance(s, Store)}
    views = {s.tile for s in loop.body if isinstance(s, Assign) and _source(s.value) in joined}
    return not all(_source(s.value) in views for s in loop.body if isinstance(s, Store))


def _source(value: tiles.Expression) -> Tile | Buffer | None:
    return value.source if isinstance(value, tiles.Read) else None


def _checkpointed(w: Writer, body: list[Line], results: list[str]) -> tuple[list[Line], list[str]]:
    lines = finished(w, [*body, Line((), f"return {listed(results)}")], w.depth, in_tiles=True)
    name, parameters = w.names.new("one_tile"), w.captured(lines, w.depth)
    w.define(name, parameters, lines)
    parts = [w.declare("part", w.depth) for _ in results]
    return [Line(tuple(parts), f"recomputed({listed([name, *parameters])})", host=True)], parts
