"""`equivariant`. Each proof is replayed, and each counterexample is run on the model."""

import pytest
import torch
import torch.nn.functional as F
from cut_models import Attention, Cut, causal
from torch import nn
from torch.export import Dim

import rewrite
from rewrite import RewriteError, equivariant

ORDER = torch.tensor([3, 0, 5, 1, 4, 2])
TOKENS = (torch.randn(2, 6, 8),)


def status(model, args, action, **options):
    verdict = equivariant(model, args, action, **options)
    assert isinstance(verdict, rewrite.Verdict) and verdict == verdict.status
    if verdict:
        rewrite.check(verdict.proof)
    example = verdict.counterexample
    if example and callable(action) and not example.statistic:
        model = model.double()
        model.load_state_dict(example.state)
        (x,), after = example.args, (lambda y: y) if options.get("invariant") else action
        assert not torch.allclose(model(action(x)), after(model(x)))
    return verdict.status


@pytest.mark.parametrize("action", ["permutations", ORDER, lambda x: x[:, ORDER], lambda x: x.flip(1)])
def test_unmasked_attention_is_permutation_equivariant_and_causal_attention_is_not(action):
    assert status(Attention(), TOKENS, action) == "equal"
    assert status(Attention(causal), TOKENS, action) == "different"


@pytest.mark.parametrize("action", ["shifts", lambda x: x.roll(3, -1)])
def test_circular_convolution_is_shift_equivariant_and_zero_padded_convolution_is_not(action):
    args = (torch.randn(1, 2, 8),)
    assert status(nn.Conv1d(2, 3, 3, padding=1, padding_mode="circular"), args, action) == "equal"
    assert status(nn.Conv1d(2, 3, 3, padding=1), args, action) == "different"


def test_shifts_are_not_all_permutations():
    conv = nn.Conv1d(2, 3, 3, padding=1, padding_mode="circular")
    verdict = equivariant(conv, (torch.randn(1, 2, 8),), "permutations", axis=2)
    assert verdict == "different" and "swap" in verdict.reason


def test_every_length():
    assert status(Attention(), TOKENS, "permutations", axis=1, dynamic_shapes=({1: Dim("n")},)) == "equal"
    conv = nn.Conv1d(6, 3, 3, padding=1, padding_mode="circular")
    assert status(conv, TOKENS, "shifts", dynamic_shapes=({2: Dim("n", min=4)},)) == "equal"


def test_an_encoder_layer_with_dropout():
    verdict = equivariant(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), TOKENS, lambda x: x[:, ORDER])
    assert verdict == "equal" and "in distribution" in verdict.reason


def test_invariant_pooling():
    def pooled(pool):
        return Cut(nn.Linear(8, 8), F.relu, pool, nn.Linear(8, 3))

    total, peak, repeat = pooled(lambda x: x.sum(1)), pooled(lambda x: x.amax(1)), [0, 0, 1, 2, 3, 4, 5]
    assert status(total, TOKENS, "permutations", invariant=True) == "equal"
    assert status(total, TOKENS, (lambda x: x[:, ORDER], lambda y: y)) == "equal"
    assert status(peak, TOKENS, repeat, invariant=True) == "equal"
    assert status(total, TOKENS, lambda x: x[:, repeat], invariant=True) == "different"
    assert status(pooled(lambda x: x[:, 0]), TOKENS, "permutations", invariant=True) == "different"


def test_reindexings_that_are_not_invertible():
    def copies(x):
        return x[:, [0, 0, 3, 1, 1, 5]]

    assert status(Cut(nn.Linear(8, 8), F.gelu, nn.LayerNorm(8)), TOKENS, copies) == "equal"
    assert status(Attention(), TOKENS, copies) == "different"
    assert status(nn.Dropout(0.5), TOKENS, copies) == "different"
    assert status(Attention(causal), TOKENS, lambda x: x[:, :4]) == "equal"
    assert status(Attention(), TOKENS, lambda x: x[:, :4]) == "different"


def test_some_inputs_and_other_actions():
    qkv = tuple(torch.randn(1, 2, 5, 4) for _ in range(3))
    attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v)  # noqa: E731
    assert status(attend, qkv, "permutations", axis=(None, 2, 2), invariant=True) == "equal"
    assert status(attend, qkv, "permutations", axis=(None, 2, None), invariant=True) == "different"
    assert status(attend, qkv, lambda x: x[:, :, [2, 0, 4, 1, 3]]) == "equal"
    strided = nn.Conv1d(6, 3, 3, 2, padding=1, padding_mode="circular")
    assert status(strided, TOKENS, (lambda x: x.roll(2, -1), lambda y: y.roll(1, -1))) == "equal"
    assert status(Cut(nn.Linear(8, 8, bias=False), F.relu), TOKENS, lambda x: 2 * x) == "equal"
    assert status(Cut(nn.Linear(8, 8), F.relu), TOKENS, lambda x: 2 * x) == "different"


@pytest.mark.parametrize(
    ("action", "options", "message"),
    [
        ("rotations", {}, "no action called"),
        (None, {}, "the action must be"),
        ([0, 9], {"invariant": True}, "axis of size 6"),
        ("shifts", {"axis": 5}, "no input has an axis 5"),
        ("shifts", {"axis": 1}, "invariant=True"),
        (lambda x: x.roll(1, 2), {}, "invariant=True"),
        (lambda x: x + torch.randn_like(x), {}, "no randomness"),
        (torch.neg, {"axis": 1}, "leave out axis"),
    ],
)
def test_bad_actions(action, options, message):
    with pytest.raises(RewriteError, match=message):
        equivariant(lambda x: x.sum(1), TOKENS, action, **options)
