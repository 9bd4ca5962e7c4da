"""Tensors that are made from nothing: constants, ranges and random draws."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import torch

from hypergraph import build as b
from hypergraph.dtypes import is_float
from hypergraph.index import Index, positions
from hypergraph.ops import Type
from hypergraph.wire import Array
from rewrite.capturing import private
from rewrite.capturing.operators.registry import Call, handles, require
from rewrite.capturing.positional import combine, convert


@handles("zeros zeros_like new_zeros zero", "linear", ignores="self size")
@handles("empty empty_like new_empty empty_strided new_empty_strided", "linear", ignores="self size stride")
def _zeros(call: Call) -> Array:
    return call.context.empty(call.types[0]) if "empty" in call.name else b.constant(0, call.dtype, call.shape)


@handles("ones ones_like new_ones", ignores="self size")
def _ones(call: Call) -> Array:
    return b.constant(1, call.dtype, call.shape)


@handles("full full_like new_full scalar_tensor", ignores="self size")
def _full(call: Call, value: Any) -> Array:
    return call.array(value).expand(call.shape)


@handles("eye", ignores="n m")
def _eye(call: Call) -> Array:
    i, j = (b.position(call.shape, p) for p in positions(call.shape))
    return convert(combine("eq", i, j), call.dtype)


@handles("arange", ignores="end")
def _arange(call: Call, start: Any = 0, step: Any = 1) -> Array:
    start, step = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, step))
    if isinstance(start, int | Index) and isinstance(step, int | Index):
        return convert(b.position(call.shape, start + step * positions(call.shape)[0]), call.dtype)
    require(is_float(call.dtype) or isinstance(start, Array))
    return combine("add", combine("mul", call.array(b.arange(call.shape[0])), call.array(step)), call.array(start))


@handles("linspace")
def _linspace(call: Call, start: Any, stop: Any, count: Any) -> Array:
    require(is_float(call.dtype) and isinstance(count, int))
    start, stop = (call.context.detach(x) if isinstance(x, Array) else x for x in (start, stop))
    span = combine("add", call.array(stop), b.neg(call.array(start)))
    step = combine("mul", span, b.constant(Fraction(1, max(count - 1, 1)), call.dtype))
    return combine("add", combine("mul", call.array(b.arange(count)), step), call.array(start))


def draw_like(call: Call, example: torch.Tensor | None, kind: Type, name: str, **params: Any) -> Array:
    """A draw whose axes are in the order of the example's memory, which is the order in which torch fills it."""
    order = list(range(len(kind.shape)))
    if example is not None and not example.is_contiguous():
        strides = [private.example_size(s) for s in torch.empty_like(example).stride()]
        order.sort(key=lambda k: -strides[k])
    draw = call.context.draw(Type(tuple(kind.shape[k] for k in order), kind.dtype), name, **params)
    return draw.permute([order.index(k) for k in range(len(order))])


def dropped(call: Call, x: Array, p: Any, example: torch.Tensor | None) -> Array:
    rate = call.exact(p)
    if rate in (0, 1):
        return b.mul(x, 0) if rate else x
    keep = 1 - rate if isinstance(rate, Fraction) else call.exact(1 - p)
    return b.div(b.mul(x, draw_like(call, example, x.type, "bernoulli", p=keep)), keep)


@handles("dropout")
def _dropout(call: Call, x: Array, p: float, train: bool) -> Array:
    return dropped(call, x, p, next(iter(call.examples.values()))) if train else x


@handles("feature_dropout alpha_dropout feature_alpha_dropout")
def _idle_dropout(call: Call, x: Array, p: float, train: bool) -> Array:
    require(not train or p == 0)
    return x


@handles("native_dropout")
def _native_dropout(call: Call, x: Array, p: float, train: bool | None) -> list[Array]:
    require(train is not False and 0 < p < 1)
    keep = call.exact(1 - p)
    mask = draw_like(call, call.examples["input"], x.type, "bernoulli", p=keep)
    return [b.div(b.mul(x, mask), keep), convert(mask, "bool")]


@handles("bernoulli.p bernoulli_.float")
def _bernoulli(call: Call, x: Array, p: float) -> Array:
    like = call.examples["self"] if private.schema(call.op).is_mutable else None
    return draw_like(call, like, x.type, "bernoulli", p=call.exact(p))


@handles("rand randn rand_like randn_like", ignores="self size")
def _random(call: Call) -> Array:
    return draw_like(call, call.examples.get("self"), call.types[0], "normal" if "randn" in call.name else "uniform")


@handles("normal_.default")
def _normal(call: Call, x: Array, mean: float, deviation: float) -> Array:
    draw = draw_like(call, call.examples["self"], x.type, "normal")
    return combine("add", combine("mul", draw, call.array(deviation)), call.array(mean))


@handles("uniform_.default")
def _uniform(call: Call, x: Array, low: float, high: float) -> Array:
    draw = draw_like(call, call.examples["self"], x.type, "uniform")
    return combine("add", combine("mul", draw, call.array(high - low)), call.array(low))
