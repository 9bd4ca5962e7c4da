"""What two graphs take and give: differences that need no evaluation."""

from __future__ import annotations

from hypergraph.deadline import Deadline
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from rewrite.capturing import Signature
from rewrite.proving.locating import describe
from rewrite.proving.points import Run, effort
from rewrite.proving.problem import MOST_EFFORT, Problem
from rewrite.proving.results import conflict
from rewrite.proving.sampling import ORDINARY
from rewrite.proving.verdict import Counterexample
from rules.conventions import real, size_range, type_name


def require_same_inputs(left: Hypergraph, right: Hypergraph) -> None:
    if [*map(real, left.inputs)] != [*map(real, right.inputs)]:
        a, b = (", ".join(map(type_name, graph.inputs)) or "nothing" for graph in (left, right))
        if a == b:
            a, b = (" and ".join(map(size_range, graph.sizes)) for graph in (left, right))
            raise RewriteError(
                f"the left side was captured for {a}, but the right side for {b}. "
                "Give dynamic_shapes the range that both have, as in Dim(name, min=2)"
            )
        raise RewriteError(
            f"the left side takes {a}, but the right side takes {b}. Give both the same inputs and sizes"
        )


def mismatch(problem: Problem, deadline: Deadline) -> Counterexample | str | None:
    """A counterexample if the results differ in number or type, or else the reason why they cannot be compared."""
    left, right = graphs = problem.left, problem.right
    written = [[target.op.label for target, _ in graph.updates] for graph in graphs]
    same_outputs = [x.type for x in left.outputs] == [x.type for x in right.outputs]
    given = [side.graph for side in problem.sides]
    if (same_outputs or any(Signature.of(graph).afterwards for graph in given)) and (reason := conflict(*given)):
        return reason
    if same_outputs:
        if [target for target, _ in left.updates] == [target for target, _ in right.updates]:
            return None
        return f"the left side writes to {written[0] or 'nothing'} and the right side to {written[1] or 'nothing'}"
    listed = [", ".join(map(type_name, side.graph.outputs)) or "nothing" for side in problem.sides]
    finding = f"The left side returns {listed[0]}, and the right side returns {listed[1]}."
    for sizes in problem.sampler.telling_sizes():
        if effort(problem.sampler.leaves, sizes) > MOST_EFFORT:
            point = problem.sampler.zeros(sizes)
        else:
            point = problem.sampler.given(problem.sampler.draw(ORDINARY, sizes, 0))
        types = [[(Run(point, deadline).shape(x.shape), x.dtype) for x in graph.outputs] for graph in graphs]
        if types[0] != types[1] and left.results and right.results:
            k = next((k for k, (a, b) in enumerate(zip(*types, strict=False)) if a != b), -1)
            where = describe(graphs, [graph.results[k].wire for graph in graphs])
            return problem.counterexample(point, where, deadline, finding=finding)
    return finding
