"""Images with their channels last in memory, where convolutions need no reordering and pools fill their vectors.

This only tells the writer where entries are likely to lie. The code is right whatever the strides turn out to be.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from typing import TypeAlias

from hypergraph import ops
from hypergraph.definitions import CONVOLUTIONS
from hypergraph.graph import Hypergraph
from hypergraph.index import Ix, Shape, product
from hypergraph.wire import Array, Wire, walk
from rewrite.lowering.code import Line, grouped
from rewrite.lowering.scopes import Dims, Scopes, apart, held, nominal, used
from rewrite.lowering.views import view

Frames: TypeAlias = frozenset[Shape]
"""The batch, height and width of each size of image. An image's last axes are its channels, height and width."""
FEWEST_CHANNELS = 16
"""Fewer than this leave the lanes of a vector empty."""


def order(rank: int) -> tuple[int, ...]:
    *batch, channel, row, column = range(rank)
    return (*batch, row, column, channel)


def _convolutions(wires: Iterable[Wire]) -> list[Wire]:
    """Those of images. A batch of one has no axis."""
    return [w for w in wires if w.op.label in CONVOLUTIONS and len(w.targets) == 3 and w.batch_rank <= 1]


def _frame(shape: Shape) -> Shape:
    return (product(shape[:-3]), *shape[-2:])


def frames(graph: Hypergraph) -> Frames:
    return frozenset(_frame(x.shape) for w in _convolutions(graph.wires) for x in (w.operands[0], w.array))


def pays(graph: Hypergraph) -> bool:
    """Whether the chains between a graph's convolutions gain more than its two ends lose by being transposed."""
    convolutions = [wire for wire in _convolutions(graph.wires) if not wire.in_loop]
    wide = [wire for wire in convolutions if nominal(wire.shape[-3]) >= FEWEST_CHANNELS and wire.dtype != "float64"]
    inside = sum(nominal(product(wire.shape)) for wire in wide)
    ends = [*(wire.shape for wire in graph.inputs), *(x.shape for x in graph.outputs)]
    if not wide or inside < sum(nominal(product(shape)) for shape in ends if len(shape) == 4):
        return False
    return not _splits_channels(graph.wires, {wire.shape for wire in convolutions})


def _splits_channels(wires: Iterable[Wire], images: Set[Shape]) -> bool:
    """Whether some edge takes the channels of an image in groups, as a group norm does. Their runs are too short."""
    channels: dict[Shape, set[Ix]] = defaultdict(set)
    for shape in images:
        channels[product(shape), *shape[-2:]].add(shape[-3])
    shapes = (wire.shape for wire in wires if len(wire.shape) > 3 and not wire.in_loop)
    return any(x[-3] not in channels.get((product(x), *x[-2:]), x) for x in shapes)


def is_image(shape: Shape, among: Frames) -> bool:
    return len(shape) >= 3 and _frame(shape) in among and nominal(shape[-3]) >= FEWEST_CHANNELS


def images(graph: Hypergraph, among: Frames) -> list[tuple[Array, Sequence[int]]]:
    """What the convolutions read, and every other result in one of some frames, each with the order of its axes."""
    results = [wire.array for wire in graph.wires if wire.operands and not wire.in_loop and is_image(wire.shape, among)]
    read = [wire.operands[0] for wire in _convolutions(graph.wires)]
    return [(x, order(x.rank)) for x in (*results, *read)]


def likely_place(among: Frames, wire: Wire) -> Array:
    """How a wire will lie in memory, for pricing."""
    if not is_image(wire.shape, among):
        return wire.array
    return held("image", wire.shape, apart(order(len(wire.shape))), wire.dtype)


def is_convolved(scan: Wire) -> bool:
    return bool(_convolutions(wire for wire in walk(scan.inputs, lambda w: not w.in_loop) if wire.in_loop))


def is_last(x: Array) -> bool:
    return x.rank >= 3 and used(x)[-1:] == [x.rank - 3] and len(used(x)) > 1


def image_text(w: Scopes, x: Array, dims: Dims) -> str:
    """An image as a tensor with these four dimensions. torch tells its layout by the batch's stride too."""
    batch, channel, row, column = dims
    if product(x.shape[k] for k in batch) == 1 and used(x)[-1:] == list(channel):
        return f"{grouped(view(w, x, [batch, row, column, channel], full=True))}.permute(0, 3, 1, 2)"
    return view(w, x, dims, full=True)


def moved_last(text: str) -> str:
    return f"{grouped(text)}.contiguous(memory_format=torch.channels_last)"


def as_last(w: Scopes, name: str, kind: ops.Type) -> Array:
    """The array in a variable whose channels are last in memory."""
    moved = w.declare(name, 0, kind.shape, (name,))
    w.stack[0].lines.append(Line((moved,), f"{name}.permute{order(4)}", shares=(name,)))
    if name in w.owned:
        w.owned.add(moved)
    return held(moved, kind.shape, apart(order(4)), kind.dtype)
