"""The chunked form of a linear fold.

The fold is first written as a linear step over single steps. Then two blocks in a row are taken as one, again and
again, and the checker accepts each doubling on its own. Only the last of these folds is ever run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import Ix, nonnegative
from hypergraph.wire import Array, Wire, replace, walk
from rules.induction import Loop, instances
from rules.laws.blocks import Blocks, BlockStep, applied
from rules.laws.folds import NoLaw, Rewritten, all_steps
from rules.laws.linear_folds import LinearStep, Read, Recurrence, Write
from rules.proof import REACHED, Induction, Lemma, Step


class _Level(NamedTuple):
    """The fold that takes `size` steps at a time, with the blocks and the step of each carry."""

    size: int
    fold: Loop
    blocks: Sequence[Blocks]
    steps: Sequence[BlockStep]

    @staticmethod
    def of(loop: Loop, blocks: Sequence[Blocks]) -> _Level:
        size = blocks[0].size
        op = ops.Scan("chunk", (0,), (blocks[0].count // size,), 1, loop.op.carries)
        layouts = [own.steps.layout for own in blocks]
        states = [layouts[slot].keyed(b.carry(op, slot, x)) for slot, x in enumerate(loop.first)]
        steps = [own.step(op.start.ix, state) for own, state in zip(blocks, states, strict=True)]
        following = [layout.unkeyed(step.state) for layout, step in zip(layouts, steps, strict=True)]
        outputs = [x.insert(0) for step in steps for x in step.sums]
        return _Level(size, Loop.of(Wire(op, [*loop.first, *following, *outputs])), blocks, steps)

    @property
    def lasts(self) -> Sequence[Array]:
        return self.fold.results[: self.fold.op.carries]

    @property
    def sums(self) -> Sequence[Array]:
        return self.fold.results[self.fold.op.carries :]


def chunked(scan: Wire, length: int) -> Rewritten:
    """A fold over chunks of `length` steps, a power of two. Steps that change nothing fill the last chunk."""
    loop = Loop.of(scan)
    (count,) = loop.op.highs
    if not nonnegative(count - 1):
        raise NoLaw("it may have no steps")
    linear, padded = LinearStep(loop), (count + length - 1) // length * length
    levels = [_Level.of(loop, [Blocks(_for_all_steps(r, loop, padded), padded) for r in linear.recurrences])]
    while levels[-1].size < length:
        levels.append(_Level.of(loop, [blocks.doubled() for blocks in levels[-1].blocks]))
    first, last = levels[0], levels[-1]

    def is_outside(wire: Wire) -> bool:
        return loop.op.start not in wire.free and wire not in linear.opened

    results = [*first.lasts, *_outputs(loop, linear.recurrences, [_in_order(x) for x in first.sums])]
    claims = tuple(map(b.materialise, results))
    outside = _computed(filter(is_outside, walk(scan.inputs, is_outside)))
    law = "folds: linear step"
    steps: list[Step] = [Induction(law, scan, REACHED, first.fold.carries, claims, outside, first.fold.wire, stride=1)]
    steps += [_doubling(half, whole) for half, whole in itertools.pairwise(levels)]

    # Each level's outputs are a view of the next one's, and so of the last one's.
    change = {x.wire: y.wire for x, y in zip(first.lasts, last.lasts, strict=True)}
    for single, x in zip(first.sums, last.sums, strict=True):
        nested = x
        for level in levels[-2::-1]:
            nested = b.materialise(_in_blocks(_in_order(nested), level.size)).array
        change[single.wire] = direct = b.materialise(_in_blocks(_in_order(x), 1))
        steps.append(Lemma("symmetry: compose reindexings", nested.wire, direct, frozenset([x.wire])))
    image = replace(claims, change)
    return Rewritten([(x.wire, image[w]) for x, w in zip(loop.results, claims, strict=True)], steps)


def _computed(wires: Iterable[Wire]) -> frozenset[Wire]:
    return frozenset(w for w in wires if w.operands)


def _doubling(half: _Level, whole: _Level) -> Induction:
    claims = [*whole.lasts, *(_in_blocks(_in_order(x), half.size) for x in whole.sums)]
    tables = _computed(wire for blocks in half.blocks for wire in blocks.tables)
    slots = [slot for slot, blocks in enumerate(half.blocks) if blocks.feedback and half.size > 1]
    aids = tuple(aid for slot in slots for aid in _solved_in_halves(half, whole, slot, tables))
    # In the end the solved values of each half are unknowns, like any other values.
    cuts = tables | {w for aid in aids[::3] for w in aid.right.inputs}
    stated = (half.fold.wire, REACHED, whole.fold.carries, tuple(map(b.materialise, claims)), cuts, whole.fold.wire)
    return Induction("folds: two blocks as one", *stated, stride=2, aids=aids)


def _solved_in_halves(half: _Level, whole: _Level, slot: int, tables: frozenset[Wire]) -> Iterator[Lemma]:
    """That a block's values with feedback are those of its halves, in three small steps in the place of a large one."""
    blocks, pair, state = half.blocks[slot], whole.fold.op.start.ix, whole.fold.carries
    own, joint = half.steps[slot], whole.steps[slot]
    assert own.wanted and own.solved and joint.wanted and joint.solved and blocks.feedback and blocks.feedback.feedback
    wanted, solved = [], []
    for block in (2 * pair, 2 * pair + 1):
        arrays = [own.wanted, own.solved, *half.fold.following]
        x, y, *after = instances(arrays, {half.fold.op.start: block}, half.fold.holding(state))
        wanted, solved, state = [*wanted, x], [*solved, y], tuple(after)
    first, second = (joint.wanted.narrow(-1, start, half.size) for start in (0, half.size))
    across = blocks.across(blocks.feedback.feedback, blocks.feedback).select(-3, pair)
    law, both = "folds: feedback in halves", Wire(ops.Concat(), solved, solved[0].rank - 1)
    yield Lemma(law, joint.solved.wire, both, tables | {joint.wanted.wire, across.wire})
    corrected = b.materialise(b.add(second, applied(across, solved[0])))
    yield Lemma(law, wanted[1].wire, corrected, tables | {solved[0].wire})
    yield Lemma(law, wanted[0].wire, b.materialise(first), tables)


