"""Folding a graph's edges into modules, and modules that repeat into one."""

from __future__ import annotations

import dataclasses
import heapq
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from hypergraph import ops
from hypergraph.drawing.subject import Subject
from hypergraph.drawing.svg import clean
from hypergraph.wire import Array, Wire

_LONGEST_PERIOD = 8
_MOST_PARTS = 600


@dataclass(eq=False)
class Call:
    """The edges of one call of a module, with the wires that go in and come out."""

    path: str
    edges: list[Wire]
    inputs: list[Wire]
    outputs: list[Wire]
    kind: Hashable = field(repr=False)
    """Equal for calls that do the same with their own inputs and weights."""

    @property
    def is_large(self) -> bool:
        """Otherwise it is drawn in place, as a linear layer with its bias is, or a dropout."""
        operators = [edge.op for edge in self.edges if edge.operands]
        return len(operators) > 2 or any(isinstance(op, ops.Scan) for op in operators)


@dataclass(eq=False)
class Box:
    """Calls in a row, which repeat with some period."""

    calls: list[Call]
    period: int = 1

    @property
    def edges(self) -> list[Wire]:
        return [edge for call in self.calls for edge in call.edges]

    def name(self, within: str = "") -> str:
        first, last = self.calls[0].path, self.calls[-1].path
        return relative(first, within) + ("" if first == last else f"–{last.rpartition('.')[2]}")


def relative(path: str, within: str) -> str:
    return path.removeprefix(f"{within}.") if within else path


def shortened(path: str, most: int = 28) -> str:
    """A long path loses its first parts."""
    while len(path) > most and "." in path[:-1]:
        path = "…" + path.partition(".")[2]
    return clean(path, most + 4)


def is_under(path: str, module: str) -> bool:
    return not module or path == module or path.startswith(f"{module}.")


