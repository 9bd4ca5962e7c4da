import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable

import hypergraph
import rewrite
from rewrite.testing import assert_equivalent

X = torch.randn(3, 4)


def swish(right):
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            s = x.sigmoid()
            return g * (s + (x if right else s) * s * (1 - s))

    return lambda x: Swish.apply(x).tanh() * x


def plain(x):
    return F.silu(x).tanh() * x


def test_a_right_backward_is_proved_and_the_proof_is_bound_to_the_models():
    verdict = assert_equivalent(plain, swish(True), (X,), backward=True)
    assert any("gradients" in line for line in rewrite.check(verdict.proof, plain, swish(True), (X,)))
    with pytest.raises(rewrite.ProofError):
        rewrite.check(verdict.proof, plain, swish(False), (X,))


def test_a_wrong_backward_is_named_with_its_line_and_replays(tmp_path):
    verdict = rewrite.prove(plain, swish(False), (X,), backward=True)
    assert verdict.status == "different" and "the gradient of args[0]" in str(verdict)
    assert "test_backward.py" in str(verdict.counterexample)
    verdict.save(tmp_path / "bug.py")
    script = runpy.run_path(tmp_path / "bug.py")
    assert script["reproduce"](plain, swish(False)) and not script["reproduce"](plain, swish(True))


@pytest.mark.parametrize("other", [swish(False), lambda x: F.silu(x).tanh() * x.detach()])
def test_without_the_option_a_verdict_says_that_gradients_were_not_compared(other):
    verdict = rewrite.prove(plain, other, (X,))
    assert verdict and any("gradients were not compared" in line for line in verdict.assumptions)
    assert rewrite.prove(plain, other, (X,), backward=True).status == "different"


def test_maxima_that_treat_ties_differently_are_not_equal():
    assert not rewrite.prove(lambda x: x.amax(1), lambda x: x.max(1).values, (X,), backward=True, timeout=6)


def test_gradients_follow_a_map_of_weights():
    class Apart(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 2, bias=False), nn.Linear(4, 2, bias=False)

        def forward(self, x):
            return self.a(x) * self.b(x).sigmoid()

    def joined(state):
        return {"0.weight": torch.cat([state["a.weight"], state["b.weight"]])}

    fused = nn.Sequential(nn.Linear(4, 4, bias=False), nn.GLU())
    verdict = assert_equivalent(Apart(), fused, (X,), weights=joined, backward=True)
    assert len(verdict.proof.left.outputs) == 4


def test_gradients_are_compared_at_every_length():
    sizes = ({0: torch.export.Dim("n", min=2)},)
    assert_equivalent(plain, swish(True), (X,), dynamic_shapes=sizes, backward=True)


def by_autograd(x):
    with torch.enable_grad():
        h = (2 * x).detach().requires_grad_()
        return torch.autograd.grad((h.sin() * x).sum(), h)[0]


def by_vjp(x):
    return torch.func.vjp(torch.sin, 2 * x)[1](x)[0]


def by_grad(x):
    return torch.func.grad(lambda h: (h.sin() * x).sum())(2 * x)


@pytest.mark.parametrize("model", [by_autograd, by_vjp, by_grad])
def test_a_gradient_inside_a_model_is_captured(model):
    assert_equivalent(model, lambda x: (2 * x).cos() * x, (X,))


def test_a_gradient_belongs_to_a_tensor_and_not_to_its_value():
    def model(x):
        first, second = x * 3, x * 3
        return torch.func.vjp(lambda h: h * second, first)[1](torch.ones_like(x))[0]

    assert_equivalent(model, lambda x: 3 * x, (X,))


def test_an_opaque_call_leaves_the_gradients_open():
    verdict = rewrite.prove(torch.lgamma, torch.lgamma, (X.exp(),), backward=True)
    assert verdict.status == "unknown" and "lgamma" in verdict.reason


def test_gradient_follows_a_custom_backward():
    x, g = X.double(), torch.randn(3, 4).double()
    (found,) = hypergraph.evaluate(rewrite.gradient(swish(False), (x,)), [x.numpy(), g.numpy()])
    s = x.sigmoid()
    inner = g * x * (1 - F.silu(x).tanh() ** 2) * (s + s * s * (1 - s))
    torch.testing.assert_close(torch.from_numpy(found), inner + g * F.silu(x).tanh())


@pytest.mark.parametrize(
    "same", [torch.flatten, lambda h: F.dropout(h, 0.5, False), lambda h: torch.broadcast_tensors(X[1], h)[1]]
)
def test_a_call_that_returns_its_argument_does_not_hide_the_earlier_uses(same):
    def model(x):
        with torch.enable_grad():
            h = x.detach().requires_grad_()
            return torch.autograd.grad((h * 2 + same(h) * 3).sum(), h)[0]

    assert_equivalent(model, lambda x: torch.full_like(x, 5), (X[0],))


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_gradients_that_differ_are_found_with_no_example_to_run(shape):
    x = torch.empty(shape, device="meta")
    assert rewrite.prove(lambda x: x * 2, lambda x: x + x.detach(), (x,), backward=True).status == "different"


@pytest.mark.parametrize("region", [torch.no_grad, torch.inference_mode])
def test_a_call_that_returns_its_argument_in_a_region_without_gradients_does_not_hide_the_later_uses(region):
    def scaled(x):
        with region():
            scale = x.float().sum()
        return x * scale.clone()

    assert_equivalent(scaled, lambda x: x * x.detach().sum(), (X,), backward=True)


@pytest.mark.parametrize("hook", [lambda m: m.weight.register_hook, lambda m: m.register_full_backward_pre_hook])
def test_backward_hooks_are_refused(hook):
    plain, hooked = nn.Linear(4, 4), nn.Linear(4, 4)
    hook(hooked)(lambda *_: None)
    with pytest.raises(rewrite.RewriteError, match="backward hooks"):
        rewrite.prove(plain, hooked, (X,), backward=True)


def test_a_gradient_passes_through_another_tensor_whose_gradient_is_asked_for():
    def model(x):
        x = x.detach().requires_grad_()
        h = x * 2
        return torch.autograd.grad((h * 3 + x).sum(), (h, x))

    assert_equivalent(model, lambda x: (torch.full_like(x, 3), torch.full_like(x, 7)), (X,))


def test_a_use_before_requires_grad_has_no_gradient():
    def model(x):
        h = x.detach()
        earlier = h * 3
        h.requires_grad_()
        return torch.autograd.grad((h * earlier).sum(), h)[0]

    assert_equivalent(model, lambda x: x * 3, (X,))
