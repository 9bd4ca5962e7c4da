"""Making an edge in its plainest form, so that reshapes and broadcasts stay in the reindexings."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from hypergraph.index import Floor, Ix, Shape, atoms_of, axis, exact_quotient, linear_in, symbols_of, terms_of
from hypergraph.ops import Op, Position
from hypergraph.wire import Array, Wire


def apply(op: Op, operands: Sequence[Array], batch_rank: int) -> Array:
    """`op`, repeated along the first `batch_rank` axes of the operands.

    The edge gets no batch axis that all operands ignore, and an axis that is read as `i // n` and `i % n`
    becomes two. The array that is returned undoes both, so it has the shape that the caller expects.
    """
    batch = operands[0].shape[:batch_rank]
    if any(x.shape[:batch_rank] != batch or 0 in x.shape for x in operands):
        return Wire(op, operands, batch_rank).array
    reduces = op.reduces and all(x.shape == operands[0].shape for x in operands)
    divides = any(_divides(x.index) for x in operands)
    k = 0
    while k < (operands[0].rank if reduces else batch_rank):
        extent = operands[0].shape[k]
        if k >= batch_rank and extent == 1:
            operands = [x.select(k, 0) for x in operands]
        elif divides and (parts := _factors(_deciding(operands, k), k)):
            operands = [_split(x, k, *parts) for x in operands]
            batch_rank += k < batch_rank
            k = 0
        else:
            k += 1
    fine = operands[0].shape[:batch_rank]
    read = {s for x in operands for part in x.index for s in symbols_of(part)}
    unused = [k for k, n in enumerate(fine) if axis(k, n) not in read]
    for k in reversed(unused):
        operands = [x.select(k, 0) for x in operands]
    result = Wire(op, operands, batch_rank - len(unused)).array
    for k in unused:
        result = result.insert(k, fine[k])
    return result if fine == batch else result.reshape(batch + result.shape[batch_rank:])


def reapply(wire: Wire, operands: Sequence[Array]) -> Array:
    """The edge of `wire` on other operands, with the same target axes and any batch ones."""
    if not wire.op.broadcasts:
        return Wire(wire.op, operands, 0, wire.port).array
    return apply(wire.op, operands, operands[0].rank - (wire.operands[0].rank - wire.batch_rank))


def finest(x: Array) -> Array:
    """The same entries in the same order, with each axis split as far as that removes a division."""
    k = 0
    while k < x.rank:
        x, k = (_split(x, k, *parts), 0) if (parts := _factors([x], k)) else (x, k + 1)
    return x


@lru_cache(1 << 12)
def _divides(index: Shape) -> bool:
    return any(isinstance(a, Floor) for part in index for a in atoms_of(part))


def _deciding(operands: Sequence[Array], number: int) -> list[Array]:
    """The operands whose divisions may split an axis. A mask of blocks does not: tiles follow it along the whole."""
    stored = [x for x in operands if x.dtype != "bool" or not isinstance(x.wire.op, Position)]
    others = [x for x in stored if not _has_blocks(x)]
    return others if len(others) < len(stored) and any(x.uses(number) for x in others) else stored


def _has_blocks(x: Array) -> bool:
    """Whether a mask repeats each entry of its last two axes over a block."""
    if x.dtype != "bool" or len(x.index) < 2:
        return False
    atoms = [[a for monomial, _ in terms_of(part) for a in monomial] for part in x.index[-2:]]
    return all(len(part) == 1 and isinstance(part[0], Floor) for part in atoms)


def _factors(operands: Sequence[Array], number: int) -> tuple[Ix, Ix] | None:
    """A way to split an axis that takes it out of a division, or brings that nearer."""
    if not operands:
        return None
    extent = operands[0].shape[number]
    position = axis(number, extent)
    for atom in (a for x in operands for part in x.index if position in symbols_of(part) for a in atoms_of(part)):
        if isinstance(atom, Floor) and (line := linear_in(atom.top, position)) and line[0] != 0:
            slope, rest = line
            inner = exact_quotient(atom.bottom, -slope if isinstance(slope, int) and slope < 0 else slope)
            outer = None if inner is None else exact_quotient(extent, inner)
            aligned = not isinstance(rest, int) or rest == 0 or slope != 1
            if inner is not None and outer is not None and inner != 1 and outer != 1 and aligned:
                return outer, inner
    return None


def _split(x: Array, k: int, outer: Ix, inner: Ix) -> Array:
    shape = (*x.shape[:k], outer, inner, *x.shape[k + 1 :])
    return x.reindex(shape, lambda *p: (*p[:k], p[k] * inner + p[k + 1], *p[k + 2 :]))
