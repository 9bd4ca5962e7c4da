"""Every file format, through `load` and `save`."""

import json
import math

import networkx as nx
import numpy as np
import pytest
from pyncd_records import (
    TILED,
    Document,
    broadcasted,
    composed,
    compressed,
    entrywise,
    integer,
    natural,
    rearrangement,
    record,
    weave,
    whole,
)

import hypergraph as h
from hypergraph import FormatError, RewriteError, isomorphic
from hypergraph.formats import files
from hypergraph.formats.pyncd.formulas import NAMED
from hypergraph.formats.typed_graph import measure
from rewrite import zoo
from rewrite.loading import load, save

CYB = """[architecture]
norm = "rms"
parallel = true
D = "rank"
H = "kinds"
L = 1
gqa_groups = 2
"""


@pytest.fixture
def loaded(tmp_path):
    def run(content, name="model.json", **options):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(tmp_path / name, **options)

    return run


def value(term, *args, **weights):
    graph = term.graph()
    return h.evaluate(
        graph, [np.array(x) for x in args], dict(zip(graph.meta["initial"], weights.values(), strict=True))
    )[0]


@pytest.mark.parametrize("name", ["transformer", "convolution", "deepseek_v3"])
def test_the_own_format_keeps_terms_and_graphs(name, tmp_path):
    term = zoo.get(name)
    save(term, tmp_path / "term.json")
    save(term.graph(), tmp_path / "graph.json")
    assert load(tmp_path / "term.json") == term
    assert load(tmp_path / "graph.json").digest == term.graph().digest
    assert load(tmp_path / "term.json", sizes={"BATCH": 5}).dom[0].axes[0].size == 5


def test_a_graphs_sizes_can_be_given(tmp_path):
    term = "n" >> h.linear(3, 4) @ h.softmax()
    save(term.graph(), tmp_path / "graph.json")
    assert load(tmp_path / "graph.json", sizes={"n": 6}).digest == term.graph(n=6).digest


def layered():
    attend = h.fork(*(h.linear("m", "h d") for _ in "qkv")) @ h.einsum("q h d, x h d -> h q x") @ h.scale("d", -0.5)
    attend = (
        attend @ h.softmax() @ h.causal_weights() @ h.einsum("h q x, x h d -> q h d") @ h.linear("h d", "m", bias=True)
    )
    layer = h.residual(attend @ h.dropout(0.25)).named("attention") @ h.rms_norm() @ h.layer_norm(bias=False)
    return ("b x" >> h.embedding("v", "m")) @ layer.repeated(2) @ h.softmax("[x] m")


@pytest.mark.parametrize(
    "term",
    [
        layered(),
        h.einsum("i i c -> c i"),
        h.view("(a b) -> b a", a=2, b=3),
        5 >> h.rotary().sized(reals=4),
        *map(h.elementwise, NAMED),
    ],
    ids=lambda term: str(term)[:20],
)
def test_pyncd_round_trips(term, tmp_path):
    save(term, tmp_path / "term.json", format="pyncd")
    assert isomorphic(term, load(tmp_path / "term.json"))


def test_a_causal_mask_and_padding_survive_pyncd(tmp_path):
    term = h.windows(3, padding=1) @ h.einsum("q c w -> q w") @ h.causal_mask() @ h.softmax()
    save(term.sized(x=2, channel=1), tmp_path / "term.json", format="pyncd")
    x = np.array([[1.0], [2.0]])
    np.testing.assert_allclose(value(load(tmp_path / "term.json"), x), value(term.sized(x=2, channel=1), x))


def test_pyncd_is_written_in_its_field_order(tmp_path):
    save(h.rms_norm(m=3), tmp_path / "term.json", format="pyncd")
    data = json.loads((tmp_path / "term.json").read_text())["data"]
    assert list(data) == ["__type__", "operator", "input_weaves", "output_weaves", "reindexings", "backup_degree"]
    assert list(data["operator"]) == ["__type__", "name", "gain", "bias", "epsilon"]


def test_what_pyncd_cannot_express_leaves_the_file_alone(tmp_path):
    (tmp_path / "term.json").write_text("old")
    with pytest.raises(FormatError, match="cannot express top_k"):
        save(h.top_k(2), tmp_path / "term.json", format="pyncd")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def ambiguous():
    d = Document()
    m = d.axis("m", 3)
    return d.of(composed(whole("Normalize", m, m), entrywise("Elementwise", m, operator="sigmoid")))


