"""Autoalignment: the axes and datatype of every wire of a term, by unification.

Each operator has unknown leading axes, a `Row`. Joining two wires matches their axes from the last to the
first, and what is left over goes into the row of the side with fewer. Rows that nothing fills are empty.
The solution does not depend on the order of the joins, so brackets in a term mean nothing.
"""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hypergraph.dtypes import is_float, is_integer
from hypergraph.errors import AxisError
from hypergraph.index import Index, Ix, Symbol, symbols_of
from hypergraph.terms import term as t
from hypergraph.terms.axes import Axis
from hypergraph.terms.sizes import Sizes, rebound, replace
from hypergraph.terms.term import Term, Weave


@dataclass(eq=False)
class Slot:
    """An axis of one occurrence of an operator. `same` leads to the slot that names it best."""

    name: str
    size: Ix
    owner: str
    declared: bool
    same: Slot | None = None

    @property
    def best(self) -> Slot:
        slot = self
        while slot.same:
            slot = slot.same
        return slot


@dataclass(eq=False)
class Row:
    before: Row | None = None
    slots: tuple[Slot, ...] = ()

    def spelled(self) -> tuple[Row, tuple[Slot, ...]]:
        """The row that is still unknown, and the axes after it."""
        root = self
        slots: tuple[Slot, ...] = ()
        while root.before:
            root, slots = root.before, root.slots + slots
        if self.before:
            self.before, self.slots = root, slots
        return root, slots


@dataclass(eq=False)
class Datatype:
    name: str = "any"
    owner: str = ""
    bound: Ix | None = None
    same: Datatype | None = None

    @property
    def best(self) -> Datatype:
        found = self
        while found.same:
            found = found.same
        if self.same:
            self.same = found
        return found


@dataclass(eq=False)
class Port:
    """A wire of the term."""

    datatype: Datatype
    row: Row
    owner: str = "an input"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.row.spelled()[1]


@dataclass(eq=False)
class Step:
    """An operator, or a block with the steps inside it. The wiring is in the ports that steps share."""

    term: Term
    inputs: list[Port]
    outputs: list[Port]
    scope: Scope
    row: Row = field(default_factory=Row)
    """The leading axes over which an operator is lifted, or after which a repetition's slices are."""
    body: list[Step] = field(default_factory=list)
    inner: tuple[list[Port], list[Port]] = ([], [])
    """The inputs and outputs of one repetition."""


@dataclass(eq=False)
class Scope:
    """What the symbols of a term stand for at one place."""

    sizes: Sizes
    given: Mapping[str, Ix]
    used: set[str]
    labels: dict[Symbol, Ix] = field(default_factory=dict)

    def __call__(self, x: Ix) -> Ix:
        values = {s: self._symbol(s) for s in sorted(symbols_of(x)) if s.kind != "axis"}
        return replace(x, values)

    def _symbol(self, s: Symbol) -> Ix:
        if s.kind == "loop":
            return rebound(s, self).ix
        if s.kind == "local":
            if s not in self.labels:
                self.labels[s] = self.sizes.fresh(s.name).ix
            return self.labels[s]
        self.used.add(s.name)
        return self.given[s.name] if s.name in self.given else self.sizes.setting(s).ix

    def final(self, x: Ix) -> Ix:
        return self.sizes.final(self(x))


def sizes_in(value: Any) -> Iterator[Ix]:
    """The expressions in a term or in an operator's parameters."""
    if isinstance(value, Index):
        yield value
    elif isinstance(value, Symbol):
        yield value.ix
    elif isinstance(value, tuple):
        for item in value:
            yield from sizes_in(item)
    elif dataclasses.is_dataclass(value):
        for f in dataclasses.fields(value):
            yield from sizes_in(getattr(value, f.name))


