"""Lift the Triton kernels that the optimiser writes, and prove each form's code equal to its block.

python benchmarks/own_kernels.py [NAME ...] [--verbose]
"""

import inspect
import sys
import time

import torch
from workloads import WORKLOADS

import rewrite
from hypergraph import ops
from rules.checker import Checker
from rules.proof import Induction

SIZES = {"n": 300, "vocabulary": 1024, "width": 256}


def without_kernels(form):
    """The form's graph, with each kernel replaced by the plain edges that the checker has shown it equal to."""
    checker = Checker(form.proof)
    for step in form.proof.steps:
        checker.accept(step)
    claims = [w for step in form.proof.steps if isinstance(step, Induction) for w in step.claims if w is not None]
    graph = form.graph

    def change(wire, _):
        if not isinstance(wire.op, ops.Scan) or wire.in_loop:
            return None
        return min((w for w in claims if checker.same(w, wire)), key=lambda w: w.depth).array

    # What one kernel stands for may read another.
    while any(isinstance(w.op, ops.Scan) for w in graph.wires):
        graph = graph.rebuild(change)
    return graph


def proved(model, form, args, timeout=30):
    """A verdict on the form's code, and what it was compared with.

    The prover does not always find the optimiser's rearrangements again. The form's own proof then covers those.
    """
    if verdict := rewrite.prove(model, form.module, args, timeout=timeout / 3):
        return verdict, "the block"
    if verdict.status == "different":
        return verdict, "the block"
    rewrite.check(form.proof, model, form.graph, args)
    return rewrite.prove(without_kernels(form), form.module, args, timeout=timeout), "the rearranged block"


def main():
    names = [name for name in sys.argv[1:] if name != "--verbose"]
    for name in names or WORKLOADS:
        torch.manual_seed(0)
        parameters = inspect.signature(WORKLOADS[name]).parameters
        sizes = {key: min(n, parameters[key].default) for key, n in SIZES.items() if key in parameters}
        workload = WORKLOADS[name](**sizes)
        form = rewrite.optimize(workload.model, workload.args, target="h100", backend="triton")
        if "@triton.jit" not in form.source:
            print(f"{name:28}has no kernel", flush=True)
            continue
        start = time.process_time()
        verdict, against = proved(workload.model, form, workload.args)
        lifted = sum("the kernel" in line and "is read" in line for line in verdict.assumptions)
        unrolled = [line for line in verdict.assumptions if "unrolled" in line]
        remarks = unrolled if verdict else verdict.reason.splitlines()[:2]
        figures = f"{lifted} lifted {time.process_time() - start:5.1f} s"
        print(f"{name:28}{verdict.status:10}{figures}, against {against}", *remarks, flush=True)
        if "--verbose" in sys.argv:
            print(verdict)


if __name__ == "__main__":
    main()
