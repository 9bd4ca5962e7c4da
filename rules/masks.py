"""Reading a finite fill, such as `finfo.min`, as the −∞ that it stands for."""

from __future__ import annotations

import math
from collections.abc import Collection
from fractions import Fraction
from typing import Literal

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import reapply
from hypergraph.dtypes import LOWEST, is_float
from hypergraph.graph import Hypergraph
from hypergraph.passes.transform import moved
from hypergraph.signs import FINITE
from hypergraph.wire import Array, Wire, walk
from rules.normal.normaliser import Normaliser
from rules.normal.terms import TooHard, data_of
from rules.signs import SignAnalysis

NO_EMPTY_ROW = "no row is fully masked"
_NORMALISES = {"softmax", "log_softmax", "logsumexp", "attention"}


def read_masks(
    graph: Hypergraph, exactly: bool = False, empty_rows: bool = False, fills: Collection[Fraction] = ()
) -> tuple[Hypergraph, list[str]]:
    """Read `finfo.min` and other `fills` as −∞, if they only serve as masks and no row is known to be fully masked.

    With `empty_rows`, a fully masked row keeps its fill. With `exactly`, they are read so only if no result can
    change: no row can be fully masked, and the value ends in exponentials.
    """
    constants = {w for w in graph.wires if _is_lowest(w) or (w.dtype in LOWEST and b.value_of(w.array) in fills)}
    if not constants or (flow := _flow(graph, constants)) is None:
        return graph, []
    masked, rows = flow
    ranked = any(w.op.ranks and w.inputs[0] in masked for w in graph.wires)
    escapes = ranked or any(x.wire in masked for x in graph.results)
    if exactly and (escapes or any(w.dtype == "float16" for w in masked)):
        return graph, []
    notes = [_in_words(w) for w in graph.wires if w in constants]
    if empty_rows:
        kept = _with_empty_rows(graph, constants, masked, rows)
        return (graph, []) if kept is None else (kept, notes)
    images: dict[Wire, Array] = {}

    def change(wire: Wire, operands: list[Array]) -> Array | None:
        if wire in rows:
            images[wire] = operands[-1]
        return b.constant(-math.inf, wire.dtype) if wire in constants else None

    result, analysis = graph.rebuild(change), SignAnalysis()
    emptiness = {_can_be_empty(_peak(wire, images[wire]), analysis) for wire in rows} - {None}
    if "by position" in emptiness or (exactly and emptiness):
        return graph, []
    return result, [*notes, NO_EMPTY_ROW] if emptiness else notes


def _is_lowest(wire: Wire) -> bool:
    op = wire.op
    if not isinstance(op, ops.Constant) or op.value not in LOWEST.values():
        return False
    return wire.dtype == "float16" or op.value != LOWEST["float16"]


def _in_words(fill: Wire) -> str:
    if _is_lowest(fill):
        return "a mask value of finfo.min is read as −∞"
    return f"a mask value of {float(b.value_of(fill.array) or 0):g} is read as −∞: the scores stay far above it"


def _flow(graph: Hypergraph, constants: set[Wire]) -> tuple[set[Wire], set[Wire]] | None:
    """The wires that may hold a fill, and those that normalise rows of them. None if a fill is used as a number."""
    masked, rows = set(constants), set()
    for wire in graph.wires:
        op = wire.op
        if masked.isdisjoint(wire.inputs) or op.ranks or op == ops.Map("exp"):
            continue
        normalises = isinstance(op, ops.Defined) and op.name in _NORMALISES
        moves = (op.selects and op.extreme >= 0) or op in (ops.Map("add"), ops.Scatter(add=True))
        passes = moves or _keeps_mask(wire, masked)
        if not normalises and not passes:
            return None
        is_causal = isinstance(op, ops.Defined) and dict(op.params).get("causal")
        if op.label == "attention" and (is_causal or not masked.isdisjoint(wire.inputs[:3])):
            return None
        if normalises or isinstance(op, ops.Reduce):
            rows.add(wire)
        if passes or op.label == "log_softmax":
            masked.add(wire)
    return masked, rows


def _peak(wire: Wire, scores: Array, keep: bool = False) -> Array:
    """The maximum of each row of the scores that a wire normalises."""
    targets = 1 if isinstance(wire.op, ops.Defined) else len(wire.targets)
    return b.reduce("max", scores, range(scores.rank - targets, scores.rank), keep)


