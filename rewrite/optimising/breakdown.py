"""The performance model as a report: what each kernel computes, moves and holds, as formulas in symbolic sizes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import sympy

from hypergraph import ops
from hypergraph.definitions import RUNNING, unfold
from hypergraph.dtypes import BITS
from hypergraph.graph import Hypergraph
from hypergraph.index import Floor, Ix, Symbol, symbols_of, terms_of
from hypergraph.passes.axes import used
from hypergraph.wire import Array, Wire, children
from rewrite.optimising.cost import CostModel
from rewrite.optimising.figures import Cost, amount, duration, operations
from rewrite.optimising.scheduling import body_of, is_view, kernel_of, schedule, tiles_loaded

Quantity: TypeAlias = Any
"""A float, or a sympy expression in the graph's symbolic sizes."""
_MOST_SHOWN = 12


@dataclass(frozen=True)
class Kernel:
    """Predictions for one run of a kernel, which a graph has `count` times."""

    name: str
    count: int
    flops: Quantity
    moved: Mapping[str, Quantity]
    """The bytes that cross between each level of memory and the next faster one. Main memory is last."""
    peak_bytes: Quantity
    """Its results and its scratch space."""
    seconds: Quantity

    def to_json(self) -> dict[str, Any]:
        facts = {"flops": self.flops, "peak_bytes": self.peak_bytes, "seconds": self.seconds}
        moved = {level: _plain(x) for level, x in self.moved.items()}
        return {"name": self.name, "count": self.count, "moved": moved} | {k: _plain(x) for k, x in facts.items()}

    def cells(self) -> list[str]:
        """Its row in a report."""
        sizes = [(x, amount) for x in (*self.moved.values(), self.peak_bytes)]
        figures = [(self.seconds, duration), (self.flops, operations), *sizes]
        name = f"{self.name} ×{self.count}" if self.count > 1 else self.name
        return [name, *(in_units(x) if isinstance(x, float) else _plain(x) for x, in_units in figures)]


class Breakdown:
    """A graph's kernels, those that take longest first. `total` is for the example's sizes."""

    def __init__(self, graph: Hypergraph, costs: CostModel) -> None:
        self._graph, self._costs = graph, costs
        self.total: Cost = costs.graph(graph)

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        costs = self._costs
        roots = costs.roots(self._graph)
        calls = costs.own_calls(roots, self._graph.origins)
        firsts = {kernel_of(w, calls): w for w in reversed(schedule(roots, set(), calls))}
        priced = {w: calls[w].cost if w in calls else costs.edge(w) for w in reversed(firsts.values())}
        # A call of the model is described by the edge that takes longest.
        main = {w: max(calls[w].edges, key=costs.seconds) if w in calls else w for w in priced if priced[w].kernels}

        def kind(w: Wire) -> tuple[object, ...]:
            return _name(main[w], costs), priced[w], tuple(x.shape for x in main[w].operands)

        counts, examples = Counter(map(kind, main)), {kind(w): w for w in main}
        ordered = sorted(examples.values(), key=lambda w: -counts[kind(w)] * priced[w].seconds)
        return tuple(_Formulas(costs).kernel(main[w], priced[w], counts[kind(w)]) for w in ordered)

    def to_json(self) -> dict[str, Any]:
        total = {} if self._is_free else self.total.to_json()
        return total | {"per_kernel": [kernel.to_json() for kernel in self.kernels]}

    @property
    def _is_free(self) -> bool:
        return any(size not in self._costs.sizes for size in self._graph.sizes)

    def lines(self) -> list[str]:
        shown, rest = self.kernels[:_MOST_SHOWN], self.kernels[_MOST_SHOWN:]
        titles = ["kernel", "time", "arithmetic", *(f"{level} bytes" for level in _levels(self._costs)), "peak"]
        rows, lines = [kernel.cells() for kernel in shown], []
        if self._graph.sizes:  # Formulas are too long for a table.
            for name, *cells in rows:
                lines += [name, *(f"  {title}: {x}" for title, x in zip(titles[1:], cells, strict=True))]
        elif rows:
            first, *widths = (max(map(len, column)) for column in zip(titles, *rows, strict=True))
            lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in (titles, *rows)]
        return [*lines, f"and {sum(k.count for k in rest):,} quicker kernels"] if rest else lines

    def __str__(self) -> str:
        head = f"predicted: for {self._costs.target.name}, in seconds and bytes" if self._is_free else str(self.total)
        return "\n".join([head, *self.lines()])


def counted(text: str, count: int) -> str:
    return f"{text} (×{count})" if count > 1 else text


def _levels(costs: CostModel) -> dict[str, float]:
    """Each level by name, with the size of the one that it feeds."""
    target = costs.target
    caches = [size for size, _ in target.memory[:-1] if size > target.fast_bytes * (1 if target.gpu else target.units)]
    names = [f"L{k + (2 if target.gpu else 3)}" for k in range(len(caches))]
    return dict(zip([*names, "main"], [target.fast_bytes, *caches], strict=True))


def _name(wire: Wire, costs: CostModel) -> str:
    op = wire.op
    name = "matmul" if costs.matmul_sides(wire) else op.label
    if isinstance(op, ops.Contract) and name != "matmul":
        name = "sum" if wire.targets else "multiply"
    elif isinstance(op, ops.Scan):
        name = "fused chain" if op.name.startswith("chain") else "loop"
    return f"{name} {wire.dtype}{list(wire.shape)}"


def _plain(x: Quantity) -> Any:
    if isinstance(x, float):
        return x
    return str(x.xreplace({n: int(n) if n == int(n) and n < 1e9 else sympy.Float(n, 3) for n in x.atoms(sympy.Float)}))


