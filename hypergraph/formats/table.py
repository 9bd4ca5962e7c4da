"""One flat table of shared values, as JSON: what graph, term and proof files are made of.

A value is null, a boolean, an integer, a string, a list (a tuple) or `{"@": n}`, which stands for row `n`.
A row is `[kind, *fields]` and refers only to earlier rows, so a table has no cycles and no depth.

    writer = Writer()
    root = writer.add(graph)                  # store `root` and `writer.rows`
    graph = Reader(rows).get(root, Hypergraph)

Frozen dataclasses are stored by field. The reader makes only operators and the classes that it is given,
and checks each field against its annotation.
"""

from __future__ import annotations

import base64
import copyreg
import dataclasses
import json
import math
import re
import types
import typing
from collections.abc import Iterable
from fractions import Fraction
from functools import cache
from typing import Any, Literal, TypeVar

import numpy as np

from hypergraph import ops
from hypergraph.definitions import unfold
from hypergraph.dtypes import BITS, is_float
from hypergraph.errors import FormatError, RewriteError
from hypergraph.exact import Irrational
from hypergraph.graph import Hypergraph, Origin
from hypergraph.index import (
    Floor,
    Index,
    Ix,
    Kind,
    Symbol,
    feasible,
    nonnegative,
    product,
    symbol,
    symbols_of,
    terms_of,
)
from hypergraph.wire import Array, Wire, walk

T = TypeVar("T")

MAX_ROWS = 4_000_000
MAX_RANK = 32
MAX_NESTING = 32
"""Of tuples in a row, and of divisions and bounds in an index expression."""
MAX_TERMS = 256
MAX_EXPRESSION = 50_000
"""Characters of an index expression, spelled out with the bounds of its symbols."""
MAX_BITS = 4096

_SHAPE = tuple[int | Index, ...]
_DATA = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {t for t in BITS if "int" in t}
_OPERATORS = [c for c in vars(ops).values() if isinstance(c, type) and issubclass(c, ops.Op)]
_RECORDS = [*(c for c in _OPERATORS if c not in (ops.Op, ops.Leaf, ops.Table)), Irrational, Origin]


class Writer:
    """Collects `rows`. Equal values share a row."""

    def __init__(self) -> None:
        self.rows: list[list[Any]] = []
        self._numbers: dict[str, int] = {}
        # Each object is kept beside its number, so that its id is not reused.
        self._seen: dict[int, tuple[object, int]] = {}

    def add(self, value: object) -> Any:
        """The JSON value that stands for `value`."""
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, tuple | list) and not isinstance(value, ops.Type):
            return [self.add(x) for x in value]
        if id(value) not in self._seen:
            for item in walk([value], lambda w: id(w) in self._seen) if isinstance(value, Wire) else [value]:
                if id(item) not in self._seen:
                    row = self._row(item)
                    number = self._numbers.setdefault(repr(row), len(self.rows))
                    if number == len(self.rows):
                        self.rows.append(row)
                    self._seen[id(item)] = (item, number)
        return {"@": self._seen[id(value)][1]}

    def _row(self, x: object) -> list[Any]:
        match x:
            case Wire():
                return ["wire", *self.add((x.op, x.operands, x.batch_rank, x.port))]
            case Array():
                return ["array", *self.add((x.wire, x.index, x.shape))]
            case Index():
                return ["index", self.add([(c, *monomial) for monomial, c in x.terms])]
            case Symbol():
                return ["symbol", *self.add((x.name, x.kind, x.lows, x.highs))]
            case Floor():
                return ["floor", *self.add((x.top, x.bottom))]
            case ops.Type():
                return ["type", *self.add((x.shape, x.dtype))]
            case Fraction():
                return ["fraction", x.numerator, x.denominator]
            case float():
                return ["float", repr(float(x))]
            case frozenset():
                return ["set", self.add(sorted(x, key=lambda m: m.digest.hex() if isinstance(m, Wire) else repr(m)))]
            case ops.Table(data=None):
                return ["named_table", self.add(x.type), x.digest]
            case ops.Table(data=np.ndarray() as data):
                content = base64.b64encode(data.astype(data.dtype.newbyteorder("<")).tobytes()).decode()
                return ["table", self.add(x.type), data.dtype.name, content]
            case Hypergraph():
                origins = [(w, x.origins[w].shareable) for w in x.wires if w in x.origins]
                parts = self.add((x.inputs, x.outputs, x.effects, x.updates, origins, x.assumptions))
                return ["graph", *parts, json.dumps(dict(x.meta)), self.add(list(x.activations.items()))]
        if not dataclasses.is_dataclass(x):
            raise FormatError(f"a {type(x).__name__} cannot be stored in a file")
        return [type(x).__name__, {f.name: self.add(getattr(x, f.name)) for f in dataclasses.fields(x) if f.init}]


