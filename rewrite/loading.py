"""Models from files and from the zoo, and back to files.

load("zoo:llama", sizes={"layers": 1})              # also "zoo:llama:published", or preset="published"
load("model.cyb", sizes={"D": 64}, graph="edges.csv")
load("pyncd.json", options={"normalize": "rms"})    # the readings taken are the graph's `assumptions`
save(term, "model.json")                            # or format="pyncd"
build(term, width=64)                               # a trainable nn.Module
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hypergraph import FormatError, Hypergraph, RewriteError, Term, term_from
from hypergraph.formats import cyb, files, native, pyncd
from hypergraph.terms.axes import Size
from rewrite import zoo
from rewrite.zoo import described

if TYPE_CHECKING:
    import networkx as nx
    import torch

__all__ = ["build", "load", "save"]

FORMATS = ("native", "pyncd")


def load(
    path: str | os.PathLike[str],
    *,
    sizes: Mapping[str, Size] | None = None,
    graph: nx.Graph[Any] | str | os.PathLike[str] | None = None,
    options: Mapping[str, object] | None = None,
    preset: str = "small",
) -> Term | Hypergraph:
    """The model in a `.json` or `.cyb` file, or `zoo:NAME`. No code runs.

    `sizes` give values to settings. `graph`, a networkx graph or its file, supplies those of a `.cyb` file.
    `options` choose where a pyncd file is ambiguous, and replace entries of a `.cyb` file. `preset` is for
    a zoo model that names none: commands that only describe a model ask for "published", and those that
    search or run take "small". A count of parameters is that of the graph's `parameters`, without buffers.
    """
    sizes, options = dict(sizes or {}), {name.lower(): value for name, value in (options or {}).items()}
    if Path(path).suffix.lower() == ".cyb":
        with _reading(path):
            architecture = cyb.read(path, {**options, **sizes})
        if graph is None:
            return described.model(architecture)
        from hypergraph.formats import typed_graph  # It imports networkx, which is slow.

        source = typed_graph.read(graph) if isinstance(graph, str | os.PathLike) else graph
        return described.model(architecture, typed_graph.measure(source))
    if graph is not None:
        raise RewriteError(f"a graph supplies the sizes of a .cyb file, which {path} is not")
    if isinstance(path, str) and path.lower().startswith("zoo:"):
        model: Term | Hypergraph = zoo.get(path[4:], preset)
    else:
        document = files.read_json(path)
        with _reading(path):
            if isinstance(document, dict) and "format" in document:
                model = native.read(document)
            elif isinstance(document, dict) and pyncd.holds_term(document):
                model, options = pyncd.read(document, options), {}
            else:
                raise FormatError("it holds neither a term or hypergraph of this project nor a pyncd term")
            if isinstance(model, Term):
                model.aligned()
    if options:
        raise RewriteError(f"{path} has no option {next(iter(options))!r}: only pyncd and .cyb files have options")
    return _sized(model, sizes) if sizes else model


def save(model: Term | Hypergraph, path: str | os.PathLike[str], *, format: str = "native") -> None:
    """Write the project's own JSON, or with `format="pyncd"` dialect C of that. The file is whole or untouched."""
    if format not in FORMATS:
        raise RewriteError(f"there is no format {format!r}; there are: {', '.join(FORMATS)}")
    if not isinstance(model, Term | Hypergraph):
        raise RewriteError(f"only a Term or a Hypergraph can be saved; capture the {type(model).__name__} first")
    if format == "pyncd":
        files.write_text(path, pyncd.write(model if isinstance(model, Term) else term_from(model)))
    else:
        files.write_text(path, native.write(model))


def build(term: Term, /, **sizes: Size) -> torch.nn.Module:
    """A trainable module with initialised weights. Sizes that no weight depends on may stay free."""
    from rewrite.zoo.training import trainable  # It imports torch, which reading a file does not need.

    return trainable(term.graph(**sizes))


@contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except RewriteError as error:
        raise FormatError(str(error) if str(path) in str(error) else f"cannot load {path}: {error}") from None


def _sized(model: Term | Hypergraph, sizes: Mapping[str, Size]) -> Term | Hypergraph:
    term = model if isinstance(model, Term) else term_from(model)
    names = [*term.settings, *term.sizes]
    spelled = {name: [n for n in names if n.lower() == name.lower()] for name in sizes if name not in names}
    term = term.sized(**{s[0] if len(s := spelled.get(name, [])) == 1 else name: size for name, size in sizes.items()})
    return term if isinstance(model, Term) else dataclasses.replace(term.graph(), meta=model.meta)
