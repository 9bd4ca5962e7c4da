"""Wires as short formulas in index notation, for people to read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.index import Ix, Shape, from_terms, symbol, terms_of
from hypergraph.wire import Array, Wire

Namer = Callable[[Wire], str | None]
"""The name by which to refer to a wire, or None to spell it out."""

_SUM, _PRODUCT, _ATOM = range(3)
_INFIX = {"lt": "<", "le": "≤", "eq": "==", "and": "and", "or": "or", "floordiv": "//", "mod": "%"}


def formula(x: Array, namer: Namer = lambda _: None, width: int = 100) -> str:
    """The entry of `x` at `subscript(x.shape)`, with as much detail as fits. What is left out shows as "…"."""
    best = ""
    for depth in range(1, 12):
        letters = _letters()
        text = _Printer(namer, letters).array(x, _point(x.shape, letters), depth)[0]
        if best and len(text) > width:
            break
        best = text
        if "…" not in text:
            break
    return best


def subscript(shape: Shape) -> str:
    return _brackets(_point(shape, _letters()), shape)


def _letters() -> Iterator[str]:
    return (f"{letter}{turn or ''}" for turn in itertools.count() for letter in "ijklmnpqrsuv")


def _point(shape: Shape, letters: Iterator[str]) -> Shape:
    return tuple(0 if n == 1 else symbol(next(letters), "local", (0,), (n - 1,)).ix for n in shape)


def _brackets(point: Sequence[Ix], shape: Shape) -> str:
    parts = [str(i).replace(" * ", "·").replace(" ", "") for i, n in zip(point, shape, strict=True) if n != 1]
    return f"[{','.join(parts)}]" if parts else ""


def _number(value: object) -> str:
    if isinstance(value, float):
        return str(value).replace("inf", "∞")
    if isinstance(value, Fraction) and len(str(value)) > 7:
        return f"{float(value):.9g}" if abs(value) < 1e300 else "huge"
    return str(value)


def _within(part: tuple[str, int], level: int) -> str:
    return part[0] if part[1] >= level else f"({part[0]})"


class _Printer:
    """Each method gives a text and how tightly it binds."""

    def __init__(self, namer: Namer, letters: Iterator[str]) -> None:
        self.namer, self.letters = namer, letters

    def array(self, x: Array, point: Sequence[Ix], depth: int) -> tuple[str, int]:
        wire, at = x.wire, x.at(point)
        op = wire.op
        if isinstance(op, ops.Constant):
            return _number(op.value), _ATOM if isinstance(op.value, float) or "/" not in str(op.value) else _PRODUCT
        if isinstance(op, ops.Position):
            if wire.dtype != "bool":
                return str(at[0]), _SUM
            sides = [from_terms((m, abs(c)) for m, c in terms_of(at[0]) if (c > 0) == sign) for sign in (True, False)]
            return f"{sides[0]} ≥ {sides[1]}", _SUM
        if name := self.namer(wire) or (not wire.operands and _leaf(op)):
            return name + _brackets(at, wire.shape), _ATOM
        if op in (ops.Map("copy"), ops.Map("detach")):
            return self.array(wire.operands[0], at, depth)
        return self._edge(wire, at, depth - 1) if depth else ("…", _ATOM)

    def _edge(self, wire: Wire, at: Shape, depth: int) -> tuple[str, int]:
        op, degree = wire.op, wire.degree
        if isinstance(op, ops.Scan):
            return f"scan[{op.name}](…){_brackets(at, wire.shape)}", _ATOM
        # Target axes of one size share their letters, as those of a contraction must.
        targets = {s: _point(s, self.letters) for s in dict.fromkeys(x.shape[degree:] for x in wire.operands)}
        parts = [self.array(x, (*at[:degree], *targets[x.shape[degree:]]), depth) for x in wire.operands]
        bound = ",".join(str(i) for point in targets.values() for i in point if i != 0)
        if isinstance(op, ops.Contract):
            factors = [_within(p, _PRODUCT) for p, x in zip(parts, wire.operands, strict=True) if value_of(x) != -1]
            text = "-" * ((len(parts) - len(factors)) % 2) + (" * ".join(factors) or "1")
            return (
                (f"sum[{bound}]({text.replace(' * 1/', ' / ')})", _ATOM)
                if bound
                else (text.replace(" * 1/", " / "), _PRODUCT)
            )
        if op == ops.Map("add"):
            return " + ".join(text for text, _ in parts).replace(" + -", " - "), _SUM
        if op == ops.Map("recip"):
            return f"1/{_within(parts[0], _ATOM)}", _PRODUCT
        if isinstance(op, ops.Map) and op.name in _INFIX:
            return f" {_INFIX[op.name]} ".join(_within(p, _PRODUCT) for p in parts), _SUM
        label = op.dtype if isinstance(op, ops.Cast) else op.label
        listed = ", ".join(text for text, _ in parts)
        return f"{label}{f'[{bound}]' * bool(bound)}({listed}){_brackets(at[degree:], wire.shape[degree:])}", _ATOM


def _leaf(op: ops.Op) -> str:
    match op:
        case ops.Input(name=name):
            return f"x{name}"
        case ops.Draw(name=name, serial=serial):
            return f"{name}{serial}"
        case ops.Carry(slot=slot):
            return f"carry{slot}"
        case ops.Table(digest=digest, data=data):
            return digest if data is None else f"table_{digest[:4]}"
    return op.label
