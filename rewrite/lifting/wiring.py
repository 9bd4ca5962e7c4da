"""Formulas as wires. A term becomes an array with an axis for each of its variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from hypergraph import build as b
from hypergraph import index as ix
from hypergraph import ops
from hypergraph.graph import Origin
from hypergraph.index import Atom, Floor, Ix, Symbol
from hypergraph.wire import Array, Wire, walk
from rewrite.lifting import points
from rewrite.lifting import terms as t
from rewrite.lifting.formulas import Formula, Joined
from rewrite.lifting.layouts import Buffer, View
from rewrite.lifting.terms import Datum, Term
from rewrite.lifting.undefined import cause_of, undefined

_MOST_GARBAGE = 65521


class Wiring:
    """`arrays` holds what each buffer held before the launch. `attribute` is told the line of each new wire."""

    def __init__(self, arrays: Mapping[Buffer, Array], attribute: Callable[[Array, Origin], None]) -> None:
        self.arrays, self.attribute = arrays, attribute
        real = "float64" if any(x.dtype == "float64" for x in arrays.values()) else "float32"
        self.dtypes = {"float": real, "int": "int64", "bool": "bool"}
        self._ranks: dict[Symbol, int] = {}
        self._made: dict[Term, Array] = {}

    def tensor(self, formula: Formula, dtype: str) -> Array:
        if isinstance(formula, Joined):
            return b.concat([self.tensor(x, dtype) for x in formula.parts], formula.axis)
        variables = self._axes(t.variables_of(formula.position), in_order=True)
        return b.cast(self._spread(formula.term, variables), dtype).reshape(formula.shape)

    def _axes(self, variables: Iterable[Symbol], in_order: bool = False) -> list[Symbol]:
        """Variables come in the order in which they are bound, so one formula in other names gives the same wire."""
        listed = list(variables)
        for v in listed if in_order else ():
            self._ranks.setdefault(v, len(self._ranks))
        return listed if in_order else sorted(listed, key=self._ranks.__getitem__)

    def _spread(self, term: Term, variables: Sequence[Symbol]) -> Array:
        if term not in self._made:
            self._made[term] = self._array(term, self._axes(term.symbols))
            if term.source:
                self.attribute(self._made[term], Origin(term.op, "", term.source))
        return self._read(self._made[term], [v.ix for v in self._axes(term.symbols)], variables)

    def _read(self, source: Array, index: Sequence[Ix], variables: Sequence[Symbol]) -> Array:
        return source.reindex(_shape(variables), [_in_positions(x, variables) for x in index])

    def _array(self, term: Term, variables: Sequence[Symbol]) -> Array:
        dtype, shape = self.dtypes[term.kind], _shape(variables)
        match term.op:
            case "constant":
                return b.constant(int(term.value) if term.kind == "bool" else term.value, dtype)
            case "index":
                return self._index(term.ix, variables)
            case "holds" if _is_affine(term.index[0]):
                return b.holds(shape, _in_positions(term.index[0], variables))
            case "holds":
                return self._test(term.index[0], variables)
            case "read":
                return b.cast(self._entries(self.arrays[term.attribute], term.index, variables), dtype)
            case "gather":
                source = _viewed(self.arrays[term.attribute.buffer], term.attribute)
                return b.cast(self._entries(source, term.index, variables, term.args[0]), dtype)
            case "garbage" | "undefined":
                address = term.index[0] if _is_affine(term.index[0]) else 0
                low, high = map(int, ix.bounds(address))
                count = min(high - low + 1, _MOST_GARBAGE)
                return self._read(undefined(str(term.attribute), (count,), dtype), [(address - low) % count], variables)
            case _ if term.bound:
                return self._reduction(term, variables)
        operands = [self._spread(x, variables) for x in term.args]
        match term.op:
            case "mul":
                return b.mul(*operands)
            case "convert":
                return b.cast(operands[0], dtype)
            case "quotient" | "remainder":
                top, bottom = operands
                size = b.pointwise("floordiv", b.pointwise("abs", top), b.pointwise("abs", bottom))
                quotient = b.mul(size, b.pointwise("sign", top), b.pointwise("sign", bottom))
                return quotient if term.op == "quotient" else b.sub(top, b.mul(quotient, bottom))
        return b.pointwise(term.op, *operands)

    def _reduction(self, term: Term, variables: Sequence[Symbol]) -> Array:
        every, (body,) = [*variables, *self._axes(term.bound, in_order=True)], term.args
        if term.op == t.ARGMAX:
            return b.top_positions(self._spread(body, every), 1, -1, stable=True).select(-1, 0)
        if term.op != "sum":
            return b.reduce(term.op, self._spread(body, every), range(len(variables), len(every)))
        return b.contract([self._spread(x, every) for x in self._factors(body)], len(term.bound))

    def _factors(self, body: Term) -> Sequence[Term]:
        """The operands of a contraction. A mask joins a factor that has its axes, so no product is stored."""
        if body.op == "where" and body.args[2] is t.ZERO and body.args[1].op == "mul":
            mask, product, _ = body.args
            for x, other in (product.args, product.args[::-1]):
                # A zero would not hide memory that nothing wrote.
                is_defined = other.op == "read" and not any(map(cause_of, walk([self.arrays[other.attribute].wire])))
                if mask.symbols <= x.symbols and is_defined:
                    return t.where(mask, x, t.ZERO, body.source), other
        return body.args if body.op == "mul" else [body]

    def _index(self, x: Ix, variables: Sequence[Symbol]) -> Array:
        shape = _shape(variables)
        if _is_affine(x):
            return b.position(shape, _in_positions(x, variables))
        if t.is_static(x):
            own = self._axes(ix.symbols_of(x))
            table = Wire(ops.Table.of(np.array(points.tabulate(t.integer(x), own), np.int64), "int64"))
            return self._read(table.array, [v.ix for v in own], variables)

        def atom(a: Atom) -> Array:
            if t.is_static(a.ix):
                return self._index(a.ix, variables)
            if isinstance(a, Floor):
                return b.pointwise("floordiv", self._index(a.top, variables), a.bottom)
            assert isinstance(a, Datum)
            return self._spread(a.term, variables)

        loaded = [(m, c) for m, c in ix.terms_of(x) if not all(t.is_static(a.ix) for a in m)]
        parts = [b.mul(*([] if c == 1 else [c]), *map(atom, m)) for m, c in loaded]
        rest = x - ix.from_terms(loaded)
        return b.add(*parts, *([] if rest == 0 else [self._index(rest, variables)]))

    def _test(self, x: Ix, variables: Sequence[Symbol]) -> Array:
        """`x >= 0`, with each term on the side where it is positive."""
        above = ix.from_terms((m, c) for m, c in ix.terms_of(x) if c > 0)
        return b.pointwise("le", self._index(above - x, variables), self._index(above, variables))

    def _entries(self, source: Array, index: Sequence[Ix], variables: Sequence[Symbol], used: Term = t.TRUE) -> Array:
        """Where a position leaves the source its value is never used, but a wire has to be read within bounds."""
        index, direct = list(index), [k for k, x in enumerate(index) if _is_affine(x)]
        gathered = [k for k in range(len(index)) if k not in direct]
        for k in direct:
            (low, high), n = map(int, ix.bounds(index[k])), _size(source, k)
            before = 0 if ix.nonnegative(index[k]) else -low
            after = 0 if ix.nonnegative(n - 1 - index[k]) else high - n + 1
            source, index[k] = b.pad(source, k, before, after), index[k] + before
        shape = (*_shape(variables), *(source.shape[k] for k in gathered))
        along = dict(zip(gathered, ix.positions(shape)[len(variables) :], strict=True))
        spread = source.reindex(shape, [along.get(k, _in_positions(x, variables)) for k, x in enumerate(index)])
        indices = []
        for k in gathered:
            valid = t.within(index[k], _size(source, k)) if t.is_static(index[k]) else used
            indices.append(self._spread(t.where(valid, t.integer(index[k]), t.integer(0)), variables))
        return b.gather(spread, indices) if indices else spread


def _size(x: Array, axis: int) -> int:
    size = x.shape[axis]
    assert isinstance(size, int)
    return size


def _shape(variables: Sequence[Symbol]) -> tuple[int, ...]:
    return tuple(map(t.extent, variables))


def _in_positions(x: Ix, variables: Sequence[Symbol]) -> Ix:
    return ix.substitute(x, dict(zip(variables, ix.positions(_shape(variables)), strict=True)))


@functools.lru_cache(1 << 12)
def _is_affine(x: Ix) -> bool:
    """Whether a reindexing can hold it."""
    atoms = [a for m, _ in ix.terms_of(x) for a in m]
    plain = all(_is_affine(a.top) if isinstance(a, Floor) else isinstance(a, Symbol) for a in atoms)
    return plain and all(len(m) <= 1 for m, _ in ix.terms_of(x))


def _viewed(x: Array, view: View) -> Array:
    order = [k for group in view.groups for k in group]
    chosen = x.reindex(
        [x.shape[k] for k in order], lambda *p: [p[order.index(k)] if k in order else 0 for k in range(x.rank)]
    )
    return chosen.reshape(view.shape)
