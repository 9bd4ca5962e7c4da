"""The laws of terms hold in their graphs, and graphs become terms again."""

import dataclasses

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import hypergraph as h
from hypergraph import Hypergraph, RewriteError, dropout, elementwise, fork, identity, isomorphic, linear, ops
from hypergraph import build as b
from hypergraph.index import size
from hypergraph.isomorphism import match_weights
from hypergraph.wire import Wire

ATOMS = [linear(3, 3), linear(3, 3, bias=True), dropout(0.5), elementwise("tanh"), h.softmax("[a] b"), h.rms_norm()]
UNARY = st.recursive(
    st.sampled_from(ATOMS),
    lambda f: st.one_of(
        st.builds(lambda f, g: f @ g, f, f), st.builds(lambda f, g: fork(f, g) @ h.multiply(), f, f), f.map(h.residual)
    ),
    max_leaves=3,
)


@settings(max_examples=15, derandomize=True, deadline=None, phases=[Phase.generate])
@given(UNARY, UNARY, UNARY, UNARY)
def test_the_laws_hold(f, g, k, m):
    assert isomorphic((f @ g) @ k, f @ (g @ k))
    assert isomorphic((f * g) * k, f * (g * k))
    assert isomorphic((f @ g) * (k @ m), (f * k) @ (g * m))
    assert isomorphic((f * g) @ (1, 0), (1, 0) @ (g * f))
    assert isomorphic((f * g) @ (1, 0) @ (1, 0), f * g)
    assert isomorphic("n" >> f * g, ("n" >> f) * ("n" >> g))
    assert isomorphic(fork(f, g) @ h.add(), fork(g, f) @ h.add())
    assert not isomorphic(f @ g, f @ elementwise("exp") @ g)


def test_only_a_deterministic_operator_commutes_with_a_copy():
    for f, same in [
        (elementwise("exp"), True),
        (linear(3, 3).tied("w"), True),
        (dropout(), False),
        (linear(3, 3), False),
    ]:
        assert isomorphic(f @ (0, 0), (0, 0) @ (f * f)) == same


def test_what_differs_is_told_apart():
    assert not isomorphic(linear(3, 3, name="a"), linear(3, 3, name="b"))
    assert not isomorphic(elementwise("pow"), (1, 0) @ elementwise("pow"))
    assert not isomorphic(identity(2), (1, 0) @ identity())
    assert not isomorphic(dropout(0.1), dropout(0.2))
    square = h.typed((3, 3))
    assert not isomorphic(square @ h.softmax("[a] b"), square @ h.softmax("a [b]"))


def cycles(*lengths):
    """Sums of products of neighbouring weights, which no refinement of colours tells apart."""
    rings = [[b.weight(f"w{r}_{k}", ()) for k in range(n)] for r, n in enumerate(lengths)]
    graph = Hypergraph((), (b.add(*(b.mul(ring[k], ring[k - 1]) for ring in rings for k in range(len(ring)))),))
    return dataclasses.replace(graph, meta={"unnamed": list(graph.weights)})


def test_symmetric_graphs_are_searched():
    assert isomorphic(cycles(3, 4), cycles(4, 3))
    assert not isomorphic(cycles(3, 3), cycles(6))


def test_unnamed_weights_are_matched_by_structure():
    f, g = linear(3, 3) @ elementwise("exp"), linear(3, 3)
    left, right = (fork(f, g) @ h.add()).graph(), (fork(g, f) @ h.add()).graph()
    assert renaming(left, right) == {"linear.weight": "linear_1.weight", "linear_1.weight": "linear.weight"}
    longer = (linear(3, 3).named("x") @ linear(3, 2)).graph()
    assert renaming(left, longer) == {"x.weight": "linear.weight", "linear.weight": "linear.weight′"}
    assert "not isomorphic" in match_weights(left, longer)[1][0]
    assert match_weights(linear(3, 3, name="a").graph(), linear(3, 3, name="b").graph()) == ((), ())


def renaming(left, right):
    return {wire.op.name: x.wire.op.name for wire, x in match_weights(left, right)[0]}


def scanned(n):
    x = b.argument(0, (n, 3))
    loop, zero = ops.Scan("t", (0,), (n,), 2, 1), b.constant(0, "float32", (3,))
    step = b.add(b.carry(loop, 0, zero), b.reduce("sum", x.narrow(0, loop.start.ix, loop.length), [0]))
    (total,) = b.scan(loop, [zero], [step], [])
    call = Wire(ops.Opaque("f", "[]", (total.type, x.type), 0), [b.mul(total, b.weight("a.w", (3,)))])
    mask = b.holds((n, 3), b.positions((n, 3))[0] - 1)
    return Hypergraph((x.wire,), (b.where(mask, call.sibling(1).array, 0), b.arange(n), x.move(0, 1)), (call,))


def test_a_graph_becomes_a_term_again():
    term = h.term_from(scanned(size("n")))
    assert term.settings == ("n",)
    assert term.graph().digest == scanned(size("n")).digest
    assert term.graph(n=5).digest == scanned(5).digest


def test_a_term_from_a_graph_composes_and_broadcasts():
    layer = linear(3, 3, name="l") @ dropout() @ h.softmax()
    again = h.term_from(layer.graph())
    assert isomorphic(4 >> again, 4 >> layer)
    twice = (again @ again).graph()
    assert len(twice.weights) == len(twice.effects) == 2


def test_a_term_cannot_write():
    x = b.argument(0, (2,))
    with pytest.raises(RewriteError, match="cannot write"):
        h.term_from(Hypergraph((x.wire,), (), (), ((x.wire, b.neg(x)),)))
