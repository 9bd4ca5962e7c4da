"""Laws leave alone what floats would notice."""

import pytest

from hypergraph import build as b
from hypergraph.build import materialise
from hypergraph.ops import Draw, Type
from hypergraph.wire import Wire
from rewrite.egraph.budget import Budget
from rewrite.egraph.saturation import Search
from rules.declare import Context
from rules.laws import algebra, associativity, sliding
from rules.signs import SignAnalysis

X, Y, Z = (b.argument(k, (4, 4)) for k in range(3))


def f(name, *operands):
    return b.pointwise(name, *operands)


def searched(rule, x, also=()):
    search = Search([rule], Context(SignAnalysis(), int, lambda wire: False), lambda wire: 1.0)
    search.add([materialise(x)])
    search.include([], also)
    search.run(Budget())
    return search


@pytest.mark.parametrize(
    ("use", "applies"),
    [
        (lambda x: f("tanh", x), True),
        (lambda x: f("floor", x), False),
        (lambda x: f("floor", b.add(f("abs", x), 0.5)), False),
        (lambda x: b.cast(x, "int64"), False),
        (lambda x: f("lt", x, 1), False),
        (lambda x: f("lt", b.matmul(x, Z), 1), True),
    ],
)
def test_what_feeds_a_step_keeps_its_rounding(use, applies):
    assert bool(searched(algebra.product_of_exponentials, use(b.mul(f("exp", X), f("exp", Y)))).log) == applies


def test_a_comparison_of_what_is_noisy_already_blocks_nothing():
    assert searched(associativity.contraction_order, f("lt", b.matmul(b.matmul(X, Y), Z), 0)).log


@pytest.mark.parametrize(("outer", "applies"), [("tanh", True), ("recip", False), ("rsqrt", False), ("log", False)])
def test_an_epsilon_is_not_regrouped(outer, applies):
    assert bool(searched(associativity.regroup_sum, f(outer, f("abs", b.add(b.add(X, Y), Z)))).log) == applies


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_float16_sum_is_not_normalised_later(dtype):
    w, v, scale = b.argument(0, (4, 4), dtype), b.argument(1, (4, 4), dtype), b.argument(2, (4, 1), dtype)
    late = b.matmul(w, v).wire
    found = searched(associativity.contraction_order, b.matmul(b.mul(w, scale), v))
    assert any(set(wire.inputs) == set(late.inputs) for wire in found.engine.terms) == (dtype == "float32")


def test_a_property_of_one_term_holds_for_its_class():
    assert not searched(algebra.rectified_positive, f("relu", X)).log
    assert searched(algebra.rectified_positive, f("relu", X), [(X.wire, f("exp", Y).wire)]).log


def test_a_variable_that_stands_twice_is_one_class():
    gated = b.mul(X, f("sigmoid", Y))
    assert not searched(algebra.gated_by_sigmoid, gated).log
    assert searched(algebra.gated_by_sigmoid, gated, [(X.wire, Y.wire)]).log
    assert not searched(algebra.gated_by_sigmoid, b.mul(X, f("sigmoid", X.move(0, 1)))).log


def test_sliding_is_blocked_at_a_draw():
    draw = Wire(Draw(Type((4, 4), "float32"), "normal", 0))
    found = searched(sliding.slide_slice, f("tanh", draw.array.select(0, 1)))
    assert list(found.blocked) == [draw] and not found.log
