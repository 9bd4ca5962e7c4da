"""Chains of pointwise edges, norms, pools and reductions, each as one kernel.

A chain becomes a scan of a single step, whose counter is added to all that it reads. That marks its edges as the
kernel's, and unrolling proves it equal to them. The tile program then shares the work out, as memory is laid out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.deadline import Deadline
from hypergraph.definitions import define
from hypergraph.dtypes import is_float
from hypergraph.index import Floor, Ix, atoms_of, positions
from hypergraph.passes.transform import substituted
from hypergraph.wire import Array, Wire, children, replace, walk
from rewrite.egraph.saturation import refusal_of
from rewrite.lowering import kernel_obstacle
from rewrite.lowering.channels import Frames, is_image
from rewrite.lowering.kernels.edges import is_reproducible, rounds
from rewrite.lowering.kernels.grid import PANEL_COLUMNS
from rewrite.lowering.kernels.reading import is_permutation
from rewrite.optimising.candidates import Candidate, instances
from rewrite.optimising.cost import CostModel
from rewrite.optimising.library import cpu_flops, is_thin_product
from rewrite.optimising.scheduling import OwnCall, is_view, schedule
from rules.laws.folds import unrolled
from rules.proof import Lemma, Step

_LONGEST_ROW_ON_A_GPU, _LONGEST_ROW = 1 << 13, 1 << 18
"""The most entries that a chain may reduce to one."""
_SMALLEST = 1 << 13
"""The entries below which a C kernel saves too little to be worth building."""
_SMALL_WEIGHT_BYTES = 1 << 19
"""A product whose smaller operand is larger than this stays with the library, which blocks it for the caches."""
_TRUST_IN_PANELS = 0.2
"""Kernels for convolutions with their channels last keep up with the library, so less is asked of their prices."""
_SLOW = 30
"""The operations for each entry above which a single call of torch's may be worth a kernel."""
_BY_ROWS = ("rms_norm", "layer_norm", "softmax", "log_softmax", "logsumexp")
_ONE_STEP = ops.Scan("chain", (0,), (1,), 1, 0)


def can_chain(wire: Wire, costs: CostModel) -> bool:
    if not wire.operands or not wire.op.broadcasts or (wire.dtype == "float64" and not costs.native):
        return False
    if (costs.freeze and costs.is_fixed(wire)) or not any(is_float(w.dtype) for w in (wire, *wire.inputs)):
        return False
    if wire.is_pointwise or isinstance(wire.op, ops.Concat):
        return True
    row = wire.operands[0].shape[wire.batch_rank :]
    reduces = isinstance(wire.op, ops.Contract | ops.Reduce) and costs.matmul_sides(wire) is None
    longest = _LONGEST_ROW if costs.native else _LONGEST_ROW_ON_A_GPU
    return (reduces or wire.op.label in _BY_ROWS) and costs.count(row) <= longest


def is_large(wire: Wire, costs: CostModel) -> bool:
    return costs.count(wire.operands[0].shape) >= _SMALLEST


class _Chain(NamedTuple):
    root: Wire
    members: frozenset[Wire]

    @property
    def inputs(self) -> list[Wire]:
        return [w for w in walk([self.root], lambda w: w not in self.members) if w not in self.members]


class _Fused(NamedTuple):
    """A chain as a kernel, over blank leaves that stand for the wires in `real`."""

    kernel: Wire
    scan: Wire
    plain: Array
    steps: tuple[Step, ...]
    real: Mapping[Wire, Wire]
    before: tuple[Step, ...] = ()
    """Steps about the real wires, which lead to the chain that the kernel is."""


