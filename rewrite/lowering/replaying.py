"""Making the model's own calls again: all of them as they were, or those that stand in a changed graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hypergraph import ops
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire
from rewrite.capturing.transcript import Autocast, TorchCall, Transcript, Value, values_in
from rewrite.lowering import channels
from rewrite.lowering.code import Line, grouped, listed, names_in, quoted
from rewrite.lowering.matching import Match
from rewrite.lowering.scopes import apart, whole
from rewrite.lowering.spelling import spelled
from rewrite.lowering.views import inverse, tensor
from rewrite.lowering.writer import Writer, comment_on


def autocast_context(state: Autocast) -> list[str]:
    return [
        f"torch.autocast({quoted(device)}, {f'torch.{dtype}' if dtype else 'enabled=False'})"
        for device, dtype in state.items()
    ]


def can_replay(graph: Hypergraph) -> bool:
    """Whether the graph's transcript does all that the model does, from the weights that the graph has."""
    transcript: Transcript | None = graph.transcript
    if transcript is None or transcript.outputs is None:
        return False
    read = (x.array.wire for x in transcript.leaves if x.array)
    named = {w for w in read if isinstance(w.op, ops.Weight) or (isinstance(w.op, ops.Table) and w.op.data is None)}
    return len(transcript.outputs) == len(graph.outputs) and named <= set(graph.wires)


def replay_all(w: Writer, transcript: Transcript) -> list[str]:
    """Write every call as the model made it, with its views and its writes. Returns the outputs' variables."""
    assert transcript.outputs is not None
    names: dict[int, str] = {}

    def text_of(value: Value) -> str:
        if value.variable not in names:
            text = tensor(w, w.expand(leaves[value.variable]))
            names[value.variable] = w.bind(text, "constant", shares=names_in(text))
        return names[value.variable]

    leaves = {value.variable: value.array for value in transcript.leaves if value.array}
    for call in transcript.calls:
        context = autocast_context(call.autocast) + ([] if call.tracks_gradients else ["torch.no_grad()"])
        line = _line(w, call, text_of, context)
        line.effect |= bool(call.writes)
        names |= {value.variable: name for value, name in _append(w, line, call, call.returned).items()}
    return [text_of(value) for value in transcript.outputs]


def replay(w: Writer, wire: Wire, match: Match) -> Array:
    """Write the calls that give a wire. They write to copies, as other edges may read the same variables."""
    operands = {value: w.expand(x) for value, x in match.operands.items()}
    texts = {value: tensor(w, x) for value, x in operands.items()}
    first = next(iter(match.pattern.calls[0].operands), None)
    is_last = w.channels_last and first in operands and operands[first].rank == 4 and channels.is_last(operands[first])
    if is_last and first in operands:
        texts[first] = channels.image_text(w, operands[first], apart(range(4)))
    if w.channels_last and first in operands and match.pattern.calls[0].origin.label in ("conv2d", "conv_transpose2d"):
        is_last = operands[first].rank == 4
        texts[first] = channels.moved_last(texts[first]) if is_last else texts[first]
    known = w.stack[0].called
    for call in match.pattern.calls:
        key = (call.name, spelled(w, call, texts.__getitem__), *call.autocast.items(), *call.effects)
        if key not in known:
            names = _pure(w, call, texts)
            known[key] = [names[value] for value in call.results]
        texts |= zip(call.results, known[key], strict=True)
    result = match.pattern.result
    assert result.array is not None
    if is_last and result.array.rank == 4:  # torch's calls keep the layout of their first operand.
        return inverse(result.array, channels.as_last(w, texts[result], result.array.type))
    return inverse(result.array, whole(texts[result], result.array.type))


