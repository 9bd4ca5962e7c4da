"""The normal form of one entry of a wire."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from hypergraph import ops
from hypergraph.build import computed, value_of
from hypergraph.definitions import unfold
from hypergraph.dtypes import BITS, is_float
from hypergraph.index import Ix, Shape, Symbol, axis, interval, nonnegative, symbols_of
from hypergraph.ops.formula import OPERANDS
from hypergraph.wire import Array, Wire
from rules.normal import algebra as al
from rules.normal import binding, products, rankings
from rules.normal import functions as fn
from rules.normal.guards import span, tidy
from rules.normal.order import core
from rules.normal.pointwise import POWERS, compare, divide, function_value, is_spelled_out
from rules.normal.terms import (
    ALWAYS,
    INF,
    MINUS_INF,
    ONE,
    ZERO,
    Guard,
    Poly,
    TooHard,
    datum,
    factor,
    free_symbols,
    fresh,
    number,
    single,
)
from rules.signs import ANY, FINITE, NONNEGATIVE, NONZERO, POSITIVE, SignAnalysis, Signs, keeps_value, wraps

_MAX_UNROLLED = 4096
_FEW_WRITES = 4


def extreme(wire: Wire) -> int:
    """1 for a maximum of numbers, −1 for a minimum, and 0 for anything else."""
    return 0 if wire.dtype == "bool" else wire.op.extreme


@dataclass
class Normaliser:
    """Spells wires out as far as `cuts`. Wires to which `identity` gives one answer are one unknown array."""

    cuts: frozenset[Wire]
    identity: Callable[[Wire], Hashable]
    signs: SignAnalysis
    extent: Callable[[Wire], Ix | None] = lambda _: None
    """For an integer array, a size that it is known to be a valid index into."""
    fact: Callable[[Wire], Signs] = lambda _: ANY
    """What is known of an array because a graph divides by it or takes its root."""
    unroll: bool = False
    write_out: bool = False
    """Whether a difference that remains may have its short sums written out."""
    ignored: Callable[[Wire], int | None] = lambda _: None
    """For such an array of labels, the one value outside that size which it may hold too."""
    tables: dict[object, Any] = field(default_factory=dict)
    """The contents of the integer tables that were met, by the tag of their loads."""
    informed: list[Wire] = field(default_factory=list)
    """The wires for which `extent` or `fact` was used."""
    narrowed: list[Wire] = field(default_factory=list)
    """The wires of which `fact` said more than their signs do."""
    leaves: dict[Hashable, list[Wire]] = field(default_factory=dict)
    """The wires that were met and not spelled out, grouped by identity."""
    _memo: dict[tuple[Wire, Shape, bool], Poly] = field(default_factory=dict)
    _has_clamps: bool = False
    _splits_clamps: bool = False
    _idle: set[tuple[Wire, Shape]] = field(default_factory=set)

    def read(self, x: Array, point: Sequence[Ix], defined: bool) -> Poly:
        return self.entry(x.wire, x.at(point), defined)

    def entry(self, wire: Wire, point: Shape, defined: bool) -> Poly:
        """The value at `point`. If `defined`, that value is known to come from no undefined operation."""
        key = (wire, point, defined)
        if key not in self._memo:
            self._memo[key] = al.settle(self._spell(wire, point, defined))
        return self._memo[key]

    @property
    def spelled(self) -> list[Wire]:
        """The wires that have been spelled out."""
        return [wire for wire in dict.fromkeys(wire for wire, _, _ in self._memo) if wire not in self.cuts]

    def drop_idle_rectifiers(self) -> bool:
        """From now on, read `relu(x)` as `x` where some wire, such as a variance, has that form and is not negative.

        Returns whether there are any new ones.
        """
        met = [(w, at) for w, at, _ in self._memo if w not in self.cuts and is_float(w.dtype) and w.operands]
        rectifiers = [(w, at) for w, at in met if _rectified(w) and (w, at) not in self._idle]
        sure = [(w, at) for w, at in met if isinstance(w.op, ops.Contract) and self.signs.of(w) <= NONNEGATIVE]
        forms = {_scaled(self.entry(w, at, False)) for w, at in sure if rectifiers and _is_inside(at, w.shape)}
        idle = {(w, at) for w, at in rectifiers if forms and _scaled(self.read(w.operands[0], at, False)) in forms}
        self._idle |= idle
        self._memo.clear()
        return bool(idle)

    def split_clamps(self) -> bool:
        """From now on, spell out what an index that may be out of range reads. Returns whether that is anything new."""
        if self._splits_clamps or not self._has_clamps:
            return False
        self._splits_clamps = True
        self._memo.clear()
        return True

    def points(
        self, shape: Shape, avoid: Sequence[Ix] = (), unroll: bool = False
    ) -> Iterator[tuple[Shape, list[Symbol]]]:
        """Points that cover a shape, each with the variables that are left in it."""
        listed = [isinstance(n, int) and (n <= 1 or unroll or self.unroll) for n in shape]
        if math.prod(n for n, each in zip(shape, listed, strict=True) if each and isinstance(n, int)) > _MAX_UNROLLED:
            raise TooHard(f"more than {_MAX_UNROLLED:,} entries would be unrolled")
        variables = fresh(free_symbols(avoid), [((0,), (n - 1,)) for n in shape])
        choices: list[Sequence[Ix]] = [
            range(n) if each and isinstance(n, int) else [v.ix]
            for n, each, v in zip(shape, listed, variables, strict=True)
        ]
        for point in itertools.product(*choices):
            yield point, [v for v, each in zip(variables, listed, strict=True) if not each]

    def elements(self, wire: Wire, point: Shape, sign: int, defined: bool) -> Poly:
        """A set whose maximum is `sign` times the value. It looks through nested maxima."""
        if wire in self.cuts:
            return fn.members(al.scale(self.entry(wire, point, defined), sign))
        if isinstance(wire.op, ops.Map) and wire.op.name in ("copy", "detach"):
            return self.elements(wire.inputs[0], wire.operands[0].at(point), sign, defined)
        if isinstance(wire.op, ops.Concat):
            return _concat(wire, point, lambda x, at: self.elements(x.wire, x.at(at), sign, defined))

        def of(x: Array, turn: int = 1) -> Poly:
            return self.elements(x.wire, x.at(point), sign * turn, defined)

        if wire.op in (ops.Map("relu"), ops.Map("abs")) and sign == 1 and not wraps(wire.dtype):
            other = fn.members(ZERO) if wire.op.label == "relu" else of(wire.operands[0], -1)
            return al.settle(al.join([of(wire.operands[0]), other]))
        product = isinstance(wire.op, ops.Contract) and is_float(wire.dtype) and wire.is_pointwise
        if product and len(wire.operands) == 2 and value_of(wire.operands[0]) == -1:
            return of(wire.operands[1], -1)
        if extreme(wire) != sign:
            return fn.members(al.scale(self.entry(wire, point, defined), sign))
        parts = [
            binding.total(variables, self.elements(x.wire, x.at(point + inner), sign, defined))
            for x in wire.operands
            for inner, variables in self.points(x.shape[wire.batch_rank :], point)
        ]
        return al.settle(al.join(parts))

    def _spell(self, wire: Wire, point: Shape, defined: bool) -> Poly:
        op, operands = wire.op, wire.operands
        match op:
            case ops.Constant(value=value):
                return fn.constant(value)
            case ops.Position():
                return al.monomial(frozenset(point), ()) if wire.dtype == "bool" else al.from_index(point[0])
            case ops.Table(data=data) if data is not None and self.unroll and all(isinstance(x, int) for x in point):
                at = tuple(x for x, n in zip(point, data.shape, strict=True) if isinstance(x, int) and 0 <= x < n)
                value = data[at].item() if len(at) == data.ndim else 0
                return fn.constant(Fraction(value) if math.isfinite(value) else value)
            case _ if wire in self.cuts or isinstance(op, ops.Leaf | ops.Scan):
                return self._leaf(wire, point)
            case _ if (wire, point) in self._idle:
                return self.read(operands[0], point, defined)
            case ops.Defined():
                return self.read(unfold(wire), point, defined)
            case ops.Cast():
                return self._cast(operands[0], wire.dtype, point, defined)
            case ops.Concat():
                return _concat(wire, point, lambda x, at: self.read(x, at, defined))
            case ops.Gather():
                return self._gather(wire, point, defined)
            case _ if extreme(wire):
                return al.scale(fn.supremum(self.elements(wire, point, extreme(wire), defined)), extreme(wire))
            case _ if wraps(wire.dtype):
                pass
            case ops.Map(name=name):
                return self._map(name, operands, point, defined)
            case ops.Contract():
                return self._sum(wire.targets, point, operands, defined)
            case ops.Reduce() if wire.dtype == "bool":
                return self._quantifier(wire, point)
            case ops.Reduce() if self.unroll and all(isinstance(n, int) for n in wire.targets):
                inner = self.points(wire.targets)
                return al.mul(*(self.read(operands[0], point + p, defined) for p, _ in inner))
            case ops.Scatter(add=add) if (origin := self._permuted_from(wire, point)) is not None:
                moved = self.read(operands[2], (*point[:-1], origin), False)
                return al.add(self.read(operands[0], point, False), moved) if add else moved
            case ops.Scatter(add=add) if add or _distinct(operands[1]):
                return self._scatter(wire, point, add)
        return self._application(wire, point)

    def _fact(self, wire: Wire) -> Signs:
        known = self.fact(wire)
        if not self.signs.of(wire) <= known:
            self.informed.append(wire)
            self.narrowed.append(wire)
        return known

    def _leaf(self, wire: Wire, point: Shape) -> Poly:
        key = self.identity(wire)
        alike = self.leaves.setdefault(key, [])
        if wire not in alike:
            alike.append(wire)
        known, serial = self.signs.of(alike[0]) & self._fact(alike[0]), list(self.leaves).index(key)
        tag = serial, tuple(sorted(known & FINITE))
        value, op = single(factor("load", tag=tag, index=point)), alike[0].op
        if isinstance(op, ops.Table) and op.data is not None and op.data.size and op.data.dtype.kind in "iub":
            self.tables[tag] = op.data
            if wire.dtype != "bool":
                return al.from_index(datum(value, (int(op.data.min()),), (int(op.data.max()),)))
        if (label := self.ignored(alike[0])) is not None:
            is_ignored = datum(single(factor("load", tag=(-1 - serial, (0, 1)), index=point)), (0,), (1,))
            cases = [(is_ignored - 1, number(label)), (-is_ignored, self._typed(value, alike[0]))]
            return al.join(al.guarded(frozenset([guard]), p) for guard, p in cases)
        if known <= FINITE:
            return self._typed(value, alike[0], known)
        state = datum(
            single(factor("load", tag=(-1 - serial, (-1, 0, 1)), index=point)),
            (-1 if -2 in known else 0,),
            (1 if 2 in known else 0,),
        )
        pieces = [({-1 - state}, MINUS_INF), ({state, -state}, value), ({state - 1}, INF)]
        return al.join(al.guarded(frozenset(guard), p) for guard, p in pieces)

    def _typed(self, value: Poly, wire: Wire, known: Signs = FINITE) -> Poly:
        """Integers, booleans and coins become unknowns that indices and guards can hold."""
        if wire.dtype == "bool" or (isinstance(wire.op, ops.Draw) and wire.op.name == "bernoulli"):
            return al.monomial(frozenset([datum(value, (0,), (1,)) - 1]), ())
        if is_float(wire.dtype) or "complex" in wire.dtype:
            return value
        size = wire.targets[0] if wire.op.ranks else self.extent(wire)
        self.informed.append(wire)
        lows = (min(known),) if known and known <= NONNEGATIVE else (0,) if size is not None else ()
        return al.from_index(datum(value, lows, () if size is None else (size - 1,)))

    def _application(self, wire: Wire, point: Shape) -> Poly:
        """An operator of which nothing is known but that it is a function of its target axes."""
        # With ties broken alike, each top-k is a prefix of one ranking.
        op = ops.TopK(0) if wire.op.ranks else wire.op
        shapes = [x.shape[wire.batch_rank :] for x in wire.operands]
        variables = fresh(free_symbols(point), [((0,), (n - 1,)) for shape in shapes for n in shape])
        args, rest = [], iter(variables)
        for x, shape in zip(wire.operands, shapes, strict=True):
            inner = tuple(0 if n == 1 else v.ix for n, v in zip(shape, rest, strict=False))
            listed = self.unroll and all(isinstance(n, int) for n in shape)
            for p in [p for p, _ in self.points(shape)] if listed else [inner]:
                args.append(self.read(x, point[: wire.batch_rank] + p, False))
        if op.ranks and len(args) == 1:
            args = [core(args[0], variables, strict=True)[0]]
            extent = wire.targets[0]
            for sign, position in ((-1, point[-1]), (1, extent - 1 - point[-1])):
                if order := rankings.permutation_along(al.scale(args[0], sign), variables[0], extent):
                    return al.from_index(rankings.inverse_at(order, position))
        if not self.signs.of(wire) <= FINITE:
            return self._leaf(wire, point)
        tag = (op, wire.port, wire.dtype, tuple(shapes), tuple(x.dtype for x in wire.operands))
        return self._typed(rankings.cancelled(al.application(tag, point[wire.batch_rank :], variables, args)), wire)

    def _cast(self, x: Array, dtype: str, point: Shape, defined: bool) -> Poly:
        if keeps_value(x.dtype, dtype):
            return self.read(x, point, defined)
        value = self.read(x, point, False)
        if dtype == "bool" and "complex" not in x.dtype:
            return al.complement(fn.is_zero(value))

        def rounded(p: Poly) -> Poly:
            low, high = (-math.inf, math.inf) if is_float(dtype) or "complex" in dtype else _whole_range(p)
            fits = low >= 0 and high < 2 ** (BITS[dtype] - 1)
            return p if fits else fn.unknown("cast", p, tag=dtype)

        return al.by_cases(rounded, value)

    def _map(self, name: str, operands: Sequence[Array], point: Shape, defined: bool) -> Poly:
        if name == "where":
            return self._where(operands, point, defined)
        if name in ("lt", "le", "eq"):
            return compare(name, *(self.read(x, point, False) for x in operands))
        strict = defined and (is_spelled_out(name) or name in POWERS or name == "log")
        args = [self.read(x, point, strict) for x in operands]
        function = ops.POINTWISE[name]
        if is_spelled_out(name) and not (function.partial and function.definition):
            return function_value(name, *args)
        if function.definition is not None:
            # As wires, the parts that may be undefined get the benefit of what is known of their operands.
            spelled = computed(function.definition, dict(zip(OPERANDS, operands, strict=False)))
            return self.read(spelled, point, defined)
        known = self.signs.read(operands[0]) & self._fact(operands[0].wire) & FINITE
        if name == "log":
            return fn.log(args[0], known & NONNEGATIVE if defined else known)
        exponent = POWERS.get(name, args[-1].number if name == "pow" and is_float(operands[0].dtype) else None)
        if exponent is not None:
            known &= NONZERO if defined and exponent < 0 else FINITE
            return fn.power(args[0], exponent, known & NONNEGATIVE if defined and exponent % 1 else known)
        if name == "pow" and is_float(operands[0].dtype) and known == POSITIVE and all(p.is_finite for p in args):
            return fn.exp(al.mul(args[1], fn.log(args[0], known)))
        if name in ("floordiv", "mod"):
            return al.by_cases(lambda a, b: divide(name, a, b), *args)
        return fn.unknown(name, *args)

    def _where(self, operands: Sequence[Array], point: Shape, defined: bool) -> Poly:
        condition = self.read(operands[0], point, False)
        if condition.number is not None:
            return self.read(operands[1 if condition is ONE else 2], point, defined)
        # An unselected branch may be undefined. A guard records where it is selected, but a factor does not.
        defined = defined and not any(t.powers for t, _ in condition.terms)
        a, b = (self.read(x, point, defined) for x in operands[1:])
        test = operands[0].wire
        if a.is_finite and b.is_finite and test not in self.cuts and test.op in (ops.Map("lt"), ops.Map("le")):
            low, high = (self.read(x, operands[0].at(point), False) for x in test.operands)
            if low.is_finite and high.is_finite and (gap := al.settle(al.sub(high, low))).terms:
                # Where the branches differ by a multiple of the gap, it does not matter who gets the tie.
                step = al.settle(al.sub(a, b))
                ratio = Fraction(dict(step.terms).get(gap.terms[0][0], 0)) / gap.terms[0][1]
                if step is al.scale(gap, ratio):
                    return al.add(b, al.scale(fn.relu(gap), ratio))
        return fn.select(condition, a, b)

    def _sum(self, shape: Shape, point: Shape, operands: Sequence[Array], defined: bool) -> Poly:
        parts = []
        for inner, variables in self.points(shape, point):
            body = products.product(*(self.read(x, point + inner, defined) for x in operands))
            parts.append(products.reduced(_total(variables, body)) if variables else body)
        return al.add(*parts)

    def _quantifier(self, wire: Wire, point: Shape) -> Poly:
        flip = (lambda p: p) if wire.op.label == "max" else al.complement
        x, found = wire.operands[0], []
        for inner, variables in self.points(x.shape[wire.batch_rank :], point):
            true = fn.as_guards(flip(self.read(x, point + inner, False)))
            marked = al.by_cases(lambda p: fn.members(ZERO) if p is ONE else ZERO, true)
            found.append(binding.total(variables, marked))
        return flip(fn.exists(al.settle(al.join(found))))

    def _gather(self, wire: Wire, point: Shape, defined: bool) -> Poly:
        source, *indices = wire.operands

        def entry(*values: Poly) -> Poly:
            parts = []
            for cases in itertools.product(*map(self._places, values, wire.targets)):
                guards, at = zip(*cases, strict=True)
                if (guard := tidy(ALWAYS.union(*guards))) is not None:
                    parts.append(al.guarded(guard, self.read(source, (*point, *at), defined)))
            return al.join(parts)

        return al.by_cases(entry, *(self.read(x, point, False) for x in indices))

    def _places(self, index: Poly, size: Ix) -> list[tuple[Guard, Ix]]:
        """Where an index reads, case by case. One that is out of range reads the nearer end."""
        place = al.to_index(index)
        if place is not None and not _is_inside((place,), (size,)):
            self._has_clamps = True
            if self._splits_clamps:
                inside = frozenset([place, size - 1 - place])
                return [(frozenset([-1 - place]), 0), (inside, place), (frozenset([place - size]), size - 1)]
        return [(ALWAYS, _valid(index, size))]

    def _permuted_from(self, scatter: Wire, point: Shape) -> Ix | None:
        """If a scatter's positions are a whole ranking, the one entry of its source that lands at a point."""
        index, extent = scatter.operands[1], scatter.shape[-1]
        if index.shape[-1] != extent:
            return None
        (position,) = fresh(free_symbols(point), [((0,), (extent - 1,))])
        order = rankings.permutation_along(self.read(index, (*point[:-1], position.ix), False), position, extent)
        return rankings.inverse_at(order, point[-1]) if order else None

    def _scatter(self, wire: Wire, point: Shape, add: bool) -> Poly:
        base, index, source = wire.operands
        hits, written = [], []

        def lands(p: Poly) -> Poly:
            gap = _valid(p, base.shape[-1]) - point[-1]
            return al.monomial(frozenset([gap, -gap]), ())

        count = index.shape[-1]
        few = self.write_out and interval(count)[1] <= _FEW_WRITES
        for inner, variables in self.points((count,), point, unroll=few):
            hit = al.by_cases(lands, self.read(index, point[:-1] + inner, False))
            hits.append(binding.total(variables, hit))
            written.append(_total(variables, fn.select(hit, self.read(source, point[:-1] + inner, False), ZERO)))
        old = self.read(base, point, False)
        if not add:
            old = fn.select(al.join(hits) if old.is_finite else fn.exists(al.join(hits)), ZERO, old)
        return al.add(old, *written)


