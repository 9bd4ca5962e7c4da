"""`gradient` against torch's autograd, in float64, with ties, kinks and zeros among the inputs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hypergraph
import rewrite
from hypergraph import ops

INDEX = torch.tensor([2, 0, 2, 1, 3])


def recurrence(x, w):
    h, rows = x[0] * 0.5, []
    for t in range(len(x)):
        h = torch.tanh(h @ w + x[t]) * x[t].sigmoid()
        rows.append(h)
    return torch.stack(rows), h


def without_grad(x, y):
    with torch.no_grad():
        scale = x.abs().amax()
    return x * scale + (y * x).detach()


CASES = {
    "broadcast": (lambda x, y: x * y + y, (3, 4), (4,)),
    "products": (lambda x, y: torch.einsum("bij,jk,bij->bk", x, y, x), (2, 3, 4), (4, 5)),
    "reshapes": (lambda x: x.reshape(6, 4).T.reshape(2, 12).flip(1).sin(), (2, 3, 4)),
    "slices": (lambda x: (x[1:, ::2].exp(), x[-1], x[:, 1::3]), (4, 7)),
    "diagonal": (lambda x: (x.diagonal(1).exp(), x.trace()), (4, 4)),
    "roll and repeats": (lambda x: (x.roll(2, 1).exp(), x.repeat(2, 1), x.repeat_interleave(3, 1)[:, 1:]), (2, 5)),
    "windows": (lambda x: x.unfold(1, 3, 2).exp(), (2, 10)),
    "pads": (lambda x: (F.pad(x, (1, 2)).cos(), F.pad(x, (2, 1), "reflect"), F.pad(x, (1, 1), "circular")), (1, 2, 5)),
    "concatenation": (lambda x, y: torch.cat([x, y, x], 1).softmax(1), (2, 3), (2, 4)),
    "ties": (lambda x, y: (x.amax(1), x.amin(), x.max(0)[0], torch.maximum(x, y), x.clamp(y, y + 1)), (4, 6), (6,)),
    "kinks": (lambda x: (x.relu(), x.abs(), F.leaky_relu(x), F.hardtanh(x), F.elu(x), x.clamp(-1, 1)), (5, 6)),
    "products with zeros": (lambda x: (x.prod(1), x.cumprod(1)), (8, 3)),
    "running": (lambda x: (x.cumsum(1), x.cummax(1).values, x.logcumsumexp(0)), (3, 6)),
    "gathers": (lambda x: (x[INDEX], x[INDEX, INDEX], x.gather(1, INDEX[None]), x.sort(stable=True).values), (4, 4)),
    "scatters": (lambda x, y: (x.index_add(0, INDEX, y), x.index_copy(0, INDEX[1:], y[1:]).exp()), (4, 3), (5, 3)),
    "norms": (lambda x, g: (F.layer_norm(x, (4,), g, g), F.rms_norm(x, (4,), g, 1e-3)), (3, 4), (4,)),
    "losses": (lambda x: (F.cross_entropy(x, torch.tensor([1, -100, 3])), x.logsumexp(0)), (3, 4)),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, torch.arange(3)[:, None] > torch.arange(5)),
        *((2, 3, 4), (2, 5, 4), (2, 5, 4)),
    ),
    "convolution": (lambda x, k: F.conv2d(x, k, None, (2, 1), 1, (1, 2), 2), (2, 4, 6, 7), (6, 2, 3, 2)),
    "transposed": (lambda x, k: F.conv_transpose1d(x, k, None, 2, 1, 1, 2), (2, 4, 5), (4, 3, 3)),
    "pools": (lambda x: (F.avg_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2)), (1, 2, 6, 6)),
    "loop": (recurrence, (20, 3), (3, 3)),
    "detach and no_grad": (without_grad, (3,), (3,)),
}


def agrees(model, args, dynamic_shapes=None, at=None):
    graph = rewrite.gradient(model, args, dynamic_shapes=dynamic_shapes)
    args = [x.clone().requires_grad_(x.is_floating_point()) for x in at or args]
    results = torch.utils._pytree.tree_leaves(model(*args))
    cotangents = [torch.randn_like(y) for y in results]
    weights = model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else {}
    named = {f"args[{k}]": x for k, x in enumerate(args)} | weights
    sources = [named[name] for name in graph.meta["gradients"]]
    expected = torch.autograd.grad(results, sources, cotangents, materialize_grads=True)
    values = [x.detach().numpy() for x in (*args, *cotangents)]
    found = hypergraph.evaluate(graph, values, {name: w.detach().numpy() for name, w in weights.items()})
    assert all(x.in_bounds() for wire in graph.wires for x in wire.operands)
    for name, a, e in zip(graph.meta["gradients"], found, expected, strict=True):
        np.testing.assert_allclose(a, e.numpy(), rtol=1e-7, atol=1e-9, err_msg=name)
    return graph


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_torch_s(name):
    function, *shapes = CASES[name]
    torch.manual_seed(0)
    graph = agrees(function, tuple(torch.randint(-2, 3, shape).double() / 2 for shape in shapes))
    assert any(isinstance(w.op, ops.Scan) for w in graph.wires) == (name == "loop")


def test_a_module_s_parameters_follow_its_inputs():
    model = nn.Sequential(nn.Embedding(5, 4), nn.TransformerEncoderLayer(4, 2, 8, 0.0), nn.LSTM(4, 3)).double()
    graph = agrees(model, (torch.randint(5, (6, 2)),))
    assert graph.meta["gradients"] == [name for name, _ in model.named_parameters()]


def test_one_gradient_serves_every_length():
    def model(x):
        return (x[1:] * x[:-1]).reshape(-1).exp(), x[-1]

    sizes = ({0: torch.export.Dim("n", min=3)},)
    agrees(model, (torch.randn(5, 2).double(),), sizes, at=(torch.randn(9, 2).double(),))


def test_a_draw_is_the_forward_pass_s_own():
    graph = rewrite.gradient(lambda x: F.dropout(x, 0.5), (torch.ones(40),))
    forward = rewrite.capture(lambda x: F.dropout(x, 0.5), (torch.ones(40),))
    np.testing.assert_array_equal(
        *hypergraph.evaluate(graph, [np.ones(40)] * 2), *hypergraph.evaluate(forward, [np.ones(40)])
    )


def test_an_opaque_call_is_named_with_its_line():
    with pytest.raises(rewrite.RewriteError, match=r"lgamma.*test_gradient\.py.*opaque"):
        rewrite.gradient(lambda x: x.lgamma(), (torch.rand(3),))
    agrees(lambda x: x * x.detach().exp(), (torch.rand(3).double(),))
