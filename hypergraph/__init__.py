"""What a model is: axes, reindexings, operators, terms and hypergraphs. docs/language.md describes the terms."""

from hypergraph.differentiating import gradient
from hypergraph.drawing import draw
from hypergraph.errors import AxisError, FormatError, RewriteError
from hypergraph.evaluate import evaluate
from hypergraph.formats import table as _table  # noqa: F401  It registers how a graph is pickled.
from hypergraph.graph import Hypergraph
from hypergraph.isomorphism import isomorphic
from hypergraph.terms.arrays import (
    add,
    cast,
    causal_mask,
    causal_weights,
    chosen,
    concat,
    constant,
    einsum,
    elementwise,
    fill,
    multiply,
    reduce,
    reindex,
    scale,
    select,
    shares,
    softmax,
    sparse,
    split,
    top_k,
    typed,
    view,
)
from hypergraph.terms.axes import Axis, axes
from hypergraph.terms.from_graph import term_from
from hypergraph.terms.layers import (
    as_complex,
    as_real,
    convolution,
    dropout,
    embedding,
    layer_norm,
    linear,
    parameter,
    rms_norm,
    rotary,
    rotations,
    windows,
)
from hypergraph.terms.term import Term
from hypergraph.terms.wiring import fork, identity, rearrange, residual

__all__ = [
    "Axis",
    "AxisError",
    "FormatError",
    "Hypergraph",
    "RewriteError",
    "Term",
    "add",
    "as_complex",
    "as_real",
    "axes",
    "cast",
    "causal_mask",
    "causal_weights",
    "chosen",
    "concat",
    "constant",
    "convolution",
    "draw",
    "dropout",
    "einsum",
    "elementwise",
    "embedding",
    "evaluate",
    "fill",
    "fork",
    "gradient",
    "identity",
    "isomorphic",
    "layer_norm",
    "linear",
    "multiply",
    "parameter",
    "rearrange",
    "reduce",
    "reindex",
    "residual",
    "rms_norm",
    "rotary",
    "rotations",
    "scale",
    "select",
    "shares",
    "softmax",
    "sparse",
    "split",
    "term_from",
    "top_k",
    "typed",
    "view",
    "windows",
]
