"""Causal multi-head attention, written out: queries, keys and values `[batch, heads, tokens, head_width]`."""

from __future__ import annotations

from hypergraph import Term, axes, causal_mask, einsum, scale, softmax

batch, heads, tokens, head_width = axes("batch heads tokens head_width")

# There are no weights, so even the small preset can be long enough for tiling to pay.
SMALL = {"batch": 1, "heads": 8, "tokens": 2048, "head_width": 64}
PUBLISHED = {"batch": 8, "heads": 32, "tokens": 8192, "head_width": 128}


def model() -> Term:
    scores = einsum("q d, x d -> q x", q=tokens, x=tokens, d=head_width) @ scale(head_width, -0.5)
    mix = einsum("q x, x d -> q d", d=head_width)
    return (batch, heads) >> scores @ causal_mask() @ softmax("q [x]") @ mix
