"""One entry of a block, as a formula in program ids, loop counters and lanes.

Integers are index expressions. One that is not quasi-affine, such as a loaded label or a minimum, enters them as a
`Datum`. The constructors fold constants, the infinities among them, which is how padding lanes drop out of a sum.
"""

from __future__ import annotations

import hashlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, Literal, TypeAlias

from hypergraph import index as ix
from hypergraph.exact import Exact, Irrational, times
from hypergraph.index import Atom, Floor, Ix, Shape, Symbol
from rewrite.lifting.errors import Unreadable, spend

Kind: TypeAlias = Literal["float", "int", "bool"]

REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum", "prod": "mul"}
"""Each reduction, with the function that it folds."""
ARGMAX = "argmax"
"""The first position of the largest entry. It binds one variable, and is no fold."""
PENDING = frozenset({"load", "carry"})
"""Stand-ins for values that are known only when the whole kernel has been read."""
DATA = PENDING | {"read", "gather", "unfilled", "undefined", "garbage", "unread", "finite"}

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Term] = weakref.WeakValueDictionary()


class Term:
    """`op` of some terms and some indices. `attribute` is a number, a buffer or the variables of a reduction.

    Terms are interned. `ops` holds every operator below, and `source` is the kernel's line.
    """

    def __init__(self, op: str, kind: Kind, args: tuple[Term, ...], index: Shape, attribute: Any, source: str) -> None:
        self.op, self.kind, self.args, self.index, self.attribute, self.source = (
            op,
            kind,
            args,
            index,
            attribute,
            source,
        )
        self.parts: tuple[Term, ...] = (*args, *(d.term for x in index for d in data_in(x)))
        self.bound: tuple[Symbol, ...] = attribute if op in (*REDUCTIONS, ARGMAX) else ()
        symbols = frozenset[Symbol]().union(*(x.symbols for x in args), *map(ix.symbols_of, index))
        self.symbols: frozenset[Symbol] = symbols.difference(self.bound)
        self.ops: frozenset[str] = frozenset([op]).union(*(x.ops for x in self.parts))
        named = [v.key for v in self.bound] or str(attribute)
        text = repr((op, kind, [x.key for x in args], [*map(ix.key_of, index)], named))
        self.key: str = hashlib.blake2b(text.encode(), digest_size=10).hexdigest()
        self.infinite: bool = self._may_be_infinite()
        """Whether a mask may put an infinity here."""

    def _may_be_infinite(self) -> bool:
        if self.op == "constant":
            return isinstance(self.attribute, float)
        if self.op in ("maximum", "minimum"):
            return all(x.infinite for x in self.args)
        return self.op in ("add", "mul", "where", "sum") and any(x.infinite for x in self.args)

    @property
    def value(self) -> Any:
        """The number or truth value of a constant, and otherwise None."""
        if self.op == "index" and isinstance(self.index[0], int):
            return self.index[0]
        return self.attribute if self.op == "constant" else None

    @property
    def ix(self) -> Ix:
        if self.op != "index":
            raise Unreadable(f"it uses a {self.kind} where an integer is needed")
        return self.index[0]

    @property
    def static(self) -> bool:
        """Whether positions alone decide it."""
        return self.ops.isdisjoint(DATA)

    def __repr__(self) -> str:
        named = [] if self.attribute is None else [self.attribute]
        return f"{self.op}({', '.join(map(str, (*named, *self.index, *self.args)))})"


class Datum(Atom):
    """An integer term inside an index expression."""

    def __init__(self, term: Term) -> None:
        self.term = term
        super().__init__(f"<{term.key}>", *_bounds(term), term.symbols)

    def substitute(self, values: Mapping[Symbol, Ix]) -> Ix:
        return substitute(self.term, values).ix

    def __repr__(self) -> str:
        return repr(self.term)


def data_in(x: Ix) -> list[Datum]:
    return [] if isinstance(x, int) else [a for a in ix.atoms_of(x) if isinstance(a, Datum)]


def is_static(x: Ix) -> bool:
    return all(d.term.static for d in data_in(x))


