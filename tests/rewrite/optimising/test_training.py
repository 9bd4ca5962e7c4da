"""Forms with a derived backward pass."""

import copy
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed.fake_pg import FakeStore

import rewrite
from rewrite.optimising import training


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.qkv, self.norm = nn.Embedding(11, 8), nn.Linear(8, 24), nn.LayerNorm(8)
        self.dropout = dropout

    def forward(self, tokens, x):
        q, k, v = self.qkv(self.norm(self.embed(tokens) + x)).chunk(3, -1)
        scores = (q @ k.mT).masked_fill(~torch.ones(6, 6, dtype=torch.bool).tril(), -torch.inf)
        return F.dropout(scores.softmax(-1), self.dropout) @ v, scores.argmax(-1)


def example():
    return torch.randint(11, (2, 6)), torch.randn(2, 6, 8, requires_grad=True)


def whether_or_not_faster():
    """At these sizes, a derived backward pass may be no faster than autograd's."""
    tried = training.tried
    return mock.patch.object(training, "tried", lambda *given, must_win: tried(*given, must_win=False))


def derived(model, args):
    with whether_or_not_faster():
        form = rewrite.optimize(model, args, backward=True, backend="torch")
    assert any("backward pass is derived" in note for note in form.notes)
    return form


def step(module, args, seed=0):
    torch.manual_seed(seed)
    y = module(*args)[0]
    leaves = [x for x in (*args, *module.parameters()) if x.requires_grad]
    return y, *torch.autograd.grad(y.square().sum(), leaves)


@pytest.fixture(scope="module")
def made():
    model, args = Block(), example()
    return model, args, derived(model, args)


def test_values_and_gradients_come_from_the_derived_pass_and_the_proof_covers_them(made):
    model, args, form = made
    assert "Differentiated" in type(form.module(*args)[0].grad_fn).__name__
    torch.testing.assert_close(step(form.module, args), step(model, args), atol=1e-4, rtol=1e-4)
    rewrite.check(form.proof)
    assert len(form.proof.left.outputs) == 2 + 1 + len(list(model.parameters()))


def test_it_trains_with_accumulation_and_checkpointing(made):
    model, args, form = made
    modules = [copy.deepcopy(model), copy.deepcopy(form.module)]
    for module in modules:
        optimiser = torch.optim.SGD(module.parameters(), 0.01)
        for _ in range(3):
            optimiser.zero_grad()
            module(*args)[0].relu_().sum().backward()
            torch.utils.checkpoint.checkpoint(module, *args, use_reentrant=False)[0].sum().backward()
            optimiser.step()
    torch.testing.assert_close(*(module.state_dict() for module in modules), atol=1e-4, rtol=1e-4)


def test_a_second_derivative_is_refused(made):
    _, args, form = made
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(form.module(*args)[0].sum(), args[1], create_graph=True)


def test_a_gradient_that_was_not_asked_for_is_still_right():
    model, (tokens, x) = Block(), example()
    model.norm.requires_grad_(False)
    form = derived(model, (tokens, x.detach()))
    assert len(form.graph.outputs) == 2 + 3
    for args in ((tokens, x.detach()), (tokens, x)):
        torch.testing.assert_close(step(form.module, args), step(model, args), atol=1e-4, rtol=1e-4)


def test_the_backward_pass_sees_the_forward_pass_s_draws():
    model, args = Block(0.5), example()
    torch.testing.assert_close(step(derived(model, args).module, args), step(model, args), atol=1e-4, rtol=1e-4)


def test_under_autocast():
    model, args = Block(), example()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(step(derived(model, args).module, args), step(model, args), atol=0.3, rtol=0.1)


