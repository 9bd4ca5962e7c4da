"""Actions on arrays: moves along one axis, and the user's own functions."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from hypergraph import build as b
from hypergraph import ops
from hypergraph.errors import RewriteError
from hypergraph.evaluate import Evaluator
from hypergraph.passes.transform import substituted
from hypergraph.passes.users import downstream
from hypergraph.wire import Array, Wire
from rewrite.capturing import capture
from rewrite.comparing.graphs import cone, count, dims, fed

Move: TypeAlias = Callable[[Array, int], Array]
"""A reindexing of one axis."""

KINDS = '"permutations", "shifts", a list of positions, a function of tensors, or a pair of such functions'


# These are spelled as concatenations, as the checker can split a sum into ranges at any length.
def shift(x: Array, k: int) -> Array:
    n = x.shape[k]
    return b.concat([x.narrow(k, n - 1, 1), x.narrow(k, 0, n - 1)], k)


def swap(x: Array, k: int) -> Array:
    return b.concat([x.narrow(k, 1, 1), x.narrow(k, 0, 1), x.narrow(k, 2, x.shape[k] - 2)], k)


def taking(listed: Sequence[int]) -> Move:
    return lambda x, k: b.concat([x.narrow(k, *run) for run in runs(listed)], k)


def runs(listed: Sequence[int]) -> list[tuple[int, int, int]]:
    """The positions as arithmetic progressions: a start, a length and a step for each."""
    found: list[tuple[int, int, int]] = []
    for i in listed:
        start, length, step = found[-1] if found else (0, 0, 0)
        if length == 1 and abs(i - start) <= 1:
            found[-1] = (start, 2, i - start)
        elif length > 1 and i == start + length * step:
            found[-1] = (start, length + 1, step)
        else:
            found.append((i, 1, 1))
    return found


def positions_in(action: Any) -> list[int]:
    try:
        listed = [operator.index(i) for i in (action.tolist() if isinstance(action, Tensor | np.ndarray) else action)]
    except TypeError:
        listed = []
    if not listed:
        raise RewriteError(f"the action must be {KINDS}, not {action!r:.60}")
    return listed


def example(x: Array, device: Any) -> Tensor:
    return torch.zeros(dims(x), dtype=getattr(torch, x.dtype), device=device)


def applied(function: Callable[..., Any], arrays: Sequence[Array], what: str, device: Any) -> list[Array]:
    """A function of all the arrays, or failing that of each."""
    examples = [example(x, device) for x in arrays]
    together, apart = [range(len(arrays))], [range(k, k + 1) for k in range(len(arrays))]
    failure = None
    for grouping in [together, apart] if len(arrays) > 1 else [together]:
        try:
            graphs = [capture(function, tuple(examples[k] for k in group)) for group in grouping]
        except RewriteError as error:
            failure = error
            continue
        if any(graph.effects or graph.weights for graph in graphs):
            raise RewriteError("the action must be a fixed function, with no weights and no randomness")
        parts = [fed(graph, [arrays[k] for k in group]).outputs for graph, group in zip(graphs, grouping, strict=True)]
        if len(result := list(itertools.chain(*parts))) == len(arrays):
            return result
        failure = RewriteError(f"it turns {len(arrays)} tensors into {len(result)}")
    hint = (
        " Give a pair of functions, for the inputs and the outputs, or pass invariant=True."
        if what == "outputs"
        else ""
    )
    raise RewriteError(f"the action cannot be applied to the model's {what}.{hint} The cause: {failure}")


def as_positions(wires: Sequence[Wire], acted: Sequence[Array]) -> tuple[list[int | None], set[tuple[int, ...]]] | None:
    """If an action only takes entries along one axis of each wire: that axis for each, and the positions taken."""
    moving = downstream(cone(acted), wires) - set(wires)
    for wire in moving:
        picks = isinstance(wire.op, ops.Gather) and not (moving | set(wires)) & set(wire.inputs[1:])
        joins = isinstance(wire.op, ops.Concat) and set(wire.inputs) <= moving | set(wires)
        if not (picks or joins or wire.op == ops.Map("copy")):
            return None
    axes: list[int | None] = []
    lists = set()
    for wire, x in zip(wires, acted, strict=True):
        if x.rank != len(wire.shape) or set(wires) & set(cone([x])) != {wire} or count(wire) > 1e7:
            return None
        # Entries are only moved, so following their numbers shows exactly where each goes.
        numbers = np.arange(count(wire), dtype=np.float64).reshape(dims(wire))
        numbered = b.argument(0, wire.shape, "float64")
        image = Evaluator({numbered.wire: numbers}).read(*substituted([x], {wire: numbered}))
        if np.array_equal(image, numbers):
            axes.append(None)
            continue
        places = np.unravel_index(image.astype(int), dims(wire)) if image.size else ()
        lines = (place[tuple(slice(None) if j == k else 0 for j in range(x.rank))] for k, place in enumerate(places))
        found = [(k, line) for k, line in enumerate(lines) if np.array_equal(np.take(numbers, line, k), image)]
        if not found:
            return None
        axes.append(found[0][0])
        lists.add(tuple(found[0][1].tolist()))
    return axes, lists
