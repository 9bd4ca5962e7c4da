import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from egglog import bindings

import rewrite
from hypergraph import build as b
from hypergraph.deadline import Deadline
from rewrite.egraph.budget import Budget
from rewrite.egraph.engine import Engine
from rewrite.egraph.saturation import Search
from rewrite.optimising import exploring
from rewrite.optimising.cost import CostModel
from rewrite.optimising.tactics import TACTICS
from rewrite.optimising.targets import resolve
from rules.declare import Context, Pattern, rule
from rules.laws import RULES
from rules.signs import SignAnalysis


def test_egglog_reports_no_match_that_does_not_exist():
    """Release 13.2.0 finds these two terms equal."""
    left = "(Add (V 0) (Mul (Add (V 3) (Add (V 1) (V 1))) (V 0)))"
    right = "(Add (Add (V 1) (V 3)) (Add (Mul (V 2) (V 0)) (V 3)))"
    graph = bindings.EGraph()
    graph.run_program(*graph.parse_program(f"(datatype E (V i64) (Add E E) (Mul E E)) {left} {right}"))
    with pytest.raises(bindings.EggSmolError):
        graph.run_program(*graph.parse_program(f"(check (= {left} {right}))"))


def test_equal_operands_make_equal_edges():
    engine, (x, y, z) = Engine([], Context(SignAnalysis(), int, bool)), (b.argument(k, (3,)) for k in range(3))
    roots = [b.pointwise("exp", b.neg(v)).wire for v in (x, y, z)]
    for root in roots:
        engine.add(root)
    engine.union(x.wire, y.wire)
    first, second, third = map(engine.classes().get, roots)
    assert first == second != third


@pytest.mark.parametrize(
    ("budget", "reason"),
    [
        (Budget(), "saturated"),
        (Budget(nodes=8), "node limit (8) reached"),
        (Budget(work=2), "work limit (2) reached"),
        (Budget(Deadline(0)), "time limit reached"),
    ],
)
def test_the_search_says_why_it_stopped(budget, reason):
    x = b.argument(0, (40, 30))
    for k, shape in enumerate([(30, 20), (20, 10), (10, 2)], 1):
        x = b.matmul(x, b.argument(k, shape))
    model = CostModel(resolve("cpu"))
    search = Search(RULES, Context(SignAnalysis(), model.value, model.is_fixed), model.seconds)
    search.add([x.wire])
    search.run(budget)
    assert search.stop == reason


def test_sliding_is_blocked_at_a_random_edge_and_a_seed_gives_the_same_result():
    def model(x, w):
        return F.dropout(x @ w, 0.5).tanh()[-1]

    args = torch.randn(400, 300), torch.randn(300, 200)
    form = rewrite.optimize(model, args)
    assert any("blocked at the random edge dropout" in note and "test_saturation.py" in note for note in form.notes)
    assert form.cost.flops < form.original_cost.flops / 50
    results = []
    for run in (model, form.module):
        torch.manual_seed(3)
        results.append(run(*args))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_a_wrong_rule_costs_only_its_own_rewrites():
    @rule("algebra", Pattern("tanh"), lambda *_: None, terminates=True)
    def drop(m):
        """`tanh(x) = x`."""
        yield m.root.operands[0]

    def model(x, *chain):
        for w in chain:
            x = (x @ w).tanh()
        return (x @ x.T).sigmoid().sum(-1)[::2]

    args = torch.randn(4000, 30), *(torch.randn(30, 30) for _ in range(5))
    with mock.patch.object(exploring, "TACTICS", (*TACTICS, drop)):
        form = rewrite.optimize(model, args, cache=False)
    assert any("the checker refused it (algebra: drop)" in note for note in form.notes)
    assert form.source == rewrite.optimize(model, args).source and form.label.startswith("tiled")


def test_no_engine_waits_for_the_garbage_collector():
    """egglog cannot be freed on another thread, such as autograd's."""
    gc.collect()
    gc.disable()
    try:
        args = tuple(torch.randn(2, 600, 8) for _ in "qkv")
        rewrite.forms(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, args, target="h100")
        assert not [x for x in gc.get_objects() if type(x) is Engine and hasattr(x, "_egraph")]
    finally:
        gc.enable()
