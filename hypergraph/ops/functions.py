"""Every pointwise function. One entry here serves capture, the checker, the cost model and every backend."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from hypergraph.dtypes import is_float, is_integer
from hypergraph.exact import Irrational
from hypergraph.ops.formula import COTANGENT as G
from hypergraph.ops.formula import RESULT, Formula, X, Y, call, where
from hypergraph.signs import ANY, FINITE, NONNEGATIVE, Signs

INF = math.inf


@dataclass(frozen=True)
class Pointwise:
    """The spellings are templates over the operands. Arity 0 is two or more, folded from the left."""

    arity: int
    numpy: Callable[..., Any]
    torch: str
    triton: str | None = None
    flops: int = 1
    on: Literal["float", "integer", "number", "bool", "any"] = "float"
    _: KW_ONLY
    aten: str = ""
    """The torch operators that are this function of their arguments, and nothing more."""
    infix: str = ""
    """The sign between its operands in a printed formula. Without one it is printed as a call."""
    in_place: str | None = None
    """The spelling in torch that overwrites the first operand."""
    numbers: tuple[int, ...] = ()
    """The operands that torch also takes as Python numbers."""
    definition: Formula | None = None
    """The same function over the reals, in simpler ones. The checker trusts it."""
    recipe: Formula | None = None
    """A formula that is accurate in floats, for a kernel whose language has no spelling."""
    derivative: tuple[Formula | None, ...] = ()
    """The gradient for each operand, as torch has it at ties and kinks. None passes no gradient."""
    signs: tuple[set[int], ...] = ()
    """Of a function of one operand: its signs at −∞, below zero, at zero, above zero and at +∞."""
    domain: Signs = ANY
    """The signs that the first operand has wherever the result is defined."""
    partial: bool = False
    """Whether finite operands can give an infinity or NaN, by leaving the domain or by overflow."""
    slope: int = 0
    """1 if it rises strictly throughout its domain, and −1 if it falls strictly on each side of zero."""
    parity: int = 0
    """1 if it is even, and −1 if it is odd."""
    values: Mapping[float, Fraction | float] = field(default_factory=dict)
    """Exact values at some points."""
    absorbs: float | None = None
    """A value of any one operand that is then the result too."""
    selects: slice | None = None
    extreme: int = 0
    commutes: bool = False
    jumps: bool = False
    """These four are described in `Op`."""
    test: bool = False
    """Whether the result is a boolean."""
    rounding: Literal["none", "relative", "cancels"] = "relative"
    """How its rounding error scales: with the result, or with the operand if it subtracts inside."""
    family: str = "exp and log"
    """The laws that a proof names when a step changes this function."""

    def takes(self, dtype: str) -> bool:
        kinds = {"float": is_float(dtype), "integer": is_integer(dtype), "bool": dtype == "bool"}
        return kinds.get(self.on, self.on == "any" or dtype != "bool")

    @property
    def is_positive(self) -> bool:
        """Whether every finite operand gives a result above zero."""
        return self.signs[1:4] == ({1}, {1}, {1})


POINTWISE: dict[str, Pointwise] = {}


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *xs: functools.reduce(function, xs)


def _method(name: str, numpy: Callable[..., Any], triton: str | None, flops: int, **columns: Any) -> None:
    """Enter a function of one operand that torch knows by the same name."""
    columns = {"aten": name, "in_place": f"{{0}}.{name}_()", **columns}
    POINTWISE[name] = Pointwise(1, numpy, f"torch.{name}({{0}})", triton, flops, **columns)


_exp, _log, _sqrt, _abs, _sigmoid = (functools.partial(call, name) for name in "exp log sqrt abs sigmoid".split())
_LN2 = Irrational(Fraction(1), ln2=1)
_LOG2_E = Irrational(Fraction(1), ln2=-1)
_ROOT_HALF = Irrational(Fraction(1, 2), 2)
_ROOT_TWO_OVER_PI = Irrational(Fraction(2), 2, Fraction(-1, 2))

_KEEPS_SIGN = ({-2}, {-1}, {0}, {1}, {2})
_SATURATES = ({-1}, {-1}, {0}, {1}, {1})
_LIKE_EXP = ({0}, {1}, {1}, {1}, {2})
_LIKE_EXPM1 = ({-1}, {-1}, {0}, {1}, {2})
_LIKE_LOG = ({0}, {0}, {-2}, {-1, 0, 1}, {2})
_GATED = ({0}, {-1}, {0}, {1}, {2})
_ROUNDED = ({-2}, {-1, 0}, {0}, {0, 1}, {2})
_WAVE = (set(FINITE),) * 5
_NOT_BELOW_ZERO = NONNEGATIVE | {2}

# Copies, sums and choices. "copy" makes a reindexing into a wire of its own; "detach" also stops the gradient.

_copy = functools.partial(
    Pointwise, flops=0, on="any", definition=X, signs=_KEEPS_SIGN, slope=1, selects=slice(None), rounding="none"
)
POINTWISE["copy"] = _copy(1, lambda x: x, "{0}", "{0}", derivative=(G,), family="")
POINTWISE["detach"] = _copy(1, lambda x: x, "{0}.detach()", "{0}", derivative=(None,), family="")
POINTWISE["add"] = Pointwise(
    0, _folded(np.add), "{0} + {1}", "{0} + {1}", 1, "number",
    derivative=(G, G), absorbs=-INF, commutes=True, family="distributivity",
)  # fmt: skip
POINTWISE["where"] = Pointwise(
    3, np.where, "torch.where({0}, {1}, {2})", "tl.where({0}, {1}, {2})", 1, "any",
    derivative=(None, where(X, G, 0), where(X, 0, G)), selects=slice(1, None), rounding="none", family="selection",
)  # fmt: skip

# Maxima. At a tie, "maximum" and "minimum" share the gradient out, and a clamp gives it all to the first operand.

_extreme = functools.partial(Pointwise, on="number", selects=slice(None), rounding="none", family="maxima")
_larger = functools.partial(_extreme, triton="tl.maximum({0}, {1}, tl.PropagateNan.ALL)", extreme=1)
_smaller = functools.partial(_extreme, triton="tl.minimum({0}, {1}, tl.PropagateNan.ALL)", extreme=-1, absorbs=-INF)
_SHARE = where(call("eq", X, Y), G / 2, G)
POINTWISE["maximum"] = _larger(
    0, _folded(np.maximum), "torch.maximum({0}, {1})",
    derivative=(where(X < Y, 0, _SHARE), where(Y < X, 0, _SHARE)),
)  # fmt: skip
POINTWISE["minimum"] = _smaller(
    0, _folded(np.minimum), "torch.minimum({0}, {1})",
    derivative=(where(Y < X, 0, _SHARE), where(X < Y, 0, _SHARE)),
)  # fmt: skip
POINTWISE["clamp_min"] = _larger(
    2, np.maximum, "torch.clamp_min({0}, {1})", in_place="{0}.clamp_min_({1})", numbers=(1,),
    derivative=(where(Y <= X, G, 0), where(X < Y, G, 0)),
)  # fmt: skip
POINTWISE["clamp_max"] = _smaller(
    2, np.minimum, "torch.clamp_max({0}, {1})", in_place="{0}.clamp_max_({1})", numbers=(1,),
    derivative=(where(X <= Y, G, 0), where(Y < X, G, 0)),
)  # fmt: skip
_method(
    "relu", lambda x: np.maximum(x, 0), "tl.where({0} < 0, 0, {0})", 1, on="number",
    derivative=(where(X <= 0, 0, G),), signs=({0}, {0}, {0}, {1}, {2}), rounding="none", family="maxima",
)  # fmt: skip
_method(
    "abs", np.abs, "tl.abs({0})", 1, on="number", aten="abs absolute",
    definition=call("relu", X) + call("relu", -X), derivative=(G * call("sign", X),),
    signs=({2}, {1}, {0}, {1}, {2}), parity=1, rounding="none", family="maxima",
)  # fmt: skip

# Tests and logic.

_logic = functools.partial(Pointwise, rounding="none", family="selection")
_comparison = functools.partial(_logic, numbers=(0, 1), test=True, jumps=True)
POINTWISE["lt"] = _comparison(2, np.less, "{0} < {1}", "{0} < {1}", on="number", infix="<")
POINTWISE["le"] = _comparison(2, np.less_equal, "{0} <= {1}", "{0} <= {1}", on="number", infix="≤")
POINTWISE["eq"] = _comparison(2, np.equal, "{0} == {1}", "{0} == {1}", on="any", infix="==", commutes=True)
POINTWISE["isnan"] = _logic(1, np.isnan, "torch.isnan({0})", "{0} != {0}", test=True)
_connective = functools.partial(_logic, on="bool", commutes=True)
POINTWISE["and"] = _connective(0, _folded(np.logical_and), "{0} & {1}", "{0} & {1}", infix="and", absorbs=0)
POINTWISE["or"] = _connective(0, _folded(np.logical_or), "{0} | {1}", "{0} | {1}", infix="or", absorbs=1)
POINTWISE["not"] = _logic(1, np.logical_not, "~{0}", "~{0}", on="bool")
_bits = functools.partial(Pointwise, on="integer", commutes=True, jumps=True, rounding="none", family="")
POINTWISE["bitwise_and"] = _bits(2, np.bitwise_and, "{0} & {1}", "{0} & {1}", absorbs=0)
POINTWISE["bitwise_or"] = _bits(2, np.bitwise_or, "{0} | {1}", "{0} | {1}")
POINTWISE["bitwise_xor"] = _bits(2, np.bitwise_xor, "{0} ^ {1}", "{0} ^ {1}")

# Steps.

_STEP = {"derivative": (None,), "jumps": True, "rounding": "none"}
_method("floor", np.floor, "tl.floor({0})", 1, signs=_ROUNDED, values={0: 0}, family="", **_STEP)
_BELOW = call("floor", X)
_IS_EVEN = call("eq", 2 * call("floor", _BELOW / 2), _BELOW)
_method(
    "round", np.round, None, 1, signs=_ROUNDED, parity=-1, values={0: 0}, family="", **_STEP,
    recipe=where(call("or", X < _BELOW + 0.5, call("and", X <= _BELOW + 0.5, _IS_EVEN)), _BELOW, -call("floor", -X)),
)  # fmt: skip
_method(
    "sign", np.sign, "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)", 1, on="number",
    signs=_SATURATES, parity=-1, family="maxima", **_STEP,
)  # fmt: skip
_division = functools.partial(Pointwise, flops=4, on="number", numbers=(1,), partial=True, jumps=True, family="")
POINTWISE["floordiv"] = _division(2, np.floor_divide, "{0} // {1}", infix="//", derivative=(None, None))
POINTWISE["mod"] = _division(
    2, np.mod, "{0} % {1}", infix="%", derivative=(G, -G * call("floordiv", X, Y)), rounding="cancels"
)

# Powers.

POINTWISE["recip"] = Pointwise(
    1, lambda x: 1 / x, "torch.reciprocal({0})", "1.0 / {0}", 4, aten="reciprocal", in_place="{0}.reciprocal_()",
    derivative=(-G * (RESULT * RESULT),), signs=({0}, {-1}, {0}, {1}, {0}), domain=ANY - {0}, partial=True,
    slope=-1, parity=-1, values={-INF: 0}, family="powers",
)  # fmt: skip
_method(
    "sqrt", np.sqrt, "tl.sqrt({0})", 4, derivative=(G / (2 * RESULT),), signs=({0}, {0}, {0}, {1}, {2}),
    domain=_NOT_BELOW_ZERO, partial=True, slope=1, values={0: 0}, family="powers",
)  # fmt: skip
_method(
    "rsqrt", lambda x: 1 / np.sqrt(x), "tl.rsqrt({0})", 4, derivative=(-G / 2 * (RESULT * RESULT * RESULT),),
    signs=({0}, {0}, {0}, {1}, {0}), domain=frozenset([1, 2]), partial=True, slope=-1, family="powers",
)  # fmt: skip
POINTWISE["pow"] = Pointwise(
    2, np.power, "torch.pow({0}, {1})", None, 20, "number", in_place="{0}.pow_({1})", numbers=(1,),
    derivative=(
        where(call("eq", Y, 0), 0, G * (Y * call("pow", X, Y - 1))),
        G * where(call("and", call("eq", X, 0), Y >= 0), 0, RESULT * _log(X)),
    ),
    partial=True, family="powers",
)  # fmt: skip

# Exponentials and logarithms. Near zero, Triton takes a series where the plain formula cancels.

_EXPM1 = "tl.where(tl.abs({0}) < 0.03, {0} * (1 + {0} * (1 / 2 + {0} * (1 / 6 + {0} / 24))), tl.exp({0}) - 1)"
_LOG1P = "tl.where(tl.abs({0}) < 0.03, {0} * (1 - {0} * (1 / 2 - {0} * (1 / 3 - {0} / 4))), tl.log(1 + {0}))"
_EXPONENTIAL = {"signs": _LIKE_EXP, "partial": True, "slope": 1, "values": {-INF: 0, 0: 1}}
_LOGARITHM = {"signs": _LIKE_LOG, "domain": _NOT_BELOW_ZERO, "partial": True, "slope": 1, "values": {0: -INF, 1: 0}}
_method("exp", np.exp, "tl.exp({0})", 8, derivative=(G * RESULT,), **_EXPONENTIAL)
_method("exp2", np.exp2, "tl.exp2({0})", 8, definition=_exp(X * _LN2), derivative=(G * RESULT * _LN2,), **_EXPONENTIAL)
_method("log", np.log, "tl.log({0})", 10, derivative=(G / X,), **_LOGARITHM)
_method("log2", np.log2, "tl.log2({0})", 10, definition=_log(X) * _LOG2_E, derivative=(G / (X * _LN2),), **_LOGARITHM)
_method("log10", np.log10, None, 10, definition=_log(X) / _log(10), derivative=(G / (X * _log(10)),), **_LOGARITHM)
_method(
    "expm1", np.expm1, _EXPM1, 12, definition=_exp(X) - 1, derivative=(G * (RESULT + 1),),
    signs=_LIKE_EXPM1, partial=True, slope=1, values={0: 0},
)  # fmt: skip
_method(
    "log1p", np.log1p, _LOG1P, 12, definition=_log(1 + X), derivative=(G / (1 + X),),
    signs=({0}, {-2, -1, 0}, {0}, {1}, {2}), partial=True, slope=1, values={0: 0},
)  # fmt: skip
_SIZE = _abs(X)
_method(
    "asinh", np.arcsinh, None, 30, aten="asinh arcsinh",
    definition=where(call("eq", X, -INF), X, _log(X + _sqrt(X * X + 1))),
    recipe=call("sign", X)
    * where(_SIZE < 2**27, call("log1p", _SIZE + X * X / (1 + _sqrt(1 + X * X))), _log(_SIZE) + _LN2),
    derivative=(G * call("rsqrt", X * X + 1),), signs=_KEEPS_SIGN, slope=1, parity=-1, values={0: 0},
)  # fmt: skip
_method(
    "sinh", np.sinh, None, 20, definition=(_exp(X) - _exp(-X)) / 2, recipe=(call("expm1", X) - call("expm1", -X)) / 2,
    derivative=(G * call("cosh", X),), signs=_KEEPS_SIGN, partial=True, slope=1, parity=-1, values={0: 0},
)  # fmt: skip
_method(
    "cosh", np.cosh, None, 20, definition=(_exp(X) + _exp(-X)) / 2, derivative=(G * call("sinh", X),),
    signs=({2}, {1}, {1}, {1}, {2}), partial=True, parity=1, values={0: 1},
)  # fmt: skip
_method(
    "atanh", np.arctanh, None, 24, aten="atanh arctanh", definition=(call("log1p", X) - call("log1p", -X)) / 2,
    derivative=(G / (1 - X * X),), partial=True, parity=-1, values={0: 0},
)  # fmt: skip

# Angles.


def _angle(y: Formula, x: Formula) -> Formula:
    """`atan2`, by three steps of Newton's method from the angle along the square `|x| + |y| = 1`."""

    def has_minus(v: Formula) -> Formula:
        return v + 1 / v < 0  # The reciprocal tells the two zeros apart.

    def scaled(v: Formula, at_origin: Formula | int) -> Formula:
        longest = call("maximum", _abs(y), _abs(x))
        finite = where(call("eq", longest, 0), at_origin, v / longest)
        return where(call("eq", _abs(v), INF), call("sign", v), finite)

    up, across = scaled(_abs(y), 0), scaled(x, where(has_minus(x), -1, 1))
    angle = (1 - across / (up + _abs(across))) * Irrational(Fraction(1, 2), pi=Fraction(1))
    for _ in range(3):
        sine, cosine = call("sin", angle), call("cos", angle)
        angle = angle + (up * cosine - across * sine) / (across * cosine + up * sine)
    return where(has_minus(y), -angle, angle)


