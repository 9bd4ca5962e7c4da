"""Defined operators as calls to torch's fused kernels. A function here returns None where its call does not fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hypergraph import ops
from hypergraph.build import HOLDS
from hypergraph.definitions import CONVOLUTIONS, RUNNING, define, unfold
from hypergraph.dtypes import is_float
from hypergraph.index import positions
from hypergraph.passes.axes import keep
from hypergraph.wire import Array, Wire
from rewrite.lowering import channels
from rewrite.lowering.code import Line, float_text, listed
from rewrite.lowering.elementwise import arithmetic
from rewrite.lowering.scopes import apart, layout, used
from rewrite.lowering.views import view
from rewrite.lowering.writer import Writer


def defined(w: Writer, wire: Wire, op: ops.Defined) -> Array:
    call = _CALLS.get(op.name)
    result = call(w, wire, [w.read(x) for x in wire.operands], **dict(op.params)) if call else None
    return result or w.expand(unfold(wire))


def _batch_axes(wire: Wire, xs: Sequence[Array]) -> list[int]:
    return [k for k in layout(xs) if k < wire.batch_rank]


def _along(w: Writer, wire: Wire, xs: Sequence[Array]) -> Array:
    (x,), name = xs, wire.op.label
    axes = layout([x], [wire.batch_rank])
    options = "" if is_float(x.dtype) else f", dtype={w.dtype(wire.dtype)}"
    text = f"{view(w, x, apart(axes), full=True)}.{name}({axes.index(wire.batch_rank)}{options})"
    if name == "cummax":
        text += ".values"
    return w.assign(text, wire.shape, apart(k for k in axes if k < len(wire.shape)), wire.dtype)


def _norm(w: Writer, wire: Wire, xs: Sequence[Array], eps: Any) -> Array | None:
    x, *affine = xs
    if any(y.dtype != x.dtype for y in affine) or x.rank == wire.batch_rank:
        return None
    if _batch_axes(wire, affine):
        result = w.expand(define(wire.op.label, wire.operands[:1], wire.batch_rank, eps=eps))
        for sign, y in zip("*+", affine, strict=False):
            result = arithmetic(w, result, sign, y)
        return result
    targets = [k for k in layout([x], range(wire.batch_rank, x.rank)) if k >= wire.batch_rank]
    dims = apart(_batch_axes(wire, [x]) + targets)
    operands = [view(w, x, dims, full=True), w.sizes(x.shape[k] for k in targets)]
    operands += [view(w, y, apart(targets), full=True) for y in affine]
    return w.assign(f"F.{wire.op.label}({listed(operands)}, eps={float_text(float(eps))})", x.shape, dims, x.dtype)


def _is_causal(mask: Array) -> bool:
    *_, query, key = positions(mask.shape)
    return mask.wire is HOLDS and mask.index == (query - key,)


def _attention(w: Writer, wire: Wire, xs: Sequence[Array], scale: Any, causal: bool) -> Array | None:
    """The fused kernels take only four dimensions: batch, heads, rows and width."""
    q, k, v, *mask = xs
    if (mask and causal) or any(m.dtype not in ("bool", q.dtype) for m in mask):
        return None
    row, width = wire.batch_rank, wire.batch_rank + 1
    if mask and _is_causal(mask[0]):
        mask, causal = [], True
    leading = sorted(_batch_axes(wire, xs))
    shared = [n for n in leading if k.uses(n) or v.uses(n)]
    repeats = [n for n in leading if n not in shared]
    split = int(len(shared) > 1 or any(m.uses(n) for m in mask for n in shared))
    batch, heads, rows = shared[:split], shared[split:], [row]
    if not causal and not any(m.uses(n) for m in mask for n in (*repeats, row)):
        # Queries that share their keys and their mask are just more rows, so the keys are read once.
        rows, repeats = [n for n in layout([q], [*repeats, row]) if n in (*repeats, row)], []
    dims = [batch, heads + repeats, rows, [width]]
    operands = [view(w, q, dims, full=True), *(view(w, x, [batch, heads, [row], [width]], full=True) for x in (k, v))]
    operands += [view(w, m, dims) for m in mask]
    operands += [f"{flag}=True" for flag, is_set in (("is_causal", causal), ("enable_gqa", repeats)) if is_set]
    # `attend` behaves as attention that is written out does. A model's own fused call stays as it is.
    careful = any(is_float(m.dtype) for m in mask) and w.graph.origin(wire).label != "scaled_dot_product_attention"
    function = "attend" if careful else "F.scaled_dot_product_attention"
    text = f"{function}({listed(operands)}, scale={float_text(float(scale))})"
    order = used(q)
    if any(n in order and row in order and order.index(row) < order.index(n) for n in dims[1]):
        # The result is laid out as the queries are.
        text, dims = f"{text}.transpose(1, 2)", [dims[0], dims[2], dims[1], dims[3]]
    return w.assign(Line((), text, host=careful), wire.shape, dims, wire.dtype)


def _convolution(w: Writer, wire: Wire, xs: Sequence[Array], **params: Any) -> Array | None:
    x, kernel = xs
    channel, *space = range(wire.batch_rank, x.rank)
    if _batch_axes(wire, [kernel]) or not 1 <= len(space) <= 3:
        return None
    batch = _batch_axes(wire, [x])
    dims = [batch, *apart([channel, *space])]
    name, kernel = "conv", keep(kernel, range(wire.batch_rank, kernel.rank))
    if wire.op.label == "transposed_convolution":
        # torch has the input channels first there.
        ins, outs = kernel.shape[1], kernel.shape[0] // params["groups"]
        shape = (ins * params["groups"], outs, *kernel.shape[2:])
        name, kernel = "conv_transpose", kernel.reindex(shape, lambda i, o, *t: (i // ins * outs + o, i % ins, *t))
    image = channels.image_text(w, x, dims) if len(space) == 2 else view(w, x, dims, full=True)
    operands = [image, view(w, kernel, apart(range(kernel.rank)), full=True)]
    is_moved = w.channels_last and not w.depth and len(space) == 2
    operands[0] = channels.moved_last(operands[0]) if is_moved else operands[0]
    text = f"F.{name}{len(space)}d({listed(operands)}, {listed(f'{key}={value}' for key, value in params.items())})"
    if is_moved or (len(space) > 1 and used(x)[-1:] == [channel]):
        # Channels stay last in memory.
        text, dims = f"{text}.movedim(1, -1)", [batch, *apart([*space, channel])]
    return w.assign(text, wire.shape, dims, wire.dtype)


def _dispatch(w: Writer, wire: Wire, xs: Sequence[Array]) -> Array | None:
    x, choice, matrices = xs
    if _batch_axes(wire, [matrices]):
        return None
    rows = _batch_axes(wire, [choice, x])
    operands = [view(w, x, [rows, [wire.batch_rank]], full=True), view(w, choice, [rows], full=True)]
    operands.append(view(w, matrices, apart(range(wire.batch_rank, matrices.rank)), full=True))
    return w.assign(
        Line((), f"dispatch({listed(operands)})", host=True), wire.shape, [rows, [wire.batch_rank]], wire.dtype
    )


def _fourier(w: Writer, wire: Wire, xs: Sequence[Array]) -> Array:
    axes = [*_batch_axes(wire, xs), wire.batch_rank]
    text = f"torch.view_as_real(torch.fft.fft({view(w, xs[0], apart(axes), full=True)}).resolve_conj())"
    return w.assign(text, wire.shape, apart([*axes, wire.batch_rank + 1]), wire.dtype)


def _triangular_solve(w: Writer, wire: Wire, xs: Sequence[Array], unit: bool) -> Array:
    dims = apart([*_batch_axes(wire, xs), wire.batch_rank, wire.batch_rank + 1])
    operands = listed(view(w, x, dims, full=True) for x in xs)
    text = f"torch.linalg.solve_triangular({operands}, upper=False, unitriangular={bool(unit)})"
    return w.assign(text, wire.shape, dims, wire.dtype)


_CALLS: dict[str, Callable[..., Array | None]] = {
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", *RUNNING), _along),
    **dict.fromkeys(("layer_norm", "rms_norm"), _norm),
    "attention": _attention,
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "dispatch": _dispatch,
    "fourier": _fourier,
    "triangular_solve": _triangular_solve,
}
