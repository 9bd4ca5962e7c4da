"""One search of one graph: saturate, add tiled forms, and extract a few candidates with their proofs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hypergraph import ops
from hypergraph.build import materialise
from hypergraph.wire import Array, Wire, children, walk
from rewrite.egraph.budget import Budget
from rewrite.egraph.extraction import Extractor
from rewrite.egraph.saturation import Search, Use, refusal_of
from rewrite.optimising.candidates import Candidate
from rewrite.optimising.chains import can_chain
from rewrite.optimising.cost import CostModel
from rewrite.optimising.folds import faster_folds, recurrences_in
from rewrite.optimising.library import is_written_out
from rewrite.optimising.preferences import NEVER, TIE_BREAK, Preferences, Price
from rewrite.optimising.scheduling import OwnCall, is_loop, schedule
from rewrite.optimising.tactics import TACTICS
from rewrite.optimising.tiling.loops import as_scan
from rewrite.optimising.tiling.plans import Planner
from rewrite.optimising.tiling.regions import Region, regions
from rewrite.optimising.tiling.two_way import two_way_loops
from rules.declare import Context, Rule
from rules.proof import Step
from rules.signs import SignAnalysis

DISTRUSTED = 2
"""Once the checker has refused a law, each use is checked as it is made. After this many refusals it is not used."""


@dataclass
class SearchLog:
    """What a search has to report, beside its candidates."""

    stops: dict[str, None] = field(default_factory=dict)
    rounds: int = 0
    nodes: int = 0
    blocked: dict[Wire, None] = field(default_factory=dict)
    untiled: dict[Wire, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    for_gradients: dict[Wire, Callable[[], dict[Wire, Array]]] = field(default_factory=dict)
    """For a kernel's scan, what derives the same values from loops over larger tiles, for torch's backward pass."""

    def keep_kernels(self, candidates: Iterable[Candidate]) -> None:
        """Forget the kernels that are like none in these, so that nothing is derived for them."""
        kinds = set(map(_outline, filter(is_loop, walk(w for c in candidates for w in c.roots))))
        self.for_gradients = {scan: derive for scan, derive in self.for_gradients.items() if _outline(scan) in kinds}

    def include(self, other: SearchLog) -> None:
        self.stops |= other.stops
        self.faults |= other.faults
        self.for_gradients |= other.for_gradients
        self.rounds, self.nodes = max(self.rounds, other.rounds), self.nodes + other.nodes

    def lines(self) -> tuple[tuple[str | Wire, ...], ...]:
        """Notes, in which a wire stands for where it came from."""
        stops = [stop for stop in self.stops if stop != "saturated"] or ["saturated"]
        return (
            (f"search: {' and '.join(stops)}, after {self.rounds} rounds and {self.nodes:,} nodes",),
            *(("sliding is blocked at the random edge ", w) for w in self.blocked),
            *(("not tiled: ", w, f", as {why}"[:200]) for w, why in self.untiled.items()),
            *((f"a rewrite was left out, as its rule failed ({law}): {why}",) for law, why in self.faults.items()),
        )


@dataclass
class Explorer:
    """`kernels` asks for a generated kernel wherever a region can be streamed."""

    costs: CostModel
    budget: Budget
    kernels: bool = False
    variety: bool = False
    """Asks for the best candidates under some other prices too."""
    rank: int = 0
    """Asks for the tile sizes that are predicted to be this far down the list."""
    room: float | None = None
    """The bytes that a tiled loop may hold."""
    nodes: int = 0
    """Raises the budget's limit on the terms of an e-graph."""
    given: Sequence[Rule] = ()
    """The user's rules."""
    refused: Counter[str] = field(default_factory=Counter)
    """How often the checker has refused each law."""
    log: SearchLog = field(default_factory=SearchLog)
    progress: Callable[[str], None] = lambda _: None

    def anew(self) -> Explorer:
        """A silent explorer with a log of its own, which spends the same budget."""
        return dataclasses.replace(self, log=SearchLog(), progress=lambda _: None)

    def explore(self, roots: Sequence[Wire], rules: Sequence[Rule] = (), tile: bool = True) -> list[Candidate]:
        """The best candidate, then any others that `variety` asks for. Without `tile` there is just the first."""
        with self._saturated(roots, rules, thorough=self.variety and tile) as search:
            return self._candidates(search, roots, tile)

    def rearranged(self, roots: Sequence[Wire], streamed: bool = False) -> Candidate:
        """The best candidate with no new tiles, or the best for a tiler to start from if it is to be `streamed`."""
        prices, count = self.preferences(roots), self.costs.count
        with self._saturated(roots, thorough=streamed) as search:
            if streamed:
                return self._explained(search, roots, [self._extracted(search, roots, prices.streamed)])[0]
            self._folds(search, roots)
            # Several results may share an intermediate, and then it pays to spare it only if all of them do.
            peak = max(count(w.shape) for w in schedule(roots, set()) if w.operands)
            lean = prices.without(lambda w: w.operands and count(w.shape) >= peak)
            best = min((self._extracted(search, roots, price) for price in (prices.time, lean)), key=prices.total)
            return self._explained(search, roots, [best])[0]

    @contextlib.contextmanager
    def _saturated(self, roots: Sequence[Wire], rules: Sequence[Rule] = (), thorough: bool = False) -> Iterator[Search]:
        """Unless it is `thorough`, the search makes no detour around an edge that costs next to nothing."""
        costs = self.costs
        context = Context(SignAnalysis(), costs.value, costs.is_fixed, costs.freeze)
        search = Search(rules or [*self.given, *TACTICS], context, costs.seconds, self._vetoes)
        with contextlib.closing(search.engine):
            search.add(roots)
            self.progress("applying the laws")
            search.floor = 0 if thorough else max(costs.total(roots).seconds / 100, 8 * costs.target.launch_seconds)
            prices = self.preferences(roots)

            def best() -> float:
                return prices.total(self._extracted(search, roots, prices.time))

            search.run(self.budget, self.nodes, None if thorough or rules else best)
            yield search

    def _extracted(
        self, search: Search, roots: Sequence[Wire], price: Price, calls: Mapping[Wire, OwnCall] = {}
    ) -> tuple[Wire, ...]:
        shortcuts = [(w, call.inputs, call.share * sum(map(price, call.edges))) for w, call in calls.items()]
        engine = search.engine
        chosen = Extractor(engine.terms, engine.classes(), price, self.costs.value, shortcuts).best(roots)
        return tuple(chosen[root] for root in roots)

    def _candidates(self, search: Search, roots: Sequence[Wire], tile: bool) -> list[Candidate]:
        costs, signs, variety = self.costs, search.context.signs, self.variety and tile
        prices = self.preferences(roots)
        calls = costs.own_calls(roots, {})

        def extract(price: Price, with_calls: bool = True) -> tuple[Wire, ...]:
            return self._extracted(search, roots, price, calls if with_calls else {})

        if tile:
            self._folds(search, roots)
        best = extract(prices.time)
        tile = tile and not self.is_late()
        streamed = extract(prices.streamed, with_calls=False) if tile else best
        if tile and (peaks := self._tile(search, [best, streamed], signs)):
            options = [extract(prices.without(peaks.get))]
            all_tiled = prices.without(peaks.__contains__)
            if not all(peaks.values()) and not self.is_late():
                # Several regions may share an intermediate, and then it pays to tile all of them or none.
                options.append(extract(all_tiled))
            if loops := self._two_way(search, streamed):
                options.append(extract(lambda w: 0 if w in loops else all_tiled(w)))
            forced = any(peaks.values()) and any(map(is_loop, walk(options[0])))
            best = min(options if forced else [*options, best], key=prices.total)
        found = [best, *(best if self.is_late() else extract(price) for price in (prices.others() if variety else ()))]
        return self._explained(search, roots, found)

    def _explained(self, search: Search, roots: Sequence[Wire], found: Sequence[tuple[Wire, ...]]) -> list[Candidate]:
        self.log.stops[search.stop] = None
        self.log.rounds = max(self.log.rounds, search.rounds)
        self.log.nodes += len(search.engine.terms)
        self.log.blocked |= search.blocked
        self.log.faults |= search.faults
        steps = {new: search.explain(list(zip(roots, new, strict=True))) for new in dict.fromkeys(found)}
        return [Candidate(new, tuple(steps[new])) for new in found]

    def is_late(self) -> bool:
        if reason := self.budget.exhausted:
            self.log.stops[reason] = None
        return reason is not None

    def trusts(self, steps: Iterable[Use | Step]) -> bool:
        return all(self.refused[step.law] < DISTRUSTED for step in steps)

    def _vetoes(self, use: Use) -> bool:
        if use.law not in self.refused:
            return False
        return not self.trusts([use]) or refusal_of([use], [(use.left, use.right)]) is not None

    def preferences(self, roots: Sequence[Wire]) -> Preferences:
        return Preferences(self.costs, set(schedule(roots, set())), self.kernels, self.room, bool(self.given))

    def _folds(self, search: Search, roots: Sequence[Wire]) -> None:
        """Add faster forms of recurrences to the e-graph."""
        for scan in recurrences_in(roots, self.costs):
            self.progress("looking for a chunked form of a recurrence")
            found, obstacle = faster_folds(scan, self.costs, self.budget)
            self.log.untiled |= {scan: obstacle} if obstacle else {}
            for rewritten in found:
                if self.trusts(rewritten.steps):
                    search.include(rewritten.steps, rewritten.equal)

    def _tile(self, search: Search, graphs: Sequence[tuple[Wire, ...]], signs: SignAnalysis) -> dict[Wire, bool]:
        """Add tiled forms to the e-graph. Returns the wires that need not be stored, each with whether it must not."""
        costs = self.costs
        selections = [call for call in costs.own_calls(graphs[0], {}).values() if call.selects and self.room is None]
        # Each extraction builds wires of its own, so those of a selection are known by their shapes.
        selected = {w.shape for call in selections for w in call.edges}

        def is_hopeless(region: Region) -> bool:
            """Tiles of all the rows do not beat whole arrays of the selected ones, unless those are very large."""
            is_modest = costs.count(region.peak.shape) <= 8 * costs.count(region.root.shape)
            return is_modest and region.peak.shape in selected

        every = (region for roots in graphs for region in regions(roots, costs) if not is_hopeless(region))
        found = dict.fromkeys(region for region in every if not _is_chain(region, costs, self.room is not None))
        search.add(region.root for region in found)
        tiled: dict[Region, bool] = {}
        refused: dict[Wire, str] = {}
        for number, region in enumerate(found, 1):
            if self.is_late():
                break
            self.progress(f"tiling region {number} of {len(found)}")
            must = self.kernels and _is_streamed(region, self.costs)
            cramped = self.room is not None and 2 * self.costs.size(region.peak) > self.room
            planner = Planner(region, self.costs, signs, self.budget, self.room)
            outcome = planner.best(must or cramped, self.rank)
            if isinstance(outcome, str):
                refused[region.root] = outcome
            elif outcome is not None and self.trusts(outcome.steps):
                search.include(outcome.steps, [(region.root, outcome.wire)])
                parts = [(w, materialise(region.root.array.select(-1, k))) for k, w in enumerate(region.parts)]
                search.include([Use("Yoneda sliding: select part", *pair) for pair in parts], parts)
                self.log.blocked |= dict.fromkeys(outcome.blocked)
                if costs.fused or costs.native:
                    # A user who names a backend gets our own tiles in both passes, as with Triton.
                    may_call = costs.native and not self.kernels
                    library = self._library_call(search, region.root, outcome.wire) if may_call else {}
                    derive = library.copy if library else functools.partial(planner.for_gradients, outcome)
                    self.log.for_gradients |= dict.fromkeys(as_scan(outcome.wire, region.root), derive)
                tiled[region] = must and not _is_ruinous(outcome.wire, planner)
        classes = search.engine.classes()
        covered = {classes[w] for region in tiled for w in region.wires}
        self.log.untiled |= {
            search.engine.terms[classes[w]]: why for w, why in refused.items() if classes[w] not in covered
        }
        ordered = sorted(tiled, key=tiled.__getitem__)
        peaks = {classes[w]: tiled[region] for region in ordered for w in _largest(region, self.costs)}
        return {w: peaks[c] for w, c in classes.items() if c in peaks}

    def _two_way(self, search: Search, roots: Sequence[Wire]) -> set[Wire]:
        """Add loops that reduce an array along two axes at once, and return them. They are too serial for a GPU."""
        scans: set[Wire] = set()
        for loop in () if self.costs.fused else two_way_loops(roots, self.costs, search.context.signs, self.budget):
            if self.trusts(loop.steps):
                search.include(loop.steps, loop.equal)
                scans |= set(filter(is_loop, schedule([new for _, new in loop.equal], set(walk(roots)))))
        return scans

    def _library_call(self, search: Search, root: Wire, kernel: Wire) -> dict[Wire, Array]:
        """The scan of a kernel with the library's attention on the same arrays, whose backward pass is fused too."""
        classes = search.engine.classes()
        calls = (w for w in classes if w.op.label == "attention" and not is_written_out(w, self.costs))
        if not as_scan(kernel, root) or next(calls, None) is None:
            return {}
        (scan,) = as_scan(kernel, root)
        given = {classes[w]: w for w in children(scan) if w in classes}

        def price(w: Wire) -> float:
            return 0 if given.get(classes[w]) is w else NEVER if is_loop(w) else self.costs.seconds(w) + TIE_BREAK

        call = Extractor(search.engine.terms, classes, price, self.costs.value).best([root])[root]
        made = schedule([call], set(given.values()))
        is_closed = all(w.operands or isinstance(w.op, ops.Constant | ops.Position) for w in made)
        if not is_closed or not any(w.op.label == "attention" for w in made):
            return {}
        return {} if refusal_of(search.explain([(root, call)]), [(root, call)]) else as_scan(kernel, call)


