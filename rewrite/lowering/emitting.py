"""Which torch code each operator becomes."""

from __future__ import annotations

import base64
import textwrap
import zlib
from collections.abc import Callable
from typing import Any

from hypergraph import ops
from hypergraph.dtypes import is_float
from hypergraph.errors import RewriteError
from hypergraph.wire import Array, Wire
from rewrite.lowering import contraction, elementwise, indexing, library, replaying, scans
from rewrite.lowering.code import Line, float_text, listed, quoted, tupled
from rewrite.lowering.scopes import apart, variable, whole
from rewrite.lowering.views import tensor
from rewrite.lowering.writer import Writer


def emit(w: Writer, wire: Wire, launcher: scans.Launcher | None = None) -> Array:
    if wire in w.matches:
        return replaying.replay(w, wire, w.matches[wire])
    if isinstance(wire.op, ops.Scan):
        return scans.scan(w, wire, launcher)
    if wire.op.kind not in _EMITTERS:
        raise RewriteError(f"cannot lower {wire!r}: it is neither an input of the graph nor inside its scan")
    return _EMITTERS[wire.op.kind](w, wire, wire.op)


def checked(w: Writer, wire: Wire, label: str, text: str) -> str:
    """An expression that gives an argument or a weight, if it has the wire's type."""
    return f"expect({listed([quoted(label), text, w.sizes(wire.shape), w.dtype(wire.dtype)])})"


def _weight(w: Writer, wire: Wire, key: str) -> Array:
    name = w.declare(key, 0)
    line = Line((name,), f"weights[{quoted(key)}]", shares=("weights",), host=True, is_view=True)
    if wire.free:  # Those of fixed shape are checked together.
        line.text = checked(w, wire, key, line.text)
    w.stack[0].lines.append(line)
    return whole(name, wire.type)


def _table(w: Writer, wire: Wire, op: ops.Table) -> Array:
    if op.data is None:
        return _weight(w, wire, op.digest)
    text = f"torch.empty({w.sizes(wire.shape)}, {w.made(wire.dtype)})"
    if op.data.size:
        name, data = w.names.new("TABLE"), base64.b64encode(zlib.compress(op.data.tobytes())).decode()
        rows = "".join(f'    "{data[k : k + 112]}"\n' for k in range(0, len(data), 112))
        ending = textwrap.indent(f"torch.{op.data.dtype},\n{tupled(op.data.shape)},\n", "    ")
        w.definitions.append(f"{name} = table(\n{rows[:-1]},\n{ending})")
        text = f"{name}({w.dtype(wire.dtype)}, device)"
    line = Line((), text, host=True, shares=("weights",))
    return w.assign(line, wire.shape, apart(range(len(wire.shape))), wire.dtype, owned=False)


def _draw(w: Writer, wire: Wire, op: ops.Draw) -> Array:
    made = f"{w.sizes(wire.shape)}, {w.made(wire.dtype)}"
    if op.name == "bernoulli":
        text = f"torch.empty({made}).bernoulli_({float_text(float(dict(op.params)['p']))})"
    elif op.name in ("uniform", "normal") and is_float(wire.dtype):
        text = f"torch.{'rand' if op.name == 'uniform' else 'randn'}({made})"
    else:
        raise RewriteError(f"there is no random draw of {wire.dtype} called {op.name!r}")
    return w.assign(Line((), text, effect=True), wire.shape, apart(range(len(wire.shape))), wire.dtype)


def _opaque(w: Writer, wire: Wire, op: ops.Opaque) -> Array:
    from rewrite.capturing import opaque_source

    operands = [w.read(x) for x in wire.operands]
    text = opaque_source(op, [tensor(w, x) for x in operands])
    ports = [wire.sibling(port) for port in range(wire.ports)]
    level = w.level(text)
    names = [w.declare(op.name, level, port.shape) for port in ports]
    shares = tuple(name for x in operands if (name := variable(x)))
    w.stack[level].lines.append(Line(tuple(names), text, w.comment, shares=shares, effect=op.serial is not None))
    for port, name in zip(ports, names, strict=True):
        w.stack[-1].values[port] = whole(name, port.type)
    return w.stack[-1].values[wire]


_EMITTERS: dict[str, Callable[[Writer, Wire, Any], Array]] = {
    "weight": lambda w, wire, op: _weight(w, wire, op.name),
    "table": _table,
    "draw": _draw,
    "map": lambda w, wire, op: contraction.add(w, wire) if op.name == "add" else elementwise.pointwise(w, wire, op),
    "cast": lambda w, wire, _: elementwise.cast(w, wire),
    "contract": lambda w, wire, _: contraction.contract(w, wire),
    "reduce": indexing.reduce,
    "concat": lambda w, wire, _: indexing.concat(w, wire),
    "gather": lambda w, wire, _: indexing.gather(w, wire),
    "scatter": indexing.scatter,
    "topk": indexing.top,
    "defined": library.defined,
    "opaque": _opaque,
}
