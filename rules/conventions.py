"""How a verdict reads a graph, and what it may conclude from the graph being defined."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction

from hypergraph import build as b
from hypergraph import ops
from hypergraph.broadcast import finest
from hypergraph.definitions import CONVOLUTIONS
from hypergraph.dtypes import LOWEST, is_float
from hypergraph.graph import Hypergraph
from hypergraph.index import Ix, Shape, Symbol, axis, linear_in, nonnegative, product, symbols_of
from hypergraph.passes.users import users
from hypergraph.signs import ANY
from hypergraph.wire import Array, Wire, walk
from rules.definedness import domain_of, is_comparison, may_be_undefined, with_nan_comparisons
from rules.masks import read_masks
from rules.signs import SignAnalysis

_PEEKS = ("nan", "isinf", "isfinite", "posinf", "neginf", "fmax", "fmin", "view.dtype", "nextafter", "signbit")


def read(graph: Hypergraph, empty_rows: bool = False, fills: Collection[Fraction] = ()) -> tuple[Hypergraph, list[str]]:
    """The graph as a function over the extended reals, and the conventions that this took."""
    graph, notes = read_masks(_read_coins(graph), empty_rows=empty_rows, fills=fills)
    if any(isinstance(w.op, ops.Opaque) and not w.op.random for w in graph.wires):
        notes.append("an opaque call is a function of its arguments, with finite results")
    if len({w.dtype for w in graph.wires if w.dtype in LOWEST}) > 1:
        notes.append("casts among 16-, 32- and 64-bit floats are the identity")
    if any(w.dtype == "int32" and (w.op == ops.Map("add") or isinstance(w.op, ops.Contract)) for w in graph.wires):
        notes.append("32-bit integers do not overflow")
    peeking = _peeking(graph)
    for wire in graph.wires:
        if wire.op == ops.Map("where") and wire not in peeking and any(map(_is_nan, wire.operands[1:])):
            notes.append(f"{graph.origin(wire).shareable} is defined: it never selects its NaN")
    plain = graph.rebuild(lambda wire, operands: (_sealed if wire in peeking else _plain)(wire, operands))
    if any(is_comparison(w) and is_float(w.operands[0].dtype) for w in plain.wires):
        plain = with_nan_comparisons(plain, needed(plain))
    updates = tuple((real(target), value) for target, value in plain.updates)
    return dataclasses.replace(plain, inputs=tuple(map(real, graph.inputs)), updates=updates), notes


def sizes_covered(left: Hypergraph, right: Hypergraph) -> str:
    inputs = ", ".join(map(type_name, left.inputs)) or "no inputs"
    ranges = ", ".join(map(size_range, sorted({*left.sizes, *right.sizes})))
    return f"sizes: {inputs}, for all {ranges}" if ranges else f"sizes: those of the example, {inputs}"


def size_range(size: Symbol) -> str:
    return f"{size.least:.0f} ≤ {size} ≤ {size.most:.0f}" if size.highs else f"{size} ≥ {size.least:.0f}"


def type_name(x: Wire | Array) -> str:
    return f"{x.dtype}{list(x.shape)}"


def leaf_name(leaf: Wire) -> str:
    """An input or a weight, as `assume=` names it."""
    return f"args[{leaf.op.label}]" if isinstance(leaf.op, ops.Input) else leaf.op.label


def _real_type(t: ops.Type) -> ops.Type:
    return ops.Type(t.shape, "float32") if t.dtype in LOWEST else t


def real(leaf: Wire) -> Wire:
    """A leaf as a verdict reads it: every wide float is float32, which then stands for the reals."""
    assert isinstance(leaf.op, ops.Leaf)
    return Wire(dataclasses.replace(leaf.op, type=_real_type(leaf.type)))


def _plain(wire: Wire, operands: list[Array]) -> Array | None:
    op = wire.op
    match op:
        case ops.Leaf():
            return real(wire).array if wire.dtype in LOWEST else None
        case ops.Map(name="detach"):
            return operands[0]
        case ops.Map(name="where") if any(_is_nan(x) for x in operands[1:]):
            # Where NaN is selected the graph is undefined, so any value will do.
            return operands[1 + _is_nan(operands[1])]
        case ops.Map(name="eq") if operands[0] == operands[1] and is_float(operands[0].dtype):
            return _sealed(wire, operands)
        case ops.Cast(dtype=dtype) if dtype in LOWEST:
            return b.cast(operands[0], "float32")
        case ops.Defined(result=result) if _real_type(result) != result:
            return Wire(dataclasses.replace(op, result=_real_type(result)), operands, wire.batch_rank).array
        case ops.Opaque(results=results):
            op = dataclasses.replace(
                op, results=tuple(map(_real_type, results)), serial=op.serial if op.random else None
            )
            return Wire(op, operands, 0, wire.port).array
    return None


def _peeking(graph: Hypergraph) -> set[Wire]:
    """The wires that can see what the reals leave out: a NaN, the infinity of a division by zero, or a float's bits."""
    found: set[Wire] = set()
    holds_nan: set[Wire] = set()
    signs = SignAnalysis()
    for wire in graph.wires:
        op = wire.op
        is_call = isinstance(op, ops.Opaque) and not op.random
        if op == ops.Map("isnan") or (is_call and any(word in op.label for word in _PEEKS)):
            found.add(wire)
        elif _is_nan(wire.array) or not holds_nan.isdisjoint(wire.inputs):
            (holds_nan if is_float(wire.dtype) and not is_call else found).add(wire)
        elif wire.dtype == "bool" and any(b.value_of(x) in (math.inf, -math.inf) for x in wire.operands):
            cone = walk(wire.inputs, lambda w: not is_float(w.dtype))
            if any(may_be_undefined(w, signs) for w in cone):
                found.add(wire)
    return found


