"""One form of a model: its graph, its proof, its predicted cost and its code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hypergraph import ops
from hypergraph.drawing.axes import with_axes_of
from hypergraph.formats.files import jsonable
from hypergraph.graph import Hypergraph
from hypergraph.printing import range_of
from rewrite.lowering import Lowered
from rewrite.notebook import Figure, cell, drawn
from rewrite.optimising.breakdown import Breakdown, Kernel, counted
from rewrite.optimising.figures import Cost
from rules.proof import Proof

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False, repr=False)
class Form:
    """A graph that is proved equal to a model. Its code is written when it is first asked for."""

    graph: Hypergraph
    proof: Proof
    original_cost: Cost
    _breakdown: Breakdown
    target: str
    backend: str
    label: str
    """What sets this form apart from the original."""
    lost_activations: tuple[str, ...]
    """The original's submodules and labelled blocks whose results this form never computes."""
    _notes: tuple[str, ...]
    _lower: Callable[[bool], Lowered] = field(repr=False)
    _measure_errors: Callable[[], tuple[float, float] | None] = field(repr=False)
    measured_seconds: float | None = None
    """The time of one call, if `measure=True` took it."""

    @property
    def cost(self) -> Cost:
        return self._breakdown.total

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The predictions for each kernel, as formulas where sizes are symbolic."""
        return self._breakdown.kernels

    @property
    def activations(self) -> tuple[str, ...]:
        """The original's submodules and labelled blocks whose results survive. Hooks fire on those in `keep=`."""
        return tuple(name for name in self.proof.left.activations if name not in self.lost_activations)

    @cached_property
    def _errors(self) -> tuple[float, float] | tuple[None, None]:
        return self._measure_errors() or (None, None)

    @property
    def error(self) -> float | None:
        """The root-mean-square error of the results on the example, relative to their own, against float64.

        It is measured when it is first asked for, and is None if the model has no values or is too large to run.
        """
        return self._errors[1]

    @property
    def original_error(self) -> float | None:
        return self._errors[0]

    @cached_property
    def _lowered(self) -> Lowered:
        return self._lower(False)

    @property
    def source(self) -> str:
        """A Python file that needs only torch, and Triton if it has kernels."""
        return self._lowered.source

    @cached_property
    def module(self) -> nn.Module:
        """A drop-in for the model, which shares its parameters and buffers."""
        return self._lower(True).module

    @property
    def steps(self) -> tuple[str, ...]:
        """The laws that lead here, in order of first use. `print(form.proof)` spells each step out."""
        uses = Counter(step.law for step in self.proof.steps)
        return tuple(counted(law, count) for law, count in uses.items())

    @property
    def notes(self) -> tuple[str, ...]:
        """Why the search stopped, what was left unoptimised and why, and how the form was tried."""
        return (*self._notes, *self._lowered.notes)

    def noted(self, note: str) -> Form:
        return replace(self, _notes=(*self._notes, note))

    def to_json(self) -> dict[str, Any]:
        errors = {"error": self.error, "original_error": self.original_error}
        return {
            **{name: getattr(self, name) for name in ("label", "target", "backend", "measured_seconds")},
            **{name: list(getattr(self, name)) for name in ("activations", "lost_activations", "steps", "notes")},
            **{name: jsonable(value) for name, value in errors.items()},
            "cost": self.cost.to_json() | self._breakdown.to_json(),
            "original_cost": self.original_cost.to_json(),
            "loops": _loops(self.graph),
        }

    def __str__(self) -> str:
        before, after = self.original_cost.rows(), self.cost.rows()
        lines = [
            f"{self.label}, for {self.target} with {self.backend}",
            "",
            f"{'predicted':14}{'original':>14}{'this form':>14}",
        ]
        lines += [f"{name:14}{before[name]:>14}{after[name]:>14}" for name in after]
        if self.error is not None:
            lines += ["", "measured", f"{'error':14}{self.original_error:>14.1e}{self.error:>14.1e}"]
        named = []
        if lost := self.lost_activations:
            more = f" and {len(lost) - 8} more" if len(lost) > 8 else ""
            survive = len(self.activations)
            named = [f"{survive} of {survive + len(lost)} survive", f"lost: {', '.join(lost[:8])}{more}"]
        parts = {"steps": self.steps, "loops": _loops(self.graph), "kernels": self._breakdown.lines()}
        for title, items in (parts | {"activations": named, "notes": self.notes}).items():
            lines += ["", title, *(f"  {item}" for item in items)] if items else []
        return "\n".join(lines)

    def figures(self) -> list[Figure]:
        """The graphs before and after, or the one graph if nothing changed."""
        original = self.proof.left
        if self.graph.results == original.results:
            return [Figure("the original", with_axes_of(self.graph, original))]
        return [Figure("before", original), Figure("after", with_axes_of(self.graph, original))]

    def _repr_html_(self) -> str:
        return cell(str(self), drawn(self.figures()[-1:]))

    def __repr__(self) -> str:
        return f"<Form: {self.label}; {self.cost}>"


def _loops(graph: Hypergraph) -> list[str]:
    def described(op: ops.Scan) -> str:
        return f"{range_of(op)}, carrying {op.carries}" if op.carries else range_of(op)

    scans = Counter(op for op, _ in dict.fromkeys((w.op, w.operands) for w in reversed(graph.wires)))
    return [counted(described(op), count) for op, count in scans.items() if isinstance(op, ops.Scan)]
