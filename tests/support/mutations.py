"""Random programs, mutated, as a test of `prove` against torch in float64.

    python tests/support/mutations.py 5000

A program is a nested tuple over 4 × 4 arrays. Each operator has one spelling in torch and one as a
hypergraph, so the oracle shares no code with the prover.
"""

import collections
import math
import random
import sys
import time

import numpy as np
import torch

from hypergraph import Hypergraph, ops
from hypergraph import build as b
from hypergraph.definitions import along, define
from hypergraph.exact import snap
from hypergraph.index import positions
from hypergraph.wire import Wire
from rewrite.proving import check, prove

N = 4
VARIABLES = ("x", "y", "z")
FUTURE = torch.ones(N, N, dtype=torch.bool).triu(1)


def _below(x, fill):
    i, j = positions(x.shape)
    return b.where(b.holds(x.shape, i - j), x, fill)


def _reduced(name):
    return lambda x: b.reduce(name, x, [1], keep=True).expand(x.shape)


def _named(name):
    return getattr(torch, name), lambda *xs: b.pointwise(name, *xs)


def _taken(*columns):
    table = Wire(ops.Table.of(np.array(columns), "int64")).array
    return lambda x: x[:, list(columns)], lambda x: b.take_along(x, table.insert(0, N), 1)


UNARY = {
    "permute": _taken(2, 0, 3, 1),
    "take": _taken(2, 0, 3, 2),
    **{
        name: _named(name)
        for name in ("relu", "abs", "exp", "tanh", "sigmoid", "sqrt", "log", "sin", "cos", "erf", "sign")
    },
    "neg": (torch.neg, b.neg),
    "t": (torch.t, lambda x: x.permute([1, 0])),
    "roll": (lambda x: x.roll(-1, 1), lambda x: x.reindex(x.shape, lambda i, j: (i, (j + 1) % N))),
    "flip": (lambda x: x.flip(1), lambda x: x.reindex(x.shape, lambda i, j: (i, N - 1 - j))),
    "shuffle": (
        lambda x: x.reshape(N, 2, 2).transpose(1, 2).reshape(N, N),
        lambda x: x.reshape((N, 2, 2)).permute([0, 2, 1]).reshape((N, N)),
    ),
    "shift": (lambda x: torch.nn.functional.pad(x, (1, -1)), lambda x: b.pad(x.narrow(1, 0, N - 1), 1, 1, 0)),
    "tril": (torch.tril, lambda x: _below(x, 0)),
    "sum": (lambda x: x.sum(1, keepdim=True).expand(N, N), _reduced("sum")),
    "max": (lambda x: x.amax(1, keepdim=True).expand(N, N), _reduced("max")),
    "min": (lambda x: x.amin(1, keepdim=True).expand(N, N), _reduced("min")),
    "cumsum": (lambda x: x.cumsum(1), lambda x: along("cumsum", x, 1)),
    "softmax": (lambda x: x.softmax(1), lambda x: along("softmax", x, 1)),
    "causal": (
        lambda x: x.masked_fill(FUTURE, -math.inf).softmax(1),
        lambda x: along("softmax", _below(x, -math.inf), 1),
    ),
    "norm": (lambda x: torch.nn.functional.layer_norm(x, (N,)), lambda x: define("layer_norm", [x], 1, eps=snap(1e-5))),
    "sort": (lambda x: x.sort(1, descending=True).values, lambda x: b.take_along(x, b.top_positions(x, N, 1), 1)),
}
BINARY = {
    "add": (torch.add, b.add),
    "sub": (torch.sub, b.sub),
    "mul": (torch.mul, b.mul),
    "div": (torch.div, b.div),
    "mm": (torch.mm, b.matmul),
    "maximum": _named("maximum"),
    "minimum": _named("minimum"),
    "gate": (lambda x, y: torch.where(x > 0, y, 0), lambda x, y: b.where(b.pointwise("lt", 0, x), y, 0)),
    "splice": (
        lambda x, y: torch.cat([x[:, :1], y[:, 1:]], 1),
        lambda x, y: b.concat([x.narrow(1, 0, 1), y.narrow(1, 1, N - 1)], 1),
    ),
}
OPERATORS = UNARY | BINARY
NUMBERS = (0.5, 1.0, 2.0, -1.0, 3.0)

