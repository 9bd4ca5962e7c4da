"""`optimize` and `forms`: from a model to proved forms of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.wire import Wire
from rewrite.capturing import capture
from rewrite.capturing.gradients import keeping_backward_passes
from rewrite.capturing.lock import holding_lock
from rewrite.optimising import measuring, training
from rewrite.optimising.baseline import best_form
from rewrite.optimising.breakdown import Breakdown
from rewrite.optimising.cost import CostModel
from rewrite.optimising.figures import amount
from rewrite.optimising.form import Form
from rewrite.optimising.labels import Label
from rewrite.optimising.optimiser import Optimiser, Options, Priced, Progress
from rewrite.optimising.targets import Target, resolve
from rewrite.proving.user_rules import Rule
from rules.equations import Equation


@holding_lock()
def optimize(
    model: Any,
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | Target | None = None,
    backend: str | None = None,
    freeze: bool = False,
    keep: Iterable[str] = (),
    rules: Sequence[Rule | Equation] = (),
    backward: bool = False,
    measure: bool = False,
    memory_limit: float | None = None,
    timeout: float = 60,
    cache: bool = True,
    progress: Progress | None = None,
) -> Form:
    """The form of a model that is predicted to be fastest, with its proof.

    `target` is "cpu", "a100", "h100" or a `Target`, and `backend` is "torch", "c", "inductor" or "triton".
    `freeze` allows work on the weights ahead of time. `keep` names submodules whose results must survive, so
    that their forward hooks fire. `measure` times the best few forms and tile sizes, and keeps the fastest.
    `memory_limit` bounds the predicted peak, in bytes. After `timeout` seconds, not counting capture, the
    search returns the best form so far. Without `cache` it neither reads nor writes the disk.
    `rules` are the user's own equations, which are used from left to right. With `backward`, the gradients that the
    example and the weights require are searched for and proved too, and the form's cost is that of a training step.
    """
    if memory_limit is not None and not (isinstance(memory_limit, int | float) and memory_limit > 0):
        raise RewriteError(f"memory_limit must be a positive number of bytes, not {memory_limit!r}")
    optimiser = Optimiser(
        model, args, kwargs, dynamic_shapes, Options(target, backend, freeze, keep, timeout, cache, rules), progress
    )
    if not backward:
        return _best(optimiser, measure, memory_limit)
    try:
        joint, sources = _joint(optimiser, args, kwargs, dynamic_shapes)
    except training.NotDerived as why:
        return training.left_to_autograd(_best(optimiser, measure, memory_limit), why)
    plain = _best(optimiser, measure, memory_limit)
    try:
        form = training.as_drop_in(_best(joint, measure, memory_limit), plain, optimiser, sources)
        return training.tried(form, plain, optimiser, sources, must_win=memory_limit is None and not optimiser.kernels)
    except training.NotDerived as why:
        return training.left_to_autograd(plain, why)


def _joint(
    forward: Optimiser, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> tuple[Optimiser, list[Wire]]:
    """An optimiser for the model together with its gradients, and what those are the gradients of."""
    if forward.options.freeze:
        raise RewriteError("freeze=True is for weights that do not change, so it does not go with backward=True")
    if forward.keep:
        raise training.NotDerived("keep= asks for hooks, which run between the steps of autograd")
    with keeping_backward_passes():
        graph = capture(forward.source, args, kwargs=kwargs, dynamic_shapes=dynamic_shapes)
    sources = training.asked_for(forward)
    example = [*forward.inputs, *training.cotangents_for(forward)] if forward.inputs else []
    joint = Optimiser(training.joint_graph(graph, sources), example, None, None, forward.options, forward.progress)
    joint.gradients = range(len(graph.outputs), len(joint.graph.outputs))
    joint.cotangents = joint.graph.inputs[len(graph.inputs) :]
    return joint, sources


def _best(optimiser: Optimiser, measure: bool, memory_limit: float | None) -> Form:
    if measure:
        measuring.require_runnable(optimiser)
    variety = measure or memory_limit is not None
    if not variety and measuring.can_tune(optimiser):
        found = measuring.tuned(optimiser)
    else:
        found = optimiser.candidates(variety, room=memory_limit)
    if measure and any(c.is_tiled for c in found):
        ranks = range(1, measuring.TILE_SIZES)
        found += [c for rank in ranks for c in optimiser.candidates(rank=rank, room=memory_limit)]
    if memory_limit is not None:
        least = min(c.cost.peak_bytes for c in found)
        if least > memory_limit:
            raise RewriteError(
                f"no form fits in {amount(memory_limit)}: the smallest is predicted to need {amount(least)}"
            )
        found = [c for c in found if c.cost.peak_bytes <= memory_limit]
    form = measuring.fastest(optimiser, found) if measure else best_form(optimiser, found)
    if form is None:
        raise RewriteError(
            "no form that fits the memory limit is safe in floating point: " + "; ".join(optimiser.notes)
        )
    return form


@holding_lock()
def forms(
    model: Any,
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | Target | None = None,
    backend: str | None = None,
    freeze: bool = False,
    keep: Iterable[str] = (),
    rules: Sequence[Rule | Equation] = (),
    backward: bool = False,
    limit: int = 10,
    timeout: float = 60,
    cache: bool = True,
    progress: Progress | None = None,
) -> list[Form]:
    """At most `limit` forms that differ in substance, cheapest first. The options are those of `optimize`."""
    if not isinstance(limit, int) or limit < 1:
        raise RewriteError(f"limit must be a whole number of at least 1, not {limit!r}")
    optimiser = Optimiser(
        model, args, kwargs, dynamic_shapes, Options(target, backend, freeze, keep, timeout, cache, rules), progress
    )
    if not backward:
        return _distinct(optimiser, limit)
    try:
        joint, sources = _joint(optimiser, args, kwargs, dynamic_shapes)
        (plain,) = _distinct(optimiser, 1)
        return [training.as_drop_in(form, plain, optimiser, sources) for form in _distinct(joint, limit)]
    except training.NotDerived as why:
        return [training.left_to_autograd(form, why) for form in _distinct(optimiser, limit)]


def _distinct(optimiser: Optimiser, limit: int) -> list[Form]:
    distinct: dict[Label, Priced] = {}
    for candidate in optimiser.candidates(variety=True):
        distinct.setdefault(candidate.label._replace(changes=()), candidate)
    cheapest = itertools.islice(optimiser.finished(sorted(distinct.values(), key=lambda c: c.cost.seconds)), limit)
    # A form's own prediction also knows what the example lets it skip.
    return sorted(cheapest, key=lambda form: form.cost.seconds)


def describe(graph: Hypergraph, target: str | Target | None = None) -> Breakdown:
    """The predicted cost of a graph as it stands, kernel by kernel."""
    return Breakdown(graph, CostModel(resolve(target)))
