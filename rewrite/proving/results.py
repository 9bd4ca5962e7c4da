"""Which result of one model answers to which of another. A graph has only a list of them; a model has keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from hypergraph.graph import Hypergraph
from rewrite.capturing.signature import Layout, Signature

Places = dict[tuple[Any, ...], int | Layout]
"""What a caller finds at each path after a call: a plain value, or a number among the inputs and then the outputs."""


def aligned(left: Hypergraph, right: Hypergraph) -> Hypergraph:
    """`right`, with its outputs in the order of `left`'s if the two differ only in the order of their keys.

    `meta["order"]` then says where each output is among those of the model.
    """
    ours, theirs, first = _places(left), _places(right), len(left.inputs)
    if ours == theirs or ours.keys() != theirs.keys() or len(left.outputs) != len(right.outputs):
        return right
    pairs = {path: (ours[path], theirs[path]) for path in ours}
    moved = {a: b for a, b in pairs.values() if isinstance(a, int) and isinstance(b, int) and min(a, b) >= first}
    order = [moved.get(first + k, -1) - first for k in range(len(left.outputs))]
    fits = all((moved.get(a, a) if isinstance(a, int) else a) == b for a, b in pairs.values())
    if not fits or sorted(order) != list(range(len(order))):
        return right
    like = Signature.of(left)
    signature = dataclasses.replace(
        Signature.of(right), result=like.result, afterwards=like.afterwards, stored=like.stored
    )
    meta = {**right.meta, "signature": signature.to_json(), "order": order}
    return dataclasses.replace(right, outputs=tuple(right.outputs[k] for k in order), meta=meta)


def conflict(left: Hypergraph, right: Hypergraph) -> str | None:
    """Why equal outputs would not make the two calls alike."""
    ours, theirs = _places(left), _places(right)
    for path in {**ours, **theirs}:
        if ours.get(path) != theirs.get(path) and (path[0] != "result" or (path in ours and path in theirs)):
            where = path[0] + "".join(f"[{key!r}]" for key in path[1:])
            found = [_described(places.get(path), len(left.inputs)) for places in (ours, theirs)]
            return f"{where} holds {found[0]} on the left side and {found[1]} on the right"
    return None


def nesting(left: Hypergraph, right: Hypergraph) -> list[str]:
    """The assumption that a verdict makes of results in different containers."""
    unlike = _places(left).keys() != _places(right).keys()
    return ["the results are nested differently: only their tensors are compared, in order"] if unlike else []


def _places(graph: Hypergraph) -> Places:
    signature, first = Signature.of(graph), len(graph.inputs)
    found = dict(_leaves(signature.result, ("result",), iter(range(first, first + len(graph.outputs)))))
    before, after = iter(range(first)), iter(signature.stored)
    for k, (old, new) in enumerate(zip(signature.arguments, signature.afterwards, strict=False)):
        was, now = (dict(_leaves(x, (f"argument {k}",), numbers)) for x, numbers in ((old, before), (new, after)))
        found |= {path: now.get(path, ["removed"]) for path in {**was, **now} if was.get(path) != now.get(path)}
    return found


def _leaves(layout: Layout, path: tuple[Any, ...], numbers: Iterator[int]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if len(layout) == 4:
        for key, child in zip(layout[2], layout[3], strict=True):
            yield from _leaves(child, (*path, key), numbers)
    else:
        yield path, next(numbers, -1) if layout in (["tensor"], ["size"]) else list(layout)


def _described(x: int | Layout | None, first: int) -> str:
    if isinstance(x, int):
        return f"input {x}" if x < first else f"output {x - first}"
    return "nothing new" if x is None else "nothing" if x == ["removed"] else str(x[-1])
