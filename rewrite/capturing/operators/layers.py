"""Attention, normalisation layers and losses."""

from __future__ import annotations

import math
from typing import Any

import torch

from hypergraph import build as b
from hypergraph import definitions
from hypergraph.index import Ix, exact_quotient, positions, product
from hypergraph.wire import Array
from rewrite.capturing.operators.creation import dropped
from rewrite.capturing.operators.elementwise import minus
from rewrite.capturing.operators.reductions import moments, safe_softmax
from rewrite.capturing.operators.registry import Call, Unsupported, handles, require, widened
from rewrite.capturing.operators.views import along
from rewrite.capturing.positional import combine, convert, negate

_BCE_EPSILON = 1e-12
_f = b.pointwise


@handles("scaled_dot_product_attention")
def _attention(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    dropout: float,
    causal: bool,
    *,
    scale: Any = None,
    enable_gqa: bool,
) -> Array:
    lead = call.shape[:-2]
    q, k, v = (call.array(x) for x in (q, k, v))
    if enable_gqa:
        k, v = (_shared_heads(x, lead[-1]) for x in (k, v))
    if isinstance(scale, Array) or (scale is None and not isinstance(q.shape[-1], int)):
        q, scale = b.mul(q, call.array(scale) if scale else _f("rsqrt", call.array(q.shape[-1]))), 1
    factor = call.exact(scale if scale is not None else int(str(q.shape[-1])) ** -0.5)
    operands = [x.expand(lead + x.shape[-2:]) for x in (q, k, v)]
    if mask is not None and b.value_of(mask) != int(mask.dtype == "bool"):
        operands.append(mask.expand((*lead, q.shape[-2], k.shape[-2])))
    causal = causal and k.shape[-2] != 1
    if dropout == 0:
        return definitions.define("attention", operands, len(lead), scale=factor, causal=causal)
    scores = widened(b.mul(b.matmul(operands[0], operands[1].move(-1, -2)), factor))
    if causal:
        *_, i, j = positions(scores.shape)
        scores = b.where(b.holds(scores.shape, i - j), scores, -math.inf)
    for m in operands[3:]:
        scores = b.where(m, scores, -math.inf) if m.dtype == "bool" else b.add(scores, convert(m, scores.dtype))
    weights = safe_softmax(call, scores, -1) if operands[3:] else definitions.along("softmax", scores, -1)
    return b.matmul(call.array(dropped(call, weights, dropout, None)), operands[2])


