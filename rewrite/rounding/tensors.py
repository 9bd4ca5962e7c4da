"""The domain of torch tensors. Each edge runs as the code that the torch backend writes for that edge alone."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from hypergraph import build as b
from hypergraph import ops
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.index import Ix, Symbol, interval
from hypergraph.passes.interpret import Interpreter
from hypergraph.passes.transform import resized
from hypergraph.wire import Array, Wire
from rewrite.capturing import call_opaque
from rewrite.capturing.lock import seeded
from rewrite.lowering import lower
from rewrite.rounding.widening import WIDE

Datatypes: TypeAlias = Mapping[str, str]
"""For some datatypes, another in which to compute."""

EXACT: Datatypes = WIDE | {"complex64": "complex128"}
_COPY = ops.Map("copy")
_WRITTEN_IN = ops.Constant | ops.Position
"""These have no tensor. They are part of the code of each edge that reads them."""


class TensorRun(Interpreter[Tensor]):
    """A graph with all its floats in one datatype. `leaves` are the user's tensors, and `tick` hears of each edge."""

    def __init__(
        self,
        leaves: Mapping[Wire, Tensor],
        sizes: Mapping[Symbol, int],
        tick: Callable[[], None],
        dtype: str = "float64",
    ) -> None:
        super().__init__(sizes=sizes)
        self.leaves, self.tick, self.dtype = leaves, tick, dtype
        self.dtypes = EXACT if dtype == "float64" else dict.fromkeys(WIDE, dtype)
        self.device = next((x.device for x in leaves.values() if x.ndim), torch.device("cpu"))
        self.notes: dict[str, None] = {}

    def read(self, x: Array) -> Tensor:
        if x.is_whole and not isinstance(x.wire.op, _WRITTEN_IN):
            return self.value(x.wire)
        copy = Wire(_COPY, [x], x.rank)
        held = None if isinstance(x.wire.op, _WRITTEN_IN) else self.value(x.wire)
        dtypes = self.dtypes if held is None else {x.dtype: dtype_name(held)}
        return self.apply(copy, self.inputs_of(copy), dtypes)

    def inputs_of(self, wire: Wire) -> dict[Wire, Tensor]:
        return {w: self.value(w) for w in wire.inputs if not isinstance(w.op, _WRITTEN_IN)}

    def turn(self, wire: Wire) -> Hashable:
        """What tells this evaluation of a wire from those in the other steps of its loops."""
        return wire, tuple(self.sizes.items())

    def edge(self, wire: Wire) -> Tensor:
        self.tick()
        if wire in self.leaves:
            return self.leaves[wire].detach()
        return torch.empty(0) if isinstance(wire.op, _WRITTEN_IN) else super().edge(wire)

    def on_other(self, wire: Wire, op: ops.Op) -> Tensor:
        return self.apply(wire, self.inputs_of(wire), self.dtypes)

    def on_defined(self, wire: Wire, op: ops.Defined) -> Tensor:
        """The library's call, which rounds less often than its definition does."""
        return self.on_other(wire, op)

    def on_table(self, wire: Wire, op: ops.Table) -> Tensor:
        if op.data is None:
            raise RewriteError(f"the constant {op.digest} has no values, as it is on the meta device")
        return torch.tensor(op.data, device=self.device)

    def on_draw(self, wire: Wire, op: ops.Draw) -> Tensor:
        """Every run has the same draws."""
        return torch.tensor(op.sample(0, self.shape(wire.shape)), device=self.device).to(getattr(torch, wire.dtype))

    def join(self, wire: Wire, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts)) if parts else torch.zeros(self.shape(wire.shape), device=self.device)

    def apply(self, wire: Wire, inputs: Mapping[Wire, Tensor], dtypes: Datatypes) -> Tensor:
        """The result of an edge on these tensors, computed in these datatypes."""

        def retyped(kind: ops.Type) -> ops.Type:
            return ops.Type(self.shape(kind.shape), dtypes.get(kind.dtype, kind.dtype))

        tensors: dict[Wire, Tensor] = {}
        arguments: dict[Hashable, Wire] = {}
        operands = []
        for x in wire.operands:
            source, x = x.wire, resized(x, self.sizes)
            if isinstance(source.op, _WRITTEN_IN):
                leaf = Wire(dataclasses.replace(source.op, type=retyped(source.type)))
                operands.append(Array(leaf, x.index, x.shape))
                continue
            # With only the part that a step reads, all the steps of a loop have the same code.
            spans = tuple(map(_span, x.index)) if wire.in_loop and 0 not in x.shape else ()
            if (source, spans) not in arguments:
                part, dtype = inputs[source][tuple(slice(*span) for span in spans)], retyped(source.type).dtype
                arguments[source, spans] = b.argument(len(tensors), tuple(part.shape), dtype).wire
                tensors[arguments[source, spans]] = part.to(getattr(torch, dtype))
            index = tuple(i - start for i, (start, _) in zip(x.index, spans, strict=True)) if spans else x.index
            operands.append(Array(arguments[source, spans], index, x.shape))

        def run(results: Sequence[Array]) -> list[Tensor]:
            with torch.device(self.device):
                found = _code(tuple(tensors), tuple(results))(*tensors.values())
            return [found] if isinstance(found, Tensor) else list(found)

        match op := wire.op.resized(self.sizes):
            case ops.Opaque():
                return self._call(wire, op, run(operands) if operands else [])
            case ops.Defined(result=result):
                op = dataclasses.replace(op, result=retyped(result))
            case ops.Cast(dtype=dtype):
                op = ops.Cast(dtypes.get(dtype, dtype))
            case ops.Map(name="detach"):
                # An error passes where a gradient is stopped.
                op = _COPY
        return run([Wire(op, operands, wire.batch_rank).array])[0]

    def _call(self, wire: Wire, op: ops.Opaque, operands: list[Tensor]) -> Tensor:
        declared = [x.to(getattr(torch, y.dtype)) for x, y in zip(operands, wire.operands, strict=True)]
        with seeded(op.serial or 0) if op.random else contextlib.nullcontext():
            try:
                return call_opaque(op, operands)[wire.port]
            except (RuntimeError, TypeError, AssertionError):
                result = call_opaque(op, declared)[wire.port]
        self.notes[f"{op.name} runs only in its own datatypes, so its own rounding is not counted"] = None
        return result


@functools.lru_cache(1 << 11)
def _code(arguments: tuple[Wire, ...], results: tuple[Array, ...]) -> Callable[..., Tensor | Sequence[Tensor]]:
    """Repeated layers share their code."""
    return lower(Hypergraph(arguments, results)).module


def _span(index: Ix) -> tuple[int, int]:
    low, high = interval(index)
    return max(0, int(low)), int(high) + 1


def dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")
