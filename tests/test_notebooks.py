"""The notebooks run, and are saved with their outputs. Their cells assert what their prose says."""

import json
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
RUNNER = runpy.run_path(str(ROOT / "notebooks" / "execute.py"))
each_notebook = pytest.mark.parametrize("path", RUNNER["NOTEBOOKS"], ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", ())]


@each_notebook
def test_it_runs(path):
    assert any({"image/svg+xml", "text/html"} & set(o.get("data", ())) for o in outputs(RUNNER["executed"](path)))


@each_notebook
def test_it_is_saved_whole_and_small(path):
    text = path.read_text("utf-8")
    notebook = json.loads(text)
    counts = [cell["execution_count"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert outputs(notebook) and not any(o.get("name") == "stderr" or "traceback" in o for o in outputs(notebook))
    assert str(ROOT) not in text and not re.search(r"[\s(\"']/(tmp|home|usr|root)/|ipykernel_", text)
    assert len(text) < 300_000
