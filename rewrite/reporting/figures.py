"""Drawings of models and of forms."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import hypergraph
from hypergraph import Hypergraph, Term
from hypergraph.formats.files import write_text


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
        # These import torch, which drawing a file does not need.
        from rewrite.capturing import capture
        from rewrite.optimising import Form

        if isinstance(model, Form):
            model = model.figures()[-1].graph
        else:
            model = capture(model, args, kwargs=kwargs, dynamic_shapes=dynamic_shapes)
    text = hypergraph.draw(model, **options)
    if path is not None:
        write_text(path, text)
    return text
