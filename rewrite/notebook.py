"""What a result shows in a notebook: its text, and under that its diagrams."""

from __future__ import annotations

import base64
import html
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hypergraph import Hypergraph, draw
from hypergraph.wire import Wire

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


class Figure(NamedTuple):
    """A graph to draw under a title, with some of its wires marked or shaded."""

    title: str
    graph: Hypergraph
    marked: tuple[Wire, ...] = ()
    shares: Mapping[Wire, float] | None = None


def drawn(figures: Iterable[Figure], width: int = 1200) -> list[tuple[str, str]]:
    """Each title with its SVG."""
    return [(x.title, draw(x.graph, marked=x.marked, shares=x.shares, width=width)) for x in figures]


def printable(text: str) -> str:
    """Without the characters that a file cannot hold, or that reorder their neighbours."""
    return _UNPRINTABLE.sub("�", text)


def cell(text: str, pictures: Sequence[tuple[str, str]]) -> str:
    """Drawings are images, as viewers strip inline SVG from notebooks that they do not trust."""
    lines = [f"<pre>{html.escape(text)}</pre>", '<div style="display:flex;flex-wrap:wrap;gap:12px">']
    for title, picture in pictures:
        caption = f"<div><b>{html.escape(title)}</b></div>" if len(pictures) > 1 else ""
        source = "data:image/svg+xml;base64," + base64.b64encode(picture.encode()).decode()
        image = f'<img alt="A string diagram: {html.escape(title)}" style="max-width:100%" src="{source}">'
        lines.append(f"<div>{caption}{image}</div>")
    return printable("\n".join([*lines, "</div>"]))
