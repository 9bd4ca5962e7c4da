"""`equivariant`: whether acting on a model's inputs is the same as acting on its outputs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hypergraph import build as b
from hypergraph.dtypes import is_float
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph, is_effect
from hypergraph.index import Ix, nonnegative
from hypergraph.wire import Array
from rewrite.capturing import Signature, capture
from rewrite.comparing.findings import Ruling
from rewrite.comparing.graphs import fed, from_two_up
from rewrite.comparing.options import Axes, marked_axes, require_timeout
from rewrite.comparing.sliding import Move, slide
from rewrite.proving import Verdict, prove
from rewrite.proving.deadline import Deadline, OutOfTime
from rewrite.proving.interfaces import sizes_covered
from rewrite.proving.sides import Call, Side
from rules import checker
from rules.proof import Proof

_KINDS = '"permutations", "shifts", a list of positions, a function of a tensor, or a pair of such functions'


def equivariant(
    model: Any,
    args: tuple[Any, ...] = (),
    action: Any = None,
    *,
    axis: Axes = None,
    output_axis: Axes = None,
    invariant: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    timeout: float = 60,
) -> Verdict:
    """Prove `model(action(x)) == action(model(x))` for all inputs and weights, or refute it, or say "unknown".

    `action` is "permutations" (all of them), "shifts" (all circular ones) or a list of positions, each along
    `axis`; or a function of tensors; or a pair of those, for the inputs and the outputs. With `invariant`, the
    outputs must stay as they are. The verdict's left side acts first, and its right side acts last.
    """
    require_timeout(timeout)
    call = Call(args, kwargs, dynamic_shapes)
    side = Side(model, call.capture(model))
    if not side.graph.inputs or not side.graph.outputs:
        raise RewriteError("equivariance needs a model that takes and returns tensors")
    if invariant and output_axis is not None:
        raise RewriteError("invariant=True leaves the outputs alone, so it takes no output_axis")
    pair = tuple(action) if isinstance(action, tuple | list) and len(action) == 2 else ()
    if callable(action) or (pair and callable(pair[0]) and (pair[1] is None or callable(pair[1]))):
        if axis is not None or output_axis is not None:
            raise RewriteError("an action that is a function chooses its own axes, so leave out axis=")
        before, after = (action, action) if callable(action) else pair
        return Ruling.of(_under_functions(side, call, before, None if invariant else after, timeout))
    action = action if isinstance(action, str) else _positions(action)
    if isinstance(action, str) and action.removesuffix("s") not in ("permutation", "shift"):
        raise RewriteError(f"there is no action called {action!r}. Give {_KINDS}.")
    if axis is None:
        first = side.graph.inputs[0]
        tokens = len(first.shape) > 1 and is_float(first.dtype) and "shift" not in action
        axis = max(len(first.shape) - 1 - tokens, 0)
    return Ruling.of(_AlongAxis(side, call, axis, output_axis, invariant, Deadline(timeout)).decide(action))


class _AlongAxis:
    def __init__(
        self, side: Side, call: Call, axis: Axes, output_axis: Axes, invariant: bool, deadline: Deadline
    ) -> None:
        self.side, self.call, self.deadline, self.invariant = side, call, deadline, invariant
        graph = side.graph
        self.inward = marked_axes([w.shape for w in graph.inputs], axis, "axis", "input")
        self.length: Ix = next(w.shape[k] for w, k in zip(graph.inputs, self.inward, strict=True) if k is not None)
        self.outward: list[int | None] = [None] * len(graph.outputs)
        if not invariant:
            default = axis if isinstance(axis, int) else next(k for k in axis or () if k is not None)
            chosen = default if output_axis is None else output_axis
            hint = " Name it with output_axis=, or pass invariant=True."
            shapes = [x.shape for x in graph.outputs]
            self.outward = marked_axes(shapes, chosen, "output_axis", "output", self.length, hint)

    def decide(self, action: str | list[int]) -> Verdict:
        n = self.length
        if isinstance(action, str):
            moves = {"the circular shift by one place": _shift} if n != 1 else {"the identity": lambda x, _: x}
            if action.startswith("shift"):
                return self._under(moves, "every circular shift", "the shift by one place generates them")
            if n not in (1, 2):
                moves["the swap of the first two positions"] = _swap
            return self._under(moves, "every permutation", "a shift and a swap generate them")
        if not isinstance(n, int):
            raise RewriteError(f"a list of positions needs an axis of fixed size, not {n}. Leave out dynamic_shapes.")
        if not all(-n <= i < n for i in action):
            raise RewriteError(f"the action's positions must lie on an axis of size {n}")
        listed = [i % n for i in action]
        if sorted(listed) == list(range(n)) and len(_runs(listed)) > 4:
            whole = copy.copy(self)
            whole.deadline = self.deadline.share(0.5)
            if verdict := whole.decide("permutations"):
                return verdict
        return self._under({"the reindexing": lambda x, k: _taken(x, k, listed)}, "the reindexing", "")

    def _under(self, moves: Mapping[str, Move], what: str, why: str) -> Verdict:
        graph = self.side.graph
        if not nonnegative(self.length - 2) and self.length != 1:
            # An axis of length one has nothing to permute.
            graph = from_two_up(graph, self.length)
            self.length = next(w.shape[k] for w, k in zip(graph.inputs, self.inward, strict=True) if k is not None)
        claims = {name: self._claim(graph, move) for name, move in moves.items()}
        sides = [_joined([claim[k] for claim in claims.values()]) for k in (0, 1)]
        marked = {w: k for w, k in zip(graph.inputs, self.inward, strict=True) if k is not None}
        keeps_length = all(move(w.array, k).shape == w.shape for move in moves.values() for w, k in marked.items())
        proof = None
        if keeps_length and not any(map(is_effect, graph.wires)):
            with contextlib.suppress(OutOfTime):
                claim = Proof(sides[0], sides[1], conventions=True)
                proof = slide(claim, list(moves.values()), marked, self.deadline.share(0.6))
        if proof:
            assumptions = (sizes_covered(*sides), *checker.check(proof))
            verdict = Verdict("equal", f"for all inputs and weights; proved in {len(proof.steps)} steps", proof)
            verdict = dataclasses.replace(verdict, assumptions=assumptions)
        else:
            verdict = _proved(sides, self.side, self.call, self.deadline.left)
        moved = ", ".join(
            f"axis {k} of {kind} {number}"
            for kind, axes in (("input", self.inward), ("output", self.outward))
            for number, k in enumerate(axes)
            if k is not None
        )
        verb = "is invariant under" if self.invariant else "commutes with"
        if verdict.status == "equal":
            reason = f"the model {verb} {what}{f' ({why})' * bool(why)}, {verdict.reason}"
        else:
            reason = f"whether the model {verb} {what}: {verdict.reason}"
            for name, claim_sides in claims.items() if verdict.counterexample else ():
                alone = verdict if len(claims) == 1 else _proved(claim_sides, self.side, self.call, self.deadline.left)
                if alone.counterexample:
                    verdict, reason = alone, f"it is not true that the model {verb} {name}"
                    break
        return dataclasses.replace(verdict, reason=reason, assumptions=(f"moved: {moved}", *verdict.assumptions))

    def _claim(self, graph: Hypergraph, move: Move) -> tuple[Hypergraph, Hypergraph]:
        def acted(arrays: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
            return [x if k is None else move(x, k) for x, k in zip(arrays, axes, strict=True)]

        inputs = acted([w.array for w in graph.inputs], self.inward)
        return _sides(
            graph, _model_for(inputs, graph, self.side, self.call), inputs, acted(graph.outputs, self.outward)
        )


def _under_functions(
    side: Side, call: Call, before: Callable[..., Any], after: Callable[..., Any] | None, timeout: float
) -> Verdict:
    graph = side.graph
    if graph.sizes:
        raise RewriteError('an action that is a function needs fixed sizes. Use "permutations" or "shifts" for all.')
    inputs = _applied(before, [w.array for w in graph.inputs], "inputs")
    outputs = _applied(after, graph.outputs, "outputs") if after else graph.outputs
    verdict = _proved(_sides(graph, _model_for(inputs, graph, side, call), inputs, outputs), side, call, timeout)
    claim = f"the model {'commutes with' if after else 'is invariant under'} the action"
    lead = {"equal": f"{claim}, ", "different": f"it is not true that {claim}: ", "unknown": f"whether {claim}: "}
    return dataclasses.replace(verdict, reason=lead[verdict.status] + verdict.reason)


def _applied(function: Callable[..., Any], arrays: Sequence[Array], what: str) -> list[Array]:
    """A function of all the arrays, or failing that of each."""
    examples = [_example(x) for x in arrays]
    try:
        try:
            with torch.no_grad():
                function(*examples)
            groups = [range(len(arrays))]
        except TypeError:
            groups = [range(k, k + 1) for k in range(len(arrays))]
        graphs = [capture(function, tuple(examples[k] for k in group)) for group in groups]
    except Exception as error:  # The user's function may fail in any way.
        raise RewriteError(f"the action cannot be applied to the model's {what}: {error}") from error
    if any(graph.effects or graph.weights for graph in graphs):
        raise RewriteError("the action must be a fixed function, with no weights and no randomness")
    parts = [fed(graph, [arrays[k] for k in group]).outputs for graph, group in zip(graphs, groups, strict=True)]
    result = list(itertools.chain(*parts))
    if len(result) != len(arrays):
        raise RewriteError(f"the action turns the model's {len(arrays)} {what} into {len(result)} tensors")
    return result


def _example(x: Array) -> Tensor:
    return torch.zeros([n for n in x.shape if isinstance(n, int)], dtype=getattr(torch, x.dtype))


def _model_for(inputs: Sequence[Array], graph: Hypergraph, side: Side, call: Call) -> Hypergraph:
    """The model's graph for the inputs after the action, which may have changed their shapes."""
    if [x.type for x in inputs] == [w.type for w in graph.inputs]:
        return graph
    if not (tensors := call.tensors(graph)):
        raise RewriteError("the action changes the inputs' shapes, which needs a module or a function to capture")
    args, kwargs = Signature.of(graph).call([_example(x).to(t.device) for x, t in zip(inputs, tensors, strict=True)])
    return capture(side.model, args, kwargs=kwargs)


