"""The cost model: a kernel takes the longer of its arithmetic and its transfers, plus a launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hypergraph import ops
from hypergraph.definitions import CONVOLUTIONS, unfold
from hypergraph.dtypes import BITS
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph, Origin
from hypergraph.index import Ix, Symbol, compute, interval, symbols_of
from hypergraph.passes.axes import axes_of, used
from hypergraph.passes.guards import unguarded
from hypergraph.wire import Array, Wire, children, walk
from rewrite.lowering.channels import Frames
from rewrite.lowering.kernels.c.launching import estimate
from rewrite.lowering.runtime import cover
from rewrite.optimising.figures import Cost
from rewrite.optimising.library import (
    cpu_flops,
    cpu_seconds,
    is_thin_product,
    is_written_out,
    library_arithmetic,
    scratch_bytes,
)
from rewrite.optimising.scheduling import (
    OwnCall,
    body_of,
    is_loop,
    is_view,
    kernel_of,
    reads_of,
    schedule,
    step_roots,
    tiles_loaded,
    varies_by_step,
)
from rewrite.optimising.sparsity import expected_positions
from rewrite.optimising.targets import Target

_USUAL_SIZE = 1024
_SAMPLES = 5
"""A prime, so that the steps that are priced do not all fall at the same place in a mask's blocks."""
_PASSES_TO_PACK = 2.5
_IN_A_TEAM = 1.1
"""Threads that share one program's tiles fetch parts of them from each other's caches."""
_WITH_GRADIENTS = 0.01
"""Under autograd a compiled recurrence runs as a torch loop. This share of that time makes it prefer chunks."""
_CALLS_IN_A_CONVOLUTION = 20
_FINDING_STEPS = 8
"""About how many calls it takes a Python loop to find the steps that it needs."""


