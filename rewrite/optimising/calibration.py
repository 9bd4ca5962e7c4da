"""Measuring this machine's CPU, once."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import time
from collections.abc import Callable
from functools import cache, partial

import torch

from hypergraph.errors import RewriteError
from rewrite.lowering.kernels.c.functions import header
from rewrite.lowering.kernels.c.launching import compiler_problem
from rewrite.lowering.kernels.c.runtime import build_c
from rewrite.optimising import store
from rewrite.optimising.library import SLOW_ON_A_CPU

MIB = 1 << 20
_VERSION = 6
_PASSES = 2
_USUAL = {
    "float32": 60e9,
    "float64": 30e9,
    "bfloat16": 60e9,
    "float16": 15e9,
    "kernel": 60e9,
    "vector": 30e9,
    "functions": 30e9,
    "near": 30e9,
    "far": 15e9,
}
"""For each core: operations a second in the library's products, in a C kernel's, in vectors and in torch's slow
functions, and bytes a second from two caches."""
_MULTIPLY_ADDS = """
int kernel(int turns) {
    reals sum[12], x = all_reals(0.5f / turns);
    UNROLL for (int k = 0; k < 12; k++) sum[k] = all_reals(k);
    for (int turn = 0; turn < turns; turn++) UNROLL for (int k = 0; k < 12; k++) sum[k] = sum[k] * x + x;
    UNROLL for (int k = 1; k < 12; k++) sum[0] += sum[k];
    return sum[0][0] < 0 ? 0 : 2 * 12 * LANES;
}"""
"""Returns the operations in one turn."""
_OF_PEAK = 0.85
"""The share of a core's peak that the products in a C kernel reach."""


def rates() -> dict[str, float]:
    """The keys of `_USUAL`, and "main" and "read" for the bandwidths of main memory, for all of torch's cores.

    With REWRITE_CALIBRATE=0 they are those of a usual core, which makes every choice the same on every machine.
    """
    cores = torch.get_num_threads()
    if os.environ.get("REWRITE_CALIBRATE") == "0":
        return _usual(cores)
    machine = (platform.node(), platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.__version__)
    return _calibrated(repr(("calibration", _VERSION, *machine, cores, compiler_problem() is None)))


def _usual(cores: int) -> dict[str, float]:
    return {name: rate * cores for name, rate in _USUAL.items()} | {"main": 4e9 * cores**0.7, "read": 10e9 * cores**0.7}


@cache
def _calibrated(key: str) -> dict[str, float]:
    if (found := store.read(key)) is None:
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            # Steps of a quarter of an octave hide most of the noise.
            found = {name: 2 ** (round(4 * math.log2(rate)) / 4) for name, rate in _measured().items()}
        if found["near"] < _USUAL["near"] / 10:
            # torch's threads had to wait for cores that others were using. That must not mislead every later search.
            return _usual(torch.get_num_threads())
        with contextlib.suppress(RewriteError):  # Each search says that it could not be cached.
            store.write(key, found)
    return dict(found)


def _measured() -> dict[str, float]:
    """The best of a few passes, as a shared machine has slow spells that outlast one rate's measurement."""
    passes = [_one_pass() for _ in range(_PASSES)]
    return {name: max(found[name] for found in passes) for name in passes[0]}


def _one_pass() -> dict[str, float]:
    cores, found = torch.get_num_threads(), {}
    for name in ("float32", "float64", "bfloat16", "float16"):
        found[name] = _products(getattr(torch, name))
    near, far, main = (torch.ones(size // 4, dtype=torch.float32) for size in (MIB * cores // 4, 20 * MIB, 64 * MIB))
    # A model's intermediates follow each other through the shared cache, so "far" is measured on more than fits there.
    for name, x in (("near", near), ("far", far)):
        found[name] = 2 * x.nbytes / _fastest(partial(torch.neg, x, out=torch.empty_like(x)))
    # This includes the page faults of a fresh allocation, which is what a large intermediate is.
    found["main"] = 2 * main.nbytes / _fastest(main.neg)
    # What is read from there is mostly a matrix of weights or a cache, for a few rows of a product.
    found["read"] = main.nbytes / _fastest(partial(torch.mv, main.view(-1, 1024), near[:1024]))
    # Pointwise functions run at about half the rate of matrix products, where memory does not hold them up.
    found["vector"] = found["float32"] / 2
    x = torch.linspace(-3, 3, cores << 16)
    slow = ("exp", "elu", "tanh", "gelu")
    seconds = sum(_fastest(partial(getattr(torch.ops.aten, name), x)) for name in slow)
    found["functions"] = len(x) * sum(map(SLOW_ON_A_CPU.__getitem__, slow)) / seconds
    return found | {"kernel": found["float32"] if compiler_problem() else cores * _kernel_products()}


def _kernel_products() -> float:
    """Of one core. A library that was tuned for another maker's processors may be well below this."""
    source, turns = "\n".join(["#define DOUBLE 0", header([_MULTIPLY_ADDS]), _MULTIPLY_ADDS]), 200_000
    kernel = build_c(source).kernel
    return _OF_PEAK * turns * int(kernel(turns)) / _fastest(partial(kernel, turns))


def _products(dtype: torch.dtype) -> float:
    """The matrices grow only while that is quick, as a datatype that is emulated may be very slow."""
    rate = 0.0
    for n in (128, 384, 768):
        x = torch.ones(n, n, dtype=dtype)
        seconds = _fastest(partial(torch.mm, x, x))
        rate = max(rate, 2 * n**3 / seconds)
        if seconds > 0.003:
            break
    return rate


def _fastest(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 0.03 and len(times) < 200):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
