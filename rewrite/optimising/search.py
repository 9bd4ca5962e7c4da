"""`optimize` and `forms`: from a model to proved forms of it."""

from __future__ import annotations

import dataclasses
import importlib.util
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hypergraph import ops
from hypergraph.build import materialise
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph, Origin
from hypergraph.index import Symbol, compute, linear_in, symbols_of
from hypergraph.wire import Wire
from rewrite.capturing import Signature, capture, state_of
from rewrite.egraph.saturation import Budget
from rewrite.lowering import BACKENDS, Lowered, lower
from rewrite.optimising import segments
from rewrite.optimising.cost import Cost, Model, amount
from rewrite.optimising.exploring import Explorer, Findings
from rewrite.optimising.form import Form, label_of
from rewrite.optimising.targets import Target, resolve
from rewrite.optimising.trial import Trial, Unsafe
from rules.checker import Checker
from rules.congruence import Congruence
from rules.conventions import read_masks
from rules.proof import Lemma, Proof, ProofError, Step

Progress = Callable[[str], None]
_SEARCH_SHARE = 0.8
"""Of the time allowed. The rest is for extracting, checking and trying the result."""
_WORTH = 0.98
"""A form must be predicted to take at most this share of the original's time, or the original stays."""


def optimize(
    model: Any,
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | Target | None = None,
    backend: str | None = None,
    freeze: bool = False,
    memory_limit: float | None = None,
    timeout: float = 60,
    progress: Progress | None = None,
) -> Form:
    """The form of a model that is predicted to be fastest, with its proof.

    `target` is "cpu", "a100", "h100" or a `Target`, and `backend` is "torch", "inductor" or "triton".
    `freeze` allows work on the weights ahead of time. `memory_limit` bounds the predicted peak, in bytes.
    After `timeout` seconds, not counting capture, the search returns the best form so far.
    """
    job = _Job.of(model, args, kwargs, dynamic_shapes, target, backend, freeze, timeout, progress)
    found = job.candidates(variety=memory_limit is not None)
    if memory_limit is not None:
        least = min(c.cost.peak_bytes for c in found)
        if least > memory_limit:
            raise RewriteError(
                f"no form fits in {amount(memory_limit)}: the smallest is predicted to need {amount(least)}"
            )
        found = [c for c in found if c.cost.peak_bytes <= memory_limit]
    form = next(job.finished(found), None)
    if form is None:
        raise RewriteError("no form that fits the memory limit is safe in floating point: " + "; ".join(job.notes))
    return form


def forms(
    model: Any,
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | Target | None = None,
    backend: str | None = None,
    freeze: bool = False,
    limit: int = 10,
    timeout: float = 60,
    progress: Progress | None = None,
) -> list[Form]:
    """At most `limit` forms that differ in substance, cheapest first. The options are those of `optimize`."""
    if not isinstance(limit, int) or limit < 1:
        raise RewriteError(f"limit must be a whole number of at least 1, not {limit!r}")
    job = _Job.of(model, args, kwargs, dynamic_shapes, target, backend, freeze, timeout, progress)
    distinct: dict[str, _Priced] = {}
    for candidate in job.candidates(variety=True):
        distinct.setdefault(candidate.label, candidate)
    ordered = sorted(distinct.values(), key=lambda c: c.cost.seconds)
    return [form for _, form in zip(range(limit), job.finished(ordered), strict=False)]


def describe(graph: Hypergraph, target: str | Target | None = None) -> Cost:
    """The predicted cost of a graph as it stands."""
    return Model(resolve(target)).graph(graph)


@dataclass(frozen=True)
class _Priced:
    proof: Proof
    cost: Cost
    label: str


