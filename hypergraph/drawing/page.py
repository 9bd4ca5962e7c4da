"""A whole drawing: a diagram of the model, and under it one for each kind of module that it folds."""

from __future__ import annotations

import textwrap
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar
from xml.etree.ElementTree import Element

from hypergraph import ops
from hypergraph.drawing import svg
from hypergraph.drawing.axes import Colours
from hypergraph.drawing.layout import Layout
from hypergraph.drawing.modules import Box, Call, Folder
from hypergraph.drawing.nodes import Node, Tag
from hypergraph.drawing.scene import Scene
from hypergraph.drawing.subject import Subject
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph, display
from hypergraph.terms.term import Term
from hypergraph.wire import Wire

T = TypeVar("T")

_MARGIN = 16
_MOST_PANELS = 40


@dataclass(eq=False)
class _Panel:
    title: str
    nodes: list[Node]
    remark: str = ""
    parent: _Panel | None = None
    calls: list[tuple[_Panel, Call]] = field(default_factory=list)
    """Those that it stands for, each with the panel in which it is a box. It shows the first."""


class _Picture(NamedTuple):
    element: Element
    width: float
    height: int


def draw(
    model: Term | Hypergraph | Mapping[str, Term | Hypergraph],
    *,
    depth: int | None = None,
    module: str = "",
    flat: bool = False,
    axes: Mapping[str, int] | None = None,
    marked: Collection[Wire] = (),
    width: int = 1200,
    theme: svg.Theme = "auto",
    shares: Mapping[Wire, float] | None = None,
) -> str:
    """A string diagram, as the text of an SVG file. A mapping gives several models, each under its title.

    Modules are boxes. Those down to `depth` levels are also opened, each kind once, in diagrams of their own; with
    `flat` there are no boxes. `module` draws only the one at that path. `axes` names the unnamed axes of given sizes.
    The `marked` wires are highlighted, and by default only the modules that hold them are then opened. A diagram wider
    than `width` pixels goes on in further rows. `shares` gives wires parts of a whole, by which each box is shaded.
    """
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise RewriteError(f"depth counts the levels of modules to open, so it is 0 or more, not {depth!r}")
    if not isinstance(width, int | float) or not width >= 300:
        raise RewriteError(f"width is a number of pixels, at least 300, not {width!r}")
    if theme not in svg.THEMES:
        raise RewriteError(f"there is no theme called {theme!r}: choose from {', '.join(svg.THEMES)}")
    if not isinstance(axes or {}, Mapping) or not all(isinstance(n, int) for n in (axes or {}).values()):
        raise RewriteError(f"axes maps names to sizes, as in {{'tokens': 512}}, but is {axes!r}")
    colours = Colours()
    panels: list[_Panel] = []
    for title, each in model.items() if isinstance(model, Mapping) else [("", model)]:
        subject = Subject(_graph_of(each), marked, axes or {}, colours)
        own = list(_panels(subject, str(title), module, depth, flat))
        if shares:
            _shade(subject, own, shares)
        panels += own
    return _page(panels, width, theme)


@display.register
def _in_notebook(model: Term | Hypergraph) -> str:
    """What a notebook shows: the drawing, or why there is none."""
    try:
        return draw(model)
    except RewriteError as error:
        body, lines = Element("g"), textwrap.wrap(f"{model!r} cannot be drawn yet: {error}", 100)
        for k, line in enumerate(lines):
            svg.text(body, _MARGIN, _MARGIN + 18 * k, line)
        return svg.document(body, max(map(svg.width_of, lines)) + 2 * _MARGIN, 18 * len(lines) + 14, "auto", lines[0])


def _graph_of(model: object) -> Hypergraph:
    if isinstance(model, Term | Hypergraph):
        return model.graph() if isinstance(model, Term) else model
    raise RewriteError(
        f"a {type(model).__name__} is no term or hypergraph. For a torch model, use rewrite.draw(model, args)."
    )


def _panels(subject: Subject, title: str, module: str, depth: int | None, flat: bool) -> Iterator[_Panel]:
    folder, graph = Folder(subject), subject.graph
    if module:
        if not (edges := folder.under(module)):
            known = [name for name in dict.fromkeys(subject.modules[e] for e in subject.wires if e.operands) if name]
            raise RewriteError(
                f"no operator lies in a module {module!r}. Some that have: {', '.join(known[:8]) or 'none'}"
            )
        call = folder.call(module, edges)
        parts = folder.parts(module, edges, flat, depth is None)
        top = _Panel(title or module, _opened(subject, call, parts))
    else:
        parts = folder.parts("", folder.edges, flat, depth is None)
        outputs = _numbered("out", graph.outputs)
        outputs += [
            (f"new {_input_name(graph, target)}", x) for target, x in graph.updates if x.wire not in subject.written
        ]
        inputs = [(_input_name(graph, wire), wire) for wire in dict.fromkeys(graph.inputs)]
        top = _Panel(title, Scene(subject, "").diagram(inputs, parts, outputs))
    yield top
    pending = deque((box, 1, top) for box in parts if isinstance(box, Box))
    shown: dict[Hashable, tuple[_Panel, list[str]]] = {}
    while pending:
        box, level, parent = pending.popleft()
        if depth is None:
            wanted = not subject.marked or subject.holds_mark(subject.within(box.edges))
        else:
            wanted = level <= depth
        for turn, call in enumerate(box.calls[: box.period]) if wanted and box.calls[0].path else ():
            name = box.name() if box.period == 1 else call.path
            if call.kind in shown:
                panel, others = shown[call.kind]
                others.append(name)
                if len(others) <= 3:
                    panel.remark += ", " if others[1:] else "  and likewise "
                    panel.remark += "…" if others[2:] else svg.clean(name)
            elif len(shown) == _MOST_PANELS:
                yield _Panel("", [], f"Only {_MOST_PANELS} kinds of module are opened. Draw another by its path.")
                return
            else:
                parts = folder.parts(call.path, call.edges, flat, False)
                remark = f"one of {len(box.calls) // box.period}" if len(box.calls) > 1 else ""
                shown[call.kind] = _Panel(name, _opened(subject, call, parts), remark, parent), []
                yield shown[call.kind][0]
                pending += ((inner, level + 1, shown[call.kind][0]) for inner in parts if isinstance(inner, Box))
            shown[call.kind][0].calls += [(parent, each) for each in box.calls[turn :: box.period]]


