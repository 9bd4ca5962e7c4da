"""Every pointwise function, with its reference value, its spelling in each backend and its price."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hypergraph.dtypes import is_float, is_integer


@dataclass(frozen=True)
class Pointwise:
    """`torch` and `triton` are templates over the operands. Arity 0 is two or more, folded from the left."""

    arity: int
    numpy: Callable[..., Any]
    torch: str
    triton: str | None = None
    flops: int = 1
    on: Literal["float", "integer", "number", "bool", "any"] = "float"
    test: bool = False

    def takes(self, dtype: str) -> bool:
        kinds = {"float": is_float(dtype), "integer": is_integer(dtype), "bool": dtype == "bool"}
        return kinds.get(self.on, self.on == "any" or dtype != "bool")


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *xs: functools.reduce(function, xs)


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _gelu_tanh(x: Any) -> Any:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


_erf = np.vectorize(math.erf, otypes=[np.float64])
_MAXIMUM = "tl.maximum({0}, {1}, tl.PropagateNan.ALL)"
_MINIMUM = "tl.minimum({0}, {1}, tl.PropagateNan.ALL)"
_GELU_TANH = "{0} * tl.sigmoid(1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0}))"
# Near zero these take a series, as the plain formula cancels.
_EXPM1 = "tl.where(tl.abs({0}) < 0.03, {0} * (1 + {0} * (1 / 2 + {0} * (1 / 6 + {0} / 24))), tl.exp({0}) - 1)"
_TANH = "tl.where(tl.abs({0}) < 0.04, {0} * (1 - {0} * {0} * (1 / 3)), 1 - 2 / (tl.exp2(2.8853900817779268 * {0}) + 1))"
_LOG1P = "tl.where(tl.abs({0}) < 0.03, {0} * (1 - {0} * (1 / 2 - {0} * (1 / 3 - {0} / 4))), tl.log(1 + {0}))"

POINTWISE: dict[str, Pointwise] = {
    # "copy" makes a reindexing into a wire of its own; "detach" also stops the gradient.
    "copy": Pointwise(1, lambda x: x, "{0}", "{0}", 0, "any"),
    "detach": Pointwise(1, lambda x: x, "{0}.detach()", "{0}", 0, "any"),
    "add": Pointwise(0, _folded(np.add), "{0} + {1}", "{0} + {1}", 1, "number"),
    "maximum": Pointwise(0, _folded(np.maximum), "torch.maximum({0}, {1})", _MAXIMUM, 1, "number"),
    "minimum": Pointwise(0, _folded(np.minimum), "torch.minimum({0}, {1})", _MINIMUM, 1, "number"),
    # As "maximum" and "minimum", except that at a tie the whole gradient goes to the first operand.
    "clamp_min": Pointwise(2, np.maximum, "torch.clamp_min({0}, {1})", _MAXIMUM, 1, "number"),
    "clamp_max": Pointwise(2, np.minimum, "torch.clamp_max({0}, {1})", _MINIMUM, 1, "number"),
    "where": Pointwise(3, np.where, "torch.where({0}, {1}, {2})", "tl.where({0}, {1}, {2})", 1, "any"),
    "lt": Pointwise(2, np.less, "{0} < {1}", "{0} < {1}", 1, "number", test=True),
    "le": Pointwise(2, np.less_equal, "{0} <= {1}", "{0} <= {1}", 1, "number", test=True),
    "eq": Pointwise(2, np.equal, "{0} == {1}", "{0} == {1}", 1, "any", test=True),
    "isnan": Pointwise(1, np.isnan, "torch.isnan({0})", "{0} != {0}", test=True),
    "and": Pointwise(0, _folded(np.logical_and), "{0} & {1}", "{0} & {1}", 1, "bool"),
    "or": Pointwise(0, _folded(np.logical_or), "{0} | {1}", "{0} | {1}", 1, "bool"),
    "not": Pointwise(1, np.logical_not, "~{0}", "~{0}", 1, "bool"),
    "floordiv": Pointwise(2, np.floor_divide, "{0} // {1}", None, 4, "number"),
    "mod": Pointwise(2, np.mod, "{0} % {1}", None, 4, "number"),
    "abs": Pointwise(1, np.abs, "torch.abs({0})", "tl.abs({0})", 1, "number"),
    "sign": Pointwise(1, np.sign, "torch.sign({0})", "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)", 1, "number"),
    "floor": Pointwise(1, np.floor, "torch.floor({0})", "tl.floor({0})"),
    "round": Pointwise(1, np.round, "torch.round({0})"),
    "recip": Pointwise(1, lambda x: 1 / x, "torch.reciprocal({0})", "1.0 / {0}", 4),
    "sqrt": Pointwise(1, np.sqrt, "torch.sqrt({0})", "tl.sqrt({0})", 4),
    "rsqrt": Pointwise(1, lambda x: 1 / np.sqrt(x), "torch.rsqrt({0})", "tl.rsqrt({0})", 4),
    "pow": Pointwise(2, np.power, "torch.pow({0}, {1})", None, 20, "number"),
    "exp": Pointwise(1, np.exp, "torch.exp({0})", "tl.exp({0})", 8),
    "expm1": Pointwise(1, np.expm1, "torch.expm1({0})", _EXPM1, 12),
    "log": Pointwise(1, np.log, "torch.log({0})", "tl.log({0})", 10),
    "log1p": Pointwise(1, np.log1p, "torch.log1p({0})", _LOG1P, 12),
    "sin": Pointwise(1, np.sin, "torch.sin({0})", "tl.sin({0})", 12),
    "cos": Pointwise(1, np.cos, "torch.cos({0})", "tl.cos({0})", 12),
    "erf": Pointwise(1, _erf, "torch.erf({0})", "tl.erf({0})", 12),
    "tanh": Pointwise(1, np.tanh, "torch.tanh({0})", _TANH, 16),
    "sigmoid": Pointwise(1, _sigmoid, "torch.sigmoid({0})", "tl.sigmoid({0})", 12),
    "relu": Pointwise(1, lambda x: np.maximum(x, 0), "torch.relu({0})", "tl.where({0} < 0, 0, {0})", 1, "number"),
    "silu": Pointwise(1, lambda x: x * _sigmoid(x), "F.silu({0})", "{0} * tl.sigmoid({0})", 12),
    "elu": Pointwise(
        1,
        lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
        "F.elu({0})",
        "tl.where({0} > 0, {0}, " + _EXPM1 + ")",
        12,
    ),
    "softplus": Pointwise(
        1,
        lambda x: np.logaddexp(0, x),
        "F.softplus({0})",
        "tl.maximum({0}, 0.0) + " + _LOG1P.format("tl.exp(-tl.abs({0}))"),
        20,
    ),
    "gelu": Pointwise(
        1,
        lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
        "F.gelu({0})",
        "0.5 * {0} * (1.0 + tl.erf({0} * 0.7071067811865476))",
        16,
    ),
    "gelu_tanh": Pointwise(1, _gelu_tanh, 'F.gelu({0}, approximate="tanh")', _GELU_TANH, 20),
}
