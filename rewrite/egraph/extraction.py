"""Choosing one node in each class, so that shared work counts once and nothing is cyclic.

An exact choice is NP-hard. This starts from the original and from estimates that share each class's cost
among its readers ("area flow"), and then switches single nodes for as long as the exact total falls.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from hypergraph import ops
from hypergraph.index import Ix, product
from hypergraph.wire import Wire, children, replace


class Node(NamedTuple):
    age: int
    wire: Wire
    owner: int
    reads: tuple[int, ...]
    cost: float
    inputs: tuple[Wire, ...]


Choice: TypeAlias = dict[int, Node]


class Extractor:
    """`terms` come oldest first. `price` is the cost of a wire's own edge, and `value` evaluates a size.

    Each of `shortcuts` is a wire, the wires further up that one call computes it from, and the price of that call.
    """

    def __init__(
        self,
        terms: Sequence[Wire],
        classes: Mapping[Wire, int],
        price: Callable[[Wire], float],
        value: Callable[[Ix], int],
        shortcuts: Sequence[tuple[Wire, tuple[Wire, ...], float]] = (),
    ) -> None:
        self._classes, self._value = classes, value
        self._nodes: dict[int, list[Node]] = defaultdict(list)
        self._readers: dict[int, list[Node]] = defaultdict(list)
        edges = [(wire, children(wire), price(wire)) for wire in terms]
        known = [(wire, inputs, cost) for wire, inputs, cost in shortcuts if all(w in classes for w in (wire, *inputs))]
        for age, (wire, inputs, cost) in enumerate([*edges, *known]):
            node = Node(age, wire, classes[wire], tuple(dict.fromkeys(classes[w] for w in inputs)), cost, inputs)
            if node.owner not in node.reads:
                self._nodes[node.owner].append(node)
                for read in node.reads:
                    self._readers[read].append(node)

    def best(self, roots: Sequence[Wire]) -> dict[Wire, Wire]:
        """The cheapest wire found for each root."""
        goals = [self._classes[w] for w in roots]
        starts = [{c: nodes[0] for c, nodes in self._nodes.items()}]
        for _ in range(2):
            starts.append(self._by_flow(_counts(starts[-1], goals)))
        starts.append(self._by_flow({}))
        choice = min((self._improve(start, goals, starts[1]) for start in starts), key=lambda c: _total(c, goals))
        built: dict[int, Wire] = {}
        for c in _order(choice, goals) or ():
            wire = choice[c].wire
            built[c] = replace([wire], {w: built[self._classes[w]] for w in choice[c].inputs})[wire]
        return {root: built[self._classes[root]] for root in roots}

    def _settle(self, priority: Callable[[Node, Mapping[int, float]], float]) -> Choice:
        """Give each class the first of its nodes whose reads are all settled, so that no choice is cyclic."""
        waiting = {node.age: len(node.reads) for nodes in self._nodes.values() for node in nodes}
        heap = sorted((priority(n, {}), n) for nodes in self._nodes.values() for n in nodes if not n.reads)
        choice: Choice = {}
        settled: dict[int, float] = {}
        while heap:
            value, node = heapq.heappop(heap)
            if node.owner not in choice:
                choice[node.owner], settled[node.owner] = node, value
                for reader in self._readers[node.owner]:
                    waiting[reader.age] -= 1
                    if not waiting[reader.age] and reader.owner not in choice:
                        heapq.heappush(heap, (priority(reader, settled), reader))
        return choice

    def _by_flow(self, readers: Mapping[int, int]) -> Choice:
        flow: dict[int, float] = defaultdict(lambda: math.inf)

        def value(node: Node) -> float:
            if node.wire.op == ops.Map("copy"):
                # Sharing here too would let a cycle of copies wear a cost down to nothing.
                part, whole = (self._value(product(w.shape)) for w in (node.wire, *node.wire.inputs))
                return node.cost + flow[node.reads[0]] * min(1, (part + 1) / (whole + 1))
            return node.cost + sum(flow[c] / max(1, readers.get(c, 1)) for c in node.reads)

        nodes = sorted(node for group in self._nodes.values() for node in group)
        for _ in range(40):
            changed = False
            for node in nodes:
                if (new := value(node)) < flow[node.owner] * (1 - 1e-6):
                    flow[node.owner], changed = new, True
            if not changed:
                break
        return self._settle(lambda node, _: max(0.0, value(node) - flow[node.owner]))

    def _improve(self, start: Choice, goals: Sequence[int], estimate: Choice) -> Choice:
        choice = dict(start)
        for _ in range(12):
            counts, before = _counts(choice, goals), _total(choice, goals)
            for spare in (self._at_the_margin(counts), estimate):
                for c in reversed(_order(choice, goals) or ()):
                    for node in self._nodes[c]:
                        if counts[c] and node is not choice[c] and (moves := _switch(choice, counts, node, spare)):
                            trial = choice | moves
                            if _order(trial, goals) is not None:
                                choice, counts = trial, _counts(trial, goals)
            if _total(choice, goals) >= before:
                break
        return choice

    def _at_the_margin(self, live: Mapping[int, int]) -> Choice:
        """The cheapest nodes, if what is computed already comes free."""
        return self._settle(lambda n, cost: 0.0 if n.owner in live else n.cost + sum(cost[c] for c in n.reads))


def _switch(choice: Choice, counts: Counter[int], node: Node, spare: Choice) -> Choice:
    """The changes that put `node` in use, if they lower the total."""
    old = choice[node.owner]
    moves, gain = {node.owner: node}, old.cost - node.cost
    change: Counter[int] = Counter()
    pending = list(node.reads)
    while pending:
        c = pending.pop()
        change[c] += 1
        if counts[c] + change[c] == 1:
            moves[c] = spare[c]
            gain -= spare[c].cost
            pending += spare[c].reads
    pending = list(old.reads)
    while pending:
        c = pending.pop()
        change[c] -= 1
        if counts[c] + change[c] == 0:
            gain += choice[c].cost
            pending += choice[c].reads
    return moves if gain > 1e-12 else {}


def _order(choice: Choice, goals: Sequence[int]) -> list[int] | None:
    """The classes that the goals need, reads first, or None if there is a cycle."""
    done: dict[int, bool] = {}
    order, stack = [], [(c, False) for c in goals]
    while stack:
        c, ready = stack.pop()
        if ready:
            done[c] = True
            order.append(c)
        elif c not in done:
            done[c] = False
            stack += [(c, True), *((read, False) for read in choice[c].reads)]
        elif not done[c]:
            return None
    return order


def _counts(choice: Choice, goals: Sequence[int]) -> Counter[int]:
    return Counter([*goals, *(read for c in _order(choice, goals) or () for read in choice[c].reads)])


def _total(choice: Choice, goals: Sequence[int]) -> float:
    return sum(choice[c].cost for c in _order(choice, goals) or ())
