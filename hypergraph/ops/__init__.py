"""The primitive operators, one record for each. An operator sees only the target axes of its operands."""

from hypergraph.ops.calls import Defined, Opaque
from hypergraph.ops.functions import POINTWISE, Pointwise
from hypergraph.ops.indexing import Concat, Gather, Scatter
from hypergraph.ops.leaves import Carry, Constant, Divisor, Draw, Input, Leaf, Position, Table, Weight
from hypergraph.ops.pointwise import Cast, Map
from hypergraph.ops.record import Op, Params, Type, Types, Values
from hypergraph.ops.reductions import Contract, Reduce, TopK
from hypergraph.ops.scan import Scan

__all__ = [
    "POINTWISE",
    "Carry",
    "Cast",
    "Concat",
    "Constant",
    "Contract",
    "Defined",
    "Divisor",
    "Draw",
    "Gather",
    "Input",
    "Leaf",
    "Map",
    "Op",
    "Opaque",
    "Params",
    "Pointwise",
    "Position",
    "Reduce",
    "Scan",
    "Scatter",
    "Table",
    "TopK",
    "Type",
    "Types",
    "Values",
    "Weight",
]
