"""pyncd's morphisms and operators as terms. Dialects A, B and C are read alike."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from hypergraph.errors import FormatError
from hypergraph.exact import Exact
from hypergraph.formats.pyncd.document import Document, Record
from hypergraph.formats.pyncd.formulas import function_of, value_of
from hypergraph.formats.pyncd.objects import Objects, Reindexing, mapping_of
from hypergraph.index import Ix, Symbol, positions
from hypergraph.ops import POINTWISE
from hypergraph.terms import arrays, layers
from hypergraph.terms.arrays import exact, leaf, over
from hypergraph.terms.axes import Axis, shape_of
from hypergraph.terms.term import Block, Composed, Configured, Lifted, Parallel, Rearrangement, Repeated, Term, Weave

READINGS = {"normalize": "layer", "elementwise": "relu", "dropout": "0.1", "epsilon": "1e-5"}
"""What the format leaves open. The defaults are what pyncd's own PyTorch backend computes."""

_PLAIN: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(("Identity", "View"), ("view", {})),
    **dict.fromkeys(("Cast", "TypeConvert"), ("cast", {})),
    "SoftMax": ("softmax", {}),
    "AdditionOp": ("add", {}),
    "WeightedTriangularLower": ("causal_weights", {}),
    "ReLU": ("pointwise", {"name": "relu"}),
    "Modulo": ("pointwise", {"name": "mod"}),
    "Maximum": ("max", {}),
    "Product": ("prod", {}),
    "L2Norm": ("l2_norm", {}),
    "Arrange": ("arange", {}),
    "IndexSelect": ("select", {}),
    "PairsAsComplex": ("as_complex", {"interleaved": True}),
    "Decomplex": ("as_real", {"interleaved": True}),
}


class Typed(NamedTuple):
    term: Term
    dom: tuple[Weave, ...]
    cod: tuple[Weave, ...]
    text: str


def read(value: dict[str, Any], options: Mapping[str, object]) -> Term:
    """`options` may change the `READINGS`. Those that the file needed become the graph's assumptions."""
    if unknown := sorted(options.keys() - READINGS.keys()):
        raise FormatError(f"a pyncd file has no option {unknown[0]!r}; it has: {', '.join(READINGS)}")
    document = Document(value)
    derived: dict[Symbol, Ix] = {}
    reader = _Reader(Objects(derived), options)
    found = reader.root(document)
    if derived:
        reader = _Reader(Objects(dict(derived)), options)
        found = reader.root(document)
        reader.notes += [f"{s.name} = {size}: a window takes every place where it fits" for s, size in derived.items()]
    inputs = Parallel(
        tuple(_view(w, dataclasses.replace(w, reindexing=positions(shape_of(w.axes)))) for w in found.dom)
    )
    term = Composed((inputs, found.term))
    sizes = tuple((name, size) for name, size in reader.objects.listed.items() if name in term.settings)
    return Configured(term, sizes, notes=tuple(dict.fromkeys(reader.notes)))


def _view(result: Weave, source: Weave, requires: Sequence[Ix] = ()) -> Term:
    return leaf("view", [source], [result], "View", tuple(requires))


def _whole(weave: Weave) -> Weave:
    return Weave(weave.dtype, weave.axes, bound=weave.bound)


def _targets(weave: Weave) -> tuple[Axis, ...]:
    return tuple(weave.axes[k] for k in weave.targets)


