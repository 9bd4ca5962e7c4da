"""The closed forms of a loop's carries. Each rests on an invariant, so none depends on the number of steps.

A step gives each carry its next value, as a term in the carries' present ones. With `g` free of the carry itself:

    c ← g                       the last g
    c ← c + g,  max(c, g), ...  the first value, and the sum or maximum of every g so far
    c ← c·exp(k(m − m′)) + g    where m′ = max(m, …) is a running maximum and g = G·exp(−k m′), with G free of both.
                                Then c·exp(k m) grows by G in each step, so c = c₀·exp(k(m₀ − m)) + Σ G·exp(−k m).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TypeAlias

from hypergraph import index as ix
from hypergraph.index import Ix, Symbol
from rewrite.lifting import terms as t
from rewrite.lifting.errors import Unroll
from rewrite.lifting.terms import FALSE, MINUS_INF, ONE, TRUE, ZERO, Term

Slope: TypeAlias = dict[tuple[Term, ...], Fraction]
"""A polynomial: each product of factors, with its coefficient."""

_NEWEST = t.node("newest", "float")
"""Stands for m′ while the invariant is checked."""


@dataclass(eq=False)
class Carry:
    """A variable that a loop updates. `variables` are those of the loops around it, its counter and its lanes."""

    name: str
    variables: tuple[Symbol, ...]
    first: Term
    loop: str
    following: Term = ZERO
    closed: Term = ZERO
    """Its value at the start of a step."""
    stand_in: Term = field(init=False)

    def __post_init__(self) -> None:
        self.stand_in = t.node("carry", self.first.kind, index=[v.ix for v in self.variables], attribute=self)

    def __str__(self) -> str:
        return self.name

    def at(self, use: Term, value: Term) -> Term:
        """`value`, at the position of a stand-in."""
        return t.substitute(value, dict(zip(self.variables, use.index, strict=True)))


@dataclass(frozen=True)
class Steps:
    """The first `count` steps of a loop, which are those whose `counter` makes `taken` true."""

    counter: Symbol
    count: Ix
    taken: Callable[[Ix], Term]

    def over(self, reduction: str, g: Term, source: str, outside: Term = ZERO) -> Term:
        """The reduction of `g` over the steps. `outside` takes the place of m′."""
        step = t.fresh(f"{self.counter.name}_", t.extent(self.counter), g.symbols | outside.symbols)
        g = _replaced(t.substitute(g, {self.counter: step}), _NEWEST, outside)
        return t.reduce(
            reduction, t.variables_of([step]), t.where(self.taken(step), g, t.identity(reduction, g.kind)), source
        )


def close(carries: Sequence[Carry], whole: Steps, source: str) -> list[Term]:
    """Give each carry its closed form, and return their values after the loop."""
    counter = whole.counter
    so_far = Steps(counter, counter.ix, lambda step: t.holds(counter.ix - 1 - step))
    done: set[Carry] = set()
    while ready := [c for c in carries if c not in done and _carries_in(c.following) & set(carries) <= {c, *done}]:
        done.update(ready)
    for carry in carries:
        if carry not in done:
            raise Unroll(source, f"{carry.name.partition('@')[0]} and another variable feed each other")
        carry.closed = _after(carry, so_far, source)
    return [_after(carry, whole, source) for carry in carries]


def _carries_in(term: Term) -> set[Carry]:
    return {x.attribute for x in t.subterms(term, lambda x: "carry" in x.ops) if x.op == "carry"}


def _replaced(term: Term, old: Term, new: Term) -> Term:
    return t.rewriter(lambda x: new if x is old else None, [old.op])(term)


def _after(carry: Carry, steps: Steps, source: str) -> Term:
    following, first = carry.following, carry.first
    if carry not in _carries_in(following):
        last = t.substitute(following, {steps.counter: steps.count - 1})
        return t.where(steps.taken(0), last, first)
    for reduction in t.REDUCTIONS:
        if (g := _operand(reduction, following, carry)) is None:
            continue
        if reduction == "sum" and g.kind == "int" and steps.counter not in g.symbols:
            return t.integer(first.ix + steps.count * g.ix)
        return t.combine(reduction, first, steps.over(reduction, g, following.source), following.source)
    if first.kind == "float" and (rescaled := _rescaled(carry, steps)) is not None:
        return rescaled
    raise Unroll(source, f"no invariant was found for {carry.name.partition('@')[0]}")


def _operand(reduction: str, term: Term, carry: Carry) -> Term | None:
    """`g`, if the term combines the carry with a `g` that is free of it."""
    if term is carry.stand_in:
        return t.identity(reduction, term.kind)
    if term.kind == "int" and reduction == "sum":
        stride = t.integer(term.ix - carry.stand_in.ix)
        return None if carry in _carries_in(stride) else stride
    if term.op == "where" and carry not in _carries_in(term.args[0]):
        yes, no = (_operand(reduction, x, carry) for x in term.args[1:])
        return yes and no and t.where(term.args[0], yes, no, term.source)
    if (term := t.bare(term)).op == t.REDUCTIONS[reduction]:
        for inner, other in (term.args, term.args[::-1]):
            if carry not in _carries_in(other) and (g := _operand(reduction, inner, carry)) is not None:
                return t.combine(reduction, g, other, term.source)
    return None


def _affine(term: Term, carry: Carry) -> tuple[Term, Term] | None:
    """`(a, g)` with `term = a · carry + g`."""
    if term is carry.stand_in:
        return ONE, ZERO
    for inner, other in (term.args, term.args[::-1]) if term.op in ("add", "mul") else ():
        if carry not in _carries_in(other) and (line := _affine(inner, carry)) is not None:
            a, g = line
            if term.op == "add":
                return a, t.add(g, other, term.source)
            return t.mul(a, other, term.source), g if g is ZERO else t.mul(g, other, term.source)
    return None


def _rescaled(carry: Carry, steps: Steps) -> Term | None:
    runs, following = _unless_skipped(carry)
    line = _affine(following, carry)
    if line is None or line[0].op != "exp":
        return None
    fade, g = line
    for old in (x for x in t.subterms(fade) if x.op == "carry" and x.attribute.loop == carry.loop):
        peak: Carry = old.attribute
        peak_runs, higher = _unless_skipped(peak)
        rise = _operand("max", higher, peak)
        if rise is None or old.symbols - set(carry.variables) or peak.at(old, peak_runs) is not runs:
            continue
        rise, newest = peak.at(old, rise), peak.at(old, higher)
        shift = _shift(fade, newest)
        exponent, summand = (_replaced(x, shift, _NEWEST) for x in (fade.args[0], g))
        slope = _slope(exponent, _NEWEST)
        if not slope or not _is_difference(exponent, old, slope) or _degree(summand) != slope:
            continue
        if peak in _carries_in(summand) or any(steps.counter in x.symbols for factors in slope for x in factors):
            continue
        start, reached = peak.at(old, peak.first), peak.at(old, _after(peak, steps, carry.loop))
        # −∞ − (−∞) is NaN, so the maximum has to be finite from the first step on. A guard may make up for that.
        at_first = t.substitute(t.every([runs, _is_finite(rise)]), {steps.counter: 0})
        always = FALSE if runs is TRUE else steps.over("min", t.some([t.negation(runs), _is_finite(rise)]), "")
        finite = t.some([_is_finite(start), at_first, always])
        if shift is not newest and _vanishes_with(rise, summand):
            reached, finite = _replaced(shift, newest, reached), TRUE
        faded = t.function("exp", _replaced(_replaced(exponent, old, start), _NEWEST, reached), source=fade.source)
        added = steps.over("sum", t.where(runs, summand, ZERO), g.source, reached)
        total = t.add(t.mul(carry.first, faded, g.source), added, g.source)
        # With a finite start, the closed form holds for no steps too.
        begun = TRUE if _is_finite(start) is TRUE else steps.taken(0) if runs is TRUE else steps.over("max", runs, "")
        return t.where(begun, t.node("provided", "float", [finite, total], attribute=carry.loop), carry.first)
    return None


def _unless_skipped(carry: Carry) -> tuple[Term, Term]:
    """The condition under which a step changes a carry, and its next value in that case."""
    step = carry.following
    if (
        step.op == "where"
        and step.args[2] is carry.stand_in
        and all(c.loop != carry.loop for c in _carries_in(step.args[0]))
    ):
        return step.args[0], step.args[1]
    return TRUE, step


def _shift(fade: Term, newest: Term) -> Term:
    """What the step takes off its scores: the new maximum, or `where(maximum == −∞, 0, maximum)`."""
    empty = {t.compare("eq", newest, MINUS_INF), t.negation(t.compare("lt", MINUS_INF, newest))}
    for x in t.subterms(fade):
        for test, stand_by, usual in (x.args, (t.negation(x.args[0]), *x.args[:0:-1])) if x.op == "where" else ():
            if test in empty and usual is newest and isinstance(stand_by.value, Fraction):
                return x
    return newest


def _vanishes_with(rise: Term, summand: Term) -> bool:
    """Whether a step adds nothing when the maximum of its scores is −∞."""
    if rise.op != "max" or len(rise.bound) != 1 or summand.op != "sum" or len(summand.bound) != 1:
        return False
    if t.extent(rise.bound[0]) != t.extent(summand.bound[0]):
        return False
    score = t.substitute(rise.args[0], {rise.bound[0]: summand.bound[0].ix})
    body = _replaced(summand.args[0], score, MINUS_INF)
    return any(x is ZERO for x in (body, *(body.args if body.op == "mul" else ())))


def _is_finite(x: Term) -> Term:
    """A condition under which no mask makes `x` minus infinity."""
    if x.op == "constant":
        return FALSE if x.infinite else TRUE
    if x.op == "where":
        return t.where(x.args[0], _is_finite(x.args[1]), _is_finite(x.args[2]))
    if x.op == "max":
        ends = [dict.fromkeys(x.bound, 0), {v: t.extent(v) - 1 for v in x.bound}]
        return t.some(t.substitute(_is_finite(x.args[0]), end) for end in ends)
    if x.op == "maximum":
        return t.some(map(_is_finite, x.args))
    if x.op == "carry":
        return t.node("finite", "bool", [x])
    return t.every(map(_is_finite, x.args)) if x.op in ("add", "mul", "minimum") else TRUE


def finiteness(test: Term) -> Term:
    """A test on the carry of an outer loop, once that is known."""
    return _is_finite(test.args[0])


def _holds(term: Term, leaf: Term) -> bool:
    return any(x is leaf for x in t.subterms(term, lambda x: leaf.op in x.ops))


def _sum(a: Slope | None, b: Slope | None) -> Slope | None:
    if a is None or b is None:
        return None
    return {k: c for k in a | b if (c := a.get(k, Fraction(0)) + b.get(k, 0))}


def _slope(term: Term, leaf: Term) -> Slope | None:
    """The coefficient of a leaf, if the term is linear in it."""
    if term is leaf:
        return {(): Fraction(1)}
    if not _holds(term, leaf):
        return {}
    if term.op == "add":
        return _sum(*(_slope(x, leaf) for x in term.args))
    for inner, other in (term.args, term.args[::-1]) if term.op == "mul" else ():
        if not _holds(other, leaf) and (slope := _slope(inner, leaf)) is not None:
            if isinstance(other.value, Fraction):
                return {k: c * other.value for k, c in slope.items()}
            return {tuple(sorted((*k, other), key=lambda x: x.key)): c for k, c in slope.items()}
    return None


def _is_difference(exponent: Term, old: Term, slope: Slope) -> bool:
    """Whether the exponent is `slope · (m′ − m)` and no more."""
    rest = _replaced(_replaced(exponent, old, ZERO), _NEWEST, ZERO)
    return _sum(slope, _slope(exponent, old)) == {} and _is_zero(rest)


def _is_zero(x: Term) -> bool:
    return x is ZERO or (x.op in ("add", "mul") and (all if x.op == "add" else any)(map(_is_zero, x.args)))


def _degree(term: Term) -> Slope | None:
    """`k`, if the term is `exp(k m′)` times something that is free of m′."""
    if "newest" not in term.ops:
        return {}
    if term.op == "exp":
        return _slope(term.args[0], _NEWEST)
    if term.op == "mul":
        return _sum(*map(_degree, term.args))
    if term.op in ("sum", "add") or (term.op == "where" and "newest" not in term.args[0].ops):
        degrees = [_degree(x) for x in term.args if x.kind == "float" and x is not ZERO]
        return degrees[0] if all(d == degrees[0] for d in degrees) else None
    return None


def trips(start: Ix, stop: Ix, step: int) -> Ix:
    """The length of a range, or something negative."""
    return ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)


def most_trips(start: Ix, stop: Ix, step: int) -> float:
    """The greatest length of a range. It is infinite if the data decide it."""
    distance = stop - start if step > 0 else start - stop
    longest = min(ix.bounds(x)[1] for x in _upper_bounds(distance))
    return longest if longest == float("inf") else max(0, -(-int(longest) // abs(step)))


def _upper_bounds(x: Ix) -> list[Ix]:
    """`x`, and what it becomes when a minimum in it is replaced by one of its operands."""
    minima = [(m[0], c) for m, c in ix.terms_of(x) if len(m) == 1 and isinstance(m[0], t.Datum) and c > 0]
    return [x, *(x + c * (high - atom.ix) for atom, c in minima for high in atom.highs)]
