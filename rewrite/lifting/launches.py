"""A launch as a function from the tensors that it is given to the new values of those that it writes."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hypergraph import build as b
from hypergraph import ops
from hypergraph.graph import Origin
from hypergraph.wire import Array, Wire, walk
from rewrite.lifting import points, sources
from rewrite.lifting import terms as t
from rewrite.lifting.blocks import Block
from rewrite.lifting.errors import Unreadable
from rewrite.lifting.formulas import Lifted, lift
from rewrite.lifting.intercepting import Variant
from rewrite.lifting.language import describe
from rewrite.lifting.layouts import Buffer
from rewrite.lifting.program import Program
from rewrite.lifting.reading import plain
from rewrite.lifting.undefined import BREACH, UNWRITTEN, cause_of, undefined
from rewrite.lifting.wiring import Wiring

_DTYPES = {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}
"""Triton's names, where they are not torch's."""


class Launch:
    """Reads each configuration of a launch. `share_memory` says whether two tensors lie in one storage."""

    def __init__(self, variants: Sequence[Variant], share_memory: Callable[[Tensor, Tensor], bool]) -> None:
        self.name, self.source = variants[0].kernel.fn.__name__, variants[0].source
        self.share_memory = share_memory
        self.tensors: list[Tensor] = []
        self.buffers: list[Buffer] = []
        self.stand_ins: dict[Buffer, Buffer] = {}
        """For a buffer that has the entries of one that is written to, that one."""
        self._read(variants)
        for buffer, other in itertools.product(self.written, self.buffers):
            if other is not buffer and self._overlap(buffer, other):
                if not _same_entries(buffer, other):
                    raise Unreadable(f"{self.source}: it writes to {buffer.name}, which overlaps {other.name}")
                self.stand_ins.setdefault(other, self.stand_ins.setdefault(buffer, buffer))
        if self.stand_ins:
            self._read(variants)

    def _read(self, variants: Sequence[Variant]) -> None:
        self.lifted: dict[str, Lifted] = {}
        seen = set()
        for variant in variants:
            key = (variant.grid, *(id(x) if isinstance(x, Tensor) else repr(x) for x in variant.arguments.values()))
            if key not in seen:
                seen.add(key)
                name = variant.settings if variant.settings not in ("", *self.lifted) else f"configuration {len(seen)}"
                self.lifted[name] = self._lift(variant)
        self.written = [x for x in self.buffers if any(x in lifted.formulas for lifted in self.lifted.values())]

    def _lift(self, variant: Variant) -> Lifted:
        grid = [self._number(n) for n in variant.grid]
        if not 0 < len(grid) <= 3 or not all(isinstance(n, int) and n >= 0 for n in grid):
            raise Unreadable(f"{self.source}: {tuple(grid)} is not a grid")
        if 0 in grid:
            return Lifted({}, {}, (), ())
        try:
            return lift(variant.kernel, grid, functools.partial(self._arguments, variant))
        except Unreadable as error:
            raise Unreadable(f"{error} (with {variant.settings})" if variant.settings else str(error)) from error

    def _number(self, x: Any) -> Any:
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool | Tensor):
            raise Unreadable(f"{self.source}: a kernel is read at fixed sizes, and this launch has a free one")
        return x.item() if isinstance(x, np.generic) else x

    def _arguments(self, variant: Variant, program: Program) -> dict[str, Any]:
        def value(name: str, x: Any, constant: bool) -> Any:
            constant, x = constant or isinstance(x, tl.constexpr), plain(x)
            if isinstance(x, tuple):
                return tuple(value(f"{name}[{k}]", part, constant) for k, part in enumerate(x))
            if isinstance(x, Tensor):
                return self._pointer(name, x)
            if isinstance(x, TensorDescriptor):
                layout = (value(name, part, True) for part in (x.base, x.shape, x.strides, x.block_shape, x.padding))
                return describe(program, *layout)
            x = self._number(x)
            return program.block(x) if isinstance(x, int | float) and not constant else x

        found = {}
        for name, parameter in inspect.signature(variant.kernel.fn).parameters.items():
            found[name] = x = value(name, variant.arguments[name], sources.is_constant(parameter))
            declared = getattr(tl, str(parameter.annotation).removeprefix("tl."), parameter.annotation)
            if isinstance(declared, tl.dtype) and isinstance(x, Block) and x.buffer is None:
                found[name] = program.cast(x, declared)
        return found

    def _pointer(self, name: str, x: Tensor) -> Block:
        shape, strides = (tuple(map(self._number, sizes)) for sizes in (x.shape, x.stride()))
        dtype, start = str(x.dtype).removeprefix("torch."), self._number(x.storage_offset())
        if (element := getattr(tl, _DTYPES.get(dtype, dtype), None)) is None:
            raise Unreadable(f"{name} is a tensor of {dtype}")
        buffer = next((known for known, other in zip(self.buffers, self.tensors, strict=True) if other is x), None)
        if buffer is None:
            room = x.untyped_storage().nbytes() // x.element_size()
            buffer = Buffer(name, len(self.buffers), shape, strides, dtype, start, room)
            self.buffers.append(buffer)
            self.tensors.append(x)
        return Block(t.integer(0), (), tl.pointer_type(element), self.stand_ins.get(buffer, buffer))

    def _overlap(self, one: Buffer, other: Buffer) -> bool:
        if not self.share_memory(self.tensors[one.number], self.tensors[other.number]):
            return False
        if one.dtype != other.dtype:
            return True
        if one.start >= other.start + other.span or other.start >= one.start + one.span:
            return False
        if max(math.prod(one.shape), math.prod(other.shape)) > points.MOST_POINTS:
            return True
        return bool(np.isin(_addresses(one), _addresses(other)).any())

    def results(
        self, operands: Sequence[Array], note: Callable[[str], None], attribute: Callable[[Array, Origin], None]
    ) -> list[Array]:
        """The new values of the written tensors. Configurations that give other wires are chosen among by a leaf."""
        for buffer, stand_in in self.stand_ins.items():
            if _leaves(operands[buffer.number]) != _leaves(operands[stand_in.number]):
                pair = f"{buffer.name} and {stand_in.name}"
                raise Unreadable(f"{self.source}: {pair} share memory only in the example. Give it separate tensors")
        outcomes: dict[tuple[Array, ...], list[str]] = {}
        for settings, lifted in self.lifted.items():
            arrays = dict(zip(self.buffers, operands, strict=True))
            for line in self._remarks(lifted, arrays):
                note(line)
            arrays |= {
                x: undefined(str(breach), x.shape, x.dtype)
                for x, breach in lifted.if_unwritten.items()
                if _is_unwritten(arrays[x]) and arrays[x].is_whole
            }
            wiring = Wiring(arrays, attribute)
            new = (
                wiring.tensor(lifted.formulas[x], x.dtype) if x in lifted.formulas else arrays[x] for x in self.written
            )
            outcomes.setdefault(tuple(new), []).append(settings)
        (first, usual), *others = outcomes.items()
        results = list(first)
        for values, names in others:
            cause = f"the autotuner of {self.name} may choose {names[0]} or {usual[0]}, and the choice matters"
            chosen = undefined(f"{os.path.basename(self.source)}: {cause}", (), "bool")
            results = [x if x == y else b.where(chosen, x, y) for x, y in zip(values, results, strict=True)]
        return results

    def _remarks(self, lifted: Lifted, arrays: Mapping[Buffer, Array]) -> Iterator[str]:
        tuned = f", in each of its {len(self.lifted)} configurations" if len(self.lifted) > 1 else ""
        yield f"the kernel {self.name} is read at the example's sizes and strides{tuned}"
        folder = os.path.dirname(self.source) + os.sep
        yield from (line.replace(folder, "") if len(folder) > 1 else line for line in lifted.notes)
        yield from (f"{BREACH}{breach}" for breach in lifted.breaches)
        for buffer, breach in lifted.if_unwritten.items():
            if _is_unwritten(arrays[buffer]) and buffer not in lifted.formulas:
                yield f"{BREACH}{breach}"


def _is_unwritten(x: Array) -> bool:
    return (cause_of(x.wire) or "").startswith(UNWRITTEN)


def _addresses(x: Buffer) -> points.Values:
    position = [t.variable(f"o{k}", n) for k, n in enumerate(x.shape)]
    return points.tabulate(t.integer(x.start + x.address(position)), t.variables_of(position))


def _same_entries(one: Buffer, other: Buffer) -> bool:
    same_layout = (one.shape, one.strides) == (other.shape, other.strides) or (one.dense and other.dense)
    return same_layout and (one.start, one.span, one.dtype) == (other.start, other.span, other.dtype)


def _leaves(x: Array) -> set[Wire]:
    """What an array is made from. Two views of one tensor have the same, and two inputs of the model do not."""
    return {wire for wire in walk([x.wire]) if isinstance(wire.op, ops.Input | ops.Weight)}
