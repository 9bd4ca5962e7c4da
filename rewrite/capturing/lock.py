"""The lock under which the user's models are traced or run."""

import threading

LOCK = threading.RLock()
"""Tracing swaps a module's weights for fake ones and sets flags that are global in torch, so threads take turns."""
