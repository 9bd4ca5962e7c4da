"""A recorded torch call as Python text, through torch's public names where they take the same arguments."""

from __future__ import annotations

import functools
import inspect
import keyword
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hypergraph.errors import RewriteError
from hypergraph.index import Index
from rewrite.capturing import private
from rewrite.capturing.transcript import TorchCall, Value
from rewrite.lowering.code import float_text, grouped, listed, quoted
from rewrite.lowering.scopes import Scopes

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "matmul": "@", "pow": "**"}
_SIGNS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "__and__": "&", "__or__": "|"}
_ATTRIBUTES = {"numpy_T": "T", "mT": "mT", "mH": "mH"}
_METHODS = {
    # Generated code may hand a call other strides than it had, so `view` could fail.
    "aten.view.default": "reshape",
    "aten._unsafe_view.default": "reshape",
    "aten.view_as.default": "reshape_as",
    "aten.lift_fresh_copy.default": "clone",
    "aten.sym_size.int": "size",
    "aten.sym_numel.default": "numel",
    "aten.split.Tensor": "split",
    # These return early where there is nothing to do.
    "aten.contiguous.default": "contiguous",
    "aten.to.dtype": "to",
    "aten.to.device": "to",
}
_WRAPPERS = {"aten.silu.default": "F.silu", "aten.pad.default": "F.pad", "aten.einsum.default": "torch.einsum"}
"""Functions written in Python whose positional arguments are their operator's."""
_NAMESPACES = {"F": F, "torch": torch, "torch.linalg": torch.linalg, "torch.special": torch.special}
_DEFAULTS = {"layout": torch.strided, "pin_memory": False}


def spelled(scopes: Scopes, call: TorchCall, text_of: Callable[[Value], str], name: str | None = None) -> str:
    """`name` is another operator to give the call's arguments to."""
    name = name or call.name
    kwargs = {key: x for key, x in call.kwargs.items() if key not in _DEFAULTS or x != _DEFAULTS[key]}

    def text(x: Any) -> str:
        if isinstance(x, list):
            return f"[{listed(map(text, x))}]"
        return text_of(x) if isinstance(x, Value) else _literal(scopes, x)

    if not kwargs and (short := _as_syntax(name, call.args, text)):
        return short
    arguments = [*map(text, call.args), *(_keyword(key, text(x)) for key, x in kwargs.items())]
    function = _function(name, _kind(call.args), tuple((key, _kind(x)) for key, x in kwargs.items()), call.is_fresh)
    if function.startswith("."):
        function = grouped(arguments.pop(0)) + function
    return f"{function}({listed(arguments)})"


def _literal(scopes: Scopes, x: Any) -> str:
    match x:
        case Index():
            return scopes.spell(x)
        case float():
            return float_text(x)
        case complex():
            return f"complex({float_text(x.real)}, {float_text(x.imag)})"
        case str():
            return quoted(x)
        case torch.dtype():
            return scopes.dtype(str(x).removeprefix("torch."))
        case torch.device():
            return "device"
        case None | int() | torch.layout() | torch.memory_format():
            return str(x)
    raise RewriteError(f"a call takes a {type(x).__name__}, which cannot be written as source")


def _keyword(key: str, text: str) -> str:
    return f"{key}={text}" if _is_name(key) else f"**{{{quoted(key)}: {text}}}"


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def _as_syntax(name: str, args: Sequence[Any], text: Callable[[Any], str]) -> str | None:
    """Arithmetic signs and subscripts."""
    space, operator, *_ = name.split(".")
    if space in ("aten", "operator") and operator in _SIGNS and len(args) == 2:
        return f"{grouped(text(args[0]))} {_SIGNS[operator]} {grouped(text(args[1]))}"
    if space == "aten" and operator in _ATTRIBUTES:
        return f"{grouped(text(args[0]))}.{_ATTRIBUTES[operator]}"
    if name == "aten.index.Tensor":
        return f"{grouped(text(args[0]))}[{listed(':' if x is None else text(x) for x in args[1])}]"
    if name == "aten.slice.Tensor":
        defaults: list[Any] = [None, 0, None, None, 1]
        x, dim, start, stop, step = [*args, *defaults[len(args) :]]
        span = ":".join("" if end in (None, sys.maxsize) else text(end) for end in (start, stop))
        span += "" if step == 1 else f":{text(step)}"
        parts = [*[":"] * dim, span] if dim >= 0 else ["...", span, *[":"] * (-1 - dim)]
        return f"{grouped(text(x))}[{listed(parts)}]"
    return None


_TENSOR = object()


def _kind(x: Any) -> Any:
    """All that torch's argument parser looks at."""
    if isinstance(x, list):
        return tuple(map(_kind, x))
    if isinstance(x, Value) and not x.is_number:
        return _TENSOR
    if isinstance(x, Value | Index) or type(x) is int:
        return 2
    return 0.5 if isinstance(x, float) else x


@functools.cache
def _function(name: str, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...], is_fresh: bool) -> str:
    """The text to call. A method starts with a dot."""
    if name in _METHODS and not any(isinstance(x, torch.memory_format) for x in args):
        return f".{_METHODS[name]}"
    if name in _WRAPPERS and not kwargs:
        return _WRAPPERS[name]
    parts = name.split(".")
    if len(parts) == 2:  # A function on numbers.
        return name
    if parts[0] == "aten":
        for text, function in _public(parts[1], is_fresh).items():
            if _is_same_call(function, name, args, dict(kwargs)):
                return text
    text = "torch.ops"
    for part in parts:
        text = f"{text}.{part}" if _is_name(part) else f"getattr({text}, {quoted(part)})"
    return text


def _public(operator: str, is_fresh: bool) -> dict[str, Any]:
    """The functions that torch generates from an operator's schemas. Views read best as methods."""
    functions = {}
    for prefix, space in _NAMESPACES.items():
        short = operator.removeprefix(prefix.rpartition(".")[2] + "_")
        function = getattr(space, short, None)
        if inspect.isbuiltin(function) and function.__name__ == operator:
            functions[f"{prefix}.{short}"] = function
    method = getattr(torch.Tensor, operator, None)
    # The methods `where` and `polygamma` take their operator's second argument as `self`.
    methods = {f".{operator}": method} if inspect.ismethoddescriptor(method) else {}
    methods = {} if operator in ("where", "polygamma") else methods
    found = functions | methods if is_fresh else methods | functions
    return {} if operator.startswith("_") else found


def _is_same_call(function: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a function hands these arguments to the operator unchanged. Some have other defaults, or none."""
    _, operator, overload = name.split(".")
    with torch.inference_mode():  # Then a composite operator is not taken apart.
        tensor = torch.empty(2, device="meta")

        def example(kind: Any) -> Any:
            if isinstance(kind, tuple):
                return list(map(example, kind))
            return tensor if kind is _TENSOR else kind

        def dispatched(called: Any) -> str | None:
            given = {key: example(x) for key, x in kwargs.items()}
            if (found := private.first_dispatch(lambda: called(*map(example, args), **given))) is None:
                return None
            op, positional, named = found
            return repr((op, positional, sorted((key, x) for key, x in named.items() if x != _DEFAULTS.get(key))))

        wanted = dispatched(getattr(getattr(torch.ops.aten, operator), overload))
        return wanted is not None and dispatched(function) == wanted
