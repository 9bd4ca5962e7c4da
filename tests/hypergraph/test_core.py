import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hypergraph import AxisError, Hypergraph, evaluate, ops
from hypergraph import build as b
from hypergraph.index import bounds, compute, nonnegative, size, symbol

I, J = (symbol(name, "local", (-3,), (6,)) for name in "ij")  # noqa: E741
OPERATIONS = {"+": lambda x, y: x + y, "-": lambda x, y: x - y, "*": lambda x, y: x * y}
DIVISIONS = {"//": lambda x, y: x // y, "%": lambda x, y: x % y}
expressions = st.recursive(
    st.sampled_from("ij") | st.integers(-5, 5),
    lambda inner: (
        st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner)
        | st.tuples(st.sampled_from(list(DIVISIONS)), inner, st.integers(1, 6))
    ),
    max_leaves=6,
)
seeded = settings(max_examples=150, deadline=None, derandomize=True)


def value(tree, names):
    if isinstance(tree, tuple):
        return (OPERATIONS | DIVISIONS)[tree[0]](value(tree[1], names), value(tree[2], names))
    return names.get(tree, tree)


@seeded
@given(expressions)
def test_simplifying_an_index_keeps_its_values_and_its_bounds_hold(tree):
    x = value(tree, {"i": I.ix, "j": J.ix})
    low, high = bounds(x)
    for i, j in itertools.product(range(-3, 7), repeat=2):
        want = value(tree, {"i": i, "j": j})
        assert compute(x, {I: i, J: j}) == want and low <= want <= high
        assert want >= 0 or not nonnegative(x)


def run(x, *outputs, values):
    return evaluate(Hypergraph((x.wire,), outputs), [values])


@seeded
@given(st.data())
def test_chains_of_views_make_no_edge_and_read_as_numpy_does(data):
    values = np.arange(72.0).reshape(3, 4, 6)
    x = source = b.argument(0, values.shape)
    want = values
    for _ in range(4):
        kind, k = (
            data.draw(st.sampled_from(["permute", "reshape", "slice", "repeat"])),
            data.draw(st.integers(0, x.rank - 1)),
        )
        if kind == "permute":
            order = data.draw(st.permutations(range(x.rank)))
            x, want = x.permute(order), want.transpose(order)
        elif kind == "reshape":
            rows = data.draw(st.sampled_from([n for n in range(1, want.size + 1) if want.size % n == 0]))
            x, want = x.reshape((rows, want.size // rows)), want.reshape(rows, -1)
        elif kind == "slice":
            start, step = data.draw(st.integers(0, x.shape[k] - 1)), data.draw(st.integers(1, 3))
            want = want[(slice(None),) * k + (slice(start, None, step),)]
            x = x.narrow(k, start, want.shape[k], step)
        else:
            x, want = x.insert(k, 2), np.stack([want, want], k)
    assert x.wire is source.wire and x.in_bounds()
    np.testing.assert_array_equal(run(source, x, values=values)[0], want)


def test_a_deterministic_edge_is_stored_once_and_a_draw_is_not():
    x = b.argument(0, (3,))
    assert b.pointwise("exp", x).wire is b.pointwise("exp", x).wire
    first, second = (b.Wire(ops.Draw(x.type, "normal", serial)).array for serial in (0, 1))
    (gap,) = run(x, b.sub(first, second), values=np.zeros(3))
    assert gap.all()


def test_the_primitives_on_a_symbolic_size():
    x, values = b.argument(0, (size("n"), 3)), np.array([[3.0, 1, 2], [0, 5, 4]])
    best = b.top_positions(x, 2, 1)
    loop = ops.Scan("t", (0,), x.shape[:1], 1, 1)
    total = b.add(b.carry(loop, 0, x.select(0, 0)), x.select(0, loop.start.ix))
    found = run(
        x,
        b.matmul(x, x.move(0, 1)),
        b.take_along(x, best, 1),
        b.scatter(b.constant(0, "float32", x.shape), best, b.constant(1, "float32", best.shape), 1),
        b.pad(x, 0, 1, 0, 7),
        b.scan(loop, [b.constant(0, "float32", (3,))], [total], [total.insert(0)])[1],
        values=values,
    )
    wanted = [values @ values.T, [[3, 2], [5, 4]], [[1, 0, 1], [0, 1, 1]], [[7] * 3, *values], values.cumsum(0)]
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(got, want)


def test_sizes_that_differ_do_not_compose():
    with pytest.raises(AxisError, match=r"\[2, 3\] and \[5, 2\]"):
        b.matmul(b.argument(0, (2, 3)), b.argument(1, (5, 2)))


def test_a_local_is_not_the_loop_counter_of_its_name():
    local, counter = (symbol("i", kind, (0,), (7,)) for kind in ("local", "loop"))
    assert (local.kind, counter.kind) == ("local", "loop") and local.ix != counter.ix
