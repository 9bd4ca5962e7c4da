"""Random torch programs, which `fuzz.py` runs through capture, optimisation and lowering."""

import dataclasses
import math
import operator

import torch
import torch.nn.functional as F
from torch import nn

from rewrite.optimising.targets import resolve

ROWS, COLUMNS = 6, 8
LONG, SHORT = (131, 150), (3, 8)


def cramped():
    """A machine on which tiling pays at small sizes."""
    return dataclasses.replace(
        resolve("cpu"), memory=((1 << 14, 1e11), (math.inf, 1e8)), fast_bytes=1 << 14, launch_seconds=1e-7, units=1
    )


def _behind(x):
    return torch.arange(x.shape[0])[:, None] - torch.arange(x.shape[1])


UNARY = [
    torch.tanh,
    torch.sigmoid,
    F.gelu,
    torch.t,
    lambda x: x * 0.3,
    lambda x: x.softmax(-1),
    lambda x: x.softmax(0),
    lambda x: x.log_softmax(-1),
    lambda x: x.masked_fill(_behind(x) < 0, -math.inf).softmax(-1),
    lambda x: x.masked_fill((_behind(x) < 0) | ((_behind(x) > 40) & (torch.arange(x.shape[1]) > 0)), -math.inf).softmax(
        -1
    ),
    lambda x: x.tril(3),
    lambda x: x - _behind(x).abs() / 50,
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt(),
    lambda x: x.tanh().exp() / x.tanh().exp().sum(-1, keepdim=True),
    lambda x: torch.cat([x[:, 1:], x[:, :1] * 2], 1),
    lambda x: x.flip(0),
    lambda x: x * x.detach().sigmoid(),
]
ENDINGS = [
    lambda x: x.sum(-1),
    lambda x: x.mean(0),
    lambda x: x.amax(-1),
    lambda x: x.logsumexp(-1),
    lambda x: x[-1],
    lambda x: x[::40, 1:],
    lambda x: x.square().mean(),
    lambda x: x.gather(1, (torch.arange(len(x)) % x.shape[1])[:, None]),
]


def large_program(rng):
    """A function and its arguments' shapes. It makes a large matrix from thin ones, and in the end a small result."""
    shapes = []

    def argument(*shape):
        shapes.append(shape)
        return operator.itemgetter(len(shapes) - 1)

    def applied(f, *parts):
        return lambda xs: f(*(part(xs) for part in parts))

    def matrix(rows, columns, depth):
        kind = rng.random()
        if depth <= 0:
            inner = rng.choice(SHORT)
            thin = min(rows, columns) in SHORT
            return (
                argument(rows, columns) if thin else applied(torch.mm, argument(rows, inner), argument(inner, columns))
            )
        if kind < 0.5:
            f = rng.choice(UNARY)
            return applied(f, matrix(*((columns, rows) if f is torch.t else (rows, columns)), depth - 1))
        if kind < 0.8:
            other = rng.choice([(rows, columns), (rows, 1), (columns,)])
            second = matrix(*other, depth - 2) if other == (rows, columns) else argument(*other)
            return applied(rng.choice([torch.add, torch.sub, torch.mul]), matrix(rows, columns, depth - 1), second)
        inner = rng.choice(LONG + SHORT)
        return applied(torch.mm, matrix(rows, inner, depth - 1), matrix(inner, columns, depth - 3))

    rows, columns = rng.choice(LONG), rng.choice(LONG)
    large = matrix(rows, columns, 4)
    if rng.random() < 0.5:
        whole = applied(torch.mm, large, matrix(columns, rng.choice(SHORT), 1))
    else:
        whole = applied(rng.choice(ENDINGS), large)
    return lambda *xs: whole(xs), shapes


def causal_attention(x, y):
    return F.scaled_dot_product_attention(x[None], y[None], y[None], is_causal=True)[0]


