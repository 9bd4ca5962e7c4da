"""What a model is: axes, reindexings, operators, terms and hypergraphs."""

from hypergraph.errors import AxisError, FormatError, RewriteError
from hypergraph.evaluate import evaluate
from hypergraph.graph import Hypergraph

__all__ = ["AxisError", "FormatError", "Hypergraph", "RewriteError", "evaluate"]
