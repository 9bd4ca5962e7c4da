"""How each node looks. A shape's origin is at its left edge, and its heights are those of value lines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias
from xml.etree.ElementTree import Element

from hypergraph.drawing import svg
from hypergraph.drawing.nodes import Bundle, Node, Strand, Tag

PITCH = 11
"""From one strand to the next."""
LIFT = 15
"""From a value line to the strand above it."""
APART = 20
"""Between two bundles."""
_HALF = 9
_LINE = 13
_DIE = 15


Lead: TypeAlias = tuple[str, float, float]
"""A line's style, and the heights at which it starts and ends."""


@dataclass
class Shape:
    element: Element
    width: float
    top: float
    bottom: float
    ins: list[float]
    outs: list[float]
    doors: Sequence[Sequence[Lead]] = ()
    """For each operand, if its lines are to be led apart on their way in: their heights above its value line."""


def rise(count: int) -> int:
    """The height of a bundle of so many strands."""
    return LIFT + PITCH * (count - 1) if count else 0


def levels(count: int, y: float) -> list[float]:
    """The heights of the strands over a value line, from the top."""
    return [y - rise(count - k) for k in range(count)]


def bend(drop: float) -> float:
    """The width in which a line can change its height by so much."""
    return min(11 + 0.22 * drop, 64) if drop > 0.05 else 0


def level(bundle: Bundle) -> list[Lead]:
    lifts = zip(bundle.strands, levels(len(bundle.strands), 0), strict=True)
    return [*((f"a{strand.colour}", lift, lift) for strand, lift in lifts), (bundle.style, 0, 0)]


def bundle_line(parent: Element, bundle: Bundle, *points: tuple[float, float]) -> None:
    for style, lift, _ in level(bundle):
        svg.line(parent, style, *((x, y + lift) for x, y in points))


def shape_of(node: Node, arriving: Sequence[float] = ()) -> Shape:
    """The operands are spaced as the heights in `arriving` are, within reason."""
    return _Drawing(node, arriving).finished()


def _stacked(bundles: Sequence[Bundle], wanted: Sequence[float] = ()) -> list[float]:
    heights: list[float] = [0] if bundles else []
    for k, bundle in enumerate(bundles[1:]):
        least = APART + rise(len(bundle.strands))
        step = wanted[k + 1] - wanted[k] if wanted else least
        heights.append(heights[-1] + (step if least - 7 <= step <= least + 45 else least))
    return heights


def _lines(node: Node) -> list[str]:
    """The label, with x, y, z for the operands from the top, on two lines if it is long."""
    words, letters = node.label, "xyz" if len(node.ins) <= 3 else [f"x{k + 1}" for k in range(len(node.ins))]
    marks = {port.mark: letter for port, letter in zip(node.ins, letters, strict=False) if port.mark}
    if not marks:
        return [words]
    mark = f"[{''.join(marks)}]"
    if re.fullmatch(f"{mark}( \\+ {mark})+|{mark}(·{mark})+", words):
        return ["+" if "+" in words else "×"]
    if whole := re.fullmatch(f"(\\w+)\\({mark}\\)|(max|min)\\({mark}, {mark}\\)", words):
        return [whole[1] or whole[2]]
    for sign, run in ((" + ", rf"(?<![^(]){mark}( \+ {mark})+(?![^)])"), ("·", rf"{mark}(·{mark})+(?![₀-₉²³])")):
        words = re.sub(run, lambda m: sign.join(sorted(m[0].split(sign), key=marks.__getitem__)), words)  # noqa: B023
    words = svg.clean(words.translate(str.maketrans(marks)), 80)
    breaks = [m.end() for m in re.finditer(r", | (?=[+−] )", words)]
    if len(words) <= 26 or not breaks:
        return [words]
    at = min(breaks, key=lambda k: abs(k - len(words) / 2) + 4 * words.count("(", 0, k) - 4 * words.count(")", 0, k))
    return [words[:at].rstrip(), words[at:]]


