"""The name under which rules written for earlier versions import `inlined` and its companions."""

from hypergraph.passes.axes import axes_of, inlined, keep, plain_axis, spread, used

__all__ = ["axes_of", "inlined", "keep", "plain_axis", "spread", "used"]
