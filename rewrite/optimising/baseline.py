"""Never a loss: where the cost model cannot be sure that a form beats the model's own calls, both are timed."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence

from hypergraph import ops
from rewrite.optimising.cost import duration
from rewrite.optimising.form import Form
from rewrite.optimising.measuring import obstacle, seconds_per_call
from rewrite.optimising.optimiser import Optimiser, Priced

_ERROR = 2.0
"""A predicted gain of less than this factor may be a loss."""
_HOPE = 0.85
"""A form whose predicted gain is below this is not given the chance to be faster."""
_SHORTEST, _LONGEST = 3e-4, 2.0
"""The predicted seconds of an original that can be timed: a shorter call is noise, and a longer one takes too long."""
_TO_OVERRULE_GAIN, _TO_OVERRULE_LOSS = 0.98, 1.08
"""The measured gains from which the prediction gives way. Between them it stands, so that noise changes nothing."""
_ROUNDS, _SECONDS = 9, 1.5
"""Timing stops after this many rounds, or after the first two once it has taken this long."""


def best_form(optimiser: Optimiser, candidates: Sequence[Priced]) -> Form | None:
    """The first candidate that passes its trial, unless timing it against the original says otherwise."""
    original = next((c for c in candidates if c.proof.right is optimiser.graph), None)
    if original is None or optimiser.kernels:
        return next(optimiser.finished(candidates), None)
    place, can_time = candidates.index(original), _can_time(optimiser, original)
    ahead, behind = candidates[:place], candidates[place + 1 :]
    hopeful = [*ahead, *(c for c in behind if can_time and _may_be_underrated(c, optimiser))]
    for candidate in hopeful:
        for form in optimiser.finished([candidate]):
            is_sure = original.cost.seconds > _ERROR * form.cost.seconds and not optimiser.is_guess(form.graph)
            if is_sure or not can_time:
                return form
            (plain,) = optimiser.finished([original])
            return _faster(optimiser, form, plain, _TO_OVERRULE_GAIN if candidate in ahead else _TO_OVERRULE_LOSS)
    (plain,) = optimiser.finished([original])
    return _noted(plain, "nothing was gained: no form is predicted to be faster than the model's own calls")


def _may_be_underrated(candidate: Priced, optimiser: Optimiser) -> bool:
    """The cost model does not see what a stored mask costs attention, and only guesses at some calls and at loops."""
    graph = candidate.proof.right
    if optimiser.original_cost.seconds < _HOPE * candidate.cost.seconds:
        return False
    has_mask = any(w.op.label == "attention" and len(w.operands) > 3 for w in graph.wires)
    has_new_loop = any(isinstance(w.op, ops.Scan) for w in set(graph.wires) - set(optimiser.graph.wires))
    return has_mask or has_new_loop or optimiser.is_guess(graph)


def _can_time(optimiser: Optimiser, original: Priced) -> bool:
    is_quick = _SHORTEST <= original.cost.seconds <= min(_LONGEST, optimiser.deadline.left / 8)
    # Compiling takes longer than the search, and is left to the first call.
    runs_as_written = optimiser.backend != "inductor" and optimiser.options.target in (None, "cpu")
    return is_quick and runs_as_written and original.cost.peak_bytes < 2 << 30 and obstacle(optimiser) is None


def _faster(optimiser: Optimiser, form: Form, plain: Form, least_gain: float) -> Form:
    optimiser.progress("timing the form against the original")
    runs = [optimiser.trial.runner(f.source) for f in (plain, form)]
    try:
        runs[0]()
    except (RuntimeError, IndexError):
        return _noted(form, "not timed against the original, as that fails on the example")
    runs[1]()
    times, start = [float("inf")] * 2, time.perf_counter()
    for turn in range(_ROUNDS):
        if turn >= 2 and (time.perf_counter() - start > _SECONDS or max(times) > _ERROR * min(times)):
            break
        gpu = optimiser.costs.target.gpu
        times = [min(best, seconds_per_call(run, gpu)) for best, run in zip(times, runs, strict=True)]
    before, after = map(duration, times)
    if times[0] >= least_gain * times[1]:
        return _noted(form, f"measured {after}, against {before} for the model's own calls")
    return _noted(plain, f"nothing was gained: the model's own calls took {before}, and the best form {after}")


def _noted(form: Form, note: str) -> Form:
    return dataclasses.replace(form, _notes=(*form._notes, note))
