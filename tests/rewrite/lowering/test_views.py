import math
import random

import pytest
from lowering_cases import agrees, graph_of

from hypergraph import build as b
from hypergraph.index import positions, size


def random_shape(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return [*shape, count]


def random_step(rng, x):
    k = rng.randrange(x.rank)
    n, rest = x.shape[k], lambda p, value: (*p[:k], value, *p[k + 1 :])
    match rng.choice(["permute", "reshape", "reshape", "slice", "select", "expand", "roll", "flip", "window", "diag"]):
        case "permute":
            return x.permute(rng.sample(range(x.rank), x.rank))
        case "reshape":
            return x.reshape(random_shape(rng, math.prod(x.shape)))
        case "slice":
            start, step = rng.randrange(n), rng.randint(1, 2)
            return x.narrow(k, start, (n - start - 1) // step + 1, step)
        case "select" if x.rank > 1:
            return x.select(k, rng.randrange(n))
        case "expand":
            return x.insert(k, rng.randint(1, 3))
        case "roll":
            return x.reindex(x.shape, lambda *p: rest(p, (p[k] + 1) % n))
        case "flip":
            return x.reindex(x.shape, lambda *p: rest(p, n - 1 - p[k]))
        case "window" if n > 2:
            step = rng.randint(1, 3)
            return x.reindex((*rest(x.shape, (n - 2) // step + 1), 2), lambda *p: rest(p[:-1], p[k] * step + p[-1]))
        case "diag" if x.rank > 1:
            return x.reindex((min(x.shape[:2]), *x.shape[2:]), lambda *p: (p[0], *p))
    return x


@pytest.mark.parametrize("seed", range(150))
def test_random_reindexings(seed):
    rng = random.Random(seed)
    x = y = b.argument(0, (4, 6, 8))
    for _ in range(rng.randint(1, 5)):
        y = random_step(rng, y)
    agrees(graph_of([x], y, b.pointwise("tanh", y), b.reduce("sum", y, [0])), grads=[False])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.reshape((6, 3, 2, 4)).select(1, 2).permute([1, 0, 2]),
        lambda x: x.permute([1, 0]).reshape((144,)).narrow(0, 5, 20, 3),
        lambda x: x.reindex((6, 11, 3), lambda i, j, k: (i, 2 * j + k)),
        lambda x: x.insert(1, 3).reshape((18, 24)),
        lambda x: x.reshape((9, 16)),
    ],
)
def test_regular_reindexings_need_no_index_tensor(change):
    x = b.argument(0, (6, 24))
    assert "arange" not in agrees(graph_of([x], change(x)))


@pytest.mark.parametrize("length", [1, 2, 7])
def test_symbolic_sizes(length):
    n = size("n")
    x = b.argument(0, (3, 2 * n + 2, 4))
    part = x.narrow(1, 2, 2 * n)
    i, j = positions((n, n))
    outputs = [part.reshape((6 * n, 4)), part.reshape((3, 2, n * 4)), part.narrow(1, 1, n, 2).move(1, 0)]
    outputs += [b.reduce("mean", x, [1]), b.holds((n, n), i - j), b.position((n, n), (i + 2 * j) % n)]
    agrees(graph_of([x], *outputs), {next(iter(n.symbols)): length})


def test_a_mask_compares_small_ranges():
    x = b.argument(0, (9, 9))
    i, j = positions(x.shape)
    source = agrees(graph_of([x], b.where(b.holds(x.shape, i - j), x, 0)))
    assert "steps_1 >= steps" in source
