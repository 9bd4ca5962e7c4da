"""A law's pattern and side condition as an egglog query, and a row of its answer as wires."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hypergraph.wire import Wire
from rules.declare import Found, Pattern, Rule
from rules.properties import NONE, OF_READING, OF_USE, Property


@dataclass(frozen=True, eq=False)
class Query:
    """A row has the root's term, and then for each part below it a slot and, if it is an edge, its term.

    For a pattern of peers it is the root, a slot, and the oldest term in the class that it reads there.
    """

    rule: Rule
    pattern: Pattern
    blocked: bool = False
    """Whether this asks where the rule would have applied, had an operand not been random."""

    def text(self, table: str, label: Callable[[str], int]) -> str:
        """The egglog rule that writes each match to a table, and the one that empties it."""
        facts: list[str] = []
        columns: list[str] = []

        def require(bits: str, when: Property, unless: Property) -> None:
            if when | unless:
                facts.append(f"(= {when.value} (& {bits} {(when | unless).value}))")

        def visit(part: Pattern, node: str, value: str) -> None:
            require(f"(Has {value})", part.when & ~OF_READING, part.unless & ~OF_READING)
            if part.tag is None:
                return
            facts.extend([f"(= {value} (In {node}))", f"(Is {node} {label(part.tag)})", f"(= t{node} (Oldest {node}))"])
            if part.arity is not None:
                facts.append(f"(Arity {node} {part.arity})")
            columns.append(f"t{node}")
            for k, operand in enumerate(part.operands):
                slot, read = f"s{node}_{k}", operand.name or f"c{node}_{k}"
                facts.append(f"(Reads {node} {slot} {read})")
                if operand.slot is not None:
                    facts.append(f"(= {slot} {operand.slot})")
                facts.extend(f"({'<' if part.in_order else '!='} s{node}_{j} {slot})" for j in range(k))
                reading = operand.when | Property.NARROWED if operand.narrowed else operand.when
                require(f"(Reading {node} {slot})", reading & OF_READING, operand.unless & OF_READING)
                columns.append(slot)
                visit(operand, f"{node}_{k}", read)

        visit(self.pattern, "n", "root")
        if self.pattern.peers:
            facts.extend(["(Reads n slot read)", "(= first (Name read))"])
            columns.extend(["slot", "first"])
        match = f"({table} {' '.join(columns)})"
        return f"""(relation {table} ({"i64 " * len(columns)}))
            (rule ({" ".join(facts)}) ({match})) (rule ({match}) ((delete {match})) :ruleset clear)"""

    def found(self, row: Sequence[int], terms: Sequence[Wire]) -> tuple[Found, list[Wire]]:
        """A wire that really reads what was matched below it, and the terms that it was put together from."""
        numbers, matched = iter(row), []
        named: dict[str, Wire] = {}

        def visit(part: Pattern, read: Wire | None) -> Found:
            if part.tag is None:
                assert read is not None
                return Found(named.setdefault(part.name, read) if part.name else read)
            wire, slots, operands = terms[next(numbers)], [], []
            matched.append(wire)
            for operand in part.operands:
                slots.append(next(numbers))
                operands.append(visit(operand, wire.inputs[slots[-1]]))
                wire = reading(wire, slots[-1], operands[-1].wire)
            named[part.name] = wire
            return Found(wire, tuple(slots), tuple(operands))

        return visit(self.pattern, None), matched


def queries(rules: Sequence[Rule], in_floats: bool) -> Iterator[Query]:
    """Over the reals, it does not matter how a value is used."""
    for rule in rules:
        pattern = rule.pattern
        if not in_floats:
            operands = tuple(dataclasses.replace(x, unless=x.unless & ~Property.DELICATE) for x in pattern.operands)
            pattern = dataclasses.replace(pattern, operands=operands, unless=pattern.unless & ~OF_USE)
        elif rule.moves_rounding:
            pattern = dataclasses.replace(pattern, unless=pattern.unless | Property.SENSITIVE)
        yield Query(rule, pattern)
        if pattern.operands and Property.RANDOM in (first := pattern.operands[0]).unless:
            random = dataclasses.replace(first, tag="random", unless=NONE)
            yield Query(rule, dataclasses.replace(pattern, operands=(random, *pattern.operands[1:])), blocked=True)


def reading(wire: Wire, slot: int, source: Wire) -> Wire:
    """The wire, with `source` in the place of the equal wire that it reads in a slot."""
    old = wire.inputs[slot]
    return wire if old is source else wire.with_inputs(source if w is old else w for w in wire.inputs)
