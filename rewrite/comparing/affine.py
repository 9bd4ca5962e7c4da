"""Single entries as affine forms in *atoms*: entries of the inputs, and results of non-linear functions.

Two equal forms have equal values. Each atom comes with rules that say what can be worked out from what.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hypergraph.ops import POINTWISE
from rewrite.comparing.spans import Budget, Row

INJECTIVE = {
    *(name for name, function in POINTWISE.items() if function.slope),
    *(f"aten.{name}.default" for name in "atan atanh asin acos acosh erfc erfinv".split()),
}
_NEVER_ZERO = {name for name, function in POINTWISE.items() if function.is_positive or function.slope < 0}
_SMOOTH = {name for name, function in POINTWISE.items() if function.slope or function.values.get(0) == 0}
"""Functions whose value at an irrational constant is enclosed by their values just beside it."""
_RATIONAL: dict[str, Any] = {
    "floor": math.floor,
    "round": round,
    "sign": lambda x: (x > 0) - (x < 0),
    "recip": lambda x: 1 / x,
    "isnan": lambda x: 0,
    "mod": lambda x, y: x % y,
    "floordiv": lambda x, y: x // y,
}


class Inexact(Exception):
    """A number is not rational."""


class Unsupported(Exception):
    """Something has no form. The message says what."""


class Affine:
    """`terms[0] + sum(terms[k] * atom k)`, with at least one atom."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Row) -> None:
        self.terms, self._hash = terms, 0

    def __hash__(self) -> int:
        self._hash = self._hash or hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self.terms == other.terms


Entry: TypeAlias = Any
"""A `Affine` or a number."""


class Atom(NamedTuple):
    name: str
    arguments: tuple[Entry, ...]
    near: float = math.nan
    error: float = math.nan
    """An atom whose arguments are constants lies within `error` of `near`."""


class Rule(NamedTuple):
    """Whoever knows the premises can work out the conclusions."""

    premises: tuple[Entry, ...]
    conclusions: tuple[Entry, ...]
    undoes: str = ""


def row_of(x: Entry) -> Row:
    """A form without its constant."""
    terms = x.terms if isinstance(x, Affine) else {}
    return {k: c for k, c in terms.items() if k} if 0 in terms else terms


def constant_of(x: Entry) -> Any:
    return x.terms.get(0, 0) if isinstance(x, Affine) else x


