import pytest
import torch
from click.testing import CliRunner

import rewrite
from hypergraph import build as b
from rewrite.cli import main
from rules.equations import equation


def gamma_ratio(x):
    return torch.lgamma(x.exp() + 1) - torch.lgamma(x.exp()), x * 1


def with_gammas(x, w):
    h = x @ w
    return (torch.lgamma(h.exp() + 1) - torch.lgamma(h.exp())).softmax(-1)


@torch.library.custom_op("user_rules::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()


@swish.register_fake
def _(x):
    return torch.empty_like(x)


def swish_is_silu(x):
    return swish(x), torch.nn.functional.silu(x)


GAMMA = rewrite.Rule(gamma_ratio, torch.randn(3), axiom=True)
ARGS = torch.randn(6, 5) / 2, torch.randn(5, 4) / 2


def test_an_axiom_removes_an_opaque_call_and_is_listed(tmp_path):
    form = rewrite.optimize(with_gammas, ARGS, rules=[GAMMA])
    assert not form.graph.opaque and "lgamma" not in form.source
    assert "rests on the axiom: gamma ratio" in form.notes
    form.proof.save(tmp_path / "proof.json")
    assert "axiom: gamma ratio" in rewrite.check(tmp_path / "proof.json")
    torch.testing.assert_close(form.module(*ARGS), with_gammas(*ARGS), atol=1e-4, rtol=1e-4)


def test_the_cache_keeps_searches_with_and_without_rules_apart():
    for rules in ([], [GAMMA], []):
        form = rewrite.optimize(with_gammas, ARGS, rules=rules)
        assert bool(form.graph.opaque) != bool(rules) and bool(form.proof.axioms) == bool(rules)


def test_an_axiom_that_is_not_used_is_not_listed():
    assert not rewrite.optimize(lambda x, w: (x @ w)[0], ARGS, rules=[GAMMA]).proof.axioms


def test_an_axiom_lets_the_search_into_a_custom_call():
    def model(x, w):
        return swish(x @ w)[-1]

    args = torch.randn(300, 64), torch.randn(64, 64)
    form = rewrite.optimize(model, args, rules=[rewrite.Rule(swish_is_silu, torch.randn(3), axiom=True)])
    assert not form.graph.opaque and form.cost.flops < form.original_cost.flops / 50
    assert "axiom: swish is silu" in rewrite.check(form.proof)
    torch.testing.assert_close(form.module(*args), model(*args), atol=1e-4, rtol=1e-4)


def test_a_proved_rule_is_a_step_and_no_axiom():
    def half_angle(x):
        return 2 * torch.sigmoid(2 * x) - 1, x.tanh()

    args = torch.randn(512, 512), torch.randn(512, 1)
    rules = [rewrite.Rule(half_angle, ARGS[0])]
    forms = rewrite.forms(lambda x, g: (2 * torch.sigmoid(2 * x) - 1) * g, args, rules=rules, backend="torch")
    assert "tanh" in forms[0].source and "half angle" in str(forms[0].proof) and not forms[0].proof.axioms


@pytest.mark.parametrize("job", [rewrite.optimize, rewrite.forms])
def test_a_false_rule_is_refused(job):
    @equation
    def wishful(x):
        return b.pointwise("tanh", x), x

    with pytest.raises(rewrite.RewriteError, match="'wishful' is false"):
        job(with_gammas, ARGS, rules=[wishful])


def test_a_proof_may_need_one_rule_backwards_and_another_forwards():
    def first(x):
        return torch.digamma(x.exp() + 1), torch.digamma(x.exp()) + (-x).exp()

    def second(x):
        return torch.digamma(x.exp() + 1), torch.polygamma(0, x.exp() + 1)

    rules = [rewrite.Rule(f, torch.randn(3), axiom=True) for f in (first, second)]
    sides = (lambda x: (torch.digamma(x.exp()) + (-x).exp()).relu()), (lambda x: torch.polygamma(0, x.exp() + 1).relu())
    verdict = rewrite.prove(*sides, ARGS[:1], rules=rules)
    assert {"axiom: first", "axiom: second"} <= set(verdict.assumptions) & set(rewrite.check(verdict.proof))


def test_rules_come_from_a_file_on_the_command_line(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "import torch, rewrite\n"
        "def model(x): return torch.lgamma(x.exp() + 1) - torch.lgamma(x.exp())\n"
        "def ratio(x): return model(x), x * 1\n"
        "RULES = [rewrite.Rule(ratio, torch.randn(3), axiom=True)]\n"
    )
    done = CliRunner().invoke(main, ["optimize", f"{file}:model", "--input", "f32[8,8]", "--rules", str(file)])
    assert done.exit_code == 0 and "axiom: ratio" in done.output
    file.with_name("none.py").write_text("x = 1\n")
    done = CliRunner().invoke(main, ["optimize", f"{file}:model", "--rules", str(file.with_name("none.py"))])
    assert done.exit_code != 0 and "has no rule" in done.output
