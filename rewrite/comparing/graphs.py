"""Surgery on graphs: composing them, spelling them out at fixed sizes, and adding or dropping tiled axes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import unfold
from hypergraph.dtypes import LOWEST
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph, is_effect
from hypergraph.index import Ix, Shape, Symbol, axis, compute, positions, substitute, symbol, symbols_of
from hypergraph.wire import Array, Wire, replace, walk

MOST_UNROLLED = 20_000
"""A scan is unrolled if that makes no more wires than this."""


def dims(x: Array | Wire) -> tuple[int, ...]:
    """The shape of something that has no symbolic size."""
    assert all(isinstance(n, int) for n in x.shape)
    return tuple(n for n in x.shape if isinstance(n, int))


def count(x: Array | Wire) -> int:
    return math.prod(dims(x))


def grid(x: Array) -> tuple[Values, ...]:
    """Where in its wire each entry lies, axis by axis, with size one along the axes that a coordinate ignores."""
    places = np.indices(dims(x), sparse=True)
    values = {axis(k, n): place for k, (n, place) in enumerate(zip(x.shape, places, strict=True))}
    return tuple(np.asarray(compute(part, values)) + np.zeros((1,) * x.rank, int) for part in x.index)


def cone(arrays: Iterable[Array]) -> list[Wire]:
    return list(walk(x.wire for x in arrays))


def downstream(wires: Iterable[Wire], sources: Collection[Wire]) -> set[Wire]:
    """The sources, and those of some wires, given inputs first, that read them."""
    found = set(sources)
    for wire in wires:
        if not found.isdisjoint(wire.inputs):
            found.add(wire)
    return found


def swapped(arrays: Sequence[Array], change: Mapping[Wire, Wire]) -> tuple[Array, ...]:
    image = replace([x.wire for x in arrays], change)
    return tuple(Array(image[x.wire], x.index, x.shape) for x in arrays)


def fed(graph: Hypergraph, arrays: Sequence[Array]) -> Hypergraph:
    """A graph with these arrays in the place of its inputs. The caller says what the inputs now are."""
    given, wanted = ([f"{x.dtype}{list(x.shape)}" for x in xs] for xs in (arrays, graph.inputs))
    if [x.type for x in arrays] != [w.type for w in graph.inputs]:
        raise RewriteError(f"the model takes {', '.join(wanted)}, but would be given {', '.join(given)}")
    leaves = {wire: b.materialise(x).array for wire, x in zip(graph.inputs, arrays, strict=True)}
    return graph.rebuild(lambda wire, _: leaves.get(wire))


def composed(prefix: Hypergraph, block: Hypergraph) -> Hypergraph:
    """`block` after `prefix`. The prefix's weights are named `prefix.NAME`, and its draws stay its own."""
    turn = 1 + max((getattr(w.op, "serial", 0) for w in block.wires if is_effect(w)), default=0)

    def renamed(wire: Wire, operands: list[Array]) -> Array | None:
        op = wire.op
        if isinstance(op, ops.Weight):
            return b.weight(f"prefix.{op.name}", *op.type)
        if isinstance(op, ops.Draw | ops.Opaque) and op.serial is not None:
            return Wire(dataclasses.replace(op, serial=op.serial + turn + (1 << 20)), operands, 0, wire.port).array
        return None

    first = prefix.rebuild(renamed)
    if clash := sorted(first.weights.keys() & block.weights.keys()):
        raise RewriteError(f"the model's weight {clash[0]} has the name that one of the prefix's takes. Rename it.")
    second = fed(block, first.outputs)
    meta = {k: v for k, v in block.meta.items() if k not in ("signature", "input_names")}
    meta |= {k: v for k, v in prefix.meta.items() if k in ("signature", "input_names")}
    return dataclasses.replace(
        second,
        inputs=first.inputs,
        effects=(*first.effects, *second.effects),
        updates=tuple(update for update in second.updates if isinstance(update[0].op, ops.Weight)),
        origins={**second.origins, **first.origins},
        assumptions=tuple(dict.fromkeys((*first.assumptions, *second.assumptions))),
        meta=meta,
    )


