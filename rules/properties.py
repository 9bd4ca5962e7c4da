"""What a law's side condition can ask of a value, and the tags by which a pattern names an edge.

The e-graph keeps the properties on its classes, so that what is known of one term holds for all that equal it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.definitions import CONVOLUTIONS
from hypergraph.dtypes import is_float
from hypergraph.passes.axes import plain_axis
from hypergraph.passes.interpret import Interpreter
from hypergraph.signs import FINITE, POSITIVE
from hypergraph.wire import Array, Wire, children
from rules.signs import SignAnalysis


class Property(enum.IntFlag):
    # Of a value, from what it is made of.
    FINITE = enum.auto()
    POSITIVE = enum.auto()
    RANDOM = enum.auto()
    """A draw. What is computed from a draw is a deterministic function of it."""
    FIXED = enum.auto()
    """It depends on weights alone."""
    NOISY = enum.auto()
    """It comes from a sum of products, whose last bits torch itself does not fix."""
    CANCELLING = enum.auto()
    """A difference that may be far smaller than its terms, so that regrouping it would lose digits."""
    # Of a value, from how it is used. The e-graph hands these down through pointwise edges.
    SENSITIVE = enum.auto()
    """It feeds a `floor` or a comparison, so that its last bit may decide a result."""
    SINGULAR = enum.auto()
    """It feeds a division, a root or a logarithm, so that it matters whether it is exactly zero."""
    # Of the way in which an edge reads an operand.
    NARROWED = enum.auto()
    """Fewer batch positions are read than were computed."""
    INVARIANT = enum.auto()
    """It is free of the axes that the edge sums over."""
    PICKED = enum.auto()
    """Some entries are taken from rows less their own maximum or total, as a label's are from a softmax."""
    DELICATE = enum.auto()
    """It is `PICKED` by a `SINGULAR` edge. Computed apart from its row, a probability might round to above one."""


NONE = Property(0)
OF_USE = Property.SENSITIVE | Property.SINGULAR
OF_READING = Property.NARROWED | Property.INVARIANT | Property.PICKED | Property.DELICATE


class Properties(Interpreter[Property]):
    """The domain of the properties that a value has from what it is made of."""

    def __init__(self, signs: SignAnalysis, is_fixed: Callable[[Wire], bool]) -> None:
        super().__init__()
        self._signs, self._is_fixed = signs, is_fixed

    def edge(self, wire: Wire) -> Property:
        signs = self._signs.of(wire)
        multiplies = bool(wire.op.reduces and wire.targets and len(wire.operands) > 1)
        inherits = any(Property.NOISY in self.value(source) for source in children(wire))
        holds = {
            Property.FINITE: signs <= FINITE,
            Property.POSITIVE: signs <= POSITIVE,
            Property.RANDOM: wire.op.is_random,
            Property.FIXED: self._is_fixed(wire),
            Property.NOISY: multiplies or inherits or isinstance(wire.op, ops.Defined),
            Property.CANCELLING: wire.op == ops.Map("add") and self._cancels(wire),
        }
        return Property(sum(flag for flag, true in holds.items() if true))

    def _cancels(self, total: Wire) -> bool:
        """Taking a weight from what is noisy already, as a batch norm does, loses no digit that was there."""
        taken = [x for x in total.operands if subtracts(x)]
        if not taken or self._is_fixed(total):
            return False
        kept = [x for x in total.operands if x not in taken]
        return not all(self._is_fixed(x.wire) for x in taken) or any(Property.NOISY not in self.read(x) for x in kept)


def subtracts(x: Array) -> bool:
    """Whether an array is a negative multiple of something."""
    values = [value_of(y) for y in x.wire.operands] if x.wire.op == ops.Contract() else []
    return any(value is not None and float(value) < 0 for value in values)


def is_picked(x: Array, gathered: int = 0) -> bool:
    """Whether a read is `PICKED`. Its last `gathered` axes are those that a gather selects along."""
    wire, chosen = x.wire, range(x.rank - gathered, x.rank)
    shifts = [y for y in wire.operands if subtracts(y)] if wire.op == ops.Map("add") else []
    rows = {k for y in shifts for k, n in enumerate(wire.shape) if n != 1 and not y.uses(k)}
    return any(plain_axis(x, k) in (None, *chosen) for k in rows)


def tags_of(wire: Wire) -> list[str]:
    """From the most general to the most particular."""
    op = wire.op
    if op.is_random:
        return ["slides", "random"]
    if not wire.operands or not op.broadcasts:
        return [op.kind, op.label] if op.kind == "opaque" else [op.kind]
    tags = ["edge", "slides", "pointwise"] if wire.is_pointwise else ["edge", "slides"]
    if op == ops.Contract():
        return [*tags, op.kind, "sum" if wire.targets else "product"]
    if op.label in CONVOLUTIONS:
        tags.append("convolves")
    return list(dict.fromkeys([*tags, op.kind, op.label]))


def demands_of(wire: Wire) -> list[str]:
    """The tags by which an edge makes its float operands `SENSITIVE` or `SINGULAR`, or hands that down to them."""
    op = wire.op
    if not any(is_float(x.dtype) for x in wire.operands):
        return []
    function = op.function if isinstance(op, ops.Map) else None
    orders = wire.dtype == "bool" or op.label in ("topk", "sign", "atan2")
    is_plain_sum = op.reduces and len(wire.operands) == 1
    holds = {
        "rounds": op.jumps and not orders,
        "compares": op.jumps and orders,
        "has a pole": function is not None and function.partial and not function.is_positive,
        "hands down": wire.is_pointwise or is_plain_sum or op.selects is not None,
    }
    return [tag for tag, true in holds.items() if true]
