"""The datatypes and pointwise functions of a tile program, as operations on C vectors, and what each costs."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from functools import cache
from importlib import resources
from typing import NamedTuple

from hypergraph.dtypes import is_float
from rewrite.lowering.kernels.tiles import HALVES, Call, Literal, Obstacle, Reduction


class Spelling(NamedTuple):
    template: str
    cost: float = 1
    """For one vector, in multiply-adds."""


def _helper(name: str, cost: float, arity: int = 1) -> Spelling:
    return Spelling(f"{name}({', '.join(f'{{{k}}}' for k in range(arity))})", cost)


_ARITHMETIC = {"add": Spelling("{0} + {1}", 0.5), "mul": Spelling("{0} * {1}"), "neg": Spelling("-{0}", 0.5)}
_LARGER, _SMALLER = _helper("maximum_reals", 2, 2), _helper("minimum_reals", 2, 2)
_ON_REALS = {
    **_ARITHMETIC,
    **{"maximum": _LARGER, "clamp_min": _LARGER, "minimum": _SMALLER, "clamp_max": _SMALLER},
    **{"lt": Spelling("{0} < {1}"), "le": Spelling("{0} <= {1}"), "eq": Spelling("{0} == {1}")},
    **{"div": Spelling("{0} / {1}", 5), "recip": Spelling("1 / {0}", 5), "rsqrt": Spelling("1 / sqrt_reals({0})", 14)},
    **{name: _helper(f"{name}_reals", cost) for name, cost in (("abs", 0.5), ("floor", 5), ("sqrt", 9), ("log", 20))},
    **{name: _helper(f"{name}_reals", cost) for name, cost in (("weight", 12), ("exp", 16), ("expm1", 30))},
    **{name: _helper(f"{name}_reals", cost) for name, cost in (("tanh", 19), ("erf", 23), ("log1p", 28))},
    # These call the C library for each lane.
    **{"sin": _helper("sin_reals", 400), "cos": _helper("cos_reals", 400), "pow": _helper("pow_reals", 600, 2)},
    "elu": Spelling("where_reals({0} > 0, {0}, expm1_below_zero({0}))", 14),
    "sigmoid": Spelling("1 / logistic_divisor({0})", 14),
    "silu": Spelling("{0} / logistic_divisor({0})", 14),
    **{name: _helper(f"{name}_reals", cost) for name, cost in (("softplus", 26), ("tanh_softplus", 20))},
    "isnan": Spelling("{0} != {0}"),
    "where": _helper("where_reals", 1, 3),
    "relu": Spelling("at_least({0}, all_reals(0))", 0.5),
    "sign": Spelling("CONVERT(({0} < 0) - ({0} > 0), reals)", 3),
}
_LARGER, _SMALLER = _helper("maximum_integers", 8, 2), _helper("minimum_integers", 8, 2)
_ON_INTEGERS = {
    **{name: spelling._replace(cost=2) for name, spelling in _ARITHMETIC.items()},
    **{"maximum": _LARGER, "clamp_min": _LARGER, "minimum": _SMALLER, "clamp_max": _SMALLER},
    **{"lt": _helper("lt_integers", 5, 2), "eq": _helper("eq_integers", 5, 2)},
    "le": Spelling("~lt_integers({1}, {0})", 5),
    "where": _helper("where_integers", 4, 3),
    "abs": Spelling("maximum_integers({0}, -{0})", 8),
    "relu": Spelling("maximum_integers({0}, all_integers(0))", 8),
    "sign": Spelling("minimum_integers(maximum_integers({0}, all_integers(-1)), all_integers(1))", 16),
    **{f"bitwise_{name}": Spelling(f"{{0}} {sign} {{1}}") for name, sign in (("and", "&"), ("or", "|"), ("xor", "^"))},
    "floordiv": _helper("floordiv_integers", 60, 2),
    "mod": Spelling("{0} - floordiv_integers({0}, {1}) * {1}", 64),
}
_ON_FLAGS = {
    **{"and": Spelling("{0} & {1}", 0.5), "or": Spelling("{0} | {1}", 0.5), "not": Spelling("~{0}", 0.5)},
    **{"eq": Spelling("~({0} ^ {1})"), "where": _helper("where_flags", 1, 3)},
}
_SPELLINGS = {"reals": _ON_REALS, "integers": _ON_INTEGERS, "flags": _ON_FLAGS}
FUNCTIONS = frozenset(_ON_REALS)
_CONVERSIONS = {
    ("reals", "integers"): "CONVERT({0}, integers)",
    ("integers", "reals"): "CONVERT({0}, reals)",
    ("reals", "flags"): "{0} != 0",
    ("integers", "flags"): "~eq_integers({0}, all_integers(0))",
    ("flags", "reals"): "where_reals({0}, all_reals(1), all_reals(0))",
    ("flags", "integers"): "CONVERT(-{0}, integers)",
}
_BOUNDS = {"maximum": "at_least", "clamp_min": "at_least", "minimum": "at_most", "clamp_max": "at_most"}
"""For an operand that is a number."""
_NEUTRAL = {"add": 0, "mul": 1, "or": 0, "and": 1, "maximum": -math.inf, "minimum": math.inf}


def kind(dtype: str) -> str:
    """The vector type that holds a datatype. All the floats of a kernel are as wide as its widest."""
    return "reals" if is_float(dtype) else "flags" if dtype == "bool" else "integers"


def storage(dtype: str) -> str:
    """The name of a datatype in memory, clear of those that C has."""
    return {"bool": "boolean", "uint8": "unsigned8"}.get(dtype, dtype.replace("int", "signed"))


def number(value: float, dtype: str) -> str:
    """A vector with one number throughout."""
    if not is_float(dtype):
        text = "INT64_MIN" if value <= -(1 << 63) else "INT64_MAX" if value >= 1 << 63 else str(int(value))
    elif math.isfinite(value):
        # In a kernel that also has doubles, a float32 must still equal the literal that it equals in torch.
        text = repr(float(value)) if dtype == "float64" else f"(float){float(value)!r}"
    else:
        text = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"all_{kind(dtype)}({text})"


def neutral(reduction: Reduction) -> str:
    return number(_NEUTRAL[reduction.function], reduction.dtype)


def combining(reduction: Reduction) -> Spelling:
    return _narrowed(_SPELLINGS[kind(reduction.dtype)][reduction.function], reduction.dtype)


def spelling(call: Call) -> Spelling:
    given = call.operands[-1]
    if call.function == "cast":
        if kind(given.dtype) == kind(call.dtype):
            found = Spelling("{0}", 0)
        else:
            found = Spelling(_CONVERSIONS[kind(given.dtype), kind(call.dtype)], 3)
        is_rounded = call.dtype in HALVES or (call.dtype == "float32" and given.dtype not in HALVES)
        return _stored(found, call.dtype) if is_rounded else _narrowed(found, call.dtype)
    for k, x in enumerate(call.operands if call.function in _BOUNDS and is_float(call.dtype) else ()):
        if isinstance(x, Literal) and not math.isnan(x.value):
            return Spelling(f"{_BOUNDS[call.function]}({{{1 - k}}}, {{{k}}})", 0.5)
    is_safe = call.function not in ("floordiv", "mod") or (isinstance(given, Literal) and given.value not in (0, -1))
    if call.function not in _SPELLINGS[kind(given.dtype)] or not is_safe:
        raise Obstacle(f"a C kernel has no {call.function} of {given.dtype} that fits")
    return _narrowed(_SPELLINGS[kind(given.dtype)][call.function], call.dtype)


def _stored(spelt: Spelling, dtype: str) -> Spelling:
    """With the result rounded or wrapped as if it had been through memory."""
    name = storage(dtype)
    return Spelling(f"from_{name}(to_{name}({spelt.template}))", spelt.cost + (0 if dtype == "float32" else 6))


def _narrowed(spelt: Spelling, dtype: str) -> Spelling:
    return _stored(spelt, dtype) if kind(dtype) == "integers" and dtype != "int64" else spelt


@cache
def _paragraphs() -> list[str]:
    return resources.files(__package__).joinpath("vectors.h").read_text("ascii").strip().split("\n\n")


def header(kernels: Iterable[str]) -> str:
    """The paragraphs of vectors.h that some kernels use. A paragraph uses only those before it."""
    wanted = {name for text in kernels for name in re.findall(r"\w+", text)}
    kept: list[str] = []
    for paragraph in reversed(_paragraphs()):
        defined = set(re.findall(r"^(?:INLINE \w+|static \w+|#define) (\w+)", paragraph, re.MULTILINE))
        for name in re.findall(r"^ACCESS\((\w+)", paragraph):
            defined = {f"{prefix}_{name}" for prefix in ("load", "store", "from", "to")} | {f"{name}_t"}
        if not defined or not defined.isdisjoint(wanted):
            kept.insert(0, paragraph)
            wanted.update(re.findall(r"\w+", paragraph))
    return "\n\n".join(kept)
