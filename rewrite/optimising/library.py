"""What torch's own calls do behind their names: which path they take, its arithmetic and its scratch memory."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from hypergraph import ops
from hypergraph.definitions import CONVOLUTIONS, RUNNING, unfold
from hypergraph.dtypes import BITS
from hypergraph.index import axis, linear_in
from hypergraph.passes.axes import axes_of, used
from hypergraph.wire import Array, Wire, walk

if TYPE_CHECKING:
    from rewrite.optimising.cost import CostModel

_ALONG_ROWS = ("softmax", "log_softmax", "layer_norm", "rms_norm")
_ENTRY_BY_ENTRY = 30
_FEW_ROWS = 32
_REORDERING = 60
_BY_PHASE = 1.5
"""A transposed convolution with a stride has short inner loops on a CPU."""
_BY_EXPERT = 1.3
"""A CPU's threads wait for each other after each expert's product and each copy of its rows."""
SLOW_ON_A_CPU = {
    **dict.fromkeys(("lt", "le", "eq", "isnan", "sqrt", "rsqrt"), 12),
    **dict.fromkeys(("exp", "sigmoid", "silu", "gelu", "softmax", "log_softmax", "layer_norm", "rms_norm"), 20),
    **dict.fromkeys(("log", "log1p", "expm1", "elu", "erf", "sin", "cos"), 32),
    **dict.fromkeys(("where", "tanh", "gelu_tanh", "softplus", "pow", "topk", "logsumexp"), 55),
}
_SCALAR_MAXIMUM = 55
_EACH_RUN, _VECTORS_FROM = 320, 32
"""What a reduction pays for each run of entries that lie together, and the length from which a maximum has vectors."""


def cpu_flops(wire: Wire) -> float | None:
    """The operations that torch could do in the time that its call takes for one entry, if that is very long."""
    if wire.op.reduces and len(wire.operands) == 1 and wire.targets:
        return _short_runs(wire)
    if isinstance(wire.op, ops.Cast) and wire.operands[0].dtype == "bool":
        return _ENTRY_BY_ENTRY
    flops = SLOW_ON_A_CPU.get(wire.op.label) if isinstance(wire.op, ops.Map | ops.TopK | ops.Defined) else None
    return _ENTRY_BY_ENTRY + (flops or 0) if wire.is_pointwise and any(map(_skips_entries, wire.operands)) else flops


def cpu_seconds(wire: Wire, costs: CostModel) -> float:
    """The time of a call that `cpu_flops` knows. Otherwise zero."""
    target = costs.target
    rate = (target.function_flops if wire.op.label in SLOW_ON_A_CPU else None) or target.vector_flops
    return (cpu_flops(wire) or 0) * costs.count(wire.operands[0].shape) / rate


def is_thin_product(wire: Wire, costs: CostModel) -> bool:
    """Whether a product takes a few rows through a large matrix, which a CPU's library first copies into panels."""
    sides = None if costs.target.gpu or wire.in_loop else costs.matmul_sides(wire)
    if sides is None or not 1 < min(sides[:2]) <= _FEW_ROWS:
        return False
    return max(sides[:2]) * sides[2] * BITS[wire.dtype] // 8 > costs.target.fast_bytes


def _short_runs(wire: Wire) -> float | None:
    """For one entry of a reduction whose innermost loop is short, as that of a pool or a sum of coordinates is."""
    (x,), run, joined = wire.operands, 1, set[int]()
    reduced = used(x) - set(range(wire.batch_rank))
    for part, whole in zip(reversed(x.index), reversed(x.wire.shape), strict=True):
        along = [k for k in reduced if (line := linear_in(part, axis(k, x.shape[k]))) and line[0] == 1]
        if whole == 1:
            continue
        if not along or not isinstance(length := x.shape[along[0]], int):
            break
        run, joined = run * length, joined | {along[0]}
        if length != whole:
            break
    if not 1 < run < _VECTORS_FROM:
        return None
    each = _EACH_RUN / run if isinstance(wire.op, ops.Contract) else _SCALAR_MAXIMUM
    return each if joined == reduced else each + _EACH_RUN / run


def _skips_entries(x: Array) -> bool:
    """Whether a read takes every second or later entry of a row, as a pool's does. torch has no vectors for that."""
    lines = (linear_in(x.index[-1], axis(k, n)) for k, n in enumerate(x.shape) if x.index and x.wire.operands)
    steps = [abs(line[0]) for line in lines if line and isinstance(line[0], int) and line[0]]
    return min(steps, default=1) > 1


def is_written_out(wire: Wire, costs: CostModel) -> bool:
    """Whether torch has no fused kernel for an attention, and so stores all its scores."""
    if wire.op.label != "attention":
        return False
    q, _, v = wire.operands[:3]
    strided = not all(map(_has_dense_rows, wire.operands[:3]))
    return strided or (wire.dtype == "float64" if costs.target.gpu else q.shape[-1] != v.shape[-1])


