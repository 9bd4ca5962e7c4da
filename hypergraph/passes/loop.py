"""A scan, taken apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hypergraph import ops
from hypergraph.build import carry
from hypergraph.errors import AxisError
from hypergraph.wire import Array, Wire


class Loop(NamedTuple):
    """`carries`, `following` and `outputs` belong to one step. `results` are the last carries, then the outputs."""

    op: ops.Scan
    first: tuple[Array, ...]
    carries: tuple[Array, ...]
    following: tuple[Array, ...]
    outputs: tuple[Array, ...]
    results: tuple[Array, ...]

    @staticmethod
    def of(scan: Wire) -> Loop:
        op, operands = scan.op, scan.operands
        if not isinstance(op, ops.Scan):
            raise AxisError(f"{op.label} is not a scan")
        count = op.carries
        carries = tuple(carry(op, k, x) for k, x in enumerate(operands[:count]))
        results = tuple(scan.sibling(port).array for port in range(scan.ports))
        return Loop(op, operands[:count], carries, operands[count : 2 * count], operands[2 * count :], results)

    @property
    def wire(self) -> Wire:
        return Wire(self.op, [*self.first, *self.following, *self.outputs])

    def holding(self, values: Sequence[Array]) -> dict[Wire, Array]:
        """Each carry with a value."""
        return {slot.wire: x for slot, x in zip(self.carries, values, strict=True)}
