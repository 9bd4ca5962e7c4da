"""The original transformer's decoder: learned positions, a norm after each residual, and a tied head."""

from __future__ import annotations

from hypergraph import (
    Axis,
    Term,
    add,
    axes,
    causal_mask,
    dropout,
    einsum,
    elementwise,
    embedding,
    fork,
    identity,
    layer_norm,
    linear,
    parameter,
    reindex,
    residual,
    scale,
    softmax,
    typed,
)

batch, tokens, context, vocabulary, width, heads, hidden, layers = axes(
    "batch tokens context vocabulary width heads hidden layers"
)
head_width = Axis("head_width")

SMALL = {
    "batch": 2,
    "tokens": 16,
    "context": 32,
    "vocabulary": 96,
    "width": 32,
    "heads": 4,
    "head_width": 8,
    "hidden": 128,
    "layers": 2,
}
PUBLISHED = {
    "batch": 1,
    "tokens": 512,
    "context": 512,
    "vocabulary": 40478,
    "width": 768,
    "heads": 12,
    "head_width": 64,
    "hidden": 3072,
    "layers": 12,
}
"""GPT-1."""


def attention(rate: float) -> Term:
    q, k, v = (linear(width, (heads, head_width), bias=True, name=name) for name in "qkv")
    weights = einsum("q h d, x h d -> h q x") @ scale(head_width, -0.5) @ causal_mask() @ softmax() @ dropout(rate)
    mix = einsum("h q x, x h d -> q h d") @ linear((heads, head_width), width, bias=True, name="out")
    return (fork(q, k, v) @ weights @ mix).named("attention")


def feed_forward() -> Term:
    up, down = linear(width, hidden, bias=True, name="up"), linear(hidden, width, bias=True, name="down")
    return (up @ elementwise("gelu_tanh") @ down).named("feed_forward")


def model(rate: float = 0.0) -> Term:
    """`rate` is that of dropout."""
    table = parameter("p m", p=context, m=width, name="positions")
    positions = table @ reindex((context, width), (tokens, width), lambda p, m: (p, m))
    embed = (embedding(vocabulary, width).tied("embedding") * positions) @ add() @ dropout(rate)
    layer = identity()
    for number, branch in enumerate([attention(rate), feed_forward()], 1):
        layer = layer @ residual(branch @ dropout(rate)) @ layer_norm(name=f"norm{number}")
    head = linear(width, vocabulary).tied("embedding")
    return typed((batch, tokens), "integer") @ embed @ layer.repeated(layers) @ head
