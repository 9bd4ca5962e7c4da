"""The HTML of a report, and of a result in a notebook. Templates escape all but drawings and highlighted source."""

from __future__ import annotations

import base64
import linecache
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
from rewrite.reporting.derivation import stages
from rewrite.reporting.figures import Side, drawn, sides_of_form, sides_of_verdict

if TYPE_CHECKING:
    from rewrite.optimising import Form
    from rewrite.proving import Verdict

_PANE = 820
"""The width of each of two drawings that stand side by side."""


def report(
    result: Form | Sequence[Form] | Verdict, path: str | os.PathLike[str] | None = None, *, title: str = ""
) -> str:
    """A page about a form, a list of forms or a verdict, which is also written to `path` if there is one.

    It is one file, with no script and nothing to fetch.
    """
    from rewrite.optimising import Form
    from rewrite.proving import Verdict

    forms = [result] if isinstance(result, Form) else result
    if isinstance(forms, Verdict):
        text = _verdict_page(forms, title)
    elif isinstance(forms, list | tuple) and forms and all(isinstance(form, Form) for form in forms):
        text = _forms_page(forms, title)
    else:
        raise RewriteError(
            f"a report is about what optimize, forms or prove returns, not {result!r:.60}. To draw a model, use draw."
        )
    if path is not None:
        write_text(path, text)
    return text


def cell(text: str, sides: Sequence[Side]) -> str:
    """For a notebook. Drawings are images, as viewers strip inline SVG from notebooks that they do not trust."""
    images = (base64.b64encode(picture.encode()).decode() for picture in drawn(sides, 1000))
    return _render("cell.html", text=text, figures=list(zip(sides, images, strict=True)))


def form_cell(form: Form) -> str:
    return cell(str(form), sides_of_form(form)[-1:])


def verdict_cell(verdict: Verdict) -> str:
    return cell(str(verdict), [] if verdict.proof else sides_of_verdict(verdict))


def _forms_page(forms: Sequence[Form], title: str) -> str:
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import PythonLexer

    from rewrite.reporting.plot import plot

    sections = [
        {
            "form": form,
            "loops": form.to_json()["loops"],
            "panes": _panes(sides_of_form(form)),
            "derivation": stages(form.proof),
            "source": Markup(highlight(form.source, PythonLexer(stripnl=False), HtmlFormatter(nowrap=True))),
        }
        for form in forms
    ]
    points = [(str(k) if forms[1:] else "this form", form.cost, False) for k, form in enumerate(forms, 1)]
    figure = plot([("original", forms[0].original_cost, True), *points])
    return _render("forms.html", title=title, forms=forms, sections=sections, plot=figure)


def _verdict_page(verdict: Verdict, title: str) -> str:
    where = verdict.counterexample.where if verdict.counterexample else verdict.suspect
    return _render(
        "verdict.html",
        title=title,
        verdict=verdict,
        places=[(origin, _source_line(origin)) for origin in (where.left, where.right)] if where else [],
        panes=_panes(sides_of_verdict(verdict)),
        derivation=stages(verdict.proof) if verdict.proof else None,
    )


def _panes(sides: Sequence[Side]) -> list[tuple[str, str]]:
    return [(side.title, picture) for side, picture in zip(sides, drawn(sides, _PANE), strict=True)]


def _source_line(origin: Origin) -> str:
    """Only from code that has run here: a graph from a file may name any path."""
    file, _, line = origin.source.rpartition(":")
    loaded = file in linecache.cache or any(vars(m).get("__file__") == file for m in list(sys.modules.values()) if m)
    return linecache.getline(file, int(line)).strip() if loaded and line.isdecimal() else ""


def _width(picture: str) -> int:
    found = re.search(r'width="(\d+)"', picture)
    return int(found[1]) if found else _PANE


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__ or "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["width"] = _width
    return environment


def _render(name: str, **values: Any) -> str:
    text = _templates().get_template(name).render(values)
    return re.sub("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\u202a-\u202e\u2066-\u2069]", "�", text)