def _is_nan(x: Array) -> bool:
    value = b.value_of(x)
    return value != value


def _sealed(wire: Wire, operands: Sequence[Array]) -> Array:
    """Such a test tells apart values that are equal wherever defined, so it equals only its own copy."""
    op = ops.Opaque(wire.op.label, f'"{wire.digest.hex()}"', (_real_type(wire.type),))
    return Wire(op, operands).array


def _read_coins(graph: Hypergraph) -> Hypergraph:
    """A uniform draw that is only ever compared with one number is a coin, as in dropout written by hand.

    So is `torch.bernoulli` of a constant, which stays a call in the graph because it uses a seed in its own way.
    """
    uniform = {w for w in graph.effects if isinstance(w.op, ops.Draw) and w.op.name == "uniform"}
    coins: dict[Wire, Array] = {}
    readers = users(graph.wires)
    for call in graph.effects:
        if isinstance(call.op, ops.Opaque) and call.op.name == "aten.bernoulli.default" and len(call.operands) == 1:
            chance = b.value_of(call.operands[0])
            if isinstance(chance, Fraction) and 0 < chance < 1 and call.op.serial is not None:
                coins[call] = Wire(ops.Draw(call.type, "bernoulli", call.op.serial, (("p", chance),))).array
    results = {x.wire for x in graph.results}
    for draw in uniform - results:
        if len(readers[draw]) != 1 or not isinstance(draw.op, ops.Draw):
            continue
        (test,) = readers[draw]
        k = test.inputs.index(draw)
        edge = b.value_of(test.operands[1 - k]) if len(test.operands) == 2 else None
        if not isinstance(edge, Fraction) or not 0 < edge < 1:
            continue
        if test.op in (ops.Map("lt"), ops.Map("le")):
            p = 1 - edge if k else edge
            coins[draw] = Wire(ops.Draw(draw.type, "bernoulli", draw.op.serial, (("p", p),))).array
            coins[test] = b.cast(test.operands[k].over(coins[draw]), "bool")
        elif test.op == ops.Map("add") and test not in results and all(w.op == ops.Map("floor") for w in readers[test]):
            # floor(p + u) is one with probability p. The floor of that coin is the coin.
            coins[draw] = Wire(ops.Draw(draw.type, "bernoulli", draw.op.serial, (("p", edge),))).array
            coins[test] = test.operands[k].over(coins[draw])
    return graph.rebuild(lambda wire, _: coins.get(wire)) if coins else graph