def _with_empty_rows(graph: Hypergraph, constants: set[Wire], masked: set[Wire], rows: set[Wire]) -> Hypergraph | None:
    """The graph with −∞ for its fills, except in the rows that hold nothing else."""
    # A softmax that is written out reads its scores twice, so those are mended where they are made.
    written_out = {w.inputs[0]: w for w in rows if not isinstance(w.op, ops.Defined)}
    if not all(w.operands[0].is_whole for w in written_out.values()):
        return None
    signs = SignAnalysis()
    literal: dict[Wire, Array] = {}
    """Each masked wire with the fills as they were written."""
    bare: dict[Wire, Array] = {}
    """The same with −∞, and with zero for the scores, so that it shows which entries are masked."""

    def mended(row: Wire, scores: Array) -> Array:
        x = row.operands[-1]
        empty = b.pointwise("eq", _peak(row, moved(x, bare), keep=True), -math.inf)
        return b.where(empty, moved(x, literal), scores)

    def without_scores(wire: Wire, x: Array, new: Array) -> Array:
        if x.wire in masked:
            return moved(x, bare)
        is_score = is_float(x.dtype) and not isinstance(wire.op, ops.Contract) and signs.read(new) <= FINITE
        return b.constant(0, x.dtype, x.shape) if is_score else new

    def change(wire: Wire, operands: list[Array]) -> Array | None:
        image = None
        if wire in constants:
            image = bare[wire] = b.constant(-math.inf, wire.dtype)
            literal[wire] = wire.array
        elif wire in masked:
            pairs = list(zip(wire.operands, operands, strict=True))
            literal[wire] = reapply(wire, [moved(x, literal) if x.wire in masked else new for x, new in pairs])
            bare[wire] = reapply(wire, [without_scores(wire, x, new) for x, new in pairs])
        if wire in rows and isinstance(wire.op, ops.Defined):
            image = reapply(wire, [*operands[:-1], mended(wire, operands[-1])])
        return mended(written_out[wire], image or reapply(wire, operands)) if wire in written_out else image

    return graph.rebuild(change)


def _keeps_mask(wire: Wire, masked: set[Wire]) -> bool:
    """Whether an edge leaves `finfo.min` enormous or makes it zero: a wide cast, or a multiple by an integer."""
    if isinstance(wire.op, ops.Cast):
        return wire.dtype in LOWEST
    if not isinstance(wire.op, ops.Contract) or not wire.is_pointwise:
        return False
    others = [x for x in wire.operands if x.wire not in masked]
    if len(others) != len(wire.operands) - 1:
        return False
    if isinstance(value := b.value_of(others[0]), Fraction) and len(others) == 1:
        return value >= 1 or (value == -1 and _is_peak(next(w for w in wire.inputs if w in masked)))
    cone = walk((x.wire for x in others), lambda w: not is_float(w.dtype))
    return all(
        not is_float(w.dtype)
        or isinstance(w.op, ops.Cast | ops.Contract)
        or w.op == ops.Map("add")
        or (isinstance(w.op, ops.Constant) and isinstance(w.op.value, Fraction) and w.op.value.denominator == 1)
        for w in cone
    )


def _is_peak(wire: Wire) -> bool:
    while wire.op == ops.Map("detach") or isinstance(wire.op, ops.Cast):
        wire = wire.inputs[0]
    return isinstance(wire.op, ops.Reduce)


def _can_be_empty(peak: Array, analysis: SignAnalysis) -> Literal["by data", "by position"] | None:
    cone = walk([peak.wire], lambda w: is_float(w.dtype) and analysis.of(w) <= FINITE and _has_data(w))
    cuts = frozenset(w for w in cone if is_float(w.dtype) and analysis.of(w) <= FINITE and _has_data(w))
    normaliser = Normaliser(cuts, lambda w: w, analysis)
    try:
        ((point, _),) = normaliser.points(peak.shape)
        value = normaliser.read(peak, point, False)
    except TooHard:
        return "by data"
    guards = [t.guard for t, c in value.terms if c < 0 and any(f.name == "inf" for f, _ in t.powers)]
    return None if not guards else "by data" if all(data_of(guard) for guard in guards) else "by position"


def _has_data(wire: Wire) -> bool:
    """Whether a wire is more than a mask: it sums something, or is a leaf or a defined operator."""
    return isinstance(wire.op, ops.Input | ops.Weight | ops.Defined) or any(
        x.rank > wire.batch_rank for x in wire.operands
    )
