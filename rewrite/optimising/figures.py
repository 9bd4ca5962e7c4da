"""The figures that are predicted for a call, and how they are written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Cost:
    """Predictions for one call: arithmetic, bytes moved, the most held beyond inputs and weights, and time."""

    flops: float = 0
    bytes: float = 0
    peak_bytes: float = 0
    seconds: float = 0
    kernels: float = 0

    def __add__(self, other: Cost) -> Cost:
        peak = max(self.peak_bytes, other.peak_bytes)
        sums = (self.flops + other.flops, self.bytes + other.bytes)
        return Cost(*sums, peak, self.seconds + other.seconds, self.kernels + other.kernels)

    def repeated(self, times: float) -> Cost:
        return Cost(self.flops * times, self.bytes * times, self.peak_bytes, self.seconds * times, self.kernels * times)

    def rows(self) -> dict[str, str]:
        return {
            "time": duration(self.seconds),
            "peak memory": amount(self.peak_bytes),
            "arithmetic": operations(self.flops),
            "bytes moved": amount(self.bytes),
            "kernels": f"{self.kernels:,.0f}",
        }

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return "predicted: " + ", ".join(f"{name} {value}" for name, value in self.rows().items())


def amount(value: float, units: Sequence[str] = ("B", "KiB", "MiB", "GiB", "TiB"), step: int = 1024) -> str:
    k = 0
    while value >= 999.5 and k < len(units) - 1:
        value, k = value / step, k + 1
    return f"{value:.3g} {units[k]}"


def duration(seconds: float) -> str:
    return amount(seconds * 1e6, ("µs", "ms", "s"), 1000)


def operations(flops: float) -> str:
    return amount(flops, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"), 1000)
