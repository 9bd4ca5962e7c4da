"""`accessibility`: whether a target can be read from a cut, and how well any continuation could do."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hypergraph.deadline import Deadline, OutOfTime, require_timeout
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Values
from hypergraph.formats.files import jsonable
from rewrite.capturing.lock import holding_lock
from rewrite.comparing.cuts import open_blocks
from rewrite.comparing.deciding import Decider
from rewrite.comparing.findings import Finding, Status, Witness, listed, shown
from rewrite.comparing.finite_sets import FiniteSet, listed_inputs, points_of
from rewrite.comparing.graphs import dims
from rewrite.comparing.options import cut_marks, either, require_tolerance
from rewrite.comparing.states import Pair, Part, States
from rewrite.proving.sides import Call

_WORDS = {"any": "", "linear": "linear", "affine": "linear", "mark": "mark", "local": "mark", "coordinate": "mark"}
_MOST_SAMPLES = 1024


@dataclass(frozen=True, eq=False)
class Barrier:
    """`delta` is the largest distance between the targets of two inputs that the cut confuses, or a lower bound."""

    delta: float
    exact: bool
    witness: Witness | None = None

    @property
    def bound(self) -> float:
        """No continuation from the cut has a worst-case error below this."""
        return self.delta / 2

    def __str__(self) -> str:
        size = f"Δ {'=' if self.exact else '≥'} {self.delta:.6g}".replace("inf", "∞")
        if not self.delta:
            return f"barrier: {size}"
        if self.delta == math.inf:
            return f"barrier: {size}, so every continuation's worst-case error is unbounded"
        return f"barrier: {size}, so no continuation has a worst-case error below {self.bound:.6g}"


@dataclass(frozen=True, eq=False, repr=False)
class Access(Finding):
    """ "equal" if some allowed readout gives the target, and "different" if none does."""

    barrier: Barrier = Barrier(0, False)
    mark: int | None = None
    """The mark that the readout uses."""
    marks: tuple[Status, ...] = ()
    """For a readout of one mark: the answer for each."""
    readout: Callable[..., Any] | None = None
    """From the state's tensors to the target's. On a finite set it is the best one, even if that is not exact."""
    matrix: Tensor | None = None
    offset: Tensor | None = None
    error: float | None = None
    """On a finite set: the readout's mean squared error, which is `lost + restriction`."""
    lost: float | None = None
    restriction: float | None = None

    @property
    def readable(self) -> bool | None:
        return {"equal": True, "different": False}.get(self.status)

    def details(self) -> list[str]:
        lines = super().details()
        if self.matrix is not None and self.offset is not None:
            lines.append(f"readout = {shown(self.matrix)}" + (f" + {shown(self.offset)}" if self.offset.any() else ""))
        if self.error is not None:
            parts = f"{self.lost:.6g} lost at the cut + {self.restriction:.6g} for the restriction"
            lines.append(f"least mean squared error: {self.error:.6g} = {parts}")
        lines.append(str(self.barrier))
        if self.barrier.witness and str(self.barrier.witness) not in lines:
            lines.append(str(self.barrier.witness))
        return lines

    def to_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("mark", "marks", "error", "lost", "restriction")}
        barrier = {"delta": jsonable(self.barrier.delta), "exact": self.barrier.exact}
        arrays = {"matrix": listed(self.matrix), "offset": listed(self.offset)}
        return super().to_json() | fields | arrays | {"barrier": barrier}


@holding_lock()
def accessibility(
    model: Any,
    args: tuple[Any, ...] = (),
    target: Any = None,
    *,
    cut: Any = None,
    readout: str | Sequence[str] = "any",
    mark: Any = None,
    axis: Any = None,
    prefix: Any = None,
    inputs: Iterable[Any] | None = None,
    tolerance: float | None = None,
    state: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    timeout: float = 60,
) -> Access:
    """Whether a target can be read from a model's state at `cut`, at the weights that the model holds.

    `target` is a function of `args`, another cut, or by default the model's output. `readout` is "any", "linear",
    "mark" (one position of the axis `mark` alone) or "linear mark". `inputs` is a finite set to decide it on.
    """
    require_timeout(timeout)
    require_tolerance(tolerance)
    words = readout.split() if isinstance(readout, str) else readout if isinstance(readout, tuple | list) else [None]
    if not words or not all(isinstance(word, str) and word in _WORDS for word in words):
        raise RewriteError(f'readout= takes "any", "linear", "mark" or "linear mark", not {readout!r}')
    kinds = {_WORDS[str(word)] for word in words}
    given = None if inputs is None else listed_inputs(inputs)
    call = Call(given[0] if given and isinstance(args, tuple) and not args else args, kwargs, dynamic_shapes)
    block = open_blocks([model], call, prefix)[0].holding(state)
    inside = isinstance(model, nn.Module) and any(target is module for module in model.modules())
    if inside or target is None or isinstance(target, str | tuple | list):
        wanted = block.at(None if target is model else target, "the model")
    else:
        wanted = open_blocks([target], call)[0].at(None, "the target")
    states = States.of([block.at(cut, "the model"), wanted], call, Deadline(timeout))
    marks = cut_marks([*map(dims, states.sides[0])], either(mark, axis, ("mark", "axis")))
    states = dataclasses.replace(states, marks=(marks, states.marks[1])) if "mark" in kinds else states
    points = points_of(states, given, kwargs) if given else None
    states = states if given else states.unbatched(across_marks=False)
    if obstacle := states.obstacle():
        return Access("unknown", obstacle)
    with contextlib.suppress(OutOfTime):
        return _Reader(Decider(states, points, tolerance), "mark" in kinds, "linear" in kinds).decide()
    return Access("unknown", "the time ran out; a longer timeout may help")


