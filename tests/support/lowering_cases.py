"""Tiled graphs of the shape that the optimiser makes, and a comparison of lowered code with the evaluator."""

import dataclasses
import math
import random

import numpy as np
import torch

from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import along
from hypergraph.dtypes import LOWEST, is_float
from hypergraph.evaluate import evaluate
from hypergraph.graph import Hypergraph
from hypergraph.index import compute, positions
from rewrite.lowering import lower
from rewrite.lowering.module import load


def graph_of(inputs, *outputs, **fields):
    return Hypergraph(tuple(x.wire for x in inputs), tuple(outputs), **fields)


def sample(wire, sizes=None, high=3):
    """Random values, with the strides reversed so that nothing can rely on them."""
    shape = [compute(n, sizes or {}) for n in wire.shape][::-1]
    values = torch.randn(shape) if is_float(wire.dtype) else torch.randint(2 if wire.dtype == "bool" else high, shape)
    return values.to(getattr(torch, wire.dtype)).permute(tuple(reversed(range(len(shape)))))


def as_numpy(x):
    return (x.detach().double() if x.is_floating_point() else x).numpy()


def agrees(graph, sizes=None, backend="torch", tolerance=1e-4, grads=(False, True), args=None):
    """Check the generated source against the evaluator, with and without autograd, and return it."""
    torch.manual_seed(0)
    source = lower(graph, backend=backend).source
    args = args or [sample(wire, sizes) for wire in graph.inputs]
    weights = {name: sample(wire, sizes) for name, wire in graph.weights.items()}
    wanted = evaluate(graph, [as_numpy(x) for x in args], {name: as_numpy(x) for name, x in weights.items()})
    for grad in grads:
        given = [x.clone().requires_grad_(grad and x.is_floating_point()) for x in args]
        with torch.set_grad_enabled(grad):
            found = load(source).forward(weights, *given)
        for x, truth, output in zip(found if isinstance(found, tuple) else [found], wanted, graph.outputs, strict=True):
            assert x.dtype == getattr(torch, output.dtype) and x.shape == truth.shape and x.is_contiguous(), source
            np.testing.assert_allclose(as_numpy(x), truth, rtol=tolerance, atol=tolerance, err_msg=source)
        assert all(torch.equal(x, y) for x, y in zip(given, args, strict=True)), source
    return source


def over(name, extent, step, body):
    """A carry-free scan. `body(start, length)` gives the output of a step."""
    loop = ops.Scan(name, (0,), (extent,), step, 0)
    return b.scan(loop, [], [], [body(loop.start.ix, loop.length)])[0]


def wide(x):
    return b.cast(x, "float32") if x.dtype in ("float16", "bfloat16") else x


def flash_attention(heads, n, width, rows=16, columns=16, dtype="float32", window=None):
    """Causal attention with a running maximum, which skips the tiles that the mask empties."""
    q, k, v = (b.argument(number, (heads, n, width), dtype) for number in range(3))

    def tile(h, i, length):
        loop = ops.Scan("j", (0,) if window is None else (0, i - window + 1), (n, i + length), columns, 3)
        j, queries = loop.start.ix, wide(q).select(0, h).narrow(0, i, length)
        keys, values = (wide(x).select(0, h).narrow(0, j, loop.length) for x in (k, v))
        kind = queries.dtype
        first = [b.constant(LOWEST[kind], kind, (length,)), b.constant(0, kind, (length,))]
        first.append(b.constant(0, kind, (length, width)))
        m, total, acc = (b.carry(loop, slot, x) for slot, x in enumerate(first))
        s = b.mul(b.matmul(queries, keys.move(0, 1)), width**-0.5)
        r, c = positions(s.shape)
        mask = b.holds(s.shape, i + r - j - c)
        if window is not None:
            mask = b.pointwise("and", mask, b.holds(s.shape, window - 1 - (i + r - j - c)))
        s = b.where(mask, s, -math.inf)
        peak = b.pointwise("maximum", m, b.pointwise("detach", b.reduce("max", s, [1])))
        p, shrink = b.pointwise("exp", b.sub(s, peak.insert(1))), b.pointwise("exp", b.sub(m, peak))
        following = [peak, b.add(b.mul(total, shrink), b.reduce("sum", p, [1]))]
        following.append(b.add(b.mul(acc, shrink.insert(1)), b.matmul(p, values)))
        _, total, acc = b.scan(loop, first, following, [])
        return b.cast(b.div(acc, total.insert(1)), dtype)

    out = over("h", heads, 1, lambda h, _: over("i", n, rows, lambda i, length: tile(h, i, length)).insert(0))
    return graph_of([q, k, v], out)


