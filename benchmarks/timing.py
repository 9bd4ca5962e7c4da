"""Timing and memory, shared by the benchmarks."""

from __future__ import annotations

import itertools
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler announces each start and stop.

import torch


def _on_gpu(args: Sequence[Any]) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_cuda for x in args)


def seconds(runs: Mapping[str, Callable[..., Any]], args: Sequence[Any], rounds: int = 7) -> dict[str, float]:
    """The median time of a call to each run. They take turns, so that a noisy machine slows all alike."""
    wait = torch.cuda.synchronize if _on_gpu(args) else lambda: None
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            calls, start = 0, time.perf_counter()
            while not calls or time.perf_counter() - start < 0.05:
                run(*args)
                wait()
                calls += 1
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def peak_bytes(run: Callable[..., Any], args: Sequence[Any]) -> int:
    """The most that a call holds at once in torch's allocator, beyond its inputs and weights."""
    if _on_gpu(args):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(*args)
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run(*args)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), default=0)


def machine(device: str = "cpu") -> str:
    if device.startswith("cuda"):
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.processor())
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header: Sequence[str], rows: Iterable[Iterable[object]] = ()) -> str:
    """In Markdown."""
    return "\n".join([row(header), "|---" + "|--:" * (len(header) - 1) + "|", *map(row, rows)])


def short(x: float) -> str:
    """To three figures."""
    return "" if x != x else f"{x:,.0f}" if x >= 100 else f"{x:#.3g}"
