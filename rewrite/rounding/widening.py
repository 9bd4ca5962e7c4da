"""A graph in float64 throughout, which stands for exact arithmetic, and how far other results are from its own."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import BITS, is_float
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire

WIDE = {dtype: "float64" for dtype in BITS if is_float(dtype)}


def widened(graph: Hypergraph) -> Hypergraph:
    """It takes the same inputs and weights, makes the same draws and opaque calls, and returns all the results."""

    def wide(kind: ops.Type) -> ops.Type:
        return kind._replace(dtype=WIDE.get(kind.dtype, kind.dtype))

    image: dict[Wire, Wire] = {}
    kept: dict[Wire, Wire] = {}
    for wire in graph.wires:
        op, operands = wire.op, [Array(image[x.wire], x.index, x.shape) for x in wire.operands]
        match op:
            case ops.Constant() | ops.Carry():
                op = dataclasses.replace(op, type=wide(op.type))
            case ops.Defined():
                op = dataclasses.replace(op, result=wide(op.result))
            case ops.Cast():
                op = ops.Cast(wide(wire.type).dtype)
            case ops.Opaque():
                operands = [b.cast(x, old.dtype) for x, old in zip(operands, wire.operands, strict=True)]
        kept[wire] = edge = Wire(op, operands, wire.batch_rank, wire.port)
        fits = edge.type == wide(edge.type)
        image[wire] = edge if fits else Wire(ops.Cast("float64"), [edge.array], len(edge.shape))
    results = tuple(Array(image[x.wire], x.index, x.shape) for x in graph.results)
    return Hypergraph(graph.inputs, results, tuple(kept[wire] for wire in graph.effects))


def real_entries(x: Tensor) -> Tensor:
    """In float64, with a complex number as two."""
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).to("cpu" if x.is_mps else x.device).double()


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([real_entries(x.detach()).flatten() for x in tensors])


def relative_error(got: Tensor, truth: Tensor) -> float:
    """The root mean square of the error over that of the truth, where that is finite. A NaN there is infinitely off."""
    finite = truth.isfinite()
    got, truth = got[finite].cpu().double(), truth[finite].cpu().double()
    error, size = float((got - truth).norm()), float(truth.norm())
    return error / (size or 1) if math.isfinite(error) else math.inf
