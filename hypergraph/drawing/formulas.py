"""Pointwise edges gathered into short formulas, and the words for side inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.drawing.axes import numbers
from hypergraph.drawing.modules import relative, shortened
from hypergraph.drawing.nodes import Tag
from hypergraph.drawing.subject import SUBSCRIPTS, Subject, is_pointwise
from hypergraph.drawing.svg import clean
from hypergraph.dtypes import LOWEST
from hypergraph.exact import Exact
from hypergraph.index import Shape, product, substitute, symbol, symbols_of, terms_of
from hypergraph.printing import ATOM, BRIEF, PRODUCT, SUM, Text, inequality
from hypergraph.wire import Array, Wire, walk

MARKS = "".join(map(chr, range(0xE000, 0xE040)))
"""In a formula these stand for the operands, which get their letters once the layout has ordered them."""

_ROOM = {1: 44, 2: 26, 3: 11}
"""The longest formula of so many operands."""


def number(value: Exact) -> str:
    return BRIEF.number(value).words


def side_input(subject: Subject, x: Array, path: str) -> tuple[str, Tag | None]:
    """What stands for a weight or a fixed array in a formula, and the tag that says what that is."""
    wire, op = x.wire, x.wire.op
    if isinstance(op, ops.Constant):
        return number(op.value), None
    if wire in subject.carries:
        return subject.carries[wire], None
    if isinstance(op, ops.Weight):
        return "w", Tag(shortened(relative(op.name, path).removesuffix(".weight")))
    if isinstance(op, ops.Position):
        return "mask" if wire.dtype == "bool" else "p", Tag(clean(_positional(x), 32), "fixed")
    if op == ops.Map("where") and isinstance(wire.inputs[0].op, ops.Position):
        # An additive mask is tagged with where it lets a score through.
        condition, values = x.over(wire.operands[0]), [value_of(y) for y in wire.operands[1:]]
        if 0 in values and any(value in (-math.inf, *LOWEST.values()) for value in values):
            seen = condition if values[0] == 0 else Array(condition.wire, (-1 - condition.index[0],), condition.shape)
            return "mask", Tag(clean(_positional(seen), 32), "fixed")
    if negated := _negated(wire):
        words, tag = side_input(subject, x.over(negated), path)
        return f"−{words}".removeprefix("−−"), tag
    if isinstance(op, ops.Table):
        return "t", Tag(shortened(relative(subject.graph.origin(wire).label, path)), "fixed")
    name = op.label if op in (ops.Map("cos"), ops.Map("sin")) else "mask" if wire.dtype == "bool" else "p"
    positional = any(isinstance(w.op, ops.Position) for w in walk([wire]))
    return name, Tag("positions" if positional else "constants", "fixed")


def _negated(wire: Wire) -> Array | None:
    values = [value_of(x) for x in wire.operands]
    fits = isinstance(wire.op, ops.Contract) and is_pointwise(wire) and values in ([-1, None], [None, -1])
    return wire.operands[values.index(None)] if fits else None


def _positional(x: Array) -> str:
    """An index expression, with i, j, ... for the axes that it uses."""
    used = sorted((s for s in symbols_of(x.index[0]) if s.kind == "axis"), key=lambda s: numbers(s.ix))
    names = {s: symbol(letter, "local", s.lows, s.highs).ix for s, letter in zip(used, "ijlopq", strict=False)}
    value = substitute(x.index[0], names)
    words = inequality(value) if x.dtype == "bool" else str(value)
    return words.replace(" * ", "·").replace(" + ", "+").replace(" - ", "−")


class Formula:
    """The last of some pointwise wires, in terms of what they read from outside."""

    def __init__(self, subject: Subject, wires: Sequence[Wire], key: Callable[[Array], object], path: str) -> None:
        self.subject, self.wires, self.path = subject, set(wires), path
        self.sources: dict[object, list[Array]] = {}
        """The reads of each operand."""
        self.tags: list[Tag] = []
        self.key = key
        self.weights = list(dict.fromkeys(w for wire in wires for w in wire.inputs if isinstance(w.op, ops.Weight)))
        for x in (x for wire in wires for x in wire.operands):
            if x.wire not in self.wires and not subject.is_side(x.wire):
                self.sources.setdefault(key(x), []).append(x)
        self.text = self._edge(wires[-1]).words if len(self.sources) <= len(MARKS) else wires[-1].op.label

    def _array(self, x: Array) -> Text:
        # A number that is made from symbolic sizes is spelled out.
        scalar = x.wire in self.subject.fixed and is_pointwise(x.wire) and not x.wire.shape and x.wire.depth <= 3
        if scalar and isinstance(x.wire.op, ops.Cast):
            return self._array(x.wire.operands[0])
        if x.wire in self.wires or scalar:
            return self._edge(x.wire)
        if isinstance(x.wire.op, ops.Position) and x.dtype != "bool" and not numbers(x.index[0]):
            words = clean(_positional(x), 24)
            return Text(words, ATOM if words.isidentifier() else SUM)
        if self.subject.is_side(x.wire):
            words, tag = side_input(self.subject, x, self.path)
            if tag and x.wire in self.weights and self.weights[1:]:
                words += str(self.weights.index(x.wire) + 1).translate(SUBSCRIPTS)
                tag = Tag(f"{words}: {tag.text}")
            self.tags += [tag] if tag and tag not in self.tags else []
            return Text(words, PRODUCT if "/" in words or words.startswith("−") else ATOM)
        # Different parts of one operand are numbered in the order in which they lie, as are those of repeated layers.
        reads = self.sources[self.key(x)]
        several = len({r.wire for r in reads}) > 1
        parts = sorted(dict.fromkeys((r.wire, r.index) for r in reads if several or _is_part(r)), key=_start)
        numbered = len({(r.wire, r.index) for r in reads}) > 1 and (x.wire, x.index) in parts
        subscript = str(parts.index((x.wire, x.index)) + 1).translate(SUBSCRIPTS) if numbered else ""
        return Text(MARKS[list(self.sources).index(self.key(x))] + subscript)

    def _edge(self, wire: Wire) -> Text:
        is_product = isinstance(wire.op, ops.Contract)
        constants_first = sorted(wire.operands, key=lambda x: is_product and value_of(x) is None)
        operands = [self._array(x) for x in constants_first]
        if is_unseen(self.subject, wire):
            return operands[0]
        if wire.op == ops.Map("where") and operands[0].words == "mask" and operands[2].words in ("−∞", "lowest"):
            return Text(f"mask({operands[1].words})")
        return BRIEF.applied(wire, operands)


def _is_part(x: Array) -> bool:
    return product(n for k, n in enumerate(x.shape) if x.uses(k)) != product(x.wire.shape)


def _start(read: tuple[Wire, Shape]) -> list[int]:
    return [dict(terms_of(part)).get((), 0) for part in read[1]]


def is_unseen(subject: Subject, wire: Wire) -> bool:
    """A copy, or a stop-gradient that a rewrite spelled out and the author did not write."""
    return wire.op == ops.Map("copy") or (wire.op == ops.Map("detach") and wire not in subject.graph.origins)


def regions(
    subject: Subject,
    edges: Sequence[Wire],
    readers: Mapping[Wire, Collection[Wire | None]],
    formula: Callable[[Sequence[Wire]], Formula],
) -> dict[Wire, list[Wire]]:
    """The edges, gathered into the groups that are drawn as one operator each, by their last edge."""
    order = {edge: k for k, edge in enumerate(edges)}
    pointwise = {edge for edge in edges if is_pointwise(edge)}
    biased = {e: w for e in edges if (w := _biased(subject, e)) and w in order and len(readers[w]) == 1}
    # A sign or a reciprocal is written into each formula that reads it.
    spread = {
        edge
        for edge in pointwise
        if edge.op == ops.Map("recip") or _negated(edge)
        if len(readers.get(edge, ())) > 1 and pointwise.issuperset(readers[edge]) and edge not in subject.marked
    }
    spread -= {edge for edge in spread if not spread.isdisjoint(edge.inputs)}

    def completed(members: Collection[Wire]) -> list[Wire]:
        return sorted({*members, *(w for m in members for w in m.inputs if w in spread)}, key=order.__getitem__)

    def candidates(members: Collection[Wire], root: Wire) -> list[Wire]:
        found = {w for m in members for w in m.inputs if w in pointwise and w not in members and w not in spread}
        alike = (w for w in found if (w in subject.marked) == (root in subject.marked) and w not in biased)
        return sorted((w for w in alike if all(r in members for r in readers[w])), key=lambda w: -order[w])

    def fits(members: Collection[Wire]) -> bool:
        found = formula(completed(members))
        return len(found.text) <= _ROOM.get(max(1, len(found.sources)), 0) and len(found.tags) <= 2

    groups: dict[Wire, list[Wire]] = {}
    taken = set(spread)
    for root in reversed(edges):
        if root in taken:
            continue
        members = {root}
        if root in biased:
            members.add(biased[root])
        elif root in pointwise and root.op != ops.Map("copy"):
            while len(members) < 12 and (more := candidates(members, root)):
                members.update(more)
            if not fits(members):
                members = {root}
                while grown := next((w for w in candidates(members, root) if fits({*members, w})), None):
                    members.add(grown)
        taken |= members
        groups[root] = completed(members)
    return groups


def _biased(subject: Subject, wire: Wire) -> Wire | None:
    """The learned map, if a wire only adds a bias to one."""
    others = [w for w in wire.inputs if not (isinstance(w.op, ops.Weight) and w.op.name.endswith("bias"))]
    if wire.op != ops.Map("add") or len(wire.operands) != 2 or len(others) != 1:
        return None
    (found,) = others
    learned = found.op.label in ("contract", "convolution", "transposed_convolution") and not is_pointwise(found)
    learned = learned and sum(isinstance(w.op, ops.Weight) for w in found.inputs) == len(found.inputs) - 1 == 1
    return found if learned and (found in subject.marked) == (wire in subject.marked) else None
