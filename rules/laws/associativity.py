"""Associativity: the order of contractions, and the grouping and splitting of sums."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from hypergraph import build as b
from hypergraph import exact, ops
from hypergraph.broadcast import apply
from hypergraph.index import Ix
from hypergraph.wire import Array
from rules.declare import Context, Match, Pattern, rule
from rules.laws.axes import inlined, keep, plain_axis, spread, used

_MAX_OPERANDS = 5


@rule(
    "associativity",
    Pattern("contract", (Pattern("contract"),)),
    lambda i, j, k, n: b.matmul(
        b.matmul(b.argument(0, (i + 8, j)), b.argument(1, (j, k + 8))), b.argument(2, (k + 8, 2))
    ),
)
def contraction_order(m: Match) -> Iterator[Array]:
    """`(a·b)·c = a·(b·c)`, for any products and sums. A factor that lacks an axis leaves the sum over it."""
    inner = inlined(m.read)
    shape, degree = inner[0].shape, m.root.degree
    outer = [spread(x, range(x.rank), shape) for x in m.others]
    factors = _folded(inner + outer)
    if len(factors) > _MAX_OPERANDS or not m.context.all_finite(factors):
        return
    if len(factors) <= 2:
        yield b.contract(factors, len(shape) - degree)
    options = []
    for count in range(1, len(factors)):
        for chosen in itertools.combinations(range(len(factors)), count):
            first = [factors[k] for k in chosen]
            rest = [x for k, x in enumerate(factors) if k not in chosen]
            summed = sorted(k for k in used(*first) - used(*rest) if k >= degree)
            if first != inner and (summed or count > 1):
                options.append((_work(m.context, first, rest, summed), chosen, first, rest, summed))
    before = sum(m.context.count(w.operands[0].shape) * max(1, len(w.operands) - 1) for w in (m.root, m.read.wire))
    for work, _, first, rest, summed in sorted(options, key=lambda option: option[:2])[:2]:
        # Moving a factor about is tried only if it saves work. Reordering sums may also open the way to more.
        sums = len(shape) > m.read.rank > degree or any(isinstance(x.wire.op, ops.Scatter) for x in rest)
        if work < (1.5 if sums else 1) * before or (
            m.context.freeze and all(m.context.is_fixed(x.wire) for x in first)
        ):
            kept = sorted(used(*first) - set(summed))
            part = spread(b.contract([keep(x, kept + summed) for x in first], len(summed)), kept, shape)
            left = [k for k in range(len(shape)) if k not in summed]
            yield b.contract([keep(x, left) for x in (part, *rest)], len(left) - degree)


def _work(context: Context, first: Sequence[Array], rest: Sequence[Array], summed: Sequence[int]) -> int:
    shape = first[0].shape
    ahead = context.freeze and all(context.is_fixed(x.wire) for x in first)
    early = 0 if ahead else context.count(shape[k] for k in used(*first)) * max(1, len(first) - 1)
    return early + context.count(n for k, n in enumerate(shape) if k not in summed) * max(1, len(rest))


def _folded(factors: list[Array]) -> list[Array]:
    """The same product, with its constants multiplied together."""
    values = {k: v for k, x in enumerate(factors) if (v := b.value_of(x)) is not None and not isinstance(v, float)}
    rest = [x for k, x in enumerate(factors) if k not in values]
    if len(values) < 2 or not rest:
        return factors
    value = functools.reduce(exact.times, values.values())
    return rest if value == 1 else [*rest, b.constant(value, rest[0].dtype, rest[0].shape)]


@rule(
    "associativity",
    Pattern("add", (Pattern("add"),)),
    lambda i, j, k, n: b.add(b.add(b.argument(0, (i, j)), b.argument(1, (j,))), b.argument(2, (j,))),
)
def regroup_sum(m: Match) -> Iterator[Array]:
    """`(a + b) + c = a + (b + c)`, where `b` and `c` are smaller than `a`, or are both contractions."""
    terms = inlined(m.read) + m.others
    # Regrouping a difference could move a subtraction away from the value that it cancels.
    if len(terms) != 3 or not m.context.all_finite(terms) or any(subtracts(x) for x in terms):
        return
    for alone in (0, 1):
        pair = [terms[1 - alone], terms[2]]
        contractions = all(x.wire.op.label == "contract" and x.wire.operands[0].rank > x.wire.degree for x in pair)
        if contractions or len(used(*pair)) < len(used(*terms)):
            yield b.add(terms[alone], b.add(*pair))


def subtracts(x: Array) -> bool:
    """Whether an array is a negative multiple of something."""
    values = [b.value_of(y) for y in x.wire.operands] if x.wire.op.label == "contract" else []
    return any(value is not None and float(value) < 0 for value in values)


@rule(
    "associativity",
    Pattern("sum", (Pattern("concat"),)),
    lambda i, j, k, n: b.matmul(b.concat([b.argument(0, (i, j)), b.argument(1, (i, k))], 1), b.argument(2, (j + k, n))),
)
def split_reduction(m: Match) -> Iterator[Array]:
    """`[a b]·c = a·c₁ + b·c₂`: a sum along a concatenation is a sum of sums."""
    k = plain_axis(m.read, -1)
    if k is not None and k >= m.root.degree:
        yield b.add(*(b.contract(operands, m.read.rank - m.root.degree) for operands in pieces(m, k)))


@rule(
    "associativity",
    Pattern("detach", (Pattern("max", (Pattern("concat"),)),)),
    lambda i, j, k, n: b.pointwise(
        "detach", b.reduce("max", b.concat([b.argument(0, (i, j)), b.argument(1, (i, k))], 1), [1])
    ),
    terminates=True,
)
def split_maximum(m: Match) -> Iterator[Array]:
    """`max [a b] = maximum(max a, max b)`, where no gradient follows, as the two sides share one out differently."""
    peak = m.read.wire
    inner = Match(peak, (0,), m.context)
    k = plain_axis(inner.read, -1) if isinstance(inner.read.wire.op, ops.Concat) else None
    if k is not None and k >= peak.degree:
        parts = [apply(peak.op, operands, peak.degree) for operands in pieces(inner, k)]
        yield m.read.over(b.pointwise("detach", b.pointwise("maximum", *parts)))


def pieces(m: Match, k: int) -> Iterator[list[Array]]:
    """The root's operands for each part of the concatenation that it reads along axis `k`."""
    start: Ix = 0
    for part in m.read.wire.operands:
        length = part.shape[-1]
        window = m.read.narrow(k, 0, length)
        yield [window.over(part) if x == m.read else x.narrow(k, start, length) for x in m.root.operands]
        start = start + length
