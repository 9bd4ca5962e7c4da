"""The project's own JSON for terms and hypergraphs: a header, and a table of `formats.table`."""

from __future__ import annotations

import json
from typing import Any

from hypergraph.errors import FormatError
from hypergraph.formats.table import Reader, Writer
from hypergraph.graph import Hypergraph
from hypergraph.terms.term import RECORDS, Term

VERSION = 1
FORMATS: dict[str, type] = {"hypergraph-rewrite/term": Term, "hypergraph-rewrite/hypergraph": Hypergraph}


def write(model: Term | Hypergraph) -> str:
    """One row a line, so that files compare well."""
    writer = Writer()
    name = next(name for name, kind in FORMATS.items() if isinstance(model, kind))
    header = json.dumps({"format": name, "version": VERSION, "root": writer.add(model)})
    rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in writer.rows)
    return f'{header[:-1]}, "rows": [\n{rows}\n]}}\n'


def read(document: dict[str, Any]) -> Term | Hypergraph:
    name, version = str(document["format"]).lower(), document.get("version")
    if name not in FORMATS:
        raise FormatError(f"its format is {name[:60]!r}, which is not that of a term or a hypergraph")
    if type(version) is not int or version != VERSION:
        raise FormatError(f"it has version {version!r:.20}, but this release reads version {VERSION}")
    model: Term | Hypergraph = Reader(document.get("rows"), RECORDS).get(document.get("root"), FORMATS[name])
    return model
