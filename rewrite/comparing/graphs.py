"""Surgery on graphs: composing them, and cutting their batch axes to one position."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hypergraph import build as b
from hypergraph import ops
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph, is_effect
from hypergraph.index import Ix, axis, compute, symbol, symbols_of
from hypergraph.passes.axes import plain_axis
from hypergraph.passes.unroll import Unrolled
from hypergraph.wire import Array, Wire, walk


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
    # With no loop to unroll, a size may be another symbol.
    resizing = Unrolled(sizes={old: symbol(old.name, "size", (2,), old.highs).ix})  # type: ignore[dict-item]
    inputs, outputs = [resizing.value(w).wire for w in graph.inputs], [resizing.read(x) for x in graph.outputs]
    effects = tuple(resizing.value(w).wire for w in graph.effects)
    origins = {x.wire: graph.origins[w] for w, x in resizing.values.items() if w in graph.origins}
    return Hypergraph(tuple(inputs), tuple(outputs), effects, (), origins, graph.assumptions, graph.meta)


def one_position(arrays: Sequence[Array], leaves: Mapping[Wire, int]) -> tuple[dict[Wire, Wire], list[int]] | None:
    """If these axes of the leaves are batch axes all the way to the arrays: every wire with that axis cut to one
    position, and the axis of each array that follows it."""
    along: dict[Wire, int] = dict(leaves)
    image: dict[Wire, Wire] = {}
    for leaf, k in leaves.items():
        shape = (*leaf.shape[:k], 1, *leaf.shape[k + 1 :])
        image[leaf] = Wire(ops.Input(ops.Type(shape, leaf.dtype), leaf.op.label))
    for wire in cone(arrays):
        moving = {plain_axis(x, along[x.wire]) for x in wire.operands if x.wire in along}
        if not moving:
            continue
        j = moving.pop()
        if moving or j is None or j >= wire.batch_rank or any(x.uses(j) for x in wire.operands if x.wire not in along):
            return None
        along[wire], image[wire] = j, Wire(wire.op, [at_first(x, image, j) for x in wire.operands], wire.batch_rank)
    found = [plain_axis(x, along[x.wire]) if x.wire in along else None for x in arrays]
    return None if None in found else (image, [j for j in found if j is not None])


def at_first(x: Array, image: Mapping[Wire, Wire], number: int) -> Array:
    narrow = x.narrow(number, 0, 1)
    return Array(image.get(x.wire, x.wire), narrow.index, narrow.shape)
