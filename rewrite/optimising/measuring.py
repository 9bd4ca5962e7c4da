"""Timing forms and tile sizes on the example, where the cost model is not to have the last word."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence

import torch

from hypergraph.errors import RewriteError
from rewrite.optimising import cache as disk
from rewrite.optimising.figures import duration
from rewrite.optimising.form import Form
from rewrite.optimising.optimiser import Optimiser, Priced

TILE_SIZES = 3
"""How many choices of tile sizes are timed."""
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
    times = _timed(optimiser, found)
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


def can_tune(optimiser: Optimiser) -> bool:
    """Whether the kernels are for the very GPU that holds the example."""
    is_for_this_device = optimiser.backend == "triton" and optimiser.options.target is None
    return is_for_this_device and obstacle(optimiser) is None


def tuned(optimiser: Optimiser) -> list[Priced]:
    """The candidates with the tile sizes that run fastest on this device. They are timed only once."""
    key = optimiser.cache_key("tile sizes")
    if optimiser.options.cache and (rank := disk.load_choice(key)) in range(TILE_SIZES):
        optimiser.notes.append("the tile sizes are those that were timed on this device before")
        return optimiser.candidates(rank=rank)
    allowed = optimiser.deadline.left
    choices = [optimiser.candidates()]
    if not choices[0][0].is_tiled:
        return choices[0]
    # Each further choice is another search, and then its kernels have to be compiled.
    if (allowed - optimiser.deadline.left) * 2 * TILE_SIZES > allowed:
        optimiser.notes.append("the tile sizes were not timed, as that needs a longer timeout")
        return choices[0]
    choices += [optimiser.candidates(rank=rank) for rank in range(1, TILE_SIZES)]
    forms = {rank: form for rank, found in enumerate(choices) for form in optimiser.finished(found[:1])}
    times = dict(zip(forms, _timed(optimiser, list(forms.values())).values(), strict=False))
    best = min(times, key=times.__getitem__, default=0)
    optimiser.notes.append(f"the choices of tile sizes took {', '.join(map(duration, times.values()))}")
    if optimiser.options.cache and not optimiser.deadline.passed:
        optimiser.notes += disk.save_choice(key, best)
    return choices[best]


def _timed(optimiser: Optimiser, forms: Sequence[Form]) -> dict[int, float]:
    """The least time of a call, for as many of the forms as the deadline allows. They take turns."""
    runs = [optimiser.trial.runner(form.source) for form in forms]
    times: dict[int, float] = {}
    for turn in range(_ROUNDS * len(forms)):
        if times and optimiser.deadline.passed:
            break
        k = turn % len(forms)
        optimiser.progress(f"timing form {k + 1} of {len(forms)}")
        if k not in times:
            runs[k]()  # The first call compiles.
        times[k] = min(times.get(k, float("inf")), seconds_per_call(runs[k], optimiser.costs.target.gpu))
    return times


def seconds_per_call(run: Callable[[], object], gpu: bool) -> float:
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < _LEAST_SECONDS:
        run()
        calls += 1
        if gpu:
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls
