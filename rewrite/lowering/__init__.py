"""Lowering: a hypergraph becomes Python source that runs alone, and a drop-in module that runs that source."""

from rewrite.lowering.kernels.gpu.launching import kernel_obstacle
from rewrite.lowering.lowered import BACKENDS, Lowered, lower

__all__ = ["BACKENDS", "Lowered", "kernel_obstacle", "lower"]
