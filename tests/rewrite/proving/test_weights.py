"""Two layouts of one checkpoint."""

import pytest
import torch
from evidence import separates
from torch import nn

import rewrite

ARGS = (torch.randn(2, 3, 4),)


class Separate(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return (self.q(x) @ self.k(x).mT).softmax(-1) @ self.v(x)


class Fused(nn.Module):
    """Stores its matrix transposed."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 12)), nn.Parameter(torch.randn(12))

    def forward(self, x):
        q, k, v = (x @ self.weight + self.bias).chunk(3, -1)
        return (q @ k.mT).softmax(-1) @ v


def fuse(state, order="qkv"):
    weight, bias = (torch.cat([state[f"{name}.{part}"] for name in order]) for part in ("weight", "bias"))
    return {"weight": weight.T, "bias": bias}


def one_checkpoint():
    left, right = Separate(), Fused()
    right.load_state_dict(fuse(left.state_dict()))
    return left, right


def test_a_conversion_is_part_of_the_proof(tmp_path):
    left, right = Separate(), Fused()
    verdict = rewrite.prove(left, right, ARGS, weights=fuse)
    assert verdict.status == "equal", str(verdict)
    assert set(verdict.weights) == {"weight", "bias"}
    verdict.save(tmp_path / "proof.json")
    rewrite.check(tmp_path / "proof.json", left, right, ARGS)


def test_a_wrong_conversion_is_refuted_with_both_state_dicts():
    left, right = Separate(), Fused()
    example = rewrite.prove(left, right, ARGS, weights=lambda state: fuse(state, "kqv")).counterexample
    torch.testing.assert_close(example.right_state, fuse(example.state, "kqv"))
    assert separates(left, right, example)


def test_a_conversion_may_compute():
    left, right = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)).eval(), nn.Linear(4, 5)

    def fold(state, eps=1e-5):
        gain = state["1.weight"] / (state["1.running_var"] + eps).sqrt()
        bias = (state["0.bias"] - state["1.running_mean"]) * gain + state["1.bias"]
        return {"weight": state["0.weight"] * gain[:, None], "bias": bias}

    args = (torch.randn(3, 4),)
    assert rewrite.prove(left, right, args, weights=fold).status == "equal"
    assert rewrite.prove(left, right, args, weights=lambda state: fold(state, 1e-3)).status == "different"


@pytest.mark.parametrize("turn", [1, -1])
def test_the_map_is_inferred_from_one_checkpoint(turn):
    left, right = one_checkpoint()[::turn]
    verdict = rewrite.prove(left, right, ARGS)
    assert verdict.status == "equal", str(verdict)
    assert verdict.weights.keys() == right.state_dict().keys()
    assert "The right side's weights:" in str(verdict)
    assert any("inferred" in line for line in verdict.assumptions)


def test_renames_are_inferred_with_constant_weights_too():
    left = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4))
    right = nn.Sequential(nn.Sequential(*left[:2]), nn.Sequential(*left[2:]))
    verdict = rewrite.prove(left, right, ARGS)
    assert verdict.status == "equal", str(verdict)
    assert verdict.weights["1.1.bias"].startswith("3.bias")


def test_unmatched_weights_are_free_and_named():
    verdict = rewrite.prove(Separate(), Fused(), ARGS)
    assert verdict.status == "different"
    assert {"left: q.weight", "right: bias"} <= set(verdict.unmatched)
    assert "weights=" in str(verdict)


@pytest.mark.parametrize(
    "convert, message",
    [
        (lambda state: {**fuse(state), "weight": fuse(state)["weight"].T}, r"shape \[12, 4\]"),
        (lambda state: {"wieght": fuse(state)["weight"], "bias": fuse(state)["bias"]}, "Did you mean 'weight'"),
        (lambda state: {"weight": fuse(state)["weight"]}, "does not return 'bias'"),
        (lambda state: {**fuse(state), "scale": state["q.bias"]}, "returns 'scale', which the right side does not"),
        (lambda state: list(state.values()), "must return a state_dict"),
        (lambda state: {"bias": state["missing"]}, "missing"),
        (lambda state: {**fuse(state), "bias": torch.randn(12)}, "no randomness"),
    ],
)
def test_a_bad_conversion_is_explained(convert, message):
    with pytest.raises(rewrite.RewriteError, match=message):
        rewrite.prove(Separate(), Fused(), ARGS, weights=convert)
