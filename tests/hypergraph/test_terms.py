"""The operators of the language, against torch, and what alignment accepts and refuses."""

import functools
import math
import operator
import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hypergraph as h
from hypergraph import Axis, AxisError, einsum, elementwise, fork, identity, linear, softmax, typed, view


def run(term, *shapes, seed=0):
    """Random inputs and weights, and the term's outputs on them, all as float64 tensors."""
    rng = np.random.default_rng(seed)
    args = [rng.standard_normal(s) if isinstance(s, tuple) else s for s in shapes]
    graph = term.accepting([(x.shape, "float64" if x.dtype.kind == "f" else str(x.dtype)) for x in args]).graph()
    assert all(x.in_bounds() for wire in graph.wires for x in wire.operands)
    weights = {name: rng.standard_normal(wire.shape) for name, wire in graph.weights.items()}
    outputs = [torch.tensor(y) for y in h.evaluate(graph, args, weights)]
    return [torch.tensor(x) for x in args], {k: torch.tensor(w) for k, w in weights.items()}, outputs


def turned(x, start=0):
    angle = torch.arange(start, start + 5.0, dtype=torch.float64)[:, None] * 100.0 ** (-torch.arange(3).double() / 3)
    pairs = torch.view_as_complex(x.reshape(5, 2, 3, 2)) * torch.polar(torch.ones_like(angle), angle)[:, None]
    return torch.view_as_real(pairs).flatten(-2)


def top_only(x):
    values, at = x.topk(2)
    return torch.zeros_like(x).scatter(-1, at, values.softmax(-1))


SHIFT = h.reindex(5, 5, lambda i: [i - 2], padded=True)
CASES = {
    "matmul": (einsum("i k, k j -> i j"), [(2, 3, 4), (2, 4, 5)], torch.matmul),
    "diagonal": (einsum("i i c -> c i"), [(3, 3, 2)], torch.diagonal),
    "trace": (einsum("i i ->"), [(3, 3)], torch.trace),
    "groups": (einsum("(a b), b c -> (c a)"), [(6,), (3, 4)], lambda x, y: (x.view(2, 3) @ y).T.flatten()),
    "heads": (view("x (h d) -> h x d", h=2), [(5, 6)], lambda x: x.view(5, 2, 3).transpose(0, 1)),
    "repeat": (view("a -> (a r)", r=2), [(3,)], lambda x: x.repeat_interleave(2)),
    "first axis": (softmax("[a] b"), [(4, 2, 3)], lambda x: x.softmax(1)),
    "two axes": (softmax("[a] b [c]"), [(2, 3, 4)], lambda x: (x - x.logsumexp((0, 2), keepdim=True)).exp()),
    "log": (softmax(log=True), [(2, 3)], lambda x: x.log_softmax(-1)),
    "norm": (h.layer_norm("[a] b", gain=False, bias=False), [(4, 3)], lambda x: F.layer_norm(x.T, [4]).T),
    "max": (h.reduce("max", "[a] b"), [(4, 3)], lambda x: x.amax(0)),
    "mean": (h.reduce("mean", "[a b]"), [(2, 4, 3)], lambda x: x.mean((1, 2))),
    "scale": (h.scale(8, -0.5), [(3,)], lambda x: x / math.sqrt(8)),
    "split": (h.split(1, 3, along="[a] b") @ (1, 0) @ h.concat(along="[a] b"), [(4, 2)], lambda x: x.roll(-1, 0)),
    "mask": (h.causal_mask(), [(2, 4)], lambda x: x.masked_fill(torch.ones(2, 4).tril(2) == 0, -math.inf)),
    "rotary": (h.rotary("[x] h d", h.rotations(100)), [(5, 2, 6)], turned),
    "offset": (h.rotary("[x] h d", h.rotations(100, start=7)), [(5, 2, 6)], lambda x: turned(x, 7)),
    "sparse": (h.top_k(2) @ h.sparse() @ softmax(), [(3, 5)], top_only),
    "empty stays empty": (SHIFT @ elementwise("exp"), [(5,)], lambda x: F.pad(x[:3].exp(), (2, 0))),
    "empty is filled": (SHIFT @ h.fill(1) @ elementwise("exp"), [(5,)], lambda x: F.pad(x[:3], (2, 0), value=1).exp()),
    "empty is skipped": (SHIFT @ h.reduce("max"), [-np.arange(1.0, 6)], lambda x: x[0]),
    "residual": (h.residual(elementwise("tanh")).repeated(2), [(3,)], lambda x: (y := x + x.tanh()) + y.tanh()),
    "slices": ((h.add() @ (0, 0)).repeated(4, sliced=1) @ (1,), [(), (4,)], lambda s, x: s + x.cumsum(0)),
}


