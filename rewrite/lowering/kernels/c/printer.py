"""A tile program as one C function: `int kernel(arrays, sizes, threads)`, which returns a fault or zero."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from hypergraph.index import Ix, product
from rewrite.lowering.code import grouped
from rewrite.lowering.kernels import tiles
from rewrite.lowering.kernels.c.functions import storage
from rewrite.lowering.kernels.c.layout import Layout, is_double
from rewrite.lowering.kernels.c.statements import Statements
from rewrite.lowering.kernels.c.vectors import Memory
from rewrite.lowering.kernels.tiles import Assign, Loop, Range, TileProgram

_WORTH_THREADS = 8192
"""The cost below which waking other threads takes longer than the work."""


def memory_of(program: TileProgram, layout: Layout) -> Memory:
    return Memory(program, layout, "float64" if is_double(program) else "float32")


def source(program: TileProgram, layout: Layout, spare: tiles.Buffer | None) -> str:
    """The result may be in the same memory as `spare`."""
    printer = _Printer(memory_of(program, layout), spare)
    printer.kernel()
    return "\n".join(printer.rows)


class _Printer(Statements):
    def __init__(self, memory: Memory, spare: tiles.Buffer | None) -> None:
        super().__init__(memory)
        self.spare = spare

    def kernel(self) -> None:
        program, memory = self.program, self.memory
        self.add(f"#define DOUBLE {int(is_double(program))}", '#include "vectors.h"', "")
        with self.block("struct tiles", end="};"):
            for tile in program.tiles():
                room = " * ".join(map(str, memory.pitches(tile).values())) or "1"
                self.add(f"_Alignas(64) {memory.held_as(tile)}_t {tile.name}[{room}];")
            self.add("_Alignas(64) char end;")
        self.add("")
        with self.block("int kernel(void **arrays, const long *sizes, int threads)"):
            for k, buffer in enumerate([*program.reads, *program.writes]):
                constness = "const " if buffer in program.reads else ""
                may_alias = self.spare is not None and buffer in (self.spare, *program.writes)
                pointer = "*" if may_alias else "*restrict "
                self.add(f"{constness}{storage(buffer.dtype)}_t {pointer}{buffer.name} = arrays[{k}];")
            self.add(*(f"const long {program.name(size)} = sizes[{k}];" for k, size in enumerate(program.sizes)))
            self.add(f"const long programs = {self.text(program.programs)};", "int fault = 0;")
            if memory.layout.is_team:
                self.team()
            else:
                is_small = not program.sizes and memory.layout.cost < _WORTH_THREADS
                count = "1" if is_small else "most(1, least(threads, programs))"
                self.add(f"#pragma omp parallel num_threads({count}) reduction(| : fault)")
                with self.block():
                    self.thread()
            self.add("return fault;")

    def allocate(self) -> None:
        pointer = "*" if self.memory.layout.is_team else "*restrict "
        self.add(
            "void *room = calloc(1, sizeof(struct tiles) + 64);",
            f"struct tiles {pointer}t = (void *)(((uintptr_t)room + 63) & ~(uintptr_t)63);",
            "if (!room) fault |= 2;",
        )

    def team(self) -> None:
        """All the threads go through the sole program in step, on one set of tiles."""
        program = self.program
        self.allocate()
        for dimension in program.grid:
            self.add(f"const long {program.name(dimension.start)} = {self.text(dimension.lows[0])};")
            self.length(dimension)
        with self.block("if (room)"):
            self.add("#pragma omp parallel num_threads(threads) reduction(| : fault)")
            with self.block():
                self.statements([*program.setup, *program.body])
        self.add("free(room);")

    def thread(self) -> None:
        program = self.program
        self.allocate()
        if program.setup:
            with self.block("if (room)"):
                self.statements(program.setup)
        is_uneven = any(dimension.descending for dimension in program.grid) or any(tiles.loops_in(program.body))
        if program.renewal:
            self.add("long renewed = -1;")
        self.add(f"#pragma omp for schedule({'dynamic' if is_uneven else 'static'}) nowait")
        with self.block("for (long program = 0; program < programs; program++)"):
            self.add("if (!room) continue;")
            for k, dimension in enumerate(program.grid):
                within = product(later.count for later in program.grid[k + 1 :])
                turn = "program" if within == 1 else f"program / {grouped(self.text(within))}"
                turn = f"{turn} % {grouped(self.text(dimension.count))}" if k else turn
                turn = f"{self.text(dimension.count - 1)} - {turn}" if dimension.descending else turn
                first = turn if dimension.step == 1 else f"{dimension.step} * ({turn})"
                first = first if dimension.lows == (0,) else f"{self.text(dimension.lows[0])} + {first}"
                self.add(f"const long {program.name(dimension.start)} = {first};")
                self.length(dimension)
            if program.renewal:
                turn = f"program / {grouped(self.text(product(later.count for later in program.grid[1:])))}"
                with self.block(f"if (renewed != {turn})"):
                    self.add(f"renewed = {turn};")
                    self.statements(program.renewal)
            self.statements(program.body)
        self.add("free(room);")

    def extreme(self, function: str, values: Sequence[Ix]) -> str:
        first, *rest = values
        return f"{function}({self.text(first)}, {self.extreme(function, rest)})" if rest else self.text(first)

    def length(self, steps: Range) -> None:
        if steps.length is not None:
            self.add(f"const long {self.program.name(steps.length)} = {self.extreme('least', steps.lengths)};")

    def statements(self, block: Iterable[tiles.Statement]) -> None:
        for statement in block:
            if isinstance(statement, Loop):
                self.loop(statement)
            elif isinstance(statement, Assign) and statement.unless:
                test = statement.unless.text(lambda x: f"{self.text(x)} >= 0", ("&&", "||"))
                with self.block(f"if (!({test}))"):
                    self.work(statement)
            else:
                self.work(statement)

    def loop(self, loop: Loop) -> None:
        steps, name = loop.range, self.program.name(loop.range.start)
        low, high = self.extreme("most", steps.lows), self.extreme("least", steps.highs)
        with self.block(f"for (long {name} = {low}; {name} < {high}; {name} += {steps.step})"):
            self.length(steps)
            self.loops.append(steps)
            self.statements(loop.body)
            self.loops.pop()


def scratch_bytes(program: TileProgram, layout: Layout) -> int:
    """What each thread holds. Raises `Obstacle` if there is no limit."""
    memory = memory_of(program, layout)
    widths = {"boolean": 1, "float32": 4}
    return sum(math.prod(memory.pitches(t).values()) * widths.get(memory.held_as(t), 8) for t in program.tiles())
