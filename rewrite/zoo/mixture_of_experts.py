"""Llama's layers with routed experts in the place of the feed-forward block.

Every expert is written out, and weighed by gates on a sparse axis. The optimiser turns that into a
dispatch, which runs only the chosen ones.
"""

from __future__ import annotations

from hypergraph import Axis, Term, axes, einsum, fork, linear, shares, softmax, sparse, top_k, view
from rewrite.zoo.decoder import attention, gated, hidden, language_model, norm, stack, standard, width

experts, active = axes("experts active")

SMALL = {
    "batch": 2,
    "tokens": 16,
    "vocabulary": 96,
    "width": 32,
    "heads": 4,
    "kv_heads": 2,
    "head_width": 8,
    "hidden": 64,
    "layers": 2,
    "experts": 8,
    "active": 2,
}
PUBLISHED = {
    "batch": 1,
    "tokens": 4096,
    "vocabulary": 32000,
    "width": 4096,
    "heads": 32,
    "kv_heads": 8,
    "head_width": 128,
    "hidden": 14336,
    "layers": 32,
    "experts": 8,
    "active": 2,
}
"""Mixtral 8x7B."""


def routed(gates: Term, inner: Axis = hidden, activation: str = "silu") -> Term:
    """The sum of the experts' results, each weighed by its gate."""
    every = view("m -> e m") @ gated(inner, activation, per=experts).named("experts")
    return fork(gates, every) @ einsum("e, e m -> m")


def model(theta: float = 1e6, eps: float = 1e-5, activation: str = "silu") -> Term:
    gates = linear(width, experts, name="gate") @ softmax() @ top_k(active) @ shares() @ sparse()
    layer = standard(attention(theta), routed(gates, activation=activation), norm(eps))
    return language_model(stack(layer), norm(eps))
