"""Nodes in columns, in an order that makes few lines cross."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

from hypergraph.drawing.nodes import Bundle, Node, through


class Link(NamedTuple):
    """A bundle from a result of one node to an operand of a node in the next column."""

    source: Node
    result: int
    target: Node
    operand: int


def columns_of(nodes: Sequence[Node]) -> list[list[Node]]:
    """Each node as early as its operands allow, except that one with none waits for its first reader."""
    maker = {bundle: node for node in nodes for bundle in node.outs}
    start = int(any(node.end == "first" for node in nodes))
    column: dict[Node, int] = {}
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        sources = [maker[port.bundle] for port in node.ins if node.end != "first"]
        column[node] = 0 if node.end == "first" else max([start, *(column[source] + 1 for source in sources)])
        for source in sources:
            readers[source].append(node)
    last = max((column[node] + (node.end != "last") for node in nodes), default=0)
    anchored: set[Node] = set()
    for node in nodes:
        if node.end == "first" or (node.kind != "carry" and any(maker[port.bundle] in anchored for port in node.ins)):
            anchored.add(node)
    for node in reversed(nodes):
        if node.end == "last":
            column[node] = last
        elif node not in anchored and readers[node] and not (node.kind == "carry" and node.ins):
            column[node] = min(column[reader] for reader in readers[node]) - 1
    found: dict[int, list[Node]] = {}
    for node in nodes:
        found.setdefault(column[node], []).append(node)
    return [found[k] for k in sorted(found)]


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


def untangle(columns: list[list[Node]], links: list[list[Link]]) -> None:
    """Reorder each column, and the operands that commute: sweeps by mean position, then swaps of neighbours."""
    order = _Order(columns, links)
    chance = random.Random(0)
    best, least = [list(column) for column in columns], order.crossings()
    for attempt in range(min(24, 1 + 60_000 // (1 + sum(len(group) ** 2 * len(group) for group in links)))):
        if not least:
            break
        for column in columns if attempt else ():
            chance.shuffle(column)
            order.number(column)
        for sweep in range(4):
            order.sweep(forward=(sweep + attempt) % 2 == 0)
            if (count := order.crossings()) < least:
                best, least = [list(column) for column in columns], count
    columns[:] = best
    for column in columns:
        order.number(column)
    for group in links:
        by_source = sorted(group, key=order.start)
        for node in dict.fromkeys(link.target for link in group if link.target.commutes):
            own = [link for link in by_source if link.target is node]
            node.ins = [node.ins[link.operand] for link in own]
            group[:] = [link for link in group if link.target is not node]
            group += [link._replace(operand=k) for k, link in enumerate(own)]


class _Order:
    def __init__(self, columns: list[list[Node]], links: list[list[Link]]) -> None:
        self.columns, self.links = columns, [*links, []]
        self.at = {node: k for column in columns for k, node in enumerate(column)}

    def number(self, column: Sequence[Node]) -> None:
        self.at.update((node, k) for k, node in enumerate(column))

    def start(self, link: Link) -> float:
        return self.at[link.source] + link.result / len(link.source.outs)

    def end(self, link: Link) -> float:
        return self.at[link.target] + (0 if link.target.commutes else link.operand / len(link.target.ins))

    def crossings(self) -> int:
        ends = ([(self.start(link), self.end(link)) for link in group] for group in self.links)
        return sum((a - c) * (b - d) < 0 for group in ends for (a, b), (c, d) in itertools.combinations(group, 2))

    def sweep(self, forward: bool) -> None:
        for k in range(len(self.columns))[:: 1 if forward else -1]:
            column = self.columns[k]
            before: dict[Node, list[float]] = {node: [] for node in column}
            after: dict[Node, list[float]] = {node: [] for node in column}
            for link in self.links[k]:
                before[link.target].append(self.start(link))
            for link in self.links[k + 1]:
                after[link.source].append(self.end(link))
            near = before if forward else after
            pulled = iter(sorted((n for n in column if near[n]), key=lambda n: sum(near[n]) / len(near[n])))
            column[:] = [next(pulled) if near[node] else node for node in column]
            # A node that nothing pulls on this side finds its place by the other.
            for _ in range(min(len(column), 8)):
                for n, (upper, lower) in enumerate(zip(column, column[1:], strict=False)):
                    upper = column[n]
                    sides = (near,) if near[upper] and near[lower] else (before, after)
                    if sum((a > b) - (a < b) for side in sides for a in side[upper] for b in side[lower]) > 0:
                        column[n : n + 2] = lower, upper
            self.number(column)