@dataclass
class Chains:
    """Without `always`, a chain is fused only where that is predicted to pay."""

    costs: CostModel
    always: bool
    deadline: Deadline
    doubt: float = 0.15
    """The share of the library product's time that a kernel must be predicted to save, if it is to take that in."""
    apart: bool = False
    """Whether a chain is cut before a pool, which would make a convolution in its kernel read with a stride."""
    _known: dict[Wire, _Fused | None] = field(default_factory=dict)

    def fused(self, roots: Sequence[Wire]) -> tuple[Candidate | None, dict[Wire, Array]]:
        """The roots with their chains as scans, if they have any, and the plain edges of each kind of scan."""
        order, calls = schedule(roots, set()), self.costs.own_calls(roots, {})
        rounded = self._rounded(order)
        kernels: dict[Wire, _Fused] = {}
        for chain in _chains(order, set(roots), self._chainable(order, calls.values(), rounded)):
            # A reshaped or overlapping read computes its source again, so it may be better to store that.
            inside = [w for w in order if w in chain.members]
            reshaped = {x.wire for w in inside for x in w.operands if x.wire in inside and not is_permutation(x)}
            earliest = frozenset([w for w in inside if w in reshaped][:1])
            splits = dict.fromkeys([frozenset[Wire](), earliest, frozenset(reshaped)])
            # Reductions along different axes, as in Sinkhorn's iteration, leave one kernel nothing to share out.
            reductions = [w for w in inside if w.targets and not isinstance(w.op, ops.Concat)]
            if len({w.operands[0].index for w in reductions}) > 1:
                splits[frozenset(reductions)] = None
            # A product's kernel is best ended before its result is padded, or joined to something else.
            joined = [x for w in inside if isinstance(w.op, ops.Concat) for x in w.inputs if x in inside]
            splits[frozenset(joined[:1])] = None
            ways = [_chains(inside, {chain.root, *stored}, chain.members) for stored in splits]
            if self.apart and len(ways) > 1 and has_one_convolution(order):
                ways = ways[1:]
            priced = (self._best(way, order, roots, calls, rounded) for way in ways)
            kernels |= max(priced, key=lambda pair: pair[0])[1]
        if self.costs.native:
            kernels |= self._thin_products(order, calls, kernels, rounded)
        if not kernels:
            return None, {}
        image: dict[Wire, Wire] = {}
        for wire in walk(roots):
            if (fused := kernels.get(wire)) is not None:
                # A padded input is a new wire, made from old ones.
                given = replace(list(fused.real.values()), image)
                real = {blank: given[w] for blank, w in fused.real.items()}
                image[wire] = replace([fused.kernel], real)[fused.kernel]
            else:
                image[wire] = wire.with_inputs(image[w] for w in wire.inputs)
        steps = tuple(step for x in kernels.values() for step in (*x.before, *instances(x.steps, x.real)))
        return Candidate(tuple(image[w] for w in roots), steps), {x.scan: x.plain for x in kernels.values()}

    def _thin_products(
        self, order: Sequence[Wire], calls: Mapping[Wire, OwnCall], kernels: Mapping[Wire, _Fused], rounded: Set[Wire]
    ) -> dict[Wire, _Fused]:
        """A product of a few rows, as in decoding, is worth a kernel even with no chain after it."""
        found = {}
        taken = {w for root, fused in kernels.items() for w in schedule([root], set(fused.real.values()))}
        for product in (w for w in order if is_thin_product(w, self.costs) and w not in taken and w not in rounded):
            # The library adds a bias on the way, and so must the kernel.
            root = next((w for w, call in calls.items() if product in call.edges), product)
            members = frozenset(calls[root].edges if root in calls else [product])
            gain, fused = self._priced(_Chain(root, members), calls)
            if fused and taken.isdisjoint(members) and gain > self.doubt * self.costs.seconds(product):
                found[root] = fused
        return found

    def _chainable(self, order: Sequence[Wire], calls: Iterable[OwnCall], rounded: Set[Wire]) -> set[Wire]:
        found = {wire for wire in order if can_chain(wire, self.costs)}
        # A library's product or convolution adds its own bias on the way.
        found -= {edge for call in calls if not found.issuperset(call.edges) for edge in call.edges}
        return found - {wire for wire in rounded if not is_reproducible(wire)}

    def _rounded(self, order: Sequence[Wire]) -> set[Wire]:
        """What goes on to be rounded to whole numbers, and so has to have torch's very bits."""
        rounded: set[Wire] = set()
        for wire in reversed(order):
            if rounds(wire) or (wire in rounded and can_chain(wire, self.costs)):
                rounded.update(wire.inputs)
        return rounded

    def _with_product(
        self, chain: _Chain, source: Wire, order: Sequence[Wire], roots: Sequence[Wire], calls: Mapping[Wire, OwnCall]
    ) -> _Chain | None:
        """The chain as the epilogue of a small product or convolution that nothing else reads."""
        costs = self.costs
        edges = set(schedule([source], set(calls[source].inputs))) if source in calls else {source}
        members = chain.members | edges
        is_shared = any(not edges.isdisjoint(children(w)) for w in order if w not in members)
        products = [w for w in edges if w.operands and not can_chain(w, costs)]
        if is_shared or not edges.isdisjoint(roots) or len(products) != 1 or costs.has_thin_read(members):
            return None
        (product,) = products
        # Among several convolutions, a kernel is a match for the library only if the channels are last.
        is_convolution = product.op.label == "convolution" and (costs.frames or has_one_convolution(order))
        is_product = is_convolution or costs.matmul_sides(product)
        sizes = [costs.read(x) for x in product.operands]
        if _has_panels(product, costs):
            sizes.append(costs.read(product.operands[1]) * PANEL_COLUMNS // costs.value(product.shape[-3]))
        is_small = is_product and min(sizes) <= _SMALL_WEIGHT_BYTES
        return _Chain(chain.root, members) if is_small else None

    def _best(
        self,
        chains: Iterable[_Chain],
        order: Sequence[Wire],
        roots: Sequence[Wire],
        calls: Mapping[Wire, OwnCall],
        rounded: Set[Wire],
    ) -> tuple[float, dict[Wire, _Fused]]:
        """The seconds that fusing some of these chains saves, and their kernels."""
        saved, kernels = 0.0, {}
        for chain in chains:
            gain, fused = self._priced(chain, calls)
            if gain <= 0:
                gain, fused = (1e-9, fused) if self.always else (0, None)
            largest = max(map(self.costs.size, chain.inputs)) if self.costs.native else None
            for source in (w for w in chain.inputs if self.costs.size(w) == largest):
                longer = self._with_product(chain, source, order, roots, calls)
                if longer is None or not rounded.isdisjoint(longer.members):
                    continue
                more, whole = self._priced(longer, calls)
                product = max(longer.members - chain.members, key=self.costs.seconds)
                doubt = self.doubt - _TRUST_IN_PANELS if _has_panels(product, self.costs) else self.doubt
                more -= doubt * self.costs.seconds(product)
                if whole and more > gain:
                    gain, fused = more, whole
            if fused:
                saved, kernels[chain.root] = saved + gain, fused
        return saved, kernels

    def _priced(self, chain: _Chain, calls: Mapping[Wire, OwnCall]) -> tuple[float, _Fused | None]:
        """The seconds that a chain's kernel saves, and that kernel, if it has one."""
        costs = self.costs
        unpadded, lemmas = _with_padding_ahead(chain, costs.frames)
        if not self._is_worth_pricing(chain) or (fused := self._kernel(unpadded)) is None:
            return 0, None
        own = {wire: call for wire, call in calls.items() if chain.members.issuperset(call.edges)}
        gain = costs.total([chain.root], chain.inputs, own).seconds - costs.seconds(fused.scan)
        gain -= costs.total(unpadded.inputs, chain.inputs).seconds
        gain -= 0 if costs.native else costs.target.host_seconds
        return gain, fused._replace(before=lemmas)

    def _is_worth_pricing(self, chain: _Chain) -> bool:
        costs, edges = self.costs, [w for w in chain.members if not is_view(w)]
        if any(costs.count(w.shape) == 0 for w in (*edges, *chain.inputs)):
            return False
        is_slow_alone = costs.native and any((cpu_flops(w) or 0) >= _SLOW or is_thin_product(w, costs) for w in edges)
        if len(edges) < 2 and not is_slow_alone and not any(w.op.label in _BY_ROWS[:2] for w in edges):
            return False
        return self.always or not costs.native or any(is_large(w, costs) for w in edges)

    def _kernel(self, chain: _Chain) -> _Fused | None:
        """Chains that differ only in what they read are derived once."""
        given = [w for w in chain.inputs if w.shape and not isinstance(w.op, ops.Position)]
        given += [w for w in chain.inputs if not w.shape and not isinstance(w.op, ops.Constant)]
        blanks = {w: Wire(ops.Input(w.type, f"_{k}")) for k, w in enumerate(given)}
        root = replace([chain.root], blanks)[chain.root]
        if root not in self._known and not self.deadline.passed:
            self._known[root] = self._derived(root, [blank for blank in blanks.values() if blank.shape])
        fused = self._known.get(root)
        return fused and fused._replace(real={blank: w for w, blank in blanks.items()})

    def _derived(self, root: Wire, leaves: Sequence[Wire]) -> _Fused | None:
        shifted = {w: Array(w, (w.array.index[0] + _ONE_STEP.start.ix, *w.array.index[1:]), w.shape) for w in leaves}
        plain = root.array.reshape(_refined(root)).insert(0)
        (scan,) = b.scan(_ONE_STEP, [], [], substituted([plain], shifted))
        costs = self.costs
        if not leaves or not (
            costs.is_native(scan.wire) if costs.native else not kernel_obstacle(scan.wire, costs.target)
        ):
            return None
        unrolling = unrolled(scan.wire)
        ((_, written),) = unrolling.equal
        kernel, same = (b.materialise(x.reshape(root.shape)) for x in (scan, written.array))
        # Unrolling makes the edges again, and may simplify some.
        cuts = frozenset(walk([root])) & frozenset(walk([same]))
        steps = (*unrolling.steps, Lemma("symmetry: axis order", root, same, cuts))
        return None if refusal_of(steps, [(root, kernel)]) else _Fused(kernel, scan.wire, plain, steps, {})


def _has_panels(wire: Wire, costs: CostModel) -> bool:
    """Whether a kernel would take a convolution's weights a few output channels at a time."""
    return wire.op.label == "convolution" and is_image(wire.shape, costs.frames)


def has_one_convolution(wires: Iterable[Wire]) -> bool:
    return sum(w.op.label == "convolution" for w in wires) == 1


def _with_padding_ahead(chain: _Chain, frames: Frames) -> tuple[_Chain, tuple[Step, ...]]:
    """A convolution reads each entry many times, and so is far quicker on a padded copy than with a test at each.

    With the channels last, one test serves for them all.
    """
    for wire in (w for w in chain.members if w.op.label == "convolution"):
        assert isinstance(wire.op, ops.Defined)
        (x, kernel), options = wire.operands, dict(wire.op.params)
        if any(padding := options["padding"]) and not is_image(x.shape, frames):
            for k, width in enumerate(padding, wire.batch_rank + 1):
                x = b.pad(x, k, width, width)
            options["padding"] = (0,) * len(padding)
            bare = b.materialise(define("convolution", [x, kernel], wire.batch_rank, **options))
            image = replace([chain.root], {wire: bare, **{w: w for w in chain.inputs}})
            lemma = Lemma("definition: pad ahead", wire, bare, frozenset([x.wire, kernel.wire]))
            return _Chain(image[chain.root], frozenset(image.get(w, w) for w in chain.members)), (lemma,)
    return chain, ()


def _chains(order: Sequence[Wire], stored: Set[Wire], chainable: Set[Wire]) -> list[_Chain]:
    """Each last edge, with the edges before it that nothing else reads."""
    readers: dict[Wire, set[Wire]] = defaultdict(set)
    for wire in order:
        for source in children(wire):
            readers[source].add(wire)
    last: dict[Wire, Wire] = {}
    members: dict[Wire, set[Wire]] = defaultdict(set)
    for wire in (w for w in reversed(order) if w in chainable):
        ends = {last.get(reader) for reader in readers[wire]}
        end = ends.pop() if len(ends) == 1 and wire not in stored else None
        last[wire] = end or wire
        members[last[wire]].add(wire)
    return [_Chain(root, frozenset(wires)) for root, wires in members.items()]


def _refined(root: Wire) -> list[Ix]:
    """The root's shape, with each axis split where the chain divides it, as a group norm does the channels."""
    divisors: dict[Ix, set[int]] = defaultdict(set)
    pending, seen = [root.array], set[Array]()
    while pending and len(seen) < 256:
        x = pending.pop()
        if x in seen:
            continue
        seen.add(x)
        for atom in (atom for part in x.index for atom in atoms_of(part)):
            if isinstance(atom, Floor) and isinstance(atom.bottom, int):
                divisors[atom.top].add(atom.bottom)
        if x.wire.operands and x.wire.is_pointwise:
            pending += map(x.over, x.wire.operands)
    shape: list[Ix] = []
    for position, length in zip(positions(root.shape), root.shape, strict=True):
        for divisor in sorted(divisors.get(position, ()), reverse=True):
            if isinstance(length, int) and length % divisor == 0:
                shape.append(length // divisor)
                length = divisor
        shape.append(length)
    return shape
