"""The order in which edges run, where a loop or one of the model's own calls counts as one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from hypergraph import ops
from hypergraph.passes.guards import unguarded
from hypergraph.passes.loop import Loop
from hypergraph.wire import Array, Wire, children, free_in, ordered, walk
from rewrite.optimising.figures import Cost


class OwnCall(NamedTuple):
    """A call of the model that computes a wire from `inputs`, in a `share` of the time that its `edges` take."""

    call: object
    inputs: tuple[Wire, ...]
    edges: tuple[Wire, ...]
    cost: Cost
    share: float
    selects: bool
    """Whether it computes only the rows that a mask selects, where its edges compute all."""


@lru_cache(256)
def body_of(scan: Wire) -> tuple[Wire, ...]:
    """One wire for each edge of a loop's step. A loop inside counts as one edge."""
    assert isinstance(scan.op, ops.Scan)
    wires = schedule(step_roots(scan), set(children(scan)))
    return tuple({(w.op, w.operands): w for w in wires}.values())


def step_roots(scan: Wire) -> list[Wire]:
    """What a step that is not skipped computes."""
    loop = Loop.of(guard[1] if (guard := unguarded(scan)) else scan)
    return [x.wire for x in (*loop.following, *loop.outputs)]


def tiles_loaded(scan: Wire) -> set[Array]:
    """What each step of a loop reads anew from outside all loops."""
    assert isinstance(scan.op, ops.Scan)
    edges = [w for w in body_of(scan) if not is_loop(w)]

    def is_outside(x: Array) -> bool:
        return not isinstance(x.wire.op, ops.Position) and not x.wire.in_loop

    gathered = {w.array for w in edges if isinstance(w.op, ops.Gather) and is_outside(w.operands[0])}
    moving = {x for w in edges for x in w.operands if scan.op.start in free_in(x.index)}
    return gathered | set(filter(is_outside, moving))


@lru_cache(256)
def varies_by_step(scan: Wire) -> bool:
    """Whether the steps of a loop inside this one depend on its step."""
    assert isinstance(scan.op, ops.Scan)
    start = scan.op.start
    inner = (w for w in walk(scan.inputs, lambda w: start not in w.free) if start in w.free)
    return any(unguarded(w) or start in free_in(w.op.lows + w.op.highs) for w in inner if isinstance(w.op, ops.Scan))


def is_loop(wire: Wire) -> bool:
    return isinstance(wire.op, ops.Scan)


def is_view(wire: Wire) -> bool:
    return isinstance(wire.op, ops.Map) and wire.op.name in ("copy", "detach")


def schedule(roots: Iterable[Wire], outside: set[Wire], calls: Mapping[Wire, OwnCall] = {}) -> list[Wire]:
    """The wires between `outside` and the roots, inputs first. A scan counts as one, and so does each of `calls`."""
    return [w for w in ordered(roots, lambda w: () if w in outside else reads_of(w, calls)) if w not in outside]


def reads_of(wire: Wire, calls: Mapping[Wire, OwnCall]) -> Sequence[Wire]:
    return calls[wire].inputs if wire in calls else children(wire)


def kernel_of(wire: Wire, calls: Mapping[Wire, OwnCall]) -> object:
    """The same for all the results of one edge or call."""
    return (calls[wire].call, calls[wire].inputs) if wire in calls else (wire.op, wire.operands)
