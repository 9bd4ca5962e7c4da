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
from hypergraph.index import positions
from hypergraph.passes.guards import unguarded
from hypergraph.wire import Wire, replace, walk
from rewrite.egraph.saturation import refusal_of
from rules import theorems
from rules.block_masks import with_tables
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
    form = form_of(model, (*qkv, torch.arange(N) // 70 + 1))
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


def test_the_prediction_follows_the_examples_mask_and_the_code_does_not():
    model, qkv = MASKED["library call"], torch.randn(3, 1, 2, N, 4)
    short, long = (form_of(model, (*qkv, torch.arange(N) // length + 1)) for length in (16, N))
    assert short.source == long.source
    assert short.cost.flops < long.cost.flops / 2


def grid_neighbours(i, j):
    return ((i // 256 - j // 256).abs() < 1) & ((i // 16 % 16 - j // 16 % 16).abs() < 3) & ((i % 16 - j % 16).abs() < 3)


INTRICATE = {
    "global tokens": (lambda i, j: ((i - j).abs() < 40) | (j % 500 == 0), -1e9, 1000),
    "ring": (lambda i, j: torch.minimum((i - j) % 900, (j - i) % 900) < 30, -math.inf, 900),
    "three dimensions": (grid_neighbours, -math.inf, 1024),
    "prefix and span": (lambda i, j: (j < 9) | ((j <= i) & (j > i - 50)) | ((i > 700) & (j > 700)), -1e30, 1000),
    "blocks in the library's call": (lambda i, j: (i // 100 == j // 100) | (j // 100 == 2), None, 1000),
}


@pytest.mark.parametrize(("name", "backend"), list(zip(INTRICATE, ["c", "c", "c", "torch", "torch"], strict=True)))
def test_an_intricate_mask_skips_tiles_by_its_table_of_blocks(name, backend):
    rule, fill, n = INTRICATE[name]

    def model(q, k, v):
        visible = rule(torch.arange(n)[:, None], torch.arange(n))
        return (
            F.scaled_dot_product_attention(q, k, v, visible) if fill is None else masked(q + 0.1, k, v, visible, fill)
        )

    args = tuple(torch.randn(3, 1, 2, n, 8))
    form = rewrite.forms(model, args, target=TARGET, backend=backend, limit=1)[0]
    assert theorems.STATEMENTS[theorems.BLOCKS] in rewrite.check(form.proof, model, form.graph, args)
    assert any(isinstance(w.op, ops.Scan) and unguarded(w) for w in form.graph.wires)
    torch.testing.assert_close(form.module(*args), model(*args), atol=1e-4, rtol=1e-4)


def test_a_table_of_blocks_with_one_wrong_entry_is_refused():
    i, j = positions((512, 512))
    visible = b.pointwise("or", b.holds((512, 512), -(j % 200)), b.holds((512, 512), j // 64 - i // 64))
    hidden = b.where(visible, b.argument(0, (512, 512)), -math.inf).wire
    right = b.materialise(with_tables(hidden))
    step = Lemma("blocks", hidden, right, theorem=(theorems.BLOCKS, 0))
    assert refusal_of([step], []) is None
    (table,) = (w for w in walk([right]) if isinstance(w.op, ops.Table))
    assert table.op.data[-1].tolist() == [True, False, False, True, False, False, True, True]
    entries = table.op.data.copy()
    entries[-1, 3] = False
    wrong = replace([right], {table: Wire(ops.Table.of(entries, "bool"))})[right]
    assert "no use of the theorem" in refusal_of([dataclasses.replace(step, right=wrong)], [])


def test_a_layout_of_blocks_from_the_data_is_streamed_in_one_pass():
    def model(q, k, v, layout):
        return masked(q, k, v, layout.repeat_interleave(64, 0).repeat_interleave(64, 1))

    args = *torch.randn(3, 2, 1024, 8), torch.eye(16, dtype=torch.bool) | (torch.rand(16, 16) < 0.2)
    form = rewrite.optimize(model, args, target=TARGET, backend="c")
    (streamed,) = {w.sibling(0) for w in form.graph.wires if isinstance(w.op, ops.Scan) and w.op.carries}
    assert unguarded(streamed)
    torch.testing.assert_close(form.module(*args), model(*args), atol=1e-4, rtol=1e-4)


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