def test_ambiguous_readings_are_stated_and_can_be_changed(loaded):
    x, ones = np.array([1.0, 2.0, 6.0]), np.ones(3)
    usual = loaded(ambiguous())
    np.testing.assert_allclose(value(usual, x, gain=ones, bias=0 * ones), [0, 0, 3 / math.sqrt(14 / 3 + 1e-5)])
    assert any("layer norm" in note and "normalize=rms" in note for note in usual.graph().assumptions)
    other = loaded(ambiguous(), options={"Normalize": "RMS", "elementwise": "sigmoid", "epsilon": 0})
    np.testing.assert_allclose(value(other, x, gain=ones), 1 / (1 + np.exp(-x / math.sqrt(41 / 3))))


def test_containers_and_encodings_load_alike(loaded):
    document = ambiguous()
    text = json.dumps(document, indent=1)
    forms = [
        compressed(document),
        {"data": json.dumps(compressed(document)), "msgType": "x"},
        json.dumps(document, sort_keys=True),
        *(text.replace("\n", "\r\n").encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
    ]
    assert all(loaded(form) == loaded(document) for form in forms)


def test_a_legend_gives_free_axes_their_sizes(loaded):
    d = Document()
    rows, columns, free = d.axis("x"), d.axis("m"), d.axis("b")
    shape = weave(rows, columns, free)
    term = broadcasted("SoftMax", [shape], [shape], [rearrangement([], [])])
    legend = [
        {"text": "tokens", "size": 5, "uids": [rows["__ref__"]]},
        {"text": "m", "size": 3},
        {"text": "b", "size": None},
    ]
    message = {"data": json.dumps(d.of(term)), "auxiliary": {"legend": legend}}
    term = loaded(message)
    assert str(term.graph().inputs[0].shape) == "(5, 3, b)"
    assert term.sized(x=7, b=2).graph().inputs[0].shape == (7, 3, 2)
    with pytest.raises(FormatError, match="positive size"):
        loaded(message | {"auxiliary": {"legend": [{"text": "m", "size": "3"}]}})


def test_a_window_of_dialect_a_derives_its_length(loaded):
    d = Document()
    x, y, w = d.axis("x"), d.axis("y"), d.axis("w", 2)
    strides = record("StrideMorphism", _dom=[y, w], _cod_stride=[[x, [integer(2), integer(1)]]], name=None)
    term = loaded(d.of(broadcasted("Identity", [weave(TILED)], [weave(TILED, TILED)], [strides])))
    assert term.settings == ("x",)
    assert value(term, range(5)).tolist() == [[0, 1], [2, 3]]


def test_empty_positions_of_dialect_c_are_skipped(loaded):
    d = Document()
    x, w = d.axis("x", 3), d.axis("w", 2)
    back = record("StrideMorphism", _dom=[x, w], _cod_stride_shift=[[x, [integer(1), integer(-1)], integer(0)]])
    view = broadcasted("View", [weave(TILED)], [weave(TILED, TILED)], [back])
    soft = broadcasted("SoftMax", [weave(TILED, w)], [weave(TILED, w)], [rearrangement([0], [x])])
    np.testing.assert_allclose(
        value(loaded(d.of(composed(view, soft))), [0.0, 0, math.log(3)]), [[1, 0], [0.5, 0.5], [0.75, 0.25]]
    )


def test_later_operators(loaded):
    d, x = Document(), np.array([-2.0, 0.5, 3.0])
    m, entry = d.axis("m", 3), record("FreeInput")
    clamp = record("Clamp", argument=entry, lower=integer(-1), upper=integer(2))
    parts = [
        record("Power", base=clamp, exponent=integer(2)),
        record("IsPositive", argument=entry),
        record("Logarithm", base=integer(2), argument=record("AbsoluteValue", argument=entry)),
    ]
    formula = entrywise("Arithmetic", m, formula=record("Addition", content=parts))
    np.testing.assert_allclose(value(loaded(d.of(formula)), x), [2, 0.25, 5 + math.log2(3)])
    best = d.axis("best", 3, "SparseAxis")
    gate = composed(whole("TopK", m, best, k=integer(2)), whole("L1Norm", best, best, epsilon=integer(0)))
    np.testing.assert_allclose(value(loaded(d.of(gate)), x), [0, 1 / 7, 6 / 7])
    tag = d.stored("BlockTag", None, repetition=integer(1), aesthetics=None)
    block, n = record("Block", body=whole("L2Norm", m, m), block_tag=tag), d.axis("n")
    columns = broadcasted("BlockOperator", [weave(m, TILED)], [weave(m, TILED)], [rearrangement([0], [n])], block=block)
    np.testing.assert_allclose(value(loaded(d.of(columns)), x[:, None]), x[:, None] / np.linalg.norm(x))
    maps = [rearrangement([0], [n])] * 2
    choose = broadcasted(
        "Linear", [weave(TILED, datatype=natural(2)), weave(TILED, m)], [weave(TILED, m)], maps, bias=False
    )
    matrices = np.arange(18.0).reshape(2, 3, 3)
    np.testing.assert_allclose(value(loaded(d.of(choose)), [1, 0], [x, x], w=matrices), matrices[::-1] @ x)


def faults():
    d = Document()
    three, five, other = d.axis("a", 3), d.axis("b", 5), d.axis("c", 3)
    good = json.dumps(ambiguous())
    bomb = [
        [0, 1],
        *([1, [k, k]] for k in range(60)),
        [0, "data"],
        [0, "uid_repository"],
        [2, []],
        [2, [61, 60, 62, 63]],
    ]
    return [
        (d.of(composed(whole("SoftMax", three, three), whole("Linear", five, five))), "SoftMax with Linear.*a=3.*b=5"),
        (d.of(composed(whole("SoftMax", three, three), whole("SoftMax", other, other))), "a=3.*c=3"),
        (d.of(whole("SoftMax", three, five)), None),
        (d.of(whole("Teleport", three, three)), "'Teleport'"),
        (d.of(record("HypergraphRoot")), "'HypergraphRoot'"),
        (d.of(whole("SoftMax", {"__ref__": 1}, three)), "not in the uid_repository"),
        ({"uid_repository": {"1": composed({"__ref__": 1})}, "data": {"__ref__": 1}}, "cyclic"),
        ({"export_form": "compressed", "version": 1, "value_repository": [[1, [0]]], "data": 0}, "cyclic"),
        ({"export_form": "compressed", "version": 1, "value_repository": bomb, "data": 64}, "too large"),
        (good[: len(good) // 2], "truncated"),
        ("[" * 100_000, "too deep"),
        ('{"data": 1, "data": 2}', "twice"),
        (b"\x89PNG\xff\xfe", "not UTF-8"),
        ("", "empty"),
        ({"model": 1}, "neither"),
        ({"format": "hypergraph-rewrite/term", "version": 2}, "version 2"),
    ]


@pytest.mark.parametrize(("content", "cause"), faults(), ids=[str(cause) for _, cause in faults()])
def test_bad_files_are_refused_with_the_cause(content, cause, loaded):
    with pytest.raises(FormatError if cause else RewriteError, match=cause or "SoftMax"):
        loaded(content).graph()


def test_missing_and_large_files_are_refused(tmp_path):
    with pytest.raises(FormatError, match="No such file"):
        load(tmp_path / "absent.json")
    with open(tmp_path / "large.json", "wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(FormatError, match="too large"):
        load(tmp_path / "large.json")


def test_cyb_names_stay_free_until_given(loaded):
    term = loaded(CYB, "m.cyb")
    assert term.settings == ("rank", "kinds")
    shouted = CYB.upper().replace("TRUE", "true").replace("\n", "\r\n").encode("utf-8-sig")
    same = [
        term.sized(D=16, kinds=4),
        loaded(CYB, "m.cyb", sizes={"rank": 16, "h": 4}),
        loaded(shouted, "M.CYB", sizes={"D": 16, "H": 4}),
    ]
    assert len({model.graph().digest for model in same}) == 1
    assert same[0].graph().weights["model.layers.0.self_attn.k_proj.weight"].shape == (8, 16)


def test_cyb_options_change_the_model(loaded):
    changes = [
        {},
        {"parallel": False},
        {"norm": "LayerNorm"},
        {"attention": "mqa"},
        {"attention": "mha"},
        {"ffn": "geglu"},
        {"ffn": "relu"},
        {"pre_norm": False},
        {"pre_norm": False, "parallel": False},
        {"rope_theta": 500},
    ]
    models = [loaded(CYB, "m.cyb", sizes={"D": 16, "H": 4}, options=change) for change in changes]
    assert len({model.graph().digest for model in models}) == len(changes)


@pytest.mark.parametrize(
    ("text", "sizes", "cause"),
    [
        (CYB + "paralel = false", {}, "Did you mean 'parallel'"),
        (CYB + "d = 3", {}, "twice"),
        (CYB.replace('"rms"', '"batch"'), {}, "one of rms, layer"),
        (CYB.replace("L = 1", "L = 1.5"), {}, "whole number"),
        (CYB.replace("L = 1", ""), {}, "lacks L"),
        (CYB[:25], {}, "truncated"),
        ("x = " + "[" * 5000, {}, "too deep"),
        (CYB.encode("utf-16"), {}, "Save it as UTF-8"),
        ("D = 1", {}, "no .architecture. table"),
        (CYB, {"D": 20, "H": 4}, "multiple of 8"),
        (CYB, {"D": 12, "H": 3}, "multiple of gqa_groups"),
    ],
    ids=range(11),
)
def test_bad_cyb_files_are_refused(text, sizes, cause, loaded):
    with pytest.raises(FormatError, match=cause):
        loaded(text, "m.cyb", sizes=sizes)


def ring():
    """A directed ring has equal singular values, so its effective rank is its number of nodes."""
    return nx.DiGraph([(k, (k + 1) % 10, {"type": "abc"[k % 3]}) for k in range(10)])


def test_a_graph_supplies_the_sizes(loaded):
    assert measure(ring()) == (pytest.approx(10), 3, 5)
    term = loaded(CYB.replace("L = 1", 'L = "depth"\nepsilon = 0.001\nkappa = 0.1'), "m.cyb", graph=ring())
    assert [term.sizes[name] for name in "DHL"] == [8, 4, 15]
    assert "3 edge types, rounded up" in term.graph().assumptions[0]
    assert loaded(CYB, "m.cyb", graph=ring(), sizes={"H": 2}).sizes["D"] in (8, 12)


def test_the_rank_weighs_rows_by_pagerank():
    graph = nx.DiGraph(
        [(0, 1, {"type": 0}), (1, 0, {"type": 0}), (2, 0, {"type": 0}), (1, 2, {"type": 1, "weight": 3})]
    )
    stationary = np.linalg.matrix_power(nx.google_matrix(graph), 200)[0]
    values = np.linalg.svd(np.diag(np.sqrt(stationary)) @ nx.to_numpy_array(graph), compute_uv=False)
    shares = values / values.sum()
    assert measure(graph).rank == pytest.approx(math.exp(-shares @ np.log(shares)))


def test_graph_files_load_alike(loaded, tmp_path):
    edges = list(ring().edges(data="type"))
    texts = {
        "g.txt": "# ring\n" + "".join(f"{u}  {v} {kind}\n" for u, v, kind in edges),
        "g.csv": "My graph\n\nType;From;To\r\n" + "".join(f'"{kind}";{u};{v}\r\n' for u, v, kind in edges),
        "g.graphml": "\n".join(nx.generate_graphml(ring())),
        "g.gml": "\n".join(nx.generate_gml(ring())),
        "g.json": json.dumps({"directed": True, "links": [{"source": u, "target": v, "type": k} for u, v, k in edges]}),
    }
    expected = loaded(CYB, "m.cyb", graph=ring()).notes
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "utf-8-sig")
        assert loaded(CYB, "m.cyb", graph=tmp_path / name).notes == expected
    (tmp_path / "g.csv").write_text("source,type,weight\na,b,1\n")
    with pytest.raises(FormatError, match="no column 'target'"):
        loaded(CYB, "m.cyb", graph=tmp_path / "g.csv")
    with pytest.raises(FormatError, match="has no type"):
        loaded(CYB, "m.cyb", graph=nx.path_graph(3))
