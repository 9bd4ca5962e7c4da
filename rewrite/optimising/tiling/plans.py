"""Choosing tile sizes by the cost model, and confirming the chosen derivation with the checker."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hypergraph import ops
from hypergraph.graph import Hypergraph
from hypergraph.wire import Wire, walk
from rewrite.egraph.saturation import Use, as_step
from rewrite.lowering import kernel_obstacle
from rewrite.optimising.cost import Model
from rewrite.optimising.tiling.loops import Plan, parallel_axes, tile
from rewrite.optimising.tiling.regions import Region
from rewrite.optimising.tiling.streaming import WIDEST
from rules.checker import Checker
from rules.proof import Proof, ProofError, Step
from rules.signs import SignAnalysis

_REGISTERS = 128 * 128
"""The most entries of one tile that a block of GPU threads can hold without spilling."""


@dataclass(frozen=True)
class Tiled:
    wire: Wire
    steps: Sequence[Use | Step]
    blocked: Sequence[Wire]


def best_tiling(region: Region, model: Model, signs: SignAnalysis, must: bool) -> Tiled | str | None:
    """The cheapest tiled form of a region, or the reason why there is none.

    None says that tiling is predicted not to pay, which `must` overrules.
    """
    outside = {w for v in region.wires for w in v.inputs} - region.wires - region.feeders
    outside |= {w for v in region.feeders for w in v.inputs} - region.wires
    untiled = model.total([region.root], outside).seconds
    if not must and not model.fused and model.size(region.peak) <= model.target.fast_bytes * model.target.units:
        return None
    axes, obstacle = parallel_axes(region), "no axis of its result can be split"
    for online in (True, False):
        prices: dict[Plan, float] = {}

        def price(plan: Plan, prices: dict[Plan, float] = prices) -> float:
            nonlocal obstacle
            if plan not in prices:
                wire, _ = tile(region, plan, model, signs)
                problem = _obstacle(wire, region, model, outside)
                obstacle = problem or obstacle
                prices[plan] = math.inf if problem else model.total([wire], outside).seconds
            return prices[plan]

        plan = _descend(*_space(region, axes, model, online), price)
        if prices[plan] == math.inf:
            return obstacle if must else None
        if prices[plan] > 2 * untiled and not must:
            return None
        wire, derivation = tile(region, plan, model, signs)
        try:
            _confirm(region.root, wire, derivation.steps)
        except ProofError as error:
            obstacle = f"the checker refused a step: {error}"
        else:
            return Tiled(wire, derivation.steps, list(derivation.blocked))
    return obstacle


def _confirm(root: Wire, wire: Wire, steps: Sequence[Use | Step]) -> None:
    nothing = Hypergraph((), ())
    checker = Checker(Proof(nothing, nothing))
    for step in steps:
        checker.accept(as_step(step))
    if not checker.same(root, wire):
        raise ProofError("the steps do not join the region to its tiled form")


def _obstacle(wire: Wire, region: Region, model: Model, outside: set[Wire]) -> str | None:
    made = [w for w in walk([wire], outside.__contains__) if w not in outside]
    if region.peak in made or wire is region.root:
        return "its largest intermediate is needed whole"
    if not model.fused:
        return None
    inner = [w for w in made if any(s.kind == "loop" for s in w.free) and not isinstance(w.op, ops.Scan)]
    if any(model.count(w.shape) > _REGISTERS for w in inner if w.operands and not isinstance(w.op, ops.Cast)):
        return "its tiles do not fit in registers"
    nests = [w for w in made if isinstance(w.op, ops.Scan) and not any(s.kind == "loop" for s in w.free)]
    return next((found for w in nests if (found := kernel_obstacle(w, model.target))), None)


Options = Sequence[Sequence[int | None]]


def _space(
    region: Region, axes: list[int], model: Model, online: bool
) -> tuple[Options, Sequence[int], Callable[[Sequence[int | None]], Plan]]:
    """The choices for the rows of a tile, the length of a reduction's tile and its bytes; a first guess; the plan."""
    shape = [model.value(n) for n in region.root.shape]
    row = max(axes, key=lambda k: (shape[k], k), default=None)
    batch = [k for k in axes if k != row]
    fast = model.target.fast_bytes * model.target.units
    if model.fused:
        wide = [
            k
            for k, n in enumerate(region.root.shape)
            if k not in axes and (shape[k] > WIDEST or not isinstance(n, int))
        ]

        def kernel(choice: Sequence[int | None]) -> Plan:
            rows = [(row, choice[0] or 1)] if row is not None else []
            return Plan((*((k, 1) for k in batch), *((k, WIDEST // 2) for k in wide), *rows), choice[1], online)

        return [(16, 32, 64, 128), (16, 32, 64, 128)], (2, 2), kernel

    def loops(choice: Sequence[int | None]) -> Plan:
        rows, reduction, room = choice[0] or 1, choice[1], choice[2] or 1
        reduced = max([model.value(n) for w in region.wires for n in w.operands[0].shape[w.degree :]], default=1)
        size = model.size(region.peak) / math.prod(shape[k] for k in axes) * min(1, (reduction or reduced) / reduced)
        tiles = []
        for k in [] if row is None else [row, *reversed(batch)]:
            step = min(shape[k], rows if k == row else max(1, int(room / size)))
            step = step if k == row else math.ceil(shape[k] / math.ceil(shape[k] / step))
            tiles += [(k, step)] * (step < shape[k] or (k == row and not isinstance(region.root.shape[k], int)))
            size *= step
        return Plan(tuple(reversed(tiles)), reduction, online)

    scale = 64 if model.target.gpu else 1
    rows = [n * (8 if model.target.gpu else 1) for n in (4, 8, 16, 32, 64, 128, 256, 512, 1024)]
    return (
        [rows, (128, 256, 512, 1024, 2048, 4096, None), [fast * scale * n // 2 for n in (1, 2, 4, 8)]],
        (5, 3, 1),
        loops,
    )


def _descend(
    options: Options, first: Sequence[int], make: Callable[[Sequence[int | None]], Plan], price: Callable[[Plan], float]
) -> Plan:
    """Change one choice at a time for as long as the predicted time falls."""

    def plan(at: Sequence[int]) -> Plan:
        return make([values[k] for values, k in zip(options, at, strict=True)])

    best = tuple(first)
    while True:
        # While nothing fits, every other value is tried, and not only the neighbours.
        reach = 2 if price(plan(best)) < math.inf else len(max(options, key=len))
        near = [
            (*best[:axis], k, *best[axis + 1 :])
            for axis, values in enumerate(options)
            for k in range(len(values))
            if abs(k - best[axis]) < reach or (values[k] is None)
        ]
        near += [(0,) * len(options)] * (reach > 2)
        better = min(near, key=lambda at: price(plan(at)))
        if price(plan(better)) >= 0.995 * price(plan(best)):
            return plan(best)
        best = better
