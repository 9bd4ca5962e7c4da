"""Recurrences as Python loops in torch, beside the forms that `optimize` finds for them.

    python benchmarks/recurrence.py [NAME ...] [--steps 1024] [--backend torch]

Whole models with such loops are in `libraries.py models mamba rwkv qwen3_next`.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import timing
import torch
import torch.nn.functional as F
from torch import Tensor

import rewrite

HEADS, WIDTH = 4, 64
Update = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def corrected(state: Tensor, key: Tensor, value: Tensor, rate: Tensor) -> Tensor:
    return state + key.mT @ (rate * (value - key @ state))


# A key, a value and a gate are each [head, 1, width].
UPDATES: dict[str, Update] = {
    "no_gate": lambda state, k, v, g: state + k.mT * v,
    "fixed_decay": lambda state, k, v, g: 0.99 * state + k.mT * v,
    "head_gate": lambda state, k, v, g: g[..., :1] * state + k.mT * v,
    "key_gate": lambda state, k, v, g: g.mT * state + k.mT * v,
    "delta_rule": lambda state, k, v, g: corrected(state, k, v, g[..., :1]),
    "gated_delta_rule": lambda state, k, v, g: corrected(g[..., 1:2] * state, k, v, g[..., :1]),
}


def loop(update: Update) -> Callable[..., Tensor]:
    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
        state, outputs, k, g = q.new_zeros(HEADS, WIDTH, WIDTH), [], F.normalize(k, dim=-1), (g + 3).sigmoid()
        for t in range(q.shape[1]):
            state = update(state, k[:, t, None], v[:, t, None], g[:, t, None])
            outputs.append(q[:, t, None] @ state)
        return torch.cat(outputs, 1)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(UPDATES))
    parser.add_argument("--steps", type=int, default=1024)
    parser.add_argument("--backend")
    options = parser.parse_args()
    header = ["recurrence", "loop, ms", "form, ms", "times faster", "capture and search, s", "form"]
    print(timing.machine(), timing.table(header), sep="\n\n")
    for name in options.names or UPDATES:
        plain, args = loop(UPDATES[name]), tuple(torch.randn(4, HEADS, options.steps, WIDTH))
        start = time.perf_counter()
        form = rewrite.optimize(plain, args, backend=options.backend, cache=False)
        search = time.perf_counter() - start
        with torch.no_grad():
            torch.testing.assert_close(form.module(*args), plain(*args), rtol=1e-3, atol=2e-2)
            slow, fast = timing.seconds({"loop": plain, "form": form.module}, args).values()
        figures = map(timing.short, (slow * 1e3, fast * 1e3, slow / fast, search))
        print(timing.row([name, *figures, form.label.partition(":")[0]]), flush=True)


if __name__ == "__main__":
    main()
