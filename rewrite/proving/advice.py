"""What to try after "unknown"."""

from __future__ import annotations

from collections.abc import Iterator

from rewrite.proving.problem import Problem
from rewrite.proving.weights import unmatched
from rewrite.proving.writes import has_writes


def about_the_interface(problem: Problem) -> tuple[str, ...]:
    """For two sides whose results cannot be set against each other."""
    if any(has_writes(side.graph) for side in problem.sides):
        return ("writes=False compares the results alone, and leaves out what either side stores.",)
    return ("Wrap the two sides so that they return the same keys and plain values, or tensors alone.",)


def about_the_search(problem: Problem, ran_out: bool, is_too_large: bool) -> Iterator[str]:
    """The options that bear on a search which found nothing, the likeliest first."""
    graphs = problem.left, problem.right
    if calls := sorted({name for graph in graphs for name in graph.opaque}):
        yield f"Nothing is known of {', '.join(calls)}. rules=[Rule(..., axiom=True)] can state an equation about it."
    if unmatched(*graphs):
        yield "weights= relates the weights that only one side has."
    if problem.blind:
        yield "Models on a real device have values for their buffers, and so can give a counterexample."
    if is_too_large:
        yield "A smaller configuration of the same models can give a counterexample."
    if problem.left.sizes or problem.right.sizes:
        yield "Without dynamic_shapes the sizes are fixed, and short sums and loops can be written out."
    elif ran_out and not is_too_large:
        yield "A smaller example makes each step smaller."
    if ran_out:
        yield "A longer timeout= gives each step more time."
    if not calls:
        yield "rules= can state the equation between those two lines. With axiom=True it is taken on your word."
