"""Constants, positions and positional masks as torch expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from hypergraph import ops
from hypergraph.build import HOLDS
from hypergraph.dtypes import is_float
from hypergraph.exact import Exact
from hypergraph.index import Floor, Ix, Symbol, axis, from_terms, linear_in, symbols_of, terms_of
from hypergraph.wire import Array
from rewrite.lowering.code import float_text, grouped, listed, spell
from rewrite.lowering.scopes import Scopes

_MOST_PARTS = 16


def literal(value: Exact, dtype: str) -> str:
    if is_float(dtype):
        return float_text(float(value))
    assert isinstance(value, Fraction)
    return str(bool(value) if dtype == "bool" else value.numerator)


def grid(scopes: Scopes, value: Ix, axes: Sequence[Symbol], test: bool = False) -> str:
    """A tensor of an index expression, or of `value >= 0`, that broadcasts to a dimension for each of `axes`."""
    names = scopes.symbols
    varying = [s for s in axes if s in symbols_of(value)]
    if scopes.compiled and varying:
        # As a tensor, a counter does not make each tile a compilation of its own.
        for s in sorted(s for s in symbols_of(value) if names.get(s) in scopes.starts):
            names[s] = scopes.bind(f"torch.full((), {names[s]}, device=device)", f"{names[s]}_tensor")
    if not varying:
        text = f"{scopes.spell(value)} >= 0" if test else scopes.spell(value)
        return f"torch.full((), {text}, {scopes.made('bool' if test else 'int64')})"
    for s in varying:
        steps = scopes.bind(f"torch.arange({scopes.spell(s.highs[0] + 1)}, device=device)", "steps")
        after = len(axes) - 1 - axes.index(s)
        names[s] = scopes.bind(f"{steps}[:, {listed(['None'] * after)}]", "steps") if after else steps
    # The first axis is kept apart from the others, so that only the last operation is as large as the result.
    others = set(varying[1:])
    right = from_terms(term for term in terms_of(value) if any(a.symbols & others for a in term[0]))
    left = value - right
    if test:
        if terms_of(right) and all(c > 0 for _, c in terms_of(right)):
            return f"{spell(-left, names)} <= {spell(right, names)}"
        return f"{spell(left, names)} >= {spell(-right, names)}"
    return spell(value, names) if 0 in (left, right) else f"{spell(left, names)} + {grouped(spell(right, names))}"


@dataclass(frozen=True)
class Predicate:
    """The "and" or the "or" of some parts, where an index expression stands for its not being negative."""

    joint: str
    parts: tuple[Predicate | Ix, ...]

    @staticmethod
    def of(x: Array, budget: int = _MOST_PARTS) -> Predicate | None:
        """What a mask says, if it depends on positions alone."""
        if x.wire is HOLDS:
            return Predicate("and", x.index)
        op = x.wire.op
        if not isinstance(op, ops.Map) or op.name not in ("and", "or", "not") or budget < 2:
            return None
        found = [Predicate.of(x.over(y), budget // max(2, len(x.wire.operands))) for y in x.wire.operands]
        parts = [part for part in found if part is not None]
        if len(parts) < len(found):
            return None
        return ~parts[0] if op.name == "not" else Predicate(op.name, tuple(parts))

    def __invert__(self) -> Predicate:
        parts = tuple(~part if isinstance(part, Predicate) else -1 - part for part in self.parts)
        return Predicate("or" if self.joint == "and" else "and", parts)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(p.symbols if isinstance(p, Predicate) else symbols_of(p) for p in self.parts))

    @property
    def tests(self) -> list[Ix]:
        return [test for part in self.parts for test in (part.tests if isinstance(part, Predicate) else [part])]

    def mapped(self, change: Callable[[Ix], Ix]) -> Predicate:
        parts = (part.mapped(change) if isinstance(part, Predicate) else change(part) for part in self.parts)
        return Predicate(self.joint, tuple(parts))

    def text(self, test: Callable[[Ix], str], joints: tuple[str, str] = ("&", "|")) -> str:
        """The predicate in a language that spells "and" and "or" as `joints`."""
        texts = [part.text(test, joints) if isinstance(part, Predicate) else test(part) for part in self.parts]
        return texts[0] if len(texts) == 1 else f" {joints[self.joint == 'or']} ".join(map(grouped, texts))

    def edges(self, axes: Sequence[Symbol]) -> list[tuple[Ix, list[int]]] | None:
        """An offset and a slope for each axis, for each of the half-spaces that this is the meet of, if it is."""
        found = []
        for part in self.parts:
            edges = part.edges(axes) if isinstance(part, Predicate) else _edge(part, axes)
            if edges is None or (self.joint == "or" and len(self.parts) > 1):
                return None
            found += edges
        return found

    def tensor(self, scopes: Scopes, axes: Sequence[Symbol]) -> str:
        return self.text(lambda test: grid(scopes, test, axes, True))

    def throughout(self) -> Predicate | None:
        """A test on scalars that passes only if the predicate holds at every position, if there is one."""
        found = [part.throughout() if isinstance(part, Predicate) else lowest(part) for part in self.parts]
        tests = tuple(test for test in found if test is not None)
        if not tests or (self.joint == "and" and len(tests) < len(found)):
            return None
        return Predicate(self.joint, tests)


def _edge(value: Ix, axes: Sequence[Symbol]) -> list[tuple[Ix, list[int]]] | None:
    slopes = []
    for s in axes:
        line = linear_in(value, s)
        if line is None or not isinstance(line[0], int):
            return None
        slopes.append(line[0])
        value = line[1]
    return [(value, slopes)]


def lowest(value: Ix) -> Ix | None:
    """A lower bound on an expression over the positions of its array. It is reached if that is affine in them."""
    for monomial, c in terms_of(value):
        if len(monomial) == 1 and isinstance(a := monomial[0], Floor) and any(s.kind == "axis" for s in a.symbols):
            sign = 1 if c > 0 else -1
            if not isinstance(a.bottom, int) or (top := lowest(sign * a.top)) is None:
                return None
            return lowest(value - c * a.ix + c * (sign * top // a.bottom))
    for s in sorted(s for s in symbols_of(value) if s.kind == "axis"):
        line = linear_in(value, s)
        if line is None or not isinstance(line[0], int):
            return None
        value = line[1] + min(line[0], 0) * s.highs[0]
    return value


def axis_symbols(x: Array, axes: Sequence[int]) -> list[Symbol]:
    return [axis(k, x.shape[k]) for k in axes]
