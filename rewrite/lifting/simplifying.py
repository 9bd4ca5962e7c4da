"""Simplifying a term under what its masks and branches say, and finding a position at which a condition holds."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from hypergraph import index as ix
from hypergraph.index import Atom, Floor, Ix, Symbol
from rewrite.lifting import points
from rewrite.lifting import terms as t
from rewrite.lifting.errors import spend
from rewrite.lifting.instances import instantiated
from rewrite.lifting.terms import FALSE, TRUE, Datum, Term
from rewrite.lifting.untiling import cuts, edges, pieces, untiled

Context: TypeAlias = frozenset[Term]
"""Conditions that are known to hold."""

_NOTHING: Context = frozenset()
_MOST_CASES = 64
MOST_PIECES = 5
_FEW_POINTS = 1 << 18


def simplify(term: Term, context: Context = _NOTHING) -> Term:
    """A term that is equal wherever the context holds."""
    if "gather" not in term.ops:
        # Leaving out what cannot matter lets the uses of a term under different masks share one result.
        context = frozenset(x for x in context if x.symbols <= term.symbols)
    return _simplified(term, context)


def given(context: Context, condition: Term) -> Context:
    return context.union(t.conjuncts(condition))


def facts(context: Context) -> list[Ix]:
    return [x.index[0] for x in context if x.op == "holds"]


@lru_cache(1 << 16)
def _simplified(term: Term, context: Context) -> Term:
    spend(4)
    if term.kind == "bool" and term.op != "constant" and (term in context or t.negation(term) in context):
        return TRUE if term in context else FALSE
    if term.bound:
        return _argmax(term, context) if term.op == t.ARGMAX else _reduction(term, context)
    index = [simplify_index(x, context) for x in term.index]
    match term.op:
        case "holds":
            return _test(index[0], context)
        case "and":
            return _conjunction(term, context)
        case "or":
            return t.negation(simplify(t.negation(term), context))
        case "where":
            condition = simplify(term.args[0], context)
            if condition.op == "constant":
                return simplify(term.args[1 if condition is TRUE else 2], context)
            yes = simplify(term.args[1], given(context, condition))
            no = simplify(term.args[2], given(context, t.negation(condition)))
            return _either(condition, term, yes, no, context) or t.where(condition, yes, no, term.source)
        case "maximum" | "minimum" if term.kind == "int":
            a, b = (simplify(x, context) for x in term.args)
            for low, high in ((a, b), (b, a)):
                if ix.nonnegative(high.ix - low.ix, facts(context)):
                    return high if term.op == "maximum" else low
        case "gather":
            # A loaded index has to be valid only where the result is used.
            return t.with_parts(term, [t.every(context)], index)
    return t.with_parts(term, [simplify(x, context) for x in term.args], index)


def _either(condition: Term, choice: Term, yes: Term, no: Term, context: Context) -> Term | None:
    """The arm that is right in both cases, as when a kernel applies a mask only to the tiles that need it."""
    tests = (x.index[0] for x in t.subterms(condition) if x.op == "holds")
    about_tiles = condition.static and any(not isinstance(a, Symbol) for x in tests for a in ix.atoms_of(x))
    if not about_tiles or choice.kind != "float" or "gather" in choice.ops:
        return None
    for arm, case, other in ((choice.args[1], t.negation(condition), no), (choice.args[2], condition, yes)):
        if arm.op == "where" and simplify(arm, given(context, case)) is other:
            return simplify(arm, context)
    return None


def _test(x: Ix, context: Context) -> Term:
    if ix.nonnegative(x, facts(context)):
        return TRUE
    if ix.nonnegative(-1 - x, facts(context)):
        return FALSE
    test = t.holds(x)
    is_linear = all(isinstance(a, Symbol) for a in ix.atoms_of(x)) and all(map(_is_plain, context))
    if not is_linear and test.static and math.prod(map(t.extent, test.symbols)) <= _FEW_POINTS:
        # Inequalities miss some facts about remainders, and know nothing of tables or of alternatives.
        variables = tuple(sorted(test.symbols))
        known = [points.truths(c, variables) for c in (TRUE, *context) if c.static and c.symbols <= test.symbols]
        truths = points.truths(test, variables)[np.logical_and.reduce(known)]
        if truths.all() or not truths.any():
            return TRUE if truths.all() else FALSE
    return test


def _is_plain(condition: Term) -> bool:
    return condition.ops <= {"holds"} or not condition.static


def _conjunction(term: Term, context: Context) -> Term:
    parts = list(term.args)
    for k, part in enumerate(parts):
        others = (x for other in (*parts[:k], *parts[k + 1 :]) for x in t.conjuncts(other))
        parts[k] = simplify(part, context.union(x for x in others if "gather" not in x.ops))
        if parts[k] is FALSE:
            return FALSE
    result = t.every(parts)
    return result if ix.feasible(facts(given(context, result))) else FALSE


def _reduction(term: Term, context: Context) -> Term:
    variables, body = t.opened(term, (v for x in context for v in x.symbols))
    avoid = term.symbols.union(*(x.symbols for x in context))
    if (plainer := untiled(term.op, variables, body, avoid, term.source)) is not None:
        return simplify(plainer, context)
    simpler = _unguarded(simplify(body, context), t.identity(term.op, term.kind), context)
    if simpler is not body and (plainer := untiled(term.op, variables, simpler, avoid, term.source)) is not None:
        return simplify(plainer, context)
    for v in variables:
        if parts := _pieces(v, simpler, avoid.union(variables), context):
            others, result = [u for u in variables if u is not v], t.identity(term.op, term.kind)
            for position, part in parts:
                piece = t.reduce(term.op, (*others, *t.variables_of([position])), part, term.source)
                result = t.combine(term.op, result, simplify(piece, context), term.source)
            return result
    return t.reduce(term.op, variables, simpler, term.source)


def _argmax(term: Term, context: Context) -> Term:
    """Lanes of −∞ at the end are never the first of the largest, and are cut off."""
    (v,), body = t.opened(term, (v for x in context for v in x.symbols))
    avoid = term.symbols.union([v], *(x.symbols for x in context))
    body = simplify(body, context)
    for cut in cuts(v, body):
        (position, kept), (_, padding) = pieces(v, [cut], body, avoid)
        if simplify(padding, context) is t.MINUS_INF:
            return simplify(t.reduce(term.op, t.variables_of([position]), kept), context)
    return t.reduce(term.op, [v], body)


def _pieces(v: Symbol, body: Term, avoid: frozenset[Symbol], context: Context) -> list[tuple[Ix, Term]]:
    """The padding is cut off first. Other cuts often vanish then, with the masks that they come from."""
    found = cuts(v, body)
    ends = sorted({*found, *edges(v, body)})
    for cut, end in [*((k, 1) for k in ends), *((k, 0) for k in reversed(ends))][:_MOST_CASES]:
        parts = pieces(v, [cut], body, avoid)
        if ix.symbols_of(parts[end][0]).isdisjoint(simplify(parts[end][1], context).symbols) and parts[end][0] != 0:
            return parts
    return pieces(v, found, body, avoid) if 0 < len(found) < MOST_PIECES else []


def _unguarded(body: Term, identity: Term, context: Context) -> Term:
    """Without the conditions that skip only tiles which would add nothing, as above the diagonal of a causal mask."""
    if body.op != "where" or body.args[2] is not identity or "gather" in body.ops:
        return body
    kept, inner = list(t.conjuncts(body.args[0])), body.args[1]
    for condition in [x for x in kept if x.static or not x.ops.isdisjoint(("max", "min"))]:
        others = [x for x in kept if x is not condition]
        known, skipped = context.union(others), t.negation(condition)
        if not condition.static:
            skipped = simplify(instantiated(skipped, t.where(t.every(others), inner, identity)), known)
        if skipped is FALSE or simplify(inner, given(known, skipped)) is identity:
            kept = others
    return t.where(t.every(kept), inner, identity, body.source)


def simplify_index(x: Ix, context: Context) -> Ix:
    def atom(a: Atom) -> Ix:
        if isinstance(a, Floor) and isinstance(a.bottom, int):
            return quotient(simplify_index(a.top, context), a.bottom, context)
        return simplify(a.term, context).ix if isinstance(a, Datum) else a.ix

    return t.map_atoms(x, atom)


def quotient(top: Ix, bottom: int, context: Context) -> Ix:
    """`top // bottom`. A mask often says that the terms which `bottom` does not divide are less than it."""
    result = top // bottom
    if context and not isinstance(result, int):
        whole = ix.from_terms((m, c // bottom) for m, c in ix.terms_of(top) if c % bottom == 0 or not m)
        for guess in (whole, whole + 1):
            rest = top - bottom * guess
            if ix.nonnegative(rest, facts(context)) and ix.nonnegative(bottom - 1 - rest, facts(context)):
                return guess
    return result


def find(condition: Term) -> dict[Symbol, int] | None:
    """A position at which a condition holds for some data, or None if there is none."""
    budget = [_MOST_CASES]

    def search(x: Term) -> dict[Symbol, int] | None:
        x = simplify(x)
        variables = sorted(x.symbols, key=lambda v: (-t.extent(v), v.name))
        if x is FALSE:
            return None
        budget[0] -= 1
        if math.prod(map(t.extent, variables)) <= _FEW_POINTS or budget[0] < 0:
            truth = points.tabulate(x, variables)
            first = np.unravel_index(np.argmax(truth), truth.shape)
            return dict(zip(variables, map(int, first), strict=True)) if truth.any() else None
        # Halving the longest range lets the inequalities rule out most of a large space.
        v, half = variables[0], t.extent(variables[0]) // 2
        for start, count in ((0, half), (half, t.extent(v) - half)):
            part = start + t.fresh(v.name, count, x.symbols - {v})
            if (found := search(t.substitute(x, {v: part}))) is not None:
                return {**found, v: value_at(part, found)}
        return None

    cases = (search(x) for x in (condition.args if condition.op == "or" else [condition]))
    return next((found for found in cases if found is not None), None)


def value_at(x: Ix, position: dict[Symbol, int]) -> int:
    """Variables that the position leaves open are zero."""
    return int(points.values(t.integer(x), dict.fromkeys(ix.symbols_of(x), 0) | position))
