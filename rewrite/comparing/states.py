"""States as functions of the inputs alone: at fixed sizes, with one position standing for a whole batch."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hypergraph import ops
from hypergraph.deadline import Deadline
from hypergraph.dtypes import is_float
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values, numpy_dtype
from hypergraph.graph import Hypergraph, is_random
from hypergraph.index import Symbol, sizes_in
from hypergraph.passes.batch import Unbatchable, batched
from hypergraph.passes.transform import substituted
from hypergraph.passes.unroll import Unrolled
from hypergraph.passes.users import downstream
from hypergraph.wire import Array, Wire, walk
from rewrite.capturing import Signature
from rewrite.capturing.signature import take_apart
from rewrite.comparing.findings import Witness
from rewrite.comparing.graphs import at_first, cone, count, dims, one_position
from rewrite.proving.interfaces import require_same_inputs
from rewrite.proving.points import Point, Run, Undefined, effort, spelled_out, to_numpy
from rewrite.proving.rounding import trusted
from rewrite.proving.sampling import Recipe, Sampler, is_blind
from rewrite.proving.sides import Call
from rules import conventions
from rules.signs import SignAnalysis

_MOST_AT_ONCE = 3e7
_MOST_EFFORT = 1e8
"""States are not evaluated if that would store more numbers than this."""


class Part(NamedTuple):
    """Some entries of a state, by their places in its flattened arrays."""

    side: int
    places: Values
    name: str


class Pair(NamedTuple):
    """Two points on which one part is the same and another is not. `endless` if their distance can be scaled up."""

    first: Values
    second: Values
    distance: float
    endless: bool = False


@dataclass(frozen=True, eq=False)
class States:
    """A *point* is a vector of all the inputs' entries, and a state's value is a vector too."""

    inputs: tuple[Wire, ...]
    sides: tuple[tuple[Array, ...], ...]
    marks: tuple[tuple[Values, ...], ...]
    """For each array, the mark of each entry, or −1."""
    whole: tuple[tuple[int, ...], ...]
    """The inputs' shapes before any axis was cut to one position."""
    batch_axes: tuple[tuple[tuple[int, ...], ...], ...]
    """For each array, the axes that were cut."""
    examples: Sequence[Tensor]
    signature: Signature
    notes: tuple[str, ...]
    deadline: Deadline

    @staticmethod
    def of(graphs: Sequence[Hypergraph], call: Call, deadline: Deadline) -> States:
        for graph in graphs[1:]:
            require_same_inputs(graphs[0], graph)
        sizes = example_sizes(graphs, call)
        read = [conventions.read(graph) for graph in graphs]
        fixed = Unrolled(sizes=sizes)
        inputs = tuple(fixed.value(w).wire for w in read[0][0].inputs)
        sides = tuple(tuple(map(fixed.read, graph.outputs)) for graph, _ in read)
        listed = ", ".join(f"{s} = {n}" for s, n in sizes.items())
        notes = [f"sizes: those of the example, {listed}"] if sizes else []
        notes += [note for graph, more in read for note in (*graph.assumptions, *more)]
        if len(sides) > 1 and all(any(isinstance(w.op, ops.Weight) for w in cone(side)) for side in sides):
            notes.append("weights that have no value are matched by name")
        marks = tuple(tuple(np.broadcast_to(-1, dims(x)) for x in side) for side in sides)
        examples = [x for x in call.tensors(graphs[0]) if not x.is_meta]
        batch = tuple(((),) * len(side) for side in sides)
        signature, unique = Signature.of(graphs[0]), tuple(dict.fromkeys(notes))
        return States(inputs, sides, marks, tuple(map(dims, inputs)), batch, examples, signature, unique, deadline)

    def unbatched(self, across_marks: bool) -> States:
        """Cut each axis to one position, if every state does one thing at each of its positions.

        With `across_marks` that may be the marked axis.
        """
        states = self
        for k in range(max((len(w.shape) for w in self.inputs), default=0)):
            states = states._cut(k, across_marks) or states
        return states

    def _cut(self, k: int, across_marks: bool) -> States | None:
        used = {w: k for w in self.inputs if w in self.wires}
        lengths = {dims(w)[k : k + 1] for w in used}
        found = len(lengths) == 1 and min(lengths) > (1,) and one_position([x for s in self.sides for x in s], used)
        # Vectors stay whole, so that a T between them has their size.
        if not found or all(len(side) == side[0].rank == 1 for side in self.sides):
            return None
        image, flat = found[0], iter(found[1])
        axes = [[next(flat) for _ in side] for side in self.sides]
        lined = [
            np.moveaxis(m, j, -1) for ms, js in zip(self.marks, axes, strict=True) for m, j in zip(ms, js, strict=True)
        ]
        along = across_marks and all((m == np.arange(m.shape[-1])).all() for m in lined)
        if not along and not all((m == m[..., :1]).all() for m in lined):
            return None

        def each(change: Callable[[Any, int], Any], groups: Any) -> Any:
            return tuple(tuple(map(change, group, js)) for group, js in zip(groups, axes, strict=True))

        return dataclasses.replace(
            self,
            inputs=tuple(image.get(w, w) for w in self.inputs),
            sides=each(lambda x, j: at_first(x, image, j), self.sides),
            marks=each(lambda m, j: m[(slice(None),) * j + (slice(1),)], self.marks),
            batch_axes=each(lambda cut, j: (*cut, j), self.batch_axes),
        )

    def after_shared(self) -> States | None:
        """Two states as functions of the last wires that both compute. What holds for all their values holds here."""
        left, right = (downstream(cone(side), self.inputs) & set(cone(side)) for side in self.sides)
        shared = left & right
        last = [w for w in walk((x.wire for side in self.sides for x in side), shared.__contains__) if w in shared]
        if not any(w.operands for w in last) or any(2 in map(abs, SignAnalysis().of(w)) for w in last):
            return None
        given = {w: Wire(ops.Input(w.type, f"shared {k}")).array for k, w in enumerate(last)}
        sides = tuple(tuple(substituted(side, given)) for side in self.sides)
        read = dict.fromkeys(w for side in sides for w in cone(side) if w in self.inputs)
        inputs = (*(x.wire for x in given.values()), *read)
        whole, signature = tuple(map(dims, inputs)), Signature.of(Hypergraph(inputs, ()))
        return dataclasses.replace(self, inputs=inputs, sides=sides, whole=whole, examples=(), signature=signature)

    def unhurried(self) -> States:
        """For what runs after the question has been answered."""
        return dataclasses.replace(self, deadline=Deadline(math.inf))

    @functools.cached_property
    def wires(self) -> set[Wire]:
        return set(cone(x for side in self.sides for x in side))

    @functools.cached_property
    def effort(self) -> float:
        return effort(spelled_out(self.wires), {})

    def obstacle(self, draws: bool = False) -> str:
        """Why the states cannot be evaluated, if they cannot."""
        if not draws and any(map(is_random, self.wires)):
            return "a state is random, so it is no function of the inputs; .eval() turns dropout off"
        if missing := sorted(w.op.label for w in self.wires if isinstance(w.op, ops.Weight) or is_blind(w)):
            return f"the weight {missing[0]} has no value; pass a module that holds values, or give them with state="
        if any("complex" in w.dtype for w in (*self.inputs, *(x.wire for side in self.sides for x in side))):
            return "an input or a state is complex; pass it through torch.view_as_real"
        return "the states are too large to evaluate; use a smaller example" if self.effort > _MOST_EFFORT else ""

    def size(self, side: int) -> int:
        return sum(map(count, self.sides[side]))

    def part(self, side: int, name: str) -> Part:
        return Part(side, np.arange(self.size(side)), name)

    def marked_parts(self, side: int, name: str) -> list[Part]:
        marks = _joined(self.marks[side])
        order = np.argsort(marks, kind="stable")
        ends = np.searchsorted(marks[order], np.arange(marks.max(initial=-1) + 2))
        return [Part(side, order[ends[m] : ends[m + 1]], f"mark {m} of {name}") for m in range(len(ends) - 1)]

    @functools.cached_property
    def real(self) -> Values:
        """Which entries of a point are real numbers."""
        return _joined([np.full(count(w), is_float(w.dtype)) for w in self.inputs]) > 0

    def leaves(self, points: Values) -> dict[Wire, Values]:
        ends = np.cumsum([0, *map(count, self.inputs)])
        parts = (points[..., a:z] for a, z in itertools.pairwise(ends))
        return {w: x.reshape(points.shape[:-1] + dims(w)) for w, x in zip(self.inputs, parts, strict=True)}

    def sample(self, seed: int, scale: float = 1) -> Values:
        """A random point, with valid indices."""
        values = self._sampler.draw(Recipe(scale), {}, seed).values
        return _joined([values[w] for w in self.inputs]).astype(np.float64)

    @functools.cached_property
    def _sampler(self) -> Sampler:
        given = {
            w: functools.partial(to_numpy, x[tuple(map(slice, dims(w)))])
            for w, x in zip(self.inputs, self.examples, strict=False)
        }
        return Sampler([Hypergraph(self.inputs, side) for side in self.sides], {}, given, {})

    def values(self, side: int, points: Values) -> Values:
        """The state at each of several points, or NaN where it is undefined."""
        return self._many(side, points, lambda xs, p: [(x, x) for x in Run(p, self.deadline).results(xs)])[0]

    def bounded(self, side: int, points: Values) -> tuple[Values, Values]:
        """As `values`, with a bound on each entry's rounding error, which is NaN where none is known."""
        values, errors = self._many(side, points, lambda xs, point: trusted(xs, point, self.deadline))
        return (self.values(side, points) if np.isnan(values).any() else values), errors

    def _many(
        self, side: int, points: Values, run: Callable[[Sequence[Array], Point], list[tuple[Values, Values]]]
    ) -> tuple[Values, Values]:
        arrays, copies = self.sides[side], len(points)
        try:
            if copies == 1:
                return _rows(run(arrays, Point(self.leaves(points[0]))), 1)
            if copies * self.effort < _MOST_AT_ONCE:
                stacks = {w: Wire(ops.Input(ops.Type((copies, *w.shape), w.dtype), w.op.label)) for w in self.inputs}
                together = batched(arrays, copies, {w: stack.array for w, stack in stacks.items()})
                return _rows(run(together, Point({stacks[w]: x for w, x in self.leaves(points).items()})), copies)
        except (Undefined, Unbatchable):
            if copies == 1:
                return np.full((1, self.size(side)), math.nan), np.full((1, self.size(side)), math.nan)
        halves = [self._many(side, half, run) for half in np.array_split(points, 2)]
        return np.concatenate([half[0] for half in halves]), np.concatenate([half[1] for half in halves])

    def distance(self, part: Part, first: Values, second: Values) -> float:
        """How far a part moves between two points, or zero unless that is more than rounding can explain."""
        values, errors = (x[:, part.places] for x in self.bounded(part.side, np.stack([first, second])))
        gap = gaps(values[0], values[1])
        return float(np.linalg.norm(gap)) if (gap > errors.sum(0)).any() and not np.isnan(values).any() else 0.0

    def witness(self, pair: Pair, same: str, apart: str) -> Witness:
        """A pair in the user's terms. The first point fills the batch, but for one position of the second call."""
        calls: list[list[Tensor]] = [[], []]
        leaves = zip(self.leaves(pair.first).items(), self.leaves(pair.second).values(), self.whole, strict=True)
        for (wire, first), second, shape in leaves:
            for tensors, part in zip(calls, (first, second), strict=True):
                whole = np.array(np.broadcast_to(first, shape), numpy_dtype(wire.dtype))
                whole[tuple(map(slice, part.shape))] = part
                tensors.append(torch.from_numpy(whole))
        (args, kwargs), (other_args, other_kwargs) = map(self.signature.call, calls)
        return Witness(args, other_args, (kwargs, other_kwargs), same, apart, pair.distance)

    def lifted(self, function: Callable[[Values], Values], source: int, target: int) -> Callable[..., Any]:
        """A function from rows of one state's entries to rows of another's, as a function of whole tensors."""

        def apply(*state: Any) -> Any:
            tensors: list[Tensor] = []
            take_apart(state, tensors)
            arrays, rows, batch = self.sides[source], [], ()
            for tensor, x, axes in zip(tensors, arrays, self.batch_axes[source], strict=False):
                if tensor.ndim == x.rank and all(k in axes or n == x.shape[k] for k, n in enumerate(tensor.shape)):
                    moved = np.moveaxis(to_numpy(tensor), axes, range(len(axes)))
                    batch = moved.shape[: len(axes)]
                    rows.append(moved.reshape(-1, count(x)).astype(np.float64))
            if not len(rows) == len(tensors) == len(arrays):
                given = ", ".join(str(list(tensor.shape)) for tensor in tensors)
                raise RewriteError(f"tensors of the shapes {given or 'none'} are not a state at this cut")
            ends = np.cumsum([*map(count, self.sides[target])])[:-1]
            columns = np.split(function(np.concatenate(rows, 1)), ends, 1)
            dtype, results = tensors[0].dtype if tensors[0].is_floating_point() else torch.float64, []
            for flat, x, axes in zip(columns, self.sides[target], self.batch_axes[target], strict=True):
                whole = flat.reshape([*batch, *(n for k, n in enumerate(dims(x)) if k not in axes)])
                results.append(torch.tensor(np.moveaxis(whole, range(len(axes)), axes), dtype=dtype))
            return results[0] if len(results) == 1 else tuple(results)

        return apply


