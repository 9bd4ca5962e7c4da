import copy
import json
import math
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

from hypergraph import FormatError, Hypergraph, ops
from hypergraph import build as b
from hypergraph.definitions import along, define
from hypergraph.formats.table import Reader, Writer
from hypergraph.graph import Origin
from hypergraph.index import size
from hypergraph.wire import Array, Wire


def every_operator():
    n = size("n")
    x, w = b.argument(0, (n, 6)), b.weight("w\ud800'", (6, 6))
    table = Wire(ops.Table.of(np.arange(6, dtype="float32"), "float32")).array
    draw = Wire(ops.Draw(ops.Type((n, 6), "float32"), "bernoulli", 0, (("p", b.snap(0.9)),)))
    y = along("softmax", b.mul(b.matmul(x, w), table, draw.array, 2**-0.5), 0)
    y = define("rms_norm", [y], 1, eps=b.snap(1e-6))
    rolled = y.reindex((n, 6), lambda i, j: ((i + 1) % n, (j + 2) % 6)).reshape((n * 3, 2))
    best = b.top_positions(y, 2, 1)
    spread = b.scatter(b.constant(math.nan, "float32", (n, 6)), best, b.take_along(y, best, 1), 1)
    loop = ops.Scan("t", (0,), (n,), 4, 1)
    zero = b.constant(0, "float32", (6,))
    tile = y.narrow(0, loop.start.ix, loop.length)
    results = b.scan(loop, [zero], [b.add(b.carry(loop, 0, zero), b.reduce("max", tile, [0]))], [tile])
    call = Wire(ops.Opaque("f", "[]", (x.type,), 1), [x])
    outputs = (rolled, b.pad(spread, 0, 1, 0, -math.inf), *results, b.cast(b.arange(n), "float16"))
    return Hypergraph(
        (x.wire,), outputs, (draw, call), ((x.wire, y),), {y.wire: Origin("norm", "a.b")}, ("so",), {"k": [1]}
    )


def stored(value):
    writer = Writer()
    return json.loads(json.dumps([writer.add(value), writer.rows]))


def test_a_round_trip_keeps_everything():
    graph = every_operator()
    root, rows = stored(graph)
    for again in (Reader(rows).get(root, Hypergraph), pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph)):
        assert again.digest == graph.digest
        assert (again.origins, again.assumptions, again.meta) == (graph.origins, graph.assumptions, graph.meta)


def test_a_deep_graph_pickles():
    x = y = b.argument(0, (2,))
    for _ in range(3000):
        y = b.pointwise("tanh", y)
    graph = Hypergraph((x.wire,), (y,))
    assert pickle.loads(pickle.dumps(graph)).digest == graph.digest


@dataclass(frozen=True)
class Claim:
    cuts: frozenset[Wire]
    value: Array | None = None


def test_records_are_made_only_when_named():
    x = b.argument(0, (2,))
    root, rows = stored(Claim(frozenset([x.wire]), x))
    assert Reader(rows, [Claim]).get(root, Claim) == Claim(frozenset([x.wire]), x)
    with pytest.raises(FormatError, match="'Claim' is unknown"):
        Reader(rows)


def test_a_table_is_known_by_its_data():
    wire = Wire(ops.Table.of(np.zeros(2, "int8"), "int8"))
    root, rows = stored(wire)
    next(row for row in rows if row[0] == "table")[-1] = "AAE="
    again = Reader(rows).get(root, Wire)
    assert again.op.data.tolist() == [0, 1] and again.digest != wire.digest


def ref(number):
    return {"@": number}


VECTOR = [["type", [3], "float32"], ["Input", {"type": ref(0), "name": "0"}], ["wire", ref(1), [], 0, 0]]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([["set", [ref(0)]]], "cyclic"),
        ([["type", [True], "float32"]], "expected tuple"),
        ([["type", [-1], "float32"]], "negative"),
        ([["type", [], "float31"]], "no datatype"),
        ([["symbol", "n", "size", [5], [4]]], "empty range"),
        ([["floor", 1, 0]], "zero"),
        ([["Map", {"name": "exp", "extra": 1}]], "no field"),
        ([*VECTOR, ["array", ref(2), [3], []]], "outside its wire"),
        ([*VECTOR, ["array", ref(2), [0], []], ["graph", [], [ref(3)], [], [], [], [], "{}", []]], "inputs"),
        ([VECTOR[0], ["named_table", ref(0), "0" * 64]], "named like"),
        ([["symbol", "n", "size", [1], []], *(["index", [[1, ref(k), ref(k)]]] for k in range(40))], "too large"),
    ],
)
def test_bad_rows_are_refused(rows, cause):
    with pytest.raises(FormatError, match=cause):
        Reader(rows)
