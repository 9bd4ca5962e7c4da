"""Kernels of liger-kernel and flash-linear-attention, unchanged, against references in torch.

    pip install --no-deps liger-kernel fla-core einops
    python benchmarks/library_kernels.py [NAME ...] [--verbose]

Prints a Markdown table. Each kernel is also tried against a reference with a fault, which must not give "equal".
"""

import argparse
import pkgutil
import sys
import time
import warnings

import torch
import torch.nn.functional as F

import rewrite

X, ROW = (2, 5, 24), (24,)
HEADS = (1, 20, 2, 16)


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def labels():
    return torch.tensor([3, 0, -100, 23, 7])


def chances(*shape):
    return lambda: torch.randn(shape).softmax(-1)


def attention(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(1, 2)


def linear_attention(q, k, v):
    scores = torch.einsum("bihd,bjhd->bhij", q / 4, k).tril()
    return torch.einsum("bhij,bjhd->bihd", scores, v)


def gated_recurrence(x, g):
    states = [torch.zeros_like(x[:, 0])]
    for step in range(x.shape[1]):
        states.append(states[-1] * g[:, step].exp() + x[:, step])
    return torch.stack(states[1:], 1)


def swiglu_gradients(a, b, dy):
    gate = a.sigmoid()
    return dy * b * gate * (1 + a * (1 - gate)), dy * a * gate


# Each case is the library's function, how to call it, its reference, and the shapes or makers of its inputs.
LIGER = {
    "swiglu": ("swiglu:LigerSiLUMulFunction.apply", None, lambda a, b: F.silu(a) * b, X, X),
    "swiglu backward": (
        "swiglu:swiglu_backward",
        lambda f, a, b, dy: f(a.clone(), b.clone(), dy),
        swiglu_gradients,
        *[(5, 24)] * 3,
    ),
    "geglu": ("geglu:LigerGELUMulFunction.apply", None, lambda a, b: F.gelu(a, approximate="tanh") * b, X, X),
    "relu squared": ("relu_squared:LigerReLUSquaredFunction.apply", None, lambda x: x.relu() ** 2, X),
    "rms norm": ("rms_norm:LigerRMSNormFunction.apply", lambda f, x, w: f(x, w, 1e-6), lambda x, w: rms(x) * w, X, ROW),
    "add and rms norm": (
        "fused_add_rms_norm:LigerFusedAddRMSNormFunction.apply",
        lambda f, x, r, w: f(x, r, w, 1e-6),
        lambda x, r, w: (rms(x + r) * w, x + r),
        *(X, X, ROW),
    ),
    "layer norm": (
        "layer_norm:LigerLayerNormFunction.apply",
        lambda f, x, w, b: f(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, ROW, w, b),
        *(X, ROW, ROW),
    ),
    "group norm": (
        "group_norm:LigerGroupNormFunction.apply",
        lambda f, x, w, b: f(x, w, b, 6, 2, 1e-5),
        lambda x, w, b: F.group_norm(x, 2, w, b),
        *((2, 6, 10), (6,), (6,)),
    ),
    "poly norm": (
        "poly_norm:LigerPolyNormFunction.apply",
        None,
        lambda x, w, b: w[0] * rms(x**3) + w[1] * rms(x**2) + w[2] * rms(x) + b,
        *(X, (3,), (1,)),
    ),
    "dynamic tanh": (
        "dyt:LigerDyTFunction.apply",
        None,
        lambda x, a, w, b: torch.tanh(a * x) * w + b,
        *(X, (1,), ROW, ROW),
    ),
    "softmax": ("softmax:LigerSoftmaxFunction.apply", None, lambda x: x.softmax(-1), X),
    "rope": (
        "rope:LigerRopeFunction.apply",
        lambda f, q, k, cos, sin: f(q.clone(), k.clone(), cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)),
        lambda q, k, cos, sin: (rotate(q, cos, sin), rotate(k, cos, sin)),
        *((2, 3, 5, 16), (2, 3, 5, 16), (1, 5, 8), (1, 5, 8)),
    ),
    "cross entropy": (
        "cross_entropy:LigerCrossEntropyFunction.apply",
        lambda f, z, y: f(z, y, None)[0],
        F.cross_entropy,
        *((5, 24), labels),
    ),
    "kl divergence": (
        "kl_div:LigerKLDivLossFunction.apply",
        lambda f, p, q: f(p, q, "batchmean", True),
        lambda p, q: F.kl_div(p, q, reduction="batchmean", log_target=True),
        *((5, 24), (5, 24)),
    ),
    "total variation": (
        "tvd:LigerTVDLossFunction.apply",
        None,
        lambda p, q: (p - q).abs().sum() / 2 / len(p),
        *(chances(5, 24), chances(5, 24)),
    ),
}
FLA = {
    "swish": ("modules.activations:swish", None, F.silu, X),
    "logsigmoid": ("modules.activations:logsigmoid", None, F.logsigmoid, X),
    "swiglu": ("modules.activations:swiglu", None, lambda a, b: F.silu(a) * b, X, X),
    "l2 norm": ("modules.norm.l2norm:l2norm", None, lambda x: x * torch.rsqrt((x * x).sum(-1, True) + 1e-6), X),
    "layer norm": (
        "modules.norm.layernorm:layer_norm",
        None,
        lambda x, w, b: F.layer_norm(x, ROW, w, b),
        *(X, ROW, ROW),
    ),
    "gated rms norm": (
        "modules.norm.fused_norm_gate:rms_norm_gated",
        lambda f, x, g, w: f(x, g, w, None, eps=1e-6),
        lambda x, g, w: rms(x) * w * F.silu(g),
        *(X, X, ROW),
    ),
    "rotary": (
        "modules.rotary:rotary_embedding",
        None,
        lambda x, cos, sin: rotate(x, cos[:, None], sin[:, None]),
        *(HEADS, (20, 8), (20, 8)),
    ),
    "token shift": ("modules.token_shift:token_shift", None, lambda x: F.pad(x, (0, 0, 1, -1)) - x, X),
    "causal convolution": (
        "modules.causal_conv1d:causal_conv1d",
        lambda f, x, w: f(x, w)[0],
        lambda x, w: F.conv1d(F.pad(x.mT, (3, 0)), w[:, None], groups=24).mT,
        *(X, (24, 4)),
    ),
    "cross entropy": (
        "modules.fused_cross_entropy:cross_entropy_loss",
        lambda f, z, y: f(z, y)[0],
        lambda z, y: F.cross_entropy(z, y, reduction="none"),
        *((5, 24), labels),
    ),
    "softmax backward": (
        "ops.utils.softmax:softmax_bwd",
        None,
        lambda p, dp: p * (dp - (p * dp).sum(-1, True)),
        *(X, X),
    ),
    "logsumexp": ("ops.utils.logsumexp:logsumexp_fwd", None, lambda x: x.logsumexp(-1), X),
    "cumsum": ("ops.utils.cumsum:chunk_global_cumsum", None, lambda x: x.cumsum(1), (2, 70, 3)),
    "matmul": ("ops.utils.matmul:matmul", None, torch.matmul, (35, 40), (40, 24)),
    "flash attention": ("ops.attn:parallel_attn", None, attention, *[HEADS] * 3),
    "hgrn, recurrent": ("ops.hgrn:fused_recurrent_hgrn", lambda f, x, g: f(x, g)[0], gated_recurrence, X, X),
    "linear attention, chunked": (
        "ops.linear_attn:chunk_linear_attn",
        lambda f, q, k, v: f(q, k, v, normalize=False)[0],
        linear_attention,
        *[(1, 80, 2, 16)] * 3,
    ),
}
CASES = {f"liger {name}": (f"liger_kernel.ops.{path}", *rest) for name, (path, *rest) in LIGER.items()}
CASES |= {f"fla {name}": (f"fla.{path}", *rest) for name, (path, *rest) in FLA.items()}


