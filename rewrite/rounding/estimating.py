"""`precision`: the error of a model as it is written, and where that comes from."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hypergraph import Term
from hypergraph.deadline import Deadline
from hypergraph.dtypes import is_float, numpy_dtype
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Evaluator
from hypergraph.graph import Hypergraph, Origin
from hypergraph.wire import Wire
from rewrite.capturing import Signature, capture, state_of
from rewrite.capturing.lock import LOCK, seeded
from rewrite.lowering import lower
from rewrite.lowering.module import load
from rewrite.rounding.results import Overflow, Precision, Source
from rewrite.rounding.sensitivity import Report, Sensitivity
from rewrite.rounding.simulating import Escape, Simulation
from rewrite.rounding.tensors import TensorRun, dtype_name
from rewrite.rounding.widening import flat, real_entries, relative_error

_DEVIATIONS = 8
"""The tolerance, in standard deviations. The worst of very many entries lies at about six and a half."""
_RELATIVE_ROUNDING = 0.21
"""The root mean square of one rounding's relative error, in units of `finfo.eps`."""
_HARMFUL = 0.2
"""An underflow is reported if it causes this share of the squared error."""
_SMALL = 2_000_000
"""A model whose wires hold fewer entries than this is cheap, so it gets more backward passes."""
_PASSES, _PASSES_IF_SMALL = 6, 16
_MANY, _FEW = 100, 5
"""The results are cut into many parts, to see whether a few of them hold most of the error."""


def precision(
    model: Any,
    args: tuple[Any, ...] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    autocast: torch.dtype | str | None = None,
    state: Mapping[str, Tensor] | None = None,
    progress: Callable[[str], None] | None = None,
) -> Precision:
    """Estimate the rounding error of a model on these arguments, its sources, and that of quantising its weights.

    The model runs in its own datatypes, or under `autocast` to a 16-bit float. `state` gives values to weights, as a
    term or a hypergraph has none of its own. The model and its arguments are left as they were.
    """
    report = progress or (lambda _: None)
    if not isinstance(args, tuple | list):
        raise RewriteError(f"args must be a tuple of example inputs, not a {type(args).__name__}: write (x,) for one")
    if not isinstance(state or {}, Mapping) or not all(isinstance(x, Tensor) for x in (state or {}).values()):
        raise RewriteError("state= takes a state_dict: a mapping from the names of weights to tensors")
    weights = {**state_of(model), **(state or {})}
    tensors = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, Tensor)]
    report("capturing the model")
    with _autocast(autocast, model, [*tensors, *weights.values()]):
        if isinstance(model, Term):
            model = model.accepting([(tuple(x.shape), dtype_name(x)) for x in tensors])
        graph = capture(model, args, kwargs=kwargs)
    inputs = Signature.of(graph).flatten(tuple(args), dict(kwargs or {}))
    return estimate(graph, inputs, weights, report=report)