class Aligned:
    """A term as `steps` from `inputs` to `outputs`. After `finish`, every port has its axes and datatype."""

    def __init__(self, term: Term, given: Mapping[str, Ix] | None = None) -> None:
        self.sizes = Sizes()
        self.settings: tuple[str, ...] = ()
        self.known: dict[str, Ix] = {}
        self.notes: list[str] = []
        self.real = "float32"
        self._rows: list[Row] = []
        self._slots: list[Slot] = []
        self._datatypes: list[Datatype] = []
        self.steps: list[Step] = []
        self.inputs = [self._port() for _ in range(term.arity[0])]
        self.outputs = self._run(term, self.inputs, self.steps, Scope(self.sizes, given or {}, set()))
        self.sizes.check()

    def finish(self) -> Aligned:
        self.settings = self.sizes.finish(_sizes_of([*self.inputs, *self.outputs]))
        floats = (d.best.name for d in self._datatypes if is_float(d.best.name))
        self.real = next(floats, self.real)
        aliases = [(name, s.ix) for s, name in self.sizes.names.items() if s.kind == "size"]
        named = [*self.known.items(), *aliases, *((s.name, s.size) for s in self._slots if s.declared)]
        self.known = {}
        for name, size in named:
            if name not in self.settings and name.isidentifier():
                self.known.setdefault(name, self.sizes.final(size))
        return self

    def dtype(self, port: Port) -> str:
        name = port.datatype.best.name
        return {"any": self.real, "real": self.real, "integer": "int64"}.get(name, name)

    def axes(self, slots: Sequence[Slot]) -> tuple[Axis, ...]:
        sizes = [self.sizes.final(slot.size) for slot in slots]
        names = [str(n) if str(n) in self.settings else s.best.name for s, n in zip(slots, sizes, strict=True)]
        return tuple(map(Axis, names, sizes))

    def weave(self, port: Port) -> Weave:
        bound = port.datatype.best.bound
        return Weave(self.dtype(port), self.axes(port.slots), bound=bound and self.sizes.final(bound))

    def _row(self) -> Row:
        self._rows.append(Row())
        return self._rows[-1]

    def _datatype(self, name: str = "any", owner: str = "") -> Datatype:
        self._datatypes.append(Datatype(name, owner))
        return self._datatypes[-1]

    def _port(self) -> Port:
        return Port(self._datatype(), self._row())

    def _slot(self, axis: Axis, owner: str, scope: Scope) -> Slot:
        bare = any(s.kind == "local" and s.ix == axis.size for s in symbols_of(axis.size))
        slot = Slot(axis.name, scope(axis.size), owner, not bare and axis.name.isidentifier())
        if isinstance(axis.size, Index) and not bare:
            # A size from a graph may be allowed to be zero.
            least = 0 if any(s.least < 1 for s in symbols_of(axis.size)) else 1
            self.sizes.require(
                slot.size - least, lambda: f"axis {slot.name!r} of {owner} would have size {self.sizes.show(slot.size)}"
            )
        self._slots.append(slot)
        return slot

    def _run(self, term: Term, wires: list[Port], steps: list[Step], scope: Scope, name: str = "") -> list[Port]:
        match term:
            case t.Rearrangement():
                return [wires[k] for k in term.mapping]
            case t.Composed():
                for part in term.parts:
                    wires = self._run(part, wires[: part.arity[0]], steps, scope) + wires[part.arity[0] :]
                return wires
            case t.Parallel():
                outputs, start = [], 0
                for part in term.parts:
                    outputs += self._run(part, wires[start : start + part.arity[0]], steps, scope)
                    start += part.arity[0]
                return outputs
            case t.Broadcasted():
                steps.append(self._operator(term, wires, scope, name))
            case t.Lifted():
                return self._lifted(term, wires, steps, scope)
            case t.Configured():
                return self._configured(term, wires, steps, scope)
            case t.Repeated():
                steps.append(self._repeated(term, wires, scope))
            case t.Block() | t.Reparameterised():
                body: list[Step] = []
                outputs = self._run(term.body, wires, body, scope, term.name if isinstance(term, t.Block) else name)
                steps.append(Step(term, wires, outputs, scope, body=body))
                if isinstance(term, t.Reparameterised):
                    for size in (s for x in sizes_in(term.source) for s in sorted(symbols_of(x)) if s.kind == "size"):
                        scope(size.ix)
        return steps[-1].outputs

    def _operator(self, term: t.Broadcasted, wires: list[Port], outer: Scope, name: str) -> Step:
        owner = f"{term} in {name!r}" if name else str(term)
        scope, row = Scope(self.sizes, outer.given, outer.used), self._row()
        weaves = (*term.inputs, *term.outputs)
        # Of the labels in a group such as "(h d)", the one that is written first stays free.
        for axis in (a for w in weaves for a in w.axes if len(symbols_of(a.size)) == 1):
            scope(axis.size)
        slots = {axis: self._slot(axis, owner, scope) for axis in dict.fromkeys(a for w in weaves for a in w.axes)}
        kinds = {key: self._datatype(key[0], owner) for key in dict.fromkeys((w.dtype, w.bound) for w in weaves)}
        for (_, bound), datatype in kinds.items():
            datatype.bound = bound and scope(bound)
        ports = [Port(kinds[w.dtype, w.bound], Row(row, tuple(slots[a] for a in w.axes)), owner) for w in weaves]
        for x in sizes_in((term.params, tuple(w.reindexing for w in weaves))):
            scope(x)

        def fault() -> str:
            found = ", ".join(f"{slot.name}={self.sizes.show(slot.size)}" for slot in slots.values())
            return f"{owner} reaches outside its axes: {found}"

        for x in term.requires:
            self.sizes.require(scope(x), fault)
        for wire, port in zip(wires, ports, strict=False):
            self._join(wire, port)
        return Step(term, wires, ports[len(wires) :], scope, row)

    def _closed(self, body: Term, step: Step, leading: Row) -> tuple[list[Port], list[Port]]:
        """Align a body apart from its surroundings, and then put `leading` before all its axes."""
        start = len(self._rows)
        inputs = [self._port() for _ in range(body.arity[0])]
        outputs = self._run(body, inputs, step.body, step.scope)
        for row in self._rows[start:]:
            row.before = row.before or leading
        return inputs, outputs

    def _lifted(self, term: t.Lifted, wires: list[Port], steps: list[Step], scope: Scope) -> list[Port]:
        slots = tuple(self._slot(axis, f"{list(term.axes)} >> …", scope) for axis in term.axes)
        step = Step(term, wires, [], scope)
        step.inner = self._closed(term.body, step, Row(self._row(), slots))
        for wire, port in zip(wires, step.inner[0], strict=True):
            self._join(wire, port)
        # The inner ports stand for the same wires, so the steps can be written with the outer ones.
        steps += _renamed(step.body, dict(zip(step.inner[0], wires, strict=True)))
        return [wires[step.inner[0].index(p)] if p in step.inner[0] else p for p in step.inner[1]]

    def _repeated(self, term: t.Repeated, wires: list[Port], scope: Scope) -> Step:
        step, carries = Step(term, wires, [], scope, self._row()), term.carries
        count = Slot(term.name, scope(term.count), f"the repetition of {term.name!r}", False)
        self.sizes.require(count.size, lambda: f"{term.name!r} would be repeated {self.sizes.show(count.size)} times")
        if term.body.arity == (carries, carries):
            inputs = [self._port() for _ in wires]
            step.inner = inputs, self._run(term.body, inputs, step.body, scope)
        else:
            step.inner = self._closed(term.body, step, step.row)
        inputs, outputs = step.inner

        def stacked(port: Port) -> Port:
            return Port(port.datatype, Row(step.row, (count, *port.slots)), count.owner)

        expected = [*inputs[:carries], *map(stacked, inputs[carries:])]
        step.outputs = [*map(dataclasses.replace, outputs[:carries]), *map(stacked, outputs[carries:])]
        for wire, port in [*zip(wires, expected, strict=True), *zip(outputs[:carries], inputs, strict=False)]:
            self._join(wire, port)
        return step

    def _configured(self, term: t.Configured, wires: list[Port], steps: list[Step], outer: Scope) -> list[Port]:
        given = {name: outer(size) for name, size in term.given}
        scope = Scope(self.sizes, {**outer.given, **given}, set())
        marks = len(self.sizes.names), len(self._slots), len(self._datatypes)
        # With its own ports, the body is named as it would be alone.
        inputs = [self._port() for _ in wires]
        body: list[Step] = []
        outputs = self._run(term.body, inputs, body, scope)
        outer.used.update(scope.used - given.keys())
        self.notes += term.notes
        if rest := [name for name in given if name not in scope.used]:
            free, slots = self.sizes.free(_sizes_of([*inputs, *outputs]), marks[0]), self._slots[marks[1] :]
            found = {name: self._named(name, free, slots, scope) for name in rest}
            for name, size in found.items():
                self._give(name, size, given[name])
        self.known |= given
        for wire, port in zip(wires, inputs, strict=True):
            self._join(wire, port)
        for datatype in (d.best for d in self._datatypes[marks[2] :]):
            if term.dtype and datatype.name == "real":
                datatype.name = term.dtype
        self.real = term.dtype or self.real
        steps += _renamed(body, dict(zip(inputs, wires, strict=True)))
        return [wires[inputs.index(p)] if p in inputs else p for p in outputs]

    def _named(self, name: str, free: Mapping[str, Symbol], slots: Sequence[Slot], scope: Scope) -> Ix:
        """What a name that is no setting stands for: a label, or a derived axis."""
        if name in free and free[name].kind == "local":
            return free[name].ix
        sizes = {self.sizes.resolve(slot.size) for slot in slots if slot.name == name}
        if len(sizes) == 1 or name in self.known:
            return sizes.pop() if len(sizes) == 1 else self.known[name]
        names = sorted({*free, *scope.used, *self.known})
        if sizes:
            raise AxisError(f"several axes are called {name!r}. The settings are: {', '.join(names) or 'none'}")
        close = "".join(f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, names, 1))
        raise AxisError(f"there is no setting {name!r}.{close} The settings are: {', '.join(names) or 'none'}")

    def _give(self, name: str, size: Ix, value: Ix) -> None:
        self.sizes.equate(size, value, lambda: f"{name} cannot be {value}, as it is {self.sizes.show(size)}")

    def _join(self, source: Port, target: Port) -> None:
        self._join_datatypes(source, target)
        (root, have), (other, want) = source.row.spelled(), target.row.spelled()
        for a, b in zip(reversed(have), reversed(want), strict=False):
            self._join_slots(a, b)
        if root is other and len(have) != len(want):
            gives, takes = ([slot.name for slot in slots] for slots in (have, want))
            raise AxisError(
                f"cannot compose {source.owner} with {target.owner}: the first gives the axes {gives}, and the "
                f"second takes {takes}. Neither can be lifted alone; add the missing axis with a view."
            )
        if len(have) < len(want):
            root.before, root.slots = other, want[: len(want) - len(have)]
        elif root is not other:
            other.before, other.slots = root, have[: len(have) - len(want)]

    def _join_slots(self, a: Slot, b: Slot) -> None:
        def fault() -> str:
            sides = [f"axis {s.name!r} of {s.owner} has size {self.sizes.show(s.size)}" for s in (a, b)]
            return f"cannot compose {a.owner} with {b.owner}: {sides[0]}, but {sides[1]}. Make the sizes agree."

        self.sizes.equate(a.size, b.size, fault)
        kept, lost = (b.best, a.best) if b.best.declared and not a.best.declared else (a.best, b.best)
        if kept is not lost:
            lost.same = kept

    def _join_datatypes(self, source: Port, target: Port) -> None:
        a, b = source.datatype.best, target.datatype.best

        def fault() -> str:
            gives, takes = (f"{d.name} below {self.sizes.show(d.bound)}" if d.bound else d.name for d in (a, b))
            axes = [slot.name for slot in source.slots or target.slots]
            return (
                f"cannot compose {a.owner} with {b.owner}: the wire with axes {axes} has the datatype {gives} "
                f"in the first and {takes} in the second"
            )

        if a is b:
            return
        if not _includes(a.name, b.name) and not _includes(b.name, a.name):
            raise AxisError(fault())
        if a.bound and b.bound:
            self.sizes.equate(a.bound, b.bound, fault)
        kept, lost = (a, b) if _includes(b.name, a.name) else (b, a)
        lost.same, kept.bound = kept, kept.bound or lost.bound


def _sizes_of(ports: Sequence[Port]) -> list[Ix]:
    return [slot.size for port in ports for slot in port.slots]


def _includes(family: str, name: str) -> bool:
    return (
        family in ("any", name) or (family == "real" and is_float(name)) or (family == "integer" and is_integer(name))
    )


def _renamed(steps: list[Step], ports: Mapping[Port, Port]) -> list[Step]:
    for step in steps:
        step.inputs, step.outputs = ([ports.get(p, p) for p in side] for side in (step.inputs, step.outputs))
        _renamed(step.body, ports)
    return steps
