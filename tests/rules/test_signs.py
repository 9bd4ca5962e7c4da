from unittest import mock

from hypergraph import build as b
from hypergraph import ops
from rules.signs import NONNEGATIVE, SignAnalysis


def test_the_work_on_a_row_of_loops_follows_their_number():
    def edges_for(depth):
        loop, x = ops.Scan("t", (0,), (4,), 1, 1), b.argument(0, (4,))
        for _ in range(depth):
            zero = b.constant(0, "float32", (4,))
            term = b.pointwise("abs", x.select(0, loop.start.ix)).insert(0, 4)
            (x,) = b.scan(loop, [zero], [b.add(b.carry(loop, 0, zero), term)], [])
        with mock.patch.object(SignAnalysis, "edge", autospec=True, side_effect=SignAnalysis.edge) as edge:
            assert SignAnalysis().read(x) == NONNEGATIVE
        return edge.call_count

    assert edges_for(8) <= 2 * edges_for(4)
    assert edges_for(400) <= 100 * edges_for(4)
