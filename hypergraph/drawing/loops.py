"""The words on the frame of a loop."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hypergraph import ops
from hypergraph.drawing.axes import size_text
from hypergraph.drawing.nodes import Node
from hypergraph.drawing.subject import carry_name
from hypergraph.drawing.svg import clean
from hypergraph.wire import Array, Wire


def carries_nothing(wire: Wire) -> bool:
    return isinstance(wire.op, ops.Scan) and not wire.op.carries


def step_result(wire: Wire) -> Array:
    """What one step of a scan gives to this result."""
    assert isinstance(wire.op, ops.Scan)
    return wire.operands[wire.op.carries + wire.port]


def fast_memory(scan: Wire, nodes: Sequence[Node]) -> str:
    """What one step keeps in fast memory: its carries, and the tiles that its operators read and give."""
    assert isinstance(scan.op, ops.Scan)
    carried = enumerate(scan.operands[: scan.op.carries])
    held = [f"{carry_name(scan, k)} [{'×'.join(size_text(n) for n in x.shape if n != 1) or 1}]" for k, x in carried]
    own = (node for node in nodes if node.kind != "frame" and not node.end)
    tiles = [[s.size for s in b.strands] for node in own for b in (*node.outs, *(port.bundle for port in node.ins))]
    if any(tiles):
        largest = max(tiles, key=lambda sizes: math.prod(int(n) if n.isdecimal() else 1 << 30 for n in sizes))
        held.append(f"tiles up to [{'×'.join(largest)}]")
    return clean(f"in fast memory: {', '.join(held)}", 110) if held else ""
