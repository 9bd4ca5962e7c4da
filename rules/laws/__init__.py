"""The laws that the e-graph searches with, one module for each family."""

from rules.declare import Rule
from rules.laws import algebra, associativity, bifunctoriality, library, sliding, symmetry

RULES: tuple[Rule, ...] = tuple(
    value
    for module in (associativity, bifunctoriality, symmetry, sliding, algebra, library)
    for value in vars(module).values()
    if isinstance(value, Rule)
)