def example_sizes(graphs: Sequence[Hypergraph], call: Call) -> Mapping[Symbol, int]:
    """The example's value for each symbolic size."""
    symbols = sorted({s for graph in graphs for s in graph.sizes})
    shapes = zip(graphs[0].inputs, call.tensors(graphs[0]), strict=False) if symbols else ()
    sizes = sizes_in((wire.shape, x.shape) for wire, x in shapes)
    if missing := [s for s in symbols if s not in sizes]:
        raise NoSizes(f"the size {missing[0]} has no value. Give example inputs, or fix it with .sized()")
    return sizes


class NoSizes(RewriteError):
    """A question that is about an example was asked without one."""


def gaps(a: Values, b: Values) -> Values:
    """Absolute differences, in which equal infinities do not differ."""
    with np.errstate(all="ignore"):
        return np.where(a == b, 0, np.abs(a - b))


def _rows(results: Sequence[tuple[Values, Values]], copies: int) -> tuple[Values, Values]:
    """The values and the errors of all the arrays, with a row for each point."""
    values, errors = ([pair[k].reshape(copies, -1).astype(np.float64) for pair in results] for k in (0, 1))
    return np.concatenate(values, 1), np.concatenate(errors, 1)


def _joined(arrays: Sequence[Values]) -> Values:
    return np.concatenate([np.zeros(0, int), *(np.ravel(x) for x in arrays)])
