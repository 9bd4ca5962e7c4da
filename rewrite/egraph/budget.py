"""What a search may spend. It is counted in work, so that a search ends at the same place on every run."""

from __future__ import annotations

from dataclasses import dataclass, field

from hypergraph.deadline import Deadline


@dataclass
class Budget:
    """One for a whole search, however many e-graphs and tilings it takes. The deadline is only a last resort."""

    deadline: Deadline = field(default_factory=Deadline)
    work: int = 30_000
    """A unit is one match of a law tried, or one step of a tiled or chunked form derived."""
    nodes: int = 4000
    """The most terms in one e-graph."""
    detours: int = 2
    """How many rewrites that do not lower the cost may lead to any one term."""
    spent: int = 0

    def spend(self, work: int = 1) -> None:
        self.spent += work

    @property
    def exhausted(self) -> str | None:
        """Why the search has to stop, or None if it may go on."""
        if self.spent >= self.work:
            return f"work limit ({self.work:,}) reached"
        return "time limit reached" if self.deadline.passed else None
