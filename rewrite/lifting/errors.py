"""The ways in which reading a kernel stops."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from hypergraph.errors import RewriteError

MOST_WORK = 300_000
"""Steps of about 0.1 ms. They are counted and not timed, so that a busy machine gives the same verdict."""

_left: ContextVar[list[int] | None] = ContextVar("work left", default=None)


class Unreadable(RewriteError):
    """A kernel does something that is not read. `prove` answers "unknown", with this as its reason."""


class Unroll(Exception):
    """A loop has no closed form. The kernel is read again, with the loop at `source` written out."""

    def __init__(self, source: str, reason: str) -> None:
        super().__init__(reason)
        self.source, self.reason = source, reason


@contextlib.contextmanager
def limited_work() -> Iterator[None]:
    token = _left.set([MOST_WORK])
    try:
        yield
    finally:
        _left.reset(token)


def spend(steps: int) -> None:
    if (left := _left.get()) is not None:
        left[0] -= steps
        if left[0] < 0:
            raise Unreadable("its formula is too large to work out. Try a smaller example")
