"""One request to optimise a model: search, check, price and try the candidates, and hand them out as forms."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch

from hypergraph import ops
from hypergraph.deadline import Deadline, OutOfTime, require_timeout
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.index import sizes_in
from hypergraph.passes.guards import unguarded
from hypergraph.wire import Array, Wire
from rewrite.capturing import Signature, capture, require_drop_in, state_of
from rewrite.egraph.budget import Budget
from rewrite.lowering import BACKENDS, Lowered, channels, lower
from rewrite.lowering.guarding import for_finite_inputs
from rewrite.lowering.kernels.c.launching import compiler_problem
from rewrite.optimising import cache as disk
from rewrite.optimising import constants, recomputing, segments
from rewrite.optimising.breakdown import Breakdown
from rewrite.optimising.cache import SearchResult
from rewrite.optimising.calls import OwnCalls
from rewrite.optimising.candidates import Candidate
from rewrite.optimising.certifying import Certifier, kept_names
from rewrite.optimising.chains import Chains, has_one_convolution
from rewrite.optimising.cost import CostModel
from rewrite.optimising.exploring import Explorer
from rewrite.optimising.figures import Cost
from rewrite.optimising.form import Form
from rewrite.optimising.labels import Label, label_of, trades
from rewrite.optimising.scheduling import is_loop, schedule
from rewrite.optimising.sparsity import is_known
from rewrite.optimising.targets import Target, resolve
from rewrite.optimising.trial import Trial, Unsafe
from rewrite.proving.search import rulebook
from rewrite.proving.user_rules import Rule
from rules.equations import Equation
from rules.proof import Proof

Progress = Callable[[str], None]
_SEARCH_SHARE, _EXTRACTION_SHARE = 0.7, 0.85
"""By which shares of the time allowed the search stops, and has its result. The rest is for checking and trying it."""
_WORTH = 0.98
"""A form must be predicted to take at most this share of the original's time, or the original stays."""
_BENEFIT_OF_THE_DOUBT = 0.35
"""A kernel that takes in a product is timed if it is predicted to lose to the library by less than this share."""
_MEMORY_WEIGHT = 0.2
"""A form that holds as much as the original does is ranked as if it were slower by this share."""


@dataclass(frozen=True)
class Options:
    target: str | Target | None
    backend: str | None
    freeze: bool
    keep: Iterable[str]
    timeout: float
    cache: bool
    rules: Sequence[Rule | Equation] = ()

    def __post_init__(self) -> None:
        if self.backend is not None and self.backend not in BACKENDS:
            raise RewriteError(f"there is no backend called {self.backend!r}: choose from {', '.join(BACKENDS)}")
        require_timeout(self.timeout)
        if self.target is not None:
            resolve(self.target)


@dataclass(frozen=True, eq=False)
class Priced:
    """A proved graph, before it is tried."""

    proof: Proof
    cost: Cost
    label: Label
    unfused: Hypergraph
    """The graph before its chains became kernels, for torch to run. The proof passes through it."""
    for_gradients: Mapping[Wire, Array]
    candidate: Candidate | None = None
    """What the search found, before its chains were fused."""

    @property
    def is_tiled(self) -> bool:
        return any(isinstance(w.op, ops.Scan) for w in self.unfused.wires)


