"""`backward=True`: one search for the forward pass and the gradients together."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hypergraph import build as b
from hypergraph.differentiating import NotDifferentiable, derived
from hypergraph.dtypes import is_float
from hypergraph.graph import Hypergraph
from hypergraph.wire import Wire
from rewrite.capturing import state_of
from rewrite.capturing.gradients import without_marks
from rewrite.lowering import Lowered, lower
from rewrite.lowering.module import load
from rewrite.lowering.training import followed_sources, passes_of, reads_what_is_written, with_backward
from rewrite.optimising.figures import duration
from rewrite.optimising.form import Form
from rewrite.optimising.measuring import obstacle, seconds_per_call
from rewrite.optimising.optimiser import Optimiser
from rewrite.rounding.widening import flat, relative_error

_LONGEST = 4.0
"""A step that is predicted to take more seconds than this is not timed."""
_ROUNDS, _SECONDS = 5, 1.5
_TOLERANCE = 0.05
"""Wide, as one near tie in a maximum moves a gradient. The joint graph has had a closer trial already."""


class NotDerived(Exception):
    """Why the backward pass is left to autograd."""


def asked_for(optimiser: Optimiser) -> list[Wire]:
    """The inputs and parameters that require a gradient. If none does, all those that could."""
    graph, state = optimiser.graph, state_of(optimiser.source)
    tensors = dict(zip(graph.inputs, optimiser.inputs or (), strict=False))
    tensors |= {wire: state[name] for name, wire in graph.parameters.items() if name in state}
    floats = [wire for wire in (*graph.inputs, *graph.parameters.values()) if is_float(wire.dtype)]
    return [wire for wire in floats if wire in tensors and tensors[wire].requires_grad] or floats


def joint_graph(graph: Hypergraph, sources: Sequence[Wire]) -> Hypergraph:
    """It takes the inputs and then the cotangents, and gives the outputs and then the gradients of the sources."""
    outputs = [x for x in graph.outputs if is_float(x.dtype)]
    if not outputs or not sources:
        raise NotDerived("the model has no gradient")
    if any(not x.wire.operands for x in graph.outputs) or any(target in graph.inputs for target, _ in graph.updates):
        raise NotDerived("the model returns or writes to one of its own arguments")
    if not all(wire.op.is_random for wire in without_marks(graph).effects):
        raise NotDerived("the model makes custom calls")
    cotangents = [b.argument(len(graph.inputs) + k, *x.type) for k, x in enumerate(outputs)]
    origins = dict(graph.origins)
    try:
        gradients = derived(outputs, cotangents, sources, origins)
    except NotDifferentiable as error:
        raise NotDerived(error) from None
    meta = {key: graph.meta[key] for key in ("buffers", "autocast") if key in graph.meta}
    inputs = (*graph.inputs, *(x.wire for x in cotangents))
    outputs = [*graph.outputs, *gradients]
    return without_marks(
        Hypergraph(inputs, tuple(outputs), graph.effects, graph.updates, origins, graph.assumptions, meta)
    )


def cotangents_for(optimiser: Optimiser) -> list[Tensor]:
    device, generator = next(iter(optimiser.devices), torch.device("cpu")), torch.Generator().manual_seed(0)
    found = []
    for x in (x for x in optimiser.graph.outputs if is_float(x.dtype)):
        shape, dtype = [optimiser.costs.value(n) for n in x.shape], getattr(torch, x.dtype)
        values = torch.empty(shape, device=device) if device.type == "meta" else torch.randn(shape, generator=generator)
        found.append(values.to(device, dtype))
    return found


def as_drop_in(joint: Form, plain: Form, forward: Optimiser, sources: Sequence[Wire]) -> Form:
    """A form of the joint graph, with the code and the module of a model."""
    passes = passes_of(joint.graph, len(forward.graph.inputs), len(forward.graph.outputs))
    if reads_what_is_written(passes):
        raise NotDerived("it would read a weight that the forward pass writes to")

    @functools.cache
    def lowered(to_run: bool) -> Lowered:
        backend = forward.running_backend if to_run else joint.backend
        write = functools.partial(lower, backend=backend, target=forward.costs.target)
        return with_backward(plain._lower(to_run), passes, sources, followed_sources(forward.graph, sources), write)

    saved = len(passes.forward.outputs) - len(forward.graph.outputs)
    note = f"the backward pass is derived, and the proof covers it; arrays that the forward pass saves: {saved}"
    return dataclasses.replace(joint, _lower=lowered).noted(note)


def tried(form: Form, plain: Form, forward: Optimiser, sources: Sequence[Wire], must_win: bool) -> Form:
    """Run a training step both ways. If the derived pass `must_win`, autograd keeps the job unless it is beaten."""
    before = form.original_cost
    runs_here = forward.backend != "inductor" and forward.options.target in (None, "cpu") and not obstacle(forward)
    if not runs_here or before.seconds > min(_LONGEST, forward.deadline.left / 6) or before.peak_bytes > 2 << 30:
        if must_win and form.cost.seconds > 0.9 * before.seconds:
            raise NotDerived("a derived one is not predicted to be faster")
        return form.noted("a training step was not run against autograd's")
    forward.progress("timing a training step")
    rivals = [plain]
    if must_win and plain.graph is not forward.graph:
        # The best forward pass may compute its tiles again under autograd, and so lose to the model's own calls.
        rivals.append(next(forward.finished([forward.original])))
    steps = [_step(each, forward, sources) for each in (form, *rivals)]
    found, expected, *_ = (flat(step()) for step in steps)
    if expected.isfinite().all() and not relative_error(found, expected) <= _TOLERANCE:
        raise NotDerived("a derived one does not agree with it in floats")
    times, start = [float("inf")] * len(steps), time.perf_counter()
    for turn in range(_ROUNDS):
        if not turn or time.perf_counter() - start < _SECONDS:
            gpu = forward.costs.target.gpu
            times = [min(best, seconds_per_call(step, gpu)) for best, step in zip(times, steps, strict=True)]
    derived_time, *rival_times = times
    best_time, best = min(zip(rival_times, rivals, strict=True), key=lambda pair: pair[0])
    ours, theirs = duration(derived_time), duration(best_time)
    if must_win and derived_time >= best_time:
        return left_to_autograd(best, f"a step took {ours} with a derived one, and {theirs} with autograd's")
    return form.noted(f"a step took {ours}, against {theirs} with autograd's backward pass")


def left_to_autograd(form: Form, why: object) -> Form:
    return form.noted(f"the backward pass is left to autograd, as {why}")


def _step(form: Form, forward: Optimiser, sources: Sequence[Wire]) -> Callable[[], list[Tensor]]:
    """Gives the float results and the gradients, and leaves the model and the random state alone."""
    graph, state, code = forward.graph, state_of(forward.source), load(form._lower(True).source)
    tensors = dict(zip(graph.inputs, forward.inputs or (), strict=True))
    tensors |= {wire: state[name] for name, wire in graph.weights.items() if name in state}
    written = {target for target, _ in graph.updates}
    tensors = {
        w: x.detach().clone() if w in written else x.detach().requires_grad_(w in sources) for w, x in tensors.items()
    }
    weights = {**state, **{name: tensors[wire] for name, wire in graph.weights.items() if wire in tensors}}
    cotangents, device = cotangents_for(forward), next(iter(forward.devices))

    def step() -> list[Tensor]:
        with torch.enable_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            results = code.forward(weights, *(tensors[wire] for wire in graph.inputs))
            floats = [y for y in (results if isinstance(results, tuple) else [results]) if y.is_floating_point()]
            leaves = [tensors[wire] for wire in sources]
            pairs = [(y, g) for y, g in zip(floats, cotangents, strict=True) if y.requires_grad]
            if not pairs:
                raise NotDerived("no result has a gradient")
            outputs, directions = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(outputs, leaves, directions, materialize_grads=True)
        return [*(y.detach() for y in floats), *gradients]

    return step
