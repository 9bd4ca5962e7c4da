"""The Triton kernels that the optimiser writes, read back and proved equal to what they stand for."""

import math

import pytest
import torch
from workloads import WORKLOADS

import rewrite

pytest.importorskip("triton")

from kernel_checks import normed_block
from own_kernels import without_kernels


def packed(q, k, v, document):
    return (q @ k.mT).masked_fill(document[:, None] != document, -math.inf).softmax(-1) @ v


def strided(q, k, v):
    i = torch.arange(512)
    return (q @ k.mT).masked_fill((i[:, None] // 64 - i // 64) % 4 != 0, -math.inf).softmax(-1) @ v


def of(workload):
    return workload.model, workload.args


BLOCKS = {
    "norms and gates": lambda: of(normed_block()),
    "sinks": lambda: of(WORKLOADS["sink_attention"](n=150)),
    "window": lambda: of(WORKLOADS["softcap_window_attention"](n=300)),
    "shared reduction": lambda: of(WORKLOADS["lm_head_loss"](n=300, vocabulary=1024)),
    "skipped by data": lambda: (packed, (*torch.randn(3, 300, 8), torch.arange(300) // 70)),
    "skipped by a table": lambda: (strided, tuple(torch.randn(3, 512, 8))),
    "argmin": lambda: of(WORKLOADS["nearest_code"](n=300)),
    "heads in rows": lambda: of(WORKLOADS["mla_decode"](n=300)),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_code_equals_the_edges_that_the_proof_of_the_form_passes_through(name):
    torch.manual_seed(0)
    model, args = BLOCKS[name]()
    form = rewrite.optimize(model, args, target="h100", backend="triton")
    rewrite.check(form.proof, model, form.graph, args)
    verdict = rewrite.prove(without_kernels(form), form.module, args)
    assert verdict and any(line.startswith("the kernel") for line in verdict.assumptions), verdict
