"""Wrong kernels: faults in values, breaches of memory, and what is not read."""

import inspect

import pytest
import torch

import rewrite

triton = pytest.importorskip("triton")
tl = triton.language

from rewrite.lifting.interpreting import interpreting  # noqa: E402

X = torch.randn(2, 6, generator=torch.Generator().manual_seed(0))


@triton.jit
def rows_kernel(src, dst, width, FAULT: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, 8)
    at, live = row * width + col, col < width
    x = tl.load(src + at, mask=live, other=0.0)
    if FAULT == "padding":
        x = tl.load(src + at, mask=live, other=1e-4)
    if FAULT == "no other":
        x = tl.load(src + at, mask=live)
    if FAULT == "stray load":
        x = tl.load(src + at) * live
    if FAULT == "harmless load":
        x = tl.where(live, tl.load(src + at), 0.0)
    y = x + tl.sum(x)
    if FAULT == "overlap":
        tl.store(dst + at, y, mask=at < 2 * width)
    elif FAULT == "crowded":
        tl.store(dst + tl.where(col < 3, 0, at), y, mask=live)
    elif FAULT == "unwritten":
        tl.store(dst + at, y, mask=col < width - 1)
    else:
        tl.store(dst + at, y, mask=live)
    if FAULT == "stray store":
        tl.store(dst + 2 * width + row, 0.0)
    if FAULT == "race":
        tl.store(dst + at, tl.load(dst + (1 - row) * width + col, mask=live), mask=live)
    if FAULT == "one address":
        tl.store(dst, tl.sum(x))
    if FAULT == "overflow":
        tl.store(dst + at, tl.load(src + row * 1073741824 * 2 + at - row.to(tl.int64) * 2147483648, live), live)
    if FAULT == "bits":
        tl.store(dst + at, y.to(tl.int32, bitcast=True), mask=live)
    if FAULT == "scatter":
        tl.store(dst + x.to(tl.int32), y, mask=live)
    if FAULT == "atomic":
        tl.atomic_xchg(dst + at, y, mask=live)
    if FAULT == "loaded bound":
        for _ in range(tl.load(src).to(tl.int32)):
            y += 1


def rows(fault):
    def wrapper(x):
        out = torch.empty_like(x)
        rows_kernel[(len(x),)](x, out, x.shape[1], fault)
        return out

    return wrapper


def reference(x):
    return x + x.sum(1, keepdim=True)


def line_after(text):
    lines, first = inspect.getsourcelines(rows_kernel.fn)
    return f"test_faults.py:{first + 1 + next(k for k, line in enumerate(lines) if f'{chr(34)}{text}' in line)}"


def test_a_counterexample_replays_in_the_interpreter():
    example = rewrite.prove(reference, rows("padding"), (X,)).counterexample
    assert example.replayed and "test_faults.py" in example.where.right.source
    with interpreting():
        assert (rows("padding")(*example.args) - reference(*example.args)).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("no other", "program (0, 0, 0) reads src[6], under a mask that is off and with no `other`"),
        ("stray load", "program (1, 0, 0) reads src[12], which is outside that tensor"),
        ("overlap", "program (0, 0, 0) writes dst[6], and so does another lane, of program (1, 0, 0)"),
        ("unwritten", "writes dst[5], which is entry [0, 5]"),
        ("race", "program (1, 0, 0) reads dst[0], which program (0, 0, 0) writes"),
        ("one address", "writes dst[0]"),
        ("crowded", "writes dst[0], where other lanes or programs may write other values"),
        ("overflow", "program (1, 0, 0) reads src[-4294967290], since its offset overflows int32"),
    ],
)
def test_a_breach_that_reaches_the_result_is_a_difference(fault, text):
    verdict = rewrite.prove(reference, rows(fault), (X,))
    assert verdict.status == "different" and line_after(fault) in verdict.reason and text in verdict.reason, verdict
    assert not verdict.counterexample.right_state and not verdict.unmatched


def test_an_overflow_is_found_in_tensors_too_large_to_evaluate():
    verdict = rewrite.prove(reference, rows(""), (torch.empty(360_000_000, 6, device="meta"),))
    assert verdict.status == "different" and "test_faults.py" in verdict.reason
    assert any("overflows int32" in line for line in verdict.warnings), verdict


def test_a_kernel_with_an_undefined_result_does_not_equal_itself():
    assert rewrite.prove(rows("unwritten"), rows("unwritten"), (X,)).status == "different"


@pytest.mark.parametrize(("fault", "text"), [("harmless load", "reads src[12]"), ("stray store", "writes dst[12]")])
def test_any_other_breach_stands_beside_the_verdict(fault, text):
    verdict = rewrite.prove(reference, rows(fault), (X,))
    (warning,) = verdict.warnings
    assert verdict and line_after(fault) in warning and text in warning
    assert warning in rewrite.check(verdict.proof)


def test_a_store_beyond_a_view_is_not_taken_for_harmless():
    def wrapper(x):
        out = x.new_zeros(3, 6)
        rows_kernel[(2,)](x, out[:2], 6, "stray store")
        return out

    verdict = rewrite.prove(lambda x: torch.cat([reference(x), 0 * x[:1]]), wrapper, (X,))
    assert verdict.status == "unknown" and "a view of" in verdict.reason