@dataclass
class CostModel:
    """Prices wires on a target. With `fused`, a nest of tile loops is one kernel and not a loop of calls."""

    target: Target
    sizes: Mapping[Symbol, int] = field(default_factory=dict)
    fused: bool = False
    freeze: bool = False
    keep: Sequence[str] = ()
    """The activations that a graph has to compute, beside its results."""
    compiled: bool = False
    """Whether the body of each innermost loop runs under `torch.compile`."""
    own_calls: Callable[[Sequence[Wire], Mapping[Wire, Origin]], Mapping[Wire, OwnCall]] = lambda *_: {}
    """Finds the calls of the model that stand under some roots."""
    native: bool = False
    """Whether an outermost scan runs as a C kernel, where it can and that is faster."""
    frames: Frames = frozenset()
    """Those of the images that will have their channels last."""
    example: Mapping[Wire, Values] = field(default_factory=dict)
    """Values of inputs that say which steps a loop skips. Without them that is guessed."""
    _costs: dict[Wire, Cost] = field(default_factory=dict)
    _native: set[Wire] = field(default_factory=set)
    _fixed: dict[Wire, bool] = field(default_factory=dict)

    def knowing(self, example: Mapping[Wire, Values]) -> CostModel:
        return replace(self, example=example, _costs={}, _native=set())

    def value(self, x: Ix) -> int:
        """A size in the example. A loop symbol that has no value here is taken at its largest."""
        if isinstance(x, int):
            return x
        return int(compute(x, {s: self.sizes[s] if s in self.sizes else self._usual(s) for s in x.symbols}))

    def _usual(self, symbol: Symbol) -> int:
        if symbol.kind == "loop":
            return min(self.value(x) for x in symbol.highs if not any(s.kind == "loop" for s in symbols_of(x)))
        low, high = interval(symbol.ix)
        return int(max(low, min(high, _USUAL_SIZE)))

    def count(self, shape: Iterable[Ix]) -> int:
        return math.prod(map(self.value, shape))

    def size(self, wire: Wire) -> int:
        """The bytes that a wire's value takes."""
        return self.count(wire.shape) * BITS[wire.dtype] // 8

    def read(self, x: Array) -> int:
        """The bytes that reading an array touches."""
        if isinstance(x.wire.op, ops.Position):
            return self.count(x.shape[k] for k in used(x)) * BITS[x.dtype] // 8
        return min(self.count(x.shape[k] for k in used(x)) * BITS[x.dtype] // 8, self.size(x.wire))

    def is_thin(self, x: Array) -> bool:
        """Whether a read takes only a small part of a computed array, such as its diagonal."""
        return bool(x.wire.operands) and 64 * self.read(x) < self.size(x.wire)

    def has_thin_read(self, wires: Collection[Wire]) -> bool:
        """Whether one of these reads a little of another. A kernel would compute that again, in other roundings."""
        return any(x.wire in wires and self.is_thin(x) for wire in wires for x in wire.operands)

    def is_fixed(self, root: Wire) -> bool:
        if root not in self._fixed:
            for wire in walk([root], self._fixed.__contains__):
                varies = isinstance(wire.op, ops.Input | ops.Draw | ops.Opaque | ops.Carry) or bool(wire.free)
                self._fixed.setdefault(wire, not varies and all(self._fixed.get(w, True) for w in wire.inputs))
        return self._fixed[root]

    def seconds(self, wire: Wire) -> float:
        return self.edge(wire).seconds

    def edge(self, wire: Wire) -> Cost:
        """What a wire's own edge costs. For a scan that is the whole loop."""
        if wire not in self._costs:
            ahead = self.freeze and self.is_fixed(wire)
            price = self._scan if is_loop(wire) else self._call
            cost = Cost() if ahead else price(wire)
            kernel = None if ahead else self._in_c(wire, cost)
            if kernel and (kernel.seconds < cost.seconds or wire.op.label == "chain"):
                cost = kernel
                self._native.add(wire)
            self._costs[wire] = cost
        return self._costs[wire]

    def is_native(self, scan: Wire) -> bool:
        """Whether a scan is priced as a C kernel."""
        self.edge(scan)
        return scan in self._native

    def _in_c(self, wire: Wire, as_loop: Cost) -> Cost | None:
        if not self.native or not isinstance(wire.op, ops.Scan) or wire.in_loop:
            return None
        target, found = self.target, estimate(wire, self.sizes, self.frames)
        if isinstance(found, str):
            return None
        rounds = math.ceil(found.programs / target.units)
        seconds = found.flops / (target.kernel_flops or target.matmul_flops.get("float32", target.vector_flops))
        if found.skippable_flops:
            # A kernel takes whole steps, as one on a GPU does, where a loop of calls trims them.
            taken, *_ = CostModel(target, self.sizes, fused=True, example=self.example)._inside(wire)
            seconds *= min(1, taken / found.skippable_flops)
        seconds *= _IN_A_TEAM if found.is_team else rounds * target.units / max(found.programs, 1)
        arrays = [self.size(w) for w in {*children(wire), *(wire.sibling(k) for k in range(wire.ports))}]
        written = sum(self.size(wire.sibling(k)) for k in range(wire.ports))
        transfer = target.transfer(sum(arrays) - written, written, max(*arrays, sum(arrays) / 2))
        busy = max(seconds, transfer) + 0.25 * min(seconds, transfer)
        if wire.op.carries and wire.op.step == 1:
            busy += _WITH_GRADIENTS * as_loop.seconds
        held = found.scratch_bytes * min(target.units, found.programs)
        return Cost(as_loop.flops, sum(arrays), held, busy + target.launch_seconds + target.host_seconds, 1)

    def graph(self, graph: Hypergraph) -> Cost:
        roots = self.roots(graph)
        return self.total(roots, calls=self.own_calls(roots, graph.origins))

    def roots(self, graph: Hypergraph) -> list[Wire]:
        kept = (x for name in self.keep for x in graph.activations[name])
        return [*(x.wire for x in (*graph.results, *kept)), *graph.effects]

    def total(self, roots: Sequence[Wire], outside: Iterable[Wire] = (), calls: Mapping[Wire, OwnCall] = {}) -> Cost:
        """The cost of computing some wires from those `outside`, each value being freed after its last use."""
        order = schedule(roots, set(outside), calls)
        holder = {w: w for w in order}
        for wire in order:
            holder[wire] = holder.get(wire.inputs[0], wire) if is_view(wire) else wire
        last = {holder[w]: k for k, wire in enumerate(order) for w in (wire, *reads_of(wire, calls)) if w in holder}
        last |= {holder[w]: len(order) for w in roots if w in holder}
        total, held, edges = Cost(), 0.0, set()
        freed: dict[int, float] = {}
        for k, wire in enumerate(order):
            cost = calls[wire].cost if wire in calls else self.edge(wire)
            own = self.size(wire) if cost.kernels and not is_view(wire) else 0
            held, freed[last.get(wire, k)] = held + own, freed.get(last.get(wire, k), 0) + own
            if (key := kernel_of(wire, calls)) not in edges:
                total += Cost(cost.flops, cost.bytes, held + cost.peak_bytes, cost.seconds, cost.kernels)
                edges.add(key)
            held -= freed.pop(k, 0)
        return total

    def arithmetic(self, wire: Wire) -> tuple[float, float]:
        """The operations of an edge, and the time that they alone take."""
        op, target = wire.op, self.target
        if not wire.operands or is_view(wire):
            return 0, 0
        domain = self.count(wire.operands[0].shape)
        if (sides := self.matmul_sides(wire)) is not None:
            # A kernel multiplies what was stored in 16 bits on the tensor cores, whatever it accumulates in.
            stored = [w.inputs[0].dtype for w in wire.inputs if isinstance(w.op, ops.Cast) and w.free and self.fused]
            rate = max(target.matmul_flops.get(dtype, target.vector_flops) for dtype in (wire.dtype, *stored))
            # Thin matrices leave the vector units or tensor cores partly idle.
            share = math.prod(n / (n + half) for n, half in zip(sorted(sides), target.half_rate_sides, strict=True))
            return 2 * domain, 2 * domain / (rate * max(share, 0.1))
        if isinstance(op, ops.Defined):
            return library_arithmetic(wire, op, self)
        flops = op.flops(len(wire.operands), domain, self.count(wire.shape))
        return flops, flops / target.vector_flops

    def matmul_sides(self, wire: Wire) -> tuple[int, int, int] | None:
        """The rows, columns and depth of a contraction that is a batch of matrix products."""
        if not isinstance(wire.op, ops.Contract) or len(wire.operands) != 2 or not wire.targets:
            return None
        shape, (a, b) = wire.operands[0].shape, map(used, wire.operands)
        groups = (a - b, b - a, {k for k in a & b if k >= wire.batch_rank})
        rows, columns, depth = (self.count(shape[k] for k in group) for group in groups)
        return (rows, columns, depth) if groups[2] and rows * columns > 1 else None

    def _call(self, wire: Wire) -> Cost:
        op = wire.op
        if is_view(wire) or (not wire.operands and not isinstance(op, ops.Draw | ops.Opaque)):
            return Cost()
        if is_written_out(wire, self):
            steps = self.total([unfold(wire).wire], wire.inputs)
            return replace(steps, peak_bytes=scratch_bytes(wire, self))
        if self.compiled and self._is_fusible(wire):
            flops, seconds = self.arithmetic(wire)
            return Cost(flops, 0, 0, seconds, 1)
        reads = [self.read(x) for x in dict.fromkeys(wire.operands)]
        calls, scratch = 1, 0
        if isinstance(op, ops.Gather):
            reads[0] = self.size(wire)
        elif op.label == "dispatch":
            calls = 3 * min(self.value(wire.operands[2].shape[-3]), self.count(wire.shape[:-1])) + 6
            reads += [reads[0], self.size(wire)] * 2
        elif op.label in CONVOLUTIONS and not self.target.gpu:
            # The library sets itself up, and copies images to and from its own layout unless their channels are last.
            calls, scratch = _CALLS_IN_A_CONVOLUTION, 0 if self.frames else reads[0] + self.size(wire)
        elif isinstance(op, ops.Contract) and self.matmul_sides(wire) is None:
            # Without a matrix product to call, each multiplication writes its whole result.
            calls = len(wire.operands) if wire.targets else max(1, len(wire.operands) - 1)
            scratch = self.count(wire.operands[0].shape) * BITS[wire.dtype] // 8 if calls > 1 else 0
        elif isinstance(op, ops.Contract):
            calls, scratch = 2, sum(self.read(x) for x in wire.operands if _needs_copy(x, wire))
        elif isinstance(op, ops.Map) and not op.function.arity:
            calls = len(wire.operands) - 1
        moved = sum(reads) + self.size(wire) + 2 * scratch
        flops, seconds = self.arithmetic(wire)
        if not self.target.gpu and cpu_flops(wire):
            seconds = cpu_seconds(wire, self)
        largest = max([self.size(wire), scratch, *reads])
        written = self.size(wire) + scratch
        transfer = self.target.transfer(moved - written, written, max(largest, moved / 2))
        # A CPU overlaps the two only in part.
        busy = max(seconds, transfer) + (0 if self.target.gpu else 0.5 * min(seconds, transfer))
        if is_thin_product(wire, self):
            # A datatype that the library emulates slowly in large products has a fair path for these.
            rate = max(self.target.matmul_flops.get(wire.dtype, 0), self.target.vector_flops / 2)
            busy = flops / rate + _PASSES_TO_PACK * transfer
        if not self.target.gpu and self.size(wire) > self.target.reused_bytes and wire.in_loop:
            busy += self.size(wire) / self.target.memory[-1][1] / 4
        is_one_call = calls < 3 or op.label in CONVOLUTIONS
        held = scratch_bytes(wire, self) + (0 if op.label in CONVOLUTIONS else scratch)
        return Cost(flops, moved, held, busy + calls * self.target.launch_seconds, 1 if is_one_call else calls)

    def _is_fusible(self, wire: Wire) -> bool:
        """Whether a compiler can keep this part of a loop's step out of memory."""
        return wire.in_loop and (isinstance(wire.op, ops.Map) or wire.op.reduces) and not self.matmul_sides(wire)

    def _steps(self, wire: Wire, padded: bool = False) -> list[tuple[CostModel, float]]:
        """Some steps of a loop, each with the number of steps that it stands for. A `padded` tile is never short."""
        op = wire.op
        assert isinstance(op, ops.Scan)
        low, high = max(map(self.value, op.lows)), min(map(self.value, op.highs))
        spans = [(start, min(op.step, high - start)) for start in range(low, high, op.step)]
        if (guard := unguarded(wire)) is not None:
            needed, _ = expected_positions(guard[0], op, self.value, self.example)
            # A kernel skips whole steps. A Python loop also starts and ends each step at a needed position.
            if self.fused:
                spans = [spans[k] for k in sorted({(j - low) // op.step for j in needed if low <= j < high})]
            else:
                spans = cover(needed, op.step)
        whole = [span for span in spans if span[1] == op.step]
        short = sorted((span for span in spans if span[1] < op.step), key=lambda span: span[1])
        steps = []
        for (start, length), weight in _sample(whole, _SAMPLES if varies_by_step(wire) else 1) + _sample(short, 2):
            own = {op.start: start, **dict.fromkeys(() if padded else symbols_of(op.length), length)}
            step = CostModel(
                self.target, {**self.sizes, **own}, self.fused, compiled=self.compiled, example=self.example
            )
            steps.append((step, weight))
        return steps

    def _scan(self, wire: Wire) -> Cost:
        op, outside = wire.op, set(children(wire))
        assert isinstance(op, ops.Scan)
        if self.fused and not op.carries:
            return self._kernel(wire)
        total = Cost()
        roots = step_roots(wire)
        if unguarded(wire) is not None:
            total = Cost(seconds=_FINDING_STEPS * self.target.launch_seconds)
        compiled = self.compiled and not any(map(is_loop, body_of(wire)))
        for step, weight in self._steps(wire):
            written = sum(step.read(x) for x in wire.operands[2 * op.carries :])
            # Slicing the tiles out and writing the results back cost the interpreter about as much as calls do.
            calls = (len(outside) + len(wire.operands) - op.carries) * self.target.launch_seconds
            calls += self.target.compiled_seconds if compiled else 0
            overhead = Cost(0, 2 * written, 0, calls + 2 * written / self.target.bandwidth(self.size(wire)))
            total += (step.total(roots, outside) + overhead).repeated(weight)
        return total

    def _kernel(self, wire: Wire) -> Cost:
        target = self.target
        flops, seconds, loads, programs = self._inside(wire)
        moved = sum(map(self.size, {*children(wire), *(wire.sibling(k) for k in range(wire.ports))}))
        transfer = max(moved / target.bandwidth(moved), loads / target.memory[0][1])
        # A fused chain is one step over whole arrays, which its printer shares out among all the units.
        is_shared_out = not programs or wire.op.label == "chain"
        occupancy = 1 if is_shared_out else programs / (math.ceil(programs / target.units) * target.units)
        # Loads do not hide wholly behind arithmetic, so among tiles that compute alike, those that load less win.
        busy = max(seconds + loads / target.memory[0][1] / 4, transfer)
        return Cost(flops, moved, 0, busy / occupancy + target.launch_seconds, 1)

    def _inside(self, wire: Wire) -> tuple[float, float, float, float]:
        """For a loop in a kernel: its operations, their time, the bytes that it loads, and its parallel programs."""
        op = wire.op
        assert isinstance(op, ops.Scan)
        edges, loaded = body_of(wire), tiles_loaded(wire)
        plain = [w for w in edges if not is_loop(w)]
        totals = [0.0] * 4
        for step, weight in self._steps(wire, padded=bool(op.carries)):
            parts = [step._inside(w) for w in edges if is_loop(w)]
            programs = 0 if op.carries else max([1, *(part[3] for part in parts)])
            parts += [(*step.arithmetic(w), 0, 0) for w in plain]
            parts += [(0, 0, step.read(x), 0) for x in loaded]
            for k, value in enumerate([*(sum(part[k] for part in parts) for k in range(3)), programs]):
                totals[k] += weight * value
        return totals[0], totals[1], totals[2], totals[3]


def _sample(spans: Sequence[tuple[int, int]], most: int) -> list[tuple[tuple[int, int], float]]:
    """Evenly spaced steps, each with the number that it stands for."""
    count = min(len(spans), most)
    return [(spans[(2 * k + 1) * len(spans) // (2 * count)], len(spans) / count) for k in range(count)]


def _needs_copy(x: Array, wire: Wire) -> bool:
    """Whether a matrix product's summed axes are scattered among an operand's others."""
    summed = [k >= wire.batch_rank for k in axes_of(x.index, x.shape)]
    return sum(a != b for a, b in itertools.pairwise(summed)) > 2
