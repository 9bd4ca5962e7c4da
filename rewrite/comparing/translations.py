"""Whether two states confuse the same pairs of inputs: as wholes, and mark by mark."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hypergraph.deadline import OutOfTime
from hypergraph.evaluate import Values
from hypergraph.graph import Hypergraph, is_random
from rewrite.comparing.deciding import Decider
from rewrite.comparing.deducing import LOOSE
from rewrite.comparing.findings import Finding, listed, shown
from rewrite.comparing.states import Pair, Part, States
from rewrite.proving import prove

_NAMES = ("the left state", "the right state")
_MOST_CELLS = 1 << 24


@dataclass(frozen=True, eq=False, repr=False)
class Shadow(Finding):
    T: Any = None
    """From the left state to the right: a matrix for each batch position if it is affine, and else `translate`."""
    offset: Tensor | None = None
    translate: Callable[..., Any] | None = None
    """T as a function of the left state's tensors."""
    permutation: tuple[int, ...] | None = None
    """For "marked": the right's mark for each of the left's."""

    def details(self) -> list[str]:
        if not isinstance(self.T, Tensor) or self.offset is None:
            return super().details()
        return [f"T = {shown(self.T)}" + (f", with the offset {shown(self.offset)}" if self.offset.any() else "")]

    def to_json(self) -> dict[str, Any]:
        permutation = list(self.permutation) if self.permutation else None
        return super().to_json() | {"T": listed(self.T), "offset": listed(self.offset), "permutation": permutation}


def shadows(
    graphs: Sequence[Hypergraph], states: States, points: Values | None, tolerance: float | None, permute: bool
) -> tuple[Shadow, Shadow]:
    """The findings for "shadow" and "marked"."""
    reduced = states if points is not None else states.unbatched(across_marks=True)
    random = any(map(is_random, states.wires))
    deciders = [] if reduced.obstacle() else [Decider(reduced, points, tolerance)]
    if points is None and not random and (rest := states.after_shared()) and not rest.obstacle():
        deciders.insert(0, Decider(rest.unbatched(across_marks=True), None, tolerance, refutes=False))

    def first(question: Callable[[Decider], Shadow]) -> Shadow:
        found = Shadow("unknown", reduced.obstacle())
        for decider in deciders:
            try:
                found = question(decider)
            except OutOfTime:
                return Shadow("unknown", "the time ran out; a longer timeout may help")
            if found != "unknown":
                return found
        return Shadow("unknown", reduced.obstacle() or found.reason)

    identical = states.sides[0] == states.sides[1] and not random
    whole = _identity(reduced, "the two states are one and the same", ()) if identical else first(_whole)
    if whole == "unknown" and not random and [x.type for x in states.sides[0]] == [x.type for x in states.sides[1]]:
        proved = prove(graphs[0], graphs[1], timeout=min(max(states.deadline.left, 2), 10))
        identical = bool(proved)
        whole = _identity(reduced, "the two states are proved equal", proved.assumptions) if proved else whole
    if whole == "different":
        return whole, dataclasses.replace(whole, reason="the shadows differ, so there is no T")
    counts = [1 + max(int(m.max(initial=-1)) for m in marks) for marks in states.marks]
    if counts[0] != counts[1]:
        return whole, Shadow("different", f"the left state has {counts[0]} marks, and the right state {counts[1]}")
    if identical and all(map(np.array_equal, *states.marks)):
        return whole, dataclasses.replace(whole, permutation=tuple(range(counts[0])))
    marked = first(lambda decider: _marked(decider, whole, permute, counts[0]))
    return dataclasses.replace(marked, permutation=None) if marked and not whole else whole, marked


def _parts(states: States) -> tuple[Part, Part]:
    return states.part(0, _NAMES[0]), states.part(1, _NAMES[1])


def _identity(states: States, why: str, assumptions: Sequence[str]) -> Shadow:
    notes, size = tuple(dict.fromkeys((*states.notes, *assumptions))), states.size(0)
    translate, reason = states.lifted(lambda rows: rows, 0, 1), f"{why}, so T is the identity"
    if size * size > _MOST_CELLS:
        return Shadow("equal", reason, assumptions=notes, T=translate, translate=translate)
    matrix, offset = torch.eye(size, dtype=torch.float64), torch.zeros(size, dtype=torch.float64)
    return Shadow("equal", reason, assumptions=notes, T=matrix, offset=offset, translate=translate)


