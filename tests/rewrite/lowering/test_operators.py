import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from lowering_cases import agrees, graph_of

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import along, define
from hypergraph.ops import POINTWISE
from hypergraph.wire import Wire
from rewrite.lowering import lower
from rewrite.lowering.module import load


def arguments(*shapes, dtype="float32"):
    return [b.argument(k, shape, dtype) for k, shape in enumerate(shapes)]


def body(source):
    return source[source.index("def forward(weights") : source.index("# Helpers")]


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_functions(name):
    function = POINTWISE[name]
    xs = arguments((3, 4), (4,), (3, 1), dtype={"bool": "bool", "integer": "int64"}.get(function.on, "float32"))
    operands = [x if x.dtype != "float32" else b.add(b.pointwise("abs", x), 0.5) for x in xs][: function.arity or 3]
    if name == "where":
        operands[0] = b.pointwise("lt", operands[0], 1)
    outputs = [b.pointwise(name, *operands)]
    if len(operands) > 1 and function.on != "bool":
        outputs += [
            b.pointwise(name, *operands[:k], 2, *operands[k + 1 :]) for k in range(name == "where", len(operands))
        ]
    agrees(graph_of(xs, *outputs))


@pytest.mark.parametrize("seed", range(120))
def test_random_contractions(seed):
    rng = random.Random(seed)
    sizes = dict(zip("abcde", [2, 3, 4, 1, 3], strict=True))
    labels = [rng.sample("abcde", rng.randint(0, 4)) for _ in range(rng.randint(1, 4))]
    seen = sorted({label for group in labels for label in group})
    output = rng.sample(seen, rng.randint(0, len(seen)))
    xs = arguments(*([sizes[label] for label in group] for group in labels))
    y = b.einsum(list(zip(xs, labels, strict=True)), output)
    y = rng.choice([y, b.mul(y, 0.3), b.neg(y), b.div(y, 3)])
    bias = b.weight("bias", [rng.choice([n, 1]) for n in y.shape])
    agrees(graph_of(xs, rng.choice([y, b.add(y, bias), b.sub(bias, y), b.sub(y, bias), b.add(bias, y, 1)])))


def test_a_linear_layer_is_one_call():
    (x,), w, bias = arguments((2, 5, 8)), b.weight("w", (6, 8)), b.weight("b", (6,))
    source = agrees(graph_of([x], b.add(b.matmul(x, w.move(0, 1)), bias)))
    assert 'F.linear(x0, weights["w"], weights["b"])' in source


@pytest.mark.parametrize("output", ["ijz", "jzi", "zij", "izj"])
def test_a_large_product_is_made_in_the_order_of_the_output(output):
    x, y = arguments((32, 2), (33, 2, 34))
    product = b.einsum([(x, "jk"), (y, "ikz")], "jiz")
    graph = graph_of([x, y], b.pointwise("relu", product).permute(["jiz".index(label) for label in output]))
    assert "output = relu.contiguous()" in agrees(graph).replace(f".reshape{graph.outputs[0].shape}", "")


def test_subtraction_and_division_are_not_spelt_out():
    x, y = arguments((5,), (5,))
    source = body(agrees(graph_of([x, y], b.sub(x, y), b.div(x, y))))
    assert "x0 - x1" in source and "x0 / x1" in source and "reciprocal" not in source


def test_shared_keys_are_not_repeated():
    q, k = arguments((2, 6, 3, 4), (2, 2, 5, 4))
    repeated = k.insert(2, 3).reshape((2, 6, 5, 4))
    assert "expand" not in body(agrees(graph_of([q, k], b.matmul(q, repeated.move(-1, -2)))))


def test_a_mean_in_16_bits_does_not_overflow():
    (x,) = arguments((4096,), dtype="float16")
    agrees(graph_of([x], b.reduce("mean", x, [0])), args=[torch.full((4096,), 100.0).half()])


def test_sums_over_repeats_and_over_nothing():
    x, empty = arguments((3,), (3, 0))
    outputs = [b.reduce(name, x.insert(1, 4), [1]) for name in ("sum", "max", "prod")]
    agrees(graph_of([x, empty], *outputs, b.reduce("sum", empty, [1]), b.pointwise("exp", empty)))


@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_reductions_and_orderings(dtype):
    (x,) = arguments((3, 4, 5), dtype=dtype)
    outputs = [b.reduce(name, x, axes) for name in ("max", "min") for axes in ([1], [0, 2], [0, 1, 2])]
    outputs += [b.top_positions(x, k, 1, stable=True) for k in (1, 3)]
    if dtype != "bool":
        outputs += [b.reduce(name, x, [0, 2]) for name in ("sum", "prod")] + [along("cumsum", x, 1)]
    if dtype == "float32":
        outputs.append(b.top_positions(x, 2, 0))
    agrees(graph_of([x], *outputs))


def test_concatenations():
    x, y = arguments((2, 3, 4), (2, 1, 4))
    stacked = b.concat([x.insert(3), b.neg(x).insert(3)], 3).reshape((2, 3, 8))
    agrees(graph_of([x, y], b.concat([y, x, y], 1), b.pad(x, 0, 1, 2, 7), stacked, b.concat([y, y.expand(x.shape)], 1)))


