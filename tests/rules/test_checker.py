"""Proofs that no search made. Those that claim something false must be rejected."""

import dataclasses
import json
import math
import random
from fractions import Fraction

import numpy as np
import pytest

from hypergraph import Hypergraph, evaluate, ops
from hypergraph import build as b
from hypergraph.definitions import along
from hypergraph.dtypes import LOWEST
from hypergraph.errors import FormatError
from hypergraph.index import positions, size, symbol
from hypergraph.wire import Array, Wire
from rules import proof_file
from rules.checker import check
from rules.coupling import mirror
from rules.proof import Axiom, Fact, Instance, Lemma, Proof, ProofError

X, Y = b.argument(0, (3, 3)), b.argument(1, (3, 3))
f = b.pointwise


def graph(output, *effects):
    return Hypergraph((X.wire, Y.wire), (output,), tuple(x.wire for x in effects))


def lemma(left, right, *cuts, **options):
    return Lemma("algebra", b.materialise(left), b.materialise(right), frozenset(x.wire for x in cuts), **options)


def claim(left, right, *steps, **fields):
    steps = steps or (lemma(left, right, defined=True),)
    return Proof(graph(left), graph(right), steps, conventions=True, **fields)


def coin(serial, shape=(3, 3), p=Fraction(1, 2)):
    return Wire(ops.Draw(ops.Type(shape, "float32"), "bernoulli", serial, (("p", p),))).array


def two_steps():
    a, c = f("exp", b.add(X, Y)), b.mul(f("exp", X), f("exp", Y))
    left, right = f("silu", a), b.mul(c, f("sigmoid", c))
    return claim(left, right, lemma(a, c), lemma(left, right, a, c))


def test_a_later_step_rests_on_an_earlier_one():
    proof = two_steps()
    assert check(proof) == ()
    with pytest.raises(ProofError, match=r"step 1 \(algebra\) fails"):
        check(dataclasses.replace(proof, steps=proof.steps[::-1]))
    with pytest.raises(ProofError, match="has not joined"):
        check(dataclasses.replace(proof, steps=proof.steps[:1]))


def test_an_altered_step_is_named():
    proof = two_steps()
    altered = dataclasses.replace(proof.steps[1], right=f("gelu", X).wire)
    with pytest.raises(ProofError, match="step 2"):
        check(dataclasses.replace(proof, steps=(proof.steps[0], altered)))


def test_true_steps_prove_nothing_of_other_graphs():
    with pytest.raises(ProofError, match="has not joined"):
        check(dataclasses.replace(two_steps(), right=graph(X)))


def test_equal_where_defined_does_not_chain():
    root = f("sqrt", X)
    square, size = b.mul(root, root), f("abs", X)
    check(claim(square, X))
    check(claim(square, size))
    with pytest.raises(ProofError, match="step 1"):
        check(claim(X, size, lemma(X, square, defined=True), lemma(square, size, defined=True)))


def test_an_unselected_branch_says_nothing_of_its_operand():
    safe = b.where(f("lt", 0, X), f("sqrt", X), 0)
    with pytest.raises(ProofError):
        check(claim(b.add(safe, X), b.add(safe, f("abs", X))))


def test_a_slice_says_nothing_of_the_rest():
    first = f("sqrt", X).narrow(0, 0, 1).expand((3, 3))
    with pytest.raises(ProofError):
        check(claim(b.add(first, X), b.add(first, f("abs", X))))


def test_a_form_may_not_be_less_defined_than_its_original():
    ratio = b.mul(Y, b.div(X, X))
    check(Proof(graph(ratio), graph(Y), (lemma(ratio, Y, defined=True),)))
    with pytest.raises(ProofError):
        check(Proof(graph(Y), graph(ratio), (lemma(Y, ratio, defined=True),)))


@pytest.mark.parametrize("options", [{}, {"write_out": True}, {"unroll": True}])
def test_only_a_whole_permutation_leaves_a_sum_alone(options):
    def total(x):
        return b.reduce("sum", f("tanh", x), [1])

    def listed(*order):
        return Wire(ops.Table.of(np.array(order), "int64")).array.insert(0, 3)

    def summed(order, other=X):
        side = total(b.take_along(X, order, 1))
        return claim(side, total(other), lemma(side, total(other), **options))

    check(summed(listed(2, 0, 1)))
    for false in (
        summed(listed(2, 0, 2)),
        summed(listed(1, 0)),
        summed(listed(2, 0, 1).narrow(1, 0, 2), X.narrow(1, 0, 2)),
        summed(b.top_positions(Y, 2, 1)),
        summed(b.top_positions(Y, 2, 1), X.narrow(1, 0, 2)),
    ):
        with pytest.raises(ProofError):
            check(false)


