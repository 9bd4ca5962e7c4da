"""How capture and search grow with depth, on Llama-3-8B's layers on the meta device."""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import time
from typing import Any

import timing
import torch
import transformers

import rewrite


def llama(layers: int, attention: str = "eager") -> Any:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def measure(layers: int) -> list[object]:
    args = (torch.zeros(1, 4096, dtype=torch.int64, device="meta"),)
    model, times = llama(layers), [time.perf_counter()]
    graph = rewrite.capture(model, args)
    times.append(time.perf_counter())
    form = rewrite.optimize(graph, cache=False, timeout=600)
    times.append(time.perf_counter())
    if not form.steps:
        raise SystemExit(str(form))
    seconds = times[1] - times[0], times[2] - times[1]
    return [layers, *(f"{x:.1f}" for x in seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="measure this depth alone")
    if layers := parser.parse_args().layers:
        print(timing.row(measure(layers)))
        return
    header = timing.table(["layers", "capture, s", "optimize, s", "process, MiB"])
    print(timing.machine(), header, sep="\n\n", flush=True)
    for layers in (8, 80):
        subprocess.run([sys.executable, __file__, "--layers", str(layers)], check=True)


if __name__ == "__main__":
    main()