def spoilt(reference):
    """The reference, with its first input a thousandth larger in its last entry."""

    def faulty(x, *rest):
        last = torch.arange(x.numel()).view(x.shape) == x.numel() - 1
        return reference(torch.where(last, x * 1.001, x), *rest)

    return faulty


def attempt(reference, wrapper, example):
    try:
        verdict = rewrite.prove(reference, wrapper, example, timeout=20)
    except rewrite.RewriteError as error:
        return "refused", str(error), error
    remarks = [line for line in verdict.assumptions if "unrolled" in line or "not tried" in line]
    return verdict.status, "; ".join([*remarks, *verdict.warnings]) if verdict else verdict.reason, verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    wrong = 0
    print("| Kernel | Verdict | With a fault | CPU seconds | Remarks |\n|---|---|---|--:|---|")
    for name, (path, call, reference, *inputs) in CASES.items():
        if options.names and not any(part in name for part in options.names):
            continue
        function, call = pkgutil.resolve_name(path), call or (lambda f, *args: f(*args))

        def wrapper(*args, call=call, function=function):
            return call(function, *args)

        torch.manual_seed(0)
        example, start = tuple(x() if callable(x) else torch.randn(x) for x in inputs), time.process_time()
        status, remark, whole = attempt(reference, wrapper, example)
        seconds = time.process_time() - start
        faulty = attempt(spoilt(reference), wrapper, example)[0]
        wrong += faulty == "equal"
        print(f"| {name} | {status} | {faulty} | {seconds:.1f} | {' '.join(remark.splitlines()[:2])} |", flush=True)
        if options.verbose:
            print(whole)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
