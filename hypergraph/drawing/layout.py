"""From nodes to a picture: rows of a limited width, straight lines where possible, and frames around loops."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from hypergraph.drawing import svg
from hypergraph.drawing.nodes import Bundle, Node, Port, through
from hypergraph.drawing.ordering import Link, arrangements, columns_of, crossings
from hypergraph.drawing.shapes import Shape, bend, bundle_line, level, rise, shape_of
from hypergraph.drawing.spacing import Constraint, positions

_GAP = 10
"""The least distance between columns."""
_BETWEEN = 7
"""And between the nodes of a column."""
_FOR_CROSSING = 30
"""The further room between columns in which lines cross."""
_MOST_MEASURED = 120
"""A diagram of more nodes is broken into rows by estimated widths."""


class _Spaced(NamedTuple):
    columns: list[list[Node]]
    links: list[list[Link]]
    ports: dict[Node, list[Port]]
    shapes: dict[Node, Shape]
    heights: dict[Node, int]
    drops: float


class _Row(NamedTuple):
    shape: Shape
    firsts: list[Node]
    """From the top."""
    lasts: list[Node]
    widths: list[float]
    """Of each column, with the gap before it."""


class Layout:
    def __init__(self) -> None:
        self.frames: dict[Node, Shape] = {}
        self.joints = itertools.count(1)

    def rows(self, nodes: Sequence[Node], width: float) -> Iterator[Shape]:
        """A diagram that is too wide goes on in further rows. Numbers join the lines that are cut."""
        whole = self._placed(nodes) if len(nodes) <= _MOST_MEASURED else None
        if whole and whole.shape.width <= width:
            return iter([whole.shape])
        columns = columns_of(nodes)
        widths = whole.widths if whole else [max(self._shape(n).width for n in column) + 3 * _GAP for column in columns]
        broken = _broken(columns, widths, width)
        row_of = {node: k for k, row in enumerate(broken) for column in row for node in column}
        rows: list[list[Node]] = [[] for _ in range(max(row_of.values(), default=-1) + 1)]
        for node in nodes:
            # An input starts in the row that first reads it.
            if node.end == "first":
                readers = (row_of[n] for n in nodes if any(port.bundle is node.outs[0] for port in n.ins))
                row_of[node] = min(readers, default=0) if len(rows) > 1 else 0
            rows[row_of[node]].append(node)
        made = {bundle: row_of[node] for node in nodes for bundle in node.outs}
        names: dict[Bundle, str] = {}
        for k, row in enumerate(rows):
            for bundle in dict.fromkeys(port.bundle for node in row for port in node.ins if made[port.bundle] < k):
                if bundle not in names:
                    names[bundle] = f"({next(self.joints)})"
                    rows[made[bundle]].append(
                        Node("plain", names[bundle], [through(bundle)], [_copy(bundle)], end="last")
                    )
                row.insert(0, Node("plain", names[bundle], outs=[bundle], end="first"))
        return (self._placed(row).shape for row in rows if row)

    def _shape(self, node: Node) -> Shape:
        if node.passing:
            return Shape(Element("g"), 0, -rise(len(node.outs[0].strands)) - 4, 4, [0], [0])
        if node.kind != "frame":
            return shape_of(node)
        if node not in self.frames:
            self.frames[node] = self._frame(node)
        return self.frames[node]

    def _frame(self, node: Node) -> Shape:
        body, firsts, lasts, _ = self._placed(node.inner)
        node.ins, node.outs = [n.ins[0] for n in firsts], [n.outs[0] for n in lasts]
        g = Element("g")
        svg.tip(g, node.tip)
        width = max(body.width + 8, svg.width_of(node.label) + 16, svg.width_of(node.detail, "small") + 16)
        top, bottom = body.top - 38, body.bottom + 7
        svg.add(g, "rect", "frame", x=0, y=top, width=width, height=bottom - top, rx=8)
        if node.marked:
            svg.add(g, "rect", "marked", x=0, y=top, width=width, height=bottom - top, rx=8, fill_opacity="0")
        svg.text(g, 8, top + 13, node.label, "name", "loop")
        svg.text(g, 8, top + 27, node.detail, "small", "faint")
        for port, y in zip(node.ins, body.ins, strict=True):
            bundle_line(g, port.bundle, (0, y), (4, y))
        for bundle, y in zip(node.outs, body.outs, strict=True):
            bundle_line(g, bundle, (body.width + 4, y), (width, y))
        svg.place(g, body.element, 4, 0)
        return Shape(g, width, top - 2, bottom + 2, body.ins, body.outs)

    def _placed(self, nodes: Sequence[Node]) -> _Row:
        """Of the orders with few crossings, the one whose lines rise and fall least."""
        for node in nodes:
            if node.kind == "frame":
                self._shape(node)  # That settles the order of its operands.
        tried = (self._spaced(*arrangement) for arrangement in arrangements(nodes))
        best = min(tried, key=lambda spaced: spaced.drops)
        for node, ports in best.ports.items():
            node.ins = ports
        return _drawn(best)

    def _spaced(self, columns: list[list[Node]], links: list[list[Link]]) -> _Spaced:
        every = sorted((link for group in links for link in group), key=lambda link: link.operand)
        ports: dict[Node, list[Port]] = {}
        for a, i, b, _ in every:
            taken = ports.setdefault(b, [])
            taken.append(next(p for p in b.ins if p.bundle is a.outs[i] and not any(p is q for q in taken)))
        for node, ordered in ports.items():
            node.ins = ordered
        shapes = {node: self._shape(node) for column in columns for node in column}
        y = _heights(columns, every, shapes)
        # A node that takes its operands apart from each other moves them to where their lines arrive.
        apart = [link for link in every if link.target.kind != "frame" and not shapes[link.target].doors]
        for _ in range(2 if any(link.operand for link in apart) else 0):
            arrivals: dict[Node, list[float]] = {}
            for a, i, b, _ in apart:
                arrivals.setdefault(b, []).append(y[a] + shapes[a].outs[i])
            shapes |= {node: shape_of(node, heights) for node, heights in arrivals.items() if len(heights) > 1}
            y = _heights(columns, every, shapes)
        drops = (abs(y[a] + shapes[a].outs[i] - y[b] - shapes[b].ins[j]) for a, i, b, j in every)
        return _Spaced(columns, links, ports, shapes, y, sum(drop**1.3 for drop in drops))


def _drawn(spaced: _Spaced) -> _Row:
    columns, links, _, shapes, y, _ = spaced
    g, lines = Element("g"), Element("g")
    g.append(lines)
    left: dict[Node, float] = {}
    x, widths = 0.0, []
    for column, group in zip(columns, links, strict=True):
        ends = [(y[a] + shapes[a].outs[i], y[b] + shapes[b].ins[j]) for a, i, b, j in group]
        doors = [shapes[b].doors[j] if shapes[b].doors else level(b.ins[j].bundle) for _, _, b, j in group]
        drops = (start + p - end - q for (start, end), own in zip(ends, doors, strict=True) for _, p, q in own)
        gap = max([_GAP if left else 0, *(bend(abs(drop)) for drop in drops)])
        gap += _FOR_CROSSING if crossings(ends) else 0
        width = max(shapes[node].width for node in column)
        for node in column:
            alone = not node.ins and node.kind != "frame" and not node.end
            left[node] = x + gap + (width - shapes[node].width if alone else 0)
            if not node.passing:
                svg.place(g, shapes[node].element, left[node], y[node])
        for (a, i), start in {link[:2]: start for link, (start, _) in zip(group, ends, strict=True)}.items():
            bundle_line(lines, a.outs[i], (left[a] + shapes[a].width, start), (x, start))
        for (start, end), own in zip(ends, doors, strict=True):
            for style, p, q in own:
                svg.line(lines, style, (x, start + p), (x + gap, end + q))
        x += gap + width
        widths.append(gap + width)
    firsts, lasts = ([n for column in columns for n in column if n.end == end] for end in ("first", "last"))
    for node in (node for node in lasts if not node.label and not node.tip):
        at = y[node] + shapes[node].outs[0]
        bundle_line(lines, node.outs[0], (left[node] + shapes[node].width, at), (x, at))
    top = min((y[node] + shape.top for node, shape in shapes.items()), default=0)
    bottom = max((y[node] + shape.bottom for node, shape in shapes.items()), default=0)
    ins = [y[node] + at for node in firsts for at in shapes[node].ins]
    outs = [y[node] + shapes[node].outs[0] for node in lasts]
    return _Row(Shape(g, x, top, bottom, ins, outs), firsts, lasts, widths)


def _broken(columns: list[list[Node]], widths: Sequence[float], width: float) -> list[list[list[Node]]]:
    """Rows of about one width, cut where few bundles cross."""
    if sum(widths) <= width or len(columns) < 4:
        return [columns]
    last = {port.bundle: k for k, column in enumerate(columns) for node in column for port in node.ins}
    crossing = [0] * (len(columns) + 1)
    for k, column in enumerate(columns):
        for bundle in (b for node in column if node.end != "first" or k for b in node.outs):
            for cut in range(k + 1, last.get(bundle, k) + 1):
                crossing[cut] += 1
    best: list[tuple[float, int]] = [(0, 0)] + [(math.inf, 0)] * len(columns)
    for end in (*range(2, len(columns) - 1), len(columns)):
        used = 45.0 if end < len(columns) else 0.0
        for start in reversed(range(end)):
            used += widths[start]
            share = (used + 115 if start else used) / width
            cost = 4 + 3 * (1 - share) ** 2 + 200 * max(0, share - 1) + 0.4 * crossing[end]
            best[end] = min(best[end], (best[start][0] + cost, start))
            if share > 1 and best[end][0] < math.inf:
                break
    cuts = [len(columns)]
    while cuts[-1]:
        cuts.append(best[cuts[-1]][1])
    return [columns[a:b] for a, b in itertools.pairwise(reversed(cuts))]


def _copy(bundle: Bundle) -> Bundle:
    return Bundle(bundle.strands, bundle.style)


def _heights(columns: Sequence[Sequence[Node]], links: Sequence[Link], shapes: dict[Node, Shape]) -> dict[Node, int]:
    """The heights at which the lines rise and fall least in all."""
    constraints, forks = [], Counter(link[:2] for link in links)
    for upper, lower in (pair for column in columns for pair in itertools.pairwise(column)):
        room = math.ceil(shapes[upper].bottom + _BETWEEN - shapes[lower].top)
        constraints += [Constraint(lower, upper, -room), Constraint(upper, lower, room, 1)]
    for a, i, b, j in links:
        # A bend costs least where lines meet or part, as they bend there anyway.
        price = (4 if len(b.ins) > 1 else 10 if forks[a, i] > 1 else 40) + (3 if a.passing or b.passing else 0)
        drop = round(shapes[a].outs[i] - shapes[b].ins[j])
        constraints += [Constraint(a, b, drop, price), Constraint(b, a, -drop, price)]
    found = positions(constraints)
    return {node: found.get(node, 0) for column in columns for node in column}
