"""Chains after a convolution or a linear layer, and small whole models, beside eager torch and torch.compile."""

from __future__ import annotations

import argparse
import statistics

import timing
import torch
from chain_models import CHAINS, MODELS

import rewrite

BUILDERS = CHAINS | MODELS


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BUILDERS))
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BUILDERS]:
        parser.error(f"there is no chain or model {unknown[0]}")
    peers = ["eager"] if options.no_compile else ["eager", "torch.compile"]
    print(f"{timing.machine()}\n\n" + timing.table(["model", "form ms", *(f"speed ÷ {peer}" for peer in peers)]))
    gains = []
    for name in options.names or BUILDERS:
        torch.manual_seed(0)
        torch.compiler.reset()
        model, x = BUILDERS[name]()
        runs = {"form": rewrite.optimize(model.eval(), (x,)).module, "eager": model}
        if not options.no_compile:
            runs["torch.compile"] = torch.compile(model)
        torch.testing.assert_close(runs["form"](x), model(x), rtol=1e-3, atol=1e-4)
        times = timing.seconds(runs, (x,))
        gains.append([times[peer] / times["form"] for peer in peers])
        print(timing.row([name, *map(timing.short, [1e3 * times["form"], *gains[-1]])]), flush=True)
    means = map(statistics.geometric_mean, zip(*gains, strict=True))
    print(timing.row(["geometric mean", "", *map(timing.short, means)]))


if __name__ == "__main__":
    main()
