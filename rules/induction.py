"""What must hold for an `Induction` step to be right."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import Ix, Symbol, axis, linear_in, nonnegative, symbol
from hypergraph.passes.loop import Loop
from hypergraph.passes.transform import moved
from hypergraph.wire import Array, Wire, walk
from rules.proof import Induction, Lemma, ProofError
from rules.stepping import MAX_UNROLLED, in_parts, instances, one_step, part_of, written_out

_RUNNING = {"cumsum": (b.add, 0), "cumprod": (b.mul, 1)}


class Obligation(NamedTuple):
    """Two arrays that must be equal wherever all of `given` are non-negative."""

    what: str
    left: Array
    right: Array
    given: frozenset[Ix] = frozenset()
    cuts: frozenset[Wire] | None = None
    """None for those of the induction."""


def obligations(step: Induction) -> Iterator[Obligation]:
    def aided(duty: Obligation, aids: Sequence[Lemma]) -> Obligation:
        left, right = duty.left, duty.right
        for aid in aids:
            left, right = _replaced([left, right], {aid.left: aid.right.array}, duty.cuts or step.cuts)
        return duty._replace(left=left, right=right)

    for k, aid in enumerate(step.aids):
        if aid.left.type != aid.right.type or any(isinstance(w.op, ops.Position) for w in (aid.left, aid.right)):
            raise ProofError(f"the sides of aid {k} have different types")
        require_values(aid.left.free ^ aid.right.free)
        yield aided(Obligation(f"aid {k}", aid.left.array, aid.right.array, cuts=aid.cuts), step.aids[k + 1 :])
    yield from (aided(duty, step.aids) for duty in _goals(step))


def _goals(step: Induction) -> Iterator[Obligation]:
    loop, guide = checked(step.scan), checked(step.beside or step.scan)
    if len(step.invariants) != loop.op.carries or len(step.claims) != len(loop.results):
        raise ProofError("an induction needs an invariant for each carry and a claim for each result")
    claims = {port: w.array for port, w in enumerate(step.claims) if w is not None}
    for port, x in claims.items():
        is_endless = isinstance(x.wire.op, ops.Position)
        is_inside = not x.free.isdisjoint({*loop.op.symbols, *guide.op.symbols, step.reached})
        if is_endless or is_inside or x.type != loop.results[port].type:
            raise ProofError(f"claim {port} does not fit its result")
    if step.unroll:
        written = in_parts(loop, step.breaks) if step.breaks else written_out(loop)
        unlike = (port for port, x in claims.items() if x.wire is not b.materialise(written[port]))
        if step.beside or next(unlike, None) is not None:
            raise ProofError("its claims are not the scan written out")
    elif step.beside is None:
        yield from _inductive(step, loop, loop, claims)
    elif not step.scan.free.isdisjoint(guide.op.symbols) or not step.beside.free.isdisjoint(loop.op.symbols):
        raise ProofError("neither scan may lie inside the other")
    elif step.stride:
        yield from _covered(step, loop, guide, claims)
    elif (loop.op.lows, loop.op.highs) != (guide.op.lows, guide.op.highs) or None in step.invariants:
        raise ProofError("an induction beside a second scan needs one range for both, and every invariant")
    elif loop.op.step == guide.op.step:
        body = one_step(loop, guide.op.start.ix, _unknown(loop), guide.op.length)
        count = loop.op.carries
        alongside = Loop(guide.op, loop.first, _unknown(loop), tuple(body[:count]), tuple(body[count:]), loop.results)
        yield from _inductive(step, alongside, guide, claims)
    else:
        yield from _tiled(step, loop, guide, claims)


def require_values(symbols: Iterable[Symbol]) -> None:
    """What holds for every value of a counter says nothing about the rest if its range may be empty."""
    for s in symbols:
        if s.kind != "size" and not all(nonnegative(high - low) for high in s.highs for low in s.lows):
            raise ProofError(f"only one side depends on {s.name}, whose range may be empty")


def checked(scan: Wire) -> Loop:
    """A loop in which the step's symbols and carries can mean only its own."""
    loop = Loop.of(scan)
    if not scan.free.isdisjoint(loop.op.symbols):
        raise ProofError("a scan has the name of one around it")
    inside = walk(scan.inputs, lambda w: loop.op.start not in w.free)
    if any(isinstance(w.op, ops.Carry) and w.op.loop is loop.op.start and w.array not in loop.carries for w in inside):
        raise ProofError("a scan reads a carry that it does not have")
    return loop


def _unknown(loop: Loop) -> tuple[Array, ...]:
    """Leaves for the carries that cannot be taken for those of any other scan."""
    return tuple(b.carry(loop.op, -1 - k, x) for k, x in enumerate(loop.first))


