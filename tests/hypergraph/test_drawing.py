"""What a diagram shows, read back from its SVG."""

import dataclasses
import re
import subprocess
import sys
from fractions import Fraction
from xml.etree import ElementTree

import numpy as np
import pytest
from pictures import SVG, faults, items, labels, texts

import hypergraph as h
from hypergraph import build as b
from hypergraph import ops
from hypergraph.drawing import layout, ordering
from hypergraph.drawing.axes import Colours
from hypergraph.drawing.formulas import MARKS, Formula, number
from hypergraph.drawing.subject import Subject
from hypergraph.exact import snap
from hypergraph.graph import Origin
from rewrite import zoo
from rewrite.zoo import parallel_block, transformer

HOSTILE = [
    "</text><script>alert(1)</script>",
    '" onload="x',
    "a&b]]><!--",
    "nul\x00\x1b\ud800\u202e",
    "名前" * 9,
    "W" * 500,
]


def cups(svg):
    return sum(path.get("stroke-width") == "2" for path in ElementTree.fromstring(svg).iter(f"{SVG}path"))


def titles(svg):
    return [item.text for item in items(svg) if item.style == "title"]


def arrangement(model, monkeypatch, **options):
    """The columns and links of each row that is laid out."""
    rows = []

    def recorded(spaced):
        rows.append((spaced.columns, spaced.links))
        return drawn(spaced)

    drawn = layout._drawn
    monkeypatch.setattr(layout, "_drawn", recorded)
    h.draw(model, **options)
    return rows


def passing(model, label, monkeypatch, **options):
    """The names of the axes that pass by the first node with a label, and of those that enter it."""
    rows = arrangement(model, monkeypatch, **options)
    node = next(n for columns, _ in rows for column in columns for n in column if n.label == label)
    routes = list(zip(node.ins[0].bundle.strands, node.ins[0].routes, strict=True))
    return [s.name for s, r in routes if not r.targets], [s.name for s, r in routes if r.targets]


def streamed_sum(rows=8, length=256):
    """`exp(x).sum(-1)`, in tiles of 32."""
    x = b.argument(0, (rows, length))
    loop = ops.Scan("part", (0,), (length,), 32, 1)
    zero = b.constant(0, "float32", (rows,))
    step = b.reduce("sum", b.pointwise("exp", x.narrow(1, loop.start.ix, loop.length)), [1])
    return h.Hypergraph((x.wire,), tuple(b.scan(loop, [zero], [b.add(b.carry(loop, 0, zero), step)], [])))


def test_attention_has_named_axes_two_cups_and_a_mask():
    svg = h.draw(zoo.get("attention"))
    assert {"heads 8", "tokens 2048", "head_width 64", "i ≥ j"} <= set(texts(svg))
    assert labels(svg, "box") == ["mask(x/8)", "softmax"]
    assert cups(svg) == 2


def test_tiled_axes_pass_by_and_target_axes_enter(monkeypatch):
    term = h.typed((h.Axis("rows", 3), h.Axis("columns", 5)))
    assert passing(term @ h.softmax("r [c]"), "softmax", monkeypatch) == (["rows"], ["columns"])
    assert passing(term @ h.softmax("[r] c"), "softmax", monkeypatch) == (["columns"], ["rows"])
    # Tokens meet each other in attention, and not in the feed-forward block.
    assert passing(zoo.get("llama"), "mlp", monkeypatch) == (["batch", "tokens"], ["width"])
    assert passing(zoo.get("llama"), "self_attn", monkeypatch) == (["batch"], ["tokens", "width"])


def test_weights_are_side_inputs():
    svg = h.draw(h.linear(4, 8, bias=True, name="up") @ h.elementwise("gelu") @ h.linear(8, 4, name="down"))
    assert labels(svg, "box") == ["linear", "gelu", "linear"]
    assert labels(svg, "weight") == ["up + bias", "down"]


