"""From an address back to the program, step and lane that write there.

An address that spells its variables out as digits is solved for them, in a time that does not follow the sizes.
Changes of variables bring most others to that form. What is left is inverted by going through every position.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from hypergraph import index as ix
from hypergraph.index import Atom, Floor, Ix, Symbol
from rewrite.lifting import points
from rewrite.lifting import terms as t
from rewrite.lifting.errors import Unreadable
from rewrite.lifting.layouts import Access
from rewrite.lifting.points import Table, Values
from rewrite.lifting.simplifying import facts, given, simplify
from rewrite.lifting.terms import Term

_MOST_CHANGES = 12
_MOST_WRITERS = 4


@dataclass(frozen=True)
class Inverse:
    """An access in new `variables`. `carry` takes any term in its old variables to the new ones."""

    variables: tuple[Symbol, ...]
    address: Ix
    mask: Term
    carry: Callable[[Term], Term]
    crowded: int | None = None
    """An address that many instances write, if the variables that are left are not free of the address."""

    def changed(self, old: Sequence[Symbol], new: Sequence[Ix], change: Callable[[Term], Term], valid: Term) -> Inverse:
        mask = simplify(t.every([change(self.mask), valid]))
        address = simplify(change(t.integer(self.address)), given(frozenset(), mask)).ix
        variables = (*(v for v in self.variables if v not in old), *t.variables_of(new))
        return Inverse(variables, address, mask, lambda term: change(self.carry(term)))

    def substituted(self, values: Mapping[Symbol, Ix], new: Sequence[Ix] = (), valid: Term = t.TRUE) -> Inverse:
        inside = [t.within(x, t.extent(v)) for v, x in values.items()]
        return self.changed(list(values), new, lambda term: t.substitute(term, values), t.every([valid, *inside]))

    def fresh(self, name: str, count: int) -> Ix:
        return t.fresh(name, count, self.variables)


def invert(access: Access, target: Ix) -> list[Inverse]:
    """The instances of an access that write at `target`, as terms in it.

    Each holds where its mask does. The variables that it has left are those which the address does not depend on.
    """
    state = Inverse(access.variables, access.address, access.mask, lambda term: term).substituted({})
    for _ in range(_MOST_CHANGES):
        if state.mask is t.FALSE:
            return []
        if (solved := _by_digits(state, target)) is not None:
            return [solved]
        changed = _pinned(state) or _regrouped(state) or _by_tiles(state, access)
        if changed is None:
            break
        state = changed
    return list(_by_positions(state, target, access))


def _by_digits(state: Inverse, target: Ix) -> Inverse | None:
    slopes = dict(ix.terms_of(state.address))
    base = slopes.pop((), 0)
    if not all(len(m) == 1 and isinstance(m[0], Symbol) for m in slopes):
        return None
    known = facts(given(frozenset(), state.mask))
    # A variable that counts down is a digit when it is counted from its other end.
    digits = {m: m[0].ix if c > 0 else int(m[0].most) - m[0].ix for m, c in slopes.items()}
    base += sum(c * int(m[0].most) for m, c in slopes.items() if c < 0)
    lower, rest, values = state.address - base, target - base, {}
    for monomial, c in sorted(slopes.items(), key=lambda pair: -abs(pair[1])):
        place, (v,) = abs(c), ix.symbols_of(digits[monomial])
        lower -= place * digits[monomial]
        shifts = (base % place, 0, base % place - place)
        fitting = (
            s for s in shifts if ix.nonnegative(lower + s, known) and ix.nonnegative(place - 1 - lower - s, known)
        )
        if (shift := next(fitting, None)) is None:
            return None
        digit = (rest + shift) // place
        rest -= place * digit
        values[v] = digit if c > 0 else int(v.most) - digit
    return state.substituted(values, valid=t.equal(rest, 0))


def _pinned(state: Inverse) -> Inverse | None:
    """Without a variable to which the mask leaves one value."""
    known = [x for x in facts(given(frozenset(), state.mask)) if t.is_static(x)]
    for x, v in itertools.product(sorted(known, key=ix.key_of), state.variables):
        line = ix.linear_in(x, v)
        if line and line[0] in (1, -1) and ix.nonnegative(-x, known):
            return state.substituted({v: -line[0] * line[1]})
    return None


def _regrouped(state: Inverse) -> Inverse | None:
    """With two variables joined, or one split, so that a division leaves the address."""
    for atom in sorted(a for a in ix.atoms_of(state.address) if isinstance(a, Floor)):
        slopes = {v: line[0] for v in state.variables if (line := ix.linear_in(atom.top, v)) and line[0] != 0}
        for high, low in itertools.permutations(slopes, 2):
            count = t.extent(low)
            if slopes[high] == count * slopes[low]:
                both = state.fresh(low.name, t.extent(high) * count)
                return state.substituted({high: both // count, low: both % count}, [both])
        for v, slope in slopes.items():
            period = ix.exact_quotient(atom.bottom, slope)
            if isinstance(period, int) and 1 < (count := period) < t.extent(v):
                upper, lower = state.fresh(f"{v.name}/", -(-t.extent(v) // count)), state.fresh(f"{v.name}%", count)
                return state.substituted({v: upper * count + lower}, [upper, lower])
    return None


def _by_tiles(state: Inverse, access: Access) -> Inverse | None:
    """With the position of its tile in the place of a program's id, for grids that visit their tiles in bands."""
    odd = ix.from_terms(
        (m, c) for m, c in ix.terms_of(state.address) if len(m) > 1 or (m and not isinstance(m[0], Symbol))
    )
    old = sorted(ix.symbols_of(odd))
    if not old or any(v in state.carry(t.integer(lane.ix)).symbols for v in old for lane in access.lanes):
        return None
    origin = ix.from_terms((m, c) for m, c in ix.terms_of(state.address) if m and all(a.symbols <= set(old) for a in m))
    live = points.tabulate(t.every(x for x in t.conjuncts(state.mask) if x.symbols <= set(old)), old)
    rest, coordinates = points.tabulate(t.integer(origin), old)[live], []
    for k in access.buffer.axes if live.any() else ():
        along, rest = np.divmod(rest, access.buffer.strides[k])
        along = along - along.min()
        coordinates += [along // np.gcd.reduce(along)] if along.any() else []
    shape = [int(x.max()) + 1 for x in coordinates]
    if not shape or math.prod(shape) > 16 * live.size:
        return None
    visits = np.zeros(shape, np.int64)
    np.add.at(visits, tuple(coordinates), 1)
    if visits.max() > 1:
        return None
    new = [state.fresh(f"tile{access.number}.{k}", n) for k, n in enumerate(shape)]
    values = {}
    for v, position in zip(old, np.nonzero(live), strict=True):
        table = np.zeros(shape, np.int64)
        table[tuple(coordinates)] = position
        values[v] = Table(f"{v.name} of {access}", table).at(*new)
    fit = _fitter(t.variables_of(new), visits > 0)
    visited = t.holds(Table(f"tiles of {access}", visits).at(*new) - 1)
    changed = state.changed(old, new, lambda term: fit(t.substitute(term, values)), visited)
    return None if t.data_in(changed.address) else changed


def _fitter(variables: Sequence[Symbol], used: Values) -> Callable[[Term], Term]:
    """Replaces what depends on these variables alone by an affine expression, if one has its values where used."""
    positions = np.stack([*np.nonzero(used), np.ones(used.sum(), np.int64)], 1)

    def atom(a: Atom) -> Ix:
        if isinstance(a, Floor):
            return index(a.top) // a.bottom
        return visit(a.term).ix if isinstance(a, t.Datum) else a.ix

    @cache
    def index(x: Ix) -> Ix:
        own = ix.from_terms(
            (m, c) for m, c in ix.terms_of(x) if all(a.symbols <= set(variables) and t.is_static(a.ix) for a in m)
        )
        found = points.tabulate(t.integer(own), variables)[used]
        solution: Values = np.linalg.lstsq(positions, found, rcond=None)[0]
        *slopes, constant = (round(float(c)) for c in solution)
        if (positions @ [*slopes, constant] == found).all():
            return sum((c * v.ix for c, v in zip(slopes, variables, strict=True)), constant) + t.map_atoms(
                x - own, atom
            )
        return t.map_atoms(x, atom)

    @cache
    def visit(term: Term) -> Term:
        if term.symbols.isdisjoint(variables):
            return t.with_parts(term, term.args, term.index)
        return t.with_parts(term, [*map(visit, term.args)], [*map(index, term.index)])

    return visit


def _by_positions(state: Inverse, target: Ix, access: Access) -> Iterator[Inverse]:
    """One inverse for the first instance that writes at each address, one for the second, and so on.

    If there are many, there is one inverse, whose mask picks them out from among all instances.
    """
    variables, span = sorted(ix.symbols_of(state.address)), access.buffer.span
    addresses = points.tabulate(t.integer(state.address), variables)
    mask = t.every(x for x in t.conjuncts(state.mask) if x.symbols <= set(variables))
    waiting = np.flatnonzero(points.tabulate(mask, variables) & (addresses >= 0) & (addresses < span))
    if span > points.MOST_POINTS:
        raise Unreadable("its addresses are not affine, and the tensor is too large to go through")
    writers = np.bincount(addresses.flat[waiting], minlength=1)
    if writers.max() > _MOST_WRITERS:
        crowded = int(writers.argmax())
        if span * addresses.size > points.MOST_POINTS:
            raise Unreadable(f"{writers.max()} lanes or programs write {access.buffer.name}[{crowded}]")
        yield Inverse(state.variables, 0, t.every([state.mask, t.equal(state.address, target)]), state.carry, crowded)
        return
    for layer in range(writers.max()):
        reached, first = np.unique(addresses.flat[waiting], return_index=True)
        columns = []
        for k, column in enumerate((np.ones_like(first), *np.unravel_index(waiting[first], addresses.shape))):
            table = np.zeros(span, np.int64)
            table[reached] = column
            columns.append(Table(f"{access}.{layer}.{k}", table).at(target))
        yield state.substituted(dict(zip(variables, columns[1:], strict=True)), valid=t.holds(columns[0] - 1))
        waiting = np.delete(waiting, first)