def _tiled(step: Induction, loop: Loop, tiles: Loop, claims: Mapping[int, Array]) -> Iterator[Obligation]:
    """Two scans are equal if they start alike, and each step of one does what the steps that it covers do."""
    if loop.op.step != 1 or [x.type for x in loop.results] != [x.type for x in tiles.results]:
        raise ProofError("only a scan of single steps can be split, and only into one with results of the same types")
    if loop.op.carries != tiles.op.carries or any(x != tiles.results[port] for port, x in claims.items()):
        raise ProofError("the claims of a split scan must be the results of its tiles")
    for k, (ours, theirs) in enumerate(zip(loop.first, tiles.first, strict=True)):
        yield Obligation(f"carry {k} at the start", ours, theirs)
    inner = part_of(loop, f"{tiles.op.name}_step", tiles.op.start.ix, tiles.op.length, tiles.carries)
    body = dict(enumerate([*tiles.following, *tiles.outputs]))
    is_shadowed = any(not x.free.isdisjoint(inner.op.symbols) for x in (*loop.results, *tiles.results))
    if is_shadowed or None in step.invariants:
        raise ProofError("a scan has the name of one around it")
    if any(step.reached in x.free for x in body.values()):
        raise ProofError("the position of an invariant must be a new loop symbol with no bounds")
    yield from _inductive(step, inner, inner, body)


def _covered(step: Induction, loop: Loop, blocks: Loop, claims: Mapping[int, Array]) -> Iterator[Obligation]:
    """Two scans have one state if each step of `blocks` takes `stride` steps of the loop, and any further one none."""
    stride, count = step.stride, loop.op.carries
    if any(op.step != 1 or op.lows != (0,) or len(op.highs) != 1 for op in (loop.op, blocks.op)):
        raise ProofError("only scans of single steps from zero can cover one another")
    (steps,), (available,) = loop.op.highs, blocks.op.highs
    fits = nonnegative(available - steps) if stride == 1 else 1 < stride <= MAX_UNROLLED and steps == stride * available
    if not fits or not nonnegative(steps):
        raise ProofError(f"{available} steps do not cover {steps} in blocks of {stride}")
    if step.invariants != blocks.carries or [x.type for x in loop.first] != [x.type for x in blocks.first]:
        raise ProofError("a scan that covers another must have its carries")
    if any(x != blocks.results[port] for port, x in claims.items() if port < count):
        raise ProofError("the last state of a covered scan must be that of its blocks")
    for k, (ours, theirs) in enumerate(zip(loop.first, blocks.first, strict=True)):
        yield Obligation(f"carry {k} at the start", ours, theirs)

    block = (loop if stride == 1 else blocks).op.start.ix
    at_once, state = one_step(blocks, block, blocks.carries), list(blocks.carries)
    outputs = zip(blocks.results[count:], at_once[count:], strict=True)
    current = {x.wire: _spliced(x, part, 0, block) for x, part in outputs}
    for position in (stride * block + k for k in range(stride)):
        values = one_step(loop, position, state)
        state = values[:count]
        for port in (port for port in claims if port >= count):
            (claimed,) = _replaced([claims[port].narrow(0, position, 1)], current, step.cuts)
            yield Obligation(f"output {port - count} of a step", values[port], claimed)
    for k in range(count):
        yield Obligation(f"carry {k} after a block", state[k], at_once[k])
    if stride == 1 and available != steps:
        beyond = symbol(f"{blocks.op.name}_idle", "loop", (steps,), (available - 1,))
        if beyond in step.scan.free | blocks.wire.free:
            raise ProofError("a scan has the name of one around it")
        for k, x in enumerate(one_step(blocks, beyond.ix, blocks.carries)[:count]):
            yield Obligation(f"carry {k} after an idle step", x, blocks.carries[k])


def _spliced(x: Array, part: Array, number: int, start: Ix) -> Array:
    """`x`, with `part` in the place of its entries from `start` on along an axis."""
    stop = start + part.shape[number]
    return b.concat([x.narrow(number, 0, start), part, x.narrow(number, stop, x.shape[number] - stop)], number)


