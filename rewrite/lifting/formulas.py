"""One configuration of one launch, as a formula for each tensor that it writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from hypergraph.index import Ix
from rewrite.lifting import terms as t
from rewrite.lifting.errors import Unreadable, Unroll, limited_work
from rewrite.lifting.layouts import Access, Buffer
from rewrite.lifting.memory import Breach, Memory
from rewrite.lifting.program import Program
from rewrite.lifting.reading import Located, Reader
from rewrite.lifting.simplifying import MOST_PIECES, find, simplify, value_at
from rewrite.lifting.terms import Term
from rewrite.lifting.untiling import cuts, pieces


@dataclass(frozen=True)
class Entries:
    """A box of a tensor, whose entry at `position` is `term`."""

    shape: tuple[int, ...]
    position: tuple[Ix, ...]
    term: Term


@dataclass(frozen=True)
class Joined:
    axis: int
    parts: tuple[Formula, ...]


Formula: TypeAlias = Entries | Joined


@dataclass(frozen=True)
class Lifted:
    """`if_unwritten` holds the breach for each tensor whose old entries matter, should nothing have written those."""

    formulas: Mapping[Buffer, Formula]
    if_unwritten: Mapping[Buffer, Breach]
    breaches: tuple[Breach, ...]
    notes: tuple[str, ...]


@limited_work()
def lift(kernel: Any, grid: Sequence[int], arguments: Callable[[Program], Mapping[str, Any]]) -> Lifted:
    unrolled: dict[str, str] = {}
    while True:
        try:
            program = Program(grid)
            program.notes = {
                f"the loop at {k} is unrolled at the example's sizes: {v}": None for k, v in unrolled.items()
            }
            Reader(program, unrolled).call(kernel, **arguments(program))
            return _Lifting(program).run()
        except Unroll as unroll:
            if unroll.source in unrolled:
                raise Unreadable(f"{unroll.source}: its loop is not read, as {unroll.reason}") from None
            unrolled[unroll.source] = unroll.reason
        except RecursionError:
            loops = ", ".join(unrolled) or program.source
            raise Unreadable(f"{loops}: written out, the kernel's formula is nested too deeply") from None
        except Unreadable as error:
            if isinstance(error, Located) or str(error).startswith(kernel.fn.__code__.co_filename):
                raise
            raise Unreadable(f"{kernel.fn.__code__.co_filename}:{kernel.fn.__code__.co_firstlineno}: {error}") from None


class _Lifting:
    def __init__(self, program: Program) -> None:
        self.program, self.memory = program, Memory(program.accesses, program.notes)
        self._settle = t.rewriter(self._settled, ("unfilled", "provided", "unread"))

    def run(self) -> Lifted:
        memory, formulas, unwritten = self.memory, {}, {}
        memory.check()
        for buffer in dict.fromkeys(x.buffer for x in memory.accesses if x.buffer.span):
            if memory.writes(buffer):
                position = tuple(t.variable(f"o{k}", n) for k, n in enumerate(buffer.shape))
                term = memory.contents(buffer, position, buffer.address(position))
                formulas[buffer] = self._formula(buffer.shape, position, term, 0)
            if (breach := self._uses_old_entries(buffer)) is not None:
                unwritten[buffer] = breach
        return Lifted(formulas, unwritten, tuple(memory.breaches), tuple(self.program.notes))

    def _formula(self, shape: tuple[int, ...], position: tuple[Ix, ...], term: Term, first: int) -> Formula:
        """An axis is cut where the stores change along it, as between the two halves of a rotation."""
        term = simplify(term)
        choices = [x.args[0] for x in t.subterms(term, lambda x: x.op in ("where", "add")) if x.op == "where"]
        for k in range(first, len(shape)):
            for v in t.variables_of([position[k]]):
                if 0 < len(found := cuts(v, t.node("tests", "bool", choices))) < MOST_PIECES:
                    boxes, counts = [], np.diff([0, *found, shape[k]]).tolist()
                    for count, (p, part) in zip(counts, pieces(v, found, term, t.variables_of(position)), strict=True):
                        box, inside = (*shape[:k], count, *shape[k + 1 :]), (*position[:k], p, *position[k + 1 :])
                        boxes.append(self._formula(box, inside, part, k + 1))
                    return Joined(k, tuple(boxes))
        return Entries(shape, position, self._settle(term))

    def _settled(self, term: Term) -> Term:
        if term.op == "unread":
            raise Unreadable(term.attribute)
        if term.op == "unfilled":
            access: Access = term.attribute
            position = find(t.negation(self.memory.placed(access).mask)) or {}
            breach = self.memory.breach(access, position, "under a mask that is off and with no `other`")
            return t.node("undefined", term.kind, index=term.index, attribute=breach)
        finite, value = term.args
        if not finite.static:
            note = f"the first step of the loop at {term.attribute} masks no whole row, for which it would give NaN"
            self.program.notes[note] = None
        elif find(t.negation(finite)) is not None:
            raise Unroll(term.attribute, "its first step may mask a whole row")
        return value

    def _uses_old_entries(self, buffer: Buffer) -> Breach | None:
        memory = self.memory
        accesses = [x for x in memory.accesses if x.buffer is buffer]
        if accesses[0].kind != "store":
            position = find(memory.placed(accesses[0]).mask) or {}
            return memory.breach(accesses[0], position, "which nothing has written")
        entry = [t.variable(f"o{k}", n) for k, n in enumerate(buffer.shape)]
        if (found := find(t.negation(memory.written(buffer, buffer.address(entry))))) is None:
            return None
        index = [value_at(p, found) for p in entry]
        text = f"no program of the grid {self.program.grid} writes {buffer.name}[{buffer.address(index)}]"
        return Breach(accesses[0].source, f"{text}, which is entry {index} of that tensor")
