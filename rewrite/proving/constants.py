"""Finding the constants of one side that the other holds too, rounded or spelled in another way."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from hypergraph import build as b
from hypergraph import ops
from hypergraph.deadline import Deadline, OutOfTime
from hypergraph.dtypes import is_integer
from hypergraph.errors import RewriteError
from hypergraph.exact import Irrational, snap
from hypergraph.graph import Hypergraph
from hypergraph.index import Ix, positions
from hypergraph.ops.formula import OPERANDS
from hypergraph.passes.batch import batched
from hypergraph.wire import Array, Wire, walk
from rewrite.proving.views import rearrangements
from rules.checker import Checker
from rules.constants import EPSILON, RoundingBounds, is_constant, literals_in
from rules.proof import Lemma, Proof, ProofError

_SHORT = 10**6
"""A fraction with a larger denominator and numerator was computed or cut off, and not typed as it is meant."""
_MOST_LITERALS = 12
_MOST_ANCHORS = 16


def matching_constants(graphs: Sequence[Hypergraph], deadline: Deadline) -> tuple[tuple[Wire, Array], ...]:
    """Constants of either graph, each with the array to take it as. The checker confirms each pair."""
    matcher = _Matcher(graphs, deadline)
    with contextlib.suppress(OutOfTime, RewriteError):  # A constant may have no value, as after a cast to 8 bits.
        matcher.match_arrays()
        matcher.match_literals()
    return tuple(matcher.pairs.items())


class _Matcher:
    def __init__(self, graphs: Sequence[Hypergraph], deadline: Deadline) -> None:
        self.graphs, self.deadline = graphs, deadline
        self.bounds = RoundingBounds()
        self.values = self.bounds.exact.read
        self.pairs: dict[Wire, Array] = {}
        self.kept = set(graphs[0].wires) & set(graphs[1].wires)
        """The wires that must stay as they are: both sides have them, or something is taken as them."""
        self.gains = [w for graph in graphs for w in self._literals(graph) if _is_telling(w) and w not in self.kept][:4]
        """Literals that the other side may have multiplied into a table."""

    def match_arrays(self) -> None:
        """Formulas have more to say in a proof than tables, so a table is replaced first where it can be."""
        own = [[w for w in graph.wires if self._may_be_rounded(w)] for graph in self.graphs]
        for side in (0, 1):
            own[side] += filter(self._may_be_rounded, _tabulated(self.graphs[side], self.graphs[1 - side]))
        for tables_only, side in itertools.product((True, False), (1, 0)):
            sources = [w for w in reversed(own[1 - side]) if w not in self.pairs]
            pending, seen = self._read_by_the_model(self.graphs[side]) if sources else [], set()
            while pending:
                wire = pending.pop()
                if wire in seen or wire in self.kept or wire in self.pairs:
                    continue
                seen.add(wire)
                is_wanted = wire in own[side] and (isinstance(wire.op, ops.Table) or not tables_only)
                if not is_wanted or not self._match(wire, sources):
                    pending += wire.inputs

    def _may_be_rounded(self, wire: Wire) -> bool:
        """Whether a wire is a constant that holds a table, or a function that is more than arithmetic."""
        if wire.varies or not wire.shape or not is_constant(wire):
            return False
        inexact = (w for w in walk([wire]) if w.dtype in EPSILON and not w.op.selects)
        return any(
            isinstance(w.op, ops.Table) or w.op.family in ("exp and log", "angle sums", "powers") for w in inexact
        )

    def _read_by_the_model(self, graph: Hypergraph) -> list[Wire]:
        read = (*(x for wire in graph.wires if wire.varies for x in wire.inputs), *(x.wire for x in graph.results))
        return [wire for wire in dict.fromkeys(read) if not wire.varies]

    def _match(self, wire: Wire, sources: Sequence[Wire]) -> bool:
        core, repeat = self._without_repeats(wire)
        for source in sources:
            self.deadline.check()
            if any(w in self.pairs and self.pairs[w].wire is not w for w in walk([source])):
                continue
            whole, source_repeat = self._without_repeats(source)
            for view in self._views(core, whole):
                if self.bounds.distance(core, view) is None:
                    continue
                x = b.cast(view.reindex(wire.shape, repeat), wire.dtype)
                if self.bounds.distance(wire.array, x) is None:
                    continue
                if not self._is_provable(wire, x):
                    self.pairs[wire] = x
                    # The normal form cannot see that a table repeats itself.
                    tiled = whole.reindex(source.shape, source_repeat)
                    if isinstance(source.op, ops.Table) and not tiled.is_whole:
                        self.pairs[source] = tiled
                    self.kept.update(walk([source]))
                self.kept.update(walk([wire]) if wire not in self.pairs else ())
                return True
        return False

    def _without_repeats(self, wire: Wire) -> tuple[Array, list[Ix]]:
        """A wire without the halves or the neighbours that repeat others, and where in that each entry of it is."""
        core, at = wire.array, list(positions(wire.shape))
        for k, extent in enumerate(self.values(core).shape):
            half = extent // 2
            if extent > 1 and self._same(core.narrow(k, 0, extent - 1), core.narrow(k, 1, extent - 1)):
                core, at[k] = core.narrow(k, 0, 1), 0
            elif half and extent % 2 == 0 and self._same(core.narrow(k, 0, half), core.narrow(k, half, half)):
                core, at[k] = core.narrow(k, 0, half), at[k] % half
            elif half and extent % 2 == 0 and self._same(core.narrow(k, 0, half, 2), core.narrow(k, 1, half, 2)):
                core, at[k] = core.narrow(k, 0, half, 2), at[k] // 2
        return core, at

    def _same(self, x: Array, y: Array) -> bool:
        return np.array_equal(self.values(x), self.values(y))

    def _views(self, target: Array, source: Array) -> Iterator[Array]:
        """Blocks of the source or of its multiples that have a telling entry of the target in the right place."""
        wanted = self.values(target)
        if not np.isfinite(wanted).any():
            return
        gains = (scaled(source, b.value_of(w.array) or 1) for w in self.gains for scaled in (b.mul, b.div))
        for signed in (source, b.neg(source), *gains):
            if source.is_whole and signed is source:
                yield from rearrangements(source.wire, target.shape, 6)
            entry = _telling_entry(wanted)
            with np.errstate(invalid="ignore"):
                gaps = np.abs(self.values(signed) - wanted[entry])
            slack = self.bounds.read(signed) + self.bounds.read(target)[entry]
            for anchor in np.argwhere(gaps <= slack)[:_MOST_ANCHORS]:
                yield from _blocks(signed, wanted.shape, entry, anchor.tolist())

    def _is_provable(self, wire: Wire, x: Array) -> bool:
        """Whether two formulas are the same by algebra, so that nothing need be assumed."""
        nothing = Hypergraph((), ())
        with contextlib.suppress(ProofError), self.deadline.share(0.2, 0.5).enforced():
            Checker(Proof(nothing, nothing)).accept(Lemma("algebra", wire, b.materialise(x)))
            return True
        return False

    def match_literals(self) -> None:
        """Write each long literal that one side has alone in terms of the other literals."""
        found = [self._literals(graph) for graph in self.graphs]
        implied = (w for graph in self.graphs for wire in graph.wires for w in _defining_literals(wire))
        everything = list(dict.fromkeys([*found[0], *found[1], *implied]))
        alone = [w for w in everything if _is_long(w) and w not in self.kept and (w in found[0]) != (w in found[1])]
        if len(alone) > 4 * _MOST_LITERALS:
            return
        for wire in reversed(alone):
            others = [w for w in everything if w is not wire and w not in self.pairs]
            others.sort(key=lambda w: (w in found[0]) == (wire in found[0]))
            for x in _expressions(wire, others) if wire not in self.kept else ():
                self.deadline.check()
                if self.bounds.distance(wire.array, x) is not None:
                    if not self._is_provable(wire, x):
                        self.pairs[wire] = x
                        self.kept.update(walk([x.wire]))
                    break

    def _literals(self, graph: Hypergraph) -> list[Wire]:
        wires = list(walk((x.wire for x in graph.results), self.pairs.__contains__))
        wires += [literal for wire in wires for literal in literals_in(wire).values()]
        numbers = (w for w in wires if isinstance(w.op, ops.Constant) and w.dtype in EPSILON)
        return [w for w in dict.fromkeys(numbers) if 1e-30 < abs(_number(w)) < 1e30]


def _tabulated(graph: Hypergraph, other: Hypergraph) -> list[Wire]:
    """A graph's functions of positions that are data, at every position for which the other graph stores a row."""
    lookups = (w for w in other.wires if isinstance(w.op, ops.Gather) and is_constant(w.inputs[0]))
    counts = dict.fromkeys(w.targets[0] for w in lookups if len(w.targets) == 1)
    found = []
    for cast in (w for w in graph.wires if counts and w.varies and isinstance(w.op, ops.Cast)):
        if is_integer(cast.operands[0].dtype) and cast.dtype in EPSILON:
            functions = {cast: None}
            for wire in graph.wires:
                varying = [x for x in wire.inputs if x.varies]
                if varying and wire.op.broadcasts and all(x in functions for x in varying):
                    functions[wire] = None
            for count in counts:
                shape = (count, *cast.shape)
                every = b.cast(b.position(shape, positions(shape)[0]), cast.dtype)
                found += [x.wire for x in batched([w.array for w in functions], count, {cast: every})]
    return found


