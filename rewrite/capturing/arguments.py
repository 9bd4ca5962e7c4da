"""The names of a model's arguments, and `dynamic_shapes` as one entry for each tensor."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hypergraph.errors import RewriteError
from rewrite.capturing.signature import parts_of, take_apart


def _parameters(model: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):
        return None


def positional_names(model: Any, count: int) -> list[str | None]:
    parameters = _parameters(model)
    listed = parameters.parameters.values() if parameters else ()
    names = [p.name for p in listed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *[None] * count][:count]


def flat_specs(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Any) -> list[dict[int, Any]]:
    """For each tensor among the arguments, what `dynamic_shapes` says of its axes."""
    values = [*args, *kwargs.values()]
    if isinstance(shapes, torch.export.ShapesCollection):
        tensors: list[Tensor] = []
        take_apart(values, tensors)
        return [_by_axis(shapes[x]) for x in tensors]
    names = positional_names(model, len(args))
    fixed = sum(name is not None for name in names)
    if isinstance(shapes, dict):
        parameters = _parameters(model)
        listed = parameters.parameters.values() if parameters else ()
        star = {p.kind: p.name for p in listed}
        rest, named = star.get(inspect.Parameter.VAR_POSITIONAL), star.get(inspect.Parameter.VAR_KEYWORD)
        if unknown := shapes.keys() - {*names, *kwargs, rest, named}:
            raise RewriteError(f"dynamic_shapes names {sorted(map(str, unknown))}, which the model was not given")
        by_name = {**(shapes.get(named) or {}), **shapes}
        extra = shapes.get(rest) or [None] * (len(args) - fixed)
        shapes = [*map(by_name.get, names[:fixed]), *extra, *map(by_name.get, kwargs)]
    elif isinstance(shapes, tuple | list) and fixed < len(args) and len(shapes) == fixed + 1 + len(kwargs):
        # export wants the entries for `*args` in one tuple; one entry for each argument is accepted as well.
        group = shapes[fixed]
        if isinstance(group, tuple | list) and all(isinstance(s, dict | tuple | list | None) for s in group):
            nested = len(group) == len(args) - fixed and (len(shapes) != len(values) or any(group))
            shapes = [*shapes[:fixed], *group, *shapes[fixed + 1 :]] if nested else shapes
    return [_by_axis(spec) for spec in _spread(values, shapes)]


def _by_axis(spec: Any) -> dict[int, Any]:
    if not isinstance(spec, dict | tuple | list | None):
        raise RewriteError(
            f"dynamic_shapes has {spec!r} for a tensor. Say which axis it is for, as in {{0: Dim('batch')}}."
        )
    return {k: dim for k, dim in (spec.items() if isinstance(spec, dict) else enumerate(spec or ())) if dim is not None}


def _spread(value: Any, spec: Any) -> list[Any]:
    tensors: list[Tensor] = []
    take_apart(value, tensors)
    if isinstance(value, Tensor) or spec is None or not tensors:
        return [spec] * len(tensors)
    parts = parts_of(value)[1]
    if isinstance(spec, tuple | list) and len(spec) == len(parts):
        spec = dict(zip(parts, spec, strict=True))
    if not isinstance(spec, dict) or not spec.keys() <= parts.keys():
        raise RewriteError("dynamic_shapes must be nested as the arguments are, with an entry for each of them")
    return [entry for key, part in parts.items() for entry in _spread(part, spec.get(key))]


def size_names(specs: Sequence[dict[int, Any]]) -> dict[tuple[int, int], str]:
    """The name of the `Dim` behind each axis, by the numbers of the input and the axis."""
    roots = {(number, k): getattr(dim, "root", dim) for number, spec in enumerate(specs) for k, dim in spec.items()}
    return {place: root.__name__ for place, root in roots.items() if hasattr(root, "__name__")}


def fixed_at_one(
    tensors: Sequence[Tensor], specs: Sequence[dict[int, Any]], names: Collection[str]
) -> tuple[list[Tensor], list[dict[int, Any]]]:
    """The examples and their entries, with the `Dim`s of these names no longer free, but 1."""
    tensors, specs = list(tensors), [dict(spec) for spec in specs]
    for (number, k), name in size_names(specs).items():
        if name in names:
            dim = specs[number].pop(k)
            tensors[number] = tensors[number].narrow(k, 0, dim.fn(1) if hasattr(dim, "root") else 1).contiguous()
    return tensors, specs
