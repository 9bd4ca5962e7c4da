"""Estimates of rounding and quantisation errors, against what torch really computes."""

import copy
import itertools
import json
import math

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn

import hypergraph
import rewrite
from rewrite import RewriteError
from rewrite.cli import main
from rewrite.optimising.trial import Trial, Unsafe
from rewrite.rounding.quantising import allocated
from rewrite.testing import assert_equivalent


def relative(result, truth):
    return float((result.double() - truth).norm() / truth.norm())


def network():
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True) for _ in range(2)]
    return nn.Sequential(nn.Linear(8, 32), *layers, nn.Linear(32, 16)).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def analysed():
    model, x = network(), torch.randn(4, 16, 8)
    return model, x, rewrite.precision(model, (x,))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_error_and_the_tolerance_fit_fresh_inputs(dtype):
    model = network().to(dtype)
    found, x = rewrite.precision(model, (torch.randn(4, 16, 8).to(dtype),)), torch.randn(4, 16, 8).to(dtype)
    result, truth = model(x), copy.deepcopy(model).double()(x.double())
    assert found.first_order == pytest.approx(relative(result, truth), rel=0.3)
    assert found.simulated == pytest.approx(relative(result, truth), rel=0.3)
    torch.testing.assert_close(result.double(), truth, **found.tolerance)
    assert not torch.allclose(truth * (1 + 30 * found.error), truth, **found.tolerance)
    assert sum(source.share for source in found.sources) == pytest.approx(1) and not found.overflows


def test_autocast_is_an_option_or_a_context():
    model, x = nn.Linear(32, 32).requires_grad_(False), torch.randn(32, 32)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        result, inside = model(x), rewrite.precision(model, (x.clone(),))
    assert inside.error == rewrite.precision(model, (x,), autocast=torch.bfloat16).error
    assert inside.error == pytest.approx(relative(result, model(x).double()), rel=0.1)


def test_a_source_is_weighed_by_what_follows_it():
    def damped(x):
        small = x.sin()
        return small.double() / 1024 + x.cos().double()

    first, second = rewrite.precision(damped, (torch.randn(256).half(),)).sources[:2]
    assert (first.origin.label, second.origin.label) == ("cos", "sin") and second.share < 1e-5
    assert f"test_precision.py:{damped.__code__.co_firstlineno + 2}" in str(first)


def test_exact_operations_have_no_error_and_float64_has_some():
    assert rewrite.precision(lambda x: (x * 4).relu().flip(0), (torch.randn(8),)).sources == ()
    assert 1e-17 < rewrite.precision(torch.exp, (torch.randn(64).double(),)).error < 2e-16


def test_the_simulation_sees_a_sum_that_stalls():
    def total(x):
        result = x[0]
        for row in x[1:]:
            result = result + row
        return result

    x = torch.ones(48, 4).bfloat16()
    x[0] = 256
    assert rewrite.precision(total, (x,)).error == pytest.approx(47 / 303) == relative(total(x), x.double().sum(0))


@pytest.mark.parametrize(
    ("function", "x", "found"),
    [
        (lambda x: x * x.square().mean().rsqrt(), torch.full((4,), 300.0).half(), [("square", "overflow")]),
        (lambda x: F.normalize(x, dim=0), torch.zeros(4).half(), [("clamp_min", "underflow")]),
        (lambda x: x.exp() / x.exp().sum(), torch.tensor([1000.0, 0.0]), [("exp", "overflow")]),
        (lambda x: x.softmax(0).log(), torch.tensor([200.0, 0.0]), [("softmax", "underflow")]),
        (lambda x: x.softmax(0), torch.tensor([20.0, 19.0, 0.0]).half(), []),
        (lambda x: (x + torch.tensor([0, 0, -65504]).half()).softmax(0), -torch.tensor([31.0, 32, 33]).half(), []),
        (lambda x: x / (x / 4), torch.tensor([2.0**-16]).half(), []),
    ],
    ids=["squares", "epsilon", "exp", "log", "harmless", "mask", "division"],
)
def test_overflows_are_those_that_matter(function, x, found):
    assert [(x.origin.label, x.kind) for x in rewrite.precision(function, (x,)).overflows] == found


