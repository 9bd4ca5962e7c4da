"""Scans as Python loops.

An outermost scan becomes a function. When no gradient is needed it fills preallocated outputs and works in place, and
otherwise it recomputes each tile in the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from hypergraph import build, ops
from hypergraph.index import exact_quotient, symbols_of
from hypergraph.passes.guards import unguarded
from hypergraph.wire import Array, Wire, children, replace, walk
from rewrite.lowering.blocks import finished
from rewrite.lowering.code import Line, listed, spell
from rewrite.lowering.schedule import prerequisites
from rewrite.lowering.scopes import Dims, Scope, apart, extents, held, layout, variable
from rewrite.lowering.views import view
from rewrite.lowering.writer import Writer


@dataclass
class Loop:
    """The lines of a scan, and for each result its variable and that variable's dimensions."""

    lines: list[Line]
    names: list[str]
    dims: list[Dims]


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
    if w.depth:
        loop = _loop(w, wire)
        w.stack[-1].lines += loop.lines
    else:
        loop = _outermost(w, wire, launcher)
    for port, name, dims in zip(ports, loop.names, loop.dims, strict=True):
        w.home(wire).values[port] = held(name, port.shape, dims, port.dtype)
    return w.home(wire).values[wire]


def _outermost(w: Writer, wire: Wire, launcher: Launcher | None) -> Loop:
    comment, w.comment = w.comment, ""
    # What is cheap stays put off, so that each function makes it only if it needs it.
    for before in prerequisites(wire):
        if isinstance(before.op, ops.Contract):
            w.read(before.array)
    launcher = None if w.in_backward else launcher
    with _function(w) as torch_lines:
        other = _for_gradients(w, wire) if launcher else None
        loop = _loop(w, wire) if other is None else _instead(w, other, w.wanted.get(wire))
        ending = Line((), f"return {listed(loop.names)}")
        torch_lines[:] = finished(w, [*torch_lines, *loop.lines, ending], 0, in_tiles=True)
    with _function(w) as kernel_lines:
        kernel = launcher(w, wire, loop.dims) if launcher else None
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
    return Loop([], names, loop.dims)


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


def _instead(w: Writer, x: Array, wanted: Sequence[int] | None) -> Loop:
    w.in_backward = True
    value = w.expand(x)
    w.in_backward = False
    dims = apart(wanted if wanted and w.channels_last else layout([value], range(x.rank)))
    return Loop([], [view(w, value, dims, full=True)], [dims])


@contextmanager
def _function(w: Writer) -> Iterator[list[Line]]:
    """Collect the lines that are hoisted out of a nest, and forget their variables afterwards."""
    top = w.stack[0]
    w.stack[0] = Scope(top.symbols, [], dict(top.values), dict(top.bound))
    yield w.stack[0].lines
    w.stack[0] = top


def _extreme(function: str, values: Sequence[str]) -> str:
    return values[0] if len(values) == 1 else f"{function}({listed(values)})"


def _is_even(op: ops.Scan) -> bool:
    """Whether every step certainly has the full length."""
    return all(exact_quotient(high - low, op.step) is not None for high in op.highs for low in op.lows)


