"""Drawings of models, of forms and of verdicts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import hypergraph
from hypergraph import Hypergraph, Term
from hypergraph.drawing.axes import with_axes_of
from hypergraph.formats.files import write_text
from hypergraph.wire import Wire

if TYPE_CHECKING:
    from rewrite.optimising import Form
    from rewrite.proving import Verdict


def draw(
    model: Any,
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    path: str | os.PathLike[str] | None = None,
    **options: Any,
) -> str:
    """A string diagram of a model or a form, as SVG text, which is also written to `path` if there is one.

    The options are those of `hypergraph.draw`: `depth`, `module`, `flat`, `axes`, `marked`, `width` and `theme`.
    """
    if not isinstance(model, Term | Hypergraph):
        from rewrite.capturing import capture
        from rewrite.optimising import Form

        is_form = isinstance(model, Form)
        model = _after(model) if is_form else capture(model, args, kwargs=kwargs, dynamic_shapes=dynamic_shapes)
    text = hypergraph.draw(model, **options)
    if path is not None:
        write_text(path, text)
    return text


def _after(form: Form) -> Hypergraph:
    return with_axes_of(form.graph, form.proof.left)


class Side(NamedTuple):
    title: str
    graph: Hypergraph
    marked: tuple[Wire, ...] = ()


def sides_of_form(form: Form) -> list[Side]:
    sides = [Side("before", form.proof.left), Side("after", _after(form))]
    return [Side("the original", form.graph)] if form.graph.results == form.proof.left.results else sides


def sides_of_verdict(verdict: Verdict) -> list[Side]:
    """The two graphs. Unless they are equal, the first operations that part ways are marked."""
    if verdict.proof:
        return [Side("left", verdict.proof.left), Side("right", verdict.proof.right)]
    where = verdict.counterexample.where if verdict.counterexample else verdict.suspect
    places = where.places if where else ()
    return [Side(title, graph, (wire,)) for title, (graph, wire) in zip(("left", "right"), places, strict=False)]


def drawn(sides: Sequence[Side], width: int) -> list[tuple[str, str]]:
    return [(side.title, hypergraph.draw(side.graph, marked=side.marked, width=width)) for side in sides]
