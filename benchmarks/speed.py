"""Time the optimised workloads beside eager torch and torch.compile, in one run."""

from __future__ import annotations

import argparse
import statistics
import time

import timing
import torch
from workloads import WORKLOADS, Workload

import rewrite

PEERS = ["workload", "eager ms", "torch.compile ms", "form ms", "inductor form ms", "memory saved", "search s"]
MODEL = ["workload", "predicted ms", "measured ms", "forms timed", "picked ÷ fastest"]


def against_peers(workload: Workload, compiled: bool) -> list[float]:
    model, args = workload.model, workload.args
    start = time.perf_counter()
    form = rewrite.optimize(model, args, freeze=workload.freeze, cache=False)
    search = time.perf_counter() - start
    runs = {"eager": model, "form": form.module}
    if compiled:
        torch.compiler.reset()
        runs["compile"] = torch.compile(model, options={"freezing": workload.freeze})
        runs["inductor"] = rewrite.optimize(model, args, backend="inductor", freeze=workload.freeze).module
    with torch.no_grad():
        want = model(*args).double()
        for name in runs.keys() & {"form", "inductor"}:
            error = (runs[name](*args) - want).norm() / want.norm()
            if not error < (1e-3 if args[0].dtype == torch.float32 else 1e-1):
                raise SystemExit(f"the {name} result is off by {error:.1e}")
        times = timing.seconds(runs, args, rounds=5)
        saved = timing.peak_bytes(model, args) / max(1, timing.peak_bytes(form.module, args))
    return [*(1e3 * times.get(name, float("nan")) for name in ("eager", "compile", "form", "inductor")), saved, search]


def against_own_forms(workload: Workload) -> list[object]:
    """Whether the cost model picks the fastest of the forms that it lists."""
    model, args = workload.model, workload.args
    picked = rewrite.optimize(model, args, freeze=workload.freeze)
    others = (form for form in rewrite.forms(model, args, freeze=workload.freeze) if form.source != picked.source)
    with torch.no_grad():
        times = list(
            timing.seconds({str(k): f.module for k, f in enumerate([picked, *others])}, args, rounds=5).values()
        )
    figures = timing.short(picked.cost.seconds * 1e3), timing.short(times[0] * 1e3)
    return [*figures, len(times), f"{times[0] / min(times):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile and the inductor backend")
    parser.add_argument("--forms", action="store_true", help="time every listed form, against the predictions")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}")
    print(timing.machine(options.device), timing.table(MODEL if options.forms else PEERS), sep="\n\n")
    rows = []
    for name in options.names or WORKLOADS:
        torch.manual_seed(0)
        workload = WORKLOADS[name]().to(options.device, getattr(torch, options.dtype))
        if options.forms:
            print(timing.row([name, *against_own_forms(workload)]), flush=True)
        else:
            rows.append(against_peers(workload, not options.no_compile))
            print(timing.row([name, *map(timing.short, rows[-1])]), flush=True)
    if rows:
        print(
            timing.row(
                ["geometric mean", *(timing.short(statistics.geometric_mean(x)) for x in zip(*rows, strict=True))]
            )
        )


if __name__ == "__main__":
    main()
