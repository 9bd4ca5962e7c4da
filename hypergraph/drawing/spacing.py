"""Whole-number positions that best meet some soft constraints on their differences."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Constraint(NamedTuple):
    """`position[to] - position[start] <= most`. Each unit beyond that costs `price`."""

    start: Hashable
    to: Hashable
    most: int
    price: float = math.inf


def positions(constraints: Sequence[Constraint]) -> dict[Hashable, int]:
    """The cheapest positions. That linear program is the dual of a flow, whose distances solve it."""
    import networkx as nx  # It takes a fifth of a second, which most commands need not spend.

    number: dict[Hashable, int] = {}
    arcs = [(number.setdefault(a, len(number)), number.setdefault(b, len(number)), d, c) for a, b, d, c in constraints]
    network: nx.MultiDiGraph[int] = nx.MultiDiGraph()
    for key, (u, v, most, price) in enumerate(arcs):
        network.add_edge(u, v, key, weight=most, capacity=price)
    flow = nx.network_simplex(network)[1] if arcs else {}
    residual = [(u, v, most) for key, (u, v, most, price) in enumerate(arcs) if flow[u][v][key] < price]
    residual += [(v, u, -most) for key, (u, v, most, _) in enumerate(arcs) if flow[u][v][key] > 0]
    at, moved = [0] * len(number), True
    while moved:
        moved = False
        for u, v, most in residual:
            if at[u] + most < at[v]:
                at[v], moved = at[u] + most, True
        residual.reverse()
    return dict(zip(number, at, strict=True))
