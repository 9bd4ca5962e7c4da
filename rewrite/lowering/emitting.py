"""Which torch code each operator becomes."""

from __future__ import annotations

import base64
import textwrap
import zlib

from hypergraph import ops
from hypergraph.dtypes import is_float
from hypergraph.errors import RewriteError
from hypergraph.wire import Array, Wire
from rewrite.lowering import contraction, elementwise, indexing, library, loops, replaying
from rewrite.lowering.code import Line, float_text, listed, quoted, tupled
from rewrite.lowering.scopes import apart, variable, whole
from rewrite.lowering.views import tensor
from rewrite.lowering.writer import Writer


def emit(w: Writer, wire: Wire, launcher: loops.Launcher | None = None) -> Array:
    if wire in w.matches:
        return replaying.replay(w, wire, w.matches[wire])
    match op := wire.op:
        case ops.Weight():
            return _weight(w, wire, op.name)
        case ops.Table():
            return _table(w, wire, op)
        case ops.Draw():
            return _draw(w, wire, op)
        case ops.Map(name="add"):
            return contraction.add(w, wire)
        case ops.Map():
            return elementwise.pointwise(w, wire, op.name)
        case ops.Cast():
            return elementwise.cast(w, wire)
        case ops.Contract():
            return contraction.contract(w, wire)
        case ops.Reduce():
            return indexing.reduce(w, wire, op)
        case ops.Concat():
            return indexing.concat(w, wire)
        case ops.Gather():
            return indexing.gather(w, wire)
        case ops.Scatter():
            return indexing.scatter(w, wire, op)
        case ops.TopK():
            return indexing.top(w, wire, op)
        case ops.Defined():
            return library.defined(w, wire, op)
        case ops.Scan():
            return loops.scan(w, wire, launcher)
        case ops.Opaque():
            return _opaque(w, wire, op)
    raise RewriteError(f"cannot lower {wire!r}: it is neither an input of the graph nor inside its scan")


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
        w.home(wire).values[port] = whole(name, port.type)
    return w.home(wire).values[wire]
