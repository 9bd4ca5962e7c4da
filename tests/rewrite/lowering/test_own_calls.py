"""What the search leaves alone is the model's own call, to the last bit."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rewrite
from hypergraph import build as b
from rewrite.capturing import capture
from rewrite.lowering import lower

X = torch.tensor([[21.0, -0.0, 8.0, 3.0], [math.nan, 1.0, 1.0, -2.0], [0.0, 0.0, 0.0, 0.0], [30.0, 30.0, 5.0, 1e-3]])


def written_in_place(x):
    y = x * 2
    y[:, 0] = x[:, 1].ceil()
    torch._foreach_mul_([y], 3)
    return y.add_(1).hardshrink()


def without_gradients(x):
    with torch.no_grad():
        scale = x.var(-1, keepdim=True)
    return x / scale


def with_islands(x):
    with torch.autocast("cpu", torch.bfloat16):
        y = x @ x.T
        with torch.autocast("cpu", enabled=False):
            return y, F.linear(x, x, x[0])


def experts(x):
    out = torch.zeros_like(x)
    for k in range(2):
        (rows,) = torch.where(x[:, 2] > 2 * k)
        out.index_add_(0, rows, F.linear(x[rows].log(), x[2:].repeat(2, 1) + k))
    return out


CALLS = {
    "rounding": lambda x: ((x / 7).ceil(), x.abs().log2().floor(), x.trunc(), x.fmod(3)),
    "saturated loss": lambda x: F.binary_cross_entropy(x.nan_to_num().sigmoid(), torch.ones_like(x).detach() * x[2]),
    "defaults": lambda x: (F.binary_cross_entropy_with_logits(x, x.T), F.kl_div(x, x.T.abs(), reduction="sum")),
    "ranks": lambda x: (*x.topk(2, largest=False), x.sort().values, x.max(-1).values, x.cummin(-1).values),
    "norms": lambda x: (F.normalize(x), x.std(-1), F.cosine_similarity(x, x.flip(0)), F.group_norm(x, 2)),
    "activations": lambda x: (F.mish(x), F.hardswish(x), F.logsigmoid(x), F.softplus(x, 2), x.sinh(), x**5),
    "pools": lambda x: (F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 1, 1)),
    "draws": lambda x: F.dropout(x, 0.3) + torch.rand_like(x) + F.dropout(x.sin(), 0.6),
    "selection": lambda x: x[x > 0].log().mean() + (7 // x.long()[x > 2]).sum(),
    "writes": written_in_place,
    "no_grad": without_gradients,
    "autocast": with_islands,
    "experts": experts,
}


def outcome(function, x):
    torch.manual_seed(0)
    x = x.clone().requires_grad_()
    results = function(x)
    results = results if isinstance(results, tuple) else (results,)
    smooth = [y for y in results if y.requires_grad]
    return results, [torch.autograd.grad(y.sum(), x, retain_graph=True, materialize_grads=True) for y in smooth]


@pytest.mark.parametrize("name", CALLS)
def test_values_nans_gradients_and_draws_are_the_calls_own(name):
    function = CALLS[name]
    graph = capture(function, (torch.randn(4, 4),))
    (source,) = graph.inputs
    # Every wire differs from the captured one, as it does behind a rewrite.
    moved = graph.rebuild(lambda wire, _: b.pointwise("copy", wire.array) if wire is source else None)
    for module in (lower(graph, own_calls="all").module, lower(moved, own_calls="unchanged").module):
        (got, gradients), (wanted, expected) = outcome(module, X), outcome(function, X)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(gradients, expected, equal_nan=True)


@pytest.mark.parametrize("calls", ["all", "unchanged"])
def test_running_statistics_are_updated_once(calls):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True)), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    lowered = lower(capture(twin, (x,)), original=twin, own_calls=calls)
    assert lowered.source.count("batch_norm(") == 1
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            assert torch.equal(lowered.module(x), model(x))
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("calls", ["all", "unchanged"])
def test_outputs_keep_their_bases_and_strides(calls):
    def function(cache, x):
        cache[1] += 1
        y = (x * 2).T.contiguous().T
        return cache[0], y, y[1:]

    cache, x = torch.zeros(2, 4), torch.randn(3, 4)
    row, y, tail = lower(capture(function, (cache, x)), own_calls=calls).module(cache, x)
    row += 2
    tail.zero_()
    assert cache.tolist() == [[2] * 4, [1] * 4]
    assert y.stride() == (1, 3) and torch.equal(y[0], x[0] * 2) and not y[1:].any()


def test_only_large_dead_values_are_overwritten():
    def function(x):
        y = x.sin()
        return (y.T.ceil() + 1).relu() * y

    x = torch.randn(256, 256)
    lowered = lower(capture(function, (x,)), own_calls="all")
    with torch.no_grad():
        assert "relu_(" in lowered.source and torch.equal(lowered.module(x), function(x))


class LastToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 512)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            mixed = x @ self.head.weight[:32]
        y = self.head(mixed)[:, -1]
        return y.float().softmax(-1).to(y.dtype), mixed


def test_a_form_follows_autocast_wherever_it_was_made():
    model, x = LastToken(), torch.randn(2, 256, 32)
    outside = rewrite.optimize(model, (x,), backend="torch").module
    with torch.autocast("cpu", torch.bfloat16):
        inside = rewrite.optimize(model, (x,), backend="torch")
        assert inside.label != "the original"
        torch.testing.assert_close(inside.module(x), model(x), rtol=0.05, atol=1e-4)
        copied = copy.deepcopy(outside)
        copied.head.bias.data.zero_()
        with pytest.warns(UserWarning, match="other autocast settings"):
            torch.testing.assert_close(outside(x), model(x), rtol=0, atol=0)
            assert not torch.equal(copied(x)[0], model(x)[0])


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_one_call_at_any_length(layer):
    model, x = layer(3, 4, 2, batch_first=True, dropout=0.5), torch.randn(2, 5000, 3)
    graph = capture(model, (x,), dynamic_shapes=({1: torch.export.Dim("n")},))
    assert len(graph.wires) < 100
    for calls in ("all", "unchanged", "none"):
        lowered = lower(graph, original=model, own_calls=calls)
        assert ("for step" in lowered.source) == (calls == "none")
        results = []
        for function in (lowered.module, model):
            torch.manual_seed(0)
            results.append(function(x[:, :7]))
        torch.testing.assert_close(*results)


def test_a_selection_is_priced_and_run_as_the_model_runs_it():
    def model(x, router, up):
        out, chosen = torch.zeros_like(x), (x @ router).argmax(-1)
        for k in range(len(up)):
            (rows,) = torch.where(chosen == k)
            out = out.index_add(0, rows, (x[rows] @ up[k]).relu())
        return out[:, :1].sin()[-1:] + out

    args = torch.randn(64, 32), torch.randn(32, 4), torch.randn(4, 32, 32)
    form = rewrite.optimize(model, args, backend="torch")
    assert form.original_cost.flops < 4 * 2 * 64 * 32 * 32 / 2
    assert form.source.count("index_add") >= 4 and torch.equal(form.module(*args), model(*args))


@pytest.mark.parametrize(("seconds", "outcome"), [((1.0, 1.2), "nothing was gained"), ((1.0, 0.9), "measured 900 ms")])
def test_a_gain_in_doubt_is_timed(monkeypatch, seconds, outcome):
    def model(x, w):
        return (x @ w)[:400]

    clock = itertools.cycle(seconds)
    monkeypatch.setattr("rewrite.optimising.baseline.seconds_per_call", lambda *_: next(clock))
    form = rewrite.optimize(model, (torch.randn(640, 512), torch.randn(512, 512)), backend="torch")
    assert any(note.startswith(outcome) for note in form.notes)
    assert (form.label == "the original") == (outcome == "nothing was gained")


def test_a_fast_path_that_no_trace_sees_is_not_lost():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    module = lower(capture(model, (x,)), original=model, own_calls="all").module
    with torch.no_grad(), torch.profiler.profile() as profile:
        result = module(x)
    assert "aten::_transformer_encoder_layer_fwd" in {event.key for event in profile.key_averages()}
    torch.testing.assert_close(result, module(x))


def test_every_expert_of_a_loop_keeps_its_selection_behind_a_rewrite():
    def model(x, up):
        out = torch.zeros_like(x)
        for k in range(len(up)):
            (rows,) = torch.where(x[:, k] > 0)
            out.index_add_(0, rows, (x[rows] @ up[k]).relu())
        return out

    graph = capture(model, (torch.randn(4, 7), torch.randn(7, 7, 7)))
    moved = graph.rebuild(lambda wire, _: b.pointwise("copy", wire.array) if wire is graph.inputs[0] else None)
    assert lower(moved, own_calls="unchanged").source.count(".index_add_(") == 7
