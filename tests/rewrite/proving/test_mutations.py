"""No verdict on a random program contradicts torch. `python tests/support/mutations.py` runs many more."""

import collections

import mutations


def test_no_verdict_is_wrong():
    tally = collections.Counter(mutations.judge(seed) for seed in range(100))
    assert tally["equal"] >= 30
    assert tally["different"] >= 20


def test_the_oracle_can_object():
    args = mutations.torch.randn(3, 4, 4, dtype=mutations.torch.float64)
    assert mutations.contradicts(("mm", "x", "y"), ("mm", "y", "x"), args)
    assert not mutations.contradicts(("mul", "x", "y"), ("mul", "y", "x"), args)
