"""Pointwise edges gathered into short formulas, and the words for side inputs."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.drawing.axes import numbers
from hypergraph.drawing.modules import relative, shortened
from hypergraph.drawing.nodes import Tag
from hypergraph.drawing.subject import SUBSCRIPTS, Subject, is_pointwise
from hypergraph.drawing.svg import clean
from hypergraph.dtypes import BITS, LOWEST
from hypergraph.exact import Exact, Irrational
from hypergraph.index import Shape, from_terms, product, substitute, symbol, symbols_of, terms_of
from hypergraph.wire import Array, Wire, walk

MARKS = "".join(map(chr, range(0xE000, 0xE040)))
"""In a formula these stand for the operands, which get their letters once the layout has ordered them."""

_SUM, _PRODUCT, _ATOM = range(3)
_INFIX = {"lt": "<", "le": "≤", "eq": "=", "and": "and", "or": "or", "floordiv": "//", "mod": "%"}
_NAMES = {"maximum": "max", "minimum": "min", "clamp_min": "max", "clamp_max": "min", "concat": "cat"}
_ROOM = {1: 44, 2: 26, 3: 11}
"""The longest formula of so many operands."""


def number(value: Exact) -> str:
    if isinstance(value, Irrational) and value.root == 2 and not value.pi and not value.ln2:
        top, bottom = abs(value.ratio).as_integer_ratio()
        if 1 in (top, bottom):
            return "−" * (value.ratio < 0) + (f"√{top}" if bottom == 1 else f"1/√{bottom}")
    if isinstance(value, Fraction):
        if value in LOWEST.values():
            return "lowest"
        value = value if abs(value) < 1e300 else math.inf if value > 0 else -math.inf
    if isinstance(value, Fraction) and len(str(value)) <= 7:
        decimal = Fraction(f"{float(value):.4g}") == value
        if value.denominator == 1 or not decimal or (abs(value.numerator) == 1 and value.denominator % 10):
            return str(value).replace("-", "−")
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{float(value):.4g}").replace("inf", "∞").replace("-", "−")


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
    sides = [from_terms((m, abs(c)) for m, c in terms_of(value) if (c > 0) == sign) for sign in (True, False)]
    words = f"{sides[0]} ≥ {sides[1]}" if x.dtype == "bool" else str(value)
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
        self.text = self._edge(wires[-1])[0] if len(self.sources) <= len(MARKS) else wires[-1].op.label

    def _array(self, x: Array) -> tuple[str, int]:
        # A number that is made from symbolic sizes is spelled out.
        scalar = x.wire in self.subject.fixed and is_pointwise(x.wire) and not x.wire.shape and x.wire.depth <= 3
        if scalar and isinstance(x.wire.op, ops.Cast):
            return self._array(x.wire.operands[0])
        if x.wire in self.wires or scalar:
            return self._edge(x.wire)
        if isinstance(x.wire.op, ops.Position) and x.dtype != "bool" and not numbers(x.index[0]):
            words = clean(_positional(x), 24)
            return words, _ATOM if words.isidentifier() else _SUM
        if self.subject.is_side(x.wire):
            words, tag = side_input(self.subject, x, self.path)
            if tag and x.wire in self.weights and self.weights[1:]:
                words += str(self.weights.index(x.wire) + 1).translate(SUBSCRIPTS)
                tag = Tag(f"{words}: {tag.text}")
            self.tags += [tag] if tag and tag not in self.tags else []
            return words, _PRODUCT if "/" in words or words.startswith("−") else _ATOM
        # Different parts of one operand are numbered in the order in which they lie, as are those of repeated layers.
        reads = self.sources[self.key(x)]
        several = len({r.wire for r in reads}) > 1
        parts = sorted(dict.fromkeys((r.wire, r.index) for r in reads if several or _is_part(r)), key=_start)
        numbered = len({(r.wire, r.index) for r in reads}) > 1 and (x.wire, x.index) in parts
        subscript = str(parts.index((x.wire, x.index)) + 1).translate(SUBSCRIPTS) if numbered else ""
        return MARKS[list(self.sources).index(self.key(x))] + subscript, _ATOM

    def _edge(self, wire: Wire) -> tuple[str, int]:
        op = wire.op
        if isinstance(op, ops.Contract):
            return self._product(wire)
        parts = [self._array(x) for x in wire.operands]
        if is_unseen(self.subject, wire):
            return parts[0]
        if op == ops.Map("add"):
            terms = sorted((words for words, _ in parts), key=lambda words: words.startswith("−"))
            return " + ".join(terms).replace(" + −", " − "), _SUM
        if op == ops.Map("recip"):
            return f"1/{_within(parts[0], _ATOM)}", _PRODUCT
        if op == ops.Map("where") and parts[0][0] == "mask" and parts[2][0] in ("−∞", "lowest"):
            return f"mask({parts[1][0]})", _ATOM
        if isinstance(op, ops.Map) and op.name in _INFIX:
            return f" {_INFIX[op.name]} ".join(_within(part, _PRODUCT) for part in parts), _SUM
        name = _short(op.dtype) if isinstance(op, ops.Cast) else _NAMES.get(op.label, op.label)
        listed = [words for words, _ in parts]
        return f"{name}({', '.join(listed if len(listed) <= 5 else [*listed[:2], '…', listed[-1]])})", _ATOM

    def _product(self, wire: Wire) -> tuple[str, int]:
        negative, above, below = False, list[str](), list[str]()
        for x in sorted(wire.operands, key=lambda x: value_of(x) is None):
            words = _within(self._array(x), _PRODUCT)
            negative ^= words.startswith("−")
            words = words.removeprefix("−")
            if words.startswith("1/") and not _has(words[2:], "/·"):
                below.append(words[2:])
            elif words != "1":
                above.append(words)
        factors = []
        for turn, words in enumerate(distinct := dict.fromkeys(above), 1):
            count = above.count(words)
            enclosed = _has(words, "/·²³") if count > 1 else _has(words, "/") and turn < len(distinct)
            words = f"({words})" if enclosed else words
            factors += [words + "²³"[count - 2]] if count in (2, 3) else [words] * count
        return "−" * negative + ("·".join(factors) or "1") + "".join(f"/{words}" for words in below), _PRODUCT


def _has(words: str, signs: str) -> bool:
    """Whether one of the signs stands outside all brackets."""
    depths = itertools.accumulate((c == "(") - (c == ")") for c in words)
    return any(c in signs and not depth for c, depth in zip(words, depths, strict=True))


def _within(part: tuple[str, int], level: int) -> str:
    return part[0] if part[1] >= level else f"({part[0]})"


def _short(dtype: str) -> str:
    return re.sub(r"loat|nt", "", dtype) if dtype in BITS else dtype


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
    learned = found.op.label in ("contract", "convolution") and not is_pointwise(found)
    learned = learned and sum(isinstance(w.op, ops.Weight) for w in found.inputs) == len(found.inputs) - 1 == 1
    return found if learned and (found in subject.marked) == (wire in subject.marked) else None
