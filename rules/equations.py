"""Rules that are one equation between arrays."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hypergraph import build as b
from hypergraph import ops
from hypergraph.errors import RewriteError
from hypergraph.wire import Array, Wire, walk
from rules.declare import Match, Pattern, Rule, tags_of

Sides = Callable[..., tuple[Array, Array]]


@dataclass(frozen=True)
class Equation:
    """`sides` takes one array for each variable, and returns the left and the right side."""

    name: str
    sides: Sides

    @property
    def arity(self) -> int:
        return len(inspect.signature(self.sides).parameters)

    def as_rule(self) -> Rule:
        """A pointwise equation, used from left to right."""
        variables = [b.argument(k, ()) for k in range(self.arity)]
        left, right = (x.wire for x in self.sides(*variables))
        if unbound := {w.op.label for w in walk([right]) if isinstance(w.op, ops.Input)} - _names(left):
            raise RewriteError(f"the right side of {self.name} uses variable {min(unbound)}, which the left lacks")

        def rewrite(match: Match) -> Iterator[Array]:
            for bound in _unify(left, match.root.array, {}):
                if match.context.all_finite(bound.values()):
                    yield self.sides(*(bound[x.wire] for x in variables))[1]
                    return

        def example(*sizes: int) -> Array:
            return self.sides(*(b.argument(k, sizes[k % 2 : 2]) for k in range(self.arity)))[0]

        statement = inspect.cleandoc(self.sides.__doc__ or self.name).splitlines()[0]
        return Rule(self.name, "algebra", statement, _pattern(left), rewrite, example)


def equation(sides: Sides) -> Equation:
    """Declare an equation: a function of arrays that returns its two sides."""
    return Equation(sides.__name__.replace("_", " "), sides)


def _names(side: Wire) -> set[str]:
    return {w.op.label for w in walk([side]) if isinstance(w.op, ops.Input)}


def _pattern(side: Wire) -> Pattern:
    return Pattern(tags_of(side)[-1], tuple(_pattern(w) for w in side.inputs if w.operands))


def _unify(side: Wire, x: Array, bound: dict[Wire, Array]) -> Iterator[dict[Wire, Array]]:
    """The ways to give the variables of a side values that make it `x`."""
    wire = x.wire
    if isinstance(side.op, ops.Input):
        yield from [{**bound, side: x}] if bound.get(side, x) == x else []
    elif isinstance(side.op, ops.Constant):
        yield from [bound] if b.value_of(x) == side.op.value else []
    elif side.op == wire.op and len(side.operands) == len(wire.operands) and wire.degree == wire.operands[0].rank:
        operands = [x.over(y) for y in wire.operands]
        for order in [operands, operands[::-1]] if commutes(wire) else [operands]:
            found = [bound]
            for part, y in zip(side.inputs, order, strict=True):
                found = [more for known in found for more in _unify(part, y, known)]
            yield from found


def commutes(wire: Wire) -> bool:
    return isinstance(wire.op, ops.Contract) or wire.op in [ops.Map(name) for name in ("add", "and", "or", "eq")]
