"""Fixing the sizes of a graph, and writing its loops out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import unfold
from hypergraph.errors import RewriteError
from hypergraph.passes.interpret import Interpreter
from hypergraph.passes.transform import resized
from hypergraph.wire import Array, Wire, walk

MOST_UNROLLED = 20_000
"""A scan is unrolled if that makes no more wires than this."""


class Unrolled(Interpreter[Array]):
    """The domain in which a wire is the same array at fixed sizes, with no scan."""

    def read(self, x: Array) -> Array:
        source, x = self.value(x.wire), resized(x, self.sizes)
        return Array(source.wire, x.index, x.shape) if source.is_whole else x.over(source)

    def on_other(self, wire: Wire, op: ops.Op) -> Array:
        return Wire(op.resized(self.sizes), [self.read(x) for x in wire.operands], wire.batch_rank, wire.port).array

    def on_defined(self, wire: Wire, op: ops.Defined) -> Array:
        return self.on_other(wire, op)

    def on_scan(self, wire: Wire, op: ops.Scan) -> Array:
        steps = len(range(max(self.shape(op.lows)), min(self.shape(op.highs)), op.step))
        body = [w for w in walk(wire.inputs) if not w.free.isdisjoint(op.symbols)]
        if steps * len(body) > MOST_UNROLLED:
            raise RewriteError(f"a loop of {steps} steps is too long to unroll. Use a shorter example.")
        return super().on_scan(wire, op)

    def join(self, wire: Wire, parts: Sequence[Array]) -> Array:
        return b.concat(parts, 0) if parts else b.constant(0, wire.dtype, self.shape(wire.shape))


class Primitives(Unrolled):
    """As `Unrolled`, and with no defined operator and no copy. It keeps values, and not gradients."""

    def on_map(self, wire: Wire, op: ops.Map) -> Array:
        return self.read(wire.operands[0]) if op.name in ("copy", "detach") else self.on_other(wire, op)

    def on_defined(self, wire: Wire, op: ops.Defined) -> Array:
        edge = self.on_other(wire, op).wire
        done: Mapping[Wire, Array] = {source: source.array for source in edge.inputs}
        return type(self)(done).read(unfold(edge))
