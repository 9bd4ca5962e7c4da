"""The chunked form of a linear fold.

The fold is first written as a linear step over single steps. Then two blocks in a row are taken as one, again and
again, and the checker accepts each doubling on its own. Only the last of these folds is ever run.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.passes.loop import Loop
from hypergraph.wire import Array, Wire, replace
from rules.laws.folds.blocks import Blocks, BlockStep, applied
from rules.laws.folds.common import Rewritten
from rules.laws.folds.linear import LinearStep
from rules.proof import REACHED, Induction, Lemma, Step
from rules.stepping import instances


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
    linear, padded = LinearStep(loop), (loop.op.highs[0] + length - 1) // length * length
    levels = [_Level.of(loop, [Blocks(steps, padded) for steps in linear.for_all_steps(padded)])]
    while levels[-1].size < length:
        levels.append(_Level.of(loop, [blocks.doubled() for blocks in levels[-1].blocks]))
    first, last = levels[0], levels[-1]

    results = [*first.lasts, *linear.outputs([_in_order(x) for x in first.sums])]
    claims = tuple(map(b.materialise, results))
    law, outside = "folds: linear step", linear.cuts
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


def _doubling(half: _Level, whole: _Level) -> Induction:
    claims = [*whole.lasts, *(_in_blocks(_in_order(x), half.size) for x in whole.sums)]
    tables = frozenset(wire for blocks in half.blocks for wire in blocks.tables if wire.operands)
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
    wanted, solved = list[Array](), list[Array]()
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