def test_formulas_spell_out_symbolic_sizes_and_tell_weights_apart():
    assert labels(h.draw(h.typed("d") @ h.scale("d", -0.5)), "box") == ["x·pow(d, −1/2)"]
    svg = h.draw((h.parameter("a", a=2, name="first") * h.parameter("a", a=3, name="second")) @ h.concat())
    assert labels(svg, "box") + labels(svg, "weight") == ["cat(w₁, w₂)", "w₁: first", "w₂: second"]


def test_each_draw_is_marked():
    noise = h.typed((4, 6)) @ h.dropout(0.25)
    assert labels(h.draw(noise @ (0, 0)), "random") == ["bernoulli"]
    assert labels(h.draw((0, 0) @ (noise * noise)), "random") == ["bernoulli"] * 2
    assert "p = 0.75" in texts(h.draw(noise))


def test_an_additive_mask_is_tagged_with_what_it_lets_through():
    x = b.argument(0, (4, 4))
    i, j = h.index.positions(x.shape)
    zero = b.constant(0, "float32", x.shape)
    for mask in (b.where(b.holds(x.shape, i - j), zero, -np.inf), b.where(b.holds(x.shape, j - i - 1), -np.inf, zero)):
        svg = h.draw(h.Hypergraph((x.wire,), (b.add(x, mask),)))
        assert labels(svg, "box") + labels(svg, "fixed") == ["x + mask", "i ≥ j"]


def test_slices_say_what_they_take():
    assert {"[0:2]", "[2:8]"} <= set(texts(h.draw(h.split(2, 6))))


def test_layers_fold_and_each_kind_is_opened_once():
    term = zoo.get("deepseek_v3", layers=7, dense_layers=2)
    assert labels(h.draw(term, depth=0), "module")[::3] == ["model.layers.0–1", "model.layers.2–6"]
    assert titles(h.draw(term, depth=0)) == []
    assert titles(h.draw(term, depth=1)) == ["model.layers.0–1", "model.layers.2–6"]
    whole = h.draw(term)
    assert [t for t in titles(whole) if "attn" in t] == ["model.layers.0.self_attn"]
    assert {"×2", "×5", "and likewise model.layers.2.self_attn"} <= set(texts(whole))
    assert titles(h.draw(term, module="model.layers.3.self_attn")) == ["model.layers.3.self_attn"]
    assert labels(h.draw(zoo.get("llama"), flat=True), "module") == []


def test_layers_that_alternate_fold_and_those_that_differ_do_not():
    def layer(activation):
        return h.residual(h.linear(4, 4) @ h.elementwise(activation) @ h.linear(4, 4)).repeated(1)

    pair = layer("relu") @ layer("tanh")
    assert {"layers.0–5", "×3, of 2 layers"} <= set(texts(h.draw(pair @ pair @ pair)))
    odd = h.draw(layer("relu") @ layer("relu") @ layer("gelu") @ layer("relu"), depth=0)
    assert list(dict.fromkeys(labels(odd, "module"))) == ["layers.0–1", "layers.2", "layers.3"]


def test_layers_with_their_own_slices_of_a_cache_fold():
    term = parallel_block.model(cache="extend").sized(**{**parallel_block.SMALL, "layers": 4, "past": 5})
    assert {"×4", "cat(x₁, x₂, x₃, x₄)"} <= set(texts(h.draw(term, depth=0)))


def test_a_mark_splits_the_layers_and_opens_only_the_way_to_it():
    graph = zoo.get("llama", layers=5).graph()
    wire = graph.activations["model.layers.2.mlp.up_proj"][0].wire
    svg = h.draw(graph, marked=[wire])
    assert titles(svg) == ["model.layers.2", "model.layers.2.mlp"]
    assert labels(svg, "marked") == ["model.layers.2", "mlp", "linear"]
    assert {"model.layers.0–1", "model.layers.3–4"} <= set(texts(svg))