def _rectified(wire: Wire) -> bool:
    """Whether a wire is its first operand wherever that is not negative."""
    floored = wire.op in (ops.Map("clamp_min"), ops.Map("maximum")) and [*map(value_of, wire.operands[1:])] == [0]
    return floored or wire.op in (ops.Map("relu"), ops.Map("abs"))


def _whole_range(p: Poly) -> tuple[float, float]:
    """Bounds on a value if it is an index or a count, and otherwise none."""
    if (index := al.to_index(p)) is not None:
        return interval(index)
    if any(t.powers or c != int(c) or c < 0 for t, c in p.terms):
        return -math.inf, math.inf
    spans = ((c, [span(t.guard, v) for v in t.bound]) for t, c in p.terms)
    return 0, sum(c * math.prod(high - low + 1 for low, high in ends) for c, ends in spans)


def _is_inside(point: Shape, shape: Shape) -> bool:
    return all(nonnegative(x) and nonnegative(n - 1 - x) for x, n in zip(point, shape, strict=True))


def _scaled(p: Poly) -> Poly:
    return al.scale(p, 1 / abs(Fraction(p.terms[0][1]))) if p.terms else p


def _concat(wire: Wire, point: Shape, read: Callable[[Array, Shape], Poly]) -> Poly:
    parts, position = [], point[-1]
    for x in wire.operands:
        inside = al.monomial(frozenset([position, x.shape[-1] - 1 - position]), ())
        if inside.terms:
            value = read(x, (*point[:-1], 0 if x.shape[-1] == 1 else position))
            parts.append(al.guarded(inside.terms[0][0].guard, value))
        position = position - x.shape[-1]
    return al.join(parts)


def _total(variables: Sequence[Symbol], body: Poly) -> Poly:
    if body.is_finite or not variables:
        return binding.total(variables, body)

    def somewhere(infinity: Poly) -> Poly:
        return fn.exists(
            binding.total(variables, al.by_cases(lambda p: fn.members(ZERO) if p is infinity else ZERO, body))
        )

    finite = binding.total(variables, al.by_cases(lambda p: p if p.is_finite else ZERO, body))
    return fn.select(somewhere(MINUS_INF), MINUS_INF, fn.select(somewhere(INF), INF, finite))


def _valid(p: Poly, size: Ix) -> Ix:
    """An integer value as an index, clamped to an axis unless it is known to fit."""
    return datum(fn.clamped(p, al.from_index(size)), (0,), (size - 1,))


def _distinct(index: Array) -> bool:
    """Whether the positions along the last axis certainly differ."""
    if index.shape[-1] == 1:
        return True
    last = axis(index.rank - 1, index.shape[-1])
    plain = index.index[-1:] == (last.ix,) and not any(last in symbols_of(x) for x in index.index[:-1])
    return plain and (index.wire.op.ranks or isinstance(index.wire.op, ops.Position))