# In these equations F stands for any pointwise function, M for an increasing one, and P for a column permutation.
TRUE = """
add(a, b) = add(b, a);  mul(a, mul(b, c)) = mul(mul(c, a), b);  mm(mm(a, b), c) = mm(a, mm(b, c))
mm(a, add(b, c)) = add(mm(a, b), mm(a, c));  mul(a, sub(b, c)) = sub(mul(a, b), mul(c, a))
t(mm(a, b)) = mm(t(b), t(a))
exp(add(a, b)) = mul(exp(a), exp(b));  softmax(a) = div(exp(a), sum(exp(a)));  softmax(add(a, sum(b))) = softmax(a)
causal(a) = div(tril(exp(a)), sum(tril(exp(a))));  log(softmax(a)) = sub(a, log(sum(exp(a))));  log(exp(a)) = a
tanh(a) = sub(mul(2.0, sigmoid(mul(2.0, a))), 1.0);  sigmoid(neg(a)) = sub(1.0, sigmoid(a));  sqrt(mul(a, a)) = abs(a)
relu(a) = maximum(a, 0.0);  abs(a) = add(relu(a), relu(neg(a)));  add(maximum(a, b), minimum(a, b)) = add(a, b)
gate(a, a) = relu(a);  mul(sign(a), abs(a)) = a;  max(M(a)) = M(max(a));  min(a) = neg(max(neg(a)))
sort(M(a)) = M(sort(a))
F(P(a)) = P(F(a));  sum(P(a)) = sum(a);  max(P(a)) = max(a);  softmax(P(a)) = P(softmax(a));  norm(P(a)) = P(norm(a))
P(mm(a, b)) = mm(a, P(b));  mm(P(a), t(P(b))) = mm(a, t(b));  F(splice(a, b)) = splice(F(a), F(b));  splice(a, a) = a
mm(a, splice(b, c)) = splice(mm(a, b), mm(a, c));  sub(cumsum(a), shift(cumsum(a))) = a;  norm(add(a, max(b))) = norm(a)
mm(mul(sum(a), b), c) = mul(sum(a), mm(b, c));  div(mul(a, exp(b)), exp(b)) = a
shift(mul(a, b)) = mul(shift(a), shift(b))
sin(add(a, b)) = add(mul(sin(a), cos(b)), mul(cos(a), sin(b)));  max(maximum(a, b)) = maximum(max(a), max(b))
sub(add(a, mul(1e9, b)), mul(b, 1e9)) = a;  mul(sqrt(a), sqrt(a)) = a;  div(a, div(b, c)) = div(mul(a, c), b)
maximum(a, minimum(b, c)) = minimum(maximum(a, b), maximum(a, c));  relu(mul(exp(b), a)) = mul(exp(b), relu(a))
sum(F(sort(a))) = sum(F(a));  F(take(a)) = take(F(a));  relu(sum(mul(a, a))) = sum(mul(a, a))
mul(sum(exp(a)), div(b, sum(exp(a)))) = b
"""
FALSE = """
sum(take(a)) = sum(a);  sum(mul(sort(a), b)) = sum(mul(a, b));  relu(sum(mul(a, t(a)))) = sum(mul(a, t(a)))
mm(a, b) = mm(b, a);  t(mm(a, b)) = mm(t(a), t(b));  sqrt(mul(a, a)) = a;  relu(mul(a, b)) = mul(a, relu(b))
softmax(add(a, t(sum(b)))) = softmax(a);  causal(a) = tril(softmax(a));  F(shift(a)) = shift(F(a))
F(tril(a)) = tril(F(a))
max(F(a)) = F(max(a));  sort(F(a)) = F(sort(a));  max(mul(a, sum(b))) = mul(max(a), sum(b))
cumsum(P(a)) = P(cumsum(a))
max(add(a, b)) = add(max(a), max(b));  sum(shift(a)) = sum(a);  max(shift(a)) = max(a);  minimum(a, 1e4) = a
norm(mul(2.0, a)) = norm(a);  gate(a, b) = sub(b, gate(neg(a), b));  mul(sign(a), sign(a)) = 1.0;  mul(a, 1.00001) = a
log(mul(a, a)) = mul(2.0, log(abs(b)));  max(tril(a)) = max(a);  div(a, add(abs(a), 1e-6)) = sign(a)
causal(P(a)) = P(causal(a))
"""
KINDS = {
    "F": ("relu", "abs", "exp", "tanh", "sigmoid", "sin", "cos", "neg", "sign"),
    "M": ("relu", "exp", "tanh", "sigmoid", "erf"),
    "P": ("roll", "flip", "shuffle", "permute"),
}


def equations(text):
    return [[side.strip() for side in line.split("=")] for line in text.replace(";", "\n").splitlines() if line.strip()]


