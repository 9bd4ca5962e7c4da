"""Lift the Triton kernels that the optimiser writes, and prove each form's code equal to its block.

python benchmarks/own_kernels.py [NAME ...] [--verbose]
"""

import inspect
import sys
import time

import torch
from workloads import WORKLOADS

import rewrite

SIZES = {"n": 300, "vocabulary": 1024, "width": 256}

names = [name for name in sys.argv[1:] if name != "--verbose"]
for name, build in WORKLOADS.items():
    if names and name not in names:
        continue
    torch.manual_seed(0)
    parameters = inspect.signature(build).parameters
    workload = build(**{key: min(n, parameters[key].default) for key, n in SIZES.items() if key in parameters})
    form = rewrite.optimize(workload.model, workload.args, target="h100", backend="triton")
    if "@triton.jit" not in form.source:
        print(f"{name:28}has no kernel", flush=True)
        continue
    start = time.process_time()
    verdict = rewrite.prove(workload.model, form.module, workload.args, timeout=30)
    lifted = sum("the kernel" in line and "is read" in line for line in verdict.assumptions)
    remarks = (
        [line for line in verdict.assumptions if "unrolled" in line] if verdict else verdict.reason.splitlines()[:2]
    )
    print(f"{name:28}{verdict.status:10}{lifted} lifted {time.process_time() - start:5.1f} s", *remarks, flush=True)
    if "--verbose" in sys.argv:
        print(verdict)
