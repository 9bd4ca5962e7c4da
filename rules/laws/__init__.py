"""What is equal, and under what condition: one module for each family of laws. What is worth trying is not here."""

from rules.declare import Rule
from rules.laws import algebra, associativity, bifunctoriality, library, linear, sliding, symmetry, upsampling

RULES: tuple[Rule, ...] = tuple(
    value
    for module in (associativity, bifunctoriality, symmetry, sliding, algebra, linear, upsampling, library)
    for value in vars(module).values()
    if isinstance(value, Rule)
)