def test_tensors_that_share_memory():
    def in_place(x, y):
        rows_kernel[(2,)](x.flatten(), y, 6, "")
        return y

    assert rewrite.prove(reference, lambda x: in_place(y := x.clone(), y), (X,))
    verdict = rewrite.prove(lambda x, y: y.copy_(reference(y)), in_place, (same := X.clone(), same))
    assert verdict.status == "unknown" and "only in the example" in verdict.reason


@pytest.mark.parametrize("fault", ["bits", "scatter", "atomic", "loaded bound"])
def test_what_is_not_read_is_named_with_its_line(fault):
    verdict = rewrite.prove(reference, rows(fault), (X,))
    assert verdict.status == "unknown" and line_after(fault) in verdict.reason, verdict


def test_free_sizes_are_not_read():
    verdict = rewrite.prove(reference, rows(""), (X,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert verdict.status == "unknown" and "fixed sizes" in verdict.reason


@triton.jit
def stream_kernel(src, dst, FIRST: tl.constexpr, RATE: tl.constexpr):
    peak, mass = float("-inf"), 0.0
    for start in range(0, 12, 4):
        col = start + tl.arange(0, 4)
        z = tl.where(col >= FIRST, tl.load(src + col), float("-inf"))
        higher = tl.maximum(peak, tl.max(z))
        mass = mass * tl.exp(RATE * (peak - higher)) + tl.sum(tl.exp(z - higher))
        peak = higher
    tl.store(dst, peak + tl.log(mass))


@pytest.mark.parametrize(("first", "rate", "status"), [(3, 1, "equal"), (4, 1, "different"), (0, 2, "different")])
def test_the_invariant_is_used_only_where_it_holds(first, rate, status):
    """With its first tile all masked, a running maximum takes −∞ from −∞."""

    def streamed(x):
        out = x.new_empty(())
        stream_kernel[(1,)](x, out, first, rate)
        return out

    verdict = rewrite.prove(lambda x: x.flatten()[first:].logsumexp(0), streamed, (X,))
    assert verdict.status == status, verdict
    notes = rewrite.capture(streamed, (X,)).assumptions
    assert any("unrolled" in line for line in notes) == (status == "different")


@triton.jit
def bins_kernel(ids, src, dst, SHIFT: tl.constexpr):
    row = tl.program_id(0)
    at = row * 4 + tl.arange(0, 4)
    column = tl.load(ids + at)
    if SHIFT:
        column = tl.maximum(column + 1, 0) if SHIFT == "clamped" else column + 1
    tl.atomic_add(dst + row * 7 + column, tl.load(src + at))


def bins(shift):
    def summed(ids, x):
        out = x.new_zeros(3, 7)
        bins_kernel[(3,)](ids, x, out, shift)
        return out

    return summed


def test_a_loaded_index_that_runs_past_its_row_lands_in_the_next():
    """The second launch also has the names of the first, in an address that is divided."""
    args = torch.arange(12).view(3, 4) % 5, torch.randn(3, 4)
    assert rewrite.prove(lambda ids, x: x.new_zeros(3, 7).scatter_add(1, ids, x), bins(""), args)

    def dropping(ids, x):
        return x.new_zeros(3, 8).scatter_add(1, (ids + 1).clamp(min=0), x)[:, :7]

    for shift in ("plain", "plain", "clamped"):
        assert rewrite.prove(dropping, bins(shift), args).status == "different"


@triton.jit
def best_kernel(src, dst, HOW: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, 8)
    x = tl.load(src + row * 6 + col, mask=col < 6, other=0.0 if HOW == "padded with zero" else float("-inf"))
    best = tl.argmax(x, 0)
    if HOW == "written out":
        best = tl.min(tl.where(x == tl.max(x), col, 8))
    if HOW == "last of ties":
        best = tl.max(tl.where(x == tl.max(x), col, -1))
    if HOW == "filler too small":
        best = tl.min(tl.where(x == tl.max(x), col, 4))
    tl.store(dst + row, best)


@pytest.mark.parametrize("how", ["call", "written out", "padded with zero", "last of ties", "filler too small"])
def test_an_argmax_is_the_first_of_the_largest_entries(how):
    def best(x):
        out = torch.empty(2, dtype=torch.int64)
        best_kernel[(2,)](x, out, how)
        return out

    verdict = rewrite.prove(lambda x: x.argmax(1), best, (X,))
    assert verdict.status == ("equal" if how in ("call", "written out") else "different"), verdict


@triton.jit
def skipping_kernel(src, keep, dst, LEAST: tl.constexpr):
    total = 0.0
    for start in range(0, 12, 4):
        kept = tl.load(keep + start + tl.arange(0, 4))
        if tl.max(kept) >= LEAST:
            total += tl.sum(tl.where(kept > 0, tl.load(src + start + tl.arange(0, 4)), 0.0))
    tl.store(dst, total)


@pytest.mark.parametrize(("least", "status"), [(1, "equal"), (2, "different")])
def test_a_tile_may_be_skipped_only_if_its_data_hide_every_entry(least, status):
    def summed(x, keep):
        out = x.new_empty(())
        skipping_kernel[(1,)](x, keep, out, least)
        return out

    args = X.flatten(), torch.arange(12) % 3
    assert rewrite.prove(lambda x, keep: torch.where(keep > 0, x, 0).sum(), summed, args).status == status
