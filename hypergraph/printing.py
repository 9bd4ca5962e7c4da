"""Wires as formulas, for people to read: in index notation for proofs, and briefly for the boxes of a drawing."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from hypergraph import ops
from hypergraph.dtypes import LOWEST
from hypergraph.exact import Exact, Irrational
from hypergraph.index import Ix, Shape, from_terms, symbol, terms_of
from hypergraph.wire import Array, Wire

Namer = Callable[[Wire], str | None]
"""The name by which to refer to a wire, or None to spell it out."""

SUM, PRODUCT, ATOM = range(3)


class Text(NamedTuple):
    """Part of a formula, and how tightly it binds."""

    words: str
    binding: int = ATOM

    def within(self, binding: int) -> str:
        return self.words if self.binding >= binding else f"({self.words})"


@dataclass(frozen=True)
class Notation:
    """The signs of arithmetic. A `brief` notation also rounds numbers and shortens names."""

    times: str
    over: str
    minus: str
    brief: bool

    def number(self, value: Exact) -> Text:
        words = (_rounded(value) if self.brief else _in_full(value)).replace("inf", "∞").replace("-", self.minus)
        return Text(words, PRODUCT if "/" in words or words.startswith(self.minus) else ATOM)

    def applied(self, wire: Wire, operands: Sequence[Text], axes: str = "") -> Text:
        """An edge on the texts of its operands. `axes` are the letters of its target axes."""
        op, brackets = wire.op, f"[{axes}]" if axes else ""
        if isinstance(op, ops.Contract):
            product = self._product(operands)
            return Text(f"sum{brackets}({product.words})") if axes else product
        if op == ops.Map("add"):
            terms = sorted((x.words for x in operands), key=lambda words: words.startswith(self.minus))
            return Text(" + ".join(terms).replace(f" + {self.minus}", f" {self.minus} "), SUM)
        if op == ops.Map("recip"):
            return Text(f"1/{operands[0].within(ATOM)}", PRODUCT)
        if isinstance(op, ops.Map) and op.function.infix:
            return Text(f" {op.function.infix} ".join(x.within(PRODUCT) for x in operands), SUM)
        name, listed = op.dtype if isinstance(op, ops.Cast) else op.label, [x.words for x in operands]
        if self.brief:
            short = {1: "max", -1: "min"}.get(op.extreme, "cat" if op == ops.Concat() else name)
            name = re.sub("loat|nt", "", name) if isinstance(op, ops.Cast) else short
            listed = listed if len(listed) <= 5 else [*listed[:2], "…", listed[-1]]
        return Text(f"{name}{brackets}({', '.join(listed)})")

    def _product(self, factors: Sequence[Text]) -> Text:
        """With one sign in front, powers for repeated factors, and the divisors last."""
        negative, above, below = False, Counter[str](), list[str]()
        for words in (x.within(PRODUCT) for x in factors):
            negative ^= words.startswith(self.minus)
            words = words.removeprefix(self.minus)
            if words.startswith("1/") and not _has(words[2:], "/·*"):
                below.append(words[2:])
            elif words != "1":
                above[words] += 1
        powers = []
        for turn, (words, count) in enumerate(above.items(), 1):
            ambiguous = _has(words, "/·*²³") if count > 1 else _has(words, "/") and turn < len(above)
            words = f"({words})" if ambiguous else words
            powers += [words + "²³"[count - 2]] if count in (2, 3) and "…" not in words else [words] * count
        quotient = self.over.join([self.times.join(powers) or "1", *below])
        return Text(self.minus + quotient if negative else quotient, PRODUCT)


FULL, BRIEF = Notation(" * ", " / ", "-", brief=False), Notation("·", "/", "−", brief=True)


def inequality(index: Ix) -> str:
    """That an index is not negative, with positive terms on each side: `i ≥ j`."""
    left, right = (from_terms((m, abs(c)) for m, c in terms_of(index) if (c > 0) == sign) for sign in (True, False))
    return f"{left} ≥ {right}"


def range_of(op: ops.Scan) -> str:
    """The steps of a loop, as Python writes them."""
    low, high = (
        str(ends[0]) if len(ends) == 1 else f"{choose}({', '.join(map(str, ends))})"
        for choose, ends in (("max", op.lows), ("min", op.highs))
    )
    limits = [low, high, str(op.step)] if op.step > 1 else [high] if low == "0" else [low, high]
    return f"{op.name} in range({', '.join(limits)})"


def formula(x: Array, namer: Namer = lambda _: None, width: int = 100) -> str:
    """The entry of `x` at `subscript(x.shape)`, with as much detail as fits. What is left out shows as "…"."""
    best = ""
    for depth in range(1, 12):
        letters = _letters()
        text = _Indexed(namer, letters).array(x, _point(x.shape, letters), depth).words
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


def _in_full(value: Exact) -> str:
    if isinstance(value, Fraction) and len(str(value)) > 7:
        return f"{float(value):.9g}" if abs(value) < 1e300 else "huge"
    return str(value)


def _rounded(value: Exact) -> str:
    if isinstance(value, Irrational) and value.root == 2 and not value.pi and not value.ln2:
        top, bottom = abs(value.ratio).as_integer_ratio()
        if 1 in (top, bottom):
            root = f"√{top}" if bottom == 1 else f"1/√{bottom}"
            return f"-{root}" if value.ratio < 0 else root
    if isinstance(value, Fraction):
        if value in LOWEST.values():
            return "lowest"
        value = value if abs(value) < 1e300 else math.inf if value > 0 else -math.inf
    if isinstance(value, Fraction) and len(str(value)) <= 7:
        decimal = Fraction(f"{float(value):.4g}") == value
        if value.denominator == 1 or not decimal or (abs(value.numerator) == 1 and value.denominator % 10):
            return str(value)
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{float(value):.4g}")


def _has(words: str, signs: str) -> bool:
    """Whether one of the signs stands outside all brackets."""
    depths = itertools.accumulate((c in "([") - (c in ")]") for c in words)
    return any(c in signs and not depth for c, depth in zip(words, depths, strict=True))


class _Indexed:
    """Writes one entry of an array, going down to a given depth."""

    def __init__(self, namer: Namer, letters: Iterator[str]) -> None:
        self.namer, self.letters = namer, letters

    def array(self, x: Array, point: Sequence[Ix], depth: int) -> Text:
        wire, op, at = x.wire, x.wire.op, x.at(point)
        if isinstance(op, ops.Constant):
            return FULL.number(op.value)
        if isinstance(op, ops.Position):
            return Text(inequality(at[0]) if wire.dtype == "bool" else str(at[0]), SUM)
        if name := self.namer(wire) or (not wire.operands and _leaf(op)):
            return Text(name + _brackets(at, wire.shape))
        if op in (ops.Map("copy"), ops.Map("detach")):
            return self.array(wire.operands[0], at, depth)
        return self._edge(wire, at, depth - 1) if depth else Text("…")

    def _edge(self, wire: Wire, at: Shape, depth: int) -> Text:
        op, rank = wire.op, wire.batch_rank
        if isinstance(op, ops.Scan):
            return Text(f"scan[{op.name}](…){_brackets(at, wire.shape)}")
        # Target axes of one size share their letters, as those of a contraction must.
        targets = {s: _point(s, self.letters) for s in dict.fromkeys(x.shape[rank:] for x in wire.operands)}
        operands = [self.array(x, (*at[:rank], *targets[x.shape[rank:]]), depth) for x in wire.operands]
        text = FULL.applied(wire, operands, ",".join(str(i) for point in targets.values() for i in point if i != 0))
        return text._replace(words=text.words + _brackets(at[rank:], wire.shape[rank:]))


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