class Reader:
    """Rebuilds the values of a table that may be damaged or hostile. Any fault is a `FormatError`.

    `records` are further dataclasses that rows may name. `trusted` skips the checks that cost time, for
    rows that this process has just written.
    """

    def __init__(self, rows: object, records: Iterable[type] = (), *, trusted: bool = False) -> None:
        if not isinstance(rows, list):
            raise FormatError("the table is not a list of rows")
        if len(rows) > MAX_ROWS:
            raise FormatError(f"the table is too large: it has {len(rows):,} rows, and the limit is {MAX_ROWS:,}")
        self._records = {c.__name__: c for c in (*_RECORDS, *records)}
        self._trusted = trusted
        self._values: list[Any] = []
        self._depths: dict[Symbol | Floor, int] = {}
        for number, row in enumerate(rows):
            try:
                _require(isinstance(row, list) and row and isinstance(row[0], str), "it is not [kind, fields...]")
                self._values.append(self._make(row[0], row[1:]))
            except (RewriteError, ValueError, TypeError, ArithmeticError, LookupError, RecursionError) as error:
                raise FormatError(f"row {number} of the table is not valid: {str(error)[:400]}") from None

    def get(self, value: object, kind: type[T]) -> T:
        """What a JSON value stands for. `kind` may be a class, a union, a `tuple[...]` or a `frozenset[...]`."""
        result: T = self._value(value, 0)
        if not _conforms(result, kind):
            raise FormatError(f"expected {_spelled(kind)}, but found {type(result).__name__}")
        return result

    def _value(self, x: object, depth: int) -> Any:
        if isinstance(x, list):
            _require(depth < MAX_NESTING, f"lists are too deep: the limit is {MAX_NESTING}")
            return tuple(self._value(item, depth + 1) for item in x)
        if isinstance(x, dict):
            number = x.get("@")
            if len(x) != 1 or type(number) is not int:
                raise FormatError('a reference must be {"@": row number}')
            _require(0 <= number < len(self._values), "a reference is cyclic or dangling: it must name an earlier row")
            return self._values[number]
        _require(x is None or isinstance(x, bool | int | str), "a number outside a float row must be an integer")
        _require(not isinstance(x, int) or x.bit_length() <= MAX_BITS, f"an integer is over {MAX_BITS} bits")
        return x

    def _fields(self, values: list[Any], *kinds: Any) -> list[Any]:
        _require(len(values) == len(kinds), f"it has {len(values)} fields in the place of {len(kinds)}")
        return [self.get(value, kind) for value, kind in zip(values, kinds, strict=True)]

    def _make(self, kind: str, fields: list[Any]) -> Any:
        match kind:
            case "wire":
                wire = Wire(*self._fields(fields, ops.Op, tuple[Array, ...], int, int))
                if not self._trusted:
                    _check_wire(wire)
                return wire
            case "array":
                array = Array(*self._fields(fields, Wire, _SHAPE, _SHAPE))
                if not self._trusted:
                    _check_shape(array.shape)
                    _require(array.is_whole or array.in_bounds(), "an array reads outside its wire")
                return array
            case "index":
                return self._index(*self._fields(fields, tuple[tuple[int | Index | Symbol, ...], ...]))
            case "symbol":
                name, role, lows, highs = self._fields(fields, str, Kind, _SHAPE, _SHAPE)
                self._check_expressions([*lows, *highs])
                made = symbol(name, role, lows, highs)
                # Anything can be proved of a size that has no value.
                _require(role != "size" or feasible(made.facts()), f"the size {name!r} has an empty range")
                return made
            case "floor":
                top, bottom = self._fields(fields, int | Index, int | Index)
                self._check_expressions([top, bottom])
                return top // bottom
            case "type":
                shape, dtype = self._fields(fields, _SHAPE, str)
                _require(dtype in BITS, f"there is no datatype called {dtype!r}")
                _check_shape(shape)
                return ops.Type(shape, dtype)
            case "fraction":
                return Fraction(*self._fields(fields, int, int))
            case "float":
                number = float(*self._fields(fields, str))
                # Constants are interned by equality, which NaN has only with the very same object.
                return math.nan if math.isnan(number) else number
            case "set":
                return frozenset(*self._fields(fields, tuple[Any, ...]))
            case "named_table":
                declared, name = self._fields(fields, ops.Type, str)
                _require(not re.fullmatch("[0-9a-f]{64}", name), "a table with no data is named like one with data")
                return ops.Table(declared, name)
            case "table":
                return _table(*self._fields(fields, ops.Type, str, str))
            case "graph":
                return self._graph(fields)
        _require(kind in self._records, f"the kind {kind[:60]!r} is unknown")
        _require(len(fields) == 1 and isinstance(fields[0], dict), f"a {kind} needs an object of fields")
        hints = _hints(self._records[kind])
        for name in fields[0]:
            _require(name in hints, f"a {kind} has no field {name[:60]!r}")
        record = self._records[kind](**{name: self.get(value, hints[name]) for name, value in fields[0].items()})
        if isinstance(record, Irrational):
            powers = (record.root, record.ln2, record.pi.numerator, record.pi.denominator)
            _require(max(map(abs, powers)) <= 64, "a constant has a power above 64")
        return record

    def _index(self, terms: tuple[tuple[Ix | Symbol, ...], ...]) -> Ix:
        total: Ix = 0
        for term in terms:
            factors = [x.ix if isinstance(x, Symbol) else x for x in term]
            count = len(terms) * math.prod(len(terms_of(x)) for x in factors[:MAX_RANK])
            _require(count <= MAX_TERMS and len(factors) <= MAX_RANK, f"an expression is over {MAX_TERMS} terms")
            total = total + product(factors)
            for monomial, c in terms_of(total):
                _require(len(monomial) <= MAX_RANK and c.bit_length() <= 256, "an expression is too large")
        self._check_expressions([total])
        return total

    def _check_expressions(self, parts: Iterable[Ix]) -> None:
        """Atoms spell out their parts, so sharing would let a few rows make an enormous one."""
        atoms = [a for x in parts for monomial, _ in terms_of(x) for a in monomial]
        _require(sum(len(a.key) for a in atoms) <= MAX_EXPRESSION, "an index expression is too large")
        _require(max(map(self._depth, atoms), default=0) < MAX_NESTING, "an index expression is too deep")

    def _depth(self, atom: Any) -> int:
        if atom not in self._depths:
            parts = (atom.top, atom.bottom) if isinstance(atom, Floor) else (*atom.lows, *atom.highs)
            below = [self._depth(a) for x in parts for monomial, _ in terms_of(x) for a in monomial]
            self._depths[atom] = 1 + max(below, default=0)
        return self._depths[atom]

    def _graph(self, fields: list[Any]) -> Hypergraph:
        wires, pairs = tuple[Wire, ...], tuple[tuple[Wire, Array], ...]
        kinds = (wires, tuple[Array, ...], wires, pairs, tuple[tuple[Wire, Origin], ...], tuple[str, ...], str)
        inputs, outputs, effects, updates, origins, assumptions, text, activations = self._fields(
            fields, *kinds, tuple[tuple[str, tuple[Array, ...]], ...]
        )
        meta = json.loads(text)
        _require(isinstance(meta, dict), "a graph's metadata is not an object")
        graph = Hypergraph(inputs, outputs, effects, updates, dict(origins), assumptions, meta, dict(activations))
        if not self._trusted:
            _check_graph(graph)
        return graph


