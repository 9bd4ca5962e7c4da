"""Named axes, and the einops-style signatures that mention them.

A *setting* is a size symbol that means the same throughout a term. A *label* is a symbol of kind "local",
which each occurrence of an operator has afresh.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from hypergraph import index
from hypergraph.errors import AxisError
from hypergraph.index import Index, Ix, Shape


@dataclass(frozen=True, init=False, repr=False)
class Axis:
    """`Axis("heads")` is a setting, `Axis("heads", 8)` is fixed, and `Axis("d", width // heads)` is derived."""

    name: str
    size: Ix

    def __init__(self, name: str, size: Size | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise AxisError(f"an axis needs a name, as in Axis('width', 64), but was given {name!r}")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "size", index.size(name) if size is None else size_of(size))
        if isinstance(self.size, int) and self.size < 0:
            raise AxisError(f"axis {name!r} cannot have the size {self.size}")

    def _combined(self, function: Callable[[Ix, Ix], Ix], other: Size) -> Axis:
        try:
            result = function(self.size, size_of(other))
        except (ValueError, ZeroDivisionError):
            raise AxisError(f"axis {self.name!r} can be divided only by a positive size, not by {other}") from None
        return Axis(str(result), result)

    def __add__(self, other: Size) -> Axis:
        return self._combined(operator.add, other)

    def __sub__(self, other: Size) -> Axis:
        return self._combined(operator.sub, other)

    def __mul__(self, other: Size) -> Axis:
        return self._combined(operator.mul, other) if isinstance(other, Axis | int | Index) else NotImplemented

    def __floordiv__(self, other: Size) -> Axis:
        return self._combined(operator.floordiv, other)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return self.name if self.name == str(self.size) else f"{self.name}={self.size}"


Size: TypeAlias = Axis | int | str | Index
"""A string names a setting."""
Axes: TypeAlias = Size | Sequence[Size]
"""A string may name several, as in "heads d"."""


def axes(names: Axes) -> tuple[Axis, ...]:
    """`batch, tokens = axes("batch tokens")`."""
    if isinstance(names, str):
        return tuple(axis_of(int(word) if word.isdecimal() else word) for word in names.replace(",", " ").split())
    if isinstance(names, Sequence):
        return tuple(axis for name in names for axis in axes(name))
    return (axis_of(names),)


def axis_of(size: Size) -> Axis:
    return size if isinstance(size, Axis) else Axis(str(size), size)


def size_of(size: Size) -> Ix:
    if isinstance(size, Axis):
        return size.size
    if isinstance(size, str):
        return index.size(size)
    if isinstance(size, bool) or not (isinstance(size, Index) or hasattr(size, "__index__")):
        raise AxisError(f"a size is a whole number, a name or an Axis, not {size!r}")
    return size if isinstance(size, Index) else operator.index(size)


def label(name: str) -> Axis:
    return Axis(name, index.symbol(name, "local", (1,), ()).ix)


def shape_of(of: Sequence[Axis]) -> Shape:
    return tuple(axis.size for axis in of)


@dataclass(frozen=True)
class Pattern:
    """One array of a signature. Each of its axes is a group of labels, and brackets mark the targets."""

    groups: tuple[tuple[str, ...], ...]
    targets: tuple[int, ...]

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups for name in group)

    def axes(self, bound: Mapping[str, Axis]) -> tuple[Axis, ...]:
        parts = [[bound[name] for name in group] for group in self.groups]
        return tuple(p[0] if len(p) == 1 else Axis(f"({' '.join(g)})", index.product(shape_of(p)))
                     for g, p in zip(self.groups, parts, strict=True))  # fmt: skip


_NAME = r"[^\W\d][\w']*+"
_AXIS = rf"(?:{_NAME}|\(\s*(?:{_NAME}\s*)*\))"


def pattern(text: str) -> Pattern:
    """A leading "..." is allowed and changes nothing, as every operator is lifted over leading axes."""
    body = text.strip().removeprefix("...")
    if not re.fullmatch(rf"\s*(?:(?:{_AXIS}|\[\s*(?:{_AXIS}\s*)+\])\s*)*", body):
        raise AxisError(f"cannot read the axes {text.strip()!r}: write names, (groups of names) and [target axes]")
    groups: list[tuple[str, ...]] = []
    targets: list[int] = []
    inside = False
    for token in re.findall(rf"{_AXIS}|[\[\]]", body):
        if token in "[]":
            inside = token == "["
        else:
            if inside:
                targets.append(len(groups))
            groups.append(tuple(re.findall(_NAME, token)))
    return Pattern(tuple(groups), tuple(targets))


def bind(patterns: Sequence[Pattern], sizes: Mapping[str, Size]) -> dict[str, Axis]:
    """An axis for each label: the one given, or else a local one."""
    bound = {name: label(name) for p in patterns for name in p.labels}
    for name, size in sizes.items():
        if name not in bound:
            raise AxisError(f"the signature has no axis {name!r}; it has {', '.join(bound) or 'none'}")
        bound[name] = axis_of(size) if isinstance(size, Axis | str) else Axis(name, size)
    return bound
