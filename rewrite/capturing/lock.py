"""The lock under which the user's models are traced or run."""

import contextlib
import threading
from collections.abc import Iterator

LOCK = threading.RLock()
"""Tracing swaps a module's weights for fake ones and sets flags that are global in torch, so threads take turns."""


@contextlib.contextmanager
def holding_lock() -> Iterator[None]:
    """`LOCK`, as a decorator."""
    with LOCK:
        yield
