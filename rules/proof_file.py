"""Proofs as versioned JSON. Reading one runs no code and does not check it: `rules.checker` does that."""

from __future__ import annotations

import json
import os

from hypergraph.errors import FormatError
from hypergraph.formats.files import read_json, write_text
from hypergraph.formats.table import Reader, Writer
from rules.proof import Axiom, Fact, Induction, Instance, Lemma, Proof, ProofError

FORMAT = "hypergraph-rewrite/proof"
VERSION = 1

_RECORDS = (Proof, Lemma, Induction, Instance, Axiom, Fact)


def save(proof: Proof, path: str | os.PathLike[str]) -> None:
    writer = Writer()
    head = json.dumps({"format": FORMAT, "version": VERSION, "proof": writer.add(proof)})
    rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in writer.rows)
    write_text(path, f'{head[:-1]}, "rows": [\n{rows}\n]}}\n')


def load(path: str | os.PathLike[str]) -> Proof:
    """A file that cannot be opened raises `FormatError`, and one that is damaged or foreign `ProofError`."""
    if not os.path.isfile(path):
        raise FormatError(f"there is no proof file at {path}")
    try:
        content = read_json(path)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise FormatError("it is not a proof file. `rewrite prove -o FILE` writes one")
        if type(content.get("version")) is not int or content["version"] != VERSION:
            found = str(content.get("version"))[:20]
            raise FormatError(f"it has version {found}, and this release reads version {VERSION}. Prove it again")
        return Reader(content.get("rows"), _RECORDS).get(content.get("proof"), Proof)
    except FormatError as error:
        raise ProofError(f"{path} is rejected: {error}") from None
