"""Two layouts of one checkpoint."""

import copy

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


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(4, 4), nn.Linear(4, 1, bias=False), nn.Linear(1, 4, bias=False)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        return self.base(x) + self.scale * self.up(self.down(x))

    def merge(self, twice=False):
        update = self.scale * self.up.weight.data @ self.down.weight.data
        self.base.weight.data = self.base.weight.data + update
        if twice:
            self.base.weight.data[1:] += update[1:]
        assert self.base.weight.isfinite().all()
        return self.base


@pytest.mark.parametrize("source", ["a copy", "a new module", "the model itself"])
def test_a_merge_that_loads_a_module_is_checked_as_it_is_written(source):
    left = Adapted()
    before = copy.deepcopy(left.state_dict())

    def convert(state, twice=False):
        module = {"a copy": lambda: copy.deepcopy(left), "a new module": Adapted}.get(source, lambda: left)()
        module.load_state_dict(state)
        return copy.deepcopy(module.merge(twice)).state_dict()

    verdict = rewrite.prove(left, nn.Linear(4, 4), ARGS, weights=convert)
    assert verdict and any("tests the values" in line for line in verdict.assumptions)
    assert rewrite.prove(left, nn.Linear(4, 4), ARGS, weights=lambda state: convert(state, True)).status == "different"
    torch.testing.assert_close(left.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("escape", [lambda x: x * x.max().item(), lambda x: torch.from_numpy(x.numpy())])
def test_a_conversion_that_leaves_torch_is_refused(escape):
    with pytest.raises(rewrite.RewriteError, match="out of"):
        rewrite.prove(Separate(), Fused(), ARGS, weights=lambda state: {k: escape(x) for k, x in fuse(state).items()})


def test_a_square_weight_that_is_stored_transposed_is_inferred():
    class Transposed(nn.Linear):
        def forward(self, x):
            return x @ self.weight + self.bias

    left, right = nn.Linear(4, 4), Transposed(4, 4)
    right.load_state_dict({"weight": left.weight.T, "bias": left.bias})
    verdict = rewrite.prove(left, right, ARGS)
    assert verdict and verdict.weights == {"weight": "weight[j,i]"}


def test_models_that_agree_as_they_stand_are_told_so():
    left = Adapted()
    assert "present weights" in str(rewrite.prove(left, copy.deepcopy(left).merge(), ARGS))
    assert "present weights" not in str(rewrite.prove(left, nn.Linear(4, 4), ARGS))


def test_a_cache_on_one_side():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(5, 3, 4), persistent=False)

        def forward(self, x):
            self.seen[:2] = x
            return self.seen.sum(0)

    sides = (lambda x: x.sum(0)), Cached(), ARGS
    assert "writes=False" in rewrite.prove(*sides).advice[0]
    verdict = rewrite.prove(*sides, writes=False)
    assert "seen is outside the state_dict, and starts at its present value" in rewrite.check(verdict.proof, *sides)
    assert not sides[1].seen.any()
