"""Recognising one array of numbers as a reindexing of another."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from hypergraph.evaluate import Values
from hypergraph.index import Ix, Shape, Symbol, axis, compute, positions, product
from hypergraph.wire import Array, Wire, unflatten


def rearrangements(source: Wire, shape: Shape, most: int = 120) -> Iterator[Array]:
    """The plain ways to see a wire with another shape: its axes reordered, regrouped, or both."""
    if product(source.shape) != product(shape):
        return
    seen: set[Array] = set()
    for view in itertools.chain(_reordered(source.array, shape, most), _regrouped(source.array, shape, most)):
        if view not in seen:
            seen.add(view)
            yield view


def _reordered(x: Array, shape: Shape, most: int) -> Iterator[Array]:
    x = x.reshape([n for n in x.shape if n != 1])
    for order in itertools.islice(itertools.permutations(range(x.rank)), most):
        if [x.shape[k] for k in order] == [n for n in shape if n != 1]:
            yield x.permute(order).reshape(shape)


def _regrouped(x: Array, shape: Shape, most: int) -> Iterator[Array]:
    x, wanted = x.reshape([n for n in x.shape if n != 1]), [n for n in shape if n != 1]
    if x.rank >= len(wanted):
        for order in itertools.islice(itertools.permutations(range(x.rank)), most):
            yield x.permute(order).reshape(shape)
    else:
        for order in itertools.islice(itertools.permutations(range(len(wanted))), most):
            yield x.reshape([wanted[k] for k in order]).permute(np.argsort(order).tolist()).reshape(shape)


def find_view(source: Wire, values: Values, target: Values, tolerance: float = 0) -> Array | None:
    """An array over `source`, which holds `values`, that holds `target`. Sizes must be numbers."""
    flat = values.ravel()
    if not flat.size or not target.size:
        return None
    order = np.argsort(flat, kind="stable")
    slack = tolerance * (np.abs(target) + np.abs(target[np.isfinite(target)]).sum() / target.size) if tolerance else 0
    slack = np.nan_to_num(slack, posinf=0)
    low = np.searchsorted(flat[order], target - slack, "left")
    high = np.searchsorted(flat[order], target + slack, "right")
    if np.any(low == high):
        return None
    # An entry that occurs several times could have come from any of them.
    view = fit(source, np.where(high - low == 1, order[low], -1))
    if view is None:
        return None
    found = read(view, values)
    with np.errstate(invalid="ignore"):
        return view if np.all((found == target) | (np.abs(found - target) <= slack)) else None


def fit(source: Wire, places: Values) -> Array | None:
    """The reindexing that reads entry `places[p]` of the flattened source at `p`, where that is not −1.

    It may reorder, split, merge, reverse, stride and rotate axes.
    """
    extents = [n for n in source.shape if isinstance(n, int)]
    known = places >= 0
    if len(extents) != len(source.shape) or not known.any():
        return None
    shape = tuple(places.shape)
    if not extents:
        return Array(source, (), shape)
    coordinates = np.unravel_index(np.maximum(places, 0), extents)
    index = [_coordinate(c, known, n) for c, n in zip(coordinates, extents, strict=True)]
    if None in index:
        flat = _coordinate(places, known, int(np.prod(extents)))
        index = [] if flat is None else [*unflatten(flat, extents)]
    view = Array(source, tuple(x for x in index if x is not None), shape)
    return view if view.in_bounds() else None


def read(view: Array, values: Values) -> Values:
    shape = [n for n in view.shape if isinstance(n, int)]
    at = _grids(tuple(shape))
    return np.broadcast_to(values[tuple(np.asarray(compute(x, at)) for x in view.index)], shape)


def _grids(shape: tuple[int, ...]) -> dict[Symbol, Values]:
    return {axis(k, shape[k]): grid for k, grid in enumerate(np.indices(shape, sparse=True))}


def _coordinate(c: Values, known: Values, extent: int) -> Ix | None:
    """An expression for `c` as a sum of one function for each axis, if need be modulo `extent`."""
    for modulus in (0, extent):
        total: Ix = 0
        for k, p in enumerate(positions(tuple(c.shape))):
            steps = np.moveaxis(np.diff(c, axis=k), k, 0).reshape(c.shape[k] - 1, c.size // c.shape[k])
            lines = np.moveaxis(known, k, 0).reshape(c.shape[k], -1)
            seen = lines[1:] & lines[:-1]
            if not seen.any(1).all():
                return None
            along = np.concatenate([[0], np.cumsum(steps[np.arange(len(steps)), seen.argmax(1)])])
            part = _digits(along.tolist(), p, modulus)
            if part is None:
                break
            total = total + part
        else:
            offsets = np.broadcast_to(c - compute(total, _grids(c.shape)), c.shape)[known]
            offsets = offsets % modulus if modulus else offsets
            if np.all(offsets == offsets[0]):
                total = total + int(offsets[0])
                return total % modulus if modulus else total
    return None


def _digits(values: Sequence[int], position: Ix, modulus: int) -> Ix | None:
    """An expression for `values[position]` that is linear in the digits of some mixed radix."""
    total: Ix = 0
    while len(values) > 1:
        stride = values[1] % modulus if modulus else values[1]
        wrong = (i for i, v in enumerate(values) if ((v - i * stride) % modulus if modulus else v - i * stride))
        run = next(wrong, len(values))
        if len(values) % run:
            return None
        total, position, values = total + stride * (position % run), position // run, values[::run]
    return total