@pytest.mark.parametrize("name", CASES)
def test_operators_agree_with_torch(name):
    term, shapes, expected = CASES[name]
    args, _, (result,) = run(term, *shapes)
    torch.testing.assert_close(result, expected(*args))


@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 0, 1), (2, 1, 1), (3, 2, 2)])
def test_convolution_is_torchs(stride, padding, dilation):
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    term = h.convolution(3, 4, (3, 2), bias=True, name="c", **options)
    (x,), w, (result,) = run(term, (2, 9, 8, 3))
    expected = F.conv2d(x.movedim(-1, 1), w["c.weight"], w["c.bias"], **options).movedim(1, -1)
    torch.testing.assert_close(result, expected)
    free = (2 >> term).graph()
    assert [s.name for s in free.sizes] == ["x1", "x2"]
    np.testing.assert_allclose(h.evaluate(free, [x], w)[0], expected)


def test_learned_operators_use_torchs_layout():
    term = h.embedding(7, 4, name="e") @ h.rms_norm(name="n") @ linear(4, (2, 3), bias=True, name="l")
    (tokens,), w, (result,) = run(term, np.array([[6, 0, 3]]))
    hidden = F.rms_norm(F.embedding(tokens, w["e.weight"]), [4], w["n.weight"], 1e-6)
    torch.testing.assert_close(result, F.linear(hidden, w["l.weight"], w["l.bias"]).view(1, 3, 2, 3))


def test_attention_aligns_itself():
    qk, sv = einsum("q h d, x h d -> h q x"), einsum("h q x, x h d -> q h d")
    term = qk @ softmax() @ h.causal_weights() @ sv
    assert term.arity == (3, 1)
    assert term.settings == ("q", "h", "d", "x", "d_2")
    assert str(term.sized(d=4, d_2=5, h=2).dom) == "(float32[q, h=2, d=4], float32[x, h=2, d=4], float32[x, h=2, d=5])"
    args, _, (result,) = run(term, (3, 2, 4), (3, 2, 4), (3, 2, 5))
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in args), is_causal=True, scale=1)
    torch.testing.assert_close(result, expected.transpose(0, 1), atol=1e-5, rtol=0)


def test_labels_are_local_and_settings_are_shared():
    assert (einsum("a b -> a") * einsum("a b -> a")).settings == ("a", "b", "a_2", "b_2")
    assert (linear("a", "b") * linear("a", "b")).settings == ("a", "b")
    both = linear("a", "b").sized(a=3) * linear("a", "b").sized(a=5)
    assert str(both.dom) == "(float32[a=3], float32[a=5])"


def test_broadcasting_shares_weights():
    graph = ("batch tokens" >> linear(3, 4)).graph()
    assert [str(n) for n in graph.outputs[0].shape] == ["batch", "tokens", "4"]
    assert [w.shape for w in graph.weights.values()] == [(4, 3)]


def test_derived_sizes_are_computed_both_ways():
    term = h.convolution("c", "o", "w", stride=1)
    assert set(term.settings) == {"x", "c", "w", "o"}
    assert term.sized(x=7, w=3).sizes["y"] == 5
    assert term.sized(y=5, w=3).dom[0].axes[0].size == 7
    heads = typed("m") @ view("(h d) -> h d")
    assert heads.settings == ("m", "h")
    assert heads.sized(m=12, h=3).cod[0].axes[1].size == 4


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (
            lambda: linear(2, Axis("f", 3), name="up") @ elementwise("relu") @ linear(5, 2, name="down"),
            "up.*down.*'f'.*3.*5",
        ),
        (lambda: (linear(2, "a") @ linear("b", 2)).sized(a=3, b=5), "size 3.*size 5"),
        (lambda: softmax() @ h.embedding(5, 2), "softmax.*embedding.*real.*integer"),
        (lambda: h.cast("float16") @ typed((), "float32"), "float16.*float32"),
        (lambda: typed(5) @ h.top_k(2) @ (1,) @ h.embedding(4, 2), "below 5.*below 4"),
        (lambda: typed(7) @ view("(h d) -> h d", h=2), "size 7"),
        (lambda: typed(3) @ h.top_k(4), "top_k.*a=3"),
        (lambda: typed((2, 1)) @ h.windows(3), "size 0"),
        (lambda: typed(5) @ h.as_complex(), "even"),
        (lambda: linear(2, 3).repeated(2), "size 3.*size 2"),
        (lambda: fork(einsum("a b -> a"), identity()) @ h.add(), "add the missing axis"),
        (lambda: linear("width", 2).sized(widht=3), "Did you mean 'width'"),
        (lambda: linear("a", 2).sized(a=0), "size 0"),
        (lambda: linear(2, 2).repeated("depth").graph(), "settings depth"),
        (lambda: (typed("m") @ view("(h d) -> h d")).graph(), "settings h, m"),
        (lambda: linear(2, 2).repeated(10**9).graph(), "too large"),
        (lambda: h.reindex(3, 3, lambda i: [i + 1]).graph(), "outside axis"),
        (lambda: (SHIFT @ h.rms_norm()).graph(), "fill"),
        (lambda: (linear(2, 3).tied("w") * linear(2, 4).tied("w")).graph(), "tied weight"),
        (lambda: linear(2, 2).reparameterised("nothing", identity()).graph(), "no weight matches"),
        (lambda: identity() @ softmax, re.escape("softmax()")),
        (lambda: softmax("a b"), "brackets"),
        (lambda: einsum("a (b -> a"), "cannot read"),
        (lambda: view("a b -> a"), "einsum can sum"),
        (lambda: h.dropout(2), "between 0 and 1"),
    ],
)
def test_mistakes_are_named(write, words):
    with pytest.raises(AxisError, match=words):
        write()


