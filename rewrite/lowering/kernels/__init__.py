"""A nest of scans as one Triton kernel. This only writes text, so it does not import Triton."""
