"""The time that a search has left."""

from __future__ import annotations

import time


class OutOfTime(Exception):
    """Raised inside a search whose time is up. `prove` turns it into "unknown"."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self.end - time.monotonic()

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime

    def share(self, fraction: float, most: float = float("inf")) -> Deadline:
        """An earlier deadline, for one stage of the search."""
        return Deadline(min(self.left * fraction, most))
