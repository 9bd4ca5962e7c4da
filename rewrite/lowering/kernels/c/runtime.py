"""Building and calling C kernels. These helpers are copied into generated files, so they may use only torch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import math
import os
import shlex
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from typing import Any

import torch

Refusal = ValueError
C_HEADER = ""


def compile_c(source: str, *options: str) -> bytes:
    """Run the compiler that CC names, and return what it prints. Raises OSError if it is missing or fails."""
    flags = "-O2 -march=native -fopenmp -ffp-contract=fast -fno-math-errno -fwrapv -fPIC -w -x c -".split()
    command = [*shlex.split(os.environ.get("CC") or "cc"), *flags, *options]
    done = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if done.returncode:
        raise OSError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()[:300]}")
    return done.stdout


@functools.cache
def c_machine(compiler: str | None) -> bytes:
    """The compiler's macros, which give its version and this processor's instructions."""
    return b"".join(sorted(compile_c("", "-E", "-dM").splitlines())) + repr(compiler).encode()


def build_c(source: str) -> ctypes.CDLL:
    """Builds are kept by source and machine. Each appears at once, so other processes see all of it or none."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(os.environ.get("REWRITE_CACHE_DIR") or os.path.join(home, "hypergraph-rewrite"), "kernels")
    digest = hashlib.sha256(c_machine(os.environ.get("CC")) + source.encode()).hexdigest()
    kept = os.path.abspath(os.path.join(folder, f"{digest}.so"))
    with contextlib.suppress(OSError):
        return ctypes.CDLL(kept)
    with contextlib.suppress(OSError):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder if os.access(folder, os.W_OK) else None) as scratch:
        built = os.path.abspath(os.path.join(scratch, f"{digest}.so"))
        compile_c(source, "-shared", "-lm", "-o", built)
        library = ctypes.CDLL(built)
        with contextlib.suppress(OSError):
            os.replace(built, kept)
    return library


@functools.cache
def c_kernel(source: str) -> Any:
    try:
        return build_c(source.replace('#include "vectors.h"', C_HEADER)).kernel
    except OSError as error:
        warnings.warn(f"a C kernel cannot be built, so torch does its work: {error}", stacklevel=2)
        return None


def is_traced() -> bool:
    """Whether something records torch's calls, and so would miss a kernel's work."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or bool(proxies and proxies.get_proxy_mode())  # type: ignore[attr-defined, no-untyped-call]


def address_of(x: torch.Tensor) -> int | None:
    """Where a tensor starts, if it is just numbers in this process's memory."""
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or not x.is_cpu or x.is_neg():
        return None
    try:
        address = x.data_ptr()
    except RuntimeError:  # It is sparse, or stands for a batch under vmap.
        return None
    return address if address or x.numel() == 0 else None


def wants_derivative(arrays: Sequence[torch.Tensor]) -> bool:
    if torch.is_grad_enabled() and any(x.requires_grad for x in arrays):
        return True
    forward = torch.autograd.forward_ad
    # Looking for tangents takes longer than a small kernel, and there are none outside `dual_level`.
    may_have_tangents = getattr(forward, "_current_level", 0) >= 0
    return may_have_tangents and any(forward.unpack_dual(x).tangent is not None for x in arrays)  # type: ignore[no-untyped-call]


def run_c(source: str, reads: Sequence[Any], writes: Sequence[Any], *sizes: int, spare: Any = None) -> Any:
    """A kernel's results, or None if torch has to compute them.

    `reads` has a tensor, a shape and a datatype for each array, and `writes` a shape and a datatype. The result
    may go into `spare`, which is one of those that are read.
    """
    if is_traced() or wants_derivative([x for x, _, _ in reads]):
        return None
    copies: list[torch.Tensor] = []
    addresses: list[int | None] = []
    for x, shape, dtype in reads:
        if (address := address_of(x)) is None or x.dtype != dtype:
            return None
        if x.shape != shape:
            raise Refusal(f"a kernel for an array of shape {list(shape)} was given one of {list(x.shape)}")
        if not x.is_contiguous():
            copies.append(x.contiguous())
            address = copies[-1].data_ptr()
        addresses.append(address)
    if (kernel := c_kernel(source)) is None:
        return None
    if spare is not None and spare.is_contiguous() and spare.numel() == math.prod(writes[0][0]):
        results = [spare if spare.shape == writes[0][0] else spare.view(writes[0][0])]
    else:
        results = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in writes]
    addresses += map(address_of, results)
    if None in addresses:
        return None
    pointers = (ctypes.c_void_p * len(addresses))(*addresses)
    fault = kernel(pointers, (ctypes.c_long * len(sizes))(*sizes) if sizes else None, torch.get_num_threads())
    if fault:
        raise IndexError("an index is out of range") if fault == 1 else MemoryError("no room for a kernel's tiles")
    return results[0] if len(results) == 1 else tuple(results)
