"""The parts that modern decoders share. Weights are named as transformers names Llama's."""

from __future__ import annotations

from typing import Literal, TypeAlias

from hypergraph import (
    Axis,
    Term,
    add,
    axes,
    causal_mask,
    concat,
    einsum,
    elementwise,
    embedding,
    fork,
    identity,
    linear,
    multiply,
    residual,
    rms_norm,
    rotary,
    rotations,
    scale,
    softmax,
    typed,
    view,
)
from hypergraph.terms.axes import Axes

batch, tokens, vocabulary, width, layers = axes("batch tokens vocabulary width layers")
heads, kv_heads, head_width, hidden, past = axes("heads kv_heads head_width hidden past")

Cache: TypeAlias = Literal["none", "write", "extend"]
"""With "write" the keys and values are further outputs. With "extend", those of `past` tokens are inputs too."""


def attention(theta: float, cache: Cache = "none") -> Term:
    """Grouped-query attention with rotary positions: each key and value head serves `heads / kv_heads` queries."""
    turn = rotary("[x] h d", rotations(theta, start=past if cache == "extend" else 0), interleaved=False)
    q = linear(width, (heads, head_width), name="q_proj") @ turn @ view("(g r) d -> g r d", g=kv_heads)
    k = linear(width, (kv_heads, head_width), name="k_proj") @ turn
    v = linear(width, (kv_heads, head_width), name="v_proj")
    weights = einsum("q g r d, x g d -> g r q x") @ scale(head_width, -0.5) @ causal_mask() @ softmax()
    mix = einsum("g r q x, x g d -> q (g r) d") @ linear((heads, head_width), width, name="o_proj")
    qkv = fork(q, k, v)
    if cache == "extend":
        append = typed((past, kv_heads, head_width)) @ concat(along="[x] g d")
        qkv = qkv @ (0, 3, 1, 4, 2) @ (identity() * append * append)
    if cache != "none":
        qkv = qkv @ (0, 1, 2, 1, 2)
    return (qkv @ weights @ mix).named("self_attn")


def gated(inner: Axis = hidden, activation: str = "silu", per: Axes = ()) -> Term:
    """SwiGLU, or GeGLU with "gelu". Each position of `per` has weights of its own."""
    gate = linear(width, inner, per=per, name="gate_proj") @ elementwise(activation)
    up = linear(width, inner, per=per, name="up_proj")
    return fork(gate, up) @ multiply() @ linear(inner, width, per=per, name="down_proj")


def norm(eps: float) -> Term:
    return rms_norm(eps=eps, m=width)


def standard(attend: Term, feed_forward: Term, normalise: Term) -> Term:
    """`h = x + attention(norm(x))`, then `h + ffn(norm(h))`."""
    first = residual(normalise.named("input_layernorm") @ attend)
    return first @ residual(normalise.named("post_attention_layernorm") @ feed_forward.named("mlp"))


def parallel(attend: Term, feed_forward: Term, normalise: Term) -> Term:
    """`x + attention(norm(x)) + ffn(norm(x))`."""
    return residual(normalise.named("input_layernorm") @ fork(feed_forward.named("mlp"), attend) @ add())


def stack(layer: Term, count: Axis = layers) -> Term:
    """Each layer has its own slice of a cache `[batch, layers, tokens, kv_heads, head_width]`."""
    return layer.repeated(count, sliced=layer.arity[0] - 1)


def language_model(body: Term, normalise: Term, tied: bool = False) -> Term:
    """From tokens `[batch, tokens]` to logits `[batch, tokens, vocabulary]`."""
    embed, head = embedding(vocabulary, width), linear(width, vocabulary)
    if tied:
        embed, head = (part.tied("model.embed_tokens") for part in (embed, head))
    else:
        embed, head = embed.named("embed_tokens"), head.named("lm_head")
    return typed((batch, tokens), "integer") @ (embed @ body @ normalise.named("norm")).named("model") @ head