def _pickled(graph: Hypergraph) -> tuple[Any, ...]:
    """A graph is pickled as its table, since the pickler would recurse along the wires."""
    writer = Writer()
    return _unpickled, (writer.add(graph), writer.rows)


def _unpickled(root: object, rows: object) -> Hypergraph:
    return Reader(rows, trusted=True).get(root, Hypergraph)


copyreg.pickle(Hypergraph, _pickled)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise FormatError(fault)


def _table(declared: ops.Type, stored: str, content: str) -> ops.Table:
    _require(stored in _DATA, f"a table cannot be stored as {stored!r}")
    _require(stored == declared.dtype or (is_float(stored) and is_float(declared.dtype)), "a table has two datatypes")
    raw = base64.b64decode(content, validate=True)
    _require(stored != "bool" or not raw.translate(None, b"\0\1"), "a boolean table holds other values")
    data = np.frombuffer(raw, np.dtype(stored).newbyteorder("<")).astype(stored)
    _require(data.size == product(declared.shape), "a table's data does not fill its shape")
    return ops.Table.of(data.reshape(typing.cast(tuple[int, ...], declared.shape)), declared.dtype)


def _check_shape(shape: tuple[Ix, ...]) -> None:
    _require(len(shape) <= MAX_RANK, f"an array has over {MAX_RANK} axes")
    for extent in shape:
        _require(all(s.kind != "axis" for s in symbols_of(extent)), "a size depends on a position")
        _require(nonnegative(extent), f"the size {extent} may be negative")
        _require(not isinstance(extent, int) or extent < 1 << 63, "a size is too large")


