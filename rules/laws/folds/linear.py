"""Reading the step of a fold as `S′ = gate·S + Σ key ⊗ value`, with the state seen only through weighted sums.

A value may itself hold such a sum, as that of the delta rule does. Nothing here is trusted: the checker compares the
step that is rebuilt from these parts with the original.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import is_float
from hypergraph.index import Ix, nonnegative, positions, product
from hypergraph.passes.axes import inlined, keep, plain_axis, used
from hypergraph.passes.loop import Loop
from hypergraph.wire import Array, Wire, walk
from rules.laws.folds.common import NoLaw, all_steps, body_of

_MAX_TERMS = 16
_NOT_LINEAR = "its step is not a(x)·s + b(x) in each entry of the state, nor that with a correction of rank one"


class Read(NamedTuple):
    """`Σ weights·S` over the key axis, which is last. Axes that the state lacks come first.

    It `sees` the state "before" the step, that times the gate ("gated"), or the state "after" the step.
    """

    weights: Array
    sees: Literal["before", "gated", "after"]


class Write(NamedTuple):
    """Adds `key ⊗ (value + feedback)` to the state. The value lacks the key axis."""

    key: Array
    value: Array
    feedback: Read | None = None


class Probe(NamedTuple):
    """A wire of the step that is a sum of reads, plus `offset`. `order` takes their axes to the wire's."""

    wire: Wire
    reads: tuple[Read, ...]
    offset: Array | None
    order: Sequence[int]


class Layout(NamedTuple):
    """The state with its `keys`, the axes that reads sum over, moved to the back and merged."""

    carry: Array
    keys: tuple[int, ...]

    @property
    def order(self) -> list[int]:
        return [*(k for k in range(self.carry.rank) if k not in self.keys), *self.keys]

    def keyed(self, x: Array) -> Array:
        """`x` ends in the axes of the state."""
        extra = x.rank - self.carry.rank
        x = x.permute([*range(extra), *(extra + k for k in self.order)])
        split = x.rank - len(self.keys)
        return x.reshape((*x.shape[:split], product(x.shape[split:])))

    def unkeyed(self, x: Array) -> Array:
        order, extra = self.order, x.rank - 1 - (self.carry.rank - len(self.keys))
        x = x.reshape([*x.shape[:extra], *(self.carry.shape[k] for k in order)])
        return x.permute([*range(extra), *(extra + order.index(k) for k in range(len(order)))])


class Recurrence(NamedTuple):
    """One carry of a fold. Its arrays belong to one step, and are laid out as `layout.keyed` gives them."""

    layout: Layout
    gate: Array | None
    writes: tuple[Write, ...]
    probes: tuple[Probe, ...]


class _Term(NamedTuple):
    """A product of factors that no carry enters, and of `source` if there is one."""

    factors: tuple[Array, ...]
    source: Array | None


def times(*factors: Array) -> Array:
    """A product that leaves out ones."""
    factors = tuple(b.broadcast(*factors))
    kept = [x for x in factors if b.value_of(x) != 1] or factors[:1]
    return b.mul(*kept) if len(kept) > 1 else kept[0]