def test_a_term_takes_its_weights_from_state():
    term, x = hypergraph.linear(8, 4, name="up"), torch.randn(3, 8)
    assert rewrite.precision(term, (x,), state={"up.weight": torch.randn(4, 8)}).sizes == {"up.weight": 32}
    with pytest.raises(RewriteError, match=r"up\.weight has no value"):
        rewrite.precision(term, (x,))


@pytest.mark.parametrize(("bits", "group"), [(6, None), (5, 12), (12, None), ("float8_e4m3fn", None)])
def test_quantisation_is_predicted(analysed, bits, group):
    model, x, found = analysed
    rounded = copy.deepcopy(model)
    rounded.load_state_dict(found.rounded(bits, group=group), strict=False)
    assert found.quantised(bits, group=group) == pytest.approx(relative(rounded(x), model(x).double()), rel=0.3)


def test_rounding_has_one_symmetric_scale_for_each_row_or_group():
    model = nn.Linear(3, 2, bias=False)
    model.weight.data = torch.tensor([[3.0, -1.4, 0.3], [0.0, 0.0, 0.0]])
    found = rewrite.precision(model, (torch.randn(2, 3),))
    assert found.rounded(3)["weight"].tolist() == [[3, -1, 0], [0, 0, 0]]
    assert found.rounded(3, group=2)["weight"][0].tolist() == pytest.approx([3, -1, 0.3])


def test_an_allocation_keeps_its_budget_and_beats_equal_widths(analysed):
    _, _, found = analysed
    best = found.allocate(5)
    assert sum(best[name] * size for name, size in found.sizes.items()) <= 5 * sum(found.sizes.values())
    assert found.quantised(best) < 0.9 * found.quantised(5)
    assert set(found.allocate(5, widths=(4, 8)).values()) == {4, 8}


def test_a_run_decides_where_predictions_are_unsure():
    class Sharp(nn.Module):
        """Flat at its own first weight, so no slope shows what rounding that does."""

        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8, 8))
            self.register_buffer("centre", self.first.detach().clone())

        def forward(self, x):
            return x @ self.second + 30 * (self.first - self.centre) ** 2

    torch.manual_seed(0)
    found = rewrite.precision(Sharp(), (torch.randn(8, 8),))
    assert found.weight_errors(2)["first"] == 0
    assert found.allocate(3) == {"first": 3, "second": 3}


def test_a_large_model_takes_its_slopes_in_float32(analysed, monkeypatch):
    model, x, found = analysed
    monkeypatch.setattr("rewrite.rounding.estimating._SMALL", 0)
    stages = []
    quick = rewrite.precision(model, (x,), progress=stages.append)
    assert quick.error == pytest.approx(found.error) and "pass 6 of 6" in "".join(stages)
    assert quick.first_order == pytest.approx(found.first_order, rel=0.2)


def test_the_allocation_is_the_best_of_all():
    sizes, widths = {"a": 7, "b": 3, "c": 2, "d": 11}, (2, 3, 5, 8)
    errors = {name: {w: scale / 4**w for w in widths} for name, scale in zip(sizes, (1, 90, 0.1, 8), strict=True)}
    for budget in (46, 70, 101, 500):
        every = [dict(zip(sizes, each, strict=True)) for each in itertools.product(widths, repeat=4)]
        fitting = [x for x in every if sum(sizes[name] * w for name, w in x.items()) <= budget]
        assert allocated(sizes, errors, budget) == min(fitting, key=lambda x: sum(errors[n][w] for n, w in x.items()))


