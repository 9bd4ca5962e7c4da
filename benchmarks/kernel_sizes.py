"""The CPU time of proving causal flash attention, by its length. Capture is included.

python benchmarks/kernel_sizes.py [TOKENS ...]
"""

import sys
import time
from pathlib import Path

import torch

import rewrite

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from triton_kernels import causal, flash_attention, two_stage_attention

for tokens in map(int, sys.argv[1:] or [256, 4096, 65536]):
    for wrapper in (flash_attention, two_stage_attention):
        example = tuple(torch.randn(1, 2, tokens, 64, device="cpu" if tokens <= 4096 else "meta") for _ in "qkv")
        start = time.process_time()
        verdict = rewrite.prove(causal, lambda *qkv, run=wrapper: run(*qkv, tiles=(128, 64)), example)
        print(f"{wrapper.__name__:22}{tokens:7,} tokens: {verdict.status} in {time.process_time() - start:.1f} s")
