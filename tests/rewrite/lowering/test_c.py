import ctypes
import itertools
import math
import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import kernel_checks
import lowering_cases as cases
import pytest
import torch
import torch.nn.functional as F
from chain_models import Then, batch_norm, conv
from kernel_checks import rows_of
from torch import nn

import rewrite
from hypergraph import build as b
from hypergraph import ops
from hypergraph.index import positions
from rewrite.lowering import lower
from rewrite.lowering.kernels.c import functions, launching, runtime
from rewrite.lowering.module import load
from rewrite.optimising import chains

pytestmark = [
    pytest.mark.skipif(launching.compiler_problem() is not None, reason="there is no C compiler"),
    pytest.mark.filterwarnings("error:a C kernel cannot be built"),
]
SIZES = dict.fromkeys(kernel_checks.N.symbols, 23)
TOLERANCES = {"float16": 5e-3, "bfloat16": 3e-2}
MAIN = """
#include <stdio.h>
int main(void) {{
    long bytes[] = {{{bytes}}}, sizes[] = {{{sizes}}};
    void *arrays[{count}];
    for (int k = 0; k < {count}; k++) arrays[k] = malloc(bytes[k]);
    for (int k = 0; k < {reads}; k++) fread(arrays[k], 1, bytes[k], stdin);
    int fault = kernel(arrays, sizes, 2);
    for (int k = {reads}; k < {count}; k++) fwrite(arrays[k], 1, bytes[k], stdout);
    return fault ? 99 : 0;
}}
"""


SANITISED = "cc -O1 -march=native -fsanitize=address"
OTHER_MACHINES = {
    "NEON": ("aarch64-linux-gnu-gcc -O2 -static", "qemu-aarch64"),
    "Clang": ("clang -O2 -march=native", ""),
}


def run_apart(monkeypatch, folder, source, compiler=SANITISED, emulator=""):
    """Have a generated file run each kernel in a program of its own, by default under AddressSanitizer."""
    code = load(source)

    def run_c(kernel, reads, writes, *sizes, spare=None):
        given = [x.contiguous().flatten().view(torch.uint8).numpy().tobytes() for x, _, _ in reads]
        counts = [math.prod(shape) * dtype.itemsize for shape, dtype in writes]
        lengths, numbers = (", ".join(map(str, xs)) for xs in ([*map(len, given), *counts], [*sizes, 0]))
        main = MAIN.format(bytes=lengths, sizes=numbers, reads=len(reads), count=len(reads) + len(writes))
        text = kernel.replace('#include "vectors.h"', code.C_HEADER) + main
        flags = "-fopenmp -ffp-contract=fast -fno-math-errno -fwrapv -w -x c - -lm -o".split()
        subprocess.run([*compiler.split(), *flags, folder / "kernel"], input=text.encode(), check=True)
        env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run(
            [*emulator.split(), folder / "kernel"], input=b"".join(given), capture_output=True, env=env
        )
        if done.returncode == 99:
            raise IndexError
        assert done.returncode == 0, done.stderr.decode()
        parts = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8).split(counts)
        results = tuple(x.clone().view(dtype).view(shape) for x, (shape, dtype) in zip(parts, writes, strict=True))
        return results if len(results) > 1 else results[0]

    monkeypatch.setattr(code, "run_c", run_c)


@pytest.mark.parametrize("name", ["window", "float16", "rows", "pairwise", "every_function", "products"])
def test_values(name):
    assert "= run_c(" in cases.agrees(kernel_checks.GRAPHS[name](), SIZES, "c", TOLERANCES.get(name, 1e-4), [False])


@pytest.mark.parametrize("seed", range(3))
def test_random_bodies(seed):
    assert "= run_c(" in cases.agrees(cases.random_nest(seed), backend="c")


@pytest.mark.parametrize(
    ("name", "narrowing"),
    [
        ("symbolic", "-mno-avx512f"),
        ("bfloat16", "-mno-avx"),
        ("recurrence", ""),
        ("reductions", "-mno-avx"),
        ("reindexed_blocks", "-mno-avx512f"),
        ("ragged_inner_scan", ""),
        ("padded", ""),
    ],
)
def test_kernels_stay_in_their_arrays_at_every_vector_width(name, narrowing, monkeypatch, tmp_path):
    graph, flags = kernel_checks.GRAPHS[name](), narrowing if platform.machine() == "x86_64" else ""
    run_apart(monkeypatch, tmp_path, lower(graph, backend="c").source, f"{SANITISED} {flags}")
    assert "= run_c(" in cases.agrees(graph, SIZES, "c", TOLERANCES.get(name, 1e-4), [False])


