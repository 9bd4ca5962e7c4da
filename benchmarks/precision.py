"""`rewrite.precision` on pretrained models, beside the errors that they really have.

    python benchmarks/precision.py [MODEL ...] [--tokens 128] [--mean-bits 5] [--report DIRECTORY]

Exits 1 unless the predicted bfloat16 error is within 1.5 times the measured one, the allocation has a lower measured
error than one width everywhere, and each analysis takes under a minute.
"""

from __future__ import annotations

import argparse
import copy
import sys
import time
from pathlib import Path

import timing
import torch
import transformers
from pretrained import load
from torch import Tensor, nn

import rewrite

MODELS = ["openai-community/gpt2", "google/vit-base-patch16-224"]
FACTOR, SECONDS = 1.5, 60


@torch.no_grad()
def logits(model: nn.Module, x: Tensor) -> Tensor:
    dtype = next(model.parameters()).dtype
    result: Tensor = model(x.to(dtype) if x.is_floating_point() else x)[0]
    return result.double()


def relative(result: Tensor, truth: Tensor) -> float:
    return float((result - truth).norm() / truth.norm())


def rounding(model: nn.Module, x: Tensor, page: Path | None) -> tuple[list[str], bool]:
    """The model and its input in bfloat16, against float64 on those same numbers."""
    narrow, x = copy.deepcopy(model).bfloat16(), x.bfloat16() if x.is_floating_point() else x
    start = time.perf_counter()
    found = rewrite.precision(narrow, (x,))
    seconds = time.perf_counter() - start
    if page:
        rewrite.report(found, page, title=page.stem)
    measured = relative(logits(narrow, x), logits(narrow.double(), x))
    cells = [f"{found.error:.2e}", f"{found.first_order:.2e}", f"{measured:.2e}", f"{seconds:.0f} s"]
    return cells, 1 / FACTOR < found.error / measured < FACTOR and seconds < SECONDS


def quantisation(model: nn.Module, x: Tensor, bits: int) -> tuple[list[str], bool]:
    start = time.perf_counter()
    found = rewrite.precision(model, (x,))
    best = found.allocate(bits)
    seconds = time.perf_counter() - start
    truth, rounded, cells, errors = logits(model, x), copy.deepcopy(model), [], []
    for widths in (dict.fromkeys(best, bits), best):
        rounded.load_state_dict(found.rounded(widths), strict=False)
        errors.append(relative(logits(rounded, x), truth))
        cells.append(f"{found.quantised(widths):.3f}, {errors[-1]:.3f}")
    return [*cells, f"{seconds:.0f} s"], errors[1] < errors[0] and seconds < SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="names on the Hugging Face hub, or directories")
    parser.add_argument("--tokens", type=int, default=128, help="the length of a text model's input")
    parser.add_argument("--mean-bits", type=int, default=5)
    parser.add_argument("--report", type=Path, help="a directory for the reports on the bfloat16 models")
    options = parser.parse_args()
    if options.report:
        options.report.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]

    print(timing.machine("cpu"), end="\n\n")
    widths = [f"{options.mean_bits} bits each: predicted, measured", "allocated: predicted, measured", "took"]
    print(timing.table(["model", "input", "bfloat16: predicted", "first order alone", "measured", "took", *widths]))
    held = []
    for name in options.models:
        model, inputs = load(name, "cpu")
        (x,) = inputs.values()
        x = x if x.is_floating_point() else x[:, : options.tokens]
        page = options.report and options.report / f"{Path(name).name}.html"
        (first, a), (second, b) = rounding(model, x, page), quantisation(model, x, options.mean_bits)
        held += [a, b]
        print(timing.row([name, "×".join(map(str, x.shape)), *first, *second]), flush=True)
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