@dataclass
class _Job:
    source: Any
    graph: Hypergraph
    inputs: Sequence[Tensor] | None
    model: Model
    backend: str
    named: bool
    """Whether the user named the backend."""
    deadline: float
    timeout: float
    progress: Progress
    notes: list[str] = dataclasses.field(default_factory=list)

    @staticmethod
    def of(
        model: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        dynamic_shapes: Any,
        target: str | Target | None,
        backend: str | None,
        freeze: bool,
        timeout: float,
        progress: Progress | None,
    ) -> _Job:
        if backend is not None and backend not in BACKENDS:
            raise RewriteError(f"there is no backend called {backend!r}: choose from {', '.join(BACKENDS)}")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise RewriteError(f"timeout must be a positive number of seconds, not {timeout!r}")
        resolve(target)
        progress = progress or (lambda _: None)
        progress("capturing")
        graph = capture(model, args, kwargs=kwargs, dynamic_shapes=dynamic_shapes)
        inputs = Signature.of(graph).flatten(args, kwargs) if args or kwargs else None
        devices = [x.device for x in (*(inputs or ()), *state_of(model).values())]
        device = next((d for d in devices if d.type == "cuda"), None)
        # A Triton kernel is tiled for a GPU, even where it is only interpreted.
        machine = resolve("a100" if backend == "triton" and target is None and device is None else target, device)
        chosen = backend or ("triton" if machine.gpu and importlib.util.find_spec("triton") else "torch")
        costs = Model(machine, _sizes(graph, inputs or ()), chosen == "triton", freeze)
        return _Job(model, graph, inputs, costs, chosen, bool(backend), time.monotonic() + timeout, timeout, progress)

    def candidates(self, variety: bool) -> list[_Priced]:
        """Proved forms in order of preference, the original among them."""
        graph, _ = read_masks(self.graph, exactly=True)
        roots = [*map(materialise, graph.results), *graph.effects]
        budget = Budget(self.deadline - (1 - _SEARCH_SHARE) * min(self.timeout, 1e6))
        explorer = Explorer(self.model, budget, self.named and self.model.fused, progress=self.progress)
        proofs: list[Proof] = []
        for _ in range(3):
            explorer.findings, banned = Findings(), len(explorer.banned)
            found = dict.fromkeys(segments.explore(explorer, roots, variety))
            self.progress("checking the proof")
            proofs = [p for c in found if (p := self._proved(graph, c.roots, c.steps, explorer.banned)) is not None]
            if len(explorer.banned) == banned or time.monotonic() > budget.deadline:
                break
        self.notes[:0] = explorer.findings.lines(graph)
        before = self.model.graph(self.graph)
        priced = [_Priced(Proof(self.graph, self.graph), before, "the original")]
        for proof in proofs:
            cost = self.model.graph(proof.right)
            priced.append(_Priced(proof, cost, label_of(proof.right, graph, cost, before)))
        required = priced[1] if explorer.kernels and len(priced) > 1 else None
        return sorted(priced, key=lambda c: (c is not required, c.cost.seconds * (_WORTH if c is priced[0] else 1)))

    def _proved(
        self, read: Hypergraph, roots: Sequence[Wire], steps: Sequence[Step], banned: set[tuple[Wire, Wire]]
    ) -> Proof | None:
        """The proof for a candidate, if the checker accepts it. A refused step is banned from later searches."""
        count = len(read.results)
        graph = read.with_results([w.operands[0] if w.op == ops.Map("copy") else w.array for w in roots[:count]])
        graph = dataclasses.replace(graph, effects=tuple(roots[count:]))
        proof = Proof(self.graph, graph, masks=read is not self.graph)
        checker = Checker(proof)
        # A copy of a whole wire is that wire.
        ends = [(w, materialise(x)) for w, x in zip(roots, graph.results, strict=False)]
        for step in [*steps, *(Lemma("symmetry: axis order", a, b, frozenset([b])) for a, b in ends if a is not b)]:
            try:
                checker.accept(step)
            except ProofError as error:
                self.notes.append(f"a rewrite was left out, as the checker refused it ({step.law}): {error}"[:300])
                banned.update([(step.left, step.right)] if isinstance(step, Lemma) else ())
                return None
        if not all(checker.same(a, b) for a, b in checker.goals):
            self.notes.append("a form was left out, as its steps do not join it to the original")
            return None
        graph = dataclasses.replace(graph, origins=_origins(read, graph, steps))
        return dataclasses.replace(proof, right=graph, steps=checker.explain(checker.goals))

    def finished(self, candidates: Sequence[_Priced]) -> Iterator[Form]:
        """The candidates that behave in floating point, as forms."""
        trial = Trial(self.graph, self.model, self.inputs, state_of(self.source))
        for candidate in candidates:
            graph, tried = candidate.proof.right, []
            if graph.results != self.graph.results:
                self.progress("trying the form against the original")
                try:
                    late = time.monotonic() > self.deadline
                    tried = ["not run against the original, as the time ran out" if late else trial.run(graph)]
                except Unsafe as error:
                    self.notes.append(f"left out ({candidate.label}), as {error}")
                    continue
            yield self._form(candidate, tried)

    def _form(self, candidate: _Priced, tried: list[str]) -> Form:
        graph, target, source, freeze = candidate.proof.right, self.model.target, self.source, self.model.freeze
        on_cpu = not self.named and any(x.device.type == "cpu" for x in self.inputs or ())
        backends = (
            self.backend,
            "torch" if on_cpu or (not self.named and not torch.cuda.is_available()) else self.backend,
        )
        if backends[0] != backends[1] and any(isinstance(w.op, ops.Scan) for w in graph.wires):
            tried = [
                *tried,
                "the source has Triton kernels; the module, being on the CPU, runs their tiles as torch loops",
            ]

        @cache
        def lowered(backend: str) -> Lowered:
            return lower(graph, backend=backend, original=source, freeze=freeze, target=target)

        before, notes = self.model.graph(self.graph), tuple(dict.fromkeys([*self.notes, *tried]))
        facts = (target.name, self.backend, candidate.label, notes)
        return Form(graph, candidate.proof, candidate.cost, before, *facts, lambda to_run: lowered(backends[to_run]))


def _sizes(graph: Hypergraph, inputs: Sequence[Tensor]) -> dict[Symbol, int]:
    """The symbolic sizes, as the example has them."""
    sizes: dict[Symbol, int] = {}
    for wire, x in zip(graph.inputs, inputs, strict=False):
        for extent, actual in zip(wire.shape, x.shape, strict=False):
            unknown = [s for s in symbols_of(extent) if s not in sizes]
            if len(unknown) == 1 and (line := linear_in(extent, unknown[0])):
                sizes[unknown[0]] = math.ceil((actual - compute(line[1], sizes)) / compute(line[0], sizes))
    return sizes


def _origins(original: Hypergraph, graph: Hypergraph, steps: Sequence[Step]) -> dict[Wire, Origin]:
    """Each new wire takes the origin of an original one that it equals."""
    classes: Congruence[int] = Congruence()
    for step in steps:
        if isinstance(step, Lemma):
            classes.merge(step.left, step.right, 0)
    known = {classes.find(w): origin for w, origin in original.origins.items()}
    return {w: known[classes.find(w)] for w in graph.wires if classes.find(w) in known}
