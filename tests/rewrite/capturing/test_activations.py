"""What each submodule returns, against forward hooks on the original."""

import copy

import torch
from captured import evaluator_for, tensors_of
from torch import nn

from rewrite.capturing import capture, nest_activation


class Halves(nn.Module):
    def forward(self, x):
        return x[:, :2], {"rest": x[:, 2:], "none": None}


class Frozen(nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return x.cos()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu, self.same = nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Identity()
        self.halves, self.frozen = Halves(), nn.Sequential(Frozen())
        self.linear.register_forward_hook(lambda module, inputs, result: result + 1)

    def forward(self, x):
        y = self.linear(self.same(x))
        first, others = self.halves(y)
        z = self.linear(self.relu(y))
        with torch.no_grad():
            z.detach().clone().add_(self.frozen(z))
        return z[:, :2] * first + others["rest"]


def test_activations_are_what_hooks_see():
    model, x = Net().double(), torch.randn(3, 4, dtype=torch.float64)
    graph = capture(model, (x,))
    assert sum(len(module._forward_hooks) for module in model.modules()) == 1
    seen = {}
    for path, module in list(model.named_modules())[1:]:
        module.register_forward_hook(
            lambda _, inputs, result, path=path: seen.update({path + "@1" * (path in seen): copy.deepcopy(result)})
        )
    with torch.no_grad():
        model(x)
    assert list(graph.activations) == list(seen)
    evaluator = evaluator_for(graph, model, [x])
    for path, arrays in graph.activations.items():
        found = nest_activation(graph, path, [torch.tensor(evaluator.read(a)) for a in arrays])
        assert type(found) is type(seen[path])
        torch.testing.assert_close(tensors_of(found), tensors_of(seen[path]))
    assert nest_activation(graph, "halves", [x, x])[1]["none"] is None
