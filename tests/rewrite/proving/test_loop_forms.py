import dataclasses

import loop_pairs
import pytest
import torch

import rewrite
from hypergraph import build as b
from rewrite.egraph.saturation import refusal_of
from rules.laws import folds
from rules.normal.terms import work_limit


def example(length=24):
    q, k, v, g = torch.randn(4, length, 2, generator=torch.Generator().manual_seed(0))
    return q, k, v, g / 8


def fold_of(function):
    (scan,) = folds.folds_in(x.wire for x in rewrite.capture(function, example()).results)
    return scan


@pytest.mark.parametrize("name", loop_pairs.PAIRS)
def test_a_loop_is_its_other_form_by_induction(name, tmp_path):
    verdict = rewrite.prove(*loop_pairs.PAIRS[name], example())
    assert verdict.status == "equal", verdict
    assert "folds: unrolling" not in {step.law for step in verdict.proof.steps}
    if name == "doubling, peeled":
        verdict.proof.save(tmp_path / "proof.json")
        rewrite.check(tmp_path / "proof.json")


def test_a_decay_that_starts_one_step_late_is_different():
    def late(q, k, v, g):
        return loop_pairs.by_differences(q, k, v, g[:, 0].roll(1))

    assert rewrite.prove(loop_pairs.decaying, late, example()).status == "different"


def test_logarithms_need_positive_gates(monkeypatch):
    # The differences are refused as too much work, and the usual limit would take half a minute to say so.
    monkeypatch.setattr("rewrite.egraph.saturation.work_limit", lambda ticks: work_limit(ticks // 10))
    scan = fold_of(loop_pairs.attention_loop(lambda g: g[0]))
    refusals = {
        decays: refusal_of(folds.closed(scan, decays).steps, [])
        for decays in ("segment products", "differences", "ratios")
    }
    assert [decays for decays, refusal in refusals.items() if refusal is None] == ["segment products"]


def test_a_fold_is_cut_only_where_its_claims_say():
    (step,) = folds.split(fold_of(loop_pairs.from_zero), [8, 16]).steps
    assert refusal_of([step], []) is None
    for breaks, why in (
        ((8, 15), "not the scan written out"),
        ((16, 8), "rising"),
        ((8, 24), "rising"),
        ((0,), "rising"),
    ):
        assert why in refusal_of([dataclasses.replace(step, breaks=breaks)], [])


def test_an_invariant_that_reads_the_folds_own_outputs_proves_nothing_false():
    _, step, *_ = folds.doubled(fold_of(loop_pairs.from_zero)).steps
    assert refusal_of([step], []) is None
    twice = tuple(b.mul(x, 2) for x in step.invariants)
    assert "invariant 0 after a step" in refusal_of([dataclasses.replace(step, invariants=twice)], [])
    shifted = (None, b.materialise(b.add(step.claims[1].array, 1)), None)
    assert "output 0" in refusal_of([dataclasses.replace(step, claims=shifted)], [])


def test_a_first_state_that_no_step_makes_is_not_taken_for_one():
    def doubled_start(q, k, v, g):
        return loop_pairs.stepwise(2 * v[0], g.sigmoid(), v)

    assert "at the start" in refusal_of(folds.unpeeled(fold_of(doubled_start)).steps, [])
