"""Every labelled pair gets its verdict, with evidence that holds up."""

import pytest
from evidence import separates
from spellings import EVERY

import rewrite


@pytest.mark.parametrize("case", EVERY, ids=lambda case: case.name)
def test_a_pair_is_decided_rightly(case):
    left, right, args = case.build()
    verdict = rewrite.prove(left, right, args)
    assert verdict.status == ("equal" if case.equal else "different"), str(verdict)
    assert str(verdict).startswith(verdict.status)
    if case.equal:
        rewrite.check(verdict.proof)
    elif case.tier == "stochastic":
        assert verdict.counterexample.statistic
    else:
        assert separates(left, right, verdict.counterexample)
