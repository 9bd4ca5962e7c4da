"""Which axes of a graph are the same, what they are called, and where each one goes."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

from hypergraph import ops
from hypergraph.drawing.nodes import Route, Strand
from hypergraph.drawing.svg import COLOURS, clean
from hypergraph.graph import Hypergraph
from hypergraph.index import Index, Ix, Symbol, axis, interval, linear_in, substitute, symbols_of
from hypergraph.wire import Array, Wire

Place: TypeAlias = tuple[Wire, int]


def numbers(index: Ix) -> tuple[int, ...]:
    """The axes whose positions an index uses."""
    return tuple(sorted(int(s.name[1:]) for s in symbols_of(index) if s.kind == "axis"))


def offset(x: Array, k: int) -> tuple[Ix, Ix, Ix] | None:
    """The start, step and length, if `x` reads a slice of its wire's axis `k`."""
    used = numbers(x.index[k])
    if not used:
        return x.index[k], 1, 1
    line = linear_in(x.index[k], axis(used[0], x.shape[used[0]])) if len(used) == 1 else None
    return line and (line[1], line[0], x.shape[used[0]])


def note(x: Array, k: int) -> str | None:
    """How `x` reads an axis of its wire: None for the whole of it in order."""
    found = offset(x, k)
    if found is None:
        return ""
    start, step, length = found
    if found == (0, 1, x.wire.shape[k]):
        return None
    if length == 1:
        words = str(start)
    elif isinstance(start, int) and isinstance(length, int) and step == 1:
        words = f"{start}:{start + length}"
    else:
        words = f"{start}:+{size_text(length)}" if step == 1 else f"{start}::{step}"
    return f"[{words.replace(' ', '')}]" if len(words) <= 20 else ""


def size_text(size: Ix) -> str:
    """The length of a tile is given as that of a full one."""
    loops = [s for s in symbols_of(size) if s.kind == "loop" and interval(s.ix)[1] < 1 << 62]
    return clean(str(substitute(size, {s: int(interval(s.ix)[1]) for s in loops})).replace(" * ", "·"), 24)


def follow(reads: Collection[Array], k: int, wires: Sequence[Wire], is_tile: bool = False) -> Route:
    """Where axis `k` of some reads of one wire goes among `wires`, of which the last is the result.

    With `is_tile` the reads take a tile that was cut already, so they do not count as slices.
    """
    reach: dict[Wire, set[int]] = {}
    targets: set[int] = set()
    notes: set[str | None] = set()
    for wire in wires:
        for x in wire.operands:
            for a in (k,) if x in reads else reach.get(x.wire, ()):
                notes.add(None if is_tile and x in reads else note(x, a))
                for n in numbers(x.index[a]):
                    (reach.setdefault(wire, set()) if n < wire.batch_rank else targets).add(n)
    notes.discard(None)
    said = notes.pop() if len(notes) == 1 else "" if notes else None
    return Route(tuple(sorted(reach.get(wires[-1], ()))), tuple(sorted(targets)), said)


class Colours:
    """A colour for each name. A new name gets the one that has gone unused for longest."""

    def __init__(self) -> None:
        self.names: dict[str, int] = {}
        self.waiting = list(range(COLOURS))

    def of(self, name: str) -> int:
        colour = self.names.setdefault(name, self.waiting[0])
        self.waiting.sort(key=colour.__eq__)
        return colour


def with_axes_of(graph: Hypergraph, original: Hypergraph) -> Hypergraph:
    """A rewritten graph, knowing what the original calls the axes of each wire that the two share."""
    axes = Axes(original, original.wires, {}, Colours())
    names = {w.digest.hex(): [axes.name(w, k) for k in range(len(w.shape))] for w in original.wires}
    return dataclasses.replace(graph, meta={**graph.meta, "axes": names})


