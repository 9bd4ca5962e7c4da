import loops
import pytest
import torch
from torch import nn

import rewrite
from hypergraph import ops
from hypergraph.evaluate import evaluate
from rewrite.capturing import decomposing
from rewrite.lowering import lower
from rewrite.lowering.module import load


def steps_of(graph):
    scans = {w.sibling(0) for w in graph.wires if isinstance(w.op, ops.Scan)}
    return [w.op.highs[0] for w in scans]


def run(graph, *args, weights=()):
    return load(lower(graph).source).forward(dict(weights), *args)


def agrees(function, length):
    args = [torch.randn(length, 2, 3, requires_grad=True) for _ in "ax"]
    graph = rewrite.capture(function, args)
    got, want = run(graph, *args), function(*args)
    torch.testing.assert_close(got, want)
    totals = [(y[0] if isinstance(y, tuple) else y).sin().sum() for y in (got, want)]
    torch.testing.assert_close(*(torch.autograd.grad(y, args, materialize_grads=True) for y in totals))
    return graph


@pytest.mark.parametrize("function", loops.SPELLINGS, ids=lambda f: f.__name__)
def test_a_loop_is_rolled_however_it_is_spelled(function):
    graph = agrees(function, 34 if function is loops.pairs_of_rows else 20)
    assert steps_of(graph) and len(graph.wires) < 64


@pytest.mark.parametrize("odd", ["index", "constant", "operand"])
def test_one_step_that_differs_is_kept(odd):
    def function(a, x):
        h, out = x[0], []
        for t in range(len(x)):
            kind = odd if t == 20 else None
            source = a if kind == "operand" else x
            h = (0.25 if kind == "constant" else 0.5) * h + source[t - 1 if kind == "index" else t]
            out.append(h)
        return torch.stack(out)

    assert sorted(steps_of(agrees(function, 44))) == [20, 23]


def test_short_loops_layers_and_random_steps_stay_written_out():
    def layers(weights, x):
        for w in weights:
            x = (x @ w).tanh()
        return x

    def dropping(x):
        h = x[0]
        for row in x:
            h = nn.functional.dropout(h) + row
        return h

    weights = torch.randn(20, 3, 3)
    assert not steps_of(rewrite.capture(loops.listed, tuple(torch.randn(2, 8, 2, 3))))
    assert not steps_of(rewrite.capture(lambda x: layers(weights, x), (torch.randn(2, 3),)))
    assert not steps_of(rewrite.capture(dropping, (torch.randn(20, 3),)))


def test_a_cell_in_a_loop_is_rolled_and_each_call_keeps_its_name():
    class Cells(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.GRUCell(3, 4), nn.Linear(4, 2)

        def forward(self, xs):
            h = None
            for x in xs:
                h = self.cell(x, h)
            return self.head(h)

    model, x = Cells(), torch.randn(20, 2, 3)
    graph = rewrite.capture(model, (x,))
    assert steps_of(graph) and "cell@7" in graph.activations and graph.activations["head"] == graph.outputs
    torch.testing.assert_close(run(graph, x, weights=model.state_dict()), model(x))


def test_replayed_calls_give_the_graph_that_export_alone_gives(monkeypatch):
    def function(a, x):
        h, out, rows = torch.zeros(2, 3), torch.zeros(16, 2, 3), []
        for t, gate in enumerate(a.unbind()):
            with torch.set_grad_enabled(t != 14):
                h = h.float() * gate.sigmoid().mul_(2 if t < 15 else 2.5) + x[t - 16, ..., None, :][:, 0]
            view = h.view(6)
            view[1::2] += x.select(0, t)[0]
            out[t, :, 1:] = h[-1, :2]
            rows.append(h * h if t % 2 else h * gate)
        return out, torch.stack(rows), view

    args = tuple(torch.randn(2, 16, 2, 3))
    replayed = rewrite.capture(function, args)
    torch.testing.assert_close(run(replayed, *args), function(*args))
    monkeypatch.setattr("rewrite.capturing.loops.replay._WARM_UP", 10**6)
    assert rewrite.capture(function, args).digest == replayed.digest


def test_a_position_past_the_end_is_still_an_error_late_in_a_loop():
    with pytest.raises(rewrite.RewriteError, match=r"out of (range|bounds)"):
        rewrite.capture(lambda x: sum(x[t] for t in range(21)), (torch.randn(20),))


def test_a_decomposition_is_traced_once_and_each_call_keeps_its_own_views(monkeypatch):
    def model(x):
        x, state = x.clone(), x[0]
        for t in range(1, 20):
            first, _ = torch.tensor_split(x[t], 2)
            first.mul_(2)
            state = torch.lerp(state, x[t], 0.25)
        return state, x

    traced, decompose = [], decomposing.decompose
    monkeypatch.setattr(decomposing, "decompose", lambda op, *rest: traced.append(op) or decompose(op, *rest))
    x = torch.randn(20, 6, dtype=torch.float64)
    found = evaluate(rewrite.capture(model, (x,)), [x.numpy()])
    torch.testing.assert_close([torch.from_numpy(y) for y in found], list(model(x)))
    assert traced.count(torch.ops.aten.lerp.Scalar) == 1
