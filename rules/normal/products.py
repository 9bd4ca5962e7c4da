"""Products in which a sum meets its own reciprocal. Multiplied out, the two would never cancel."""

from __future__ import annotations

from functools import lru_cache

from rules.normal import algebra as al
from rules.normal import functions as fn
from rules.normal.terms import ALWAYS, ONE, Factor, Poly, factor


def product(*parts: Poly) -> Poly:
    result = ONE
    for p in parts:
        result = _cancelled(result, p) or _cancelled(p, result) or al.mul(result, p)
    return result


def reduced(p: Poly) -> Poly:
    """`p`, with what it sums cancelled against a denominator that all its terms share."""
    if len(p.terms) <= 8 and (below := _denominators(p)) and _is_sum(p):
        outside, base = _split(p)
        return al.times(outside, [(base, 1)]) if base in below else p
    return p


def _cancelled(total: Poly, other: Poly) -> Poly | None:
    if not _is_sum(total) or not (below := _denominators(other)) or not other.is_finite:
        return None
    outside, base = _split(total)
    return al.mul(outside, al.times(other, [(base, 1)])) if base in below else None


def _is_sum(p: Poly) -> bool:
    return p.is_finite and (len(p.terms) > 1 or any(t.bound for t, _ in p.terms))


def _denominators(p: Poly) -> set[Factor]:
    return {f for t, _ in p.terms for f, e in t.powers if f.name == "base" and e <= -1 and f.symbols <= p.symbols}


@lru_cache(1 << 12)
def _split(p: Poly) -> tuple[Poly, Factor]:
    """`p` as one term times a sum."""
    c, common, rest = fn.content(p, lambda f, e: e == int(e) or fn.is_positive(f, e))
    return al.scale(al.monomial(ALWAYS, common), c), factor("base", rest)
