"""Recurrences as a Python loop in torch, beside the chunked forms that `optimize` finds for their folds."""

from __future__ import annotations

import argparse

import timing
import torch

import hypergraph as h
import rewrite

HEADS, WIDTH = 4, 64
GATES = {"linear attention": None, "one gate a head": "d e, -> d e", "one gate a key": "d e, d -> d e"}


def fold(gate: str | None) -> h.Term:
    step = h.identity() * h.einsum("d, e -> d e") @ h.add() @ (0, 0) @ (h.identity() * h.einsum("d e, d -> e"))
    step = h.identity() * h.elementwise("sigmoid") @ h.einsum(gate) @ step if gate else step
    count = step.arity[0] - 1
    return "heads" >> h.constant(0) * h.identity(count) @ step.folded("n", sliced=count) @ (1,)


def loop(*args: torch.Tensor) -> torch.Tensor:
    *gate, k, v, q = args
    gains = gate[0].sigmoid().reshape(*k.shape[:2], -1, 1) if gate else None
    state, outputs = k.new_zeros(HEADS, WIDTH, WIDTH), []
    for t in range(k.shape[1]):
        state = torch.baddbmm(state * gains[:, t] if gate else state, k[:, t, :, None], v[:, t, None])
        outputs.append(q[:, t, None] @ state)
    return torch.cat(outputs, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4096)
    steps = parser.parse_args().steps
    print(timing.machine(), timing.table(["recurrence", "loop, ms", "chunked, ms", "times faster"]), sep="\n\n")
    for name, gate in GATES.items():
        term = fold(gate).sized(heads=HEADS, d=WIDTH, e=WIDTH, n=steps)
        args = tuple(torch.randn([axis.size for axis in weave.axes]) for weave in term.dom)
        form = rewrite.optimize(term, args)
        with torch.no_grad():
            torch.testing.assert_close(form.module(*args), loop(*args), rtol=1e-3, atol=2e-2)
            plain, fast = timing.seconds({"loop": loop, "form": form.module}, args).values()
        print(timing.row([name, f"{plain * 1e3:.0f}", f"{fast * 1e3:.1f}", f"{plain / fast:.1f}"]), flush=True)


if __name__ == "__main__":
    main()
