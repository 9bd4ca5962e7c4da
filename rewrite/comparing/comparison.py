"""`compare`: in what sense two models are the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hypergraph import Hypergraph, Term
from hypergraph.deadline import Deadline, require_timeout
from hypergraph.isomorphism import isomorphism
from rewrite.capturing.lock import holding_lock
from rewrite.comparing.cuts import Block, open_blocks
from rewrite.comparing.findings import Finding, Ruling, indented, resting_on
from rewrite.comparing.finite_sets import listed_inputs, points_of
from rewrite.comparing.graphs import dims
from rewrite.comparing.options import cut_marks, either, for_both, require_tolerance
from rewrite.comparing.states import NoSizes, States
from rewrite.comparing.syntax import same_syntax
from rewrite.comparing.translations import Shadow, shadows
from rewrite.proving import prove
from rewrite.proving.interfaces import require_same_inputs
from rewrite.proving.sides import Call

SENSES = ("syntax", "graph", "function", "shadow", "marked")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    syntax: Finding
    """The same expression."""
    graph: Finding
    """Isomorphic hypergraphs."""
    function: Ruling
    """The same function, as `prove` decides it."""
    shadow: Shadow
    """The states at the cuts confuse the same pairs of inputs."""
    marked: Shadow
    """They do so mark by mark."""

    def __str__(self) -> str:
        lines = []
        for sense in SENSES:
            found = getattr(self, sense)
            lines.append(f"{sense + ':':9} {found.status:9}  {found.reason.splitlines()[0]}")
            details = found.details() if isinstance(found, Finding) else [*filter(None, [found.counterexample])]
            repeats = sense == "marked" and details == self.shadow.details()
            lines += [indented(indented(detail)) for detail in details if not repeats]
        notes = dict.fromkeys(note for sense in SENSES for note in getattr(self, sense).assumptions)
        return "\n".join(filter(None, [*lines, resting_on(list(notes))]))

    def __repr__(self) -> str:
        return f"Comparison({', '.join(f'{sense}: {getattr(self, sense).status}' for sense in SENSES)})"

    def to_json(self) -> dict[str, Any]:
        return {sense: getattr(self, sense).to_json() for sense in SENSES}


@holding_lock()
def compare(
    left: Any,
    right: Any,
    args: tuple[Any, ...] = (),
    *,
    cut: Any = None,
    prefix: Any = None,
    mark: Any = None,
    axis: Any = None,
    permute: bool = False,
    inputs: Iterable[Any] | None = None,
    tolerance: float | None = None,
    state: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    weights: Any = None,
    assume: str | Iterable[str] = (),
    rules: Sequence[Any] = (),
    timeout: float = 60,
    progress: Callable[[str], None] | None = None,
) -> Comparison:
    """Compare two models in five senses, each "equal", "different" or "unknown" with its evidence.

    `cut` is the path of a submodule or labelled block, or by default the output. `mark` (or `axis`) is the cut's marked
    axis, and `permute` admits permuting the marks. Each of `cut` and `mark` is one for both sides, or a pair.
    `prefix` takes `args` and feeds both models. `inputs` is a finite set on which to decide the shadows.
    `state` gives the shadows other weights than those that the models hold.
    `weights`, `assume` and `rules` go to `prove`.
    """
    require_timeout(timeout)
    require_tolerance(tolerance)
    report = progress or (lambda _: None)
    cuts, marks = for_both(cut, "cut"), for_both(either(mark, axis, ("mark", "axis")), "mark")
    listed = None if inputs is None else listed_inputs(inputs)
    call = Call(listed[0] if listed and isinstance(args, tuple) and not args else args, kwargs, dynamic_shapes)
    report("capturing the two sides")
    blocks = [*map(Block.holding, open_blocks([left, right], call, prefix), for_both(state, "state"))]
    graphs = [block.graph for block in blocks]
    require_same_inputs(*graphs)
    halves = [block.at(c, f"the {side} side") for block, c, side in zip(blocks, cuts, ("left", "right"), strict=True)]
    syntax, graph = same_syntax(*blocks), _same_graph(*graphs)
    deadline = Deadline(timeout)
    report("comparing the states at the cut")
    try:
        states = States.of(halves, call, deadline.share(0.5))
    except NoSizes as error:
        found = (Shadow("unknown", str(error)),) * 2
    else:
        labels = tuple(cut_marks([*map(dims, side)], m) for side, m in zip(states.sides, marks, strict=True))
        states = dataclasses.replace(states, marks=labels, notes=(*states.notes, *_bypasses(blocks, cuts)))
        found = shadows(halves, states, points_of(states, listed, kwargs) if listed else None, tolerance, permute)
    # Given the modules themselves, `prove` matches their weights by value and replays a counterexample on them.
    sides = [
        b.model if prefix is None and not isinstance(b.model, Term) else g for b, g in zip(blocks, graphs, strict=True)
    ]
    options: dict[str, Any] = {"kwargs": kwargs, "dynamic_shapes": dynamic_shapes, "progress": progress}
    options |= {"weights": weights, "assume": assume, "rules": rules, "timeout": max(deadline.left, timeout / 2)}
    function = prove(sides[0], sides[1], call.args, **options)
    return Comparison(syntax, graph, Ruling.of(function), *found)


def _same_graph(left: Hypergraph, right: Hypergraph) -> Finding:
    if (image := isomorphism(left, right)) is not None:
        return Finding("equal", f"the hypergraphs are isomorphic, with {len(image)} wires each", evidence=image)
    counts = [len(graph.wires) for graph in (left, right)]
    if counts[0] != counts[1]:
        return Finding("different", f"the left has {counts[0]} wires, and the right {counts[1]}")
    if alone := sorted(left.weights.keys() ^ right.weights.keys()):
        return Finding("different", f"no matching of the wires keeps every edge; only one side has {alone[0]}")
    return Finding("different", f"no matching of the {counts[0]} wires keeps every edge")


def _bypasses(blocks: Sequence[Block], cuts: Sequence[Any]) -> list[str]:
    sides = zip(("left", "right"), blocks, cuts, strict=True)
    return [f"the {side} side's output also reads its input past the cut" for side, b, c in sides if b.bypasses(c)]
