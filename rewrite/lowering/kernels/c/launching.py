"""From a scan to a C kernel: its plan, its price, and the torch code that calls it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import NamedTuple

import torch

from hypergraph import ops
from hypergraph.index import Ix, Shape, Symbol
from hypergraph.wire import Array, Wire, children, replace
from rewrite.lowering import channels
from rewrite.lowering.code import Line, listed, tupled
from rewrite.lowering.kernels import grid, passes, tiles
from rewrite.lowering.kernels.blocks import Language
from rewrite.lowering.kernels.c import functions, printer, runtime
from rewrite.lowering.kernels.c.layout import Layout, lay_out
from rewrite.lowering.kernels.naming import renamer
from rewrite.lowering.kernels.nests import program_of
from rewrite.lowering.kernels.reading import is_immediate
from rewrite.lowering.kernels.tiles import Obstacle, TileProgram
from rewrite.lowering.scans import Kernel
from rewrite.lowering.scopes import Dims, apart, extents, held, variable, whole
from rewrite.lowering.views import tensor, view
from rewrite.lowering.writer import Writer

_ROOM = 4096
"""The entries of a tile that leaves room for a few more in the first level of a core's cache."""
_LEAST_RUN = 64
_MOST_BYTES = 16 << 20
"""Of one thread's tiles."""


class Estimate(NamedTuple):
    flops: float
    """What a core could do of a large float32 matrix product in the time that the kernel takes on it."""
    programs: int
    scratch_bytes: int
    skippable_flops: float
    """If it skips steps, the arithmetic of its products in all of them, which `flops` includes. Otherwise zero."""
    is_team: bool
    """As in `Layout`."""


def compiler_problem() -> str | None:
    """Why C kernels cannot be built here, or None if they can."""
    return _problem(os.environ.get("CC"))


@cache
def _problem(compiler: str | None) -> str | None:
    try:
        runtime.build_c("int kernel(void) {\n#pragma omp parallel\n{}\nreturn 0;\n}")
    except OSError as error:
        return f"no working C compiler with OpenMP was found ({error})"
    return None


def build_ahead(code: ModuleType) -> None:
    """Build a generated file's kernels side by side, where its first call would build them in turn."""
    sources = [text for name, text in vars(code).items() if name.startswith("KERNEL")]
    if len(sources) > 1:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(code.c_kernel, sources))


def _flat(x: Array) -> Shape:
    """Where each entry of an array lies, if its wire is contiguous."""
    offset: Ix = 0
    for part, length in zip(x.index, x.wire.shape, strict=True):
        offset = offset * length + part
    return (offset,)


def _planned(scan: Wire, place: Callable[[Wire], Array], sizes: Mapping[Symbol, int]) -> tuple[TileProgram, Layout]:
    program = program_of(scan, Language(functions.FUNCTIONS, lambda wire: _flat(place(wire))))
    grid.coalesce(program)
    grid.share_out(program, _ROOM, _LEAST_RUN)
    passes.hoist(program)
    layout = lay_out(program, sizes)
    if (size := printer.scratch_bytes(program, layout)) > _MOST_BYTES:
        raise Obstacle(f"its tiles take {size >> 20} MiB")
    return program, layout


def estimate(scan: Wire, sizes: Mapping[Symbol, int], frames: channels.Frames = frozenset()) -> Estimate | str:
    """What an outermost scan would cost as a kernel on dense arrays, or why it cannot be one.

    Images in `frames` have their channels last.
    """
    # The layers of a model differ only in what they read.
    arrays = [wire for wire in children(scan) if not is_immediate(wire.array) and wire.op != ops.Cast("float32")]
    blanks = {wire: Wire(ops.Input(wire.type, f"_{k}")) for k, wire in enumerate(arrays)}
    return _estimate(replace([scan], blanks)[scan].sibling(0), tuple(sorted(sizes.items())), frames)


@lru_cache(1 << 10)
def _estimate(scan: Wire, sizes: tuple[tuple[Symbol, int], ...], frames: channels.Frames) -> Estimate | str:
    try:
        program, layout = _planned(scan, partial(channels.likely_place, frames), dict(sizes))
    except Obstacle as obstacle:
        return str(obstacle)
    skips = any(isinstance(statement, tiles.Skip) for statement in program.work())
    held, skippable = printer.scratch_bytes(program, layout), 2 * layout.multiply_adds if skips else 0
    return Estimate(32 * layout.cost, grid.typical(program.programs), held, skippable, layout.is_team)


def launch(w: Writer, scan: Wire, dims: Sequence[Dims]) -> Kernel:
    """Raises `Obstacle` if the scan cannot be a kernel."""
    results = [scan.sibling(port) for port in range(scan.ports)]
    places = {x: held("result", x.shape, order, x.dtype) for x, order in zip(results, dims, strict=True)}
    owned, is_convolved = set(w.owned), channels.is_convolved(scan)

    def place(wire: Wire) -> Array:
        """The kernel reads a variable as it lies in memory, and makes any view of it by itself."""
        if wire not in places:
            x = w.expand(wire.array)
            if is_convolved and channels.is_image(wire.shape, w.frames) and not channels.is_last(x):
                # It was priced with the channels last. The call copies an array that is not contiguous.
                order = apart(channels.order(x.rank))
                x = held(w.bind(view(w, x, order, full=True), "image"), x.shape, order, x.dtype)
            places[wire] = x if variable(x) else whole(w.bind(tensor(w, x), "array"), wire.type)
        return places[wire]

    program, layout = _planned(scan, place, {})
    names = {buffer: variable(places[buffer.wire]) for buffer in program.reads}
    readers = Counter(names.values())
    spare = next((x for x in grid.overwritable(program) if names[x] in owned and readers[names[x]] == 1), None)
    source = f'r"""\n{printer.source(program, layout, spare)}\n"""'
    name = w.append_once("KERNEL", source, renamer(program, names))
    w.appendix.pop("C_HEADER", None)
    w.appendix["C_HEADER"] = f'r"""\n{functions.header(w.appendix.values())}\n"""'
    arrays = [places[buffer.wire] for buffer in program.reads]
    reads = (tupled([variable(x), w.sizes(x.wire.shape), f"torch.{x.dtype}"]) for x in arrays)
    writes = (tupled([w.sizes(extents(x.shape, d)), f"torch.{x.dtype}"]) for x, d in zip(results, dims, strict=True))
    arguments = [name, f"[{listed(reads)}]", f"[{listed(writes)}]", *(w.spell(size.ix) for size in program.sizes)]
    if spare is not None:
        arguments.append("spare=spare")
    found = w.declare("results", 0)
    attempt = Line((found,), f"run_c({listed(arguments)})")
    ending = Line((), f"if {found} is not None:", body=[Line((), f"return {found}")])
    return Kernel([attempt, ending], may_decline=True, overwrites=names[spare] if spare else None)
