"""What the laws of folds share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import positions
from hypergraph.passes.batch import Unbatchable, batched
from hypergraph.passes.loop import Loop
from hypergraph.wire import Array, Wire, walk
from rules.proof import REACHED, Induction, Step


class Rewritten(NamedTuple):
    """Each result of a scan with an equal wire, and the steps that show it."""

    equal: list[tuple[Wire, Wire]]
    steps: list[Step]


class NoLaw(Exception):
    """Why a law does not apply to a fold."""


def folds_in(roots: Iterable[Wire]) -> list[Wire]:
    """The outermost scans that take single steps from zero and carry something, inputs first."""
    scans = dict.fromkeys(w.sibling(0) for w in walk(roots) if isinstance(w.op, ops.Scan))
    return [w for w in scans if _is_fold(Loop.of(w).op) and not w.in_loop]


def _is_fold(op: ops.Scan) -> bool:
    return op.step == 1 and op.carries > 0 and op.lows == (0,) and len(op.highs) == 1


def by_induction(step: Induction) -> Rewritten:
    return Rewritten([(step.scan.sibling(k), claim) for k, claim in enumerate(step.claims) if claim], [step])


def body_of(scan: Wire) -> list[Wire]:
    """The wires of a step, inputs first."""
    start = Loop.of(scan).op.start
    return [w for w in walk(scan.inputs, lambda w: start not in w.free) if start in w.free]


def at_last_step(states: Array, first: Array) -> Array:
    """An invariant, from the state after each step and the state before any."""
    step = positions(states.shape)[0]
    latest = b.pointwise("and", *(b.holds(states.shape, sign * (REACHED.ix - 1 - step)) for sign in (1, -1)))
    return b.where(b.holds(first.shape, -REACHED.ix), first, b.reduce("sum", b.where(latest, states, 0), [0]))


def all_steps(loop: Loop, arrays: Sequence[Array], given: Mapping[Wire, Array]) -> list[Array]:
    """Arrays of one step, with a new first axis that runs over all steps. `given` has that for some wires."""
    try:
        return batched(arrays, loop.op.highs[0], given, loop.op.start)
    except Unbatchable as error:
        raise NoLaw(f"its step has a {error.wire.op.label} that cannot run for all steps at once") from None