def _loop(w: Writer, wire: Wire) -> Loop:
    op, level = wire.op, w.depth + 1
    assert isinstance(op, ops.Scan)
    needed, every_step = unguarded(wire) or (None, wire)
    wanted_positions = needed and view(w, w.read(needed), [[0]], full=True)
    firsts, results = [w.read(x) for x in wire.operands[: op.carries]], every_step.operands[op.carries :]
    lows, highs = [w.spell(x) for x in op.lows], [w.spell(x) for x in op.highs]
    start = w.declare(op.name, level)
    w.starts.add(start)
    scope, head = Scope({op.start: start}), []
    if needed:
        scope.symbols |= dict.fromkeys(symbols_of(op.length), taken := w.declare(f"{start}_len", level))
    for length in () if needed else symbols_of(op.length):
        scope.symbols[length] = str(op.step) if _is_even(op) else w.declare(f"{start}_len", level)
        left = [spell(high - op.start.ix, w.symbols | scope.symbols) for high in op.highs]
        head += [] if _is_even(op) else [Line((scope.symbols[length],), f"min({listed([op.step, *left])})", host=True)]
    dims: list[Dims] = [apart(k for k, n in enumerate(x.shape) if n != 1) for x in firsts]
    names = [w.declare("carry", level, x.shape) for x in firsts]
    # One layout for a carry at every step saves a second compilation.
    settle = ".contiguous()" if w.compiled else ""
    texts = [view(w, x, d, full=True) + settle for x, d in zip(firsts, dims, strict=True)]
    for slot, (x, name) in enumerate(zip(firsts, names, strict=True)):
        scope.values[build.carry(op, slot, x).wire] = held(name, x.shape, dims[slot], x.dtype)

    recompute = not w.checkpointed and _holds_a_tile(wire, op)
    w.checkpointed |= recompute
    w.stack.append(scope)
    w.compute(x.wire for x in results)
    values = [w.read(x) for x in results]
    for x in values[op.carries :]:
        order = layout([x], (k for k, n in enumerate(x.shape) if n != 1))
        dims.append(apart(order if 0 in order else [0, *order]))
    parts = [view(w, x, d, full=True) + settle for x, d in zip(values, dims, strict=True)]
    if w.compiled:
        parts = [w.bind(text, "part") for text in parts]
    sources = tuple(filter(None, map(variable, (*firsts, *values[: op.carries]))))
    before = [Line((name,), text, shares=sources, host=True) for name, text in zip(names, texts, strict=True)]
    body = scope.lines
    if recompute:
        body, parts = _checkpoint(w, body, parts, level)
        w.checkpointed = False
    after = []
    for slot in range(op.carries, wire.ports):
        port, at = wire.sibling(slot), [list(group) for group in dims[slot]].index([0])
        shape = extents(port.shape, dims[slot])
        names.append(w.declare("joined", level - 1, shape))
        pieces = w.declare("parts", level - 1, shape)
        before.append(Line((pieces,), f"Parts({w.sizes(shape)}, {at}, in_place, {w.made(port.dtype)})", host=True))
        body.append(Line((), f"{pieces}.append({parts[slot]})"))
        after.append(Line((names[-1],), f"{pieces}.joined()", host=True))
    if op.carries:
        body.append(Line((), f"{listed(names[: op.carries])} = {listed(parts[: op.carries])}"))
    body = [*head, *finished(w, body, level, in_tiles=True)]
    w.stack.pop()
    w.levels |= dict.fromkeys(names, level - 1)
    limits = [_extreme("max", lows), _extreme("min", highs), op.step]
    if needed:
        header = f"for {start}, {taken} in needed_steps({listed([wanted_positions, *limits])}):"
        return Loop([*before, Line((), header, body=body)], names, dims)
    limits = limits if op.step != 1 else limits[1:2] if op.lows == (0,) else limits[:2]
    return Loop([*before, Line((), f"for {start} in range({listed(limits)}):", body=body), *after], names, dims)


def _holds_a_tile(wire: Wire, op: ops.Scan) -> bool:
    """Whether the body does a tile's work, and is neither a step of a recurrence nor a mere wrapper of other loops."""
    if op.carries:
        return op.step > 1
    return not all(isinstance(x.wire.op, ops.Scan) and not x.wire.op.carries for x in wire.operands)


def _checkpoint(w: Writer, body: list[Line], parts: list[str], level: int) -> tuple[list[Line], list[str]]:
    lines = finished(w, [*body, Line((), f"return {listed(parts)}")], level, in_tiles=True)
    name, parameters = w.names.new("one_tile"), w.captured(lines, level)
    w.define(name, parameters, lines)
    results = [w.declare("part", level) for _ in parts]
    return [Line(tuple(results), f"recomputed({listed([name, *parameters])})", host=True)], results
