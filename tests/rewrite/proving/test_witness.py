"""The example is a witness, and a verdict says what it needs of the inputs and of each operation."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rewrite

INF = math.inf
X = torch.tensor([0.5, -1.25, 2.0, 0.75])
MASK = torch.tensor([0.0, -INF, 0.0, -INF])
LABELS = torch.tensor([0, 2, 1])


class Hidden(torch.autograd.Function):
    """Adds `amount` when it runs on real tensors, which no trace can see."""

    @staticmethod
    def forward(ctx, x, amount):
        return x + (amount if type(x) is torch.Tensor else 0.0)

    @staticmethod
    def backward(ctx, g):
        return g, None


def lowest_fill(s, hidden):
    return s.masked_fill(hidden, torch.finfo(torch.float32).min).softmax(-1)


DIFFERENT = {
    "a slip that only a run shows": (lambda x: Hidden.apply(x, 1e-3), lambda x: x + 0, X),
    "NaN on one side": (lambda x: x.log().exp(), lambda x: x + 0, X),
    "NaN in the example": (lambda x: x > 0, lambda x: ~(x <= 0), torch.tensor([1.0, math.nan])),
    "infinity in the example": (lambda x: x * 0, torch.zeros_like, MASK),
    "a result's datatype": (lambda x: x.half(), lambda x: x + 0, X),
    "an infinity that is tested for": (lambda x, m: x.masked_fill(m == -INF, 0), lambda x, m: x + 0, X, X),
    "an infinite sum": (lambda x: torch.where(x.sum() == -INF, 0, x.tanh()), torch.tanh, X),
    "isinf": (lambda x: torch.where(x.isinf(), 0, x.tanh()), torch.tanh, X),
    "a compared root": (lambda x: torch.where(x.sqrt() >= 0, x, 0), lambda x: x + 0, X.abs()),
    "a compared logarithm": (lambda x: (x + 300).log() > 1, lambda x: ~((x + 300).log() <= 1), X),
    "a compared quotient": (lambda x, y: x / y > 1, lambda x, y: ~(x / y <= 1), X, X),
    "a label to ignore": (
        F.cross_entropy,
        lambda z, t: F.cross_entropy(z, t, reduction="none").mean(),
        torch.eye(3),
        LABELS,
    ),
    "another label to ignore": (
        lambda z, t: F.cross_entropy(z, t, ignore_index=255),
        lambda z, t: F.cross_entropy(z, t, ignore_index=255, reduction="sum") / 3,
        torch.eye(3),
        LABELS,
    ),
    "a negative index in the example": (
        lambda x, i: x[i],
        lambda x, i: (i[:, None] == torch.arange(4)).to(x.dtype) @ x,
        X,
        torch.tensor([1, -1]),
    ),
    "a fully masked row in the example": (
        lowest_fill,
        lambda s, hidden: s.masked_fill(hidden, -INF).softmax(-1),
        X,
        torch.ones(4, dtype=torch.bool),
    ),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_different(name):
    left, right, *args = DIFFERENT[name]
    verdict = rewrite.prove(left, right, tuple(args))
    assert verdict.status == "different", str(verdict)
    a, b = (side(*verdict.counterexample.args) for side in (left, right))
    assert a.dtype != b.dtype or not torch.allclose(a, b, equal_nan=True)


EQUAL = {
    "an additive mask": (lambda s, m: (s + m).softmax(-1), lambda s, m: (m + s).exp() / (m + s).exp().sum(), X, MASK),
    "a test for infinity": (lambda x, m: x.masked_fill(m == -INF, 0), lambda x, m: x * (m != -INF), X, MASK),
    "cancellation": (lambda x: (x.float() + 1e3) - 1e3, lambda x: x + 0, X / 7),
    "a cast to half and back": (lambda x: x.half().to(x.dtype), lambda x: x + 0, X / 7),
    "NaN on both sides": (lambda x: x.log() * 2, lambda x: x.log() + x.log(), X),
    "labels that one side refuses": (
        F.cross_entropy,
        lambda z, t: -z.log_softmax(1).gather(1, t[:, None]).mean(),
        torch.eye(3),
        LABELS,
    ),
}


@pytest.mark.parametrize("name", EQUAL)
def test_equal(name):
    left, right, *args = EQUAL[name]
    verdict = rewrite.prove(left, right, tuple(args))
    assert verdict.status == "equal", str(verdict)
    assert rewrite.check(verdict.proof) == verdict.assumptions


@pytest.mark.parametrize(
    ("left", "right", "line"),
    [
        (lambda x: x / x, torch.ones_like, "divides by zero"),
        (lambda x: x.sqrt() ** 2, lambda x: x + 0, "of a negative number"),
        (lambda x: (x + (x > 0).float() * INF).sigmoid(), lambda x: torch.where(x > 0, 1, x.sigmoid()), "by zero"),
    ],
)
def test_an_operation_that_must_be_defined_is_named(left, right, line):
    (named,) = (note for note in rewrite.prove(left, right, (X.abs(),)).assumptions if "is defined" in note)
    assert line in named and "test_witness.py:" in named


def test_an_operation_that_is_always_defined_is_not():
    def written_out(s):
        weights = s.exp().tril()
        return weights / weights.sum(-1, keepdim=True)

    future = torch.ones(3, 3, dtype=torch.bool).triu(1)
    verdict = rewrite.prove(written_out, lambda s: s.masked_fill(future, -INF).softmax(-1), (torch.eye(3),))
    assert verdict and not any("defined" in note for note in verdict.assumptions)


def test_an_input_that_must_be_finite_is_named():
    verdict = rewrite.prove(lambda x: (x @ x).masked_fill(x @ x == INF, 0), lambda x: x @ x, (X,))
    assert verdict and any(line.startswith("args[0] is finite") for line in verdict.assumptions)


def test_a_label_that_one_side_refuses_is_named():
    verdict = rewrite.prove(
        F.cross_entropy, lambda z, t: F.cross_entropy(z, t, ignore_index=-1), (torch.eye(3), LABELS)
    )
    assert verdict and any("args[1] holds no label -100" in line for line in verdict.assumptions)


def test_a_fact_that_the_example_breaks_is_not_used():
    verdict = rewrite.prove(torch.relu, lambda x: x + 0, (X,), assume="args[0] >= 0")
    assert verdict.status == "different" and "not nonnegative in the example" in str(verdict)


def test_an_index_out_of_range_is_no_example():
    verdict = rewrite.prove(lambda x, i: x[i] * 2, lambda x, i: (x * 2)[i], (X, torch.tensor([7])))
    assert verdict.status == "unknown" and "IndexError" in verdict.reason


def test_an_example_that_cannot_run_is_mentioned():
    verdict = rewrite.prove(lambda x: x + x, lambda x: 2 * x, (X.to("meta"),))
    assert verdict and "the example was not tried" in verdict.assumptions[-1]


def test_an_overflow_in_the_examples_own_datatype_is_a_warning():
    verdict = rewrite.prove(lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(), (X * 100,))
    assert verdict and any("right" in line for line in verdict.warnings)


def test_the_run_disturbs_nothing():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.stack([X, -X])
    before = {name: value.clone() for name, value in model.state_dict().items()}
    states = torch.get_rng_state(), random.getstate()
    assert rewrite.prove(model, model, (x,))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(x, torch.stack([X, -X]))
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_two_threads_may_prove_one_model():
    model = nn.Linear(4, 4)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda _: rewrite.prove(model, model, (X,)), range(4)))


def test_an_index_too_intricate_to_bound_is_tried_at_each_position():
    def resize(table):
        return F.interpolate(table.reshape(1, 14, 14, 2).permute(0, 3, 1, 2), size=(16, 16), mode="bilinear")

    assert rewrite.prove(resize, resize, (torch.randn(1, 196, 2),))