def from_two_up(graph: Hypergraph, length: Ix) -> Hypergraph:
    """The graph for those values of a symbolic length that are at least two."""
    old = next(iter(symbols_of(length)))
    if length != old.ix or any(isinstance(w.op, ops.Scan) for w in graph.wires):
        raise RewriteError(f"the axis has size {length}, which may be below two. Give its Dim min=2.")
    resizing = Spelling({old: symbol(old.name, "size", (2,), old.highs).ix}, {}, unfolds=False)
    inputs, outputs = [resizing.wire(w).wire for w in graph.inputs], [resizing.array(x) for x in graph.outputs]
    effects = tuple(resizing.wire(w).wire for w in graph.effects)
    origins = {x.wire: graph.origins[w] for w, x in resizing.image.items() if w in graph.origins}
    return Hypergraph(tuple(inputs), tuple(outputs), effects, (), origins, graph.assumptions, graph.meta)


class Spelling:
    """Rewrites arrays in primitives at fixed sizes: definitions are unfolded, and short scans unrolled."""

    def __init__(self, sizes: Mapping[Symbol, Ix], leaves: Mapping[Wire, Array], unfolds: bool = True) -> None:
        self.sizes, self.image, self.unfolds = dict(sizes), dict(leaves), unfolds
        self._outer: tuple[Spelling, frozenset[Symbol]] | None = None

    def array(self, x: Array) -> Array:
        source = self.wire(x.wire)
        shape = self.shape(x.shape)
        values: dict[Symbol, Ix] = {**self.sizes}
        values |= {axis(k, n): p for k, (n, p) in enumerate(zip(x.shape, positions(shape), strict=True))}
        index = tuple(substitute(part, values) for part in x.index)
        return Array(source.wire, index if source.is_whole else source.at(index), shape)

    def shape(self, shape: Shape) -> Shape:
        return tuple(substitute(n, self.sizes) for n in shape)

    def wire(self, root: Wire) -> Array:
        def stop(w: Wire) -> bool:
            return w in self.image or isinstance(w.op, ops.Scan) or self._is_outer(w)

        for wire in walk([root], stop) if root not in self.image else ():
            if wire not in self.image:
                self.image[wire] = (
                    self._outer[0].wire(wire) if self._outer and self._is_outer(wire) else self._new(wire)
                )
        return self.image[root]

    def _is_outer(self, wire: Wire) -> bool:
        return self._outer is not None and wire.free.isdisjoint(self._outer[1])

    def _new(self, wire: Wire) -> Array:
        op = wire.op
        if isinstance(op, ops.Scan):
            return self._unrolled(wire, op)
        if isinstance(op, ops.Leaf):
            return Wire(dataclasses.replace(op, type=self._type(op.type))).array
        operands = [self.array(x) for x in wire.operands]
        match op:
            case ops.Map(name="copy" | "detach"):
                return operands[0]
            case ops.Cast(dtype=dtype) if dtype in LOWEST and operands[0].dtype == dtype:
                return operands[0]
            case ops.TopK(k=k):
                op = dataclasses.replace(op, k=substitute(k, self.sizes))
            case ops.Opaque(results=results):
                op = dataclasses.replace(op, results=tuple(map(self._type, results)))
            case ops.Defined(result=result):
                edge = Wire(dataclasses.replace(op, result=self._type(result)), operands, wire.degree)
                body = Spelling({}, {w: w.array for w in edge.inputs})
                return body.array(unfold(edge)) if self.unfolds else edge.array
        return Wire(op, operands, wire.degree, wire.port).array

    def _type(self, t: ops.Type) -> ops.Type:
        return ops.Type(self.shape(t.shape), t.dtype)

    def _unrolled(self, wire: Wire, op: ops.Scan) -> Array:
        low, stop = (pick(compute(n, self.sizes) for n in ns) for pick, ns in ((max, op.lows), (min, op.highs)))
        own = frozenset([op.start, *symbols_of(op.length)])
        steps = range(low, stop, op.step)
        if len(steps) * sum(not w.free.isdisjoint(own) for w in walk(wire.inputs)) > MOST_UNROLLED:
            raise RewriteError(f"a loop of {len(steps)} steps is too long to unroll. Use a shorter example.")
        slots = [Wire(ops.Carry(x.type, op.start, k)) for k, x in enumerate(wire.operands[: op.carries])]
        state = [self.array(x) for x in wire.operands[: op.carries]]
        parts: list[list[Array]] = [[] for _ in range(op.carries, wire.ports)]
        for start in steps:
            sizes = {op.start: start, **dict.fromkeys(symbols_of(op.length), min(op.step, stop - start))}
            body = Spelling(self.sizes | sizes, dict(zip(slots, state, strict=True)), self.unfolds)
            body._outer = (self, own)
            results = [body.array(x) for x in wire.operands[op.carries :]]
            state = results[: op.carries]
            for part, x in zip(parts, results[op.carries :], strict=True):
                part.append(x)
        for port, xs in enumerate([*([x] for x in state), *parts]):
            result = wire.sibling(port)
            empty = b.constant(0, result.dtype, self.shape(result.shape))
            self.image[result] = xs[0] if len(xs) == 1 else b.concat(xs, 0) if xs else empty
        return self.image[wire]


