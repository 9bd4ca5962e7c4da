"""The normal form: one entry of an array as a sum of guarded products, in index notation.

Every operation is given a value everywhere (`1/0 = 0`, `0·∞ = 0`, `∞ − ∞ = −∞`, an index out of range is
clamped). That changes nothing where a graph is defined, and it makes equalities chain. An identity such
as `x · (1/x) = 1` is then used only where its side condition is known.

The modules call each other in a cycle, as substitution rebuilds what it passes through.
"""