def _shade(subject: Subject, panels: list[_Panel], shares: Mapping[Wire, float]) -> None:
    """A diagram that stands for several calls shows the sum of their shares."""
    summed = {panels[0]: shares}
    opened = {panel: subject.within(panel.calls[0][1].edges) for panel in panels if panel.calls}
    # A module has more wires than any inside it, so its sums are ready before theirs.
    for panel in sorted(opened, key=lambda panel: -len(opened[panel])):
        summed[panel] = own = defaultdict[Wire, float](float)
        for parent, call in panel.calls:
            for shown, wire in zip(opened[panel], subject.within(call.edges), strict=True):
                own[shown] += summed[parent].get(wire, 0)
    for panel, each in summed.items():
        nodes = list(panel.nodes)
        while nodes:
            node = nodes.pop()
            nodes += node.inner
            node.share = min(1, sum(each.get(wire, 0) for wire in node.wires))
            if node.share >= 0.005:
                node.tags = [Tag(f"{node.share:.0%}", "share"), *node.tags]


def _opened(subject: Subject, call: Call, parts: list[Wire | Box]) -> list[Node]:
    outputs = _numbered("out", [wire.array for wire in call.outputs])
    return Scene(subject, call.path).diagram(_numbered("in", call.inputs), parts, outputs)


def _numbered(name: str, items: Sequence[T]) -> list[tuple[str, T]]:
    return [(f"{name} {k}" if len(items) > 1 else name, item) for k, item in enumerate(items)]


def _input_name(graph: Hypergraph, wire: Wire) -> str:
    if not isinstance(wire.op, ops.Input):
        return wire.op.label if isinstance(wire.op, ops.Weight) else graph.origin(wire).label.partition("(")[0]
    names, k = graph.meta.get("input_names"), int(wire.op.name) if wire.op.name.isdecimal() else -1
    return str(names[k]) if isinstance(names, list) and 0 <= k < len(names) else f"x{wire.op.name}"


def _page(panels: list[_Panel], width: float, theme: svg.Theme) -> str:
    """Each diagram goes on the first shelf from its parent's on that has room for it."""
    layout, room = Layout(), width - 2 * _MARGIN
    shelves: list[list[_Picture]] = []
    shelf_of: dict[_Panel | None, int] = {}
    for panel in panels:
        picture = _picture(panel, layout, room)
        first = max(shelf_of.get(panel.parent, len(shelves) - 1), not panels[0].title)
        for k, shelf in enumerate(shelves[first:], first):
            low = shelf is shelves[-1] or picture.height <= max(p.height for p in shelf) + 50
            if low and sum(p.width + 3 * _MARGIN for p in shelf) + picture.width <= room:
                shelf_of[panel] = k
                shelf.append(picture)
                break
        else:
            shelf_of[panel] = len(shelves)
            shelves.append([picture])
    body, y = Element("g"), float(_MARGIN)
    widest = max([40, *(sum(p.width + 3 * _MARGIN for p in shelf) - 3 * _MARGIN for shelf in shelves)])
    for shelf in shelves:
        if shelf is not shelves[0]:
            svg.line(body, "rule", (_MARGIN, y + 2.5), (_MARGIN + widest, y + 2.5))
            y += 14
        x = float(_MARGIN)
        for picture in shelf:
            svg.place(body, picture.element, x, y)
            x += picture.width + 3 * _MARGIN
        y += max(picture.height for picture in shelf)
    titles = ", ".join(panel.title for panel in panels[:4] if panel.title)
    description = f"A string diagram: {titles}" if titles else "A string diagram"
    return svg.document(body, widest + 2 * _MARGIN, y + 2, theme, description)


def _picture(panel: _Panel, layout: Layout, room: float) -> _Picture:
    g, width, height = Element("g"), 0.0, 0
    if panel.title or panel.remark:
        title, remark = svg.clean(panel.title, 100), panel.remark.strip()
        after = svg.width_of(title, "title") + 10 if title else 0
        svg.text(g, 0, 7, title, "title")
        svg.text(g, after, 8, remark, "name", "faint")
        width, height = after + svg.width_of(remark), 24
    for row in layout.rows(panel.nodes, room):
        # Half a pixel down, a level line covers whole pixels.
        svg.place(g, row.element, 0, round(height - row.top) + 0.5)
        width, height = max(width, row.width), round(height + row.bottom - row.top) + 14
    return _Picture(g, width, height)
