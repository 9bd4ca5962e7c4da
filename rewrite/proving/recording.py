"""Running a conversion of weights on real tensors, and recording it as a function that can be captured.

A library's own merge copies a module, loads it and assigns to `.data`, none of which a trace can follow. So values are
followed by where they lie in memory, whichever tensor object refers to them.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hypergraph.errors import RewriteError
from rewrite.capturing import private
from rewrite.capturing.private import TorchDispatchMode, tree_leaves, tree_map_only

_LEAVE_TORCH = {"numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__"}


@dataclass(frozen=True)
class _Place:
    """Some entries of a block of memory. A block gets a new number when all of it is overwritten."""

    block: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    arguments: tuple[Any, Any]
    results: list[_Place]
    changes: set[int]
    """The blocks that it makes, views or writes to."""


class Recording(TorchDispatchMode):
    """The operations that run while it is entered. Writes to tensors that were there before are undone at the end."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tests_values = False
        """Whether Python code has asked a question of a tensor that depends on the inputs."""
        self._numbers = itertools.count()
        self._blocks: dict[int, int] = {}
        """The present number of each storage."""
        self._storages: list[torch.UntypedStorage] = []
        """These are kept alive, so that no other takes the identity of one."""
        self._wholes: dict[int, _Place] = {}
        self._steps: list[_Step] = []
        self._foreign: set[int] = set()
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._inputs = [self._new_block(x) for x in inputs]
        self._varying = {place.block for place in self._inputs}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with _KeptInTorch(self), self:
                yield
        finally:
            for tensor, before in reversed(self._overwritten):
                tensor.copy_(before)

    def varies(self, x: Tensor) -> bool:
        return self._blocks.get(private.storage_identity(x)) in self._varying

    def function(self, outputs: Sequence[Tensor]) -> Callable[..., tuple[Tensor, ...]]:
        """The outputs as a function of the inputs. What they do not need is left out, such as a random start."""
        places = [self._place(x) for x in outputs]
        needed, steps = {place.block for place in places}, []
        for step in reversed(self._steps):
            if not needed.isdisjoint(step.changes):
                needed.update(x.block for x in tree_leaves(step.arguments) if isinstance(x, _Place))
                steps.append(step)
        return _replay(steps[::-1], self._inputs, places, self._wholes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:  # It changes which entries a tensor refers to, and no entry.
            return func(*args, **kwargs)
        written = _written(func, args, kwargs)
        for x in written:
            if private.storage_identity(x) not in self._blocks or private.storage_identity(x) in self._foreign:
                self._foreign.add(private.storage_identity(x))
                self._overwritten.append((x.detach(), x.detach().clone()))
        if func is torch.ops.aten.copy_.default and _is_whole(args[0]) and isinstance(args[1], Tensor):
            self._overwrite(args[0], args[1])
            return func(*args, **kwargs)
        arguments = tree_map_only(Tensor, self._place, (args, kwargs))
        varies = any(isinstance(x, _Place) and x.block in self._varying for x in tree_leaves(arguments))
        result = func(*args, **kwargs)
        if varies and isinstance(result, int | float | complex):
            if not isinstance(result, bool):
                raise RewriteError("it takes a Python number out of a weight. Compute with the tensor instead")
            self.tests_values = True
        tensors = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        results = [
            self._place(x) if private.storage_identity(x) in self._blocks else self._new_block(x) for x in tensors
        ]
        changes = {place.block for place in (*results, *map(self._place, written))}
        self._steps.append(_Step(func, arguments, results, changes))
        if varies:
            self._varying |= changes
        return result

    def _overwrite(self, target: Tensor, source: Tensor) -> None:
        read = self._place(source)
        whole = self._wholes[read.block]
        if source.dtype == target.dtype == torch.uint8 != whole.dtype:  # `copy.deepcopy` copies a storage as bytes.
            read, target = whole, target.view(whole.dtype).as_strided(whole.shape, whole.strides)
        place = self._new_block(target)
        self._steps.append(_Step(functools.partial(_copied, place), ((read,), {}), [place], {place.block}))
        if read.block in self._varying:
            self._varying.add(place.block)

    def _new_block(self, x: Tensor) -> _Place:
        block = self._blocks[private.storage_identity(x)] = next(self._numbers)
        self._storages.append(x.untyped_storage())
        self._wholes[block] = self._place(x)
        return self._wholes[block]

    def _place(self, x: Tensor) -> _Place:
        if private.storage_identity(x) not in self._blocks:
            # A tensor that was there before is a constant, with all that shares its memory.
            count = x.untyped_storage().nbytes() // x.element_size()
            whole = x.detach() if _is_whole(x) else x.detach().as_strided((count,), (1,), 0)
            place = self._new_block(whole)
            self._foreign.add(private.storage_identity(x))
            self._steps.append(_Step(whole.clone().clone, ((), {}), [place], {place.block}))
        block = self._blocks[private.storage_identity(x)]
        return _Place(block, int(x.storage_offset()), tuple(x.shape), x.stride(), x.dtype)


class _KeptInTorch(TorchFunctionMode):
    """What is computed outside torch would look like a constant."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _LEAVE_TORCH and self.recording.varies(args[0]):
            raise RewriteError(f"it takes a weight out of torch, through {name}. Compute with torch's own operations")
        return func(*args, **(kwargs or {}))


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    formal = private.schema(func).arguments
    given = dict(zip((a.name for a in formal), args, strict=False)) | kwargs
    values = [given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _memory_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda k: -strides[k])


def _is_whole(x: Tensor) -> bool:
    """Whether a tensor refers to each entry of its storage once."""
    fills = x.numel() * x.element_size() == x.untyped_storage().nbytes()
    return fills and x.permute(_memory_order(x.stride())).is_contiguous()


def _copied(place: _Place, source: Tensor) -> Tensor:
    order = _memory_order(place.strides)
    in_memory = source.to(place.dtype).expand(place.shape).permute(order).clone(memory_format=torch.contiguous_format)
    return in_memory.permute([order.index(k) for k in range(len(order))])


def _replay(
    steps: Sequence[_Step], inputs: Sequence[_Place], outputs: Sequence[_Place], wholes: dict[int, _Place]
) -> Callable[..., tuple[Tensor, ...]]:
    def conversion(*tensors: Tensor) -> tuple[Tensor, ...]:
        values = {place: x.clone() for place, x in zip(inputs, tensors, strict=True)}

        def at(place: _Place) -> Tensor:
            if place not in values:
                whole = wholes[place.block]
                memory = values[whole].permute(_memory_order(whole.strides)).view(-1)
                memory = memory if place.dtype == whole.dtype else memory.view(place.dtype)
                values[place] = memory.as_strided(place.shape, place.strides, place.offset)
            return values[place]

        for step in steps:
            args, kwargs = tree_map_only(_Place, at, step.arguments)
            results = [x for x in tree_leaves(step.function(*args, **kwargs)) if isinstance(x, Tensor)]
            for place, x in zip(step.results, results, strict=True):
                values.setdefault(place, x)
        return tuple(map(at, outputs))

    return conversion