SMOOTH = [
    *(torch.tanh, torch.sigmoid, torch.exp, torch.expm1, torch.erf, torch.neg, torch.square, torch.reciprocal),
    *(torch.sqrt, torch.rsqrt, torch.log, torch.log1p, F.gelu, F.silu, F.softplus, F.logsigmoid, F.elu, F.mish),
    *(torch.relu, torch.abs, F.leaky_relu, F.hardtanh, F.hardswish, F.normalize),
    lambda x: x / 7,
    lambda x: (x + 1) + 1e-8,
    lambda x: x * 0,
    lambda x: x**3,
    lambda x: x.clamp(-1, 2),
    lambda x: x.clamp(min=1e-3).log(),
    lambda x: x.softmax(-1),
    lambda x: x.log_softmax(0),
    lambda x: x.masked_fill(_behind(x) < 0, -math.inf).softmax(-1),
    lambda x: x.masked_fill(_behind(x) < 0, torch.finfo(x.dtype).min).softmax(-1),
    lambda x: x - x.logsumexp(-1, keepdim=True),
    lambda x: x - x.amax(-1, keepdim=True),
    lambda x: x - x.mean(0),
    lambda x: x / x.abs().sum(-1, keepdim=True),
    lambda x: x * x.var(-1, keepdim=True).add(1e-3).rsqrt(),
    lambda x: x * x.norm(dim=-1, keepdim=True),
    lambda x: F.rms_norm(x, (COLUMNS,), eps=1e-3),
    lambda x: x.cumsum(-1),
    lambda x: x.tril(),
    lambda x: x.flip(0),
    lambda x: x.roll(3, 1),
    lambda x: x.t().reshape(ROWS, COLUMNS),
    lambda x: F.pad(x[:, 2:], (1, 1)),
    lambda x: F.avg_pool1d(x, 3, 1, 1),
    lambda x: x.float().square().to(x.dtype),
    lambda x: x * x.detach(),
    lambda x: torch.nan_to_num(x, 1.0, 2.0, -2.0),
    lambda x: x.masked_fill(x.isnan() | x.isinf(), 1),
    lambda x: x.masked_fill(x == -math.inf, 0),
]
JUMPY = [
    *(torch.sign, torch.floor, torch.round, torch.trunc),
    lambda x: (x / 7).ceil(),
    lambda x: x.abs().log2().floor(),
    lambda x: x % 3,
    lambda x: (x > 0) * x,
    lambda x: torch.where(x >= 1, x, 0.5),
    lambda x: x.sort(-1).values,
    lambda x: x.sort(dim=0, descending=True, stable=True).values,
    lambda x: x.cummax(-1).values,
    # Which of some tied entries gets the gradient of `min(dim)` or `topk` is left open.
    lambda x: x - x.min(-1, keepdim=True).values.detach(),
    lambda x: F.max_pool1d(x, 3, 1, 1),
    lambda x: x + x.argmax(-1, keepdim=True),
    lambda x: x + x.argsort(dim=-1, stable=True),
]
"""These turn a rounding into a step, so they are given exact arguments only."""
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.logaddexp),
    lambda x, y: x - y[:1],
    lambda x, y: x * y.sum(-1, keepdim=True),
    lambda x, y: x.lerp(y.to(x.dtype), 0.25),
    lambda x, y: x @ y.T @ y,
    lambda x, y: (x @ y.T / 3).softmax(-1) @ y,
    lambda x, y: torch.cat([x[:, :3], y[:, 3:]], 1),
    causal_attention,
]
LAYERS = [
    lambda: nn.Linear(COLUMNS, COLUMNS),
    lambda: nn.Sequential(nn.Linear(COLUMNS, 40, bias=False), nn.Linear(40, COLUMNS)),
    lambda: nn.LayerNorm(COLUMNS, eps=1e-3),
    lambda: nn.BatchNorm1d(COLUMNS, eps=1e-3),
    lambda: nn.Conv1d(ROWS, ROWS, 3, padding=1),
    lambda: nn.Dropout(0.25),
    lambda: nn.PReLU(),
]
LAST_STEPS = [
    lambda x, labels: x,
    lambda x, labels: x[-1],
    lambda x, labels: x.sum(-1),
    lambda x, labels: x.mean(),
    lambda x, labels: x.amin(0),
    lambda x, labels: x[labels != -100].sum(0),
    lambda x, labels: x.gather(1, labels.clamp(min=0)[:, None]),
    lambda x, labels: x * x.topk(2, largest=False).values.detach().sum(-1, keepdim=True),
    F.cross_entropy,
    lambda x, labels: F.cross_entropy(x, labels, reduction="none", label_smoothing=0.1),
    lambda x, labels: F.nll_loss(x, labels, reduction="sum"),
    lambda x, labels: F.binary_cross_entropy_with_logits(x, (labels > 2)[:, None].expand_as(x).to(x.dtype)),
]


class SmallProgram(nn.Module):
    """A few steps on two small matrices, and then a last one that may use a label for each row."""

    def __init__(self, rng):
        super().__init__()
        self.layers, self.steps = nn.ModuleList(), []
        for made in range(2, rng.randint(4, 7)):
            kind = rng.choices([SMOOTH, BINARY, LAYERS, JUMPY], [5, 3, 2, 0 if self.steps else 4])[0]
            step, reads = rng.choice(kind), [made - 1]
            if kind is LAYERS:
                self.layers.append(step())
                step = len(self.layers) - 1
            if kind is BINARY:
                reads.insert(rng.randrange(2), rng.randrange(made))
            self.steps.append((step, reads))
        self.last = rng.choice(LAST_STEPS)

    def forward(self, x, y, labels):
        values = [x, y]
        for step, reads in self.steps:
            function = self.layers[step] if isinstance(step, int) else step
            values.append(function(*(values[k] for k in reads)))
        return self.last(values[-1], labels)


class LargeProgram(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.function, self.shapes = large_program(rng)

    def forward(self, *xs):
        return self.function(*xs)
