"""A term as a pyncd document of dialect C. Fields are in the order that tsncd, which reads by position, needs."""

from __future__ import annotations

import json
import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any

from hypergraph.errors import FormatError
from hypergraph.formats.pyncd.formulas import FIELDS, NAMED, E, Formula, X, number
from hypergraph.index import Index, Ix, Symbol, linear_in, symbols_of, terms_of
from hypergraph.terms import term as t
from hypergraph.terms.alignment import Aligned, Port, Slot, Step
from hypergraph.terms.from_graph import routes

Json = dict[str, Any]

_PLAIN: dict[str, tuple[str, Json]] = {
    "view": ("View", {"operator": None}),
    "add": ("AdditionOp", {"part_of_fma": False}),
    "causal_weights": ("WeightedTriangularLower", {}),
    "embedding": ("Embedding", {}),
    "max": ("Maximum", {}),
    "prod": ("Product", {}),
    "l2_norm": ("L2Norm", {}),
    "arange": ("Arrange", {}),
    "select": ("IndexSelect", {}),
    "cast": ("Cast", {"operator": "cast"}),
    "parameter": ("Linear", {"bias": False}),
}


def write(term: t.Term) -> str:
    aligned = term.aligned().finish()
    if aligned.sizes.needed:
        raise FormatError(
            f"pyncd cannot state the conditions on {', '.join(sorted(aligned.sizes.needed))}; give them values"
        )
    writer = _Writer(aligned)
    data = writer.network(aligned.inputs, aligned.steps, aligned.outputs)
    return json.dumps({"uid_repository": writer.repository, "data": data}) + "\n"


def _record(kind: str, /, **fields: Any) -> Json:
    return {"__type__": kind, **fields}


def _member(enumeration: str, name: str) -> Json:
    return {"__registered__": "enum", "type": enumeration, "name": name}


def _name(text: str) -> Json:
    return _record("DynamicName", body=text, subscript=None, settings=None, code_form=None, exponent=None)


def _refusal(what: str) -> FormatError:
    return FormatError(f"pyncd's format cannot express {what}; the project's own JSON can")


_TILED = _member("WeaveMode", "TILED")