def _agree(decider: Decider, a: Part, b: Part) -> Shadow | bool | None:
    """True, a finding with a witness, or None."""
    answers = []
    for same, apart in ((a, b), (b, a)):
        if isinstance(found := decider.determines(same, apart), Pair):
            reason = f"{same.name} confuses two inputs that {apart.name} tells apart"
            size = np.abs(decider.states.values(apart.side, decider.states.sample(0)[None])[:, apart.places]).max()
            if found.endless and found.distance < LOOSE * size * np.abs(found.second).max():
                reason += f", if only slightly: tolerance={LOOSE:g} may put that down to rounding in the weights"
            return Shadow("different", reason, decider.states.witness(found, same.name, apart.name), decider.notes)
        answers.append(found)
    return all(answers) or None


def _whole(decider: Decider) -> Shadow:
    a, b = _parts(decider.states)
    if isinstance(found := _agree(decider, a, b), Shadow):
        return found
    if not found:
        return Shadow("unknown", decider.doubt)
    if line := decider.deducer.affine_map(a, b):
        return _affine(decider, *line, "an affine T turns the left state into the right")
    translate = decider.states.lifted(decider.function(a, b), 0, 1)
    how = "is a table of the given inputs" if decider.finite else "is not affine"
    undone = f"; it or its inverse undoes {', '.join(decider.deducer.undone)}" if decider.deducer.undone else ""
    reason = f"each state determines the other, by a T that {how}{undone}"
    return Shadow("equal", reason, assumptions=decider.notes, T=translate, translate=translate)


def _affine(decider: Decider, matrix: Values, offset: Values, reason: str) -> Shadow:
    states = decider.states
    translate = states.lifted(lambda rows: np.nan_to_num(rows, posinf=0, neginf=0) @ matrix.T + offset, 0, 1)
    if axes := states.batch_axes[0][0]:
        reason += f", at each position along {'axes' if len(axes) > 1 else 'axis'} {' and '.join(map(str, axes))}"
    linear, constant = torch.from_numpy(matrix), torch.from_numpy(offset)
    return Shadow("equal", reason, assumptions=decider.notes, T=linear, offset=constant, translate=translate)


def _orders(states: States, parts: Sequence[Part]) -> list[tuple[int, ...]]:
    """How each mark's first entry orders a few points. Marks that order them alike are tried together first."""
    values = states.values(parts[0].side, np.stack([states.sample(seed) for seed in range(12)]))
    columns = (values[:, part.places[0]] for part in parts)
    return [min(tuple(np.argsort(sign * x, kind="stable").tolist()) for sign in (1, -1)) for x in columns]


def _marked(decider: Decider, whole: Shadow, permute: bool, count: int) -> Shadow:
    """Agreeing is transitive, so a mark can take the first free one that agrees with it."""
    left, right = (decider.states.marked_parts(side, name) for side, name in enumerate(_NAMES))
    orders = [_orders(decider.states, parts) for parts in (left, right) if permute and parts]
    free, matched = dict(enumerate(right)), {}
    for i, a in enumerate(left):
        for j in sorted(free, key=lambda j: (orders[1][j] != orders[0][i], j != i)) if permute else [i]:
            if decider.proves(a, free[j]) and decider.proves(free[j], a):
                matched[i] = j
                del free[j]
                break
            if not permute and isinstance(found := _agree(decider, a, free[j]), Shadow):
                return found
    for i in sorted(range(len(left)) - matched.keys()) if permute else ():
        refuted = []
        for b in free.values():
            if not isinstance(found := _agree(decider, left[i], b), Shadow):
                break
            refuted.append(found)
        else:
            reason = f"no mark of the right state is left to agree with mark {i} of the left: {refuted[0].reason}"
            return dataclasses.replace(refuted[0], reason=reason)
    if len(matched) < len(left):
        return Shadow("unknown", f"for mark {min(range(len(left)) - matched.keys())}, {decider.doubt}")
    order = tuple(matched.values()) if len(left) == count else tuple(range(count))
    reason = "the shadows agree mark by mark" + (
        "" if list(order) == sorted(order) else ", once the marks are permuted"
    )
    lines = [decider.deducer.affine_map(left[i], right[j]) for i, j in matched.items()]
    sizes = decider.states.size(1), decider.states.size(0)
    if None in lines or sizes[0] * sizes[1] > _MOST_CELLS:
        translate = whole.translate or decider.states.lifted(decider.function(*_parts(decider.states)), 0, 1)
        return Shadow("equal", reason, assumptions=decider.notes, T=translate, translate=translate, permutation=order)
    matrix, offset = np.zeros(sizes), np.zeros(sizes[0])
    for (i, j), line in zip(matched.items(), filter(None, lines), strict=True):
        matrix[np.ix_(right[j].places, left[i].places)], offset[right[j].places] = line
    return dataclasses.replace(_affine(decider, matrix, offset, reason), permutation=order)
