"""The domain of sensitivity: a run with little rounding, and how far the results move with each entry of a wire.

For a cotangent of random signs, the mean of a squared gradient is the squared length of a column of the Jacobian. So
independent errors `e` on a wire add `Σ gradient² · e²` to the squared error of the results, and those terms add up.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hypergraph import ops
from hypergraph.wire import Wire
from rewrite.rounding.simulating import Escape, Simulation
from rewrite.rounding.tensors import TensorRun

Report: TypeAlias = Callable[[str], None]


class _Tap(torch.autograd.Function):
    """The identity, which shows its gradient to a listener. `anchor` makes autograd visit it, and store nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, listener: Callable[[Tensor], None]) -> Tensor:
        ctx.listener = listener
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # A root at zero has an infinite slope, which would spoil every gradient before it.
        if not gradient.sum().isfinite():
            gradient = gradient.resolve_conj().nan_to_num(0, 0, 0)
        ctx.listener(gradient)
        return gradient, None, None


class Sensitivity(TensorRun):
    """After `probe`, its sums are parts of the squared relative error of the results."""

    def __init__(self, simulation: Simulation, dtype: str, tick: Callable[[], None], with_weights: bool) -> None:
        super().__init__(simulation.leaves, simulation.sizes, tick, dtype)
        self.with_weights = with_weights
        self.errors, self.escapes = simulation.errors, simulation.escapes
        self.anchor = torch.zeros((), requires_grad=True)
        self.by_wire: dict[Wire, float] = defaultdict(float)
        self.by_escape: dict[Escape, float] = defaultdict(float)
        """The part of `by_wire` that is due to the entries that left their range."""
        self.by_weight: dict[str, list[Tensor]] = defaultdict(list)
        """The gradient of each weight in each pass, to a few digits."""

    def edge(self, wire: Wire) -> Tensor:
        value = super().edge(wire)
        if not (value.is_floating_point() or value.is_complex()) or not value.numel():
            return value
        if isinstance(wire.op, ops.Weight) and self.with_weights and not value.is_complex():
            listener = functools.partial(self._weigh, wire.op.name)
        elif value.requires_grad or self.turn(wire) in self.errors:
            listener = functools.partial(self._blame, wire, self.turn(wire))
        else:
            return value
        wide = value if value.is_complex() else value.to(getattr(torch, self.dtype))
        tapped: Tensor = _Tap.apply(wide, self.anchor, listener)  # type: ignore[no-untyped-call]
        return tapped

    def on_opaque(self, wire: Wire, op: ops.Opaque) -> Tensor:
        inputs = [x for x in self.inputs_of(wire).values() if x.requires_grad]
        result = self.on_other(wire, op)
        if inputs and result.requires_grad:
            try:
                torch.autograd.grad(result.sum().real, inputs, retain_graph=True, allow_unused=True)
            except RuntimeError:
                self.notes[f"{op.name} has no derivative, so what comes before it gets no share through it"] = None
                return result.detach()
        return result

    def probe(self, results: Sequence[Tensor], errors: Tensor, size: float, most: int, report: Report) -> None:
        """Take up to `most` backward passes. `errors` were seen in the results, whose length is `size`."""
        counts = [x.numel() for x in results]
        for turn, vector in enumerate(_cotangents(errors.nan_to_num(0, 0, 0), most), 1):
            self.tick()
            report(f"following errors back from the results, pass {turn} of {min(most, sum(counts))}")
            parts = zip(torch.split(vector / size, counts), results, strict=True)
            cotangents = {x: part.to(x).view(x.shape) * x.isfinite() for part, x in parts if x.requires_grad}
            if cotangents:
                outputs, given = list(cotangents), list(cotangents.values())
                torch.autograd.grad(outputs, self.anchor, given, retain_graph=True, allow_unused=True)

    def _blame(self, wire: Wire, turn: Any, gradient: Tensor) -> None:
        if turn in self.errors:
            squares = (gradient.abs() * self.errors[turn]).square_()
            self.by_wire[wire] += float(squares.sum())
            for escape in self.escapes.get(turn, ()):
                self.by_escape[escape] += float(squares[escape.entries].sum())

    def _weigh(self, name: str, gradient: Tensor) -> None:
        self.by_weight[name].append(gradient.to(torch.bfloat16, memory_format=torch.contiguous_format))


def _cotangents(hint: Tensor, most: int) -> Iterator[Tensor]:
    """Vectors whose outer products sum to the identity: exactly if there are few entries, and else on average.

    Errors often lie mostly along a few directions, which random vectors weigh badly. So the first is along `hint`, an
    error that was seen, and the random ones cover only the rest (the deflation of Hutch++).
    """
    count, length = hint.numel(), float(hint.norm())
    if count <= most:
        yield from torch.eye(count, dtype=hint.dtype, device=hint.device)
        return
    along = hint / (length or 1)
    if length:
        yield along
    draws, generator = most - 1 if length else most, torch.Generator().manual_seed(0)
    for _ in range(draws):
        signs = 2 * torch.randint(2, (count,), generator=generator, dtype=torch.int8, device="cpu").to(hint) - 1
        yield (signs - (signs @ along) * along) / draws**0.5