def _in_order(x: Array) -> Array:
    """From `[block, ..., step]` to `[step, ...]`."""
    return x.move(-1, 1).reshape((x.shape[0] * x.shape[-1], *x.shape[1:-1]))


def _in_blocks(x: Array, size: int) -> Array:
    return x.reshape((x.shape[0] // size, size, *x.shape[1:])).move(1, -1)


def _outputs(loop: Loop, recurrences: Sequence[Recurrence], sums: Sequence[Array]) -> list[Array]:
    """The loop's outputs, made for all steps at once from the sums that its probes take."""
    given = {}
    for probe, x in zip((probe for r in recurrences for probe in r.probes), sums, strict=True):
        x = x.narrow(0, 0, loop.op.highs[0]).permute([0, *(1 + k for k in probe.order)])
        given[probe.wire] = b.add(x, *all_steps(loop, [probe.offset] if probe.offset else [], {}))
    return all_steps(loop, [x.select(0, 0) for x in loop.outputs], given)


def _for_all_steps(step: Recurrence, loop: Loop, count: Ix) -> Recurrence:
    """The same with an axis of `count` steps, ahead of the key axis. The steps past the loop's own do nothing."""

    def lifted(x: Array, fill: int | None = None, place: int = -2) -> Array:
        (whole,) = all_steps(loop, [x], {})
        if fill is None and not whole.uses(0):
            return whole.select(0, 0).insert(place, count)
        return b.pad(whole, 0, 0, count - whole.shape[0], fill or 0).move(0, place)

    def read(one: Read) -> Read:
        return Read(lifted(one.weights), one.sees)

    def write(one: Write) -> Write:
        # A step adds nothing if its value and feedback are zero, so a constant key can stay a constant.
        feedback = one.feedback and Read(lifted(one.feedback.weights, 0), one.feedback.sees)
        is_constant = b.value_of(one.key) is not None
        key, value = lifted(one.key, None if is_constant else 0), lifted(one.value, 0 if is_constant else None, -1)
        return Write(key, value, feedback)

    probes = tuple(probe._replace(reads=tuple(map(read, probe.reads))) for probe in step.probes)
    return Recurrence(step.layout, step.gate and lifted(step.gate, 1), tuple(map(write, step.writes)), probes)
