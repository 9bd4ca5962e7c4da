"""Terms that only route wires."""

from __future__ import annotations

from collections.abc import Sequence

from hypergraph.errors import AxisError
from hypergraph.terms.arrays import add
from hypergraph.terms.term import Operand, Parallel, Rearrangement, Term, term_of


def identity(count: int = 1) -> Term:
    return Rearrangement(tuple(range(count)), count)


def rearrange(mapping: Sequence[int], count: int) -> Term:
    """As a tuple, but over `count` wires, so that the last ones can be discarded."""
    return Rearrangement(tuple(mapping), count)


def fork(*branches: Operand) -> Term:
    """Give the same inputs to every branch. One that takes fewer gets the first of them."""
    parts = tuple(map(term_of, branches))
    copies = tuple(k for part in parts for k in range(part.arity[0]))
    return copies @ Parallel(parts)


def residual(branch: Operand) -> Term:
    """Add the first input to the first output."""
    if 0 in term_of(branch).arity:
        raise AxisError("a residual branch needs an input and an output")
    return fork(identity(), branch) @ add()
