"""From an aligned term to its hypergraph, with a name for every weight."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from hypergraph import build as b
from hypergraph.errors import AxisError
from hypergraph.graph import Hypergraph, Origin
from hypergraph.index import Index, Ix, Shape, Symbol, positions, symbols_of
from hypergraph.ops import Op, Scan, Type
from hypergraph.terms import term as t
from hypergraph.terms.alignment import Aligned, Port, Step
from hypergraph.terms.arrays import typed
from hypergraph.terms.operators import OPERATORS, Complex, Initial, Sparse
from hypergraph.terms.sizes import rebound, replace
from hypergraph.terms.values import Value, read
from hypergraph.wire import Array, Wire, ordered, walk

MAX_STEPS = 200_000


def build(aligned: Aligned) -> Hypergraph:
    model = _Model()
    builder = _Builder(aligned, model)
    if (count := builder.count(aligned.steps)) > MAX_STEPS:
        raise AxisError(f"the term is too large: it unrolls to {count:,} operators, and the limit is {MAX_STEPS:,}")
    inputs = []
    for number, port in enumerate(aligned.inputs):
        shape, dtype = builder.shape(port), aligned.dtype(port)
        # At the boundary a complex array has a last axis of two, as `torch.view_as_real` gives it.
        x = b.argument(number, (*shape, 2), aligned.real) if dtype == "complex" else b.argument(number, shape, dtype)
        builder.values[port] = Value((x.select(-1, 0), x.select(-1, 1)) if dtype == "complex" else (x,))
        builder.note_axes(port)
        inputs.append(x.wire)
    tied = {s.term.name for s in _within(aligned.steps) if isinstance(s.term, t.Block) and s.term.role == "tied"}
    builder.run(aligned.steps, aligned.outputs, _Place("", tied))
    outputs = tuple(_array(builder.values[port]) for port in aligned.outputs)
    graph = Hypergraph(tuple(inputs), outputs, tuple(model.effects))
    weights = {name: weight for name, weight in model.weights.items() if name in graph.weights}
    meta = {
        "initial": {name: list(w.initial) for name, w in weights.items() if w.initial},
        "buffers": [name for name, w in weights.items() if w.buffer],
        "unnamed": [name for name, w in weights.items() if w.unnamed],
        "axes": {w.digest.hex(): model.axes[w] for w in graph.wires if w in model.axes},
    }
    origins = {w: model.origins[w] for w in graph.wires if w in model.origins}
    live = set(graph.wires)
    activations = {
        path: tuple(map(_array, values))
        for path, values in model.activations.items()
        if all(x.wire in live and all(s.kind != "loop" for s in x.free) for value in values for x in value.parts)
    }
    notes = tuple(dict.fromkeys(aligned.notes))
    return dataclasses.replace(graph, origins=origins, assumptions=notes, meta=meta, activations=activations)


def _array(value: Value) -> Array:
    """A value as a caller sees it."""
    parts = value.dense()
    return parts[0] if len(parts) == 1 else b.concat([x.insert(-1) for x in parts], -1)


@dataclass(frozen=True)
class _Weight:
    array: Array
    initial: Initial | None
    buffer: bool
    unnamed: bool
    shared: bool


class _Model:
    """What all the operators of one graph share."""

    def __init__(self) -> None:
        self.weights: dict[str, _Weight] = {}
        self.effects: list[Wire] = []
        self.origins: dict[Wire, Origin] = {}
        self.axes: dict[Wire, list[str | None]] = {}
        self.activations: dict[str, list[Value]] = {}
        self._calls: Counter[str] = Counter()

    def note_call(self, path: str, values: list[Value]) -> None:
        if path:
            self.activations[f"{path}@{self._calls[path]}" if self._calls[path] else path] = values
            self._calls[path] += 1


@dataclass(frozen=True)
class _Place:
    """A module path, and what holds for the weights under it."""

    path: str
    taken: set[str]
    unnamed: bool = False
    shared: bool = False
    sources: tuple[tuple[str, Step, list[str]], ...] = ()
    """The enclosing reparameterisations, innermost first: their path, their step and the weights that matched."""

    def child(self, name: str, **changes: Any) -> _Place:
        return dataclasses.replace(self, path=f"{self.path}.{name}" if self.path else name, taken=set(), **changes)

    def claim(self, name: str) -> str:
        """A name that nothing else here has."""
        names = itertools.chain([name], (f"{name}_{k}" for k in itertools.count(1)))
        found = next(n for n in names if n not in self.taken)
        self.taken.add(found)
        return found


class _Builder:
    def __init__(self, aligned: Aligned, model: _Model) -> None:
        self.aligned, self.model = aligned, model
        self.values: dict[Port, Value] = {}
        self.folds = 0
        """How many scans are open."""
        counts = (step.scope.final(step.term.count) for step in _within(aligned.steps) if type(step.term) is t.Repeated)
        if needed := aligned.sizes.needed | {s.name for count in counts for s in symbols_of(count)}:
            raise AxisError(
                f"give values for the settings {', '.join(sorted(needed))} (--size NAME=N). A size cannot stay free "
                "if it counts layers, or if it must divide another."
            )

    def shape(self, port: Port) -> Shape:
        return tuple(self.aligned.sizes.final(slot.size) for slot in port.slots)

    def count(self, steps: Sequence[Step]) -> int:
        return sum(1 + self._repetitions(step) * (bool(step.body) + self.count(step.body)) for step in steps)

    def _repetitions(self, step: Step) -> int:
        count = step.scope.final(step.term.count) if type(step.term) is t.Repeated else 1
        assert isinstance(count, int)
        if count > MAX_STEPS:
            raise AxisError(f"the term is too large: a block repeats {count:,} times, and the limit is {MAX_STEPS:,}")
        return count

    def run(self, steps: Sequence[Step], outputs: Sequence[Port], place: _Place, alone: bool = False) -> None:
        """If `alone`, the block's one operator takes the block's name."""
        # Names follow the flow of data, which the laws of composition keep, and not the order of writing.
        places = {step: self._places(step, place, alone) for step in _in_flow(steps, outputs)}
        for step in steps:
            match step.term:
                case t.Broadcasted():
                    self._operator(step, step.term, *places[step])
                case t.Folded():
                    self._folded(step, step.term, *places[step])
                case t.Repeated():
                    self._repeated(step, step.term, places[step])
                case t.Reparameterised(weights=pattern):
                    matched: list[str] = []
                    inner = dataclasses.replace(place, sources=((place.path, step, matched), *place.sources))
                    self.run(step.body, step.outputs, inner, alone)
                    if not matched:
                        known = ", ".join(list(self.model.weights)[-8:]) or "none"
                        raise AxisError(f"no weight matches {pattern!r}; the last ones so far are: {known}")
                case t.Block(body=body):
                    while isinstance(body, t.Lifted | t.Configured | t.Reparameterised):
                        body = body.body
                    (inner,) = places[step]
                    self.run(step.body, step.outputs, inner, isinstance(body, t.Broadcasted) and bool(inner.path))
                    self.model.note_call(inner.path, [self.values[port] for port in step.outputs])

    def _places(self, step: Step, place: _Place, alone: bool) -> list[_Place]:
        match step.term:
            case t.Broadcasted(operator=name) if OPERATORS[name].learned and not alone:
                return [place.child(place.claim(name), unnamed=not place.shared)]
            case t.Block(name=name, role="tied"):
                return [dataclasses.replace(place, path=name, taken=set(), unnamed=False, shared=True)]
            case t.Block(name=name, role=role):
                return [place.child(place.claim(name), unnamed=place.unnamed or role == "hint")]
            case t.Repeated(name=name, shared=True):
                name = place.claim(name)
                return [place.child(name, shared=True) for _ in range(self._repetitions(step))]
            case t.Repeated(name=name):
                # Repetitions of one name continue each other's count, as layers of two kinds do in one list.
                first = next(k for k in itertools.count() if f"{name}.{k}" not in place.taken)
                return [place.child(place.claim(f"{name}.{first + k}")) for k in range(self._repetitions(step))]
        return [place]

    def _repeated(self, step: Step, term: t.Repeated, places: Sequence[_Place]) -> None:
        (inputs, outputs), carries, lead = step.inner, term.carries, len(step.row.spelled()[1])
        state = [self.values[port] for port in step.inputs]
        stacks: list[list[tuple[Array, ...]]] = [[] for _ in outputs[carries:]]
        if stacks and not places:
            raise AxisError(f"{term.name!r} stacks its outputs, so it must be repeated at least once")
        for number, place in enumerate(places):
            slices = [v.viewed(lambda x: x.select(lead, number)) for v in state[carries:]]  # noqa: B023
            self.values.update(zip(inputs, [*state[:carries], *slices], strict=True))
            self.run(step.body, outputs, place)
            self.model.note_call(place.path, [self.values[port] for port in outputs])
            state[:carries] = [self.values[port] for port in outputs[:carries]]
            for stack, port in zip(stacks, outputs[carries:], strict=True):
                stack.append(tuple(x.insert(lead) for x in self.values[port].dense()))
        joined = [Value(tuple(b.concat(parts, lead) for parts in zip(*stack, strict=True))) for stack in stacks]
        self.values.update(zip(step.outputs, [*state[:carries], *joined], strict=True))

    def _folded(self, step: Step, term: t.Folded, place: _Place) -> None:
        (inputs, outputs), carries, lead = step.inner, term.carries, len(step.row.spelled()[1])
        given = [self.values[port].dense() for port in step.inputs]
        first = [x for parts in given[:carries] for x in parts]
        loop = Scan(f"step{self.folds or ''}", (0,), (step.scope.final(term.count),), 1, len(first))
        slots, effects = iter(b.carry(loop, k, x) for k, x in enumerate(first)), len(self.model.effects)
        state = [Value(tuple(next(slots) for _ in parts)) for parts in given[:carries]]
        slices = [Value(tuple(x.select(lead, loop.start.ix) for x in parts)) for parts in given[carries:]]
        self.values.update(zip(inputs, [*state, *slices], strict=True))
        self.folds += 1
        self.run(step.body, outputs, place)
        self.folds -= 1
        if len(self.model.effects) > effects:
            raise AxisError(f"the step of {term.name!r} is random. Draw for all steps before the fold, as an input.")
        made = [self.values[port].dense() for port in outputs]
        body = [x for parts in made for x in parts]
        joined = b.scan(loop, first, body[: len(first)], [x.insert(0) for x in body[len(first) :]])
        self.model.origins.update({x.wire: Origin("fold", place.path) for x in joined})
        results = iter(x if k < len(first) else x.move(0, lead) for k, x in enumerate(joined))
        self.values.update(zip(step.outputs, (Value(tuple(next(results) for _ in xs)) for xs in made), strict=True))

    def _operator(self, step: Step, term: t.Broadcasted, place: _Place) -> None:
        try:
            results = _Call(self, step, term, place).results_of([self.values[port] for port in step.inputs])
        except AxisError as error:
            raise AxisError(f"{Origin(str(term), place.path)}: {error}") from None
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, AssertionError) as error:
            # A file can pair any operator with any operands and parameters.
            raise AxisError(f"{term} does not fit its operands or parameters: {error}") from error
        self.values.update(zip(step.outputs, results, strict=True))
        origins, origin = self.model.origins, Origin(str(term), place.path)
        for wire in walk((x.wire for value in results for x in value.parts), origins.__contains__):
            origins.setdefault(wire, origin)
        for port in step.outputs:
            self.note_axes(port)

    def note_axes(self, port: Port) -> None:
        for x in self.values[port].parts:
            if x.wire not in self.model.axes:
                names = dict(zip(positions(x.shape), (slot.best.name for slot in port.slots), strict=True))
                self.model.axes[x.wire] = [None if part == 0 else names.get(part) for part in x.index]


class _Call:
    """One use of an operator: see `operators.Call`."""

    def __init__(self, builder: _Builder, step: Step, term: t.Broadcasted, place: _Place) -> None:
        self.builder, self.step, self.term, self.place = builder, step, term, place
        self.shapes = [builder.shape(port) for port in step.outputs]
        self.lead = len(self.shapes[0]) - len(term.outputs[0].axes)
        self.batch = (*self.shapes[0][: self.lead], *(self.shapes[0][self.lead + k] for k in term.outputs[0].batch))
        self.dtypes = [builder.aligned.dtype(port) for port in step.outputs]
        self.results: Sequence[Type] = [
            Type(tuple(shape[self.lead + k] for k in weave.targets), builder.aligned.real if d == "complex" else d)
            for shape, weave, d in zip(self.shapes, term.outputs, self.dtypes, strict=True)
        ]

    def results_of(self, inputs: Sequence[Value]) -> list[Value]:
        term, operator, batch_rank = self.term, OPERATORS[self.term.operator], len(self.batch)
        params = {name: self._sized(value) for name, value in term.params}
        values = [read(v, w, self.batch, self._sized(w.reindexing)) for v, w in zip(inputs, term.inputs, strict=True)]
        operands: list[tuple[Array, ...]] = []
        filled: list[Array] = []
        for value in values:
            targets = range(batch_rank, len(value.shape))
            within = [m for m in value.filled if term.operator == "fill" or any(map(m.uses, targets))]
            empty = params["value"] if term.operator == "fill" else operator.empty
            if within and empty is None:
                raise AxisError("its target axes have empty entries, which it cannot skip; put fill(...) before it")
            operands.append(value.dense(empty or 0, within))
            outside = (m for m in value.filled if m not in within)
            filled += [m.reindex(self.batch, (*positions(self.batch), *(0 for _ in targets))) for m in outside]
        if operator.by_parts:
            made: Any = [tuple(operator.build(self, *xs, **params) for xs in zip(*operands, strict=True))]
        else:
            made = operator.build(self, *(Complex(*x) if len(x) == 2 else x[0] for x in operands), **params)
        results = []
        for x, weave, result, dtype in zip(_listed(made), term.outputs, self.results, self.dtypes, strict=True):
            value = Value((x.values,), (x.filled,), True) if isinstance(x, Sparse) else Value(tuple(_listed(x, True)))
            expected = Type((*self.batch, *result.shape), result.dtype)
            if [part.type for part in value.parts] != [expected] * (1 + (dtype == "complex")):
                raise AxisError(
                    f"it gives {value.parts[0].dtype}{list(value.shape)}, not {dtype}{list(expected.shape)}"
                )
            masks = [m.reindex(value.shape, positions(value.shape)[:batch_rank]) for m in filled]
            masks = list(values[0].filled) if operator.keeps_empty else masks
            zeroed = values[0].zeroed if term.operator == "view" else value.zeroed and not masks
            value = Value(value.parts, tuple(dict.fromkeys([*value.filled, *masks])), zeroed)
            order = [*range(self.lead), *(self.lead + k for k in (*weave.batch, *weave.targets))]
            if order != sorted(order):
                value = value.viewed(lambda x: x.permute([order.index(k) for k in range(x.rank)]))  # noqa: B023
            results.append(value)
        return results

    def _sized(self, value: Any) -> Any:
        """A reindexing or a parameter, in the graph's sizes and this call's positions."""
        if isinstance(value, Index):
            at = {f"i{k}": x for k, x in enumerate(positions(self.batch)[self.lead :])}
            value = self.step.scope.final(value)
            return replace(value, {s: at[s.name] for s in symbols_of(value) if s.kind == "axis"})
        if isinstance(value, Symbol):
            return rebound(value, self._sized)
        if isinstance(value, Op):
            fields = (f.name for f in dataclasses.fields(value))
            return dataclasses.replace(value, **{name: self._sized(getattr(value, name)) for name in fields})
        if isinstance(value, Type):
            return Type(self._sized(value.shape), value.dtype)
        return tuple(map(self._sized, value)) if isinstance(value, tuple) else value

    def effect(self, make: Callable[[int], Wire]) -> Wire:
        effects = self.builder.model.effects
        effects.append(make(len(effects)))
        return effects[-1]

    def weight(self, role: str, shape: Shape, initial: Initial | None, buffer: bool = False) -> Array:
        name = f"{self.place.path}.{role}" if role else self.place.path
        return self._weight(name, Type(shape, self.results[0].dtype), initial, buffer, self.place.sources)

    def _weight(
        self,
        name: str,
        kind: Type,
        initial: Initial | None,
        buffer: bool,
        sources: Sequence[tuple[str, Step, list[str]]],
    ) -> Array:
        model, place = self.builder.model, self.place
        for number, (path, step, matched) in enumerate(sources):
            assert isinstance(step.term, t.Reparameterised)
            if fnmatchcase(name.removeprefix(f"{path}."), step.term.weights):
                matched.append(name)
                source, outer = step.term.source, tuple(sources[number + 1 :])
                builder = _Builder(_aligned_source(source, kind, step, name), model)
                for port in builder.aligned.inputs:
                    stored = Type(builder.shape(port), builder.aligned.dtype(port))
                    builder.values[port] = Value((self._weight(name, stored, initial, buffer, outer),))
                here = dataclasses.replace(place, path=f"{name}_source", taken=set(), sources=outer)
                builder.run(builder.aligned.steps, builder.aligned.outputs, here)
                return builder.values[builder.aligned.outputs[0]].dense()[0]
        made = _Weight(b.weight(name, *kind), initial, buffer, place.unnamed, place.shared)
        known = model.weights.setdefault(name, made)
        if known is not made and not (known.shared and made.shared):
            raise AxisError(f"two weights are called {name!r}; rename a block, or tie the two")
        if known.array.type != kind:
            raise AxisError(
                f"the tied weight {name!r} is {list(known.array.shape)} in one place and {list(kind.shape)} here"
            )
        return known.array


def _aligned_source(source: t.Term, kind: Type, step: Step, name: str) -> Aligned:
    """A reparameterisation, aligned with the weight that it makes."""
    sizes = step.scope.sizes
    given: dict[str, Ix] = {n: sizes.final(s.ix) for s, n in sizes.names.items() if s.kind == "size"}
    given |= {n: sizes.final(size) for n, size in step.scope.given.items()}
    aligned = Aligned(t.Composed((source, typed(*kind).named(name))), given).finish()
    outside = {s.name for x in (*given.values(), *kind.shape) for s in symbols_of(x)}
    if free := [n for n in aligned.settings if n not in outside]:
        raise AxisError(f"the reparameterisation of {name} leaves the axes {', '.join(free)} without a size")
    if len(aligned.outputs[0].slots) != len(kind.shape):
        raise AxisError(f"the reparameterisation of {name} has more axes than the weight, {list(kind.shape)}")
    return aligned


def _listed(made: Any, parts: bool = False) -> list[Any]:
    return list(made) if isinstance(made, tuple if parts else list) else [made]


def _within(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from _within(step.body)


def _in_flow(steps: Sequence[Step], outputs: Sequence[Port]) -> list[Step]:
    """Each step after those that feed it, going through the outputs and the operands in order."""
    source = {port: step for step in reversed(steps) for port in step.outputs if port not in step.inputs}
    roots = [*(source[port] for port in outputs if port in source), *steps]
    return list(ordered(roots, lambda step: [source[port] for port in step.inputs if port in source]))
