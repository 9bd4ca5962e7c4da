"""How a rule is declared. Its e-graph query, its row in the manual and its property test all follow from this.

Rules are not trusted: the checker derives each use afresh, so a wrong rule cannot make a wrong proof.
"""

from __future__ import annotations

import heapq
import inspect
from collections.abc import Callable, Iterable, Set
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple, TypeAlias

from hypergraph import ops
from hypergraph.index import Ix, product
from hypergraph.wire import Array, Wire, walk
from rules.proof import Lemma, Step
from rules.properties import NONE, Property
from rules.signs import FINITE, SignAnalysis

Family: TypeAlias = Literal[
    "associativity", "bifunctoriality", "symmetry", "Yoneda sliding", "algebra", "definition", "your rule"
]


@dataclass(frozen=True)
class Pattern:
    """An edge with one of `tags_of`, that reads values matching `operands` in different slots. With no tag, any value.

    `narrowed` asks that it be read only in part. `peers` asks for all matching edges that read one wire.
    """

    tag: str | None = "edge"
    operands: tuple[Pattern, ...] = ()
    narrowed: bool = False
    peers: bool = False
    _: KW_ONLY
    when: Property = NONE
    unless: Property = NONE
    """The side condition: properties that the value must have, and must lack."""
    name: str = ""
    """Parts with one name are one value."""
    slot: int | None = None
    """The slot in which it is read, if that matters."""
    arity: int | None = None
    in_order: bool = False
    """Whether the operands are matched in the order of their slots only."""


class Found(NamedTuple):
    """What a pattern matched: a wire, and in which of its slots it reads what the pattern's operands matched."""

    wire: Wire
    slots: tuple[int, ...] = ()
    operands: tuple[Found, ...] = ()


@dataclass(frozen=True)
class Context:
    """What is known of the graph that is searched, beside its wires."""

    signs: SignAnalysis
    value: Callable[[Ix], int]
    """The value of a size in the example that the graph is optimised for."""
    is_fixed: Callable[[Wire], bool]
    """Whether a wire depends on weights alone."""
    freeze: bool = False

    def count(self, shape: Iterable[Ix]) -> int:
        return self.value(product(shape))

    def all_finite(self, arrays: Iterable[Array]) -> bool:
        return all(self.signs.read(x) <= FINITE for x in arrays)


@dataclass(frozen=True)
class Match:
    """`root` really reads the matched edges, the first of them in `slot`. `peers` pairs edges with slots."""

    root: Wire
    slots: tuple[int, ...]
    context: Context
    peers: tuple[tuple[Wire, int], ...] = ()
    found: Found | None = None

    @property
    def slot(self) -> int:
        return self.slots[0]

    @property
    def read(self) -> Array:
        return self.root.operands[self.slot]

    @property
    def others(self) -> list[Array]:
        return [x for k, x in enumerate(self.root.operands) if k not in self.slots]

    def with_read(self, x: Array) -> list[Array]:
        return [x if k == self.slot else old for k, old in enumerate(self.root.operands)]


class Derived(NamedTuple):
    """A right-hand side that comes with the steps which prove it, where one lemma would not."""

    wire: Wire
    steps: tuple[Step, ...]


Rewrite: TypeAlias = Callable[[Match], Iterable[Array | Derived]]


@dataclass(frozen=True, eq=False)
class Rule:
    """`rewrite` gives arrays equal to the matched root. `example` makes a left-hand side from four sizes.

    A rule that `terminates` is applied whenever it matches. Others are rationed unless they lower the cost.
    """

    name: str
    family: Family
    statement: str
    pattern: Pattern
    rewrite: Rewrite
    example: Callable[[int, int, int, int], Array] | None = None
    terminates: bool = False

    @property
    def law(self) -> str:
        return f"{self.family}: {self.name}"

    @property
    def moves_rounding(self) -> bool:
        """Whether the two sides may differ in floats. Such a rule leaves a `SENSITIVE` value as it is."""
        return self.family not in ("symmetry", "Yoneda sliding")


def rule(
    family: Family, pattern: Pattern, example: Callable[[int, int, int, int], Array], terminates: bool = False
) -> Callable[[Rewrite], Rule]:
    """Declare a rule. The first line of the function's docstring is its statement."""

    def declare(rewrite: Rewrite) -> Rule:
        statement = inspect.cleandoc(rewrite.__doc__ or "").splitlines()[0]
        return Rule(rewrite.__name__.replace("_", " "), family, statement, pattern, rewrite, example, terminates)

    return declare


def lemma(law: str, left: Wire, right: Wire) -> Lemma:
    """The step `left = right`, cut at the nearest wires that both sides share."""
    if isinstance(left.op, ops.Concat) and left.op == right.op and len(left.operands) == len(right.operands):
        # The parts that stay as they are say nothing about what those that change have in common.
        changed = [(x, y) for x, y in zip(left.operands, right.operands, strict=True) if x != y]
        if len(changed) == 1 and changed[0][0].wire is not changed[0][1].wire:
            x, y = (part.wire for part in changed[0])
            cuts = lemma(law, x, y).cuts
            return Lemma(law, left, right, cuts | (set(left.inputs) - set(walk([x, y], cuts.__contains__))))
    opened = {left, right}
    while True:
        shared, in_view = _nearest_shared(left, right, opened)
        cuts = frozenset(w for w in shared if any(v not in in_view and not _is_literal(v) for v in w.inputs))
        # A shared wire whose inputs are all in view may also stand, spelled out, on one of the sides.
        spelled_out = {w for w in shared - cuts if w.operands}
        if not spelled_out:
            return Lemma(law, left, right, cuts)
        opened |= spelled_out


def _nearest_shared(left: Wire, right: Wire, opened: Set[Wire]) -> tuple[set[Wire], Set[Wire]]:
    """The first wires that both sides reach, other than those that are `opened`, and all that is met up to there."""
    sides, shared = {left: 1}, set()
    sides[right] = sides.get(right, 0) | 2
    heap = sorted((-w.depth, w.digest, w) for w in sides)
    while heap:
        _, _, wire = heapq.heappop(heap)
        if sides[wire] == 3 and wire not in opened:
            shared.add(wire)
            continue
        for source in wire.inputs:
            if source not in sides:
                heapq.heappush(heap, (-source.depth, source.digest, source))
            sides[source] = sides.get(source, 0) | sides[wire]
    return shared, sides.keys()


def _is_literal(wire: Wire) -> bool:
    return isinstance(wire.op, ops.Constant | ops.Position)
