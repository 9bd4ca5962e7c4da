"""The laws of recurrences. Each gives steps for the checker, which trusts none of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import reapply
from hypergraph.definitions import along
from hypergraph.index import nonnegative, positions
from hypergraph.passes.axes import inlined, slid, used
from hypergraph.passes.batch import Unbatchable, batched
from hypergraph.passes.users import downstream
from hypergraph.wire import Array, Wire, replace, walk
from rules.declare import lemma
from rules.induction import Loop
from rules.proof import REACHED, Induction, Lemma, Step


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


def _by(step: Induction, claims: Sequence[Array]) -> Rewritten:
    return Rewritten([(step.scan.sibling(k), b.materialise(x)) for k, x in enumerate(claims)], [step])


def unrolled(scan: Wire) -> Rewritten:
    """A fold of a fixed length is its steps, written out."""
    loop = Loop.of(scan)
    claims = loop.unrolled()
    wires = tuple(map(b.materialise, claims))
    return _by(Induction("folds: unrolling", scan, REACHED, (None,) * loop.op.carries, wires, unroll=True), claims)


def _body(scan: Wire) -> list[Wire]:
    """The wires of a step, inputs first."""
    start = Loop.of(scan).op.start
    return [w for w in walk(scan.inputs, lambda w: start not in w.free) if start in w.free]


def _remade(scan: Wire, image: Mapping[Wire, Wire], steps: list[Step]) -> Rewritten:
    return Rewritten([(x.wire, image[scan].sibling(x.wire.port)) for x in Loop.of(scan).results if steps], steps)


def unfused(scan: Wire) -> Rewritten:
    """`fold(step∘f) = fold(step)∘map(f)`: what a step computes from its input alone is done for all steps first."""
    loop, inside = Loop.of(scan), _body(scan)
    stateful = downstream(inside, [w for w in inside if not w.op.broadcasts])
    read = dict.fromkeys(w for v in (*(w for w in inside if w in stateful), scan) for w in v.inputs)
    mapped = [w for w in read if w.in_loop and w not in stateful and w.op != ops.Map("copy")]
    whole = all_steps(loop, [w.array for w in mapped], {})
    change = {w: b.materialise(x.select(0, loop.op.start.ix)) for w, x in zip(mapped, whole, strict=True)}
    outside = frozenset(v for w in inside for v in w.inputs if not v.in_loop and v.operands)
    steps: list[Step] = [Lemma("folds: map fusion", old, new, outside) for old, new in change.items()]
    return _remade(scan, replace([scan], change), steps)


def fused(scan: Wire) -> Rewritten:
    """The same law from right to left, for arrays that are far larger than what they are made from."""
    start, image, steps = Loop.of(scan).op.start, dict[Wire, Wire](), list[Step]()

    def in_step(x: Array) -> Array:
        if x.wire.in_loop or start not in x.free or not _is_outer_product(x.wire.array):
            return x
        part = slid(x)
        return part.over(reapply(part.wire, [in_step(y) for y in part.wire.operands]))

    for wire in _body(scan):
        operands = [in_step(x) for x in wire.operands]
        new = Wire(wire.op, operands, wire.degree, wire.port)
        if new is not wire:
            steps.append(lemma("folds: map fusion", wire, new))
        image[wire] = new.with_inputs(image.get(w, w) for w in new.inputs)
    return _remade(scan, {scan: scan.with_inputs(image.get(w, w) for w in scan.inputs)}, steps)


def _is_outer_product(x: Array) -> bool:
    """Whether pointwise edges make an array from others that each lack some of its axes."""
    if not x.wire.is_pointwise:
        return False
    return all(used(y) != used(x) or _is_outer_product(y) for y in inlined(x))


def closed(scan: Wire) -> Rewritten:
    """With `s′ = a·s + b`, each state is a sum over the earlier steps, weighted by the products of `a` since."""
    form = _closed_form(Loop.of(scan))
    claims = tuple(map(b.materialise, form.results))
    return _by(Induction("folds: closed form", scan, REACHED, form.invariants, claims, form.cuts), form.results)


class _Closed(NamedTuple):
    results: list[Array]
    invariants: tuple[Array, ...]
    cuts: frozenset[Wire]


def _closed_form(loop: Loop) -> _Closed:
    (count,) = loop.op.highs
    if not nonnegative(count - 1):
        raise NoLaw("it may have no steps")
    given: dict[Wire, Array] = {}
    lasts, invariants, cuts = [], [], set[Wire]()
    for first, slot, following in zip(loop.first, loop.carries, loop.following, strict=True):
        gain, addend = _affine(following, slot, loop)
        (addends,) = all_steps(loop, [addend], {})
        if gain is None:
            after, before = (b.add(first, _earlier(addends, lag)) for lag in (0, 1))
        else:
            since, ever = _decays(all_steps(loop, [gain], {})[0], cuts)
            after = b.add(b.mul(ever, first), _earlier(addends, 0, since))
            before = b.concat([first.insert(0), after.narrow(0, 0, count - 1)], 0)
        given |= {slot.wire: before} | ({following.wire: after} if following.is_whole and following != slot else {})
        lasts.append(after.select(0, count - 1))
        invariants.append(at_last_step(after, first))
    outputs = all_steps(loop, [x.select(0, 0) for x in loop.outputs], given)
    start = loop.op.start
    inside = (w for w in walk(loop.wire.inputs, lambda w: start not in w.free) if start not in w.free)
    return _Closed([*lasts, *outputs], tuple(invariants), frozenset({*cuts, *(w for w in inside if w.operands)}))


def at_last_step(states: Array, first: Array) -> Array:
    """An invariant, from the state after each step and the state before any."""
    step = positions(states.shape)[0]
    latest = b.pointwise("and", *(b.holds(states.shape, sign * (REACHED.ix - 1 - step)) for sign in (1, -1)))
    return b.where(b.holds(first.shape, -REACHED.ix), first, b.reduce("sum", b.where(latest, states, 0), [0]))


def _earlier(addends: Array, lag: int, weights: Array | None = None) -> Array:
    """For each step, the sum over the steps that are at least `lag` before it. `weights` has those last."""
    spread = addends.move(0, -1).insert(0, addends.shape[0])
    at = positions(spread.shape)
    reached = b.holds(spread.shape, at[0] - at[-1] - lag)
    return b.contract([b.where(reached, weights or b.constant(1, spread.dtype, spread.shape), 0), spread], 1)


def _decays(gains: Array, cuts: set[Wire]) -> tuple[Array, Array]:
    """The products of the gains after step `j` up to step `t`, at `[t, ..., j]`, and those from the start."""
    logarithmic = gains.wire.op == ops.Map("exp")
    name, unit = ("cumsum", 0) if logarithmic else ("cumprod", 1)
    x = inlined(gains)[0] if logarithmic else gains
    spread = x.insert(-1, x.shape[0])
    at = positions(spread.shape)
    running = [along(name, y, 0) for y in (b.where(b.holds(spread.shape, at[0] - at[-1] - 1), spread, unit), x)]
    cuts.update(y.wire for y in running)
    since, ever = (b.pointwise("exp", y) if logarithmic else y for y in running)
    return since, ever


def _affine(x: Array, slot: Array, loop: Loop) -> tuple[Array | None, Array]:
    """`(a, b)` such that `x = a·slot + b`, where neither depends on any carry. None stands for one."""
    stateful = {y.wire for y in loop.carries}
    for wire in walk([x.wire], lambda w: loop.op.start not in w.free):
        stateful.update([wire] * (not stateful.isdisjoint(wire.inputs)))
    zero, one = (b.constant(value, x.dtype, x.shape) for value in (0, 1))

    def combined(name: str, parts: Sequence[Array]) -> Array:
        kept = [y for y in parts if y != (zero if name == "add" else one)] or parts[:1]
        return kept[0] if len(kept) == 1 else b.add(*kept) if name == "add" else zero if zero in kept else b.mul(*kept)

    def split(y: Array) -> tuple[Array, Array]:
        if y == slot or y.wire not in stateful:
            return (one, zero) if y == slot else (zero, y)
        name, operands = y.wire.op.label, inlined(y) if y.wire.op.broadcasts else []
        moving = [z for z in operands if z.wire in stateful]
        if name in ("add", "copy"):
            gains, addends = zip(*map(split, operands), strict=True)
            return combined("add", gains), combined("add", addends)
        if name == "contract" and len(moving) == 1 and moving[0].rank == y.rank:
            factors, (gain, addend) = [z for z in operands if z.wire not in stateful], split(moving[0])
            return combined("mul", [*factors, gain]), combined("mul", [*factors, addend])
        if name == "where" and operands[0].wire not in stateful:
            (a, c), (p, q) = map(split, operands[1:])
            return b.where(operands[0], a, p), b.where(operands[0], c, q)
        raise NoLaw("its step is not a(x)·s + b(x) in each entry of the state")

    if "float" not in x.dtype:
        raise NoLaw(f"its state is {x.dtype}")
    gain, addend = split(x)
    return None if gain == one else gain, addend


def all_steps(loop: Loop, arrays: Sequence[Array], given: Mapping[Wire, Array]) -> list[Array]:
    """Arrays of one step, with a new first axis that runs over all steps. `given` has that for some wires."""
    try:
        return batched(arrays, loop.op.highs[0], given, loop.op.start)
    except Unbatchable as error:
        raise NoLaw(f"its step has a {error.wire.op.label} that cannot run for all steps at once") from None
