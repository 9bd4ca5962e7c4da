"""Signatures, weights, randomness, gradients, opaque calls, origins and refusals."""

import collections
import dataclasses
import json
import math
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from captured import Holder, assert_agrees, captured_whole
from torch import nn
from torch.export import Dim

from hypergraph import build as b
from hypergraph import ops
from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from rewrite.capturing import Signature, call_opaque, capture, opaque_source, watching
from rewrite.lowering import lower

X = torch.randn(3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    parts: dict
    missing: None = None


def nested(point, factor, *, extra):
    return Result(point.x * factor + extra["bias"][0], {"max": point.y.max(0), "count": 2})


def test_nested_arguments_and_results():
    args, kwargs = (Point(X, X + 1), 2.5), {"extra": {"bias": [X[0]]}}
    graph = captured_whole(nested, *args, kwargs=kwargs)
    assert graph.meta["input_names"] == ["point.0", "point.1", "extra.bias.0"]
    signature = Signature.of(dataclasses.replace(graph, meta=json.loads(json.dumps(graph.meta))))
    result = signature.unflatten([X, X[0], X[1]])
    assert (type(result), result.missing, result.parts["count"]) == (Result, None, 2)
    assert torch.equal(result.parts["max"].indices, X[1])
    assert len(signature.flatten(args[:1], {**kwargs, "factor": 2.5})) == 3
    with pytest.raises(RewriteError, match="argument factor is not as it was"):
        signature.flatten((args[0], 3.0), kwargs)
    with pytest.raises(RewriteError, match=r"captured with the arguments \(point, factor, extra\)"):
        signature.flatten(args)


def test_a_graph_without_metadata_takes_plain_tensors():
    x = b.argument(0, (3, 4))
    assert Signature.of(Hypergraph((x.wire,), (x,))).unflatten([X]) is X
    assert Signature.of(Hypergraph((x.wire,), (x, x))).unflatten([X, X]) == (X, X)
    assert Signature.of(Hypergraph((x.wire,), (x,))).flatten((X,)) == [X]


def test_one_tensor_given_twice_is_two_inputs():
    graph = capture(lambda x, y: x - 2 * y, (X, X))
    assert_agrees(graph, lambda x, y: x - 2 * y, (X, X + 1))


def test_the_graph_depends_on_neither_values_nor_device_nor_gradient_mode():
    def make():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))

    model = make()
    state, generator = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    digest = capture(model, (X.float(),)).digest
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(dict(model.state_dict()), state)
    with torch.no_grad():
        assert capture(make().requires_grad_(False), (X.float(),)).digest == digest
    with torch.inference_mode():
        assert capture(model, (torch.ones(3, 4),)).digest == digest
    with torch.device("meta"):
        assert capture(make(), (torch.ones(3, 4),)).digest == digest


def test_tied_weights_are_one_wire():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()
    model[1].weight = model[0].weight
    graph = captured_whole(model, X)
    assert sorted(graph.weights) == ["0.bias", "0.weight", "1.bias"]
    assert graph.meta["aliases"] == {"1.weight": "0.weight"}


def test_promotion_is_explicit():
    graph = capture(
        lambda x, y: (x * 2 + y, x * y.sum(), x.softmax(-1, dtype=torch.float32)), (X.bfloat16(), X.float())
    )
    assert [x.dtype for x in graph.outputs] == ["float32", "bfloat16", "float32"]
    assert {w.op.dtype for w in graph.wires if isinstance(w.op, ops.Cast)} == {"float32", "bfloat16"}


def test_autocast_is_explicit():
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ x.T).softmax(-1)

    graph = capture(function, (X.float(),))
    torch.testing.assert_close(lower(graph).module(X.float()), function(X.float()))


def test_literals_are_snapped_and_noted():
    graph = capture(lambda x: x / math.sqrt(2) + 0.1 + torch.tensor(1 / 3), (X,))
    assert Fraction(1, 10) in {w.op.value for w in graph.wires if isinstance(w.op, ops.Constant)}
    assert graph.assumptions == (
        "the literal 0.333333343 is read as 1/3",
        "the literal 1.4142135623730951 is read as (2)^(1/2)",
    )


def test_a_literal_on_the_meta_device_keeps_its_value():
    def scaled(value):
        return capture(lambda x: x * torch.tensor(value, device=x.device), (X.to("meta"),)).digest

    assert scaled(2.0) != scaled(3.0)