def test_a_rectifier_goes_only_from_what_is_not_negative():
    squares, products = (b.reduce("sum", b.mul(X, x), [1]) for x in (X, Y))
    check(claim(f("relu", squares), squares))
    for value in (products, b.neg(squares), b.sub(squares, 1)):
        with pytest.raises(ProofError):
            check(claim(b.add(f("relu", value), squares), b.add(value, squares)))


def test_only_an_increasing_function_passes_through_a_maximum():
    def through(function, x=X):
        return claim(b.reduce("max", function(x), [1], True), function(b.reduce("max", x, [1], True)))

    def leaky(slope):
        return lambda x: b.where(f("lt", 0, x), x, b.mul(x, slope))

    column = Y.narrow(1, 0, 1)
    check(through(leaky(0.5)))
    check(through(lambda x: b.mul(x, f("abs", column))))
    for function in (leaky(-0.5), lambda x: b.mul(x, column), lambda x: f("silu", x), lambda x: f("abs", x)):
        with pytest.raises(ProofError):
            check(through(function))
    # A row with nothing in it has the maximum −∞, which a sigmoid makes zero.
    i, j = positions(X.shape)
    before = b.holds(X.shape, i - j - 1)
    left, right = (b.reduce("max", b.where(before, x, -math.inf), [1]) for x in (f("sigmoid", X), X))
    with pytest.raises(ProofError):
        check(claim(left, f("sigmoid", right)))


def test_a_read_out_of_range_is_rejected():
    i, j = positions(X.shape)
    beyond = Array(X.wire, (i, j + 1), X.shape)
    with pytest.raises(ProofError, match="out of range"):
        check(claim(beyond, beyond))


def test_facts_are_listed_and_only_about_leaves():
    assert check(claim(f("abs", X), X, facts=(Fact(X.wire, "positive"),))) == ("assumed: args[0] is positive",)
    inner = f("tanh", X)
    with pytest.raises(ProofError, match="input or a weight"):
        check(claim(f("abs", inner), inner, facts=(Fact(inner.wire, "positive"),)))


def test_an_axiom_is_listed_and_must_exist():
    step = Instance("an axiom", 0, (X, Y))
    axiom = Axiom("all is one", graph(f("sin", X)), graph(f("cos", Y)))
    assert check(claim(f("sin", X), f("cos", Y), step, axioms=(axiom,))) == ("axiom: all is one",)
    with pytest.raises(ProofError, match="no axiom number 0"):
        check(claim(f("sin", X), f("cos", Y), step))


def test_a_weight_cannot_be_made_from_an_input():
    w = b.weight("w", (3, 3))
    with pytest.raises(ProofError, match="function of weights"):
        check(claim(X, w, lemma(X, X), weights=((w.wire, X),)))


def test_a_fully_masked_row_is_not_read_as_minus_infinity():
    def masked(fill, offset):
        i, j = positions(X.shape)
        return along("softmax", b.where(b.holds(X.shape, i - j - offset), X, b.constant(fill, "float32")), 1)

    assert "finfo.min" in check(Proof(*(graph(masked(x, 0)) for x in (LOWEST["float32"], -math.inf)), (), True))[0]
    with pytest.raises(ProofError):
        check(Proof(*(graph(masked(x, 1)) for x in (LOWEST["float32"], -math.inf)), (), True))


def matched(left, right, *draws):
    return Proof(graph(left), graph(right), conventions=True, draws=tuple((w.wire, x) for w, x in draws))


def test_draws_are_matched_one_to_one():
    a, c, row = coin(0), coin(1), coin(0, (3,))
    assert "in distribution" in check(matched(a.permute([1, 0]), c, (c, a.permute([1, 0]))))[0]
    for false in (
        matched(row.insert(0, 3), c, (c, row.insert(0, 3))),
        matched(b.add(a, a), b.add(a, c), (c, a)),
        matched(b.add(a, a), b.add(coin(2), c), (c, a), (coin(2), a)),
    ):
        with pytest.raises(ProofError, match="one to one"):
            check(false)


