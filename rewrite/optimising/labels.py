"""What sets a form apart from its original, in the names of the model's own weights, arguments and modules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hypergraph import ops
from hypergraph.graph import Hypergraph
from hypergraph.index import symbols_of
from hypergraph.passes.axes import used
from hypergraph.passes.guards import unguarded
from hypergraph.wire import Wire
from rewrite.optimising.cost import CostModel
from rewrite.optimising.figures import Cost
from rules.proof import Step

_MOST_MOVES = 2
_RECURRENCES = ("step", "chunk")
"""The names of the model's own loops, and of their chunked forms."""
_BY_LAW = {
    "associativity: top-k by groups": "only the best groups are ranked",
    "Yoneda sliding: one entry for each offset": "the bias is kept by offset",
}


class Label(NamedTuple):
    """Forms that are alike in substance have the same `kinds` and `trades`."""

    kinds: tuple[str, ...] = ("the original",)
    changes: tuple[str, ...] = ()
    trades: tuple[str, ...] = ()

    def __str__(self) -> str:
        changes, trades = "; ".join(self.changes), ", ".join(self.trades)
        if not self.kinds:
            return f"{changes}: {trades}" if trades else changes
        details = "; ".join(filter(None, [changes, trades]))
        return ", ".join(self.kinds) + (f": {details}" if details else "")


def label_of(graph: Hypergraph, original: Hypergraph, steps: Sequence[Step], costs: CostModel) -> Label:
    """The label of a graph whose chains are not fused yet, without its trades."""
    if graph.results == original.results:
        return Label()
    before, after = _Terms(original, costs), _Terms(graph, costs)
    kinds = tuple(_kinds(graph, original))
    laws = dict.fromkeys(step.law for step in steps)
    changes = [*_moves(before, after)][:_MOST_MOVES]
    lost = before.lost_in(graph)
    largest = max(lost, key=lambda w: costs.count(w.shape), default=None)
    stored = [costs.count(w.shape) for w in graph.wires if w.operands and not w.in_loop and w not in before.wires]
    if largest is not None and costs.count(largest.shape) > max(stored, default=0):
        is_tiled = "tiled" in kinds or "library attention" in kinds
        changes.append(f"{before.name(largest)} is never {'stored' if is_tiled else 'computed'} whole")
    if any(map(_skips, graph.wires)):
        changes.append("empty tiles are skipped")
    changes += [phrase for law, phrase in _BY_LAW.items() if law in laws]
    if not kinds and not changes:
        subject = before.name(lost[-1]) if lost else "the result"
        names = [law.rpartition(": ")[2] for law in laws if not law.startswith("symmetry")][:2]
        changes.append(f"{subject} is simplified" + (f" ({', '.join(names)})" if names else ""))
    return Label(kinds, tuple(changes))


def trades(cost: Cost, before: Cost) -> tuple[str, ...]:
    found = []
    for name, now, then in (("arithmetic", cost.flops, before.flops), ("memory", cost.peak_bytes, before.peak_bytes)):
        if 0 < 1.1 * min(now, then) < max(now, then):
            found.append(f"{_times(max(now, then) / min(now, then))} {'less' if now < then else 'more'} {name}")
    return tuple(found)


def _times(ratio: float) -> str:
    return f"{ratio:.1f}×" if ratio < 10 else f"{ratio:,.0f}×"


def _kinds(graph: Hypergraph, original: Hypergraph) -> Iterator[str]:
    def gained(test: Callable[[ops.Op], bool]) -> bool:
        return sum(test(w.op) for w in graph.wires) > sum(test(w.op) for w in original.wires)

    tests: dict[str, Callable[[ops.Op], bool]] = {
        "chunked": lambda op: isinstance(op, ops.Scan) and op.name == "chunk",
        "tiled": lambda op: isinstance(op, ops.Scan) and op.name not in _RECURRENCES,
        "streamed": lambda op: isinstance(op, ops.Scan) and op.carries > 0 and op.name not in _RECURRENCES,
        "library attention": lambda op: op.label == "attention",
        "dispatched": lambda op: op.label == "dispatch",
    }
    yield from (kind for kind, test in tests.items() if gained(test))
    fewer = sum(map(_is_product, graph.wires)) < sum(map(_is_product, original.wires))
    if fewer and gained(lambda op: isinstance(op, ops.Concat)):
        yield "merged products"


def _is_product(wire: Wire) -> bool:
    is_matrix_product = isinstance(wire.op, ops.Contract) and bool(wire.targets) and len(set(wire.operands)) == 2
    return is_matrix_product or "convolution" in wire.op.label


def _skips(wire: Wire) -> bool:
    if not isinstance(wire.op, ops.Scan):
        return False
    is_clipped = any(s.kind == "loop" for x in (*wire.op.lows, *wire.op.highs) for s in symbols_of(x))
    return is_clipped or unguarded(wire) is not None


class _Use(NamedTuple):
    """What a weight or an argument is multiplied by, and how many rows that has."""

    partners: tuple[Wire, ...]
    is_fixed: bool
    rows: int


