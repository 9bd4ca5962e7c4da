"""Equations that the normal form must see, each beside a false neighbour that it must not."""

import math
from fractions import Fraction

import numpy as np
import pytest

from hypergraph import Hypergraph, evaluate
from hypergraph import build as b
from hypergraph.definitions import along, define
from hypergraph.exact import Irrational, snap, times
from hypergraph.index import positions, size
from rules.checker import check
from rules.proof import Lemma, Proof, ProofError


def f(name, *xs):
    return b.pointwise(name, *xs)


def total(x, axis=-1):
    return b.reduce("sum", x, [axis], keep=True)


def peak(x):
    return b.reduce("max", x, [-1], keep=True)


def softmax(x):
    return along("softmax", x, -1)


def t(x):
    return x.move(-1, -2)


def below(x, offset=0, fill=-math.inf):
    *_, i, j = positions(x.shape)
    return b.where(b.holds(x.shape, i - j + offset), x, fill)


def roll(x, shift):
    return x.reindex(x.shape, lambda *p: (*p[:-1], (p[-1] + shift) % x.shape[-1]))


def online(q, k, v, step, rescale=True):
    m = b.constant(-math.inf, "float32", (q.shape[0], 1))
    norm, out = b.constant(0, "float32", m.shape), b.constant(0, "float32", (q.shape[0], v.shape[1]))
    for start in range(0, k.shape[0], step):
        n = min(step, k.shape[0] - start)
        s = b.matmul(q, t(k.narrow(0, start, n)))
        top = f("maximum", m, peak(s))
        a, p = f("exp", b.sub(m, top)), f("exp", b.sub(s, top))
        norm = b.add(b.mul(norm, a) if rescale else norm, total(p))
        out, m = b.add(b.mul(out, a), b.matmul(p, v.narrow(0, start, n))), top
    return b.div(out, norm)


def attention(q, k, v, *mask, causal=False):
    return define("attention", [q, k, v, *mask], q.rank - 2, scale=snap(1.0), causal=causal)


def positive(x):
    return f("lt", 0, x)


def chosen(x):
    return b.top_positions(x, 2, -1)


M, V, QKV = (6, 6), (6,), [(8, 4)] * 3
# name: (shapes, left, an equal right, a different right)
CASES = {
    "reassociation": (
        [M] * 3,
        lambda x, y, z: b.matmul(b.matmul(x, y), z),
        lambda x, y, z: b.matmul(x, t(b.matmul(t(z), t(y)))),
        lambda x, y, z: b.matmul(x, b.matmul(z, y)),
    ),
    "repeated operand": (
        [M],
        lambda x: b.matmul(b.matmul(x, x), x),
        lambda x: b.matmul(x, b.matmul(x, x)),
        lambda x: b.matmul(x, b.matmul(t(x), x)),
    ),
    "split range": (
        [V],
        total,
        lambda x: b.add(total(x.narrow(0, 0, 2)), total(x.narrow(0, 2, 3)), x.narrow(0, 5, 1)),
        lambda x: b.add(total(x.narrow(0, 0, 2)), total(x.narrow(0, 1, 4))),
    ),
    "factored index": (
        [(12,), (12,)],
        lambda x, y: total(b.mul(x, y)),
        lambda x, y: total(total(b.mul(t(x.reshape((3, 4))), t(y.reshape((3, 4))))), 0).select(0, 0),
        lambda x, y: total(b.mul(t(x.reshape((3, 4))).reshape((12,)), y)),
    ),
    "rolled sum": (
        [V, V],
        lambda x, y: total(b.mul(roll(x, 2), y)),
        lambda x, y: total(b.mul(x, roll(y, -2))),
        lambda x, y: total(b.mul(x, roll(y, 2))),
    ),
    "concatenation": (
        [M] * 3,
        lambda x, y, z: f("tanh", b.matmul(x, b.concat([y, z], 1))),
        lambda x, y, z: b.concat([f("tanh", b.matmul(x, y)), f("tanh", b.matmul(x, z))], 1),
        lambda x, y, z: b.concat([f("tanh", b.matmul(x, z)), f("tanh", b.matmul(x, y))], 1),
    ),
    "softmax shift": (
        [M, (6, 1)],
        lambda x, c: softmax(x),
        lambda x, c: softmax(b.add(x, c)),
        lambda x, c: softmax(b.add(x, t(c))),
    ),
    "softmax sums to one": (
        [M],
        lambda x: b.constant(1, "float32", (6, 1)),
        lambda x: total(softmax(below(x))),
        lambda x: total(below(softmax(x), fill=0)),
    ),
    "log of softmax": (
        [M],
        lambda x: along("log_softmax", x, -1),
        lambda x: f("log", softmax(x)),
        lambda x: f("log", t(softmax(t(x)))),
    ),
    "online softmax": (
        QKV,
        attention,
        lambda q, k, v: online(q, k, v, 3),
        lambda q, k, v: online(q, k, v, 3, rescale=False),
    ),
    "causal mask": (
        QKV,
        lambda q, k, v: attention(q, k, v, causal=True),
        lambda q, k, v: b.matmul(softmax(b.add(b.matmul(q, t(k)), below(b.constant(0, "float32", (8, 8))))), v),
        lambda q, k, v: b.matmul(softmax(below(b.matmul(q, t(k)), 1)), v),
    ),
    "last causal row": (
        QKV,
        lambda q, k, v: attention(q, k, v, causal=True).narrow(0, 7, 1),
        lambda q, k, v: attention(q.narrow(0, 7, 1), k, v),
        lambda q, k, v: attention(q.narrow(0, 7, 1), k, v, causal=True),
    ),
    "data mask": (
        [*QKV, (8, 8)],
        lambda q, k, v, m: attention(q, k, v, positive(m)),
        lambda q, k, v, m: attention(q, k, v, b.where(positive(m), b.constant(0, "float32"), -math.inf)),
        lambda q, k, v, m: attention(q, k, v, positive(t(m))),
    ),
    "silu": (
        [V],
        lambda x: f("silu", x),
        lambda x: b.mul(0.5, x, b.add(1, f("tanh", b.mul(0.5, x)))),
        lambda x: b.mul(0.5, x, b.add(1, f("tanh", x))),
    ),
    "root of a square": ([V], lambda x: f("sqrt", b.mul(x, x)), lambda x: f("abs", x), lambda x: f("copy", x)),
    "relu": (
        [V, V],
        lambda x, a: f("relu", b.mul(f("exp", a), x)),
        lambda x, a: b.mul(f("exp", a), b.where(f("le", 0, x), x, 0)),
        lambda x, a: b.mul(a, f("maximum", x, 0)),
    ),
    "split maximum": (
        [V],
        peak,
        lambda x: f("maximum", peak(x.narrow(0, 0, 4)), peak(x.narrow(0, 2, 4))),
        lambda x: f("maximum", peak(x.narrow(0, 0, 2)), peak(x.narrow(0, 3, 3))),
    ),
    "variance": (
        [M],
        lambda x: define("layer_norm", [x], 1, eps=snap(1e-5)),
        lambda x: b.div(
            b.sub(x, b.div(total(x), 6)),
            f("sqrt", b.add(b.div(total(b.mul(x, x)), 6), b.mul(-1 / 36, total(x), total(x)), 1e-5)),
        ),
        lambda x: define("layer_norm", [x], 1, eps=snap(1e-3)),
    ),
    "sparse axis": (
        [M, M],
        lambda x, y: total(b.mul(b.take_along(x, chosen(x), -1), f("relu", b.take_along(y, chosen(x), -1)))),
        lambda x, y: total(
            b.mul(b.scatter(b.constant(0, "float32", M), chosen(x), b.take_along(x, chosen(x), -1), -1), f("relu", y))
        ),
        lambda x, y: total(b.mul(x, f("relu", y))),
    ),
    "an empty sum does not cancel": (
        [V],
        lambda x: total(below(b.div(x.insert(0, 6), total(below(x.insert(0, 6), -1, 0))), -1, 0)),
        lambda x: total(below(b.div(x.insert(0, 6), total(below(x.insert(0, 6), -1, 0))), -1, 0).insert(0)).select(
            0, 0
        ),
        lambda x: b.constant(1, "float32", (6, 1)),
    ),
}