def test_a_loop_is_a_frame_that_says_what_it_holds():
    svg = h.draw(streamed_sum(), axes={"rows": 8, "terms": 256})
    (frame,) = (item for item in items(svg) if item.style == "frame")
    inside = [item.text for item in items(svg) if item.tag == "text" and frame.holds(item)]
    assert inside[:2] == ["for part in range(0, 256, 32):", "in fast memory: s [8], tiles up to [8×32]"]
    assert {"terms 32", "exp", "Σ", "s + x", "next s"} <= set(inside)
    assert "terms 256" in set(texts(svg)) - set(inside)


def test_a_recurrence_reads_its_state_by_a_line():
    x, first = b.argument(0, (5, 4)), b.argument(1, (4,))
    loop = ops.Scan("t", (0,), (5,), 1, 1)
    mixed = b.einsum([(b.carry(loop, 0, first), "i"), (b.weight("w", (4, 4)), "oi")], "o")
    state = b.pointwise("tanh", b.add(mixed, x.select(0, loop.start.ix)))
    svg = h.draw(h.Hypergraph((x.wire, first.wire), tuple(b.scan(loop, [first], [state], [state.insert(0)]))))
    assert labels(svg, "carry") == ["h", "next h"]
    assert {"for t in range(5):", "tanh(x + y)"} <= set(texts(svg))
    assert not faults(svg)


MODELS = {
    **{name: zoo.get(name) for name in zoo.NAMES},
    "dropout": transformer.model(rate=0.1).sized(**transformer.SMALL),
    "cache": parallel_block.model(cache="extend").sized(**parallel_block.SMALL, past=5),
    "symbolic": h.einsum("q h d, x h d -> h q x") @ h.causal_mask() @ h.softmax(),
    "three operands": h.einsum("i k, j k, l k -> i j l"),
    "wiring": h.typed((2, 3)) @ (0, 1, 0) @ (h.view("a b -> b a") * h.rearrange((1,), 2)),
    "no input": h.constant(2) * h.parameter("a", a=3),
    "loop": streamed_sum(),
    "nothing": h.Hypergraph((), ()),
}


@pytest.mark.parametrize("name", MODELS)
def test_no_text_overlaps(name):
    assert not faults(h.draw(MODELS[name]))
    assert not faults(h.draw(MODELS[name], flat=True, width=700))


def test_the_overlap_check_can_fail():
    svg = h.draw(zoo.get("attention"))
    assert faults(re.sub(r'transform="[^"]*"', "", svg))


def test_wide_diagrams_go_on_in_rows():
    chain = h.typed((4,)) @ (h.linear(4, 4) @ h.softmax()).repeated(20)
    svg = h.draw(chain, flat=True, width=600)
    assert int(ElementTree.fromstring(svg).get("width")) <= 600
    assert labels(svg, "box") == ["linear", "softmax"] * 20
    assert texts(svg).count("(1)") == 2


@pytest.mark.parametrize("name", ["attention", "llama", "standard_block", "transformer"])
def test_planar_models_have_no_crossing(name, monkeypatch):
    for columns, links in arrangement(zoo.get(name), monkeypatch, width=3000):
        assert ordering._Order(columns, links).crossings() < 1


@pytest.mark.parametrize("name", HOSTILE, ids=range(len(HOSTILE)))
def test_names_stay_text(name):
    block = (h.linear(h.Axis(name, 4), 4, name=name) @ h.softmax() @ h.linear(4, 4) @ h.softmax()).named(name)
    graph = (block @ block.repeated(2, name)).graph()
    call = h.graph.Wire(ops.Opaque(name, "[]", (graph.outputs[0].type,)), graph.outputs)
    origins = {**graph.origins, call: Origin(name, "", name)}
    graph = dataclasses.replace(
        graph, outputs=(call.array,), origins=origins, meta={**graph.meta, "input_names": [name]}
    )
    svg = h.draw({name: graph})
    elements = list(ElementTree.fromstring(svg.encode()).iter())
    assert {e.tag.removeprefix(SVG) for e in elements} <= {
        "svg",
        "style",
        "g",
        "title",
        "text",
        "path",
        "rect",
        "circle",
    }
    assert not any(key.startswith("on") for e in elements for key in e.attrib)
    assert sum(words.startswith(name[:3]) for words in texts(svg)) >= 6
    assert not faults(svg)