def test_each_occurrence_has_its_own_weights_unless_tied():
    layer = linear(2, 2)
    assert list((layer @ layer).graph().weights) == ["linear.weight", "linear_1.weight"]
    assert list((layer.tied("w") @ layer.tied("w")).graph().weights) == ["w.weight"]
    assert len(layer.repeated(3).graph().weights) == 3
    assert len(layer.repeated(3, tied=True).graph().weights) == 1
    names = (layer.named("f").repeated(1) @ layer.named("g").repeated(2)).graph().weights
    assert list(names) == ["layers.0.f.weight", "layers.1.g.weight", "layers.2.g.weight"]


def test_a_reparameterisation_computes_the_weights_that_it_matches():
    low_rank = (h.parameter("o r", r="rank", name="b") * h.parameter("r i", name="a")) @ einsum("o r, r i -> o i")
    term = (linear(3, 4, name="q") @ linear(4, 5, name="o")).reparameterised("q.*", (identity() * low_rank) @ h.add())
    assert term.settings == ("rank",)
    (x,), w, (result,) = run(term.sized(rank=2), (3,))
    matrix = w["q.weight"] + w["q.weight_source.b"] @ w["q.weight_source.a"]
    torch.testing.assert_close(result, w["o.weight"] @ matrix @ x)


def test_dropout_draws_for_each_occurrence_and_each_entry():
    ones = np.ones((50, 40))
    (first, second) = run(fork(h.dropout(0.25), h.dropout(0.25)), ones)[2]
    assert set(first.unique().tolist()) == {0, 4 / 3} and abs(first.mean() - 1) < 0.06
    assert not torch.equal(first, second) and not torch.equal(first[0], first[1])
    assert torch.equal(*run(h.dropout(0.25) @ (0, 0), ones)[2])


def test_graphs_remember_labels_and_axes():
    graph = ("tokens" >> linear("m", "heads d").named("q").named("attention")).graph()
    wire = graph.outputs[0].wire
    assert graph.origin(wire).module == "attention.q"
    assert graph.meta["axes"][wire.digest.hex()] == ["tokens", "heads", "d"]


def test_labelled_blocks_are_named_wires():
    term = h.linear(3, 3, name="up") @ h.elementwise("relu").named("act").repeated(2, tied=True) @ h.scale(2)
    graph = pickle.loads(pickle.dumps(term.graph()))
    assert graph.activations == term.graph().activations
    assert list(graph.activations) == ["up", "layers.act", "layers", "layers.act@1", "layers@1"]
    x, weight = np.array([1.0, -2.0, 3.0]), -np.eye(3)
    (cut,) = h.evaluate(graph.with_results(graph.activations["layers.act"]), [x], {"up.weight": weight})
    assert cut.tolist() == [0, 2, 0]
    discarded = (0, 0) @ (h.typed([3]) * h.elementwise("exp").named("unused")) @ h.rearrange((0,), 2)
    assert not discarded.graph().activations


def test_a_long_chain_builds_and_pickles():
    term = functools.reduce(operator.matmul, [elementwise("tanh")] * 150)
    assert len(term.graph().wires) == 151
    assert pickle.loads(pickle.dumps(term)) == term
