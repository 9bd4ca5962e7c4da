"""A model's width, heads and layers, measured on a graph with typed edges."""

from __future__ import annotations

import csv
import math
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

import networkx as nx
import numpy as np

from hypergraph.errors import FormatError
from hypergraph.formats.files import parse_json, read_text

MAX_NODES = 4000
"""The singular values are those of a dense matrix."""
MAX_BYTES = 32 << 20

_COLUMNS = {
    "source": ("source", "src", "from", "head", "subject"),
    "target": ("target", "dst", "to", "tail", "object"),
    "type": ("type", "edge_type", "kind", "relation", "dialect", "predicate", "label"),
    "weight": ("weight",),
}
_ROLES = {name: role for role, names in _COLUMNS.items() for name in names}


class Measures(NamedTuple):
    rank: float
    """The exponential of the entropy of the normalised singular values of `diag(√π)·A`."""
    types: int
    diameter: int
    """The longest distance between two connected nodes, whatever the edges' directions."""


def measure(graph: nx.Graph[Any]) -> Measures:
    if not graph.number_of_edges():
        raise FormatError("the graph has no edges")
    if len(graph) > MAX_NODES:
        raise FormatError(f"the graph is too large: it has {len(graph):,} nodes, and the limit is {MAX_NODES:,}")
    place = {node: k for k, node in enumerate(graph)}
    adjacency, types = np.zeros((len(graph), len(graph))), set()
    edges = (
        graph.edges(keys=True, data=True)
        if isinstance(graph, nx.MultiGraph)
        else ((u, v, None, data) for u, v, data in graph.edges(data=True))
    )
    for u, v, key, data in edges:
        kind, weight = _attributes(u, v, key, data)
        types.add(kind)
        adjacency[place[u], place[v]] += weight
        if not graph.is_directed() and u != v:
            adjacency[place[v], place[u]] += weight
    # networkx's own `pagerank` needs scipy.
    out = adjacency.sum(1, keepdims=True)
    walk = np.where(out > 0, adjacency / np.where(out > 0, out, 1), 1 / len(graph))
    pagerank = np.linalg.solve(np.eye(len(graph)) - 0.85 * walk.T, np.full(len(graph), 0.15 / len(graph)))
    values = np.linalg.svd(np.sqrt(pagerank)[:, None] * adjacency, compute_uv=False)
    shares = values[values > 0] / values.sum()
    plain: nx.Graph[Any] = nx.Graph(graph.edges())
    diameter = max(nx.diameter(plain.subgraph(part).copy(), usebounds=True) for part in nx.connected_components(plain))
    return Measures(math.exp(-float(shares @ np.log(shares))), len(types), diameter)


def _attributes(u: Any, v: Any, key: Any, data: Mapping[Any, Any]) -> tuple[str, float]:
    folded = {str(name).lower(): value for name, value in data.items()}
    kinds = [folded[name] for name in _COLUMNS["type"] if folded.get(name) not in (None, "")]
    if not kinds and not isinstance(key, str):
        raise FormatError(f"the edge from {u!r} to {v!r} has no type; give every edge an attribute 'type'")
    try:
        weight = float(folded.get("weight", 1))
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 < weight < 1e100:
        raise FormatError(f"the edge from {u!r} to {v!r} has the weight {folded['weight']!r}, not a positive number")
    return str(kinds[0] if kinds else key).strip().casefold(), weight


def read(path: str | os.PathLike[str]) -> nx.Graph[Any]:
    """GraphML, GML or node-link JSON, by the file's ending. Anything else is a list of directed edges."""
    text, ending = read_text(path, MAX_BYTES), Path(path).suffix.lower()
    graph: nx.Graph[Any]
    try:
        if ending in (".graphml", ".xml"):
            if "<!ENTITY" in text:
                raise FormatError("it declares XML entities, which GraphML does not need")
            graph = nx.parse_graphml(text)
        elif ending == ".gml":
            graph = nx.parse_gml(text, label="id")
        elif ending == ".json":
            document = parse_json(text, "it")
            edges = document["edges" if "edges" in document else "links"]
            graph = nx.MultiDiGraph() if document.get("directed") else nx.MultiGraph()
            graph.add_nodes_from(str(node["id"]) for node in document.get("nodes", ()))
            for edge in edges:
                named = {"type": edge["key"]} if isinstance(edge.get("key"), str) and not _typed(edge) else {}
                graph.add_edges_from([(str(edge["source"]), str(edge["target"]), edge | named)])
        else:
            graph = _edge_list(text)
    except (FormatError, nx.NetworkXException, ParseError, csv.Error, RecursionError, ValueError) as error:
        raise FormatError(f"cannot read the graph {path}: {error}") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise FormatError(f"cannot read the graph {path}: it is not laid out as networkx writes it ({error})") from None
    return graph


def _typed(edge: Mapping[str, Any]) -> bool:
    return any(_ROLES.get(name.lower()) == "type" for name in edge)


def _edge_list(text: str) -> nx.Graph[Any]:
    """Rows of source, target, type and perhaps weight, or of the columns that a header names."""
    lines = ["" if line.startswith("#") else line for line in unicodedata.normalize("NFKC", text).split("\n")]
    sample = [line for line in lines if line.strip()][:50]
    # The separator is the one that cuts the most lines into three or more.
    separator = max("\t;,| ", key=lambda mark: sum(line.count(mark) >= 2 for line in sample))
    lines = [" ".join(line.split()) for line in lines] if separator == " " else lines
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    columns = dict(zip(_COLUMNS, range(4), strict=True))
    for k, (_, cells) in enumerate(rows[:20]):
        found = {_ROLES.get(cell.lower().replace(" ", "_")): n for n, cell in reversed(list(enumerate(cells)))}
        if len(found.keys() - {None}) >= 2 and found.keys() & {"source", "target"}:
            if missing := [role for role in ("source", "target", "type") if role not in found]:
                raise FormatError(f"its header has no column {missing[0]!r}")
            columns = {role: n for role, n in found.items() if role}
            rows = [row for row in rows[k + 1 :] if row[1] != cells]
            break
    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph()
    for number, cells in rows:
        edge = {role: cells[n] for role, n in columns.items() if n < len(cells) and cells[n]}
        if not {"source", "target", "type"} <= edge.keys():
            raise FormatError(f"line {number} needs a source, a target and a type")
        graph.add_edges_from([(edge.pop("source"), edge.pop("target"), edge)])
    return graph
