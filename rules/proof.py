"""Proofs, as data. `rules.checker` decides whether one is right."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.index import Symbol, symbol
from hypergraph.wire import Array, Wire

REACHED = symbol("reached", "loop", (), ())
"""The usual name for the position in an invariant."""


class ProofError(RewriteError):
    """A proof that does not establish what it claims."""


@dataclass(frozen=True)
class Lemma:
    """Two wires of one type have the same normal form. `law` says why that was worth trying.

    The normal form spells both sides out as far as `cuts`, which it takes as unknown arrays, alike
    where earlier steps have shown them equal. With `unroll` it takes each entry and each sum in turn.
    With `defined` it may use that the original graphs are defined, as far as their results need these wires.
    """

    law: str
    left: Wire
    right: Wire
    cuts: frozenset[Wire] = frozenset()
    unroll: bool = False
    defined: bool = False
    write_out: bool = False
    """Whether short sums may be written out where the normal forms still differ."""
    theorem: tuple[str, int] | None = None
    """The name and the parameter of one of `rules.theorems`, which then stands in for the normal form."""


@dataclass(frozen=True)
class Induction:
    """The results of a scan, by induction over its steps.

    `invariants[k]` is the value of carry `k` once the scan has reached position `reached`, or None for a
    carry about which nothing is claimed; the others may be written in terms of those. `claims[k]` is the
    value of result `k`, or None.
    """

    law: str
    scan: Wire
    reached: Symbol
    invariants: tuple[Array | None, ...]
    claims: tuple[Wire | None, ...]
    cuts: frozenset[Wire] = frozenset()
    beside: Wire | None = None
    """A second scan over the same range, whose carries the invariants may read."""
    unroll: bool = False
    """Whether the claims are simply the steps written out."""
    stride: int = 0
    """If not zero, each step of `beside` does what this many steps do, on the same state. It may idle at the end."""
    breaks: tuple[int, ...] = ()
    """With `unroll`: the scan is instead cut at these positions, into scans that each begin where the last ends."""
    aids: tuple[Lemma, ...] = ()
    """Equations within a step, which hold for the values that the carries can have and are known only here.

    Each is applied from left to right, in turn, to what the induction has to show and to the aids before it.
    """


@dataclass(frozen=True)
class Instance:
    """A use of the proof's axiom number `axiom`, with these arrays as its inputs."""

    law: str
    axiom: int
    operands: tuple[Array, ...]


Step = Lemma | Induction | Instance


@dataclass(frozen=True)
class Axiom:
    """An equation between two graphs with the same inputs, taken on the user's word."""

    name: str
    left: Hypergraph
    right: Hypergraph


@dataclass(frozen=True)
class Fact:
    """The sign of every entry of an input or a weight, taken on the user's word."""

    wire: Wire
    sign: Literal["positive", "nonnegative", "negative", "nonpositive", "nonzero"]


@dataclass(frozen=True, eq=False, repr=False)
class Proof:
    """Steps that join each result of `left` to that of `right`, together with congruence."""

    left: Hypergraph
    right: Hypergraph
    steps: tuple[Step, ...] = ()
    conventions: bool = False
    """Whether the graphs are first read as a verdict reads them: see `rules.conventions`."""
    weights: tuple[tuple[Wire, Array], ...] = ()
    """Weights of the right graph, each as an array made from those of the left."""
    draws: tuple[tuple[Wire, Array], ...] = ()
    """Random draws of the right graph, each as a one-to-one reindexing of a draw of the left."""
    facts: tuple[Fact, ...] = ()
    axioms: tuple[Axiom, ...] = ()
    masks: bool = False
    """For a form: whether `finfo.min` in the left graph is read as −∞, where that changes no float result."""
    infinities: tuple[tuple[Wire, int], ...] = ()
    """Inputs and weights that may hold an infinity, each with its sign. All others are finite."""
    constants: tuple[tuple[Wire, Array], ...] = ()
    """Constants of either graph, each with an array that agrees with it to their rounding, and takes its place."""
    empty_rows: bool = False
    """Whether a row that is fully masked keeps its finite fill, so that the others can have −∞ with no assumption."""
    fills: tuple[Fraction, ...] = ()
    """Large negative numbers that are read as `finfo.min` is."""
    notes: tuple[str, ...] = ()
    """What `prove` has to add to the assumptions, such as that the example could not be run."""

    def with_steps(self, steps: Sequence[Step], keep: int = 0) -> Proof:
        """The claim with these steps, and of its axioms the first `keep` and those that the steps use."""
        used = sorted({*range(keep), *(step.axiom for step in steps if isinstance(step, Instance))})
        renumbered = (replace(s, axiom=used.index(s.axiom)) if isinstance(s, Instance) else s for s in steps)
        return replace(self, steps=tuple(renumbered), axioms=tuple(self.axioms[k] for k in used))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write versioned JSON, which `rewrite check` replays."""
        from rules.proof_file import save

        save(self, path)

    def calculation(self, most: int | None = None) -> str:
        """The steps as equations, each with its law. At most `most` different ones are spelled out."""
        from rules.calculation import calculation

        return calculation(self, most)

    def __str__(self) -> str:
        return self.calculation()

    def __repr__(self) -> str:
        return f"Proof({self.left!r} = {self.right!r}; {len(self.steps)} steps)"
