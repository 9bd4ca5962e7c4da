"""How a model's nested arguments and results correspond to a graph's flat inputs and outputs.

A layout is JSON: `["tensor"]`, `["size"]`, `["value", text]`, or `[kind, class name, keys, children]`.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import operator
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph

Layout: TypeAlias = list[Any]

MAX_DEPTH = 32
_classes: dict[str, type] = {}
"""The classes met so far, as one that is defined in a function cannot be found by its name."""


@dataclass(frozen=True)
class Signature:
    """`names` has each argument's keyword, or None. The first `positional` were given by position."""

    names: Sequence[str | None]
    positional: int
    arguments: Sequence[Layout]
    result: Layout
    afterwards: Sequence[Layout] = ()
    """The arguments as the call leaves them, if it stores anything in them."""
    stored: Sequence[int] = ()
    """Where each tensor of `afterwards` is, among the graph's inputs and then its outputs."""

    @staticmethod
    def of(graph: Hypergraph) -> Signature:
        if "signature" in graph.meta:
            return Signature(**graph.meta["signature"])
        count, outputs = len(graph.inputs), len(graph.outputs)
        result = ["tensor"] if outputs == 1 else ["tuple", "", list(range(outputs)), [["tensor"]] * outputs]
        return Signature(graph.meta.get("input_names") or [None] * count, count, [["tensor"]] * count, result)

    @property
    def paths(self) -> list[str]:
        """A name for each input."""
        names = [name or f"input{k}" for k, name in enumerate(self.names)]
        return [path for layout, name in zip(self.arguments, names, strict=True) for path in _paths(layout, name)]

    @property
    def has_numbers(self) -> bool:
        """Whether a Python number is among the arguments."""
        return any(map(_has_number, self.arguments))

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Tensor]:
        """The tensors of a call, in the order of the graph's inputs. All else must be as it was at capture."""
        kwargs = kwargs or {}
        rest = self.names[len(args) :]
        if len(args) > self.positional or len(rest) != len(kwargs) or any(name not in kwargs for name in rest):
            wanted = ", ".join(name or f"argument {k}" for k, name in enumerate(self.names))
            given = ", ".join([f"{len(args)} by position", *kwargs])
            raise RewriteError(f"the model was captured with the arguments ({wanted}), but was given ({given})")
        tensors: list[Tensor] = []
        values = [*args, *(kwargs[str(name)] for name in rest)]
        for k, (value, layout) in enumerate(zip(values, self.arguments, strict=True)):
            if take_apart(value, tensors) != layout:
                raise RewriteError(
                    f"argument {self.names[k] or k} is not as it was when the model was captured: only the entries "
                    "of tensors may change. Capture the model again with this argument."
                )
        return tensors

    def unflatten(self, tensors: Sequence[Tensor]) -> Any:
        """The graph's outputs, nested as the model returns them."""
        return put_together(self.result, iter(tensors))

    def store(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        """Leave the caller's lists, dicts and objects as the model would."""
        if self.afterwards:
            tensors = [*inputs, *outputs]
            supply = (tensors[k] for k in self.stored)
            values = [*args, *(kwargs[str(name)] for name in self.names[len(args) :])]
            for value, old, new in zip(values, self.arguments, self.afterwards, strict=True):
                _refilled(value, old, new, supply)

    def call(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `flatten`: `args` and `kwargs`."""
        supply = iter(tensors)
        values = [put_together(layout, supply) for layout in self.arguments]
        named = zip(map(str, self.names[self.positional :]), values[self.positional :], strict=True)
        return tuple(values[: self.positional]), dict(named)


def take_apart(value: Any, tensors: list[Tensor], depth: int = 0) -> Layout:
    """The layout of a value. Its tensors are appended to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return ["tensor"]
    if isinstance(value, torch.SymInt):
        tensors.append(torch.full((), value, dtype=torch.int64))  # type: ignore[call-overload]
        return ["size"]
    if isinstance(value, enum.Enum):
        return ["member", _name_of(type(value)), value.name]
    if isinstance(value, float):
        return ["float", repr(float(value))]
    if value is None or isinstance(value, int | str | bytes):
        return ["value", repr(value)]
    if isinstance(value, torch.dtype | torch.device):
        return [type(value).__name__, str(value).removeprefix("torch.")]
    if isinstance(value, type):
        return ["class", _name_of(value)]
    kind, parts = parts_of(value)
    if depth > MAX_DEPTH:
        raise RewriteError(f"an argument or result is nested more than {MAX_DEPTH} deep, or contains itself")
    name = "" if type(value) in (tuple, list, dict) else _name_of(type(value))
    return [kind, name, list(parts), [take_apart(part, tensors, depth + 1) for part in parts.values()]]


def parts_of(value: Any) -> tuple[str, dict[Any, Any]]:
    if isinstance(value, tuple | list):
        return "tuple" if isinstance(value, tuple) else "list", dict(enumerate(value))
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return "dict", dict(value)
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return "object", {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, dict | types.ModuleType):
        return "object", dict(vars(value))
    raise RewriteError(
        f"a {type(value).__name__} cannot be an argument or a result. Use tensors and plain values, in tuples, "
        "lists, dicts or dataclasses; bind anything else inside the model."
    )


def put_together(layout: Layout, tensors: Iterator[Tensor]) -> Any:
    match layout:
        case ["tensor"]:
            return next(tensors)
        case ["size"]:
            return int(next(tensors))
        case ["value", text]:
            return ast.literal_eval(text)
        case ["float", text]:
            return float(text)
        case ["dtype", name] if isinstance(dtype := getattr(torch, name, None), torch.dtype):
            return dtype
        case ["device", name]:
            return torch.device(name)
        case ["class", name]:
            return _class_named(name, object)
        case ["member", name, member]:
            return _class_named(name, enum.Enum)[member]
        case [kind, name, keys, children]:
            parts = {key: put_together(child, tensors) for key, child in zip(keys, children, strict=True)}
            return _container(kind, name, parts)
    raise RewriteError(f"the graph's signature holds {layout!r}, which is no layout")


def _refilled(value: Any, old: Layout, new: Layout, tensors: Iterator[Tensor]) -> Any:
    """As `put_together`, but the containers that `value` has already are changed in place."""
    if len(old) != 4 or old[:2] != new[:2]:
        return put_together(new, tensors)
    (kind, before), layouts = parts_of(value), dict(zip(old[2], old[3], strict=True))
    after = {
        key: _refilled(before.get(key), layouts.get(key, []), child, tensors)
        for key, child in zip(new[2], new[3], strict=True)
    }
    if kind == "tuple":
        return _container(kind, new[1], after)
    if kind == "list":
        value[:] = after.values()
        return value
    put, drop = (operator.setitem, operator.delitem) if kind == "dict" else (object.__setattr__, object.__delattr__)
    for key in before.keys() - after.keys():
        drop(value, key)
    for key, part in after.items():
        if key not in before or part is not before[key]:
            put(value, key, part)
    return value


def _has_number(layout: Layout) -> bool:
    if len(layout) == 4:
        return any(map(_has_number, layout[3]))
    return bool(layout[0] == "float" or (layout[0] == "value" and layout[1].lstrip("-").isdigit()))


def _paths(layout: Layout, prefix: str) -> list[str]:
    if layout == ["tensor"]:
        return [prefix]
    parts = zip(layout[2], layout[3], strict=True) if len(layout) == 4 else ()
    return [path for key, child in parts for path in _paths(child, f"{prefix}.{key}")]


def _container(kind: str, name: str, parts: dict[Any, Any]) -> Any:
    base: Any = {"tuple": tuple, "list": list, "dict": dict}.get(kind, object)
    cls = _class_named(name, base) if name else base
    if kind == "object":
        instance = object.__new__(cls)
        for key, part in parts.items():
            object.__setattr__(instance, key, part)
        return instance
    if kind == "dict":
        if dataclasses.is_dataclass(cls):
            return cls(**parts)  # type: ignore[operator]
        mapping = cls()
        mapping.update(parts)
        return mapping
    return cls(*parts.values()) if hasattr(cls, "_make") else cls(list(parts.values()))


def _name_of(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    _classes[name] = cls
    return name


def _class_named(name: str, base: type) -> Any:
    """Nothing is imported here, as a graph may come from a file."""
    module, _, path = name.partition(":")
    found: Any = _classes.get(name)
    if found is None:
        found = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, part, None)
    if not isinstance(found, type) or not issubclass(found, base):
        raise RewriteError(f"the model's arguments or results use the class {name}; import {module} first")
    return found
