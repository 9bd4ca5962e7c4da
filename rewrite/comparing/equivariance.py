"""`equivariant`: whether acting on a model's inputs is the same as acting on its outputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hypergraph import build as b
from hypergraph.deadline import Deadline, OutOfTime, require_timeout
from hypergraph.dtypes import is_float
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph, is_effect
from hypergraph.index import Ix, nonnegative
from hypergraph.wire import Array
from rewrite.capturing import Signature
from rewrite.capturing.lock import holding_lock
from rewrite.comparing import actions
from rewrite.comparing.actions import KINDS, Move
from rewrite.comparing.cuts import captured
from rewrite.comparing.findings import Ruling
from rewrite.comparing.graphs import fed, from_two_up
from rewrite.comparing.options import Axes, marked_axes
from rewrite.comparing.sliding import Marked, slide, with_draws_as_inputs
from rewrite.proving import Verdict, prove
from rewrite.proving.points import Run, Undefined, effort
from rewrite.proving.sampling import ORDINARY, Sampler
from rewrite.proving.sides import Call, Side
from rules import checker
from rules.conventions import sizes_covered
from rules.proof import Proof, ProofError

_SHIFT, _SWAP = "the circular shift by one place", "the swap of the first two positions"
_Sides = tuple[Hypergraph, Hypergraph]


@holding_lock()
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
    if invariant and output_axis is not None:
        raise RewriteError("invariant=True leaves the outputs alone, so it takes no output_axis")
    call = Call(args, kwargs, dynamic_shapes)
    question = _Question(Side(model, captured(model, call)), call, Deadline(timeout))
    graph = question.side.graph
    if not graph.inputs or not graph.outputs:
        raise RewriteError("equivariance needs a model that takes and returns tensors")
    pair = tuple(action) if isinstance(action, tuple | list) and len(action) == 2 else ()
    if callable(action) or (pair and callable(pair[0]) and (pair[1] is None or callable(pair[1]))):
        if axis is not None or output_axis is not None:
            raise RewriteError("an action that is a function chooses its own axes, so leave out axis=")
        before, after = (action, action) if callable(action) else pair
        return Ruling.of(question.under_functions(before, None if invariant else after))
    action = action.removesuffix("s") if isinstance(action, str) else actions.positions_in(action)
    if isinstance(action, str) and action not in ("permutation", "shift"):
        raise RewriteError(f"there is no action called {action!r}. Give {KINDS}.")
    if axis is None:
        first = graph.inputs[0]
        from_the_end = 2 if is_float(first.dtype) and action != "shift" else 1
        axis = max(len(first.shape) - from_the_end, 0)
    inward = marked_axes([w.shape for w in graph.inputs], axis, "axis", "input")
    along = _Along(question, graph, inward, [None] * len(graph.outputs))
    if not invariant:
        default = axis if isinstance(axis, int) else next(k for k in axis if k is not None)
        chosen, shapes = default if output_axis is None else output_axis, [x.shape for x in graph.outputs]
        hint = " Name it with output_axis=, or pass invariant=True."
        along.outward = marked_axes(shapes, chosen, "output_axis", "output", along.length, hint)
    return Ruling.of(along.decide(action))


@dataclass
class _Question:
    side: Side
    call: Call
    deadline: Deadline

    @property
    def device(self) -> Any:
        return next((x.device for x in self.call.tensors(self.side.graph)), "cpu")

    def under_functions(self, before: Callable[..., Any], after: Callable[..., Any] | None) -> Verdict:
        graph = self.side.graph
        if graph.sizes:
            raise RewriteError('an action that is a function needs fixed sizes. "permutations" and "shifts" do not.')
        results = [b.argument(k, x.shape, x.dtype) for k, x in enumerate(graph.outputs)]
        inputs = actions.applied(before, [w.array for w in graph.inputs], "inputs", self.device)
        acted = actions.applied(after, results, "outputs", self.device) if after else results
        last = Hypergraph(tuple(x.wire for x in results), tuple(acted))
        inward, outward = actions.as_positions(graph.inputs, inputs), actions.as_positions(last.inputs, acted)
        if inward and outward and len(inward[1]) == 1 and outward[1] <= inward[1]:
            along, (listed,) = _Along(self, graph, inward[0], outward[0]), inward[1]
            if along.has_one_length and (verdict := along.by_sliding_list(listed)):
                return verdict
        verdict = self.proved(self.sides(graph, inputs, fed(last, graph.outputs).outputs), 1)
        unmoved = acted == results
        return _worded(verdict, f"the model {'is invariant under' if unmoved else 'commutes with'} the action")

    def sides(self, graph: Hypergraph, inputs: Sequence[Array], outputs: Sequence[Array]) -> _Sides:
        """The model after the action on the inputs, and the action on its outputs."""
        model = graph
        if [x.type for x in inputs] != [w.type for w in graph.inputs]:
            if graph.sizes:
                raise RewriteError("an action that changes the inputs' shapes needs fixed sizes")
            args, kwargs = Signature.of(graph).call([actions.example(x, self.device) for x in inputs])
            model = captured(self.side.model, Call(args, kwargs))
        first = dataclasses.replace(fed(model, inputs), inputs=graph.inputs, meta=graph.meta, updates=())
        return first, dataclasses.replace(graph, outputs=tuple(outputs), updates=())

    def proved(self, sides: _Sides, share: float) -> Verdict:
        seconds = max(self.deadline.left * share, 0.5)
        verdict = prove(*sides, self.call.args, kwargs=self.call.kwargs, timeout=seconds)
        if example := verdict.counterexample:
            state = self.side.whole_state(example.state)
            example = dataclasses.replace(example, state=state, right_state=state)
        return dataclasses.replace(verdict, counterexample=example)


@dataclass
class _Along:
    """An action along one axis of some inputs and outputs."""

    question: _Question
    graph: Hypergraph
    inward: list[int | None]
    outward: list[int | None]

    @property
    def _lengths(self) -> list[Ix]:
        shapes = [*(w.shape for w in self.graph.inputs), *(x.shape for x in self.graph.outputs)]
        return [shape[k] for shape, k in zip(shapes, (*self.inward, *self.outward), strict=True) if k is not None]

    @property
    def length(self) -> Ix:
        return self._lengths[0]

    @property
    def _marked(self) -> Marked:
        return {w: frozenset([k]) for w, k in zip(self.graph.inputs, self.inward, strict=True) if k is not None}

    @property
    def has_one_length(self) -> bool:
        return len(set(self._lengths)) == 1

    def decide(self, action: str | list[int]) -> Verdict:
        n = self.length
        if isinstance(action, str):
            if n != 1 and not nonnegative(n - 2):
                # An axis of length one has nothing to permute.
                self.graph = from_two_up(self.graph, n)
            moves, what = self._generators(action)
            return self._by_sliding(moves, what) or self._by_prover(moves, what)
        if not isinstance(n, int):
            raise RewriteError(f"a list of positions needs an axis of fixed size, not {n}. Leave out dynamic_shapes.")
        if not all(-n <= i < n for i in action):
            raise RewriteError(f"the action's positions must lie on an axis of size {n}")
        listed, what = [i % n for i in action], "the reindexing"
        return self.by_sliding_list(listed) or self._by_prover({what: actions.taking(listed)}, what)

    def by_sliding_list(self, listed: Sequence[int]) -> Verdict | None:
        if len(listed) != self.length:
            return None
        permutes = len(set(listed)) == len(listed)
        general = permutes and len(actions.runs(listed)) > 2 and self._by_sliding(*self._generators("permutation"))
        return general or self._by_sliding({"": actions.taking(listed)}, "the reindexing", permutes)

    def _generators(self, group: str) -> tuple[dict[str, Move], str]:
        if group == "shift":
            return {_SHIFT: actions.shift}, "every circular shift (the shift by one place generates them)"
        moves: dict[str, Move] = {_SHIFT: actions.shift} | ({} if self.length in (1, 2) else {_SWAP: actions.swap})
        return moves, "every permutation (a shift and a swap generate them)"

    def _by_sliding(self, moves: Mapping[str, Move], what: str, permutes: bool = True) -> Verdict | None:
        graph, marked, deadline = self.graph, self._marked, self.question.deadline.share(0.5)
        if permutes:
            graph, marked = with_draws_as_inputs(graph, marked, self.length)
        if any(map(is_effect, graph.wires)):
            return None
        sides = _joined([self._claim(graph, marked, move) for move in moves.values()])
        proof = None
        with contextlib.suppress(OutOfTime, ProofError):
            if not _plainly_differ(sides, deadline):
                proof = slide(Proof(*sides, conventions=True), list(moves.values()), marked, self.length, deadline)
        if proof is None:
            return None
        reason, notes = f"for all inputs and weights; proved in {len(proof.steps)} steps", []
        if graph is not self.graph:
            reason = f"in distribution, {reason}"
            notes.append("each draw is an input of the proof, and is permuted too, which keeps its distribution")
        assumptions = (sizes_covered(*sides), *checker.check(proof), *notes)
        return self._stated(Verdict("equal", reason, proof, assumptions=assumptions), what)

    def _by_prover(self, moves: Mapping[str, Move], what: str) -> Verdict:
        claims = {name: self._claim(self.graph, self._marked, move) for name, move in moves.items()}
        verdicts: list[Verdict] = []
        for name, claim in claims.items():
            verdicts.append(self.question.proved(claim, 1 / (len(claims) - len(verdicts))))
            if verdicts[-1].status == "different":
                return self._stated(verdicts[-1], name)
        if len(claims) > 1 and all(verdicts):
            verdicts = [self.question.proved(_joined([*claims.values()]), 1)]
            if verdicts[0].status == "different":
                # Side by side, the two moves share their draws, which each alone need not.
                verdicts = [Verdict("unknown", "each generator was proved alone, but with another matching of draws")]
        return self._stated(next((verdict for verdict in verdicts if not verdict), verdicts[0]), what)

    def _claim(self, graph: Hypergraph, marked: Marked, move: Move) -> _Sides:
        inputs = [functools.reduce(move, sorted(marked.get(w, ())), w.array) for w in graph.inputs]
        outputs = [x if k is None else move(x, k) for x, k in zip(graph.outputs, self.outward, strict=True)]
        return self.question.sides(graph, inputs, outputs)

    def _stated(self, verdict: Verdict, what: str) -> Verdict:
        groups = (("input", self.inward), ("output", self.outward))
        moved = [f"axis {k} of {kind} {i}" for kind, axes in groups for i, k in enumerate(axes) if k is not None]
        verb = "is invariant under" if all(k is None for k in self.outward) else "commutes with"
        verdict = dataclasses.replace(verdict, assumptions=(f"moved: {', '.join(moved)}", *verdict.assumptions))
        return _worded(verdict, f"the model {verb} {what}")


def _worded(verdict: Verdict, claim: str) -> Verdict:
    lead = {"equal": f"{claim}, ", "different": f"it is not true that {claim}: ", "unknown": f"whether {claim}: "}
    return dataclasses.replace(verdict, reason=lead[verdict.status] + verdict.reason)


def _joined(claims: Sequence[_Sides]) -> _Sides:
    def side(graphs: Sequence[Hypergraph]) -> Hypergraph:
        origins = {wire: origin for graph in graphs for wire, origin in graph.origins.items()}
        return dataclasses.replace(graphs[0], outputs=tuple(x for g in graphs for x in g.outputs), origins=origins)

    return side([left for left, _ in claims]), side([right for _, right in claims])


def _plainly_differ(sides: _Sides, deadline: Deadline) -> bool:
    """One evaluation, which saves looking for a proof of what is false."""
    sampler = Sampler(sides, {}, {}, {})
    sizes = sampler.sizes(5)
    with contextlib.suppress(Undefined):
        if effort(sampler.wires, sizes) < 2e7:
            run = Run(sampler.draw(ORDINARY, sizes, 0), deadline)
            pairs = zip(run.results(sides[0].outputs), run.results(sides[1].outputs), strict=True)
            return not all(np.allclose(x, y, rtol=1e-4, atol=1e-6, equal_nan=True) for x, y in pairs)
    return False