_TRIGONOMETRIC = {"signs": _WAVE, "family": "angle sums"}
_method("sin", np.sin, "tl.sin({0})", 12, derivative=(G * call("cos", X),), parity=-1, values={0: 0}, **_TRIGONOMETRIC)
_method("cos", np.cos, "tl.cos({0})", 12, derivative=(-G * call("sin", X),), parity=1, values={0: 1}, **_TRIGONOMETRIC)
_OVER_SQUARES = where(call("eq", X * X + Y * Y, 0), 0, G / (X * X + Y * Y))
POINTWISE["atan2"] = Pointwise(
    2, np.arctan2, "torch.atan2({0}, {1})", None, 60, aten="atan2 arctan2", recipe=_angle(X, Y),
    derivative=(_OVER_SQUARES * Y, -_OVER_SQUARES * X), jumps=True, family="angle sums",
)  # fmt: skip
_method(
    "tan", np.tan, None, 24, definition=call("sin", X) / call("cos", X), derivative=(G * (1 + RESULT * RESULT),),
    parity=-1, values={0: 0}, **_TRIGONOMETRIC,
)  # fmt: skip
_OTHER_LEG = _sqrt((1 - X) * (1 + X))
_method(
    "atan", np.arctan, None, 60, aten="atan arctan", definition=call("atan2", X, 1), derivative=(G / (1 + X * X),),
    signs=_SATURATES, slope=1, parity=-1, values={0: 0}, family="angle sums",
)  # fmt: skip
_method(
    "asin", np.arcsin, None, 60, aten="asin arcsin", definition=call("atan2", X, _OTHER_LEG),
    derivative=(G / _OTHER_LEG,), partial=True, parity=-1, values={0: 0}, family="angle sums",
)  # fmt: skip
_method(
    "acos", np.arccos, None, 60, aten="acos arccos", definition=call("atan2", _OTHER_LEG, X),
    derivative=(-G / _OTHER_LEG,), partial=True, values={1: 0}, family="angle sums",
)  # fmt: skip