class Algebra:
    """Arithmetic on entries. If `exact` numbers are rationals, and with `symbolic` an irrational one is an atom."""

    def __init__(self, budget: Budget, exact: bool, symbolic: bool = False) -> None:
        self.budget, self.exact, self.symbolic = budget, exact, symbolic
        self.atoms: list[Atom] = [Atom("one", (), 1, 0)]
        self.rules: dict[int, list[Rule]] = collections.defaultdict(list)
        """Each is filed under an atom of its first premise."""
        self._made: dict[Hashable, Affine] = {}
        self._kinks: dict[Entry, Any] = {}
        self._radicands: list[Fraction] = []

    def number(self, value: Any) -> Any:
        if value != value:
            raise Unsupported("a value is not a number")
        return Fraction(value) if self.exact and abs(value) != math.inf else float(value)

    def atom(self, name: str, arguments: Sequence[Entry] = (), key: Hashable = None) -> Affine:
        """`key` tells apart the atoms of one name, where their arguments in order do not."""
        key = (name, tuple(arguments) if key is None else key)
        if key not in self._made:
            self.budget.spend(4)
            self._made[key] = form = Affine({len(self.atoms): self.number(1)})
            self.atoms.append(Atom(name, tuple(arguments), *self._enclosure(name, arguments)))
            if name in INJECTIVE:
                self.learn([form], arguments, name.removeprefix("aten.").removesuffix(".default"))
        return self._made[key]

    def learn(self, premises: Sequence[Entry], conclusions: Sequence[Entry], undoes: str) -> None:
        if isinstance(premises[0], Affine) and not self.symbolic:
            self.rules[max(premises[0].terms)].append(Rule(tuple(premises), tuple(conclusions), undoes))

    def linear(self, pairs: Iterable[tuple[Any, Entry]]) -> Entry:
        total: Row = {}
        work = 1
        for c, x in pairs:
            terms = x.terms if isinstance(x, Affine) else {0: x}
            if isinstance(x, Affine) and isinstance(c, float) and math.isinf(c):
                raise Unsupported("an infinity is scaled by the data")
            work += len(terms) if c else 0
            for k, v in terms.items() if c else ():
                term = v if c == 1 else c * v
                if k in total:
                    old, term = term, total[k] + term
                    # What is left of a cancellation in floats is rounding.
                    term = 0.0 if not self.exact and abs(term) < 1e-13 * abs(old) else term
                total[k] = term
        self.budget.spend(work)
        constant = total.get(0, self.number(0))
        total = {k: c for k, c in total.items() if c}
        if isinstance(constant, float) and not math.isfinite(constant):
            return self.number(constant)
        return Affine(total) if any(total) else constant

    def minus(self, a: Entry, b: Entry) -> Entry:
        return self.linear([(1, a), (-1, b)])

    def product(self, factors: Sequence[Entry]) -> tuple[Any, Entry]:
        """A number and an entry, for `linear`."""
        scale = math.prod(x for x in factors if not isinstance(x, Affine))
        forms = [x for x in factors if isinstance(x, Affine)]
        if scale != scale:
            raise Unsupported("zero is multiplied by an infinity")
        if len(forms) < 2 or not scale:
            return scale, forms[0] if forms else self.number(1)
        units: list[Affine] = []
        for form in forms:
            lead, unit = self._monic(form)
            scale, inner = scale * lead, self._lone(unit)
            units += inner.arguments if inner.name == "product" else [unit]
        before, powers = len(self.atoms), collections.Counter(units)
        result = self.atom("product", units, frozenset(powers.items()))
        for unit, power in powers.items() if len(self.atoms) > before else ():
            others = [other for other in powers if other != unit]
            if power % 2 and all(self._lone(other).name in _NEVER_ZERO for other in others):
                self.learn([result, *others], [unit], "a product")
            elif not others and not self.symbolic:
                self.learn([result], [size := self.apply("abs", unit)], "an even power")
                self.learn([size], [result], "")
        return scale, result

    def relu(self, x: Entry) -> Entry:
        """Arguments that are multiples of each other share one atom."""
        if (sign := self._sign(x)) is not None:
            return x if sign > 0 else self.number(0)
        lead, unit = self._monic(x)
        result = self.atom("relu", [x], unit)
        ratio = lead / self._kinks.setdefault(unit, lead)
        return self.linear([(abs(ratio), result), (int(ratio < 0), x)])

    def extreme(self, sign: int, entries: Iterable[Entry]) -> Entry:
        """A maximum, or with −1 a minimum. It moves with a shift of all arguments, so its atom sees their gaps."""
        if sign < 0:
            return self.linear([(-1, self.extreme(1, (self.linear([(-1, x)]) for x in entries)))])
        distinct = set(entries)
        top = max((x for x in distinct if not isinstance(x, Affine)), default=-math.inf)
        rest: list[Entry] = sorted((x for x in distinct if isinstance(x, Affine)), key=hash)
        rest = [top, *rest] if top > -math.inf or not rest else rest
        if len(rest) == 1 or top == math.inf:
            return rest[0]
        if self.symbolic:
            rest = [functools.reduce(lambda a, b: self.linear([(1, a), (1, self.relu(self.minus(b, a)))]), rest)]
        gaps = [self.minus(x, rest[0]) for x in rest[1:]]
        excess = self.atom("max", gaps, frozenset(gaps)) if len(gaps) > 1 else self.relu(gaps[0]) if gaps else 0
        return self.linear([(1, rest[0]), (1, excess)])

    def apply(self, name: str, *xs: Entry) -> Entry:
        """A function from `POINTWISE`, or an opaque one from `INJECTIVE`."""
        if name in POINTWISE and POINTWISE[name].extreme:
            return self.extreme(POINTWISE[name].extreme, xs)
        match name:
            case "copy" | "detach":
                return xs[0]
            case "add":
                return self.linear((1, x) for x in xs)
            case "relu":
                return self.relu(xs[0])
            case "abs":
                return self.extreme(1, [xs[0], self.linear([(-1, xs[0])])])
            case "not":
                return self.minus(self.number(1), xs[0])
            case "and":
                return self.linear([self.product(xs)])
            case "or":
                return self.apply("not", self.apply("and", *(self.apply("not", x) for x in xs)))
            case "where":
                if not isinstance(xs[0], Affine) or xs[1] == xs[2]:
                    return xs[1] if xs[0] else xs[2]
                if math.inf in xs or -math.inf in xs:
                    raise Unsupported("a mask depends on the data")
                return self.atom(name, xs)
            case "lt" | "le" | "eq":
                gap = 0 if xs[0] == xs[1] else self.minus(xs[1], xs[0])
                if (sign := self._sign(gap)) is None:
                    return self.atom(name, [gap])
                return self.number(int({"lt": sign > 0, "le": sign >= 0, "eq": sign == 0}[name]))
            case "pow" if not isinstance(xs[1], Affine) and xs[1] % 1 == 0 and abs(xs[1]) <= 64:
                power = self.linear([self.product([xs[0]] * int(abs(xs[1])))])
                return power if xs[1] >= 0 else self.apply("recip", power)
        if not any(isinstance(x, Affine) for x in xs):
            return self._constant(name, xs)
        if name in ("recip", "cos"):
            lead, unit = self._monic(xs[0])
            even = self.linear([(abs(lead), unit)])
            return self.atom(name, [even]) if name == "cos" else self.linear([(1 / lead, self.atom(name, [unit]))])
        result = self.atom(name, xs)
        if name == "pow" and not isinstance(xs[1], Affine) and xs[1] % 1:
            self.learn([result], xs[:1], "a power")
        return result

    def irrational(self, name: str, arguments: Sequence[Entry] = (), key: Hashable = None) -> Affine:
        if not self.symbolic:
            raise Inexact
        return self.atom(name, arguments, key)

    def _constant(self, name: str, xs: Sequence[Any]) -> Entry:
        x = xs[0]
        if name in POINTWISE and x in POINTWISE[name].values:
            return self.number(POINTWISE[name].values[x])
        if not self.exact and name in POINTWISE:
            with np.errstate(all="ignore"):
                value = float(POINTWISE[name].numpy(*map(np.float64, xs)))
            # An exponential that underflows is still not zero.
            return self.number(1e-150 if name in _NEVER_ZERO and abs(value) < 1e-150 and abs(x) < math.inf else value)
        if name in _RATIONAL:
            try:
                return self.number(_RATIONAL[name](*xs))
            except ArithmeticError:
                raise Unsupported(f"{name} has no finite value") from None
        if name == "elu" and x > 0:
            return x
        if name in ("sqrt", "rsqrt") and 0 < x < math.inf:
            return self.linear([(1 if name == "sqrt" else 1 / x, self._root(x))])
        return self.irrational(name, [abs(x)] if name == "cos" else xs)

    def _root(self, x: Fraction) -> Entry:
        """As a multiple of an earlier root, where it is one."""
        for earlier in (Fraction(1), *self._radicands[-64:]):
            ratio = x / earlier
            root = Fraction(math.isqrt(ratio.numerator), math.isqrt(ratio.denominator))
            if root * root == ratio:
                return root if earlier == 1 else self.linear([(root, self.irrational("sqrt", [earlier]))])
        self._radicands.append(x)
        return self.irrational("sqrt", [x])

    def _monic(self, x: Affine) -> tuple[Any, Affine]:
        lead = x.terms[max(x.terms)]
        self.budget.spend(len(x.terms))
        return lead, x if lead == 1 else Affine({k: c / lead for k, c in x.terms.items()})

    def _lone(self, unit: Affine) -> Atom:
        return self.atoms[max(unit.terms) if len(unit.terms) == 1 else 0]

    def _sign(self, x: Entry) -> int | None:
        if not isinstance(x, Affine):
            return int(x > 0) - int(x < 0)
        near, error = self._near(x) if self.symbolic else (0, 0)
        return int(math.copysign(1, near)) if abs(near) > 1000 * error else None

    def _near(self, x: Entry) -> tuple[float, float]:
        terms = [(float(c), self.atoms[k]) for k, c in (x.terms if isinstance(x, Affine) else {0: x}).items()]
        return sum(c * a.near for c, a in terms), sum(abs(c) * (a.error + 1e-14 * abs(a.near)) for c, a in terms)

    def _enclosure(self, name: str, arguments: Sequence[Entry]) -> tuple[float, float]:
        if not self.symbolic or not (name == "product" or name in _SMOOTH):
            return math.nan, math.nan
        ends = [self._near(x) for x in arguments]
        if name == "product":
            near = math.prod(x for x, _ in ends)
            return near, math.prod(abs(x) + error for x, error in ends) - abs(near) + 1e-300
        (x, error), *_ = ends
        with np.errstate(all="ignore"):
            values = POINTWISE[name].numpy(np.array([x, x - error, x + error]))
            slack = 1e-14 * (abs(values[0]) + (abs(x) if POINTWISE[name].rounding == "cancels" else 0)) + 1e-300
            return (float(values[0]), float(2 * np.ptp(values) + slack)) if error < 1e-6 else (math.nan, math.nan)