def _check_wire(wire: Wire) -> None:
    """What `Op.infer` takes on trust."""
    _require(wire.dtype in BITS, f"there is no datatype called {wire.dtype!r}")
    _check_shape(wire.shape)
    match wire.op:
        case ops.Constant(value=value):
            _require(not wire.shape, "a constant has axes")
            _require(not isinstance(value, float) or not math.isfinite(value), "a constant is not exact")
            whole = isinstance(value, Fraction) and value.denominator == 1
            _require(is_float(wire.dtype) or whole, f"{value} is not a value of {wire.dtype}")
            _require(wire.dtype != "bool" or value in (0, 1), f"{value} is not a value of bool")
        case ops.Position():
            _require(wire.shape == (1,) and wire.dtype in ("int64", "bool"), "a position has the wrong type")
        case ops.Draw(name=name, params=params, serial=serial):
            _require(name in ("bernoulli", "uniform", "normal") and serial >= 0, f"there is no draw called {name!r}")
            _require(name != "bernoulli" or 0 <= float(dict(params).get("p", -1)) <= 1, "a probability is missing")
        case ops.Defined():
            try:
                unfold(wire)
            except (AttributeError, AssertionError, StopIteration):
                raise FormatError(f"{wire.op.label} has the wrong operands or parameters") from None


def _check_graph(graph: Hypergraph) -> None:
    inputs = {w for w in graph.wires if isinstance(w.op, ops.Input)}
    fits = inputs == set(graph.inputs) and len({w.op.label for w in inputs}) == len(graph.inputs)
    _require(fits, "a graph's list of inputs differs from the inputs that it reads")
    count = sum(isinstance(w.op, ops.Weight) for w in graph.wires)
    _require(count == len(graph.weights), "a graph has two weights of one name")
    serials = [w.op.serial for w in graph.wires if isinstance(w.op, ops.Draw)]
    _require(len(set(serials)) == len(serials), "a graph has two draws of one serial number")
    _require(all(s.kind == "size" for x in graph.results for s in x.free), "a result depends on a loop's counter")
    named = [x for xs in graph.activations.values() for x in xs]
    _require(all(s.kind == "size" for x in named for s in x.free), "an activation depends on a loop's counter")
    read = {w for w in walk(x.wire for x in named) if isinstance(w.op, ops.Input)}
    _require(read <= inputs, "an activation reads an input that its graph does not have")
    for target, value in graph.updates:
        fits = isinstance(target.op, ops.Input | ops.Weight) and target.type == value.type
        _require(fits, "an update does not fit an input or a weight")


@cache
def _hints(record: type) -> dict[str, Any]:
    # `Ix` and `Shape` are aliases in quotes, which the module that uses them cannot resolve.
    hints = typing.get_type_hints(record, localns={"Ix": int | Index, "Shape": _SHAPE})
    return {f.name: hints[f.name] for f in dataclasses.fields(record) if f.init}


def _conforms(value: object, kind: Any) -> bool:
    if kind is int:
        return type(value) is int
    if kind is Any or isinstance(kind, type):
        return kind is Any or isinstance(value, kind)
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return any(type(value) is type(part) and value == part for part in parts)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, part) for part in parts)
    if not isinstance(value, tuple | frozenset) or type(value) is not origin:
        return False
    if origin is frozenset or parts[-1] is Ellipsis:
        return all(_conforms(item, parts[0]) for item in value)
    return len(value) == len(parts) and all(map(_conforms, value, parts))


def _spelled(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else re.sub(r"(\w+\.)+(?=\w)", "", str(kind))
