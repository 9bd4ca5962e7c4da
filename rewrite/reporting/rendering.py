"""Filling the templates. They escape all but drawings and highlighted source."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import jinja2

_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
"""Characters that a file cannot hold, or that reorder their neighbours."""


def render(name: str, **values: Any) -> str:
    return _UNSEEN.sub("�", _templates().get_template(name).render(values))


def cell(text: str, pictures: Iterable[tuple[str, str]]) -> str:
    """For a notebook. Drawings are images, as viewers strip inline SVG from notebooks that they do not trust."""
    images = [(title, base64.b64encode(picture.encode()).decode()) for title, picture in pictures]
    return render("cell.html", text=text, images=images)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("rewrite.reporting")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["width"] = lambda picture: int(re.findall(r'width="(\d+)"', picture)[0])
    return environment
