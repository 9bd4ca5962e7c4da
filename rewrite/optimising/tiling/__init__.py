"""Tiling, derived by general steps.

`regions` finds intermediates that are much larger than what is made from them. `loops` splits the result's
axes into tiles, and `streaming` splits long reductions. `pulling` slides each tile back through the
producers. `plans` chooses the sizes. Every step is logged for the proof.
"""
