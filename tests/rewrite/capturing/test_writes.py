"""Writes in place: to intermediates, through views, to inputs and to buffers."""

import pytest
import torch
from captured import Holder, assert_agrees, captured_whole
from torch import nn

from hypergraph import ops
from hypergraph.errors import RewriteError
from rewrite.capturing import capture


def into(write):
    def function(x, y):
        z = x * 2
        earlier = z[1:, ::2]
        write(z, y)
        return z, earlier + 1

    return function


def assign(key, value=lambda y, like: y.flatten()[: like.numel()].view(like.shape)):
    def write(z, y):
        z[key] = value(y, z[key])

    return write


WRITES = {
    "whole": lambda z, y: z.add_(y).relu_().div_(3),
    "box": assign((slice(1, 3), slice(2, 5))),
    "row": assign(2),
    "entry": assign((-1, 0), lambda y, like: 7),
    "strided": assign((slice(None, None, 2), slice(1, None, 3))),
    "indexed": assign((slice(None), [4, 0])),
    "masked": lambda z, y: z.__setitem__(y > 0, 0.5),
    "transposed": lambda z, y: z.T[1:3].mul_(y[:, 0]),
    "reshaped": lambda z, y: z.view(2, 12)[1, 3:9].copy_(y[0]),
    "diagonal": lambda z, y: z.diagonal(1).zero_(),
    "fill_diagonal": lambda z, y: z.fill_diagonal_(3),
    "chunk": lambda z, y: z.chunk(2, 1)[1].masked_fill_(y[:, :3] > 0, 1),
    "copy_is_not_a_view": lambda z, y: z.T.contiguous().add_(1),
    "reshape_that_copies": lambda z, y: z.T.reshape(-1).add_(1),
    "contiguous_is_a_view": lambda z, y: z.contiguous().double().add_(1),
    "dropout_in_eval_is_a_view": lambda z, y: nn.functional.dropout(z, 0.5, False).add_(1),
    "scatter": lambda z, y: z.scatter_(1, y.topk(2).indices, 0.0),
    "changes_layout": lambda z, y: z[1:].t_()[2].unsqueeze_(0).add_(1),
    "narrows": lambda z, y: z.copy_(y > 0),
}


@pytest.mark.parametrize("name", WRITES)
def test_every_view_sees_a_write(name):
    x, y = torch.randn(2, 4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert captured_whole(into(WRITES[name]), x.clone(), y.clone()).updates == ()


def test_tile_by_tile_writes_are_one_concatenation():
    def function(x):
        out = torch.empty_like(x)
        for start in range(0, 7, 3):
            out[:, start : start + 3] = x[:, start : start + 3].exp()
        return out

    (output,) = captured_whole(function, torch.randn(2, 7).double()).outputs
    assert output.wire.op == ops.Concat()
    assert [wire.op for wire in output.wire.inputs] == [ops.Map("exp")] * 3


def test_an_input_is_updated():
    def function(cache, x):
        cache[:, 2] = x
        return cache.sum(1)

    cache = torch.zeros(2, 4, dtype=torch.float64)
    graph = captured_whole(function, cache, torch.ones(2, dtype=torch.float64))
    assert [target for target, _ in graph.updates] == [graph.inputs[0]]
    assert not cache.any()


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("rebinds", [True, False])
def test_a_buffer_is_updated(persistent, rebinds):
    def function(m, x):
        if rebinds:
            m.total = m.total + x
        else:
            m.total.add_(x)
        return m.total * 2

    model = Holder(function, total=nn.Buffer(torch.zeros(3, dtype=torch.float64), persistent=persistent))
    graph = captured_whole(model, torch.randn(3).double())
    assert [target.op.name for target, _ in graph.updates] == ["total"]
    assert not model.total.any()


def test_a_write_that_autograd_does_not_see_is_refused():
    def function(x):
        y = x * 2
        y.detach().clamp_(-1, 1)
        return y

    with pytest.raises(RewriteError, match="behind autograd's back"):
        capture(function, (torch.randn(3),))


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_saved_program_keeps_its_writes(tmp_path, decomposed):
    def function(m, x):
        m.total[1:] += x[1:]
        y = x * 2
        y.reshape(-1)[0] = 5
        return y + m.total

    model, x = Holder(function, total=nn.Buffer(torch.ones(3, dtype=torch.float64))), torch.randn(3).double()
    program = torch.export.export(model, (x,))
    torch.export.save(program.run_decompositions() if decomposed else program, tmp_path / "model.pt2")
    graph = capture(torch.export.load(tmp_path / "model.pt2"))
    assert graph.opaque == ()
    assert_agrees(graph, model, (x,))