def test_gathers_and_scatters():
    x, at, one = b.argument(0, (3, 4, 5)), b.argument(1, (3, 4, 2), "int64"), b.argument(2, (2,), "int32")
    table, row = x.select(0, 1), at.select(1, 0)
    outputs = [
        b.gather(table.move(0, 1), [at.insert(3)]),
        b.gather(x.move(1, 2).insert(1), [one.insert(1)]),
        b.gather(table, [row, b.cast(one, "int64")]),
        b.gather(x.move(1, 2).insert(1), [row.insert(2)]),
        b.gather(table.select(0, 0), [one.select(0, 1)]),
        b.take_along(x, at, 2),
        b.scatter(x, at, x.narrow(2, 0, 2), 2, add=True),
        b.scatter(x, one.insert(0, 4).insert(0, 3), x.narrow(2, 1, 2), 2, add=True),
        b.scatter(b.constant(0, "float32", x.shape), at, b.constant(1, "float32", at.shape), 2),
    ]
    source = body(agrees(graph_of([x, at, one], *outputs)))
    assert "F.embedding" in source and ".gather(" in source and "index_add" in source


def test_softmaxes_and_norms():
    x, gain, bias = arguments((3, 4, 5), (4, 5), (3, 1, 5))
    eps, gains, biases = Fraction(1, 1000), gain.expand(x.shape), bias.expand(x.shape)
    outputs = [along(name, x, 1) for name in ("softmax", "log_softmax")] + [define("logsumexp", [x], 2)]
    outputs += [define("layer_norm", [x, *affine], 1, eps=eps) for affine in ([], [gains, gains], [gains, biases])]
    outputs += [define("rms_norm", [x, gains], batch_rank, eps=eps) for batch_rank in (1, 2)]
    assert "exp(" not in body(agrees(graph_of([x, gain, bias], *outputs))).replace("logsumexp(", "")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, ("bool", (2, 1, 5, 5)), ("float32", (6, 5, 5)), ("bool", (2, 1, 1, 5))])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_attention(causal, mask, groups):
    xs = arguments((2, 5, 6, 4), (2, groups, 5, 4), (2, groups, 5, 4))
    operands = [xs[0].move(1, 2), *(x.insert(2, 6 // groups).reshape((2, 6, 5, 4)) for x in xs[1:])]
    if mask:
        xs.append(b.argument(3, mask[1], mask[0]))
        operands.append(xs[3].expand((2, 6, 5, 5)))
    source = agrees(graph_of(xs, define("attention", operands, 2, scale=Fraction(1, 3), causal=causal)))
    assert ("scaled_dot_product_attention" in source) == (not (causal and mask))


@pytest.mark.parametrize("channels_last", [False, True])
def test_convolution(channels_last):
    x, kernel = arguments((2, 7, 6, 4) if channels_last else (2, 4, 7, 6), (6, 2, 3, 2))
    options = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2), "groups": 2}
    y = define("convolution", [x.move(3, 1) if channels_last else x, kernel.insert(0, 2)], 1, **options)
    assert "F.conv2d" in agrees(graph_of([x, kernel], y))


def test_dispatch():
    x, choice, matrices = b.argument(0, (7, 4)), b.argument(1, (7, 2), "int64"), b.weight("m", (5, 3, 4))
    y = define("dispatch", [x.insert(1, 2), choice, matrices.expand((7, 2, 5, 3, 4))], 2)
    assert "dispatch(" in body(agrees(graph_of([x, choice], y)))


def test_tables():
    (x,), values = arguments((2, 30)), np.arange(60, dtype="float32").reshape(2, 30) ** 1.5
    table = Wire(ops.Table.of(values, "float32")).array
    graph = graph_of([x], b.mul(x, table), table)
    code = load(agrees(graph))
    code.forward({}, torch.ones(2, 30))[1].zero_()
    assert torch.equal(code.forward({}, torch.ones(2, 30))[0], torch.from_numpy(values))


def test_draws_keep_their_order_and_match_dropout():
    (x,) = arguments((4, 50))
    kinds = [("normal", ()), ("uniform", ()), ("bernoulli", (("p", Fraction(3, 4)),))]
    draws = [Wire(ops.Draw(x.type, name, serial, params)) for serial, (name, params) in enumerate(kinds)]
    graph = graph_of([x], b.div(b.mul(x, draws[2].array), 0.75), draws[0].array, effects=tuple(draws))
    ones = torch.ones(4, 50)
    torch.manual_seed(1)
    dropped, normal = load(lower(graph).source).forward({}, ones)
    torch.manual_seed(1)
    assert torch.equal(normal, torch.randn(4, 50))
    torch.rand(4, 50)
    torch.testing.assert_close(dropped, torch.nn.functional.dropout(ones, 0.25))


def test_a_deep_graph_does_not_recurse():
    (x,) = arguments((2,))
    y = x
    for _ in range(1200):
        y = b.neg(y)
    agrees(graph_of([x], y), grads=[False])
