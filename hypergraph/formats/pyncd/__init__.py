"""The JSON of pyncd and tsncd, the libraries of "Weaves, Wires, and Morphisms" (Abbott and Zardini)."""

from hypergraph.formats.pyncd.document import holds_term
from hypergraph.formats.pyncd.reading import read
from hypergraph.formats.pyncd.writing import write

__all__ = ["holds_term", "read", "write"]
