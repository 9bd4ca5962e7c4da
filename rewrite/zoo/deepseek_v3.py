"""DeepSeek-V3: latent attention, a few dense layers, then shared and routed experts behind a grouped gate."""

from __future__ import annotations

import math

from hypergraph import (
    Axis,
    Term,
    add,
    axes,
    causal_mask,
    chosen,
    constant,
    einsum,
    elementwise,
    fork,
    identity,
    linear,
    parameter,
    rearrange,
    reduce,
    rms_norm,
    rotary,
    rotations,
    scale,
    select,
    shares,
    softmax,
    sparse,
    split,
    top_k,
    view,
)
from rewrite.zoo.decoder import gated, heads, hidden, language_model, layers, norm, stack, standard, width
from rewrite.zoo.mixture_of_experts import active, experts, routed

query_rank, latent_rank, plain_width, rotary_width, value_width = axes(
    "query_rank latent_rank plain_width rotary_width value_width"
)
dense_layers, expert_hidden, shared_experts, groups, active_groups = axes(
    "dense_layers expert_hidden shared_experts groups active_groups"
)

SMALL = {
    "batch": 2,
    "tokens": 12,
    "vocabulary": 96,
    "width": 48,
    "layers": 3,
    "dense_layers": 1,
    "hidden": 112,
    "heads": 4,
    "query_rank": 24,
    "latent_rank": 20,
    "plain_width": 10,
    "rotary_width": 8,
    "value_width": 14,
    "experts": 16,
    "active": 3,
    "groups": 4,
    "active_groups": 2,
    "shared_experts": 1,
    "expert_hidden": 28,
}
PUBLISHED = {
    "batch": 1,
    "tokens": 4096,
    "vocabulary": 129280,
    "width": 7168,
    "layers": 61,
    "dense_layers": 3,
    "hidden": 18432,
    "heads": 128,
    "query_rank": 1536,
    "latent_rank": 512,
    "plain_width": 128,
    "rotary_width": 64,
    "value_width": 128,
    "experts": 256,
    "active": 8,
    "groups": 8,
    "active_groups": 4,
    "shared_experts": 1,
    "expert_hidden": 2048,
}


def latent_attention(stretch: float) -> Term:
    """Keys and values come from one small latent. Positions enter by a rotary key that all heads share."""
    table = rotations(10000, stretch=stretch, context=4096)
    queries = (
        linear(width, query_rank, name="q_a_proj")
        @ rms_norm(name="q_a_layernorm")
        @ linear(query_rank, (heads, plain_width + rotary_width), name="q_b_proj")
        @ split(plain_width, rotary_width)
        @ (identity() * rotary("[x] h d", table))
    )
    expand = (
        rms_norm(name="kv_a_layernorm")
        @ linear(latent_rank, (heads, plain_width + value_width), name="kv_b_proj")
        @ split(plain_width, value_width)
    )
    memory = (
        linear(width, latent_rank + rotary_width, name="kv_a_proj_with_mqa")
        @ split(latent_rank, rotary_width)
        @ (expand * rotary("[x] d", table))
    )
    # The wires: plain and rotary queries, then plain keys, values and the rotary key.
    scores = (0, 2, 1, 4, 3) @ (einsum("q h d, x h d -> h q x") * einsum("q h d, x d -> h q x")) @ add()
    sharpen = scale(plain_width + rotary_width, -0.5) @ scale((1 + 0.1 * math.log(stretch)) ** 2)
    mix = einsum("h q x, x h d -> q h d") @ linear((heads, value_width), width, name="o_proj")
    return (fork(queries, memory) @ scores @ sharpen @ causal_mask() @ softmax() @ mix).named("self_attn")


def grouped_gate() -> Term:
    """Choose the best groups by their two best experts, then the best experts in them. The bias only chooses."""
    bias = parameter("e", initial=("constant", 0), buffer=True, name="gate.e_score_correction_bias")
    best_groups = top_k(2) @ rearrange((0,), 2) @ reduce("sum") @ top_k(active_groups) @ (1,) @ chosen()
    allowed = fork(best_groups @ view("g -> g j"), identity(), constant(-math.inf)) @ elementwise("where")
    within = view("(g j) -> g j", g=groups) @ allowed @ view("g j -> (g j)")
    choice = (identity() * bias) @ add() @ within @ top_k(active) @ (1,)
    weigh = fork(select() @ shares(eps=1e-20) @ scale(2.5), identity()) @ sparse()
    return linear(width, experts, name="gate") @ elementwise("sigmoid") @ fork(choice, identity()) @ weigh


def model(activation: str = "silu", stretch: float = 40) -> Term:
    """`stretch` is YaRN's factor on the context of 4,096 tokens; 1 turns it off."""
    shared = gated(Axis("shared_hidden", shared_experts * expert_hidden), activation).named("shared_experts")
    mixture = fork(routed(grouped_gate(), expert_hidden, activation), shared) @ add()
    dense, routing = (standard(latent_attention(stretch), f, norm(1e-6)) for f in (gated(hidden, activation), mixture))
    return language_model(stack(dense, dense_layers) @ stack(routing, layers - dense_layers), norm(1e-6))
