"""Tile programs as Triton kernels."""
