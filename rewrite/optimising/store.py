"""JSON values on disk by key, safe under concurrent processes and a kill in mid-write."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from hypergraph.errors import RewriteError
from hypergraph.formats.files import write_text

MOST_BYTES = 512 << 20
"""Beyond this, the entries that were used longest ago are deleted."""


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("REWRITE_CACHE_DIR") or Path(home, "hypergraph-rewrite"))


def _sum(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def read(key: str) -> Any:
    """The JSON value under a key, or None if it is missing or damaged."""
    path = folder() / f"{_sum(key)}.entry"
    try:
        checksum, _, text = path.read_text("ascii").partition("\n")
        value = json.loads(text) if checksum == _sum(key + text) else None
    except (OSError, ValueError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return value


def write(key: str, value: Any) -> None:
    """Other processes see the whole entry or none. Raises `RewriteError` if it cannot be stored."""
    text = json.dumps(value, separators=(",", ":"))
    try:
        folder().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RewriteError(f"cannot make {folder()}: {error.strerror}") from None
    write_text(folder() / f"{_sum(key)}.entry", f"{_sum(key + text)}\n{text}")
    total = 0
    with contextlib.suppress(OSError):  # Another process may be deleting too.
        for path in sorted(folder().glob("*.entry"), key=os.path.getmtime, reverse=True):
            if (total := total + path.stat().st_size) > MOST_BYTES:
                path.unlink()
