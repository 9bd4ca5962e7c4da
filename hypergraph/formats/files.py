"""Reading text and JSON, and writing a file whole or not at all."""

from __future__ import annotations

import io
import json
import math
import os
import secrets
from pathlib import Path
from typing import Any

from hypergraph.errors import FormatError, RewriteError

MAX_BYTES = 256 << 20


def read_text(path: str | os.PathLike[str], limit: int = MAX_BYTES) -> str:
    """UTF-8, with any line ends made `\\n`."""
    try:
        return io.TextIOWrapper(io.BytesIO(_read(path, limit)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise _undecodable(str(path), error) from None


def read_json(path: str | os.PathLike[str]) -> Any:
    return parse_json(_read(path, MAX_BYTES), str(path))


def parse_json(content: str | bytes, where: str) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_distinct)
    except RecursionError:
        raise FormatError(f"{where} is too deep: its lists or objects nest too far") from None
    except UnicodeDecodeError as error:
        raise _undecodable(where, error) from None
    except json.JSONDecodeError as error:
        if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
            raise FormatError(f"{where} is truncated: the JSON stops unfinished at line {error.lineno}") from None
        raise FormatError(f"{where} is not JSON: {error.msg} at line {error.lineno}, column {error.colno}") from None
    except ValueError as error:
        raise FormatError(f"{where} cannot be read: {error}") from None


def jsonable(value: Any) -> Any:
    """JSON has no infinities, NaNs or complex numbers, so those become text."""
    if isinstance(value, list):
        return [*map(jsonable, value)]
    return (
        str(value) if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)) else value
    )


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{secrets.token_hex(8)}.tmp"
    try:
        try:
            if target.exists() and not target.is_file():
                # Renaming would put a file in the place of a pipe or a device.
                target.write_text(text, encoding="utf-8")
                return
            with open(draft, "x", encoding="utf-8", newline="\n") as file:
                file.write(text)
            os.replace(draft, target)
        finally:
            if draft.exists():
                draft.unlink()
    except OSError as error:
        raise RewriteError(f"cannot write {path}: {error.strerror or error}") from None


def _read(path: str | os.PathLike[str], limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            large = os.fstat(file.fileno()).st_size > limit
            data = b"" if large else file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise FormatError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if large or len(data) > limit:
        raise FormatError(f"{path} is too large: the limit is {limit:,} bytes")
    if not data.strip():
        raise FormatError(f"{path} is empty")
    return data


def _undecodable(where: str, error: UnicodeDecodeError) -> FormatError:
    return FormatError(f"{where} is not UTF-8 text (byte {error.start}: {error.reason}). Save it as UTF-8.")


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key[:60]!r} occurs twice in one object")
            seen.add(key)
    return result
