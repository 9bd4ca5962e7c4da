"""The one clock: the moment at which a caller's `timeout` runs out."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hypergraph.errors import RewriteError

_enforced: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """Raised inside a search whose time is up. It never reaches the user, who gets what was found so far."""


class Deadline:
    def __init__(self, seconds: float = math.inf) -> None:
        self.end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self.end - time.monotonic()

    @property
    def passed(self) -> bool:
        return self.left <= 0

    def check(self) -> None:
        if self.passed:
            raise OutOfTime

    def share(self, fraction: float, most: float = math.inf) -> Deadline:
        """An earlier deadline, for one stage of the search."""
        return Deadline(min(self.left * fraction, most))

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Apply this deadline, on this thread, to code that is not handed one, such as the checker's normal form."""
        token = _enforced.set(min(_enforced.get(), self.end))
        try:
            yield
        finally:
            _enforced.reset(token)


def require_timeout(timeout: object) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise RewriteError(f"timeout must be a positive number of seconds, not {timeout!r}")


def is_overdue() -> bool:
    """Whether a deadline that is being enforced has passed."""
    return time.monotonic() > _enforced.get()
