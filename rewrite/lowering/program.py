"""A whole graph as one Python file."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hypergraph import ops
from hypergraph.dtypes import LOWEST, is_float
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.index import linear_in, symbols_of
from hypergraph.wire import Array, Wire
from rewrite.lowering import channels
from rewrite.lowering.blocks import finished
from rewrite.lowering.code import Line, Names, listed, needed, quoted, render, tupled
from rewrite.lowering.emitting import checked, emit
from rewrite.lowering.file import RESERVED, assembled
from rewrite.lowering.outputs import before_update, returning, stored_and_returned
from rewrite.lowering.replaying import autocast_context, replay_all
from rewrite.lowering.scans import Launcher
from rewrite.lowering.scopes import whole
from rewrite.lowering.writer import Writer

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
    account: Sequence[str],
    *,
    compiled: bool,
    freeze: bool,
    verbatim: bool,
    channels_last: bool,
) -> Program:
    """With `verbatim`, the code is the graph's transcript. Otherwise that, if there is one, gives what it can."""
    floats = {wire.dtype for wire in (*graph.inputs, *graph.weights.values()) if is_float(wire.dtype)}
    floating = floats.pop() if len(floats) == 1 and floats <= _TINY.keys() else None
    w = Writer(graph, Names(RESERVED), floating, functools.partial(emit, launcher=launcher))
    w.compiled, w.for_gradients = compiled, for_gradients
    has_chains = launcher is not None and any(wire.op.label == "chain" for wire in graph.wires)
    if has_chains and (channels_last or channels.pays(graph)):
        w.put_channels_last()
    weights = {wire: f"weights[{quoted(name)}]" for name, wire in graph.weights.items()}
    inputs = _take_inputs(w, weights)
    places: list[str] = []
    if verbatim:
        ending = [returning(replay_all(w, graph.transcript))]
    else:
        places = [before_update(w, target) for target, _ in graph.updates]
        if graph.transcript:
            w.use_own_calls()
        w.compute([*(x.wire for x in graph.results), *graph.effects])
        ending = stored_and_returned(w, places, freeze)
    lines = [*w.stack[0].lines, *ending]
    fold, lines = _split(w, lines, [*inputs.values(), *places]) if freeze and not verbatim else ([], lines)
    tables = {t.op.digest: t for t in graph.wires if isinstance(t.op, ops.Table) and t.op.data is None}
    read = graph.weights | tables

    def function(head: str, texts: dict[Wire, str], body: list[Line], about: Sequence[Line] = ()) -> str:
        body = [*about, *_opening(w, texts, body, has_weights=bool(read)), *_as_captured(graph, body, verbatim)]
        return "\n".join(render([Line((), f"def {head}:", body=body)]))

    parameters = ["weights", *inputs.values(), *(["*, folded=None"] if fold else [])]
    functions = [function(f"forward({listed(parameters)})", inputs | weights, finished(w, lines, 0))]
    if fold:
        about = Line((), '"""The work that depends on the weights alone."""')
        functions.append(function("fold(weights)", weights, finished(w, fold, 0, reuse=False), [about]))
    source = assembled(account, [*functions, *w.definitions], read, w.appendix)
    return Program(source, tuple(w.notes), tuple(read), bool(fold), verbatim)


def _take_inputs(w: Writer, weights: dict[Wire, str]) -> dict[Wire, str]:
    """Read the free sizes and check the arguments. Returns the parameter for each input."""
    graph, top = w.graph, w.stack[0]
    given = graph.meta.get("input_names", ())
    labels = {wire: str(given[k]) if k < len(given) else f"x{k}" for k, wire in enumerate(graph.inputs)}
    inputs = {wire: w.names.new(label) for wire, label in labels.items()}
    top.lines += _sizes(w, graph, inputs | weights)
    for wire, name in inputs.items():
        w.levels[name] = 0
        top.lines.append(Line((), checked(w, wire, f"input {labels[wire]}", name)))
        top.values[wire] = whole(name, wire.type)
    return inputs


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


def _opening(w: Writer, texts: dict[Wire, str], body: Sequence[Line], has_weights: bool) -> list[Line]:
    """The lines that give a function the `dtype`, `device` and `in_place` that it uses, and check the weights."""
    lines, converted = [], "{}"
    if w.floating is not None:
        text = next((text for wire, text in texts.items() if wire.dtype == w.floating), "None")
        safe = (f"torch.{name}" for name in _safe_dtypes(w, w.floating))
        lines.append(Line(("dtype",), f"dtype_of({listed([text, *safe])})"))
        converted = f"{{torch.{w.floating}: dtype}}"
    if has_weights:
        lines.append(Line((), f"expect_weights(weights, {converted})"))
    # A tensor with no dimensions may be on the CPU beside others that are not.
    first = min(texts, key=lambda wire: not wire.shape, default=None)
    text = "torch.get_default_device()" if first is None else f'getattr({texts[first]}, "device", None)'
    lines += [Line(("device",), text), Line(("in_place",), "may_overwrite(device)")]
    return needed(lines, (name for line in body for name in line.uses))


def _safe_dtypes(w: Writer, floating: str) -> list[str]:
    """The datatype of the graph's floats, then those that it can be converted to and still be as the model would."""
    if w.graph.opaque or any(text.startswith("@triton.jit") for text in w.definitions):
        return [floating]
    found = [wire.op for wire in w.graph.wires]
    numbers = [abs(float(op.value)) for op in found if isinstance(op, ops.Constant) and is_float(op.type.dtype)]
    is_fragile = any(map(_is_fragile, found))

    def holds(name: str) -> bool:
        if name == "float64" or (name == "float32" and floating != "float64"):
            return True
        in_range = all(x == 0 or not x < math.inf or _TINY[name] <= x <= -LOWEST[name] for x in numbers)
        return in_range and not is_fragile

    return [floating, *(name for name in _TINY if name != floating and holds(name))]


def _is_fragile(op: ops.Op) -> bool:
    """Whether a 16-bit model would work around this in float32. A float32 graph no longer shows where."""
    if isinstance(op, ops.Map):
        return op.function.partial or op.name in ("sin", "cos")
    return isinstance(op, ops.Table) or (isinstance(op, ops.Scan) and op.carries > 0)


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
    only = "[0]" if len(kept) == 1 else ""
    unpack = Line(tuple(kept), f"(folded or fold(weights)){only}", shares=("weights",), host=True)
    return fold, [unpack, *rest]
