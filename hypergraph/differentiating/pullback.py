"""One pass from results back to sources, which adds up the shares of each wire's gradient."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import DEFINITIONS, unfold
from hypergraph.differentiating.derivatives import DERIVATIVES, Share
from hypergraph.differentiating.reads import compacted, transposed
from hypergraph.dtypes import is_float
from hypergraph.errors import RewriteError
from hypergraph.index import Ix
from hypergraph.passes.batch import batched
from hypergraph.passes.loop import Loop
from hypergraph.passes.transform import resized, substituted
from hypergraph.wire import Array, Wire, children, free_in, ordered, walk

Log: TypeAlias = list[tuple[Wire, list[Array]]]
"""Edges, each with the gradients that its derivative made."""

CUSTOM = "custom_gradient"
"""The name of a call that passes its first operands through and brings its own backward pass.

Its operands are those results, a placeholder for the cotangent of each, some inputs, and the gradient of each input.
"""

SOURCE = "hypergraph_rewrite.source.default"
"""The name of a call that gives its operand's values a wire of their own, so that a gradient can belong to it."""


class NotDifferentiable(RewriteError):
    """A gradient has to pass through an edge whose derivative is not known."""

    def __init__(self, wire: Wire, why: str, where: str = "") -> None:
        super().__init__(f"{where or wire.op.label} cannot be differentiated, as {why}")
        self.wire, self.why = wire, why


def pullback(
    results: Sequence[Array], cotangents: Sequence[Array], sources: Sequence[Wire], made: Log | None = None
) -> list[Array | None]:
    """The gradient of each source, from those of the results. It is None where no result depends on the source."""
    totals: dict[Wire, list[Array]] = defaultdict(list)
    seeds = [Share(x, [cotangent]) for x, cotangent in zip(results, cotangents, strict=True)]
    for x, factors in _shares(seeds, set(sources).__contains__, _active(results, sources), made):
        totals[x.wire].append(transposed(x, factors))
    return [_sum(totals[source]) if totals[source] else None for source in sources]


def _active(results: Sequence[Array], sources: Collection[Wire]) -> set[Wire]:
    """The float wires that follow a source, other than through `detach` or a step."""
    active, wires = set(sources), list(walk(x.wire for x in results))
    while True:
        count = len(active)
        for wire in wires:
            passes = not isinstance(wire.op, ops.Map) or any(wire.op.function.derivative)
            carries_numbers = is_float(wire.dtype) or "complex" in wire.dtype
            if passes and carries_numbers and not active.isdisjoint(wire.inputs):
                active.add(wire)
                if isinstance(wire.op, ops.Scan):
                    active.update(slot.wire for slot in Loop.of(wire).carries if is_float(slot.dtype))
        if len(active) == count:
            return active


def _shares(
    seeds: Sequence[Share], is_source: Callable[[Wire], bool], active: set[Wire], made: Log | None = None
) -> Iterator[Share]:
    """The shares that reach reads of the sources, from those of some arrays."""
    pending: dict[Wire, list[Array]] = defaultdict(list)

    def hand_on(shares: Sequence[Share]) -> Iterator[Share]:
        for share in (share for share in shares if share.of.wire in active):
            if is_source(share.of.wire):
                yield share
            else:
                pending[share.of.wire].append(transposed(*share))

    def needs(wire: Wire) -> Sequence[Wire]:
        """All results of an edge come after its first, so that they have their gradients when it is reached."""
        if is_source(wire) or wire not in active:
            return ()
        return (_first_active(wire, active),) if wire is not _first_active(wire, active) else children(wire)

    yield from hand_on(seeds)
    for wire in reversed(list(ordered([share.of.wire for share in seeds], needs))):
        if wire not in active or is_source(wire) or wire is not _first_active(wire, active):
            continue
        ports = [wire.sibling(port) for port in range(wire.ports)]
        gradients = {port.port: _sum(pending.pop(port)) for port in ports if port in pending}
        if gradients:
            shares = list(_of_edge(wire, gradients, active))
            if made is not None:
                made.append((wire, [transposed(*share) for share in shares if share.of.wire in active]))
            yield from hand_on(shares)


def _first_active(wire: Wire, active: set[Wire]) -> Wire:
    return next(port for k in range(wire.ports) if (port := wire.sibling(k)) in active) if wire.ports > 1 else wire


def _of_edge(wire: Wire, gradients: Mapping[int, Array], active: set[Wire]) -> Iterator[Share]:
    op = wire.op
    if isinstance(op, ops.Scan):
        return _of_scan(wire, gradients, active)
    if op.label == CUSTOM:
        return _of_custom(wire, gradients)
    if op.label == SOURCE:
        return iter([Share(wire.operands[0], [gradients[0]])])
    if isinstance(op, ops.Map) and len(wire.operands) > 2 and not op.function.arity:
        spelled = functools.reduce(functools.partial(b.pointwise, op.name), wire.operands)
    elif derivative := DERIVATIVES.get(op.label if isinstance(op, ops.Defined) else op.kind):
        return derivative(wire, gradients[0])
    elif isinstance(op, ops.Defined) and op.name == "attention":
        spelled = DEFINITIONS[op.name].body(wire.batch_rank, *wire.operands, **dict(op.params), for_gradient=True)
    elif isinstance(op, ops.Defined):
        spelled = unfold(wire)
    else:
        raise NotDifferentiable(wire, "it is an opaque call")
    sources = active.intersection(wire.inputs)
    return _shares([Share(spelled, [gradients[0]])], set(wire.inputs).__contains__, _active([spelled], sources))


