"""Results for the eye: drawings of any model, and pages that explain a form or a verdict. See docs/diagrams.md."""

from rewrite.reporting.derivation import steps
from rewrite.reporting.figures import draw
from rewrite.reporting.pages import report

__all__ = ["draw", "report", "steps"]
