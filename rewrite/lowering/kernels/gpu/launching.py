"""A kernel's definition, its configuration for a target, and the torch code that launches it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from hypergraph.index import positions
from hypergraph.wire import Wire
from rewrite.lowering.code import Line, listed, tupled
from rewrite.lowering.kernels import grid
from rewrite.lowering.kernels.blocks import Language
from rewrite.lowering.kernels.gpu.printer import Printer
from rewrite.lowering.kernels.gpu.registers import FUNCTIONS, Usage, strides
from rewrite.lowering.kernels.naming import renamer
from rewrite.lowering.kernels.nests import program_of
from rewrite.lowering.kernels.tiles import HALVES, Obstacle
from rewrite.lowering.scans import Kernel
from rewrite.lowering.scopes import Dims, extents, held, variable
from rewrite.lowering.views import tensor
from rewrite.lowering.writer import Writer

_LANGUAGE = Language(FUNCTIONS, lambda wire: positions(wire.shape))
_ROOM, _LEAST_RUN = 2048, 8
"""The entries of a chain or of a recurrence's state in one program, and the fewest of them that are contiguous."""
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
_INTERPRETED = 'INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")'
_BFLOAT16 = (
    "# Triton's interpreter cannot compute in bfloat16.\n"
    "BFLOAT16 = tl.constexpr(tl.float32 if INTERPRETED else tl.bfloat16)"
)
_HELPERS = {
    "BFLOAT16": [_INTERPRETED, _BFLOAT16],
    "max_or_nan": [_INTERPRETED, _EXTREME.format(name="max")],
    "min_or_nan": [_INTERPRETED, _EXTREME.format(name="min")],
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
        printer = _printer(scan)
        printer.body()
        _configure(printer.usage, target)
    except Obstacle as obstacle:
        return str(obstacle)
    return None


def _printer(scan: Wire) -> Printer:
    program = program_of(scan, _LANGUAGE)
    if not program.grid:
        grid.share_out(program, _ROOM, _LEAST_RUN)
    return Printer(program)


def _configure(usage: Usage, target: Device | None) -> tuple[int, int]:
    """The number of warps, and the deepest pipeline of loads that fits in shared memory."""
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
    on_tensor_cores = HALVES if getattr(target, "tensor_cores", True) else ()
    unrolled = max((count for dtype, count in usage.multiplications.items() if dtype not in on_tensor_cores), default=0)
    if target and unrolled > (1 << 17 if on_tensor_cores else 1 << 15):
        raise Obstacle("its matrix products, which cannot use tensor cores, are too large for the registers")
    # Four warps share 64 rows of a product on the tensor cores. Otherwise, more warps only spread the registers.
    many = usage.rows > 64 or usage.computed >= 1 << 16 if usage.rows else usage.largest >= 1 << 14
    return 8 if many else 4, next((stages for stages, size in needs.items() if size <= room), 1)


def launch(w: Writer, scan: Wire, dims: Sequence[Dims], target: Device | None) -> Kernel:
    """Raises `Obstacle` if the scan cannot be a kernel."""
    printer = _printer(scan)
    program, body = printer.program, printer.body()
    warps, stages = _configure(printer.usage, target)
    lines, results = [], []
    arrays = [w.bind(tensor(w, w.expand(buffer.wire.array)), "array") for buffer in program.reads]
    renamed = renamer(program, {buffer: variable(w.expand(buffer.wire.array)) for buffer in program.reads})
    for buffer, layout in zip(program.writes, dims, strict=True):
        shape, name = buffer.wire.shape, w.declare("result", 0)
        lines.append(Line((name,), f"torch.empty({w.sizes(extents(shape, layout))}, {w.made(buffer.dtype)})"))
        results.append(name)
        arrays.append(tensor(w, held(name, shape, layout, buffer.dtype)))
    buffers = [*program.reads, *program.writes]
    steps = [name for buffer in buffers for name in strides(buffer)]
    mentioned = {name for line in body for name in line.uses}
    if widen := [Line((name,), f"tl.cast({name}, tl.int64)") for name in steps if name in mentioned]:
        body.insert(0, Line((), "if WIDE:", body=widen))
    helpers = dict.fromkeys(text for name, texts in _HELPERS.items() if name in mentioned for text in texts)
    w.definitions += [text for text in helpers if text not in w.definitions]
    parameters = [*(buffer.name for buffer in buffers), *steps, *map(program.name, program.sizes)]
    parameters += ["WIDE: tl.constexpr", "PRECISION: tl.constexpr"]
    name = w.define_once("kernel", parameters, body, "@triton.jit", renamed)
    call = [name, w.spell(program.programs), tupled(arrays), w.sizes(size.ix for size in program.sizes)]
    call += [f"num_warps={warps}", f"num_stages={stages}"]
    return Kernel([*lines, Line((), f"launch({listed(call)})"), Line((), f"return {listed(results)}")])