def _inductive(step: Induction, loop: Loop, guide: Loop, claims: Mapping[int, Array]) -> Iterator[Obligation]:
    """The invariants may read the carries of `guide`: another scan's, or those of `loop` that have no invariant."""
    op, reached, count = loop.op, step.reached, len(loop.first)
    known = {k: x for k, x in enumerate(step.invariants) if x is not None}
    loose = [k for k in range(guide.op.carries) if guide is not loop or k not in known]
    outside = frozenset[Symbol]().union(*(x.free for x in (*loop.results, *guide.results)))
    if reached.kind != "loop" or reached.lows or reached.highs or reached in outside:
        raise ProofError("the position of an invariant must be a new loop symbol with no bounds")

    def state(position: Ix, values: Sequence[Array]) -> dict[int, Array]:
        given = {guide.carries[k].wire: values[k] for k in loose}
        return dict(zip(known, instances(list(known.values()), {reached: position}, given), strict=True))

    for k, x in state(0, guide.first).items():
        # Apart from the loose carries, an invariant may not look at the step that is being taken.
        (probe,) = instances([known[k]], {}, {guide.carries[j].wire: guide.first[j] for j in loose})
        if x.type != loop.first[k].type or not probe.free.isdisjoint(loop.op.symbols):
            raise ProofError(f"invariant {k} does not fit its carry")
        require_values(probe.free - outside)
    for low in op.lows:
        latest = frozenset(low - other for other in op.lows)
        for k, x in state(low, guide.first).items():
            yield Obligation(f"invariant {k} at the start", x, loop.first[k], latest)

    before = {loop.carries[k].wire: x for k, x in state(op.start.ix, guide.carries).items()}
    body = instances([*loop.following, *loop.outputs], {}, before)
    after = state(op.start.ix + op.length, body if guide is loop else guide.following)
    duties = [(f"invariant {k} after a step", body[k], x) for k, x in after.items()]
    for port, claim in claims.items():
        if port >= count:
            part = claim.narrow(0, op.start.ix - op.lows[0], op.length)
            duties.append((f"output {port - count} of a step", body[port], part))
        elif port not in known:
            raise ProofError(f"claim {port} is about a carry that has no invariant")
    # With the invariants in the place of the carries, the body gives this step's part of the loop's own outputs.
    current = _current(guide, step.cuts, body[count:] if guide is loop else guide.outputs)
    for what, *sides in duties:
        left, right = _replaced(sides, current, step.cuts)
        yield Obligation(what, left, right)

    for port in (port for port in claims if port < count):
        for high in op.highs:
            ends = frozenset([*(other - high for other in op.highs), *(high - low for low in op.lows)])
            yield Obligation(f"result {port}", state(high, guide.results)[port], claims[port], ends)
            for low in op.lows:
                empty = frozenset([low - high - 1])
                yield Obligation(f"result {port} of no steps", loop.first[port], claims[port], empty)


def _current(loop: Loop, cuts: Collection[Wire], outputs: Sequence[Array]) -> dict[Wire, Array]:
    """Arrays that are made step by step, each with the entries of this step spelled out and the rest unknown.

    They are the loop's outputs, of which this step makes `outputs`, and the running sums and products among the
    cuts that are as long as it is.
    """
    op, found = loop.op, {}
    if len(op.lows) != 1 or len(op.highs) != 1:
        return {}
    done, whole = op.start.ix - op.lows[0], op.highs[0] - op.lows[0]

    for x, part in zip(loop.results[op.carries :], outputs, strict=True):
        found[x.wire] = _spliced(x, part, 0, done)
    for wire in cuts:
        running = isinstance(wire.op, ops.Defined) and wire.op.name in _RUNNING and len(wire.operands) == 1
        if running and op.step == 1 and wire.shape[-1:] == (whole,) and wire.operands[0].type == wire.type:
            (combine, unit), (x,), so_far = _RUNNING[wire.op.label], wire.operands, wire.array
            if (begun := _begun(x, unit)) is not None:
                so_far = b.where(begun, so_far, unit)
            latest = combine(b.pad(so_far, -1, 1, 0, unit).narrow(-1, done, 1), x.narrow(-1, done, 1))
            found[wire] = _spliced(so_far, latest, -1, done)
    return found


def _begun(x: Array, unit: int) -> Array | None:
    """A mask that stays true along the last axis once it is, and outside which `x` is the unit."""
    if x.wire.op != ops.Map("where"):
        return None
    mask, _, otherwise = (x.over(y) for y in x.wire.operands)
    line = linear_in(mask.index[0], axis(x.rank - 1, x.shape[-1])) if mask.wire is b.HOLDS else None
    return mask if line is not None and line[0] in (0, 1) and b.value_of(otherwise) == unit else None


def _replaced(arrays: Sequence[Array], equal: Mapping[Wire, Array], cuts: Collection[Wire]) -> list[Array]:
    """The same values, with some wires swapped for equal arrays wherever the normal form will meet them."""
    image = dict(equal)

    def ends(wire: Wire) -> bool:
        return wire in equal or wire in cuts or isinstance(wire.op, ops.Scan)

    for wire in walk((x.wire for x in arrays), ends) if equal else ():
        if not ends(wire) and any(w in image for w in wire.inputs):
            image[wire] = Wire(wire.op, [moved(x, image) for x in wire.operands], wire.batch_rank, wire.port).array
    return [moved(x, image) for x in arrays]