@dataclass
class _Terms:
    """A graph, as its author would speak of it."""

    graph: Hypergraph
    costs: CostModel

    @cached_property
    def wires(self) -> set[Wire]:
        return set(self.graph.wires)

    @cached_property
    def sources(self) -> dict[Wire, tuple[Wire, ...]]:
        """The leaves that each wire is known by. A product with a weight is known by that weight, as a layer is."""
        found: dict[Wire, tuple[Wire, ...]] = {}
        for wire in self.graph.wires:
            own = [w for w in map(self._leaf, wire.inputs) if w is not None and isinstance(w.op, ops.Weight)]
            above = dict.fromkeys(
                leaf for w in wire.inputs for leaf in found[w] if len(leaf.shape) > 1 or len(wire.inputs) == 1
            )
            is_leaf = isinstance(wire.op, ops.Input | ops.Weight)
            found[wire] = (wire,) if is_leaf else tuple(own if own and _is_product(wire) else above)[-3:]
        return found

    def _leaf(self, wire: Wire) -> Wire | None:
        """The weight or argument that a wire is, but for a copy, a cast or a constant factor."""
        while wire.op.label in ("copy", "cast", "contract") and wire.is_pointwise:
            varying = [w for w in wire.inputs if not isinstance(w.op, ops.Constant)]
            if len(varying) != 1:
                return None
            (wire,) = varying
        return wire if isinstance(wire.op, ops.Input | ops.Weight) else None

    @cached_property
    def uses(self) -> dict[Wire, list[_Use]]:
        """For each leaf, the products outside loops that it enters. One that is summed by itself has no partner."""
        found: dict[Wire, list[_Use]] = {}
        for wire in (w for w in self.graph.wires if not w.in_loop):
            if _is_product(wire) and len(wire.operands) == 2:
                for x, other in (wire.operands, wire.operands[::-1]):
                    if (leaf := self._leaf(x.wire)) is not None:
                        rows = self.costs.count(other.shape[k] for k in used(other) if k < wire.batch_rank)
                        use = _Use(self.sources[other.wire], self.costs.is_fixed(other.wire), rows)
                        found.setdefault(leaf, []).append(use)
            is_sum = isinstance(wire.op, ops.Contract) and wire.targets and len(wire.operands) == 1
            if is_sum and (leaf := self._leaf(wire.inputs[0])) is not None:
                found.setdefault(leaf, []).append(_Use((), True, 1))
        return found

    def lost_in(self, form: Hypergraph) -> list[Wire]:
        """The wires that a form has no equal of."""
        kept = {(origin, self.costs.count(w.shape)) for w, origin in form.origins.items()}
        others, origins = set(form.wires), self.graph.origins
        made = (w for w in self.graph.wires if w.operands and not w.in_loop and w not in others)
        return [w for w in made if w in origins and (origins[w], self.costs.count(w.shape)) not in kept]

    def name(self, wire: Wire) -> str:
        if isinstance(wire.op, ops.Weight):
            layer = wire.op.name.removesuffix(".weight")
            return f"layer {layer}" if layer.isdigit() else layer
        if isinstance(wire.op, ops.Input):
            given, k = self.graph.meta.get("input_names", ()), self.graph.inputs.index(wire)
            return str(given[k]) if k < len(given) else f"argument {k}"
        if wire.dtype == "bool":
            return "the mask"
        origin, sources = self.graph.origin(wire), self.sources[wire]
        if not sources and origin.module:
            return f"the {origin.label} in {origin.module}"
        if len(sources) == 1 and isinstance(sources[0].op, ops.Weight) and _is_product(wire):
            return f"the output of {self.name(sources[0])}"
        return (
            f"{'the product' if _is_product(wire) else origin.label} of {self.listed(sources)}"
            if sources
            else origin.label
        )

    def listed(self, wires: Sequence[Wire]) -> str:
        *others, last = map(self.name, wires)
        return f"{', '.join(others)} and {last}" if others else last


def _moves(before: _Terms, after: _Terms) -> Iterator[str]:
    """What has become of the weights, and then of the arguments, that are multiplied by something else now."""
    told: set[Wire] = set()
    for leaf in sorted(after.uses, key=lambda w: isinstance(w.op, ops.Input)):
        name, known = before.name(leaf), before.uses.get(leaf, [])
        old = {w for use in known for w in use.partners}
        for use in (use for use in after.uses[leaf] if known and use not in known and leaf not in told):
            fewer = min(earlier.rows for earlier in known) / max(use.rows, 1)
            others = [w for w in use.partners if w is not leaf]
            is_weight = isinstance(leaf.op, ops.Weight)
            # A layer that reads as many rows as before is where it was, though a loop may now make its input.
            stays = is_weight and not use.is_fixed and fewer == 1
            if not use.partners:
                yield f"{name} is summed before it is applied"
            elif others and old.isdisjoint(others) and not stays:
                verb = "is merged with {}" if use.is_fixed else "is folded into {}"
                verb = verb if is_weight else "is multiplied by {} first"
                yield f"{name} {verb.format(before.listed(others))}"
            elif fewer >= 2 and is_weight:
                yield f"{name} is applied to {_times(fewer)} fewer rows"
            else:
                continue
            told |= {leaf, *others} if use.is_fixed or isinstance(leaf.op, ops.Input) else {leaf}
