"""What a search finds, before the checker has seen it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hypergraph.wire import Array, Wire, ordered, replace
from rules.proof import Induction, Instance, Lemma, Step


@dataclass(frozen=True)
class Candidate:
    """Wires equal to some roots, and the steps that show it."""

    roots: tuple[Wire, ...]
    steps: tuple[Step, ...]


def substituted(roots: Sequence[Wire], change: Mapping[Wire, Wire]) -> tuple[Wire, ...]:
    """The roots with some wires swapped for equal ones, in which the same wires are swapped again."""

    def needs(wire: Wire) -> Sequence[Wire]:
        return (change[wire],) if change.get(wire, wire) is not wire else wire.inputs

    image: dict[Wire, Wire] = {}
    for wire in ordered(roots, needs):
        # A wire that is met again on the way to its own replacement stays as it was, which is equal too.
        inputs = [image.get(w, w) for w in needs(wire)]
        image[wire] = inputs[0] if change.get(wire, wire) is not wire else wire.with_inputs(inputs)
    return tuple(image[root] for root in roots)


def instances(steps: Sequence[Step], real: Mapping[Wire, Wire]) -> Iterator[Step]:
    """Steps that were derived on blank leaves, about the real wires that those stand for."""
    image = replace([w for step in steps for w in _wires(step)], real)
    inputs = frozenset(w for w in real.values() if w.operands)

    def moved(value: Any) -> Any:
        match value:
            case Wire():
                return image[value]
            case Array():
                return Array(image[value.wire], value.index, value.shape)
            case tuple():
                return tuple(map(moved, value))
            case frozenset():  # The cuts, which now stop where the blanks did too.
                return inputs.union(map(moved, value))
            case Lemma() | Induction() | Instance():
                return dataclasses.replace(value, **{name: moved(field) for name, field in vars(value).items()})
        return value

    return map(moved, steps)


def _wires(value: Any) -> Iterator[Wire]:
    """Those in the fields of a step, at any depth."""
    if isinstance(value, Wire | Array):
        yield value if isinstance(value, Wire) else value.wire
    elif isinstance(value, tuple | frozenset | Step):
        for field in vars(value).values() if isinstance(value, Step) else value:
            yield from _wires(field)
