"""What the user knows: signs, rules and axioms."""

import pytest
import torch
from pairs import pair, param

import rewrite
from hypergraph import build as b
from rules.equations import equation


def scaled(right=lambda m, x: x.relu() * m.scale):
    return pair(lambda m, x: (x * m.scale).relu(), right, torch.randn(3, 4), scale=param(4))


@pytest.mark.parametrize("fact", ["scale >= 0", "sc* > 0", ["scale >= 0", "scale != 0"]])
def test_a_sign_makes_the_proof_and_is_listed(fact):
    verdict = rewrite.prove(*scaled(), assume=fact)
    assert verdict.status == "equal"
    assert any(line.startswith("assumed: scale is") for line in verdict.assumptions)


@pytest.mark.parametrize("fact", [(), "scale != 0", "args[0] > 0"])
def test_a_weaker_fact_does_not(fact):
    assert rewrite.prove(*scaled(), assume=fact).status == "different"


def test_a_counterexample_respects_the_facts():
    example = rewrite.prove(*scaled(lambda m, x: x * m.scale), assume="scale > 0").counterexample
    assert (example.state["scale"] > 0).all()


@pytest.mark.parametrize(
    "facts, message", [("scael > 0", "Try scale"), (["scale > 0", "scale < 0"], "both"), ("scale > 1", "write a name")]
)
def test_a_bad_fact_is_explained(facts, message):
    with pytest.raises(rewrite.RewriteError, match=message):
        rewrite.prove(*scaled(), assume=facts)


def gamma_recurrence(x):
    return torch.lgamma(x.exp() + 1), torch.lgamma(x.exp()) + x


def gammas():
    def left(m, x):
        return torch.lgamma((x @ m.w).exp() + 1).softmax(-1)

    def right(m, x):
        return (x @ m.w + torch.lgamma((x @ m.w).exp())).softmax(-1)

    return pair(left, right, torch.randn(2, 3, 4), w=param(4, 5))


def test_an_axiom_is_used_at_other_shapes_and_listed(tmp_path):
    assert "rules=" in str(rewrite.prove(*gammas(), timeout=1))
    verdict = rewrite.prove(*gammas(), rules=[rewrite.Rule(gamma_recurrence, torch.randn(3), axiom=True)], timeout=8)
    assert verdict.status == "equal", str(verdict)
    assert "axiom: gamma recurrence" in verdict.assumptions
    verdict.save(tmp_path / "proof.json")
    rewrite.check(tmp_path / "proof.json", *gammas())


def test_a_rule_that_cannot_be_proved_needs_the_word_axiom():
    with pytest.raises(rewrite.RewriteError, match="axiom=True"):
        rewrite.prove(*gammas(), rules=[rewrite.Rule(gamma_recurrence, torch.randn(3))], timeout=4)


@pytest.mark.parametrize("axiom", [False, True])
def test_a_false_rule_is_refused_even_as_an_axiom(axiom):
    rule = rewrite.Rule(lambda x: (torch.lgamma(x.exp() + 1), torch.lgamma(x.exp())), torch.randn(3), axiom=axiom)
    with pytest.raises(rewrite.RewriteError, match="is false"):
        rewrite.prove(*gammas(), rules=[rule])


def test_a_proved_rule_adds_no_assumption():
    @equation
    def exp_of_sum(x, y):
        return b.pointwise("exp", b.add(x, y)), b.mul(b.pointwise("exp", x), b.pointwise("exp", y))

    args = (torch.randn(3), torch.randn(3))
    verdict = rewrite.prove(lambda x, y: (x + y).exp(), lambda x, y: x.exp() * y.exp(), args, rules=[exp_of_sum])
    assert verdict.status == "equal"
    assert not any("axiom" in line for line in verdict.assumptions)
    rewrite.check(verdict.proof)