def _telling_entry(values: np.ndarray[tuple[int, ...], np.dtype[np.float64]]) -> tuple[int, ...]:
    """The place of the finite entry that lies furthest from all the others."""
    order = np.argsort(np.where(np.isfinite(values), values, np.nan), axis=None)[: np.isfinite(values).sum()]
    steps = np.diff(values.ravel()[order], prepend=-np.inf, append=np.inf)
    return tuple(map(int, np.unravel_index(order[np.minimum(steps[:-1], steps[1:]).argmax()], values.shape)))


def _blocks(source: Array, shape: tuple[int, ...], entry: Sequence[int], anchor: Sequence[int]) -> Iterator[Array]:
    """The views of a source, by slices and transposes, that have its entry at `anchor` at their `entry`."""
    moving = [k for k, n in enumerate(shape) if n > 1]
    for axes in itertools.permutations([k for k, n in enumerate(source.shape) if n != 1], len(moving)):
        for steps in itertools.product((1, 2, -1), repeat=len(moving)):
            point: list[Ix] = list(anchor)
            for k, along, step in zip(moving, axes, steps, strict=True):
                point[along] = anchor[along] + step * (positions(shape)[k] - entry[k])
            # The bounds are those of the source as an array, which may be a part of its wire.
            if Array(b.argument(0, source.shape).wire, tuple(point), shape).in_bounds():
                yield source.reindex(shape, point)


