"""Prove deep-learning blocks equal and find their fastest form."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from hypergraph.errors import RewriteError
from rules.proof import Proof, ProofError

if TYPE_CHECKING:
    from rewrite.capturing import capture
    from rewrite.comparing import Access, Comparison, Locality, accessibility, compare, equivariant, locality
    from rewrite.gradients import gradient
    from rewrite.loading import build, load, save
    from rewrite.optimising import Cost, Form, Target, forms, optimize
    from rewrite.proving import Counterexample, Rule, Verdict, check, prove
    from rewrite.reporting import draw, report
    from rewrite.rounding import Precision, precision

__all__ = [
    "Access",
    "Comparison",
    "Cost",
    "Counterexample",
    "Form",
    "Locality",
    "Precision",
    "Proof",
    "ProofError",
    "RewriteError",
    "Rule",
    "Target",
    "Verdict",
    "accessibility",
    "build",
    "capture",
    "check",
    "compare",
    "draw",
    "equivariant",
    "forms",
    "gradient",
    "load",
    "locality",
    "optimize",
    "precision",
    "prove",
    "report",
    "save",
]

# Most of these import torch, which takes seconds, so each is imported when it is first used.
_HOMES = {
    "capturing": ("capture",),
    "comparing": ("Access", "Comparison", "Locality", "accessibility", "compare", "equivariant", "locality"),
    "gradients": ("gradient",),
    "loading": ("build", "load", "save"),
    "optimising": ("Cost", "Form", "Target", "forms", "optimize"),
    "proving": ("Counterexample", "Rule", "Verdict", "check", "prove"),
    "reporting": ("draw", "report"),
    "rounding": ("Precision", "precision"),
}


def __getattr__(name: str) -> Any:
    if name in ("testing", "zoo"):
        return importlib.import_module(f"rewrite.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"rewrite.{home}"), name)
    raise AttributeError(f"module 'rewrite' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
