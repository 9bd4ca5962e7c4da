"""Laws of a fixed shape: two sides and a side condition. The query, the example and the manual's row follow."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from hypergraph import build as b
from hypergraph import ops
from hypergraph.errors import RewriteError
from hypergraph.index import Shape
from hypergraph.passes.axes import inlined, keep, spread, summed
from hypergraph.printing import formula
from hypergraph.wire import Array, Wire, walk
from rules.declare import Family, Found, Match, Pattern, Rule
from rules.properties import NONE, Property, tags_of

Sides: TypeAlias = tuple[Any, ...]
"""The left side, the right side, and any number of `Condition`s."""


class Condition(NamedTuple):
    """What a part of the left side must be, and must not be."""

    part: Array
    when: Property = NONE
    unless: Property = NONE


def when(part: Array, holds: Property) -> Condition:
    return Condition(part, when=holds)


def unless(part: Array, holds: Property) -> Condition:
    return Condition(part, unless=holds)


def total(*factors: Array) -> Array:
    """In an equation, the sum of a product over any number of axes. All sums in it run over the same axes."""
    return Wire(ops.Contract(), [x.insert(0, 2) for x in factors]).array


@dataclass(frozen=True)
class Equation:
    """`sides` takes one array for each variable, and returns the two sides and any conditions.

    A last parameter `*rest` stands for any number of further operands.
    """

    name: str
    sides: Callable[..., Sides]
    family: Family = "algebra"

    @property
    def arity(self) -> int:
        return len(inspect.signature(self.sides).parameters)

    def as_rule(self) -> Rule:
        """The equation at any shapes, used from left to right. It may have pointwise functions and `total`s."""
        schema = _Schema(self)
        return Rule(self.name, self.family, schema.statement, schema.pattern, schema.rewrite, schema.example)


def equation(sides: Callable[..., Sides]) -> Equation:
    """Declare an equation: a function of arrays that returns its two sides."""
    return Equation(sides.__name__.replace("_", " "), sides)


def law(family: Family) -> Callable[[Callable[..., Sides]], Rule]:
    """Declare an equation as one of the laws that every search uses."""
    return lambda sides: Equation(sides.__name__.replace("_", " "), sides, family).as_rule()


def pattern_of(
    left: Wire,
    conditions: Sequence[Condition] = (),
    rest: Wire | None = None,
    is_symmetric: Callable[[Wire], bool] = lambda _: False,
) -> Pattern:
    """The query for a left side, whose inputs are its variables. A part that stands twice is one class both times.

    The operands of an edge that `is_symmetric` are matched in one order only.
    """
    names: dict[Wire, str] = {}

    def visit(part: Wire, slot: int | None) -> Pattern:
        if part in names and not isinstance(part.op, ops.Constant):
            return Pattern(None, name=names[part], slot=slot)
        names[part] = name = f"part{len(names)}" if part.operands or _is_variable(part) else ""
        required, barred = _asked_of(part, conditions)
        if _is_variable(part):
            return Pattern(None, name=name, slot=slot, when=required, unless=barred)
        inputs = [source for source in part.inputs if source is not rest]
        operands = tuple(visit(source, None if part.op.commutes else k) for k, source in enumerate(inputs))
        arity = None if rest in part.inputs else len(inputs)
        return Pattern(
            tags_of(part)[-1],
            operands,
            when=required,
            unless=barred,
            name=name,
            slot=slot,
            arity=arity,
            in_order=is_symmetric(part),
        )

    return visit(left, None)


def _asked_of(part: Wire, conditions: Sequence[Condition]) -> tuple[Property, Property]:
    required = barred = NONE
    for condition in conditions:
        if condition.part.wire is part:
            required, barred = required | condition.when, barred | condition.unless
    return required, barred


def _names(properties: Property) -> list[str]:
    return [str(flag.name) for flag in properties]


def _is_variable(wire: Wire) -> bool:
    return isinstance(wire.op, ops.Input)


class _Schema:
    """An equation on single entries. A match gives each variable an array over the root's axes and the summed ones."""

    def __init__(self, declared: Equation) -> None:
        parameters = inspect.signature(declared.sides).parameters.values()
        self.names = {b.argument(k, ()).wire: parameter.name for k, parameter in enumerate(parameters)}
        has_rest = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
        self.rest = list(self.names)[-1] if has_rest else None
        left, right, *self.conditions = declared.sides(*(variable.array for variable in self.names))
        self.left: Wire = left.wire
        self.right: Wire = right.wire
        if unbound := set(filter(_is_variable, walk([self.right]))) - set(walk([self.left])):
            name = min(self.names[variable] for variable in unbound)
            raise RewriteError(f"the right side of {declared.name} uses the variable {name}, which the left lacks")
        self.pattern = pattern_of(self.left, self.conditions, self.rest, self._is_symmetric)

    @cached_property
    def statement(self) -> str:
        clauses = []
        for part in dict.fromkeys(condition.part.wire for condition in self.conditions):
            required, barred = _asked_of(part, self.conditions)
            subject = "the whole" if part is self.left else f"`{self._text(part)}`"
            words = [*map(str.lower, _names(required)), *(f"not {name.lower()}" for name in _names(barred))]
            clauses.append(f"{subject} is {' and '.join(words)}")
        condition = f", if {', '.join(clauses)}" if clauses else ""
        return f"`{self._text(self.left)} = {self._text(self.right)}`{condition}."

    def _text(self, part: Wire, bracketed: bool = False) -> str:
        """Unlike the printer for graphs, this keeps every bracket, since some laws only move those."""
        if not part.operands:
            return "…" if part is self.rest else self.names.get(part) or formula(part.array)
        if part.op == ops.Map("add"):
            terms = " + ".join(self._text(source, source.op == part.op) for source in part.inputs)
            return f"({terms})" if bracketed else terms
        if part.op == ops.Contract():
            factors = "·".join(self._text(source, True) for source in part.inputs)
            return f"Σ {factors}" if part.targets else factors
        return f"{part.op.label}({', '.join(map(self._text, part.inputs))})"

    def rewrite(self, match: Match) -> Iterator[Array]:
        assert match.found is not None
        root = match.root
        bound = list(self._bindings(self.left, match.found, root.array))
        domain = max((x.shape for _, xs in bound if xs for x in xs), key=len)
        values: dict[Wire, list[Array]] = {}
        for part, xs in bound:
            if xs is None or any(x.shape not in (root.shape, domain) for x in xs):
                return
            over_domain = [spread(x, range(x.rank), domain) for x in xs]
            if values.setdefault(part, over_domain) != over_domain:
                return
        yield self._instance(self.right, values, domain, len(root.shape))

    def example(self, i: int, j: int, k: int, n: int) -> Array:
        """A left side whose variables vary along different axes, and meet their conditions."""
        sums = any(part.targets for part in walk([self.left]))
        domain = (i, j, k) if sums else (i, j)
        values = {}
        for number, variable in enumerate(self.names):
            required, _ = _asked_of(variable, self.conditions)
            shape = [1 if number and axis == (number + n) % 2 else size for axis, size in enumerate(domain)]
            if Property.INVARIANT in required:
                shape[-1] = 1
            x = b.weight(f"w{number}", shape) if Property.FIXED in required else b.argument(number, shape)
            values[variable] = [(b.pointwise("exp", x) if Property.POSITIVE in required else x).expand(domain)]
        return self._instance(self.left, values, domain, 2)

    def _bindings(self, part: Wire, found: Found, x: Array) -> Iterator[tuple[Wire, list[Array] | None]]:
        """Each variable with the arrays that it meets. None says that a constant has another value."""
        if isinstance(part.op, ops.Constant):
            if b.value_of(x) != part.op.value:
                yield part, None
            return
        if not found.operands:
            yield part, [x]
            return
        operands = inlined(x)
        inputs = [source for source in part.inputs if source is not self.rest]
        for source, slot, inner in zip(inputs, found.slots, found.operands, strict=True):
            yield from self._bindings(source, inner, operands[slot])
        if self.rest is not None and self.rest in part.inputs:
            yield self.rest, [y for slot, y in enumerate(operands) if slot not in found.slots]

    def _instance(self, side: Wire, values: Mapping[Wire, list[Array]], domain: Shape, rank: int) -> Array:
        """A side over the first `rank` axes of the domain. Its sums run over the others."""
        dtype = next(x.dtype for xs in values.values() for x in xs)
        image = dict(values)
        for part in walk([side], values.__contains__):
            if part in values:
                continue
            operands = [x for source in part.inputs for x in image[source]]
            if isinstance(part.op, ops.Constant):
                made = b.constant(part.op.value, dtype, domain)
            elif part.targets:
                made = spread(summed(operands, rank), range(rank), domain)
            else:
                made = b.mul(*operands) if part.op.reduces else b.pointwise(part.op.label, *operands)
            image[part] = [made]
        return keep(image[side][0], range(rank))

    def _is_symmetric(self, part: Wire) -> bool:
        """Whether trading an edge's two operands only trades two variables that the equation treats alike."""
        if len(part.inputs) != 2 or self.rest in part.inputs:
            return False
        first, second = part.inputs
        for u, v in itertools.combinations(self.names, 2):
            traded = {u: v, v: u}
            stays = all(_shape(side, traded) == _shape(side, {}) for side in (self.left, self.right))
            if stays and _shape(first, traded) == _shape(second, {}):
                return True
        return False


def _shape(side: Wire, renamed: Mapping[Wire, Wire]) -> Hashable:
    """The same for sides that differ only in the order of operands that commute."""
    if not side.operands:
        return renamed.get(side, side)
    operands = [_shape(source, renamed) for source in side.inputs]
    return side.op, side.targets, tuple(sorted(operands, key=repr) if side.op.commutes else operands)
