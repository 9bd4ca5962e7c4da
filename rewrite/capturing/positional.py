"""Keeping what depends on positions alone as index expressions, through the steps in which models build masks."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from hypergraph import build as b
from hypergraph import ops
from hypergraph.dtypes import BITS, LOWEST, is_float, is_integer
from hypergraph.index import Ix, interval, nonnegative, positions
from hypergraph.passes.axes import inlined
from hypergraph.wire import Array, walk

_LOGIC = (ops.Map("and"), ops.Map("or"), ops.Map("not"))
_MAX_PIECES = 6
"""How many edges deep a comparison looks into absolute values, minima and maxima."""
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
}


def is_predicate(x: Array) -> bool:
    """Whether `x` is made of `holds`, constants, and, or and not."""
    if x.dtype != "bool":
        return False
    wires = walk([x.wire], lambda w: w.op not in _LOGIC)
    return all(w.op in _LOGIC or isinstance(w.op, ops.Position | ops.Constant) for w in wires)


def negate(x: Array) -> Array:
    if x.wire.op == ops.Map("not"):
        return inlined(x)[0]
    if x.wire.op in _LOGIC and all(w is b.HOLDS for w in x.wire.inputs):
        return b.pointwise("or" if x.wire.op == ops.Map("and") else "and", *map(negate, inlined(x)))
    return b.pointwise("not", x)


def select(condition: Array, yes: Array, no: Array) -> Array:
    condition, yes, no = b.broadcast(condition, yes, no)
    if yes.dtype == "bool" and (b.value_of(yes) is not None or b.value_of(no) is not None or is_predicate(condition)):
        if b.value_of(yes) == 1 or b.value_of(no) == 1:
            flip = b.value_of(yes) != 1
            return b.pointwise("or", negate(condition) if flip else condition, yes if flip else no)
        return b.pointwise("or", b.pointwise("and", condition, yes), b.pointwise("and", negate(condition), no))
    if b.value_of(yes) is not None and yes == no:
        return yes
    if b.value_of(yes) is not None and (choice := _choice(no)) and choice[0] is not None and b.value_of(yes) in choice:
        # A mask that is filled in twice is one mask.
        same, other = (choice[0], choice[2]) if choice[1] == b.value_of(yes) else (negate(choice[0]), choice[1])
        return b.where(b.pointwise("or", condition, same), yes, b.constant(other, no.dtype, no.shape))
    return b.where(condition, yes, no)


def convert(x: Array, dtype: str) -> Array:
    """As `Tensor.to`."""
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return negate(combine("eq", x, b.constant(0, x.dtype)))
    if is_predicate(x):
        return b.where(x, b.constant(1, dtype), b.constant(0, dtype))
    if (choice := _choice(x)) and all(_survives(value, x.dtype, dtype) for value in choice[1:]):
        yes, no = (b.constant(value, dtype, x.shape) for value in choice[1:])
        return yes if choice[0] is None else b.where(choice[0], yes, no)
    if dtype == "int64" and (expression := _expression(x)) is not None:
        return b.position(x.shape, expression)
    return b.cast(x, dtype)


def combine(name: str, *operands: Array) -> Array:
    """An "add", "mul", "lt", "le" or "eq" of two arrays."""
    left, right = b.broadcast(*operands)
    result = _on_choices(name, left, right)
    if result is None and name in ("lt", "le", "eq"):
        result = _compared(name, left, right, _MAX_PIECES)
    if result is not None:
        return result
    for kept, other in ((left, right), (right, left)):
        if b.value_of(other) == {"add": 0, "mul": 1}.get(name, math.nan):
            return kept
    return b.mul(left, right) if name == "mul" else b.pointwise(name, left, right)


def join(pieces: Sequence[Array], number: int) -> Array:
    """As `torch.cat`. Pieces of one index expression stay that expression."""
    whole = b.concat(pieces, number)
    pieces = [x for x in pieces if x.shape[number] != 0] or pieces
    if all(b.value_of(x) is not None and x.wire is pieces[0].wire for x in pieces):
        return Array(pieces[0].wire, (), whole.shape)
    k = number % whole.rank
    starts = [sum((x.shape[k] for x in pieces[:n]), 0) for n in range(len(pieces))]
    if any(b.expression_of(x) is None for x in pieces):
        return whole
    p = positions(whole.shape)
    guesses = [
        x.reindex(whole.shape, (*p[:k], p[k] - s, *p[k + 1 :])) for x, s in zip(pieces[:2], starts, strict=False)
    ]
    first, second = (b.expression_of(x) or 0 for x in (guesses[0], guesses[-1]))
    if isinstance(slope := second - first, int):
        # Pieces of length one do not show how they would go on.
        guesses.append(b.position(whole.shape, first + slope * p[k]))
    for guess in guesses:
        cuts = (guess.narrow(k, s, x.shape[k]) for x, s in zip(pieces, starts, strict=True))
        if all(b.expression_of(cut) == b.expression_of(x) for cut, x in zip(cuts, pieces, strict=True)):
            return guess
    return whole


def _survives(value: Any, source: str, target: str) -> bool:
    """Whether a cast leaves a number as it is, with 16-, 32- and 64-bit floats standing for the reals."""
    if target in LOWEST and (source in LOWEST or not is_float(source)):
        return isinstance(value, float) or abs(float(value)) <= -LOWEST[target]
    whole = isinstance(value, Fraction) and value.denominator == 1
    return whole and is_integer(target) and (0 if target[0] == "u" else -100) <= value < 1 << (BITS[target] - 1)


def _choice(x: Array) -> tuple[Array | None, Any, Any] | None:
    """`(condition, yes, no)` if `x` is one of two numbers, by position. A constant has no condition."""
    if (value := b.value_of(x)) is not None:
        return None, value, value
    if x.wire.op == ops.Map("where") and all(isinstance(w.op, ops.Constant) for w in x.wire.inputs[1:]):
        condition, yes, no = inlined(x)
        if is_predicate(condition):
            return condition, b.value_of(yes), b.value_of(no)
    return None


def _on_choices(name: str, left: Array, right: Array) -> Array | None:
    first, second = _choice(left), _choice(right)
    if first is None or second is None or len({first[0], second[0]} - {None}) > 1:
        return None
    if not all(isinstance(value, Fraction | float) for value in (*first[1:], *second[1:])):
        return None
    values = [_ON_NUMBERS[name](x, y) for x, y in zip(first[1:], second[1:], strict=True)]
    dtype = left.dtype if name in ("add", "mul") else "bool"
    if not all(dtype == "bool" or _survives(value, dtype, dtype) for value in values):
        return None
    yes, no = (b.constant(value, dtype, left.shape) for value in values)
    condition = first[0] or second[0]
    return yes if condition is None else select(condition, yes, no)


def _expression(x: Array) -> Ix | None:
    """As `expression_of`, and through a cast that loses nothing."""
    value = b.value_of(x)
    if isinstance(value, Fraction) and value.denominator == 1 and abs(value) <= 1 << 24 and x.dtype != "bool":
        return value.numerator
    if isinstance(x.wire.op, ops.Cast) and x.wire.inputs[0] is b.POSITION:
        expression = inlined(x)[0].index[0]
        limit = {"float32": 1 << 24, "float64": 1 << 53, "int32": (1 << 31) - 1}.get(x.dtype, 0)
        return expression if max(map(abs, interval(expression))) <= limit else None
    return b.expression_of(x)


def _compared(name: str, left: Array, right: Array, depth: int) -> Array | None:
    """A comparison of integers that are index expressions piece by piece, as a predicate."""
    first, second = _expression(left), _expression(right)
    if first is not None and second is not None:
        return b.pointwise(name, b.position(left.shape, first), b.position(left.shape, second))
    open_side = left if first is None else right
    if not depth or left.dtype != "int64" or not isinstance(op := open_side.wire.op, ops.Map):
        return None
    pieces = inlined(open_side)
    condition = None
    if op.name == "abs":
        pieces.append(b.neg(pieces[0]))
    elif op.name == "where" and is_predicate(pieces[0]):
        condition = pieces.pop(0)
    elif not op.extreme or len(pieces) != 2:
        return None
    results = [_compared(name, *((x, right) if first is None else (left, x)), depth - 1) for x in pieces]
    if results[0] is None or results[1] is None:
        return None
    larger = op.name == "abs" or op.extreme > 0
    if condition is None and name != "eq":
        return b.pointwise("and" if larger == (first is None) else "or", results[0], results[1])
    low, high = pieces[::-1] if larger else pieces
    condition = condition or _compared("le", low, high, depth - 1)
    return None if condition is None else select(condition, results[0], results[1])


def wrapped(index: Array, extent: Ix) -> Array:
    """An int64 index that counts from the front, from one that may count from the back."""
    index = convert(index, "int64")
    expression = b.expression_of(index)
    if expression is not None:
        return index if nonnegative(expression) else b.position(index.shape, expression % extent)
    op = index.wire.op
    if op.ranks or (isinstance(op, ops.Table) and op.data is not None and (op.data >= 0).all()):
        return index
    return b.where(b.pointwise("lt", index, 0), b.add(index, extent), index)
