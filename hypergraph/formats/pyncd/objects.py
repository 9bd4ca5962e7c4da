"""The names, sizes, axes, datatypes and reindexings of a pyncd document."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hypergraph import index
from hypergraph.errors import FormatError
from hypergraph.formats.pyncd.document import Record, plain_name
from hypergraph.formats.pyncd.formulas import FIELDS, Formula
from hypergraph.index import Ix, Symbol, nonnegative, substitute, symbols_of, terms_of
from hypergraph.terms.axes import Axis
from hypergraph.terms.term import Weave

_AXES = ("RawAxis", "SparseAxis", "AffineSparseAxis", "ConcatenatedAxis")
_ENCODINGS = {
    "FP32": "float32",
    "FP16": "float16",
    "BF16": "bfloat16",
    "E5M2": "float8_e5m2",
    "E4M3": "float8_e4m3fn",
    "INT64": "int64",
    "INT32": "int32",
}


class Reindexing(NamedTuple):
    dom: tuple[Axis, ...]
    cod: tuple[Axis, ...]
    at: Callable[[Sequence[Ix]], list[Ix]]
    padded: bool = False


class Objects:
    """Axes are told apart by id in a file, and by name here, so the second `d` is called `d_2`."""

    def __init__(self, derived: dict[Symbol, Ix]) -> None:
        self.derived = derived
        """The lengths of sliding windows' results, which a file leaves unrelated to the other sizes."""
        self.sparse: set[Axis] = set()
        self.listed: dict[str, int] = {}
        """The sizes that a legend gives to axes which the term leaves free."""
        self._axes: dict[int, Axis] = {}
        self._symbols: dict[int, index.Index] = {}
        self._slots: dict[int, str] = {}
        self._names: set[str] = set()

    def _name(self, record: Record, default: str) -> str:
        name = record.record("uid").text("_name") or default
        name = name if name.isidentifier() else f"n{name}"
        names = itertools.chain([name], (f"{name}_{k}" for k in itertools.count(2)))
        name = next(n for n in names if n not in self._names)
        self._names.add(name)
        return name

    def slot(self, record: Record) -> str:
        """The name of a parameter's slot."""
        if record.identity not in self._slots:
            self._slots[record.identity] = self._name(record, "parameter")
        return self._slots[record.identity]

    def axis(self, record: Record) -> Axis:
        if record.kind not in _AXES:
            raise record.unknown("an axis")
        if record.identity not in self._axes:
            name = self._name(record, "axis")
            size = self.size(record.record("_size"), name)
            if isinstance(size, int) and size < 1:
                raise FormatError(f"axis {name!r} has the size {size}")
            self._axes[record.identity] = Axis(name, size)
            for symbol in symbols_of(size):
                if size == symbol.ix and (listed := _listed_size(record)):
                    self.listed.setdefault(symbol.name, listed)
            self.sparse |= {self._axes[record.identity]} if record.kind == "SparseAxis" else set()
        return self._axes[record.identity]

    def size(self, record: Record, name: str | None = None) -> Ix:
        """A numeric that is a whole number. A free one that is a whole axis's size takes that axis's `name`."""
        result: Ix
        match record.kind:
            case "Integer":
                result = record.get("_value", int)
            case "FreeNumeric":
                if record.identity not in self._symbols:
                    self._symbols[record.identity] = index.size(name or self._name(record, "n"))
                result = substitute(self._symbols[record.identity], self.derived)
            case "Addition":
                result = sum((self.size(part) for part in record.records("content")), 0)
            case "Multiplication" | "Power":
                top: Ix = 1
                bottom: Ix = 1
                for part in record.records("content") if record.kind == "Multiplication" else [record]:
                    base = self.size(part.record("base") if part.kind == "Power" else part)
                    power = self.size(part.record("exponent")) if part.kind == "Power" else 1
                    if not isinstance(power, int) or abs(power) > 64:
                        raise FormatError(f"a size cannot have the exponent {power}")
                    for _ in range(abs(power)):
                        top, bottom = (_small(top * base), bottom) if power > 0 else (top, _small(bottom * base))
                if not nonnegative(bottom - 1) or (isinstance(rest := top % bottom, int) and rest):
                    raise FormatError(f"the size {top} / {bottom} is not a whole number")
                result = top // bottom
            case _:
                raise record.unknown("a size")
        return _small(result)

    def formula(self, record: Record) -> Formula:
        match record.kind:
            case "Integer":
                return ("Integer", record.get("_value", int))
            case "FreeNumeric":
                return ("Size", self.size(record))
            case "Constant" if record.member("symbol") in ("EULER", "PI", "INFINITY"):
                return ("Constant", record.member("symbol"))
            case "Constant":
                raise FormatError(f"the constant {record.member('symbol')[:40]!r} is not a real number")
            case "Addition" | "Multiplication":
                return (record.kind, *map(self.formula, record.records("content")))
            case kind if kind in FIELDS:
                return (kind, *(self.formula(record.record(name)) for name in FIELDS[kind]))
        raise record.unknown("a numeric")

    def datatype(self, record: Record) -> tuple[str, Ix | None]:
        """The datatype, and the bound of an integer."""
        match record.kind:
            case "Reals" | "Complex":
                return "real" if record.kind == "Reals" else "complex", None
            case "Natural":
                return "integer", self.size(record.record("max_value"))
            case "Quantified":
                family, bound = self.datatype(record.record("wraps"))
                form = record.fields.get("form") and record.member("form")
                if record.fields.get("scale") or form not in _ENCODINGS or family == "complex":
                    raise FormatError(f"a Quantified datatype with a scale or the encoding {form} is not supported")
                return _ENCODINGS[form], bound
        raise record.unknown("a datatype")

    def array(self, record: Record) -> Weave:
        if record.kind != "Array":
            raise record.unknown("an array")
        dtype, bound = self.datatype(record.record("datatype"))
        return Weave(dtype, tuple(map(self.axis, record.records("_shape"))), bound=bound)

    def reindexing(self, record: Record, requires: list[Ix]) -> Reindexing:
        """`requires` collects what the sizes must satisfy for dialect A's reads to lie inside their axes."""
        if record.kind in ("Rearrangement", "StrideMorphism"):
            dom = tuple(map(self.axis, record.records("_dom")))
            if record.kind == "StrideMorphism":
                return self._strides(record, dom, requires)
            mapping = mapping_of(record, len(dom))
            return Reindexing(dom, tuple(dom[k] for k in mapping), lambda p: [p[k] for k in mapping])
        if record.kind == "Block":
            return self.reindexing(record.record("body"), requires)
        if record.kind not in ("Composed", "ProductOfMorphisms"):
            raise record.unknown("a reindexing")
        parts = [self.reindexing(part, requires) for part in record.records("content")]
        padded = any(part.padded for part in parts)
        if record.kind == "ProductOfMorphisms":
            ends = itertools.accumulate(len(part.dom) for part in parts)
            spans = [(part, end - len(part.dom), end) for part, end in zip(parts, ends, strict=True)]
            dom, cod = tuple(a for p in parts for a in p.dom), tuple(a for p in parts for a in p.cod)
            return Reindexing(dom, cod, lambda p: [x for part, i, j in spans for x in part.at(p[i:j])], padded)
        if not parts or any(a.cod != b.dom for a, b in itertools.pairwise(parts)):
            raise FormatError("the members of a Composed reindexing do not agree on their axes")

        def at(point: Sequence[Ix]) -> list[Ix]:
            for part in parts[:-1]:
                point = [_small(x) for x in part.at(point)]
                inside = (nonnegative(x) and nonnegative(a.size - 1 - x) for x, a in zip(point, part.cod, strict=True))
                if part.padded and not all(inside):
                    raise FormatError("a Composed reindexing that leaves an axis midway is not supported")
            return parts[-1].at(point)

        return Reindexing(parts[0].dom, parts[-1].cod, at, padded)

    def _strides(self, record: Record, dom: tuple[Axis, ...], requires: list[Ix]) -> Reindexing:
        padded = "_cod_stride" not in record.fields
        cod, rows = [], []
        for row in record.get("_cod_stride_shift" if padded else "_cod_stride", list):
            if not (isinstance(row, list) and len(row) == (3 if padded else 2) and isinstance(row[1], list)):
                raise FormatError("a row of a StrideMorphism is not [axis, strides] or [axis, strides, shift]")
            if len(row[1]) != len(dom):
                raise FormatError(f"a row of a StrideMorphism has {len(row[1])} strides for {len(dom)} axes")
            cod.append(self.axis(Record(record.document, row[0])))
            strides = [self.size(Record(record.document, x)) for x in row[1]]
            shift = self.size(Record(record.document, row[2])) if padded else 0
            rows.append((strides, shift))
            if shift == 0 and all(map(nonnegative, strides)):
                slack = cod[-1].size - 1 - sum((s * (a.size - 1) for s, a in zip(strides, dom, strict=True)), 0)
                requires += [] if padded else [slack]
                self._derive(slack, strides, dom, cod[-1])
        return Reindexing(
            dom,
            tuple(cod),
            lambda p: [sum((s * x for s, x in zip(strides, p, strict=True)), shift) for strides, shift in rows],
            padded,
        )

    def _derive(self, slack: Ix, strides: Sequence[Ix], dom: Sequence[Axis], source: Axis) -> None:
        """The first free axis that a window moves along is as long as the source allows."""
        moving = [(axis, stride) for axis, stride in zip(dom, strides, strict=True) if stride != 0]
        if len(moving) < 2 or nonnegative(slack):
            return
        axis, stride = moving[0]
        for free in symbols_of(axis.size) if isinstance(stride, int) else ():
            length = substitute((slack + stride * (axis.size - 1)) // stride + 1, self.derived)
            known = free in self.derived or free in symbols_of(length) | symbols_of(source.size)
            if axis.size == free.ix and not known:
                self.derived.update({s: substitute(x, {free: length}) for s, x in self.derived.items()})
                self.derived[free] = _small(length)


def mapping_of(record: Record, count: int) -> tuple[int, ...]:
    mapping = tuple(record.get("mapping", list))
    if not all(type(k) is int and 0 <= k < count for k in mapping):
        raise FormatError(f"the mapping of a Rearrangement must pick among its {count} inputs")
    return mapping


def _small(x: Ix) -> Ix:
    terms = terms_of(x)
    if len(terms) > 64 or any(len(m) > 16 or abs(c) >> 62 for m, c in terms) or len(index.key_of(x)) > 10_000:
        raise FormatError("a size is too large")
    return x


def _listed_size(axis: Record) -> int | None:
    """An axis's size in the legend. A row names its axes by their uids, and in older files by their name alone."""
    name = axis.record("uid").text("_name")
    legend = axis.document.legend
    rows = [row for row in legend if axis.identity in (row.get("uids") or ())]
    rows = rows or [row for row in legend if not row.get("uids") and plain_name(row.get("text")) == name]
    sizes: set[int] = {row["size"] for row in rows}
    return sizes.pop() if len(sizes) == 1 else None