class Folder:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.edges = subject.edges(subject.roots)
        self.readers: dict[Wire, list[Wire | None]] = {wire: [None] for wire in subject.ends}
        for edge in self.edges:
            for wire in subject.reads(edge):
                self.readers.setdefault(wire, []).append(edge)

    def call(self, path: str, edges: Sequence[Wire]) -> Call:
        subject, own = self.subject, set(edges)
        results = [edge.sibling(port) for edge in edges for port in range(edge.ports)]
        outputs = [w for w in results if not own.issuperset(self.readers.get(w, ()))]
        inputs = list(dict.fromkeys(w for edge in edges for w in subject.reads(edge) if subject.edge(w) not in own))
        numbers = {wire: k for k, wire in enumerate(inputs)}

        def named(wire: Wire) -> Hashable:
            if isinstance(wire.op, ops.Weight | ops.Table):
                return relative(wire.op.name if isinstance(wire.op, ops.Weight) else wire.op.digest, path), wire.type
            return numbers.get(subject.edge(wire) if wire not in numbers else wire, wire), wire.port, wire.type

        def reading(x: Array) -> Hashable:
            """Layers are alike though each takes its own slice of an input."""
            return tuple(None if isinstance(k, int) and x.wire in subject.given else k for k in x.index)

        kind: list[Hashable] = []
        for wire in subject.within(edges):
            op = dataclasses.replace(wire.op, serial=0) if isinstance(wire.op, ops.Draw | ops.Opaque) else wire.op
            operands = tuple((named(x.wire), reading(x), x.shape) for x in wire.operands)
            kind.append((op, wire.batch_rank, subject.holds_mark([wire]), operands))
            numbers[wire] = len(numbers)
        return Call(path, list(edges), inputs, outputs, tuple(kind))

    def parts(self, path: str, edges: Sequence[Wire], flat: bool, eager: bool) -> list[Wire | Box]:
        """What the diagram of a module shows, in the order of the flow.

        A module that only wraps others is opened in place. With `eager`, so is any that has no other beside it.
        """
        parts: list[Wire | Box] = list(edges) if flat else self._folded(path, edges)
        boxes = [part for part in parts if isinstance(part, Box)]
        if len(boxes) == 1 and len(boxes[0].calls) == 1:
            inner = self.parts(boxes[0].calls[0].path, boxes[0].edges, flat, eager)
            if eager or len(parts) == 1 or any(isinstance(part, Box) for part in inner):
                at = parts.index(boxes[0])
                parts[at : at + 1] = inner
        if len(parts) > _MOST_PARTS:
            rest = [e for part in parts[_MOST_PARTS:] for e in (part.edges if isinstance(part, Box) else [part])]
            parts[_MOST_PARTS:] = [Box([self.call("", rest)])]
        return parts

    def _folded(self, path: str, edges: Sequence[Wire]) -> list[Wire | Box]:
        runs = self._runs(path, edges)
        calls = [self.call(child, run) if child else run[0] for child, run in runs]
        parts: list[Wire | Box] = []
        at = 0
        while at < len(calls):
            first = calls[at]
            length, period = max((_repeats(calls, at, p), -p) for p in range(1, _LONGEST_PERIOD + 1))
            if length:
                parts.append(Box([c for c in calls[at : at + length] if isinstance(c, Call)], -period))
            elif isinstance(first, Call):
                parts += [Box([first])] if first.is_large else first.edges
            else:
                parts.append(first)
            at += length or 1
        return parts

    def _runs(self, path: str, edges: Sequence[Wire]) -> Iterator[tuple[str, list[Wire]]]:
        """The edges in an order of flow that stays in one submodule for as long as it can."""
        subject, order = self.subject, {edge: k for k, edge in enumerate(edges)}
        child = {edge: _child(subject.modules.get(edge) or self._module_of(edge), path) for edge in edges}
        needs = {edge: {w for w in map(subject.edge, subject.reads(edge)) if w in order} for edge in edges}
        feeds: dict[Wire, list[Wire]] = {edge: [] for edge in edges}
        waits: Counter[str] = Counter()
        for edge in edges:
            for wire in needs[edge]:
                feeds[wire].append(edge)
                waits[child[edge]] += child[wire] != child[edge]
        ready: dict[str, list[int]] = {}
        for edge in edges:
            if not needs[edge]:
                ready.setdefault(child[edge], []).append(order[edge])
        while ready:
            # A submodule that still waits for another would be cut in two, so it goes last.
            name = min(ready, key=lambda name: (bool(name and waits[name]), ready[name][0]))
            run: list[Wire] = []
            while ready[name] and (name or not run):
                run.append(edges[heapq.heappop(ready[name])])
                for reader in feeds[run[-1]]:
                    needs[reader].remove(run[-1])
                    waits[child[reader]] -= child[reader] != name
                    if not needs[reader]:
                        heapq.heappush(ready.setdefault(child[reader], []), order[reader])
            if not ready[name]:
                del ready[name]
            yield name, run

    def _module_of(self, edge: Wire) -> str:
        found = (self.subject.modules.get(edge.sibling(port)) for port in range(1, edge.ports))
        return next(filter(None, found), "")

    def under(self, module: str) -> list[Wire]:
        return [e for e in self.edges if is_under(self.subject.modules.get(e) or self._module_of(e), module)]


def _child(module: str, path: str) -> str:
    """The submodule of `path` that holds `module`. A number goes with the list before it, as in `layers.3`."""
    if module == path or not is_under(module, path):
        return ""
    name, *rest = relative(module, path).split(".")
    name += f".{rest[0]}" if rest and rest[0].isdecimal() and not name.isdecimal() else ""
    return f"{path}.{name}" if path else name


def _repeats(calls: Sequence[Call | Wire], start: int, period: int) -> int:
    """How many calls from `start` on are whole periods of a chain of like modules. Zero unless that is worth a box."""
    chain: list[Call] = []
    for k in range(start, len(calls)):
        call = calls[k]
        if not isinstance(call, Call) or (chain and not _follows(chain[-1], call)):
            break
        if len(chain) >= period and call.kind != chain[-period].kind:
            break
        chain.append(call)
    count = len(chain) // period
    large = any(call.is_large for call in chain)
    return count * period if count >= (2 if large else 4) else 0


def _follows(before: Call, after: Call) -> bool:
    stems: Collection[str] = {re.sub(r"\d+$", "", call.path) for call in (before, after)}
    return len(stems) == 1 and not set(before.outputs).isdisjoint(after.inputs)