class _Writer:
    def __init__(self, aligned: Aligned) -> None:
        self.aligned = aligned
        self.repository: dict[str, Json] = {}
        self._ids: dict[Hashable, int] = {}

    def _stored(self, key: Hashable, kind: str, name: str | None, **fields: Any) -> Json:
        if key not in self._ids:
            self._ids[key] = len(self._ids) + 1
            owner = {"__registered__": "type", "repr": kind}
            uid = _record("UID", _type=owner, _id=self._ids[key], _name=name and _name(name))
            self.repository[str(self._ids[key])] = _record(kind, uid=uid, **fields)
        return {"__ref__": self._ids[key]}

    def numeric(self, formula: Formula) -> Json:
        kind, *parts = formula
        match kind:
            case "Integer":
                return _record(kind, _value=parts[0])
            case "Constant":
                return _record(kind, symbol=_member("ConstantSymbol", parts[0]))
            case "Size":
                return self.size(parts[0])
            case "Addition" | "Multiplication":
                return _record(kind, content=list(map(self.numeric, parts)))
        return _record(kind, **dict(zip(FIELDS[kind], map(self.numeric, parts), strict=True)))

    def size(self, x: Ix) -> Json:
        summands = []
        for monomial, c in terms_of(x):
            if not all(isinstance(a, Symbol) for a in monomial):
                raise _refusal(f"the division in {x}")
            factors = [self._stored(str(a), "FreeNumeric", str(a)) for a in monomial]
            if c != 1 or not factors:
                factors.append(_record("Integer", _value=c))
            summands.append(factors[0] if len(factors) == 1 else _record("Multiplication", content=factors))
        if len(summands) > 1:
            return _record("Addition", content=summands)
        return summands[0] if summands else _record("Integer", _value=0)

    def axis(self, slot: Slot) -> Json:
        (axis,) = self.aligned.axes([slot])
        return self._stored(slot.best, "RawAxis", axis.name, _size=self.size(axis.size))

    def datatype(self, port: Port) -> Json:
        weave = self.aligned.weave(port)
        if weave.dtype == "complex":
            return _record("Complex", base=_record("Reals"))
        if weave.bound is not None:
            return _record("Natural", max_value=self.size(weave.bound))
        if weave.dtype != self.aligned.real:
            raise _refusal(f"a wire of {weave.dtype} beside reals of {self.aligned.real}")
        return _record("Reals")

    def rearrangement(self, mapping: Sequence[int], wires: Sequence[Port]) -> Json:
        dom = [_record("Array", datatype=self.datatype(p), _shape=list(map(self.axis, p.slots))) for p in wires]
        return _record("Rearrangement", mapping=list(mapping), _dom=dom)

    def network(self, inputs: Sequence[Port], steps: Sequence[Step], outputs: Sequence[Port], name: str = "") -> Json:
        content = []
        found = routes(inputs, [(step.inputs, step.outputs) for step in steps], outputs)
        for (mapping, wires), step in zip(found, [*steps, None], strict=True):
            if mapping != tuple(range(len(wires))) or not steps:
                content.append(self.rearrangement(mapping, wires))
            if step is not None:
                passing = [wires[k] for k in mapping[len(step.inputs) :]]
                beside = [self.step(step, name), self.rearrangement(range(len(passing)), passing)]
                content.append(_record("ProductOfMorphisms", content=beside) if passing else beside[0])
        return _record("Composed", content=content) if len(content) > 1 else content[0]

    def step(self, step: Step, name: str) -> Json:
        match step.term:
            case t.Broadcasted():
                return self.broadcasted(step, step.term, name)
            case t.Block(role="own" | "hint", body=t.Broadcasted(), name=title):
                return self.network(step.inputs, step.body, step.outputs, title)
            case t.Block(role="own" | "hint", name=title):
                return self.block(self.network(step.inputs, step.body, step.outputs), title, 1)
            case t.Repeated(shared=False, sliced=0, name=title, count=count) if len(step.inputs) == len(step.outputs):
                return self.block(self.network(step.inner[0], step.body, step.inner[1]), title, step.scope.final(count))
        raise _refusal("tied weights, a reparameterisation or a repetition over slices")

    def block(self, body: Json, title: str, count: Ix) -> Json:
        unset = dict.fromkeys(("description", "fill_color", "references", "formula", "drawing"))
        aesthetics = _record("BlockAesthetics", title=title, **unset)
        tag = self._stored(object(), "BlockTag", None, repetition=self.size(count), aesthetics=aesthetics)
        return _record("Block", body=body, block_tag=tag)

    def weave(self, port: Port, weave: t.Weave) -> tuple[Json, list[Slot]]:
        """The record, and the axes of its tiled slots."""
        targets = [len(port.slots) - len(weave.axes) + k for k in weave.targets]
        if targets != sorted(targets):
            raise _refusal("target axes out of order")
        shape = [self.axis(slot) if k in targets else _TILED for k, slot in enumerate(port.slots)]
        tiled = [slot for k, slot in enumerate(port.slots) if k not in targets]
        return _record("Weave", datatype=self.datatype(port), _shape=shape), tiled

    def broadcasted(self, step: Step, term: t.Broadcasted, name: str) -> Json:
        if term.operator == "causal_mask" and dict(term.params)["fill"] == -math.inf:
            return self.causal_mask(*step.inputs)
        results = [self.weave(port, weave) for port, weave in zip(step.outputs, term.outputs, strict=True)]
        degree = results[0][1]
        lead = len(degree) - len(term.batch_axes)
        sources, maps = [], []
        for port, weave in zip(step.inputs, term.inputs, strict=True):
            record, tiled = self.weave(port, weave)
            rows: list[tuple[dict[int, Ix], Ix]] = [({k: 1}, 0) for k in range(lead)]
            rows += [_affine(step.scope.final(x), lead, term) for x in weave.reindexing]
            sources.append(record)
            maps.append(self.reindexing(list(map(self.axis, degree)), list(map(self.axis, tiled)), rows))
        kind, fields = self.operator(step, term)
        operator = _record(kind, **{"name": _name(name or kind), **fields})
        return _broadcasted(operator, sources, [record for record, _ in results], maps, list(map(self.axis, degree)))

    def reindexing(self, dom: list[Json], cod: list[Json], rows: Sequence[tuple[dict[int, Ix], Ix]]) -> Json:
        picks = [
            next((k for k in range(len(dom)) if row == ({k: 1}, 0) and dom[k] == axis), None)
            for row, axis in zip(rows, cod, strict=True)
        ]
        if None not in picks:
            return _record("Rearrangement", mapping=picks, _dom=dom)
        table = [
            [axis, [self.size(strides.get(k, 0)) for k in range(len(dom))], self.size(shift)]
            for axis, (strides, shift) in zip(cod, rows, strict=True)
        ]
        return _record("StrideMorphism", _dom=dom, _cod_stride_shift=table, name=None)

    def operator(self, step: Step, term: t.Broadcasted) -> tuple[str, Json]:
        params: Json = {name: step.scope.final(x) if isinstance(x, Index) else x for name, x in term.params}

        def numeric(x: Any) -> Json:
            return self.size(x) if isinstance(x, Index) else self.numeric(number(x))

        match term.operator, params:
            case name, _ if name in _PLAIN and not params.get("buffer"):
                return _PLAIN[name]
            case "einsum", {"signature": signature}:
                return "Einops", {"signature": signature}
            case "softmax", _ if not params.get("log") and len(term.inputs[0].targets) == 1:
                return "SoftMax", {"contracted": False}
            case "linear", {"bias": bias} if not params.get("per"):
                return "Linear", {"bias": bias}
            case "norm", {"centred": centred, "gain": gain, "bias": bias, "eps": eps} if len(term.inputs) == 1:
                return "LayerNorm" if centred else "Normalize", {"gain": gain, "bias": bias, "epsilon": numeric(eps)}
            case "shares", {"eps": eps}:
                return "L1Norm", {"contracted": False, "epsilon": numeric(eps)}
            case "dropout", {"rate": Fraction(numerator=top, denominator=bottom)}:
                # The format has no field for the rate, so it goes in the label, where the reader finds it.
                return "Dropout", {"name": _name(f"dropout {top} in {bottom}"), "operator": "sigmoid"}
            case "pointwise", {"name": name} if name in NAMED:
                return "Arithmetic", {"operator": "arithmetic", "formula": self.numeric(NAMED[name])}
            case "constant", {"value": value}:
                power = params.get("power", 1)
                whole = numeric(value) if power == 1 else _record("Power", base=numeric(value), exponent=numeric(power))
                return "ConstantOp", {"value": whole}
            case "as_complex" | "as_real", {"interleaved": True}:
                return "PairsAsComplex" if term.operator == "as_complex" else "Decomplex", {}
            case "rotations", {"base": base} if params.get("stretch", 1) == 1 and params.get("start", 0) == 0:
                return "Rotary", {"base": numeric(base), "position_stride": numeric(params.get("stride", 1))}
        raise _refusal(str(term))

    def causal_mask(self, scores: Port) -> Json:
        """Add `log(1)` or `log(0)`, from a table over the distance between query and key."""
        queries, keys = (axis.size for axis in self.aligned.axes(scores.slots[-2:]))
        distance = self._stored(object(), "RawAxis", "distance", _size=self.size(queries + keys - 1))
        degree, rank = list(map(self.axis, scores.slots)), len(scores.slots)

        def weave(*shape: Json) -> Json:
            return _record("Weave", datatype=_record("Reals"), _shape=list(shape))

        hidden = ("Logarithm", E, ("IsPositive", ("Addition", X, ("Size", 2 - queries))))
        log = _record("Arithmetic", name=_name("mask"), operator="arithmetic", formula=self.numeric(hidden))
        same = _record("Rearrangement", mapping=[0], _dom=[distance])
        table = [
            _broadcasted(_record("Arrange", name=_name("distance")), [], [weave(distance)], [], []),
            _broadcasted(log, [weave(_TILED)], [weave(_TILED)], [same], []),
        ]
        maps = [
            _record("Rearrangement", mapping=list(range(rank)), _dom=degree),
            self.reindexing(degree, [distance], [({rank - 2: 1, rank - 1: -1}, keys - 1)]),
        ]
        plus, whole = _record("AdditionOp", name=_name("+"), part_of_fma=False), weave(*[_TILED] * rank)
        both = _record(
            "ProductOfMorphisms", content=[self.rearrangement([0], [scores]), _record("Composed", content=table)]
        )
        return _record("Composed", content=[both, _broadcasted(plus, [whole, weave(_TILED)], [whole], maps, [])])


def _broadcasted(operator: Json, inputs: list[Json], outputs: list[Json], maps: list[Json], degree: list[Json]) -> Json:
    weaves = {"input_weaves": inputs, "output_weaves": outputs, "reindexings": maps}
    backup = None if inputs else _record("ProdObject", content=degree)
    return _record("Broadcasted", operator=operator, **weaves, backup_degree=backup)


def _affine(x: Ix, lead: int, term: t.Term) -> tuple[dict[int, Ix], Ix]:
    """The stride along each axis of the degree, and the shift."""
    strides: dict[int, Ix] = {}
    for position in (s for s in symbols_of(x) if s.kind == "axis"):
        line = linear_in(x, position)
        if line is None or any(s.kind == "axis" for s in symbols_of(line[0])):
            raise _refusal(f"the reindexing of {term}, which is not affine")
        strides[lead + int(position.name[1:])], x = line
    return strides, x
