"""Receptive fields, against autograd's."""

import pytest
import torch
import torch.nn.functional as F
from cut_models import Attention, Cut, causal, linear
from torch import nn

from rewrite import RewriteError, locality

MODELS = {
    "causal": lambda: Attention(causal),
    "window": lambda: Attention(lambda i, j: (j <= i) & (j > i - 2)),
    "finfo mask": lambda: Attention(causal, torch.finfo().min),
    "library": lambda: Cut(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)),
    "recurrent": lambda: Cut(nn.GRU(8, 8, batch_first=True), lambda y: y[0]),
    "convolutions": lambda: Cut(
        lambda x: F.pad(x.mT, (3, 0)), nn.Conv1d(8, 3, 2), F.gelu, nn.Conv1d(3, 3, 2, dilation=2), lambda x: x.mT
    ),
    "cancelling": lambda: Cut(lambda x: F.pad(x.cumsum(1), (0, 0, 1, 0)).diff(dim=1)),
    "picked": lambda: Cut(lambda x: x[:, [0, 0, 2, 1, 1]]),
    "scattered": lambda: Cut(lambda x: x.index_add(1, torch.tensor([4, 4, 3]), x[:, :3])),
}


@pytest.mark.parametrize("name", MODELS)
def test_fields_of_causal_models(name):
    torch.manual_seed(0)
    model, x = MODELS[name](), torch.randn(2, 5, 8)
    found = locality(model, (x,), axis=1)
    slopes = torch.autograd.functional.jacobian(model.double(), x.double()).abs().amax((0, 2, 3, 5))
    assert torch.equal(found.depends, slopes > 1e-12)
    assert found.exact and found.causal == "equal"


@pytest.mark.parametrize(
    "model", [Attention(lambda i, j: j <= i + 1), Attention(causal, -1e4), Cut(Attention(causal), nn.LayerNorm((5, 8)))]
)
def test_a_leak_is_shown(model):
    leak = locality(model, (torch.randn(2, 5, 8),), axis=1).causal
    (first,), (second,) = leak.witness
    (source,) = (first != second).any(0).any(1).nonzero().ravel().tolist()
    assert leak == "different" and torch.dist(model.double()(first)[:, :source], model(second)[:, :source]) > 1e-6


def test_the_blocks_of_an_affine_map():
    found = locality(linear([[1, 0, 0], [0, 1e-30, 1], [0, 0, 0]], [1, 1, 1]), (torch.randn(3),))
    assert found.fields == [[0], [1, 2], []] and found.exact
    assert "1 <- 1, 2" in str(found)


def test_two_marked_axes():
    found = locality(nn.Sequential(nn.Conv2d(2, 3, 3), nn.MaxPool2d(2)), (torch.randn(1, 2, 6, 6),), axis=(2, 3))
    assert torch.equal(found.depends[1].view(6, 6), F.pad(torch.ones(4, 4), (2, 0, 0, 2)).bool())


def test_axes_of_two_lengths_need_an_offset():
    conv, args = nn.Conv1d(1, 1, 3), (torch.randn(1, 1, 6),)
    assert [locality(conv, args, offset=k).causal.status for k in (None, 0, 2)] == ["unknown", "different", "equal"]


def test_weights_with_no_values():
    with torch.device("meta"):
        args = (torch.randn(1, 64, 8),)
        masked, unmasked = Cut(Attention(causal), nn.Dropout(0.1)), Attention()
    assert locality(masked, args, axis=1).causal == "equal"
    assert locality(unmasked, args, axis=1).causal == "unknown"


def test_an_axis_that_the_output_lacks():
    with pytest.raises(RewriteError, match="output_axis="):
        locality(lambda x: x.sum(1), (torch.randn(2, 3),), axis=1)
