"""Evaluating graphs in float64 at one choice of inputs, weights, sizes and draws."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hypergraph import ops
from hypergraph.deadline import Deadline
from hypergraph.definitions import unfold
from hypergraph.dtypes import is_float
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Evaluator, Values
from hypergraph.index import Shape, Symbol, compute
from hypergraph.ops import POINTWISE
from hypergraph.wire import Array, Wire, walk
from rewrite.capturing import call_opaque

COMPUTES_NOTHING = (ops.Concat(), ops.Map("copy"))


class Undefined(RewriteError):
    """A graph has no value at a point, or none that float64 can be trusted to give."""


@dataclass(frozen=True)
class Point:
    """Values for the leaves and the symbolic sizes. `seed` decides the draws that have no value here."""

    values: Mapping[Wire, Values]
    sizes: Mapping[Symbol, int] = field(default_factory=dict)
    seed: int = 0

    def with_values(self, values: Mapping[Wire, Values]) -> Point:
        return dataclasses.replace(self, values={**self.values, **values})


class Run(Evaluator):
    """The reference evaluator, with opaque calls run by torch and an eye on the clock."""

    def __init__(self, point: Point, deadline: Deadline) -> None:
        super().__init__(point.values, point.sizes, seed=point.seed, call=self._call)
        self.deadline = deadline
        self.precision = 2.0**-52
        """Of the latest opaque call, which may have refused float64."""

    def results(self, arrays: Iterable[Array]) -> list[Values]:
        try:
            return [self.read(x) for x in arrays]
        except (RewriteError, ValueError, OverflowError) as error:
            raise Undefined(str(error)) from error

    def _compute(self, wire: Wire) -> Any:
        self.deadline.check()
        return super()._compute(wire)

    def _call(self, wire: Wire, operands: list[Values]) -> Values:
        tensors = [torch.from_numpy(np.array(x)) for x in operands]
        if not isinstance(wire.op, ops.Opaque):
            return to_numpy(tensors[0].to(getattr(torch, wire.dtype)))
        if wire.op.name in POINTWISE:  # A test for NaN, which `rules.conventions` has sealed.
            return np.asarray(POINTWISE[wire.op.name].numpy(*operands))
        declared = [t.to(getattr(torch, x.dtype)) for t, x in zip(tensors, wire.operands, strict=True)]
        failure: Exception | None = None
        for attempt in (tensors, declared):
            try:
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(hash((self.seed, wire.op.serial or 0)) % 2**63)
                    result = call_opaque(wire.op, attempt)[wire.port]
            except Exception as error:  # Foreign code may refuse a datatype or a value in any way.
                failure = error
                continue
            floats = [t.dtype for t in (result, *attempt) if t.is_floating_point() or t.is_complex()]
            self.precision = max((torch.finfo(dtype).eps for dtype in floats), default=0.0)
            return to_numpy(result)
        raise Undefined(f"the call {wire.op.name} failed: {failure}")


def to_numpy(tensor: torch.Tensor) -> Values:
    tensor = tensor.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor.resolve_conj()).numpy()


def is_defined(values: Iterable[Values]) -> bool:
    return not any(x.dtype.kind in "fc" and np.isnan(x).any() for x in values)


def spelled_out(roots: Iterable[Wire]) -> list[Wire]:
    """The wires under some roots, with those inside defined operators, inputs first."""
    found: dict[Wire, None] = {}
    pending = [walk(roots)]
    while pending:
        wire = next(pending[-1], None)
        if wire is None:
            pending.pop()
        elif wire not in found:
            if isinstance(wire.op, ops.Defined) and unfold(wire).wire not in found:
                pending += [iter([wire]), walk([unfold(wire).wire], found.__contains__)]
            else:
                found[wire] = None
    return list(found)


def effort(wires: Iterable[Wire], sizes: Mapping[Symbol, int]) -> float:
    """Roughly how many numbers an evaluation stores, counting a matrix product's arithmetic at a discount."""

    def count(shape: Shape) -> float:
        return math.prod(float(compute(n, _Sizes(sizes))) for n in shape)

    total = 0.0
    for wire in wires:
        loops = [s for s in wire.free if s.kind == "loop" and s.lows != (1,)]
        steps = math.prod([1 + max(count((high,)) for high in s.highs) / 16 for s in loops])
        work = count(wire.operands[0].shape) / 200 if isinstance(wire.op, ops.Contract) else 0
        total += (count(wire.shape) + work) * steps
    return total


class _Sizes(dict[Symbol, int]):
    """Sizes, with every loop symbol at a typical value."""

    def __missing__(self, symbol: Symbol) -> int:
        return min((compute(high, self) for high in symbol.highs), default=1)


def is_real(wire: Wire | Array) -> bool:
    return is_float(wire.dtype) or "complex" in wire.dtype
