"""Images with their channels last in memory, where convolutions need no reordering and pools fill their vectors.

This only tells the writer where entries are likely to lie. The code is right whatever the strides turn out to be.
"""

from __future__ import annotations

from hypergraph import ops
from hypergraph.graph import Hypergraph
from hypergraph.index import product
from hypergraph.wire import Array, Wire
from rewrite.lowering.code import Line, grouped
from rewrite.lowering.scopes import Scopes, apart, held, nominal, used

ORDER = (0, 2, 3, 1)
_FEWEST_CHANNELS = 16
"""Fewer than this leave the lanes of a vector empty."""


def is_image_convolution(wire: Wire) -> bool:
    return wire.op.label.endswith("convolution") and len(wire.targets) == 3 and wire.batch_rank == 1


def pays(graph: Hypergraph) -> bool:
    """Whether the chains between a graph's convolutions gain more than its two ends lose by being transposed."""
    convolutions = [wire for wire in graph.wires if is_image_convolution(wire) and not wire.in_loop]
    chains = [wire for wire in graph.wires if isinstance(wire.op, ops.Scan) and wire.op.name == "chain"]
    wide = [wire for wire in convolutions if nominal(wire.shape[1]) >= _FEWEST_CHANNELS and wire.dtype != "float64"]
    # A group norm splits the channels into runs that are too short.
    has_groups = any(len(x.shape) > 5 and x.shape[-2:] == y.shape[-2:] for x in chains for y in convolutions)
    if not wide or not chains or has_groups:
        return False
    inside = sum(nominal(product(wire.shape)) for wire in wide)
    ends = [*(wire.shape for wire in graph.inputs), *(x.shape for x in graph.outputs)]
    return inside >= sum(nominal(product(shape)) for shape in ends if len(shape) == 4)


def images(graph: Hypergraph) -> list[Array]:
    """What the convolutions read, and every other result with the batch and the area of one of their images."""
    convolutions = [wire for wire in graph.wires if is_image_convolution(wire)]
    read = [wire.operands[0] for wire in convolutions]
    written = [wire.array for wire in convolutions]
    frames = {(x.shape[0], *x.shape[2:]) for x in (*read, *written)}
    results = (wire.array for wire in graph.wires if wire.operands and not wire.in_loop)
    # A chain's result has one more axis, for its single step.
    others = (x.select(0, 0) if x.rank == 5 and x.shape[0] == 1 else x for x in results)
    wide = (x for x in others if x.rank == 4 and nominal(x.shape[1]) >= _FEWEST_CHANNELS)
    return [*(x for x in wide if (x.shape[0], *x.shape[2:]) in frames), *read]


def is_last(x: Array) -> bool:
    return x.rank == 4 and used(x)[-1:] == [1] and len(used(x)) > 1


def moved_last(text: str) -> str:
    return f"{grouped(text)}.contiguous(memory_format=torch.channels_last)"


def as_last(w: Scopes, name: str, kind: ops.Type) -> Array:
    """The array in a variable whose channels are last in memory."""
    view = w.declare(name, 0, kind.shape, (name,))
    w.stack[0].lines.append(Line((view,), f"{name}.permute{ORDER}", shares=(name,)))
    if name in w.owned:
        w.owned.add(view)
    return held(view, kind.shape, apart(ORDER), kind.dtype)
