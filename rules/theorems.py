"""Three facts that the normal form cannot derive, and that the checker therefore trusts, in the proofs of forms only.

Each is a function from the left side of a step to its right side. The checker calls it again, and compares.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import apply, reapply
from hypergraph.dtypes import LOWEST
from hypergraph.index import nonnegative, product
from hypergraph.passes.axes import inlined, keep, used
from hypergraph.wire import Array, Wire, walk
from rules.block_masks import with_tables
from rules.normal.normaliser import Normaliser
from rules.normal.terms import ONE, TooHard
from rules.proof import Lemma
from rules.signs import SignAnalysis

GROUPS, UNDERFLOW, BLOCKS = "groups", "underflow", "blocks"
STATEMENTS = {
    GROUPS: "the k largest entries lie in the k groups with the largest maxima",
    UNDERFLOW: "a weight that a test at run time shows to underflow to zero is left out",
    BLOCKS: "a mask of positions agrees with its tables of blocks, which were worked out entry by entry",
}
_FILL = -8192
"""A number that is no greater than this is a mask's fill. Every float datatype holds it exactly."""


def holds(step: Lemma) -> bool:
    """Whether a step is a use of the theorem that it names."""
    match step.theorem:
        case (name, size) if name == GROUPS:
            right = top_by_groups(step.left, size)
        case (name, _) if name == UNDERFLOW:
            right = without_underflow(step.left, step.cuts)
        case (name, _) if name == BLOCKS:
            right = with_tables(step.left)
        case _:
            right = None
    return right is not None and b.materialise(right) is step.right


def top_by_groups(wire: Wire, size: int) -> Array | None:
    """A top-k, as that of the entries in the `k` groups of some size whose maxima are largest.

    An entry of any other group has `k` maxima at least as large. Entries beyond the last whole group always take part.
    The groups come in order of their maxima, so ties go to the earlier entry only if there is one group.
    """
    op = wire.op
    if not isinstance(op, ops.TopK) or (op.stable and op.k != 1):
        return None
    (x,), (extent,), batch = wire.operands, wire.targets, wire.shape[:-1]
    if not isinstance(op.k, int) or not isinstance(extent, int) or size < 1 or not 0 < op.k <= extent // size:
        return None
    count, rest = divmod(extent, size)
    groups = x.narrow(-1, 0, count * size).reshape((*batch, count, size))
    if op.nan_last:
        groups = b.where(b.pointwise("isnan", groups), -math.inf, groups)
    best = apply(op, [b.reduce("max", groups, [-1])], len(batch))
    members = b.add(b.mul(best, size).insert(-1), b.arange(size)).reshape((*batch, op.k * size))
    members = b.concat([members, b.add(b.arange(rest), count * size).expand((*batch, rest))], -1)
    return b.take_along(members, apply(op, [b.take_along(x, members, -1)], len(batch)), -1)


class _Masked(NamedTuple):
    """Entries are at most `bound`, at most `bound − depth` outside `visible`, and at least `−bound` in `shown`."""

    visible: Array
    shown: Array
    bound: Array
    depth: float


def without_underflow(wire: Wire, cuts: Collection[Wire] = ()) -> Array | None:
    """A softmax or log-sum-exp, with −∞ for the entries that a large finite number masks, in rows where that is exact.

    This is a fact about floats. If a row has a shown entry and `bound < depth / 4`, each masked entry lies over
    2,000 below the row's maximum, and its exponential is zero in every datatype. Any other row stays as it is.
    """
    if not isinstance(wire.op, ops.Defined) or wire.op.name not in ("softmax", "logsumexp"):
        return None
    (x,) = wire.operands
    visible, shown, bound, depth = _split(x, cuts)
    if depth == math.inf or not visible.uses(x.rank - 1):
        return None
    exact = b.pointwise("lt", bound, int(min(depth / 4, 2**60)))
    exact = b.pointwise("and", exact, _occupied(shown, cuts).insert(-1))
    kept = b.pointwise("or", visible, b.pointwise("not", exact))
    return reapply(wire, [b.where(kept, x, -math.inf)])


