"""Optimise attention as it is written in a textbook, and show how, with what gain, and where the code is."""

from __future__ import annotations

from pathlib import Path

import timing
import torch
from workloads import WORKLOADS

import rewrite

FOLDER = Path("build", "demo")


def main() -> None:
    workload = WORKLOADS["causal_attention"](4096)
    model, args = workload.model, workload.args
    print(f"Written-out causal attention on {[list(x.shape) for x in args]}\n{timing.machine()}\n")
    found = rewrite.forms(model, args)
    tiled = next(form for form in found if form.label.startswith("tiled"))
    print(f"The derived form: {tiled}\n\nIts derivation:\n{tiled.proof.calculation(most=8)}\n")
    rewrite.check(tiled.proof, model, tiled.graph, args)

    shown = {"the original": (model, tiled.original_cost)} | {f.label: (f.module, f.cost) for f in (tiled, found[0])}
    rows = []
    with torch.no_grad():
        want = model(*args)
        times = timing.seconds({name: run for name, (run, _) in shown.items()}, args, rounds=3)
        for name, (run, cost) in shown.items():
            torch.testing.assert_close(run(*args), want, rtol=1e-4, atol=1e-4)
            figures = (
                cost.seconds * 1e3,
                times[name] * 1e3,
                cost.peak_bytes / 2**20,
                timing.peak_bytes(run, args) / 2**20,
            )
            rows.append([name, *(f"{x:.1f}" for x in figures)])
    print(timing.table(["form", "predicted ms", "measured ms", "predicted MiB", "measured MiB"], rows), end="\n\n")

    halves = tuple(x.to("meta", torch.bfloat16) for x in args)
    kernel = rewrite.optimize(model, halves, target="h100", backend="triton")
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, form in (("attention_torch.py", tiled), ("attention_triton.py", kernel)):
        (FOLDER / name).write_text(form.source, encoding="utf-8")
        print(f"The source for {form.target} with {form.backend} is in {FOLDER / name}")


if __name__ == "__main__":
    main()
