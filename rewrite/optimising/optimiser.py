"""One request to optimise a model: search, check, price and try the candidates, and hand them out as forms."""

from __future__ import annotations

import dataclasses
import importlib.util
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hypergraph import ops
from hypergraph.deadline import Deadline, OutOfTime
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.index import Symbol, compute, linear_in, symbols_of
from hypergraph.wire import Array, Wire
from rewrite.capturing import Signature, capture, state_of
from rewrite.egraph.budget import Budget
from rewrite.lowering import BACKENDS, Lowered, lower
from rewrite.optimising import segments
from rewrite.optimising.breakdown import Breakdown
from rewrite.optimising.cache import SearchCache, SearchResult
from rewrite.optimising.certifying import Certifier, kept_names
from rewrite.optimising.chains import Chains
from rewrite.optimising.cost import Cost, CostModel
from rewrite.optimising.exploring import Explorer, SearchLog
from rewrite.optimising.form import Form, label_of
from rewrite.optimising.targets import Target, resolve
from rewrite.optimising.trial import Trial, Unsafe
from rules.proof import Proof

Progress = Callable[[str], None]
_SEARCH_SHARE = 0.7
"""Of the time allowed. The rest is for extracting, checking and trying the result."""
_WORTH = 0.98
"""A form must be predicted to take at most this share of the original's time, or the original stays."""


@dataclass(frozen=True)
class Options:
    target: str | Target | None
    backend: str | None
    freeze: bool
    keep: Iterable[str]
    timeout: float
    cache: bool

    def __post_init__(self) -> None:
        if self.backend is not None and self.backend not in BACKENDS:
            raise RewriteError(f"there is no backend called {self.backend!r}: choose from {', '.join(BACKENDS)}")
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise RewriteError(f"timeout must be a positive number of seconds, not {self.timeout!r}")
        if self.target is not None:
            resolve(self.target)


