"""The e-graph itself. egglog keeps the classes and their properties, and matches the laws with their conditions.

Each wire is sent as a number, and each match comes back as numbers. Python builds the right-hand sides, since
that takes the algebra of index expressions.
"""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hypergraph import ops
from hypergraph.passes.axes import axes_of, used
from hypergraph.wire import Array, Wire, children
from rewrite.egraph.queries import Query
from rules.declare import Context
from rules.properties import NONE, OF_USE, Properties, Property, demands_of, is_picked, tags_of

_TERMS = """
(sort Class) (sort List) (sort Node)
(constructor Nil () List) (constructor Cons (Class List) List)
(constructor Edge (i64 List) Node) (constructor In (Node) Class)
(constructor Term (i64) Node) (constructor From (i64 i64) List)
(function Oldest (Node) i64 :merge (min old new)) (function Name (Class) i64 :merge (min old new))
(function ClassOf (i64) i64 :merge (min old new))
(relation Is (Node i64)) (relation Arity (Node i64)) (relation Reads (Node i64 Class))
(relation NewTerm (i64 i64 i64)) (relation NewRead (i64 i64 i64)) (relation NewTag (i64 i64))
(relation NewSame (i64 i64))
(ruleset load) (ruleset clear) (ruleset name)
(rule ((NewTerm t label arity))
      ((union (Term t) (Edge label (From t 0))) (union (From t arity) (Nil)) (Arity (Term t) arity)
       (set (Oldest (Term t)) t) (set (Name (In (Term t))) t)) :ruleset load)
(rule ((NewRead t slot u))
      ((union (From t slot) (Cons (In (Term u)) (From t (+ slot 1)))) (Reads (Term t) slot (In (Term u))))
      :ruleset load)
(rule ((NewTag t tag)) ((Is (Term t) tag)) :ruleset load)
(rule ((NewSame t u)) ((union (In (Term t)) (In (Term u)))) :ruleset load)
(rule ((= c (Name (In (Term t))))) ((set (ClassOf t) c)) :ruleset name)
"""

# A class has every property that any of its terms has. Those of use go down from an edge to what it reads.
_PROPERTIES = """
(function Has (Class) i64 :merge (| old new)) (function Reading (Node i64) i64 :merge (| old new))
(relation NewHas (i64 i64)) (relation NewReading (i64 i64 i64)) (ruleset use)
(rule ((NewHas t bits)) ((set (Has (In (Term t))) bits)) :ruleset load)
(rule ((NewReading t slot bits)) ((set (Reading (Term t) slot) bits)) :ruleset load)
(rule ((Is n {rounds}) (Reads n slot c)) ((set (Has c) {sensitive})) :ruleset use)
(rule ((Is n {compares}) (Reads n slot c) (= 0 (& (Has c) {noisy}))) ((set (Has c) {sensitive})) :ruleset use)
(rule ((Is n {pole}) (Reads n slot c)) ((set (Has c) {singular})) :ruleset use)
(rule ((Is n {hands_down}) (= bits (& (Has (In n)) {of_use})) (!= bits 0) (Reads n slot c))
      ((set (Has c) bits)) :ruleset use)
(rule ((= {picked} (& (Reading n slot) {picked})) (= {singular} (& (Has (In n)) {singular})))
      ((set (Reading n slot) {delicate})) :ruleset use)
"""


