"""Sums, pools and channel mixing move into the linear map before them."""

import pytest
import torch
import torch.nn.functional as F

import rewrite


def normed(h):
    channels = h.shape[1]
    return F.batch_norm(h, torch.full((channels,), 0.25), torch.full((channels,), 2.0))


CHAINS = {
    "mean of a strided convolution": (lambda x, k: normed(F.conv2d(x, k, stride=2, padding=1)).mean((2, 3)), 16),
    "mean of a grouped one": (lambda x, k: F.conv2d(x, k[:, :4], groups=4, padding=2, dilation=2).mean((2, 3)), 16),
    "sum of the channels": (lambda x, k: (F.conv2d(x, k) + 1).sum(1).tanh(), 16),
    "pool": (lambda x, k: F.avg_pool2d(F.conv2d(x, k, padding=1), 4).sigmoid(), 16),
    "mean of a transposed one": (lambda x, k: F.conv_transpose2d(x, k, None, 2, 1, 1).mean((2, 3)), 48),
    "pool of a transposed one": (lambda x, k: F.avg_pool2d(F.conv_transpose2d(x, k, None, 2, 1, 1), 8), 48),
    "upsampled": (lambda x, k: F.conv2d(F.interpolate(x, scale_factor=4), k, padding=1), 16),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_needs_far_less_arithmetic_and_keeps_its_values_and_gradients(name):
    chain, channels = CHAINS[name]
    torch.manual_seed(0)
    args = torch.randn(4, channels, 32, 32), torch.randn(48, 16, 3, 3) / 12
    args = tuple(x.requires_grad_() for x in args)
    form = rewrite.forms(chain, args, backend="torch", limit=1)[0]
    assert form.cost.flops < form.original_cost.flops / 3
    found, expected = form.module(*args), chain(*args)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    gradients = [torch.autograd.grad(y.square().sum(), args) for y in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize(("rank", "padding", "dilation"), [(1, 2, 1), (1, 0, 3), (2, 1, 1), (3, 1, 1)])
def test_a_mean_after_a_convolution_reads_the_input_once_and_never_pads_it(rank, padding, dilation):
    def chain(x, k):
        return getattr(F, f"conv{rank}d")(x, k, padding=padding, dilation=dilation).flatten(2).mean(2)

    side = {1: 4000, 2: 70, 3: 18}[rank]
    x, k = torch.randn(2, 8, *[side] * rank, dtype=torch.float64), torch.randn(32, 8, *[3] * rank, dtype=torch.float64)
    form = rewrite.forms(chain, (x, k), backend="torch", limit=1)[0]
    assert any("windows share their middle" in step for step in form.steps)
    assert all(
        w.shape[:2] != x.shape[:2] or torch.Size(w.shape).numel() < x.numel() for w in form.graph.wires if w.operands
    )
    torch.testing.assert_close(form.module(x, k), chain(x, k))


def test_the_upsampled_half_of_a_skip_connection_is_convolved_while_it_is_small():
    def decoder(coarse, fine, k):
        return F.conv2d(torch.cat([fine, F.interpolate(coarse, scale_factor=2)], 1), k, padding=1)

    args = torch.randn(2, 128, 24, 20), torch.randn(2, 16, 48, 40), torch.randn(32, 144, 3, 3) / 36
    form = rewrite.forms(decoder, args, backend="torch", limit=1)[0]
    assert form.cost.flops < 0.55 * form.original_cost.flops
    torch.testing.assert_close(form.module(*args), decoder(*args), atol=1e-4, rtol=1e-4)


def test_an_image_of_free_sizes_may_shrink():
    model = torch.nn.Sequential(torch.nn.Upsample(scale_factor=2), torch.nn.Conv2d(32, 32, 3))
    free = dict.fromkeys((2, 3), torch.export.Dim.AUTO)
    form = rewrite.forms(model, (torch.randn(2, 32, 24, 24),), dynamic_shapes=(free,), backend="torch", limit=1)[0]
    x = torch.randn(2, 32, 5, 9)
    assert "conv_transpose2d" in form.source
    torch.testing.assert_close(form.module(x), model(x))


def centred(h):
    return F.gelu(h - h.mean(1, keepdim=True))


CONSTANTS = {
    "softmax": lambda h: h.amax(1, keepdim=True).softmax(1) * 2,
    "centring": lambda h: centred(h.amax(1, keepdim=True)),
    "norm": lambda h: F.layer_norm(h.amax(1, keepdim=True), (1,)),
    "clamps": lambda h: h.clamp(max=0).clamp(0, 1),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_result_costs_nothing_and_keeps_its_nans_and_gradients(name):
    def model(x, w):
        return CONSTANTS[name](x @ w)

    x, w = torch.randn(256, 512), torch.randn(512, 256)
    form = rewrite.forms(model, (x, w), backend="torch", limit=1)[0]
    assert form.cost.flops < form.original_cost.flops / 100
    torch.testing.assert_close(form.module(x, w), model(x, w), atol=1e-3, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(f(x, w.requires_grad_()).sum(), w) for f in (form.module, model)))
    x[3, 0] = torch.nan
    torch.testing.assert_close(form.module(x, w.detach()), model(x, w.detach()), equal_nan=True)


def test_clamps_that_leave_room_are_kept():
    args = torch.randn(256, 512), torch.randn(512, 256)
    form = rewrite.forms(lambda x, w: (x @ w).clamp(max=1).clamp(min=0), args, backend="torch", limit=1)[0]
    assert form.cost.flops > form.original_cost.flops / 2
