"""The way in: a scan as a kernel for a backend, or the reason why it is none."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hypergraph.wire import Wire
from rewrite.lowering.kernels.c import launching as c
from rewrite.lowering.kernels.gpu import launching as gpu
from rewrite.lowering.kernels.tiles import Obstacle
from rewrite.lowering.scans import Kernel, Launcher
from rewrite.lowering.scopes import Dims
from rewrite.lowering.writer import Writer


def launcher_for(backend: str, target: gpu.Device | None, is_worth: Callable[[Wire], bool]) -> Launcher | None:
    def launch(w: Writer, scan: Wire, dims: Sequence[Dims]) -> Kernel | None:
        try:
            if backend == "triton":
                return gpu.launch(w, scan, dims, target)
            if problem := c.compiler_problem():
                raise Obstacle(problem)
            if not is_worth(scan):
                found = c.estimate(scan, {})
                raise Obstacle(found if isinstance(found, str) else "the library's calls are predicted to be faster")
            return c.launch(w, scan, dims)
        except Obstacle as obstacle:
            w.notes.append(f"the scan over {scan.op.label} stays a torch loop, because {obstacle}")
            return None

    return launch if backend in ("c", "triton") else None