def _outline(scan: Wire) -> tuple[ops.Op, ...]:
    """The operators of a nest of loops, whatever arrays it is given."""
    return tuple(w.op for w in walk([scan], lambda w: w is not scan and not w.in_loop) if w is scan or w.in_loop)


def _largest(region: Region, costs: CostModel) -> list[Wire]:
    return [w for w in region.wires if costs.count(w.shape) == costs.count(region.peak.shape)]


def _is_chain(region: Region, costs: CostModel, cramped: bool) -> bool:
    """Whether a region, such as a norm, is left to become a kernel with the chain that it lies in."""
    if costs.native and any(wire.op.label.endswith("convolution") for wire in region.wires):
        # The library keeps a convolution, and what follows it is a chain unless that is too large to store.
        return not cramped and costs.size(region.peak) <= costs.target.memory[-2:][0][0]
    has_chains = costs.fused or costs.native
    return has_chains and not _is_streamed(region, costs) and all(can_chain(w, costs) for w in region.wires)


def _is_streamed(region: Region, costs: CostModel) -> bool:
    """Whether an intermediate is so much larger than all around it that it should never be stored."""
    around = [region.root, *(w for v in _largest(region, costs) for w in v.inputs if w not in region.wires)]
    return 2 * max(costs.count(w.shape) for w in around) <= costs.count(region.peak.shape)


def _is_ruinous(kernel: Wire, planner: Planner) -> bool:
    """Whether a kernel saves little memory and takes several times as long, as that of a wide MLP does."""
    costs, region = planner.costs, planner.region
    before, after = (costs.total([w], planner.outside).seconds for w in (region.root, kernel))
    modest = costs.count(region.peak.shape) <= 8 * costs.count(region.root.shape)
    return modest and after > 2 * before + 20 * costs.target.launch_seconds
