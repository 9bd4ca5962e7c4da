import dataclasses
import json
import math

import pytest
import sympy
import torch

import hypergraph as h
import rewrite
from hypergraph import Hypergraph
from hypergraph import build as b
from hypergraph.definitions import define
from hypergraph.index import size
from rewrite.optimising import describe
from rewrite.optimising.targets import resolve


def with_fast_memory(entries, width):
    return dataclasses.replace(resolve("h100"), fast_bytes=entries * width)


def at(formula, **sizes):
    return float(formula.subs({s: sizes[s.name] for s in formula.free_symbols}))


@pytest.mark.parametrize("entries", [1 << 12, 1 << 16])
def test_a_matmul_moves_about_2abc_over_the_root_of_fast_memory(entries):
    (kernel,) = describe(h.einsum("a b, b c -> a c").graph(), with_fast_memory(entries, 4)).kernels
    a, k, c = 30_000, 20_000, 50_000
    assert at(kernel.flops, a=a, b=k, c=c) == 2 * a * k * c
    assert at(kernel.moved["L2"], a=a, b=k, c=c) / 4 == pytest.approx(2 * a * k * c / math.sqrt(entries), rel=0.02)
    assert at(kernel.peak_bytes, a=a, b=k, c=c) == 4 * a * c


def test_a_matmul_that_fits_moves_each_entry_once():
    (kernel,) = describe(h.einsum("a b, b c -> a c").graph(a=10, b=20, c=30), "h100").kernels
    assert set(kernel.moved.values()) == {4 * (200 + 600 + 300)}


def test_the_librarys_attention_moves_in_proportion_to_qxdd_over_fast_memory():
    q, x, d = map(size, "qxd")
    args = [b.argument(k, (n, d)) for k, n in enumerate((q, x, x))]
    graph = Hypergraph(tuple(y.wire for y in args), (define("attention", args, 0, scale=1, causal=False),))
    for entries, width in ((1 << 14, 64), (1 << 16, 64), (1 << 16, 128)):
        (kernel,) = describe(graph, with_fast_memory(entries, 4)).kernels
        moved = at(kernel.moved["L2"], q=1e6, x=2e6, d=width) / 4
        assert moved == pytest.approx(4 * 1e6 * 2e6 * width**2 / entries, rel=0.01)


@pytest.mark.parametrize(("entries", "width"), [(1 << 14, 64), (1 << 15, 64), (1 << 16, 128)])
def test_derived_attention_moves_on_the_order_of_qxdd_over_fast_memory(entries, width):
    args = tuple(torch.empty(32, 8192, width, dtype=torch.bfloat16, device="meta") for _ in "qkv")
    sizes = [{1: torch.export.Dim(name)} for name in "qxx"]
    options = {"dynamic_shapes": sizes, "target": with_fast_memory(entries, 2), "backend": "triton"}
    (kernel,) = rewrite.optimize(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, args, **options).kernels
    (leading,) = (c for powers, c in sympy.Poly(kernel.moved["L2"]).terms() if powers == (1, 1))
    assert 1 <= leading / 2 / 32 / (width**2 / entries) <= 16


def test_the_kernels_add_up_to_the_total():
    model = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    form = rewrite.optimize(model, (torch.randn(2, 50, 64),))
    for name in ("seconds", "flops"):
        assert sum(getattr(k, name) * k.count for k in form.kernels) == pytest.approx(getattr(form.cost, name))
    assert json.loads(json.dumps(form.to_json()))["cost"]["per_kernel"][0]["moved"].keys() == {"L3", "main"}