class _Reader:
    def __init__(self, objects: Objects, options: Mapping[str, object]) -> None:
        self.objects, self.options = objects, {name: str(value).lower() for name, value in options.items()}
        self.notes: list[str] = []

    def root(self, document: Document) -> Typed:
        """Several morphisms, or the two sides of an equation, are put side by side."""
        items = document.data if isinstance(document.data, list) else [document.data]
        records = [Record(document, item) for item in items]
        if [record.kind for record in records] == ["DefinedExpression"]:
            records = [records[0].record(side) for side in ("left_hand_side", "right_hand_side")]
        if not records:
            raise FormatError("it holds no morphism")
        if len(records) > 1:
            self.notes.append(f"the file's {len(records)} morphisms are put side by side")
        return _side_by_side([self.morphism(record) for record in records])

    def morphism(self, record: Record) -> Typed:
        match record.kind:
            case "Broadcasted":
                return self._broadcasted(record)
            case "ProductOfMorphisms":
                return _side_by_side([self.morphism(part) for part in record.records("content")])
            case "Composed":
                parts = [self.morphism(part) for part in record.records("content")]
                if not parts:
                    raise FormatError("a Composed has no members")
                for first, second in itertools.pairwise(parts):
                    _check_joint(first, second)
                return Typed(Composed(tuple(p.term for p in parts)), parts[0].dom, parts[-1].cod, parts[-1].text)
            case "Rearrangement":
                dom = tuple(map(self.objects.array, record.records("_dom")))
                mapping = mapping_of(record, len(dom))
                return Typed(Rearrangement(mapping, len(dom)), dom, tuple(dom[k] for k in mapping), "a Rearrangement")
            case "Block":
                body, tag = self.morphism(record.record("body")), record.record("block_tag")
                title = tag.record("aesthetics").text("title") if tag.fields.get("aesthetics") else ""
                count = self.objects.size(tag.record("repetition"))
                if count == 1:
                    return body._replace(term=Block(body.term, title or "block", "hint"))
                _check_joint(body, body)
                return body._replace(term=Repeated(body.term, count, title or "layers"))
            case "Grab" if record.record("tape").kind == "OuterTapeSlot":
                array, slot = self.objects.array(record.record("size")), record.record("tape")
                weight = leaf(
                    "parameter", [], [over(array.dtype, *array.axes)], "Grab", initial=("normal", exact(0.02))
                )
                return Typed(weight.tied(self.objects.slot(slot)), (), (array,), "a Grab")
        raise record.unknown("a morphism")

    def _broadcasted(self, record: Record) -> Typed:
        operator = record.record("operator")
        requires: list[Ix] = []
        maps = [self.objects.reindexing(part, requires) for part in record.records("reindexings")]
        if maps or not record.fields.get("backup_degree"):
            degree = maps[0].dom if maps else ()
        else:
            degree = tuple(map(self.objects.axis, record.record("backup_degree").records("content")))
        sources, results = record.records("input_weaves"), record.records("output_weaves")
        if len(sources) != len(maps) or any(m.dom != degree for m in maps) or not results:
            raise FormatError(f"a {operator.kind} needs a result, and for each input a reindexing from one degree")
        inputs = [self._weave(weave, m, operator) for weave, m in zip(sources, maps, strict=True)]
        outputs = [self._weave(weave, Reindexing(degree, degree, list), operator) for weave in results]
        term = self._operator(operator, inputs, outputs, tuple(requires), "backup_degree" in record.fields)
        return Typed(term, tuple(map(_whole, inputs)), tuple(map(_whole, outputs)), operator.kind)

    def _weave(self, record: Record, reindexing: Reindexing, operator: Record) -> Weave:
        entries = record.get("_shape", list)
        targets = tuple(k for k, x in enumerate(entries) if not (isinstance(x, dict) and x.get("name") == "TILED"))
        if len(entries) - len(targets) != len(reindexing.cod):
            count = len(entries) - len(targets)
            raise FormatError(f"a weave of a {operator.kind} has {count} tiled slots for the axes {reindexing.cod}")
        tiled = iter(reindexing.cod)
        axes = [
            self.objects.axis(Record(record.document, x)) if k in targets else next(tiled)
            for k, x in enumerate(entries)
        ]
        dtype, bound = self.objects.datatype(record.record("datatype"))
        point = tuple(reindexing.at(positions(shape_of(reindexing.dom))))
        return Weave(dtype, tuple(axes), targets, point, reindexing.padded, bound)

    def _operator(
        self, operator: Record, inputs: list[Weave], outputs: list[Weave], requires: tuple[Ix, ...], late: bool
    ) -> Term:
        def made(name: str, /, **params: Any) -> Term:
            return leaf(name, inputs, outputs, operator.kind, requires, **params)

        def learned(term: Term) -> Term:
            return Block(term, operator.text("name") or operator.kind.lower(), "hint")

        def around(core: Term) -> Term:
            return _around(core, inputs, outputs, requires, operator.kind)

        match operator.kind:
            case kind if kind in _PLAIN:
                return made(_PLAIN[kind][0], **_PLAIN[kind][1])
            case "Einops":
                rows = operator.get("signature", list)
                if not all(isinstance(row, list) and all(type(k) is int for k in row) for row in rows):
                    raise FormatError("the signature of an Einops is not a list of integers for each operand")
                self._check_contraction(rows, inputs)
                return made("einsum", signature=tuple(map(tuple, rows)))
            case "Linear" if not inputs:
                return learned(made("parameter", initial=("normal", exact(0.02))))
            case "Linear" if len(inputs) == 2 and any(w.bound and not w.targets for w in inputs):
                choice = int(inputs[0].bound is None)
                count, given = Axis("choices", inputs[choice].bound), _targets(inputs[1 - choice])
                every = layers.linear(given, _targets(outputs[0]), bias=operator.get("bias", bool, False), per=count)
                return around(_chosen_matrix(learned(every), choice, count, given, _targets(outputs[0])))
            case "Linear":
                return learned(made("linear", bias=operator.get("bias", bool, False)))
            case "Embedding" if inputs and inputs[0].bound:
                return learned(made("embedding", count=inputs[0].bound))
            case "Embedding":
                raise FormatError("an Embedding needs an input of datatype Natural")
            case "Normalize" | "LayerNorm":
                centred = bias = operator.kind == "LayerNorm"
                if operator.kind == "Normalize" and not late and "gain" not in operator.fields:
                    reading = self._reading("normalize", "Normalize is read as the {} norm", ("layer", "rms"))
                    centred = bias = reading == "layer"
                flags = {"gain": operator.get("gain", bool, True), "bias": operator.get("bias", bool, bias)}
                # Parameters that are wires come first in a file, and last in the operator.
                order = Rearrangement((len(inputs) - 1, *range(len(inputs) - 1)), len(inputs))
                inputs = [inputs[k] for k in order.mapping]
                return Composed((order, learned(made("norm", centred=centred, eps=self._epsilon(operator), **flags))))
            case "L1Norm":
                return made("shares", eps=self._epsilon(operator))
            case "Elementwise":
                unary = [name for name, f in POINTWISE.items() if f.arity == 1 and f.takes("float32") and not f.test]
                said = operator.get("operator", str, "sigmoid").lower()
                # Every record says "sigmoid" unless its author chose, so only another name means something.
                if said != "sigmoid" and said in unary and "elementwise" not in self.options:
                    return made("pointwise", name=said)
                if said != "sigmoid" and "elementwise" not in self.options:
                    raise FormatError(
                        f"the Elementwise {said[:40]!r} is unknown; choose with the option elementwise=NAME"
                    )
                name = self._reading("elementwise", "Elementwise is read as {}", ("relu", "sigmoid", *unary))
                return made("pointwise", name=name)
            case "Dropout":
                stated = re.fullmatch(r"dropout_(\d{1,18})_in_([1-9]\d{0,17})", operator.text("name"))
                if stated and "dropout" not in self.options:
                    return around(layers.dropout(Fraction(int(stated[1]), int(stated[2]))))
                return around(layers.dropout(self._number("dropout", "Dropout has the rate {}")))
            case "Arithmetic":
                return around(function_of(self.objects.formula(operator.record("formula"))))
            case "Constant" | "ConstantOp":
                formula = self.objects.formula(operator.record("value"))
                return around(Composed((arrays.constant(0), function_of(formula))))
            case "Rotary" | "YarnRotary":
                params = {"base": self._constant(operator, "base")}
                if operator.kind == "YarnRotary":
                    params["stretch"] = self._constant(operator, "factor")
                ramp = tuple(self._constant(operator, f"ramp_{end}") for end in ("start", "end") if len(params) > 1)
                return made(
                    "rotations", stride=self.objects.size(operator.record("position_stride")), ramp=ramp, **params
                )
            case "TopK":
                return around(self._top_k(self.objects.size(operator.record("k")), outputs))
            case "BlockOperator":
                body = self.morphism(operator.record("block"))
                ends = [tuple(Weave(w.dtype, _targets(w), bound=w.bound) for w in side) for side in (inputs, outputs)]
                outside = Typed(body.term, ends[1], ends[0], "a BlockOperator")
                _check_joint(outside, body)
                _check_joint(body, outside)
                return around(body.term)
        raise operator.unknown("an operator")

    def _check_contraction(self, rows: list[list[int]], inputs: Sequence[Weave]) -> None:
        if [len(row) for row in rows] != [len(weave.targets) for weave in inputs] or not inputs:
            raise FormatError("the signature of an Einops needs a label for each target axis of each operand")
        seen: dict[int, Axis] = {}
        for row, weave in zip(rows, inputs, strict=True):
            for name, axis in zip(row, _targets(weave), strict=True):
                if seen.setdefault(name, axis).size != axis.size:
                    raise FormatError(f"an Einops contracts axis {seen[name]} with axis {axis}, of another size")

    def _top_k(self, k: Ix, outputs: Sequence[Weave]) -> Term:
        """Each result is the positions if it is natural, and else the values, on an axis of `k` or a sparse one."""
        parts: list[Term] = []
        for weave in outputs:
            spread = weave.bound is None and self.objects.sparse.intersection(_targets(weave))
            parts.append(arrays.sparse() if spread else Rearrangement((int(weave.bound is not None),), 2))
        return Composed((arrays.top_k(k), Rearrangement((0, 1) * len(parts), 2), Parallel(tuple(parts))))

    def _constant(self, record: Record, field: str) -> Exact:
        value = value_of(self.objects.formula(record.record(field)))
        if value is None:
            raise FormatError(f"the {field} of a {record.kind} must be a number, not a free symbol")
        return exact(value)

    def _epsilon(self, operator: Record) -> Exact:
        if operator.fields.get("epsilon") and operator.record("epsilon").kind != "FreeNumeric":
            return self._constant(operator, "epsilon")
        return exact(self._number("epsilon", "a norm's epsilon is {}"))

    def _reading(self, name: str, note: str, choices: Sequence[str]) -> str:
        value = self.options.get(name, READINGS[name]).removesuffix("norm").rstrip("_")
        if value not in choices:
            raise FormatError(
                f"the option {name} cannot be {value!r}; choose among: {', '.join(dict.fromkeys(choices))}"
            )
        other = next(choice for choice in choices if choice != value)
        self.notes.append(f"{note.format(value)}, which the file leaves open (the option {name}={other} changes that)")
        return value

    def _number(self, name: str, note: str) -> float:
        text = self.options.get(name, READINGS[name])
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value <= 1:
            raise FormatError(f"the option {name} must be a number from 0 to 1, not {text!r}")
        self.notes.append(f"{note.format(text)}, which the file leaves open (the option {name}=NUMBER changes that)")
        return value


