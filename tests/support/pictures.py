"""Reading an SVG drawing back: its texts and boxes, and where they lie."""

import itertools
import re
from typing import NamedTuple
from xml.etree import ElementTree

SVG = "{http://www.w3.org/2000/svg}"


class Item(NamedTuple):
    tag: str
    text: str
    style: str
    left: float
    top: float
    right: float
    bottom: float

    def meets(self, other):
        wide = min(self.right, other.right) - max(self.left, other.left)
        return wide > 0.3 and min(self.bottom, other.bottom) - max(self.top, other.top) > 0.3

    def holds(self, other):
        sides = (other.left - self.left, other.top - self.top, self.right - other.right, self.bottom - other.bottom)
        return min(sides) > -0.3


def items(svg):
    """Every text and rectangle but the paper."""

    def visit(element, x, y):
        if moved := re.fullmatch(r"translate\((\S+) (\S+)\)", element.get("transform", "")):
            x, y = x + float(moved[1]), y + float(moved[2])
        tag, style = element.tag.removeprefix(SVG), element.get("class", "")
        if tag in ("text", "rect") and style != "paper":
            left, top = x + float(element.get("x")), y + float(element.get("y"))
            if tag == "text":
                size, width = float(element.get("font-size")), float(element.get("textLength"))
                yield Item(tag, element.text, style, left, top - 0.78 * size, left + width, top + 0.22 * size)
            else:
                yield Item(
                    tag, "", style, left, top, left + float(element.get("width")), top + float(element.get("height"))
                )
        for child in element:
            yield from visit(child, x, y)

    return list(visit(ElementTree.fromstring(svg), 0, 0))


def texts(svg):
    return [item.text for item in items(svg) if item.tag == "text"]


def labels(svg, style):
    """The first text inside each box of a style."""
    found = items(svg)
    boxes = [item for item in found if item.tag == "rect" and style in item.style.split()]
    return [words for box in boxes for words in [t.text for t in found if t.tag == "text" and box.holds(t)][:1]]


def faults(svg):
    """Texts that meet another text, that cross the edge of a box, or that leave the page."""
    root, found = ElementTree.fromstring(svg), items(svg)
    page = Item("rect", "", "", 0, 0, float(root.get("width")), float(root.get("height")))
    words, boxes = ([item for item in found if item.tag == tag] for tag in ("text", "rect"))
    return [
        *((a, b) for a, b in itertools.combinations(words, 2) if a.meets(b)),
        *((a, box) for a in words for box in boxes if a.meets(box) and not box.holds(a)),
        *((item, page) for item in found if not page.holds(item)),
    ]
