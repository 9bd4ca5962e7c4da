"""Matrix products and einsum, contracted in the order that the model gives."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from hypergraph import build as b
from hypergraph.definitions import define
from hypergraph.wire import Array
from rewrite.capturing.operators.registry import Call, handles, require
from rewrite.capturing.positional import combine, convert

_MAX_UNKNOWNS = 32
"""A triangular solve is defined row by row, so a larger one stays opaque."""


@handles("matmul mm bmm mv dot", "bilinear")
def _matmul(call: Call, x: Array, y: Array) -> Array:
    x, y = call.array(x), call.array(y)
    return b.matmul(x.insert(0) if x.rank == 1 else x, y.insert(1) if y.rank == 1 else y).reshape(call.shape)


@handles("linear")
def _linear(call: Call, x: Array, weight: Array, bias: Array | None) -> Array:
    result = _matmul(call, x, weight.permute(range(weight.rank)[::-1]))
    return result if bias is None else b.add(result, call.array(bias))


@handles("addmm baddbmm addbmm")
def _addmm(call: Call, base: Array, x: Array, y: Array, *, beta: Any, alpha: Any) -> Array:
    if call.name == "addbmm":
        result = b.einsum([(call.array(x), "bik"), (call.array(y), "bkj")], "ij")
    else:
        result = _matmul(call, x, y)
    result = combine("mul", result, call.array(alpha))
    return result if beta == 0 else b.add(result, combine("mul", call.array(base), call.array(beta)))


@handles("_grouped_mm transformers::grouped_mm_fallback")
def _grouped(
    call: Call, x: Array, matrices: Array, ends: Array | None, bias: Any = None, out_dtype: Any = None
) -> Array:
    """Consecutive groups of rows, each times its own matrix. Rows after the last group give zeros."""
    require(ends is not None and (x.rank, matrices.rank) == (2, 3) and bias is None and out_dtype is None)
    assert ends is not None
    call.context.note("the offsets of a grouped matrix product do not decrease")
    rows, count = x.shape[0], matrices.shape[0]
    passed = combine("le", convert(ends, "int64"), b.arange(rows).insert(1))
    group = b.reduce("sum", convert(passed, "int64"), [1])
    choice = b.pointwise("minimum", group, b.constant(count - 1, "int64"))
    result = define("dispatch", [x, choice, matrices.permute([0, 2, 1]).insert(0, rows)], 1)
    return b.where(b.pointwise("eq", group, choice).insert(1), result, 0)


@handles("linalg_solve_triangular")
def _solve(call: Call, matrix: Array, values: Array, *, upper: bool, left: bool, unitriangular: bool) -> Array:
    """Transposing and reversing make any triangular system a lower one, with the unknown on the right."""
    count = matrix.shape[-1]
    require(isinstance(count, int) and 0 < count <= _MAX_UNKNOWNS)
    if not left:
        matrix, values, upper = matrix.move(-1, -2), values.move(-1, -2), not upper

    def ordered(x: Array, k: int) -> Array:
        return x.narrow(k, count - 1, count, -1) if upper else x

    batch = call.shape[:-2]
    operands = [x.expand(batch + x.shape[-2:]) for x in (ordered(ordered(matrix, -1), -2), ordered(values, -2))]
    solution = ordered(define("triangular_solve", [*map(call.array, operands)], len(batch), unit=unitriangular), -2)
    return solution if left else solution.move(-1, -2)


@handles("triangular_solve.default")
def _solve_and_copy(call: Call, values: Array, matrix: Array, upper: bool, transpose: bool, unit: bool) -> list[Array]:
    system = matrix.move(-1, -2) if transpose else matrix
    solution = _solve(call, system, values, upper=upper != transpose, left=True, unitriangular=unit)
    return [solution, matrix.expand(call.types[1].shape)]


@handles("outer ger", "bilinear")
def _outer(call: Call, x: Array, y: Array) -> Array:
    return b.mul(call.array(x).insert(1), call.array(y))


@handles("bilinear")
def _bilinear(call: Call, x: Array, y: Array, weight: Array, bias: Array | None) -> Array:
    lead = list(range(x.rank - 1))
    result = _chain([(x, [*lead, "i"]), (weight, ["o", "i", "j"]), (y, [*lead, "j"])], [*lead, "o"], None)
    return result if bias is None else b.add(result, bias)


@handles("tensordot", "bilinear")
def _tensordot(call: Call, x: Array, y: Array, left: list[int], right: list[int]) -> Array:
    shared = {j % y.rank: i % x.rank for i, j in zip(left, right, strict=True)}
    labels = [shared.get(k, x.rank + k) for k in range(y.rank)]
    output = [k for k in (*range(x.rank), *labels) if k not in shared.values()]
    return b.einsum([(call.array(x), range(x.rank)), (call.array(y), labels)], output)


@handles("einsum", "bilinear")
def _einsum(call: Call, equation: str, operands: list[Array], *, path: list[int] | None = None) -> Array:
    # With one operand the result may be a view, which torch's own spelling of the call shows.
    require(call.dtype != "bool" and len(operands) > 1)
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = [(call.array(x), _labels(text, x.rank)) for text, x in zip(inputs.split(","), operands, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    return _chain(terms, _labels(result, len(call.shape)), path)


def _labels(text: str, rank: int) -> list[Hashable]:
    """The axes under an ellipsis are numbered from its end, which is how they broadcast."""
    before, _, after = text.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _chain(terms: list[tuple[Array, list[Hashable]]], output: Sequence[Hashable], path: list[int] | None) -> Array:
    """Two operands at a time, as torch does it: along `path`, or else from the left."""
    steps = iter(path or ())
    while len(terms) > 2:
        i, j = sorted((next(steps), next(steps))) if path else (0, 1)
        pair, rest = [terms[i], terms[j]], [term for k, term in enumerate(terms) if k not in (i, j)]
        needed = {*output, *(label for _, labels in rest for label in labels)}
        kept = [label for label in dict.fromkeys([*pair[0][1], *pair[1][1]]) if label in needed]
        merged = (b.einsum(pair, kept), kept)
        terms = [*rest, merged] if path else [merged, *rest]
    return b.einsum(terms, output)
