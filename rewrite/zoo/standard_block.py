"""The sequential counterpart of `parallel_block`: the same sizes and weights, and one more norm in each layer."""

from __future__ import annotations

from hypergraph import Term
from rewrite.zoo import parallel_block
from rewrite.zoo.decoder import Cache, attention, gated, language_model, norm, stack, standard

SMALL, PUBLISHED = parallel_block.SMALL, parallel_block.PUBLISHED


def model(theta: float = 10000, eps: float = 1e-6, cache: Cache = "none") -> Term:
    return language_model(stack(standard(attention(theta, cache), gated(), norm(eps))), norm(eps), tied=True)
