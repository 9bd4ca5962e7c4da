"""Masks that skip tiles, biases by offset, streamed rankings, and reductions along two axes."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

import rewrite
from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import along
from hypergraph.passes.guards import unguarded
from rewrite.egraph.saturation import refusal_of
from rules import theorems
from rules.proof import Lemma, Proof, ProofError

N = 600
TARGET = rewrite.Target("small", {}, 1e9, ((1 << 18, 1e11), (math.inf, 1e8)), 1 << 18, 1e-6, 1, gpu=False)


def behind():
    return torch.arange(N)[:, None] - torch.arange(N)


def masked(q, k, v, visible, fill=-math.inf):
    return (q @ k.mT).masked_fill(~visible, fill).softmax(-1) @ v


def same_document(d):
    return (d[:, None] == d) & (behind() >= 0)


MASKED = {
    "sinks": lambda q, k, v, d: masked(q, k, v, (behind() >= 0) & ((behind() < 40) | (torch.arange(N) < 3))),
    "finite fill": lambda q, k, v, d: masked(q, k, v, behind().abs() < 30, -1e4),
    "finite addend": lambda q, k, v, d: (q @ k.mT + torch.where(same_document(d) & (d > 0), 0, -1e9)).softmax(-1) @ v,
    "library call": lambda q, k, v, d: F.scaled_dot_product_attention(q, k, v, (d[:, None] == d) & (d > 0)),
}


def form_of(model, args):
    form = rewrite.optimize(model, args, target=TARGET, backend="torch", timeout=60)
    rewrite.check(form.proof, model, form.graph, args)
    return form


@pytest.mark.parametrize("name", MASKED)
def test_empty_tiles_are_skipped_and_the_result_is_exact_for_any_data(name):
    torch.manual_seed(0)
    model, qkv = MASKED[name], torch.randn(3, 1, 2, N, 4, dtype=torch.float64)
    form = form_of(model, (*qkv, torch.arange(N) // 70))
    assert any(isinstance(w.op, ops.Scan) and unguarded(w) for w in form.graph.wires)
    assert "needed_steps(" in form.source
    # Document 0 sees nothing in two of the masks, and at the larger scale the scores swamp a fill of −1e4.
    for scale, documents in ((1, torch.arange(N) // 50), (1, torch.randint(3, (N,))), (300, torch.arange(N) // 200)):
        leaves = (qkv * scale).requires_grad_()
        want, got = (f(*leaves, documents) for f in (model, form.module))
        torch.testing.assert_close(got, want, atol=1e-6, rtol=1e-6)
        if scale == 1:
            gradients = (torch.autograd.grad(y.square().sum(), leaves) for y in (got, want))
            torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


def test_a_bias_by_offset_is_never_stored_whole():
    def model(q, k, v, table):
        bucket = (behind().abs() + 1).float().log2().long() + 10 * (behind() > 0)
        return F.scaled_dot_product_attention(q, k, v, table[bucket].permute(2, 0, 1))

    args = *torch.randn(3, 2, N, 4), torch.randn(20, 2)
    form = form_of(model, args)
    assert all(w.in_loop or math.prod(w.shape) < N * N for w in form.graph.wires)
    torch.testing.assert_close(form.module(*args), model(*args))


RANKINGS = {
    "top values": lambda a, c: (a @ c.T).topk(3).values,
    "nearest": lambda a, c: (a[:, None] - c).square().sum(-1).topk(2, largest=False).values,
    "argmax": lambda a, c: (a @ c.T).argmax(-1),
    "argmin": lambda a, c: (a @ c.T).argmin(-1),
}


@pytest.mark.parametrize("name", RANKINGS)
def test_a_ranking_is_streamed_with_its_ties_its_last_entries_and_its_nans(name):
    torch.manual_seed(0)
    model, a, c = RANKINGS[name], torch.randn(30, 3), torch.randn(9001, 3)
    form = form_of(model, (a, c))
    assert theorems.STATEMENTS[theorems.GROUPS] in rewrite.check(form.proof)
    spoiled = c.clone()
    spoiled[::7] = math.nan
    for args in ((a.round(), c.round()), (a, torch.cat([c[:-2], a[:1], 100 * a[1:2]])), (a, spoiled)):
        torch.testing.assert_close(form.module(*args), model(*args), equal_nan=True)


TWO_WAY = {
    "loss": lambda z: F.cross_entropy(z[:N], torch.arange(N)) + F.cross_entropy(z[:N].T, torch.arange(N)),
    "extremes": lambda z: z.tanh().amin(0).mean() + z.tanh().amax(1).square().sum(),
}


@pytest.mark.parametrize(("name", "rows"), [("loss", N), ("extremes", N + 31)])
def test_reductions_along_two_axes_share_one_pass(name, rows):
    def model(a, c):
        return TWO_WAY[name](a @ c.T)

    args = tuple(torch.randn(n, 24, dtype=torch.float64).div(3).requires_grad_() for n in (rows, N))
    form = form_of(model, args)
    assert any(isinstance(w.op, ops.Scan) and 0 < w.op.carries < w.ports for w in form.graph.wires)
    assert "the product of a and c is never stored whole" in form.label
    want, got = model(*args), form.module(*args)
    torch.testing.assert_close((got, torch.autograd.grad(got, args)), (want, torch.autograd.grad(want, args)))


def test_a_theorem_proves_only_its_own_right_side_and_no_verdict():
    x = b.argument(0, (2, 64))
    top = b.top_positions(x, 2, 1).wire
    step = Lemma("groups", top, b.materialise(theorems.top_by_groups(top, 8)), theorem=(theorems.GROUPS, 8))
    assert refusal_of([step], []) is None
    wrong = b.top_positions(x.narrow(1, 0, 16), 2, 1).wire
    for change in ({"right": wrong}, {"theorem": (theorems.GROUPS, 4)}, {"theorem": ("other", 8)}):
        assert "no use of the theorem" in refusal_of([dataclasses.replace(step, **change)], [])
    graph = rewrite.capture(lambda x: x.topk(2).indices, (torch.randn(2, 64),))
    with pytest.raises(ProofError, match="no use of the theorem"):
        rewrite.check(Proof(graph, graph, (step,), conventions=True))
    assert theorems.top_by_groups(b.top_positions(x, 2, 1, stable=True).wire, 8) is None
    assert (
        theorems.without_underflow(along("softmax", b.where(b.argument(1, x.shape, "bool"), x, -100), 1).wire) is None
    )


def focal_by_loss(logits, labels):
    loss = F.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-loss).exp()) ** 1.5 * loss).mean()


def focal_by_probability(logits, labels):
    right = logits.softmax(-1).gather(1, labels[:, None])
    return (-((1 - right) ** 0.5) * right.log()).mean()


def focal_on_the_diagonal(logits, labels):
    return (1 - logits.softmax(-1).diagonal()).sqrt().mean()


@pytest.mark.parametrize("loss", [focal_by_loss, focal_by_probability, focal_on_the_diagonal])
def test_a_probability_under_a_root_never_rounds_to_above_one(loss):
    def model(x, head, labels):
        return loss(x @ head.T, labels)

    head, labels = torch.randn(2000, 64) / 8, torch.arange(256)
    form = rewrite.optimize(model, (torch.randn(256, 64), head, labels), backend="c")
    confident = head[labels] * 60, head, labels
    torch.testing.assert_close(form.module(*confident), model(*confident), atol=1e-3, rtol=0)