# Activations.


def _logistic(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


_erf = np.vectorize(math.erf, otypes=[np.float64])
_TANH = "tl.where(tl.abs({0}) < 0.04, {0} * (1 - {0} * {0} * (1 / 3)), 1 - 2 / (tl.exp2(2.8853900817779268 * {0}) + 1))"
_method(
    "erf", _erf, "tl.erf({0})", 12, derivative=(G * _exp(-(X * X)) * Irrational(Fraction(4), 2, Fraction(-1, 2)),),
    signs=_SATURATES, slope=1, parity=-1, values={-INF: -1, 0: 0, INF: 1},
)  # fmt: skip
# Far out, `1 - erf` cancels, and Laplace's continued fraction does not.
_FRACTION = functools.reduce(lambda rest, k: X + Fraction(k, 2) / rest, range(30, 0, -1), X)
_ONE_OVER_ROOT_PI = Irrational(Fraction(1), 2, Fraction(-1, 2))
_method(
    "erfc", np.vectorize(math.erfc, otypes=[np.float64]), None, 40, aten="erfc special_erfc",
    definition=1 - call("erf", X),
    recipe=where(X < 2, 1 - call("erf", X), _exp(-(X * X)) * _ONE_OVER_ROOT_PI / _FRACTION),
    derivative=(-2 * G * _exp(-(X * X)) * _ONE_OVER_ROOT_PI,), signs=({1}, {1}, {1}, {1}, {0}), values={0: 1},
)  # fmt: skip
_method(
    "sigmoid", _logistic, "tl.sigmoid({0})", 12, definition=1 / (1 + _exp(-X)),
    derivative=(G * RESULT * (1 - RESULT),), signs=({0}, {1}, {1}, {1}, {1}), slope=1,
    values={-INF: 0, 0: Fraction(1, 2)},
)  # fmt: skip
_method(
    "tanh", np.tanh, _TANH, 16, definition=2 * _sigmoid(2 * X) - 1, derivative=(G * (1 - RESULT * RESULT),),
    signs=_SATURATES, slope=1, parity=-1, values={0: 0},
)  # fmt: skip
POINTWISE["silu"] = Pointwise(
    1, lambda x: x * _logistic(x), "F.silu({0})", "{0} * tl.sigmoid({0})", 12,
    aten="silu", in_place="F.silu({0}, inplace=True)", definition=X * _sigmoid(X),
    derivative=(G * _sigmoid(X) * (1 + X * (1 - _sigmoid(X))),), signs=_GATED, values={0: 0},
)  # fmt: skip
POINTWISE["elu"] = Pointwise(
    1, lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))), "F.elu({0})", f"tl.where({{0}} > 0, {{0}}, {_EXPM1})",
    12, in_place="F.elu({0}, inplace=True)", definition=where(X > 0, X, call("expm1", X)),
    derivative=(where(X <= 0, G * _exp(X), G),), signs=_LIKE_EXPM1, slope=1, values={0: 0},
)  # fmt: skip
POINTWISE["softplus"] = Pointwise(
    1, lambda x: np.logaddexp(0, x), "F.softplus({0})",
    "tl.maximum({0}, 0.0) + " + _LOG1P.format("tl.exp(-tl.abs({0}))"), 20,
    definition=_log(1 + _exp(X)), recipe=call("relu", X) + call("log1p", _exp(-_abs(X))),
    derivative=(G * _sigmoid(X),), signs=_LIKE_EXP, slope=1, values={-INF: 0},
)  # fmt: skip
_NORMAL_BELOW = (1 + call("erf", X * _ROOT_HALF)) / 2
POINTWISE["gelu"] = Pointwise(
    1, lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))), "F.gelu({0})",
    "0.5 * {0} * (1.0 + tl.erf({0} * 0.7071067811865476))", 16, definition=X * _NORMAL_BELOW,
    derivative=(G * (_NORMAL_BELOW + X * _exp(X * X / -2) * _ROOT_TWO_OVER_PI / 2),),
    signs=_GATED, values={0: 0}, rounding="cancels",
)  # fmt: skip
_CUBIC = 0.044715
_GATE = call("tanh", (X + X * X * X * _CUBIC) * _ROOT_TWO_OVER_PI)
POINTWISE["gelu_tanh"] = Pointwise(
    1, lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + _CUBIC * x**3))), 'F.gelu({0}, approximate="tanh")',
    "{0} * tl.sigmoid(1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0}))", 20, definition=X / 2 * (1 + _GATE),
    derivative=(G / 2 * (1 + _GATE + X * (1 - _GATE * _GATE) * (1 + X * X * 3 * _CUBIC) * _ROOT_TWO_OVER_PI),),
    signs=_GATED, values={0: 0}, rounding="cancels",
)  # fmt: skip