class LinearStep:
    """Takes a loop's step apart, or raises `NoLaw`. With `whole_states`, no axis of a state is a key axis."""

    def __init__(self, loop: Loop, whole_states: bool = False) -> None:
        if not nonnegative(loop.op.highs[0] - 1):
            raise NoLaw("it may have no steps")
        self.loop, self._inside, self._opened = loop, body_of(loop.wire), set[Wire]()
        self._owners: dict[Wire, frozenset[int]] = {x.wire: frozenset([k]) for k, x in enumerate(loop.carries)}
        for wire in self._inside:
            if owners := frozenset[int]().union(*(self._owners.get(w, ()) for w in wire.inputs)):
                self._owners[wire] = owners
        self.recurrences = [self._recurrence(slot, whole_states) for slot in range(loop.op.carries)]

    @property
    def cuts(self) -> frozenset[Wire]:
        """The arrays from outside the loop that the parts are made of."""

        def is_unknown(wire: Wire) -> bool:
            return self._is_outside(wire) and wire not in self._opened

        return frozenset(w for w in walk(self.loop.wire.inputs, is_unknown) if is_unknown(w) and w.operands)

    def for_all_steps(self, count: Ix) -> list[Recurrence]:
        """The parts with an axis of `count` steps, ahead of the key axis. The steps past the loop's own do nothing."""

        def lifted(x: Array, fill: int | None = None, place: int = -2) -> Array:
            (whole,) = all_steps(self.loop, [x], {})
            if fill is None and not whole.uses(0):
                return whole.select(0, 0).insert(place, count)
            return b.pad(whole, 0, 0, count - whole.shape[0], fill or 0).move(0, place)

        def probe(one: Probe) -> Probe:
            return one._replace(reads=tuple(Read(lifted(read.weights), read.sees) for read in one.reads))

        def write(one: Write) -> Write:
            # A step adds nothing if its value and feedback are zero, so a constant key can stay a constant.
            feedback = one.feedback and Read(lifted(one.feedback.weights, 0), one.feedback.sees)
            key_fill, value_fill = (0, None) if b.value_of(one.key) is None else (None, 0)
            return Write(lifted(one.key, key_fill), lifted(one.value, value_fill, -1), feedback)

        return [
            Recurrence(layout, gate and lifted(gate, 1), tuple(map(write, writes)), tuple(map(probe, probes)))
            for layout, gate, writes, probes in self.recurrences
        ]

    def outputs(self, sums: Sequence[Array]) -> list[Array]:
        """The loop's outputs for all steps at once, from what each probe sums. In those the step comes first."""
        loop, given = self.loop, {}
        for probe, x in zip((probe for own in self.recurrences for probe in own.probes), sums, strict=True):
            x = x.narrow(0, 0, loop.op.highs[0]).permute([0, *(1 + k for k in probe.order)])
            given[probe.wire] = b.add(x, *all_steps(loop, [probe.offset] if probe.offset else [], {}))
        return all_steps(loop, [x.select(0, 0) for x in loop.outputs], given)

    def _is_outside(self, wire: Wire) -> bool:
        return self.loop.op.start not in wire.free

    def _recurrence(self, slot: int, whole_state: bool) -> Recurrence:
        carry, following = self.loop.carries[slot], self.loop.following[slot]
        if not is_float(carry.dtype):
            raise NoLaw(f"its state is {carry.dtype}")
        if self._owners.get(following.wire) != frozenset([slot]):
            raise NoLaw("its step mixes two states, or does not read the one that it replaces")
        terms = self._expanded(following, {carry.wire}, opens=True)
        stops = {carry.wire, following.wire} if following.is_whole else {carry.wire}
        sums = self._first_sums(stops)
        outputs = [x.wire for x in self.loop.outputs]
        needed = list(walk(outputs, lambda w: w in sums or w in stops or self._is_outside(w)))
        if stops.isdisjoint(needed) and sums and not whole_state:
            layout = Layout(carry, _summed_axes(*next(iter(sums.items()))))
            gate = _gate(terms, carry)
            probes = {wire: self._probe(wire, parts, layout, gate) for wire, parts in sums.items()}
        else:
            # The outputs see the whole state, which is then read with no sum.
            layout, gate = Layout(carry, ()), _gate(terms, carry)
            needed = list(walk(outputs, lambda w: w in stops or self._is_outside(w)))
            probes = {wire: _whole(wire, carry, layout) for wire in stops}
        writes = _writes([term for term in terms if term.source != carry], layout, probes)
        whole_gate = layout.keyed(_total(gate, carry)) if gate != [()] else None
        return Recurrence(layout, whole_gate, writes, tuple(probes[w] for w in needed if w in probes))

    def _first_sums(self, stops: set[Wire]) -> dict[Wire, list[_Term]]:
        """The sums that are linear in the state's entries, each with the terms of its summand."""
        found = {}
        for wire in self._inside:
            if _is_sum(wire) and wire in self._owners:
                try:
                    terms = self._product(wire.operands, stops, opens=False)
                except NoLaw:
                    continue
                sources = [term.source.wire for term in terms if term.source]
                if sources and stops.issuperset(sources):
                    found[wire] = terms
        return found

    def _probe(self, wire: Wire, terms: Sequence[_Term], layout: Layout, gate: list[tuple[Array, ...]]) -> Probe:
        carry, domain = layout.carry, wire.operands[0].shape
        sources = [term.source for term in terms if term.source]
        axes = _axes(sources[0])
        summed = {k for k in range(wire.batch_rank, len(domain)) if domain[k] != 1}
        if any(_axes(x) != axes for x in sources) or {axes.get(k) for k in layout.keys} != summed:
            raise NoLaw("its step sums the state along different axes")
        extra = [k for k in range(wire.batch_rank) if k not in axes.values()]
        shape = (*(domain[k] for k in extra), *carry.shape)
        at = positions(shape)
        point = dict(zip(extra, at, strict=False)) | {axis: at[len(extra) + k] for k, axis in axes.items()}
        reads, offsets = [], []
        for factors, source in terms:
            if source is None:
                offsets.append(_summed(factors, wire.batch_rank))
                continue
            own = [x.reindex(shape, [point.get(k, 0) for k in range(len(domain))]) for x in factors]
            gating = [x.expand(shape) for x in gate[0]] if len(gate) == 1 else []
            sees: Literal["before", "gated", "after"] = "before" if source.wire is carry.wire else "after"
            if sees == "before" and gating and all(own.count(x) >= gating.count(x) for x in gating):
                sees = "gated"
                for x in gating:
                    own.remove(x)
            reads.append(Read(layout.keyed(times(b.constant(1, carry.dtype, shape), *own)), sees))
        kept = [*extra, *(axes.get(k) for k in layout.order if k not in layout.keys)]
        offset = b.add(*offsets) if offsets else None
        return Probe(wire, tuple(reads), offset, [kept.index(k) for k in range(wire.batch_rank)])

    def _expanded(self, x: Array, stops: set[Wire], opens: bool) -> list[_Term]:
        """`x` as a sum of terms. A source is one of the `stops`, or a sum that a carry enters.

        If it `opens`, so is an array that no carry enters taken apart, where that may show it to be an outer product.
        """
        wire, is_stateful = x.wire, x.wire in self._owners
        if wire in stops or (is_stateful and _is_sum(wire)):
            return [_Term((), x)]
        is_product = isinstance(wire.op, ops.Contract) and not _is_sum(wire)
        is_addition = wire.op in (ops.Map("add"), ops.Map("copy"))
        if not is_stateful:
            is_full = len(used(x)) == sum(n != 1 for n in x.shape)
            if not (is_full and (is_product or is_addition) and (opens or wire.in_loop) and _has_outer_product(x)):
                return [_Term((x,), None)]
            self._opened.add(wire)
        if is_product:
            return self._product(inlined(x), stops, opens)
        if is_addition:
            return [term for y in inlined(x) for term in self._expanded(y, stops, opens)]
        if wire.op == ops.Map("where") and wire.inputs[0] not in self._owners:
            mask, *branches = inlined(x)
            one, zero = (b.constant(value, x.dtype) for value in (1, 0))
            chosen = zip(branches, (b.where(mask, one, zero), b.where(mask, zero, one)), strict=True)
            kept = ((y, share) for y, share in chosen if b.value_of(y) != 0)
            return [term for y, share in kept for term in self._product([share, y], stops, opens)]
        raise NoLaw(_NOT_LINEAR)

    def _product(self, operands: Sequence[Array], stops: set[Wire], opens: bool) -> list[_Term]:
        terms = [_Term((), None)]
        for x in operands:
            parts = self._expanded(x, stops, opens)
            if (any(t.source for t in terms) and any(t.source for t in parts)) or len(terms) * len(parts) > _MAX_TERMS:
                raise NoLaw(_NOT_LINEAR)
            terms = [_Term(s.factors + t.factors, s.source or t.source) for s in terms for t in parts]
        return terms