def program(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(VARIABLES)
    if rng.random() < 0.5:
        return rng.choice(list(UNARY)), program(rng, depth - 1)
    other = rng.choice(NUMBERS) if rng.random() < 0.15 else program(rng, depth - 1)
    return rng.choice(list(BINARY)), program(rng, depth - 1), other


def mutated(rng, tree):
    """One operator, variable or number swapped for another."""
    if not isinstance(tree, tuple):
        return rng.choice([x for x in (VARIABLES if isinstance(tree, str) else NUMBERS) if x != tree])
    if rng.random() < 0.4:
        return rng.choice(list(UNARY if len(tree) == 2 else BINARY)), *tree[1:]
    k = rng.randrange(1, len(tree))
    return (*tree[:k], mutated(rng, tree[k]), *tree[k + 1 :])


def case(seed):
    """Two programs, and whether they are equal by construction."""
    rng = random.Random(seed)
    fault = rng.choice([None, None, "equation", "operator"])
    left = right = program(rng, 1)
    for turn in range(rng.choice([1, 1, 2])):
        sides = rng.choice(equations(FALSE if fault == "equation" and turn == 0 else TRUE))
        scope = {name: lambda *xs, name=name: (name, *xs) for name in OPERATORS}
        scope |= {kind: scope[rng.choice(names)] for kind, names in KINDS.items()}
        scope |= {"b": program(rng, 1), "c": program(rng, 1)}
        left, right = (
            eval(side, scope | {"a": a}) for side, a in zip(rng.sample(sides, 2), (left, right), strict=True)
        )
        if rng.random() < 0.6:
            name, other = rng.choice(list(OPERATORS)), program(rng, 1)
            left, right = ((name, side, *[other] * (name in BINARY)) for side in (left, right))
    return left, mutated(rng, right) if fault == "operator" else right, fault is None


def graph(tree):
    inputs = {name: b.argument(k, (N, N)) for k, name in enumerate(VARIABLES)}

    def array(part):
        if isinstance(part, tuple):
            return OPERATORS[part[0]][1](*map(array, part[1:]))
        return inputs[part] if isinstance(part, str) else b.constant(part, "float32", (N, N))

    return Hypergraph(tuple(x.wire for x in inputs.values()), (array(tree),))


def saturates(tree):
    limits = ("exp", "sigmoid", "softmax", "causal", "tanh", "erf")
    return isinstance(tree, tuple) and (tree[0] in limits or any(map(saturates, tree[1:])))


def oracle(tree, args, seen):
    """The value in torch. Every intermediate value is added to `seen`."""
    if isinstance(tree, tuple):
        value = OPERATORS[tree[0]][0](*(oracle(part, args, seen) for part in tree[1:]))
    else:
        value = args[VARIABLES.index(tree)] if isinstance(tree, str) else torch.full((N, N), tree, dtype=torch.float64)
    seen.append(value)
    if isinstance(tree, tuple) and tree[0] in ("sign", "gate") and saturates(tree[1]):
        # In float64 1 − sigmoid(40) is zero, and a test of its sign goes wrong. Such a point shows nothing.
        seen.append(torch.where(oracle(tree[1], args, []) == 0, math.nan, value))
    return value


def contradicts(left, right, args):
    """Whether both sides are finite throughout, and apart by far more than nearby inputs make them wobble."""
    seen = []
    gaps = [oracle(left, args, seen) - oracle(right, args, seen)]
    if not all(x.isfinite().all() for x in seen):
        return False
    for k in range(1, 9):
        nearby = [x * (1 + k * 1.7e-13) for x in args]
        gaps.append(oracle(left, nearby, []) - oracle(right, nearby, []))
    gaps = torch.stack(gaps)
    return bool((gaps[0].abs() > 1e-7 + 1e-12 * max(x.abs().max() for x in seen) + 1e3 * gaps.std(0)).any())


def judge(seed, timeout=1.0):
    """The verdict on a case. Raises AssertionError if it is wrong."""
    left, right, equal = case(seed)
    graphs = graph(left), graph(right)
    verdict = prove(*graphs, timeout=timeout)
    where = f"case {seed}: {left} against {right}"
    if verdict.status == "equal":
        check(verdict.proof, *graphs)
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(4, 3, N, N, dtype=torch.float64, generator=generator)
        for args in (x[0], x[1].abs(), 5 * x[2], 1e-2 * x[3], x[0].round(), x[1].abs().ceil(), 3e4 * x[3]):
            assert not contradicts(left, right, args), f"wrongly equal, {where}"
    elif verdict.status == "different":
        assert not equal, f"wrongly different, {where}"
        a, c = (oracle(side, verdict.counterexample.args, []) for side in (left, right))
        (found,) = verdict.counterexample.differences
        assert (a - c)[found.entry].abs() >= abs(found.left - found.right) / 2 > 0, f"no replay, {where}"
    return verdict.status


if __name__ == "__main__":
    time.monotonic = time.process_time  # So the share left unknown does not depend on what else is running.
    tally, start = collections.Counter(), time.process_time()
    for seed in range(*map(int, sys.argv[1:] or [5000])):
        try:
            tally[judge(seed)] += 1
        except AssertionError as error:
            tally["WRONG"] += 1
            print(error, flush=True)
    print(dict(tally), f"in {time.process_time() - start:.0f} s of CPU")
    sys.exit(bool(tally["WRONG"]))
