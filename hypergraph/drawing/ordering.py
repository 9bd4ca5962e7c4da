"""Nodes in columns, in an order that makes few lines cross."""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hypergraph.drawing.nodes import Bundle, Node, through
from hypergraph.drawing.spacing import Constraint, positions

_EFFORT = 12_000


class Link(NamedTuple):
    """A bundle from a result of one node to an operand of a node in the next column."""

    source: Node
    result: int
    target: Node
    operand: int


def columns_of(nodes: Sequence[Node]) -> list[list[Node]]:
    """The fewest columns, in which the bundles are shortest in all, and otherwise each node is early."""
    maker = {bundle: node for node in nodes for bundle in node.outs}
    constraints = [Constraint("first", "last", 0, 10**8)]
    for node in nodes:
        first, last = node.end == "first", node.end == "last"
        constraints += [Constraint(node, "first", 0 if first else -1), Constraint("last", node, 0 if last else -1)]
        constraints.append(Constraint("first", node, 0, math.inf if first else 1))
        if last:
            constraints.append(Constraint(node, "last", 0))
        else:
            constraints += [Constraint(node, bundle, 0, 1000) for bundle in node.outs]
        constraints += [Constraint(bundle, node, 0) for bundle in node.outs]
        for port in () if first else node.ins:
            constraints += [Constraint(node, maker[port.bundle], -1), Constraint(port.bundle, node, 0)]
    column = positions(constraints) if nodes else {}
    found: dict[int, list[Node]] = {}
    for node in nodes:
        found.setdefault(column[node], []).append(node)
    return [found[k] for k in sorted(found)]


def crossings(lines: Sequence[tuple[float, float]]) -> int:
    """How many pairs cross, of lines that are given by the heights of their two ends."""
    return sum((a - c) * (b - d) < 0 for (a, b), (c, d) in itertools.combinations(lines, 2))


def linked(columns: list[list[Node]]) -> list[list[Link]]:
    """The links that enter each column. A bundle that skips a column gets a node there, one for all its readers."""
    needed = {port.bundle: k for k, column in enumerate(columns) for node in column for port in node.ins}
    ends: dict[Bundle, tuple[Node, int]] = {}
    links = []
    for k, column in enumerate(columns):
        column += [Node("plain", ins=[through(b)], outs=[b], passing=True) for b in ends if needed.get(b, 0) > k]
        takers = (node for node in column if node.end != "first")
        links.append([Link(*ends[port.bundle], node, n) for node in takers for n, port in enumerate(node.ins)])
        ends = {bundle: (node, n) for node in column for n, bundle in enumerate(node.outs)}
    return links


def arrangements(nodes: Sequence[Node]) -> Iterator[tuple[list[list[Node]], list[list[Link]]]]:
    """A few orders of the columns, all with the fewest crossings that some tries from random orders found."""
    columns = columns_of(nodes)
    order = _Order(columns, linked(columns))
    found = {tuple(map(tuple, columns)): order.crossings()}
    for attempt in range(min(30, 1 + _EFFORT // (1 + sum(len(group) ** 2 for group in order.links)))):
        if not min(found.values()):
            break
        for column in columns if attempt else ():
            order.chance.shuffle(column)
            order.number(column)
        for sweep in range(12):
            order.sweep(forward=(sweep + attempt) % 2 == 0, exact=sweep % 4 > 0)
            found[tuple(map(tuple, columns))] = order.crossings()
    least = min(found.values())
    for best in [each for each, count in found.items() if count <= least + 0.25][: max(1, 200 // (len(nodes) + 5))]:
        for nodes_there in best:
            order.number(nodes_there)
        yield (
            [list(column) for column in best],
            [_commuted(sorted(group, key=order.start)) for group in order.links[:-1]],
        )


def _commuted(links: Sequence[Link]) -> list[Link]:
    """From links in the order of their sources: operands that commute take that order."""
    turns: Counter[Node] = Counter()
    found = []
    for link in links:
        found.append(link._replace(operand=turns[link.target]) if link.target.commutes else link)
        turns[link.target] += 1
    return found


class _Order:
    def __init__(self, columns: list[list[Node]], links: list[list[Link]]) -> None:
        self.columns, self.links = columns, [*links, []]
        self.chance = random.Random(0)
        self.at = {node: k for column in columns for k, node in enumerate(column)}
        self.rank = {node: k for node, k in self.at.items() if node.end}
        ends = ([node for node in column if node.end] for column in columns)
        self.neighbours = [pair for nodes in ends for pair in itertools.pairwise(nodes)]

    def number(self, column: Sequence[Node]) -> None:
        self.at.update((node, k) for k, node in enumerate(column))

    def start(self, link: Link) -> float:
        return self.at[link.source] + link.result / len(link.source.outs)

    def end(self, link: Link) -> float:
        return self.at[link.target] + (0 if link.target.commutes else link.operand / len(link.target.ins))

    def crossings(self) -> float:
        """Inputs and outputs that are out of their order count for a little too."""
        count = sum(crossings([(self.start(link), self.end(link)) for link in group]) for group in self.links)
        return count + 0.1 * sum(self.at[a] > self.at[b] for a, b in self.neighbours)

    def sweep(self, forward: bool, exact: bool) -> None:
        """Sort each column by the mean position of its neighbours on one side, or, if `exact`, only swap nodes."""
        for k in range(len(self.columns))[:: 1 if forward else -1]:
            column = self.columns[k]
            before: dict[Node, list[float]] = {node: [] for node in column}
            after: dict[Node, list[float]] = {node: [] for node in column}
            for link in self.links[k]:
                before[link.target].append(self.start(link))
            for link in self.links[k + 1]:
                after[link.source].append(self.end(link))
            near = before if forward else after
            if not exact:
                means = {node: sum(found) / len(found) for node, found in near.items() if found}
                pulled = iter(sorted(means, key=means.__getitem__))
                column[:] = [next(pulled) if node in means else node for node in column]
            rounds = min(len(column), 8) if exact else 0
            for _, n in itertools.product(range(rounds), range(len(column) - 1)):
                upper, lower = column[n : n + 2]
                gain = sum((a > b) - (a < b) for side in (before, after) for a in side[upper] for b in side[lower])
                misordered = self.rank.get(upper, 0) > self.rank.get(lower, math.inf)
                if gain > 0 or (gain == 0 and (misordered or (not upper.end and self.chance.random() < 0.3))):
                    column[n : n + 2] = lower, upper
            self.number(column)
