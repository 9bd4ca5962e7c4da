"""Which signs and infinities the entries of a wire can have, under the normal form's total reading."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.definitions import unfold
from hypergraph.dtypes import BITS, LOWEST, is_float, is_integer
from hypergraph.exact import Irrational
from hypergraph.index import interval, nonnegative, positions
from hypergraph.wire import Array, Wire, walk

Signs: TypeAlias = frozenset[int]
"""Out of −2 for −∞, −1, 0, 1, and 2 for +∞."""

POSITIVE: Signs = frozenset([1])
NONNEGATIVE: Signs = frozenset([0, 1])
NONZERO: Signs = frozenset([-1, 1])
FINITE: Signs = frozenset([-1, 0, 1])
ANY: Signs = FINITE | {-2, 2}
NAMED: dict[str, Signs] = {
    "positive": POSITIVE,
    "nonnegative": NONNEGATIVE,
    "negative": frozenset([-1]),
    "nonpositive": frozenset([-1, 0]),
    "nonzero": NONZERO,
}

# The signs of a function's value at −∞, below zero, at zero, above zero and at +∞.
_UNARY: dict[str, tuple[set[int], ...]] = {
    **dict.fromkeys(("copy", "detach"), ({-2}, {-1}, {0}, {1}, {2})),
    **dict.fromkeys(("tanh", "erf", "sign"), ({-1}, {-1}, {0}, {1}, {1})),
    **dict.fromkeys(("silu", "gelu", "gelu_tanh"), ({0}, {-1}, {0}, {1}, {2})),
    **dict.fromkeys(("elu", "expm1"), ({-1}, {-1}, {0}, {1}, {2})),
    **dict.fromkeys(("exp", "softplus"), ({0}, {1}, {1}, {1}, {2})),
    **dict.fromkeys(("sin", "cos"), ({-1, 0, 1},) * 5),
    **dict.fromkeys(("floor", "round"), ({-2}, {-1, 0}, {0}, {0, 1}, {2})),
    "sigmoid": ({0}, {1}, {1}, {1}, {1}),
    "abs": ({2}, {1}, {0}, {1}, {2}),
    "relu": ({0}, {0}, {0}, {1}, {2}),
    "recip": ({0}, {-1}, {0}, {1}, {0}),
    "sqrt": ({0}, {0}, {0}, {1}, {2}),
    "rsqrt": ({0}, {0}, {0}, {1}, {0}),
    "log": ({0}, {0}, {-2}, {-1, 0, 1}, {2}),
    "log1p": ({0}, {-2, -1, 0}, {0}, {1}, {2}),
}


def sum_signs(a: Signs, b: Signs) -> Signs:
    def of(x: int, y: int) -> Signs:
        if abs(x) == 2 or abs(y) == 2:
            return frozenset([-2 if -2 in (x, y) else 2])
        return FINITE if x * y < 0 else frozenset([x or y])

    return frozenset[int]().union(*(of(x, y) for x in a for y in b))


def _product(a: Signs, b: Signs) -> Signs:
    return frozenset(max(-2, min(2, x * y)) for x in a for y in b)


def _pairwise(choose: Callable[[int, int], int]) -> Callable[[Signs, Signs], Signs]:
    return lambda a, b: frozenset(choose(x, y) for x in a for y in b)


_FOLDS = {
    "add": sum_signs,
    **dict.fromkeys(("maximum", "clamp_min"), _pairwise(max)),
    **dict.fromkeys(("minimum", "clamp_max"), _pairwise(min)),
}


def wraps(dtype: str) -> bool:
    """Whether arithmetic in a datatype is too narrow to be read as exact."""
    return dtype not in LOWEST and dtype != "bool" and not (dtype.startswith("int") and BITS[dtype] >= 32)


def keeps_value(source: str, target: str) -> bool:
    """Whether a cast is read as the identity."""
    if target in LOWEST:
        return "complex" not in source
    widens = is_integer(source) and BITS[source] < BITS[target] and not target.startswith("uint")
    return is_integer(target) and (source == "bool" or widens)


class SignAnalysis:
    """Inputs, weights and the results of opaque calls are finite. `facts` may say more about any leaf."""

    def __init__(self, facts: Mapping[Wire, Signs] | None = None) -> None:
        self._facts = dict(facts or {})
        self._known = dict(self._facts)

    def given(self, more: Mapping[Wire, Signs]) -> SignAnalysis:
        """An analysis that also knows about some leaves that this one has not met, or about carries."""
        child = SignAnalysis({**self._facts, **more})
        child._known = {
            w: s for w, s in self._known.items() if not w.in_loop
        } | child._known
        return child

    def read(self, x: Array) -> Signs:
        if isinstance(x.wire.op, ops.Position) and x.dtype != "bool":
            low, high = interval(x.index[0])
            return frozenset(s for s, fits in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if fits)
        return self.of(x.wire)

    def of(self, root: Wire) -> Signs:
        if root not in self._known:
            for wire in walk([root], lambda w: w in self._known or isinstance(w.op, ops.Scan)):
                if wire not in self._known:
                    found = self._derive(wire)
                    self._known[wire] = found if is_float(wire.dtype) else found & FINITE or FINITE
        return self._known[root]

    def carries(self, scan: Wire) -> dict[Wire, Signs]:
        """The signs that each carry keeps through all steps."""
        op = scan.op
        assert isinstance(op, ops.Scan)
        first, following = scan.operands[: op.carries], scan.operands[op.carries : 2 * op.carries]
        state = {Wire(ops.Carry(x.type, op.start, k)): self.read(x) for k, x in enumerate(first)}
        while True:
            body = self.given(state)
            grown = {slot: state[slot] | body.read(x) for slot, x in zip(state, following, strict=True)}
            if grown == state:
                return state
            state = grown

    def _derive(self, wire: Wire) -> Signs:
        op = wire.op
        if wire.dtype == "bool":
            return NONNEGATIVE
        if isinstance(op, ops.Scan):
            state = self.carries(wire)
            if wire.port < op.carries:
                return list(state.values())[wire.port]
            return self.given(state).read(wire.operands[op.carries + wire.port])
        inner = [self.read(x) for x in wire.operands]
        if wraps(wire.dtype) and inner:
            return ANY
        match op:
            case ops.Constant(value=value):
                size = value.ratio if isinstance(value, Irrational) else value
                return ANY if size != size else frozenset([((size > 0) - (size < 0)) * (1 + (abs(size) == math.inf))])
            case ops.Table(data=data):
                if data is None:
                    return FINITE
                tests = [data == -math.inf, data < 0, data == 0, data > 0, data == math.inf]
                return frozenset(s for s, test in zip(range(-2, 3), tests, strict=True) if test.any()) or FINITE
            case ops.Draw(name=name):
                return FINITE if name == "normal" else NONNEGATIVE
            case ops.Carry():
                return ANY
            case ops.Map(name="add") if _is_below_peak(wire):
                # This keeps a masked softmax finite, and with it every later layer.
                return _map("add", inner) - {1, 2}
            case ops.Map(name="pow") if not is_float(wire.dtype):
                return FINITE
            case ops.Map(name=name):
                return _map(name, inner)
            case ops.Cast():
                return inner[0] if keeps_value(wire.operands[0].dtype, wire.dtype) else FINITE
            case ops.Contract():
                return self._contract(wire)
            case ops.Reduce(name=name):
                empty = not all(nonnegative(n - 1) for n in wire.operands[0].shape[wire.degree :])
                if name == "prod":
                    return inner[0] | {1} if inner[0] <= NONNEGATIVE else FINITE if inner[0] <= FINITE else ANY
                return inner[0] | {-2 if name == "max" else 2} if empty else inner[0]
            case ops.Concat():
                return frozenset[int]().union(*inner)
            case ops.Gather():
                return inner[0]
            case ops.Scatter(add=add):
                return inner[0] | (sum_signs(inner[0], sum_signs(inner[2], inner[2])) if add else inner[2])
            case ops.TopK():
                return NONNEGATIVE
            case ops.Defined():
                return self.read(unfold(wire))
        return FINITE

    def _contract(self, wire: Wire) -> Signs:
        found = POSITIVE
        for x in dict.fromkeys(wire.operands):
            own = self.read(x)
            found = _product(found, own if wire.operands.count(x) % 2 else frozenset(map(abs, own)))
        targets = wire.operands[0].shape[wire.degree :]
        found = sum_signs(found, found) if targets else found
        return found if all(nonnegative(n - 1) for n in targets) else found | {0}


def _is_below_peak(total: Wire) -> bool:
    """Whether a sum is `x − m`, where `m` is a maximum that `x` takes part in."""
    x, negated = total.operands[0], total.operands[-1]
    product = negated.wire
    if (
        len(total.operands) != 2
        or product.op != ops.Contract()
        or [y.rank for y in product.operands] != [product.degree] * 2
    ):
        return False
    pending = [negated.over(product.operands[1])] * (value_of(product.operands[0]) == -1)
    for _ in range(16):
        if not pending:
            break
        peak = pending.pop()
        op, operands = peak.wire.op, peak.wire.operands
        if peak == x:
            return True
        if isinstance(op, ops.Map) and op.name in ("copy", "detach", "maximum", "clamp_min"):
            pending += [peak.over(y) for y in operands]
        elif op == ops.Reduce("max") and (row := operands[0]).wire is x.wire and row.rank == peak.wire.degree + 1:
            along = (p for p, n in zip(positions(x.shape), x.shape, strict=True) if n == row.shape[-1])
            if any(row.at((*peak.index, p)) == x.index for p in along):
                return True
    return False


def _map(name: str, inner: list[Signs]) -> Signs:
    if name in _UNARY:
        return frozenset[int]().union(*(_UNARY[name][s + 2] for s in inner[0]))
    if name in _FOLDS:
        return functools.reduce(_FOLDS[name], inner)
    if name == "where":
        return inner[1] | inner[2]
    if not all(s <= FINITE for s in inner):
        return ANY
    return POSITIVE if name == "pow" and inner[0] == POSITIVE else FINITE
