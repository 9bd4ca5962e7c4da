"""The lock under which the user's models are traced or run, and the seed that they run with."""

import contextlib
import gc
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch

LOCK = threading.RLock()
"""Tracing swaps a module's weights for fake ones and sets flags that are global in torch, so threads take turns."""


@contextlib.contextmanager
def holding_lock() -> Iterator[None]:
    """`LOCK`, as a decorator. Python's collector runs seldom meanwhile, as most of what a job makes stays alive."""
    with LOCK:
        thresholds = gc.get_threshold()
        gc.set_threshold(thresholds[0] and max(thresholds[0], 100_000), 50)
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)


@contextlib.contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Give torch, numpy and Python a fixed seed, and put their states back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices):
            # `torch.manual_seed` would also leave a seed waiting for devices that have not been started.
            torch.default_generator.manual_seed(seed)
            for device in devices:
                torch.cuda.default_generators[device].manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
