"""Finding the model's own calls in a graph that the search may have changed.

A call still stands wherever the edges that capture made for it do, whatever has become of its operands.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from hypergraph import ops
from hypergraph.graph import Origin, is_effect
from hypergraph.index import product
from hypergraph.wire import Array, Wire, children, ordered, walk
from rewrite.capturing.transcript import TorchCall, Transcript, Value
from rewrite.lowering.scopes import nominal
from rewrite.lowering.views import is_plain

_MOST_ALIKE = 4
"""How many calls from one line are tried on an edge. A Python loop may make thousands that are the same."""
_BEST_GENERATED = ("add", "where", "and", "or", "not", "copy", "detach", "attention")


@dataclass(frozen=True, eq=False)
class Pattern:
    """The calls that give one result from arrays of fixed size. There are several only after a selection."""

    result: Value
    calls: tuple[TorchCall, ...]
    operands: Mapping[Value, Array]
    edges: tuple[Wire, ...]
    """The wires between the operands and the result, which is last."""

    @property
    def effects(self) -> list[Wire]:
        return [wire for call in self.calls for wire in call.effects]

    @cached_property
    def holes(self) -> frozenset[Wire]:
        """The operands' wires that any wire of their type may stand for."""
        wires = (x.wire for x in self.operands.values())
        return frozenset(w for w in wires if not isinstance(w.op, ops.Constant | ops.Position))


@dataclass(frozen=True, eq=False)
class Match:
    pattern: Pattern
    image: Mapping[Wire, Wire]
    """What each wire of the pattern is in the graph."""

    @cached_property
    def operands(self) -> dict[Value, Array]:
        given = self.pattern.operands.items()
        return {value: Array(self.image.get(x.wire, x.wire), x.index, x.shape) for value, x in given}

    @property
    def inputs(self) -> list[Wire]:
        return [x.wire for x in self.operands.values()]

    @property
    def edges(self) -> list[Wire]:
        return [self.image[wire] for wire in self.pattern.edges]


class Matcher:
    def __init__(self, transcript: Transcript) -> None:
        self._position = {call: k for k, call in enumerate(transcript.calls)}
        self._by_wire: dict[Wire, list[Value]] = {}
        self._by_edge: dict[Hashable, dict[Origin, list[Value]]] = {}
        self._patterns: dict[Value, Pattern | None] = {}
        for call in transcript.calls:
            read = {x.array.wire for x in call.operands if x.array}
            for value in call.results:
                if value.array and value.array.wire.operands and value.array.wire not in read:
                    wire = value.array.wire
                    self._by_wire.setdefault(wire, []).append(value)
                    alike = self._by_edge.setdefault(_edge(wire), {}).setdefault(call.origin, [])
                    # The calls after a selection differ further up, as in which expert's weights they read.
                    if len(alike) < _MOST_ALIKE or any(x.array is None for x in call.operands):
                        alike.append(value)

    def match(self, wire: Wire, origin: Origin | None = None) -> Match | None:
        """Two calls may have the same edges and differ in floats, so a wire with an origin matches only its own."""
        by_origin = self._by_edge.get(_edge(wire), {})
        alike = by_origin.get(origin, []) if origin else [value for values in by_origin.values() for value in values]
        for value in (*self._by_wire.get(wire, ()), *alike):
            if value not in self._patterns:
                self._patterns[value] = self._pattern(value)
            pattern = self._patterns[value]
            if pattern and (image := _unified(pattern, wire)):
                return Match(pattern, image)
        return None

    def cover(
        self,
        roots: Sequence[Wire],
        origins: Mapping[Wire, Origin],
        allowed: Callable[[Match], bool],
        outside: Callable[[Wire], bool] = lambda _: False,
    ) -> dict[Wire, Match]:
        """The calls that compute the roots, from the last to the first. Other edges are left as they are."""
        refused: set[TorchCall] = set()
        matches: dict[Wire, Match] = {}

        def needs(wire: Wire) -> Sequence[Wire]:
            if outside(wire):
                return ()
            match = None if wire.in_loop else self.match(wire, origins.get(wire))
            if match is None or not refused.isdisjoint(match.pattern.calls) or not allowed(match):
                return children(wire)
            matches[wire] = match
            return match.inputs

        while clashing := _clashing(set(ordered(roots, needs)), matches.values()):
            refused |= clashing
            matches.clear()
        return matches

    def _pattern(self, result: Value) -> Pattern | None:
        assert result.array is not None and result.call is not None
        calls, operands, pending = {result.call}, {}, [result.call]
        while pending:
            for value in pending.pop().operands:
                if value.array is not None:
                    operands[value] = value.array
                elif value.call is None:
                    return None
                elif value.call not in calls:
                    calls.add(value.call)
                    pending.append(value.call)
        given = {x.wire for x in operands.values()}
        effects = {wire for call in calls for wire in call.effects}
        edges, met = [], set()
        for wire in walk([result.array.wire], given.__contains__):
            if wire in given:
                met.add(wire)
            elif isinstance(wire.op, ops.Input | ops.Weight) or (is_effect(wire) and wire not in effects):
                return None  # Capture has looked through an operand.
            else:
                edges.append(wire)
        # An operand that the result does not depend on is passed as it was, which must cost nothing.
        is_cheap = all(not (w.operands and w.varies) for w in given - met)
        is_whole = bool(edges) and is_plain(result.array) and effects <= set(edges)
        if not (is_cheap and is_whole and any(w.varies for w in met)):
            return None
        pattern = Pattern(result, tuple(sorted(calls, key=self._position.__getitem__)), operands, tuple(edges))
        return None if _is_best_generated(pattern) else pattern


