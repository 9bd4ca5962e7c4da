"""What real ports need: constants that agree to their rounding, sorts and their inverses, padding, magnitudes."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

import rewrite

X = torch.linspace(-2, 3, 12).sin().view(4, 3)
KEYS = torch.tensor([0.3, -1.0, 2.0, 0.1])
STEPS = torch.arange(4)
RATES = 1 / 100 ** (torch.arange(3) / 3)
COSINES = torch.outer(torch.arange(16), RATES).repeat(1, 2).cos()
BENT = COSINES * (1 + 1e-4)
GAIN = 0.1 * math.log(32) + 1
LOWEST = torch.finfo(torch.float32).min


def live(x, positions=None, rates=RATES):
    return x * ((torch.arange(4) if positions is None else positions)[:, None] * rates).cos().to(x.dtype)


def unsorted(x, keys, descending=False):
    order = keys.argsort()
    return x[order].tanh()[order.argsort(descending=descending)]


def scattered_back(x, keys):
    order = keys.argsort()
    return torch.zeros_like(x).index_copy(0, order, x[order].tanh())


def sorted_choices(x):
    return x.topk(2).indices.flatten().sort().values


def groups_by_counting(x, shift=0):
    ends = torch.histc(sorted_choices(x).float(), 3, 0, 2).cumsum(0, dtype=torch.int32)
    return (torch.arange(8)[:, None] + shift >= ends).sum(1)


def attend(x, hidden, fill):
    for _ in range(2):
        x = x + (x @ x.flip(1).T).masked_fill(hidden, fill).softmax(-1) @ x
    return x


def future(n):
    return torch.ones(n, n, dtype=torch.bool).triu(1)


def padded(fill, masked=2):
    def batch(x):
        return attend(F.pad(x, (0, 0, 2, 0), value=1.0), future(6) | (torch.arange(6) < masked), fill)[2:]

    return lambda x: attend(x, future(4), fill), batch, X


def rescaled(x):
    top = x.abs().amax(-1, keepdim=True).clamp(min=1)
    return x / top * ((x / top).square().mean(-1, keepdim=True) + 1e-5 / top**2).rsqrt()


def unmasked_loss(z, labels):
    return (z.logsumexp(-1) - z.gather(1, labels.clamp(min=0)[:, None])[:, 0]) * (labels != -100)


AS_ONE = {
    "a table and its formula": (live, lambda x: x * COSINES[:4, :3], X),
    "the other half of a table": (lambda x: x * COSINES[:4, 3:], live, X),
    "a table that is looked up": (lambda x, p: x * F.embedding(p, COSINES)[:, :3], live, X, STEPS),
    "rates in float64": (live, lambda x: live(x, rates=1 / 100 ** (torch.arange(3).double() / 3)), X),
    "a power as an exponential": (lambda x: 100**x, lambda x: (x * math.log(100)).exp(), X),
    "a gain multiplied out": (lambda x: (x * GAIN) @ (x * GAIN).T / 4, lambda x: x @ x.T * (GAIN * GAIN / 4), X),
    "a literal cut short": (F.gelu, lambda x: x / 2 * (1 + (x * 0.70710678).erf()), X),
}
EQUAL = {
    "a sort and its inverse": (lambda x, keys: x.tanh(), unsorted, X, KEYS),
    "a scatter along a sort": (lambda x, keys: x.tanh(), scattered_back, X, KEYS),
    "a counting sort": (sorted_choices, groups_by_counting, X),
    "left padding": padded(LOWEST),
    "a rescaled norm": (lambda x: F.rms_norm(x, (3,), eps=1e-5), rescaled, X),
    "the logarithm of a square": (lambda x: (x**2).log(), lambda x: 2 * x.abs().log(), X),
    "log1p": (torch.log1p, lambda x: (1 + x).log(), X),
    "the root of a square": (lambda x: (x * x) ** 0.75, lambda x: x.abs() ** 1.5, X),
    "a clamped label": (
        lambda z, labels: F.cross_entropy(z, labels, reduction="none"),
        unmasked_loss,
        X,
        torch.tensor([1, -100, 0, 2]),
    ),
}
DIFFERENT = {
    "a table that is off": (live, lambda x: x * BENT[:4, :3], X),
    "a table that is shifted": (live, lambda x: x * COSINES[1:5, :3], X),
    "a literal with too few digits": (F.gelu, lambda x: x / 2 * (1 + (x * 0.7071).erf()), X),
    "the wrong inverse": (lambda x, keys: x.tanh(), lambda x, keys: unsorted(x, keys, descending=True), X, KEYS),
    "groups that end early": (sorted_choices, lambda x: groups_by_counting(x, 1), X),
    "padding that shows": padded(-1e9, masked=1),
}


def decided(case):
    left, right, *args = case
    return rewrite.prove(left, right, tuple(args))


@pytest.mark.parametrize("name", AS_ONE)
def test_constants_that_agree_to_their_rounding_are_listed(name, tmp_path):
    verdict = decided(AS_ONE[name])
    assert verdict and any("agree to their rounding" in line for line in verdict.assumptions), str(verdict)
    verdict.save(tmp_path / "proof.json")
    assert rewrite.check(tmp_path / "proof.json") == verdict.assumptions


@pytest.mark.parametrize("name", EQUAL)
def test_equal(name):
    verdict = decided(EQUAL[name])
    assert verdict, str(verdict)
    rewrite.check(verdict.proof)


@pytest.mark.parametrize("name", DIFFERENT)
def test_different(name):
    assert decided(DIFFERENT[name]).counterexample.replayed


def test_the_checker_compares_the_constants_itself():
    proof = decided(AS_ONE["a table and its formula"]).proof
    ((wire, x), *rest) = proof.constants
    with pytest.raises(rewrite.ProofError, match="more than their rounding"):
        rewrite.check(dataclasses.replace(proof, constants=((wire, x.narrow(0, 3, 4, -1)), *rest)))


def test_a_fill_in_a_table_does_not_excuse_a_difference_in_its_other_entries():
    table = X.masked_fill(STEPS[:, None] < STEPS[:3], -1e9)
    shifted = table + (STEPS[:, None] == 3) * STEPS[:3]
    sides = (lambda x, at: (x + table[at]).softmax(-1)), (lambda x, at: (x + shifted[at]).softmax(-1))
    assert rewrite.prove(*sides, (X, STEPS % 3)).status == "different"


def test_a_finite_fill_under_padding_is_an_assumption():
    verdict = decided(padded(-1e9))
    assert verdict and any("-1e+09 is read as −∞" in line for line in verdict.assumptions)


def test_a_row_that_the_example_masks_fully_is_not_assumed_away():
    def written_out(x, hidden):
        scores = x.masked_fill(hidden, LOWEST)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)

    sides = written_out, lambda x, hidden: x.masked_fill(hidden, LOWEST).softmax(-1)
    verdict = rewrite.prove(*sides, (X, X.amin(-1, keepdim=True) - STEPS[:, None] < X))
    assert verdict and "no row is fully masked" not in verdict.assumptions


def test_unknown_shows_the_lines_and_what_to_try():
    def shifted(x):
        return torch.lgamma(x.exp() + 1) - x

    verdict = rewrite.prove(lambda x: torch.lgamma(x.exp()), shifted, (X,), timeout=0.5)
    assert verdict.status == "unknown" and "return torch.lgamma(x.exp() + 1) - x" in str(verdict)
    assert "lgamma" in verdict.advice[0] and "rules=" in verdict.advice[0]
