"""Checks of Triton kernels. Triton chooses on import whether to interpret, so each mode needs its own process.

    PYTHONPATH=benchmarks python tests/support/kernel_checks.py interpreted | compiled

prints one JSON object, which has None or a traceback for each check.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import traceback
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

import lowering_cases as cases
import torch
import torch.nn.functional as F
from lowering_cases import graph_of, over
from workloads import WORKLOADS, block, rms_norm

import rewrite
from hypergraph import build as b
from hypergraph import ops
from hypergraph.definitions import along, define
from hypergraph.index import positions, size
from hypergraph.ops import POINTWISE
from rewrite.lowering import lower
from rewrite.lowering.module import load
from rewrite.optimising.targets import resolve

SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
CARDS = {75: ("T4", 40, 64), 80: ("A100", 108, 164), 89: ("RTX 4090", 128, 100), 90: ("H100", 132, 228)}
"""Each one's name, multiprocessors, and KiB of shared memory in each of those."""
N = size("n")


def target_of(arch):
    name, units, shared = CARDS[arch]
    card = {"multi_processor_count": units, "shared_memory_per_multiprocessor": shared << 10, "L2_cache_size": 40 << 20}
    with mock.patch.object(torch.cuda, "get_device_properties") as properties:
        properties.return_value = SimpleNamespace(name=name, major=arch // 10, minor=arch % 10, **card)
        return resolve(None, torch.device("cuda"))


def rows_of(body, *types):
    """A graph that applies `body` to tiles of the rows of its arguments."""
    xs = [b.argument(k, shape, dtype) for k, (shape, dtype) in enumerate(types)]
    return graph_of(xs, over("i", xs[0].shape[0], 16, lambda i, n: body(*(x.narrow(0, i, n) for x in xs))))


def every_function():
    def body(x, y, k):
        x, y = (b.add(b.pointwise("abs", z), 0.01) for z in (x, y))
        test, other = b.pointwise("lt", x, y), b.pointwise("le", x, 0.5)
        parts = [b.pointwise("pow", x, power) for power in (3, -2, 0.3)] + [
            b.where(test, x, 2),
            b.pointwise("pow", 2, x),
        ]
        parts += [b.pointwise(name, b.add(k, -2), divisor) for name in ("mod", "floordiv") for divisor in (3, -2)]
        for name, function in POINTWISE.items():
            if function.triton and name != "where":
                operands = {"bool": [test, other], "integer": [k, b.add(k, 1)]}.get(function.on, [x, y])
                parts.append(b.pointwise(name, *operands[: function.arity or 2]))
        return b.add(*(b.mul(b.cast(part, "float32"), 1 + n / 8) for n, part in enumerate(parts)))

    return rows_of(body, ((19, 3), "float32"), ((19, 3), "float32"), ((19, 3), "int64"))


def reductions():
    def body(x, k):
        low = b.add(b.pointwise("abs", x), 1)
        parts = [b.reduce("min", low, [1, 2]), b.reduce("max", b.neg(low), [1, 2]), b.reduce("mean", low, [1, 2])]
        parts += [b.reduce(name, b.pointwise("lt", x.select(1, 0), 0.8), [1]) for name in ("min", "max")]
        parts += [b.reduce("max", b.add(k, -5), [1]), b.reduce("min", b.add(k, 5), [1]), b.reduce("sum", k, [1])]
        parts += [
            b.top_positions(b.neg(low.select(1, 1)), 1, 1).select(1, 0),
            b.reduce("sum", k.select(1, 0).insert(1, 3), [1]),
        ]
        return b.concat([b.cast(part, "float32").insert(1) for part in parts], 1)

    return rows_of(body, ((19, 3, 5), "float32"), ((19, 5), "int32"))


def reindexed_blocks():
    """Slices, rolls and gathers of values that the kernel computes itself."""

    def body(x, k):
        y = define("layer_norm", [x], 1, eps=Fraction(1, 100))
        turned = b.concat([b.neg(y.narrow(1, 3, 3)), y.narrow(1, 0, 3)], 1)
        rolled = y.reindex(y.shape, lambda i, j: (i, (j - 2) % 6))
        picked = b.take_along(along("log_softmax", y, 1), k, 1)
        folded = b.reduce("sum", y.reshape((y.shape[0], 2, 3)), [1]).narrow(1, 1, 1)
        return b.add(turned, rolled, picked, folded, along("cumsum", y, 1))

    return rows_of(body, ((21, 6), "float32"), ((21, 1), "int64"))


def products():
    """Matrix products with a batch, with merged axes, and with a short inner axis."""
    w = b.weight("w", (3, 5, 7))

    def body(x):
        merged = b.einsum([(b.pointwise("exp", x), "iab"), (w, "abc")], "ic")
        batched = b.einsum([(x, "iab"), (b.pointwise("cos", w), "abc")], "aic")
        i, c = positions(merged.shape)
        return b.add(merged, b.reduce("max", batched, [0]), b.cast(b.position(merged.shape, (i - c) // 3), "float32"))

    return rows_of(body, ((18, 3, 5), "float32"))


def padded_windows():
    def body(x, y):
        wide = b.pad(b.pad(x, 1, 2, 1), 2, 1, 3)
        shape = (x.shape[0], 3, 19, 3, 2)
        row, i, j, di, dj = positions(shape)
        windows = b.reduce("sum", wide.reindex(shape, (row, 2 * i + di, j + dj)), [3, 4])
        column = b.pad(y, 1, 1, 1).insert(2, 19)
        return b.add(windows, column, wide.reindex(shape[:3], lambda r, i, j: (r, i, j * j % 22)))

    return rows_of(body, ((20, 4, 18), "float32"), ((20, 1), "float32"))


def ragged_inner_scan():
    """A range that depends on the grid, may be empty, and leaves a scalar."""
    x = b.argument(0, (40,))

    def tile(i, _):
        loop = ops.Scan("j", (4, i - 20), (i,), 16, 1)
        first = x.select(0, i)
        step = b.add(b.carry(loop, 0, first), b.reduce("sum", x.narrow(0, loop.start.ix, loop.length), [0]))
        return b.scan(loop, [first], [step], [])[0].insert(0)

    return graph_of([x], over("i", 40, 1, tile))


GRAPHS = {
    "attention": lambda: cases.flash_attention(2, 32, 8),
    "window": lambda: cases.flash_attention(2, 37, 20, window=21),
    "symbolic": lambda: cases.flash_attention(2, N, 8),
    "float16": lambda: cases.flash_attention(2, 37, 20, dtype="float16"),
    "bfloat16": lambda: cases.flash_attention(2, 37, 20, dtype="bfloat16"),
    "rows": lambda: cases.row_attention(21, 4),
    "pairwise": lambda: cases.kernel_sum(20, 35, 3),
    "loss": lambda: cases.chunked_loss(19, 4, 40),
    "recurrence": lambda: cases.recurrence(6, 4),
    **{f.__name__: f for f in (every_function, reductions, reindexed_blocks, products, ragged_inner_scan)},
    "padded": padded_windows,
}


def values(name):
    graph, tolerance = GRAPHS[name](), {"float16": 5e-3, "bfloat16": 3e-2}.get(name, 1e-4)
    assert "@triton.jit" in cases.agrees(graph, dict.fromkeys(N.symbols, 23), "triton", tolerance, grads=[False])


def random_bodies():
    for seed in range(20):
        assert "@triton.jit" in cases.agrees(cases.random_nest(seed), backend="triton", grads=[False])


def gradients():
    module = lower(cases.flash_attention(2, 21, 4), backend="triton").module
    q = torch.randn(2, 21, 4, requires_grad=True)
    args = q, q.sin(), torch.randn(2, 21, 4)
    pair = module(*args), F.scaled_dot_product_attention(*args, is_causal=True)
    assert "Recompute" in type(pair[0].grad_fn).__name__
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), q, retain_graph=True) for y in pair))