@pytest.mark.parametrize(
    "shapes",
    [({0: Dim("batch", max=64), 1: Dim.DYNAMIC},), {"x": (Dim("batch", max=64), Dim.DYNAMIC)}],
    ids=["by position", "by name"],
)
def test_sizes_are_symbols_with_ranges(shapes):
    def function(x):
        flat = torch.cat([x, x[:, :2] / x.shape[1] ** 0.5], 1).flatten()
        return flat.mean() * x.shape[0], x.tril(), flat

    graph = captured_whole(function, X, dynamic_shapes=shapes)
    assert {s.name: (s.least, s.most) for s in graph.sizes} == {"batch": (1, 64), "n0_1": (2, math.inf)}
    assert_agrees(graph, function, (torch.randn(1, 7).double(),))


def test_a_branch_on_size_one_takes_one_out_of_the_range():
    graph = capture(lambda x: x if x.shape[0] == 1 else -x, (X,), dynamic_shapes=({0: Dim("n")},))
    assert [s.least for s in graph.sizes] == [2]


def test_a_harmless_branch_on_size_one_keeps_it_in_the_range():
    graph = capture(lambda x: x * 2 if x.shape[0] == 1 else x.expand_as(x) * 2, (X,), dynamic_shapes=({0: Dim("n")},))
    assert [s.least for s in graph.sizes] == [1]


def test_a_condition_on_sizes_is_never_dropped():
    def function(x):
        return x if x.shape[1] % 2 == 0 else -x

    with pytest.raises(RewriteError, match="on condition that"):
        capture(function, (X,), dynamic_shapes=({1: Dim.DYNAMIC},))
    graph = captured_whole(function, X, dynamic_shapes=({1: 2 * Dim("half")},))
    assert str(graph.inputs[0].shape[1]) == "2 * half"


RANDOM = {
    "dropout": lambda x: F.dropout(x, 0.3) + F.dropout(x, 0.5) + F.dropout(x, 0.0) + F.dropout(x, 0.4, False),
    "transposed": lambda x: F.dropout(x.T, 0.3),
    "sliced": lambda x: F.dropout(x.T[::2], 0.3),
    "expanded": lambda x: F.dropout(x.expand(2, 3, 4), 0.3),
    "in_place": lambda x: F.dropout(x * 2, 0.3, inplace=True),
    "unused": lambda x: (F.dropout(x, 0.3), F.dropout(x, 0.5))[1],
    "channels": lambda x: F.dropout1d(x[None], 0.5),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, x[:, :3] > 0, dropout_p=0.3),
    "noise": lambda x: x + torch.randn_like(x) * torch.rand(4) + torch.rand_like(x.T).T,
    "opaque": lambda x: F.dropout(x) + torch.bernoulli(x.sigmoid()) + torch.randint(9, (4,)) + F.dropout(x),
}


@pytest.mark.parametrize("name", RANDOM)
def test_a_seed_gives_torchs_result(name):
    graph = capture(RANDOM[name], (X,))
    assert [wire.op.serial for wire in graph.effects] == list(range(len(graph.effects)))
    assert bool(graph.opaque) == (name == "opaque")
    results = []
    for function in (RANDOM[name], lower(graph).module):
        torch.manual_seed(1)
        results.append(function(X))
    torch.testing.assert_close(*results)


def test_gradients_stop_where_torch_stops_them():
    def function(x):
        with torch.no_grad():
            frozen = x.sin()
            with torch.enable_grad():
                live = x.cos()
        total = torch.tensor(0.0, dtype=x.dtype)
        total += x.sum()
        with torch.inference_mode():
            signs = x.exp() > 1
        return total + (frozen * x * signs.clone() + live + x.detach() * x + x.data * x).sum()

    x = X.clone().requires_grad_()
    found, expected = (torch.autograd.grad(f(x), x) for f in (lower(captured_whole(function, X)).module, function))
    torch.testing.assert_close(found, expected)


def test_a_parameter_that_is_clamped_in_place_keeps_its_gradient():
    def function(m, x):
        with torch.no_grad():
            m.gain.clamp_(-0.5, 0.5)
        return (m.gain * x).sum()

    model = Holder(function, gain=nn.Parameter(X[0].clone()))
    graph = captured_whole(model, X)
    lower(graph, original=model).module(X).backward()
    torch.testing.assert_close((model.gain.detach(), model.gain.grad), (X[0].clamp(-0.5, 0.5), X.sum(0)))


@torch.library.custom_op("capture_test::bump", mutates_args=("counter",))
def bump(x: torch.Tensor, counter: torch.Tensor, label: str) -> torch.Tensor:
    counter += len(label)
    return x * counter


