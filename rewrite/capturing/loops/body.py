"""The body of a loop that was written out: found from two steps, and compared with the rest."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import reapply
from hypergraph.graph import is_effect
from hypergraph.index import Ix, Shape, positions
from hypergraph.passes.axes import inlined, plain_axis
from hypergraph.wire import Array, Wire
from rewrite.capturing.positional import combine, select

MAX_LAG = 3
"""How many steps back a step may read."""


class Earlier(NamedTuple):
    """An operand that reads the wire at `place` in the step, as it was `lag` steps ago."""

    view: Array
    place: int
    lag: int


class Moving(NamedTuple):
    """An operand that reads a wire from outside the loop, at an index that grows by `slope` with each step."""

    view: Array
    slope: Shape

    def at(self, t: Ix) -> Array | None:
        x = self.view
        if not any(self.slope):
            return x
        return Array(x.wire, tuple(p + slope * t for p, slope in zip(x.index, self.slope, strict=True)), x.shape)


class Counting(NamedTuple):
    """An operand that is the number `first + t·slope` at step `t`, or its reciprocal."""

    view: Array
    first: int
    slope: int
    inverted: bool

    def at(self, t: Ix) -> Array | None:
        number, (shape, dtype) = self.first + self.slope * t, self.view.type
        if not self.inverted:
            return b.constant(number, dtype).expand(shape)
        if isinstance(number, int):
            return b.constant(Fraction(1, number), dtype, shape) if number else None
        return b.pointwise("recip", b.constant(number, dtype)).expand(shape)


Read = Earlier | Moving | Counting


@dataclass
class Body:
    """What each step from `begin` on is taken to do. Its wires are known by their places within a step.

    `image` gives an array from before the loop as it is once the earlier loops are rolled.
    """

    steps: Sequence[Sequence[Wire]]
    begin: int
    image: Callable[[Array], Array]
    live: Container[Wire]
    reads: dict[int, list[Read]]

    def __post_init__(self) -> None:
        earlier = (read for own in self.reads.values() for read in own if isinstance(read, Earlier))
        self.carries = sorted({(read.place, lag) for read in earlier for lag in range(1, read.lag + 1)})
        """The place and the lag of each carry."""

    @staticmethod
    def suggested(
        steps: Sequence[Sequence[Wire]],
        places: Mapping[Wire, tuple[int, int]],
        begin: int,
        image: Callable[[Array], Array],
        live: Container[Wire],
    ) -> Body | None:
        """The least body that has two steps in a row as instances. `places` has each wire's step and place."""
        reads: dict[int, list[Read]] = {}

        def read(x: Array, later: Array) -> Read | None:
            time, place = places.get(x.wire, (-MAX_LAG - 1, 0))
            if time >= begin - MAX_LAG and places.get(later.wire) == (time + 1, place):
                return Earlier(x, place, begin - time)
            return _from_outside(image(x), image(later)) if time < begin else None

        for place, (wire, later) in enumerate(zip(steps[begin], steps[begin + 1], strict=True)):
            if wire not in live and later not in live:
                continue
            if isinstance(wire.op, ops.Scan) or is_effect(wire) or wire.in_loop:
                return None
            reads[place] = [found for x, y in zip(wire.operands, later.operands, strict=True) if (found := read(x, y))]
            if len(reads[place]) < len(wire.operands):
                return None
        is_closed = all(r.place in reads for own in reads.values() for r in own if isinstance(r, Earlier))
        return Body(steps, begin, image, live, reads) if is_closed else None

    @property
    def sliced(self) -> list[Wire]:
        """The wires of which each step reads another part."""
        return [r.view.wire for own in self.reads.values() for r in own if isinstance(r, Moving) and any(r.slope)]

    def matching_steps(self) -> int:
        """How many steps in a row are exactly this body. Their operators and shapes are known to agree."""
        count = len(self.steps) - self.begin
        return next((t for t in range(count) if not self._matches(t)), count)

    def _matches(self, t: int) -> bool:
        step = self.steps[self.begin + t]
        if any(wire in self.live for place, wire in enumerate(step) if place not in self.reads):
            return False
        for place, reads in self.reads.items():
            for x, read in zip(step[place].operands, reads, strict=True):
                if isinstance(read, Earlier):
                    if x.wire is not self.steps[self.begin + t - read.lag][read.place] or x.index != read.view.index:
                        return False
                elif isinstance(read, Counting):
                    if (number := read.at(t)) is None or b.value_of(number) != b.value_of(x):
                        return False
                elif self.image(x) != read.at(t):
                    return False
        return True

    def step(self, t: Ix, state: Sequence[Array], plainest: bool = False) -> tuple[dict[int, Array], list[Array]]:
        """The wires of step `t`, and the next state. If `plainest`, edges are simplified as they are in capture."""
        held = dict(zip(self.carries, state, strict=True))
        for place, reads in self.reads.items():
            found = (r.view.over(held[r.place, r.lag]) if isinstance(r, Earlier) else r.at(t) for r in reads)
            operands, like = [x for x in found if x], self.steps[self.begin][place]
            held[place, 0] = (_as_captured if plainest else _as_it_stands)(like, operands)
        return {place: held[place, 0] for place in self.reads}, [held[place, lag - 1] for place, lag in self.carries]

    def step_before(self, t: int, state: Sequence[Array]) -> tuple[list[Array], dict[int, Array]] | None:
        """A state from which step `t` leads to this one, and that step's wires.

        A first step differs in its wires, since it reads the initial state, which is often a broadcast constant.
        """
        outside = (r.at(t) for own in self.reads.values() for r in own if not isinstance(r, Earlier))
        if not self.carries or not all(x and x.in_bounds() for x in outside):
            return None
        # A zero may have left no trace, as sums drop it.
        zeros = {key: b.constant(0, x.dtype, x.shape) for key, x in zip(self.carries, state, strict=True)}
        for guess in (zeros | self._guessed_state(state), zeros):
            values, following = self.step(t, list(guess.values()), plainest=True)
            if following == list(state):
                return list(guess.values()), values
        return None

    def _guessed_state(self, state: Sequence[Array]) -> dict[tuple[int, int], Array]:
        """What the edges behind a state read, where the body reads its carries."""
        held = dict(zip(self.carries, state, strict=True))
        guess = {(place, lag - 1): x for (place, lag), x in held.items() if lag > 1}
        pending = [(place, self.steps[self.begin][place].array, x) for (place, lag), x in held.items() if lag == 1]
        seen = set()
        while pending:
            place, pattern, actual = pending.pop()
            is_alike = pattern.wire.op == actual.wire.op and len(actual.wire.operands) == len(self.reads[place])
            if place in seen or not is_alike or not pattern.wire.op.broadcasts:
                continue
            seen.add(place)
            for read, x, y in zip(self.reads[place], inlined(pattern), inlined(actual), strict=True):
                if not isinstance(read, Earlier) or x.type != y.type:
                    continue
                if not read.lag:
                    pending.append((read.place, x, y))
                elif (whole := _read_backwards(x, y)) is not None:
                    guess.setdefault((read.place, read.lag), whole)
        return guess


