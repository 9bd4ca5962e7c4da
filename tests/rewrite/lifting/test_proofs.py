"""Right kernels are proved equal to their references, whatever wraps them."""

import math

import pytest
import torch
import torch.nn.functional as F

import rewrite
from hypergraph.evaluate import evaluate

triton = pytest.importorskip("triton")
tl = triton.language

from triton_kernels import CASES, causal, flash_attention, geglu, geglu_kernel  # noqa: E402

X = torch.randn(3, 13, generator=torch.Generator().manual_seed(0))


def gated(gate, up):
    return F.gelu(gate, approximate="tanh") * up


@pytest.mark.parametrize("name", CASES)
def test_a_right_kernel_is_equal(name):
    wrapper, reference, example = CASES[name]
    verdict = rewrite.prove(reference, wrapper, example())
    assert verdict and not verdict.warnings, verdict
    assert not any("not tried" in line for line in verdict.assumptions)
    assert any("unrolled" in line for line in verdict.assumptions) == (name == "gated_recurrence")


def test_the_proof_is_about_the_kernel():
    verdict = rewrite.prove(gated, geglu, (X, X))
    rewrite.check(verdict.proof, gated, geglu, (X, X))
    with pytest.raises(rewrite.ProofError):
        rewrite.check(verdict.proof, gated, lambda gate, up: geglu(up, gate), (X, X))


def test_the_graph_of_a_streamed_softmax_does_not_follow_its_length():
    def wires(tokens):
        example = (torch.empty(1, 1, tokens, 16, device="meta"),) * 3
        return [wire.op.label for wire in rewrite.capture(flash_attention, example).wires]

    assert wires(100) == wires(1_000_000)
    assert rewrite.prove(causal, flash_attention, (torch.empty(1, 2, 4096, 64, device="meta"),) * 3)


