"""Walks the wires of a graph and has each written as torch code."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from hypergraph import ops
from hypergraph.build import value_of
from hypergraph.dtypes import is_float
from hypergraph.exact import Exact
from hypergraph.graph import Hypergraph, Origin
from hypergraph.index import positions, symbols_of
from hypergraph.wire import Array, Wire, ordered, walk
from rewrite.lowering.channels import Frames, frames, images
from rewrite.lowering.code import Line, Names, listed, render
from rewrite.lowering.matching import Match, Matcher
from rewrite.lowering.schedule import prerequisites
from rewrite.lowering.scopes import Scopes

Emitter: TypeAlias = Callable[["Writer", Wire], Array]
Renamer: TypeAlias = Callable[[str], str]


class Writer(Scopes):
    """Some wires are put off, in the hope that their reader fuses them. Asking for their value writes them."""

    def __init__(self, graph: Hypergraph, names: Names, floating: str | None, emit: Emitter) -> None:
        super().__init__(names, floating)
        self.graph, self._emit = graph, emit
        self.definitions: list[str] = []
        """The functions and tables that the code refers to."""
        self.appendix: dict[str, str] = {}
        """Long string literals, such as C source, by the names that the end of the file gives them."""
        self.notes: list[str] = []
        self.for_gradients: Mapping[Wire, Array] = {}
        self.frames: Frames = frozenset()
        """Those of the images that have their channels last in memory."""
        self.in_backward = False
        """Whether the code is what autograd goes through in the place of a kernel."""
        self.matches: dict[Wire, Match] = {}
        """The wires that the model's own calls give."""
        self._matcher: Matcher | None = None
        self._drawn_by: dict[Wire, Wire] = {}
        """For a draw that one of those calls makes, the call's result."""
        self._named: dict[str, str] = {}
        self._adopted: set[Wire] = set()
        self._readers: Counter[Wire] = Counter(x.wire for x in graph.results)
        self._heights: dict[Wire, int] = {}
        self._put_off: dict[Wire, int] = {}
        self._earlier = {later: [w] for w, later in itertools.pairwise(w.sibling(0) for w in graph.effects)}
        self._count(graph.wires)
        self.wanted = _wanted_orders(zip(graph.outputs, output_orders(graph), strict=True))
        """The order in which some wires' axes should lie in memory, so that the outputs need no copy."""

    @property
    def channels_last(self) -> bool:
        return bool(self.frames)

    def put_channels_last(self) -> None:
        self.frames = frames(self.graph)
        self.wanted = _wanted_orders(images(self.graph, self.frames)) | self.wanted

    def use_own_calls(self) -> None:
        """From now on, write as the model's own calls all that stands as capture made it."""
        self._matcher = Matcher(self.graph.transcript)
        self._cover([*(x.wire for x in self.graph.results), *(w for w in self.graph.effects if w.operands)])

    def _cover(self, roots: Sequence[Wire]) -> None:
        def allowed(match: Match) -> bool:
            has_weights = all(w in self._heights for w in match.inputs if isinstance(w.op, ops.Weight))
            # torch joins images with their channels first, unless all of them have those last.
            joins_images = self.channels_last and [c.origin.label for c in match.pattern.calls][-1:] == ["cat"]
            return has_weights and not joins_images and not (self.in_backward and match.pattern.effects)

        found = self._matcher.cover(roots, self.graph.origins, allowed, self._is_done) if self._matcher else {}
        self.matches |= found
        self._drawn_by |= {draw: wire for wire, match in found.items() for draw in match.pattern.effects}

    def _count(self, wires: Iterable[Wire]) -> None:
        for wire in wires:
            if wire not in self._heights:
                self._heights[wire] = 1 + max((self._heights[w] for w in wire.inputs), default=0)
                self._readers.update(wire.inputs)

    def _is_leaf(self, wire: Wire) -> bool:
        return isinstance(wire.op, ops.Constant | ops.Position) or wire in self._adopted

    def _is_done(self, wire: Wire) -> bool:
        return self._is_leaf(wire) or self.value(wire) is not None

    def _needs(self, wire: Wire) -> Sequence[Wire]:
        if self._is_done(wire):
            return ()
        if wire in self._drawn_by:
            return [self._drawn_by[wire]]
        match = self.matches.get(wire)
        inputs = match.inputs if match else prerequisites(wire)
        effects = match.pattern.effects if match else [wire.sibling(0) if wire.port else wire]
        earlier = [w for effect in effects for w in self._earlier.get(effect, ()) if w not in effects]
        # The longest chain goes first, so that nothing is held while it runs.
        return sorted([*inputs, *earlier], key=lambda w: -self._heights.get(w, 0))

    def compute(self, roots: Iterable[Wire]) -> None:
        for wire in ordered(roots, self._needs):
            if self._is_done(wire) or wire in self._drawn_by:
                continue
            chain = 1 + max((self._put_off.get(w, 0) for w in wire.inputs), default=0)
            if chain <= 4 and wire not in self.matches and self._can_wait(wire):
                self._put_off[wire] = chain
            else:
                self._write(wire)

    def _can_wait(self, wire: Wire) -> bool:
        if isinstance(wire.op, ops.Map):
            masking = wire.op.name == "where" and all(value_of(x) is not None for x in wire.operands[1:])
            return masking or wire.op.name in ("recip", "and", "or", "not")
        if wire.op == ops.Cast("float32"):
            return wire.operands[0].dtype in ("float16", "bfloat16")
        if is_zero_padding(wire):
            return self.is_sole(wire) and not wire.in_loop
        scaled = multiple(wire)
        return isinstance(wire.op, ops.Contract) and (self.is_sole(wire) or (scaled is not None and scaled[0] == -1))

    def _write(self, wire: Wire) -> Array:
        outer = self.hint, self.comment
        origin = self.graph.origins.get(wire)
        product = isinstance(wire.op, ops.Contract) and wire.operands[0].rank == wire.batch_rank
        self.hint = self.name_for(origin) if origin else "product" if product else wire.op.label
        self.comment = comment_on(origin) if origin else ""
        value = self.stack[-1].values[wire] = self._emit(self, wire)
        self.hint, self.comment = outer
        return value

    def name_for(self, origin: Origin) -> str:
        """What the model calls a result: the variable that it assigns it to, or else its operator."""
        variables = self.graph.transcript.variables if self.graph.transcript else {}
        return str(variables.get(origin, origin.label))

    def read(self, x: Array) -> Array:
        """`x` as a reindexing of a variable, a constant or positions."""
        if self._is_leaf(x.wire):
            return x
        return x.over(self.value(x.wire) or self._write(x.wire))

    def schedule(self, *arrays: Array) -> None:
        """As `compute`, for arrays whose wires need not be in the graph."""
        roots = [x.wire for x in arrays]
        self._count(walk(roots, self._heights.__contains__))
        if self.in_backward:
            self._cover(roots)
        self.compute(roots)

    def expand(self, x: Array) -> Array:
        """As `read`, for such an array."""
        self.schedule(x)
        return self.read(x)

    def adopt(self, x: Array) -> Array:
        """Let further edges be built on an array that a variable holds."""
        self._adopted.add(x.wire)
        return x

    def is_waiting(self, wire: Wire) -> bool:
        return wire in self._put_off and not self._is_done(wire)

    def is_sole(self, wire: Wire) -> bool:
        return self._readers[wire] == 1

    def define(self, name: str, parameters: Sequence[str], lines: Sequence[Line], decorator: str = "") -> None:
        text = listed(parameters)
        if len(text) > 100:
            text = "\n" + textwrap.fill(text, 120, initial_indent="    ", subsequent_indent="    ") + "\n"
        head = Line((), f"def {name}({text}):", body=list(lines))
        self.definitions.append("\n".join(filter(None, [decorator, *render([head])])))

    def define_once(
        self, hint: str, parameters: Sequence[str], lines: Sequence[Line], decorator: str, renamed: Renamer = str
    ) -> str:
        """The name of a function that had this very text, before it was `renamed`."""
        text = "\n".join([listed(parameters), *render(lines)])
        if text not in self._named:
            self._named[text] = self.names.new(hint)
            self.define(self._named[text], parameters, lines, decorator)
            self.definitions[-1] = renamed(self.definitions[-1])
        return self._named[text]

    def append_once(self, hint: str, text: str, renamed: Renamer) -> str:
        """The same for a string of the appendix."""
        if text not in self._named:
            self._named[text] = self.names.new(hint)
            self.appendix[self._named[text]] = renamed(text)
        return self._named[text]

    def captured(self, lines: Sequence[Line], level: int) -> list[str]:
        """The variables that some lines at a level use and do not make."""
        made = {name for line in lines for name in line.assigns}
        names = dict.fromkeys(name for line in lines for name in line.uses if name not in made)
        return [name for name in names if self.levels.get(name, level + 1) <= level]