def repeats(x: Array) -> bool:
    """Whether an array holds some entries of its wire more than once."""
    if isinstance(x.wire.op, ops.Constant | ops.Position):
        return False
    is_broadcast = any(n != 1 and not x.uses(k) for k, n in enumerate(x.shape))
    return is_broadcast or nominal(product(x.shape)) > nominal(product(x.wire.shape))


def _is_best_generated(pattern: Pattern) -> bool:
    """Whether the spelling of the edges is that same call, and can also be fused or spare a copy."""
    if any(isinstance(w.op, ops.Opaque) and is_effect(w) for w in pattern.edges):
        return True
    edges = [w for w in pattern.edges if w.operands]
    if len(edges) > 1 or len(pattern.calls) > 1:
        return False
    (root,) = edges
    if isinstance(root.op, ops.Contract):
        return any(map(repeats, pattern.operands.values()))
    return isinstance(root.op, ops.Cast | ops.Opaque) or root.op.label in _BEST_GENERATED


def _edge(wire: Wire) -> Hashable:
    """All that there is to an edge, but for which wires it reads."""
    return wire.op, wire.batch_rank, wire.port, tuple((x.index, x.shape, x.wire.type) for x in wire.operands)


def _unified(pattern: Pattern, root: Wire) -> dict[Wire, Wire] | None:
    image: dict[Wire, Wire] = {}
    pending = [(pattern.edges[-1], root)]
    while pending:
        own, other = pending.pop()
        if own in image:
            fits = image[own] is other
        elif own in pattern.holes:
            fits = not other.in_loop
        else:
            fits = own is other or _edge(own) == _edge(other)
            pending += zip(own.inputs, other.inputs, strict=False)
        if not fits:
            return None
        image[own] = other
    return image


def _clashing(reached: Collection[Wire], matches: Iterable[Match]) -> set[TorchCall]:
    """The calls whose draws something else reads too. Making such a call would draw twice."""
    first: dict[Wire, list[Wire]] = {}
    found = set()
    for match in matches:
        for call in match.pattern.calls:
            for draw in call.effects:
                if draw in reached or first.setdefault(draw, match.inputs) != match.inputs:
                    found.add(call)
    return found
