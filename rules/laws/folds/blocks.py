"""A block of steps of a linear fold, as one step.

The keys and weights of a block are scaled by the products of the gates within it, and its reads take a weighted sum of
its values. The tables for all this are made by doubling, from those of blocks of half the length. Gates are only ever
multiplied, over steps that the loop multiplies them over, so neither a gate of zero nor a long decay does any harm.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from hypergraph import build as b
from hypergraph.index import Ix, positions
from hypergraph.passes.axes import keep, spread, used
from hypergraph.wire import Array, Wire
from rules.laws.folds.linear import Read, Recurrence, Write, times


class BlockStep(NamedTuple):
    state: Array
    sums: list[Array]
    """What each probe takes, at each step of the block."""
    wanted: Array | None
    """For the write with feedback, its values but for what they take from one another."""
    solved: Array | None
    """Those values with that included."""


class Blocks:
    """A recurrence over `count` steps, in blocks of `size`.

    A table ends in `[block, step, key]` or, if it weighs earlier steps for later ones, in `[block, later, earlier]`.
    """

    def __init__(self, steps: Recurrence, count: Ix, halves: Blocks | None = None) -> None:
        self.steps, self.count, self.halves = steps, count, halves
        self.size: int = 2 * halves.size if halves else 1
        self.tables: set[Wire] = set()
        """What this level's steps and the next level's tables have been made from."""
        self.feedback = next((write for write in steps.writes if write.feedback), None)
        self._made: dict[tuple[object, ...], Array] = {}
        self._has_key_gates = steps.gate is not None and steps.gate.uses(steps.gate.rank - 1)
        *lead, keys = steps.layout.keyed(steps.layout.carry).shape
        self._ones = b.constant(1, steps.layout.carry.dtype, (*lead, count // self.size, self.size, keys))

    def doubled(self) -> Blocks:
        return Blocks(self.steps, self.count, self)

    def step(self, block: Ix, state: Array) -> BlockStep:
        def here(table: Array) -> Array:
            return table.select(-3, block)

        def taken(read: Read, written: Iterable[tuple[Write, Array]]) -> list[Array]:
            weights, since = here(self._split(read.weights)), here(self._since(read.sees != "before"))
            if self._has_key_gates:
                entering = applied(times(weights, since), state)
            else:
                entering = times(applied(weights, state), since.select(-1, 0))
            return [entering, *(applied(self._scores_at(read, write, block), x) for write, x in written)]

        values = {write: here(self._split(write.value.insert(-1))).select(-1, 0) for write in self.steps.writes}
        wanted = solved = None
        if (write := self.feedback) and write.feedback:
            others = [(other, x) for other, x in values.items() if other != write]
            wanted = b.materialise(b.add(values[write], *taken(write.feedback, others))).array
            values[write] = solved = b.materialise(applied(here(self.inverse()), wanted)).array
        until, total = here(self._until()), here(self._since(True)).select(-2, self.size - 1)
        added = [applied(times(here(self._split(w.key)), until).move(-2, -1), x) for w, x in values.items()]
        sums = [[part for read in probe.reads for part in taken(read, values.items())] for probe in self.steps.probes]
        return BlockStep(b.add(times(state, total), *added), [b.add(*parts) for parts in sums], wanted, solved)

    def _scores_at(self, read: Read, write: Write, block: Ix) -> Array:
        """How much of each step's value a read takes, within one block."""
        if self._has_key_gates:
            return self._scores(read, write).select(-3, block)
        products = _all_pairs(*(self._split(x).select(-3, block) for x in (read.weights, write.key)))
        if self.steps.gate is not None:
            return times(products, self._decays(read.sees).select(-3, block))
        *_, later, earlier = positions(products.shape)
        return b.where(b.holds(products.shape, later - earlier - int(read.sees != "after")), products, 0)

    def _split(self, x: Array) -> Array:
        self.tables.add(x.wire)
        return x.reshape((*x.shape[:-2], self.count // self.size, self.size, x.shape[-1]))

    def _keep(self, name: tuple[object, ...], table: Array) -> Array:
        self.tables.add(table.wire)
        return self._made.setdefault(name, table)

    def _since(self, inclusive: bool) -> Array:
        """The product of the gates from the start of the block to each step, with that step's own if `inclusive`."""
        if self.steps.gate is None or (self.halves is None and not inclusive):
            return self._ones
        if self.halves is None:
            return self._split(self.steps.gate)
        if (name := ("since", inclusive)) not in self._made:
            self._keep(name, _scaled(self.halves._since(inclusive), None, self.halves._totals()[0]))
        return self._made[name]

    def _until(self) -> Array:
        """The product of the gates after each step, to the end of the block."""
        if self.steps.gate is None or self.halves is None:
            return self._ones
        if (name := ("until",)) not in self._made:
            self._keep(name, _scaled(self.halves._until(), self.halves._totals()[1], None))
        return self._made[name]

    def _totals(self) -> tuple[Array, Array]:
        return _pairs(self._since(True).narrow(-2, self.size - 1, 1))

    def _decays(self, sees: str) -> Array:
        """For gates that all keys share: their product between a write and a later read."""
        if self.halves is None:
            return b.constant(int(sees == "after"), self._ones.dtype, (*self._ones.shape[:-1], 1))
        if (name := ("decays", sees)) not in self._made:
            self._keep(name, _lower_triangle(*_pairs(self.halves._decays(sees)), self.halves._decays_across(sees)))
        return self._made[name]

    def _scores(self, read: Read, write: Write) -> Array:
        """For a gate on each key: how much of each step's value a read takes."""
        if (name := ("scores", read, write)) in self._made:
            return self._made[name]
        if self.halves is not None:
            halves = _pairs(self.halves._scores(read, write))
            return self._keep(name, _lower_triangle(*halves, self.halves.across(read, write)))
        own = _all_pairs(self._split(read.weights), self._split(write.key))
        return self._keep(name, own if read.sees == "after" else b.constant(0, own.dtype, own.shape))

    def inverse(self) -> Array:
        """What solves for the values of the write with feedback, each of which depends on those before it."""
        if self.halves is None or self.feedback is None or self.feedback.feedback is None:
            return self._ones.narrow(-1, 0, 1)
        if (name := ("inverse",)) not in self._made:
            first, second = _pairs(self.halves.inverse())
            corner = _matmul(_matmul(second, self.halves.across(self.feedback.feedback, self.feedback)), first)
            self._keep(name, _lower_triangle(first, second, corner))
        return self._made[name]

    def _decays_across(self, sees: str) -> Array:
        since, until = _pairs(self._since(sees != "before"))[1], _pairs(self._until())[0]
        return times(since.narrow(-1, 0, 1), until.select(-1, 0).insert(-2))

    def across(self, read: Read, write: Write) -> Array:
        """How much a read in the second block of each pair takes of each value that the first block writes."""
        weights, key = _pairs(self._split(read.weights))[1], _pairs(self._split(write.key))[0]
        if not self._has_key_gates:
            return times(_all_pairs(weights, key), self._decays_across(read.sees))
        # The decay is split between the blocks, so that both factors are products of gates.
        since, until = _pairs(self._since(read.sees != "before"))[1], _pairs(self._until())[0]
        return _all_pairs(times(weights, since), times(key, until))


def dot(x: Array, y: Array) -> Array:
    """The sum of a product over its last axis."""
    x, y = b.broadcast(x, y)
    if x.shape[-1] == 1:
        return times(x, y).select(-1, 0)
    return b.contract([z for z in (x, y) if b.value_of(z) != 1] or [x], 1)


def applied(matrix: Array, vector: Array) -> Array:
    """A matrix times a vector. The axes that only the vector has are last in the wire, as they are in memory."""
    x, y = b.broadcast(matrix, vector.insert(-2))
    *lead, row, column = range(x.rank)
    order = [*(k for k in lead if x.uses(k)), row, *(k for k in lead if not x.uses(k))]
    result = dot(*(z.permute([*order, column]) for z in (x, y)))
    return result.permute([order.index(k) for k in range(result.rank)])


def _all_pairs(rows: Array, columns: Array) -> Array:
    return dot(rows.insert(-2), columns.insert(-3))


def _matmul(x: Array, y: Array) -> Array:
    return _all_pairs(x, y.move(-1, -2))


def _pairs(table: Array) -> tuple[Array, Array]:
    """The first block of each pair, and the second."""
    count = table.shape[-3] // 2
    return table.narrow(-3, 0, count, 2), table.narrow(-3, 1, count, 2)


def _scaled(table: Array, first: Array | None, second: Array | None) -> Array:
    """Each pair of blocks as one, with its two halves multiplied by these. None stands for one."""
    *lead, count, size, keys = table.shape
    one = b.constant(1, table.dtype, (*lead, count // 2, 1, keys))
    factors = b.concat([first or one, second or one], -2).insert(-2)
    halves = times(table.reshape((*lead, count // 2, 2, size, keys)), factors)
    joined = halves.reshape((*lead, count // 2, 2 * size, keys))
    # A wire of its own keeps the step axis in one piece, where a view would split it in two at each level.
    axes = sorted(used(joined))
    return spread(b.materialise(keep(joined, axes)).array, axes, joined.shape) if axes else joined


def _lower_triangle(first: Array, second: Array, corner: Array) -> Array:
    first, second, corner = b.broadcast(first, second, corner)
    if first.shape[-1] == 1:
        # Joining single numbers would put them far apart in memory.
        *_, i, j = positions(shape := (*first.shape[:-2], 2, 2))
        diagonal = first if first == second else b.where(b.holds(shape, -j), first, second)
        return b.where(b.holds(shape, i - j - 1), corner, b.where(b.holds(shape, i - j), diagonal, 0))
    zeros = b.constant(0, first.dtype, first.shape)
    return b.concat([b.concat([first, zeros], -1), b.concat([corner, second], -1)], -2)
