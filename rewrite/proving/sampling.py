"""Points at which to compare two graphs: ordinary ones first, then ones that bring out rare differences."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.deadline import Deadline
from hypergraph.dtypes import is_float, is_integer
from hypergraph.evaluate import Values, numpy_dtype
from hypergraph.graph import Hypergraph
from hypergraph.index import Symbol, compute, terms_of
from hypergraph.wire import Wire, walk
from rewrite.proving.points import Point, spelled_out

Style = Literal["normal", "ties", "special", "mixed", "shifted", "repeated"]


@dataclass(frozen=True)
class Recipe:
    """How to draw a point. The scales multiply floats of ordinary size."""

    inputs: float = 1
    weights: float = 1
    style: Style = "normal"


ORDINARY = Recipe()
_SHARES = (0.8, 0.5, 0.95, 0.2, 0.8, 0.03, 0.5)
"""How much of a mask is true, seed by seed."""


class Sampler:
    """Draws values for the leaves of some graphs.

    `signs` are facts to respect, `examples` the values that the user gave, and `pinned` values to keep.
    `infinities` are the leaves that may be infinite, each with a sign.
    """

    def __init__(
        self,
        graphs: Sequence[Hypergraph],
        signs: Mapping[Wire, str],
        examples: Mapping[Wire, Callable[[], Values]],
        pinned: Mapping[Wire, Values],
        deadline: Deadline | None = None,
        infinities: Sequence[tuple[Wire, int]] = (),
    ) -> None:
        self.deadline = deadline or Deadline(math.inf)
        self.wires = spelled_out(w for graph in graphs for w in graph.wires)
        self.leaves = [w for w in self.wires if isinstance(w.op, ops.Input | ops.Weight) or is_blind(w)]
        self.symbols = sorted({s for graph in graphs for s in graph.sizes})
        self.signs, self.examples, self.pinned = signs, examples, pinned
        self.tame: set[Wire] = set()
        """Leaves that leave the graphs undefined unless they are kept positive, small or unmasked."""
        values = {float(w.op.value) for w in self.wires if isinstance(w.op, ops.Constant) and _fits(w.op.value)}
        self.constants = sorted(values | {0.0})
        self.sentinels = _labels_tested(self.wires)
        """For some leaves, values that the graphs single out and no ordinary draw gives: labels, and infinities."""
        for leaf, sign in infinities:
            self.sentinels.setdefault(leaf, []).append(sign * math.inf)

    def sizes(self, least: int) -> dict[Symbol, int]:
        """Distinct sizes from `least` up, as far as their ranges allow."""
        step = 1 if least > 1 else 0
        return {s: int(min(max(least + k * step, s.least), s.most)) for k, s in enumerate(self.symbols)}

    def telling_sizes(self) -> list[dict[Symbol, int]]:
        """Small sizes, then sizes just past each window and tile length in the graphs."""
        indices = [part for w in self.wires for x in w.operands for part in x.index]
        edges = {abs(c) for part in indices for monomial, c in terms_of(part) if not monomial}
        edges |= {w.op.step for w in self.wires if isinstance(w.op, ops.Scan)}
        edges |= {int(abs(c)) for c in self.constants if abs(c) < 1 << 14}
        choices = [self.sizes(n) for n in (3, 1, 2, 7, 18, *sorted(edge + 3 for edge in edges if edge > 4))]
        return [sizes for k, sizes in enumerate(choices) if sizes not in choices[:k]]

    def recipes(self) -> Iterator[Recipe]:
        """An endless series, with the most ordinary first."""
        marks = [abs(c) for c in self.constants if c]
        near = {10.0 ** round(math.log10(x)) for c in marks for x in (c, 3 * c, math.sqrt(c), 10 * math.sqrt(c), 1 / c)}
        scales = sorted({0.01, 0.1, 3, 10, 100, 1e-4, 1e4, 1e6} | near - {1}, key=lambda s: abs(math.log(s)))
        styles: tuple[Style, ...] = ("ties", "special", "shifted", "repeated", "mixed")
        series = [ORDINARY, *(Recipe(s) for s in scales[:6]), *(Recipe(style=style) for style in styles)]
        series += [Recipe(s) for s in scales[6:]] + [Recipe(1, s) for s in scales] + [Recipe(s, s) for s in scales]
        return itertools.cycle(series + [Recipe(s, 1, style) for s in (10, 0.1, 0.5) for style in styles])

    def draw(self, recipe: Recipe, sizes: Mapping[Symbol, int], seed: int) -> Point:
        generator = np.random.default_rng(seed)
        bounds = self.index_bounds(sizes)
        values = dict(self.pinned)
        for leaf in self.leaves:
            self.deadline.check()
            if leaf not in values:
                shape = tuple(compute(n, sizes) for n in leaf.shape)
                if leaf.dtype == "bool":
                    value = generator.random(shape) < (1 if leaf in self.tame else _SHARES[seed % len(_SHARES)])
                elif is_integer(leaf.dtype):
                    value = self._integers(leaf, shape, bounds.get(leaf), recipe, generator)
                else:
                    value = self._floats(leaf, shape, recipe, generator)
                values[leaf] = self.respecting(leaf, np.asarray(value, numpy_dtype(leaf.dtype)))
        return Point(values, sizes, seed)

    def with_sentinels(self, point: Point) -> Iterator[Point]:
        """The point, with each sentinel in turn in a few entries of its leaf, in about half, and in all."""
        generator = np.random.default_rng(point.seed)
        for share in (0.1, 0.5, 1):
            for leaf, sentinels in self.sentinels.items():
                for sentinel in sentinels if leaf in point.values and leaf not in self.pinned else ():
                    chance = np.asarray(generator.random(point.values[leaf].shape))
                    chosen = chance <= max(share, chance.min(initial=1))
                    value = np.where(chosen, sentinel, point.values[leaf]).astype(point.values[leaf].dtype)
                    yield point.with_values({leaf: self.respecting(leaf, value)})

    def zeros(self, sizes: Mapping[Symbol, int]) -> Point:
        """A point that takes no memory."""
        shapes = {w: [compute(n, sizes) for n in w.shape] for w in self.leaves}
        return Point({w: np.broadcast_to(np.zeros((), numpy_dtype(w.dtype)), s) for w, s in shapes.items()}, sizes)

    def given(self, point: Point) -> Point:
        """A point with the user's own values, where there are such."""
        own = {w: value() for w, value in self.examples.items() if w in point.values}
        fitting = {w: value for w, value in own.items() if value.shape == point.values[w].shape}
        return point.with_values({w: self.respecting(w, value) for w, value in fitting.items()})

    def respecting(self, leaf: Wire, value: Values) -> Values:
        """The nearest value of which the facts hold."""
        sign = self.signs.get(leaf)
        if sign is None or leaf.dtype == "bool":
            return value
        if sign in ("positive", "negative", "nonzero"):
            value = np.where(value == 0, 1, value)
        if sign == "nonzero":
            return value
        return np.asarray(-np.abs(value) if sign in ("negative", "nonpositive") else np.abs(value))

    def settle(self, sizes: Mapping[Symbol, int], defined: Callable[[Point], bool]) -> Point | None:
        """An ordinary point at which the graphs are defined. Learns which leaves need taming for that."""
        for seed in (0, 2):
            if defined(point := self.draw(ORDINARY, sizes, seed)):
                return point
        self.tame = set(self.leaves)
        if not defined(point := self.draw(ORDINARY, sizes, 0)):
            self.tame = set()
            point = self.given(point)
            return point if defined(point) else None
        # Halving frees hundreds of weights in a few evaluations when only one needs care.
        groups = [self.leaves]
        for _ in range(40):
            if not groups:
                break
            group = groups.pop(0)
            self.tame -= set(group)
            if defined(freer := self.draw(ORDINARY, sizes, 0)):
                point = freer
            else:
                self.tame |= set(group)
                if half := len(group) // 2:
                    groups += [group[:half], group[half:]]
        return point

    def _floats(self, leaf: Wire, shape: tuple[int, ...], recipe: Recipe, generator: np.random.Generator) -> Values:
        is_input = isinstance(leaf.op, ops.Input)
        scale = recipe.inputs if is_input else recipe.weights
        if leaf in self.tame:
            x = generator.uniform(0.1, 0.9, shape)
        else:
            x = generator.standard_normal(shape, np.float32).astype(np.float64)
        if "complex" in leaf.dtype:
            return scale * (x + 1j * generator.standard_normal(shape))
        if self.signs.get(leaf) == "positive" and recipe.style == "normal":
            x = np.abs(x) + 0.25
        if recipe.style == "ties":
            x = np.round(x + (leaf in self.tame))
        elif not is_input and len(shape) > 1:
            x /= math.sqrt(max(1, math.prod(shape[1:]) if len(shape) > 3 else min(shape[-2:]), shape[-1] // 4))
        if recipe.style == "shifted" and is_input:
            x = x + generator.choice([-10, -3, 3, 10])
        elif recipe.style == "mixed":
            x = x * 10.0 ** generator.integers(-3, 4, shape)
        elif recipe.style == "repeated" and shape and x.size and is_input:
            x = np.broadcast_to(x.take([0], generator.integers(len(shape))), shape)
        x = np.asarray(x * scale)
        if recipe.style == "special":
            marks = generator.choice(self.constants, shape) * generator.choice([1, 1, -1], shape)
            x = np.where(generator.random(shape) < 0.5, marks, x)
        return representable(x)

    def _integers(
        self, leaf: Wire, shape: tuple[int, ...], bound: int | None, recipe: Recipe, generator: np.random.Generator
    ) -> Values:
        example = self.examples[leaf]() if leaf in self.examples else np.zeros(0, np.int64)
        if leaf in self.tame:
            if example.shape == shape:
                return example
            return generator.choice(example.ravel(), shape) if example.size else np.full(shape, int(bound != 1))
        limits = np.iinfo(leaf.dtype)
        low, high = (0, bound) if bound else (int(example.min(initial=0)), int(example.max(initial=1)) + 1)
        if bound is None and recipe != ORDINARY:
            reach = int(min(4 * max(recipe.inputs, 1), 1 << 20))
            low, high = low - reach, high + reach
        elif recipe.style in ("ties", "repeated"):
            high = min(high, 2)
        x = generator.integers(max(low, limits.min), min(high, limits.max + 1), shape)
        if recipe.style == "special":
            marks = [int(c) + k for c in self.constants if c == int(c) for k in (0, 0, 1, -1)]
            marks = [c for c in marks if limits.min <= c <= limits.max and (bound is None or 0 <= c < bound)]
            x = np.where(generator.random(shape) < 0.4, generator.choice(marks, shape), x)
        return np.asarray(x)

    def index_bounds(self, sizes: Mapping[Symbol, int]) -> dict[Wire, int]:
        """For each integer leaf that serves as an index, the least extent that it indexes."""
        bounds: dict[Wire, int] = {}
        for wire in reversed(self.wires):
            uses: list[tuple[Wire, int]] = []
            if wire.free <= sizes.keys():
                indices = zip(wire.inputs[wire.op.indices], wire.targets, strict=False)
                uses += [(w, max(1, compute(n, sizes))) for w, n in indices]
            if wire in bounds and (wire.op.entrywise or not wire.op.jumps) and wire.op != ops.Map("mod"):
                sources = wire.inputs[wire.op.selects or slice(None)]
                uses += [(w, bounds[wire]) for w in sources if is_integer(w.dtype)]
            for source, extent in uses:
                bounds[source] = min(extent, bounds.get(source, extent))
        return bounds


def _labels_tested(wires: Sequence[Wire]) -> dict[Wire, list[float]]:
    """The integer leaves that are tested for equality with numbers, such as a loss's −100, each with those numbers."""
    found: dict[Wire, list[float]] = {}
    for wire in wires:
        if wire.op == ops.Map("eq") and is_integer(wire.operands[0].dtype):
            for x, other in (wire.operands, wire.operands[::-1]):
                if (label := value_of(other)) is not None:
                    for leaf in walk([x.wire], lambda w: not is_integer(w.dtype)):
                        if isinstance(leaf.op, ops.Input | ops.Weight) and is_integer(leaf.dtype):
                            found.setdefault(leaf, []).append(float(label))
    return {leaf: sorted(set(labels))[:8] for leaf, labels in found.items()}


def is_blind(wire: Wire) -> bool:
    """Whether a wire is a buffer on the meta device, whose value is fixed but not known."""
    return isinstance(wire.op, ops.Table) and wire.op.data is None


def representable(x: Values) -> Values:
    """Rounded to float32, so that a counterexample can be given to the models as they are."""
    with np.errstate(over="ignore"):
        return np.asarray(x.astype(np.float32).astype(np.float64)) if is_float(str(x.dtype)) else x


def _fits(value: object) -> bool:
    try:
        return 1e-30 < abs(float(value)) < 1e35  # type: ignore[arg-type]
    except OverflowError:
        return False
