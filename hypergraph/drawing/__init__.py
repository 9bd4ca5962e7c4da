"""String diagrams as SVG. docs/diagrams.md says how to read them.

`modules` folds the edges into boxes, `scene` makes nodes of them, `ordering` and `layout` place those,
`shapes` draws each, and `page` puts the diagrams together.
"""

from hypergraph.drawing.page import draw

__all__ = ["draw"]