class _Reader:
    def __init__(self, decider: Decider, one_mark: bool, linear: bool) -> None:
        self.decider, self.states, self.one_mark, self.linear = decider, decider.states, one_mark, linear
        self.whole, self.target = self.states.part(0, "the state"), self.states.part(1, "the target")
        self.parts = self.states.marked_parts(0, "the state") if one_mark else [self.whole]

    def decide(self) -> Access:
        decider, kept = self.decider, self.decider.determines(self.whole, self.target)
        barrier = self._barrier(kept)
        answers = [kept if isinstance(kept, Pair) else self._answer(part, kept) for part in self.parts]
        statuses: list[Status] = ["equal" if x is True else "unknown" if x is None else "different" for x in answers]
        how = f"{'a linear' if self.linear else 'a'} readout of {'one mark' if self.one_mark else 'the state'}"
        if "equal" in statuses:
            best = statuses.index("equal")
            reason = f"{'a linear' if self.linear else 'a'} readout of {self.parts[best].name} gives the target"
            access = self._with_readout(Access("equal", reason), best)
        elif "unknown" in statuses:
            access = Access("unknown", f"whether {how} gives the target: {decider.doubt}")
        elif isinstance(kept, Pair):
            access = Access("different", "the cut has lost the target, so no readout gives it", barrier.witness)
        else:
            pairs = ((x, part) for x, part in zip(answers, self.parts, strict=True) if isinstance(x, Pair))
            witness = next((self.states.witness(x, part.name, self.target.name) for x, part in pairs), None)
            why = "" if witness else ": the best fit to some inputs misses by more than rounding"
            access = Access("different", f"no {how.removeprefix('a ')} gives the target{why}", witness)
        if decider.finite:
            access = self._with_errors(access, decider.finite)
        marks = tuple(statuses) if self.one_mark else ()
        return dataclasses.replace(access, barrier=barrier, marks=marks, assumptions=decider.notes)

    def _barrier(self, kept: bool | Pair | None) -> Barrier:
        decider = self.decider
        if not isinstance(kept, Pair):
            return Barrier(0.0, exact=bool(kept))
        exact = kept.endless
        if decider.finite:
            exact = np.array_equal(*decider.finite.relation(self.whole))
        elif not exact:
            with contextlib.suppress(OutOfTime):
                for pair in itertools.islice(decider.search.pairs(self.whole, self.target), 6):
                    kept = max(kept, pair, key=lambda x: x.distance)
        witness = self.states.witness(kept, self.whole.name, self.target.name)
        return Barrier(math.inf if kept.endless else kept.distance, exact, witness)

    def _answer(self, part: Part, kept: bool | None) -> bool | Pair | None:
        """False is a refutation that has no pair."""
        decider = self.decider
        found = kept if part is self.whole else decider.determines(part, self.target)
        if not self.linear or isinstance(found, Pair):
            return found
        if decider.finite:
            return decider.finite.fits(part, self.target)
        if decider.deducer.affine_map(part, self.target):
            return True
        rank = decider.deducer.rank(part)
        if rank is None or 2 * rank + 16 > _MOST_SAMPLES:
            return None
        for scale in (1, 4):
            points = np.stack([self.states.sample(seed, scale) for seed in range(2 * rank + 16)])
            for chosen in (points, np.where(self.states.real, np.abs(points), points)):
                if FiniteSet(self.states, chosen).misfits(part, self.target, rank):
                    return False
        return None

    def _with_readout(self, access: Access, best: int) -> Access:
        part = self.parts[best]
        if line := self.decider.deducer.affine_map(part, self.target):
            return self._read_by(access, best, line)
        return access if self.decider.finite else self._read_by(access, best, self.decider.function(part, self.target))

    def _read_by(self, access: Access, best: int, how: tuple[Values, Values] | Callable[[Values], Values]) -> Access:
        places, mark = self.parts[best].places, best if self.one_mark else None
        if callable(how):
            return dataclasses.replace(access, mark=mark, readout=self.states.lifted(lambda x: how(x[:, places]), 0, 1))
        matrix, offset = how
        readout = self.states.lifted(
            lambda x: np.nan_to_num(x[:, places], posinf=0, neginf=0) @ matrix.T + offset, 0, 1
        )
        tensors = torch.from_numpy(matrix), torch.from_numpy(offset)
        return dataclasses.replace(access, mark=mark, readout=readout, matrix=tensors[0], offset=tensors[1])

    def _with_errors(self, access: Access, finite: FiniteSet) -> Access:
        """The best guess from any part is the mean of the targets that it confuses, and errors add as squares."""
        targets = finite.values(self.target)
        if not np.isfinite(targets).all():
            return access

        def means(part: Part) -> Values:
            same = finite.relation(part)[0]
            return np.asarray(same @ targets / same.sum(1, keepdims=True))

        def error(guesses: Values) -> float:
            return float(np.square(guesses - targets).sum(1).mean())

        lines = [finite.line(part, self.target) for part in self.parts if self.linear]
        guesses = [guess for _, _, guess in lines] or [*map(means, self.parts)]
        best = (access.mark or 0) if access.readout else int(np.argmin([*map(error, guesses)]))
        lost, total = (0.0, 0.0) if access else (error(means(self.whole)), error(guesses[best]))
        if not access.readout:
            how = lines[best][:2] if self.linear else finite.table(self.parts[best], guesses[best])
            access = self._read_by(access, best, how)
        restriction = total - lost if total - lost > 1e-12 * total else 0.0
        return dataclasses.replace(access, error=lost + restriction, lost=lost, restriction=restriction)
