"""Where a graph leaves the reals: operations that may be undefined, and inputs that may be infinite."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from fractions import Fraction

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import unfold
from hypergraph.dtypes import is_float
from hypergraph.graph import Hypergraph
from hypergraph.ops.formula import OPERANDS
from hypergraph.signs import ANY, FINITE, POSITIVE, Signs
from hypergraph.wire import Array, Wire, walk
from rules.normal import algebra as al
from rules.normal import functions as fn
from rules.normal.normaliser import Normaliser
from rules.normal.terms import INF, MINUS_INF, Guard, Poly, TooHard
from rules.signs import SignAnalysis

_NOT_NEGATIVE = ANY - {-1, -2}


def is_comparison(wire: Wire) -> bool:
    return isinstance(wire.op, ops.Map) and wire.op.function.test and wire.op.jumps


def domain_of(wire: Wire) -> Signs:
    """The signs of its first operand at which an operation is certainly defined. The logarithm of zero is −∞."""
    if wire.op == ops.Map("pow") and is_float(wire.dtype):
        power = b.value_of(wire.operands[1])
        if not isinstance(power, Fraction):
            return _NOT_NEGATIVE - {0}
        domain = ANY if power.denominator == 1 else _NOT_NEGATIVE
        return domain - {0} if power < 0 else domain
    return wire.op.function.domain if isinstance(wire.op, ops.Map) else ANY


def may_be_undefined(wire: Wire, signs: SignAnalysis) -> bool:
    """Whether the signs of its operands allow an operation, or a part of its definition, to leave its domain."""
    return any(part.operands and not signs.read(part.operands[0]) <= domain_of(part) for part in _parts(wire))


def _definition(wire: Wire) -> Array | None:
    """What a wire stands for, if that is where its domain shows, as with a softmax or `log1p`."""
    op = wire.op
    if isinstance(op, ops.Map) and op.function.partial and op.function.domain == ANY and op.function.definition:
        return b.computed(op.function.definition, dict(zip(OPERANDS, wire.operands, strict=False)))
    return unfold(wire) if isinstance(op, ops.Defined) else None


def _inside(wire: Wire) -> list[Wire]:
    """The wires of a wire's definition, if it has one."""
    body = _definition(wire)
    return [w for w in walk([body.wire], wire.inputs.__contains__) if w not in wire.inputs] if body else []


def _parts(wire: Wire) -> list[Wire]:
    """The primitives of a definition, at any depth, or else the wire itself."""
    return [part for w in _inside(wire) for part in _parts(w)] or [wire]


def exposed(spelled: Collection[Wire], needed: Collection[Wire]) -> list[Wire]:
    """The wires at whose undefined points a lemma that spells out some wires may fail in floats.

    A comparison turns a NaN into an ordinary value, however long ago it arose. That of a `needed` wire shows anyway.
    """
    hiding = [source for wire in spelled if _hides_nan(wire) for source in wire.inputs]
    behind = walk(hiding, lambda w: w in needed or not is_float(w.dtype))
    inner = {part for wire in spelled for part in _inside(wire)}
    return [*(wire for wire in spelled if wire not in inner), *(wire for wire in behind if wire not in needed)]


def _hides_nan(wire: Wire) -> bool:
    reads_floats = any(is_float(x.dtype) for x in wire.operands)
    return reads_floats and (not is_float(wire.dtype) or wire.op == ops.Map("sign"))


def hazard_of(wire: Wire, signs: SignAnalysis) -> str | None:
    """How an operation may be undefined, in words, unless the normal forms of its operands rule that out."""
    return next(filter(None, (_hazard_of_part(part, signs) for part in reversed(_parts(wire)))), None)


def _hazard_of_part(wire: Wire, signs: SignAnalysis) -> str | None:
    if wire.op in (ops.Map("floordiv"), ops.Map("mod")):
        return "divides by zero" if 0 in signs.read(wire.operands[1]) else None
    is_unbounded = not all(signs.read(x) <= FINITE for x in wire.operands)
    happens: Callable[[Guard, list[Poly]], bool]
    if may_be_undefined(wire, signs):
        hazard, happens = _outside_domain(wire), lambda guard, xs: not _signs(xs[0], guard) <= domain_of(wire)
    elif is_unbounded and wire.op == ops.Map("add"):
        hazard, happens = "subtracts an infinity from itself", lambda _, xs: INF in xs and MINUS_INF in xs
    elif is_unbounded and isinstance(wire.op, ops.Contract):
        hazard, happens = "multiplies an infinity by zero", _zero_meets_infinity
    else:
        return None

    def is_plain(w: Wire) -> bool:
        """Whether spelling a wire out would say no more than its signs do. Masks are what may say more."""
        is_block = isinstance(w.op, ops.Defined) or _is_matrix_product(w)
        return is_float(w.dtype) and (signs.of(w) in (FINITE, POSITIVE) or (is_block and signs.of(w) <= FINITE))

    normaliser = Normaliser(frozenset(filter(is_plain, walk(wire.inputs, is_plain))), lambda w: w, signs)
    with contextlib.suppress(TooHard, RecursionError):
        for point, _ in normaliser.points(wire.operands[0].shape):
            if any(happens(*case) for case in al.cases([normaliser.read(x, point, False) for x in wire.operands])):
                return hazard
        return None
    return hazard


