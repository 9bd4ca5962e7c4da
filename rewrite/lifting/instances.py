"""What a test of a whole tile, such as `tl.max(visible) == 0`, says about the entries that a term reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from hypergraph import index as ix
from hypergraph.index import Ix, Symbol
from rewrite.lifting import terms as t
from rewrite.lifting.terms import Datum, Term

_MOST_INSTANCES = 4


def instantiated(condition: Term, user: Term) -> Term:
    """A condition that follows from this one, with each "for all lanes" taken at the lanes that `user` reads."""
    if condition.op in ("and", "or"):
        return t.remake(condition.op, "bool", [instantiated(x, user) for x in condition.args])
    if condition.op == "min":
        return t.every(t.some([outside, instantiated(x, user)]) for outside, x in _instances(condition, user))
    if condition.op == "not" and condition.args[0].op == "max":
        instances = _instances(condition.args[0], user)
        return t.every(t.some([outside, instantiated(t.negation(x), user)]) for outside, x in instances)
    if condition.op != "holds" or condition.static:
        return condition
    (index,) = condition.index
    for monomial, c in ix.terms_of(index):
        if len(monomial) == 1 and isinstance(atom := monomial[0], Datum):
            return _comparison(condition, atom, c, user)
    return condition


def _comparison(condition: Term, atom: Datum, c: int, user: Term) -> Term:
    """For `c · atom + rest >= 0`."""
    value, rest = atom.term, condition.index[0] - c * atom.ix

    def with_value(x: Term) -> Term:
        return instantiated(t.holds(c * x.ix + rest), user)

    if value.op == "where":
        test, yes, no = value.args
        cases = ((test, yes), (t.negation(test), no))
        return t.some(t.every([instantiated(case, user), with_value(x)]) for case, x in cases)
    if value.op in ("minimum", "maximum"):
        return (t.every if (value.op == "minimum") == (c > 0) else t.some)(map(with_value, value.args))
    if value.op == ("min" if c > 0 else "max"):
        return t.every(t.some([outside, with_value(x)]) for outside, x in _instances(value, user))
    return condition


def _instances(reduction: Term, user: Term) -> Iterator[tuple[Term, Term]]:
    """The body of a reduction at some positions, each after the condition that it is none of the reduction's."""
    variables, body = t.opened(reduction, user.symbols)
    choices = (_positions(v, body, user, reduction.symbols) for v in variables)
    for point in itertools.islice(itertools.product(*choices), _MOST_INSTANCES):
        inside = t.every(t.within(p, t.extent(v)) for v, p in zip(variables, point, strict=True))
        yield t.negation(inside), t.substitute(body, dict(zip(variables, point, strict=True)))


def _positions(v: Symbol, body: Term, user: Term, free: frozenset[Symbol]) -> list[Ix]:
    """The values of a variable at which the body reads, along some axis, what `user` does."""
    found: set[Ix] = set()
    for ours, theirs in itertools.product(_reads(body), _reads(user)):
        for p, q in zip(ours.index, theirs.index, strict=True) if ours.attribute is theirs.attribute else ():
            line = ix.linear_in(p, v)
            if line and line[0] == 1 and ix.symbols_of(position := q - line[1]) <= free | user.symbols:
                found.add(position)
    return sorted(found, key=ix.key_of)


def _reads(term: Term) -> list[Term]:
    return [x for x in t.subterms(term, lambda x: "read" in x.ops) if x.op == "read"]