class _Drawing:
    """A node from left to right: notes on its operands, their way to the operator, the operator, and labels."""

    def __init__(self, node: Node, wanted: Sequence[float]) -> None:
        self.node, self.g = node, Element("g")
        self.doors: list[list[Lead]] = []
        svg.tip(self.g, node.tip)
        self.ins, self.outs = _stacked([port.bundle for port in node.ins], wanted), _stacked(node.outs)
        self.x = 0.0
        heights = [rise(len(port.bundle.strands)) for port in node.ins]
        self.top, self.bottom = -max(heights[:1], default=0) - 5.0, max(self.ins, default=0) + 8.0
        self.arriving = [
            (strand, route._replace(note=None) if route.targets and node.kind != "cup" and not route.note else route, y)
            for port, at in zip(node.ins, self.ins, strict=True)
            for strand, route, y in zip(port.bundle.strands, port.routes, levels(len(port.routes), at), strict=True)
        ]

    def finished(self) -> Shape:
        node = self.node
        if node.kind == "plain" and not node.ins:
            self._name(0)
        self._notes()
        if node.kind == "cup":
            self._cups()
        elif node.kind == "plain":
            self._plain()
        else:
            self._box()
        self._labels()
        if node.kind == "plain" and node.ins:
            self._name(self.outs[0])
        for bundle, y in zip(node.outs, self.outs, strict=True):
            self.top, self.bottom = min(self.top, y - rise(len(bundle.strands)) - 5), max(self.bottom, y + 5)
        return Shape(self.g, self.x, self.top, self.bottom, self.ins, self.outs, self.doors)

    def _name(self, y: float) -> None:
        if self.node.label:
            svg.text(self.g, self.x + 5 if self.node.ins else self.x, y, self.node.label)
            self.x += svg.width_of(self.node.label) + 5
            self.top, self.bottom = min(self.top, y - 8), max(self.bottom, y + 8)

    def _notes(self) -> None:
        """A diamond on each strand that is reindexed, and the slice that it takes."""
        notes = [route.note for _, route, _ in self.arriving if route.note is not None]
        if not notes:
            return
        width = 10 + max(svg.width_of(words, "small") + 3 if words else 0 for words in notes)
        for strand, route, y in self.arriving:
            if route.note is None:
                svg.line(self.g, f"a{strand.colour}", (0, y), (width, y))
                continue
            svg.add(self.g, "path", f"f{strand.colour}", d=f"M0 {svg.number(y)}l4 -4l4 4l-4 4z")
            svg.text(self.g, 9, y, route.note, "small", f"f{strand.colour}")
            start = 11 + svg.width_of(route.note, "small") if route.note else 8
            if route.passes or route.targets:
                svg.line(self.g, f"a{strand.colour}", (start, y), (width, y))
        for port, y in zip(self.node.ins, self.ins, strict=True):
            svg.line(self.g, port.bundle.style, (0, y), (width, y))
        self.x = width

    def _join(self, links: Sequence[Lead], least: float = 0) -> None:
        width = max([least, *(bend(abs(a - b)) for _, a, b in links)])
        for style, a, b in links:
            svg.line(self.g, style, (self.x, a), (self.x + width, b))
        self.x += width

    def _leaving(self) -> dict[int, tuple[Strand, float]]:
        strands = self.node.outs[0].strands
        return {s.number: (s, y) for s, y in zip(strands, levels(len(strands), self.outs[0]), strict=True)}

    def _start_the_rest(self) -> None:
        """A dot starts each axis that no operand brings."""
        brought = {n for _, route, _ in self.arriving for n in route.passes}
        for number, (strand, y) in self._leaving().items():
            if number not in brought:
                svg.add(self.g, "circle", f"f{strand.colour}", cx=self.x, cy=y, r=2.2)

    def _plain(self) -> None:
        if self.node.ins:
            leaving = self._leaving()
            links = [(f"a{s.colour}", y, leaving[n][1]) for s, r, y in self.arriving for n in r.passes if n in leaving]
            self._join([*links, (self.node.ins[0].bundle.style, 0, 0)], least=6)
            self._start_the_rest()

    def _cups(self) -> None:
        node, g, x = self.node, self.g, self.x
        middle = self.ins[-1] / 2
        self.outs = [round(middle)]
        cups: dict[int, list[tuple[Strand, float]]] = {}
        for strand, route, y in self.arriving:
            for target in route.targets:
                cups.setdefault(target, []).append((strand, y))
        reach = 0.0
        for k, ends in enumerate(cups.values()):
            colour, low, high = ends[0][0].colour, min(y for _, y in ends), max(y for _, y in ends)
            depth = min(10 + (high - low) / 8, 20) + 4 * k
            reach = max(reach, depth)
            arc = f"M{svg.number(x)} {svg.number(low)}a{svg.number(depth)} {svg.number((high - low) / 2)} 0 0 1 0 "
            svg.add(g, "path", f"a{colour}", d=arc + svg.number(high - low), stroke_width=2)
            for _, y in ends if len(ends) != 2 else ():
                inner = depth * (1 - (2 * (y - low) / (high - low) - 1) ** 2) ** 0.5 if high > low else 0
                svg.line(g, f"a{colour}", (x, y), (x + inner, y))
                svg.add(g, "circle", f"f{colour}", cx=x + inner, cy=y, r=2.2)
        leaving = self._leaving()
        links = [(f"a{s.colour}", y, leaving[n][1]) for s, r, y in self.arriving for n in r.passes if n in leaving]
        links += [(port.bundle.style, y, self.outs[0]) for port, y in zip(node.ins, self.ins, strict=True)]
        self._join(links, least=max(2 * reach + 14, self._tags_width()))
        self._start_the_rest()
        if node.share:
            svg.add(g, "circle", "heat", cx=self.x, cy=self.outs[0], r=9, fill_opacity=f"{0.7 * node.share**0.5:.2f}")
        svg.add(g, "circle", "marked" if node.marked else "dot", cx=self.x, cy=self.outs[0], r=6 if node.marked else 3)
        if node.tags:
            self._tags(self.x, self.outs[0], self.bottom)
            after = self._tags_width() / 2
            bundle_line(g, node.outs[0], (self.x, self.outs[0]), (self.x + after, self.outs[0]))
            self.x += after

    def _tags_width(self) -> float:
        return max((svg.width_of(tag.text, "small") + 10 for tag in self._shown_tags()), default=0)

    def _shown_tags(self) -> list[Tag]:
        tags = self.node.tags
        return tags if len(tags) <= 4 else [*tags[:3], tags[3]._replace(text=f"and {len(tags) - 3} more")]

    def _tags(self, x: float, y: float, below: float) -> None:
        """Side inputs hang under their operator."""
        for tag in self._shown_tags():
            top, width = below + 6, svg.width_of(tag.text, "small") + 8
            svg.add(self.g, "path", "stem", d=f"M{svg.number(x)} {svg.number(y)}V{svg.number(top)}")
            svg.add(self.g, "rect", tag.style, x=x - width / 2, y=top, width=width, height=14, rx=7)
            svg.centred(self.g, x, top + 7, tag.text, "small")
            y, below = top + 14, top + 10
            self.bottom = max(self.bottom, y + 2)

    def _box(self) -> None:
        """Batch axes pass above the box. Target axes enter it, and the result's own axes leave it."""
        node, g, lines = self.node, self.g, _lines(self.node)
        round_ = lines in (["+"], ["×"]) and not any(route.targets for _, route, _ in self.arriving)
        brought = {n for _, route, _ in self.arriving if not route.targets for n in route.passes}
        leaving = self._leaving() if node.outs else {}
        passing = [n for n in leaving if n in brought and len(node.outs) == 1]
        born = [[s for s in bundle.strands if s.number not in passing] for bundle in node.outs]
        entering = [
            [(s, y) for s, r, y in zip(p.bundle.strands, p.routes, levels(len(p.routes), at), strict=True)
             if r.targets or (r.passes and not set(r.passes) & set(passing))]
            for p, at in zip(node.ins, self.ins, strict=True)
        ]  # fmt: skip
        inside = max(len(entering[0]) if entering else 0, len(born[0]) if born else 0)
        lanes = dict(zip(passing, levels(len(passing) + inside, 0), strict=False))
        doors: list[float] = []
        leads: list[list[Lead]] = []
        for port, at, strands in zip(node.ins, self.ins, entering, strict=True):
            doors.append(doors[-1] + (0 if round_ else 8 + rise(len(strands))) if doors else 0)
            each = zip(port.bundle.strands, port.routes, levels(len(port.routes), at), strict=True)
            own = [(f"a{s.colour}", y, lanes[n]) for s, r, y in each if not r.targets for n in r.passes if n in lanes]
            own += [
                (f"a{s.colour}", y, to) for (s, y), to in zip(strands, levels(len(strands), doors[-1]), strict=True)
            ]
            leads.append([*own, (port.bundle.style, at, doors[-1])])
        if self.x:
            self._join([lead for own in leads for lead in own])
        else:
            pairs = zip(leads, self.ins, doors, strict=True)
            self.doors = [[(style, a - at, b - door) for style, a, b in own] for own, at, door in pairs]
            self.ins, self.top, self.bottom = doors, 0, 0

        text_height = _LINE * len(lines) + (11 if node.detail else 0)
        top = -rise(inside) - 6 if inside else -_HALF
        bottom = max(_HALF, max([*doors, *self.outs, 0]) + 6, top + text_height + 5)
        words = max(*map(svg.width_of, lines), svg.width_of(node.detail, "small"))
        width = 2 * _HALF if round_ else max(words + (16 if node.kind in ("module", "carry") else 10), 20)
        die, stack = _DIE if node.random else 0, 4 if node.repeats else 0
        width += die
        whole = max(width + stack, self._tags_width())
        left, end = self.x + (whole - width) / 2, self.x + whole
        for number, y in lanes.items():
            svg.line(g, f"a{leaving[number][0].colour}", (self.x, y), (end, y))
        for port, door, strands in zip(node.ins, doors, entering, strict=True):
            bundle_line(g, Bundle(tuple(s for s, _ in strands), port.bundle.style), (self.x, door), (left, door))
        for bundle, y, strands_ in zip(node.outs, self.outs, born, strict=True):
            bundle_line(g, Bundle(tuple(strands_), bundle.style), (left + width, y), (end, y))
        style: str = "box" if node.kind == "operator" else node.kind
        style = "marked" if node.marked else f"{style} random" if node.random else style
        corner = _HALF if round_ or node.kind == "carry" else 3
        for shift in (4, 2, 0) if node.repeats else (0,):
            svg.add(g, "rect", style, x=left + shift, y=top + shift, width=width, height=bottom - top, rx=corner)
        if node.share:
            shade = f"{0.7 * node.share**0.5:.2f}"
            svg.add(g, "rect", "heat", x=left, y=top, width=width, height=bottom - top, rx=corner, fill_opacity=shade)
        middle, y = left + (width + die) / 2, (top + bottom - text_height + _LINE) / 2
        for k, words_ in enumerate(lines):
            svg.centred(g, middle, y + _LINE * k, words_)
        svg.centred(g, middle, y + _LINE * len(lines) - 1, node.detail, "small", "faint")
        if node.random:
            _die(g, left + 4, (top + bottom) / 2 - 6)
        self.top = min(self.top, top - 2, min(lanes.values(), default=0) - 5)
        self.bottom = max(self.bottom, bottom + 2 + stack)
        self._tags(left + width / 2, bottom + stack, bottom + stack)

        self.x = end
        links = [(f"a{leaving[n][0].colour}", y, leaving[n][1]) for n, y in lanes.items()]
        for k, (bundle, y) in enumerate(zip(node.outs, self.outs, strict=True)):
            for strand, at in zip(born[k], levels(len(born[k]), y), strict=True):
                links.append((f"a{strand.colour}", at, at if k else leaving[strand.number][1]))
            links.append((bundle.style, y, y))
        self._join(links)

    def _labels(self) -> None:
        """An axis is named where it first appears or changes, and the others beside it if they fit."""
        node = self.node
        known = {(n, s.label) for s, r, _ in self.arriving if not r.targets for n in r.passes}
        again = {s.label for s, r, _ in self.arriving if r.targets}
        new = [
            s for bundle in node.outs for s in bundle.strands
            if node.labels == "all" or ((s.number, s.label) not in known and s.label not in again)
        ]  # fmt: skip
        if not new or node.labels == "none":
            return
        room = max(svg.width_of(s.label, "small") for s in new)
        start, end = self.x, self.x + room + 10
        for bundle, at in zip(node.outs, self.outs, strict=True):
            svg.line(self.g, bundle.style, (start + 6 if node.kind == "cup" and node.marked else start, at), (end, at))
            for strand, y in zip(bundle.strands, levels(len(bundle.strands), at), strict=True):
                width, style = svg.width_of(strand.label, "small"), f"a{strand.colour}"
                if width > room:
                    svg.line(self.g, style, (start, y), (end, y))
                    continue
                left = (start + end - width) / 2
                svg.line(self.g, style, (start, y), (left - 2, y))
                svg.text(self.g, left, y, strand.label, "small", f"f{strand.colour}")
                svg.line(self.g, style, (left + width + 2, y), (end, y))
        self.x = end


def _die(parent: Element, x: float, y: float) -> None:
    svg.add(parent, "rect", "random", x=x, y=y, width=12, height=12, rx=2.5)
    for k in (3.2, 6, 8.8):
        svg.add(parent, "circle", "pip", cx=x + k, cy=y + k, r=1.1)