def _sides(
    graph: Hypergraph, model: Hypergraph, inputs: Sequence[Array], outputs: Sequence[Array]
) -> tuple[Hypergraph, Hypergraph]:
    first = dataclasses.replace(fed(model, inputs), inputs=graph.inputs, meta=graph.meta, updates=())
    return first, dataclasses.replace(graph, outputs=tuple(outputs), updates=())


def _joined(graphs: Sequence[Hypergraph]) -> Hypergraph:
    origins = {wire: origin for graph in graphs for wire, origin in graph.origins.items()}
    return dataclasses.replace(graphs[0], outputs=tuple(x for g in graphs for x in g.outputs), origins=origins)


def _proved(sides: Sequence[Hypergraph], side: Side, call: Call, seconds: float) -> Verdict:
    verdict = prove(sides[0], sides[1], call.args, kwargs=call.kwargs, timeout=max(seconds, 0.5))
    if example := verdict.counterexample:
        state = side.whole_state(example.state)
        return dataclasses.replace(verdict, counterexample=dataclasses.replace(example, state=state, right_state=state))
    return verdict


def _positions(action: Any) -> list[int]:
    try:
        listed = [operator.index(i) for i in (action.tolist() if isinstance(action, Tensor | np.ndarray) else action)]
    except TypeError:
        listed = []
    if not listed:
        raise RewriteError(f"the action must be {_KINDS}, not {action!r:.60}")
    return listed


# These are spelled as concatenations, as the checker can split a sum into ranges at any length.
def _shift(x: Array, k: int) -> Array:
    n = x.shape[k]
    return b.concat([x.narrow(k, n - 1, 1), x.narrow(k, 0, n - 1)], k)


def _swap(x: Array, k: int) -> Array:
    return b.concat([x.narrow(k, 1, 1), x.narrow(k, 0, 1), x.narrow(k, 2, x.shape[k] - 2)], k)


def _taken(x: Array, k: int, listed: Sequence[int]) -> Array:
    return b.concat([x.narrow(k, *run) for run in _runs(listed)], k)


def _runs(listed: Sequence[int]) -> list[tuple[int, int, int]]:
    """The positions as arithmetic progressions: a start, a length and a step for each."""
    runs: list[tuple[int, int, int]] = []
    for i in listed:
        start, length, step = runs[-1] if runs else (0, 0, 0)
        if length == 1 and abs(i - start) <= 1:
            runs[-1] = (start, 2, i - start)
        elif length > 1 and i == start + length * step:
            runs[-1] = (start, length + 1, step)
        else:
            runs.append((i, 1, 1))
    return runs
