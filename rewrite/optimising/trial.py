"""Running a form's code against its original. Equal over the reals is not yet safe in floats."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from hypergraph.build import materialise
from hypergraph.deadline import Deadline
from hypergraph.dtypes import is_float
from hypergraph.graph import Hypergraph, is_random
from hypergraph.wire import Array
from rewrite.egraph.budget import Budget
from rewrite.lowering import lower
from rewrite.lowering.kernels.c.launching import build_ahead
from rewrite.lowering.module import load
from rewrite.optimising.cost import CostModel
from rewrite.optimising.exploring import Explorer
from rewrite.optimising.targets import resolve
from rewrite.rounding.widening import flat, relative_error, widened
from rules.laws import sliding

_LARGE = 30.0
"""Inputs this many times larger overflow an exponential that has lost its shift."""
_MAX_SECONDS, _MAX_BYTES = 3.0, 2 << 30
_WRITING = 1e-3
"""About the seconds that writing the code for one wire takes."""
_INTERPRETING = 1000
"""About how many times slower than torch's calls Triton's interpreter is."""
_ROWS = 24
_TOLERANCE = {torch.float64: 1e-8, torch.float32: 2e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
_LESS_ACCURATE = 4
_NEGLIGIBLE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}
"""A form is left out if its error is above this, and is also `_LESS_ACCURATE` times the original's."""
_NEAR_TIES = 0.1
"""The share of an integer result, such as an argmax, that rounding may change."""
_FAILURES = (RuntimeError, IndexError)
"""What torch raises when a call fails."""
_seeding = threading.Lock()
"""torch has one default generator for all threads."""


class Unsafe(Exception):
    """A form that does not behave as its original does in floating point."""