def library_arithmetic(wire: Wire, op: ops.Defined, costs: CostModel) -> tuple[float, float]:
    """The operations of a call, and the time that they alone take."""
    if op.name in RUNNING:
        return costs.count(wire.shape), 4 * costs.count(wire.shape) / costs.target.vector_flops
    if op.name == "transposed_convolution":
        # The library skips the zeros between the entries of the input.
        flops, seconds = costs.arithmetic(unfold(wire).wire)
        spacing = math.prod(dict(op.params)["stride"])
        return flops / spacing, seconds / spacing * (1 if costs.target.gpu or spacing == 1 else _BY_PHASE)
    inner = [w for w in walk([unfold(wire).wire], wire.inputs.__contains__) if w not in wire.inputs]
    parts = [costs.arithmetic(w) for w in inner if not isinstance(w.op, ops.Gather | ops.Concat)]
    flops, seconds = sum(part[0] for part in parts), sum(part[1] for part in parts)
    if op.name == "convolution":
        # The library works through every position, even where the input repeats.
        more = 2 * costs.count(wire.shape) * costs.count(wire.operands[1].shape[wire.batch_rank + 1 :]) / max(flops, 1)
        flops, seconds = flops * more, seconds * more + _reordering_seconds(wire, costs)
    if op.name == "dispatch":
        rate = costs.target.matmul_flops.get(wire.dtype, costs.target.vector_flops)
        rows = costs.count(wire.shape[:-1]) / costs.value(wire.operands[2].shape[-3])
        flops = 2 * costs.count(wire.shape) * costs.value(wire.operands[0].shape[-1])
        seconds = flops / rate * (1 + 12 / max(rows, 1)) * (1 if costs.target.gpu else _BY_EXPERT)
    if dict(op.params).get("causal") and (length := costs.value(wire.operands[0].shape[-2])) > 512:
        return flops * (0.5 + 256 / length), seconds * (0.5 + 256 / length)
    return flops, seconds


def _reordering_seconds(convolution: Wire, costs: CostModel) -> float:
    """At every call a CPU's library copies the weights into its own layout, by way of the images' one."""
    if costs.target.gpu:
        return 0
    weights = costs.count(convolution.operands[1].shape[convolution.batch_rank :])
    return (2 if costs.frames else 1) * _REORDERING * weights / costs.target.vector_flops


def scratch_bytes(wire: Wire, costs: CostModel) -> int:
    """About the most that a call holds while it runs, beside its operands and its result."""
    positions = sum(costs.read(x) for x in wire.operands if isinstance(x.wire.op, ops.Position))
    return positions + (_workspace(wire, costs) if isinstance(wire.op, ops.Defined | ops.TopK) else 0)


def _workspace(wire: Wire, costs: CostModel) -> int:
    name, x = wire.op.label, wire.operands[0]
    width = BITS[x.dtype] // 8
    wide = max(width, 4)  # 16-bit floats are worked on as float32.
    entries = costs.count(x.shape)
    if name == "attention":
        masks = [m for m in wire.operands[3:] if m.dtype == "bool"]
        added = width * sum(costs.count(m.shape[k] for k in used(m)) for m in masks)
        if not is_written_out(wire, costs):
            return added + min(costs.size(wire), costs.target.fast_bytes * costs.target.units)
        # The scores, their softmax, and two masks, beside scaled copies of the operands.
        scores = costs.count((*x.shape[:-1], wire.operands[1].shape[-2]))
        return added + (2 * wide + 2) * scores + 2 * wide * sum(costs.count(y.shape) for y in wire.operands[:3])
    if name in CONVOLUTIONS:
        if wire.dtype == "float64":  # Each window is copied out.
            kernel = wire.operands[1].shape[wire.batch_rank :]
            windows = costs.count(wire.shape) // costs.value(kernel[0])
            return width * windows * costs.count((x.shape[wire.batch_rank], *kernel[2:]))
        return sum(map(costs.read, wire.operands)) + costs.size(wire)  # Copies in the library's own layout.
    if name == "dispatch":
        return width * entries + 2 * costs.size(wire)
    if name == "cummax":
        return 8 * entries  # The positions of the maxima.
    if name == "logsumexp":
        return wide * entries
    if isinstance(wire.op, ops.TopK):
        # A stable ranking of more than one entry is a whole sort.
        whole = wire.op.stable and wire.op.k != 1
        return (width + 8) * entries - costs.size(wire) if whole else width * costs.count(wire.shape)
    if name == "rms_norm" and width < wide:
        return 2 * wide * entries
    return width * entries if name in _ALONG_ROWS and not _has_dense_rows(x) else 0


def _has_dense_rows(x: Array) -> bool:
    """Whether the last axis is the one that runs fastest in memory, as far as the reindexing shows."""
    is_stored = not x.wire.operands
    return not is_stored or x.shape[-1] == 1 or axes_of(x.index, x.shape)[-1:] == [x.rank - 1]