def _number(literal: Wire) -> float:
    assert isinstance(literal.op, ops.Constant)
    return float(literal.op.value)


def _is_long(literal: Wire) -> bool:
    value = b.value_of(literal.array)
    return isinstance(value, Fraction) and min(abs(value.numerator), value.denominator) > _SHORT


def _is_telling(literal: Wire) -> bool:
    """Whether a number is too special to turn up as a factor of another by chance."""
    value = b.value_of(literal.array)
    return not isinstance(value, Fraction) or min(abs(value.numerator), value.denominator) > 1000


def _defining_literals(wire: Wire) -> list[Wire]:
    """The numbers in the definition of a pointwise function, such as the `√(2/π)` of a GELU."""
    if not isinstance(wire.op, ops.Map) or not wire.op.function.definition or wire.dtype not in EPSILON:
        return []
    body = b.computed(wire.op.function.definition, dict.fromkeys(OPERANDS, b.argument(0, (), wire.dtype)))
    return [w for w in walk([body.wire]) if isinstance(w.op, ops.Constant) and 0 < abs(_number(w)) < np.inf]


def _expressions(literal: Wire, others: Sequence[Wire]) -> Iterator[Array]:
    """Simple expressions in other literals that come close to a long one, the simplest first."""
    value, dtype = _number(literal), literal.dtype
    numbers = {b.constant(b.value_of(w.array) or 0, dtype): _number(w) for w in others}
    yield from (x for x, number in numbers.items() if abs(number - value) < 1e-6 * abs(value))
    terms: list[tuple[Array, float]] = []
    long = [(x, n) for x, n in numbers.items() if _is_telling(x.wire)][:_MOST_LITERALS]
    for x, number in long:
        terms += [(b.sub(1, x), 1 - number), (b.add(1, x), 1 + number)]
        inverse = b.pointwise("recip", x)
        terms += [(x, number), (b.mul(x, x), number**2), (inverse, 1 / number), (b.mul(inverse, inverse), number**-2)]
        if number > 0:
            terms.append((b.pointwise("sqrt", x), number**0.5))
    for (x, m), (y, n) in itertools.permutations(long, 2):
        terms += [(b.mul(x, y), m * n), (b.mul(x, b.pointwise("recip", y)), m / n)]
    for x, number in numbers.items():
        if number > 0 and number != 1:
            terms += [(b.pointwise(name, x), float(ops.POINTWISE[name].numpy(number))) for name in ("log", "log2")]
    # Python's own arithmetic is in float64. A literal that has been through float32 gets fewer factors to choose from.
    for tolerance, simplest in ((1e-14, 1 << 20), (EPSILON["float32"], 64)):
        for x, number in terms:
            if factor := _simple_factor(value / number, tolerance, simplest):
                yield x if factor == 1 else b.mul(x, factor)
    if not _is_long((simple := b.constant(snap(float(np.float32(value)), single=True), dtype)).wire):
        yield simple


def _simple_factor(ratio: float, tolerance: float, simplest: int) -> Fraction | Irrational | None:
    """A short fraction, or the root of one, within a relative tolerance of a number."""
    for root in (1, 2):
        near = Fraction(abs(ratio) ** root).limit_denominator(simplest)
        is_short = 0 < near.numerator * near.denominator <= simplest
        if is_short and abs(float(near) ** (1 / root) / abs(ratio) - 1) <= tolerance:
            signed = near if ratio > 0 else -near
            return signed if root == 1 else Irrational(signed, root)
    return None
