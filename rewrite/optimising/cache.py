"""The results of searches on disk. They are never trusted: what is read goes through the checker again."""

from __future__ import annotations

import hashlib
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
from rewrite.optimising.exploring import Candidate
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
    trials: tuple[tuple[str, str], ...] = ()
    """The digests of the graphs that ran as the original does, each with what was run."""

    def notes(self, graph: Hypergraph) -> list[str]:
        return ["".join(x if isinstance(x, str) else str(graph.origin(x)) for x in line) for line in self.lines]


class SearchCache:
    """The place of one entry. With no key, it lives in memory alone."""

    def __init__(self, key: str | None) -> None:
        self._key, self.result = key and _version() + key, SearchResult()

    def load(self) -> bool:
        if not self._key or (stored := store.read(self._key)) is None:
            return False
        try:
            self.result = Reader(stored[1], (SearchResult, Candidate, Lemma, Induction), trusted=True).get(
                stored[0], SearchResult
            )
        except RewriteError:
            return False
        return True

    def save(self) -> list[str]:
        """Returns a note if that fails."""
        try:
            if self._key:
                writer = Writer()
                store.write(self._key, [writer.add(self.result), writer.rows])
        except RewriteError as error:
            return [f"not cached: {error}. Set REWRITE_CACHE_DIR to a folder that can be written."]
        return []
