"""Random torch programs, as a test of capture, optimisation and lowering together.

python tests/support/programs.py 500
"""

import dataclasses
import math
import operator
import random
import sys

import torch
import torch.nn.functional as F

import rewrite
from rewrite.optimising.targets import resolve

LONG, SHORT = (131, 150), (3, 8)


def cramped():
    """A machine on which tiling pays at small sizes."""
    return dataclasses.replace(
        resolve("cpu"), memory=((1 << 14, 1e11), (math.inf, 1e8)), fast_bytes=1 << 14, launch_seconds=1e-7, units=1
    )


def _behind(x):
    return torch.arange(x.shape[0])[:, None] - torch.arange(x.shape[1])


UNARY = [
    torch.tanh,
    torch.sigmoid,
    F.gelu,
    torch.t,
    lambda x: x * 0.3,
    lambda x: x.softmax(-1),
    lambda x: x.softmax(0),
    lambda x: x.log_softmax(-1),
    lambda x: x.masked_fill(_behind(x) < 0, -math.inf).softmax(-1),
    lambda x: x.masked_fill((_behind(x) < 0) | ((_behind(x) > 40) & (torch.arange(x.shape[1]) > 0)), -math.inf).softmax(
        -1
    ),
    lambda x: x.tril(3),
    lambda x: x - _behind(x).abs() / 50,
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt(),
    lambda x: x.tanh().exp() / x.tanh().exp().sum(-1, keepdim=True),
    lambda x: torch.cat([x[:, 1:], x[:, :1] * 2], 1),
    lambda x: x.flip(0),
    lambda x: x * x.detach().sigmoid(),
]
ENDINGS = [
    lambda x: x.sum(-1),
    lambda x: x.mean(0),
    lambda x: x.amax(-1),
    lambda x: x.logsumexp(-1),
    lambda x: x[-1],
    lambda x: x[::40, 1:],
    lambda x: x.square().mean(),
    lambda x: x.gather(1, (torch.arange(len(x)) % x.shape[1])[:, None]),
]


def program(seed):
    """A function and its arguments. It makes a large matrix from thin ones, works on it, and makes it small again."""
    rng, shapes = random.Random(seed), []

    def argument(*shape):
        shapes.append(shape)
        return operator.itemgetter(len(shapes) - 1)

    def applied(f, *parts):
        return lambda xs: f(*(part(xs) for part in parts))

    def matrix(rows, columns, depth):
        kind = rng.random()
        if depth <= 0:
            inner = rng.choice(SHORT)
            thin = min(rows, columns) in SHORT
            return (
                argument(rows, columns) if thin else applied(torch.mm, argument(rows, inner), argument(inner, columns))
            )
        if kind < 0.5:
            f = rng.choice(UNARY)
            return applied(f, matrix(*((columns, rows) if f is torch.t else (rows, columns)), depth - 1))
        if kind < 0.8:
            other = rng.choice([(rows, columns), (rows, 1), (columns,)])
            second = matrix(*other, depth - 2) if other == (rows, columns) else argument(*other)
            return applied(rng.choice([torch.add, torch.sub, torch.mul]), matrix(rows, columns, depth - 1), second)
        inner = rng.choice(LONG + SHORT)
        return applied(torch.mm, matrix(rows, inner, depth - 1), matrix(inner, columns, depth - 3))

    rows, columns = rng.choice(LONG), rng.choice(LONG)
    large = matrix(rows, columns, 4)
    if rng.random() < 0.5:
        whole = applied(torch.mm, large, matrix(columns, rng.choice(SHORT), 1))
    else:
        whole = applied(rng.choice(ENDINGS), large)
    generator = torch.Generator().manual_seed(seed)
    args = tuple(torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_() for shape in shapes)
    return lambda *xs: whole(xs), args


def survives(seed):
    """The form of a program. Raises AssertionError unless it has the program's values and gradients."""
    function, args = program(seed)
    form = rewrite.optimize(function, args, target=cramped(), cache=False, timeout=600)
    rewrite.check(form.proof, function, form.graph, args)
    assert not [note for note in form.notes if note.startswith("left out") or "rule failed" in note], form.notes
    want, got = function(*args), form.module(*args)
    direction = torch.randn_like(want)
    with torch.no_grad():
        ours = [form.module(*args), got]
    ours += torch.autograd.grad(got, args, direction, allow_unused=True, materialize_grads=True)
    theirs = [want, want, *torch.autograd.grad(want, args, direction, materialize_grads=True)]
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-6, atol=1e-7 * (1 + float(b.detach().abs().max())))
    return form


if __name__ == "__main__":
    failures = 0
    for seed in range(*map(int, sys.argv[1:] or [500])):
        try:
            survives(seed)
        except Exception as error:
            failures += 1
            print(f"program {seed}: {type(error).__name__}: {error}"[:700], flush=True)
    print(f"{failures} failed")
    sys.exit(bool(failures))