def estimate(
    graph: Hypergraph,
    inputs: Sequence[Tensor],
    state: Mapping[str, Tensor],
    *,
    with_weights: bool = True,
    deadline: Deadline | None = None,
    report: Report = lambda _: None,
) -> Precision:
    """As `precision`, for a captured graph. Quantisation needs `with_weights`, which takes more time and memory."""
    arrays = tuple(x for x in graph.outputs or graph.results if is_float(x.dtype) or "complex" in x.dtype)
    if not arrays:
        raise RewriteError("the model returns no floats, so it has no rounding error. Analyse the scores before that.")
    floats = Hypergraph(graph.inputs, arrays, graph.effects, origins=graph.origins)
    with plain_torch():
        runs = _Runs(floats, _leaves(graph, inputs, state), with_weights, deadline or Deadline(), report)
    got, truth, slopes = runs.got, runs.truth, runs.slopes

    total, broken = sum(slopes.by_wire.values()), not got.isfinite().all()
    harmful = [x for x in runs.escapes if (x.fatal and broken) or slopes.by_escape[x] > _HARMFUL * total]
    first_order = max(total - sum(slopes.by_escape[x] for x in harmful), 0) ** 0.5
    simulated, notes = relative_error(got, truth), [*runs.simulation.notes, *slopes.notes]
    if undefined := int(truth.isnan().sum()):
        notes.append(f"{undefined:,} of the {truth.numel():,} results are NaN in float64 too")
        simulated = math.inf if harmful else simulated
    # The simulation cannot see the rounding of float64.
    error = simulated if _is_steady(got - truth) and not runs.has_float64 else max(simulated, first_order)

    # Other inputs round otherwise, so the last rounding counts even if it happens to be exact here.
    usual = max(first_order, *(_RELATIVE_ROUNDING * torch.finfo(getattr(torch, x.dtype)).eps for x in arrays))
    in_range = not harmful and simulated < math.inf
    tolerance = _tolerance(max(usual, simulated), truth, got) if in_range else _tolerance(usual, truth, truth)

    # These are copies, as the caller may go on to round the model's own weights in place.
    example = [x.detach().clone() for x in inputs]
    names = [name for name in state if with_weights and name not in graph.meta.get("aliases", ())]
    kept = {name: state[name].detach().clone() for name in names}
    buffers = {*graph.meta.get("buffers", ()), *graph.meta.get("fixed", ())}
    return Precision(
        error,
        first_order,
        simulated,
        tolerance,
        _sources(graph, slopes.by_wire),
        _overflows(graph, [x for x in runs.escapes if x.certain or x in harmful]),
        tuple(dict.fromkeys(notes)),
        graph,
        {name: x for name, x in kept.items() if x.is_floating_point() and name not in buffers},
        dict(slopes.by_weight),
        lambda changed: flat(results_of_code(floats, example, {**kept, **changed})),
    )


def _is_steady(gaps: Tensor) -> bool:
    """Whether one run's error is spread widely enough to be no matter of luck. A few tokens may hold most of it."""
    if gaps.numel() < _MANY:
        return False
    squares = torch.stack([part.square().sum() for part in gaps.nan_to_num(0, 0, 0).tensor_split(_MANY)])
    return bool(2 * squares.topk(_FEW).values.sum() <= squares.sum())


class _Runs:
    """All the runs of one analysis. `got` has the outputs with real rounding, and `truth` those in float64."""

    def __init__(
        self, graph: Hypergraph, leaves: Mapping[Wire, Tensor], with_weights: bool, deadline: Deadline, report: Report
    ) -> None:
        self.graph, self.deadline, self.report = graph, deadline, report
        # Autograd cannot keep a tensor that was made in inference mode.
        leaves = {wire: x.clone() if x.is_inference() else x for wire, x in leaves.items()}
        blanks = {w: np.broadcast_to(np.zeros((), numpy_dtype(w.dtype)), x.shape) for w, x in leaves.items()}
        sizes = Evaluator(blanks).sizes

        self.simulation = Simulation(graph, leaves, sizes, self._ticker("running with real rounding"))
        self.got = flat(self._outputs(self.simulation))
        self.escapes = [x for each in self.simulation.escapes.values() for x in each]
        self.has_float64 = any(wire.dtype in ("float64", "complex128") for wire in graph.wires)

        # Slopes need few digits, so a large model takes them in float32 if that has the range.
        is_small = sum(x.numel() for x in (*leaves.values(), *self.simulation.errors.values())) < _SMALL
        fits = all(x.wire.dtype == "float16" or (x.kind == "underflow" and not x.fatal) for x in self.escapes)
        single = fits and not (is_small or self.has_float64 or graph.opaque)
        exact = self._outputs(TensorRun(leaves, sizes, self._ticker("running in float64"))) if single else None
        dtype = "float32" if single else "float64"
        self.slopes = Sensitivity(self.simulation, dtype, self._ticker("running for the slopes"), with_weights)
        with torch.enable_grad():
            outputs = self._outputs(self.slopes)
            self.truth = flat(exact or outputs)
            size = float(self.truth[self.truth.isfinite()].norm()) or 1
            self.slopes.probe(outputs, self.got - self.truth, size, _PASSES_IF_SMALL if is_small else _PASSES, report)

    def _outputs(self, run: TensorRun) -> list[Tensor]:
        outputs = [real_entries(run.read(x)) for x in self.graph.outputs]
        run.values.clear()
        return outputs

    def _ticker(self, stage: str) -> Callable[[], None]:
        counter = itertools.count()

        def tick() -> None:
            self.deadline.check()
            if (done := next(counter)) % 64 == 0:
                self.report(f"{stage}, {done:,} operations so far")

        return tick


