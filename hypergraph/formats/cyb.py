"""`.cyb` files: TOML whose `[architecture]` table describes a decoder. `rewrite.zoo.described` builds it."""

from __future__ import annotations

import difflib
import math
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_type_hints

from hypergraph.errors import FormatError
from hypergraph.formats.files import read_text

MAX_BYTES = 64 << 10

_SPELLINGS = {"ε": "epsilon", "κ": "kappa", "vocab_size": "vocabulary", "kv_heads": "gqa_groups"}
_VALUES = {"rmsnorm": "rms", "rms_norm": "rms", "layernorm": "layer", "layer_norm": "layer"}


@dataclass(frozen=True)
class Architecture:
    """A size is a number, or the name of a free setting."""

    D: int | str
    H: int | str
    L: int | str
    type: str = ""
    norm: Literal["rms", "layer"] = "rms"
    attention: Literal["gqa", "mha", "mqa"] = "gqa"
    ffn: Literal["swiglu", "geglu", "gelu", "relu"] = "swiglu"
    parallel: bool = True
    pre_norm: bool = True
    rope_theta: float = 10000
    gqa_groups: int | str | None = None
    """The key-value heads of "gqa"; by default, as many as there are heads."""
    hidden: int | str | None = None
    """By default, four times the width."""
    vocabulary: int | str = 256
    tokens: int | str = 128
    batch: int | str = 1
    epsilon: float = 0.01
    kappa: float = 0.85


def read(path: str | os.PathLike[str], overrides: Mapping[str, object]) -> Architecture:
    """`overrides` replace entries. One may also be called by the name that the file gives to a size."""
    try:
        document = tomllib.loads(read_text(path, MAX_BYTES))
    except RecursionError:
        raise FormatError("it is too deep: its arrays or tables nest too far") from None
    except ValueError as error:
        raise FormatError(f"it is not valid TOML, or is truncated: {error}") from None
    table = _folded(document).get("architecture")
    if not isinstance(table, dict):
        raise FormatError("it has no [architecture] table")
    entries = {_key(key): value for key, value in _folded(table).items()}
    for name, value in _folded(overrides).items():
        named = [key for key, old in entries.items() if key != "type" and isinstance(old, str) and old.lower() == name]
        keys = named or [_key(name)]
        # Sizes that share a name are one setting.
        old = entries.get(keys[0])
        keys += [key for key in "DHL" if isinstance(old, str) and old.isidentifier() and entries.get(key) == old]
        entries |= dict.fromkeys(keys, value)
    if missing := [key for key in "DHL" if key not in entries]:
        raise FormatError(f"[architecture] lacks {', '.join(missing)}: give a number, or the name of a free setting")
    hints = get_type_hints(Architecture)
    return Architecture(**{key: _value(key, value, hints[key]) for key, value in entries.items()})


def _folded(table: Mapping[str, Any]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in table.items():
        if folded.setdefault(key.strip().lower().replace("-", "_"), value) is not value:
            raise FormatError(f"the key {key!r} occurs twice, in different letter cases")
    return folded


def _key(key: str) -> str:
    known = {f.name.lower(): f.name for f in fields(Architecture)} | _SPELLINGS
    if key not in known:
        close = "".join(f" Did you mean {known[k]!r}?" for k in difflib.get_close_matches(key, known, 1))
        listed = ", ".join(f.name for f in fields(Architecture))
        raise FormatError(f"[architecture] has no setting {key[:60]!r}.{close} The settings are: {listed}")
    return known[key]


def _value(key: str, value: Any, kind: Any) -> Any:
    text = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if kind is str:
        return text
    if kind is bool:
        if text in ("true", "false"):
            return text == "true"
        expected = "true or false"
    elif kind is float:
        low, high = (1, math.inf) if key == "rope_theta" else (0, 1)
        if low < number < high:
            return number
        expected = "a number above 1" if low else "a number between 0 and 1"
    elif int in get_args(kind):
        if 1 <= number < 1 << 40 and number == int(number):
            return int(number)
        if isinstance(value, str) and text.isidentifier():
            return value.strip()
        expected = "a positive whole number, or a name"
    else:
        if _VALUES.get(text, text) in get_args(kind):
            return _VALUES.get(text, text)
        expected = "one of " + ", ".join(get_args(kind))
    raise FormatError(f"{key} must be {expected}, not {text[:60] or type(value).__name__!r}")
