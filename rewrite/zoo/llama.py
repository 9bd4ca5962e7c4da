"""Llama: pre-norm layers of grouped-query attention and SwiGLU. Its `state_dict` is that of transformers."""

from __future__ import annotations

from hypergraph import Term
from rewrite.zoo.decoder import Cache, attention, gated, language_model, norm, stack, standard

SMALL = {
    "batch": 2,
    "tokens": 16,
    "vocabulary": 96,
    "width": 64,
    "heads": 8,
    "kv_heads": 2,
    "head_width": 8,
    "hidden": 160,
    "layers": 2,
}
PUBLISHED = {
    "batch": 1,
    "tokens": 8192,
    "vocabulary": 128256,
    "width": 4096,
    "heads": 32,
    "kv_heads": 8,
    "head_width": 128,
    "hidden": 14336,
    "layers": 32,
}
"""Llama 3 8B."""


def model(theta: float = 500000, eps: float = 1e-5, cache: Cache = "none") -> Term:
    return language_model(stack(standard(attention(theta, cache), gated(), norm(eps))), norm(eps))
