"""Triton's values: blocks of numbers or pointers, with its broadcasting, its type promotion and its operators."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import triton.language as tl

from hypergraph.exact import Exact, Irrational, snap
from hypergraph.index import Ix
from rewrite.lifting import terms as t
from rewrite.lifting.errors import Unreadable
from rewrite.lifting.terms import Kind, Term

if TYPE_CHECKING:
    from rewrite.lifting.layouts import Buffer

_RANK = {"bool": 0, "int": 1, "float": 2}


def lanes(shape: Sequence[int]) -> tuple[Ix, ...]:
    """A position in a block. Lanes are named from the last axis, so broadcasting changes no term."""
    return tuple(t.variable(f"lane{len(shape) - k}", n) for k, n in enumerate(shape))


@dataclass(frozen=True, eq=False)
class Block:
    """`term` is the entry at `lanes(shape)`. For pointers into `buffer` it is an offset, counted in entries.

    Sums and products of integers are not wrapped round until `exact` is asked for, which gives the same value.
    """

    term: Term
    shape: tuple[int, ...]
    dtype: Any
    buffer: Buffer | None = None

    @property
    def exact(self) -> Term:
        if self.term.kind != "int" or self.buffer is not None:
            return self.term
        return t.wrap(self.term, self.dtype.get_int_min_value(), self.dtype.get_int_max_value())

    @property
    def scalar(self) -> Ix:
        if math.prod(self.shape) != 1 or self.buffer:
            raise Unreadable("it needs one integer, and was given a block or a pointer")
        return self.exact.ix

    def at(self, point: Sequence[Ix]) -> Term:
        pairs = zip(lanes(self.shape), point, strict=True)
        return t.substitute(self.term, {v: p for lane, p in pairs for v in t.variables_of([lane])})

    def holding(self, term: Term, shape: Sequence[int] | None = None) -> Block:
        return dataclasses.replace(self, term=term, shape=self.shape if shape is None else tuple(shape))

    def reindex(self, shape: Sequence[int], point: Callable[..., Sequence[Ix]]) -> Block:
        return self.holding(self.at(point(*lanes(shape))), shape)

    def __bool__(self) -> bool:
        raise Unreadable("it needs the truth of a block before the kernel runs")


def kind_of(dtype: Any) -> Kind:
    return "float" if dtype.is_floating() else "bool" if dtype.is_bool() else "int"


def common_shape(*blocks: Block) -> tuple[int, ...]:
    rank = max(len(x.shape) for x in blocks)
    columns = list(zip(*((1,) * (rank - len(x.shape)) + x.shape for x in blocks), strict=True))
    if any(len(set(column) - {1}) > 1 for column in columns):
        raise Unreadable(f"blocks of shapes {', '.join(str(list(x.shape)) for x in blocks)} do not broadcast")
    return tuple(map(max, columns))


def static(x: Any) -> Any:
    """A value that has to be known before the kernel runs, such as a shape or an axis."""
    if isinstance(x, tuple | list):
        return tuple(map(static, x))
    if isinstance(x, Block) and (x.shape or x.buffer or x.exact.value is None or x.term.kind == "float"):
        raise Unreadable("it needs a constant, and was given a value that is computed as the kernel runs")
    return x.exact.value if isinstance(x, Block) else x


class Arithmetic:
    """Operators on blocks and Python numbers. `source` is the line that is being read."""

    def __init__(self) -> None:
        self.source = ""
        self.notes: dict[str, None] = {}
        """What the reading takes for granted."""

    def exact(self, value: float) -> Exact:
        exact = snap(value)
        if isinstance(exact, Fraction) and isinstance(single := snap(value, True), Irrational) and single.ln2:
            # Kernels spell log₂(e) to the few digits that float32 holds.
            exact = single
        if math.isfinite(value) and exact != value and exact != Fraction(repr(value)):
            self.notes[f"the literal {value:.17g} is read as {exact}"] = None
        return exact

    def block(self, x: Any) -> Block:
        if isinstance(x, Block):
            return x
        if isinstance(x, bool):
            return Block(t.TRUE if x else t.FALSE, (), tl.int1)
        if isinstance(x, int):
            fitting = (
                d for d in (tl.int32, tl.uint32, tl.int64) if d.get_int_min_value() <= x <= d.get_int_max_value()
            )
            return Block(t.integer(x), (), next(fitting, tl.uint64))
        if isinstance(x, float):
            return Block(t.number(self.exact(x)), (), tl.float32)
        raise Unreadable(f"it uses a {type(x).__name__} as a number")

    def cast(self, value: Any, dtype: Any) -> Block:
        x = self.block(value)
        dtype = dtype.scalar
        if x.dtype == dtype:
            return x
        if x.buffer or dtype.is_ptr():
            raise Unreadable("it casts to or from a pointer")
        if dtype.is_fp8() or dtype.is_uint64():
            raise Unreadable(f"it casts to {dtype}")
        return Block(t.convert(x.exact, kind_of(dtype), self.source), x.shape, dtype)

    def promoted(self, a: Any, b: Any, divides: bool = False) -> tuple[Block, Block]:
        """Two operands in the datatype that Triton computes in. A Python number yields to a block of its kind."""
        x, y = self.block(a), self.block(b)
        if x.buffer or y.buffer:
            raise Unreadable("it computes with a pointer, beyond adding an offset")
        types = [x.dtype, y.dtype]
        for k, (number, other) in enumerate(((a, b), (b, a))):
            yields = _RANK[kind_of(types[k])] <= _RANK[kind_of(types[1 - k])]
            if not isinstance(number, Block) and isinstance(other, Block) and yields:
                types[k] = own = types[1 - k]
                if kind_of(own) == "int" and not own.get_int_min_value() <= number <= own.get_int_max_value():
                    raise Unreadable(f"{number} does not fit {own}")
        floats = [d for d in types if d.is_floating()]
        if not floats:
            dtype = max(types, key=lambda d: (d.primitive_bitwidth, d.is_int_unsigned()))
        elif tl.float64 in floats:
            dtype = tl.float64
        elif divides or tl.float32 in floats or (tl.float16 not in floats and types[0] != types[1]):
            dtype = tl.float32
        else:
            dtype = tl.float16 if tl.float16 in floats else floats[0]
        if dtype.is_fp8():
            raise Unreadable(f"it computes in {dtype}")
        return self.cast(x, dtype), self.cast(y, dtype)

    def real(self, x: Any) -> Block:
        x = self.block(x)
        return x if kind_of(x.dtype) == "float" else self.cast(x, tl.float32)

    def function(self, name: str, *operands: Any) -> Block:
        xs = [*map(self.real, operands)]
        return xs[0].holding(t.function(name, *(x.term for x in xs), source=self.source), common_shape(*xs))

    def where(self, condition: Any, a: Any, b: Any) -> Block:
        test = self.cast(condition, tl.int1)
        pointers = isinstance(a, Block) and isinstance(b, Block) and a.buffer is not None and a.buffer is b.buffer
        x, y = (a, b) if pointers else self.promoted(a, b)
        return x.holding(t.where(test.term, x.term, y.term, self.source), common_shape(test, x, y))

    def unary(self, op: str, value: Any) -> Block:
        x = self.cast(value, tl.int1) if op == "not" else self.block(value)
        if op == "pos":
            return x
        if x.buffer or (op, x.term.kind) in (("neg", "bool"), ("invert", "float")):
            raise Unreadable(f"{op} of {x.dtype} is not read")
        if x.term.kind == "bool":
            return x.holding(t.negation(x.term))
        return x.holding(t.neg(x.term, self.source) if op == "neg" else t.integer(-1 - x.term.ix))

    def binary(self, op: str, a: Any, b: Any) -> Block:
        """`op` is named as in the `operator` module, or is "maximum" or "minimum"."""
        if op == "add" and isinstance(b, Block) and b.buffer:
            a, b = b, a
        if op in ("add", "sub") and isinstance(a, Block) and a.buffer:
            step = self.block(b)
            if step.buffer or step.term.kind == "float":
                raise Unreadable(f"it moves a pointer by a {step.dtype}")
            if "load" in step.term.ops and step.dtype.primitive_bitwidth <= 32 and a.buffer.span > 2**31:
                raise Unreadable(f"a loaded offset of {step.dtype} cannot reach all of {a.buffer.name}")
            offset = t.convert(step.exact, "int").ix
            return a.holding(t.integer(a.term.ix + (offset if op == "add" else -offset)), common_shape(a, step))
        x, y = self.promoted(a, b, divides=op in ("truediv", "mod"))
        if op == "truediv":
            x, y = self.real(x), self.real(y)
        term = self._binary(op, x, y)
        if op in ("add", "sub", "mul") and x.dtype == tl.int32 and "load" in term.ops:
            self.notes["the kernel's 32-bit arithmetic on loaded integers does not overflow"] = None
        return Block(term, common_shape(x, y), tl.int1 if term.kind == "bool" else x.dtype)

    def _binary(self, op: str, x: Block, y: Block) -> Term:
        a, b, source = x.term, y.term, self.source
        match op, a.kind:
            case "lt" | "le" | "eq", _:
                return t.compare(op, x.exact, y.exact)
            case "gt" | "ge", _:
                return t.compare("lt" if op == "gt" else "le", y.exact, x.exact)
            case ("ne", _) | ("xor", "bool"):
                return t.negation(t.compare("eq", x.exact, y.exact))
            case "maximum" | "minimum", _:
                return t.extreme(op, x.exact, y.exact, source)
            case "and_" | "mul", "bool":
                return t.every([a, b])
            case "or_", "bool":
                return t.some([a, b])
            case "add" | "sub", "int" | "float":
                return t.add(a, b if op == "add" else t.neg(b, source), source)
            case "mul", _:
                return t.mul(a, b, source)
            case "truediv", _:
                return t.mul(a, t.function("recip", b, source=source), source)
            case "floordiv" | "mod", "int":
                return t.divide("quotient" if op == "floordiv" else "remainder", x.exact, y.exact)
            case "lshift" | "rshift" | "and_" | "or_" | "xor", "int":
                return _bitwise(op, x.exact, y.exact, x.dtype.primitive_bitwidth)
        raise Unreadable(f"{op.rstrip('_')} of {x.dtype} is not read")


def _bitwise(op: str, a: Term, b: Term, bits: int) -> Term:
    if op in ("lshift", "rshift") and b.value is not None and 0 <= b.value < bits:
        return t.integer(a.ix * 2**b.value if op == "lshift" else a.ix // 2**b.value)
    for x, mask in ((a, b), (b, a)) if op == "and_" else ():
        if mask.value is not None and mask.value >= 0 and math.log2(mask.value + 1).is_integer():
            return t.integer(x.ix % (mask.value + 1))
    if op in ("lshift", "rshift") or not (a.static and b.static):
        raise Unreadable("it works on the bits of a loaded integer, or shifts by an amount that varies")
    name = f"bitwise_{op.rstrip('_')}"
    if a.value is not None and b.value is not None:
        return t.integer({"and_": a.value & b.value, "or_": a.value | b.value, "xor": a.value ^ b.value}[op])
    return t.node("bitwise", "int", [a, b], attribute=name)
