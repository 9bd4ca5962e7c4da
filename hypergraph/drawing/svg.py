"""SVG elements, the width of text, and the two colour schemes. All text enters a drawing through `clean`."""

from __future__ import annotations

import unicodedata
from typing import Literal, TypeAlias
from xml.etree.ElementTree import Element, SubElement, tostring

Theme: TypeAlias = Literal["auto", "light", "dark"]
THEMES = ("auto", "light", "dark")
SIZES = {"title": 14.0, "name": 12.0, "small": 10.0}
"""The font size of each kind of text."""

_SCHEMES = {
    "light": {
        "paper": "#ffffff", "ink": "#1f2328", "faint": "#59636e", "rule": "#d1d9e0", "box": "#f6f8fa",
        "module": "#e4ecf7", "weight": "#fdf3d7", "weight_edge": "#9a6700", "loop": "#1a7f37", "random": "#bc4c00",
        "marked": "#ffdcd7", "marked_edge": "#cf222e", "heat": "#f97316",
        "axes": "#0b62c4 #c2410c #15803d #8b3fd1 #856404 #be2a7a #0e7c86 #a4453a #5c7a0a #66708a",
    },
    "dark": {
        "paper": "#0d1117", "ink": "#e6edf3", "faint": "#9ba4ae", "rule": "#3d444d", "box": "#1c222b",
        "module": "#1d2c44", "weight": "#3a2f12", "weight_edge": "#d9a93c", "loop": "#4ac26b", "random": "#ffa657",
        "marked": "#5a1e20", "marked_edge": "#ff7b72", "heat": "#ea580c",
        "axes": "#6cb6ff #ff9e64 #5fd38a #cfa3ff #dcc05c #ff8fc7 #4fd0dc #f0a59b #b3d158 #a9b3cc",
    },
}  # fmt: skip
COLOURS = len(_SCHEMES["light"]["axes"].split())

# Plain selectors and no variables, as the programs that turn SVG into PDF know little CSS.
_PAINT = {
    ".paper": "fill:{paper}",
    "text": "fill:{ink}",
    "text.faint": "fill:{faint}",
    "text.loop": "fill:{loop}",
    ".value": "stroke:{ink}",
    ".dot": "fill:{ink}",
    ".rule": "stroke:{rule}",
    ".box": "fill:{box};stroke:{ink}",
    ".module": "fill:{module};stroke:{ink}",
    ".weight": "fill:{weight};stroke:{weight_edge}",
    ".fixed": "fill:{paper};stroke:{faint}",
    ".stem": "stroke:{faint}",
    ".frame": "fill:{loop};stroke:{loop}",
    ".carry": "fill:{paper};stroke:{loop}",
    ".random": "stroke:{random}",
    ".pip": "fill:{random}",
    ".heat": "fill:{heat}",
    ".share": "fill:{paper};stroke:{heat}",
    ".marked": "fill:{marked};stroke:{marked_edge}",
}
_FORM = {
    "text": "font-family:Helvetica,Arial,'Liberation Sans',sans-serif;white-space:pre",
    "text.title": "font-weight:bold",
    "path": "stroke-linecap:round",
    ".value": "stroke-width:1.6",
    ".whole": "stroke-dasharray:4 4",
    ".frame": "fill-opacity:.06;stroke-width:1.3",
    ".random": "stroke-width:1.6",
    ".marked": "stroke-width:1.8",
}
_WIDTHS = {
    c: width
    for width, letters in {
        0.22: "ijl'", 0.28: " !,./:;I[]\\ft|·", 0.33: "()-r`{}", 0.39: '*"₀₁₂₃₄₅₆₇₈₉²³', 0.5: "Jcksvxyz",
        0.556: "0123456789#$?L_abdeghnopqu–", 0.584: "+<=>~×−÷≥≤", 0.62: "FTZΣ", 0.667: "&ABEKPSVXY",
        0.72: "CDHNRUw∞", 0.78: "GOQ", 0.833: "Mm", 0.94: "W%",
    }.items()
    for c in letters
}  # fmt: skip


