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
def c_kernel(source: str, double: bool) -> Any:
    try:
        return build_c("\n".join([f"#define DOUBLE {int(double)}", C_HEADER, source])).kernel
    except OSError as error:
        warnings.warn(f"a C kernel cannot be built, so torch does its work: {error}", stacklevel=2)
        return None


def is_traced() -> bool:
    """Whether something records torch's calls, and so would miss a kernel's work."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or bool(proxies and proxies.get_proxy_mode())  # type: ignore[attr-defined, no-untyped-call]


def is_plain(x: torch.Tensor) -> bool:
    """Whether a tensor is just numbers in this process's memory, of which no derivative is wanted."""
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or not x.is_cpu or x.is_neg():
        return False
    _, tangent = torch.autograd.forward_ad.unpack_dual(x)  # type: ignore[no-untyped-call]
    if tangent is not None or (x.requires_grad and torch.is_grad_enabled()):
        return False
    try:
        return x.data_ptr() != 0 or x.numel() == 0
    except RuntimeError:  # It is sparse, or stands for a batch under vmap.
        return False


def run_c(
    source: str, reads: Sequence[Any], writes: Sequence[Any], *sizes: int, double: bool = False, spare: Any = None
) -> Any:
    """A kernel's results, or None if torch has to compute them.

    `reads` has a tensor, a shape and a datatype for each array, and `writes` a shape and a datatype. The result
    may go into `spare`, which is one of those that are read.
    """
    if is_traced() or not all(is_plain(x) and x.dtype == dtype for x, _, dtype in reads):
        return None
    if (kernel := c_kernel(source, double)) is None:
        return None
    for x, shape, _ in reads:
        if x.shape != shape:
            raise Refusal(f"a kernel for an array of shape {list(shape)} was given one of {list(x.shape)}")
    if spare is not None and spare.is_contiguous() and spare.numel() == math.prod(writes[0][0]):
        results = [spare.view(writes[0][0])]
    else:
        results = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in writes]
    if not is_plain(results[0]):
        return None
    arrays = [x.contiguous() for x, _, _ in reads] + results
    addresses = (ctypes.c_void_p * len(arrays))(*[x.data_ptr() for x in arrays])
    fault = kernel(addresses, (ctypes.c_long * len(sizes))(*sizes), torch.get_num_threads())
    if fault:
        raise IndexError("an index is out of range") if fault == 1 else MemoryError("no room for a kernel's tiles")
    return results[0] if len(results) == 1 else tuple(results)