def _is_sum(wire: Wire) -> bool:
    return isinstance(wire.op, ops.Contract) and wire.operands[0].rank > wire.batch_rank


def _has_outer_product(x: Array) -> bool:
    """Whether sums and products lead from `x` to a product whose factors each lack some of its axes."""
    if x.wire.op not in (ops.Contract(), ops.Map("add"), ops.Map("copy")) or _is_sum(x.wire):
        return False
    operands = inlined(x)
    full = [y for y in operands if used(y) == used(x)]
    return any(map(_has_outer_product, full)) if full else isinstance(x.wire.op, ops.Contract)


def _axes(view: Array) -> dict[int, int]:
    """For each axis of a wire that is longer than one, the axis of the view that runs along it."""
    found = {k: plain_axis(view, k) for k, n in enumerate(view.wire.shape) if n != 1}
    if None in found.values():
        raise NoLaw("its step reads only a part of the state, or reshapes it")
    return {k: axis for k, axis in found.items() if axis is not None}


def _summed_axes(wire: Wire, terms: Sequence[_Term]) -> tuple[int, ...]:
    source = next(term.source for term in terms if term.source)
    return tuple(k for k, axis in _axes(source).items() if axis >= wire.batch_rank)


def _gate(terms: Sequence[_Term], carry: Array) -> list[tuple[Array, ...]]:
    return [term.factors for term in terms if term.source == carry]