def is_injective(x: Array) -> bool:
    """Whether an array certainly reads no entry of its wire twice."""
    if covers(x) and product(x.shape) == product(x.wire.shape):
        return True
    seen: set[Symbol] = set()
    for part in x.index:
        lines = {v: linear_in(part, v) for v in symbols_of(part) if v.kind == "axis"}
        seen |= {v for v, line in lines.items() if len(lines) == 1 and line and isinstance(line[0], int)}
    return all(n == 1 or axis(k, n) in seen for k, n in enumerate(x.shape))


def covers(x: Array) -> bool:
    """Whether an array certainly reads every entry of its wire: its axes spell the positions out as digits."""
    return _covers(x.index, x.shape, x.wire.shape)


@functools.lru_cache(1 << 12)
def _covers(index: Shape, shape: Shape, whole: Shape) -> bool:
    """Layers repeat their reindexings, so the answer is kept for any wire of that shape."""
    x = finest(Array(b.argument(0, whole).wire, index, shape))
    used: set[Symbol] = set()
    extents = {axis(k, n): n for k, n in enumerate(x.shape)}
    for part, size in zip(x.index, x.wire.shape, strict=True):
        slopes = {v: linear_in(part, v) for v in symbols_of(part) if v in extents}
        place: Ix = 1
        while slopes:
            digit = next((v for v, line in slopes.items() if line and line[0] in (place, -place)), None)
            if digit is None or digit in used:
                return False
            used.add(digit)
            place = place * extents[digit]
            del slopes[digit]
        if place != size:
            return False
    return all(nonnegative(n - 1) for n in x.shape)


def needed(graph: Hypergraph) -> set[Wire]:
    """The wires whose every entry must be defined for the graph's results to be."""
    found = {x.wire for x in graph.results if covers(x)}
    for wire in reversed(graph.wires):
        op = wire.op
        strict = isinstance(op, ops.Contract | ops.Reduce | ops.Concat) or (
            isinstance(op, ops.Map | ops.Cast | ops.Defined) and is_float(wire.dtype)
        )
        hides = op.label in ("where", "pow", "sign") or (op.label == "attention" and len(wire.operands) > 3)
        if wire in found and strict and not hides and op.label != "dispatch":
            found.update(x.wire for x in wire.operands if covers(x) and op.label not in CONVOLUTIONS)
    return found


def domains(needed: Iterable[Wire]) -> dict[Wire, list[Wire]]:
    """The wires that some needed wires divide by, or take roots or logarithms of, each with those operations."""
    found: dict[Wire, list[Wire]] = {}
    for wire in needed:
        if domain_of(wire) != ANY and wire.op != ops.Map("pow") and covers(wire.operands[0]):
            source = wire.inputs[0]
            found.setdefault(source, []).append(wire)
            if wire.op == ops.Map("recip") and source.op == ops.Map("abs") and covers(source.operands[0]):
                found.setdefault(source.inputs[0], []).append(wire)
    return found


def index_ranges(graph: Hypergraph) -> dict[Wire, Ix]:
    """Integer wires that the graph uses whole as indices, each with the size that they must fit."""
    ranges: dict[Wire, Ix] = {}
    for wire in graph.wires:
        uses = zip(wire.operands[wire.op.indices], wire.targets, strict=False)
        ranges.update({x.wire: n for x, n in uses if not isinstance(x.wire.op, ops.Position) and covers(x)})
    return ranges