def test_matched_draws_have_one_distribution():
    a, rare = coin(0), coin(1, p=Fraction(1, 10))
    with pytest.raises(ProofError, match="one distribution"):
        check(matched(a, rare, (rare, a)))
    with pytest.raises(ProofError, match="entries of other draws"):
        check(matched(b.mul(a, X), coin(1), (coin(1), b.mul(a, X))))


def test_a_mirrored_coin_has_the_other_probability():
    rare, common = coin(0, p=Fraction(1, 10)), coin(1, p=Fraction(9, 10))
    turned = mirror(rare.wire).array
    check(matched(turned, common, (common, turned)))
    with pytest.raises(ProofError, match="one distribution"):
        check(matched(turned, coin(1, p=Fraction(1, 10)), (coin(1, p=Fraction(1, 10)), turned)))
    with pytest.raises(ProofError, match="one to one"):
        check(matched(b.add(rare, turned), b.add(rare, common), (common, turned)))


@pytest.fixture
def saved(tmp_path):
    two_steps().save(tmp_path / "proof.json")
    return tmp_path / "proof.json"


def test_a_file_keeps_the_proof(saved):
    loaded = proof_file.load(saved)
    assert loaded.steps == two_steps().steps
    assert check(loaded) == ()


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda text: text[: len(text) // 2], "rejected"),
        (lambda text: "[1, 2]", "not a proof file"),
        (lambda text: text.replace("/proof", "/graph"), "not a proof file"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "version 99"),
        (lambda text: text.replace('"silu"', '"gelu"'), "step 2"),
        (lambda text: text.replace('"exp"', '"sin"'), "step 1"),
    ],
)
def test_a_damaged_or_foreign_file_is_rejected(saved, change, message):
    saved.write_text(change(saved.read_text()))
    with pytest.raises(ProofError, match=message):
        check(proof_file.load(saved))


def test_any_damage_is_rejected_or_leaves_a_true_claim(saved):
    text, rng, rejected = saved.read_text(), random.Random(0), 0
    for _ in range(300):
        content = json.loads(text)
        row = rng.choice([row for row in content["rows"] if isinstance(row, list) and row])
        row[rng.randrange(len(row))] = rng.choice([None, "x", [], -1, 0.5, rng.randrange(len(content["rows"]))])
        saved.write_text(json.dumps(content))
        try:
            check(proof := proof_file.load(saved))
        except ProofError:
            rejected += 1
        else:
            args = list(np.random.default_rng(0).standard_normal((2, 3, 3)))
            assert np.allclose(evaluate(proof.left, args), evaluate(proof.right, args))
    assert rejected > 200


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(FormatError, match="no proof file"):
        proof_file.load(tmp_path / "absent.json")


def ill_formed():
    n, loop = size("n", 0, None), ops.Scan("t", (0,), (3,), 1, 1)
    integers, x = b.argument(2, (n,), "int64"), b.argument(2, (1, 1, 5))
    sizes = {"local": symbol("j", "local", (1,), (0,)), "bound": symbol("m", "size", (n,), (n - 1,))}
    window = {"stride": (1,), "padding": (0,), "dilation": (-1,), "groups": 1}
    kernel = b.argument(3, (1, 1, 2))
    convolution = ops.Defined("convolution", ops.Type((1, 6), "float32"), tuple(sorted(window.items())))
    return {
        "no entry": Wire(ops.Reduce("max"), [integers]),
        "may have no entry": Wire(ops.Gather(), [integers, b.constant(0, "int64")]),
        "j is neither": b.argument(2, (sizes["local"].ix,)).wire,
        "m is neither": b.argument(2, (sizes["bound"].ix,)).wire,
        "one number": Wire(ops.Constant(ops.Type((), "bool"), Fraction(2))),
        "a carry that it does not have": Wire(loop, [X, b.carry(loop, 5, X)]),
        "out of range": Wire(convolution, [x, kernel.reshape((1, 1, 1, 2))], 1),
    }


@pytest.mark.parametrize("reason", ill_formed())
def test_a_wire_with_no_value_is_refused(reason):
    side = Hypergraph((), (ill_formed()[reason].array,))
    with pytest.raises(ProofError, match=reason):
        check(Proof(side, side))