def _split(x: Array, cuts: Collection[Wire]) -> _Masked:
    wire, name, value = x.wire, x.wire.op.label, b.value_of(x)
    if value is not None and float(value) <= _FILL:
        nowhere = b.constant(0, "bool", x.shape)
        return _Masked(nowhere, nowhere, b.constant(0, "float32"), -float(value))
    cone = list(walk([wire], lambda w: w in cuts or not w.is_pointwise or w.dtype not in LOWEST))
    fills = any(w not in cuts and (c := b.value_of(w.array)) is not None and float(c) <= _FILL for w in cone)
    given = [w for w in cone if w in cuts or isinstance(w.op, ops.Input)]
    if wire not in cuts and wire.is_pointwise and (fills or given) and (found := _split_edge(name, inlined(x), cuts)):
        return found
    # An argument that all the heads share is taken for a mask of zeros and fills.
    is_shared = bool(given) and len(used(x)) < sum(n != 1 for n in x.shape)
    if fills or (is_shared and x.uses(x.rank - 1)):
        visible = b.pointwise("not", b.pointwise("le", x, _FILL))
        bound = b.pointwise("maximum", _extreme("max", x), -_FILL // 8)
        return _Masked(visible, b.pointwise("le", _FILL // 8, x), bound, -_FILL)
    everywhere = b.constant(1, "bool", x.shape)
    return _Masked(everywhere, everywhere, _magnitude(x, cuts), math.inf)


def _split_edge(name: str, operands: Sequence[Array], cuts: Collection[Wire]) -> _Masked | None:
    if name in ("copy", "cast") and operands[0].dtype in LOWEST:
        return _split(operands[0], cuts)
    if name in ("add", "where", "maximum", "clamp_min"):
        values = operands[1:] if name == "where" else operands
        visible, shown, bounds, depths = zip(*(_split(x, cuts) for x in values), strict=True)

        def joined(masks: Sequence[Array]) -> Array:
            if name == "where":
                masks = [_logic("and", operands[0], masks[0]), _logic("and", b.pointwise("not", operands[0]), masks[1])]
            return _logic("and" if name == "add" else "or", *masks)

        return _Masked(joined(visible), joined(shown), _total(bounds), min(depths))
    if name == "contract" and len(operands) == 2:
        for factor, x in (operands, operands[::-1]):
            if (scale := b.value_of(factor)) is not None and 0 < float(scale) < math.inf:
                found = _split(x, cuts)
                found = found._replace(bound=b.mul(found.bound, scale), depth=found.depth * float(scale))
                return found if found.depth >= -_FILL / 2 else None
    return None


def _magnitude(x: Array, cuts: Collection[Wire]) -> Array:
    """At least the size of every entry, or NaN if one is NaN. It is found without computing a large array."""
    wire, op = x.wire, x.wire.op
    if (value := b.value_of(x)) is not None:
        return b.constant(abs(float(value)), "float32")
    if wire in cuts or not wire.operands or wire.dtype not in LOWEST:
        return _largest(x)
    if isinstance(op, ops.Contract):
        # The factors of a matrix product are small beside it, so they are measured.
        sizes = (_largest(y) if wire.targets else _magnitude(y, cuts) for y in wire.operands)
        return b.mul(*sizes, product(wire.targets))
    if op.selects is not None or op.label in ("add", "cast", "abs", "relu"):
        return _total([_magnitude(y, cuts) for y in wire.operands[op.selects or slice(None)]])
    if isinstance(op, ops.Map) and op.function.slope > 0 and op.function.parity < 0:
        return b.pointwise(op.name, _magnitude(wire.operands[0], cuts))
    return _largest(x)


def _largest(x: Array) -> Array:
    return b.pointwise("maximum", _extreme("max", x), b.neg(_extreme("min", x)))


def _extreme(name: str, x: Array) -> Array:
    """Of all the entries, as a float32 that no gradient passes through."""
    x = keep(x, sorted(used(x)))
    return b.pointwise("detach", b.cast(b.reduce(name, x, range(x.rank)), "float32"))


def _total(bounds: Sequence[Array]) -> Array:
    return b.add(*([x for x in bounds if b.value_of(x) != 0] or bounds))


def _logic(name: str, *masks: Array) -> Array:
    return functools.reduce(functools.partial(b.pointwise, name), masks)


def _occupied(mask: Array, cuts: Collection[Wire]) -> Array:
    """For each row, a test that holds only if it has a true entry. It looks at no more entries than it must."""
    if is_never_empty(mask, cuts):
        return b.constant(1, "bool", mask.shape[:-1])
    if (diagonal := _diagonal(mask)) is not None and mask.uses(mask.rank - 2):
        return b.pointwise("or", diagonal, mask.select(-1, 0))
    return b.reduce("max", mask, [-1])


def _diagonal(mask: Array) -> Array | None:
    """In each row, the entry that is as far from the end as the row is."""
    if mask.rank < 2 or not nonnegative(ahead := mask.shape[-1] - mask.shape[-2]):
        return None
    return mask.reindex(mask.shape[:-1], lambda *p: (*p, p[-1] + ahead))


def is_never_empty(mask: Array, cuts: Collection[Wire] = ()) -> bool:
    """Whether each row of a mask certainly holds somewhere."""
    floats = (w for w in walk([mask.wire], lambda w: w.dtype in LOWEST) if w.dtype in LOWEST)
    if next(floats, None) is not None:  # A NaN does not equal itself.
        return False
    normaliser = Normaliser(frozenset(cuts), lambda w: w, SignAnalysis())
    try:
        rows = filter(None, [_diagonal(mask), b.reduce("max", mask, [-1])])
        return any(all(normaliser.read(x, at, False) is ONE for at, _ in normaliser.points(x.shape)) for x in rows)
    except TooHard:
        return False
