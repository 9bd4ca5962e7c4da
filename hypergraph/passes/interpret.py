"""The one interpreter. An analysis is a subclass, which says what each kind of operator means in its domain."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Generic, Self, TypeVar

from hypergraph import ops
from hypergraph.definitions import unfold
from hypergraph.errors import AxisError
from hypergraph.index import Ix, Shape, Symbol, compute, symbols_of
from hypergraph.passes.loop import Loop
from hypergraph.wire import Array, Wire, walk

V = TypeVar("V")


class Interpreter(Generic[V]):
    """Gives each wire a value once, after its inputs, and remembers it.

    An edge goes to the method `on_<kind>(wire, op)` for its operator's `kind`, or else to `on_other`.
    `values` gives some wires beforehand, and `sizes` the symbols.
    """

    def __init__(self, values: Mapping[Wire, V] | None = None, sizes: Mapping[Symbol, int] | None = None) -> None:
        self.values = dict(values or {})
        self.sizes = dict(sizes or {})
        self._outer: Self | None = None
        """In one step of a loop, the interpreter that has the wires which do not depend on the step."""
        self._bound: frozenset[Symbol] = frozenset()

    def read(self, x: Array) -> V:
        """The value of an array. A domain that tells entries apart applies the reindexing here."""
        return self.value(x.wire)

    def value(self, root: Wire) -> V:
        if root not in self.values:
            for wire in walk([root], self._needs_no_inputs):
                if wire in self.values:
                    continue
                if self._outer is not None and wire.free.isdisjoint(self._bound):
                    self.values[wire] = self._outer.value(wire)
                else:
                    self.values[wire] = self.edge(wire)
        return self.values[root]

    def edge(self, wire: Wire) -> V:
        """The value of one wire. A domain overrides this for what it does at every edge."""
        value: V = getattr(self, f"on_{wire.op.kind}", self.on_other)(wire, wire.op)
        return value

    def on_other(self, wire: Wire, op: ops.Op) -> V:
        raise NotImplementedError(f"{type(self).__name__} has no meaning for {op.label}")

    def on_defined(self, wire: Wire, op: ops.Defined) -> V:
        return self.read(unfold(wire))

    def on_scan(self, wire: Wire, op: ops.Scan) -> V:
        """Take the steps one by one."""
        loop, stop = Loop.of(wire), min(self.shape(op.highs))
        state = [self.read(x) for x in loop.first]
        parts: list[list[V]] = [[] for _ in loop.outputs]
        for start in range(max(self.shape(op.lows)), stop, op.step):
            position = {op.start: start, **dict.fromkeys(symbols_of(op.length), min(op.step, stop - start))}
            body = self.inside(loop, state, position)
            state = [body.read(x) for x in loop.following]
            for part, x in zip(parts, loop.outputs, strict=True):
                part.append(body.read(x))
        joined = [self.join(result.wire, part) for result, part in zip(loop.results[op.carries :], parts, strict=True)]
        self.values.update(zip((x.wire for x in loop.results), [*state, *joined], strict=True))
        return self.values[wire]

    def join(self, wire: Wire, parts: Sequence[V]) -> V:
        """The value of a scan's result, from those of the steps along its first axis."""
        raise NotImplementedError(f"{type(self).__name__} cannot join the steps of a scan")

    def inside(self, loop: Loop, state: Sequence[V], position: Mapping[Symbol, int]) -> Self:
        """The interpreter for the body of a loop, whose carries have these values."""
        body = copy.copy(self)
        body.values = {slot.wire: value for slot, value in zip(loop.carries, state, strict=True)}
        body.sizes = {**self.sizes, **position}
        body._outer, body._bound = self, loop.op.symbols
        return body

    def shape(self, shape: Shape | Sequence[Ix]) -> tuple[int, ...]:
        try:
            return tuple(compute(n, self.sizes) for n in shape)
        except KeyError as error:
            raise AxisError(f"the size {error.args[0]} has no value") from None

    def _needs_no_inputs(self, wire: Wire) -> bool:
        """A scan asks for its inputs itself, step by step."""
        is_outer = self._outer is not None and wire.free.isdisjoint(self._bound)
        return wire in self.values or is_outer or isinstance(wire.op, ops.Scan)
