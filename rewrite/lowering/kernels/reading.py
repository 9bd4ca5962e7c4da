"""What a kernel has to compute for each read.

A kernel holds a wire as a block in registers, which it can only transpose and broadcast. Any other reindexing
slides through the wire's edge, until it reaches an array in memory and becomes an address.
"""

from __future__ import annotations

from collections.abc import Callable, Set

from hypergraph import build, ops
from hypergraph.definitions import unfold
from hypergraph.index import Ix, Shape, Symbol, positions, product
from hypergraph.wire import Array, Wire
from rewrite.lowering.kernels.tiles import HALVES, Obstacle
from rewrite.lowering.positional import Predicate
from rewrite.lowering.writer import is_zero_padding


def is_permutation(x: Array) -> bool:
    """Whether `x` is its whole wire, with the axes in any order and any others added."""
    at = dict(zip(positions(x.shape), x.shape, strict=True))
    moving = [p for p in x.index if p != 0]
    whole = all(n == 1 if p == 0 else at.get(p) == n for p, n in zip(x.index, x.wire.shape, strict=True))
    return whole and len(set(moving)) == len(moving)


def inverse(x: Array, y: Array) -> Array:
    """The array `z` over the wire of a permutation `x` for which `x.over(z)` is `y`."""
    at = positions(x.wire.shape)
    return y.reindex(x.wire.shape, [at[x.index.index(p)] if p != 0 else 0 for p in positions(x.shape)])


def is_immediate(x: Array) -> bool:
    """Whether `x` is worked out from positions alone."""
    return isinstance(x.wire.op, ops.Constant | ops.Position) or Predicate.of(x) is not None


def resolve(x: Array, inner: Set[Symbol], spelling: Callable[[Wire], None] = lambda _: None) -> Array:
    """`x` as an immediate, a wire outside the loops `inner` with any padding, or a permutation of a wire inside.

    A widening cast is looked through, so the result may be narrower than `x`. `spelling` is told of each edge
    that is replaced by simpler ones.
    """
    while not is_immediate(x):
        wire, op = x.wire, x.wire.op
        widens = op == ops.Cast("float32") and wire.operands[0].dtype in HALVES
        if widens or op in (ops.Map("copy"), ops.Map("detach")):
            x = x.over(wire.operands[0])
        elif inner.isdisjoint(wire.free) or without_padding(x, inner):
            break
        elif (spelt := _spelt_out(wire, inner)) is not None:
            spelling(wire)
            x = x.over(spelt)
        elif is_permutation(x):
            break
        elif op.broadcasts and len(wire.shape) == wire.batch_rank:
            x = _slide(x)
        else:
            raise Obstacle(f"it reads only a part of a {op.label} that it holds in registers")
    return x


def _slide(x: Array) -> Array:
    axes = [k for k in range(x.rank) if x.uses(k)]
    shape = tuple(x.shape[k] for k in axes)
    point = x.at([positions(shape)[axes.index(k)] if k in axes else 0 for k in range(x.rank)])
    operands = []
    for y in x.wire.operands:
        full = shape + y.shape[x.wire.batch_rank :]
        operands.append(y.reindex(full, (*point, *positions(full)[len(shape) :])))
    return Array(Wire(x.wire.op, operands, len(shape)), tuple(positions(x.shape)[k] for k in axes), x.shape)


def _spelt_out(wire: Wire, inner: Set[Symbol]) -> Array | None:
    """The wire in terms of operators that a kernel has."""
    if wire.op.label in ("transposed_convolution", "dispatch"):
        raise Obstacle(f"its {wire.op.label} is left to the library")
    if isinstance(wire.op, ops.Defined):
        return unfold(wire)
    if isinstance(wire.op, ops.Concat):
        return _selection(wire)
    if isinstance(wire.op, ops.Gather) and not is_in_memory(resolve(wire.operands[0], inner), inner):
        source, *indices = wire.operands
        at = positions(source.shape)
        hits = []
        for k, index in enumerate(indices, wire.batch_rank):
            spread = build.cast(index, "int64").reindex(source.shape, at[: wire.batch_rank])
            hits.append(build.pointwise("eq", spread, build.position(source.shape, at[k])))
        chosen = build.where(build.pointwise("and", *hits) if hits[1:] else hits[0], source, 0)
        return build.reduce("max" if wire.dtype == "bool" else "sum", chosen, range(wire.batch_rank, source.rank))
    return None


def is_in_memory(x: Array, inner: Set[Symbol]) -> bool:
    return inner.isdisjoint(x.wire.free) and not is_immediate(x)


def without_padding(x: Array, inner: Set[Symbol]) -> tuple[Array, Shape] | None:
    """If `x` is an array in memory with zeros around it: that array, read beyond its ends, and the margins to them."""
    margins: list[Ix] = []
    while is_zero_padding(x.wire) and not inner.isdisjoint(x.wire.free):
        before, core, _ = x.wire.operands
        if not core.in_bounds() or product(core.shape) == 0:
            return None
        along = x.index[-1] - before.shape[-1]
        margins += [along, core.shape[-1] - 1 - along]
        x = Array(core.wire, core.at((*x.index[:-1], along)), x.shape)
    return (x, tuple(margins)) if margins and is_in_memory(x, inner) else None


def _selection(wire: Wire) -> Array:
    """A concatenation as a choice among its parts. Each is repeated, so that no read is out of bounds."""
    *lead, last = positions(wire.shape)
    result: Array | None = None
    offset: Ix = 0
    for part in (x for x in wire.operands if product(x.shape) != 0):
        try:
            spread = part.reindex(wire.shape, (*lead, (last - offset) % part.shape[-1]))
        except ValueError:
            raise Obstacle("it joins arrays that may be empty") from None
        result = spread if result is None else build.where(build.holds(wire.shape, last - offset), spread, result)
        offset = offset + part.shape[-1]
    if result is None:
        raise Obstacle("it holds an empty array")
    return result
