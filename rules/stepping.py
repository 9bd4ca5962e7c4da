"""The steps of a scan at given positions and states. The checker trusts these to be what the scan does."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import Ix, Symbol, nonnegative, substitute, symbols_of
from hypergraph.passes.loop import Loop
from hypergraph.passes.transform import moved, resized
from hypergraph.wire import Array, Wire, free_in, walk
from rules.proof import ProofError

MAX_UNROLLED = 1024


def one_step(loop: Loop, start: Ix, state: Sequence[Array], length: Ix = 1) -> list[Array]:
    """The next values and the outputs, for the step that begins at `start` in some state."""
    values = {loop.op.start: start, **dict.fromkeys(symbols_of(loop.op.length), length)}
    return instances([*loop.following, *loop.outputs], values, loop.holding(state))


def part_of(loop: Loop, name: str, start: Ix, length: Ix, state: Sequence[Array]) -> Loop:
    """Some steps of a loop of single steps, as a loop of their own that begins in `state`."""
    op = ops.Scan(name, (0,), (length,), 1, loop.op.carries)
    body = one_step(loop, start + op.start.ix, [b.carry(op, k, x) for k, x in enumerate(state)])
    return Loop.of(Wire(op, [*state, *body]))


def written_out(loop: Loop) -> list[Array]:
    """The results, from each step in turn."""
    op = loop.op
    lows, highs = ([x for x in ends if isinstance(x, int)] for ends in (op.lows, op.highs))
    if len(lows + highs) != len(op.lows + op.highs):
        raise ProofError("a scan of a symbolic length cannot be unrolled")
    starts = range(max(lows), min(highs), op.step)
    if not 0 < len(starts[: MAX_UNROLLED + 1]) <= MAX_UNROLLED:
        raise ProofError(f"only a scan of 1 to {MAX_UNROLLED:,} steps can be unrolled")
    state, rows = list(loop.first), []
    for start in starts:
        values = one_step(loop, start, state, min(op.step, starts.stop - start))
        state = values[: op.carries]
        rows.append(values[op.carries :])
    return [*state, *(b.concat(parts, 0) for parts in zip(*rows, strict=True))]


def in_parts(loop: Loop, breaks: Sequence[int]) -> list[Array]:
    """The results, from scans in a row that meet at these positions. A part of one step is written out."""
    op, ends = loop.op, [0, *breaks, loop.op.highs[0]]
    is_plain = op.step == 1 and op.lows == (0,) and len(op.highs) == 1
    if not is_plain or not all(nonnegative(stop - start - 1) for start, stop in itertools.pairwise(ends)):
        raise ProofError("only a scan of single steps from zero can be cut, at rising positions within it")
    if any(s.kind == "loop" for x in loop.results for s in x.free):
        raise ProofError("a scan within another cannot be cut")
    state, rows = list(loop.first), []
    for start, stop in itertools.pairwise(ends):
        if stop - start == 1:
            values = one_step(loop, start, state)
        else:
            values = list(part_of(loop, op.name, start, stop - start, state).results)
        state = values[: op.carries]
        rows.append(values[op.carries :])
    return [*state, *(b.concat(parts, 0) for parts in zip(*rows, strict=True))]


def instances(arrays: Sequence[Array], values: Mapping[Symbol, Ix], carries: Mapping[Wire, Array]) -> list[Array]:
    """Arrays with some loop symbols and some carries replaced, all at once."""
    values = {s: x for s, x in values.items() if x != s.ix}
    changing = {*values, *(op.loop for slot in carries if isinstance(op := slot.op, ops.Carry))}
    image = dict(carries)

    def require(holds: bool) -> None:
        if not holds:
            raise ProofError("an induction cannot follow its position into the bounds or the carries of another scan")

    def instance(x: Array) -> Array:
        others = [s for s in free_in(x.index + x.shape) if s not in values]
        require(all(free_in(s.lows + s.highs).isdisjoint(values) for s in others))
        return moved(resized(x, values), image)

    for wire in walk((x.wire for x in arrays), lambda w: w.free.isdisjoint(changing)):
        if wire in carries or wire.free.isdisjoint(changing):
            continue
        if isinstance(wire.op, ops.Scan):
            raise ProofError("an induction cannot look into a nested scan that uses its carries or its position")
        if not wire.operands:
            require(wire.free.isdisjoint(values))
            continue
        made = Wire(wire.op, [instance(x) for x in wire.operands], wire.batch_rank, wire.port)
        if made.shape != tuple(substitute(n, values) for n in wire.shape):
            raise ProofError(f"the size of {wire.op.label} may not depend on the position of an induction")
        image[wire] = made.array
    return [instance(x) for x in arrays]
