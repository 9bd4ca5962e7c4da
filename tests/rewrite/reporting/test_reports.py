"""Reports, drawings of torch models, and the commands that write them."""

import base64
import dataclasses
import html
import json
import re

import pytest
import torch
from click.testing import CliRunner
from pictures import faults, labels, texts

import rewrite
from hypergraph.graph import Origin
from rewrite.cli import main
from rewrite.proving.verdict import Verdict, Where
from rewrite.reporting import steps


def pictures(page):
    return re.findall(r"(?s)<svg .*?</svg>", page)


def words(page):
    return html.unescape(re.sub(r"(?s)<svg .*?</svg>|<style>.*?</style>|<[^>]*>", "", page))


def test_a_form_has_both_sides_each_law_and_the_source(tiled, tmp_path):
    page = rewrite.report(tiled, tmp_path / "x.html")
    assert (tmp_path / "x.html").read_text("utf-8") == page
    plot, before, after, *steps = pictures(page)
    assert {"original", "this form", "predicted time", "predicted peak memory"} <= set(texts(plot))
    assert "softmax" in texts(before) and "next m" in texts(after)
    assert all(step.law in words(page) for step in tiled.proof.steps)
    assert steps and all('class="marked"' in left + right for left, right in zip(steps[::2], steps[1::2], strict=True))
    assert tiled.source in words(page)
    assert not [fault for picture in pictures(page) for fault in faults(picture)]


def test_the_plot_puts_each_form_where_its_cost_says(forms):
    plot = pictures(rewrite.report(forms))[0]
    points = [tuple(map(float, found)) for found in re.findall(r'<circle [^>]*cx="(\S+)" cy="(\S+)"', plot)]
    costs = [forms[0].original_cost, *(form.cost for form in forms)]
    assert len(points) == len(costs) > 2
    for (x, y), cost in zip(points, costs, strict=True):
        for (other_x, other_y), other in zip(points, costs, strict=True):
            assert x < other_x or cost.peak_bytes > 0.95 * other.peak_bytes
            assert y > other_y or cost.seconds > 0.95 * other.seconds


def test_a_refutation_marks_the_fault_on_both_sides(refuted, hostile):
    page = rewrite.report(refuted, title=hostile)
    left, right = pictures(page)
    assert (labels(left, "marked")[-1], labels(right, "marked")[-1]) == ("tanh", "sigmoid")
    assert "return torch.sigmoid(x)  # <b>the fault</b>" in words(page)
    assert hostile in words(page)
    assert not re.search("<script|<img|<b>the", page)


def test_a_proof_shows_its_steps_and_what_it_rests_on(proved):
    page = rewrite.report(proved)
    assert proved.status == "equal" and proved.proof.steps
    assert "<mark>" in page and len(pictures(page)) >= 4
    assert all(line in words(page) for line in proved.assumptions)


def test_an_unknown_verdict_quotes_no_file_that_has_not_run(refuted, tmp_path):
    (tmp_path / "private.py").write_text("a private line\n")
    origin = Origin("add", "", f"{tmp_path / 'private.py'}:1")
    where = dataclasses.replace(refuted.counterexample.where, left=origin)
    page = rewrite.report(Verdict("unknown", "out of time", suspect=where))
    assert "not shown equal" in page and len(pictures(page)) == 2 and "a private line" not in page
    assert not pictures(rewrite.report(Verdict("unknown", "out of time", suspect=Where(origin, origin))))


@pytest.mark.parametrize("result", [[], None, torch.nn.ReLU()])
def test_only_results_have_reports(result):
    with pytest.raises(rewrite.RewriteError, match="prove or precision"):
        rewrite.report(result)


def test_results_show_themselves_in_notebooks(tiled, refuted, proved):
    def images(result):
        cell = result._repr_html_()
        assert words(cell).startswith(str(result))
        return [base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]*)"', cell)]

    assert ["next m" in texts(image) for image in images(tiled)] == [True]
    assert [labels(image, "marked")[-1] for image in images(refuted)] == ["tanh", "sigmoid"]
    assert images(proved) == []
    (step,) = steps(tiled.proof, "spell out")
    assert [set(labels(image, "marked")) >= {"softmax"} for image in images(step)] == [True, False]


def test_a_captured_llama_folds_into_its_modules(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(num_hidden_layers=3, use_cache=False, attn_implementation="eager")
    with torch.device("meta"):
        model, tokens = transformers.LlamaModel(config).eval(), torch.zeros(1, 512, dtype=torch.long)
    svg = rewrite.draw(model, (tokens,), axes={"tokens": 512}, path=tmp_path / "x.svg")
    assert (tmp_path / "x.svg").read_text("utf-8") == svg
    assert {"input_ids", "tokens 512", "layers.0–2", "×3", "layers.0.self_attn", "q_proj", "softmax"} <= set(texts(svg))
    assert not faults(svg)


def test_running_statistics_are_tags():
    svg = rewrite.draw(torch.nn.BatchNorm1d(4), (torch.randn(3, 4),))
    assert {"new running_mean", "new running_var"} <= set(labels(svg, "carry"))
    assert not faults(svg)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text("def f(x):\n    return x.exp().sum(1)\ndef g(x):\n    return x.sum(1).exp()\n")
    return lambda line: CliRunner().invoke(main, line.split())


def test_the_draw_command(run, tmp_path):
    assert run("draw zoo:deepseek_v3 -o x.svg").exit_code == 0
    svg = (tmp_path / "x.svg").read_text("utf-8")
    assert {"model.layers.3–60", "×58", "experts 256"} <= set(texts(svg))
    assert not faults(svg)
    printed = run("draw m.py:f --input f32[rows,5] --size rows=3 --axis terms=5").stdout
    assert {"rows 3", "terms 5", "Σ"} <= set(texts(printed))
    assert json.loads(run("draw zoo:attention --json").stdout)["svg"].startswith("<svg")


@pytest.mark.parametrize(
    "line, code, found",
    [
        ("optimize m.py:f", 0, "The generated source"),
        ("forms m.py:f", 0, "predicted peak memory"),
        ("prove m.py:f m.py:f", 0, "the same graph"),
        ("prove m.py:f m.py:g", 1, "The first operations that diverge"),
    ],
)
def test_commands_write_reports(run, tmp_path, line, code, found):
    result = run(f"{line} --input f32[3,5] --report x.html --json")
    assert result.exit_code == code and json.loads(result.stdout)
    assert found in (tmp_path / "x.html").read_text("utf-8")


@pytest.mark.parametrize(
    "line, message",
    [
        ("draw zoo:attention -o x.png", "writes SVG"),
        ("draw zoo:attention --axis tokens=many", "needs a size"),
        ("draw zoo:attention --module nowhere", "no operator lies in"),
        ("optimize m.py:f --report m.py", "--report m.py would overwrite"),
        ("optimize m.py:f --report x -o x", "its own file"),
        ("prove m.py:f m.py:g --report missing/x.html", "no folder"),
    ],
)
def test_bad_input(run, line, message):
    result = run(line)
    assert result.exit_code == 2 and message in result.stderr
