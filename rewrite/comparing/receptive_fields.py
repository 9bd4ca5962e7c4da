"""`locality`: which marked inputs each marked output can depend on."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hypergraph.deadline import Deadline, OutOfTime, require_timeout
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values
from rewrite.capturing.lock import holding_lock
from rewrite.comparing.cuts import open_blocks
from rewrite.comparing.deducing import Deducer
from rewrite.comparing.dependence import dependence
from rewrite.comparing.findings import Finding, Witness, indented, resting_on
from rewrite.comparing.graphs import dims
from rewrite.comparing.options import either, marks_of
from rewrite.comparing.spans import TooLarge
from rewrite.comparing.states import Pair, Part, States, gaps
from rewrite.proving.sides import Call

_SCALES = (1, 1, 4, 0.2, 4, 30, 1, 1e3, 1e5, 1e7)
_EFFORT = 1e8
"""How many numbers the evaluations that look for witnesses may store in all."""
_LISTED = 12


@dataclass(frozen=True, eq=False, repr=False)
class Locality:
    depends: Tensor
    """`depends[i, j]` is false if output mark `i` is proved not to depend on input mark `j`."""
    witnessed: Tensor
    """`witnessed[i, j]` is true if it is shown to depend on it."""
    causal: Finding
    """ "equal" if no output depends on a later input, and "different" with the leak."""
    assumptions: tuple[str, ...]
    _pairs: Mapping[tuple[int, int], Pair] = field(repr=False)
    _states: States = field(repr=False)

    @property
    def exact(self) -> bool:
        return torch.equal(self.depends, self.witnessed)

    @property
    def fields(self) -> list[list[int]]:
        """The receptive field of each output mark."""
        return [row.nonzero().ravel().tolist() for row in self.depends]

    def witness(self, output: int, source: int) -> Witness | None:
        """Two inputs that differ only at one mark, and between which an output mark changes."""
        pair = self._pairs.get((output, source))
        return _witness(self._states, pair, output, source) if pair else None

    def __str__(self) -> str:
        outputs, inputs = self.depends.shape
        count, open_ = int(self.depends.sum()), int((self.depends & ~self.witnessed).sum())
        sure = f"{open_} of those were not seen to matter" if open_ else "each of those is shown to matter"
        lines = [f"{outputs} output marks read {inputs} input marks through {count} pairs; {sure}"]
        fields = self.fields
        chosen = range(outputs) if outputs <= _LISTED else [*range(_LISTED - 2), -1, outputs - 1]
        lines += ["  …" if i < 0 else f"  {i} <- {_ranges(fields[i])}" for i in chosen]
        answer = {"equal": "yes", "different": "no", "unknown": "unknown"}[self.causal.status]
        lines += [f"causal: {answer}, {self.causal.reason}", *map(indented, self.causal.details())]
        return "\n".join(filter(None, [*lines, resting_on(self.assumptions)]))

    def __repr__(self) -> str:
        return f"Locality({' by '.join(map(str, self.depends.shape))} marks; causal: {self.causal.status})"


@holding_lock()
def locality(
    model: Any,
    args: tuple[Any, ...] = (),
    *,
    axis: Any = None,
    mark: Any = None,
    output_axis: Any = None,
    offset: int | None = None,
    cut: Any = None,
    prefix: Any = None,
    state: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    timeout: float = 60,
) -> Locality:
    """The receptive fields of a model's output, or of its state at `cut`, at the weights that it holds.

    `axis` (or `mark`) is the marked axis of the inputs, by default the last. That of the outputs is the same, unless
    `output_axis` is given. For causality, `offset` is the input mark at which the first output mark stands.
    """
    require_timeout(timeout)
    if not isinstance(offset, int | None):
        raise RewriteError(f"offset= takes the number of an input mark, not {offset!r}")
    axis = either(axis, mark, ("axis", "mark"))
    axis = -1 if axis is None else axis
    call = Call(args, kwargs, dynamic_shapes)
    block = open_blocks([model], call, prefix)[0].holding(state)
    graph = block.at(cut, "the model")
    states = States.of([graph], call, Deadline(timeout))
    inward = marks_of([*map(dims, states.inputs)], axis, "axis", "input")
    if output_axis is None:
        output_axis = axis if isinstance(axis, int) or len(inward) == 1 else next(k for k in axis if k is not None)
    outward = marks_of([*map(dims, states.sides[0])], output_axis, "output_axis", "output", " Give output_axis=.")
    held = [] if all(x.is_meta for x in block.state.values()) else ["the weights are those that the model holds"]
    return _FieldSearch(
        dataclasses.replace(states, marks=(outward,), notes=(*held, *states.notes)), inward, offset
    ).find()


class _FieldSearch:
    def __init__(self, states: States, inward: tuple[Values, ...], offset: int | None) -> None:
        self.states, self.inward = states, inward
        self.sources = np.concatenate([marks.ravel() for marks in inward])
        self.parts = states.marked_parts(0, "the output")
        shape = len(self.parts), 1 + int(self.sources.max(initial=-1))
        if not all(shape):
            raise RewriteError("the marked axis is empty")
        self.depends, self.witnessed = np.ones(shape, bool), np.zeros(shape, bool)
        # Axes of two lengths may line up at either end, and an answer must then hold for both.
        offsets = sorted((0, shape[1] - shape[0]) if offset is None else (offset, offset))
        self.later, self.surely_later = (np.arange(shape[1]) > np.arange(shape[0])[:, None] + k for k in offsets)
        self.pairs: dict[tuple[int, int], Pair] = {}
        self.notes: list[str] = []

    def find(self) -> Locality:
        states, doubt = self.states, self.states.obstacle(draws=True) or "no witness was found"
        try:
            self._follow()
            if not states.obstacle(draws=True):
                self._perturb()
            if not states.obstacle() and (self.depends & ~self.witnessed).any():
                self._cancel()
        except OutOfTime:
            doubt = "the time ran out"
        except TooLarge:
            doubt = "the model is too large to follow; a smaller example may help"
        states, notes = states.unhurried(), (*states.notes, *self.notes)
        if leaks := np.argwhere(self.surely_later & self.witnessed).tolist():
            i, j = leaks[0]
            witness = _witness(states, self.pairs[i, j], i, j)
            causal = Finding("different", f"output mark {i} depends on the later input mark {j}", witness, notes)
        elif (self.later & self.witnessed).any():
            causal = Finding("unknown", "that depends on how the two axes line up, which offset= can say")
        elif suspects := np.argwhere(self.later & self.depends).tolist():
            i, j = suspects[0]
            causal = Finding("unknown", f"output mark {i} may depend on the later input mark {j}, but {doubt}")
        else:
            causal = Finding("equal", "no output mark depends on a later input mark", assumptions=notes)
        depends, witnessed = torch.from_numpy(self.depends), torch.from_numpy(self.witnessed)
        return Locality(depends, witnessed, causal, notes, self.pairs, states)

    def _follow(self) -> None:
        states, (outputs, inputs) = self.states, self.depends.shape
        found = dependence(states.sides[0], dict(zip(states.inputs, self.inward, strict=True)), inputs, states.deadline)
        self.depends = np.zeros((outputs, inputs), bool)
        for needs, marks in zip(found, states.marks[0], strict=True):
            flat = tuple(k for k, step in enumerate(marks.strides) if not step)
            marks = marks[tuple(slice(1 if k in flat else None) for k in range(marks.ndim))]
            if (marks >= 0).all():
                np.logical_or.at(self.depends, marks, needs.any(flat, keepdims=True))

    def _perturb(self) -> None:
        """Redraw one input mark at a time, those that may leak first."""
        states, allowance = self.states, max(4, _EFFORT / (5 * self.states.effort + len(self.sources)))
        for seed, scale in enumerate(_SCALES):
            first, other = states.sample(2 * seed, scale), states.sample(2 * seed + 1, scale)
            if seed % 3 == 1:
                first, other = (np.where(states.real, np.abs(x), x) for x in (first, other))
            other = np.where(states.real | (other != first), other, first == 0)
            unseen = self.depends & ~self.witnessed
            order = sorted(np.flatnonzero(unseen.any(0)).tolist(), key=lambda j: not (unseen & self.later)[:, j].any())
            wanted = order[: int(min(allowance, max(1, allowance / 2)))]
            allowance -= len(wanted) + 1
            for group in (wanted[k : k + 32] for k in range(0, len(wanted) if allowance > -2 else 0, 32)):
                points = np.stack([first, *(np.where(self.sources == j, other, first) for j in group)])
                values, errors = states.bounded(0, points)
                moved = gaps(values[1:], values[0])
                clear = moved > errors[1:] + errors[0]
                for (row, j), (i, part) in itertools.product(enumerate(group), enumerate(self.parts)):
                    if not self.witnessed[i, j] and clear[row, part.places].any():
                        distance = float(np.linalg.norm(moved[row, part.places]))
                        self._record(i, j, Pair(first, points[row + 1], distance))

    def _cancel(self) -> None:
        """Writing the entries out shows the terms that cancel, and an affine map's blocks exactly."""
        deducer = Deducer(self.states)
        for i in np.flatnonzero((self.depends & ~self.witnessed).any(1)).tolist():
            if (rows := deducer.reads(self.parts[i])) is None:
                return
            self.notes = ["terms that cancel to within 1e-13 in float64 count as zero"] if deducer.tolerances else []
            read = {int(self.sources[k - 1]): k - 1 for k in set().union(*rows)}
            self.depends[i] &= np.isin(np.arange(self.depends.shape[1]), list(read))
            for j in np.flatnonzero(self.depends[i] & ~self.witnessed[i]).tolist():
                if deducer.is_affine(self.parts[i]):
                    step = np.where(np.arange(len(self.sources)) == read[j], 1.0, 0.0)
                    self._record(i, j, Pair(0 * step, step, _distance(self.states, self.parts[i], step)))

    def _record(self, i: int, j: int, pair: Pair) -> None:
        self.depends[i, j] = self.witnessed[i, j] = True
        self.pairs[i, j] = pair


def _distance(states: States, part: Part, step: Values) -> float:
    return float(np.linalg.norm(gaps(*states.values(0, np.stack([0 * step, step]))[:, part.places])))


def _witness(states: States, pair: Pair, output: int, source: int) -> Witness:
    return states.witness(pair, f"every input mark but {source}", f"output mark {output}")


def _ranges(marks: list[int]) -> str:
    runs = [[mark for _, mark in run] for _, run in itertools.groupby(enumerate(marks), lambda x: x[1] - x[0])]
    texts = [f"{run[0]}..{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return ", ".join([*texts[:_LISTED], "…"] if len(texts) > _LISTED else texts) or "nothing"
