"""Results to report on, each found once."""

import pytest
import torch
from torch import nn

import rewrite
from rewrite import zoo

HOSTILE = '<img src=x onerror="alert(1)"></svg><script>alert(2)</script>'


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return self.down(self.activate(self.up(x)) * 2) + x

    def activate(self, x):
        return torch.tanh(x)


class Wrong(Block):
    def activate(self, x):
        return torch.sigmoid(x)  # <b>the fault</b>


class Same(Block):
    def activate(self, x):
        return 2 * torch.sigmoid(2 * x) - 1


def named(block):
    model = nn.Sequential()
    model.add_module(HOSTILE, block)
    model.add_module("last", nn.Sequential(Block()))
    return model


@pytest.fixture(scope="session")
def hostile():
    return HOSTILE


@pytest.fixture(scope="session")
def forms():
    return rewrite.forms(zoo.get("attention", heads=2, tokens=1024), target="h100", backend="triton")


@pytest.fixture(scope="session")
def tiled(forms):
    return next(form for form in forms if "streamed" in form.label)


@pytest.fixture(scope="session")
def refuted():
    return rewrite.prove(named(Block()), named(Wrong()), (torch.randn(3, 8),))


@pytest.fixture(scope="session")
def proved():
    return rewrite.prove(named(Block()), named(Same()), (torch.randn(3, 8),))