def _of_custom(wire: Wire, gradients: Mapping[int, Array]) -> Iterator[Share]:
    placeholders, rest = wire.operands[wire.ports : 2 * wire.ports], wire.operands[2 * wire.ports :]
    cotangents = {x.wire: gradients.get(port) or _zeros(x) for port, x in enumerate(placeholders)}
    inputs, shares = rest[: len(rest) // 2], substituted(rest[len(rest) // 2 :], cotangents)
    return (Share(x, [share]) for x, share in zip(inputs, shares, strict=True))


def _of_scan(wire: Wire, gradients: Mapping[int, Array], active: set[Wire]) -> Iterator[Share]:
    """A second scan takes the steps backwards, reading the states that the first one went through."""
    loop = Loop.of(wire)
    op, count = loop.op, loop.op.carries
    if op.step != 1 or op.lows != (0,) or len(op.highs) != 1:
        raise NotDifferentiable(wire, "it runs over tiles. Differentiate the model before it is tiled")
    (steps,) = op.highs
    states = b.scan(op, loop.first, loop.following, [*loop.outputs, *(x.insert(0) for x in loop.carries)])
    reverse = ops.Scan(f"{op.name}_back", (0,), (steps,), 1, 0)
    position = steps - 1 - reverse.start.ix

    # The gradient of one step is derived in the forward loop's own symbols, and then moved into the other.
    floats = [k for k, slot in enumerate(loop.carries) if slot.wire in active]
    flowing = {k: b.carry(reverse, slot, loop.carries[k]) for slot, k in enumerate(floats)}
    seeds = [Share(loop.following[k], [x]) for k, x in flowing.items()]
    for port, gradient in gradients.items():
        if port >= count:
            seeds.append(Share(loop.outputs[port - count], [gradient.narrow(0, op.start.ix, 1)]))
    slots = {loop.carries[k].wire for k in floats}
    totals: dict[Wire, list[Array]] = defaultdict(list)
    by_step: list[tuple[Array, Array]] = []
    for x, factors in _shares(seeds, lambda w: w in slots or op.start not in w.free, active):
        if x.wire not in slots and op.start in free_in(x.index):
            by_step.append(compacted(x, factors))
        else:
            totals[x.wire].append(transposed(x, factors))

    # What every step reads alike has its gradient summed in a carry.
    shared = [source for source in totals if source not in slots]
    sums = [b.carry(reverse, len(floats) + k, source.array) for k, source in enumerate(shared)]
    following = [_sum(totals[loop.carries[k].wire] or [_zeros(loop.carries[k])]) for k in floats]
    following += [_sum([so_far, *totals[source]]) for so_far, source in zip(sums, shared, strict=True)]
    first = [gradients.get(k) or _zeros(loop.carries[k]) for k in floats] + [_zeros(source.array) for source in shared]
    saved = {slot.wire: x.select(0, position) for slot, x in zip(loop.carries, states[wire.ports :], strict=True)}
    body = _at_step([*following, *(gradient.insert(0) for _, gradient in by_step)], op, position, saved)
    reverse = dataclasses.replace(reverse, carries=len(first))
    results = b.scan(reverse, first, body[: len(first)], body[len(first) :])
    owners = [*(loop.first[k] for k in floats), *(source.array for source in shared)]
    yield from (Share(x, [gradient]) for x, gradient in zip(owners, results, strict=False))
    for (x, _), backwards in zip(by_step, results[len(first) :], strict=True):
        yield Share(batched([x], steps, {}, op.start)[0], [backwards.narrow(0, steps - 1, steps, -1)])


def _at_step(arrays: Sequence[Array], loop: ops.Scan, position: Ix, state: Mapping[Wire, Array]) -> list[Array]:
    """Arrays of a loop's body, at a position and in a state."""
    image = dict(state)

    def moved(x: Array) -> Array:
        x = resized(x, {loop.start: position})
        return x.over(image[x.wire]) if x.wire in image else x

    for wire in walk((x.wire for x in arrays), lambda w: w in state or loop.start not in w.free):
        if wire not in state and loop.start in wire.free:
            if isinstance(wire.op, ops.Scan) and loop.start in free_in(wire.op.lows + wire.op.highs):
                raise NotDifferentiable(wire, "its range depends on the step of another loop")
            image[wire] = Wire(wire.op, [moved(x) for x in wire.operands], wire.batch_rank, wire.port).array
    return [moved(x) for x in arrays]


def _sum(parts: Sequence[Array]) -> Array:
    return functools.reduce(b.add, parts)


def _zeros(like: Array) -> Array:
    return b.constant(0, like.dtype, like.shape)
