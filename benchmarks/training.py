"""Train a small GPT eagerly, under torch.compile and under the rewrite backend, from one start on the same batches."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import timing
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rewrite  # noqa: F401  It registers the backend.


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.first, self.second = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (y.unflatten(-1, (self.heads, -1)).transpose(1, 2) for y in self.qkv(self.first(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class GPT(nn.Module):
    def __init__(self, words: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        self.layers = nn.Sequential(*(Layer(width, width // 32) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return F.cross_entropy(self.head(self.norm(self.layers(x))).flatten(0, 1), labels.flatten())


def batch(words: int, rows: int, length: int, device: str) -> tuple[Tensor, Tensor]:
    """Text with something to learn: each word is a small step from the one before, among the first thousand."""
    text = torch.randint(1, 4, (rows, length + 1)).cumsum(1).add(torch.randint(1000, (rows, 1))) % min(1000, words)
    return text[:, :-1].contiguous().to(device), text[:, 1:].contiguous().to(device)


def trainer(model: nn.Module, backend: str | None) -> Callable[..., float]:
    model = copy.deepcopy(model)
    run = torch.compile(model, backend=backend) if backend else model
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    def step(tokens: Tensor, labels: Tensor) -> float:
        loss = run(tokens, labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for name, default in {"steps": 200, "words": 32_000, "rows": 4, "length": 256, "width": 128, "layers": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.manual_seed(0)
    model = GPT(options.words, options.length, options.width, options.layers).to(options.device)
    backends = {"eager": None, "torch.compile": "inductor", "rewrite": "rewrite"}
    steps = {name: trainer(model, backend) for name, backend in backends.items()}
    losses, times = ({name: list[float]() for name in steps} for _ in range(2))
    for _ in range(options.steps):
        args = batch(options.words, options.rows, options.length, options.device)
        for name, step in steps.items():
            start = time.perf_counter()
            losses[name].append(step(*args))
            times[name].append(time.perf_counter() - start)
    header = ["run", "first step s", "median step ms", "peak MiB", "first loss", "last loss", "furthest from eager's"]
    print(f"{timing.machine(options.device)}\n\n{timing.table(header)}")
    for name, step in steps.items():
        figures = times[name][0], 1e3 * statistics.median(times[name][1:]), timing.peak_bytes(step, args) / 2**20
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses[name], losses["eager"], strict=True))
        print(timing.row([name, *map(timing.short, [*figures, losses[name][0], losses[name][-1]]), f"{gap:.1e}"]))


if __name__ == "__main__":
    main()
