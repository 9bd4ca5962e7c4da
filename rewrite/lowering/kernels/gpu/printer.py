"""The statements of a tile program as the body of a Triton kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from hypergraph.index import Ix, product
from rewrite.lowering.code import Line, grouped, listed, names_in, needed, tupled
from rewrite.lowering.kernels import tiles
from rewrite.lowering.kernels.gpu.registers import Registers, type_text
from rewrite.lowering.kernels.tiles import Assign, Loop, Range, Store
from rewrite.lowering.positional import literal


class Printer(Registers):
    def body(self) -> list[Line]:
        """Raises `Obstacle` if Triton cannot do what the program does."""
        dimensions = self.program.grid
        self.lines.append(Line(("program",), "tl.program_id(0)"))
        for k, dimension in enumerate(dimensions):
            within = product(later.count for later in dimensions[k + 1 :])
            turn = "program" if within == 1 else f"program // {grouped(self.spell(within))}"
            turn = f"{turn} % {grouped(self.spell(dimension.count))}" if k else turn
            turn = f"({self.spell(dimension.count - 1)} - {turn})" if dimension.descending else turn
            turn = turn if dimension.step == 1 else f"{turn} * {dimension.step}"
            turn = turn if dimension.lows == (0,) else f"{turn} + {self.spell(dimension.lows[0])}"
            self.lines.append(Line((self.program.name(dimension.start),), turn))
            self._length(dimension)
        self._statements([*self.program.setup, *self.program.body], in_loop=False)
        ranges = [Line((name,), f"tl.arange(0, {count})") for count, name in sorted(self.ranges.items())]
        return needed([*ranges, *self.lines], ())

    def _extreme(self, function: str, values: Sequence[Ix]) -> str:
        first, *rest = values
        return f"tl.{function}({self.spell(first)}, {self._extreme(function, rest)})" if rest else self.spell(first)

    def _length(self, steps: Range) -> None:
        if steps.length is not None:
            self.lines.append(Line((self.program.name(steps.length),), self._extreme("minimum", steps.lengths)))

    @contextlib.contextmanager
    def _under(self, head: str) -> Iterator[None]:
        lines, self.lines, self.bound = self.lines, [], {}
        yield
        self.lines, self.bound = [*lines, Line((), head, body=self.lines)], {}

    def _statements(self, block: Sequence[tiles.Statement], in_loop: bool) -> None:
        for k, statement in enumerate(block):
            if isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, tiles.Skip):
                with self._under(f"if {self._whole(statement)}:"):
                    self._statements(block[k + 1 :], in_loop)
                return
            elif not isinstance(statement, Assign):
                self._effect(statement)
            elif statement.unless:
                test = statement.unless.text(lambda x: f"{self.spell(x)} >= 0", ("and", "or"))
                with self._under(f"if not ({test}):"):
                    self._assign(statement)
            else:
                self._assign(statement)
                if statement.tile in self.fixed and tiles.is_load(statement.value):
                    self.loaded[statement.tile.name] = in_loop

    def _loop(self, loop: Loop) -> None:
        steps = loop.range
        limits = listed([self._extreme("maximum", steps.lows), self._extreme("minimum", steps.highs), steps.step])
        with self._under(f"for {self.program.name(steps.start)} in range({limits}):"):
            self._length(steps)
            self._statements(loop.body, in_loop=True)

    def _whole(self, statement: tiles.Work) -> str:
        x, axes = statement.value, statement.axes
        if isinstance(x, tiles.Literal):
            return f"tl.full({tupled(self.shape(axes))}, {literal(x.value, x.dtype)}, {type_text(x.dtype)})"
        return self.spread(self.value(x, axes), axes, full=True)

    def _assign(self, statement: Assign) -> None:
        name, text = statement.tile.name, self._whole(statement)
        self.lines.append(Line((name,), text))
        self.bound = {known: variable for known, variable in self.bound.items() if name not in names_in(known)}

    def _effect(self, statement: Store | tiles.Require) -> None:
        value, tests = self._whole(statement), " & ".join(self.inside(statement.axes, statement.axes))
        if isinstance(statement, Store):
            operands = [self.address(statement.place, statement.axes, {}), value, *([f"mask={tests}"] if tests else [])]
            self.lines.append(Line((), f"tl.store({listed(operands)})"))
        else:
            value = f"{grouped(value)} | ~{grouped(tests)}" if tests else value
            self.lines.append(Line((), f'tl.device_assert({value}, "an index is out of range")'))
