"""Reverse-mode differentiation of hypergraphs."""

from hypergraph.differentiating.graphs import gradient, gradient_for, trainable
from hypergraph.differentiating.pullback import NotDifferentiable, pullback

__all__ = ["NotDifferentiable", "gradient", "gradient_for", "pullback", "trainable"]