def _as_it_stands(like: Wire, operands: Sequence[Array]) -> Array:
    return Wire(like.op, operands, like.batch_rank, like.port).array


def _as_captured(like: Wire, operands: Sequence[Array]) -> Array:
    if len(operands) == 2 and like.is_pointwise and like.op in (ops.Contract(), ops.Map("add")):
        return combine("mul" if like.op == ops.Contract() else "add", *operands)
    return select(*operands) if like.op == ops.Map("where") else reapply(like, operands)


def _from_outside(x: Array, later: Array) -> Moving | Counting | None:
    if x.wire is later.wire and not x.wire.in_loop:
        slope = tuple(q - p for p, q in zip(x.index, later.index, strict=True))
        return Moving(x, slope) if all(isinstance(n, int) for n in slope) else None
    first, second = b.value_of(x), b.value_of(later)
    # A narrower float cannot hold the counter.
    if isinstance(first, Fraction) and isinstance(second, Fraction) and x.dtype in ("float32", "float64", "int64"):
        if first.denominator == second.denominator == 1 and abs(first) + abs(second) < 1 << 12:
            return Counting(x, int(first), int(second - first), inverted=False)
        if first.numerator == second.numerator == 1 and first.denominator + second.denominator < 1 << 12:
            return Counting(x, first.denominator, second.denominator - first.denominator, inverted=True)
    return None


def _read_backwards(view: Array, values: Array) -> Array | None:
    """An array of the type of a view's wire, which that view would read as these values."""
    shape = view.wire.shape
    axes = {plain_axis(view, k): p for k, p in enumerate(positions(shape)) if shape[k] != 1}
    return None if None in axes else values.reindex(shape, [axes.get(k, 0) for k in range(view.rank)])