def _pure(w: Writer, call: TorchCall, texts: Mapping[Value, str]) -> dict[Value, str]:
    context = autocast_context({**w.graph.meta.get("autocast", {}), **call.autocast})
    in_place = bool(call.writes) and call.name.split(".")[1].endswith("_") and isinstance(call.returned, Value)
    if in_place and (functional := _functional(call)):
        line = _line(w, call, texts.__getitem__, context, functional)
        (name,) = _append(w, line, call, call.returned, fresh=True).values()
        return dict.fromkeys(call.results, name)
    copies = {write.before: _copy(w, texts[write.before], write.before) for write in call.writes}
    line = _line(w, call, {**texts, **copies}.__getitem__, context)
    if in_place and len(copies) == 1:
        line.shares = ()  # Nothing else reads the copy.
        (name,) = _append(w, line, call, call.returned, fresh=True).values()
        return dict.fromkeys(call.results, name)
    if not copies:
        return _append(w, line, call, call.returned)
    # The copies are results of the line too, so that it is kept if only they are needed.
    line.text = listed([line.text, *copies.values()])
    return _append(w, line, call, [call.returned, *(write.after for write in call.writes)])


def _copy(w: Writer, text: str, value: Value) -> str:
    name = _declare(w, "copy", value)
    overwrites = ((text, text),) if text in w.owned else ()
    w.stack[0].lines.append(Line((name,), f"{grouped(text)}.clone()", overwrites=overwrites, effect=True))
    return name


def _sibling(name: str, change: Callable[[str], str]) -> str | None:
    """The same overload of an operator with another name, if there is one."""
    space, operator, overload = name.split(".")
    found = hasattr(getattr(getattr(torch.ops, space), change(operator), None), overload)
    return f"{space}.{change(operator)}.{overload}" if found else None


def _functional(call: TorchCall) -> str | None:
    """For an in-place call, the operator that returns the same value. With mixed datatypes it would promote."""
    dtypes = {x.array and x.array.dtype for x in call.operands}
    fits = call.is_pointwise and len(dtypes) == 1 and None not in dtypes
    return _sibling(call.name, lambda operator: operator.removesuffix("_")) if fits else None


def _line(
    w: Writer, call: TorchCall, text_of: Callable[[Value], str], context: Sequence[str], name: str | None = None
) -> Line:
    operands = [text_of(x) for x in call.operands]
    line = Line((), spelled(w, call, text_of, name), context=listed(context), effect=bool(call.effects))
    line.comment = comment_on(call.origin)
    line.host = any(x.array is None for x in (*call.operands, *call.results))
    if not (call.is_fresh or name):
        line.is_view = call.is_reindexing
        line.shares = tuple(variable for text in operands for variable in names_in(text) if variable in w.levels)
    elif call.is_pointwise and _can_overwrite(w, call, operands):
        in_place = call.name if name else _sibling(call.name, lambda operator: f"{operator}_")
        line.overwrites = ((operands[0], spelled(w, call, text_of, in_place)),) if in_place else ()
    return line


def _can_overwrite(w: Writer, call: TorchCall, operands: Sequence[str]) -> bool:
    """Whether the first operand is the program's own, and has the type of the result."""
    first, result = call.args[0], call.returned
    if not (isinstance(first, Value) and isinstance(result, Value) and first.array and result.array):
        return False
    is_apart = all(text == operands[0] or operands[0] not in names_in(text) for text in operands)
    return operands[0] in w.owned and first.array.type == result.array.type and is_apart


def _declare(w: Writer, hint: str, value: Value, shares: Sequence[str] = ()) -> str:
    name = w.declare(hint, 0, value.array.shape if value.array else (), shares)
    if value.array is None and not value.is_number:
        w.counts[name] = math.inf
    return name


def _append(w: Writer, line: Line, call: TorchCall, returned: Any, fresh: bool = False) -> dict[Value, str]:
    """Give a line a variable for each of the values that it returns, nested as they are."""
    hint = w.name_for(call.origin)
    names = {value: _declare(w, hint, value, line.shares) for value in values_in(returned)}
    if fresh or call.is_fresh:
        w.owned.update(names.values())
    lines = w.stack[0].lines
    lines.append(line)

    def unpack(line: Line, returned: Any) -> None:
        if not isinstance(returned, list):
            line.targets = (names[returned],) if returned else ()
            return
        line.targets = tuple(names[x] if isinstance(x, Value) else w.declare("results", 0) for x in returned)
        line.text += "[0]" if len(returned) == 1 else ""
        for name, part in zip(line.targets, returned, strict=True):
            if isinstance(part, list) and part:
                lines.append(Line((), name, shares=(name,)))
                unpack(lines[-1], part)

    unpack(line, returned)
    return names
