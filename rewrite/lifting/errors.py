"""The two ways in which reading a kernel stops."""

from __future__ import annotations

from hypergraph.errors import RewriteError


class Unreadable(RewriteError):
    """A kernel does something that is not read. `prove` answers "unknown", with this as its reason."""


class Unroll(Exception):
    """A loop has no closed form. The kernel is read again, with the loop at `source` written out."""

    def __init__(self, source: str, reason: str) -> None:
        super().__init__(reason)
        self.source, self.reason = source, reason
