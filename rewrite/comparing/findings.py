"""Answers with their evidence. Each has a `.status`, and compares equal to that string."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from torch import Tensor

from hypergraph.formats.files import jsonable
from rewrite.capturing.signature import take_apart
from rewrite.proving import Verdict

Status: TypeAlias = Literal["equal", "different", "unknown"]

_SHOWN = 16
"""Tensors of more entries than this are printed as their shapes."""
_STORED = 1 << 16
"""And those of more entries than this are left out of JSON."""


class _LikeItsStatus:
    status: Status

    def __eq__(self, other: object) -> bool:
        return self.status == other if isinstance(other, str) else self is other

    def __hash__(self) -> int:
        return hash(self.status)

    def __bool__(self) -> bool:
        return self.status == "equal"


class Ruling(_LikeItsStatus, Verdict):
    """A `Verdict` that also compares equal to its status."""

    @staticmethod
    def of(verdict: Verdict) -> Ruling:
        return Ruling(**{f.name: getattr(verdict, f.name) for f in dataclasses.fields(verdict) if f.init})


@dataclass(frozen=True, eq=False)
class Witness:
    """Two calls on which one thing is the same and another is not. It unpacks as their `args`. Floats are float64."""

    first: tuple[Any, ...]
    second: tuple[Any, ...]
    kwargs: tuple[Mapping[str, Any], Mapping[str, Any]] = field(repr=False)
    same: str
    apart: str
    distance: float
    """The Euclidean distance between the two values of what is `apart`."""

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter((self.first, self.second))

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        return (self.first, self.second)[number]

    def __len__(self) -> int:
        return 2

    def _tensors(self, number: int) -> list[Tensor]:
        tensors: list[Tensor] = []
        take_apart((self[number], dict(self.kwargs[number])), tensors)
        return tensors

    def __str__(self) -> str:
        first, second = (", ".join(map(shown, self._tensors(k))) for k in (0, 1))
        moves = f"{self.apart} moves by {self.distance:.6g}"
        return f"Between these inputs {self.same} stays the same, and {moves}:\n  {first}\n  {second}"

    def to_json(self) -> dict[str, Any]:
        calls = {name: [*map(listed, self._tensors(k))] for k, name in enumerate(("first", "second"))}
        return {**calls, "same": self.same, "apart": self.apart, "distance": jsonable(self.distance)}


@dataclass(frozen=True, eq=False, repr=False)
class Finding(_LikeItsStatus):
    """ "equal" says that a claim holds, "different" that it fails, and "unknown" that neither was shown."""

    status: Status
    reason: str
    witness: Witness | None = None
    assumptions: tuple[str, ...] = ()
    evidence: Any = None
    """For "graph": the left's wire for each wire of the right."""

    @property
    def counterexample(self) -> Witness | None:
        return self.witness

    def details(self) -> list[str]:
        return [str(self.witness)] if self.witness else []

    def __str__(self) -> str:
        parts = [f"{self.status}: {self.reason}", *map(indented, self.details()), resting_on(self.assumptions)]
        return "\n".join(filter(None, parts))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.status}: {self.reason})"

    def to_json(self) -> dict[str, Any]:
        witness = self.witness.to_json() if self.witness else None
        return {"status": self.status, "reason": self.reason, "witness": witness, "assumptions": [*self.assumptions]}


def indented(value: object) -> str:
    return textwrap.indent(str(value), "  ")


def resting_on(assumptions: Sequence[str]) -> str:
    return "It rests on:\n" + indented("\n".join(assumptions)) if assumptions else ""


def shown(tensor: Tensor) -> str:
    def text(value: Any) -> str:
        return f"[{', '.join(map(text, value))}]" if isinstance(value, list) else f"{value + 0:.6g}"

    return text(tensor.tolist()) if tensor.numel() <= _SHOWN else f"a tensor of shape {list(tensor.shape)}"


def listed(tensor: Any) -> Any:
    return jsonable(tensor.tolist()) if isinstance(tensor, Tensor) and tensor.numel() <= _STORED else None