def _bounds(term: Term) -> tuple[Shape, Shape]:
    ranges = [ix.bounds(x.ix) for x in term.args if x.kind == "int"]
    low, high = -math.inf, math.inf
    lows: Shape = ()
    highs: Shape = ()
    if term.op in ("where", "max", "min"):
        low, high = min(r[0] for r in ranges), max(r[1] for r in ranges)
    elif term.op == "minimum":
        low, highs = min(r[0] for r in ranges), tuple(x.ix for x in term.args)
    elif term.op == "maximum":
        high, lows = max(r[1] for r in ranges), tuple(x.ix for x in term.args)
    elif term.op in ("quotient", "remainder"):
        low, high = min(0, ranges[0][0]), max(0, ranges[0][1])
        low, high = (low, high) if ranges[1][0] >= 0 else (min(low, -high), max(high, -low))
    elif term.op == ARGMAX:
        low, high = 0, term.bound[0].most
    elif term.op == "sum":
        count = math.prod(map(extent, term.bound))
        low, high = count * ranges[0][0], count * ranges[0][1]
    elif term.op == "bitwise" and all(0 <= r[0] <= r[1] < math.inf for r in ranges):
        low, high = 0, 2 ** max(int(r[1]) for r in ranges).bit_length() - 1
    elif term.op in ("table", "read", "gather", "load"):
        low, high = term.attribute.limits
    return (*lows, *([int(low)] if low > -math.inf else [])), (*highs, *([int(high)] if high < math.inf else []))


def variable(name: str, count: int) -> Ix:
    """A position in `range(count)`."""
    return 0 if count == 1 else ix.symbol(name, "local", (0,), (count - 1,)).ix


def variables_of(positions: Iterable[Ix]) -> tuple[Symbol, ...]:
    return tuple(v for x in positions for v in ix.symbols_of(x))


def extent(v: Symbol) -> int:
    return int(v.most) + 1


def _intern(op: str, kind: Kind, args: Sequence[Term], index: Sequence[Ix], attribute: Any, source: str) -> Term:
    key = (op, kind, tuple(args), tuple(index), attribute, source)
    return _interned.get(key) or _interned.setdefault(key, Term(*key))


@cache
def _datum(term: Term) -> Datum:
    return Datum(term)


def node(
    op: str, kind: Kind, args: Sequence[Term] = (), index: Sequence[Ix] = (), attribute: Any = None, source: str = ""
) -> Term:
    """A term as it is given, with nothing folded. An integer comes back as an index expression."""
    if kind != "int":
        return _intern(op, kind, args, index, attribute, source if kind == "float" else "")
    return integer(_datum(_intern(op, kind, args, index, attribute, "")).ix)


def integer(x: Ix) -> Term:
    return _intern("index", "int", (), (x,), None, "")


def number(value: Exact | int) -> Term:
    if isinstance(value, Irrational) and value == Irrational(value.ratio):
        value = value.ratio
    exact = Fraction(value) if isinstance(value, int) else math.nan if value != value else value
    return node("constant", "float", attribute=exact)


TRUE, FALSE = (node("constant", "bool", attribute=truth) for truth in (True, False))
ZERO, ONE, INF, MINUS_INF, NAN = map(number, (0, 1, math.inf, -math.inf, math.nan))


def identity(reduction: str, kind: Kind) -> Term:
    if kind == "int":
        return integer({"sum": 0, "prod": 1, "max": -(2**63) + 1, "min": 2**63 - 1}[reduction])
    if kind == "bool":
        return FALSE if reduction == "max" else TRUE
    return {"sum": ZERO, "prod": ONE, "max": MINUS_INF, "min": INF}[reduction]


def holds(x: Ix) -> Term:
    """`x >= 0`. A minimum, maximum or choice in `x` is taken apart, so that what is left is linear."""
    low, high = ix.bounds(x)
    if low >= 0 or high < 0:
        return TRUE if low >= 0 else FALSE
    for monomial, c in ix.terms_of(x):
        atom = monomial[0] if len(monomial) == 1 else None
        if isinstance(atom, Datum) and atom.term.static and atom.term.op in ("minimum", "maximum", "where"):
            cases = [holds(x + c * (y.ix - atom.ix)) for y in atom.term.args[-2:]]
            if atom.term.op == "where":
                return where(atom.term.args[0], cases[0], cases[1])
            return every(cases) if (atom.term.op == "minimum") == (c > 0) else some(cases)
    return node("holds", "bool", index=[x])


def equal(a: Ix, b: Ix) -> Term:
    return every([holds(a - b), holds(b - a)])


def within(x: Ix, count: int) -> Term:
    return every([holds(x), holds(count - 1 - x)])


