"""What a verdict says of Triton kernels: whether a result depends on what a kernel leaves open, and its breaches."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from hypergraph.deadline import Deadline, OutOfTime
from hypergraph.evaluate import Values
from hypergraph.wire import walk
from rewrite.lifting import BREACH, UNDEFINED, cause_of
from rewrite.proving.gaps import largest
from rewrite.proving.locating import describe
from rewrite.proving.points import Run, Undefined
from rewrite.proving.problem import MOST_EFFORT, Problem
from rewrite.proving.verdict import Verdict

_CLOSE = 1e-6


def left_open(problem: Problem, deadline: Deadline) -> Verdict | None:
    """The verdict, if a result depends on something undefined, or if that cannot be found out."""
    graphs = problem.left, problem.right
    sides = [[w for w in walk(x.wire for x in graph.results) if cause_of(w)] for graph in graphs]
    if not (leaves := [*sides[0], *sides[1]]):
        return None
    reason = "the graphs could not be evaluated"
    sizes = problem.sampler.sizes(3)
    with contextlib.suppress(OutOfTime):
        if problem.effort(sizes) <= MOST_EFFORT and (ordinary := problem.ordinary(sizes, deadline)):
            point, run = ordinary
            for leaf in leaves:
                for value in _other_values(point.values[leaf]):
                    entry = _first_change(problem, run, Run(point.with_values({leaf: value}), deadline))
                    if entry is not None:
                        where = describe(graphs, [graph.results[entry[0]].wire for graph in graphs])
                        finding = f"That reaches {problem.result_name(entry[0])} at {entry[1]}."
                        example = problem.counterexample(point, where, deadline, finding=finding)
                        return Verdict(
                            "different", f"a result is not defined: {cause_of(leaf)}", counterexample=example
                        )
            if set(sides[0]).isdisjoint(sides[1]):
                return None
            reason = "both sides have it"
    if all(w.dtype == "bool" and not w.shape for w in leaves) and set(sides[0]).isdisjoint(sides[1]):
        return None  # These are an autotuner's choices, which a proof covers one by one.
    causes = "".join(f"\n  {cause_of(w)}" for w in dict.fromkeys(leaves))
    return Verdict("unknown", f"a result may depend on the following, and {reason}:{causes}")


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
