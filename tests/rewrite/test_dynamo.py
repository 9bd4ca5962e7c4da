"""`torch.compile(backend="rewrite")`, found through its entry point."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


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