def clean(words: str, most: int = 48) -> str:
    """One line of at most `most` characters, with none that XML forbids or that reorders its neighbours."""
    words = words if len(words) <= most else f"{words[: most // 2 - 1]}…{words[-(most // 2) :]}"
    return "".join(c if c.isprintable() else "�" for c in words)


def width_of(words: str, kind: str = "name") -> float:
    """As Helvetica sets it. Each text states this width, so that another font is fitted to it."""
    ems = sum(_WIDTHS.get(c, 0.65 if unicodedata.east_asian_width(c) in "NaH" or (c.isalpha() and c < "⺀") else 1)
              for c in clean(words, 200))  # fmt: skip
    return ems * SIZES[kind] * (1.07 if kind == "title" else 1)


def add(parent: Element, tag: str, style: str = "", **attributes: float | str) -> Element:
    values = {k.replace("_", "-"): v if isinstance(v, str) else number(v) for k, v in attributes.items()}
    return SubElement(parent, tag, {"class": style, **values} if style else values)


def number(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0")


def text(parent: Element, x: float, y: float, words: str, kind: str = "name", style: str = "") -> None:
    """Text that starts at `x`, with its middle at the height `y`."""
    if words.strip():
        size, style = SIZES[kind], f"{style} title".strip() if kind == "title" else style
        element = add(parent, "text", style, x=x, y=y + 0.34 * size, font_size=size, textLength=width_of(words, kind))
        element.set("lengthAdjust", "spacingAndGlyphs")
        element.text = clean(words, 200)


def centred(parent: Element, x: float, y: float, words: str, kind: str = "name", style: str = "") -> None:
    text(parent, x - width_of(words, kind) / 2, y, words, kind, style)


def tip(parent: Element, lines: str) -> None:
    """What shows under the pointer."""
    if lines:
        SubElement(parent, "title").text = "\n".join(clean(line, 200) for line in lines.split("\n")[:12])


def line(parent: Element, style: str, *points: tuple[float, float]) -> None:
    """A line from left to right, which is level at each point."""
    (x, y), steps = points[0], []
    for to_x, to_y in points[1:]:
        middle = number((x + to_x) / 2)
        if abs(to_y - y) > 0.05:
            steps.append(f"C{middle} {number(y)} {middle} {number(to_y)} {number(to_x)} {number(to_y)}")
        elif to_x != x:
            steps.append(f"H{number(to_x)}")
        x, y = to_x, to_y
    if steps:
        add(parent, "path", style, d=f"M{number(points[0][0])} {number(points[0][1])}{''.join(steps)}")


def place(parent: Element, child: Element, x: float, y: float) -> None:
    child.set("transform", f"translate({number(x)} {number(y)})")
    parent.append(child)


def document(body: Element, width: float, height: float, theme: Theme, description: str) -> str:
    """A drawing on its own paper, so that it is legible on any page."""
    size = {"width": f"{width:.0f}", "height": f"{height:.0f}", "viewBox": f"0 0 {width:.0f} {height:.0f}"}
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "class": f"hg-{theme}", **size, "role": "img"})
    root.set("aria-label", clean(description, 200))
    root.set("fill", "none")
    root.set("style", "max-width:100%;height:auto")
    sheet = _rules(theme, _FORM) + _painted(theme, "dark" if theme == "dark" else "light")
    dark = f"@media (prefers-color-scheme:dark){{{_painted(theme, 'dark')}}}"
    SubElement(root, "style").text = sheet + dark if theme == "auto" else sheet
    add(root, "rect", "paper", width="100%", height="100%", rx=6)
    root.append(body)
    return tostring(root, encoding="unicode")


def _rules(theme: Theme, rules: dict[str, str]) -> str:
    return "".join(f".hg-{theme} {selector}{{{rule}}}" for selector, rule in rules.items())


def _painted(theme: Theme, scheme: str) -> str:
    colours = _SCHEMES[scheme]
    rules = {selector: rule.format(**colours) for selector, rule in _PAINT.items()}
    for k, colour in enumerate(colours["axes"].split()):
        rules |= {f".a{k}": f"stroke:{colour}", f".f{k}": f"fill:{colour}", f"text.f{k}": f"fill:{colour}"}
    return _rules(theme, rules)
