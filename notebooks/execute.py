"""Run the notebooks and save them with their outputs: `make notebooks`, or name some of them."""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))
_CELL_FILE = re.compile(r"[^\s(]*ipykernel_\d+[/\\]\d+\.py:")


def executed(path: Path) -> nbformat.NotebookNode:
    """A notebook run afresh in an empty folder. The kernel names a temporary file for each cell, which is left out."""
    notebook = nbformat.read(path, 4)
    with tempfile.TemporaryDirectory() as folder:
        sockets = {"transport": "ipc", "ip": f"{folder}/kernel"} if os.name == "posix" else {}
        place = {"config": Config(KernelManager=sockets), "resources": {"metadata": {"path": folder}}}
        NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True, **place).execute()
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        for texts in (output, output.get("data", {})):
            texts.update({k: _CELL_FILE.sub("line ", v) for k, v in texts.items() if isinstance(v, str)})
    return notebook


if __name__ == "__main__":
    for notebook_path in map(Path, sys.argv[1:] or NOTEBOOKS):
        nbformat.write(executed(notebook_path), notebook_path)
        print(f"saved {notebook_path.name}")
