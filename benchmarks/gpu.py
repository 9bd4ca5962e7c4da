"""Generated Triton kernels for attention and its variants in bfloat16, beside torch's own, on a CUDA device."""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import timing
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import rewrite


class Variant(NamedTuple):
    """`visible(i, j)` and `score(s, head, i, j)` serve both the written-out form and FlexAttention."""

    visible: Callable[..., Tensor] | None = None
    score: Callable[..., Tensor] | None = None
    is_causal: bool | None = None
    """The argument with which the library's call computes this variant, if it can."""


def causal(i: Tensor, j: Tensor) -> Tensor:
    return i >= j


VARIANTS = {
    "causal": Variant(causal, is_causal=True),
    "full": Variant(is_causal=False),
    "window": Variant(lambda i, j: (i >= j) & (i - j < 1024)),
    "soft cap": Variant(causal, lambda s, h, i, j: 30 * torch.tanh(s / 30)),
    "ALiBi": Variant(causal, lambda s, h, i, j: s - torch.exp2(-(h + 1) / 2) * (i - j)),
    "documents": Variant(lambda i, j: (i >= j) & (i // 1024 == j // 1024)),
}


def written_out(variant: Variant) -> Callable[..., Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        h, i = (torch.arange(n, device=q.device) for n in q.shape[1:3])
        s = (q @ k.mT).float() / math.sqrt(q.shape[-1])
        s = variant.score(s, h[:, None, None], i[:, None], i) if variant.score else s
        s = s.masked_fill(~variant.visible(i[:, None], i), -math.inf) if variant.visible else s
        return s.softmax(-1).to(v.dtype) @ v

    return attend


def contenders(variant: Variant, args: tuple[Tensor, ...]) -> dict[str, Callable[..., Any]]:
    torch.compiler.reset()
    visible, score, n = variant.visible, variant.score, args[0].shape[2]
    mask = visible and create_block_mask(lambda b, h, i, j: visible(i, j), None, None, n, n)
    change, flex = score and (lambda s, b, h, i, j: score(s, h, i, j)), torch.compile(flex_attention)

    def library(backend: SDPBackend) -> Callable[..., Tensor]:
        return sdpa_kernel(backend)(lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=bool(variant.is_causal)))

    runs = {"rewrite": rewrite.optimize(written_out(variant), args, backend="triton").module}
    if variant.is_causal is not None:
        runs |= {"flash": library(SDPBackend.FLASH_ATTENTION), "cuDNN": library(SDPBackend.CUDNN_ATTENTION)}
    return runs | {"flex": lambda *xs: flex(*xs, change, mask), "compile": torch.compile(written_out(variant))}


def milliseconds(run: Callable[..., Any], args: tuple[Tensor, ...], calls: int = 20) -> float:
    """On the device's clock, over calls that follow each other as a model's layers do."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run(*args)
    start.record()
    for _ in range(calls):
        run(*args)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="VARIANT", help=", ".join(VARIANTS))
    parser.add_argument("--shape", type=int, nargs=3, default=[4, 16, 4096], metavar=("BATCH", "HEADS", "LENGTH"))
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    if unknown := [name for name in options.names if name not in VARIANTS]:
        parser.error(f"there is no variant {unknown[0]}")
    columns = ["rewrite", "flash", "cuDNN", "flex", "compile"]
    print(f"{timing.machine('cuda')}; milliseconds\n\n" + timing.table(["variant", "width", *columns]))
    for name in options.names or VARIANTS:
        for width in options.widths:
            args = tuple(torch.randn(*options.shape, width, device="cuda", dtype=torch.bfloat16) for _ in "qkv")
            runs = contenders(VARIANTS[name], args)
            want = written_out(VARIANTS[name])(*(x[:1].float() for x in args))
            torch.testing.assert_close(runs["rewrite"](*args)[:1].float(), want, rtol=0.03, atol=0.03)
            rounds = [{key: milliseconds(run, args) for key, run in runs.items()} for _ in range(5)]
            times = [statistics.median(found.get(key, math.nan) for found in rounds) for key in columns]
            print(timing.row([name, width, *map(timing.short, times)]), flush=True)


if __name__ == "__main__":
    main()
