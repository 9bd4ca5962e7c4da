"""The way in: a scan as a kernel for a backend, or the reason why it is none."""

from __future__ import annotations

from collections.abc import Sequence

from hypergraph.wire import Wire
from rewrite.lowering.kernels.c import launching as c
from rewrite.lowering.kernels.gpu import launching as gpu
from rewrite.lowering.kernels.tiles import Obstacle
from rewrite.lowering.loops import Kernel, Launcher
from rewrite.lowering.scopes import Dims
from rewrite.lowering.writer import Writer


def launcher_for(backend: str, target: gpu.Device | None) -> Launcher | None:
    def launch(w: Writer, scan: Wire, dims: Sequence[Dims]) -> Kernel | None:
        try:
            return c.launch(w, scan, dims) if backend == "c" else gpu.launch(w, scan, dims, target)
        except Obstacle as obstacle:
            w.notes.append(f"the scan over {scan.op.label} stays a torch loop, because {obstacle}")
            return None

    return launch if backend in ("c", "triton") else None
