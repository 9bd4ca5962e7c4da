"""Reverse-mode differentiation of hypergraphs."""

from hypergraph.differentiating.graphs import derived, gradient, gradient_for, trainable
from hypergraph.differentiating.pullback import CUSTOM, SOURCE, NotDifferentiable, pullback

__all__ = ["CUSTOM", "SOURCE", "NotDifferentiable", "derived", "gradient", "gradient_for", "pullback", "trainable"]