def conjuncts(condition: Term) -> tuple[Term, ...]:
    return condition.args if condition.op == "and" else () if condition is TRUE else (condition,)


def every(conditions: Iterable[Term]) -> Term:
    return _connective("and", conditions, TRUE, FALSE)


def some(conditions: Iterable[Term]) -> Term:
    return _connective("or", conditions, FALSE, TRUE)


def _connective(op: str, conditions: Iterable[Term], neutral: Term, decisive: Term) -> Term:
    parts = {part for x in conditions for part in (x.args if x.op == op else [x])} - {neutral}
    if decisive in parts:
        return decisive
    if len(parts) <= 1:
        return parts.pop() if parts else neutral
    return node(op, "bool", sorted(parts, key=lambda x: x.key))


@lru_cache(1 << 14)
def negation(x: Term) -> Term:
    if x.op == "constant":
        return FALSE if x.value else TRUE
    if x.op == "holds":
        return holds(-1 - x.index[0])
    if x.op in ("and", "or"):
        return (some if x.op == "and" else every)(map(negation, x.args))
    return x.args[0] if x.op == "not" else node("not", "bool", [x])


def where(condition: Term, a: Term, b: Term, source: str = "") -> Term:
    if condition.op == "constant" or a is b:
        return b if condition is FALSE else a
    if a.kind == "bool":
        return some([every([condition, a]), every([negation(condition), b])])
    if a.op == "where" and a.args[2] is b:
        return where(every([condition, a.args[0]]), a.args[1], b, source or a.source)
    return node("where", a.kind, [condition, a, b], source=source)


def _is_absorbed(x: Term) -> bool:
    """Whether a zero factor or an infinite summand hides this. Memory that nothing wrote may hold a NaN."""
    return not x.infinite and x.ops.isdisjoint(PENDING) and "garbage" not in x.ops


def add(a: Term, b: Term, source: str = "") -> Term:
    if a.kind == "int":
        return integer(a.ix + b.ix)
    if isinstance(a.value, Fraction | float) and isinstance(b.value, Fraction | float):
        return number(a.value + b.value)
    for x, y in ((a, b), (b, a)):
        if x is ZERO:
            return y
        if x is NAN or (x in (INF, MINUS_INF) and _is_absorbed(y)):
            return x
    return node("add", "float", [a, b], source=source)


def _is_factor(x: Term) -> bool:
    return x.op == "constant" and not x.infinite and x is not ZERO


def mul(a: Term, b: Term, source: str = "") -> Term:
    if a.kind == "int":
        return integer(a.ix * b.ix)
    if a.value is not None and b.value is not None:
        return number(float(a.value) * float(b.value) if a.infinite or b.infinite else times(a.value, b.value))
    for x, y in ((a, b), (b, a)):
        if x is ONE:
            return y
        if x is NAN or (x is ZERO and _is_absorbed(y)):
            return x
        for inner, rest in (y.args, y.args[::-1]) if y.op == "mul" and _is_factor(x) else ():
            if _is_factor(inner):
                return mul(mul(x, inner), rest, source)
    return node("mul", "float", [a, b], source=source)


def neg(x: Term, source: str = "") -> Term:
    return integer(-x.ix) if x.kind == "int" else mul(number(-1), x, source)


def extreme(op: str, a: Term, b: Term, source: str = "") -> Term:
    """The "maximum" or "minimum"."""
    if a.kind == "bool":
        return (some if op == "maximum" else every)([a, b])
    neutral = identity(op[:3], a.kind)
    if a is b or neutral in (a, b):
        return b if a is neutral else a
    for low, high in ((a, b), (b, a)):
        if compare("le", low, high) is TRUE:
            return high if op == "maximum" else low
    return node(op, a.kind, [a, b], source=source)


def compare(op: str, a: Term, b: Term) -> Term:
    """ "lt", "le" or "eq"."""
    if a.kind == "int":
        return equal(a.ix, b.ix) if op == "eq" else holds(b.ix - a.ix - (op == "lt"))
    if a.kind == "bool":
        return compare(op, convert(a, "int"), convert(b, "int")) if op != "eq" else where(a, b, negation(b))
    if isinstance(a.value, Fraction | float) and isinstance(b.value, Fraction | float):
        return TRUE if {"lt": a.value < b.value, "le": a.value <= b.value, "eq": a.value == b.value}[op] else FALSE
    return node(op, "bool", [a, b])


