"""pyncd's numerics as formulas of one entry. A formula is a nested tuple: `("Sigmoid", X)`, `("Integer", 2)`."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, TypeAlias

from hypergraph.errors import FormatError
from hypergraph.exact import Exact, Irrational
from hypergraph.terms.arrays import add, constant, elementwise, leaf, multiply, over, scale
from hypergraph.terms.term import Composed, Parallel, Rearrangement, Term

Formula: TypeAlias = tuple[Any, ...]

FIELDS = {
    "FreeInput": (),
    "Power": ("base", "exponent"),
    "Logarithm": ("base", "argument"),
    "Clamp": ("argument", "lower", "upper"),
    "LargerOf": ("first", "second"),
    **dict.fromkeys(
        ("Sigmoid", "RectifiedLinear", "IsPositive", "Sign", "AbsoluteValue", "SquareRoot", "CumulativeGaussian"),
        ("argument",),
    ),
}
"""The operands of each kind but `Addition` and `Multiplication`, which have a `content`."""

X: Formula = ("FreeInput",)
E: Formula = ("Constant", "EULER")
_CONSTANTS = {"EULER": math.e, "PI": math.pi, "INFINITY": math.inf}


def number(value: Exact | int) -> Formula:
    """There is no kind for floats, so a number is spelled with products and powers."""
    if isinstance(value, Irrational):
        bases = number(abs(value.ratio)), ("Constant", "PI"), ("Logarithm", E, number(2))
        powers = Fraction(1, value.root), value.pi, Fraction(value.ln2)
        parts = [("Power", base, number(power)) for base, power in zip(bases, powers, strict=True) if power]
        return ("Multiplication", number(1 if value.ratio > 0 else -1), *parts)
    if isinstance(value, float):
        if math.isnan(value):
            raise FormatError("pyncd cannot express NaN")
        return ("Multiplication", number(1 if value > 0 else -1), ("Constant", "INFINITY"))
    if value.denominator == 1:
        return ("Integer", int(value))
    return ("Multiplication", number(value.numerator), ("Power", number(value.denominator), number(-1)))


def _times(*parts: Formula) -> Formula:
    return ("Multiplication", *parts)


_CUBIC = ("Addition", X, _times(number(Fraction("0.044715")), ("Power", X, number(3))))
NAMED: dict[str, Formula] = {
    "exp": ("Power", E, X),
    "log": ("Logarithm", E, X),
    "recip": ("Power", X, number(-1)),
    "sqrt": ("SquareRoot", X),
    "rsqrt": ("Power", X, number(Fraction(-1, 2))),
    "abs": ("AbsoluteValue", X),
    "sign": ("Sign", X),
    "relu": ("RectifiedLinear", X),
    "sigmoid": ("Sigmoid", X),
    "silu": _times(X, ("Sigmoid", X)),
    "gelu": _times(X, ("CumulativeGaussian", X)),
    "tanh": ("Addition", _times(number(2), ("Sigmoid", _times(number(2), X))), number(-1)),
    "softplus": ("Logarithm", E, ("Addition", number(1), ("Power", E, X))),
    "gelu_tanh": _times(X, ("Sigmoid", _times(number(Irrational(Fraction(8), 2, Fraction(-1, 2))), _CUBIC))),
}
_NAMES = {formula: name for name, formula in NAMED.items()}


def value_of(formula: Formula) -> Fraction | float | None:
    """The number that a formula is, if it holds no entry and no free size."""
    kind, *parts = formula
    if kind in ("Integer", "Constant"):
        return Fraction(parts[0]) if kind == "Integer" else _CONSTANTS[parts[0]]
    if kind not in ("Addition", "Multiplication", "Power", "SquareRoot", "Logarithm"):
        return None
    values = [value for part in parts if (value := value_of(part)) is not None]
    if len(values) < len(parts):
        return None
    try:
        if kind in ("Addition", "Multiplication"):
            result = sum(values, Fraction(0)) if kind == "Addition" else math.prod(values, start=Fraction(1))
        elif kind == "Power" and all(isinstance(v, Fraction) for v in values) and values[1] in range(-64, 65):
            result = values[0] ** int(values[1])
        elif kind == "Logarithm":
            result = math.log(values[1]) / math.log(values[0])
        else:
            result = math.pow(values[0], values[1] if kind == "Power" else 0.5)
    except (ArithmeticError, ValueError) as error:
        raise FormatError(f"a {kind} of constants has no value: {error}") from None
    if isinstance(result, Fraction) and max(abs(result.numerator), result.denominator).bit_length() > 1000:
        raise FormatError("a constant is too large")
    return result


def function_of(formula: Formula) -> Term:
    """A term from the entry to the formula's value."""
    kind, *parts = formula
    if formula in _NAMES:
        return elementwise(_NAMES[formula])
    if kind == "FreeInput":
        return Rearrangement((0,), 1)
    if (value := parts[0] if kind == "Size" else value_of(formula)) is not None:
        return Composed((Rearrangement((), 1), constant(value)))
    if kind == "Power" and value_of(parts[1]) == -1:
        return Composed((function_of(parts[0]), elementwise("recip")))
    if (kind, *parts[:-1], X) in _NAMES and kind != "Multiplication":
        return Composed((function_of(parts[-1]), elementwise(_NAMES[kind, *parts[:-1], X])))
    match kind:
        case "Addition":
            last = [add(len(parts))]
        case "Multiplication":
            last = [multiply(len(parts))]
        case "Power" | "LargerOf":
            last = [elementwise("pow" if kind == "Power" else "maximum")]
        case "Clamp":
            last = [elementwise("clamp_min"), elementwise("clamp_max")]
        case "Logarithm":
            last = [elementwise("log") * elementwise("log"), elementwise("recip"), multiply()]
        case "IsPositive":
            step = leaf("cast", [over("bool")], [over("real")])
            last = [Parallel((constant(0), Rearrangement((0,), 1))), elementwise("lt"), step]
        case _:
            last = [scale(2, -0.5), elementwise("erf"), constant(1), add(), scale(0.5)]
    return Composed((Rearrangement((0,) * len(parts), 1), Parallel(tuple(map(function_of, parts))), *last))