def row_attention(n, width, rows=16):
    """Tiles of whole rows, with the library's softmax inside."""
    q, k, v = (b.argument(number, (n, width)) for number in range(3))

    def tile(i, length):
        s = b.matmul(q.narrow(0, i, length), k.move(0, 1))
        r, c = positions(s.shape)
        return b.matmul(along("softmax", b.add(s, b.where(b.holds(s.shape, i + r - c), *_bias(s))), 1), v)

    return graph_of([q, k, v], over("i", n, rows, tile))


def _bias(s):
    return b.constant(0, s.dtype, s.shape), b.constant(LOWEST[s.dtype], s.dtype, s.shape)


def kernel_sum(n, m, width, rows=16, columns=16):
    """A pairwise kernel, with an intermediate of rank three."""
    x, y, values = b.argument(0, (n, width)), b.argument(1, (m, width)), b.argument(2, (m, 5))

    def tile(i, length):
        loop = ops.Scan("j", (0,), (m,), columns, 1)
        first = b.constant(0, "float32", (length, 5))
        gap = b.sub(x.narrow(0, i, length).insert(1), y.narrow(0, loop.start.ix, loop.length))
        near = b.pointwise("exp", b.mul(b.reduce("sum", b.mul(gap, gap), [2]), -0.125))
        term = b.matmul(near, values.narrow(0, loop.start.ix, loop.length))
        return b.scan(loop, [first], [b.add(b.carry(loop, 0, first), term)], [])[0]

    return graph_of([x, y, values], over("i", n, rows, tile))


def chunked_loss(n, width, classes, rows=16, columns=16):
    """A sum of losses over tiles of rows, each with a gather and a loop over the classes."""
    x, labels, head = b.argument(0, (n, width)), b.argument(1, (n,), "int64"), b.weight("head", (classes, width))

    def tile(i, length):
        loop = ops.Scan("j", (0,), (classes,), columns, 1)
        first, part = b.constant(0, "float32", (length,)), x.narrow(0, i, length)
        logits = b.matmul(part, head.narrow(0, loop.start.ix, loop.length).move(0, 1))
        mass = b.reduce("sum", b.pointwise("exp", b.pointwise("tanh", logits)), [1])
        (total,) = b.scan(loop, [first], [b.add(b.carry(loop, 0, first), mass)], [])
        chosen = b.gather(head.move(0, 1), [labels.narrow(0, i, length).insert(1)])
        return b.sub(b.pointwise("log", total), b.contract([part, chosen], 1))

    return graph_of([x, labels], b.reduce("mean", over("i", n, rows, tile), [0]))


def recurrence(n, width):
    """`h = tanh(h @ w + x[t])`, with every state and the last one as outputs."""
    x, w = b.argument(0, (2, n, width)), b.weight("w", (width, width))
    loop = ops.Scan("t", (0,), (n,), 1, 1)
    first = b.constant(0, "float32", (2, width))
    h = b.pointwise("tanh", b.add(b.mul(b.matmul(b.carry(loop, 0, first), w), 0.3), x.select(1, loop.start.ix)))
    last, states = b.scan(loop, [first], [h], [h.insert(0)])
    return graph_of([x], states.move(0, 1), last)


