"""Evaluating a graph entry by entry, to the forms of `forms`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hypergraph import ops
from hypergraph.definitions import define, unfold
from hypergraph.dtypes import LOWEST, is_float, is_integer
from hypergraph.evaluate import Values
from hypergraph.exact import Irrational
from hypergraph.wire import Array, Wire, walk
from rewrite.comparing.forms import INJECTIVE, Algebra, Entry, Form, Unsupported
from rewrite.comparing.graphs import count, dims, grid
from rewrite.comparing.monotone import monotone_in
from rewrite.comparing.spans import TooLarge
from rewrite.proving.points import Point, Run, Undefined

_MOST_DENSE = 2e7


class Entries:
    """An array's value holds forms and numbers. One that needs no exact arithmetic and no leaf is plain numpy."""

    def __init__(self, algebra: Algebra, leaves: Mapping[Wire, Values]) -> None:
        self.algebra, self.values = algebra, dict(leaves)
        self._plain = Run(Point({}), algebra.budget.deadline)
        self._entrywise = set(leaves)

    def flat(self, arrays: Sequence[Array]) -> list[Entry]:
        return [entry for x in arrays for entry in self._objects(x).flat]

    def _value(self, root: Wire) -> Values:
        for wire in walk([root], self.values.__contains__):
            if wire in self.values or isinstance(wire.op, ops.Position):
                continue
            inexact = self.algebra.exact and any(is_float(w.dtype) for w in (wire, *wire.inputs))
            if not self._entrywise.isdisjoint(wire.inputs) or (inexact and not isinstance(wire.op, ops.Table)):
                self._entrywise.add(wire)
                self.algebra.budget.spend(count(wire))
                self.values[wire] = np.broadcast_to(self._compute(wire), dims(wire))
            else:
                self.values[wire] = self._constant(wire.array)
        return self.values[root]

    def _constant(self, x: Array) -> Values:
        try:
            return self._plain.results([x])[0]
        except Undefined as error:
            raise Unsupported(str(error)) from None

    def _read(self, x: Array, source: Values | None = None) -> Values:
        if count(x) > _MOST_DENSE:
            raise TooLarge
        if isinstance(x.wire.op, ops.Position):
            return self._constant(x)
        source = self._value(x.wire) if source is None else source
        return np.broadcast_to(
            np.asarray(source[grid(x)], source.dtype) if count(x) else np.zeros((), source.dtype), dims(x)
        )

    def _objects(self, x: Array) -> Values:
        self.algebra.budget.spend(count(x) / 4)
        if isinstance(x.wire.op, ops.Position):
            return _each(self.algebra.number, self._read(x).astype(object))
        if (source := self._value(x.wire)).dtype == object:
            return self._read(x)
        if count(x) < source.size:
            return _each(self.algebra.number, self._read(x).astype(object))
        return self._read(x, _each(self.algebra.number, source.astype(object)))

    def _compute(self, wire: Wire) -> Values:
        op, algebra = wire.op, self.algebra
        if isinstance(op, ops.Constant):
            if isinstance(op.value, Irrational):
                return _array([algebra.irrational("constant", (), op.value)], ())
            return _array([algebra.number(op.value)], ())
        if isinstance(op, ops.Defined):
            return self._defined(wire, op)
        if isinstance(op, ops.Contract) and not algebra.exact and (dense := self._dense(wire)) is not None:
            return dense
        if isinstance(op, ops.Gather) and wire.inputs[0] not in self._entrywise:
            return self._looked_up(wire)
        xs = [*map(self._objects, wire.operands)]
        if isinstance(op, ops.Map) or (isinstance(op, ops.Opaque) and op.name in INJECTIVE):
            return self._through_monotone(wire, _each(lambda *x: algebra.apply(op.label, *x), *xs))
        if isinstance(op, ops.Cast):
            return _each(lambda x: self._cast(x, wire.operands[0].dtype, op.dtype), xs[0])
        if isinstance(op, ops.Concat):
            return np.concatenate(xs, -1)
        if isinstance(op, ops.Leaf):
            raise Unsupported(f"{op.label} has no value")
        tiles = math.prod(dims(wire)[: wire.degree])
        rows = zip(*(x.reshape(tiles, x.size // max(tiles, 1)).tolist() for x in xs), strict=True)
        result = _array([entry for row in rows for entry in self._tile(wire, row)], dims(wire))
        return self._through_monotone(wire, result)

    def _tile(self, wire: Wire, xs: Sequence[list[Entry]]) -> list[Entry]:
        """The entries of one tile of the result, from those of the operands."""
        op, algebra = wire.op, self.algebra
        match op:
            case ops.Contract():
                return [algebra.linear(map(algebra.product, zip(*xs, strict=True)))]
            case ops.Reduce(name="prod"):
                return [algebra.linear([algebra.product(xs[0])])]
            case ops.Reduce(name=name):
                return [algebra.maximum(xs[0]) if name == "max" else algebra.minimum(xs[0])]
            case ops.Gather() if not _varies(*xs[1:]):
                return [xs[0][_place([x[0] for x in xs[1:]], dims(wire.operands[0])[wire.degree :])]]
            case ops.Scatter(add=add) if not _varies(xs[1]):
                base = list(xs[0])
                for place, x in zip((_place([i], [len(base)]) for i in xs[1]), xs[2], strict=True):
                    base[place] = algebra.linear([(int(add), base[place]), (1, x)])
                return base
            case ops.TopK(k=int(k)) if not _varies(xs[0]):
                return [*map(algebra.number, sorted(range(len(xs[0])), key=lambda i: -xs[0][i])[:k])]
        arguments = tuple(x for entries in xs for x in entries)
        if math.inf in arguments or -math.inf in arguments:
            raise Unsupported(f"{op.label} may give an infinity")
        make = algebra.atom if _varies(arguments) else algebra.irrational
        call = make(
            op.label, arguments, (op, wire.port, tuple(x.shape[wire.degree :] for x in wire.operands), arguments)
        )
        return [algebra.atom("entry", [call, k]) for k in range(math.prod(dims(wire)[wire.degree :]))]

    def _cast(self, x: Entry, source: str, target: str) -> Entry:
        algebra = self.algebra
        if target == "bool":
            return algebra.apply("not", algebra.apply("eq", x, algebra.number(0)))
        if target in LOWEST or source == "bool" or (is_integer(source) and target == "int64"):
            return x
        if not isinstance(x, Form) and is_integer(target) and np.iinfo(target).min <= x <= np.iinfo(target).max:
            return algebra.number(int(x))
        return (algebra.atom if isinstance(x, Form) else algebra.irrational)(target, [x])

    def _looked_up(self, wire: Wire) -> Values:
        """A gather from a fixed table. It is injective in the index if the entries that it picks among differ."""
        algebra, source = self.algebra, self._read(wire.operands[0])
        indices = [*map(self._objects, wire.operands[1:])]
        entries = []
        for tile in np.ndindex(dims(wire)):
            table, index = source[tile], [x[tile] for x in indices]
            if not _varies(index):
                entries.append(algebra.number(table.flat[_place(index, table.shape)].item()))
                continue
            if not np.isfinite(table).all():
                raise Unsupported("a mask depends on the data")
            algebra.budget.spend(table.size / 20)
            key: Any = (table.shape, table.dtype, table.tobytes(), *index)
            entries.append(algebra.atom("lookup", index, key))
            if len(np.unique(table)) == table.size:
                algebra.learn(entries[-1:], index, "a lookup")
        return _array(entries, dims(wire))

    def _defined(self, wire: Wire, op: ops.Defined) -> Values:
        algebra, result = self.algebra, self._objects(unfold(wire))
        if op.name == "log_softmax" and not algebra.symbolic:
            shares = self._objects(define("softmax", wire.operands, wire.degree))
            for y, share in zip(result.flat, shares.flat, strict=True):
                algebra.learn([y], [share], "log")
                algebra.learn([share], [y], "exp")
        if algebra.symbolic or op.name not in ("softmax", "rms_norm", "layer_norm") or not result.size:
            return result
        width = math.prod(dims(wire)[wire.degree :])
        xs, *gains = (self._objects(x).reshape(-1, width).tolist() for x in wire.operands)
        # With a positive eps, the length of a normalised vector gives that of the original.
        keeps_length = float(dict(op.params).get("eps", 0)) > 0
        for tile, (row, ys) in enumerate(zip(xs, result.reshape(-1, width).tolist(), strict=True)):
            if op.name == "softmax":
                seen = [k for k in range(width) if row[k] != -math.inf]
                for k in seen[1:]:
                    algebra.learn([ys[k], ys[seen[0]]], [algebra.minus(row[k], row[seen[0]])], "a softmax")
            elif keeps_length and not _varies(*(g[tile] for g in gains)) and all(all(g[tile]) for g in gains[:1]):
                kept = row if op.name == "rms_norm" else [algebra.minus(x, row[0]) for x in row]
                algebra.learn(ys, kept, "a norm")
        return result

    def _through_monotone(self, wire: Wire, result: Values) -> Values:
        def constant(x: Array) -> Values | None:
            values = result if x.wire is wire else self._read(x)
            return None if values.dtype == object and _varies(values.flat) else values.astype(np.float64)

        for source in monotone_in(wire, constant) if not self.algebra.symbolic else ():
            for y, x in zip(result.flat, self._objects(source).flat, strict=True):
                self.algebra.learn([y], [x], "a strictly monotone function")
        return result

    def _dense(self, wire: Wire) -> Values | None:
        """A large product with constants, by matrix multiplication."""
        varying = [x for x in wire.operands if x.wire in self._entrywise]
        if len(varying) != 1 or count(varying[0]) < 2000:
            return None
        (x,), outputs = varying, count(wire)
        entries = [e.terms if isinstance(e, Form) else {0: e} for e in self._value(x.wire).flat]
        atoms = np.array(sorted(set().union(*entries)))
        if max(outputs * len(entries), (outputs + len(entries)) * len(atoms)) > _MOST_DENSE:
            return None
        places = self._read(x, np.arange(len(entries)).reshape(dims(x.wire))).reshape(outputs, -1)
        factors = math.prod((self._read(other) for other in wire.operands if other is not x), start=np.ones(dims(x)))
        cells = places + len(entries) * np.arange(outputs)[:, None]
        mixing = np.bincount(cells.ravel(), factors.ravel(), outputs * len(entries)).reshape(outputs, -1)
        matrix = np.zeros((len(entries), len(atoms)))
        for row, terms in zip(matrix, entries, strict=True):
            row[np.searchsorted(atoms, list(terms))] = list(terms.values())
        if not np.isfinite(mixing).all() or not np.isfinite(matrix).all():
            return None
        product = mixing @ matrix
        product[np.abs(product) < 1e-13 * (np.abs(mixing) @ np.abs(matrix))] = 0
        self.algebra.budget.spend(np.count_nonzero(product) / 2)
        rows = (dict(zip(atoms[row != 0].tolist(), row[row != 0].tolist(), strict=True)) for row in product)
        return _array([Form(terms) if any(terms) else terms.get(0, 0.0) for terms in rows], dims(wire))


def _varies(*groups: Any) -> bool:
    return any(isinstance(x, Form) for group in groups for x in group)


def _place(index: Sequence[Entry], shape: Sequence[int]) -> int:
    if not all(0 <= i < n for i, n in zip(index, shape, strict=True)):
        raise Unsupported("an index is out of range")
    return int(np.ravel_multi_index(tuple(map(int, index)), shape))


def _array(entries: Sequence[Entry], shape: tuple[int, ...]) -> Values:
    return np.fromiter(entries, object, len(entries)).reshape(shape)


def _each(function: Callable[..., Entry], *arrays: Values) -> Values:
    return _array([*map(function, *(x.flat for x in arrays))], arrays[0].shape)


def unknowns(algebra: Algebra, inputs: Sequence[Wire]) -> dict[Wire, Values]:
    """An atom for each entry of the inputs, numbered in order from 1 in a new algebra."""
    algebra.budget.spend(sum(map(count, inputs)))
    return {w: _array([algebra.atom("input", (), (w, k)) for k in range(count(w))], dims(w)) for w in inputs}


def numbers(algebra: Algebra, leaves: Mapping[Wire, Values]) -> dict[Wire, Values]:
    algebra.budget.spend(sum(map(count, leaves)))
    return {w: _each(algebra.number, x.astype(object)) for w, x in leaves.items()}
