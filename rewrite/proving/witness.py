"""The user's example as a witness: both models run on it before a verdict may be "equal".

A proof is about graphs. This is the net under all that lies between the user's code and its graph.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hypergraph import ops
from hypergraph.deadline import Deadline
from hypergraph.dtypes import is_float
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph
from hypergraph.wire import walk
from rewrite.capturing import Signature
from rewrite.capturing.private import TorchDispatchMode
from rewrite.proving.gaps import difference, gap, largest
from rewrite.proving.locating import describe, diverging
from rewrite.proving.padding import meets_empty_row
from rewrite.proving.points import Point, Run, Undefined, to_numpy
from rewrite.proving.problem import MOST_EFFORT, Problem
from rewrite.proving.running import CannotRun, run_copy, widened
from rewrite.proving.sides import as_pairs, to_tensor, values_of
from rewrite.proving.verdict import Counterexample, Difference, Verdict
from rewrite.proving.weights import unmatched
from rewrite.rounding.parting import Trace, warning
from rules.conventions import real

_SIDES = ("left", "right")
_CLOSE = 1e-6
"""Results this close agree. Even in float64, a stored table or a literal may have float32's rounding."""
_MARGIN = 16
"""A larger difference counts if it is this many times what noise of the size of rounding does to the results."""
_MOST_COPIED = 5e8
"""A model with more weights than this is not copied to float64."""
_MASKED = -3e38

Results = list[Tensor]