def _recorded(graph: Hypergraph) -> dict[str, list[str | None]]:
    """The names that a term left for the axes of each wire. One that is only a size or an expression is no name."""
    known = graph.meta.get("axes")
    return {
        digest: [n if isinstance(n, str) and not re.search(r"^\d+$|^\(| [-+*] | // ", n) else None for n in names]
        for digest, names in (known.items() if isinstance(known, dict) else ())
        if isinstance(names, list)
    }


class Axes:
    """Names and colours. An axis has its term's name, or the one given for its size, or else a letter."""

    def __init__(self, graph: Hypergraph, wires: Iterable[Wire], given: Mapping[str, int], colours: Colours):
        from networkx.utils import UnionFind

        self.given = {size: name for name, size in reversed(list(given.items()))}
        self.colours = colours
        self.same: UnionFind[object] = UnionFind()
        self.own: dict[Place, str] = {}
        known = _recorded(graph)
        carries: dict[tuple[Symbol, int], Wire] = {}
        for wire in wires:
            self.own |= {(wire, k): name for k, name in enumerate(known.get(wire.digest.hex(), ())) if name}
            if isinstance(wire.op, ops.Carry):
                carries[wire.op.loop, wire.op.slot] = wire
            self._join(wire, carries)
        self.names: dict[object, str] = {}
        for place, name in self.own.items():
            self.names.setdefault(self.same[place], name)
        # The first names have the same colours in every drawing of a model, or of a part of it.
        first = dict.fromkeys(name for names in known.values() for name in names if name)
        for name in list(first)[: COLOURS // 2]:
            colours.of(name)
        taken = {*self.own.values(), *given}
        letters = (f"{c}{turn or ''}" for turn in itertools.count() for c in "abcdefghkmnrstuv")
        self.letters = (letter for letter in letters if letter not in taken)

    def _join(self, wire: Wire, carries: Mapping[tuple[Symbol, int], Wire]) -> None:
        op, operands = wire.op, wire.operands
        shared = wire.batch_rank
        if isinstance(op, ops.Scan):
            carried = wire.port < op.carries
            operands = operands[wire.port :: op.carries][:2] if carried else (operands[op.carries + wire.port],)
            shared = len(wire.shape)
            if not carried:
                self.same.union((wire, 0), op.start)
            elif inside := carries.get((op.start, wire.port)):
                for k in range(shared):
                    self.same.union((wire, k), (inside, k))
        elif isinstance(op, ops.Contract):
            shared = operands[0].rank
        for position, x in enumerate(operands):
            # An operator such as a softmax gives back the axes that it is given.
            keeps = position == 0 and x.shape == wire.shape and isinstance(op, ops.Defined | ops.Scatter | ops.Opaque)
            for k in range(len(x.index)) if not isinstance(x.wire.op, ops.Position) else ():
                used, found = numbers(x.index[k]), offset(x, k)
                tile = found and found[1] == 1 and any(s.kind == "loop" for s in symbols_of(found[0]))
                loops = [s for s in symbols_of(x.index[k]) if s.kind == "loop"]
                if found and len(loops) == 1 and found[:2] == (loops[0].ix, 1):
                    self.same.union(loops[0], (x.wire, k))
                if len(used) == 1 and (used[0] < shared or keeps) and (tile or note(x, k) is None):
                    self.same.union((wire, used[0]), (x.wire, k))

    def name(self, wire: Wire, k: int) -> str | None:
        return self.own.get((wire, k)) or self.names.get(self.same[wire, k])

    def strand(self, wire: Wire, k: int, size: Ix | None = None) -> Strand:
        """`size` is that of a tile of the axis."""
        whole, group = wire.shape[k], self.same[wire, k]
        name = self.name(wire, k)
        if name is None:
            symbolic = isinstance(whole, Index) and all(s.kind == "size" for s in whole.symbols)
            name = size_text(whole) if symbolic else self.given.get(whole) if isinstance(whole, int) else None
            name = self.names[group] = name or next(self.letters)
        return Strand(k, clean(name, 24), size_text(whole if size is None else size), self.colours.of(name))
