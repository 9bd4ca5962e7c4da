"""Taking the axes of an edge apart and putting them together again, and sliding a reindexing through it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from hypergraph.broadcast import apply
from hypergraph.build import contract
from hypergraph.index import Shape, axis, positions, symbols_of
from hypergraph.wire import Array


def axes_of(index: Shape, shape: Shape) -> list[int]:
    """The axes of `shape` that an index uses, in the order in which it first does."""
    return list(_axes_of(index, shape))


@lru_cache(1 << 14)
def _axes_of(index: Shape, shape: Shape) -> tuple[int, ...]:
    numbers = {axis(k, n): k for k, n in enumerate(shape)}
    found = (k for part in index for k in sorted(numbers[s] for s in symbols_of(part) if s in numbers))
    return tuple(dict.fromkeys(found))


def used(*arrays: Array) -> set[int]:
    return {k for x in arrays for k in axes_of(x.index, x.shape)}


def keep(x: Array, axes: Sequence[int]) -> Array:
    """`x` with only these axes, in this order. It must not vary along the others."""
    shape = tuple(x.shape[k] for k in axes)
    at = dict(zip(axes, positions(shape), strict=True))
    return x.reindex(shape, [at.get(k, 0) for k in range(x.rank)])


def spread(x: Array, axes: Sequence[int], shape: Shape) -> Array:
    """The inverse of `keep`: `x`, with its axes at these places of `shape`."""
    at = positions(shape)
    return x.reindex(shape, [at[k] for k in axes])


def plain_axis(x: Array, number: int) -> int | None:
    """The axis of `x` that runs over all of its wire's axis `number`, and over nothing else, if there is one."""
    number %= len(x.index)
    found = axes_of(x.index[number : number + 1], x.shape)
    if len(found) != 1 or x.index[number] != positions(x.shape)[found[0]] or x.shape[found[0]] != x.wire.shape[number]:
        return None
    return None if found[0] in axes_of(x.index[:number] + x.index[number + 1 :], x.shape) else found[0]


def inlined(x: Array) -> list[Array]:
    """The operands of the edge that `x` reads, over the axes of `x` and then their own target axes."""
    wire, result = x.wire, []
    for y in wire.operands:
        shape = x.shape + y.shape[wire.batch_rank :]
        result.append(y.reindex(shape, x.index[: wire.batch_rank] + positions(shape)[x.rank :]))
    return result


def slid(x: Array) -> Array:
    """The same array, from an edge that computes only the batch positions that `x` reads."""
    wire, batch_rank = x.wire, x.wire.batch_rank
    axes = axes_of(x.index[:batch_rank], x.shape)
    result = apply(wire.op, inlined(keep(Array(wire, x.index[:batch_rank], x.shape), axes)), len(axes))
    return result.reindex(x.shape, [*(positions(x.shape)[k] for k in axes), *x.index[batch_rank:]])


def summed(factors: Sequence[Array], rank: int) -> Array:
    """The product, summed over all axes from `rank` on. An axis that one factor alone has is summed there first."""
    shape = factors[0].shape
    for k, x in enumerate(factors):
        private = sorted(a for a in used(x) - used(*factors[:k], *factors[k + 1 :]) if a >= rank)
        if private and len(factors) > 1:
            kept = [a for a in range(len(shape)) if a not in private]
            first = contract([keep(x, kept + private)], len(private))
            return summed([first if j == k else keep(y, kept) for j, y in enumerate(factors)], rank)
    return contract(factors, len(shape) - rank)
