"""Timing the best few forms on the example, where the cost model is not to have the last word."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence

import torch

from hypergraph.errors import RewriteError
from rewrite.optimising.cost import duration
from rewrite.optimising.form import Form
from rewrite.optimising.optimiser import Optimiser, Priced

_MOST = 6
_REACH = 4.0
"""A form that is predicted to be this many times slower than the best is not timed."""
_ROUNDS, _LEAST_SECONDS = 3, 0.02


def obstacle(optimiser: Optimiser) -> str | None:
    """Why the model cannot be timed, if it cannot."""
    kinds, target = {device.type for device in optimiser.devices}, optimiser.costs.target
    if optimiser.inputs is None or "meta" in kinds:
        return "runs the model, so it needs example inputs and weights that are not on meta"
    if target.gpu != ("cuda" in kinds):
        return f"cannot time the target {target.name} on {' and '.join(sorted(kinds))}"
    if not all(w.op.is_random for w in optimiser.graph.effects):
        return "would repeat this model's calls with side effects. Leave it out."
    return None


def require_runnable(optimiser: Optimiser) -> None:
    if reason := obstacle(optimiser):
        raise RewriteError(f"measure=True {reason}")


def fastest(optimiser: Optimiser, candidates: Sequence[Priced]) -> Form | None:
    distinct = {c.proof.right.digest: c for c in sorted(candidates, key=lambda c: c.cost.seconds)}
    tiled = [c for c in distinct.values() if c.is_tiled]
    wanted = tiled if optimiser.kernels and tiled else list(distinct.values())
    found: list[Form] = []
    for form in optimiser.finished(wanted):
        if len(found) == _MOST or (found and form.cost.seconds > _REACH * found[0].cost.seconds):
            break
        found.append(form)
    runs = [optimiser.trial.runner(form.source) for form in found]
    times: dict[int, float] = {}
    for turn in range(_ROUNDS * len(found)):
        if times and optimiser.deadline.passed:
            break
        k = turn % len(found)
        optimiser.progress(f"timing form {k + 1} of {len(found)}")
        if k not in times:
            runs[k]()  # The first call compiles.
        times[k] = min(times.get(k, float("inf")), seconds_per_call(runs[k], optimiser.costs.target.gpu))
    if not times:
        return None
    notes = [
        f"measured {duration(t)}, predicted {duration(found[k].cost.seconds)}: {found[k].label}"
        for k, t in times.items()
    ]
    if len(times) < len(found):
        notes.append("some forms were not timed, as the time ran out")
    best = min(times, key=times.__getitem__)
    return dataclasses.replace(found[best], measured_seconds=times[best], _notes=(*found[best]._notes, *notes))


def seconds_per_call(run: Callable[[], object], gpu: bool) -> float:
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < _LEAST_SECONDS:
        run()
        calls += 1
        if gpu:
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls
