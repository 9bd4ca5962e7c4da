"""The reductions, scans and matrix products of `triton.language`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import triton.language as tl

from hypergraph.index import Ix, Symbol, bounds, linear_in
from rewrite.lifting import terms as t
from rewrite.lifting.blocks import Block, kind_of, lanes, static
from rewrite.lifting.errors import Unreadable
from rewrite.lifting.language import axis_of, defines, expand_dims, put
from rewrite.lifting.program import Program
from rewrite.lifting.terms import Term

_MOST_FOLDED = 64


def _reduction(op: str, p: Program, x: Block, axis: Any, keep_dims: Any) -> Block:
    axes = range(len(x.shape)) if axis is None else [axis_of(x, axis)]
    shape = [n for k, n in enumerate(x.shape) if k not in axes]
    kept, inner = iter(lanes(shape)), {k: p.variable(x.shape[k]) for k in axes}
    body = x.holding(x.exact).at([inner[k] if k in inner else next(kept) for k in range(len(x.shape))])
    variables = t.variables_of(inner.values())
    ranked = _first_best(variables[0], body) if op == "min" and len(variables) == 1 else None
    result = x.holding(ranked or t.reduce(op, variables, body, p.source), shape)
    return expand_dims(p, result, tuple(axes)) if static(keep_dims) else result


def _first_best(v: Symbol, body: Term) -> Term | None:
    """The least of `where(x == max(x), position, beyond)` over `v`, as an argmax. `tl.argmax` is read as that too."""
    if (body := t.bare(body)).op != "where":
        return None
    condition, found, beyond = body.args
    position = found.args[0] if found.op == "convert" and found.kind == "float" else found
    line = linear_in(position.ix, v) if position.kind == "int" else None
    if not line or line[0] != 1 or beyond.value is None or not bounds(position.ix)[1] <= float(beyond.value):
        return None
    tests = [x for x in t.conjuncts(condition) if not x.static]
    live = t.every(x for x in t.conjuncts(condition) if x.static)
    if len(tests) != 1 or t.substitute(live, {v: 0}) is not t.TRUE:
        return None
    equalities = (x for x in (tests[0], *tests[0].args) if x.op == "eq")
    for equal, (x, best) in ((e, pair) for e in equalities for pair in (e.args, e.args[::-1])):
        or_is_nan = t.some([equal, t.negation(t.compare("eq", x, x))])
        if (
            best.op not in ("max", "min")
            or len(best.bound) != 1
            or v in best.symbols
            or tests[0] not in (equal, or_is_nan)
        ):
            continue
        ranked = t.where(live, x, t.identity(best.op, "float"))
        if (
            t.extent(best.bound[0]) == t.extent(v)
            and t.substitute(best.args[0], {best.bound[0]: v.ix}).key == ranked.key
        ):
            first = t.reduce(t.ARGMAX, [v], ranked if best.op == "max" else t.neg(ranked))
            return t.convert(t.integer(first.ix + line[1]), body.kind)
    return None


def _running(op: str, p: Program, x: Block, axis: Any, reverse: Any) -> Block:
    k, point = axis_of(x, axis), lanes(x.shape)
    other = p.variable(x.shape[k])
    before = t.holds(other - point[k] if static(reverse) else point[k] - other)
    body = t.where(before, x.holding(x.exact).at(put(point, k, other)), t.identity(op, x.term.kind))
    return x.holding(t.reduce(op, t.variables_of([other]), body, p.source))


def _widened(p: Program, x: Block, dtype: Any = None) -> Block:
    narrow = kind_of(x.dtype) != "float" and x.dtype.primitive_bitwidth < 32
    return p.cast(x, dtype or (tl.int32 if narrow else x.dtype))


@defines("sum")
def _sum(p: Program, input: Block, axis: Any = None, keep_dims: Any = False, dtype: Any = None) -> Block:
    return _reduction("sum", p, _widened(p, input, dtype), axis, keep_dims)


def _extreme(
    op: str,
    p: Program,
    input: Block,
    axis: Any = None,
    return_indices: Any = False,
    return_indices_tie_break_left: Any = True,
    keep_dims: Any = False,
) -> Any:
    x = p.cast(input, tl.float32) if input.dtype in (tl.float16, tl.bfloat16) else _widened(p, input)
    best = _reduction(op, p, x, axis, keep_dims)
    if not static(return_indices):
        return best
    if not static(return_indices_tie_break_left):
        raise Unreadable("it leaves ties for the maximum to the compiler")
    k = axis_of(x, axis)
    position = Block(t.integer(lanes(x.shape)[k]), x.shape, tl.int32)
    attained = p.binary("eq", x, _reduction(op, p, x, axis, True))
    return best, _reduction("min", p, p.where(attained, position, x.shape[k]), axis, keep_dims)


defines("max")(functools.partial(_extreme, "max"))
defines("min")(functools.partial(_extreme, "min"))


@defines("cumsum")
def _cumsum(p: Program, input: Block, axis: Any = 0, reverse: Any = False, dtype: Any = None) -> Block:
    return _running("sum", p, _widened(p, input, dtype), axis, reverse)


def _folded_by(p: Program, blocks: Sequence[Block], combine_fn: Callable[..., Any]) -> str | None:
    """The reduction that a combining function makes, if it is a plain one."""
    if len(blocks) != 1:
        return None
    a, b = (Block(t.node("unread", blocks[0].term.kind, attribute=name), (), blocks[0].dtype) for name in "ab")
    key = p.block(combine_fn(a, b)).term.key
    plain = [op for op in t.REDUCTIONS if a.term.kind != "bool" or op in ("max", "min")]
    orders = ((a.term, b.term), (b.term, a.term))
    return next((op for op in plain for pair in orders if t.combine(op, *pair).key == key), None)


def _prefixes(p: Program, blocks: Sequence[Block], k: int, order: range, combine_fn: Any) -> list[Sequence[Block]]:
    """The fold of a user's own function along an axis, written out."""
    if len(order) > _MOST_FOLDED:
        raise Unreadable(f"it combines more than {_MOST_FOLDED} entries with a function of its own")
    p.notes[f"the function that combines entries at {p.source} is associative, as Triton requires"] = None

    def entry(x: Block, position: Ix) -> Block:
        shape = put(x.shape, k)
        return x.holding(x.at((*lanes(shape)[:k], position, *lanes(shape)[k:])), shape)

    states: list[Sequence[Block]] = [[entry(x, order[0]) for x in blocks]]
    for position in order[1:]:
        result = combine_fn(*states[-1], *(entry(x, position) for x in blocks))
        states.append(result if isinstance(result, tuple) else [result])
    return states


@defines("reduce")
def _reduce(p: Program, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False) -> Any:
    blocks = input if isinstance(input, tuple) else (input,)
    if op := _folded_by(p, blocks, combine_fn):
        results = [_reduction(op, p, blocks[0], axis, keep_dims)]
    else:
        k = axis_of(blocks[0], axis)
        last = _prefixes(p, blocks, k, range(blocks[0].shape[k]), combine_fn)[-1]
        p.notes[f"the function that combines entries at {p.source} is commutative, as Triton requires"] = None
        results = [expand_dims(p, x, k) if static(keep_dims) else x for x in last]
    return tuple(results) if isinstance(input, tuple) else results[0]


@defines("associative_scan")
def _scan(p: Program, input: Any, axis: Any, combine_fn: Any, reverse: Any = False) -> Any:
    blocks = input if isinstance(input, tuple) else (input,)
    if op := _folded_by(p, blocks, combine_fn):
        results = [_running(op, p, blocks[0], axis, reverse)]
    else:
        k, shape = axis_of(blocks[0], axis), blocks[0].shape
        order = range(shape[k])[:: -1 if static(reverse) else 1]
        results = list(blocks)
        for position, state in zip(order, _prefixes(p, blocks, k, order, combine_fn), strict=True):
            here = Block(t.equal(lanes(shape)[k], position), shape, tl.int1)
            results = [p.where(here, expand_dims(p, x, k), y) for x, y in zip(state, results, strict=True)]
    return tuple(results) if isinstance(input, tuple) else results[0]


@defines("dot")
def _dot(
    p: Program, input: Block, other: Block, acc: Any = None, *_: Any, out_dtype: Any = None, **hints: Any
) -> Block:
    if len(input.shape) < 2 or input.shape[:-2] != other.shape[:-2] or input.shape[-1] != other.shape[-2]:
        raise Unreadable(f"blocks of shapes {list(input.shape)} and {list(other.shape)} have no matrix product")
    if input.term.kind != other.term.kind or input.term.kind == "bool":
        raise Unreadable(f"it takes the matrix product of {input.dtype} and {other.dtype}")
    shape, inner = (*input.shape[:-1], other.shape[-1]), p.variable(input.shape[-1])
    *batch, i, j = lanes(shape)
    a, b = input.holding(input.exact).at([*batch, i, inner]), other.holding(other.exact).at([*batch, inner, j])
    usual = tl.int32 if a.kind == "int" else tl.float64 if input.dtype == tl.float64 else out_dtype or tl.float32
    product = Block(t.reduce("sum", t.variables_of([inner]), t.mul(a, b, p.source), p.source), shape, usual)
    return product if acc is None else p.binary("add", acc, p.cast(product, acc.dtype))
