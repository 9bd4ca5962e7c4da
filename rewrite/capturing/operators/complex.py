"""Complex tensors, as pairs of real arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hypergraph import build as b
from hypergraph.ops import Type
from hypergraph.wire import Array
from rewrite.capturing.opaque import opaque_edge
from rewrite.capturing.operators.reductions import root
from rewrite.capturing.operators.registry import Call, Handler, handler_of, require
from rewrite.capturing.private import tree_leaves, tree_map

_REAL = {"complex64": "float32", "complex128": "float64"}
_COMPLEX = {real: name for name, real in _REAL.items()}


@dataclass(frozen=True)
class Complex:
    real: Array
    imag: Array

    @property
    def type(self) -> Type:
        return Type(self.real.shape, _COMPLEX.get(self.real.dtype, "complex32"))

    def map(self, function: Callable[[Array], Array]) -> Complex:
        return Complex(function(self.real), function(self.imag))


def parts(z: Complex) -> tuple[Array, Array]:
    return z.real, z.imag


def side_by_side(z: Complex) -> Array:
    return b.concat([z.real.insert(-1), z.imag.insert(-1)], -1)


def joined(value: Array | Complex) -> Array:
    """One array, as an output or an opaque call needs."""
    return value if isinstance(value, Array) else opaque_edge("aten.complex.default", parts(value), {}, [value.type])[0]


def translate_call(call: Call, values: Mapping[str, Any]) -> Any:
    """The result of a call, or `Unsupported`."""
    leaves = [x for value in values.values() for x in (value if isinstance(value, list) else [value])]
    if not any(map(_is_complex, leaves)) and not any(t.dtype in _REAL for t in call.types):
        return handler_of(call)(call, values)
    real = dataclasses.replace(call, types=[Type(t.shape, _REAL.get(t.dtype, t.dtype)) for t in call.types])
    values = tree_map(_split, dict(values))
    if call.name in _SPECIAL:
        return _SPECIAL[call.name](real, values)
    handler = handler_of(call)
    if handler.complex == "native":
        return handler(real, values)
    require(handler.complex and all(t.dtype in _REAL for t in call.types))
    count = sum(isinstance(x, Array | Complex) for x in tree_leaves(values))

    def on(*sides: int) -> Any:
        supply = iter(sides)
        chosen = tree_map(
            lambda x: parts(as_complex(real, x))[next(supply)] if isinstance(x, Array | Complex) else x, values
        )
        return handler(real, chosen)

    if handler.complex == "bilinear":
        require(count == 2)
        return Complex(b.sub(on(0, 0), on(1, 1)), b.add(on(0, 1), on(1, 0)))
    re, im = on(*[0] * count), on(*[1] * count)
    return [Complex(*pair) for pair in zip(re, im, strict=True)] if isinstance(re, list) else Complex(re, im)


def _is_complex(x: Any) -> bool:
    return isinstance(x, Complex | complex) or (isinstance(x, Array) and x.dtype in _REAL)


def _split(x: Any) -> Any:
    if not isinstance(x, Array) or x.dtype not in _REAL:
        return x
    (resolved,) = opaque_edge("aten.resolve_conj.default", [x], {}, [x.type])
    (both,) = opaque_edge("aten.view_as_real.default", [resolved], {}, [Type((*x.shape, 2), _REAL[x.dtype])])
    return Complex(both.select(-1, 0), both.select(-1, 1))


def as_complex(call: Call, x: Any) -> Complex:
    if isinstance(x, Complex):
        return x.map(call.array)
    if isinstance(x, complex):
        return Complex(call.array(x.real), call.array(x.imag))
    return Complex(call.array(x), b.constant(0, call.dtype, call.array(x).shape))


def _sum(call: Call, *terms: tuple[int, Array, Array]) -> Array:
    """A signed sum of products, without the terms that stand for the missing part of a real or imaginary number."""
    kept = [(sign, b.mul(x, y)) for sign, x, y in terms if b.value_of(x) != 0 and b.value_of(y) != 0]
    return b.add(*(x if sign > 0 else b.neg(x) for sign, x in kept) if kept else [call.array(0)]).expand(call.shape)


def _times(call: Call, x: Any, y: Any) -> Complex:
    (p, q), (r, s) = parts(as_complex(call, x)), parts(as_complex(call, y))
    return Complex(_sum(call, (1, p, r), (-1, q, s)), _sum(call, (1, p, s), (1, q, r)))


def _plus(call: Call, x: Any, y: Any, *, alpha: Any = 1) -> Complex:
    z, w = as_complex(call, x), as_complex(call, y) if alpha == 1 else _times(call, y, alpha)
    combine = b.sub if call.name == "sub" else b.add
    return Complex(combine(z.real, w.real), combine(z.imag, w.imag))


def _norm(z: Complex) -> Array:
    return b.add(b.mul(z.real, z.real), b.mul(z.imag, z.imag))


def _over(call: Call, x: Any, y: Any) -> Complex:
    w = as_complex(call, y)
    if not _is_complex(y):
        return as_complex(call, x).map(lambda part: b.div(part, w.real))
    return _times(call, x, _conjugate(call, w)).map(lambda part: b.div(part, _norm(w)))


def _conjugate(call: Call, z: Complex) -> Complex:
    return Complex(z.real, b.neg(z.imag))


def _polar(call: Call, length: Array, angle: Array) -> Complex:
    turn = Complex(b.pointwise("cos", angle), b.pointwise("sin", angle))
    return turn.map(lambda part: (part if b.value_of(length) == 1 else b.mul(length, part)).expand(call.shape))


def _exp(call: Call, z: Complex) -> Complex:
    return _polar(call, call.array(1) if b.value_of(z.real) == 0 else b.pointwise("exp", z.real), z.imag)


_NOT_LINEAR: dict[str, Callable[..., Any]] = {
    "complex": lambda call, x, y: Complex(*b.broadcast(x, y)),
    "polar": _polar,
    "view_as_complex": lambda call, x: Complex(x.select(-1, 0), x.select(-1, 1)),
    "view_as_real": lambda call, z: side_by_side(z),
    "real": lambda call, z: z.real,
    "imag": lambda call, z: z.imag,
    "abs": lambda call, z: root(_norm(z)),
    "angle": lambda call, z: b.pointwise("atan2", z.imag, z.real),
    "exp": _exp,
    "mul": _times,
    "div": _over,
    "add": _plus,
    "sub": _plus,
    "index": lambda call, z, indices: z.map(lambda part: handler_of(call).function(call, part, indices)),
    **dict.fromkeys(("conj", "_conj", "conj_physical"), _conjugate),
}
_SPECIAL = {name: Handler(function) for name, function in _NOT_LINEAR.items()}
_SPECIAL |= dict.fromkeys(("to", "_to_copy", "type_as", "resolve_conj"), Handler(as_complex, ignores="other"))
