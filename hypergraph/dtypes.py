"""Datatypes, named as torch and numpy name them."""

from __future__ import annotations

from fractions import Fraction

BITS = {
    "bool": 8,
    **{f"int{n}": n for n in (8, 16, 32, 64)},
    **{f"uint{n}": n for n in (8, 16, 32, 64)},
    **{f"float{n}": n for n in (16, 32, 64)},
    "bfloat16": 16,
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"), 8),
    # Only opaque calls take or give these: elsewhere a complex array is a pair of real ones.
    "complex64": 64,
    "complex128": 128,
}

LOWEST = {
    "float16": Fraction(-65504),
    "bfloat16": Fraction(-(2**128 - 2**120)),
    "float32": Fraction(-(2**128 - 2**104)),
    "float64": Fraction(-(2**1024 - 2**971)),
}
"""`finfo.min` of the floats that stand for the reals. Narrower ones really round."""


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def numpy_dtype(dtype: str) -> str:
    """What the reference evaluator computes in."""
    if is_float(dtype):
        return "float64"
    return "complex128" if "complex" in dtype else dtype
