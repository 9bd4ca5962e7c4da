"""The HTML of a report."""

from __future__ import annotations

import linecache
import math
import os
import re
import sys
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from hypergraph import RewriteError
from hypergraph.formats.files import write_text
from hypergraph.graph import Origin
from rewrite.notebook import drawn, printable
from rewrite.reporting.derivation import stages
from rewrite.reporting.plot import Point, Scale, plot

if TYPE_CHECKING:
    from rewrite.optimising import Form
    from rewrite.proving import Verdict
    from rewrite.rounding import Precision

_MEAN_BITS, _SHOWN_BITS = (3, 4, 5, 6, 8), 8
_PANE = 820
"""The width of each of two drawings that stand side by side."""


def report(
    result: Form | Sequence[Form] | Verdict | Precision, path: str | os.PathLike[str] | None = None, *, title: str = ""
) -> str:
    """A page about a form, a list of forms, a verdict or a precision, which is also written to `path` if there is one.

    It is one file, with no script and nothing to fetch.
    """
    from rewrite.optimising import Form
    from rewrite.proving import Verdict
    from rewrite.rounding import Precision

    forms = [result] if isinstance(result, Form) else result
    if isinstance(forms, Verdict):
        text = _verdict_page(forms, title)
    elif isinstance(forms, Precision):
        text = _precision_page(forms, title)
    elif isinstance(forms, list | tuple) and forms and all(isinstance(form, Form) for form in forms):
        text = _forms_page(forms, title)
    else:
        raise RewriteError(
            f"a report is about what optimize, forms, prove or precision returns, not {result!r:.60}. "
            "To draw a model, use draw."
        )
    if path is not None:
        write_text(path, text)
    return text


def _render(name: str, **values: Any) -> str:
    return printable(_templates().get_template(name).render(values))


@cache
def _templates() -> jinja2.Environment:
    """They escape all but drawings and highlighted source."""
    loader = jinja2.PackageLoader("rewrite.reporting")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["width"] = lambda picture: int(re.findall(r'width="(\d+)"', picture)[0])
    environment.filters["error"] = lambda value: "not run" if value is None else f"{value:.1e}"
    return environment


def _forms_page(forms: Sequence[Form], title: str) -> str:
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import PythonLexer

    from rewrite.optimising.figures import Cost, amount

    sections = [
        {
            "form": form,
            "loops": form.to_json()["loops"],
            "panes": drawn(form.figures(), _PANE),
            "derivation": stages(form.proof),
            "source": Markup(highlight(form.source, PythonLexer(stripnl=False), HtmlFormatter(nowrap=True))),
        }
        for form in forms
    ]
    named = [("original", forms[0].original_cost)]
    named += [(str(k) if forms[1:] else "this form", form.cost) for k, form in enumerate(forms, 1)]
    points = [Point(name, cost.peak_bytes, cost.seconds, f"{name}\n{cost}", name == "original") for name, cost in named]
    time = Scale("predicted time", 10, 1e-9, lambda seconds: Cost(seconds=seconds).rows()["time"])
    figure = plot(points, Scale("predicted peak memory", 2, 1, amount), time)
    return _render("forms.html", title=title, forms=forms, sections=sections, plot=figure)


def _precision_page(found: Precision, title: str) -> str:
    from rewrite.optimising.figures import amount

    sizes, points, rows = found.sizes, [], []
    entries = sum(sizes.values())
    if found.error < math.inf and entries:
        allocations = {bits: found.allocate(bits) for bits in _MEAN_BITS}
        for bits, widths in allocations.items():
            even, best = found.quantised(bits), found.quantised(widths)
            stored = sum(int(widths[name]) * size for name, size in sizes.items()) / 8
            points.append(Point(f"{bits} bits", bits * entries / 8, even, f"{bits} bits each", hollow=True))
            points.append(Point("", stored, best, f"the best widths at a mean of {bits} bits"))
        errors = found.weight_errors(_SHOWN_BITS)
        total = math.hypot(*errors.values()) or 1
        rows = [(name, (x / total) ** 2, [each[name] for each in allocations.values()]) for name, x in errors.items()]
    across, up = (
        Scale("bytes of the quantised weights", 2, 1, amount),
        Scale("estimated error", 10, 1e-9, "{:g}".format),
    )
    return _render(
        "precision.html",
        title=title,
        found=found,
        panes=drawn(found.figures(), 2 * _PANE),
        lines={x.origin: _source_line(x.origin) for x in found.overflows},
        plot=plot(points, across, up, joined=True) if points else "",
        weights=rows,
        mean_bits=_MEAN_BITS,
        shown_bits=_SHOWN_BITS,
    )


def _verdict_page(verdict: Verdict, title: str) -> str:
    where = verdict.counterexample.where if verdict.counterexample else verdict.suspect
    return _render(
        "verdict.html",
        title=title,
        verdict=verdict,
        places=[(origin, _source_line(origin)) for origin in (where.left, where.right)] if where else [],
        panes=drawn(verdict.figures(), _PANE),
        derivation=stages(verdict.proof) if verdict.proof else None,
    )


def _source_line(origin: Origin) -> str:
    """Only from code that has run here: a graph from a file may name any path."""
    file, _, line = origin.source.rpartition(":")
    loaded = file in linecache.cache or file in (
        getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values())
    )
    return linecache.getline(file, int(line)).strip() if loaded and line.isdecimal() else ""