@triton.heuristics({"EVEN": lambda args: args["count"] % args["BLOCK"] == 0})
@triton.jit
def double_kernel(src, dst, count, BLOCK: tl.constexpr, FACTOR: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = None if EVEN else at < count
    tl.store(dst + at, tl.load(src + at, mask=live) * FACTOR, mask=live)


def tuned(*factors):
    configs = [triton.Config({"BLOCK": 4 << k, "FACTOR": factor}) for k, factor in enumerate(factors)]
    kernel = triton.autotune(configs, key=["count"])(double_kernel)

    def double(x):
        out = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
        return out

    return double


def test_every_configuration_of_an_autotuner_is_covered():
    verdict = rewrite.prove(lambda x: x + x, tuned(2, 2, 2), (X[0, :12],))
    assert verdict and any("each of its 3 configurations" in line for line in verdict.assumptions)
    verdict = rewrite.prove(lambda x: x + x, tuned(2, 2, 3), (X[0, :12],))
    assert verdict.status == "different" and "BLOCK=16, FACTOR=3" in verdict.reason


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        assert gate.is_cuda
        return geglu(gate, up)


@torch.library.custom_op("lifting_tests::gate", mutates_args=())
def gate_operator(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return geglu(gate, up)


gate_operator.register_fake(lambda gate, up: torch.empty_like(gate))


@torch.library.triton_op("lifting_tests::wrapped_gate", mutates_args=())
def wrapped_gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(gate)
    torch.library.wrap_triton(geglu_kernel)[(1,)](gate, up, out, out.numel(), BLOCK=64)
    return out


@pytest.mark.parametrize("wrapper", [Gate.apply, gate_operator, wrapped_gate])
def test_a_kernel_inside_a_function_or_an_operator(wrapper):
    verdict = rewrite.prove(gated, lambda gate, up: wrapper(gate, up), (X, X))
    assert verdict and not any("not tried" in line for line in verdict.assumptions), verdict


def test_the_optimiser_leaves_kernels_alone():
    with pytest.raises(rewrite.RewriteError, match="custom_op"):
        rewrite.optimize(geglu, (X, X))
    assert rewrite.capture(lambda gate, up: gate_operator(gate, up), (X, X)).opaque == ("lifting_tests.gate.default",)


def test_a_kernel_that_updates_a_parameter():
    class Decay(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x).detach()
            if self.by_kernel:
                double_kernel[(1,)](self.bias, self.bias, 2, BLOCK=4, FACTOR=0.5)
            else:
                self.bias.detach().mul_(0.5)
            return y

    left, right = Decay(13, 2).requires_grad_(False), Decay(13, 2).requires_grad_(False)
    left.by_kernel, right.by_kernel = False, True
    assert rewrite.prove(left, right, (X,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_floats(dtype):
    verdict = rewrite.prove(gated, geglu, (X.to(dtype), X.to(dtype)))
    assert verdict and not any("not tried" in line for line in verdict.assumptions), verdict


@triton.jit
def linear_step(gain_a, sum_a, gain_b, sum_b):
    return gain_a * gain_b, sum_a * gain_b + sum_b


@triton.jit
def oddities_kernel(src, dst, shift):
    at = tl.arange(0, 8)
    x = tl.load(src + at)
    tl.store(dst + at, (at - shift) // 3 * 10 + (at - shift) % 3)
    tl.store(dst + 8 + at, (at * 40).to(tl.int8))
    tl.store(dst + 16 + at, tl.load(src + (at ^ 5)) + tl.flip(x, 0))
    tl.store(dst + 24 + at, tl.associative_scan((tl.sigmoid(x), x), 0, linear_step)[1])
    tl.store(dst + 32 + at, tl.interleave(*tl.split(x.reshape(4, 2))[::-1]) if shift > 0 else x)
    tl.store(dst + 40 + at, tl.softmax(x) + tl.argmax(x, 0) + (x * 3).to(tl.int32) // 2 + tl.cumprod(x, 0))
    tl.store(dst + 48 + at, tl.load(dst + 7 - at) + (x > 0) * 2)


def test_integers_scans_and_shuffles_are_read_as_the_interpreter_runs_them():
    from rewrite.lifting.interpreting import interpreting

    def run(x):
        out = x.new_empty(56)
        oddities_kernel[(1,)](x, out, 4)
        return out

    x = X[0, :8].double()
    with interpreting():
        expected = run(x)
    assert expected[:3].tolist() == [-11, -10, -2] and expected[12] == -96
    torch.testing.assert_close(torch.from_numpy(evaluate(rewrite.capture(run, (x,)), [x])[0]), expected)


def test_triton_is_left_as_it_was():
    owners = (tl, tl.core, tl.math, tl.tensor, triton.JITFunction, triton.runtime.Autotuner, torch.Tensor)
    before, names = [dict(vars(x)) for x in owners], set(geglu_kernel.fn.__globals__)
    assert rewrite.prove(gated, geglu, (X, X))
    assert [dict(vars(x)) for x in owners] == before and set(geglu_kernel.fn.__globals__) == names


def test_the_optimisers_own_kernel_is_proved_against_its_block():
    def attention(q, k, v):
        future = torch.ones(len(q[0]), len(k[0]), dtype=torch.bool).triu(1)
        return (q @ k.mT / 8).masked_fill(future, -math.inf).softmax(-1) @ v

    example = tuple(torch.randn(1, 200, 16) for _ in "qkv")
    verdict = rewrite.prove(
        attention, rewrite.optimize(attention, example, target="h100", backend="triton").module, example
    )
    assert verdict and any("the kernel" in line for line in verdict.assumptions), verdict
    assert not any("unrolled" in line for line in verdict.assumptions)


def test_the_optimisers_backward_kernels_are_proved_against_the_blocks_gradients():
    def attention(q, k, v):
        future = torch.ones(200, 200, dtype=torch.bool).triu(1)
        return (4 * (q @ k.mT / 16).tanh()).masked_fill(future, -math.inf).softmax(-1) @ v

    example = tuple(torch.randn(2, 200, 16, requires_grad=True) for _ in "qkv")
    form = rewrite.optimize(attention, example, target="h100", backend="triton", backward=True)
    assert "q_tile_" in form.source[form.source.index("@triton.jit") :]
    verdict = rewrite.prove(attention, form.module, example, backward=True)
    assert verdict and sum(line.startswith("the kernel") for line in verdict.assumptions) >= 3, verdict


@pytest.mark.parametrize(("factor", "status"), [(2, "equal"), (3, "different")])
def test_a_backward_kernel_is_proved_with_its_forward(factor, status):
    def scaled(x, by):
        out = torch.empty_like(x)
        double_kernel[(1,)](x, out, len(x), BLOCK=16, FACTOR=by)
        return out

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scaled(x, 2)

        @staticmethod
        def backward(ctx, gradient):
            return scaled(gradient, factor)

    example = (torch.empty(13, device="meta"),)
    assert rewrite.prove(lambda x: x + x, lambda x: Double.apply(x), example, backward=True).status == status
    assert rewrite.prove(lambda x: x + x, lambda x: scaled(x, 2), example, backward=True).status == "different"