def _settled(x: Quantity) -> Quantity:
    x = sympy.sympify(x)
    return sympy.expand(x) if x.free_symbols else float(x)


@dataclass(frozen=True)
class _Formulas:
    """Each quantity has the shape that the sizes give it, and the constant that the cost model gives the example."""

    costs: CostModel
    steps: Mapping[Symbol, Quantity] = field(default_factory=dict)
    """The values of the symbols of the loops around, at their middle steps."""
    _sizes: dict[Any, Symbol] = field(default_factory=dict)

    def kernel(self, wire: Wire, cost: Cost, count: int) -> Kernel:
        costs = self.costs
        results = sum(self._bytes(wire.sibling(port).array) for port in range(wire.ports))
        reads = [w.array for w in children(wire)] if isinstance(wire.op, ops.Scan) else dict.fromkeys(wire.operands)
        touched = results + sum(map(self._bytes, reads))
        flops = self._fitted(self._work(wire), cost.flops)
        if not isinstance(wire.op, ops.Scan):
            touched = self._fitted(touched, cost.bytes)
        moved = {level: _settled(touched + self._again(wire, size)) for level, size in _levels(costs).items()}
        launches = costs.target.launch_seconds * (1 if isinstance(wire.op, ops.Scan) else cost.kernels)
        bound = flops if cost.flops / costs.target.vector_flops > cost.bytes / costs.target.memory[-1][1] else touched
        seconds = self._fitted(bound, cost.seconds - launches) + launches
        peak = self._fitted(results, self._example(results) + cost.peak_bytes)
        return Kernel(_name(wire, costs), count, _settled(flops), moved, _settled(peak), _settled(seconds))

    def _example(self, x: Quantity) -> float:
        x = sympy.sympify(x)
        return float(x.subs({s: self.costs.value(self._sizes[s].ix) for s in x.free_symbols}))

    def _fitted(self, x: Quantity, value: float) -> Quantity:
        return x * (value / example) if (example := self._example(x)) else value

    def _value(self, x: Ix) -> Quantity:
        return sum(c * math.prod(map(self._atom, monomial)) for monomial, c in terms_of(x))

    def _atom(self, atom: Any) -> Quantity:
        if isinstance(atom, Floor):
            return self._value(atom.top) / sympy.sympify(self._value(atom.bottom))
        if atom.kind == "loop":
            return self.steps[atom]
        made = sympy.Symbol(atom.name, positive=True)
        self._sizes[made] = atom
        return made

    def _count(self, shape: Iterable[Ix]) -> Quantity:
        return math.prod(map(self._value, shape))

    def _bytes(self, x: Array) -> Quantity:
        if isinstance(x.wire.op, ops.Position | ops.Constant):
            return 0
        shape = [x.shape[k] for k in used(x)]
        return self._count(min(shape, x.wire.shape, key=self.costs.count)) * (BITS[x.dtype] / 8)

    def _inside(self, op: ops.Scan) -> tuple[Quantity, _Formulas]:
        """The number of steps of a loop, and the formulas for its middle one."""
        low = max(map(self._value, op.lows), key=self._example)
        high = min(map(self._value, op.highs), key=self._example)
        steps = {op.start: (low + high - op.step) / 2, **dict.fromkeys(symbols_of(op.length), op.step)}
        return (high - low) / op.step, _Formulas(self.costs, {**self.steps, **steps}, self._sizes)

    def _work(self, wire: Wire) -> Quantity:
        if isinstance(wire.op, ops.Scan):
            steps, inner = self._inside(wire.op)
            return steps * sum(map(inner._work, body_of(wire)))
        if isinstance(wire.op, ops.Defined) and wire.op.name not in RUNNING:
            return sum(map(self._work, schedule([unfold(wire).wire], set(wire.inputs))))
        if not wire.operands or is_view(wire):
            return 0
        whole = wire.operands[0].shape if wire.op.reduces or wire.op.ranks else wire.shape
        return self._count(whole) * (self.costs.arithmetic(wire)[0] / max(1, self.costs.count(whole)))

    def _again(self, wire: Wire, room: float) -> Quantity:
        """The bytes that are loaded again and again into a memory of this size, as they do not all fit."""
        costs, width = self.costs, BITS[wire.dtype] / 8
        if not wire.free and sum(costs.size(w) for w in {wire, *children(wire)}) <= room:
            return 0
        if isinstance(wire.op, ops.Scan):
            # Tiles are sized for the fastest memory. One that is k times larger serves k tiles with one load.
            return self._loads(wire) * (costs.target.fast_bytes / room)
        if wire.op.label == "attention":
            # A tile of queries and its results stay, while all the keys and values go by.
            q, k, v = (x.shape for x in wire.operands[:3])
            widths = self._value(k[-1] + v[-1])
            share = 0.5 if dict(getattr(wire.op, "params", ())).get("causal") else 1
            return share * width * self._count([*q[:-1], k[-2]]) * widths**2 / (room / width)
        if (sides := costs.matmul_sides(wire)) is not None and (wire.free or min(sides[:2]) ** 2 > room / width):
            # A square of the result stays, while strips of the two operands go by.
            return 2 * width * self._count(wire.operands[0].shape) / math.sqrt(room / width)
        return 0

    def _loads(self, wire: Wire) -> Quantity:
        assert isinstance(wire.op, ops.Scan)
        steps, inner = self._inside(wire.op)
        nested = (inner._loads(w) for w in body_of(wire) if isinstance(w.op, ops.Scan))
        return steps * (sum(nested) + sum(map(inner._bytes, tiles_loaded(wire))))
