"""Tiling, derived by general steps.

`regions` finds intermediates that are much larger than what is made from them. `loops` splits the result's
axes into tiles. `grouping` groups the long reductions, `streaming` splits them into tiles, and `split_k` splits
them among parallel programs. `pulling` slides each tile back through the producers. `plans` chooses the sizes.
Every step is logged for the proof.
"""
