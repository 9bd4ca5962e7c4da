"""From a launch of a Triton kernel to ordinary wires.

    launches   takes a launch apart: its tensors, its grid and each configuration
    reading    runs the source on symbolic `blocks`, with `language` for Triton's functions and `loops` for invariants
    memory     finds who writes each entry (`inverting`), and every breach
    formulas   takes the tiles out (`simplifying`, `untiling`, `instances`)
    wiring     makes the wires

`interpreting` runs a launch in Triton's own interpreter. Only the names below work without Triton.
"""

from rewrite.lifting.errors import Unreadable
from rewrite.lifting.undefined import BREACH, UNDEFINED, UNWRITTEN, cause_of, undefined

__all__ = ["BREACH", "UNDEFINED", "UNWRITTEN", "Unreadable", "cause_of", "undefined"]