@pytest.mark.parametrize("name", kernel_checks.GRAPHS)
@pytest.mark.parametrize("machine", OTHER_MACHINES)
def test_the_same_source_runs_on_arm_and_under_clang(machine, name, monkeypatch, tmp_path):
    compiler, emulator = OTHER_MACHINES[machine]
    if missing := [tool for tool in (compiler.split()[0], *emulator.split()) if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    graph = kernel_checks.GRAPHS[name]()
    run_apart(monkeypatch, tmp_path, lower(graph, backend="c").source, compiler, emulator)
    assert "= run_c(" in cases.agrees(graph, SIZES, "c", TOLERANCES.get(name, 1e-4), [False])


@pytest.mark.parametrize(("rows", "ins", "outs"), [(2, 512, 701), (5, 1001, 403), (11, 2048, 1000)])
def test_a_few_rows_through_a_large_matrix_are_a_kernel(rows, ins, outs, monkeypatch, tmp_path):
    layer, x = nn.Linear(ins, outs), torch.randn(rows, ins)
    form = rewrite.forms(layer, (x,), backend="c", limit=1)[0]
    rewrite.check(form.proof, layer, form.graph, (x,))
    assert "= run_c(" in form.source
    torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), layer.bias) for f in (form.module, layer)))
    run_apart(monkeypatch, tmp_path, form.source)
    with torch.no_grad():
        torch.testing.assert_close(form.module(x), layer(x))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_loads_and_stores_of_every_step_and_length(dtype):
    name, memory = functions.storage(dtype), torch.arange(1, 129).to(getattr(torch, dtype))
    text = f"""int lanes(void) {{ return LANES; }}
    void kernel({name}_t *from, {name}_t *to, int step, int n) {{
        store_{name}(to, step, n, load_{name}(from, step, n));
    }}"""
    library = runtime.build_c(f"#define DOUBLE 0\n{functions.header([text])}\n{text}")
    for step, count in itertools.product((1, 2, 3, -1), range(library.lanes() + 1)):
        found, wanted, places = torch.zeros_like(memory), torch.zeros_like(memory), 64 + step * torch.arange(count)
        wanted[places] = memory[places]
        library.kernel(*(ctypes.c_void_p(x[64:].data_ptr()) for x in (memory, found)), step, count)
        assert torch.equal(found, wanted), (step, count)