def _outside_domain(wire: Wire) -> str:
    domain = domain_of(wire)
    if -1 in domain:
        return "divides by zero"
    return "takes a root or a logarithm of a negative number" if 0 in domain else "gets zero or a negative number"


def _is_matrix_product(wire: Wire) -> bool:
    return isinstance(wire.op, ops.Contract) and len(wire.operands) > 1 and not wire.is_pointwise


def _signs(value: Poly, context: Guard) -> Signs:
    return fn.signs(value, context) if value.is_finite else frozenset([2 if value is INF else -2])


def _zero_meets_infinity(context: Guard, factors: list[Poly]) -> bool:
    return any(not p.is_finite for p in factors) and any(0 in _signs(p, context) for p in factors)


def with_nan_comparisons(graph: Hypergraph, needed: Collection[Wire]) -> Hypergraph:
    """The graph, with each comparison false where a root or a logarithm of a negative number feeds it."""
    signs = SignAnalysis()
    nans: dict[Wire, Array | None] = {}

    def ends(wire: Wire) -> bool:
        # Past a matrix product the condition would be as large as the model. A verdict names what lies there.
        passes = isinstance(wire.op, ops.Map | ops.Cast | ops.Contract | ops.Reduce) and not _is_matrix_product(wire)
        return wire in nans or wire in needed or not passes or not is_float(wire.dtype)

    def nan_in(x: Array) -> Array | None:
        for wire in walk([x.wire], ends):
            if ends(wire):
                nans.setdefault(wire, None)
            elif body := _definition(wire):
                nans[wire] = nan_in(body)
            else:
                nans[wire] = _nan_at(wire, [nan_of(y) for y in wire.operands], signs)
        return nan_of(x)

    def nan_of(x: Array) -> Array | None:
        whole = nans[x.wire]
        return None if whole is None else x.over(whole)

    def compared(wire: Wire, operands: list[Array]) -> Array | None:
        if not is_comparison(wire) or operands[0] == operands[1] or not (nan := _either(map(nan_in, operands))):
            return None
        return b.pointwise("and", b.pointwise(wire.op.label, *operands), b.pointwise("not", nan))

    return graph.rebuild(compared)


def _nan_at(wire: Wire, operands: list[Array | None], signs: SignAnalysis) -> Array | None:
    """Where a wire is NaN, given where its operands are. None is nowhere."""
    if wire.op == ops.Map("sign"):
        return None
    if wire.op == ops.Map("where"):
        branches = [nan or b.constant(0, "bool", wire.shape) for nan in operands[1:]]
        return b.where(wire.operands[0], *branches) if any(operands) else None
    x = wire.operands[0]
    has_fixed_domain = wire.op != ops.Map("pow") or b.value_of(wire.operands[1]) is not None
    if has_fixed_domain and -1 not in domain_of(wire) and not signs.read(x) <= _NOT_NEGATIVE:
        operands = [*operands, b.pointwise("lt", x, 0)]
    nan = _either(operands)
    return nan and b.reduce("max", nan, range(wire.batch_rank, x.rank))


def _either(conditions: Iterable[Array | None]) -> Array | None:
    present = [x for x in dict.fromkeys(conditions) if x is not None]
    return b.pointwise("or", *present) if len(present) > 1 else next(iter(present), None)


def tested_infinity(wire: Wire) -> tuple[Wire, int] | None:
    """If a wire is a comparison with an infinity, what is compared and the sign of that infinity."""
    for x, other in (wire.operands, wire.operands[::-1]) if is_comparison(wire) else ():
        if (limit := b.value_of(other)) in (math.inf, -math.inf):
            return x.wire, 1 if limit == math.inf else -1
    return None


def infinities_seen(wire: Wire, everywhere: bool = False) -> Iterator[tuple[Wire, int]]:
    """The float inputs and weights whose infinities a wire's comparison could tell apart, each with a sign.

    After a matrix product an infinity is usually a mask's. The leaves behind one count only if `everywhere`.
    """

    def ends(w: Wire) -> bool:
        mixes = _is_matrix_product(w) or (isinstance(w.op, ops.Defined) and len(w.operands) > 1)
        return not is_float(w.dtype) or (mixes and not everywhere)

    if tested := tested_infinity(wire):
        compared, sign = tested
        for leaf in walk([compared], ends):
            if isinstance(leaf.op, ops.Input | ops.Weight) and is_float(leaf.dtype):
                yield from ((leaf, s) for s in ([sign] if leaf is compared else [-1, 1]))
