"""Never a loss: where the cost model cannot be sure that a form beats the model's own calls, both are timed."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from hypergraph import ops
from hypergraph.graph import Hypergraph
from rewrite.capturing import Signature
from rewrite.capturing.python_state import PythonState
from rewrite.lowering.original import Original
from rewrite.optimising.figures import duration
from rewrite.optimising.form import Form
from rewrite.optimising.measuring import obstacle, seconds_per_call
from rewrite.optimising.optimiser import Optimiser, Priced

_ERROR, _GROSS_ERROR = 2.0, 5.0
"""A predicted gain of less than the first factor may be a loss, and now and then one of less than the second is."""
_HOPE = 0.85
"""A form whose predicted gain is below this is not given the chance to be faster."""
_SHORTEST, _QUICK, _LONGEST = 3e-4, 0.2, 2.0
"""Predicted seconds of the original. A shorter call is noise, a quick one is cheap to time, and a longer one is not."""
_TO_OVERRULE_GAIN, _TO_OVERRULE_LOSS = 0.98, 1.08
"""The measured gains from which the prediction gives way. Between them it stands, so that noise changes nothing."""
_SLIGHT, _TO_CONFIRM = 1.15, 1.02
"""A predicted gain below the first says next to nothing, so the form has to show the second."""
_TO_CHANGE_KERNELS = 1.04
_ROUNDS, _SECONDS = 9, 1.5
"""Timing stops after this many rounds, or once it has taken this long."""


def best_form(optimiser: Optimiser, candidates: Sequence[Priced]) -> Form | None:
    """The first candidate that passes its trial, unless timing it against the original says otherwise."""
    original = next((c for c in candidates if c.proof.right is optimiser.graph), None)
    if original is None or optimiser.kernels:
        return next(optimiser.finished(candidates), None)
    place, can_time = candidates.index(original), _can_time(optimiser, original)
    ahead, behind = list(candidates[:place]), candidates[place + 1 :]
    if _has_rolled_loops(optimiser.graph):
        # A loop is better kept than its thousands of calls.
        ahead += [c for c in behind if c.cost.seconds * _HOPE <= original.cost.seconds]
    hopeful = [*ahead, *(c for c in behind if can_time and c not in ahead and _may_be_underrated(c, optimiser))]
    reason = "no form is predicted to be faster than the model's own calls"
    for candidate in hopeful:
        if (form := next(optimiser.finished([candidate]), None)) is None:
            continue
        if can_time:
            form = _with_best_kernels(optimiser, candidate, form)
        if not can_time or _is_sure(optimiser, candidate):
            return form
        optimiser.progress("timing the form against the original")
        times = _timed(optimiser, _baseline(optimiser, original), form)
        if times is None:
            return form.noted("not timed against the original, as that fails on the example")
        before, after = map(duration, times)
        if times[0] >= times[1] * (_gain_to_show(candidate, original) if candidate in ahead else _TO_OVERRULE_LOSS):
            return form.noted(f"measured {after}, against {before} for the original")
        reason = f"the original took {before}, and the best form {after}"
        break
    return next(optimiser.finished([original])).noted(f"nothing was gained: {reason}")


def _with_best_kernels(optimiser: Optimiser, candidate: Priced, form: Form) -> Form:
    """Whether the library or a kernel is faster at a small product differs from one processor to the next."""
    for rival in optimiser.finished(optimiser.rivals(candidate)):
        optimiser.progress("timing a kernel's product against the library's")
        times = _timed(optimiser, optimiser.trial.runner(form.source), rival)
        if times and times[0] > _TO_CHANGE_KERNELS * times[1]:
            form = rival
    return form


def _gain_to_show(candidate: Priced, original: Priced) -> float:
    return _TO_CONFIRM if original.cost.seconds < _SLIGHT * candidate.cost.seconds else _TO_OVERRULE_GAIN


def _is_sure(optimiser: Optimiser, candidate: Priced) -> bool:
    before, graph = optimiser.original_cost.seconds, candidate.proof.right
    if len(candidate.unfused.opaque) < len(optimiser.graph.opaque) and optimiser.options.rules:
        return True  # The user's rule removes a call, which is what it was given for.
    error = _GROSS_ERROR if before < _QUICK else _ERROR
    return before > error * candidate.cost.seconds and not optimiser.is_guess(graph)


def _has_rolled_loops(graph: Hypergraph) -> bool:
    has_loops = any(isinstance(w.op, ops.Scan) for w in graph.wires)
    return has_loops and graph.transcript is not None and len(graph.transcript.calls) > len(graph.wires)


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


def _timed(optimiser: Optimiser, baseline: Callable[[], object], form: Form) -> tuple[float, float] | None:
    """The time of a call to the baseline and to the form, in the round whose gain is the median.

    They take turns, so that noise slows both alike. The least times might come from a quiet spell that only one met.
    """
    state, gpu = PythonState(optimiser.source), optimiser.costs.target.gpu
    ours = optimiser.trial.runner(form.source)
    rounds: list[tuple[float, float]] = []
    try:
        # The first calls warm the caches and build the kernels.
        try:
            baseline()
        except (RuntimeError, IndexError):
            return None
        ours()
        start = time.perf_counter()
        while len(rounds) < _ROUNDS:
            rounds.append((seconds_per_call(baseline, gpu), seconds_per_call(ours, gpu)))
            is_clear = all(before > _ERROR * after for before, after in rounds)
            is_clear |= len(rounds) > 2 and all(after > _SLIGHT * before for before, after in rounds)
            if is_clear or (len(rounds) > 2 and time.perf_counter() - start > _SECONDS):
                break
    finally:
        state.restore()
    return sorted(rounds, key=lambda times: times[0] / times[1])[(len(rounds) - 1) // 2]


def _baseline(optimiser: Optimiser, original: Priced) -> Callable[[], object]:
    """A call of the model itself where its own calls would not do: they miss a fast path, or take long to write."""
    graph, model = optimiser.graph, Original(optimiser.source)
    leaves_no_trace = not (graph.updates or Signature.of(graph).afterwards or optimiser.keep)
    if model.can_run and leaves_no_trace and (model.has_fast_path or _has_rolled_loops(graph)):
        return optimiser.trial.quiet(lambda: optimiser.source(*optimiser.args, **optimiser.kwargs))
    return optimiser.trial.runner(next(optimiser.finished([original])).source)
