"""`rewrite compare`."""

import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from rewrite.cli import main

MODELS = """
import torch
from cut_models import Cut, mixed, same

plain = Cut(same, g=lambda s: s[0])
rotated = Cut(mixed, g=lambda s: (s[0] + s[1]) / 2)
narrow = Cut(lambda x: x[:1], g=lambda s: s[0])
noisy = Cut(lambda x: (x + torch.randn_like(x)))
diagonal = [torch.tensor([t, t]) for t in (0.0, 1.0)]

def twice(x):
    return torch.cat([x, x])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("m.py").write_text(MODELS)


def run(right, *options, left="plain", shape="f32[2]"):
    return CliRunner().invoke(main, ["compare", f"m.py:{left}", f"m.py:{right}", "--input", shape, *options])


def test_the_report():
    result = run("rotated", "--cut", "q")
    assert result.exit_code == 0 and "T = [[1, 1], [1, -1]]" in result.stdout
    assert run("rotated", "--cut", "q,q.0", "--json", "-o", "out.json").stdout == ""
    facts = json.loads(Path("out.json").read_text())
    assert [found["status"] for found in facts.values()] == ["different", "different", "equal", "equal", "different"]
    assert facts["shadow"]["T"] == [[1, 1], [1, -1]] and facts["marked"]["witness"]["distance"] == 1


def test_exit_codes():
    assert run("narrow").exit_code == 0
    assert run("narrow", "--cut", "q").exit_code == 1
    assert run("narrow", "--cut", "q", "--on", "m.py:diagonal").exit_code == 0
    assert run("narrow", "--cut", "q", "--prefix", "m.py:twice", shape="f32[1]").exit_code == 0
    assert run("rotated", "--cut", "q", "--require", "marked").exit_code == 1
    assert run("noisy", "--cut", "q", left="noisy").exit_code == 3


@pytest.mark.parametrize("options", [("--cut", "nothing"), ("--cut", "q,q,q"), ("--mark", "x"), ("-o", "m.py")])
def test_bad_input(options):
    result = run("rotated", *options)
    assert result.exit_code == 2 and not result.stdout and Path("m.py").read_text() == MODELS
