"""The results of searches on disk. They are never trusted: what is read goes through the checker again."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

import hypergraph
import rules
from hypergraph.errors import RewriteError
from hypergraph.formats.table import Reader, Writer
from hypergraph.graph import Hypergraph
from hypergraph.wire import Array, Wire
from rewrite.optimising import store
from rewrite.optimising.candidates import Candidate
from rules.proof import Induction, Lemma


@cache
def _version() -> str:
    """Changes with any line of the project's code, so that no release reads another's entries."""
    digest = hashlib.sha256(torch.__version__.encode())
    for package in (Path(hypergraph.__path__[0]), Path(rules.__path__[0]), Path(__file__).parents[1]):
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class SearchResult:
    """What one search found."""

    candidates: tuple[Candidate, ...] = ()
    lines: tuple[tuple[str | Wire, ...], ...] = ()
    for_gradients: tuple[tuple[Wire, Array], ...] = ()
    timed_out: bool = False

    def notes(self, graph: Hypergraph) -> list[str]:
        return ["".join(x if isinstance(x, str) else str(graph.origin(x)) for x in line) for line in self.lines]


def load(key: str) -> SearchResult | None:
    """None if the entry is missing or damaged."""
    if (stored := store.read(_version() + key)) is None:
        return None
    root, rows = stored
    try:
        return Reader(rows, (SearchResult, Candidate, Lemma, Induction), trusted=True).get(root, SearchResult)
    except RewriteError:
        return None


def save(key: str, result: SearchResult) -> list[str]:
    """Returns a note if that fails."""
    writer = Writer()
    return _stored(key, lambda: [writer.add(result), writer.rows])


def load_choice(key: str) -> int:
    """Which of some forms was timed to be fastest, or -1 if that is not known."""
    stored = store.read(_version() + key)
    return stored if isinstance(stored, int) else -1


def save_choice(key: str, choice: int) -> list[str]:
    return _stored(key, lambda: choice)


def _stored(key: str, value: Callable[[], object]) -> list[str]:
    try:
        store.write(_version() + key, value())
    except RewriteError as error:
        return [f"not cached: {error}. Set REWRITE_CACHE_DIR to a folder that can be written."]
    return []
