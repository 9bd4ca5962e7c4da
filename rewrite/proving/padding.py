"""Which reading of finite mask fills a pair of graphs needs, where one side pads or packs its rows."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import LOWEST
from hypergraph.graph import Hypergraph
from hypergraph.index import interval, product
from rewrite.proving.points import Run, spelled_out
from rules.masks import read_masks

_HIGHEST_FILL = -(10**4)


def has_padded_rows(graphs: Sequence[Hypergraph], fills: Sequence[Fraction] = ()) -> bool:
    """Whether positions alone mask a whole row, so that the fills can be read as −∞ only in the other rows."""
    return any(not read_masks(g, fills=fills)[1] and read_masks(g, empty_rows=True, fills=fills)[1] for g in graphs)


def padding_fills(graphs: Sequence[Hypergraph]) -> tuple[Fraction, ...]:
    """Numbers such as −1e9, in a side that normalises longer rows than the other. Elsewhere they are only numbers."""
    left, right = map(_longest_row, graphs)
    if not left or not right or left == right:
        return ()
    padded = graphs[0] if left > right else graphs[1]
    numbers = {b.value_of(x) for w in padded.wires if w.dtype in LOWEST and not w.op.extreme for x in w.operands}
    low = sorted(x for x in numbers if isinstance(x, Fraction) and LOWEST["bfloat16"] < x <= _HIGHEST_FILL)
    return tuple(x for x in low if read_masks(padded, empty_rows=True, fills=[x])[1])


def _longest_row(graph: Hypergraph) -> float:
    peaks = (w for w in spelled_out(graph.wires) if w.op == ops.Reduce("max") and w.dtype in LOWEST)
    return max((interval(product(w.targets))[0] for w in peaks), default=0)


def meets_empty_row(run: Run) -> bool:
    """Whether a run has taken the maximum of nothing but −∞."""
    return any(w.op == ops.Reduce("max") and np.isneginf(x).any() for w, x in run.values.items())
