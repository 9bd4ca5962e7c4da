"""A proof follows the expression: neither the sizes of the arrays nor the depth of the model stand in its way."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from evidence import separates
from pairs import Net, merge_heads, pair, param, scores, split_heads
from torch.export import Dim

import rewrite
from hypergraph import Hypergraph
from hypergraph import build as b


def causal(logits):
    future = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).triu(1)
    return logits.masked_fill(future, -math.inf).softmax(-1)


def latent_attention(heads, width, rotary, rank, model, time, scale=None):
    def project(m, x):
        return *split_heads(x @ m.wq, heads).split([width, rotary], -1), *(x @ m.down).split([rank, rotary], -1)

    def naive(m, x):
        q, q_pos, latent, k_pos = project(m, x)
        k = torch.cat([split_heads(latent @ m.wk, heads), k_pos[:, None].expand(-1, heads, -1, -1)], -1)
        v = split_heads(latent @ m.wv, heads)
        return merge_heads(F.scaled_dot_product_attention(torch.cat([q, q_pos], -1), k, v, is_causal=True))

    def absorbed(m, x):
        q, q_pos, latent, k_pos = project(m, x)
        q = torch.einsum("bhtd,rhd->bhtr", q, m.wk.view(rank, heads, width))
        logits = (q @ latent[:, None].mT + q_pos @ k_pos[:, None].mT) * (scale or width + rotary) ** -0.5
        return torch.einsum("bhtr,rhd->bthd", causal(logits) @ latent[:, None], m.wv.view(rank, heads, -1)).flatten(2)

    with torch.device("meta"):
        state = {"wq": param(model, heads * (width + rotary)), "down": param(model, rank + rotary)}
        state |= {name: param(rank, heads * width) for name in ("wk", "wv")}
        return pair(naive, absorbed, torch.randn(2, time, model), **state)


def repeated(q, k, v):
    k, v = (x.repeat_interleave(4, 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def grouped(q, k, v):
    return (causal(scores(q.unflatten(1, (-1, 4)), k[:, :, None])) @ v[:, :, None]).flatten(1, 2)


def tiled(q, k, v):
    return F.scaled_dot_product_attention(q, k.repeat(1, 4, 1, 1), v.repeat(1, 4, 1, 1), is_causal=True)


def llama_heads():
    return tuple(torch.empty(2, heads, 8192, 128, device="meta") for heads in (32, 8, 8))


DEEPSEEK = {"heads": 128, "width": 128, "rotary": 64, "rank": 512, "model": 7168, "time": 4096}


def test_latent_attention_at_deepseek_sizes():
    verdict = rewrite.prove(*latent_attention(**DEEPSEEK))
    assert verdict.status == "equal", str(verdict)
    assert not any(step.unroll for step in verdict.proof.steps)
    rewrite.check(verdict.proof)


def test_grouped_queries_at_llama_sizes():
    verdict = rewrite.prove(repeated, grouped, llama_heads())
    assert verdict.status == "equal", str(verdict)
    assert "those of the example" in verdict.assumptions[0]


@pytest.mark.parametrize(
    "sides", [lambda: latent_attention(**DEEPSEEK, scale=128), lambda: (repeated, tiled, llama_heads())]
)
def test_a_fault_too_large_to_evaluate_is_unknown_and_placed(sides):
    verdict = rewrite.prove(*sides(), timeout=3)
    assert verdict.status == "unknown"
    assert "too large to evaluate" in verdict.reason
    assert "test_sizes.py" in str(verdict.suspect)


def any_length(left, right):
    batch, time = Dim("batch"), Dim("time")
    args = tuple(torch.randn(2, heads, 6, 4) for heads in (8, 2, 2))
    return rewrite.prove(left, right, args, dynamic_shapes=[{0: batch, 2: time}] * 3)


def test_symbolic_axes_cover_all_sizes():
    verdict = any_length(repeated, grouped)
    assert verdict.status == "equal", str(verdict)
    assert "for all" in verdict.assumptions[0]
    assert "time" in verdict.assumptions[0]
    rewrite.check(verdict.proof)


def test_a_window_shows_only_beyond_the_example():
    def windowed(q, k, v):
        age = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        return F.scaled_dot_product_attention(q, k, v, (age >= 0) & (age < 20), enable_gqa=True)

    assert rewrite.prove(repeated, windowed, tuple(torch.randn(2, heads, 6, 4) for heads in (8, 2, 2)))
    example = any_length(repeated, windowed).counterexample
    assert example.args[0].shape[2] > 20
    assert separates(*(Net(lambda m, *xs, f=f: f(*xs), {}) for f in (repeated, windowed)), example)


def tower(depth, activation):
    x = start = b.argument(0, (2, 4))
    for k in range(depth):
        x = b.add(x, activation(b.matmul(x, b.weight(f"w{k}", (4, 4)))))
    return Hypergraph((start.wire,), (x,))


def fused(x):
    return b.pointwise("silu", x)


def written_out(x):
    return b.mul(x, b.pointwise("sigmoid", x))


def test_no_step_recurses_on_depth(tmp_path):
    depth = sys.getrecursionlimit() // 3
    verdict = rewrite.prove(tower(depth, fused), tower(depth, written_out))
    assert verdict.status == "equal", str(verdict)
    assert len(verdict.proof.steps) == depth
    verdict.save(tmp_path / "proof.json")
    rewrite.check(tmp_path / "proof.json")
    assert len(str(verdict).splitlines()) < 20


def test_no_time_means_unknown():
    verdict = rewrite.prove(tower(50, fused), tower(50, written_out), timeout=1e-6)
    assert verdict.status == "unknown"
    assert "time ran out" in verdict.reason
