"""Every Python example in the README and the manual runs as written."""

import re
import runpy
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # Dataclasses and pickle look a class's module up by name.
    module = types.ModuleType(f"example_{page.stem.replace('-', '_')}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in BLOCK.finditer(text):
        # The blank lines give each statement its line number on the page.
        code = "\n" * text.count("\n", 0, block.start(2)) + re.sub(f"(?m)^{block[1]}", "", block[2])
        exec(compile(code, str(page), "exec"), vars(module))


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
        for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_the_tables_of_rules_and_operators_are_up_to_date():
    text = (ROOT / "docs" / "laws.md").read_text("utf-8")
    assert runpy.run_path(str(ROOT / "docs" / "tables.py"))["updated"](text) == text, "run python docs/tables.py"


def test_the_tour_shows_what_its_examples_print():
    text = (ROOT / "docs" / "tour.md").read_text("utf-8")
    assert runpy.run_path(str(ROOT / "docs" / "tables.py"))["with_outputs"](text) == text, "run python docs/tables.py"
