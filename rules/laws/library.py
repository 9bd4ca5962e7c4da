"""Defined operators: spelling one out, and offering one as the library's fused call for what is written out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

from hypergraph import build as b
from hypergraph import exact, ops
from hypergraph.definitions import DEFINITIONS, along, define, unfold
from hypergraph.dtypes import LOWEST
from hypergraph.index import positions, product
from hypergraph.passes.axes import inlined, keep, plain_axis, spread, used
from hypergraph.wire import Array
from rules.declare import Match, Pattern, rule


@rule("definition", Pattern("defined"), lambda i, j, k, n: along("softmax", b.argument(0, (i, j)), 0), terminates=True)
def spell_out(m: Match) -> Iterator[Array]:
    """A softmax, a norm or an attention is its definition."""
    if DEFINITIONS[m.root.op.label].safe(m.root):
        yield unfold(m.root)


def _written_attention(i: int, j: int, k: int, n: int) -> Array:
    scores = b.mul(b.matmul(b.argument(0, (n, i, k)), b.argument(1, (n, k, j))), 0.5)
    _, row, column = positions(scores.shape)
    masked = b.where(b.holds(scores.shape, row - column), scores, -math.inf)
    return b.matmul(along("softmax", masked, -1), b.argument(2, (n, j, k)))


@rule("definition", Pattern("sum", (Pattern(),)), _written_attention, terminates=True)
def library_attention(m: Match) -> Iterator[Array]:
    """`softmax(c·q·kᵀ + mask)·v` is the library's attention call."""
    weights, batch_rank = _uncast(m.read), m.root.batch_rank
    if weights.wire.op.label != "softmax" or len(m.others) != 1 or m.read.rank != batch_rank + 1:
        return
    if plain_axis(weights, -1) != batch_rank or not isinstance(weights.wire.op, ops.Defined):
        return
    scores, v = _uncast(weights.over(weights.wire.operands[0])), m.others[0]
    scale: Fraction | exact.Irrational = Fraction(1)
    allowed, bias = None, None
    while (wire := scores.wire).operands and wire.operands[0].rank == wire.batch_rank:
        parts, bare = inlined(scores), scale == 1 and bias is None
        numbers = [value for x in parts if (value := b.value_of(x)) is not None]
        if wire.op.label == "where" and numbers == [-math.inf] and allowed is None and scale == 1:
            hides = b.value_of(parts[1]) is not None
            allowed, scores = b.pointwise("not", parts[0]) if hides else parts[0], parts[1 + hides]
        elif wire.op.label == "add" and len(parts) == 2 and bare:
            scores, bias = sorted(parts, key=lambda x: (-len(used(x)), -x.wire.depth))
        elif (
            wire.op.label == "contract" and len(parts) == 2 and len(numbers) == 1 and not isinstance(numbers[0], float)
        ):
            scale, scores = exact.times(scale, numbers[0]), next(x for x in parts if b.value_of(x) is None)
        else:
            return
        scores = _uncast(scores)
    if wire.op.label != "contract" or len(wire.operands) != 2 or wire.operands[0].rank != wire.batch_rank + 1:
        return
    q, k = sorted(inlined(scores), key=lambda x: x.uses(batch_rank))
    if bias is not None and allowed is None and bias.wire.op.label == "where":
        condition, shown, hidden = inlined(bias)
        if {b.value_of(shown), b.value_of(hidden)} == {0, -math.inf}:
            allowed, bias = condition if b.value_of(shown) == 0 else b.pointwise("not", condition), None
    widths = sorted(used(v) - used(q, k))
    rows = [a for a in sorted(used(q) - used(k, v)) if a < batch_rank][-1:]
    batch = [a for a in range(batch_rank) if a not in widths + rows]
    if q.uses(batch_rank) or len(widths) != 1 or widths[0] >= batch_rank or not q.dtype == k.dtype == v.dtype:
        return
    # The library gives zeros for a row with no finite score, where the softmax gives NaN. So only operands
    # and masks that leave no such row qualify.
    if not m.context.all_finite([q, k, v]):
        return
    at = positions(m.read.shape)
    causal = allowed is not None
    if (causal and (not rows or allowed != b.holds(m.read.shape, at[rows[0]] - at[batch_rank]))) or (causal and bias):
        return
    if bias is not None and (not m.context.all_finite([bias]) or bias.uses(widths[0]) or bias.dtype != q.dtype):
        return
    masks = [_matrix(bias, batch, rows, [batch_rank])] if bias is not None else []
    operands = [_matrix(q, batch, rows, [batch_rank + 1]), _matrix(k, batch, [batch_rank], [batch_rank + 1])]
    operands += [_matrix(v, batch, [batch_rank], widths), *masks]
    result = define("attention", operands, len(batch), scale=scale, causal=causal)
    yield spread(result if rows else result.select(-2, 0), batch + rows + widths, m.root.shape)


def _uncast(x: Array) -> Array:
    while isinstance(x.wire.op, ops.Cast) and x.dtype in LOWEST and x.wire.operands[0].dtype in LOWEST:
        x = x.over(x.wire.operands[0])
    return x


def _matrix(x: Array, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> Array:
    """`x` as one matrix for each position of the batch axes."""
    sizes = [product(x.shape[k] for k in group) for group in (rows, columns)]
    return keep(x, [*batch, *rows, *columns]).reshape([*(x.shape[k] for k in batch), *sizes])


def _chosen_matrices(i: int, j: int, k: int, n: int) -> Array:
    chosen = b.top_positions(b.argument(0, (i, n + 2)), 2, 1)
    matrices = b.gather(b.weight("w", (n + 2, j, k)).move(0, -1), [chosen.insert(-1).insert(-1)])
    return b.einsum([(b.argument(1, (i, k)), "td"), (matrices, "tkfd")], "tkf")


@rule("definition", Pattern("sum", (Pattern("gather"),)), _chosen_matrices, terminates=True)
def dispatch(m: Match) -> Iterator[Array]:
    """`w[choice]·x` is a dispatch, which runs each matrix once, on the rows that chose it."""
    if len(m.others) != 1 or len(m.read.wire.operands) != 2:
        return
    (matrices, choice), x, rank = inlined(m.read), m.others[0], m.read.rank
    own = used(matrices) - {rank}
    inner = sorted(k for k in own & used(x) if k >= m.root.batch_rank)
    outer = sorted(own - set(inner))
    rows = [k for k in range(rank) if k not in own]
    if not inner or not outer or own & used(choice) or used(x) & set(outer) or outer[-1] >= m.root.batch_rank:
        return
    stack = _matrix(matrices, [*rows, rank], outer, inner)
    operands = [_matrix(x, rows, [], inner).select(-2, 0), keep(choice, rows), stack]
    result = define("dispatch", operands, len(rows)).reshape([x.shape[k] for k in rows + outer])
    left = [k for k in range(rank) if k not in inner]
    whole = spread(result, [left.index(k) for k in rows + outer], tuple(x.shape[k] for k in left))
    yield b.contract([whole], len(left) - m.root.batch_rank)
