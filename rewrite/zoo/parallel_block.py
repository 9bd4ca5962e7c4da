"""`x + attention(norm(x)) + ffn(norm(x))`, in a model with an embedding, a tied head and a key-value cache."""

from __future__ import annotations

from hypergraph import Term, identity, rearrange, split
from rewrite.zoo import llama
from rewrite.zoo.decoder import Cache, attention, gated, language_model, norm, parallel, past, stack

SMALL = llama.SMALL
PUBLISHED = {
    "batch": 1,
    "tokens": 2048,
    "vocabulary": 256000,
    "width": 4096,
    "heads": 16,
    "kv_heads": 1,
    "head_width": 256,
    "hidden": 16384,
    "layers": 32,
}
"""PaLM 8B."""


def model(theta: float = 10000, eps: float = 1e-6, cache: Cache = "none") -> Term:
    return language_model(stack(parallel(attention(theta, cache), gated(), norm(eps))), norm(eps), tied=True)


def last_row() -> Term:
    """The logits for token number `past`, from a full pass."""
    return model().sized(tokens=past + 1) @ split(past, 1, along="[x] v") @ (1,)


def decoded() -> Term:
    """The same logits, from one step on the cache that the first `past` tokens leave."""
    prefill = model(cache="write").sized(tokens=past).tied()
    step = model(cache="extend").sized(tokens=1).tied()
    return split(past, 1) @ (prefill * identity()) @ (3, 1, 2) @ step @ rearrange((0,), 3)