class Engine:
    def __init__(self, queries: Sequence[Query], context: Context) -> None:
        from egglog import bindings  # It takes a second, and checking a proof must not need it.

        self.terms: list[Wire] = []
        self.numbers: dict[Wire, int] = {}
        self._queries, self._context = queries, context
        self._properties = Properties(context.signs, context.is_fixed)
        self._described = 0
        """How many of the terms egglog has the tags and properties of. Only matching needs those."""
        self._labels: dict[object, int] = {}
        self._rows: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        self._egraph = bindings.EGraph()
        self._run(_TERMS)
        tags = {"rounds": "rounds", "compares": "compares", "pole": "has a pole", "hands_down": "hands down"}
        bits = {str(flag.name).lower(): flag.value for flag in Property} | {"of_use": OF_USE.value}
        self._run(_PROPERTIES.format(**{key: self._label(tag) for key, tag in tags.items()}, **bits))
        for number, query in enumerate(queries):
            self._run(query.text(f"Match{number}", self._label))

    def close(self) -> None:
        """egglog must be freed on the thread that made it, so that is not left to the garbage collector."""
        del self._egraph

    def add(self, root: Wire) -> list[Wire]:
        """Queue a wire and all that it needs. Returns those that are new."""
        new, stack = [], [root]
        while stack:
            wire = stack[-1]
            inputs = children(wire) if wire not in self.numbers else ()
            if missing := [w for w in inputs if w not in self.numbers]:
                stack += reversed(missing)
            elif stack.pop() not in self.numbers:
                self._queue(wire, inputs)
                new.append(wire)
        return new

    def union(self, a: Wire, b: Wire) -> None:
        self._rows["NewSame"].append((self.numbers[a], self.numbers[b]))

    def matches(self) -> Iterator[tuple[Query, tuple[int, ...]]]:
        """The matches that are new since the last call, each as a row for its query to read."""
        for wire in self.terms[self._described :]:
            self._describe(wire)
        self._described = len(self.terms)
        self._flush()
        self._run("(run-schedule (saturate (run use)) (run))")
        found = [(query, self._table(f"Match{number}")) for number, query in enumerate(self._queries)]
        self._run("(run clear 1)")
        for query, rows in found:
            yield from ((query, row) for row in sorted(rows))

    def classes(self) -> dict[Wire, int]:
        """Each wire's class, named by the number of its oldest term."""
        self._flush()
        self._run("(run name 1)")
        return {self.terms[term]: name for term, name in self._table("ClassOf", 2)}

    def _queue(self, wire: Wire, inputs: tuple[Wire, ...]) -> None:
        number = self.numbers[wire] = len(self.terms)
        self.terms.append(wire)
        reads = tuple((x.index, x.shape) for x in wire.operands)
        label = wire if isinstance(wire.op, ops.Scan) else (wire.op, wire.batch_rank, wire.port, reads)
        self._rows["NewTerm"].append((number, self._label(label), len(inputs)))
        self._rows["NewRead"] += [(number, slot, self.numbers[w]) for slot, w in enumerate(inputs)]

    def _describe(self, wire: Wire) -> None:
        number = self.numbers[wire]
        self._rows["NewTag"] += [(number, self._label(tag)) for tag in (*tags_of(wire), *demands_of(wire))]
        self._rows["NewHas"].append((number, self._properties.value(wire).value))
        for slot, x in enumerate(wire.operands if wire.op.broadcasts else ()):
            narrowed = Property.NARROWED if self._is_narrowed(x) else NONE
            invariant = Property.INVARIANT if wire.targets and max(used(x), default=-1) < wire.batch_rank else NONE
            gathered = len(wire.targets) if isinstance(wire.op, ops.Gather) and not slot else 0
            picked = Property.PICKED if is_picked(x, gathered) else NONE
            self._rows["NewReading"].append((number, slot, (narrowed | invariant | picked).value))

    def _is_narrowed(self, x: Array) -> bool:
        # A draw or a call has no batch axes. But sliding is blocked at the one, and a rule may replace the other.
        # The target axes of a softmax or a norm are batch axes of its definition, which joins its class.
        is_spelled = x.wire.op.kind == "defined" and x.wire.shape == x.wire.operands[0].shape
        rank = x.wire.batch_rank if x.wire.op.broadcasts and not is_spelled else len(x.index)
        if x.is_whole or not rank:
            return False
        read = self._context.count(x.shape[k] for k in axes_of(x.index[:rank], x.shape))
        return read < self._context.count(x.wire.shape[:rank])

    def _label(self, value: object) -> int:
        return self._labels.setdefault(value, len(self._labels))

    def _flush(self) -> None:
        # Text takes egglog a hundred times as long to parse as tables do to load.
        with tempfile.TemporaryDirectory() as folder:
            for name, rows in self._rows.items():
                path = Path(folder, name)
                path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
                quoted = path.as_posix().replace("\\", "\\\\").replace('"', '\\"')
                self._run(f'(input {name} "{quoted}")' if rows else "")
        self._rows.clear()
        self._run("(run load 1)")

    def _table(self, name: str, width: int | None = None) -> list[tuple[int, ...]]:
        (output,) = self._run(f"(print-function {name} :mode csv)")
        cells = (line.split(",")[1:] for line in str(output).splitlines())
        return [tuple(map(int, row[:width] if width else row[:-1])) for row in cells]

    def _run(self, text: str) -> list[Any]:
        return list(self._egraph.run_program(*self._egraph.parse_program(text)))