def _require_weights(graph: Hypergraph, state: Mapping[str, Tensor]) -> None:
    if missing := sorted(graph.weights.keys() - state.keys()):
        raise RewriteError(f"the weight {missing[0]} has no value. Pass a module that holds values, or give state=.")


def _leaves(graph: Hypergraph, inputs: Sequence[Tensor], state: Mapping[str, Tensor]) -> dict[Wire, Tensor]:
    _require_weights(graph, state)
    leaves = dict(zip(graph.inputs, inputs, strict=True)) | {w: state[name] for name, w in graph.weights.items()}
    if any(x.is_meta for x in leaves.values()):
        raise RewriteError("errors depend on values, and a tensor on the meta device has none. Load real weights.")
    return leaves


def results_of_code(graph: Hypergraph, inputs: Sequence[Tensor], state: Mapping[str, Tensor]) -> list[Tensor]:
    """The outputs of a graph as the torch backend computes them, always with the same draws."""
    _require_weights(graph, state)
    with plain_torch(), seeded(0) if graph.effects else contextlib.nullcontext():
        found = load(lower(graph).source).forward(state, *inputs)
    return list(found) if isinstance(found, tuple) else [found]


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Whatever modes the caller is in. A graph holds the casts of autocast already."""
    with LOCK, torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _autocast(dtype: object, model: object, tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    if dtype is None:
        return contextlib.nullcontext()
    name = str(dtype).removeprefix("torch.")
    if name not in ("bfloat16", "float16"):
        raise RewriteError(f"autocast= takes torch.bfloat16 or torch.float16, not {dtype!r}")
    if isinstance(model, Term | Hypergraph | torch.export.ExportedProgram):
        raise RewriteError(
            f"autocast= needs torch code to run, and the datatypes of a {type(model).__name__} are fixed"
        )
    return torch.autocast("cuda" if any(x.is_cuda for x in tensors) else "cpu", getattr(torch, name))


def _tolerance(error: float, truth: Tensor, got: Tensor) -> dict[str, float]:
    """Both terms are as many deviations, and at least twice what the worst entry of the simulated run needs."""
    finite = truth.isfinite() & got.isfinite()
    truth, gaps = truth[finite].abs(), (got - truth)[finite].abs()
    if not truth.numel():
        return {"rtol": 0.0, "atol": 0.0}
    typical = float(truth.square().mean().sqrt()) or truth.numel() ** -0.5
    rtol = max(_DEVIATIONS * error, 2 * float((gaps / (truth + typical)).max()))
    return {"rtol": float(f"{rtol:.2g}"), "atol": float(f"{rtol * typical:.2g}")}


def _sources(graph: Hypergraph, squares: Mapping[Wire, float]) -> tuple[Source, ...]:
    total = sum(squares.values())
    calls: dict[Origin, dict[Wire, float]] = defaultdict(dict)
    for wire, square in squares.items():
        if square:
            calls[graph.origin(wire)][wire] = square / total
    found = (Source(at, max(own, key=own.__getitem__).dtype, sum(own.values()), own) for at, own in calls.items())
    return tuple(sorted(found, key=lambda source: -source.share))


def _overflows(graph: Hypergraph, escapes: Sequence[Escape]) -> tuple[Overflow, ...]:
    """The first of each kind at each operation."""
    found: dict[tuple[Origin, str], Overflow] = {}
    for x in escapes:
        origin, counts = graph.origin(x.wire), (int(x.entries.sum()), x.entries.numel())
        found.setdefault((origin, x.kind), Overflow(origin, x.wire.dtype, x.kind, *counts, x.largest, x.wire))
    return tuple(found.values())