bump.register_fake(lambda x, counter, label: torch.empty_like(x))

OPAQUE = {
    "aten.erfinv.default": lambda x: x.tanh().erfinv(),
    "aten.linalg_qr.default": lambda x: torch.linalg.qr(x, mode="reduced"),
    "aten.lgamma_.default": lambda x: x.clone()[1:].lgamma_(),
    "aten.histc.default": lambda x: x.histc(4, -1.5, 1e30),
    "aten.fft_ihfft.default": lambda x: torch.fft.irfft(torch.fft.ihfft(x) * 2j),
    "aten.histogramdd.default": lambda x: torch.ops.aten.histogramdd.default(x[:, :2], [2, 2]),
    "aten.native_batch_norm.default": lambda x: (
        torch.native_batch_norm(x, None, None, mean := x[0] * 2, x[1].exp(), True, 0.5, 1e-5)[0] + mean
    ),
    "aten.add.Tensor": lambda x: (x > 0).byte() + 255,
    "capture_test.bump.default": lambda x: bump(x, counter := x.new_ones(()), "'\n\"") + bump(x, counter, "") + counter,
}


@pytest.mark.parametrize("name", OPAQUE)
def test_an_opaque_call_still_runs(name):
    graph = capture(OPAQUE[name], (X,))
    assert name in graph.opaque
    assert len(graph.effects) == 2 * name.startswith("capture_test") + ("batch_norm" in name)
    assert_agrees(graph, OPAQUE[name], (X,))
    torch.testing.assert_close(lower(graph).module(X), OPAQUE[name](X))


@pytest.mark.parametrize(
    "name", ["aten.__class__.x", "aten.add.Tensor(print())", "load_library.a.b", "aten.from_file.default"]
)
def test_an_opaque_name_leads_only_to_an_operator(name):
    op = ops.Opaque(name, '{"args": [], "kwargs": {}, "returns": 1, "writes": []}', (ops.Type((), "bool"),))
    for use in (call_opaque, opaque_source):
        with pytest.raises(RewriteError, match="not a torch operator"):
            use(op, [])


def test_origins_name_the_module_and_the_line():
    model = Holder(lambda m, x: m.inner(x).exp(), inner=nn.Sequential(nn.Linear(4, 4)).double())
    model.inner[0].register_forward_hook(hook := lambda module, args, output: output.sin())
    graph = captured_whole(model, X)
    assert set(graph.origins) == set(graph.wires)
    found = {origin.label: origin for origin in graph.origins.values()}
    assert (found["linear"].module, found["sin"].module, found["exp"].module) == ("inner.0", "inner.0", "")
    assert found["sin"].source == f"{__file__}:{hook.__code__.co_firstlineno}"


def test_control_flow_on_values_is_refused_with_its_line():
    def function(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(RewriteError, match=r"(?s)control flow.*test_capture.py:\d+: return x if.*torch.where"):
        capture(function, (X,))


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (nn.Linear(5, 2), (X.float(),), "Check that the model runs"),
        (nn.Linear, (X,), "is a class"),
        (nn.Linear(4, 2), X, "must be a tuple"),
        ("model.py", (X,), "not a model"),
        (lambda x: {x}, (X,), "a set cannot be"),
        (lambda x: x[x > 0], (X,), "has a size that depends on the values"),
        (lambda x: x[x > 0].cumsum(0).sum(), (X,), "works along an axis"),
        (lambda x: x[x > 0].flip(0).dot(x[x > 0]), (X,), "the order or the number"),
        (lambda x: (x[x > 0] * x[x < 0]).sum(), (X,), "cannot capture"),
        (lambda x: x.T.as_strided((2,), (1,)), (X,), "lies in memory"),
        (lambda x: x.unique(), (X,), "a size depends on the values"),
    ],
)
def test_bad_input_is_explained(model, args, message, capfd):
    with pytest.raises(RewriteError, match=message):
        capture(model, args)
    assert capfd.readouterr().err == ""


def test_a_model_beyond_the_limit_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(watching, "MAX_CALLS", 10)
    steps = []

    def function(x):
        for step in range(1000):
            steps.append(step)
            x = x.sin()
        return x

    deep = nn.Sequential(*(nn.ReLU() for _ in range(11)))
    deep.register_forward_pre_hook(lambda *_: pytest.fail("the model was run"))
    with pytest.raises(RewriteError, match="limit"):
        capture(deep, (X,))
    with pytest.raises(RewriteError, match="limit"):
        capture(function, (X,))
    assert len(steps) < 20
