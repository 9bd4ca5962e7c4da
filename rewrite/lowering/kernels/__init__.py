"""A nest of scans as a tile program, and its printers: `eager` for torch, `c`, and `gpu` for Triton."""
