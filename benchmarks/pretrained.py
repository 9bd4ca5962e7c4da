"""Pretrained transformers models through `rewrite.optimize`, beside eager torch and torch.compile.

    python benchmarks/pretrained.py [MODEL ...] [--no-compile] [--device cuda] [--source DIRECTORY]

Each model has eager attention and gets its longest input. Exits 1 if an optimised module's outputs differ from
the model's, or if it has less than 0.95 of eager's speed.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import timing
import torch
import transformers
from torch import Tensor, nn

import rewrite

MODELS = [
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google/vit-base-patch16-224",
]
LEAST_SPEED, TOLERANCE = 0.95, 1e-4
TEXT = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "naming")).split())
"""Some pages of Python's language reference, which come with the interpreter."""


def load(name: str, device: str) -> tuple[nn.Module, dict[str, Tensor]]:
    """A model with the head that it was trained with, and one input of the greatest length."""
    config = transformers.AutoConfig.from_pretrained(name)
    config.use_cache = False
    model = getattr(transformers, config.architectures[0]).from_pretrained(
        name, config=config, attn_implementation="eager"
    )
    if model.main_input_name == "pixel_values":
        shape = (1, config.num_channels, config.image_size, config.image_size)
        inputs = {"pixel_values": torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        encoded = tokenizer(TEXT, truncation=True, max_length=config.max_position_embeddings, return_tensors="pt")
        inputs = {"input_ids": encoded.input_ids}
    return model.to(device).eval(), {key: x.to(device) for key, x in inputs.items()}


def measure(name: str, options: argparse.Namespace) -> tuple[list[str], bool]:
    """A row of the table, and whether the model meets both bars."""
    model, inputs = load(name, options.device)
    (x,) = inputs.values()
    start = time.perf_counter()
    form = rewrite.optimize(model, (x,), cache=False)
    runs: dict[str, Callable[..., Any]] = {"eager": model, "rewrite": form.module}
    searched = time.perf_counter() - start
    if options.source:
        (options.source / f"{Path(name).name}.py").write_text(form.source)
    if options.compile:
        torch.compiler.reset()
        runs["torch.compile"] = torch.compile(model)
    with torch.no_grad():
        want, got = (runs[key](x)[0] for key in ("eager", "rewrite"))
        error = float((got - want).norm() / want.norm())
        del want, got
        seconds = timing.seconds(runs, (x,), options.rounds)
        peaks = {key: timing.peak_bytes(run, (x,)) for key, run in runs.items()}
    speed = seconds["eager"] / seconds["rewrite"]
    cells = [name, "×".join(map(str, x.shape))]
    cells += [f"{seconds[key] * 1e3:,.1f} ms, {peaks[key] / 2**20:,.0f} MiB" for key in runs]
    return [*cells, f"{speed:.2f}×", f"{error:.0e}", f"{searched:.0f} s"], speed >= LEAST_SPEED and error <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="names on the Hugging Face hub, or directories")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave out torch.compile")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--source", type=Path, help="a directory for the generated code")
    options = parser.parse_args()
    if options.source:
        options.source.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]

    print(timing.machine(options.device), end="\n\n")
    runs = ["eager", "rewrite", *["torch.compile"] * options.compile]
    print(timing.table(["model", "input", *runs, "rewrite's speed", "relative error", "optimize took"]))
    held = []
    for name in options.models:
        cells, holds = measure(name, options)
        held.append(holds)
        print(timing.row(cells), flush=True)
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
