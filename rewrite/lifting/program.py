"""The state of the one program that is read: its ids, the branch that it is in, and the accesses that it has made."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import triton.language as tl

from hypergraph.index import Ix
from rewrite.lifting import terms as t
from rewrite.lifting.blocks import Arithmetic, Block, common_shape, lanes
from rewrite.lifting.errors import Unreadable
from rewrite.lifting.layouts import Access, Counter
from rewrite.lifting.terms import Term


class Program(Arithmetic):
    def __init__(self, grid: Sequence[int]) -> None:
        super().__init__()
        self.grid = (*grid, 1, 1)[:3]
        self.ids = tuple(t.variable(f"program{k}", n) for k, n in enumerate(self.grid))
        self.counters: tuple[Counter, ...] = ()
        self.path: Term = t.TRUE
        """The condition under which the present statement runs."""
        self.accesses: list[Access] = []
        self._serials = itertools.count()

    def name(self, stem: str) -> str:
        return f"{stem}@{next(self._serials)}"

    def variable(self, count: int) -> Ix:
        return t.variable(self.name("k"), count)

    def _access(self, kind: Any, pointer: Any, mask: Any, value: Any = None) -> tuple[Access, Block]:
        if not isinstance(pointer, Block) or pointer.buffer is None:
            raise Unreadable("it loads or stores through something that is not a pointer into an argument")
        live = self.cast(True if mask is None else mask, tl.int1)
        if value is not None and pointer.dtype.element_ty == tl.int1:
            value = self.cast(value, tl.int8)  # A tensor of booleans holds bytes.
        blocks = [pointer, live, *([] if value is None else [self.cast(value, pointer.dtype.element_ty)])]
        shape = common_shape(*blocks)
        access = Access(
            kind,
            len(self.accesses),
            pointer.buffer,
            pointer.term.ix,
            t.every([self.path, live.term]),
            None if value is None else blocks[2].exact,
            self.ids,
            self.counters,
            t.variables_of(lanes(shape)),
            self.source,
        )
        self.accesses.append(access)
        return access, live.holding(live.term, shape)

    def load(self, pointer: Any, mask: Any = None, other: Any = None) -> Block:
        access, live = self._access("load", pointer, mask)
        kind, dtype = access.buffer.kind, pointer.dtype.element_ty
        value = t.node("load", kind, index=[access.address, *(v.ix for v in access.scope)], attribute=access)
        if other is None:
            filling = Block(t.node("unfilled", kind, index=[access.address], attribute=access), (), dtype)
        else:
            filling = self.cast(other, dtype)
        return Block(t.where(live.term, value, filling.term, self.source), common_shape(live, filling), dtype)

    def store(self, kind: str, pointer: Any, value: Any, mask: Any = None) -> Block:
        """The result is what an atomic operation found in memory, which depends on the order of the programs."""
        access, live = self._access(kind, pointer, mask, value)
        found = t.node("unread", access.buffer.kind, attribute=f"{self.source}: it uses the result of an atomic")
        return Block(found, live.shape, pointer.dtype.element_ty)
