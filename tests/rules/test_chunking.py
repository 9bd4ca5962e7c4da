import dataclasses

import loops
import pytest
import torch

import rewrite
from hypergraph import build as b
from hypergraph import ops
from hypergraph.passes.transform import substituted
from hypergraph.wire import Wire
from rewrite.egraph.saturation import refusal_of
from rewrite.lowering import lower
from rewrite.lowering.module import load
from rules.laws import folds
from rules.proof import Lemma
from rules.signs import SignAnalysis


def example(length=17):
    q, k, v, g = torch.randn(4, length, 2, 3)
    g = g.sigmoid()
    g[5], g[9:12] = 0, 1e-30
    return [x.requires_grad_() for x in (q, k / 3, v, g)]


def fold_of(function, args):
    graph = rewrite.capture(function, args)
    (scan,) = folds.folds_in(x.wire for x in graph.results)
    return graph, scan


@pytest.mark.parametrize("name", loops.RECURRENCES)
def test_chunks_are_proved_and_have_the_loops_values_and_gradients_with_gates_of_zero(name):
    function, args = loops.RECURRENCES[name], example()
    graph, scan = fold_of(function, args)
    equal, steps = folds.chunked(scan, 4)
    assert refusal_of(steps, equal) is None
    form = graph.with_results(substituted(graph.results, {old: new.array for old, new in equal}))
    assert {w.op.highs for w in form.wires if isinstance(w.op, ops.Scan)} == {(5,)}
    got, want = load(lower(form).source).forward({}, *args), function(*args)
    got = got if isinstance(got, tuple) else (got,)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(y[0].sin().sum(), args, materialize_grads=True) for y in (got, want))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("update", "why"),
    [
        (lambda s, k, v, g: (s + loops.outer(k, v)).tanh(), "is not a"),
        (lambda s, k, v, g: s + loops.outer(k, (k[:, None] @ s)[:, 0].relu() + v), "is not a"),
        (lambda s, k, v, g: s.mT + loops.outer(k, v), "is not a|part of the state"),
    ],
    ids=["squashed", "nonlinear feedback", "transposed"],
)
def test_a_step_that_is_not_linear_is_not_chunked(update, why):
    _, scan = fold_of(loops.memory(update), example())
    with pytest.raises(folds.NoLaw, match=why):
        folds.chunked(scan, 4)


def test_the_checker_refuses_blocks_that_do_not_cover_their_loop():
    _, scan = fold_of(loops.RECURRENCES["the gated delta rule"], example())
    _, (padding, _, doubling, *_) = folds.chunked(scan, 4)

    def refusal(step, **changes):
        return refusal_of([dataclasses.replace(step, **changes)], []) or "accepted"

    def with_blocks(step, slot, change):
        operands = list(step.beside.operands)
        operands[slot] = change(operands[slot])
        blocks = Wire(step.beside.op, operands)
        return refusal(step, beside=blocks, claims=(blocks, None), aids=())

    assert refusal(padding) == refusal(doubling) == "accepted"
    assert "do not cover" in refusal(doubling, stride=3)
    assert "do not cover" in refusal(doubling, stride=1)
    assert "must be that of its blocks" in refusal(padding, claims=(b.materialise(scan.operands[0]), None))
    assert "at the start" in with_blocks(padding, 0, lambda x: b.add(x, 1))
    assert "after a block" in with_blocks(padding, 1, lambda x: b.mul(x, 2))
    beyond = b.holds((2, 3, 3), padding.beside.op.start.ix - 17)
    assert "idle step" in with_blocks(padding, 1, lambda x: b.where(beyond, 0, x))
    shifted = b.materialise(b.mul(doubling.claims[1].array, 2))
    assert "output 0" in refusal(doubling, claims=(None, shifted))
    first = doubling.aids[0]
    false = Lemma(first.law, first.left, b.materialise(b.neg(first.right.array)), first.cuts)
    assert "aid 0 is off" in refusal(doubling, aids=(false, *doubling.aids[1:]))


def as_folds(function, args):
    graph = rewrite.capture(function, args)
    return graph, [found.as_fold()[1] for found in filter(None, map(folds.MaskedSum.of, graph.wires))]


@pytest.mark.parametrize("name", loops.MASKED_SUMS)
def test_a_masked_sum_is_a_fold(name):
    function, args = loops.MASKED_SUMS[name], tuple(torch.randn(4, 2, 9, 3))
    graph, found = as_folds(function, args)
    assert found and [refusal_of(steps, equal) for equal, steps in found] == [None] * len(found)
    change = {old: new.array for equal, _ in found for old, new in equal}
    form = graph.with_results(substituted(graph.results, change))
    torch.testing.assert_close(load(lower(form).source).forward({}, *args), function(*args), rtol=1e-4, atol=1e-4)


def test_a_weight_that_is_no_product_of_gates_is_refused():
    def bell(q, k, v, g):
        return (q @ k.mT * (-0.5 * loops.gaps(q) ** 2).exp()).tril() @ v

    _, [(equal, steps)] = as_folds(bell, tuple(torch.randn(4, 2, 9, 3)))
    assert "invariant 0 after a step" in refusal_of(steps, equal)


def test_a_ragged_length_with_a_strong_decay_is_chunked_and_stays_finite():
    q, k, v, g = args = tuple(torch.randn(4, 1, 1023, 8))
    form = rewrite.optimize(loops.decayed, args, backend="torch")
    assert form.label.startswith("chunked")
    torch.testing.assert_close(form.module(q, k, v, 60 * g), loops.decayed(q, k, v, 60 * g), rtol=1e-3, atol=1e-3)


def test_a_formula_of_positions_has_a_sign_only_if_every_entry_has_it():
    def signs(start):
        power = b.pointwise("pow", 2, b.sub(start, b.cast(b.arange(4), "float32")))
        return SignAnalysis().read(b.sub(1, power))

    assert (signs(-1), signs(0), signs(1), signs(4)) == ({1}, {-1, 0, 1}, {-1, 0, 1}, {-1})


def test_an_outer_product_is_made_within_the_step_that_reads_it():
    def selective(rate, step, x):
        gates, h, out = (step[:, :, None] * rate).exp(), torch.zeros(4, 5), []
        for t in range(len(x)):
            h = gates[t] * h + x[t, :, None]
            out.append(h.sum(1))
        return torch.stack(out)

    args = -torch.rand(4, 5), torch.rand(16, 4), torch.randn(16, 4)
    graph, scan = fold_of(selective, args)
    equal, steps = folds.fused(scan)
    assert refusal_of(steps, equal) is None
    form = graph.with_results(substituted(graph.results, {old: new.array for old, new in equal}))
    assert (16, 4, 5) in {w.shape for w in graph.wires} - {w.shape for w in form.wires}
    torch.testing.assert_close(load(lower(form).source).forward({}, *args), selective(*args))
