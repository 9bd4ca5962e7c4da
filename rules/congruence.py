"""Congruence closure over wires, which remembers why any two were merged."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from hypergraph.wire import Wire, walk

Reason = TypeVar("Reason", bound=Hashable)


class Congruence(Generic[Reason]):
    """Classes of equal wires. Two edges that read equal wires in the same way are equal too."""

    def __init__(self) -> None:
        self._class: dict[Wire, Wire] = {}
        self._members: dict[Wire, list[Wire]] = {}
        self._readers: dict[Wire, list[Wire]] = defaultdict(list)
        self._edges: dict[Hashable, Wire] = {}
        # A forest whose paths explain equalities. A link with no reason is a congruence.
        self._link: dict[Wire, tuple[Wire, Reason | None]] = {}

    def find(self, root: Wire) -> Wire:
        if root not in self._class:
            for wire in walk([root], self._class.__contains__):
                if wire not in self._class:
                    self._class[wire], self._members[wire] = wire, [wire]
                    for source in wire.inputs:
                        self._readers[self._class[source]].append(wire)
                    self._join([(wire, self._twin(wire), None)])
        return self._class[root]

    def same(self, a: Wire, b: Wire) -> bool:
        self.find(a), self.find(b)
        return self._class[a] is self._class[b]

    def members(self, wire: Wire) -> list[Wire]:
        return self._members[self.find(wire)]

    def merge(self, a: Wire, b: Wire, reason: Reason) -> None:
        self.find(a), self.find(b)
        self._join([(a, b, reason)])

    def explain(self, pairs: Iterable[tuple[Wire, Wire]]) -> set[Reason]:
        """The reasons that make each pair equal."""
        reasons: set[Reason] = set()
        used: set[Wire] = set()
        pending = list(pairs)
        while pending:
            pair = pending.pop()
            if not self.same(*pair):
                raise ValueError("only equal wires can be explained")
            paths = [self._path(wire) for wire in pair]
            for wire in set(paths[0]).symmetric_difference(paths[1]) - used:
                used.add(wire)
                other, reason = self._link[wire]
                if reason is None:
                    pending += zip(wire.inputs, other.inputs, strict=True)
                else:
                    reasons.add(reason)
        return reasons

    def _path(self, wire: Wire) -> list[Wire]:
        path = [wire]
        while path[-1] in self._link:
            path.append(self._link[path[-1]][0])
        return path

    def _twin(self, wire: Wire) -> Wire:
        reads = tuple((self._class[x.wire], x.index, x.shape) for x in wire.operands)
        return self._edges.setdefault((wire.op, wire.batch_rank, wire.port, reads), wire)

    def _join(self, pending: list[tuple[Wire, Wire, Reason | None]]) -> None:
        while pending:
            a, b, reason = pending.pop()
            if self._class[a] is self._class[b]:
                continue
            if len(self._members[self._class[a]]) > len(self._members[self._class[b]]):
                a, b = b, a
            path = self._path(a)
            self._link.update({self._link[w][0]: (w, self._link[w][1]) for w in path[:-1]})
            self._link[a] = (b, reason)
            old, new = self._class[a], self._class[b]
            self._class.update(dict.fromkeys(self._members[old], new))
            self._members[new] += self._members.pop(old)
            readers = self._readers.pop(old, [])
            self._readers[new] += readers
            pending += [(wire, self._twin(wire), None) for wire in readers]
