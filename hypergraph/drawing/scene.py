"""From the edges and boxes of one diagram to its nodes. A loop's body is a scene inside another."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TypeAlias

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.drawing.axes import follow, note, numbers, offset, size_text
from hypergraph.drawing.formulas import MARKS, Formula, is_unseen, number, regions, side_input
from hypergraph.drawing.loops import carries_nothing, fast_memory, step_result
from hypergraph.drawing.modules import Box, relative, shortened
from hypergraph.drawing.nodes import Bundle, Node, Port, Route, Tag, into
from hypergraph.drawing.subject import Subject, carry_name, is_pointwise
from hypergraph.drawing.svg import clean
from hypergraph.dtypes import is_float
from hypergraph.graph import Origin, is_random
from hypergraph.index import Ix, Shape, product, symbols_of
from hypergraph.printing import range_of
from hypergraph.wire import Array, Wire

Cuts: TypeAlias = tuple[tuple[int, ops.Scan, Ix], ...]
"""The axes of a wire that loops cut into tiles: each with its loop and the length of a tile."""


class Scene:
    def __init__(self, subject: Subject, path: str, outer: Scene | None = None, loops: Sequence[Wire] = ()) -> None:
        self.subject, self.path, self.outer, self.scans = subject, path, outer, loops
        self.own = [scan.op for scan in loops if isinstance(scan.op, ops.Scan)]
        self.loops: list[ops.Scan] = [*(outer.loops if outer else ()), *self.own]
        self.nodes: list[Node] = []
        self.bundles: dict[tuple[Wire, Cuts], Bundle] = {}

    def diagram(
        self, inputs: Sequence[tuple[str, Wire]], parts: Sequence[Wire | Box], outputs: Sequence[tuple[str, Array]]
    ) -> list[Node]:
        # Where each repetition has an input of its own, such as its cache, one line stands for them all.
        alike: dict[Wire, Wire] = {}
        for box in (part for part in parts if isinstance(part, Box)):
            for k, call in enumerate(box.calls[box.period :]):
                pairs = zip(call.inputs, box.calls[k % box.period].inputs, strict=True)
                alike |= {a: b for a, b in pairs if a is not b and {a, b} <= self.subject.given}
        copies = Counter(alike.values())
        for name, wire in inputs:
            if wire not in alike:
                label = _counted(name, copies[wire] + 1)
                self.nodes.append(Node("plain", label, outs=[self._new(wire)], tip=_type(wire), end="first"))
        self.bundles |= {(a, ()): self.bundles[b, ()] for a, b in alike.items()}
        self._draw(parts, [x.wire for _, x in outputs])
        ends: dict[tuple[Bundle, Shape], list[tuple[str, Array]]] = {}
        for name, x in outputs:
            ends.setdefault((self._bundle(x), x.index), []).append((name, x))
        for (name, x), *more in ends.values():
            self.nodes.append(self._end(x, _counted(name, len(more) + 1)))
        _name_results_once(self.nodes)
        return self.nodes

    def _end(self, x: Array, label: str) -> Node:
        port = self._viewed(x)
        sources = {
            n: s for s, r in zip(port.bundle.strands, port.routes, strict=True) for n in r.passes if r.note is None
        }
        strands = [
            sources[k]._replace(number=k) if k in sources else self.subject.axes.strand(_held(x), k)
            for k, size in enumerate(x.shape)
            if size != 1
        ]
        return Node(
            "plain", label, [port], [Bundle(tuple(strands), port.bundle.style)], tip=_type(x), end="last", labels="all"
        )

    def _draw(self, parts: Sequence[Wire | Box], roots: Collection[Wire]) -> None:
        subject = self.subject
        readers: dict[Wire, set[Wire | None]] = {wire: {None} for wire in (*roots, *subject.written)}
        for part in parts:
            for edge in part.edges if isinstance(part, Box) else [part]:
                for wire in subject.reads(edge):
                    readers.setdefault(wire, set()).add(None if isinstance(part, Box) else edge)
        groups = regions(subject, [part for part in parts if isinstance(part, Wire)], readers, self._formula)
        for part in parts:
            if isinstance(part, Box):
                self._box(part)
            elif isinstance(part.op, ops.Scan):
                self._frame(part, [w for w in map(part.sibling, range(part.ports)) if w in readers])
            elif part in groups:
                self._operator(groups[part])

    def _new(self, wire: Wire, cuts: Cuts = ()) -> Bundle:
        sizes = dict(enumerate(wire.shape)) | {k: size for k, _, size in cuts}
        strands = tuple(self.subject.axes.strand(wire, k, size) for k, size in sizes.items() if size != 1)
        style = "value" if is_float(wire.dtype) else "value whole"
        self.bundles[wire, cuts] = Bundle(strands, f"{style} random" if is_random(wire) else style)
        return self.bundles[wire, cuts]

    def _cuts(self, x: Array) -> Cuts:
        cuts = []
        for k, index in enumerate(x.index if self.loops else ()):
            loops = [op for op in self.loops if op.start in symbols_of(index) and op.start not in x.wire.free]
            if loops and (found := offset(x, k)):
                cuts.append((k, loops[-1], found[2]))
        return tuple(cuts)

    def _bundle(self, x: Array) -> Bundle:
        if self.subject.is_side(x.wire) and (x.wire, ()) not in self.bundles:
            words, tag = side_input(self.subject, x, self.path)
            self.nodes.append(Node("operator", words, [], [self._new(x.wire)], [tag] if tag else []))
        return self._tile(x.wire, () if self.subject.is_side(x.wire) else self._cuts(x))

    def _tile(self, wire: Wire, cuts: Cuts) -> Bundle:
        """A wire from outside a loop comes in at its frame, which cuts the tile that one step reads."""
        if (wire, cuts) not in self.bundles:
            assert self.outer is not None
            whole = self.outer._tile(wire, tuple(cut for cut in cuts if cut[1] not in self.own))
            tile, here = self._new(wire, cuts), {k: size for k, op, size in cuts if op in self.own}
            routes = [
                Route(() if here.get(s.number) == 1 else (s.number,), (), "" if s.number in here else None)
                for s in whole.strands
            ]
            self.nodes.append(Node("plain", "", [Port(whole, tuple(routes))], [tile], end="first"))
        return self.bundles[wire, cuts]

    def _port(self, reads: Sequence[Array], wires: Sequence[Wire], mark: str = "") -> Port:
        bundle, cut = self._bundle(reads[0]), {k for k, _, _ in self._cuts(reads[0])}
        return Port(bundle, tuple(follow(reads, s.number, wires, s.number in cut) for s in bundle.strands), mark)

    def _viewed(self, x: Array) -> Port:
        bundle, cut = self._bundle(x), {k for k, _, _ in self._cuts(x)}
        axes = (s.number for s in bundle.strands)
        return Port(bundle, tuple(Route(numbers(x.index[k]), (), None if k in cut else note(x, k)) for k in axes))

    def _formula(self, wires: Sequence[Wire]) -> Formula:
        return Formula(self.subject, wires, lambda x: (self._same(x.wire), self._cuts(x)), self.path)

    def _same(self, wire: Wire) -> object:
        """The like results of repeated layers share a line."""
        return self.bundles.get((wire, ()), wire) if wire in self.subject.modules and not self.loops else wire

    def _operator(self, wires: Sequence[Wire]) -> None:
        subject, first, last = self.subject, wires[0], wires[-1]
        if all(is_unseen(subject, w) and w.operands[0].is_whole and w not in subject.marked for w in wires):
            self.bundles[last, ()] = self._bundle(first.operands[0])
            return
        if all(map(is_pointwise, wires)):
            formula = self._formula(wires)
            ports = [self._port(xs, wires, MARKS[k : k + 1]) for k, xs in enumerate(formula.sources.values())]
            node = Node("operator", formula.text, ports, tags=formula.tags, commutes=True)
            if formula.text == MARKS[0] and not formula.tags:
                node.kind, node.label = ("operator", last.op.label) if subject.holds_mark(wires) else ("plain", "")
        elif isinstance(first.op, ops.Carry) and self.scans:
            node = self._carry(first.op)
        else:
            node = self._primitive(wires)
        node.outs = [self._new(last.sibling(port)) for port in range(last.ports)]
        if last in subject.written:
            node.tags.append(Tag(f"new {shortened(relative(subject.written[last], self.path))}", "carry"))
            node.labels = "none"
        node.wires, node.marked = wires, subject.holds_mark(wires)
        origins = dict.fromkeys(placed(subject.graph.origins[w]) for w in wires if w in subject.graph.origins)
        node.tip = "\n".join([*origins, f"gives {_type(last)}"])
        self.nodes.append(node)

    def _primitive(self, wires: Sequence[Wire]) -> Node:
        """An edge that is not pointwise, perhaps with the addition of its bias."""
        subject, wire, op = self.subject, wires[0], wires[0].op
        lines = [x for x in wire.operands if not subject.is_side(x.wire)]
        sides = [side_input(subject, x, self.path) for x in wire.operands if subject.is_side(x.wire)]
        tags = list(dict.fromkeys(tag or Tag(words, "fixed") for words, tag in sides))
        if len(wires) > 1:
            tags = [Tag(f"{tag.text} + bias") for tag in tags]
        tags = [tag for tag in tags if not (tag.text.endswith(".bias") and Tag(tag.text[:-5]) in tags)]
        node = Node("operator", clean(op.label, 32), [self._port([x], wires) for x in lines], tags=tags)
        node.random = is_random(wire)
        match op:
            case ops.Contract() if len(lines) > 1:
                node.kind, node.commutes, node.labels = "cup", True, "new" if self.loops else "all"
            case ops.Contract():
                learned = any(tag.style == "weight" for tag in tags)
                node.label = "linear" if learned and lines else "Σ" if len(wire.operands) == 1 else "Σ ×"
            case ops.Gather() if subject.is_side(wire.inputs[0]):
                node.label = "look up"
            case ops.TopK(k=k):
                node.label = f"top {size_text(k)}"
            case ops.Scatter(add=adds):
                node.label = "scatter add" if adds else "scatter"
                values = [None if (v := value_of(x)) is None else number(v) for x in wire.operands]
                node.detail = " ".join(f"{w}{v}" for w, v in (("", values[2]), ("into ", values[0])) if v)
                node.tags = [tag for tag in tags if tag.text not in values]
            case ops.Draw(params=params):
                node.detail = clean(", ".join(f"{name} = {_value(value)}" for name, value in params), 32)
            case ops.Defined(params=params) if dict(params).get("causal"):
                node.detail = "causal"
            case ops.Opaque():
                node.label, node.detail = clean(op.name.removeprefix("aten.").removesuffix(".default"), 32), "opaque"
            case ops.Carry(slot=slot):
                node.kind, node.label = "carry", f"carry {slot + 1}"
        return node

    def _box(self, box: Box) -> None:
        subject, first, edges = self.subject, box.calls[0], box.edges
        wires, own = subject.within(edges), set(edges)
        inputs = [w for call in box.calls for w in call.inputs if subject.edge(w) not in own]
        ports = {self._bundle(w.array): w for w in reversed(inputs)}
        # What each repetition gives to the outside shares a line with what the last one gives.
        later = {w for call in box.calls for w in call.inputs}
        final = box.calls[-box.period :]
        outputs = [w for call in final for w in call.outputs if w not in later or call is final[-1]]
        outputs = outputs or [w for call in box.calls for w in call.outputs][-1:]
        node = Node("module", shortened(box.name(self.path)) or "and so on", repeats=len(box.calls) > 1)
        node.outs = [self._new(wire) for wire in outputs]
        for k, call in enumerate(box.calls):
            for wire, twin in zip(call.outputs, final[k % box.period].outputs, strict=False):
                self.bundles[wire, ()] = self.bundles.get((twin, ())) or node.outs[0]
            self.bundles |= {(w, ()): node.outs[0] for w in call.outputs if (w, ()) not in self.bundles}
        for bundle, wire in reversed(ports.items()):
            reads = {x for w in wires for x in w.operands if x.wire is wire}
            routes = [follow(reads, s.number, wires) for s in bundle.strands]
            passing = [
                len(outputs) == 1 and outputs[0] is wires[-1] and len(r.passes) == 1 and r[1:] == ((), None)
                for r in routes
            ]
            entering = into(bundle).routes
            node.ins.append(Port(bundle, tuple(map(lambda p, a, b: a if p else b, passing, routes, entering))))
        weights = {w: product(w.shape) for wire in wires for w in wire.inputs if isinstance(w.op, ops.Weight)}
        node.tags = [Tag(_count(sum(weights.values(), 0)))] if weights else []
        count = len(box.calls) // box.period
        if not first.path:
            node.detail = f"{len(edges):,} more edges"
        elif node.repeats:
            node.detail = f"×{count}, of {box.period} layers" if box.period > 1 else f"×{count}"
        node.wires, node.marked = wires, subject.holds_mark(wires)
        node.random = any(map(is_random, wires))
        node.tip = f"{box.name()}: {len(wires):,} edges"
        self.nodes.append(node)

    def _frame(self, scan: Wire, used: Sequence[Wire]) -> None:
        subject, scans = self.subject, [scan]
        edges = subject.edges(scan.inputs, scan)
        views = {wire: [step_result(wire)] for wire in used}
        # Loops that hold nothing but each other share a frame.
        while (
            len(edges) == 1
            and carries_nothing(edges[0])
            and carries_nothing(scans[-1])
            and {*map(subject.edge, scans[-1].inputs)} == {*edges}
        ):
            scans.append(edges[0])
            edges = subject.edges(scans[-1].inputs, scans[-1])
            views = {wire: [step_result(xs[0].wire), *xs] for wire, xs in views.items()}
        inner = Scene(subject, self.path, self, scans)
        op, operands = inner.own[-1], scans[-1].operands
        inner._draw(edges, scans[-1].inputs)
        for slot, x in enumerate(operands[op.carries : 2 * op.carries]):
            bundle, name = inner._bundle(x), f"next {carry_name(scan, slot)}"
            maker = next(node for node in inner.nodes if bundle in node.outs)
            if maker.kind == "operator" and x.is_whole:
                maker.tags.append(Tag(name, "carry"))
            else:
                inner.nodes.append(Node("carry", name, [into(bundle)]))
        for wire, (x, *outer) in views.items():
            port = inner._viewed(x)
            for view in outer:
                routes = (
                    r._replace(passes=tuple(n for k in r.passes for n in numbers(view.index[k]))) for r in port.routes
                )
                port = port._replace(routes=tuple(routes))
            inner.nodes.append(Node("plain", "", [port], [self._new(wire)], end="last"))
        label = "  ".join(f"for {range_of(op)}:" for op in inner.own)
        node = Node("frame", clean(label, 120), detail=fast_memory(scans[-1], inner.nodes), inner=inner.nodes)
        starts = ((carry_name(scan, k), value_of(x)) for k, x in enumerate(operands[: op.carries]))
        node.tip = "\n".join(f"{name} starts from {number(value)}" for name, value in starts if value is not None)
        node.ins = [n.ins[0] for n in inner.nodes if n.end == "first"]
        node.outs = [n.outs[0] for n in inner.nodes if n.end == "last"]
        node.marked = subject.holds_mark(scans)
        self.nodes.append(node)

    def _carry(self, op: ops.Carry) -> Node:
        scan = self.scans[-1]
        first = scan.operands[op.slot]
        node = Node("carry", carry_name(scan, op.slot), labels="none")
        if (value := value_of(first)) is not None:
            node.detail = f"from {number(value)}"
        else:
            node.ins = [self._viewed(first)]
        return node


def placed(origin: Origin) -> str:
    """An origin without the folders of its file, as drawings get passed on."""
    return str(dataclasses.replace(origin, source=re.split(r"[/\\]", origin.source)[-1]))


def _name_results_once(nodes: Sequence[Node]) -> None:
    """An output names its axes, so the node just before it need not."""
    named = {n.ins[0].bundle for n in nodes if n.end == "last" and all(r.note is None for r in n.ins[0].routes)}
    named -= {port.bundle for node in nodes if node.end != "last" for port in node.ins}
    for node in (n for outer in nodes for n in (outer, *outer.inner) if n.end != "first"):
        if named.issuperset(node.outs):
            node.labels = "none"


def _counted(name: str, count: int) -> str:
    return f"{clean(name, 24)} ×{count}" if count > 1 else clean(name, 24)


def _type(x: Wire | Array) -> str:
    return f"{x.dtype}[{', '.join(map(size_text, x.shape))}]"


def _held(x: Array) -> Wire:
    return Wire(ops.Map("copy"), [x], x.rank)


def _value(value: object) -> str:
    return number(value) if hasattr(value, "__float__") else str(value)  # type: ignore[arg-type]


def _count(count: Ix) -> str:
    if not isinstance(count, int):
        return "weights"
    scale, unit = next(
        (s, u) for s, u in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"), (1, "")) if count >= s * 0.9995 or s == 1
    )
    return f"{count / scale:.3g}{unit} weights"
