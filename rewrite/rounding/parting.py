"""Warnings for two models that are equal over the reals, and that part in floats on an example."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hypergraph.deadline import Deadline, OutOfTime
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from rewrite.rounding.estimating import estimate, results_of_code
from rewrite.rounding.widening import real_entries, relative_error, widened

_WORSE = 8
"""A side is singled out if its error is this many times the other's."""
_MASKED = -3e38
"""`finfo.min` and −∞ are one mask value."""


@dataclass
class Trace:
    """One side on the example. `results` are what the model itself gave, for each result of its graph."""

    name: str
    graph: Hypergraph
    inputs: Sequence[Tensor]
    state: Mapping[str, Tensor]
    results: Sequence[Tensor]

    @cached_property
    def truths(self) -> list[Tensor]:
        return [real_entries(x).cpu() for x in results_of_code(widened(self.graph), self.inputs, self.state)]

    def cause(self, number: int, deadline: Deadline) -> str:
        """The operation to blame for the error of one result."""
        graph = Hypergraph(self.graph.inputs, (self.graph.results[number],), origins=self.graph.origins)
        try:
            found = estimate(graph, self.inputs, self.state, with_weights=False, deadline=deadline)
        except OutOfTime:
            return "the time ran out before the cause was found, which rewrite.precision names"
        except RewriteError as error:
            return f"the cause was not found, as {error}"
        if found.overflows:
            return str(found.overflows[0])
        if not found.sources:
            return "no single operation was found to cause it"
        first = found.sources[0]
        return f"{first.share:.0%} of that is from rounding {first.origin} to {first.dtype}"


def warning(left: Trace, right: Trace, number: int, deadline: Deadline) -> str | None:
    """What to say of one result, unless the sides agree on it up to ordinary rounding."""
    results = [side.results[number] for side in (left, right)]
    if not all(x.is_floating_point() for x in results):
        return None
    given = [*results, *left.inputs, *left.state.values(), *right.state.values()]
    eps = max(torch.finfo(x.dtype).eps for x in given if x.is_floating_point() and x.element_size() > 1)
    # Ordinary rounding costs less than a third of the digits. A result is useless once it has lost two thirds.
    ordinary, useless = eps ** (2 / 3), eps ** (1 / 3)
    lowest = max(_MASKED, torch.finfo(results[0].dtype).min)
    a, b = (_masks_as_infinities(x, lowest) for x in results)
    if min(relative_error(a, b), relative_error(b, a)) <= ordinary and torch.equal(a.isfinite(), b.isfinite()):
        return None
    # A kernel's graph may read memory that nothing wrote, which has no value.
    reference = left if left.graph.weights.keys() <= left.state.keys() else right
    truth = _masks_as_infinities(reference.truths[number], lowest)
    (least, better), (most, worse) = sorted(
        ((relative_error(a, truth), left), (relative_error(b, truth), right)), key=lambda pair: pair[0]
    )
    if least > useless:
        accuracy = f"neither side is accurate: the {better.name} {_off(least)}, and the {worse.name} {_off(most)}"
    elif most > max(ordinary, _WORSE * least):
        accuracy = f"the {worse.name} side {_off(most)}, and the {better.name} is the accurate one ({least:.1g})"
    else:
        return None
    return f"{accuracy}. On the {worse.name}, {worse.cause(number, deadline)}"


def _masks_as_infinities(x: Tensor, lowest: float) -> Tensor:
    return torch.where(x.double() <= lowest, -math.inf, x.double())


def _off(error: float) -> str:
    return f"is off by {error:.2g} of its size" if error < math.inf else "is not finite"