def comment_on(origin: Origin) -> str:
    return " ".join(filter(None, (origin.module, origin.source.rpartition("/")[2])))


def output_orders(graph: Hypergraph) -> list[Sequence[int]]:
    """The axes of each output from the slowest in memory to the fastest, as the model leaves them."""
    known = [placement.order for placement in graph.transcript.placements] if graph.transcript else []
    return [known[k] if k < len(known) else range(x.rank) for k, x in enumerate(graph.outputs)]


def _wanted_orders(ends: Iterable[tuple[Array, Sequence[int]]]) -> dict[Wire, list[int]]:
    """Passed back from some arrays through pointwise edges, and through one contraction."""
    found: dict[Wire, list[int]] = {}
    pending = [(x, list(order), True) for x, order in ends]
    while pending:
        x, order, onward = pending.pop()
        wire = x.wire
        if wire in found:
            continue
        at = [symbols_of(positions(x.shape)[k]) for k in order]
        ranks = [next((n for n, p in enumerate(at) if p & symbols_of(part)), 0) for part in x.index]
        order = found[wire] = sorted(range(len(ranks)), key=ranks.__getitem__)
        if isinstance(wire.op, ops.Map | ops.Cast | ops.Contract):
            summed = range(wire.batch_rank, wire.operands[0].rank)
            if onward or not summed:
                pending += [(y, [*order[:-1], *summed, *order[-1:]], onward and not summed) for y in wire.operands]
    return found


def is_zero_padding(wire: Wire) -> bool:
    return isinstance(wire.op, ops.Concat) and [*map(value_of, wire.operands)] == [0, None, 0]


def multiple(wire: Wire) -> tuple[Exact, Array] | None:
    """`(c, x)` if the wire is a float or signed `c * x` for a constant `c`."""
    if isinstance(wire.op, ops.Contract) and len(wire.operands) == 2 and wire.operands[0].rank == wire.batch_rank:
        for c, x in (wire.operands, wire.operands[::-1]):
            value = value_of(c)
            if value is not None and value_of(x) is None and (is_float(wire.dtype) or value == -1):
                return value, x
    return None