def launched(graph, arch, device="cpu"):
    """What the generated code passes to its kernel."""
    target = target_of(arch)
    code = load(lower(graph, backend="triton", target=target).source)

    def zeros(wire):
        shape = [n if isinstance(n, int) else 23 for n in wire.shape]
        return torch.zeros(shape, dtype=getattr(torch, wire.dtype), device=device)

    kernel = code.kernel
    with mock.patch.object(code, "kernel") as spy, mock.patch.object(code, "run_kernel", lambda f, _, *xs: f(*xs)):
        code.forward({name: zeros(wire) for name, wire in graph.weights.items()}, *map(zeros, graph.inputs))
    call = spy.__getitem__.return_value.call_args
    return kernel, call.args, dict(call.kwargs)


def compiled(graph, arch, device="cpu"):
    return compiled_launch(*launched(graph, arch, device), arch)


def compiled_launch(kernel, args, options, arch):
    """The kernel for a GPU, specialised on its arguments as a launch would."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    named = dict(zip(kernel.arg_names, args, strict=False))
    constants = {key: options.pop(key) for key in ("WIDE", "PRECISION")}
    constants |= {key: 1 for key, x in named.items() if isinstance(x, int) and x == 1}
    signature = {key: "constexpr" if key in constants else mangle_type(named[key]) for key in kernel.arg_names}
    aligned = [k for k, x in enumerate(args) if not isinstance(x, int) or x % 16 == 0]
    source = triton.compiler.ASTSource(kernel, signature, constants, {(k,): [["tt.divisibility", 16]] for k in aligned})
    result = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    assert result.metadata.shared <= SHARED_BYTES[arch]
    return result


def attention_compiles(arch, dtype, width):
    rows, columns = (32, 32) if dtype == "float32" else (128, 64)
    ptx = compiled(cases.flash_attention(2, 1000, width, rows, columns, dtype), arch).asm["ptx"]
    assert ("mma" in ptx) == (dtype != "float32") and "tf32" not in ptx


def does_not_spill(arch, dtype, width):
    """With the tile sizes that the optimiser picks. The stack is where registers spill to."""
    import triton

    def attend(q, k, v):
        future = torch.ones(4096, 4096, dtype=torch.bool, device="meta").triu(1)
        return (q @ k.mT / 8).masked_fill(future, -torch.inf).softmax(-1) @ v

    args = tuple(torch.empty(4, 16, 4096, width, dtype=dtype, device="meta") for _ in "qkv")
    form = rewrite.optimize(attend, args, target=target_of(arch), backend="triton")
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled(form.graph, arch, "meta").asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    assert "STACK:0 " in report, report


def optimised(name, kernels, **sizes):
    """A workload through `optimize`, with its kernels in the forward pass and their stand-ins in the backward."""
    torch.manual_seed(0)
    workload = WORKLOADS[name](**sizes) if name in WORKLOADS else normed_block()
    model, args = workload.model, [x.requires_grad_(x.is_floating_point()) for x in workload.args]
    form = rewrite.optimize(model, tuple(args), target="h100", backend="triton")
    assert form.source.count("@triton.jit") >= kernels and not any("torch loop" in note for note in form.notes)
    leaves = [x for x in (*args, *model.parameters()) if x.requires_grad]
    results = [(y, *torch.autograd.grad(y.square().sum(), leaves)) for y in (form.module(*args), model(*args))]
    for got, want in zip(*results, strict=True):
        assert (got - want).norm() <= 1e-4 * want.norm()


def capped_attention(q, k, v):
    future = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).triu(1)
    return (4 * (q @ k.mT / 16).tanh()).masked_fill(future, -torch.inf).softmax(-1) @ v


def derived_backward():
    """Both passes are kernels, and they give torch's gradients."""
    args = tuple(torch.randn(2, 200, 16, requires_grad=True) for _ in "qkv")
    form = rewrite.optimize(capped_attention, args, target="h100", backend="triton", backward=True)
    y = form.module(*args)
    assert "Differentiated" in type(y.grad_fn).__name__ and not any("torch loop" in note for note in form.notes)
    assert len({w.sibling(0) for w in form.graph.wires if w.op.label.startswith("tile") and not w.in_loop}) == 3
    got, want = (torch.autograd.grad(z.square().sum(), args) for z in (y, capped_attention(*args)))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def backward_compiles(arch):
    args = tuple(torch.empty(16, 2048, 64, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in "qkv")
    form = rewrite.optimize(capped_attention, args, target=target_of(arch), backend="triton", backward=True)
    code = load(form.source)
    kernels = {name: x for name, x in vars(code).items() if name.startswith("kernel")}
    spies = {name: mock.MagicMock() for name in kernels}
    with mock.patch.multiple(code, run_kernel=lambda f, _, *xs: f(*xs), **spies):
        code.forward({}, *args).sum().backward()
    calls = {name: call for name, spy in spies.items() if (call := spy.__getitem__.return_value.call_args)}
    codes = [compiled_launch(kernels[name], x.args, dict(x.kwargs), arch).asm["ptx"] for name, x in calls.items()]
    assert sum("mma" in ptx for ptx in codes) == 3


def normed_block():
    def layer(w, x):
        gate, up = F.linear(rms_norm(x + 1, w.gain), w.both).chunk(2, -1)
        return F.layer_norm(F.silu(gate) * up, (50,)).tanh() @ w.both[:50]

    return block(layer, torch.randn(3, 37, 24), gain=torch.randn(24), both=torch.randn(100, 24) / 5)


def small_values():
    """These are near zero in each case, where their plain formulas cancel."""
    for name, x in (("tanh", 1e-6), ("elu", -1e-6), ("softplus", -20.0)):
        module = lower(rows_of(functools.partial(b.pointwise, name), ((16, 1), "float32")), backend="triton").module
        given = torch.full((16, 1), x)
        torch.testing.assert_close(module(given), getattr(F, name)(given), rtol=1e-5, atol=0)


def nans_pass():
    x = torch.tensor([[1.0, torch.nan, -2.0], [torch.inf, 0.0, -1.0], [-torch.inf, -3.0, 2.0]])
    for ours, theirs in [
        (lambda x: b.pointwise("relu", x), torch.relu),
        (lambda x: b.pointwise("softplus", x), F.softplus),
        (lambda x: b.pointwise("clamp_max", b.pointwise("maximum", x, -1), 1), lambda x: x.clamp(-1, 1)),
        (lambda x: b.reduce("max", x, [1]), lambda x: x.amax(1)),
        (lambda x: b.reduce("min", x, [1]), lambda x: x.amin(1)),
        (lambda x: b.top_positions(x, 1, 1), lambda x: x.argmax(1, keepdim=True)),
    ]:
        module = lower(rows_of(ours, ((3, 3), "float32")), backend="triton").module
        torch.testing.assert_close(module(x), theirs(x), equal_nan=True)


def large_remainders():
    x = torch.tensor([[2**31 - 2], [-5], [-(2**31)]], dtype=torch.int32)
    for name, theirs in (("mod", torch.remainder), ("floordiv", torch.floor_divide)):
        graph = rows_of(lambda x, name=name: b.pointwise(name, x, 2**31 - 1), ((3, 1), "int32"))
        assert torch.equal(lower(graph, backend="triton").module(x), theirs(x, 2**31 - 1))


def skipped_tiles():
    def packed(q, k, v, document):
        return (q @ k.mT).masked_fill(document[:, None] != document, -torch.inf).softmax(-1) @ v

    args = (*torch.randn(3, 300, 8), torch.arange(300) // 70)
    form = rewrite.optimize(packed, args, target="h100", backend="triton")
    torch.testing.assert_close(form.module(*args), packed(*args))


def aligned_window():
    args = tuple(torch.empty(4, 8, 1024, 64, device="meta", dtype=torch.float16) for _ in "qkv")

    def attend(q, k, v):
        seen = torch.ones(1024, 1024, dtype=torch.bool, device=q.device).tril().triu(-200)
        return (q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ v

    source = rewrite.optimize(attend, args, target="h100", backend="triton").source
    assert "mask=" not in source[source.index("@triton.jit") :]


def wide_offsets():
    graph = cases.flash_attention(1 << 16, 1024, 64, 64, 64, "float16")
    assert launched(graph, 90, "meta")[2]["WIDE"] and not launched(GRAPHS["attention"](), 90)[2]["WIDE"]
    assert "i64" in compiled(graph, 90, "meta").asm["ttir"]


def tf32_follows_torch():
    torch.set_float32_matmul_precision("high")
    try:
        assert "tf32" in compiled(GRAPHS["attention"](), 80).asm["ptx"]
    finally:
        torch.set_float32_matmul_precision("highest")


_CONFIGURATIONS = [(80, "float16", 64), (80, "bfloat16", 128), (80, "float32", 80)]
_CONFIGURATIONS += [(90, "float16", 128), (90, "bfloat16", 80), (90, "float32", 64)]
_DEFAULTS = [(75, torch.float16, 64), (80, torch.float16, 256), (89, torch.bfloat16, 128), (90, torch.bfloat16, 128)]
CHECKS = {
    "interpreted": {name: functools.partial(values, name) for name in GRAPHS}
    | {"gradients": gradients, "random": random_bodies, "small": small_values}
    | {"nans": nans_pass, "remainders": large_remainders, "skips": skipped_tiles, "backward": derived_backward}
    | {
        "chains": lambda: optimised("norms and gates", 2),
        "sinks": lambda: optimised("sink_attention", 1, n=150),
        "window": lambda: optimised("softcap_window_attention", 1, n=300),
        "shared": lambda: optimised("lm_head_loss", 1, n=300, vocabulary=1024),
    },
    "compiled": {
        **{"sm_{}-{}-{}".format(*row): functools.partial(attention_compiles, *row) for row in _CONFIGURATIONS},
        **{name: lambda name=name: compiled(GRAPHS[name](), 90) for name in ["symbolic", *list(GRAPHS)[6:]]},
        **{f"spills-{row}": functools.partial(does_not_spill, *row) for row in _DEFAULTS},
        **{f"backward-{arch}": functools.partial(backward_compiles, arch) for arch in (80, 90)},
        "window": aligned_window,
        "wide_offsets": wide_offsets,
        "tf32": tf32_follows_torch,
    },
}


def outcome(check):
    try:
        check()
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "interpreted"))
    print(json.dumps({name: outcome(check) for name, check in CHECKS[sys.argv[1]].items()}))
