"""Where a model's outputs lie in memory. A graph has no strides and no aliases, but its caller can see both."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hypergraph import ops
from hypergraph.errors import RewriteError
from hypergraph.index import product
from hypergraph.wire import Array, Wire
from rewrite.capturing import private
from rewrite.capturing.slots import Slot

View: TypeAlias = Callable[[Slot, Any], Any]
"""What a view holds when its base holds some array."""


@dataclass(frozen=True)
class Placement:
    order: tuple[int, ...]
    """The output's axes, from the slowest to the fastest."""
    base: Wire | int | None = None
    """The input, the weight or the number of the other output that it is a view of."""
    arrays: tuple[Array, Array] | None = None
    """That base and this output, as reindexings of the memory that they share."""
    is_detached: bool = False


def placements(outputs: Sequence[Slot], leaves: Mapping[Slot, Wire], view: View) -> tuple[Placement, ...]:
    """`leaves` are the model's inputs and weights."""
    roots = [_chain(slot)[0] for slot in outputs]
    found = []
    for number, (slot, root) in enumerate(zip(outputs, roots, strict=True)):
        order = _memory_order(slot.example) if isinstance(slot.example, Tensor) else ()
        bases: dict[Wire | int, Slot] = {k: other for k, other in enumerate(outputs) if roots[k] is root}
        bases = {leaves[root]: root} if root in leaves else bases
        placement = Placement(order)
        for base, other in bases.items() if root in leaves or len(bases) > 1 else ():
            whole, own = _reindexing(other, view), _reindexing(slot, view)
            if whole and own and not whole[1] and product(whole[0].shape) == product(whole[0].wire.shape):
                placement = placement if base == number else Placement(order, base, (whole[0], own[0]), own[1])
                break
        found.append(placement)
    return tuple(found)


def _chain(slot: Slot) -> list[Slot]:
    """The tensor that owns the memory, then each view on the way to this one."""
    chain = [slot]
    while chain[0].base is not None:
        chain.insert(0, chain[0].base)
    return chain


def _reindexing(slot: Slot, view: View) -> tuple[Array, bool] | None:
    """How a slot reads the tensor that owns its memory, and whether it is cut off from its gradient."""
    root, *views = _chain(slot)
    if not isinstance(root.value, Array):
        return None
    memory = Wire(ops.Weight(root.value.type, ""))
    x, is_detached = memory.array, False
    for part in views:
        try:
            x = view(part, x)
        except RewriteError:
            return None
        while isinstance(x, Array) and x.wire.op == ops.Map("detach"):
            x, is_detached = x.over(x.wire.operands[0]), True
        if not isinstance(x, Array) or x.wire is not memory:
            return None
    return x, is_detached


def _memory_order(example: Tensor) -> tuple[int, ...]:
    """Axes that have one entry, or that repeat one, stay where they are."""
    if example.layout != torch.strided or any(map(private.depends_on_data, (*example.shape, *example.stride()))):
        return tuple(range(example.dim()))
    sizes = list(map(private.example_size, example.shape))
    strides = list(map(private.example_size, example.stride()))
    moving = [k for k in range(example.dim()) if strides[k] and sizes[k] != 1]
    slowest_first = iter(sorted(moving, key=lambda k: -strides[k]))
    return tuple(next(slowest_first) if k in moving else k for k in range(example.dim()))