_AT_CONSTANTS: dict[str, dict[Term, Term]] = {
    "exp": {ZERO: ONE, MINUS_INF: ZERO, INF: INF},
    "log": {ZERO: MINUS_INF, ONE: ZERO, INF: INF, MINUS_INF: NAN},
    "recip": {ZERO: INF, INF: ZERO, MINUS_INF: ZERO},
    "sqrt": {ZERO: ZERO, ONE: ONE, INF: INF, MINUS_INF: NAN},
    "rsqrt": {ZERO: INF, ONE: ONE, INF: ZERO, MINUS_INF: NAN},
    "abs": {ZERO: ZERO, INF: INF, MINUS_INF: INF},
    "sigmoid": {INF: ONE, MINUS_INF: ZERO},
    "tanh": {ZERO: ZERO, INF: ONE, MINUS_INF: number(-1)},
    "erf": {ZERO: ZERO, INF: ONE, MINUS_INF: number(-1)},
}


def function(name: str, *args: Term, source: str = "") -> Term:
    """A pointwise function of floats, by its name in the hypergraph."""
    x, value = args[0], args[0].value
    if x in _AT_CONSTANTS.get(name, ()):
        return _AT_CONSTANTS[name][x]
    if x is NAN and len(args) == 1:
        return x
    if name == "recip" and isinstance(value, Fraction):
        return number(1 / value)
    if name == "recip" and isinstance(value, Irrational):
        return number(Irrational(1 / value.ratio, value.root, -value.pi, -value.ln2))
    if name in ("sqrt", "rsqrt") and isinstance(value, Fraction):
        return number(Irrational(value if name == "sqrt" else 1 / value, 2)) if value > 0 else NAN
    return node(name, "float", args, source=source)


def convert(x: Term, kind: Kind, source: str = "") -> Term:
    if x.kind == kind:
        return x
    if kind == "bool":
        return negation(compare("eq", x, identity("sum", x.kind)))
    if x.kind == "bool":
        return where(x, identity("prod", kind), identity("sum", kind), source)
    if isinstance(x.value, int | Fraction):
        return number(x.value) if kind == "float" else integer(int(x.value))
    return node("convert", kind, [x], source=source)


