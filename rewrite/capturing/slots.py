"""The values of an fx graph, and which of them are views of one memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from hypergraph.graph import Origin
from hypergraph.index import Index
from hypergraph.wire import Array
from rewrite.capturing.constants import Recipe
from rewrite.capturing.private import OpOverload, tree_leaves


@dataclass(eq=False)
class Slot:
    """A value of the fx graph. A view has a `base`, and is worked out again once the memory has been written to."""

    value: Any
    example: Any = None
    recipe: Recipe | None = None
    """How torch computes the value, if no input or weight enters it."""
    seen: Array | None = None
    """The value, if its entries have been classified."""
    role: Literal["result", "parameter", "constant", "variable"] = "result"
    """A "variable" is an input, or a buffer whose value is not fixed."""
    base: Slot | None = None
    view: Step | None = None
    pick: int | None = None
    """Which of the results of `view` this is, if it has several."""
    by_strides: bool = False
    """Whether it is the argument or the result of a call that gives a view or a copy, as the strides fall."""
    stale: bool = False
    views: list[Slot] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """One call, with a `Slot` for each argument that the graph computes."""

    op: OpOverload
    arguments: dict[str, Any]
    example: Any
    origin: Origin
    tracks_gradients: bool

    @property
    def slots(self) -> list[Slot]:
        return [x for x in tree_leaves(self.arguments) if isinstance(x, Slot)]

    @property
    def examples(self) -> dict[str, Any]:
        return {key: example_of(x) for key, x in self.arguments.items()}


def may_be_shared(slot: Slot) -> bool:
    """Whether a call that gives a view or a copy, as the strides fall, has made or read this memory."""
    while slot.base is not None:
        slot = slot.base
    pending = [slot]
    while pending:
        if (slot := pending.pop()).by_strides:
            return True
        pending += slot.views
    return False


def example_of(x: Any) -> Any:
    return [example_of(part) for part in x] if isinstance(x, list | tuple) else getattr(x, "example", x)


def recipe_of(x: Any) -> Any:
    """An argument as a recipe takes it. `...` stands for one that is not known."""
    if not isinstance(x, Slot):
        return x
    return x.value if isinstance(x.value, int | float) else ... if isinstance(x.value, Index) else x.recipe or ...
