"""The e-graph itself. egglog keeps the classes, closes them under congruence and finds the matches.

Python owns the terms. Each wire is sent as a number, and each match comes back as numbers.
"""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hypergraph import ops
from hypergraph.wire import Array, Wire, children
from rules.declare import Pattern, Rule, tags_of

_SCHEMA = """
(sort Class) (sort List) (sort Node)
(constructor Nil () List) (constructor Cons (Class List) List)
(constructor Edge (i64 List) Node) (constructor In (Node) Class)
(constructor Term (i64) Node) (constructor From (i64 i64) List)
(function Oldest (Node) i64 :merge (min old new)) (function Name (Class) i64 :merge (min old new))
(function ClassOf (i64) i64 :merge (min old new))
(relation Is (Node i64)) (relation Reads (Node i64 Class)) (relation Narrows (Node i64))
(relation NewTerm (i64 i64 i64)) (relation NewRead (i64 i64 i64)) (relation NewTag (i64 i64))
(relation NewNarrow (i64 i64)) (relation NewSame (i64 i64))
(ruleset load) (ruleset clear) (ruleset name)
(rule ((NewTerm t label arity))
      ((union (Term t) (Edge label (From t 0))) (union (From t arity) (Nil))
       (set (Oldest (Term t)) t) (set (Name (In (Term t))) t)) :ruleset load)
(rule ((NewRead t slot u))
      ((union (From t slot) (Cons (In (Term u)) (From t (+ slot 1)))) (Reads (Term t) slot (In (Term u))))
      :ruleset load)
(rule ((NewTag t tag)) ((Is (Term t) tag)) :ruleset load)
(rule ((NewNarrow t slot)) ((Narrows (Term t) slot)) :ruleset load)
(rule ((NewSame t u)) ((union (In (Term t)) (In (Term u)))) :ruleset load)
(rule ((= c (Name (In (Term t))))) ((set (ClassOf t) c)) :ruleset name)
"""


class Engine:
    def __init__(self, rules: Sequence[Rule], is_narrowed: Callable[[Array], bool]) -> None:
        from egglog import bindings  # It takes a second, and checking a proof must not need it.

        self.rules, self._is_narrowed = rules, is_narrowed
        self.terms: list[Wire] = []
        self.numbers: dict[Wire, int] = {}
        self._labels: dict[object, int] = {}
        self._rows: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        self._egraph = bindings.EGraph()
        self._run(_SCHEMA)
        for number, rule in enumerate(rules):
            self._run(self._query(number, rule.pattern))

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

    def matches(self) -> Iterator[tuple[Rule, tuple[int, ...]]]:
        """The matches that are new since the last call: the root's number, then a slot and a term for each operand.

        For a pattern of peers it is the root, a slot, and the oldest term in the class that it reads there.
        """
        self._flush()
        self._run("(run 1)")
        found = [(rule, self._table(f"Match{number}")) for number, rule in enumerate(self.rules)]
        self._run("(run clear 1)")
        for rule, rows in found:
            yield from ((rule, row) for row in sorted(rows))

    def classes(self) -> dict[Wire, int]:
        """Each wire's class, named by the number of its oldest term."""
        self._flush()
        self._run("(run name 1)")
        return {self.terms[term]: name for term, name in self._table("ClassOf", 2)}

    def _queue(self, wire: Wire, inputs: tuple[Wire, ...]) -> None:
        number = self.numbers[wire] = len(self.terms)
        self.terms.append(wire)
        reads = tuple((x.index, x.shape) for x in wire.operands)
        label = wire if isinstance(wire.op, ops.Scan) else (wire.op, wire.degree, wire.port, reads)
        self._rows["NewTerm"].append((number, self._label(label), len(inputs)))
        self._rows["NewRead"] += [(number, slot, self.numbers[w]) for slot, w in enumerate(inputs)]
        self._rows["NewTag"] += [(number, self._label(tag)) for tag in tags_of(wire)]
        if wire.op.broadcasts:
            self._rows["NewNarrow"] += [(number, k) for k, x in enumerate(wire.operands) if self._is_narrowed(x)]

    def _label(self, value: object) -> int:
        return self._labels.setdefault(value, len(self._labels))

    def _query(self, number: int, pattern: Pattern) -> str:
        facts: list[str] = []
        columns: list[str] = []

        def visit(part: Pattern, node: str) -> None:
            facts.extend([f"(Is {node} {self._label(part.tag)})", f"(= t{node} (Oldest {node}))"])
            columns.append(f"t{node}")
            for k, operand in enumerate(part.operands):
                inner = f"{node}_{k}"
                facts.append(f"(Reads {node} s{inner} (In {inner}))")
                facts.extend([f"(Narrows {node} s{inner})"] * operand.narrowed)
                facts.extend(f"(!= s{inner} s{node}_{j})" for j in range(k))
                columns.append(f"s{inner}")
                visit(operand, inner)

        visit(pattern, "n")
        if pattern.peers:
            facts.extend(["(Reads n slot read)", "(= first (Name read))"])
            columns.extend(["slot", "first"])
        match = f"(Match{number} {' '.join(columns)})"
        return f"""(relation Match{number} ({"i64 " * len(columns)}))
            (rule ({" ".join(facts)}) ({match})) (rule ({match}) ((delete {match})) :ruleset clear)"""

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