def random_nest(seed):
    """Random work on tiles of rows and columns, with a sum and a maximum carried across the columns."""
    rng = random.Random(seed)
    n, m, width = rng.choice([16, 21]), rng.choice([32, 19]), rng.choice([3, 16])
    x, y, z = b.argument(0, (n, width)), b.argument(1, (m, width)), b.argument(2, (n, m))

    def step(pool, i, j):
        u, v = rng.choice(pool[-3:]), rng.choice(pool)
        r, c = positions(u.shape)
        edge = b.holds(
            u.shape, rng.choice([1, 2, -1]) * (i + r) + rng.choice([0, 1, -1]) * (j + c) + rng.randint(-9, 9)
        )
        other = b.holds(u.shape, (i + r - j - c) % 3 - 1)
        return rng.choice(
            [
                lambda: b.pointwise(rng.choice(["tanh", "cos", "relu", "detach", "copy", "sigmoid"]), u),
                lambda: rng.choice([b.add, b.sub, b.mul])(u, v),
                lambda: b.div(u, b.add(b.mul(v, v), 1)),
                lambda: b.sub(b.neg(u), b.mul(v, 0.5)),
                lambda: b.where(rng.choice([edge, b.pointwise(rng.choice(["and", "or"]), edge, other)]), u, 0.5),
                lambda: b.where(b.pointwise("not", b.pointwise("or", edge, other)), -1, u),
                lambda: b.add(u, b.where(edge, b.constant(0, "float32"), b.constant(-2, "float32"))),
                lambda: b.sub(u, b.reduce(rng.choice(["max", "mean"]), v, [rng.randrange(2)], keep=True)),
                lambda: along("softmax", u, rng.randrange(2)),
                lambda: b.add(b.mul(b.matmul(b.matmul(u, v.move(0, 1)), pool[1]), 0.01), v),
                lambda: b.add(u, v.select(1, 0).insert(1)),
            ]
        )()

    def tile(i, length):
        loop = ops.Scan("j", (0,), rng.choice([(m,), (m, i + 5)]), 16, 2)
        j, rows = loop.start.ix, x.narrow(0, i, length)
        columns = y.narrow(0, j, loop.length)
        pool = [b.mul(b.matmul(rows, columns.move(0, 1)), 0.25), z.narrow(0, i, length).narrow(1, j, loop.length)]
        for _ in range(rng.randint(2, 7)):
            pool.append(step(pool, i, j))
        first = [b.pointwise("sin", rows), b.constant(-9, "float32", (length,))]
        total = b.add(b.carry(loop, 0, first[0]), b.matmul(pool[-1], columns))
        peak = b.pointwise("maximum", b.carry(loop, 1, first[1]), b.reduce("max", rng.choice(pool), [1]))
        total, peak = b.scan(loop, first, [total, peak], [])
        return b.add(total, peak.insert(1), first[0])

    return graph_of([x, y, z], over("i", n, 16, tile))


def tangled_nest(seed):
    """Loops in loops that may share a name, whose steps use what only torch has and read their tiles in any way."""
    rng = random.Random(seed)
    x = b.argument(0, (rng.choice([1, 6, 7]), 4), "float64")

    def step(u, v, counter):
        rows, columns = positions(u.shape)
        edge = b.holds(u.shape, counter + rows - columns - rng.randint(0, 3))
        return rng.choice(
            [
                lambda: b.pointwise("tanh", b.add(u, v, b.mul(u, v, 0.5))),
                lambda: b.mul(b.add(u, b.where(edge, b.constant(-2, u.dtype), 0), v), 0.5),
                lambda: b.where(edge, u, rng.choice([v, 0.25])),
                lambda: b.divide(b.sub(u, b.reduce("sum", v, [rng.randrange(2)], keep=True)), 3),
                lambda: u.reindex(u.shape, (rows, rng.choice([3 - columns, (columns + counter) % 4, columns // 2]))),
                lambda: b.concat([u.narrow(1, 1, 3), v.narrow(1, 0, 1)], 1),
                lambda: b.take_along(v, b.top_positions(u, 4, 1, stable=True), 1),
                lambda: b.scatter(u, b.top_positions(u, 2, 1, stable=True), v.narrow(1, 0, 2), 1, add=True),
                lambda: along(rng.choice(["softmax", "cumsum"]), u, rng.randrange(2)),
                lambda: b.einsum([(u, "ij"), (b.pointwise("sin", v), "kj"), (b.pointwise("sin", u), "kl")], "il"),
                lambda: b.add(u, b.reduce("prod", b.pointwise("cos", v), [1], keep=True)),
            ]
        )()

    def nest(y, depth):
        loop = ops.Scan(rng.choice("ijk"), (0,), y.shape[:1], rng.choice([1, 2, 3, 8]), rng.randrange(2))
        if not loop.symbols.isdisjoint(y.free):  # It would hide a counter that `y` depends on.
            y = x
            loop = dataclasses.replace(loop, highs=x.shape[:1])
        first = b.reduce("max", y, [0])
        pool = [y.narrow(0, loop.start.ix, loop.length)]
        pool += [b.add(pool[0], b.carry(loop, 0, first))] * loop.carries
        for _ in range(rng.randint(1, 3)):
            pool.append(step(pool[-1], rng.choice(pool), loop.start.ix))
            if depth and rng.random() < 0.5:
                inner = nest(rng.choice([pool[-1], x]), depth - 1)
                pool.append(b.add(pool[-1], b.reduce("min", inner, [0])))
        following = [b.pointwise("sin", b.reduce("sum", pool[-1], [0]))] * loop.carries
        *last, joined = b.scan(loop, [first] * loop.carries, following, [pool[-1]])
        return b.add(joined, *last)

    return graph_of([x], nest(x, 2))
