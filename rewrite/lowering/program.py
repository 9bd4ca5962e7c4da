"""A whole graph as one Python file."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hypergraph import ops
from hypergraph.dtypes import LOWEST, is_float
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.index import linear_in, symbols_of
from hypergraph.wire import Array, Wire
from rewrite.lowering import runtime
from rewrite.lowering.blocks import finished
from rewrite.lowering.code import Line, Names, listed, names_in, needed, quoted, render, tupled
from rewrite.lowering.emitting import checked, emit
from rewrite.lowering.kernels.c import runtime as c_runtime
from rewrite.lowering.loops import Launcher
from rewrite.lowering.outputs import before_update, returning, stored_and_returned
from rewrite.lowering.replaying import autocast_context, replay_all
from rewrite.lowering.scopes import whole
from rewrite.lowering.writer import Writer

_HELPERS = {
    name: value
    for module in (runtime, c_runtime)
    for name, value in vars(module).items()
    if getattr(value, "__module__", "") == module.__name__
}
"""A helper may call only those before it."""
_LIBRARIES = "base64 bisect contextlib ctypes functools hashlib math operator os shlex".split()
_LIBRARIES += "subprocess sys tempfile warnings zlib".split()
_IMPORTS = {
    **{name: f"import {name}" for name in _LIBRARIES},
    "Callable": "from collections.abc import Callable",
    "Sequence": "from collections.abc import Sequence",
    "Any": "from typing import Any\n",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "recomputed": "import torch.utils.checkpoint",
    "triton": "import triton\nimport triton.language as tl",
}
_RESERVED = [*_HELPERS, *_IMPORTS, "tl", "BFLOAT16", "Refusal", "WEIGHTS", "forward", "fold", "folded"]
_RESERVED += ["weights", "device", "dtype", "in_place", "INTERPRETED", "C_HEADER"]
_UPCAST_FOR = {"exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "recip", "sin", "cos", "pow"}
"""Models work around these in float32, and a float32 graph no longer shows where."""
_TINY = {"float16": 2.0**-14, "bfloat16": 2.0**-126, "float32": 2.0**-126, "float64": 0.0}


@dataclass(frozen=True)
class Program:
    source: str
    notes: tuple[str, ...]
    weights: tuple[str, ...]
    """The entries of `weights` that `forward` reads."""
    folds: bool
    """Whether the source has a function `fold`, for the work on weights alone."""
    is_verbatim: bool = False
    """Whether it makes just the calls that the model made."""


def write(
    graph: Hypergraph,
    launcher: Launcher | None,
    for_gradients: Mapping[Wire, Array],
    *,
    compiled: bool,
    freeze: bool,
    verbatim: bool,
) -> Program:
    """With `verbatim`, the code is the graph's transcript. Otherwise that, if there is one, gives what it can."""
    leaves = [*graph.inputs, *graph.weights.values()]
    floats = {wire.dtype for wire in leaves if is_float(wire.dtype)}
    floating = floats.pop() if len(floats) == 1 and floats <= _TINY.keys() else None
    w = Writer(graph, Names(_RESERVED), floating, functools.partial(emit, launcher=launcher))
    w.compiled, w.for_gradients = compiled, for_gradients
    given = graph.meta.get("input_names", ())
    labels = [str(given[k]) if k < len(given) else f"x{k}" for k in range(len(graph.inputs))]
    parameters = [w.names.new(label) for label in labels]
    texts = dict(zip(graph.inputs, parameters, strict=True))
    texts |= {wire: f"weights[{quoted(name)}]" for name, wire in graph.weights.items()}
    top = w.stack[0]
    top.lines += _sizes(w, graph, texts)
    for wire, label, name in zip(graph.inputs, labels, parameters, strict=True):
        w.levels[name] = 0
        top.lines.append(Line((), checked(w, wire, f"input {label}", name)))
        top.values[wire] = whole(name, wire.type)
    places: list[str] = []
    if verbatim:
        ending = [returning(replay_all(w, graph.transcript))]
    else:
        places = [before_update(w, target) for target, _ in graph.updates]
        if graph.transcript:
            w.use_own_calls()
        w.compute([*(x.wire for x in graph.results), *graph.effects])
        ending = stored_and_returned(w, places, freeze)
    lines = [*top.lines, *ending]
    safe = _safe_dtypes(graph, floating, any("@triton.jit" in text for text in w.definitions))
    fold, lines = _split(w, lines, [*parameters, *places]) if freeze and not verbatim else ([], lines)
    functions = []
    if fold:
        own = {wire: text for wire, text in texts.items() if wire not in graph.inputs}
        head = Line((), "def fold(weights):", body=[Line((), '"""The work that depends on the weights alone."""')])
        head.body += _opening(own, floating, safe, fold) + _as_captured(graph, finished(w, fold, 0), verbatim)
        functions.append("\n".join(render([head])))
    head = Line((), f"def forward({listed(['weights', *parameters, *['*, folded=None'] * bool(fold)])}):")
    body = finished(w, lines, 0, outermost=True)
    head.body = _opening(texts, floating, safe, body) + _as_captured(graph, body, verbatim)
    functions.append("\n".join(render([head])))
    read = dict(graph.weights) | {
        t.op.digest: t for t in graph.wires if isinstance(t.op, ops.Table) and t.op.data is None
    }
    appendix = "".join(f"\n\n{name} = {text}\n" for name, text in w.appendix.items())
    source = _file(read, [*w.definitions, *functions]) + appendix
    return Program(source, tuple(w.notes), tuple(read), bool(fold), verbatim)