def _shared_heads(x: Array, heads: Ix) -> Array:
    group = exact_quotient(heads, x.shape[-3])
    if group is None:
        raise Unsupported
    return along(x, -3, heads, lambda head: head // group)


def _affine(x: Array, gain: Array | None, bias: Array | None) -> Array:
    x = x if gain is None else b.mul(x, convert(gain, x.dtype))
    return x if bias is None else b.add(x, convert(bias, x.dtype))


def _normalise(call: Call, name: str, x: Array, count: int, affine: list[Array | None], eps: float) -> Array:
    given = [part for part in affine if part is not None]
    if given and (affine[0] is None or any(part.dtype != x.dtype for part in given)):
        plain = definitions.define(name, [widened(x)], x.rank - count, eps=call.exact(eps))
        return call.array(_affine(plain, *[*affine, None][:2]))
    operands = [x, *(part.expand(x.shape) for part in given)]
    return call.array(definitions.define(name, operands, x.rank - count, eps=call.exact(eps)))


@handles("layer_norm")
def _layer_norm(call: Call, x: Array, shape: list[Ix], gain: Any, bias: Any, eps: float) -> Array:
    return _normalise(call, "layer_norm", x, len(shape), [gain, bias], eps)


@handles("native_layer_norm")
def _native_layer_norm(call: Call, x: Array, shape: list[Ix], gain: Any, bias: Any, eps: float) -> list[Array]:
    mean, variance = moments(widened(x), list(range(x.rank - len(shape), x.rank)))
    statistics = zip((mean, _f("rsqrt", b.add(variance, call.exact(eps)))), call.types[1:], strict=True)
    return [
        _layer_norm(call, x, shape, gain, bias, eps),
        *(call.context.detach(convert(s, t.dtype)) for s, t in statistics),
    ]


@handles("rms_norm")
def _rms_norm(call: Call, x: Array, shape: list[Ix], gain: Array | None, eps: float | None) -> Array:
    eps = torch.finfo(getattr(torch, widened(x).dtype)).eps if eps is None else eps
    return _normalise(call, "rms_norm", x, len(shape), [gain], eps)


def _by_channel(x: Array, values: Array | None) -> Any:
    return None if values is None else convert(values, x.dtype).reshape((x.shape[1], *[1] * (x.rank - 2)))


@handles("group_norm")
def _group_norm(call: Call, x: Array, groups: int, gain: Any, bias: Any, eps: float) -> Array:
    grouped = widened(x).reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    plain = definitions.define("layer_norm", [grouped], 2, eps=call.exact(eps)).reshape(x.shape)
    return call.array(_affine(plain, _by_channel(plain, gain), _by_channel(plain, bias)))


@handles("batch_norm instance_norm")
def _batch_norm(
    call: Call, x: Array, gain: Any, bias: Any, mean: Any, variance: Any, train: bool, rate: float, eps: float
) -> Array:
    x = widened(x)
    if train:
        axes = [0, *range(2, x.rank)] if call.name == "batch_norm" else list(range(2, x.rank))
        centre, spread = moments(x, axes)
        if mean is not None and variance is not None:
            count = b.constant(product(x.shape[k] for k in axes), x.dtype)
            unbiased = b.mul(spread, b.div(count, combine("add", count, b.constant(-1, x.dtype))))
            for name, old, new in (("running_mean", mean, centre), ("running_var", variance, unbiased)):
                new = convert(b.reduce("mean", call.context.detach(new), [0]).reshape(old.shape), old.dtype)
                call.write(name, b.add(b.mul(old, call.exact(1 - rate)), b.mul(new, call.exact(rate))))
    else:
        call.context.note("running variances are not negative")
        centre, spread = _by_channel(x, mean), _by_channel(x, variance)
    scale = _affine(_f("rsqrt", b.add(spread, call.exact(eps))), _by_channel(x, gain), None)
    return call.array(_affine(b.sub(x, centre), scale, _by_channel(x, bias)))


@handles("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    call: Call, x: Array, gain: Any, bias: Any, mean: Any, variance: Any, rate: float, eps: float
) -> list[Array]:
    require(all(t.shape == (0,) for t in call.types[1:]))
    unused = [b.constant(0, t.dtype, t.shape) for t in call.types[1:]]
    return [_batch_norm(call, x, gain, bias, mean, variance, False, rate, eps), *unused]


def _reduced(losses: Array, reduction: int) -> Array:
    """torch numbers its reductions: none, mean, sum."""
    if not reduction:
        return losses
    return convert(b.reduce("mean" if reduction == 1 else "sum", widened(losses), range(losses.rank)), losses.dtype)


@handles("nll_loss nll_loss_nd nll_loss2d")
def _nll(call: Call, x: Array, labels: Array, weight: Any, reduction: int, ignored: int, smoothing: float = 0) -> Array:
    x, labels = x.move(min(1, x.rank - 1), -1), convert(labels, "int64")
    labels = labels.reshape(x.shape[:-1])
    counted = negate(combine("eq", labels, b.constant(ignored, "int64")))
    labels = b.where(counted, labels, 0)
    losses, shares = minus(b.gather(x, [labels])), b.constant(1, x.dtype, labels.shape)
    if weight is not None:
        shares = b.gather(convert(weight, x.dtype), [labels])
        losses, x = b.mul(losses, shares), b.mul(x, convert(weight, x.dtype))
    if smoothing:
        uniform = minus(b.reduce("mean", x, [-1]))
        losses = b.add(b.mul(losses, call.exact(1 - smoothing)), b.mul(uniform, call.exact(smoothing)))
    losses = b.where(counted, losses, 0)
    if reduction != 1:
        return call.array(_reduced(losses, reduction))
    return call.array(b.div(_reduced(widened(losses), 2), _reduced(widened(b.where(counted, shares, 0)), 2)))


@handles("cross_entropy_loss")
def _cross_entropy(
    call: Call, x: Array, labels: Array, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Array:
    classes = min(1, x.rank - 1)
    logs = definitions.along("log_softmax", call.array(x), classes)
    if "float" not in labels.dtype:
        return _nll(call, logs, labels, weight, reduction, ignored, smoothing)
    logs, shares = logs.move(classes, -1), call.array(labels).move(classes, -1)
    if smoothing:
        shares = b.add(b.mul(shares, call.exact(1 - smoothing)), b.div(call.array(smoothing), logs.shape[-1]))
    return _reduced(minus(b.reduce("sum", _affine(b.mul(logs, shares), weight, None), [-1])), reduction)


@handles("binary_cross_entropy")
def _binary_cross_entropy(call: Call, x: Array, target: Array, weight: Any, reduction: int) -> Array:
    # Near 0 and 1, torch's gradient is not that of the logarithms: it divides by no less than an epsilon.
    fixed = call.context.detach(x)
    saturated = _f("le", b.mul(fixed, b.sub(1, fixed)), _BCE_EPSILON)
    p = x if fixed == x else b.where(saturated, fixed, x)
    yes, no = (_f("clamp_min", log, -100) for log in (_f("log", p), _f("log1p", minus(p))))
    losses = b.sub(b.mul(b.sub(target, 1), no), b.mul(target, yes))
    if fixed != x:
        slope = b.where(saturated, b.div(b.sub(fixed, call.context.detach(target)), _BCE_EPSILON), 0)
        losses = b.add(losses, b.mul(b.sub(x, fixed), slope))
    return _reduced(_affine(losses, weight, None), reduction)


@handles("binary_cross_entropy_with_logits")
def _logistic_loss(call: Call, x: Array, target: Array, weight: Any, positive: Any, reduction: int) -> Array:
    x, target = call.array(x), call.array(target)
    miss = _f("softplus", minus(x))
    if positive is not None:
        miss = b.mul(miss, b.add(b.mul(b.sub(call.array(positive), 1), target), 1))
    return _reduced(_affine(b.add(b.mul(b.sub(1, target), x), miss), weight, None), reduction)


@handles("mse_loss l1_loss")
def _distance_loss(call: Call, x: Array, target: Array, reduction: int) -> Array:
    gap = b.sub(call.array(x), call.array(target))
    return _reduced(b.mul(gap, gap) if call.name == "mse_loss" else _f("abs", gap), reduction)
