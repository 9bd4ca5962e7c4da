"""Calls that are not understood: how they are stored, run and spelled.

`Opaque.arguments` is a JSON object. "args" and "kwargs" hold plain values, lists and one-entry objects such as
`{"operand": 0}`. "returns" counts the call's own tensor results, and the operands listed in "writes" follow them
as further results. The call writes to copies, so an edge never changes its operands.
"""

from __future__ import annotations

import json
import keyword
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hypergraph import build as b
from hypergraph.errors import RewriteError
from hypergraph.index import Index
from hypergraph.ops import Opaque, Type
from hypergraph.wire import Array, Wire
from rewrite.capturing import private
from rewrite.capturing.private import tree_leaves

_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_READS_FILES = ("aten.from_file", "aten.save")


class Scalar:
    """An array with no axes that a call takes as a Python number."""

    def __init__(self, array: Array) -> None:
        self.array = array


def opaque_edge(
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    returns: Sequence[Type],
    *,
    writes: Sequence[int | str] = (),
    serial: int | None = None,
    random: bool = False,
) -> list[Array]:
    """The results of a call, then the new values of the arguments (by position or keyword) that it writes to."""
    operands: list[Array] = []
    written: list[int] = []

    def encode(value: Any) -> Any:
        if isinstance(value, Index):
            value = Scalar(b.position((), value))
        if isinstance(value, Array | Scalar):
            operands.append(value if isinstance(value, Array) else value.array)
            return {"operand" if isinstance(value, Array) else "scalar": len(operands) - 1}
        if isinstance(value, list | tuple):
            return [encode(part) for part in value]
        if isinstance(value, _NAMED):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": None}
        if isinstance(value, float | complex):
            return {type(value).__name__: repr(value)}
        if value is None or isinstance(value, int | str):
            return value
        raise RewriteError(f"{name} takes a {type(value).__name__}, which cannot be stored in a graph")

    encoded: dict[int | str, Any] = {}
    given: list[tuple[int | str, Any]] = [*enumerate(args), *sorted(kwargs.items())]
    for key, value in given:
        first, encoded[key] = len(operands), encode(value)
        written += range(first, len(operands)) if key in writes else ()
    call = {
        "args": [encoded[k] for k in range(len(args))],
        "kwargs": {key: encoded[key] for key in sorted(kwargs)},
        "returns": len(returns),
        "writes": written,
    }
    # An edge needs a wire, so a call that is made only for its effect gives a token.
    results = (*returns, *(operands[k].type for k in written)) or (Type((), "bool"),)
    wire = Wire(Opaque(name, json.dumps(call), results, serial, random), operands)
    return [wire.sibling(port).array for port in range(wire.ports)]


def call_opaque(op: Opaque, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Run an opaque edge on its operands."""
    function: Any = torch.ops
    try:
        for part in _path(op):
            function = getattr(function, part)
    except AttributeError:
        raise RewriteError(f"the operator {op.name} is not registered; import the package that defines it") from None
    call = json.loads(op.arguments)
    operands = [x.clone() if k in call["writes"] else x for k, x in enumerate(tensors)]
    readers: dict[str, Callable[[Any], Any]] = {
        "operand": operands.__getitem__,
        "scalar": lambda k: operands[k].item(),
        "torch": _named,
        "device": lambda _: operands[0].device if operands else None,
        "float": float,
        "complex": complex,
    }

    def decode(value: Any) -> Any:
        if isinstance(value, dict):
            ((kind, content),) = value.items()
            return readers[kind](content)
        return [decode(part) for part in value] if isinstance(value, list) else value

    result = function(*decode(call["args"]), **{key: decode(value) for key, value in call["kwargs"].items()})
    returned = [torch.as_tensor(x) for x in tree_leaves(result) if x is not None][: call["returns"]]
    return [*returned, *(operands[k] for k in call["writes"])] or [torch.tensor(True)]


def opaque_source(op: Opaque, operand_texts: Sequence[str]) -> str:
    """An expression that needs only `torch`. It gives a tensor if the edge has one result, and else a sequence."""
    call = json.loads(op.arguments)
    texts = [f"_w{k}" if k in call["writes"] else text for k, text in enumerate(operand_texts)]
    spellers: dict[str, Callable[[Any], str]] = {
        "operand": texts.__getitem__,
        "scalar": lambda k: f"({texts[k]}).item()",
        "torch": lambda name: str(_named(name)),
        "device": lambda _: f"({texts[0]}).device" if texts else "None",
        "float": lambda text: repr(float(text)) if text[-1].isdigit() else f"float({str(float(text))!r})",
        "complex": lambda text: f"complex({str(complex(text))!r})",
    }

    def spell(value: Any) -> str:
        if isinstance(value, dict):
            ((kind, content),) = value.items()
            return spellers[kind](content)
        return f"[{', '.join(map(spell, value))}]" if isinstance(value, list) else repr(value)

    function = "torch.ops"
    for part in _path(op):
        function = f"{function}.{part}" if _is_name(part) else f"getattr({function}, {part!r})"
    arguments = [spell(value) for value in call["args"]]
    for key, value in call["kwargs"].items():
        arguments.append(f"{key}={spell(value)}" if _is_name(key) else f"**{{{key!r}: {spell(value)}}}")
    text = f"{function}({', '.join(arguments)})"
    if call["returns"] == 1 and not call["writes"] and _gives_one_tensor(op):
        return text
    leaves = f"[torch.as_tensor(_r) for _r in torch.utils._pytree.tree_leaves({text}) if _r is not None]"
    written = [texts[k] for k in call["writes"]] if call["writes"] or call["returns"] else ["torch.tensor(True)"]
    text = f"({leaves}[:{int(call['returns'])}] + [{', '.join(written)}])" if written else leaves
    if call["writes"]:
        copies = ", ".join(f"({operand_texts[k]}).clone()" for k in call["writes"])
        text = f"(lambda {', '.join(written)}: {text})({copies})"
    return f"{text}[0]" if len(op.results) == 1 else text


def _gives_one_tensor(op: Opaque) -> bool:
    space, name, overload = _path(op)
    function = getattr(getattr(getattr(torch.ops, space), name, None), overload, None)
    return function is not None and [str(r.type) for r in private.schema(function).returns] == ["Tensor"]


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def _path(op: Opaque) -> list[str]:
    """A graph may come from a file, so its names must lead to an operator and to nothing else."""
    parts = op.name.split(".")
    plain = len(parts) == 3 and all(part.isidentifier() for part in parts) and not op.name.startswith(_READS_FILES)
    # `torch.ops` and its namespaces are modules, with attributes of their own beside the operators.
    owners = (type(torch.ops), type(torch.ops.aten), type(torch.ops.aten.add))
    if not plain or any(hasattr(owner, part) for owner, part in zip(owners, parts, strict=True)):
        raise RewriteError(f"{op.name!r} is not a torch operator that a graph may call")
    return parts


def _named(name: str) -> Any:
    if not isinstance(value := getattr(torch, name, None), _NAMED):
        raise RewriteError(f"{name!r} is not a torch datatype, layout or memory format")
    return value