class Optimiser:
    def __init__(
        self,
        source: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        dynamic_shapes: Any,
        options: Options,
        progress: Progress | None,
    ) -> None:
        self.source, self.options, self.progress = source, options, progress or (lambda _: None)
        self.notes: list[str] = []
        self.gradients = range(0)
        """For a model together with its backward pass, the outputs that are gradients."""
        self.cotangents: tuple[Wire, ...] = ()
        self.progress("capturing")
        self.graph = graph = capture(source, args, kwargs=kwargs, dynamic_shapes=dynamic_shapes)
        require_drop_in(graph)
        self.args, self.kwargs = tuple(args), dict(kwargs or {})
        self.deadline = Deadline(options.timeout)
        self.keep = kept_names(graph, options.keep)
        self.inputs = Signature.of(graph).flatten(args, kwargs) if args or kwargs else None
        self.devices = {x.device for x in (*(self.inputs or ()), *state_of(source).values())}
        device = next((d for d in self.devices if d.type == "cuda"), None)
        # A Triton kernel is tiled for a GPU, even where it is only interpreted.
        target = resolve(options.target or ("a100" if options.backend == "triton" and not device else None), device)
        self.backend = self._backend(target)
        sizes = sizes_in((wire.shape, x.shape) for wire, x in zip(graph.inputs, self.inputs or (), strict=False))
        fused, compiled = self.backend == "triton", self.backend == "inductor"
        self.costs = CostModel(target, sizes, fused, options.freeze, self.keep, compiled, native=self.backend == "c")
        if self.costs.native and not has_one_convolution(graph.wires) and channels.pays(graph):
            self.costs.frames = channels.frames(graph)
        self.kernels = options.backend == self.backend and self.backend in ("c", "triton")
        """Whether the user asked for generated kernels, even where a library call is predicted to be faster."""
        self.trial = Trial(graph, self.costs, self.inputs, state_of(source), self.deadline)
        self._book = rulebook(options.rules, self.deadline)
        self._certifier = Certifier(graph, self.keep, self._book, self.deadline)
        self._chains = Chains(self.costs, self.kernels, self.deadline.share(_EXTRACTION_SHARE))
        self._calls = OwnCalls(graph, self.costs) if graph.transcript else None
        if self._calls:
            self.costs.own_calls = self._calls.cheaper
        self._is_verbatim = not (options.freeze and any(w.operands and self.costs.is_fixed(w) for w in graph.wires))
        """Whether the original is all the model's own calls. Work on frozen weights is done ahead instead."""
        self._original_costs = self.costs
        if self._calls and self._is_verbatim and any(isinstance(w.op, ops.Scan) for w in graph.wires):
            # The model's own loops run in Python, whatever the backend would make of them.
            self._original_costs = CostModel(target, sizes, keep=self.keep)
            self._original_costs.own_calls = OwnCalls(graph, self._original_costs).cheaper
        self.original_cost = self._original_costs.graph(graph)
        if self._calls and self._is_verbatim:
            self.original_cost += self._calls.wasted_copies()

    def _backend(self, target: Target) -> str:
        asked = self.options.backend
        if asked is None and target.gpu:
            return "triton" if importlib.util.find_spec("triton") else "torch"
        if asked is None and any(device.type not in ("cpu", "meta") for device in self.devices):
            return "torch"
        if asked in (None, "c") and (problem := compiler_problem()):
            self.notes.append(f"there are no C kernels, and tiles run as torch loops, as {problem}")
            return "torch"
        return asked or "c"

    @property
    def running_backend(self) -> str:
        """A module that was not asked to be Triton runs the tiles as torch loops where it has no GPU."""
        no_gpu = any(d.type == "cpu" for d in self.devices) or not torch.cuda.is_available()
        return "torch" if self.backend == "triton" and no_gpu and not self.options.backend else self.backend

    def is_guess(self, graph: Hypergraph) -> bool:
        """Whether the gain that is predicted for a graph rests on a price that may be far off."""
        return _skips_by_data(graph) or (self._calls is not None and self._calls.is_guess(graph))

    def _on_the_example(self, graph: Hypergraph) -> CostModel:
        """The prices that a form reports. Its loops skip what the example's own masks and labels let them."""
        if self.inputs is None or not _skips_by_data(graph):
            return self.costs
        given = zip(graph.inputs, self.inputs, strict=True)
        whole = {wire: x for wire, x in given if not (x.is_floating_point() or x.is_complex() or x.is_meta)}
        return self.costs.knowing({wire: x.numpy(force=True) for wire, x in whole.items()})

    @cached_property
    def original(self) -> Priced:
        return Priced(Proof(self.graph, self.graph), self.original_cost, Label(), self.graph, {})

    def candidates(self, variety: bool = False, rank: int = 0, room: float | None = None) -> list[Priced]:
        """Proved forms in order of preference, the original among them. `rank` and `room` are an `Explorer`'s."""
        certifier = self._certifier
        key = self.cache_key(variety, rank, room)
        result = disk.load(key) if self.options.cache else None
        found = self._priced(result) if result else []
        if result and found and not certifier.refusals:
            self.notes.append("the search's result came from the cache, and its proof was checked again")
        else:
            explorer = Explorer(self.costs, Budget(), self.kernels, variety, rank, room, given=certifier.laws.forward)
            result, found = self._search(explorer)
            # What the clock cut short depends on the machine's load, so a later run should search again.
            # What is read from the disk is checked again, and an axiom cannot be.
            if self.options.cache and found and not result.timed_out and not certifier.laws.checker.proof.axioms:
                self.notes += disk.save(key, result)
        self.notes[:0] = [*result.notes(certifier.read), *certifier.refusals]
        original = self.original
        cleared = bool(found) and len(found[0].unfused.opaque) < len(self.graph.opaque) and bool(self.options.rules)
        required = found[:1] if self.kernels or cleared else []
        rest = [original, *found[len(required) :]]
        rest.sort(key=lambda c: c.cost.seconds * (_WORTH if c is original else 1))
        place = rest.index(original)
        return [*required, *sorted(rest[:place], key=self._with_memory), *rest[place:]]

    def _with_memory(self, candidate: Priced) -> float:
        """Between forms that are predicted to be about as fast, the leaner wins."""
        held = min(1, candidate.cost.peak_bytes / max(1, self.original_cost.peak_bytes))
        return candidate.cost.seconds * (1 + _MEMORY_WEIGHT * held)

    def cache_key(self, *request: object) -> str:
        machine = (self.costs.target, self.backend, self.kernels, sorted(d.type for d in self.devices))
        model = (self.graph.digest, [w.digest for w in self._certifier.roots], sorted(self.costs.sizes.items()))
        return repr((machine, model, self.options.freeze, self.keep, self._book.key, request))

    def _search(self, explorer: Explorer) -> tuple[SearchResult, list[Priced]]:
        """If the checker refuses a step, the search is run again, and then checks each use of that law at once."""
        certifier = self._certifier
        found: list[Priced] = []
        while True:
            refused = certifier.refused.copy()
            budget = Budget(self.deadline.share(_SEARCH_SHARE))
            budget.nodes = recomputing.NODES if self.gradients else budget.nodes
            attempt = dataclasses.replace(explorer.anew(), budget=budget, refused=refused, progress=self.progress)
            with self.deadline.share(_EXTRACTION_SHARE).enforced():
                candidates, log = tuple(dict.fromkeys(self._explore(attempt))), attempt.log
                log.keep_kernels(candidates)
                loops = tuple(pair for derive in log.for_gradients.values() for pair in derive().items())
            result = SearchResult(candidates, log.lines(), loops, budget.deadline.passed)
            self.progress("checking the proof")
            found = self._priced(result) or found
            if certifier.refused == refused or self.deadline.passed:
                return result, found

    def _explore(self, explorer: Explorer) -> list[Candidate]:
        roots = self._certifier.roots
        if self.gradients:
            return recomputing.explore(explorer, roots, self.gradients, self.cotangents)
        live = constants.without_dead_work(roots)
        # Only a form that saves most of the time is worth a test of its inputs and a second path.
        saves_most = bool(live.steps) and 2 * self.costs.total(live.roots).seconds < self.costs.total(roots).seconds
        if self.keep or not saves_most:
            return segments.explore(explorer, roots)
        return [Candidate(c.roots, live.steps + c.steps) for c in segments.explore(explorer, live.roots)]

    def _priced(self, result: SearchResult) -> list[Priced]:
        """The candidates that the checker accepts, each with its chains fused if there are to be kernels."""
        found = []
        # Fusing the chains of the model as it stands may be better than anything that the search rearranged.
        unchanged = [Candidate(tuple(self._certifier.roots), ())] if self.costs.native and not self.kernels else []
        try:
            for candidate in {c.roots: c for c in (*result.candidates, *unchanged)}.values():
                chains = self._chains.fused(candidate.roots) if self.backend in ("c", "triton") else (None, {})
                is_new = chains[0] or candidate in result.candidates
                if is_new and (priced := self._proved(candidate, *chains, dict(result.for_gradients))):
                    found.append(priced)
        except OutOfTime:
            self.notes.append("a form was left out, as the time ran out while its proof was checked")
        return found

    def rivals(self, priced: Priced) -> Iterator[Priced]:
        """The same form with more of its small products inside kernels, or with none. Only timing can tell."""
        if priced.candidate is None or not self.costs.native:
            return
        if not any(w.op.label == "convolution" or self.costs.matmul_sides(w) for w in priced.unfused.wires):
            return
        own, _ = self._chains.fused(priced.candidate.roots)
        seen = {own and own.roots}
        bold = dataclasses.replace(self._chains, doubt=-_BENEFIT_OF_THE_DOUBT)
        for way in (bold, dataclasses.replace(bold, apart=True), dataclasses.replace(bold, doubt=math.inf)):
            chains, plain = way.fused(priced.candidate.roots)
            if chains and chains.roots not in seen:
                seen.add(chains.roots)
                with contextlib.suppress(OutOfTime):
                    yield from filter(None, [self._proved(priced.candidate, chains, plain, priced.for_gradients)])

    def _proved(
        self, candidate: Candidate, chains: Candidate | None, plain: Mapping[Wire, Array], loops: Mapping[Wire, Array]
    ) -> Priced | None:
        """`plain` and `loops` have what autograd goes through in the place of the chains and of the other kernels."""
        certifier = self._certifier
        proofs = certifier.proofs([candidate, chains] if chains else [candidate])
        if not proofs:
            return None
        unfused, proof = proofs[0].right, proofs[-1]
        cost = self.costs.graph(proof.right)
        label = label_of(unfused, certifier.read, proofs[0].steps, self.costs)
        if unfused.results != certifier.read.results:
            label = label._replace(trades=trades(cost, self.original_cost))
        elif own := self._own_loops(unfused):
            is_compiled = any(map(self.costs.is_native, own))
            label = label._replace(kinds=("loops compiled" if is_compiled else "loops rolled",))
        elif self._calls and self._calls.wasted_copies().seconds:
            label = label._replace(kinds=("repeats read in place",))
        if proof is not proofs[0]:
            label = label._replace(kinds=(*label.kinds, "chains fused"))
        return Priced(proof, cost, label, unfused, {**loops, **plain}, candidate)

    def _own_loops(self, graph: Hypergraph) -> list[Wire]:
        """The model's Python loops, which the original runs call by call. A recurrent layer is one call."""
        roots = self.costs.roots(graph)
        calls = self.costs.own_calls(roots, graph.origins)
        wires = schedule(roots, set(), calls) if self._calls else []
        return [w for w in wires if isinstance(w.op, ops.Scan) and w not in calls]

    def finished(self, candidates: Iterable[Priced]) -> Iterator[Form]:
        """The candidates that behave in floating point, as forms."""
        for candidate in candidates:
            try:
                yield self._form(candidate)
            except Unsafe as error:
                self.notes.append(f"left out ({candidate.label}), as {error}")

    def _form(self, candidate: Priced) -> Form:
        """Raises `Unsafe` if its code fails the trial."""
        graph, costs, source, keep = candidate.proof.right, self.costs, self.source, self.keep
        written, run = self.backend, self.running_backend

        @cache
        def lowered(backend: str) -> Lowered:
            options = {"original": source, "freeze": costs.freeze, "target": costs.target, "keep": keep}
            chosen = graph if backend == written else candidate.unfused
            options["as_kernel"] = lambda scan: self.kernels or costs.is_native(scan)
            options["channels_last"] = bool(costs.frames)
            calls: Any = "all" if chosen is self.graph and self._is_verbatim else "unchanged"
            options |= {"for_gradients": candidate.for_gradients, "account": _account(candidate, costs.target)}
            fast = lower(chosen, backend=backend, own_calls=calls, **options)
            if all(step.law != constants.LAW for step in candidate.proof.steps):
                return fast
            return for_finite_inputs(fast, lower(self.graph, original=source, own_calls="all"))

        def code(backend: str) -> str:
            return lowered(backend).source

        # A loop of the model that becomes a kernel is new code, though its edges are the same.
        has_kernels = graph is not self.graph and candidate.is_tiled and run != "torch"
        tried, changed = [], graph.results != self.graph.results or has_kernels
        if changed:
            self.progress("trying the form against the original")
            tried.append(self.trial.run(candidate.unfused, run, code))
        if written != run and candidate.is_tiled:
            tried.append("the source has Triton kernels; the module, being on the CPU, runs their tiles as torch loops")
        lost = tuple(name for name in self.graph.activations if name not in candidate.unfused.activations)
        opaque = [f"not looked into: the opaque call {name}" for name in graph.opaque]
        axioms = [f"rests on the axiom: {axiom.name}" for axiom in candidate.proof.axioms]
        notes = tuple(dict.fromkeys([*self.notes, *axioms, *opaque, *tried]))
        facts = (
            self.original_cost,
            Breakdown(graph, self._original_costs if graph is self.graph else self._on_the_example(graph)),
            costs.target.name,
            written,
            str(candidate.label),
            lost,
            notes,
        )
        errors = partial(self.trial.errors, candidate.unfused, run, code if changed else None)
        return Form(graph, candidate.proof, *facts, lambda to_run: lowered(run if to_run else written), errors)


def _skips_by_data(graph: Hypergraph) -> bool:
    guards = filter(None, map(unguarded, filter(is_loop, graph.wires)))
    return not all(is_known(needed.wire) for needed, _ in guards)


def _account(candidate: Priced, target: Target) -> list[str]:
    """How a form was derived, for the head of its file."""
    laws = Counter(step.law for step in candidate.proof.steps)
    rows = textwrap.wrap(f"Form: {str(candidate.label).replace('×', 'x')}. Target: {target.name}.", 116)
    if laws:
        rows.append("It is proved equal to the model, over the reals, by these laws:")
    rows += [f"  {law}" if count == 1 else f"  {law} ({count} times)" for law, count in laws.items()]
    return rows + [f"It rests on the axiom: {axiom.name}" for axiom in candidate.proof.axioms]
