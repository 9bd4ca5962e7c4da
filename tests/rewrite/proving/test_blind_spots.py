"""Pairs that differ in ways that a list of real arrays does not show. None may be called equal in silence."""

import dataclasses
import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import rewrite
from hypergraph.errors import RewriteError

X = torch.randn(4, 4)


def store(key):
    def run(x, cache):
        cache[key] = x * 2
        return x

    return run


def zero_diagonal(x):
    y = x * 1
    torch.einsum("ii->i", y).zero_()
    return y


def infinite_to(value):
    return lambda x: (1 / x).masked_fill(1 / x == math.inf, value)


def finite_or(value):
    return lambda x: torch.where((x / x.T).isfinite(), x / x.T, value)


def blanked(x):
    return torch.where(x > 1, math.nan, x)


UNEQUAL = {
    "keys swapped": (lambda x: {"p": x, "q": -x}, lambda x: {"q": x, "p": -x}),
    "a key moved": (lambda x: {"p": x, "q": -x}, lambda x: {"q": x, "r": -x}),
    "plain results": (lambda x: (x, 1), lambda x: (x, 2)),
    "the place of None": (lambda x: (x, None), lambda x: (None, x)),
    "a write through einsum": (zero_diagonal, lambda x: x * 1),
    "a test for infinity": (infinite_to(0), infinite_to(7)),
    "isfinite": (finite_or(0), finite_or(7)),
    "nan_to_num": (lambda x: (1 / x).nan_to_num(posinf=1), lambda x: (1 / x).nan_to_num(posinf=2)),
    "NaN compared": (lambda x: blanked(x) > 0, lambda x: x > 0),
    "NaN in fmax": (lambda x: torch.fmax(blanked(x), -x), lambda x: torch.fmax(x, -x)),
    "bits of a rounded float": (
        lambda x: x.half().float().view(torch.int32),
        lambda x: x.view(torch.int32),
    ),
    "an integer power": (
        lambda x: torch.full((4, 4), 2) ** x.long() > 0,
        lambda x: torch.ones(4, 4, dtype=torch.bool),
    ),
}


@pytest.mark.parametrize("name", UNEQUAL)
def test_not_equal(name):
    assert rewrite.prove(*UNEQUAL[name], (X,), timeout=2).status != "equal"


def test_stores_are_compared_by_key():
    assert rewrite.prove(store("k"), store("k"), (X, {})).status == "equal"
    verdict = rewrite.prove(store("k"), store("v"), (X, {}))
    assert verdict.status == "unknown" and "argument 1['k']" in verdict.reason


def test_keys_may_come_in_any_order(tmp_path):
    left, right = (lambda x: {"p": x + x, "q": x.sum()}), (lambda x: {"q": x.sum(), "p": 2 * x})
    proof = rewrite.prove(left, right, (X,)).proof
    rewrite.check(proof, left, right, (X,))
    with pytest.raises(rewrite.ProofError, match="another right side"):
        rewrite.check(proof, left, lambda x: {"q": 2 * x, "p": x.sum()}, (X,))
    verdict = rewrite.prove(*UNEQUAL["keys swapped"], (X,))
    assert verdict.counterexample.replayed
    verdict.save(tmp_path / "found.py")
    calls = "lambda x: {'p': x, 'q': -x}, lambda x: {'q': x, 'p': -x}"
    code = f"import found; assert found.reproduce({calls})"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_proof_is_bound_to_plain_results():
    one, two = UNEQUAL["plain results"]
    proof = rewrite.prove(one, one, (X,)).proof
    with pytest.raises(rewrite.ProofError, match="another right side"):
        rewrite.check(proof, one, two, (X,))
    with pytest.raises(rewrite.ProofError, match="holds 1 on the left"):
        rewrite.check(dataclasses.replace(proof, right=rewrite.capture(two, (X,))), one, two, (X,))


def overwrite(x):
    x.reshape(-1).zero_()
    return x


def fill(x):
    y = torch.empty(4, 4)
    y[:] = x
    return y


@pytest.mark.parametrize(
    ("left", "args", "note"),
    [
        (lambda x: x.int() * 3, (X,), "do not overflow"),
        (fill, (X,), "torch.empty"),
        (lambda x, p: x * p, (X, 0.5), "fixed at their values"),
        (overwrite, (X,), "shares no memory"),
        (overwrite, (X.T,), "strides of the example"),
    ],
)
def test_conventions_are_listed(left, args, note):
    assert note in " ".join(rewrite.prove(left, left, args).assumptions)


def test_other_containers_are_listed():
    assert "nested differently" in " ".join(rewrite.prove(lambda x: (x, None), lambda x: x, (X,)).assumptions)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x if x.shape[0] % 8 else -x,
        lambda x: x if x.shape[0] - 17 else -x,
        lambda x: x if x.shape[0] != 17 else -x,
        lambda x: x if x.shape[0] * x.shape[0] != 289 else -x,
    ],
)
def test_a_branch_on_a_free_size_is_refused(model):
    with pytest.raises(RewriteError, match="dynamic_shapes"):
        rewrite.capture(model, (X,), dynamic_shapes=({0: Dim("n")},))


@pytest.mark.parametrize(
    "model",
    [lambda x: x if x.shape[0] - 1 else -x, lambda x: x * int(x.shape[0] > 1), lambda x: x * x[:2].shape[0]],
)
def test_a_size_of_one_is_left_out_where_it_differs(model):
    (n,) = rewrite.capture(model, (X,), dynamic_shapes=({0: Dim("n")},)).sizes
    assert n.least == 2


def test_state_that_export_would_lose_is_kept_or_refused():
    class Decays(nn.Linear):
        def forward(self, x):
            self.weight.data = self.weight.data / 2
            return super().forward(x)

    def seeded(x):
        torch.manual_seed(0)
        return x + torch.rand(4)

    assert [target.op.label for target, _ in rewrite.capture(Decays(4, 4), (X,)).updates] == ["weight"]
    with pytest.raises(RewriteError, match="random seed"):
        rewrite.capture(seeded, (X,))
