"""What `prove` answers."""

from __future__ import annotations

import dataclasses
import linecache
import math
import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from hypergraph.errors import RewriteError
from hypergraph.formats.files import jsonable
from hypergraph.graph import Hypergraph, Origin
from hypergraph.wire import Wire
from rewrite.notebook import Figure, cell, drawn
from rules.proof import Proof


@dataclass(frozen=True)
class Where:
    """An operation on each side, with its module path and source line."""

    left: Origin
    right: Origin
    places: tuple[tuple[Hypergraph, Wire], ...] = field(default=(), repr=False, compare=False)
    """Each side's graph and wire, for drawings."""

    def to_json(self) -> dict[str, Any]:
        return {"left": dataclasses.asdict(self.left), "right": dataclasses.asdict(self.right)}

    def __str__(self) -> str:
        return f"left:  {_with_line(self.left)}\nright: {_with_line(self.right)}"


@dataclass(frozen=True)
class Difference:
    """How one result differs: `count` of its `size` entries do, and `entry` does most."""

    result: str
    entry: tuple[int, ...]
    left: float
    right: float
    count: int
    size: int
    relative: float
    """The largest finite difference, as a share of the result's largest finite entry."""

    def __str__(self) -> str:
        gap = abs(self.left - self.right)
        return (
            f"{self.result}: {self.count} of {self.size} entries differ; at {list(self.entry)} the left gives "
            f"{self.left:.10g} and the right {self.right:.10g}" + (f", {gap:.2g} apart" if math.isfinite(gap) else "")
        )


@dataclass(frozen=True, eq=False)
class Counterexample:
    """Arguments and whole state_dicts on which the two sides differ. Floats are float64."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(repr=False)
    state: dict[str, Tensor] = field(repr=False)
    right_state: dict[str, Tensor] = field(repr=False)
    where: Where
    graphs: tuple[Hypergraph, Hypergraph] = field(repr=False)
    differences: tuple[Difference, ...] = ()
    ordinary: bool = True
    """Whether it shows with inputs and weights of ordinary magnitude."""
    finding: str = ""
    """What differs, where that is not a value: a shape, a datatype, or a statistic of random results."""
    statistic: tuple[tuple[str, int, tuple[int, ...], float, float], ...] = ()
    """For random results: factors `function((result[entry] − centre) / scale)`, whose product differs in mean."""
    runs: int = 0
    """How many runs of each side that took."""
    replayed: bool = False
    """Whether the models themselves were run on it, and differed."""

    def __str__(self) -> str:
        lines = [*map(str, self.differences), *self.finding.splitlines()]
        if self.differences:
            lines.append(f"It {'shows' if self.ordinary else 'was not seen'} at ordinary magnitudes.")
        if self.replayed:
            lines.append("It was replayed on the models themselves.")
        return "\n".join([*lines, "The first operations that diverge:", _indented(self.where)])

    def to_json(self) -> dict[str, Any]:
        differences = [{k: jsonable(v) for k, v in dataclasses.asdict(d).items()} for d in self.differences]
        flags = {name: getattr(self, name) for name in ("ordinary", "finding", "replayed")}
        return {"where": self.where.to_json(), "differences": differences, **flags}


@dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """ "equal" comes with a proof, "different" with a counterexample, and "unknown" with a reason."""

    status: Literal["equal", "different", "unknown"]
    reason: str
    proof: Proof | None = None
    counterexample: Counterexample | None = None
    assumptions: tuple[str, ...] = ()
    """The conditions and conventions that the verdict rests on."""
    weights: Mapping[str, str] = field(default_factory=dict)
    """The right side's weights that are made from the left's, each with its formula."""
    unmatched: tuple[str, ...] = ()
    """Weights that only one side has. They are free variables."""
    suspect: Where | None = None
    """For "unknown", the first operations that were not shown equal."""
    warnings: tuple[str, ...] = ()
    """Where two sides that are equal over the reals part in floats, on the example."""
    advice: tuple[str, ...] = ()
    """For "unknown", what to try next."""

    def __bool__(self) -> bool:
        """So `assert prove(...)` passes only on a proof."""
        return self.status == "equal"

    def __str__(self) -> str:
        parts = [f"{self.status}: {self.reason}"]
        if self.counterexample:
            parts.append(_indented(self.counterexample))
        if self.suspect:
            parts.append(_section("The first operations not shown equal:", str(self.suspect).splitlines()))
        if self.proof and self.proof.steps:
            parts.append(_indented(self.proof.calculation(most=6)))
        parts.append(_section("The right side's weights:", [f"{k} = {v}" for k, v in self.weights.items()]))
        if self.status != "equal":
            title = (
                "Only one side has these weights, so they are free. Relate them with weights= if they should not be:"
            )
            parts.append(_section(title, self.unmatched))
        else:
            parts.append(_section("It holds whatever these weights, which only one side has:", self.unmatched))
        parts.append(_section("It rests on:", self.assumptions, most=40))
        parts.append(_section("In floats, on the example:", self.warnings))
        parts.append(_section("What may help:", self.advice))
        return "\n".join(filter(None, parts))

    def figures(self) -> list[Figure]:
        """The two graphs. Unless they are equal, the first operations that part ways are marked."""
        if self.proof:
            return [Figure("left", self.proof.left), Figure("right", self.proof.right)]
        where = self.counterexample.where if self.counterexample else self.suspect
        places = zip(("left", "right"), where.places if where else (), strict=False)
        return [Figure(title, graph, (wire,)) for title, (graph, wire) in places]

    def _repr_html_(self) -> str:
        return cell(str(self), [] if self.proof else drawn(self.figures()))

    def __repr__(self) -> str:
        return f"Verdict({self.status}: {self.reason.splitlines()[0]})"

    def to_json(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "reason": self.reason,
            "assumptions": list(self.assumptions),
            "warnings": list(self.warnings),
            "advice": list(self.advice),
            "steps": [step.law for step in self.proof.steps] if self.proof else None,
            "counterexample": self.counterexample.to_json() if self.counterexample else None,
            "weights": dict(self.weights),
            "unmatched": list(self.unmatched),
            "suspect": self.suspect.to_json() if self.suspect else None,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the proof as JSON, or a script that reproduces the difference."""
        if self.proof:
            self.proof.save(path)
        elif self.counterexample:
            from rewrite.proving.script import save_script

            save_script(self.counterexample, path)
        else:
            raise RewriteError('an "unknown" verdict has neither a proof nor a counterexample to save')


def _with_line(origin: Origin) -> str:
    """An operation, and under it its line of source if that is at hand."""
    path, _, number = origin.source.rpartition(":")
    line = linecache.getline(path, int(number)).strip() if number.isdecimal() and os.path.isabs(path) else ""
    return f"{origin}\n       {textwrap.shorten(line, 110, placeholder=' …')}" if line else str(origin)


def _indented(value: object) -> str:
    return "\n".join(f"  {line}".rstrip() for line in str(value).splitlines())


def _section(title: str, lines: Sequence[str], most: int = 12) -> str:
    shown = [*lines[:most], f"and {len(lines) - most} more"] if len(lines) > most else lines
    return f"{title}\n" + _indented("\n".join(shown)) if lines else ""
