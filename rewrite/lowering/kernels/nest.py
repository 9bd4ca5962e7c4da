"""The scans of a nest: those without carries become the grid, and the others loops inside the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hypergraph import build, ops
from hypergraph.index import Ix, Symbol, exact_quotient, product, substitute, symbol, symbols_of
from hypergraph.wire import Array, Wire, free_in, ordered, walk
from rewrite.lowering.code import Line, grouped, listed
from rewrite.lowering.kernels.operators import compute
from rewrite.lowering.kernels.reading import Obstacle, inverse, is_immediate, is_permutation, resolve
from rewrite.lowering.kernels.registers import Pointer, Registers, Usage, working
from rewrite.lowering.schedule import prerequisites
from rewrite.lowering.scopes import Scope


@dataclass(frozen=True)
class Kernel:
    lines: list[Line]
    reads: dict[Wire, Pointer]
    writes: list[Pointer]
    """One for each result of the scan."""
    sizes: dict[Symbol, str]
    programs: Ix
    usage: Usage


def kernel_of(wire: Wire) -> Kernel:
    """The kernel for an outermost scan. Raises `Obstacle` if there is none."""
    widened: set[Ix] = set()
    while True:
        count = len(widened)
        kernel = _Nest(widened).kernel(wire.sibling(0))
        if len(widened) == count:
            return kernel


def _scan(wire: Wire) -> ops.Scan:
    assert isinstance(wire.op, ops.Scan)
    return wire.op


def _moving(x: Array) -> list[int]:
    return [k for k, n in enumerate(x.shape) if n != 1]


class _Nest(Registers):
    def kernel(self, wire: Wire) -> Kernel:
        top = self.stack[0]
        self.counters: dict[Symbol, Ix] = {}
        """Each counter, and each length that is known, in terms of numbers of steps."""
        if wire.in_loop:
            raise Obstacle("it is inside another scan")
        sizes = {
            s: self.declare(s.name, 0) for s in sorted({s for w in walk([wire]) for s in w.free if s.kind == "size"})
        }
        top.symbols |= sizes
        outputs = [Wire(ops.Input(wire.sibling(port).type, f"result {port}")) for port in range(wire.ports)]
        writes = [self.pointer(output, "result") for output in outputs]
        stores = [(wire.sibling(port).array, output.array) for port, output in enumerate(outputs)]
        grid: list[tuple[ops.Scan, Ix]] = []
        while (shared := self._parallel(stores)) is not None:
            op = _scan(shared)
            grid.append((op, (op.highs[0] - op.lows[0] + op.step - 1) // op.step))
            top.symbols |= self._enter(op, 0)
            stores = [self._step(x, place) for x, place in stores]
        scans = [w.op for w in walk([wire], lambda w: w is not wire and not w.free) if isinstance(w.op, ops.Scan)]
        lengthening = {s for op in scans for s in free_in(op.highs) - free_in(op.lows)}
        program = self.bind("tl.program_id(0)", "program")
        for k, (op, count) in enumerate(grid):
            within = product(n for _, n in grid[k + 1 :])
            turn = program + f" // {grouped(self.spell(within))}" * (within != 1)
            turn += f" % {grouped(self.spell(count))}" * bool(k)
            # Programs whose loops run longest start first, so that none is left running alone at the end.
            turn = f"({self.spell(count - 1)} - {turn})" if op.start in lengthening else turn
            turn += f" * {op.step}" * (op.step != 1)
            top.lines.append(Line((top.symbols[op.start],), turn + f" + {self.spell(op.lows[0])}" * (op.lows[0] != 0)))
            top.lines += self._length(op)
        self._store(stores)
        reads = {w: pointer for w, pointer in self.pointers.items() if w not in outputs}
        return Kernel(top.lines, reads, writes, sizes, product(n for _, n in grid), self.usage)

    def _joined(self, x: Array) -> bool:
        """Whether `x` is all the per-step outputs of a scan that this kernel runs, each entry once."""
        op = x.wire.op
        if not isinstance(op, ops.Scan) or x.wire.port < op.carries or (self.inner and self.in_memory(x)):
            return False
        return is_permutation(x) and product(x.shape) == product(x.wire.shape)

    def _parallel(self, stores: Sequence[tuple[Array, Array]]) -> Wire | None:
        """The scan that all the stores come from, if its steps can be programs of the grid."""
        if not all(self._joined(x) for x, _ in stores) or len({x.wire.sibling(0) for x, _ in stores}) > 1:
            return None
        op = _scan(stores[0][0].wire)
        fixed = all(s.kind == "size" for end in (*op.lows, *op.highs) for s in symbols_of(end))
        return stores[0][0].wire if fixed and not op.carries else None

    def _step(self, x: Array, place: Array) -> tuple[Array, Array]:
        """What one step adds to a joined output, and where that goes."""
        op = _scan(x.wire)
        return x.wire.operands[op.carries + x.wire.port], inverse(x, place).narrow(
            0, op.start.ix - op.lows[0], op.length
        )

    def _enter(self, op: ops.Scan, level: int) -> dict[Symbol, str]:
        if op.start in self.symbols:
            raise Obstacle(f"two of its scans are called {op.name}")
        ends = [substitute(high - low, self.counters) for high in op.highs for low in op.lows]
        ends += [substitute(low - op.lows[0], self.counters) for low in op.lows]
        names = {op.start: self.declare(op.name, level)}
        for length in symbols_of(op.length):
            names[length] = self.declare(f"{op.name}_len", level)
            if all(exact_quotient(end, op.step) is not None for end in ends):
                self.exact[length] = self.counters[length] = op.step
        if len(op.lows) == 1:
            turn = symbol(f"{names[op.start]}_turn", "local", (0,), ()).ix
            self.counters[op.start] = substitute(op.lows[0], self.counters) + op.step * turn
        return names

    def _length(self, op: ops.Scan) -> list[Line]:
        left = [op.step, *(high - op.start.ix for high in op.highs)]
        lengths = symbols_of(op.length) - self.exact.keys()
        return [Line((self.symbols[s],), self._extreme("minimum", left)) for s in lengths]

    def _extreme(self, function: str, values: Sequence[Ix]) -> str:
        text = self.spell(values[0])
        for value in values[1:]:
            text = f"tl.{function}({text}, {self.spell(value)})"
        return text

    def _store(self, stores: Sequence[tuple[Array, Array]]) -> None:
        loops: dict[Wire, list[tuple[Array, Array]]] = {}
        for x, place in stores:
            if isinstance(x.wire.op, ops.Scan) and (not self.inner or self._joined(x)):
                loops.setdefault(x.wire.sibling(0), []).extend([(x, place)] * self._joined(x))
        for wire, parts in loops.items():
            self._loop(wire, parts)
        for x, place in stores:
            if not self._joined(x):
                value, axes = self._value(x), _moving(place)
                text = self.text(value, axes, working(x.dtype), full=True)
                mask = " & ".join(self.inside(place, axes, axes))
                line = f"tl.store({self.address(place, axes)}, {text}{f', mask={mask}' * bool(mask)})"
                self.stack[-1].lines.append(Line((), line))

    def _loop(self, wire: Wire, stores: Sequence[tuple[Array, Array]]) -> None:
        op, outer, level = _scan(wire), self.stack[-1], self.depth + 1
        for before in walk(prerequisites(wire), lambda w: isinstance(w.op, ops.Scan) or self.inner.isdisjoint(w.free)):
            if isinstance(before.op, ops.Scan) and before.port < before.op.carries:
                self._value(before.array)
        firsts = wire.operands[: op.carries]
        texts = [self.text(self._value(x), _moving(x), working(x.dtype), full=True) for x in firsts]
        names = [self.declare("carry", level) for _ in firsts]
        carries = [self.holding(name, x, _moving(x), working(x.dtype)) for name, x in zip(names, firsts, strict=True)]
        limits = listed([self._extreme("maximum", op.lows), self._extreme("minimum", op.highs), op.step])
        scope = Scope(self._enter(op, level))
        scope.values = {build.carry(op, slot, x).wire: carries[slot] for slot, x in enumerate(firsts)}
        self.stack.append(scope)
        scope.lines += self._length(op)
        self._store([self._step(x, place) for x, place in stores])
        following = wire.operands[op.carries : 2 * op.carries]
        if values := [self.text(self._value(x), _moving(x), working(x.dtype), full=True) for x in following]:
            scope.lines.append(Line((), f"{listed(names)} = {listed(values)}"))
        self.stack.pop()
        self.levels |= dict.fromkeys(names, level - 1)
        outer.lines += [Line((name,), text) for name, text in zip(names, texts, strict=True)]
        outer.lines.append(Line((), f"for {scope.symbols[op.start]} in range({limits}):", body=scope.lines))
        outer.values |= {wire.sibling(port): x for port, x in enumerate(carries)}

    def _find(self, x: Array) -> Array | None:
        """A resolved array, if nothing remains to be computed for it."""
        for scope in reversed(self.stack):
            if x.wire in scope.values:
                return x.over(scope.values[x.wire])
        return x if is_immediate(x) or self.in_memory(x) else None

    def _needs(self, wire: Wire) -> list[Wire]:
        operands = () if isinstance(wire.op, ops.Scan) else (resolve(x, self.inner) for x in wire.operands)
        return [x.wire for x in operands if self._find(x) is None]

    def _value(self, x: Array) -> Array:
        x = resolve(x, self.inner)
        for wire in ordered([x.wire] if self._find(x) is None else [], self._needs):
            if any(wire in scope.values for scope in self.stack):
                continue
            if isinstance(wire.op, ops.Scan):
                if wire.port >= wire.op.carries:
                    raise Obstacle("it works on the joined steps of an inner scan")
                self._loop(wire, ())
                continue
            operands = [self._find(y) or y for y in (resolve(y, self.inner) for y in wire.operands)]
            self.hint = wire.op.label
            result = compute(self, wire, operands)
            level = max(
                self.stack.index(self.home(wire)),
                self.level(result.wire.op.label if result.wire in self.blocks else ""),
            )
            self.stack[level].values[wire] = result
        return self._find(x) or x
