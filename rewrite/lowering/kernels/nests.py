"""A nest of scans as a tile program. The outer scans without carries become the grid, and the others loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from hypergraph import build, ops
from hypergraph.dtypes import is_float
from hypergraph.index import Ix, exact_quotient, product, substitute, symbol, symbols_of
from hypergraph.passes.guards import unguarded
from hypergraph.wire import Array, Wire, free_in, ordered, walk
from rewrite.lowering.kernels import edges, passes, tiles
from rewrite.lowering.kernels.blocks import Block, Blocks, Language
from rewrite.lowering.kernels.reading import inverse, is_permutation
from rewrite.lowering.kernels.tiles import Obstacle, Range, Tile, TileProgram

Stores: TypeAlias = Sequence[tuple[Array, Array]]
"""Arrays that the kernel computes, each with the part of a result that it goes to."""


def program_of(scan: Wire, language: Language) -> TileProgram:
    """Raises `Obstacle` if the language has no program for the scan. One with tensors always has."""
    if language.has_tensors:
        return _Nest(language).program(scan.sibling(0))
    if scan.in_loop:
        raise Obstacle("it is inside another scan")
    program = _Nest(language).program(scan.sibling(0))
    passes.fuse(program)
    passes.update_in_place(program)
    return program


def _scan(wire: Wire) -> ops.Scan:
    assert isinstance(wire.op, ops.Scan)
    return wire.op


class _Nest(Blocks):
    def program(self, wire: Wire) -> TileProgram:
        self.checked: set[Wire] = set()
        self.joined: set[Wire] = set()
        inside = list(walk([wire], lambda w: w is not wire and not w.in_loop))
        self.names = {s: self.name(s.name) for s in sorted({s for w in inside for s in w.free if s.kind == "size"})}
        sizes = list(self.names)
        self.compares = any(w.in_loop and _compares_floats(w) for w in inside)
        results = [wire.sibling(port) for port in range(wire.ports)]
        stores: Stores = [(result.array, result.array) for result in results]
        # Programs whose loops run longest start first, so that none is left running alone at the end.
        scans = [w.op for w in inside if isinstance(w.op, ops.Scan)]
        lengthening = {s for op in scans for s in free_in(op.highs) - free_in(op.lows)}
        grid = []
        while not self.language.has_tensors and (op := self._parallel(stores)) is not None:
            dimension = self._enter(op, self.stack[0])
            if dimension.count == 1 and dimension.length is None:
                self.known[op.start] = dimension.lows[0]
            else:
                grid.append(replace(dimension, descending=op.start in lengthening))
            stores = [_step(x, place) for x, place in stores]
        self._store(stores)
        reads = [buffer for source, buffer in self.buffers.items() if source not in {*results, *self.joined}]
        writes = [self.buffers[result] for result in results]
        return TileProgram(reads, writes, sizes, self.names, grid, self.stack[0].statements)

    def _joined(self, x: Array) -> bool:
        """Whether `x` is all the per-step outputs of a scan that this kernel runs, each entry once."""
        op, inner = x.wire.op, self.inner
        if not isinstance(op, ops.Scan) or x.wire.port < op.carries or (inner and inner.isdisjoint(x.wire.free)):
            return False
        if self.language.has_tensors and inner:
            return False  # Each loop joins its own steps, so that a step can be recomputed without side effects.
        return is_permutation(x) and product(x.shape) == product(x.wire.shape)

    def _parallel(self, stores: Stores) -> ops.Scan | None:
        """The scan that all the stores come from, if its steps can be programs of the grid."""
        if not all(self._joined(x) for x, _ in stores) or len({x.wire.sibling(0) for x, _ in stores}) > 1:
            return None
        op = _scan(stores[0][0].wire)
        fixed = all(s.kind == "size" for end in (*op.lows, *op.highs) for s in symbols_of(end))
        return op if fixed and not op.carries else None

    def _enter(self, op: ops.Scan, block: Block, is_regular: bool = True) -> Range:
        """`is_regular` says that each step starts where the last one ended."""
        if op.start in self.inner and not self.language.has_tensors:
            raise Obstacle(f"two of its scans are called {op.name}")
        ends = [high - low for high in op.highs for low in op.lows] + [low - op.lows[0] for low in op.lows]
        is_even = is_regular and all(exact_quotient(substitute(end, self.turns), op.step) is not None for end in ends)
        length = next(iter(symbols_of(op.length)), None)
        block.symbols |= {op.start, *symbols_of(op.length)}
        self.names.setdefault(op.start, self.name(op.name))
        if length is not None and is_even:
            self.known[length] = self.turns[length] = op.step
            length = None
        elif length is not None:
            self.known.pop(length, None)
            self.turns.pop(length, None)
            self.names.setdefault(length, self.name(f"{op.name} length"))
        self.turns.pop(op.start, None)
        if is_regular and len(op.lows) == 1:
            turn = symbol(self.name("turn"), "local", (0,), ()).ix
            self.turns[op.start] = substitute(op.lows[0], self.turns) + op.step * turn
        lows, highs = (tuple(map(self.simplified, ends)) for ends in (op.lows, op.highs))
        return Range(op.start, length, lows, highs, op.step)

    def _store(self, stores: Stores) -> None:
        loops: dict[Wire, list[tuple[Array, Array]]] = {}
        for x, place in stores:
            if self._joined(x):
                loops.setdefault(x.wire.sibling(0), []).append((x, place))
            elif not self.inner:
                loops.setdefault(x.wire.sibling(0), [])
        rest = [(x, place) for x, place in stores if not self._joined(x)]
        for wire, parts in loops.items():
            self._loop(wire, parts)
        for x, place in rest:
            self._prepare(x)
            point = self.point(x.shape)
            store = tiles.Store(self.memory(place, point), self.axes_of(point), self.read(x, point))
            self.stack[-1].statements.append(store)

    def _loop(self, wire: Wire, stores: Stores) -> None:
        op, level = _scan(wire), len(self.stack) - 1
        needed, every_step = unguarded(wire) or (None, wire)
        firsts, followings = wire.operands[: op.carries], every_step.operands[op.carries : 2 * op.carries]
        points = [self.point(x.shape) for x in firsts]
        carries = [self._copy(x, point, "carry") for x, point in zip(firsts, points, strict=True)]
        # Asking for a tensor's value is slow, so a loop over tensors finds all its steps before it starts.
        only = self._copy(needed, self.point(needed.shape), "needed") if needed and self.language.has_tensors else None
        body, outside = Block(), (dict(self.known), dict(self.turns))
        loop = tiles.Loop(self._enter(op, body, is_regular=only is None), body.statements, only=only)
        self.stack.append(body)
        if needed is not None and only is None:
            is_wanted = build.reduce("max", needed.narrow(0, op.start.ix, op.length), [0])
            self._prepare(is_wanted)
            body.statements.append(tiles.Skip(self.read(is_wanted, ())))
        for slot, (x, carry, point) in enumerate(zip(firsts, carries, points, strict=True)):
            self.hold(build.carry(op, slot, x).wire, tiles.whole(carry), point, level + 1)
        self._store([_step(x, place) for x, place in stores])
        for x, carry, point in zip(followings, carries, points, strict=True):
            loop.carries[carry] = self._copy(x, point, "next")
        self.stack.pop()
        self.known, self.turns = outside
        self.stack[level].statements.append(loop)
        for port, (carry, point) in enumerate(zip(carries, points, strict=True)):
            self.hold(wire.sibling(port), tiles.whole(carry), point, level)

    def _copy(self, x: Array, point: tuple[Ix, ...], hint: str) -> Tile:
        """A tile of the innermost block that has all the axes of `x`."""
        self._prepare(x)
        tile = self.assign(self.operand(x, point), hint, self.axes_of(point), len(self.stack) - 1).source
        assert isinstance(tile, Tile)
        return tile

    def _missing(self, arrays: Sequence[Array]) -> list[Wire]:
        resolved = (self.resolve(x, self._check_indices) for x in arrays)
        return [x.wire for x in resolved if not self.is_ready(x)]

    def _check_indices(self, gather: Wire) -> None:
        """A gather from a tile is spelt as a sum, in which an index that is out of range would go unseen."""
        if not isinstance(gather.op, ops.Gather) or gather in self.checked:
            return
        self.checked.add(gather)
        for x in gather.operands[1:]:
            self._prepare(x)
        edges.require_in_range(self, gather, self.point(gather.shape))

    def _prepare(self, x: Array) -> None:
        """Compute all that `x` needs."""
        for wire in ordered(
            self._missing([x]), lambda w: () if isinstance(w.op, ops.Scan) else self._missing(w.operands)
        ):
            if self.held(wire) is not None:
                continue
            if isinstance(wire.op, ops.Scan):
                self._inner_scan(wire)
                continue
            if not wire.operands:
                raise Obstacle(f"a kernel has no {wire.op.label}")
            self.working(wire.dtype)
            if self.language.has_tensors and edges.is_for_library(wire):
                point = self.point(wire.shape)
                value = edges.library_call(self, wire, point)
            else:
                point = self.point(wire.operands[0].shape)
                value = edges.compute(self, wire, point)
            if not isinstance(value, tiles.Read) or not _is_whole_tile(value, point):
                value = self.assign(value, wire.op.label)
            self.hold(wire, value, point)

    def _inner_scan(self, wire: Wire) -> None:
        """It runs in the innermost block that it depends on."""
        if wire.port >= _scan(wire).carries and not self.language.has_tensors:
            raise Obstacle("it works on the joined steps of an inner scan")
        level = self.level(wire.free)
        deeper = self.stack[level + 1 :]
        del self.stack[level + 1 :]
        outputs = [wire.sibling(port) for port in range(_scan(wire).carries, wire.ports) if self.language.has_tensors]
        self._loop(wire, [(x.array, x.array) for x in outputs])
        for x in outputs:
            point = self.point(x.shape)
            self.hold(x, self.assign(self.memory(x.array, point), "joined", level=level), point)
        self.joined.update(outputs)
        self.stack += deeper


def _step(x: Array, place: Array) -> tuple[Array, Array]:
    """What one step adds to a joined output, and where that goes."""
    op = _scan(x.wire)
    part = inverse(x, place).narrow(0, op.start.ix - op.lows[0], op.length)
    return x.wire.operands[op.carries + x.wire.port], part


def _is_whole_tile(read: tiles.Read, point: tuple[Ix, ...]) -> bool:
    """Whether it is all of a tile, along axes of the point."""
    if not isinstance(read.source, Tile) or not set(read.index) <= set(point) - {0}:
        return False
    is_diagonal = len(set(read.index)) < len(read.index)
    return not is_diagonal and tiles.shape_at(read.index) == tuple(map(tiles.extent, read.source.axes))


def _compares_floats(wire: Wire) -> bool:
    return wire.op.jumps and any(is_float(x.dtype) for x in wire.operands)
