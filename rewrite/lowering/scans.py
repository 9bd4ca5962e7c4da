"""An outermost scan as a function, which runs a kernel if there is one and otherwise the torch loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from hypergraph import ops
from hypergraph.wire import Array, Wire, children, replace, walk
from rewrite.lowering.blocks import finished
from rewrite.lowering.code import Line, listed
from rewrite.lowering.kernels.eager.printer import Variable, write_scan
from rewrite.lowering.schedule import prerequisites
from rewrite.lowering.scopes import Dims, Scope, apart, held, layout
from rewrite.lowering.views import view
from rewrite.lowering.writer import Writer


@dataclass
class Kernel:
    """Lines that call a kernel, and return its results."""

    lines: list[Line]
    may_decline: bool = False
    """Whether they run on past their end where the kernel cannot serve, as when gradients are needed."""
    overwrites: str | None = None
    """A variable in whose memory the lines put the result, if they are given it as `spare` too."""


Launcher: TypeAlias = Callable[[Writer, Wire, Sequence[Dims]], Kernel | None]
"""Writes a scan as a kernel that gives results of these dimensions, if it can."""


def scan(w: Writer, wire: Wire, launcher: Launcher | None) -> Array:
    ports = [wire.sibling(port) for port in range(wire.ports)]
    results = write_scan(w, wire) if w.depth else _outermost(w, wire, launcher)
    for port, result in zip(ports, results, strict=True):
        w.stack[-1].values[port] = held(result.name, port.shape, result.dims, port.dtype)
    return w.stack[-1].values[wire]


def _outermost(w: Writer, wire: Wire, launcher: Launcher | None) -> list[Variable]:
    comment, w.comment = w.comment, ""
    # What is cheap stays put off, so that each function makes it only if it needs it.
    for before in prerequisites(wire):
        if isinstance(before.op, ops.Contract):
            w.read(before.array)
    launcher = None if w.in_backward else launcher
    with _function(w) as torch_lines:
        other = _for_gradients(w, wire) if launcher else None
        results = write_scan(w, wire) if other is None else [_instead(w, other, w.wanted.get(wire))]
        ending = Line((), f"return {listed(result.name for result in results)}")
        torch_lines[:] = finished(w, [*torch_lines, ending], 0, in_tiles=True)
    with _function(w) as kernel_lines:
        kernel = launcher(w, wire, [result.dims for result in results]) if launcher else None
        kernel_lines[:] = finished(w, [*kernel_lines, *kernel.lines], 0, reuse=False) if kernel else []
    parameters = sorted(set(w.captured([*torch_lines, *kernel_lines], 0)) - {"in_place"})
    name = w.names.new("tiles")
    overwrites: tuple[tuple[str, str], ...] = ()
    if kernel and not kernel.may_decline:
        with_grad = w.names.new(f"{name}_with_grad")
        w.define(name, parameters, kernel_lines)
        w.define(with_grad, parameters, [Line(("in_place",), "False"), *torch_lines])
        text = f"run_kernel({listed([name, with_grad, *parameters])})"
    else:
        mode = Line(("in_place",), f"needs_no_record({listed(parameters)})")
        spare = kernel.overwrites if kernel else None
        w.define(name, [*parameters, "spare=None"] if spare else parameters, [*kernel_lines, mode, *torch_lines])
        text = f"{name}({listed(parameters)})"
        overwrites = ((spare, f"{name}({listed(parameters)}, spare={spare})"),) if spare else ()
    hint = "tiled" if w.hint == wire.op.label else w.hint
    names = [w.declare(hint, 0, wire.sibling(port).shape) for port in range(wire.ports)]
    carried = isinstance(wire.op, ops.Scan) and wire.op.carries
    shares = tuple(parameters) if carried else ()
    w.stack[0].lines.append(Line(tuple(names), text, comment, shares=shares, overwrites=overwrites, host=True))
    return [Variable(name, result.dims) for name, result in zip(names, results, strict=True)]


def _for_gradients(w: Writer, wire: Wire) -> Array | None:
    """The array that autograd should go through, moved from a scan of the same kind onto this one's inputs."""
    own = children(wire)
    for kind, x in w.for_gradients.items():
        if kind.op == wire.op and [v.type for v in children(kind)] == [v.type for v in own]:
            given = dict(zip(children(kind), own, strict=True))
            image = replace([kind, x.wire], given)
            leaves = (v for v in walk([x.wire], given.__contains__) if not v.operands and v not in given)
            if image[kind] is wire and all(isinstance(v.op, ops.Constant | ops.Position | ops.Carry) for v in leaves):
                return Array(image[x.wire], x.index, x.shape)
    return None


def _instead(w: Writer, x: Array, wanted: Sequence[int] | None) -> Variable:
    w.in_backward = True
    value = w.expand(x)
    w.in_backward = False
    order = wanted if wanted and w.channels_last else layout([value], range(x.rank))
    # With no dimension for its single step, a chain's result needs no reshaping.
    dims = apart(k for k in order if k or x.shape[0] != 1)
    return Variable(view(w, value, dims, full=True), dims)


@contextmanager
def _function(w: Writer) -> Iterator[list[Line]]:
    """Collect the lines that are hoisted out of a nest, and forget their variables afterwards."""
    top = w.stack[0]
    w.stack[0] = Scope(top.symbols, [], dict(top.values), dict(top.bound))
    yield w.stack[0].lines
    w.stack[0] = top