def graphs(shapes, *sides):
    inputs = [b.argument(k, shape) for k, shape in enumerate(shapes)]
    return [Hypergraph(tuple(x.wire for x in inputs), (side(*inputs),)) for side in sides]


def prove(left, right, unroll=False):
    sides = [b.materialise(graph.outputs[0]) for graph in (left, right)]
    try:
        check(Proof(left, right, (Lemma("algebra", *sides, unroll=unroll),)))
    except ProofError:
        check(Proof(left, right, (Lemma("algebra", *sides, unroll=unroll, defined=True),), conventions=True))


def agree(left, right, shapes):
    args = [np.random.default_rng(k).standard_normal(shape) for k, shape in enumerate(shapes)]
    return np.allclose(evaluate(left, args)[0], evaluate(right, args)[0], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_true_equations_hold(name):
    shapes, left, right, _ = CASES[name]
    pair = graphs(shapes, left, right)
    assert agree(*pair, shapes)
    prove(*pair)


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_false_equations_stay_unproved(name, unroll):
    shapes, left, _, wrong = CASES[name]
    pair = graphs(shapes, left, wrong)
    assert not agree(*pair, shapes)
    if unroll and name == "data mask":
        pair = graphs([(2, 2)] * 4, left, wrong)
    with pytest.raises(ProofError):
        prove(*pair, unroll)


@pytest.mark.parametrize("root", [2, 3, 4, 6])
def test_a_long_decimal_comes_back_out_of_a_root(root):
    scale, irrational = Fraction(1249236138061751, 10**15), Irrational(Fraction(1, 14), root)

    def scaled(*values):
        return lambda x: b.contract([x, *(b.constant(value, x.dtype, x.shape) for value in values)], 1)

    prove(*graphs([(3,)], scaled(scale, irrational), scaled(times(scale, irrational))))
    with pytest.raises(ProofError):
        prove(*graphs([(3,)], scaled(scale, irrational), scaled(times(scale + Fraction(1, 10**15), irrational))))


def test_sizes_may_be_symbols():
    n, d = size("n"), size("d")
    shapes, left, right, wrong = [(n, d)] * 3, *CASES["reassociation"][1:]
    prove(*graphs([(n, n)] * 3, left, right))
    prove(
        *graphs(
            shapes,
            lambda q, k, v: attention(q, k, v, causal=True).narrow(0, n - 1, 1),
            lambda q, k, v: attention(q.narrow(0, n - 1, 1), k, v),
        )
    )
    with pytest.raises(ProofError):
        prove(*graphs([(n, n)] * 3, left, wrong))