def stacked(wires: Sequence[Wire], sources: Mapping[Wire, Wire]) -> dict[Wire, Wire] | None:
    """The wires, given inputs first, for sources that have one more axis in front. None if a call forbids that."""
    image = dict(sources)
    copies = next(iter(sources.values())).shape[0]
    for wire in wires:
        if wire not in image and any(w in image for w in wire.inputs):
            if not wire.op.broadcasts:
                return None
            operands = [in_stack(x, image, copies) for x in wire.operands]
            image[wire] = Wire(wire.op, operands, wire.degree + 1)
    return image


def in_stack(x: Array, image: Mapping[Wire, Wire], copies: Ix) -> Array:
    spread = x.insert(0, copies)
    if x.wire not in image:
        return spread
    return Array(image[x.wire], (positions(spread.shape)[0], *spread.index), spread.shape)


def one_tile(arrays: Sequence[Array], leaves: Mapping[Wire, int]) -> tuple[dict[Wire, Wire], list[int]] | None:
    """If the arrays do one thing at each position of these axes of the leaves: every wire with that axis cut
    to one position, and the axis of each array that follows it."""
    along: dict[Wire, int] = dict(leaves)
    image: dict[Wire, Wire] = {}
    for leaf, k in leaves.items():
        assert isinstance(leaf.op, ops.Leaf)
        shape = (*leaf.shape[:k], 1, *leaf.shape[k + 1 :])
        image[leaf] = Wire(dataclasses.replace(leaf.op, type=ops.Type(shape, leaf.dtype)))
    for wire in cone(arrays):
        moving = {_following(x, along[x.wire]) for x in wire.operands if x.wire in along}
        if not moving:
            continue
        j = moving.pop()
        if moving or j is None or j >= wire.degree or any(x.uses(j) for x in wire.operands if x.wire not in along):
            return None
        along[wire], image[wire] = j, Wire(wire.op, [in_tile(x, image, j) for x in wire.operands], wire.degree)
    found = [_following(x, along[x.wire]) if x.wire in along else None for x in arrays]
    return None if None in found else (image, [j for j in found if j is not None])


def in_tile(x: Array, image: Mapping[Wire, Wire], number: int) -> Array:
    narrow = x.narrow(number, 0, 1)
    return Array(image.get(x.wire, x.wire), narrow.index, narrow.shape)


def _following(x: Array, number: int) -> int | None:
    """The axis of an array that reads an axis of its wire position for position, and does nothing else."""
    for j, p in enumerate(positions(x.shape)):
        if x.index[number] == p and x.shape[j] == x.wire.shape[number]:
            alone = all(k == number or symbols_of(p).isdisjoint(symbols_of(part)) for k, part in enumerate(x.index))
            return j if alone else None
    return None