def test_attention_s_backward_pass_is_tiled_within_a_memory_limit():
    def attention(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    args = tuple(torch.randn(2, 1024, 8, requires_grad=True) for _ in "qkv")
    form = rewrite.optimize(attention, args, backward=True, memory_limit=6 << 20, backend="torch")
    assert form.cost.peak_bytes <= 6 << 20 < form.original_cost.peak_bytes / 3
    gradients = [torch.autograd.grad(run(*args).square().sum(), args) for run in (form.module, attention)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_what_cannot_be_derived_is_left_to_autograd_with_the_reason():
    form = rewrite.optimize(lambda x: x.lgamma(), (torch.rand(3, requires_grad=True),), backward=True)
    assert any("left to autograd" in note and "lgamma" in note for note in form.notes)


@pytest.mark.parametrize(
    ("seconds", "is_derived", "is_original"),
    [((1, 2, 3), True, False), ((2, 1, 3), False, False), ((3, 2, 1), False, True)],
)
def test_the_fastest_step_wins_among_the_derived_the_forward_form_and_the_original(seconds, is_derived, is_original):
    def chain(x, a, b):
        return x @ a @ b

    args = tuple(torch.randn(shape, requires_grad=True) for shape in ((512, 8), (8, 256), (256, 4)))
    clock = itertools.cycle(seconds)
    with mock.patch.object(training, "seconds_per_call", lambda *_: next(clock)):
        form = rewrite.optimize(chain, args, backward=True, backend="torch")
    assert any("backward pass is derived" in note for note in form.notes) == is_derived
    assert (form.label == "the original") == is_original


def test_the_compile_backend_derives_the_backward_pass():
    def loss(x, w):
        return F.cross_entropy(x @ w.T, torch.arange(len(x)))

    args = torch.randn(16, 8, requires_grad=True), torch.randn(32, 8, requires_grad=True)
    with whether_or_not_faster():
        found = torch.compile(loss, backend="rewrite", options={"backward": True})(*args)
    assert "Differentiated" in type(found.grad_fn).__name__
    torch.testing.assert_close(torch.autograd.grad(found, args), torch.autograd.grad(loss(*args), args))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.auxiliary, self.monitor = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        y = self.main(x).tanh()
        return y, self.auxiliary(y), self.monitor(y).detach()


def test_what_has_no_gradient_in_the_model_has_none_in_its_form():
    model, x = Heads(), torch.randn(4, 8)
    results = derived(model, (x,)).module(x)
    assert [y.requires_grad for y in results] == [True, True, False]
    results[0].sum().backward()
    assert [layer.weight.grad is None for layer in model.children()] == [False, True, True]
    torch.testing.assert_close(model.main.weight.grad, *torch.autograd.grad(model(x)[0].sum(), model.main.weight))


def test_it_trains_under_distributed_data_parallel(made):
    model, args, form = made
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)

    def doubled(state, bucket):
        """Stands for the sum over two ranks with the same batch."""
        bucket.buffer().mul_(2)
        return noop_hook(state, bucket)

    try:
        modules = [nn.parallel.DistributedDataParallel(copy.deepcopy(module)) for module in (model, form.module)]
        for module in modules:
            module.register_comm_hook(None, doubled)
            for _ in range(2):
                module(*args)[0].square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([w.grad for w in module.parameters()] for module in modules), atol=1e-4, rtol=1e-4)


def windowed(q, k, v):
    seen = torch.ones(300, 300, dtype=torch.bool).tril().triu(-70)
    return (3 * (q @ k.mT / 9).tanh()).masked_fill(~seen, -torch.inf).softmax(-1) @ v


def padded(q, k, v):
    """The first rows see nothing but the fill."""
    return (q @ k.mT).masked_fill(~torch.ones(300, 300, dtype=torch.bool).tril(-5), -1e9).softmax(-1) @ v


def head_loss(x, head, _):
    return F.cross_entropy(x[0] @ head[0].T, torch.arange(300).flip(0).where(torch.arange(300) % 7 > 0, -100))


def distances(x, y, values):
    return (-(x[:, :, None] - y[:, None]).square().sum(-1) / 8).exp() @ values


def library_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("model", [windowed, padded, head_loss, distances, library_attention])
def test_no_large_intermediate_is_kept_for_the_backward_pass(model):
    args = tuple(torch.randn(2, 300, 8, requires_grad=True) for _ in range(3))
    form = rewrite.optimize(model, args, backward=True, backend="c")
    outside = [w for w in form.graph.wires if not w.in_loop and w.operands and w.dtype == "float32"]
    assert max(math.prod(w.shape) for w in outside) < 300 * 300 / 4
    losses = (run(*args).square().sum() for run in (form.module, model))
    got, want = (torch.autograd.grad(loss, args, materialize_grads=True) for loss in losses)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)


def test_the_gradients_of_a_causal_linear_attention_are_chunked():
    def attention(q, k, v):
        return (q @ k.mT).tril() @ v

    args = tuple(torch.randn(2, 1000, 8, requires_grad=True) for _ in "qkv")
    form = derived(attention, args)
    assert form.cost.flops < form.original_cost.flops / 4
    got, want = (torch.autograd.grad(run(*args).sum(), args) for run in (form.module, attention))
    torch.testing.assert_close(got, want, atol=1e-2, rtol=1e-3)