def _sizes(w: Writer, graph: Hypergraph, texts: dict[Wire, str]) -> list[Line]:
    known, lines = w.stack[0].symbols, []
    places = [(text, dim, extent) for wire, text in texts.items() for dim, extent in enumerate(wire.shape)]
    for text, dim, extent in places * 2:
        unknown = sorted(symbols_of(extent) - known.keys())
        if len(unknown) == 1 and (line := linear_in(extent, size := unknown[0])):
            options = {"scale": w.spell(line[0]), "offset": w.spell(line[1])} if extent != size.ix else {}
            options |= {key: str(int(x)) for key, x in (("low", size.least), ("high", size.most)) if math.isfinite(x)}
            known[size] = w.declare(size.name, 0)
            call = listed([quoted(size.name), text, dim, *(f"{key}={value}" for key, value in options.items())])
            lines.append(Line((known[size],), f"size_of({call})", effect=True))
    if missing := [size.name for size in graph.sizes if size not in known]:
        raise RewriteError(f"the size {missing[0]} cannot be read off any argument or weight. Give it a fixed value.")
    return lines


def _opening(texts: dict[Wire, str], floating: str | None, safe: Sequence[str], body: Sequence[Line]) -> list[Line]:
    lines = []
    if floating is not None:
        text = next((text for wire, text in texts.items() if wire.dtype == floating), "None")
        lines.append(Line(("dtype",), f"dtype_of({listed([text, *(f'torch.{name}' for name in safe)])})"))
    # A tensor with no dimensions may be on the CPU beside others that are not.
    first = min(texts, key=lambda wire: not wire.shape, default=None)
    text = "torch.get_default_device()" if first is None else f'getattr({texts[first]}, "device", None)'
    lines += [Line(("device",), text), Line(("in_place",), "may_overwrite(device)")]
    return needed(lines, (name for line in body for name in line.uses))


def _safe_dtypes(graph: Hypergraph, floating: str | None, kernels: bool) -> list[str]:
    """The datatype of the graph's floats, then those that it can be converted to and still be as the model would."""
    found = [wire.op for wire in graph.wires]
    loops = [op for op in found if isinstance(op, ops.Scan)]
    if floating is None or graph.opaque or (kernels and loops):
        return [floating] if floating else []
    numbers = [abs(float(op.value)) for op in found if isinstance(op, ops.Constant) and is_float(op.type.dtype)]
    fragile = any(op.carries for op in loops) or any(isinstance(op, ops.Table) for op in found)
    fragile |= any(isinstance(op, ops.Map) and op.name in _UPCAST_FOR for op in found)

    def holds(name: str) -> bool:
        if name == "float64" or (name == "float32" and floating != "float64"):
            return True
        return not fragile and all(x == 0 or not x < math.inf or _TINY[name] <= x <= -LOWEST[name] for x in numbers)

    return [floating, *(name for name in _TINY if name != floating and holds(name))]


def _as_captured(graph: Hypergraph, body: list[Line], verbatim: bool) -> list[Line]:
    """A graph that was captured under autocast has casts of its own. The model's calls have none."""
    state = graph.meta.get("autocast")
    if not state:
        return body
    return [Line((), f"with {listed(autocast_context(state if verbatim else dict.fromkeys(state)))}:", body=body)]


def _split(w: Writer, lines: list[Line], inputs: Sequence[str]) -> tuple[list[Line], list[Line]]:
    """The lines of `fold`, which may be none, and those of `forward`."""
    changing = {*inputs, *w.stack[0].symbols.values()}
    weighted, worked = {"weights"}, set[str]()
    for line in lines:
        if line.effect or not changing.isdisjoint(line.uses):
            changing.update(line.targets)
        elif not weighted.isdisjoint(line.uses):
            weighted.update(line.targets)
            worked.update(line.targets if "weights" not in line.uses else ())
    rest = needed(
        [line for line in lines if worked.isdisjoint(line.targets) or not changing.isdisjoint(line.targets)], ()
    )
    kept = list(dict.fromkeys(name for line in rest for name in line.uses if name in worked - changing))
    if not kept:
        return [], lines
    fold = [*needed(lines, kept, effects=False), Line((), f"return {tupled(kept)}")]
    unpack = Line(tuple(kept), "(folded or fold(weights))" + "[0]" * (len(kept) == 1), shares=("weights",), host=True)
    return fold, [unpack, *rest]


def _file(weights: dict[str, Wire], definitions: Sequence[str]) -> str:
    wanted = {"Model", "torch", *(name for text in definitions for name in _names(text))}
    helpers: list[str] = []
    for name in reversed(_HELPERS):
        if name in wanted:
            helpers.insert(0, inspect.getsource(_HELPERS[name]).rstrip())
            wanted.update(_names(helpers[0]))
    rows = []
    for name, wire in weights.items():
        shape = tupled(wire.shape) if all(isinstance(n, int) for n in wire.shape) else None
        rows.append(f"    {quoted(name)}: ({shape}, torch.{wire.dtype}),\n")
    head = [
        '"""Generated by hypergraph-rewrite. Call `forward(state_dict, *inputs)`, or use `Model`."""',
        "\n".join(text for name, text in _IMPORTS.items() if name in wanted),
        "Refusal = ValueError\n" + ("WEIGHTS = {\n" + "".join(rows) + "}" if rows else "WEIGHTS = {}"),
    ]
    # Tables are made on import, so the helpers come first.
    return "\n\n\n".join(["\n\n".join(head), *helpers, *definitions]) + "\n"


def _names(text: str) -> set[str]:
    return {name for row in text.splitlines() for name in names_in(row)}