def _side_by_side(parts: Sequence[Typed]) -> Typed:
    dom, cod = tuple(w for p in parts for w in p.dom), tuple(w for p in parts for w in p.cod)
    text = " * ".join(p.text for p in parts[:4]) + (" * …" if len(parts) > 4 else "")
    return Typed(Parallel(tuple(p.term for p in parts)), dom, cod, text or "an empty product")


def _check_joint(first: Typed, second: Typed) -> None:
    """pyncd itself does not, and aligns nothing in a file."""
    joint = f"cannot compose {first.text} with {second.text}"
    if len(first.cod) != len(second.dom):
        raise FormatError(f"{joint}: the first gives {len(first.cod)} wires, and the second takes {len(second.dom)}")
    for number, (gives, takes) in enumerate(zip(first.cod, second.dom, strict=True)):
        if gives != takes:
            bounds = f", with the bounds {gives.bound} and {takes.bound}" if gives.bound != takes.bound else ""
            raise FormatError(f"{joint}: wire {number} is {gives} in the first and {takes} in the second{bounds}")


def _around(core: Term, inputs: Sequence[Weave], outputs: Sequence[Weave], requires: Sequence[Ix], kind: str) -> Term:
    """A term on the target axes, broadcast as the weaves say."""
    if core.arity != (len(inputs), len(outputs)):
        raise FormatError(f"a {kind} has {core.arity} inputs and outputs, not {len(inputs), len(outputs)}")
    degree = tuple(outputs[0].axes[k] for k in outputs[0].batch)
    before, after = [], []
    for weave in inputs:
        axes = (*degree, *_targets(weave))
        point = (*weave.reindexing, *positions(shape_of(axes))[len(degree) :])
        at = dict(zip((*weave.batch, *weave.targets), point, strict=True))
        source = dataclasses.replace(weave, targets=(), reindexing=tuple(at[k] for k in sorted(at)))
        before.append(_view(Weave(weave.dtype, axes, bound=weave.bound), source, requires))
    for weave in outputs:
        order = (*weave.batch, *weave.targets)
        point = tuple(positions(shape_of(weave.axes))[k] for k in order)
        source = Weave(weave.dtype, tuple(weave.axes[k] for k in order), (), point, bound=weave.bound)
        after.append(_view(_whole(weave), source))
    return Composed((Parallel(tuple(before)), Lifted(core, degree), Parallel(tuple(after))))


def _chosen_matrix(every: Term, choice: int, count: Axis, ins: tuple[Axis, ...], outs: tuple[Axis, ...]) -> Term:
    """Run every matrix, and keep the result of the one that an integer names."""
    spread = arrays.reindex(ins, (count, *ins), lambda _, *p: p)
    last = arrays.reindex((count, *outs), (*outs, count), lambda *p: (p[-1], *p[:-1]))
    pick = leaf("select", [over("integer", bound=count.size), over("real", count)], [over("real")])
    both = Parallel((arrays.reindex((), outs, lambda *_: ()), Composed((spread, every, last))))
    return Composed((Rearrangement((choice, 1 - choice), 2), both, pick))
