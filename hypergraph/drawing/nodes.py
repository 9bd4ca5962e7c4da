"""What a diagram shows, before anything has a place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hypergraph.wire import Wire


class Strand(NamedTuple):
    """The line for axis `number` of a wire."""

    number: int
    name: str
    size: str
    colour: int

    @property
    def label(self) -> str:
        return self.size if self.name == self.size else f"{self.name} {self.size}".strip()


@dataclass(frozen=True, eq=False)
class Bundle:
    """An array: a line for its values, under one strand for each axis that is longer than one."""

    strands: tuple[Strand, ...]
    style: str = "value"


class Route(NamedTuple):
    """What becomes of a strand at a node."""

    passes: tuple[int, ...] = ()
    """The axes of the result that it runs on to."""
    targets: tuple[int, ...] = ()
    """The operator's own axes that it meets."""
    note: str | None = None
    """For a strand that is reindexed: the slice, or "" for anything else."""


class Port(NamedTuple):
    bundle: Bundle
    routes: tuple[Route, ...]
    mark: str = ""
    """What stands for this operand in the node's label."""


class Tag(NamedTuple):
    """A side input: a weight, or something fixed such as a mask. Or the carry that a result becomes, or a share."""

    text: str
    style: Literal["weight", "fixed", "carry", "share"] = "weight"


@dataclass(eq=False)
class Node:
    kind: Literal["operator", "cup", "module", "carry", "plain", "frame"]
    label: str = ""
    ins: list[Port] = field(default_factory=list)
    outs: list[Bundle] = field(default_factory=list)
    tags: list[Tag] = field(default_factory=list)
    detail: str = ""
    """Smaller text under the label."""
    tip: str = ""
    end: Literal["", "first", "last"] = ""
    """Whether it stands at an edge of its diagram."""
    labels: Literal["all", "new", "none"] = "new"
    """Which axes of its results it names."""
    commutes: bool = False
    """Whether the layout may reorder its operands."""
    marked: bool = False
    random: bool = False
    repeats: bool = False
    passing: bool = False
    """Whether it only keeps room for a bundle on its way through a column."""
    wires: Sequence[Wire] = ()
    """What it computes."""
    share: float = 0
    """How deeply it is shaded, up to one."""
    inner: list[Node] = field(default_factory=list)
    """A frame's diagram. Its first nodes take the frame's operands, and its last ones give the results."""


def through(bundle: Bundle) -> Port:
    """Every strand runs on as it is."""
    return Port(bundle, tuple(Route((s.number,)) for s in bundle.strands))


def into(bundle: Bundle) -> Port:
    """Every strand enters the node."""
    return Port(bundle, tuple(Route((), (s.number,)) for s in bundle.strands))
