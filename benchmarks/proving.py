"""How long `prove` takes: on the labelled pairs, and on Llama-3-8B's layers at several depths.

    python benchmarks/proving.py pairs
    python benchmarks/proving.py depth 8 32 80

The depths need transformers. Their models are on the meta device, and capture is not counted.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
import time
from pathlib import Path

import torch

import rewrite


def pairs() -> None:
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))
    cases, times, right = importlib.import_module("spellings").EVERY, [], 0
    for case in cases:
        sides = case.build()
        start = time.perf_counter()
        right += rewrite.prove(*sides).status == ("equal" if case.equal else "different")
        times.append(time.perf_counter() - start)
    print(f"{right} of {len(cases)} right; median {statistics.median(times):.2f} s, longest {max(times):.1f} s")


def depth(layers: int) -> None:
    from depth import llama

    tokens = torch.zeros(1, 4096, dtype=torch.int64, device="meta")
    graphs = [rewrite.capture(llama(layers, attention).model, (tokens,)) for attention in ("eager", "sdpa")]
    start = time.perf_counter()
    verdict = rewrite.prove(graphs[0], graphs[1])
    if verdict.proof is None:
        raise SystemExit(str(verdict))
    middle = time.perf_counter()
    rewrite.check(verdict.proof, graphs[0], graphs[1])
    print(f"{layers} layers: proved in {middle - start:.1f} s, checked in {time.perf_counter() - middle:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["pairs", "depth"])
    parser.add_argument("layers", type=int, nargs="*", default=[8, 32, 80])
    chosen = parser.parse_args()
    if chosen.what == "pairs":
        pairs()
    else:
        for count in chosen.layers:
            depth(count)
