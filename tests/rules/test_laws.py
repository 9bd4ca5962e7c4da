import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hypergraph import ops
from hypergraph.build import materialise
from hypergraph.evaluate import Evaluator
from hypergraph.wire import walk
from rewrite.egraph.budget import Budget
from rewrite.egraph.saturation import Search, refusal_of
from rewrite.optimising.cost import CostModel
from rewrite.optimising.targets import resolve
from rules.declare import Context
from rules.laws import RULES
from rules.signs import SignAnalysis


def uses(rule, example):
    """What the rule makes of its example, with matches found by egglog."""
    model = CostModel(resolve("cpu"))
    search = Search([rule], Context(SignAnalysis(), model.value, model.is_fixed, freeze=True), lambda _: 1.0)
    search.add([materialise(example)])
    search._detour = lambda *_: 1
    search.run(Budget(nodes=200, detours=1))
    assert not search.faults
    return search.log


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_each_rule_holds_on_random_shapes_and_the_checker_agrees(rule):
    fired = []

    @settings(max_examples=6, deadline=None, derandomize=True)
    @given(st.tuples(*[st.integers(2, 6)] * 4), st.integers(0, 1000))
    def holds(sizes, seed):
        rng = np.random.default_rng(seed)
        for use in uses(rule, rule.example(*sizes)):
            leaves = [w for w in walk([use.left, use.right]) if isinstance(w.op, ops.Input | ops.Weight)]
            run = Evaluator({w: rng.normal(size=w.shape) for w in leaves})
            np.testing.assert_allclose(run.read(use.right.array), run.read(use.left.array), rtol=1e-9, atol=1e-9)
            assert refusal_of([use], [(use.left, use.right)]) is None
            fired.append(use)

    holds()
    assert fired


def test_the_four_laws_are_families():
    assert {"associativity", "bifunctoriality", "symmetry", "Yoneda sliding"} <= {rule.family for rule in RULES}