def test_bad_requests_name_their_cause(analysed):
    model, x, found = analysed
    requests = {
        "Did you mean '0.weight'": lambda: found.quantised({"0.wieght": 4}),
        "from 2 to 16 bits": lambda: found.quantised(1),
        "narrowest width, 2": lambda: found.allocate(1.5),
        "group=": lambda: found.quantised(4, group=0),
        "autocast=": lambda: rewrite.precision(model, (x,), autocast="int8"),
        "meta device": lambda: rewrite.precision(torch.exp, (x.to("meta"),)),
        "no floats": lambda: rewrite.precision(torch.argmax, (x,)),
    }
    for cause, request in requests.items():
        with pytest.raises(RewriteError, match=cause):
            request()


def two_pass(x):
    return x.var(-1, correction=0)


def one_pass(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def test_a_verdict_says_which_side_is_accurate():
    x = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))
    with pytest.warns(RuntimeWarning, match="left side is off by .* right is the accurate one.* mean"):
        verdict = assert_equivalent(one_pass, two_pass, (x + 1000,))
    assert verdict.warnings[0] in str(verdict) and "the accurate one" in rewrite.report(verdict)
    for ordinary in (x, x.bfloat16()):
        assert rewrite.prove(one_pass, two_pass, (ordinary,)).warnings == ()


def test_a_form_has_its_error_beside_the_originals():
    a, b, v = torch.randn(64, 64), torch.randn(64, 64), torch.randn(64, 1)
    form = rewrite.optimize(lambda a, b, v: a @ b @ v, (a, b, v), cache=False)
    truth = a.double() @ b.double() @ v.double()
    assert form.error == pytest.approx(relative(form.module(a, b, v), truth))
    assert form.original_error == pytest.approx(relative(a @ b @ v, truth))
    assert f"{form.error:.1e}" in str(form)
    assert rewrite.optimize(torch.exp, (a.to("meta"),)).error is None


def test_the_trial_refuses_a_form_that_is_much_less_accurate():
    from hypergraph.deadline import Deadline
    from rewrite.lowering import lower
    from rewrite.optimising.cost import CostModel
    from rewrite.optimising.targets import resolve

    x = torch.randn(16, 32) + 40
    good, bad = (rewrite.capture(f, (x,)) for f in (two_pass, one_pass))

    def run(original, form):
        trial = Trial(original, CostModel(resolve("cpu"), {}), [x], {}, Deadline())
        return trial.run(form, "torch", lambda _: lower(form).source)

    assert "agrees" in run(bad, good)
    with pytest.raises(Unsafe, match="error against float64"):
        run(good, bad)


def test_the_report_shades_the_model_and_plots_the_allocations(analysed):
    _, _, found = analysed
    page = rewrite.report(found, title="<b>")
    layers = sum(x.share for x in found.sources if x.origin.module[0] in "12")
    assert f">{layers:.0%}</text>" in page and 'class="heat"' in page
    assert page.count("the best widths at a mean of") == 5 and "of &lt;b&gt;" in page


def test_the_command(tmp_path):
    (tmp_path / "m.py").write_text("from torch import nn\nmodel = nn.Linear(8, 8)\n")
    line = ["precision", f"{tmp_path}/m.py:model", "--input", "f32[4,8]", "--autocast", "float16", "--json"]
    result = CliRunner().invoke(main, [*line, "--bits", "8", "--mean-bits", "4.5", "--report", f"{tmp_path}/r.html"])
    facts = json.loads(result.stdout)
    assert 1e-4 < facts["error"] < facts["quantised"]["error"] < facts["allocation"]["error"] < math.inf
    assert facts["allocation"]["bits"] == {"weight": 4} and (tmp_path / "r.html").exists()


def test_a_lucky_run_does_not_hide_an_error_that_lies_in_one_row():
    def spread(x, gain):
        return x + (x.sum(-1, keepdim=True) * 1.1 - x.sum(-1, keepdim=True)) * gain

    gain = torch.zeros(200, 1, dtype=torch.bfloat16).index_fill(0, torch.tensor([7]), 100)
    found = []
    for seed in range(8):
        torch.manual_seed(seed)
        found.append(rewrite.precision(spread, (torch.randn(200, 16).bfloat16(), gain)))
    assert any(each.simulated < each.first_order for each in found)
    assert all(each.error == max(each.simulated, each.first_order) for each in found)
