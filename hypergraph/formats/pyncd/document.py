"""The containers that a pyncd term comes in, and the records inside them."""

from __future__ import annotations

import re
from typing import Any

from hypergraph.errors import FormatError
from hypergraph.formats.files import parse_json

MAX_DEPTH = 200
MAX_VALUES = 3_000_000
"""In a document once it is expanded."""

_REQUIRED = object()


def holds_term(document: dict[str, Any]) -> bool:
    return "data" in document or any(isinstance(document.get(key), dict) for key in ("compressed", "legacy"))


class Document:
    """The ordinary form of a compressed document, of a display message, or of a bundle of both forms."""

    def __init__(self, value: Any) -> None:
        self.legend = _legend(value)
        """The rows of a display message's legend that give an axis a size."""
        if "data" not in value:
            value = value.get("compressed") or value.get("legacy")
        if isinstance(value, dict) and "uid_repository" not in value and isinstance(value.get("data"), str):
            value = parse_json(value["data"], "the display message's data")
        form = value.get("export_form") if isinstance(value, dict) else None
        if form == "compressed":
            value = _expanded(value)
        elif form not in (None, "uid_references"):
            raise FormatError(f"the export form {str(form)[:60]!r} is unknown")
        if not isinstance(value, dict) or "data" not in value or not isinstance(value.get("uid_repository"), dict):
            raise FormatError("a pyncd document needs a 'uid_repository' object and 'data'")
        self.repository: dict[str, Any] = value["uid_repository"]
        self.data = value["data"]
        self._measure()

    def _target(self, reference: dict[str, Any]) -> Any:
        key = reference["__ref__"]
        if not isinstance(key, int | str) or str(key) not in self.repository:
            raise FormatError(f"the reference {str(key)[:40]} is not in the uid_repository")
        return self.repository[str(key)]

    def _measure(self) -> None:
        """Refuse cycles, and what is too deep or too large. Shared values are measured once."""
        done: dict[int, tuple[int, int]] = {}
        active: set[int] = set()

        def measure(value: Any, depth: int) -> tuple[int, int]:
            if id(value) in active:
                raise FormatError("its references are cyclic: a record contains itself")
            if depth + done.get(id(value), (0, 0))[1] > MAX_DEPTH:
                raise FormatError(f"it is too deep: the limit is {MAX_DEPTH} levels")
            if id(value) not in done:
                active.add(id(value))
                refers = isinstance(value, dict) and "__ref__" in value
                items = [self._target(value)] if refers else value.values() if isinstance(value, dict) else value
                below = [measure(item, depth + 1) for item in items if isinstance(item, dict | list)]
                # An axis or a symbol is read once, however often it is referred to.
                once = refers and Record(self, value).kind.endswith(("Axis", "FreeNumeric"))
                count = len(items) + sum(n for n, _ in below)
                if count > MAX_VALUES:
                    raise FormatError(f"it is too large: it expands to over {MAX_VALUES:,} values")
                done[id(value)] = (1 if once else count, 1 + max((d for _, d in below), default=0))
                active.remove(id(value))
            return done[id(value)]

        measure([self.data, self.repository], 0)


class Record:
    """An object with a `__type__`. Fields are matched by name, and one that is missing or ill-typed is a fault."""

    def __init__(self, document: Document, value: Any) -> None:
        if isinstance(value, dict) and "__ref__" in value:
            value = document._target(value)
        if not isinstance(value, dict) or not isinstance(value.get("__type__"), str):
            raise FormatError(f"expected a record with a '__type__', but found {_described(value)}")
        self.document, self.fields = document, value
        self.kind: str = value["__type__"][:80]

    @property
    def identity(self) -> int:
        uid = self.record("uid").get("_id", int)
        assert isinstance(uid, int)
        return uid

    def get(self, name: str, kind: Any = object, default: Any = _REQUIRED) -> Any:
        value = self.fields.get(name)
        if value is None and default is not _REQUIRED:
            return default
        if value is None or not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            raise FormatError(f"the field {name!r} of a {self.kind} cannot be {_described(value)}")
        return value

    def record(self, name: str) -> Record:
        return Record(self.document, self.get(name))

    def records(self, name: str) -> list[Record]:
        return [Record(self.document, item) for item in self.get(name, list)]

    def member(self, name: str) -> str:
        """The name of an enumeration's member."""
        return str(self.get(name, dict).get("name"))

    def text(self, name: str) -> str:
        """A `DynamicName` or a LaTeX title, as a plain name."""
        value = self.fields.get(name)
        if isinstance(value, dict):
            inner = Record(self.document, value)
            return "_".join(filter(None, [inner.text("body"), inner.text("subscript")]))
        return plain_name(value)

    def unknown(self, role: str) -> FormatError:
        return FormatError(f"the kind {self.kind!r} is not {role} that this reader knows")


def plain_name(latex: object) -> str:
    words = re.sub(r"\\(text|math|operatorname)[a-z]*", "", latex[:200]) if isinstance(latex, str) else ""
    return "_".join(re.findall(r"[^\W_]+", words))


def _legend(message: dict[str, Any]) -> list[dict[str, Any]]:
    auxiliary = message.get("auxiliary")
    rows = auxiliary.get("legend") if isinstance(auxiliary, dict) else None
    sized = (
        [row for row in rows if isinstance(row, dict) and row.get("size") is not None] if isinstance(rows, list) else []
    )
    for row in sized:
        if type(row["size"]) is not int or row["size"] < 1 or not isinstance(row.get("uids") or [], list):
            raise FormatError(
                f"the legend's row for {str(row.get('text'))[:40]!r} needs a positive size and a list of uids"
            )
    return sized


def _described(value: Any) -> str:
    return "missing or null" if value is None else f"a JSON {type(value).__name__}"


def _expanded(document: dict[str, Any]) -> Any:
    """Shared values stay shared, so this takes linear time whatever the expansion."""
    if document.get("version") != 1:
        raise FormatError(f"the compressed form has version {str(document.get('version'))[:20]}; only 1 is known")
    values: list[Any] = []

    def earlier(position: Any) -> Any:
        if type(position) is not int or not 0 <= position < len(values):
            raise FormatError(f"compressed value {len(values)} is cyclic or dangling: it must refer to earlier ones")
        return values[position]

    entries = document.get("value_repository")
    for entry in entries if isinstance(entries, list) else ():
        match entry:
            case [0, scalar] if not isinstance(scalar, list | dict):
                values.append(scalar)
            case [1, list(items)]:
                values.append([earlier(item) for item in items])
            case [2, list(items)] if len(items) % 2 == 0:
                keys = [earlier(item) for item in items[::2]]
                if not all(isinstance(key, str) for key in keys) or len(set(keys)) != len(keys):
                    raise FormatError(f"the keys of compressed value {len(values)} are not distinct strings")
                values.append(dict(zip(keys, map(earlier, items[1::2]), strict=True)))
            case _:
                raise FormatError(f"compressed value {len(values)} is not a [tag, payload] pair with tag 0, 1 or 2")
    return earlier(document.get("data"))