def divide(op: str, a: Term, b: Term) -> Term:
    """The "quotient" or "remainder" of integers, rounded towards zero as in C."""
    if not isinstance(b.value, int) or b.value <= 0:
        return node(op, "int", [a, b])
    quotient = where(holds(a.ix), integer(a.ix // b.value), integer(-(-a.ix // b.value)))
    return quotient if op == "quotient" else integer(a.ix - b.value * quotient.ix)


def wrap(x: Term, low: int, high: int) -> Term:
    """An integer as a type with these limits holds it. One of 32 bits or more that is data is taken to fit."""
    least, most = ix.bounds(x.ix)
    if low <= least and most <= high:
        return x
    if not x.ops.isdisjoint(PENDING):
        return node("wrap", "int", [x], attribute=(low, high))
    if not x.static and low <= -(2**31):
        return x
    return integer((x.ix - low) % (high - low + 1) + low)


def combine(reduction: str, a: Term, b: Term, source: str = "") -> Term:
    return remake(REDUCTIONS[reduction], a.kind, [a, b], source=source)


def reduce(op: str, variables: Sequence[Symbol], body: Term, source: str = "") -> Term:
    """One of `REDUCTIONS`, or `ARGMAX`, over the whole ranges of the variables."""
    if op == ARGMAX:
        return integer(0) if body.symbols.isdisjoint(variables) else node(op, "int", [body], attribute=tuple(variables))
    used = [v for v in variables if v in body.symbols or op == "prod"]
    if body is identity(op, body.kind):
        return body
    result = node(op, body.kind, [body], attribute=tuple(used), source=source) if used else body
    repeats = math.prod(extent(v) for v in variables if v not in used)
    return mul(convert(integer(repeats), body.kind), result, source) if op == "sum" else result


def remake(
    op: str, kind: Kind, args: Sequence[Term], index: Sequence[Ix] = (), attribute: Any = None, source: str = ""
) -> Term:
    """As `node`, through the constructor that folds the operator."""
    match op:
        case "index":
            return integer(index[0])
        case "holds":
            return holds(index[0])
        case "and" | "or":
            return (every if op == "and" else some)(args)
        case "not":
            return negation(args[0])
        case "where":
            return where(args[0], args[1], args[2], source)
        case "add" | "mul":
            return (add if op == "add" else mul)(args[0], args[1], source)
        case "maximum" | "minimum":
            return extreme(op, args[0], args[1], source)
        case "lt" | "le" | "eq":
            return compare(op, *args)
        case "convert":
            return convert(args[0], kind, source)
        case "quotient" | "remainder":
            return divide(op, *args)
        case "wrap":
            return wrap(args[0], *attribute)
        case "provided" if args[0] is TRUE:
            return args[1]
        case _ if op in (*REDUCTIONS, ARGMAX):
            return reduce(op, attribute, args[0], source)
        case _ if op in _AT_CONSTANTS:
            return function(op, *args, source=source)
    return node(op, kind, args, index, attribute, source)


def with_parts(term: Term, args: Sequence[Term], index: Sequence[Ix]) -> Term:
    if tuple(args) == term.args and tuple(index) == term.index and (term.kind != "int" or term.op == "index"):
        return term
    return remake(term.op, term.kind, args, index, term.attribute, term.source)


def map_atoms(x: Ix, change: Callable[[Atom], Ix]) -> Ix:
    if isinstance(x, int):
        return x
    images = {a: change(a) for monomial, _ in x.terms for a in monomial}
    if all(image == a.ix for a, image in images.items()):
        return x
    return sum((c * ix.product(images[a] for a in monomial) for monomial, c in x.terms), 0)


def rewriter(change: Callable[[Term], Term | None], ops: Iterable[str]) -> Callable[[Term], Term]:
    """A function that remakes terms from their leaves up, and passes those with one of `ops` through `change`."""
    wanted = frozenset(ops)

    def atom(a: Atom) -> Ix:
        if isinstance(a, Floor):
            return map_atoms(a.top, atom) // a.bottom
        return visit(a.term).ix if isinstance(a, Datum) else a.ix

    @cache
    def visit(term: Term) -> Term:
        if wanted.isdisjoint(term.ops):
            return with_parts(term, term.args, term.index)
        made = with_parts(term, [*map(visit, term.args)], [map_atoms(x, atom) for x in term.index])
        return (change(bare(made)) if term.op in wanted and bare(made).op == term.op else None) or made

    return visit


def bare(term: Term) -> Term:
    """The term inside an index expression that is one datum and no more."""
    data = data_in(term.ix) if term.op == "index" else []
    return data[0].term if data and data[0].ix == term.ix else term


def substitute(term: Term, values: Mapping[Symbol, Ix]) -> Term:
    return _substituted(term, frozenset((v, x) for v, x in values.items() if v in term.symbols and x != v.ix))


@lru_cache(1 << 16)
def _substituted(term: Term, pairs: frozenset[tuple[Symbol, Ix]]) -> Term:
    if not pairs:
        return with_parts(term, term.args, term.index)
    spend(1)
    values = dict(pairs)
    if term.bound:
        variables, body = opened(term, variables_of(values.values()))
        return reduce(term.op, variables, substitute(body, values), term.source)
    return with_parts(term, [substitute(x, values) for x in term.args], [ix.substitute(x, values) for x in term.index])


def opened(reduction: Term, avoid: Iterable[Symbol]) -> tuple[tuple[Symbol, ...], Term]:
    """The variables and the body of a reduction, renamed as far as it takes to keep clear of some symbols."""
    clashes = set(reduction.bound).intersection(avoid := set(avoid))
    taken = {*avoid, *reduction.symbols, *reduction.bound}
    names = {v: fresh(v.name, extent(v), taken) for v in reduction.bound if v in clashes}
    return variables_of(names.get(v, v.ix) for v in reduction.bound), substitute(reduction.args[0], names)


def fresh(name: str, count: int, avoid: Iterable[Symbol]) -> Ix:
    taken = {v.name for v in avoid}
    while name in taken:
        name += "'"
    return variable(name, count)


def subterms(root: Term, enter: Callable[[Term], bool] = lambda _: True) -> Iterator[Term]:
    """Each term below, once. Those that are not entered are left out with all that they hold."""
    seen, stack = {root}, [root]
    while stack:
        if enter(term := stack.pop()):
            yield term
            stack += [x for x in dict.fromkeys(term.parts) if x not in seen]
            seen.update(term.parts)
