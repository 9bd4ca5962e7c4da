"""Writing through a view: the new value of its base."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hypergraph import build as b
from hypergraph import ops
from hypergraph.errors import RewriteError
from hypergraph.index import Ix, axis, linear_in, nonnegative, positions, product, symbols_of
from hypergraph.wire import Array, Wire
from rewrite.capturing.operators.complex import Complex
from rewrite.capturing.operators.views import replace_slice


def written_through(base: Any, view: Callable[[Array], Any], value: Any) -> Array:
    """`base`, after `value` is stored in `view(base)`."""
    if isinstance(base, Complex) or isinstance(value, Complex):
        raise RewriteError("it writes to a view of a complex tensor. Build the result with torch.cat instead.")
    marker = Wire(ops.Weight(base.type, "")).array
    seen = view(marker)
    if not isinstance(seen, Array) or seen.wire is not marker.wire:
        raise RewriteError("it writes to a view that is not a reindexing. Write to a clone instead.")
    return store(base, seen, value)


def store(base: Array, seen: Array, value: Array) -> Array:
    """`base`, with `value[p]` at `seen.index(p)`."""
    if 0 in seen.shape:
        return base
    if product(seen.shape) == product(base.shape) and seen.wire.array.reshape(seen.shape) == seen:
        return value.reshape(base.shape)
    lines = [_line(part, seen) for part in seen.index]
    moving = [line[0] for line in lines if line and line[0] is not None]
    if all(lines) and sorted(moving) == [k for k, n in enumerate(seen.shape) if n != 1]:
        return _store_box(base, [line for line in lines if line], value)
    if any(n != 1 and not seen.uses(k) for k, n in enumerate(seen.shape)):
        raise RewriteError("it writes to an expanded tensor, whose entries share memory. Clone it first.")
    flat: Ix = 0
    for part, extent in zip(seen.index, base.shape, strict=True):
        flat = flat * extent + part
    count = [product(seen.shape)]
    where = b.position(seen.shape, flat).reshape(count)
    return b.scatter(base.reshape([product(base.shape)]), where, value.reshape(count), 0).reshape(base.shape)


def _line(part: Ix, seen: Array) -> tuple[int | None, Ix, Ix] | None:
    """`(axis, start, step)`, if one coordinate runs evenly along at most one axis of the view."""
    used = [k for k, n in enumerate(seen.shape) if axis(k, n) in symbols_of(part)]
    if not used:
        return None, part, 1
    line = linear_in(part, axis(used[0], seen.shape[used[0]])) if len(used) == 1 else None
    return (used[0], line[1], line[0]) if line and nonnegative(line[0] - 1) else None


def _store_box(base: Array, lines: list[tuple[int | None, Ix, Ix]], value: Array) -> Array:
    shape = tuple(1 if k is None else value.shape[k] for k, _, _ in lines)
    at = {k: p for (k, _, _), p in zip(lines, positions(shape), strict=True)}
    value = value.reindex(shape, [at.get(k, 0) for k in range(value.rank)])
    layers = [base]
    for k, (_, start, step) in enumerate(lines):
        layers.append(layers[-1].narrow(k, start, shape[k], step))
    for k, (_, start, step) in reversed(list(enumerate(lines))):
        value = replace_slice(layers[k], value, k, start, step)
    return value
