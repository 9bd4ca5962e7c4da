"""The domain of real rounding: a run in the model's own datatypes, which measures what each operation loses.

Beside each result it computes the same operation on the same operands in float64. The difference is that operation's
*local error*. So nothing is assumed about how a kernel accumulates, and an exact operation has no error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.dtypes import BITS, is_float
from hypergraph.graph import Hypergraph
from hypergraph.index import Symbol
from hypergraph.wire import Wire
from rewrite.rounding.tensors import EXACT, Datatypes, TensorRun

_ARITHMETIC: Datatypes = {dtype: "float32" for dtype, bits in BITS.items() if is_float(dtype) and bits < 32}
"""torch does the arithmetic of narrow floats in float32, and rounds the result of each call once."""
_SINGLE: Datatypes = {"float64": "float32"}
_DOUBLE_PER_SINGLE = 2.0**-29


@dataclass(eq=False)
class Escape:
    """Some entries of one result left the range of their datatype. `largest` is the largest of their true sizes."""

    wire: Wire
    kind: Literal["overflow", "underflow"]
    entries: Tensor
    largest: float
    certain: bool
    """Whether it is worth reporting whatever its share. Most underflows are not, nor is a mask that reaches −∞."""
    fatal: bool = False
    """Whether a later operation made an infinity or a NaN out of it."""


class Simulation(TensorRun):
    def __init__(
        self, graph: Hypergraph, leaves: Mapping[Wire, Tensor], sizes: Mapping[Symbol, int], tick: Callable[[], None]
    ) -> None:
        super().__init__(leaves, sizes, tick)
        self.unrounded = _inside_calls(graph)
        self.errors: dict[Hashable, Tensor] = {}
        """The local errors that are not all zero, by `turn`. An entry that overflows counts as wholly lost."""
        self.escapes: dict[Hashable, list[Escape]] = {}
        self._culprits: dict[Wire, Escape] = {}
        """For a wire that holds zeros or infinities, the escape that they may stem from."""

    def on_other(self, wire: Wire, op: ops.Op) -> Tensor:
        inputs = self.inputs_of(wire)
        result = self.apply(wire, inputs, _ARITHMETIC if op.entrywise or op.reduces else {})
        if result.is_complex():
            # The error of one of its two parts, on average.
            self.errors[self.turn(wire)] = (result - self.apply(wire, inputs, EXACT)).abs().nan_to_num(0, 0) / 2**0.5
        if not is_float(wire.dtype):
            return result
        if wire not in self.unrounded:
            result = result.to(getattr(torch, wire.dtype))
        seen, exact = result.double(), self.apply(wire, inputs, EXACT).double()
        error = self._double_error(wire, inputs) if wire.dtype == "float64" else seen - exact
        error = error.nan_to_num(0, 0, 0)
        escapes = self._escapes(wire, inputs, result, seen, exact)
        if escapes:
            self.escapes[self.turn(wire)] = escapes
            error = torch.where(seen.isfinite(), error, exact.nan_to_num(0, 0, 0))
        if escapes or error.any():
            self.errors[self.turn(wire)] = error if escapes else error.float()
        return result

    def _double_error(self, wire: Wire, inputs: Mapping[Wire, Tensor]) -> Tensor:
        """Nothing is wider than float64, so its error is that of float32, scaled by the ratio of their last places."""
        if isinstance(wire.op, ops.Cast):
            return torch.zeros(self.shape(wire.shape), dtype=torch.float64, device=self.device)
        narrow = {w: x.float() if x.is_floating_point() else x for w, x in inputs.items()}
        return (self.apply(wire, narrow, _SINGLE) - self.apply(wire, narrow, EXACT)) * _DOUBLE_PER_SINGLE

    def _escapes(
        self, wire: Wire, inputs: Mapping[Wire, Tensor], result: Tensor, seen: Tensor, exact: Tensor
    ) -> list[Escape]:
        found = []
        culprit = next((self._culprits[w] for w in inputs if w in self._culprits), None)
        if (broken := ~seen.isfinite()).any():
            operands = [x.double() for x in inputs.values() if x.is_floating_point()]
            masks = any(value_of(x) in (math.inf, -math.inf) for x in wire.operands)
            is_new = not masks and all(x.isfinite().all() for x in operands)
            # float64 overflows too, in the end.
            beyond = (exact == math.inf) & (is_new and _has_no_pole(wire.op))
            if (over := broken & (exact.isfinite() | beyond)).any():
                certain = bool((seen[over] != -math.inf).any())
                found.append(Escape(wire, "overflow", over, float(exact[over].abs().max()), certain))
            if culprit and (is_new or seen.isnan().any()):
                culprit.fatal = True
        if (under := (exact.abs() < torch.finfo(result.dtype).tiny) & (seen != exact)).any():
            found.append(Escape(wire, "underflow", under, float(exact[under].abs().max()), certain=False))
        if (found or culprit) and (broken.any() or not seen.all()):
            self._culprits[wire] = culprit or found[0]
        return found


def _has_no_pole(op: ops.Op) -> bool:
    """Whether +∞ from finite operands can only be an overflow."""
    return op.reduces or (isinstance(op, ops.Map) and op.function.slope > 0)


def _inside_calls(graph: Hypergraph) -> set[Wire]:
    """The wires that are no tensors of the model, such as the product in a `linear` before its bias is added.

    Capture gives all the wires of one call the very same origin. A cast rounds wherever it stands, and a call that
    loops, as a recurrent layer does, is made of other calls.
    """
    origins = graph.origins
    loops = {id(origins.get(wire)) for wire in graph.wires if isinstance(wire.op, ops.Scan)}
    fused = (wire for wire in origins if id(origins[wire]) not in loops)
    inside = {w for wire in fused for w in wire.inputs if origins.get(w) is origins[wire]}
    return {w for w in inside if not isinstance(w.op, ops.Cast)} - {x.wire for x in graph.results}
