"""Checking the options that several questions share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values
from hypergraph.index import Ix, Shape

Axes: TypeAlias = int | Sequence[int | None] | None
"""One axis for all the tensors that have it, or one for each tensor, with None for a tensor that has none."""


def require_tolerance(tolerance: Any) -> None:
    if tolerance is not None and (not isinstance(tolerance, int | float) or not 0 < tolerance < 0.1):
        raise RewriteError(f"tolerance must be a small positive number, such as 1e-6, not {tolerance!r}")


def for_both(value: Any, option: str) -> tuple[Any, Any]:
    """An option that is one value for both sides, or a pair."""
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise RewriteError(f"{option}= takes one value for both sides, or a pair, not {len(value)} values")
    return value[0], value[1]


def marked_axes(
    shapes: Sequence[Shape], axes: Axes, option: str, kind: str, length: Ix | None = None, hint: str = ""
) -> list[int | None]:
    """The marked axis of each tensor. All have one length: that of the first, unless it is given."""
    each: list[Any] = list(axes) if isinstance(axes, tuple | list) else [axes] * len(shapes)
    if any(isinstance(k, bool) or not isinstance(k, int | None) for k in each):
        raise RewriteError(f"{option}= takes the number of an axis, or one for each {kind}, not {axes!r}")
    if len(each) != len(shapes):
        raise RewriteError(f"{option}= lists {len(each)} axes, but there are {len(shapes)} {kind}s")
    found: list[int | None] = []

    def size() -> str:
        return "" if length is None else f" of size {length}"

    for number, (shape, k) in enumerate(zip(shapes, each, strict=True)):
        fits = k is not None and -len(shape) <= k < len(shape) and length in (None, shape[k])
        if k is not None and not fits and not isinstance(axes, int):
            raise RewriteError(f"{kind} {number} has the shape {list(shape)}, with no axis {k}{size()}.{hint}")
        found.append(k % len(shape) if fits and k is not None else None)
        length = shape[k] if fits and k is not None else length
    if all(k is None for k in found):
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise RewriteError(f"no {kind} has an axis {axes}{size()}: the shapes are {listed or 'none'}.{hint}")
    return found


def marks_of(
    shapes: Sequence[tuple[int, ...]], axes: Any, option: str, kind: str, hint: str = ""
) -> tuple[Values, ...]:
    """The mark of each entry of each tensor, or −1. Several axes of a lone tensor are one, in row-major order."""
    if len(shapes) == 1 and isinstance(axes, tuple | list) and len(axes) > 1:
        (shape,) = shapes
        chosen = [k for each in axes for k in marked_axes(shapes, each, option, kind, hint=hint) if k is not None]
        if len(set(chosen)) < len(chosen):
            raise RewriteError(f"{option}= names an axis twice")
        places = np.indices(shape, sparse=True)
        marks = np.ravel_multi_index([places[k] for k in chosen], [shape[k] for k in chosen])
        return (np.broadcast_to(marks, shape),)
    found = zip(shapes, marked_axes(shapes, axes, option, kind, hint=hint), strict=True)
    return tuple(np.broadcast_to(-1 if k is None else np.indices(shape, sparse=True)[k], shape) for shape, k in found)


def cut_marks(shapes: Sequence[tuple[int, ...]], mark: Any) -> tuple[Values, ...]:
    """By default the marks of a cut are its last axis, or its tensors if it has several."""
    if mark is None and (len(shapes) > 1 or not shapes[0]):
        return tuple(np.broadcast_to(number, shape) for number, shape in enumerate(shapes))
    marks = marks_of(shapes, -1 if mark is None else mark, "mark", "tensor of the cut")
    if any((m < 0).any() for m in marks):
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise RewriteError(f"mark= must name an axis of one size in each tensor of the cut; the shapes are {listed}")
    return marks


def either(first: Any, second: Any, names: tuple[str, str]) -> Any:
    """An option that has two names."""
    if first is not None and second is not None:
        raise RewriteError(f"{names[0]}= and {names[1]}= are one option, so give only one")
    return second if first is None else first
