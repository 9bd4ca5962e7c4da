"""A kernel's definition, its configuration for a target, and the torch code that launches it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from hypergraph.wire import Wire
from rewrite.lowering.code import Line, listed, needed, tupled
from rewrite.lowering.kernels.nest import Kernel, kernel_of
from rewrite.lowering.kernels.reading import Obstacle
from rewrite.lowering.loops import Loop
from rewrite.lowering.scopes import Dims, extents, held
from rewrite.lowering.views import tensor
from rewrite.lowering.writer import Writer

_COMMON_BYTES = 99 << 10
"""The shared memory that a block can have on any NVIDIA GPU since Ampere."""
_EXTREME = """@triton.jit
def {name}_of_two(a, b):
    return tl.{name}imum(a, b, tl.PropagateNan.ALL)


@triton.jit
def {name}_or_nan(x, axis: tl.constexpr):
    if INTERPRETED:  # It would call the function once for each entry.
        return tl.{name}(x, axis) + tl.sum(tl.where(x != x, x, 0.0), axis)
    else:
        return tl.reduce(x, axis, {name}_of_two)"""
_ARGMAX = """@triton.jit
def argmax_or_nan(x, axis: tl.constexpr):
    missing = (x != x).to(tl.int32)
    return tl.where(tl.max(missing, axis) > 0, tl.argmax(missing, axis), tl.argmax(x, axis))"""
_INTERPRETED = 'INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")'
_BFLOAT16 = (
    "# Triton's interpreter cannot compute in bfloat16.\n"
    "BFLOAT16 = tl.constexpr(tl.float32 if INTERPRETED else tl.bfloat16)"
)
_HELPERS = {
    "BFLOAT16": [_INTERPRETED, _BFLOAT16],
    "max_or_nan": [_INTERPRETED, _EXTREME.format(name="max")],
    "min_or_nan": [_INTERPRETED, _EXTREME.format(name="min")],
    "argmax_or_nan": [_ARGMAX],
}
"""The definitions that a name in a kernel needs. Triton's own maxima skip NaNs, and torch's do not."""


class Device(Protocol):
    """What lowering needs to know of a target."""

    @property
    def name(self) -> str: ...

    @property
    def fast_bytes(self) -> int:
        """The shared memory that one block can have."""


def kernel_obstacle(scan: Wire, target: Device | None = None) -> str | None:
    """Why an outermost scan cannot become one Triton kernel, or None if it can."""
    try:
        _configure(kernel_of(scan), target)
    except Obstacle as obstacle:
        return str(obstacle)
    return None


def _configure(kernel: Kernel, target: Device | None) -> tuple[int, int]:
    """The number of warps, and the deepest pipeline of loads that fits in shared memory."""
    usage = kernel.usage
    streamed = sum(size for size, anew in usage.staged.values() if anew)
    resident = sum(size for size, anew in usage.staged.values() if not anew)
    room = target.fast_bytes if target else _COMMON_BYTES
    # Reductions and changes of layout need scratch space too.
    needs = {stages: resident + stages * streamed + (4 << 10) for stages in (3, 2, 1)}
    # With one stage nothing would be loaded while a tile is worked on, so smaller tiles are better.
    if target and needs[2] > room:
        raise Obstacle(
            f"its tiles need about {needs[2] >> 10} KiB of shared memory, and {target.name} has {room >> 10}"
        )
    if target and usage.multiplications > 1 << 17:
        raise Obstacle("its float32 matrix products are too large for the registers")
    # Four warps share 64 rows of a product on the tensor cores. Otherwise, more warps only spread the registers.
    many = usage.rows > 64 or usage.computed >= 1 << 16 if usage.rows else usage.largest >= 1 << 14
    return 8 if many else 4, next((stages for stages, size in needs.items() if size <= room), 1)


def launch(w: Writer, wire: Wire, dims: Sequence[Dims], target: Device | None) -> Loop | None:
    try:
        kernel = kernel_of(wire)
        warps, stages = _configure(kernel, target)
    except Obstacle as obstacle:
        w.notes.append(f"the scan over {wire.op.label} stays a torch loop, because {obstacle}")
        return None
    lines, results, arrays = [], [], []
    for source in kernel.reads:
        arrays.append(w.bind(tensor(w, w.expand(source.array)), "array"))
    for port, layout in enumerate(dims):
        result = wire.sibling(port)
        results.append(w.declare("result", 0))
        arrays.append(w.declare("result_view", 0))
        lines.append(
            Line((results[-1],), f"torch.empty({w.sizes(extents(result.shape, layout))}, {w.made(result.dtype)})")
        )
        lines.append(Line((arrays[-1],), tensor(w, held(results[-1], result.shape, layout, result.dtype))))
    pointers = [*kernel.reads.values(), *kernel.writes]
    strides = [name for pointer in pointers for name in pointer.strides.values()]
    parameters = [*(p.name for p in pointers), *strides, *kernel.sizes.values()]
    body = needed(kernel.lines, ())
    mentioned = {name for line in body for name in line.uses}
    if widen := [Line((name,), f"tl.cast({name}, tl.int64)") for name in strides if name in mentioned]:
        body.insert(0, Line((), "if WIDE:", body=widen))
    helpers = dict.fromkeys(text for name, texts in _HELPERS.items() if name in mentioned for text in texts)
    w.definitions += [text for text in helpers if text not in w.definitions]
    name = w.define_once("kernel", [*parameters, "WIDE: tl.constexpr", "PRECISION: tl.constexpr"], body, "@triton.jit")
    numbers = w.sizes(size.ix for size in kernel.sizes)
    call = [name, w.spell(kernel.programs), tupled(arrays), numbers, f"num_warps={warps}", f"num_stages={stages}"]
    return Loop([*lines, Line((), f"launch({listed(call)})")], results, list(dims))