def _total(products: Sequence[Sequence[Array]], like: Array) -> Array:
    one = b.constant(1, like.dtype, like.shape)
    return b.add(*(times(one, *factors) for factors in products)) if products else b.constant(0, like.dtype, like.shape)


def _summed(factors: Sequence[Array], batch_rank: int) -> Array:
    """The sum of a product over its last axes, with the factors that lack those kept outside."""
    inside = [x for x in factors if any(k >= batch_rank for k in used(x))] or factors[:1]
    outside = [keep(x, range(batch_rank)) for x in factors if x not in inside]
    return times(b.contract(inside, inside[0].rank - batch_rank), *outside)


def _whole(wire: Wire, carry: Array, layout: Layout) -> Probe:
    ones = layout.keyed(b.constant(1, carry.dtype, carry.shape))
    return Probe(wire, (Read(ones, "before" if wire is carry.wire else "after"),), None, range(carry.rank))


def _writes(terms: Sequence[_Term], layout: Layout, probes: dict[Wire, Probe]) -> tuple[Write, ...]:
    """The terms that are added to the gated state, gathered by their keys."""
    like = layout.keyed(layout.carry)
    groups: dict[tuple[Array, ...], list[_Term]] = defaultdict(list)
    for factors, source in terms:
        along = [x for x in factors if not used(x).isdisjoint(layout.keys)]
        key = tuple(sorted(map(layout.keyed, along), key=lambda x: x.wire.digest))
        groups[key].append(_Term(tuple(layout.keyed(x) for x in factors if x not in along), source))
    writes = []
    for key, parts in groups.items():
        values, feedback = [term.factors for term in parts if not term.source], list[Read]()
        for factors, source in parts:
            if source is not None:
                read, offset = _fed_back(source, layout, probes)
                feedback.append(Read(times(read.weights, _total([factors], like)), read.sees))
                values += [(*factors, offset)] if offset else []
        if len({read.sees for read in feedback}) > 1:
            raise NoLaw(_NOT_LINEAR)
        total = Read(b.add(*(read.weights for read in feedback)), feedback[0].sees) if feedback else None
        writes.append(Write(_total([key], like), _total(values, like).select(-1, 0), total))
    if sum(write.feedback is not None for write in writes) > 1:
        raise NoLaw(_NOT_LINEAR)
    return tuple(writes)


def _fed_back(source: Array, layout: Layout, probes: dict[Wire, Probe]) -> tuple[Read, Array | None]:
    """The read that a step writes back along the axes that it came from, and what is added to it."""
    probe, rest = probes.get(source.wire), layout.carry.rank - len(layout.keys)
    if not layout.keys or probe is None or len(probe.reads) != 1 or probe.reads[0].sees == "after":
        raise NoLaw(_NOT_LINEAR)
    (read,) = probe.reads
    if read.weights.rank != rest + 1 or any(layout.order[probe.order[k]] != a for k, a in _axes(source).items()):
        raise NoLaw(_NOT_LINEAR)
    return read, probe.offset and layout.keyed(source.over(probe.offset))
