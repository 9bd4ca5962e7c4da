"""Well-known architectures, each a page of the term language.

A page has `model(**options)`, whose sizes are all free settings, and the two presets `SMALL` and `PUBLISHED`.

    get("llama")                       # the small preset
    get("llama", "published")          # the same as get("llama:published")
    get("llama", layers=1, tokens=64)  # a preset with changes
"""

from __future__ import annotations

import importlib

from hypergraph import RewriteError, Term
from hypergraph.terms.axes import Size

__all__ = ["NAMES", "PRESETS", "get"]

NAMES = (
    "attention",
    "transformer",
    "convolution",
    "llama",
    "standard_block",
    "parallel_block",
    "mixture_of_experts",
    "deepseek_v3",
)
PRESETS = ("small", "published")


def get(name: str, preset: str = "small", /, **sizes: Size) -> Term:
    """A model at a preset's sizes, except for those given. A preset in the name, after a colon, comes first."""
    name, _, chosen = name.lower().replace("-", "_").partition(":")
    preset = chosen or preset
    if name not in NAMES:
        raise RewriteError(f"the zoo has no model {name!r}; it has: {', '.join(NAMES)}")
    if preset not in PRESETS:
        raise RewriteError(f"there is no preset {preset!r}; there are: {', '.join(PRESETS)}")
    page = importlib.import_module(f"{__name__}.{name}")
    model: Term = page.model()
    return model.sized(**{**getattr(page, preset.upper()), **sizes})
