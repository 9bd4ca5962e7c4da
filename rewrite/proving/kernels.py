"""What a verdict says of Triton kernels: whether a result depends on what a kernel leaves open, and its breaches."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from torch import Tensor

from hypergraph import ops
from hypergraph.build import HOLDS
from hypergraph.deadline import Deadline, OutOfTime
from hypergraph.dtypes import is_float
from hypergraph.evaluate import Values
from hypergraph.index import Ix, Shape, nonnegative
from hypergraph.wire import Array, Wire, walk
from rewrite.lifting import BREACH, UNDEFINED, cause_of
from rewrite.proving.gaps import largest
from rewrite.proving.locating import describe
from rewrite.proving.points import Run, Undefined
from rewrite.proving.problem import MOST_EFFORT, Problem
from rewrite.proving.verdict import Counterexample, Verdict

_CLOSE = 1e-6
_MOST_VISITS = 10_000


def left_open(problem: Problem, deadline: Deadline) -> Verdict | None:
    """The verdict, if a result depends on something undefined, or if that cannot be found out."""
    graphs = problem.left, problem.right
    sides = [[w for w in walk(x.wire for x in graph.results) if cause_of(w)] for graph in graphs]
    if not (leaves := [*sides[0], *sides[1]]):
        return None
    sizes, reason = problem.sampler.sizes(3), "the graphs could not be evaluated"
    with contextlib.suppress(OutOfTime):
        if problem.effort(sizes) <= MOST_EFFORT and (ordinary := problem.ordinary(sizes, deadline)):
            point, run = ordinary
            for leaf in leaves:
                for value in _other_values(point.values[leaf]):
                    if entry := _first_change(problem, run, Run(point.with_values({leaf: value}), deadline)):
                        return _different(
                            problem, leaf, *entry, partial(problem.counterexample, point, deadline=deadline)
                        )
            if set(sides[0]).isdisjoint(sides[1]):
                return None
            reason = "both sides have it"
    for number, x in enumerate(problem.results):
        for corner in _corners(x.shape):
            if found := _undefined_at(x.wire, x.at(corner)):
                given = problem.sides[0].graph, problem.sides[1].graph
                states = problem.sides[0].state, problem.sides[1].state
                example = partial(Counterexample, problem.call.args, problem.call.kwargs or {}, *states, graphs=given)
                return _different(problem, found, number % len(problem.left.results), corner, example)
    if all(w.dtype == "bool" and not w.shape for w in leaves) and set(sides[0]).isdisjoint(sides[1]):
        return None  # These are an autotuner's choices, which a proof covers one by one.
    causes = "".join(f"\n  {cause_of(w)}" for w in dict.fromkeys(leaves))
    return Verdict("unknown", f"a result may depend on the following, and {reason}:{causes}")


def _different(
    problem: Problem, leaf: Wire, result: int, entry: Sequence[Ix], example: Callable[..., Counterexample]
) -> Verdict:
    graphs = problem.left, problem.right
    where = describe(graphs, [graph.results[result].wire for graph in graphs])
    found = example(where=where, finding=f"That reaches {problem.result_name(result)} at {list(entry)}.")
    return Verdict("different", f"a result is not defined: {cause_of(leaf)}", counterexample=found)


def _corners(shape: Shape) -> list[Shape]:
    """The last entry and the first. Offsets overflow, and tiles are ragged, at the far end."""
    return list(dict.fromkeys([tuple(n - 1 for n in shape), (0,) * len(shape)])) if 0 not in shape else []


def _undefined_at(root: Wire, entry: Shape) -> Wire | None:
    """An undefined leaf that certainly enters one entry of a wire. It needs no values, so it works at any size."""
    pending = [(root, entry)]
    seen: set[tuple[Wire, Shape]] = set()
    while pending and len(seen) < _MOST_VISITS:
        wire, at = place = pending.pop()
        if place in seen or not is_float(wire.dtype):
            continue
        seen.add(place)
        if cause_of(wire):
            return wire
        operands, batch = wire.operands, at[: wire.batch_rank]
        if wire.op == ops.Map("where"):
            truth = _truth(operands[0], at)
            pending += [] if truth is None else [(x.wire, x.at(at)) for x in [operands[1 if truth else 2]]]
        elif isinstance(wire.op, ops.Concat):
            starts = itertools.accumulate((x.shape[-1] for x in operands), initial=0)
            offsets = ((x, at[-1] - start) for x, start in zip(operands, starts, strict=False))
            pending += [
                (x.wire, x.at((*batch, k))) for x, k in offsets if nonnegative(k) and nonnegative(x.shape[-1] - 1 - k)
            ]
        elif isinstance(wire.op, ops.Map | ops.Cast | ops.Contract | ops.Reduce):
            pending += [
                (x.wire, x.at(batch + inner)) for x in operands for inner in _corners(x.shape[wire.batch_rank :])
            ]
    return None


def _truth(mask: Array, entry: Shape) -> bool | None:
    """One entry of a mask, if positions alone decide it."""
    at = mask.at(entry)
    if mask.wire is HOLDS and isinstance(at[0], int):
        return at[0] >= 0
    if mask.wire.op in (ops.Map("and"), ops.Map("or")) and None not in (
        parts := [_truth(x, at) for x in mask.wire.operands]
    ):
        return all(parts) if mask.wire.op.label == "and" else any(parts)
    return None


def _other_values(values: Values) -> Iterator[Values]:
    """Memory may hold anything. Even a product with zero does not hide a NaN."""
    if values.dtype.kind == "f":
        yield from (np.full_like(values, x) for x in (np.nan, 1e3, -1e3))
    else:
        yield np.asarray(values == 0, values.dtype)


def _first_change(problem: Problem, before: Run, after: Run) -> tuple[int, list[int]] | None:
    """The number of a result, and an entry of it."""
    for k, x in enumerate(problem.results):
        try:
            (a,), (b,) = before.results([x]), after.results([x])
        except Undefined:
            return k % len(problem.left.results), []
        changed = ~np.isclose(a * 1.0, b * 1.0, rtol=0, atol=_CLOSE * largest(a, b), equal_nan=True)
        if changed.any():
            return k % len(problem.left.results), [*map(int, np.argwhere(changed)[0])]
    return None


def with_breaches(verdict: Verdict, problem: Problem) -> Verdict:
    """The verdict with every breach beside it, and with no undefined leaf among its weights."""
    notes = dict.fromkeys(line for side in problem.sides for line in side.graph.assumptions)
    breaches = [line for line in notes if line.startswith(BREACH) and line.removeprefix(BREACH) not in verdict.reason]
    unread = [
        line for line in notes if verdict.status == "unknown" and ("is unrolled" in line or "stays a call" in line)
    ]
    example = verdict.counterexample
    if example:
        example = dataclasses.replace(example, state=_own(example.state), right_state=_own(example.right_state))
    return dataclasses.replace(
        verdict,
        reason="\n".join([verdict.reason, *(f"Note that {line}." for line in unread)]),
        counterexample=example,
        warnings=(*verdict.warnings, *breaches),
        unmatched=tuple(name for name in verdict.unmatched if UNDEFINED not in name),
    )


def _own(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x for name, x in state.items() if not name.startswith(UNDEFINED)}
