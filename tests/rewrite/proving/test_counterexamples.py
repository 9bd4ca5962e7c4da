"""What "different" comes with, and what must never count as a difference."""

import copy
import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from evidence import separates
from pairs import CASES, pair
from torch import nn

import rewrite
from rewrite.testing import assert_equivalent

NAMED = {case.name: case for case in CASES}


def stack(middle):
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 6), middle, nn.Linear(6, 2))


def test_the_first_diverging_operation_is_named_on_each_side():
    left, right = stack(nn.GELU()), stack(nn.GELU("tanh"))
    example = rewrite.prove(left, right, (torch.randn(3, 4),)).counterexample
    assert (example.where.left.module, example.where.right.module) == ("3", "3")
    assert example.state.keys() == left.state_dict().keys()
    assert example.ordinary and example.replayed
    assert separates(left, right, example)


def test_the_output_and_the_source_line_are_named():
    def left(x):
        return x.sum(0), x.tanh() + 1

    def right(x):
        wrong = x.sigmoid()
        return x.sum(0), wrong + 1

    verdict = rewrite.prove(left, right, (torch.randn(3, 4),))
    (difference,) = verdict.counterexample.differences
    (x,) = verdict.counterexample.args
    assert difference.result == "output 1"
    assert difference.left == pytest.approx(left(x)[1][difference.entry].item())
    assert difference.right == pytest.approx(right(x)[1][difference.entry].item())
    assert verdict.counterexample.where.right.source.endswith(f":{right.__code__.co_firstlineno + 1}")
    assert json.loads(json.dumps(verdict.to_json()))["status"] == "different"


def test_a_difference_at_large_values_says_so():
    verdict = rewrite.prove(*NAMED["residual_clamped_at_1e4"].build())
    assert not verdict.counterexample.ordinary
    assert "not seen at ordinary magnitudes" in str(verdict)


def test_shapes_that_differ_are_a_difference():
    verdict = rewrite.prove(lambda x: x.sum(0), lambda x: x.sum(0, keepdim=True), (torch.randn(3, 4),))
    assert verdict.status == "different"
    assert "float32[1, 4]" in verdict.counterexample.finding


@pytest.mark.parametrize(
    "left, right",
    [
        (lambda x: torch.lgamma(x.abs() + 2), lambda x: torch.lgamma(x.abs() + 1) + (x.abs() + 1).log()),
        (lambda x: torch.lgamma((x + 1e12) - 1e12), lambda x: torch.lgamma(x)),
        (lambda x: torch.digamma(x.exp() + 1) - torch.digamma(x.exp()), lambda x: (-x).exp()),
    ],
)
def test_rounding_is_never_a_difference(left, right):
    assert rewrite.prove(left, right, (torch.randn(3),), timeout=1.5).status != "different"


def test_the_models_and_the_random_state_are_left_alone():
    left, right, args = NAMED["batchnorm_then_padded_conv_folded"].build()
    before, state = copy.deepcopy((left.state_dict(), args)), torch.get_rng_state()
    assert rewrite.prove(left, right, args).status == "different"
    torch.testing.assert_close((left.state_dict(), args), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "name", ["lora_merged_bias_unscaled", "topk_by_index_vs_by_threshold", "one_dropout_reused_vs_two_dropouts"]
)
def test_the_saved_script_reproduces_the_difference(name, tmp_path):
    left, right, args = NAMED[name].build()
    rewrite.prove(left, right, args).save(tmp_path / "difference.py")
    assert "import rewrite" not in (tmp_path / "difference.py").read_text()
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(tmp_path / "difference.py"), run_name="__main__")
    if NAMED[name].tier != "stochastic":  # Those take thousands of runs each.
        reproduce = runpy.run_path(str(tmp_path / "difference.py"))["reproduce"]
        assert reproduce(left, right)
        assert not reproduce(left, left)


def test_random_blocks_differ_by_a_named_statistic():
    verdict = rewrite.prove(*NAMED["dropout_then_expand_vs_expand_then_dropout"].build())
    assert "in distribution" in verdict.reason
    assert "The mean of" in verdict.counterexample.finding
    assert "1e-12" in verdict.counterexample.finding


def test_equal_distributions_are_never_called_different():
    def two(m, x):
        return x + 3 * torch.randn_like(x) + 4 * torch.randn_like(x)

    sides = pair(two, lambda m, x: x + 5 * torch.randn_like(x), torch.randn(2, 2))
    assert rewrite.prove(*sides, timeout=2).status != "different"


def test_random_blocks_are_equal_by_matched_draws():
    verdict = rewrite.prove(*NAMED["dropout_commutes_with_transpose"].build())
    assert verdict.proof.draws
    assert "equal in distribution, with draws matched one to one" in verdict.assumptions


def test_assert_equivalent_passes_only_on_a_proof():
    x = (torch.randn(3),)
    assert assert_equivalent(F.silu, lambda x: x * x.sigmoid(), x).proof
    with pytest.raises(AssertionError, match="different: "):
        assert_equivalent(F.silu, F.gelu, x)
    with pytest.raises(AssertionError, match="unknown: "):
        assert_equivalent(lambda x: x.exp().digamma() + (-x).exp(), lambda x: (x.exp() + 1).digamma(), x, timeout=1)


def test_an_unknown_verdict_has_nothing_to_save(tmp_path):
    with pytest.raises(rewrite.RewriteError, match="neither"):
        rewrite.Verdict("unknown", "no time").save(tmp_path / "nothing")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"timeout": 0}, "positive number of seconds"),
        ({"timeout": "long"}, "positive number of seconds"),
        ({"weights": {"a": "b"}}, "must be a function"),
        ({"rules": [42]}, "is not a rule"),
        ({"assume": "x is big"}, "cannot assume"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(rewrite.RewriteError, match=message):
        rewrite.prove(F.silu, F.gelu, (torch.randn(3),), **options)
