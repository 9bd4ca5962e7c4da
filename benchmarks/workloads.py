"""Blocks written the plain way. Each builder takes `n`, the length of its long axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """A function of (weights, *inputs), as a module that owns the weights."""

    def __init__(self, function: Callable[..., Tensor], weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.function = function
        for name, value in weights.items():
            self.register_parameter(name, nn.Parameter(value))

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self, *inputs)


@dataclass
class Workload:
    model: nn.Module
    args: tuple[Tensor, ...]
    freeze: bool = False

    def to(self, device: str, dtype: torch.dtype) -> Workload:
        args = tuple(x.to(device, dtype if x.is_floating_point() else x.dtype) for x in self.args)
        return Workload(self.model.to(device, dtype), args, self.freeze)


WORKLOADS: dict[str, Callable[..., Workload]] = {}


def workload(build: Callable[..., Workload]) -> Callable[..., Workload]:
    return WORKLOADS.setdefault(build.__name__, build)


def block(function: Callable[..., Tensor], *args: Tensor, freeze: bool = False, **weights: Tensor) -> Workload:
    return Workload(Block(function, weights).eval(), args, freeze)


def weight(*shape: int) -> Tensor:
    return torch.randn(*shape) / math.sqrt(shape[-1])


def qkv(heads: int, length: int, width: int = 64) -> list[Tensor]:
    return [torch.randn(1, heads, length, width) for _ in range(3)]


def scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT / math.sqrt(q.shape[-1])


def behind(q: Tensor, k: Tensor) -> Tensor:
    """How far each key lies before each query."""
    return torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain


@workload
def causal_attention(n: int = 4096) -> Workload:
    return block(lambda _, q, k, v: scores(q, k).masked_fill(behind(q, k) < 0, -math.inf).softmax(-1) @ v, *qkv(8, n))


@workload
def softcap_window_attention(n: int = 4096) -> Workload:
    def attend(_, q, k, v):
        back = behind(q, k)
        return (torch.tanh(scores(q, k) / 30) * 30).masked_fill((back < 0) | (back >= n // 8), -math.inf).softmax(
            -1
        ) @ v

    return block(attend, *qkv(8, n))


@workload
def gqa_decode(n: int = 8192) -> Workload:
    def attend(_, q, k, v):
        return scores(q, k.repeat_interleave(8, dim=1)).softmax(-1) @ v.repeat_interleave(8, dim=1)

    return block(attend, torch.randn(2, 32, 1, 128), torch.randn(2, 4, n, 128), torch.randn(2, 4, n, 128))


@workload
def mla_decode(n: int = 4096, queries: int = 1) -> Workload:
    def attend(w, q, latent, rotary):
        k, v = F.linear(latent, w.up).view(n, 16, 256).transpose(0, 1).split(128, dim=-1)
        return scores(q, torch.cat([k, rotary.expand(16, n, 64)], dim=-1)).softmax(-1) @ v

    return block(attend, torch.randn(16, queries, 192), torch.randn(n, 512), torch.randn(n, 64), up=weight(4096, 512))


@workload
def linear_attention(n: int = 4096) -> Workload:
    def attend(_, q, k, v):
        weights = (F.elu(q) + 1) @ (F.elu(k) + 1).mT
        return weights / weights.sum(-1, keepdim=True) @ v

    return block(attend, *qkv(4, n))


@workload
def lora_linear(n: int = 16, width: int = 4096) -> Workload:
    weights = {"base": weight(width, width), "a": weight(16, width), "b": weight(width, 16)}
    return block(lambda w, x: F.linear(x, w.base + 2.0 * w.b @ w.a), torch.randn(n, width), **weights)


@workload
def lm_head_loss(n: int = 2048, vocabulary: int = 32_000) -> Workload:
    labels = torch.randint(vocabulary, (n,))
    labels[::7] = -100
    head = weight(vocabulary, 128)
    return block(lambda w, x, y: F.cross_entropy(F.linear(x, w.head), y), torch.randn(n, 128), labels, head=head)


@workload
def last_token_logits(n: int = 512) -> Workload:
    def logits(w, x):
        h = rms_norm(x, w.norm)
        x = x + F.linear(F.silu(F.linear(h, w.gate)) * F.linear(h, w.up), w.down)
        return F.linear(rms_norm(x, w.final), w.head)[:, -1]

    weights = {"gate": weight(1408, 512), "up": weight(1408, 512), "down": weight(512, 1408)}
    weights |= {"norm": torch.randn(512), "final": torch.randn(512), "head": weight(16_000, 512)}
    return block(logits, torch.randn(2, n, 512), **weights)


@workload
def dense_moe(n: int = 1024) -> Workload:
    def mix(w, x):
        top, chosen = F.linear(x, w.router).topk(2, dim=-1)
        gates = x.new_zeros(n, 16).scatter(1, chosen, top.softmax(-1))
        hidden = F.gelu(torch.einsum("td,efd->tef", x, w.up))
        return torch.einsum("te,ted->td", gates, torch.einsum("tef,edf->ted", hidden, w.down))

    return block(mix, torch.randn(n, 256), router=weight(16, 256), up=weight(16, 512, 256), down=weight(16, 256, 512))


@workload
def gaussian_kernel_sum(n: int = 4096) -> Workload:
    args = torch.randn(n, 8), torch.randn(n, 8), torch.randn(n, 16)
    return block(lambda _, x, y, b: torch.exp(-(x[:, None] - y[None]).pow(2).sum(-1) / 8) @ b, *args)


@workload
def outer_product_mean(n: int = 256) -> Workload:
    def mean(w, a, b):
        return F.linear(torch.einsum("sic,sjd->ijcd", a, b).flatten(2) / a.shape[0], w.out)

    return block(mean, torch.randn(4, n, 32), torch.randn(4, n, 32), out=weight(128, 1024))


@workload
def parallel_block(n: int = 256) -> Workload:
    def layer(w, x):
        h = rms_norm(x, w.norm)
        q, k, v = (F.linear(h, m).view(1, n, 16, 64).transpose(1, 2) for m in (w.q, w.k, w.v))
        mixed = F.linear((scores(q, k).softmax(-1) @ v).transpose(1, 2).reshape(1, n, 1024), w.o)
        return x + mixed + F.linear(F.silu(F.linear(h, w.gate)) * F.linear(h, w.up), w.down)

    weights = {name: weight(1024, 1024) for name in "qkvo"} | {"norm": torch.randn(1024)}
    weights |= {"gate": weight(2816, 1024), "up": weight(2816, 1024), "down": weight(1024, 2816)}
    return block(layer, torch.randn(1, n, 1024), freeze=True, **weights)


@workload
def alibi_attention(n: int = 2048) -> Workload:
    def attend(_, q, k, v):
        slopes, back = 2.0 ** -torch.arange(1, 9, device=q.device, dtype=q.dtype)[:, None, None], behind(q, k)
        return (scores(q, k) - slopes * back).masked_fill(back < 0, -math.inf).softmax(-1) @ v

    return block(attend, *qkv(8, n))


@workload
def sink_attention(n: int = 2048) -> Workload:
    """A learned logit takes a share of the softmax, and has no value."""

    def attend(w, q, k, v):
        masked = scores(q, k).masked_fill(behind(q, k) < 0, -math.inf)
        return torch.cat([masked, w.sink.expand(1, 8, n, 1)], -1).softmax(-1)[..., :-1] @ v

    return block(attend, *qkv(8, n), sink=torch.randn(8, 1, 1))


@workload
def differential_attention(n: int = 2048) -> Workload:
    def attend(w, q, k, v):
        first, second = (scores(a, b).softmax(-1) for a, b in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True))
        return (first - w.balance * second) @ v

    return block(attend, *qkv(8, n), balance=torch.tensor(0.5))


@workload
def document_attention(n: int = 4096) -> Workload:
    """Causal within blocks of equal length."""

    def attend(_, q, k, v):
        document = torch.arange(n, device=q.device) // (n // 8)
        visible = (document[:, None] == document) & (behind(q, k) >= 0)
        return scores(q, k).masked_fill(~visible, -math.inf).softmax(-1) @ v

    return block(attend, *qkv(4, n))


@workload
def additive_attention(n: int = 768) -> Workload:
    def attend(w, q, k, v):
        return (torch.tanh(q[:, None] + k[None]) @ w.score).softmax(-1) @ v

    return block(attend, *(torch.randn(n, 64) for _ in range(3)), score=weight(64))


@workload
def graph_attention(n: int = 2048) -> Workload:
    def layer(w, x, edges):
        h = torch.einsum("nd,hfd->hnf", x, w.project)
        logits = F.leaky_relu(h @ w.source + (h @ w.target).mT, 0.2)
        return logits.masked_fill(~edges, -math.inf).softmax(-1) @ h

    edges = (torch.rand(n, n) < 0.05) | torch.eye(n, dtype=torch.bool) | torch.eye(n, dtype=torch.bool).flip(0)
    weights = {"project": weight(8, 32, 64), "source": weight(8, 32, 1) / 6, "target": weight(8, 32, 1) / 6}
    return block(layer, torch.randn(n, 64), edges, **weights)


@workload
def contrastive_loss(n: int = 6144) -> Workload:
    def loss(w, images, texts):
        logits = F.normalize(images, dim=-1) @ F.normalize(texts, dim=-1).T * w.temperature.exp()
        labels = torch.arange(n, device=images.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    return block(loss, torch.randn(n, 64), torch.randn(n, 64), temperature=torch.tensor(2.6))


@workload
def distillation_loss(n: int = 1024, vocabulary: int = 32_000) -> Workload:
    def loss(w, x, y):
        student, teacher = F.linear(x, w.student).log_softmax(-1), F.linear(y, w.teacher).log_softmax(-1)
        return (teacher.exp() * (teacher - student)).sum(-1).mean()

    weights = {"student": weight(vocabulary, 64), "teacher": weight(vocabulary, 64)}
    return block(loss, torch.randn(n, 64), torch.randn(n, 64), **weights)


@workload
def late_interaction(n: int = 256) -> Workload:
    """Each query token meets its best token in each of `n` documents."""
    args = torch.randn(32, 32, 64), torch.randn(n, 160, 64)
    return block(lambda _, q, d: torch.einsum("qid,pjd->qpij", q, d).amax(-1).sum(-1), *args)


@workload
def nearest_code(n: int = 4096) -> Workload:
    def quantise(w, x):
        distances = x.pow(2).sum(-1, keepdim=True) - 2 * x @ w.codes.T + w.codes.pow(2).sum(-1)
        return w.codes[distances.argmin(-1)]

    return block(quantise, torch.randn(n, 32), codes=torch.randn(8192, 32))


@workload
def chamfer_distance(n: int = 4096) -> Workload:
    def distance(_, x, y):
        squares = (x[:, None] - y[None]).pow(2).sum(-1)
        return squares.amin(0).mean() + squares.amin(1).mean()

    return block(distance, torch.randn(n, 3), torch.randn(n, 3))


@workload
def gravity(n: int = 3072) -> Workload:
    def pull(_, x, mass):
        offsets = x[None] - x[:, None]
        return (offsets * (mass * (offsets.pow(2).sum(-1) + 0.01).pow(-1.5))[..., None]).sum(1)

    return block(pull, torch.randn(n, 3), torch.rand(n))


@workload
def causal_linear_attention(n: int = 4096) -> Workload:
    def attend(_, q, k, v):
        weights = ((F.elu(q) + 1) @ (F.elu(k) + 1).mT).tril()
        return weights @ v / weights.sum(-1, keepdim=True)

    return block(attend, *qkv(4, n))


@workload
def z_loss(n: int = 2048, vocabulary: int = 32_000) -> Workload:
    """Two results from the same logits."""

    def loss(w, x, labels):
        logits = F.linear(x, w.head)
        return F.cross_entropy(logits, labels) + 1e-2 * logits.logsumexp(-1).square().mean()

    return block(loss, torch.randn(n, 128), torch.randint(vocabulary, (n,)), head=weight(vocabulary, 128))


@workload
def one_hot_moe(n: int = 1024) -> Workload:
    def mix(w, x):
        top, chosen = F.linear(x, w.router).softmax(-1).topk(2)
        gates = (F.one_hot(chosen, 16) * top[..., None]).sum(1)
        hidden = F.silu(torch.einsum("td,efd->tef", x, w.up))
        return (torch.einsum("tef,edf->ted", hidden, w.down) * gates[..., None]).sum(1)

    return block(mix, torch.randn(n, 256), router=weight(16, 256), up=weight(16, 512, 256), down=weight(16, 256, 512))


@workload
def edge_messages(n: int = 40_000) -> Workload:
    args = torch.randn(n // 40, 256), torch.randint(n // 40, (n,))
    return block(lambda w, x, senders: F.linear(x[senders], w.message), *args, message=weight(256, 256))


@workload
def pooled_projection(n: int = 2048) -> Workload:
    weights = {"matrix": weight(1024, 512), "bias": torch.randn(1024)}
    return block(lambda w, x: F.linear(x, w.matrix, w.bias).mean(1), torch.randn(4, n, 512), **weights)


@workload
def convolution_norm(n: int = 56) -> Workload:
    model = nn.Sequential(nn.Conv2d(64, 128, 1, bias=False), nn.BatchNorm2d(128), nn.ReLU()).eval()
    return Workload(model, (torch.randn(8, 64, n, n),), freeze=True)
