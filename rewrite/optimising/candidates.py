"""What a search finds, before the checker has seen it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hypergraph.wire import Array, Wire, replace
from rules.proof import Induction, Instance, Lemma, Step


@dataclass(frozen=True)
class Candidate:
    """Wires equal to some roots, and the steps that show it."""

    roots: tuple[Wire, ...]
    steps: tuple[Step, ...]


def instances(steps: Sequence[Step], real: Mapping[Wire, Wire]) -> Iterator[Step]:
    """Steps that were derived on blank leaves, about the real wires that those stand for."""
    mentioned: list[Wire] = []
    for step in steps:
        if isinstance(step, Lemma):
            mentioned += [step.left, step.right, *step.cuts]
        elif isinstance(step, Induction):
            mentioned += [step.scan, *(x.wire for x in step.invariants if x), *step.cuts]
            mentioned += filter(None, (*step.claims, step.beside))
        else:
            mentioned += (x.wire for x in step.operands)
    image = replace(mentioned, real)
    inputs = frozenset(w for w in real.values() if w.operands)
    for step in steps:
        if isinstance(step, Instance):
            yield dataclasses.replace(
                step, operands=tuple(Array(image[x.wire], x.index, x.shape) for x in step.operands)
            )
            continue
        cuts = inputs | {image[w] for w in step.cuts}
        if isinstance(step, Lemma):
            yield dataclasses.replace(step, left=image[step.left], right=image[step.right], cuts=cuts)
        else:
            invariants = tuple(x and Array(image[x.wire], x.index, x.shape) for x in step.invariants)
            claims = tuple(w and image[w] for w in step.claims)
            scan, beside = image[step.scan], step.beside and image[step.beside]
            step = dataclasses.replace(step, aids=tuple(a for a in instances(step.aids, real) if isinstance(a, Lemma)))
            yield dataclasses.replace(step, scan=scan, invariants=invariants, claims=claims, cuts=cuts, beside=beside)
