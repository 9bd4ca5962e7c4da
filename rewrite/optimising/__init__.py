"""Finding the forms of a model, pricing them, and picking the fastest."""

from rewrite.optimising.figures import Cost
from rewrite.optimising.form import Form
from rewrite.optimising.search import describe, forms, optimize
from rewrite.optimising.targets import Target

__all__ = ["Cost", "Form", "Target", "describe", "forms", "optimize"]