@dataclasses.dataclass
class Trial:
    """With no `inputs`, or no `state`, it draws them. The model's own tensors are never written to."""

    original: Hypergraph
    costs: CostModel
    inputs: Sequence[Tensor] | None
    state: Mapping[str, Tensor]
    deadline: Deadline

    def run(self, graph: Hypergraph, backend: str, source: Callable[[str], str]) -> str:
        """Run the `source` that a backend writes for a form. Says what was run, or why nothing was.

        Raises `Unsafe` if the form fails.
        """
        if obstacle := self._obstacle(graph):
            return f"not run against the original, as {obstacle}"
        stand_in = self._stand_in(graph, backend)
        code = source("torch" if stand_in else backend)
        build_ahead(load(code))
        for scale, expected in self._expected.items():
            try:
                results = self._results(code, len(self.original.outputs), scale)
            except _FAILURES + _kernel_failures() as error:
                raise Unsafe(f"it raises an error where the original does not: {error}") from None
            results = self._sampled_rows(results)
            for want, got in zip(expected, results, strict=True):
                _compare(want, got, scale)
            if scale == 1:
                self._require_accuracy(expected, results)
        part = "the original" if self._sampled is self.original else "some rows of the original"
        outcome = f"agrees with {part} on ordinary inputs, and is as finite on large ones"
        return f"{outcome} (run as plain torch calls, as {stand_in})" if stand_in else outcome

    def errors(
        self, graph: Hypergraph, backend: str, source: Callable[[str], str] | None
    ) -> tuple[float, float] | None:
        """The relative errors of the original and of a form against float64, or None if they cannot be run.

        With no `source` the form is the original. This may be asked long after the search, so it starts afresh.
        """
        trial = dataclasses.replace(self, deadline=Deadline(3 * _MAX_SECONDS))
        if trial._obstacle(graph):
            return None
        want = got = trial._expected[1]
        if source:
            code = source("torch" if trial._stand_in(graph, backend) else backend)
            got = trial._sampled_rows(trial._results(code, len(self.original.outputs), 1))
        floats = [k for k, x in enumerate(want) if x.is_floating_point()]
        if not floats or trial._truths is None:
            return None
        before, after, truth = (flat([each[k] for k in floats]) for each in (want, got, trial._truths))
        return relative_error(before, truth), relative_error(after, truth)

    def _require_accuracy(self, expected: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        for number, (want, got) in enumerate(zip(expected, results, strict=True)):
            negligible = _NEGLIGIBLE.get(want.dtype)
            # A form that is this close to the original is about as accurate, which saves the run in float64.
            if negligible and relative_error(got, want) > negligible and self._truths is not None:
                before, after = (relative_error(x, self._truths[number]) for x in (want, got))
                if after > max(negligible, _LESS_ACCURATE * before):
                    raise Unsafe(f"its error against float64 is {after:.1e}, where the original's is {before:.1e}")

    @cached_property
    def _truths(self) -> list[Tensor] | None:
        """The original's results in float64, unless its calls or its device have no such type."""
        wide = widened(self._sampled)
        with contextlib.suppress(*_FAILURES, TypeError):
            return self._results(lower(wide).source, len(wide.outputs), 1)[: len(wide.outputs)]
        return None

    def _sampled_rows(self, results: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(results, map(self._rows, self.original.results), strict=True)
        return [x if k is None else x.movedim(k, 0)[rows].movedim(0, k) for x, (k, rows) in pairs]

    def _obstacle(self, graph: Hypergraph) -> str | None:
        if self.deadline.passed:
            return "the time ran out"
        if any(x.is_meta for x in self._given):
            return "the model is on the meta device"
        if not all(map(is_random, graph.effects)):
            return "it makes calls with side effects"
        drawn = sum(self._host.size(w) for name, w in self.original.weights.items() if name not in self.state)

        def too_much(*graphs: Hypergraph) -> bool:
            costs = list(map(self._host.graph, graphs))
            slow = sum(c.seconds for c in costs) + _WRITING * len(graph.wires) > self._allowed_seconds
            return slow or max(drawn, *(c.peak_bytes for c in costs)) > _MAX_BYTES

        # Finding the sampled original is itself work, which the first test may save.
        if too_much(graph) or too_much(graph, self._sampled):
            return "that would take too long or too much memory"
        return None if 1 in self._expected else "the original itself fails on the example"

    def _stand_in(self, graph: Hypergraph, backend: str) -> str | None:
        """Why torch's calls have to stand in for a backend's code, if they do."""
        if backend == "inductor":
            return "compiling is left to the first call"
        if backend != "triton" or any(x.is_cuda for x in self._given):
            return None
        if os.environ.get("TRITON_INTERPRET") != "1":
            return "its kernels need a GPU"
        slow = _INTERPRETING * self._host.graph(graph).seconds > self._allowed_seconds
        return "interpreting its kernels would take too long" if slow else None

    @property
    def _allowed_seconds(self) -> float:
        return min(_MAX_SECONDS, self.deadline.left / 3)

    @property
    def _given(self) -> list[Tensor]:
        return [*(self.inputs or ()), *self.state.values()]

    @cached_property
    def _host(self) -> CostModel:
        """The costs where the trial runs, which need not be the target."""
        target = resolve(None, self._given[0].device if self._given else None)
        return CostModel(target, self.costs.sizes, own_calls=self.costs.own_calls, native=self.costs.native)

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
        return self._host.graph(self.original).seconds < 0.1

    @cached_property
    def _sampled(self) -> Hypergraph:
        """The original, computing only the rows that are compared."""
        parts = [(x, *self._rows(x)) for x in self.original.results]
        if all(k is None for _, k, _ in parts):
            return self.original
        roots = [materialise(x if k is None else x.narrow(k, rows.start, _ROWS, rows.step)) for x, k, rows in parts]
        explorer = Explorer(self._host, Budget(self.deadline.share(0.3), work=5000, nodes=20_000))
        (found,) = explorer.explore(roots, rules=[sliding.slide_slice], tile=False)
        return dataclasses.replace(self.original, outputs=tuple(w.array for w in found.roots), updates=())

    @cached_property
    def _expected(self) -> dict[float, list[Tensor]]:
        scales = [1.0, _LARGE] if any(is_float(w.dtype) for w in self.original.inputs) else [1.0]
        pure = dataclasses.replace(self._sampled, outputs=self._sampled.results, updates=())
        if pure.transcript:  # Some rows of an output are no view of an input.
            pure = dataclasses.replace(pure, transcript=dataclasses.replace(pure.transcript, placements=()))
        code, count = lower(pure, own_calls="unchanged").source, len(pure.outputs)
        found = {}
        for scale in scales:
            # Inputs that were scaled or drawn may be ones that the model rejects, such as an index out of range.
            with contextlib.suppress(*_FAILURES):
                found[scale] = self._results(code, count, scale)[:count]
        return found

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

    def _arguments(self, scale: float = 1) -> tuple[list[Tensor], dict[str, Tensor], list[Tensor]]:
        """The inputs and the weights, with copies of those that the model writes to, and then those copies."""
        inputs, weights = self._leaves
        if scale != 1:
            inputs = [x * scale if x.is_floating_point() else x for x in inputs]
        values = dict(zip(self.original.inputs, inputs, strict=True))
        values |= {wire: weights[name] for name, wire in self.original.weights.items()}
        copies = {target: values[target].detach().clone() for target, _ in self.original.updates}
        values |= copies
        weights = weights | {name: values[wire] for name, wire in self.original.weights.items()}
        return [values[wire] for wire in self.original.inputs], weights, list(copies.values())

    def _results(self, source: str, outputs: int, scale: float) -> list[Tensor]:
        """The first results of some code, and then the values that it has written."""
        with self._quietly():
            inputs, weights, written = self._arguments(scale)
            results = load(source).forward(weights, *inputs)
        return [*(results if isinstance(results, tuple) else [results])][:outputs] + written

    def runner(self, source: str) -> Callable[[], object]:
        """A call of a form's code on the example. What the code writes to is a copy."""
        inputs, weights, _ = self._arguments()
        code = load(source)
        with torch.no_grad():
            options = {"folded": code.fold(weights)} if hasattr(code, "fold") else {}
        return self.quiet(lambda: code.forward(weights, *inputs, **options))

    def quiet(self, function: Callable[[], object]) -> Callable[[], object]:
        def run() -> object:
            with self._quietly():
                return function()

        return run

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        """With one seed, and with no trace in the caller's random state or autograd."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.original.effects:
                devices = {x.device for x in self._given if x.is_cuda}
                stack.enter_context(_seeding)
                stack.enter_context(torch.random.fork_rng(devices=list(devices)))
                torch.default_generator.manual_seed(0)
                for device in devices:
                    torch.cuda.default_generators[device.index].manual_seed(0)
            yield


def _kernel_failures() -> tuple[type[Exception], ...]:
    """What Triton raises for a kernel that does not compile or does not fit the device."""
    errors = sys.modules.get("triton.errors")
    return (errors.TritonError,) if errors else ()


def _compare(want: Tensor, got: Tensor, scale: float) -> None:
    want, got = want.cpu(), got.cpu()  # Some devices, such as Apple's, have no float64.
    finite = want.isfinite()
    if not got[finite].isfinite().all():
        raise Unsafe(f"it is not finite on {'ordinary' if scale == 1 else 'large'} inputs where the original is")
    # Large inputs make most models chaotic, so there the rounding of the original says nothing.
    if scale != 1 or want.is_complex():
        return
    if not want.is_floating_point():
        if (wrong := int((got != want).sum())) > _NEAR_TIES * want.numel():
            raise Unsafe(f"{wrong:,} of its {want.numel():,} {want.dtype} results differ from the original's")
        return
    if not torch.allclose(got[~finite].double(), want[~finite].double(), equal_nan=True):
        raise Unsafe("it does not have the original's infinities and NaNs on the example")
    want, got, tolerance = want[finite].double(), got[finite].double(), _TOLERANCE.get(want.dtype, 0.3)
    error, size = float((got - want).norm()), float(want.norm())
    if error > tolerance * size and math.isfinite(size):
        raise Unsafe(f"it is off by {error / (size or 1):.1e} of the original's size on ordinary inputs")
