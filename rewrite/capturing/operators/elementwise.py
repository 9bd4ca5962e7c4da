"""Arithmetic, comparisons, logic and activations. Type promotion becomes explicit casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch

from hypergraph import build as b
from hypergraph.dtypes import BITS, is_float, is_integer
from hypergraph.ops import POINTWISE
from hypergraph.wire import Array
from rewrite.capturing import private
from rewrite.capturing.operators.registry import Call, handles, require, widened
from rewrite.capturing.positional import combine, convert, negate, select
from rewrite.capturing.sizes import dtype_name

_MAX_PRODUCT = 8
_f = b.pointwise


def _promoted(call: Call, *operands: Any) -> list[Array]:
    """The first two arguments in the datatype that torch computes in, which an in-place call may then narrow."""
    examples = [
        1 if isinstance(x, torch.SymInt) else 1.0 if isinstance(x, torch.SymFloat) else x
        for x in list(call.examples.values())[:2]
    ]
    plain: list[Any] = [
        torch.empty([1] * x.dim(), dtype=x.dtype, device="meta") if torch.is_tensor(x) else x for x in examples
    ]
    return [call.array(x, dtype_name(torch.result_type(*plain))) for x in operands]


def _exact_arithmetic(x: Array) -> None:
    """Narrow integers wrap around in ordinary use, and narrow floats round."""
    require(BITS[x.dtype] >= (32 if is_integer(x.dtype) else 16) and x.dtype[0] != "u")


def minus(x: Array) -> Array:
    return combine("mul", b.constant(-1, x.dtype), x)


@handles("add sub subtract rsub")
def _add(call: Call, x: Any, y: Any, *, alpha: Any = 1) -> Array:
    x, y = _promoted(call, x, y)[:: -1 if call.name == "rsub" else 1]
    if x.dtype == "bool":
        require(alpha == 1)
        return _f("or", x, y)
    _exact_arithmetic(x)
    y = combine("mul", y, call.array(alpha, y.dtype))
    return call.array(combine("add", x, y if call.name == "add" else minus(y)))


@handles("mul multiply")
def _mul(call: Call, x: Any, y: Any) -> Array:
    x, y = _promoted(call, x, y)
    if x.dtype == "bool":
        return _f("and", x, y)
    _exact_arithmetic(x)
    return call.array(combine("mul", x, y))


@handles("neg negative", "linear")
def _neg(call: Call, x: Array) -> Array:
    _exact_arithmetic(x)
    return minus(x)


@handles("div divide true_divide floor_divide")
def _div(call: Call, x: Any, y: Any, *, rounding_mode: str | None = None) -> Array:
    if call.name != "floor_divide" and rounding_mode is None:
        x, y = _promoted(call, x, y) if private.schema(call.op).is_mutable else (call.array(x), call.array(y))
        return call.array(b.divide(x, y))
    x, y = _promoted(call, x, y)
    _exact_arithmetic(x)
    x, y = call.context.detach(x), call.context.detach(y)
    if rounding_mode != "trunc" or _never_negative(x, y):
        return call.array(_f("floordiv", x, y))
    if is_float(x.dtype):
        # torch rounds this quotient before it truncates it, and the one that it floors not at all.
        return call.array(_truncated(b.divide(x, y)))
    return call.array(b.mul(_f("sign", x), _f("sign", y), _f("floordiv", _f("abs", x), _f("abs", y))))


def _never_negative(*xs: Array) -> bool:
    return all(b.expression_of(x) is not None and b.value_of(_f("le", 0, x)) == 1 for x in xs)


@handles("remainder fmod")
def _remainder(call: Call, x: Any, y: Any) -> Array:
    x, y = _promoted(call, x, y)
    _exact_arithmetic(x)
    if call.name == "remainder" or _never_negative(x, y):
        return call.array(_f("mod", x, y))
    return call.array(b.where(_f("lt", x, 0), minus(_f("mod", minus(x), _f("abs", y))), _f("mod", x, _f("abs", y))))


def power(x: Array, exponent: Array) -> Array:
    n = b.value_of(exponent)
    x = b.broadcast(x, exponent)[0]
    if n == 0:
        return b.constant(1, x.dtype, x.shape)
    if isinstance(n, Fraction) and n.denominator == 1 and abs(n) <= _MAX_PRODUCT and (n > 0 or is_float(x.dtype)):
        raised = b.mul(*[x] * abs(n.numerator))
        return raised if n > 0 else _f("recip", raised)
    if n in (0.5, -0.5):
        return _f("sqrt" if n == 0.5 else "rsqrt", x)
    return _f("pow", x, exponent)


@handles("pow square")
def _pow(call: Call, x: Any, exponent: Any = 2) -> Array:
    _exact_arithmetic(call.array(x))
    return power(call.array(x), call.array(exponent))


@handles("lt le gt ge eq ne less less_equal greater greater_equal not_equal")
def _compare(call: Call, x: Any, y: Any) -> Array:
    names = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"}
    name = names.get(call.name, call.name)
    x, y = _promoted(call, x, y)[:: -1 if name in ("gt", "ge") else 1]
    if name in ("eq", "ne"):
        same = select(x, y, negate(y)) if x.dtype == "bool" else combine("eq", x, y)
        return call.array(same if name == "eq" else negate(same))
    if x.dtype == "bool":
        return call.array(_f("and" if name in ("lt", "gt") else "or", negate(x), y))
    return call.array(combine("lt" if name in ("lt", "gt") else "le", x, y))


@handles("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(call: Call, condition: Array, yes: Any, no: Any) -> Array:
    return select(convert(condition, "bool"), call.array(yes), call.array(no))


@handles("masked_fill")
def _masked_fill(call: Call, x: Array, mask: Array, value: Any) -> Array:
    return select(convert(mask, "bool"), call.array(value), x)


@handles("maximum minimum max.other min.other")
def _extreme(call: Call, x: Array, y: Array) -> Array:
    names = ("or", "and") if call.dtype == "bool" else ("maximum", "minimum")
    return _f(names[call.name.startswith("min")], call.array(x), call.array(y))


@handles("clamp clip clamp_min clamp_max")
def _clamp(call: Call, x: Array, *, min: Any = None, max: Any = None) -> Array:
    x = call.array(x)
    shares = clamp_shares_ties() and any(torch.is_tensor(call.examples.get(bound)) for bound in ("min", "max"))
    x = x if min is None else _f("maximum" if shares else "clamp_min", x, call.array(min))
    return x if max is None else _f("minimum" if shares else "clamp_max", x, call.array(max))


def clamp_shares_ties() -> bool:
    """From torch 2.14, a clamp shares the gradient at a tie with a tensor bound, and passes none at a number."""
    return bool(torch.__version__ >= "2.14")


@handles("hardtanh relu6")
def _hardtanh(call: Call, x: Array, low: Any = 0, high: Any = 6) -> Array:
    # Unlike clamp, it passes no gradient at its corners.
    return _f("clamp_max", call.array(high), _f("relu", x) if low == 0 else _f("clamp_min", call.array(low), x))


_RECORDS = {operator: name for name, function in POINTWISE.items() for operator in function.aten.split()}


@handles(" ".join(_RECORDS))
def _recorded(call: Call, x: Any, y: Any = None, z: Any = None) -> Array:
    """The operators that the records of the pointwise functions name."""
    name = _RECORDS[call.name]
    operands = [call.array(operand) for operand in (x, y, z) if operand is not None]
    if name in ("floor", "round") and not is_float(call.dtype):
        return operands[0]
    return _f(name, *operands)


def _softplus(x: Array) -> Array:
    return _f("softplus", x)


def _truncated(x: Array) -> Array:
    return b.mul(_f("sign", x), _f("floor", _f("abs", x)))


def _sinc(x: Array) -> Array:
    is_zero = _f("eq", x, 0)
    angle = b.mul(b.where(is_zero, 1, x), math.pi)
    return b.where(is_zero, 1, b.div(_f("sin", angle), angle))


def _hardsigmoid(x: Array) -> Array:
    return b.divide(_f("clamp_max", 6, _f("relu", b.add(x, 3))), 6)


_FORMULAS: dict[str, Callable[[Array], Array]] = {
    "sgn": lambda x: _f("sign", x),
    "ceil": lambda x: minus(_f("floor", minus(x))),
    "trunc": _truncated,
    "frac": lambda x: b.sub(x, _truncated(x)),
    "sinc": _sinc,
    "log_sigmoid": lambda x: minus(_softplus(minus(x))),
    "mish": lambda x: b.mul(x, _f("tanh", _softplus(x))),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: b.mul(x, _hardsigmoid(x)),
}


@handles(" ".join(_FORMULAS))
def _formula(call: Call, x: Array) -> Array:
    if call.name in ("ceil", "trunc") and not is_float(x.dtype):
        return x
    one_step = call.name == "sgn"
    return call.array(_FORMULAS[call.name](call.array(x) if one_step else widened(call.array(x))))


@handles("round.decimals")
def _round_to(call: Call, x: Array, *, decimals: int) -> Array:
    require(is_float(x.dtype) and abs(decimals) <= 10)
    x, unit = widened(x), 10 ** abs(decimals)
    if decimals < 0:
        return call.array(b.mul(_f("round", b.divide(x, unit)), unit))
    return call.array(b.divide(_f("round", b.mul(x, unit)), unit))


@handles("fmax fmin")
def _extreme_of_numbers(call: Call, x: Array, y: Array) -> Array:
    require(is_float(call.dtype))
    x, y = call.array(x), call.array(y)
    is_first = _f("le", y, x) if call.name == "fmax" else _f("le", x, y)
    return b.where(_f("or", is_first, _f("isnan", y)), x, y)


@handles("heaviside")
def _heaviside(call: Call, x: Array, at_zero: Array) -> Array:
    require(x.dtype != "bool")
    return b.where(_f("eq", x, 0), call.context.detach(at_zero), call.array(_f("lt", 0, x)))


@handles("gelu")
def _gelu(call: Call, x: Array, *, approximate: str) -> Array:
    return _f("gelu" if approximate == "none" else "gelu_tanh", x)


@handles("leaky_relu")
def _leaky_relu(call: Call, x: Array, slope: Any) -> Array:
    return b.where(_f("lt", 0, x), x, b.mul(x, call.array(slope)))


@handles("prelu")
def _prelu(call: Call, x: Array, slopes: Array) -> Array:
    return _leaky_relu(call, x, slopes.reshape([*slopes.shape[:1], *[1] * (x.rank - 2)] if x.rank > 1 else []))


@handles("elu")
def _elu(call: Call, x: Array, alpha: Any, scale: Any, input_scale: Any) -> Array:
    if alpha == input_scale == 1:
        return combine("mul", _f("elu", x), call.array(scale))
    require(input_scale > 0)
    below = b.mul(_f("elu", combine("mul", x, call.array(input_scale))), call.array(alpha))
    return combine("mul", b.where(_f("lt", 0, x), x, below), call.array(scale))


@handles("celu")
def _celu(call: Call, x: Array, alpha: Any) -> Array:
    return _elu(call, x, alpha, 1, 1 / alpha)


@handles("selu")
def _selu(call: Call, x: Array) -> Array:
    return _elu(call, x, 1.6732632423543772, 1.0507009873554805, 1)


@handles("softplus")
def _softplus_call(call: Call, x: Array, beta: Any, threshold: Any) -> Array:
    scaled = combine("mul", x, call.array(beta))
    smooth = _softplus(scaled) if beta == 1 else b.div(_softplus(scaled), call.array(beta))
    if threshold < 20:
        return b.where(_f("lt", call.array(threshold), scaled), x, smooth)
    call.context.note(f"softplus is read as log(1 + exp(x)) beyond its threshold of {threshold:g} too")
    return smooth


@handles("threshold")
def _threshold(call: Call, x: Array, limit: Any, value: Any) -> Array:
    return b.where(_f("le", x, call.array(limit)), call.array(value), x)


@handles("hardshrink softshrink")
def _shrink(call: Call, x: Array, width: Any) -> Array:
    kept = x if call.name == "hardshrink" else b.sub(x, b.mul(_f("sign", x), call.array(width)))
    return b.where(_f("le", _f("abs", x), call.array(width)), 0, kept)


@handles("isnan isinf isfinite isneginf isposinf")
def _classify(call: Call, x: Array) -> Array:
    if not is_float(x.dtype):
        return b.constant(int(call.name == "isfinite"), "bool", x.shape)
    if call.name in ("isneginf", "isposinf"):
        return _f("eq", x, math.inf if call.name == "isposinf" else -math.inf)
    if call.name == "isnan":
        return _f("isnan", x)
    return _f("eq" if call.name == "isinf" else "lt", _f("abs", x), math.inf)


@handles("nan_to_num")
def _nan_to_num(call: Call, x: Array, nan: Any, high: Any, low: Any) -> Array:
    if not is_float(x.dtype):
        return x
    most = torch.finfo(getattr(torch, x.dtype)).max
    result = b.where(_f("eq", x, -math.inf), call.array(-most if low is None else low), x)
    result = b.where(_f("eq", x, math.inf), call.array(most if high is None else high), result)
    return b.where(_f("isnan", x), call.array(nan or 0), result)