def test_an_index_out_of_range_raises_and_reads_nothing(monkeypatch, tmp_path):
    source = lower(cases.chunked_loss(19, 4, 40), backend="c").source
    weights, x = {"head": torch.randn(40, 4)}, torch.randn(19, 4)
    for label in (-1, 1 << 40):
        with pytest.raises(IndexError, match="out of range"):
            load(source).forward(weights, x, torch.tensor([0] * 18 + [label]))
    run_apart(monkeypatch, tmp_path, source)
    with pytest.raises(IndexError):
        load(source).forward(weights, x, torch.tensor([0] * 18 + [40]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_as_accurate_as_torchs_and_pass_nans(dtype):
    names = "exp expm1 log log1p tanh erf sigmoid silu elu softplus relu floor rsqrt".split()
    magnitudes = torch.logspace(-44, 38, 500, dtype=torch.float64), torch.linspace(0, 110, 500, dtype=torch.float64)
    x = torch.cat([*magnitudes, torch.tensor([1, math.inf, math.nan])]).to(getattr(torch, dtype))
    x = torch.cat([x, -x])[:, None]
    graph = rows_of(lambda x: b.concat([b.pointwise(name, x) for name in names], 1), (tuple(x.shape), dtype))
    found, info = lower(graph, backend="c").module(x), torch.finfo(x.dtype)
    for name, ours in zip(names, found.unbind(1), strict=True):
        exact = F.softplus(x.double(), threshold=50) if name == "softplus" else None
        exact = (getattr(torch, name, None) or getattr(F, name))(x.double()) if exact is None else exact
        close = {"rtol": 6 * info.eps, "atol": 200 * info.tiny, "equal_nan": True}
        torch.testing.assert_close(ours, exact[:, 0].to(x.dtype), **close, msg=lambda text, name=name: name + text)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_floats_convert_as_in_torch(dtype):
    every = torch.arange(1 << 16).to(torch.int16).view(getattr(torch, dtype))
    between = (every.float() + every.roll(1).float()) / 2  # Each is a tie.
    graph = rows_of(
        lambda x, y: b.concat([b.cast(b.mul(b.cast(x, "float32"), 1.25), dtype), b.cast(y, dtype)], 1),
        ((1 << 16, 1), dtype),
        ((1 << 16, 1), "float32"),
    )
    wanted = torch.stack([every.float() * 1.25, between], 1).to(every.dtype)
    found = lower(graph, backend="c").module(every[:, None], between[:, None])
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def test_a_kernel_declines_what_torch_has_to_see():
    x = torch.randn(2, 19, 3)
    form = rewrite.optimize(lambda x: x.tanh().exp(), (x[0],), backend="c")
    module, wanted = form.module, x.double().tanh().exp()
    assert "= run_c(" in form.source
    torch.testing.assert_close(torch.vmap(module)(x), wanted.float())
    torch.testing.assert_close(torch.func.jvp(module, (x[0],), (x[1],))[1], wanted[0].float() / x[0].cosh() ** 2 * x[1])
    torch.testing.assert_close(torch.export.export(module, (x[0],)).module()(x[1]), wanted[1].float())
    torch.testing.assert_close(module(x[0].double()), wanted[0])
    assert module(x[0].to("meta")).is_meta
    with pytest.raises(rewrite.RewriteError, match="should be"):
        module(x[0, :18])


def test_with_no_compiler_torch_runs_and_the_form_says_why(monkeypatch):
    module = lower(rows_of(lambda x: b.pointwise("tanh", x), ((17, 2), "float32")), backend="c").module
    monkeypatch.setenv("CC", "no-such-compiler")
    x = torch.randn(17, 2)
    with pytest.warns(UserWarning, match="no-such-compiler"):
        torch.testing.assert_close(module(x), x.tanh())
    form = rewrite.optimize(lambda x: (x * 2).tanh(), (x,), backend="c")
    assert form.backend == "torch" and any("no-such-compiler" in note for note in form.notes)


def test_builds_are_shared_and_a_damaged_one_is_replaced(monkeypatch, tmp_path):
    source = "int kernel(void) { return 7; }"
    monkeypatch.setenv("REWRITE_CACHE_DIR", str(tmp_path))
    with ThreadPoolExecutor(3) as pool:
        assert [library.kernel() for library in pool.map(runtime.build_c, [source] * 3)] == [7] * 3
    (kept,) = (tmp_path / "kernels").iterdir()
    kept.unlink()
    kept.write_bytes(b"damaged")
    assert runtime.build_c(source).kernel() == 7 and kept.stat().st_size > 1000


def _two_convolutions(x, first, norm, second):
    y = norm(first(x)).relu()
    return F.max_pool2d((second(y) + y).relu(), 3, 2, 1)


CHAINS = {
    "convolutions": lambda: (
        Then(_two_convolutions, conv(3, 20), batch_norm(20), conv(20, 20, groups=2)),
        (2, 3, 9, 11),
    ),
    "group norm": lambda: (Then(lambda x, n: F.avg_pool2d(F.silu(n(x)), 2), nn.GroupNorm(2, 6)), (2, 6, 4, 38)),
    "epilogue": lambda: (Then(lambda x, f: f(x).sigmoid().clamp(0.2, 0.8).amax(-1), nn.Linear(5, 200)), (300, 5)),
    "mish": lambda: (Then(lambda x: F.hardtanh(F.mish(30 * x), -0.2, 50).maximum(x.flip(0))), (40, 9)),
    "padding": lambda: (Then(lambda x: F.pad(x.tanh().exp(), (1, 2, 3, 4)).cumsum(-1)), (2, 3, 9, 11)),
    "rounding": lambda: (Then(lambda x: ((x * 7).round() / 7).ceil().abs() + 1), (40, 9)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains_have_the_models_values_strides_and_gradients(name):
    torch.manual_seed(0)
    model, shape = CHAINS[name]()
    x = torch.randn(shape)
    form = rewrite.optimize(model.eval(), (x,), backend="c")
    rewrite.check(form.proof, model, form.graph, (x,))
    assert "= run_c(" in form.source and ("channels_last" in form.source) == (name == "convolutions")
    hard = x.clone()
    hard.view(-1)[7] = math.nan
    with torch.no_grad():
        torch.testing.assert_close(form.module(hard), model(hard), equal_nan=True, check_stride=True)
    x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(run(x).square().sum(), x) for run in (form.module, model)))


def test_a_chain_overwrites_only_what_is_dead():
    def model(x, w):
        y, z = x @ w, x @ w.flip(0)
        return F.layer_norm(y.relu(), (1024,)), F.layer_norm(z.tanh(), (1024,)), z

    args = torch.randn(70, 200), torch.randn(200, 1024) / 14
    form = rewrite.optimize(model, args, backend="c")
    assert form.source.count(") if in_place else tiles") == 1
    with torch.no_grad():
        torch.testing.assert_close(form.module(*args), model(*args), rtol=1e-4, atol=1e-4)


def test_attention_skips_empty_tiles():
    def packed(q, k, v, document):
        return (q @ k.mT).masked_fill(document[:, None] != document, -math.inf).softmax(-1) @ v

    args = (*torch.randn(3, 300, 8), torch.arange(300) // 70)
    form = rewrite.optimize(packed, args, backend="c")
    assert "[0]) continue;" in form.source
    torch.testing.assert_close(form.module(*args), packed(*args))


def test_attention_has_the_librarys_gradients():
    def causal(q, k, v):
        future = torch.ones(1024, 1024, dtype=torch.bool, device=q.device).triu(1)
        return (q @ k.mT / 8).masked_fill(future, -math.inf).softmax(-1) @ v

    source = rewrite.optimize(causal, tuple(torch.empty(3, 1, 4, 1024, 64, device="meta"))).source
    assert "= run_c(" in source and "is_causal=True" in source


def test_a_float32_literal_is_not_widened_in_a_kernel_with_doubles():
    def model(x, y):
        return torch.where(x <= 0.1, y * 2 + 1, y.exp()) * (x == 0.3) + y * (x > 0.3)

    x, y = torch.tensor([0.1, 0.3, 0.5]).repeat(600, 171), torch.randn(600, 513, dtype=torch.float64)
    (form,) = rewrite.forms(model, (x, y), backend="c", limit=1)
    assert "#define DOUBLE 1" in form.source
    torch.testing.assert_close(form.module(x, y), model(x, y))


def test_rows_and_columns_that_meet_crosswise_in_a_product_stay_apart():
    x = b.argument(0, (6, 4))

    def tile(i, length):
        y = b.pointwise("sin", x.narrow(0, i, length))
        return b.einsum([(y, "ij"), (y, "kj"), (y, "kl")], "il")

    assert "run_c(" in cases.agrees(cases.graph_of([x], cases.over("i", 6, 3, tile)), backend="c")


def test_an_added_mask_is_left_off_the_tiles_where_it_is_zero():
    x = b.argument(0, (8, 24))
    loop = ops.Scan("j", (0,), (24,), 8, 1)
    first, tile = b.constant(0, "float32", (8,)), x.narrow(1, loop.start.ix, loop.length)
    row, column = positions(tile.shape)
    bias = b.where(b.holds(tile.shape, row + 10 - loop.start.ix - column), b.constant(0, "float32"), -3)
    total = b.add(b.carry(loop, 0, first), b.reduce("sum", b.pointwise("exp", b.add(bias, tile)), [1]))
    source = cases.agrees(cases.graph_of([x], *b.scan(loop, [first], [total], [])), backend="c")
    assert "if (!(" in source[source.index("int kernel(") : source.index("C_HEADER =")]


def upsampled_skip(x, first, wide, depthwise, last):
    fine = first(x).relu()
    coarse = depthwise(F.silu(wide(fine))).tanh()
    joined = torch.cat([F.interpolate(coarse, scale_factor=2), fine], 1)
    return last(joined).sigmoid().amax((2, 3))


@pytest.mark.parametrize(("batch", "narrowing"), [(1, ""), (3, "-mno-avx")])
def test_convolutions_in_kernels_read_nothing_of_their_padding(batch, narrowing, monkeypatch, tmp_path):
    monkeypatch.setattr(chains, "_TRUST_IN_PANELS", 100)
    layers = [conv(19, 24), conv(24, 72, 5, stride=2), conv(72, 72, groups=72), conv(96, 40)]
    model, x = Then(upsampled_skip, *layers), torch.randn(batch, 19, 10, 14)
    form = rewrite.optimize(model, (x,), backend="c", cache=False)
    assert "F.conv2d" not in form.source[: form.source.index("def tiles(")]
    assert all(text in form.source for text in (": zeros;", "transpose(square)"))
    assert batch == 1 or "renewed" in form.source
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), layers[0].weight) for f in (form.module, model)))
    run_apart(monkeypatch, tmp_path, form.source, f"{SANITISED} {narrowing if platform.machine() == 'x86_64' else ''}")
    with torch.no_grad():
        torch.testing.assert_close(form.module(x), model(x))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_threads_share_the_statements_of_a_loop_that_has_nothing_to_run_side_by_side(threads):
    x, y = b.argument(0, (150, 300)), b.argument(1, (1001, 300))
    loop = ops.Scan("i", (0,), (150,), 64, 2)
    first = [b.constant(0, "float32", (1001,)), b.constant(0, "float32")]
    scores = b.pointwise("tanh", b.mul(b.matmul(x.narrow(0, loop.start.ix, loop.length), y.move(0, 1)), 0.05))
    parts = [b.reduce("sum", scores, [0]), b.reduce("max", scores, [0, 1])]
    following = [b.add(b.carry(loop, k, first[k]), part) for k, part in enumerate(parts)]
    graph = cases.graph_of([x, y], *b.scan(loop, first, following, [b.reduce("max", scores, [1])]))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert "omp single" in cases.agrees(graph, backend="c", grads=[False])
    finally:
        torch.set_num_threads(before)
