"""Running a form against its original. Equal over the reals is not yet safe in floats."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hypergraph import ops
from hypergraph.build import materialise
from hypergraph.dtypes import is_float
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array
from rewrite.egraph.budget import Budget
from rewrite.lowering import lower
from rewrite.lowering.module import load
from rewrite.optimising.cost import CostModel
from rewrite.optimising.exploring import Explorer
from rewrite.optimising.targets import resolve
from rules.laws import sliding

_LARGE = 30.0
"""Inputs this many times larger overflow an exponential that has lost its shift."""
_MAX_SECONDS, _MAX_BYTES = 3.0, 2 << 30
_WRITING = 1e-3
"""About the seconds that writing the code for one wire takes."""
_ROWS = 24
_TOLERANCE = {torch.float64: 1e-8, torch.float32: 2e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}


class Unsafe(Exception):
    """A form that does not behave as its original does in floating point."""


@dataclasses.dataclass
class Trial:
    """With no `inputs`, or no `state`, it draws them. The model's own tensors are never written to."""

    original: Hypergraph
    costs: CostModel
    inputs: Sequence[Tensor] | None
    state: Mapping[str, Tensor]
    _code: dict[Hypergraph, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    def run(self, graph: Hypergraph, seconds: float) -> tuple[bool, str]:
        """Whether the form was run, and what was or why nothing was. Raises `Unsafe` if the form fails."""
        if seconds <= 0:
            return False, "not run against the original, as the time ran out"
        given = [*(self.inputs or ()), *self.state.values()]
        if any(x.is_meta for x in given):
            return False, "not run against the original, as the model is on the meta device"
        if any(isinstance(w.op, ops.Opaque) and not w.op.random for w in graph.effects):
            return False, "not run against the original, as it makes calls with side effects"
        host = CostModel(resolve(None, given[0].device if given else None), self.costs.sizes)
        drawn = sum(host.size(w) for name, w in self.original.weights.items() if name not in self.state)

        def too_much(*graphs: Hypergraph) -> bool:
            each = list(map(host.graph, graphs))
            slow = sum(c.seconds for c in each) + _WRITING * len(graph.wires) > min(_MAX_SECONDS, seconds / 3 + 0.3)
            return slow or max(drawn, *(c.peak_bytes for c in each)) > _MAX_BYTES

        if too_much(graph) or too_much(graph, self._sampled):
            return False, "not run against the original, as that would take too long or too much memory"
        for scale, expected in self._expected.items():
            for want, got, x in zip(expected, self._call(graph, scale), self.original.results, strict=True):
                k, rows = self._rows(x)
                _compare(want, got if k is None else got[(slice(None),) * k + (rows,)], scale)
        part = "some rows of " * (self._sampled.results != self.original.results)
        return True, f"agrees with {part}the original on ordinary inputs, and is as finite on large ones"

    def _rows(self, x: Array) -> tuple[int | None, slice]:
        """Evenly spaced positions along the longest axis but the last, the final one included."""
        lengths = {k: n for k, n in enumerate(x.shape[:-1]) if isinstance(n, int) and n > 4 * _ROWS}
        if not lengths or self._is_quick:
            return None, slice(None)
        k = max(lengths, key=lengths.__getitem__)
        step = (lengths[k] - 1) // (_ROWS - 1)
        return k, slice(lengths[k] - 1 - step * (_ROWS - 1), lengths[k], step)

    @cached_property
    def _is_quick(self) -> bool:
        return CostModel(resolve("cpu"), self.costs.sizes).graph(self.original).seconds < 0.1

    @cached_property
    def _sampled(self) -> Hypergraph:
        """The original, computing only the rows that are compared."""
        parts = [(x, *self._rows(x)) for x in self.original.results]
        if all(k is None for _, k, _ in parts):
            return self.original
        roots = [materialise(x if k is None else x.narrow(k, rows.start, _ROWS, rows.step)) for x, k, rows in parts]
        explorer = Explorer(CostModel(resolve("cpu"), self.costs.sizes), Budget(work=5000, nodes=20_000))
        (found,) = explorer.explore(roots, rules=[sliding.slide_slice], tile=False)
        return dataclasses.replace(self.original, outputs=tuple(w.array for w in found.roots), updates=())

    @cached_property
    def _expected(self) -> dict[float, list[Tensor]]:
        scales = [1.0, _LARGE] if any(is_float(w.dtype) for w in self.original.inputs) else [1.0]
        return {scale: self._call(self._sampled, scale) for scale in scales}

    @cached_property
    def _leaves(self) -> tuple[list[Tensor], dict[str, Tensor]]:
        generator = torch.Generator().manual_seed(0)

        def drawn(shape: Sequence[int], dtype: str, spread: float) -> Tensor:
            kind = getattr(torch, dtype)
            if is_float(dtype):
                return (torch.randn(shape, generator=generator, device="cpu") * spread).to(kind)
            return torch.full(shape, dtype == "bool", dtype=kind, device="cpu")

        inputs = self.inputs or [drawn([*map(self.costs.value, w.shape)], w.dtype, 1) for w in self.original.inputs]
        weights = dict(self.state)
        for name, w in self.original.weights.items():
            if name not in weights:
                shape = [*map(self.costs.value, w.shape)]
                weights[name] = drawn(shape, w.dtype, max(shape) ** -0.5 if len(shape) > 1 else 1)
        return list(inputs), weights

    def _call(self, graph: Hypergraph, scale: float) -> list[Tensor]:
        pure = dataclasses.replace(graph, outputs=graph.results, updates=())
        if graph not in self._code:
            self._code[graph] = load(lower(pure).source).forward
        inputs, weights = self._leaves
        with self._quietly():
            inputs = [x * scale if x.is_floating_point() and scale != 1 else x for x in inputs]
            results = self._code[graph](weights, *inputs)
        return list(results) if isinstance(results, tuple) else [results]

    def runner(self, source: str) -> Callable[[], object]:
        """A call of a form's code on the example. What the code writes to is a copy."""
        inputs, weights = self._leaves
        code, written = load(source), {target for target, _ in self.original.updates}
        inputs = [x.clone() if w in written else x for w, x in zip(self.original.inputs, inputs, strict=True)]
        weights = weights | {name: weights[name].clone() for name, w in self.original.weights.items() if w in written}
        with torch.no_grad():
            options = {"folded": code.fold(weights)} if hasattr(code, "fold") else {}

        def run() -> object:
            with self._quietly():
                return code.forward(weights, *inputs, **options)

        return run

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        """With one seed, and with no trace in the caller's random state or autograd."""
        devices = {x.device for x in self._leaves[0] if x.is_cuda}
        with torch.no_grad(), torch.random.fork_rng(devices=list(devices)):
            torch.default_generator.manual_seed(0)
            for device in devices:
                torch.cuda.default_generators[device.index].manual_seed(0)
            yield


def _compare(want: Tensor, got: Tensor, scale: float) -> None:
    if not want.is_floating_point():
        return
    finite = want.isfinite()
    if not got[finite].isfinite().all():
        raise Unsafe(f"it is not finite on {'ordinary' if scale == 1 else 'large'} inputs where the original is")
    # Large inputs make most models chaotic, so there the rounding of the original says nothing.
    if scale == 1 and finite.any():
        error, size = (float(x.double().norm()) for x in (got[finite].double() - want[finite].double(), want[finite]))
        if error > _TOLERANCE.get(want.dtype, 0.3) * size and math.isfinite(size):
            raise Unsafe(f"it is off by {error / (size or 1):.1e} of the original's size on ordinary inputs")
