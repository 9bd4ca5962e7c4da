import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import kernel_checks
import lowering_cases as cases
import pytest
import torch

from hypergraph import build as b
from hypergraph.errors import RewriteError
from rewrite.lowering import kernel_obstacle, lower, runtime

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")


@needs_triton
@pytest.mark.parametrize("mode", kernel_checks.CHECKS)
def test_kernels(mode):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, kernel_checks.__file__, mode], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout.splitlines()[-1])
    assert outcomes.keys() == kernel_checks.CHECKS[mode].keys()
    failures = [f"{name}: {failure}" for name, failure in outcomes.items() if failure]
    assert not failures, "\n".join(failures)


def test_a_nest_that_is_no_kernel_stays_a_loop_and_says_why():
    graph = kernel_checks.rows_of(lambda x: b.top_positions(x, 2, 1), ((20, 5), "float32"))
    assert "topk" in kernel_obstacle(graph.outputs[0].wire)
    (note,) = lower(graph, backend="triton").notes
    assert "topk" in note and "triton" not in cases.agrees(graph, backend="triton")


def test_tiles_must_fit_in_shared_memory():
    scan = cases.flash_attention(2, 1024, 256, 128, 128).outputs[0].wire
    assert "shared memory" in kernel_obstacle(scan, SimpleNamespace(name="a100", fast_bytes=163 << 10))


def test_sixteen_bit_operands_are_not_widened_in_memory():
    source = lower(cases.flash_attention(2, 64, 16, dtype="float16"), backend="triton").source
    assert "torch.float32" not in source[source.index("def tiles(") : source.index("def tiles_with_grad(")]
    assert "torch.float32" not in source[source.index("def forward(weights") :].partition("\n\n")[0]


@needs_triton
def test_tensors_on_the_cpu_are_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RewriteError, match="TRITON_INTERPRET"):
        lower(cases.flash_attention(2, 16, 4), backend="triton").module(*torch.randn(3, 2, 16, 4))


def test_a_kernel_that_reads_no_tensor_runs_on_the_models_device(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    assert runtime.run_kernel(str, None, torch.device("cuda:1")) == "cuda:1"


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(RewriteError, match="pip install"):
        lower(cases.flash_attention(2, 17, 3), backend="triton").module(*torch.randn(3, 2, 17, 3))
