"""How the terms of a sum use a maximum, which decides whether the two can share one pass."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from hypergraph import build as b
from hypergraph.passes.axes import inlined
from hypergraph.wire import Array, Wire


class Dependence(NamedTuple):
    """A value is `rate · r + rest`, or `exp(rate · r) · rest` if `exponential`, with `rest` free of `r`."""

    exponential: bool
    rate: Fraction
    r: Array


def separate(factors: Sequence[Array], names: set[Wire], users: set[Wire]) -> Dependence | None:
    """How a product depends on a wire that goes by any of `names`, if it separates as `exp(rate · r) · rest`.

    `users` holds all the wires that depend on it.
    """

    def of(x: Array) -> Dependence | None:
        if x.wire in names:
            return Dependence(False, Fraction(1), x)
        if not x.wire.is_pointwise:
            return None
        name, operands = x.wire.op.label, inlined(x)
        if name == "contract":
            return product(operands)
        if not (known := of_all(operands)):
            return None
        first, others = known[0], [y for y in operands[x.wire.op.selects or slice(None)] if y.wire not in users]
        if name in ("copy", "detach") or (name == "cast" and "float" in x.dtype):
            return first
        if name == "exp" and not first.exponential:
            return first._replace(exponential=True)
        if name == "add" and not any(p.exponential for p in known):
            return first._replace(rate=sum((p.rate for p in known), Fraction(0)))
        neutral = 0 if first.exponential else float("-inf")
        if name in ("add", "where") and len(set(known)) == 1 and all(b.value_of(y) == neutral for y in others):
            return first if operands[0].wire not in users or name == "add" else None
        return None

    def of_all(operands: Sequence[Array]) -> list[Dependence]:
        """For the operands that depend on it. Empty unless all of them separate, and read it alike."""
        parts = [of(y) for y in operands if y.wire in users]
        known = [p for p in parts if p]
        return known if len(known) == len(parts) and len({p.r for p in known}) == 1 else []

    def product(operands: Sequence[Array]) -> Dependence | None:
        if not (known := of_all(operands)):
            return None
        if all(p.exponential for p in known):
            return known[0]._replace(rate=sum((p.rate for p in known), Fraction(0)))
        rate = known[0].rate
        for value in (b.value_of(y) for y in operands if y.wire not in users):
            if not isinstance(value, Fraction):
                return None
            rate *= value
        return known[0]._replace(rate=rate) if len(known) == 1 else None

    found = product(factors)
    return found if found and found.exponential and found.rate < 0 else None
