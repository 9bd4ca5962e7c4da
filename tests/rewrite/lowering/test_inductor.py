"""Dynamo traces the code as it would for inductor, but the graphs are run as they are: a C++ build takes a minute."""

import functools

import lowering_cases as cases
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rewrite.capturing import capture
from rewrite.lowering import lower


@pytest.fixture
def graphs(monkeypatch):
    seen = []

    def record(graph, _):
        seen.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=record, fullgraph=True))
    return seen


def test_tiles_share_a_few_compilations(graphs):
    module = lower(cases.flash_attention(3, 70, 4, rows=8, columns=8), backend="inductor").module
    args = torch.randn(3, 3, 70, 4)
    torch.testing.assert_close(module(*args), F.scaled_dot_product_attention(*args, is_causal=True))
    assert 1 <= len(graphs) <= 6


@pytest.mark.parametrize("graph", [cases.chunked_loss(16, 4, 32), cases.recurrence(3, 4)], ids=["loss", "recurrence"])
def test_values(graphs, graph):
    cases.agrees(graph, backend="inductor")
    assert graphs


def test_straight_code_is_one_graph_and_compiles_at_the_first_call(graphs):
    model, x = nn.Sequential(nn.Linear(4, 5), nn.GELU(), nn.LayerNorm(5), nn.Linear(5, 2)), torch.randn(3, 4)
    module = lower(capture(model, (x,)), original=model, backend="inductor").module
    assert not graphs
    torch.testing.assert_close(module(x), model(x))
    assert len(graphs) == 1
