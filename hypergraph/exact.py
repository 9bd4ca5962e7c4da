"""Exact constants, and the snapping of floating-point literals to them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import TypeAlias

import numpy as np


@dataclass(frozen=True)
class Irrational:
    """`sign(ratio) * |ratio| ** (1 / root) * π ** pi * ln(2) ** ln2`."""

    ratio: Fraction
    root: int = 1
    pi: Fraction = Fraction(0)
    ln2: int = 0

    def __post_init__(self) -> None:
        if self.root < 1 or self.ratio == 0:
            raise ValueError("an irrational constant needs a non-zero ratio and a positive root")

    def __float__(self) -> float:
        size = float(abs(self.ratio)) ** (1 / self.root) * math.pi ** float(self.pi) * math.log(2) ** self.ln2
        return math.copysign(size, self.ratio)

    def __str__(self) -> str:
        parts = [f"({abs(self.ratio)})^(1/{self.root})" if self.root > 1 else str(abs(self.ratio))]
        if self.pi:
            parts.append(f"π^({self.pi})")
        if self.ln2:
            parts.append(f"ln(2)^({self.ln2})")
        return ("-" if self.ratio < 0 else "") + "·".join(parts)


Exact: TypeAlias = Fraction | Irrational | float
"""A `float` here is only ever an infinity or NaN."""

_FAMILIES = [
    *((root, Fraction(0), 0) for root in (1, 2, 4, 3)),
    *((1, Fraction(power), 0) for power in (1, -1)),
    *((2, Fraction(power, 2), 0) for power in (1, -1)),
    *((root, Fraction(0), power) for root in (1, 2) for power in (1, -1)),
]


@lru_cache(1 << 12)
def snap(value: float, single: bool = False) -> Exact:
    """The simplest exact number within rounding of a float64 literal, or of a float32 one if `single`."""
    if not math.isfinite(value):
        return math.nan if math.isnan(value) else value
    if value == int(value):
        return Fraction(int(value))
    text = np.format_float_scientific(np.float32(value) if single else value, unique=True)
    digits = len(text.split("e")[0].strip("-").replace(".", "").rstrip("0"))
    if digits <= (5 if single else 10) or not 1e-9 < abs(value) < 1e9:
        return Fraction(text)
    # The candidates are kept sparse enough that an arbitrary literal is unlikely to be near one.
    tolerance, simplest = (1.2e-7, 1 << 10) if single else (5e-16, 1 << 26)
    for root, pi, ln2 in _FAMILIES:
        target = (abs(value) / math.pi ** float(pi) / math.log(2) ** ln2) ** root
        ratio = Fraction(target).limit_denominator(simplest)
        if ratio and ratio.numerator * ratio.denominator <= simplest:
            ratio = ratio if value > 0 else -ratio
            exact: Exact = ratio if root == 1 and not pi and not ln2 else Irrational(ratio, root, pi, ln2)
            if abs(float(exact) - value) <= tolerance * abs(value):
                return exact
    # A product such as 0.1 * 3 is a short decimal but for its last bit.
    short = Fraction(f"{value:.{4 if single else 11}e}")
    return short if abs(float(short) - value) <= tolerance * abs(value) else Fraction(text)


def times(a: Fraction | Irrational, b: Fraction | Irrational) -> Fraction | Irrational:
    if isinstance(a, Fraction) and isinstance(b, Fraction):
        return a * b
    if a == 0 or b == 0:
        return Fraction(0)
    x, y = (Irrational(value) if isinstance(value, Fraction) else value for value in (a, b))
    root = math.lcm(x.root, y.root)
    size = abs(x.ratio) ** (root // x.root) * abs(y.ratio) ** (root // y.root)
    return Irrational(size if x.ratio * y.ratio > 0 else -size, root, x.pi + y.pi, x.ln2 + y.ln2)


def reciprocal(value: Exact | None) -> Fraction | Irrational | None:
    """Of a finite number other than zero."""
    if isinstance(value, Irrational):
        return Irrational(1 / value.ratio, value.root, -value.pi, -value.ln2)
    return 1 / value if isinstance(value, Fraction) and value else None
