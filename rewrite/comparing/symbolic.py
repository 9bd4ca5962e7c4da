"""The domain of affine forms: a graph evaluated entry by entry."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hypergraph import ops
from hypergraph.definitions import define, unfold
from hypergraph.dtypes import LOWEST, is_float, is_integer
from hypergraph.evaluate import Values
from hypergraph.exact import Irrational
from hypergraph.passes.interpret import Interpreter
from hypergraph.wire import Array, Wire
from rewrite.comparing.affine import INJECTIVE, Affine, Algebra, Entry, Unsupported
from rewrite.comparing.graphs import count, dims, grid
from rewrite.comparing.monotone import monotone_in
from rewrite.comparing.spans import TooLarge
from rewrite.proving.points import Point, Run, Undefined

_MOST_DENSE = 2e7


class SymbolicRun(Interpreter[Values]):
    """An array's value holds forms and numbers. One that needs no exact arithmetic and no leaf is plain numpy."""

    def __init__(self, algebra: Algebra, leaves: Mapping[Wire, Values]) -> None:
        super().__init__(leaves)
        self.algebra = algebra
        self._plain = Run(Point({}), algebra.budget.deadline)
        self._entrywise = set(leaves)

    def flat(self, arrays: Sequence[Array]) -> list[Entry]:
        return [entry for x in arrays for entry in self._objects(x).flat]

    def edge(self, wire: Wire) -> Values:
        inexact = self.algebra.exact and any(is_float(w.dtype) for w in (wire, *wire.inputs))
        if self._entrywise.isdisjoint(wire.inputs) and (not inexact or isinstance(wire.op, ops.Table)):
            return self._constant(wire.array)
        self._entrywise.add(wire)
        self.algebra.budget.spend(count(wire))
        return np.broadcast_to(super().edge(wire), dims(wire))

    def _constant(self, x: Array) -> Values:
        try:
            return self._plain.results([x])[0]
        except Undefined as error:
            raise Unsupported(str(error)) from None

    def read(self, x: Array, source: Values | None = None) -> Values:
        if count(x) > _MOST_DENSE:
            raise TooLarge
        if isinstance(x.wire.op, ops.Position):
            return self._constant(x)
        source = self.value(x.wire) if source is None else source
        return np.broadcast_to(
            np.asarray(source[grid(x)], source.dtype) if count(x) else np.zeros((), source.dtype), dims(x)
        )

    def _objects(self, x: Array) -> Values:
        self.algebra.budget.spend(count(x) / 4)
        if isinstance(x.wire.op, ops.Position):
            return _each(self.algebra.number, self.read(x).astype(object))
        if (source := self.value(x.wire)).dtype == object:
            return self.read(x)
        if count(x) < source.size:
            return _each(self.algebra.number, self.read(x).astype(object))
        return self.read(x, _each(self.algebra.number, source.astype(object)))

    def on_constant(self, wire: Wire, op: ops.Constant) -> Values:
        if isinstance(op.value, Irrational):
            return _array([self.algebra.irrational("constant", (), op.value)], ())
        return _array([self.algebra.number(op.value)], ())

    def on_map(self, wire: Wire, op: ops.Op) -> Values:
        result = _each(functools.partial(self.algebra.apply, op.label), *map(self._objects, wire.operands))
        return self._through_monotone(wire, result)

    def on_opaque(self, wire: Wire, op: ops.Opaque) -> Values:
        return self.on_map(wire, op) if op.name in INJECTIVE else self.on_other(wire, op)

    def on_cast(self, wire: Wire, op: ops.Cast) -> Values:
        (source,) = wire.operands
        return _each(lambda x: self._cast(x, source.dtype, op.dtype), self._objects(source))

    def on_concat(self, wire: Wire, op: ops.Concat) -> Values:
        return np.concatenate([*map(self._objects, wire.operands)], -1)

    def on_contract(self, wire: Wire, op: ops.Contract) -> Values:
        dense = None if self.algebra.exact else self._dense(wire)
        return self.on_other(wire, op) if dense is None else dense

    def on_other(self, wire: Wire, op: ops.Op) -> Values:
        if isinstance(op, ops.Leaf):
            raise Unsupported(f"{op.label} has no value")
        positions = math.prod(dims(wire)[: wire.batch_rank])
        operands = (x.reshape(positions, x.size // max(positions, 1)) for x in map(self._objects, wire.operands))
        rows = zip(*(x.tolist() for x in operands), strict=True)
        result = _array([entry for row in rows for entry in self._at_position(wire, row)], dims(wire))
        return self._through_monotone(wire, result)

    def _at_position(self, wire: Wire, xs: Sequence[list[Entry]]) -> list[Entry]:
        """The entries at one batch position of the result, from those of the operands."""
        op, algebra = wire.op, self.algebra
        match op:
            case ops.Contract():
                return [algebra.linear(map(algebra.product, zip(*xs, strict=True)))]
            case ops.Reduce():
                return [algebra.extreme(op.extreme, xs[0]) if op.extreme else algebra.linear([algebra.product(xs[0])])]
            case ops.Gather() if not _varies(*xs[1:]):
                return [xs[0][_place([x[0] for x in xs[1:]], self.shape(wire.targets))]]
            case ops.Scatter(add=add) if not _varies(xs[1]):
                base = list(xs[0])
                for place, x in zip((_place([i], [len(base)]) for i in xs[1]), xs[2], strict=True):
                    base[place] = algebra.linear([(1, base[place]), (1, x)]) if add else x
                return base
            case ops.TopK(k=int(k)) if not _varies(xs[0]):
                return [*map(algebra.number, sorted(range(len(xs[0])), key=lambda i: -xs[0][i])[:k])]
        arguments = tuple(x for entries in xs for x in entries)
        if math.inf in arguments or -math.inf in arguments:
            raise Unsupported(f"{op.label} may give an infinity")
        make = algebra.atom if _varies(arguments) else algebra.irrational
        targets = tuple(x.shape[wire.batch_rank :] for x in wire.operands)
        call = make(op.label, arguments, (op, wire.port, targets, arguments))
        return [algebra.atom("entry", [call, k]) for k in range(math.prod(dims(wire)[wire.batch_rank :]))]

    def _cast(self, x: Entry, source: str, target: str) -> Entry:
        algebra = self.algebra
        if target == "bool":
            return algebra.apply("not", algebra.apply("eq", x, algebra.number(0)))
        if target in LOWEST or source == "bool" or (is_integer(source) and target == "int64"):
            return x
        if not isinstance(x, Affine) and is_integer(target) and np.iinfo(target).min <= x <= np.iinfo(target).max:
            return algebra.number(int(x))
        return (algebra.atom if isinstance(x, Affine) else algebra.irrational)(target, [x])

    def on_gather(self, wire: Wire, op: ops.Gather) -> Values:
        """A gather from a fixed table is injective in the index if the entries that it picks among differ."""
        if wire.inputs[0] in self._entrywise:
            return self.on_other(wire, op)
        algebra, source = self.algebra, self.read(wire.operands[0])
        indices = [*map(self._objects, wire.operands[1:])]
        entries = []
        for at in np.ndindex(dims(wire)):
            table, index = source[at], [x[at] for x in indices]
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

    def on_defined(self, wire: Wire, op: ops.Defined) -> Values:
        algebra, result = self.algebra, self._objects(unfold(wire))
        if op.name == "log_softmax" and not algebra.symbolic:
            shares = self._objects(define("softmax", wire.operands, wire.batch_rank))
            for y, share in zip(result.flat, shares.flat, strict=True):
                algebra.learn([y], [share], "log")
                algebra.learn([share], [y], "exp")
        if algebra.symbolic or op.name not in ("softmax", "rms_norm", "layer_norm") or not result.size:
            return result
        width = math.prod(dims(wire)[wire.batch_rank :])
        xs, *gains = (self._objects(x).reshape(-1, width).tolist() for x in wire.operands)
        # With a positive eps, the length of a normalised vector gives that of the original.
        keeps_length = float(dict(op.params).get("eps", 0)) > 0
        for at, (row, ys) in enumerate(zip(xs, result.reshape(-1, width).tolist(), strict=True)):
            if op.name == "softmax":
                seen = [k for k in range(width) if row[k] != -math.inf]
                for k in seen[1:]:
                    algebra.learn([ys[k], ys[seen[0]]], [algebra.minus(row[k], row[seen[0]])], "a softmax")
            elif keeps_length and not _varies(*(g[at] for g in gains)) and all(all(g[at]) for g in gains[:1]):
                kept = row if op.name == "rms_norm" else [algebra.minus(x, row[0]) for x in row]
                algebra.learn(ys, kept, "a norm")
        return result

    def _through_monotone(self, wire: Wire, result: Values) -> Values:
        def constant(x: Array) -> Values | None:
            values = result if x.wire is wire else self.read(x)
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
        entries = [e.terms if isinstance(e, Affine) else {0: e} for e in self.value(x.wire).flat]
        atoms = np.array(sorted(set().union(*entries)))
        if max(outputs * len(entries), (outputs + len(entries)) * len(atoms)) > _MOST_DENSE:
            return None
        places = self.read(x, np.arange(len(entries)).reshape(dims(x.wire))).reshape(outputs, -1)
        factors = math.prod((self.read(other) for other in wire.operands if other is not x), start=np.ones(dims(x)))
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
        return _array([Affine(terms) if any(terms) else terms.get(0, 0.0) for terms in rows], dims(wire))


def _varies(*groups: Any) -> bool:
    return any(isinstance(x, Affine) for group in groups for x in group)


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
