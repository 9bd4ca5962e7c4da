"""Machines, as data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from hypergraph.errors import RewriteError
from rewrite.optimising.calibration import rates

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Target:
    """What the cost model knows of a machine. Rates are per second, for the whole machine."""

    name: str
    matmul_flops: Mapping[str, float]
    """By datatype. One that is not listed runs at `vector_flops`."""
    vector_flops: float
    memory: tuple[tuple[float, float], ...]
    """The size and the bandwidth of each level in bytes, from the fastest to main memory."""
    fast_bytes: int
    """What one parallel unit can hold a tile in: shared memory on a GPU, its own cache on a CPU."""
    launch_seconds: float
    units: int
    gpu: bool = True
    host_seconds: float = 60e-6
    """What launching a generated kernel from Python takes, beyond a call to torch."""
    compiled_seconds: float = 100e-6
    """What entering a function under `torch.compile` takes, its guards included."""
    half_rate_sides: tuple[int, int, int] = (6, 12, 12)
    """The lengths of a matrix product's three sides, shortest first, at each of which its rate is halved."""
    reused_bytes: int = 4 * MIB
    """A CPU's allocator often gives larger blocks back to the system, so each step of a loop pays for fresh pages."""
    register_entries: int = 128 * 128
    """The most entries of one tile that a block of GPU threads can hold without spilling."""
    tensor_cores: bool = True
    """Whether a GPU kernel's products of 16-bit floats run on them."""
    kernel_flops: float | None = None
    """Of the float32 products in a C kernel, if that is not the library's rate."""
    read_bandwidth: float | None = None
    """Of a CPU's main memory, for arrays that are already there."""
    function_flops: float | None = None
    """Of torch's exponentials and the like on a CPU, if that is not `vector_flops`."""

    def __post_init__(self) -> None:
        rates = [*self.matmul_flops.values(), self.vector_flops, *(x for level in self.memory for x in level)]
        if not self.memory or min([*rates, self.fast_bytes, self.units]) <= 0 or self.launch_seconds < 0:
            raise RewriteError(f"the target {self.name} needs a memory level, and rates and sizes above zero")

    def bandwidth(self, working_set: float) -> float:
        """Of the fastest level that holds this many bytes."""
        return next((rate for size, rate in self.memory if working_set <= size), self.memory[-1][1])

    def transfer(self, read: float, written: float, working_set: float) -> float:
        """The seconds that moving some bytes takes. A CPU's last rate is that of fresh pages, which reads never are."""
        has_page_rate = not self.gpu and len(self.memory) > 2
        reading = self.bandwidth(min(working_set, self.memory[-2][0]) if has_page_rate else working_set)
        writing = self.bandwidth(working_set) if not has_page_rate or written > self.memory[-2][0] else reading
        passes = 2 if writing < reading else 1
        if has_page_rate and self.read_bandwidth and read > self.memory[-2][0]:
            reading = min(reading, self.read_bandwidth)
        return read / reading + written * passes / writing


def _cpu() -> Target:
    cores, measured = torch.get_num_threads(), rates()
    matmul = {name: rate for name, rate in measured.items() if "float" in name}
    memory = ((MIB * cores, measured["near"]), (24 * MIB, measured["far"]), (math.inf, measured["main"]))
    target = Target("cpu", matmul, measured["vector"], memory, MIB, 4e-6, cores, gpu=False, host_seconds=8e-6)
    kernel, read, functions = (measured[name] for name in ("kernel", "read", "functions"))
    return replace(target, kernel_flops=kernel, read_bandwidth=read, function_flops=functions)


def _gpu(name: str, half: float, single: float, l2: tuple[int, float], hbm: float, shared: int, units: int) -> Target:
    matmul = {"float16": half, "bfloat16": half, "float32": single, "float64": single}
    return Target(name, matmul, single, (l2, (math.inf, hbm)), shared, 5e-6, units)


def _of_device(device: torch.device) -> Target:
    """The sizes are the device's own. The rates follow from them, its clocks and its generation."""
    card = torch.cuda.get_device_properties(device)
    capability, units = (card.major, card.minor), card.multi_processor_count
    cycles = units * 1e3 * getattr(card, "clock_rate", 1.5e6)
    single = cycles * (128 if capability <= (8, 0) else 256)
    # Triton uses the tensor cores from Ampere on. Those of the consumer cards are half as wide.
    half = single if capability < (8, 0) else cycles * {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192}.get(capability, 1024)
    main = 2e3 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8 or 8 * cycles
    shared = card.shared_memory_per_multiprocessor - KIB  # The driver keeps that much of each block's.
    target = _gpu(card.name, half, single, (card.L2_cache_size, 2 * main), main, shared, units)
    return replace(target, tensor_cores=capability >= (8, 0))


TARGETS: dict[str, Callable[[], Target]] = {
    "cpu": _cpu,
    "a100": lambda: _gpu("a100", 312e12, 19.5e12, (40 * MIB, 4.0e12), 1.9e12, 163 * KIB, 108),
    "h100": lambda: _gpu("h100", 798e12, 67e12, (50 * MIB, 5.5e12), 3.0e12, 227 * KIB, 132),
}


def resolve(target: str | Target | None, device: torch.device | None = None) -> Target:
    """With no target named, the one that `device` is."""
    if isinstance(target, Target):
        return target
    if target is None:
        return _of_device(device) if device is not None and device.type == "cuda" else _cpu()
    if not isinstance(target, str) or target.lower() not in TARGETS:
        raise RewriteError(f"there is no target {target!r}. Use {', '.join(TARGETS)}, or a rewrite.Target.")
    return TARGETS[target.lower()]()
