"""Small models with a submodule to cut at."""

import math

import torch
from torch import nn


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


class Cut(nn.Module):
    """`g` after the submodule `q`, which runs its layers in turn."""

    def __init__(self, *layers, g=lambda state: state):
        super().__init__()
        self.q = nn.Sequential(*(x if isinstance(x, nn.Module) else Apply(x) for x in layers))
        self.g = g

    def forward(self, x):
        return self.g(self.q(x))


def linear(weight, bias=None):
    weight = torch.as_tensor(weight, dtype=torch.float32).detach()
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None)
    layer.weight.data = weight.clone()
    if bias is not None:
        layer.bias.data = torch.as_tensor(bias, dtype=torch.float32).detach().clone()
    return layer


def same(x):
    return x


def mixed(x):
    return torch.stack([x[..., 0] + x[..., 1], x[..., 0] - x[..., 1]], -1)


class Attention(nn.Module):
    """`allowed(i, j)` says whether query `i` may see key `j`."""

    def __init__(self, allowed=None, fill=-math.inf, width=8, heads=2):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.allowed, self.fill, self.heads = allowed, fill, heads

    def forward(self, x):
        q, k, v = (y.unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
        if self.allowed:
            places = torch.arange(x.shape[1], device=x.device)
            scores = scores.masked_fill(~self.allowed(places[:, None], places), self.fill)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def causal(i, j):
    return j <= i