@dataclass(frozen=True)
class Priced:
    proof: Proof
    cost: Cost
    label: str
    stored: SearchCache

    @property
    def is_tiled(self) -> bool:
        return any(isinstance(w.op, ops.Scan) for w in self.proof.right.wires)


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
        self.progress("capturing")
        self.graph = graph = capture(source, args, kwargs=kwargs, dynamic_shapes=dynamic_shapes)
        self.deadline = Deadline(options.timeout)
        self.keep = kept_names(graph, options.keep)
        self.inputs = Signature.of(graph).flatten(args, kwargs) if args or kwargs else None
        self.devices = {x.device for x in (*(self.inputs or ()), *state_of(source).values())}
        device = next((d for d in self.devices if d.type == "cuda"), None)
        # A Triton kernel is tiled for a GPU, even where it is only interpreted.
        target = resolve(options.target or ("a100" if options.backend == "triton" and not device else None), device)
        self.backend = options.backend or ("triton" if target.gpu and importlib.util.find_spec("triton") else "torch")
        sizes = _sizes(graph, self.inputs or ())
        fused, compiled = self.backend == "triton", self.backend == "inductor"
        self.costs = CostModel(target, sizes, fused, options.freeze, self.keep, compiled)
        self.kernels = options.backend == "triton"
        """Whether the user asked for generated kernels, even where a library call is predicted to be faster."""
        self.trial = Trial(graph, self.costs, self.inputs, state_of(source))
        self._certifier = Certifier(graph, self.keep, self.deadline)
        self._chains = Chains(self.costs, always=self.kernels)
        self._before = self.costs.graph(graph)

    def candidates(self, variety: bool = False, rank: int = 0, room: float | None = None) -> list[Priced]:
        """Proved forms in order of preference, the original among them. `rank` and `room` are an `Explorer`'s."""
        costs, options, certifier = self.costs, self.options, self._certifier
        facts = (costs.target, sorted(costs.sizes.items()), self.backend, self.kernels, options.freeze, self.keep)
        key = (*facts, variety, rank, room, options.timeout, self.graph.digest, [w.digest for w in certifier.roots])
        stored = SearchCache(repr((key, sorted(d.type for d in self.devices))) if options.cache else None)
        try:
            proofs = certifier.proofs(stored.result.candidates) if stored.load() else []
            if proofs and not certifier.refusals:
                self.notes.append("the search's result came from the cache, and its proof was checked again")
            else:
                proofs = self._search(stored, variety, rank, room)
        except OutOfTime:
            proofs = []
            self.notes.append("the form that was found is left out, as the time ran out while its proof was checked")
        self.notes[:0] = [*stored.result.notes(certifier.read), *certifier.refusals]
        priced = [Priced(Proof(self.graph, self.graph), self._before, "the original", stored)]
        for proof in proofs:
            cost = costs.graph(proof.right)
            priced.append(Priced(proof, cost, label_of(proof.right, certifier.read, cost, self._before), stored))
        required = priced[1] if self.kernels and len(priced) > 1 else None
        return sorted(priced, key=lambda c: (c is not required, c.cost.seconds * (_WORTH if c is priced[0] else 1)))

    def _search(self, stored: SearchCache, variety: bool, rank: int, room: float | None) -> list[Proof]:
        certifier, proofs = self._certifier, []
        budget = Budget(self.deadline.share(_SEARCH_SHARE))
        explorer = Explorer(self.costs, budget, self.kernels, certifier.banned, progress=self.progress)
        explorer.rank, explorer.room = rank, room
        for _ in range(3):
            explorer.log, banned = SearchLog(), len(certifier.banned)
            with self.deadline.share((1 + _SEARCH_SHARE) / 2).enforced():
                found = tuple(dict.fromkeys(segments.explore(explorer, certifier.roots, variety)))
            log = explorer.log
            stored.result = SearchResult(found, log.lines(), tuple(log.for_gradients.items()))
            self.progress("checking the proof")
            proofs = certifier.proofs(found)
            if len(certifier.banned) == banned or budget.exhausted:
                break
        self.notes += stored.save()
        return proofs

    def finished(self, candidates: Iterable[Priced]) -> Iterator[Form]:
        """The candidates that behave in floating point, as forms."""
        for candidate in candidates:
            try:
                tried = [self._tried(candidate)] if candidate.proof.right.results != self.graph.results else []
            except Unsafe as error:
                self.notes.append(f"left out ({candidate.label}), as {error}")
                continue
            yield self._form(candidate, tried)

    def _tried(self, candidate: Priced) -> str:
        graph, stored = candidate.proof.right, candidate.stored
        if (known := dict(stored.result.trials).get(graph.digest)) is not None:
            return known
        self.progress("trying the form against the original")
        ran, outcome = self.trial.run(graph, self.deadline.left)
        if ran:
            stored.result = dataclasses.replace(stored.result, trials=(*stored.result.trials, (graph.digest, outcome)))
            self.notes += stored.save()
        return outcome

    def _form(self, candidate: Priced, tried: list[str]) -> Form:
        graph, costs, source, keep, chains = candidate.proof.right, self.costs, self.source, self.keep, self._chains
        no_gpu = any(d.type == "cpu" for d in self.devices) or not torch.cuda.is_available()
        written, run = self.backend, "torch" if no_gpu and not self.options.backend else self.backend
        if written != run and candidate.is_tiled:
            tried.append("the source has Triton kernels; the module, being on the CPU, runs their tiles as torch loops")
        for_gradients = dict(candidate.stored.result.for_gradients)

        @cache
        def fused(backend: str) -> tuple[Hypergraph, dict[Wire, Array]]:
            return chains.fused(graph) if backend == "triton" else (graph, {})

        @cache
        def lowered(backend: str) -> Lowered:
            whole, plain = fused(backend)
            options = {"original": source, "freeze": costs.freeze, "target": costs.target, "keep": keep}
            return lower(whole, backend=backend, for_gradients=for_gradients | plain, **options)

        breakdown = Breakdown(fused(written)[0], costs)
        lost = tuple(name for name in self.graph.activations if name not in graph.activations)
        opaque = [f"not looked into: the opaque call {name}" for name in graph.opaque]
        notes = tuple(dict.fromkeys([*self.notes, *opaque, *tried]))
        what, colon, trade = candidate.label.partition(":")
        label = what + ", chains fused" * bool(fused(written)[1]) + colon + trade
        facts = (self._before, breakdown, costs.target.name, written, label, lost, notes)
        return Form(graph, candidate.proof, *facts, lambda to_run: lowered(run if to_run else written))


def _sizes(graph: Hypergraph, inputs: Sequence[Tensor]) -> dict[Symbol, int]:
    """The symbolic sizes, as the example has them."""
    sizes: dict[Symbol, int] = {}
    for wire, x in zip(graph.inputs, inputs, strict=False):
        for extent, actual in zip(wire.shape, x.shape, strict=False):
            unknown = [s for s in symbols_of(extent) if s not in sizes]
            if len(unknown) == 1 and (line := linear_in(extent, unknown[0])):
                sizes[unknown[0]] = math.ceil((actual - compute(line[1], sizes)) / compute(line[0], sizes))
    return sizes