@dataclass(frozen=True)
class Testimony:
    """What the example shows. It contradicts "equal" if there are `differences` or a `finding`."""

    differences: tuple[Difference, ...] = ()
    finding: str = ""
    result: int = 0
    """The number of the first result that differs."""
    has_run: bool = True
    failure: str = ""
    """Why a model could not be run."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def contradicts(self) -> bool:
        return bool(self.differences or self.finding)


class Witness:
    """The example's inputs and the left side's weights, from which the right side's are made as the claim says."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.is_large = any(sum(x.numel() for x in side.state.values()) > _MOST_COPIED for side in problem.sides)
        self._noisy: list[tuple[list[Results], float]] = []
        """Runs of both sides with noise, each with the coarsest rounding that it met."""

    def heard(self, verdict: Verdict) -> Verdict:
        """The verdict, after both models have been run on the example."""
        if verdict.counterexample:
            return verdict
        testimony = self.testimony()
        if testimony.contradicts:
            return self._refutation(testimony, verdict)
        if not verdict.proof:
            return verdict
        if testimony.failure and self._is_invalid():
            reason = f"the example lies outside what a proof would cover, as {testimony.failure}"
            return Verdict("unknown", reason, advice=("Give an example that both sides accept.",))
        proof = dataclasses.replace(verdict.proof, notes=verdict.proof.notes + testimony.notes)
        assumptions = verdict.assumptions + testimony.notes
        return dataclasses.replace(verdict, proof=proof, assumptions=assumptions, warnings=testimony.warnings)

    def at_present_weights(self, verdict: Verdict) -> Verdict:
        """A verdict that is not "equal", with a word if the models agree as they stand, each with its own weights."""
        left, right = self.problem.sides
        theirs = self.states[1]
        is_moved = any(not x.is_meta and not x.equal(theirs[k].to(x)) for k, x in right.state.items())
        if self.problem.is_random or not (is_moved or unmatched(self.problem.left, self.problem.right)):
            return verdict
        own = Witness(self.problem)
        own.states = left.state, right.state
        testimony = own.testimony()
        if not testimony.has_run or testimony.contradicts:
            return verdict
        reason = (
            f"{verdict.reason}\nThe two models agree on the example at their present weights. The verdict is about "
            "other weights, as no map from the left's to the right's is known: give one as weights=."
        )
        return dataclasses.replace(verdict, reason=reason)

    def has_empty_row(self) -> bool:
        """Whether the example masks a whole row."""
        with contextlib.suppress(Undefined):
            return (run := self._evaluated()) is not None and meets_empty_row(run)
        return False

    def testimony(self) -> Testimony:
        problem = self.problem
        if problem.left.inputs and not (problem.call.args or problem.call.kwargs):
            return Testimony(has_run=False)
        if not problem.left.inputs and all(isinstance(side.model, Hypergraph) for side in problem.sides):
            return Testimony(has_run=False)
        try:
            own = self._results(self._as_it_is)
        except CannotRun as error:
            return Testimony(has_run=False, failure=str(error), notes=(f"the example was not tried, as {error}",))
        for number, (a, b) in enumerate(zip(*own, strict=False)):
            # Weights that are stored in other datatypes are matched all the same, and the checker lists the results'.
            if a.shape != b.shape or (a.dtype != b.dtype and self._same_datatypes()):
                types = [f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in (a, b)]
                name = problem.result_name(number)
                finding = f"On the example, {name} is {types[0]} on the left and {types[1]} on the right."
                return Testimony(finding=finding, result=number)
        convert, wide = self._as_it_is, own
        if not self.is_large:
            with contextlib.suppress(CannotRun):
                convert, wide = widened, self._results(widened)
        if [[x.shape for x in side] for side in wide] != [[x.shape for x in side] for side in own]:
            convert, wide = self._as_it_is, own
        return self._of_draws(wide) if problem.is_random else self._of_values(own, wide, convert)

    def _refutation(self, testimony: Testimony, before: Verdict) -> Verdict:
        """The example as a counterexample. `before` is what the graphs alone gave."""
        problem, graphs = self.problem, (self.problem.left, self.problem.right)
        reason = "the two sides differ on the example"
        if len(graphs[0].results) != len(graphs[1].results) or testimony.result >= len(graphs[0].results):
            return before if not before else Verdict("unknown", reason)
        where = describe(graphs, [graph.results[testimony.result].wire for graph in graphs])
        with contextlib.suppress(Undefined):
            if run := self._evaluated():
                where = diverging(*graphs, testimony.result, run)
        given = (problem.sides[0].graph, problem.sides[1].graph)
        inputs = [widened(x) for x in problem.call.tensors(given[0])]
        state, right_state = ({name: widened(x.cpu()) for name, x in state.items()} for state in self.states)
        args, kwargs = Signature.of(given[0]).call(inputs)
        example = Counterexample(
            args,
            kwargs,
            state,
            right_state,
            where,
            given,
            testimony.differences,
            finding=testimony.finding,
            replayed=True,
        )
        if before and testimony.differences:
            rests = "".join(f"\n    {line}" for line in before.assumptions[1:])
            reason += "\n  Their graphs are equal over the reals. So the example holds a NaN or makes one, rounding "
            reason += "decides a jump, or a model does what its graph does not."
            reason += f" Or it breaks one of these:{rests}" if rests else ""
        return Verdict("different", reason, counterexample=example)

    def _is_invalid(self) -> bool:
        """Whether the graphs have no value on the example, as when an index is out of range."""
        try:
            self._evaluated()
        except Undefined:
            return not self.problem.left.opaque and not self.problem.right.opaque
        return False

    def _evaluated(self) -> Run | None:
        """The graphs on the example, unless they are too large."""
        if not self.point or self.problem.effort(self.point.sizes) > MOST_EFFORT:
            return None
        run = Run(self.point, Deadline())
        run.results(self.problem.results)
        return run

    @cached_property
    def states(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Each side's weights. They are the models' own tensors where they can be, so they must not be written to."""
        problem = self.problem
        left, right = problem.sides
        ours = self._respecting(left.graph, left.state)
        theirs = self._respecting(right.graph, right.state)
        fixed = right.graph.meta.get("fixed", {})
        theirs |= {k: x for k, x in ours.items() if k in theirs and k not in fixed and x.shape == theirs[k].shape}
        if any(x.is_meta for x in ours.values()):
            return ours, theirs
        for target, formula in problem.claim.weights:
            sources = [w for w in walk([formula.wire]) if isinstance(w.op, ops.Weight)]
            if target.op.label in theirs and all(w.op.label in ours for w in sources):
                run = Run(Point({w: values_of(ours[w.op.label], w) for w in sources}), Deadline())
                theirs[target.op.label] = to_tensor(run.read(formula), theirs[target.op.label])
        aliases = right.graph.meta.get("aliases", {})
        return ours, theirs | {name: theirs[first] for name, first in aliases.items() if first in theirs}

    @cached_property
    def point(self) -> Point | None:
        """The example as values for the graphs' leaves, if it has them all."""
        problem = self.problem
        tensors = dict(zip(problem.left.inputs, problem.call.tensors(problem.sides[0].graph), strict=False))
        state = self.states[1] | self.states[0]
        tensors |= {w: state[w.op.label] for w in problem.sampler.leaves if w not in tensors and w.op.label in state}
        if self.is_large or any(w not in tensors or tensors[w].is_meta for w in problem.sampler.leaves):
            return None
        values = {w: values_of(x, w) for w, x in tensors.items()}
        return Point(values, Run(Point(values), Deadline()).sizes)

    def _respecting(self, graph: Hypergraph, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The present weights play no part in a verdict, so those that break a fact are moved to where it holds."""
        changed = dict(state)
        for fact in self.problem.claim.facts:
            name = fact.wire.op.label
            if graph.weights.get(name) is fact.wire and name in state and not state[name].is_meta:
                values = self.problem.sampler.respecting(real(fact.wire), to_numpy(state[name]))
                changed[name] = to_tensor(values).to(state[name].dtype)
        return changed

    def _same_datatypes(self) -> bool:
        left, right = (
            {w.dtype for w in side.graph.weights.values() if is_float(w.dtype)} for side in self.problem.sides
        )
        return left == right or not left or not right

    def _as_it_is(self, tensor: Tensor) -> Tensor:
        writes = not self.problem.call.writes or any(side.graph.updates for side in self.problem.sides)
        return tensor if self.is_large and not writes else tensor.clone()

    def _results(self, convert: Callable[[Tensor], Tensor]) -> list[Results]:
        """For each side, the results of its graph as the model itself gives them."""
        found = []
        call = self.problem.call
        for name, side, state in zip(_SIDES, self.problem.sides, self.states, strict=True):
            if convert is not widened:
                state = {key: x.to(side.state[key].dtype) for key, x in state.items()}
            try:
                with torch.set_grad_enabled(torch.is_grad_enabled() and not self.is_large):
                    outcome = run_copy(side.model, call.args, call.kwargs or {}, state, convert)
            except CannotRun as error:
                raise CannotRun(f"the {name} side could not be run: {error}") from error
            found.append([as_pairs(x.detach().cpu()) for x in side.results_in(outcome)])
        return found

    def _of_draws(self, results: list[Results]) -> Testimony:
        for number, pair in enumerate(zip(*results, strict=False)):
            has_nan = [bool(x.isnan().any()) for x in pair]
            if has_nan[0] != has_nan[1]:
                name, side = self.problem.result_name(number), _SIDES[has_nan[1]]
                return Testimony(finding=f"On the example, {name} holds NaN on the {side} side alone.", result=number)
        return Testimony(notes=("the sides are random, so the example was tried only for shapes, datatypes and NaNs",))

    def _of_values(self, own: list[Results], wide: list[Results], convert: Callable[[Tensor], Tensor]) -> Testimony:
        differences, warnings = {}, []
        for number, tensors in enumerate(zip(*own, *wide, strict=False)):
            name, (own_a, own_b, a, b) = self.problem.result_name(number), map(_values, tensors)
            # A difference in float64 alone comes from running a model in a datatype that it was not written for.
            if not np.isnan(own_a).any() and not _apart(own_a, own_b).any():
                continue
            if _apart(a, b).any():
                if (apart := _apart(a, b, self._rounding(convert, number, a, b))).any():
                    differences[number] = difference(name, a, b, apart)
                    continue
                warnings.append(f"rounding alone takes the two sides apart in {name}")
            for side, (x, other) in zip(_SIDES, ((own_a, own_b), (own_b, own_a)), strict=True):
                if count := int((~np.isfinite(x) & np.isfinite(other)).sum()):
                    warnings.append(f"the {side} side alone is not finite in {count:,} entries of {name}")
        if not differences and not self.is_large:
            # If a graph cannot be run in float64, what is said above stands, with no cause named.
            with contextlib.suppress(RewriteError, RuntimeError):
                warnings = self._partings(own)
        return Testimony(tuple(differences.values()), result=min(differences, default=0), warnings=tuple(warnings))

    def _partings(self, own: list[Results]) -> list[str]:
        """For each result on which the sides part in floats: which side is accurate, and why the other is not."""
        problem, traces = self.problem, []
        for name, side, state, results in zip(_SIDES, problem.sides, self.states, own, strict=True):
            stored = {key: x.to(side.state[key].dtype) for key, x in state.items()}
            traces.append(Trace(name, side.graph, problem.call.tensors(side.graph), stored, results))
        deadline = problem.deadline or Deadline()
        found = {k: warning(traces[0], traces[1], k, deadline) for k in range(min(map(len, own)))}
        return [f"in {problem.result_name(k)}, {text}" for k, text in found.items() if text]

    @cached_property
    def _least_rounding(self) -> float:
        """That of float32, or of the constants that were taken as one."""
        exact = Run(Point({}), Deadline())
        pairs = [exact.results([wire.array, x]) for wire, x in self.problem.claim.constants]
        return max(
            [torch.finfo(torch.float32).eps, *(float(gap(*pair).max(initial=0)) / largest(*pair) for pair in pairs)]
        )

    def _rounding(self, convert: Callable[[Tensor], Tensor], number: int, a: Values, b: Values) -> Values:
        """How far rounding may take the entries of one result apart."""
        with contextlib.suppress(CannotRun):  # Some code does not run under a dispatch mode.
            for seed in range(len(self._noisy), 3):
                with _Noise(seed, self._least_rounding) as noise:
                    self._noisy.append((self._results(convert), noise.coarsest))
        coarsest = max((eps for _, eps in self._noisy), default=self._least_rounding)
        inputs = map(_values, self.problem.call.tensors(self.problem.sides[0].graph))
        # A jump, as of a floor or a comparison, is a difference even where rounding sets it off.
        most = math.sqrt(coarsest) * largest(a, b, *inputs)
        moves = [gap(_values(run[k][number]), plain) for run, _ in self._noisy for k, plain in enumerate((a, b))]
        spread = np.minimum(np.max(moves, axis=0) if moves else np.inf, most)
        return np.asarray(np.minimum(_MARGIN * (spread + spread.mean()), most))


class _Noise(TorchDispatchMode):
    """Moves every float that an operation computes by about its rounding error, and by `least` at least."""

    def __init__(self, seed: int, least: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.generator = torch.Generator().manual_seed(seed)
        self.least = self.coarsest = least

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        reads_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in args)
        if reads_floats and not func.is_view and func is not torch.ops.aten.clone.default:
            for x in _floats_in(result):
                self.coarsest = max(self.coarsest, torch.finfo(x.dtype).eps)
                level = max(self.least, torch.finfo(x.dtype).eps)
                factor = 1 + level * (2 * torch.rand(x.shape, generator=self.generator, dtype=torch.float64) - 1)
                wide = x.double()
                # Masks and counts are exact.
                exact = ((wide == wide.round()) & (wide.abs() <= 64)) | (wide <= _MASKED)
                x.copy_(torch.where(exact, wide, wide * factor.to(x.device)))
        return result


def _floats_in(result: Any) -> Iterator[Tensor]:
    for x in result if isinstance(result, tuple | list) else [result]:
        if isinstance(x, Tensor) and x.is_floating_point() and all(x.stride()):
            yield x


def _values(x: Tensor) -> Values:
    """`finfo.min` and −∞ are one mask value."""
    values = to_numpy(as_pairs(x))
    return np.where(values <= _MASKED, -math.inf, values) if x.is_floating_point() else values


def _apart(a: Values, b: Values, allowance: Values | float = 0) -> Values:
    if a.dtype.kind != "f":
        return gap(a, b) > 0
    size = np.where(np.isfinite(a), np.abs(a), 0)
    usual = np.median(size[size > 0]) if size.any() else 0
    return np.asarray(gap(a, b) > allowance + _CLOSE * (size + usual))
