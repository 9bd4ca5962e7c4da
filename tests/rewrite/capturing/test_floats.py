"""A graph has torch's results where floats part from the reals: at steps, ties, NaNs and under autocast."""

import math

import pytest
import torch
import torch.nn.functional as F

import rewrite
from rewrite.capturing import capture
from rewrite.capturing.operators.registry import Handler
from rewrite.lowering import lower

WHOLE = torch.arange(1.0, 100)
SPECIAL = torch.tensor([3.0, math.nan, -math.inf, math.inf, 1.0, 0.0])
EXACT = {
    "division": (lambda x: (x / 7).ceil(), WHOLE),
    "mean": (lambda x: x[:, None].expand(-1, 7).mean(1).ceil(), WHOLE),
    "truncation": (lambda x: x.div(0.1, rounding_mode="trunc"), WHOLE),
    "truncation_by_zero": (lambda x: x.div(x * 0, rounding_mode="trunc"), WHOLE),
    "log2": (lambda x: x.exp2().log2().floor(), WHOLE),
    "log10": (lambda x: (10**x).log10().floor(), WHOLE[:30]),
    "sort": (lambda x: (x.argsort(), x.argsort(stable=True), x.argsort(descending=True)), SPECIAL),
    "smallest": (lambda x: (x.topk(5, largest=False).values, x.argmin(), x.min(0).values), SPECIAL),
    "narrow_positions": (lambda x: x[0] * torch.arange(300).bfloat16().float(), WHOLE),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_graph_has_torchs_very_floats(name):
    function, x = EXACT[name]
    found = lower(capture(function, (x,))).module(x)
    torch.testing.assert_close(found, function(x), rtol=0, atol=0, equal_nan=True)


def test_a_saturated_loss_has_torchs_gradient():
    p = torch.tensor([0, 0, 1, 1, 1e-20, 0.3], requires_grad=True)
    target = torch.tensor([0, 1, 0, 1, 1, 1.0])
    module = lower(capture(F.binary_cross_entropy, (p, target))).module
    torch.testing.assert_close(*(torch.autograd.grad(f(p, target), p) for f in (module, F.binary_cross_entropy)))


def test_integers_that_a_float_cannot_hold():
    def notes(function):
        return capture(function, (torch.arange(3), torch.arange(3))).assumptions

    assert notes(lambda i, j: i.bfloat16() + j) == ("integers that are cast to bfloat16 are at most 2^8 in size",)
    assert notes(lambda i, j: i.float() == j) == ("integers that are cast to float32 are at most 2^24 in size",)
    assert notes(lambda i, j: i.float() * (j > 0).sum().half()) == ()
    rounded, exact = (lambda x: x * torch.arange(300).bfloat16()), (lambda x: x * torch.arange(300))
    assert rewrite.prove(rounded, exact, (torch.zeros(300),)).status != "equal"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.prelu(x, x[0, :1]),
        lambda x: x.lerp(x @ x.T @ x * x, 0.25),
        lambda x: torch.linalg.multi_dot([x, x.T, x]),
        lambda x: torch.linalg.qr(x @ x.T).R,
        lambda x: F.smooth_l1_loss(x @ x.T, x[:, :3]),
    ],
)
def test_calls_without_a_handler_get_autocasts_casts(function):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(lower(capture(function, (x,))).module(x), function(x))


def test_a_handler_cannot_overlook_an_argument():
    for function in (lambda call, x, dim: x, lambda call, x, *rest: x + rest[0]):
        with pytest.raises(TypeError, match="does not read"):
            Handler(function)
    assert capture(lambda x: torch.searchsorted(x, x, sorter=x.argsort()), (WHOLE,)).opaque == (
        "aten.searchsorted.Tensor",
    )
