"""Rolling Python loops back into scans.

A loop leaves a periodic run among the wires, in the order in which they were made. Two of its steps suggest a body,
and every operand of every other step is then compared with what that body would read. A step that differs ends the
scan, so the scan written out is the very wires that it replaces.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from hypergraph import build as b
from hypergraph import ops
from hypergraph.graph import Hypergraph, Origin
from hypergraph.passes.transform import moved
from hypergraph.passes.users import users
from hypergraph.wire import Array, Wire, ordered, walk
from rewrite.capturing.loops.body import MAX_LAG, Body
from rewrite.capturing.loops.buffers import flattened, merged

MIN_STEPS = 16
"""A shorter loop stays written out, where the laws and the prover see all of it at once."""
_MIN_INDEPENDENT_STEPS = 64
"""The same for a loop that carries nothing. A short one is usually over heads or tiles."""
_MAX_REPEATS = 64
"""How often one line may make wires of one kind within a step."""


def rolled(graph: Hypergraph, made: Mapping[Wire, Origin]) -> Hypergraph:
    """The graph with its long loops as scans. `made` has the wires of the trace in order, dead ones included."""
    roller = _Roller(graph, made)
    for run, period in _periodic_runs(roller.candidates, roller.kinds):
        # Two layers that share a line look like two steps.
        for multiple in range(period, min(4 * period, len(run) // MIN_STEPS) + 1, period):
            if roller.roll(run, multiple):
                break
    return roller.finished()


def _kind(wire: Wire, origin: Origin) -> Hashable:
    return wire.op, wire.batch_rank, wire.port, origin, tuple(x.shape for x in wire.operands)


def _periodic_runs(wires: Sequence[Wire], kinds: Sequence[int]) -> Iterator[tuple[Sequence[Wire], int]]:
    """Stretches whose kinds repeat for long enough, each with its shortest period."""
    latest: dict[int, int] = {}
    next_like = [len(kinds)] * len(kinds)
    for k in reversed(range(len(kinds))):
        next_like[k], latest[kinds[k]] = latest.get(kinds[k], len(kinds)), k
    begin = 0
    while begin < len(kinds):
        again, end = begin, begin + 1
        for _ in range(_MAX_REPEATS):
            again = next_like[again]
            period = again - begin
            if begin + period * (MIN_STEPS - 2) > len(kinds):
                break
            stop = next((k for k in range(again, len(kinds)) if kinds[k] != kinds[k - period]), len(kinds))
            if stop - begin >= period * (MIN_STEPS - 2):
                yield wires[begin:stop], period
                end = stop
                break
        begin = end


class _Roller:
    """Maps the wires of a graph to those of the rolled one, loop by loop."""

    def __init__(self, graph: Hypergraph, made: Mapping[Wire, Origin]) -> None:
        self.graph, self.made = graph, made
        self.readers = {wire: set[Wire | None](own) for wire, own in users(graph.wires).items()}
        """For each live wire, the wires that read it. None stands for the caller."""
        for wire in (*graph.effects, *(x.wire for x in graph.results)):
            self.readers[wire].add(None)
        numbers: dict[Hashable, int] = {}
        kinds = {w: numbers.setdefault(_kind(w, origin), len(numbers)) for w, origin in made.items() if w.operands}
        live = Counter(kind for wire, kind in kinds.items() if wire in self.readers)

        def is_collecting(wire: Wire) -> bool:
            """A list or a buffer that grows is of another kind at each step, and is no part of the step."""
            return isinstance(wire.op, ops.Concat) and live[kinds[wire]] < MIN_STEPS - 2

        self.candidates = [w for w, kind in kinds.items() if live[kind] and not is_collecting(w)]
        self.kinds = [kinds[w] for w in self.candidates]
        self.origins = dict(graph.origins)
        self._rolled: set[Wire] = set()
        self._images: dict[Wire, Array] = {}
        self._absorbed: dict[Wire, Array] = {}
        """Images of first steps, which a scan has since taken in."""
        self._operands: dict[Wire, Sequence[Array]] = {}

    def image(self, x: Array) -> Array:
        if x.wire not in self._images:
            for wire in ordered([x.wire], self._needs):
                if wire not in self._images:
                    self._images[wire] = self._remade(wire)
        return moved(moved(x, self._images), self._absorbed)

    def _needs(self, wire: Wire) -> Sequence[Wire]:
        if wire in self._images:
            return ()
        if isinstance(wire.op, ops.Concat):
            self._operands[wire] = flattened(wire, self._is_earlier_version)
        return [x.wire for x in self._operands.get(wire, wire.operands)]

    def _is_earlier_version(self, part: Wire, whole: Wire) -> bool:
        """Whether a concatenation is only what a list or a buffer held before more was put in."""
        origin = self.made.get(whole)
        is_refill = origin is not None and (origin.label.endswith("_") or origin == self.made.get(part))
        return is_refill and len(self.readers[part]) == 1

    def _remade(self, wire: Wire) -> Array:
        operands = [self.image(x) for x in self._operands.pop(wire, wire.operands)]
        if tuple(operands) == wire.operands:
            return wire.array
        if isinstance(wire.op, ops.Concat):
            new = b.concat(merged(operands), -1)
        else:
            new = Wire(wire.op, operands, wire.batch_rank, wire.port).array
        if wire in self.origins:
            self.origins.setdefault(new.wire, self.origins[wire])
        return new

    def finished(self) -> Hypergraph:
        graph = self.graph
        results = [self.image(x) for x in graph.results]
        if tuple(results) == graph.results:
            return graph
        effects = tuple(self.image(w.array).wire for w in graph.effects)
        # What a submodule returns within a step stays written out, and is computed only on request.
        named = {path: tuple(map(self._kept, xs)) for path, xs in graph.activations.items()}
        new = dataclasses.replace(graph.with_results(results), effects=effects, activations=named)
        return dataclasses.replace(new, origins={w: self.origins.get(w) or Origin(w.op.label) for w in new.wires})

    def _kept(self, x: Array) -> Array:
        return self.image(x) if x.wire in self._images and x.wire not in self._rolled else x

    def roll(self, run: Sequence[Wire], period: int) -> bool:
        """Roll all that can be of a run. Its last step ends where it does, as the first is the likelier to differ."""
        steps = [run[k : k + period] for k in range(len(run) % period, len(run), period)]
        places = {w: (t, place) for t, step in enumerate(steps) for place, w in enumerate(step)}
        begin, found, misses = 0, False, 0
        while begin + MIN_STEPS - 2 <= len(steps) and misses <= 2 * MAX_LAG:
            body = Body.suggested(steps, places, begin, self.image, self.readers)
            count = body.matching_steps() if body and not self._is_stack_of_layers(body) else 0
            if body and count >= _min_steps(body) - 2 and self._replace(body, count):
                begin, found, misses = begin + count, True, 0
            else:
                begin, misses = begin + max(count, 1), misses + 1
        return found

    def _is_stack_of_layers(self, body: Body) -> bool:
        """Whether only weights change from step to step, and only the last step is used. Layers are searched apart."""
        if len(body.steps) >= _MIN_INDEPENDENT_STEPS:
            return False
        near = set(itertools.chain(*body.steps[body.begin : body.begin + 1 + MAX_LAG]))
        has_output = any(not near.issuperset(self.readers.get(w, ())) for w in body.steps[body.begin])
        return not has_output and not any(isinstance(w.op, ops.Input) for w in walk(body.sliced))

    def _replace(self, body: Body, count: int) -> bool:
        steps = body.steps[body.begin : body.begin + count]
        members = set(itertools.chain(*steps))
        used: dict[int, list[int]] = defaultdict(list)
        for place, (t, step) in itertools.product(body.reads, enumerate(steps)):
            if not members.issuperset(self.readers.get(step[place], ())):
                used[place].append(t)
        first = [self.image(body.steps[body.begin - lag][place].array) for place, lag in body.carries]
        ends = [place for place, times in used.items() if times == [count - 1] and (place, 1) in body.carries]
        outputs = [place for place in used if place not in ends]
        earlier: list[dict[int, Array]] = []
        while len(earlier) < MAX_LAG and (before := body.step_before(-1 - len(earlier), first)):
            first, values = before
            earlier.insert(0, values)
        if not used or count + len(earlier) < _min_steps(body):
            return False

        op = ops.Scan("step", (0,), (count + len(earlier),), 1, len(first))
        state = [b.carry(op, slot, x) for slot, x in enumerate(first)]
        values, following = body.step(op.start.ix - len(earlier), state)
        if not all(x.in_bounds() for y in values.values() for x in y.wire.operands):
            return False
        results = b.scan(op, first, following, [values[place].insert(0) for place in outputs])
        origins = [self.made[w] for w in steps[0]]
        self.origins |= {x.wire: origins[place] for place, x in values.items() if x.wire.in_loop}
        self.origins |= {x.wire: dataclasses.replace(origins[-1], label="loop") for x in results}
        self._rolled |= members
        for place in ends:
            self._images[steps[-1][place]] = results[body.carries.index((place, 1))]
        for place, joined in zip(outputs, results[op.carries :], strict=True):
            self._images |= {step[place]: joined.select(0, t) for t, step in enumerate(steps, len(earlier))}
            absorbed = ((t, step[place]) for t, step in enumerate(earlier))
            self._absorbed |= {x.wire: joined.select(0, t) for t, x in absorbed if x.is_whole and x.wire.operands}
        return True


def _min_steps(body: Body) -> int:
    return MIN_STEPS if body.carries else _MIN_INDEPENDENT_STEPS