def test_tips_leave_out_folders():
    graph = h.softmax().graph()
    origins = {graph.outputs[0].wire: Origin("softmax", "", "/home/someone/model.py:7")}
    svg = h.draw(dataclasses.replace(graph, origins=origins))
    assert "softmax (model.py:7)" in svg and "someone" not in svg


@pytest.mark.parametrize("seed", range(60))
def test_formulas_say_what_is_computed(seed):
    chance = np.random.default_rng(seed)
    inputs = [b.argument(k, (5,), "float64") for k in range(3)]

    def grown(depth):
        if not depth:
            return inputs[chance.integers(3)]
        x, y = grown(depth - 1), grown(chance.integers(depth))
        factor = [Fraction(1, 8), Fraction(-5, 2), Fraction(10, 9), -1, snap(8**-0.5)][chance.integers(5)]
        choices = [b.add(x, y), b.sub(x, y), b.mul(x, y), b.div(x, y), b.mul(x, x), b.mul(x, factor), b.add(x, factor)]
        return [*choices, b.pointwise("recip", x), b.pointwise("tanh", x)][chance.integers(9)]

    graph = h.Hypergraph(tuple(x.wire for x in inputs), (grown(3),))
    formula = Formula(Subject(graph, (), {}, Colours()), [w for w in graph.wires if w.operands], lambda x: x.wire, "")
    values = list(chance.uniform(0.5, 2, (3, 5)))
    code = re.sub(r"√(\d+)", r"(\1**.5)", formula.text).translate({0x2212: "-", 0xB7: "*", 0xB2: "**2", 0xB3: "**3"})
    for mark, wire in zip(MARKS, formula.sources, strict=False):
        code = code.replace(mark, f"x[{wire.op.name}]")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(eval(code, {"x": values, "tanh": np.tanh}), h.evaluate(graph, values)[0], 1e-7, 1e-9)


@pytest.mark.parametrize(
    "value, shown",
    [
        (1e-6, "1e−6"),
        (0.9, "0.9"),
        (2.5, "2.5"),
        (1 / 4096, "1/4096"),
        (128**-0.5, "1/√128"),
        (-np.inf, "−∞"),
        (1e4, "10000"),
    ],
)
def test_numbers(value, shown):
    assert number(snap(value)) == shown


def test_themes():
    term = h.softmax()
    assert "prefers-color-scheme:dark" in h.draw(term)
    light, dark = (h.draw(term, theme=theme) for theme in ("light", "dark"))
    assert "@media" not in light + dark
    assert ".paper{fill:#ffffff}" in light and ".paper{fill:#0d1117}" in dark


@pytest.mark.parametrize(
    "options, message",
    [
        ({"depth": -1}, "0 or more"),
        ({"width": 5}, "at least 300"),
        ({"theme": "sepia"}, "auto, light, dark"),
        ({"axes": ["tokens"]}, "names to sizes"),
        ({"module": "model.layers.9"}, "model.layers.0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(h.RewriteError, match=message):
        h.draw(zoo.get("llama"), **options)


def test_notebooks_show_terms_and_graphs_or_say_why_not():
    term = zoo.get("attention")
    assert term._repr_svg_() == term.graph()._repr_svg_() == h.draw(term)
    assert "give values for the settings depth" in " ".join(texts(h.softmax().repeated("depth")._repr_svg_()))
    with pytest.raises(h.RewriteError, match=r"rewrite\.draw"):
        h.draw(len)


def test_a_drawing_needs_no_torch_and_is_the_same_in_every_process():
    code = "import sys, hypergraph; from rewrite import zoo; text = hypergraph.draw(zoo.get('mixture_of_experts'))\n"
    code += "assert 'torch' not in sys.modules; sys.stdout.buffer.write(text.encode())"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert printed.decode() == h.draw(zoo.get("mixture_of_experts"))
