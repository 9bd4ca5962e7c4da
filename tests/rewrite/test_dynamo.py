"""`torch.compile(backend="rewrite")`, found through its entry point."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import rewrite


class LastToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(64), nn.Linear(64, 512)

    def forward(self, x):
        return self.head(self.norm(x.mT).mT)[:, -1]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_training_and_inference_at_several_lengths():
    torch.manual_seed(0)
    model = LastToken().double()
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, backend="rewrite", fullgraph=True)
    for length in (96, 128):
        x = torch.randn(4, length, 64, dtype=torch.float64)
        for module in (model, compiled):
            module(x).square().sum().backward()
    torch.testing.assert_close([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()])
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(compiled.eval()(x), model.eval()(x))


def test_the_graph_is_really_optimised():
    counts = []

    def counting(module, examples):
        from rewrite.dynamo import backend

        run = backend(module, examples)

        def counted(*args):
            run(*args)
            for function in (module.forward, run):
                with FlopCounterMode(display=False) as counter:
                    result = function(*args)
                counts.append(counter.get_total_flops())
            return result

        return counted

    torch.compile(LastToken().eval(), backend=counting)(torch.randn(4, 128, 64))
    assert counts[1] * 100 < counts[0]


def test_a_graph_that_cannot_be_captured_runs_with_a_warning():
    def function(x):
        return x.T.as_strided((2,), (1,)) + 1

    x = torch.randn(3, 3)
    with pytest.warns(UserWarning, match="unoptimised.*lies in memory"):
        assert torch.equal(torch.compile(function, backend="rewrite")(x), function(x))


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="no option 'speed'"):
        torch.compile(lambda x: x + 1, backend="rewrite", options={"speed": 11})(torch.ones(2))


@pytest.fixture
def searches(monkeypatch):
    """The forms that the backend has searched for."""
    forms = []

    def optimize(*args, **options):
        forms.append(rewrite.optimize(*args, **options))
        return forms[-1]

    monkeypatch.setattr("rewrite.dynamo.optimize", optimize)
    return forms


def test_views_and_strides_survive_a_rewrite_and_a_graph_break(searches):
    def function(cache, x, w):
        last = (x @ w)[:, -1]
        both = last.T.sin()
        first, overlapping, row, spread = both[:2], both[1:], cache[0], last.sum(-1, keepdim=True).expand(-1, 3)
        torch._dynamo.graph_break()
        first.add_(1)
        row.add_(overlapping[0])
        return last, first, overlapping, spread

    x, w, caches = torch.randn(2, 256, 32), torch.randn(32, 512), torch.zeros(2, 3, 2)
    got, wanted = torch.compile(function, backend="rewrite")(caches[0], x, w), function(caches[1], x, w)
    assert searches[0].cost.flops < searches[0].original_cost.flops / 10
    torch.testing.assert_close((got, caches[0]), (wanted, caches[1]), check_stride=True, atol=1e-3, rtol=1e-4)


def test_a_rewritten_graph_trains_under_autocast(searches):
    model, x = LastToken().eval(), torch.randn(4, 128, 64)
    with torch.autocast("cpu", torch.bfloat16):
        results = [f(x) for f in (torch.compile(model, backend="rewrite"), model)]
    gradients = [torch.autograd.grad(y.float().square().sum(), model.head.weight) for y in results]
    assert searches[0].label != "the original"
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)
    torch.testing.assert_close(*gradients, atol=0.1, rtol=0.05)


def test_one_form_serves_every_length_of_a_cache(searches):
    def step(q, latent, up, seen):
        return ((q @ (latent @ up).mT) / seen).softmax(-1) @ latent

    compiled, q, up = torch.compile(step, backend="rewrite"), torch.randn(1, 256), torch.randn(32, 256) / 64
    for length in range(1024, 1030):
        latent = torch.randn(length, 32)
        torch.testing.assert_close(compiled(q, latent, up, length - 1022), step(q, latent, up, length - 1022))
    # Dynamo fixes the sizes that it meets first, and frees them when they change.
    assert len(searches) == 2 and searches[1].graph.sizes and searches[1].label != "the original"


def test_modes_are_accepted_and_checked():
    assert torch.compile(lambda x: x * 2, backend="rewrite", mode="max-autotune")(torch.ones(1)) == 2
    with pytest.raises(Exception, match="no mode 'fastest'"):
        torch.compile(lambda x: x + 1, backend="rewrite", mode="fastest")(torch.ones(2))
