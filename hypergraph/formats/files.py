"""Reading text as people save it, and writing a file whole or not at all."""

from __future__ import annotations

import codecs
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from hypergraph.errors import FormatError, RewriteError

MAX_BYTES = 256 << 20
MAX_DEPTH = 200

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | os.PathLike[str], limit: int = MAX_BYTES) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with any line ends made `\\n`."""
    try:
        with open(path, "rb") as file:
            large = os.fstat(file.fileno()).st_size > limit
            data = b"" if large else file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise FormatError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if large or len(data) > limit:
        raise FormatError(f"{path} is too large: the limit is {limit:,} bytes")
    unmarked = json.detect_encoding(data)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), unmarked)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise FormatError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text (byte {error.start}: {error.reason}). "
            "Save it as UTF-8."
        ) from None
    if not text.strip():
        raise FormatError(f"{path} is empty")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | os.PathLike[str]) -> Any:
    return parse_json(read_text(path), str(path))


def parse_json(text: str, where: str) -> Any:
    if (depth := _depth(text)) > MAX_DEPTH:
        raise FormatError(f"{where} is too deep: it nests {depth:,} levels, and the limit is {MAX_DEPTH}")
    try:
        return json.loads(text, object_pairs_hook=_distinct)
    except json.JSONDecodeError as error:
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise FormatError(f"{where} is truncated: the JSON stops unfinished at line {error.lineno}") from None
        raise FormatError(f"{where} is not JSON: {error.msg} at line {error.lineno}, column {error.colno}") from None
    except ValueError as error:
        raise FormatError(f"{where} cannot be read: {error}") from None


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


def _depth(text: str) -> int:
    """Counted before parsing, as the parser recurses."""
    bare = re.sub(r'"[^"]*"', "", text.replace("\\\\", "").replace('\\"', ""))
    marks = np.frombuffer(bare.encode(errors="replace").translate(None, _NOT_BRACKETS), np.uint8)
    steps = np.where((marks == ord("[")) | (marks == ord("{")), np.int8(1), np.int8(-1))
    return int(np.cumsum(steps, dtype=np.int32).max(initial=0))


_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key[:60]!r} occurs twice in one object")
            seen.add(key)
    return result
