"""Reductions by comparison, concatenation, gather, scatter and top-k, along whichever dimension holds the axis."""

from __future__ import annotations

from hypergraph import build, ops
from hypergraph.index import Ix, positions
from hypergraph.passes.axes import plain_axis
from hypergraph.wire import Array, Wire
from rewrite.lowering.code import listed, tupled
from rewrite.lowering.kernels.reading import is_permutation
from rewrite.lowering.scopes import Dims, apart, layout, used, volume
from rewrite.lowering.views import view
from rewrite.lowering.writer import Writer, is_zero_padding


def reduce(w: Writer, wire: Wire, op: ops.Reduce) -> Array:
    x = w.read(wire.operands[0])
    targets = range(wire.batch_rank, x.rank)
    kept = [k for k in used(x) if k < wire.batch_rank]
    if op.name == "prod":
        text = f"{view(w, x, [*apart(kept), targets], full=True)}.prod(-1, dtype={w.dtype(x.dtype)})"
    else:
        axes = layout([x], targets)
        dims = [axes.index(k) for k in axes if k in targets]
        if not dims:
            return x
        method = {"max": "any", "min": "all"}[op.name] if x.dtype == "bool" else f"a{op.name}"
        text = f"{view(w, x, apart(axes))}.{method}({tupled(dims) if dims[1:] else dims[0]})"
    return w.assign(text, wire.shape, apart(kept), wire.dtype)


def _padded(w: Writer, wire: Wire) -> Array | None:
    """Zeros around several axes, in one copy."""
    x, widths = wire.array, dict[int, tuple[Ix, Ix]]()
    while is_zero_padding(x.wire) and (not widths or w.is_waiting(x.wire)) and is_permutation(x):
        before, core, after = x.wire.operands
        if (k := plain_axis(x, -1)) is None or k in widths:
            break
        widths[k] = before.shape[-1], after.shape[-1]
        x = x.narrow(k, 0, core.shape[-1]).over(core)
    if len(widths) < 2:
        return None
    x = w.read(x)
    axes = layout([x], widths)
    axes = w.wanted.get(wire, axes) if w.channels_last else axes
    ends = [n for k in reversed(axes[min(map(axes.index, widths)) :]) for n in widths.get(k, (0, 0))]
    return w.assign(
        f"F.pad({view(w, x, apart(axes), full=True)}, {w.sizes(ends)})", wire.shape, apart(axes), wire.dtype
    )


def concat(w: Writer, wire: Wire) -> Array:
    if (padded := _padded(w, wire)) is not None:
        return padded
    xs, target = [w.read(x) for x in wire.operands], wire.batch_rank
    axes = layout(xs)
    if not any(x.uses(target) for x in xs):
        # New entries along an axis, as in a stack: whole blocks are the quickest to copy.
        axes.insert(0, target)
    axes = w.wanted.get(wire, axes) if w.channels_last else axes
    dims = apart(axes)
    text = f"torch.cat([{listed(view(w, x, dims, full=True) for x in xs)}], {axes.index(target)})"
    return w.assign(text, wire.shape, dims, wire.dtype)


def _positions(w: Writer, x: Array, dims: Dims, full: bool = False) -> str:
    text = view(w, x, dims, full)
    return text if x.dtype == "int64" else f"{text}.long()"


def gather(w: Writer, wire: Wire) -> Array:
    source, *indices = (w.read(x) for x in wire.operands)
    targets = list(range(wire.batch_rank, source.rank))
    chosen = layout(indices)
    shared = [k for k in chosen if source.uses(k)]
    whole = [k for k in used(source) if k < wire.batch_rank and k not in chosen]
    dims: Dims
    if len(targets) == 1 and not shared:
        axes = layout([source], targets)
        at = axes.index(targets[0])
        table = view(w, source, apart(axes), full=True)
        if at == 0 and len(axes) == 2:
            text, dims = f"F.embedding({_positions(w, indices[0], apart(chosen))}, {table})", apart(chosen + whole)
        else:
            text = f"{table}.index_select({at}, {_positions(w, indices[0], [chosen])})"
            dims = [*apart(axes[:at]), chosen, *apart(axes[at + 1 :])]
    elif len(targets) == 1 and not whole:
        lead = [k for k in used(source) if k in shared]
        dims = [*apart(lead), [k for k in chosen if k not in shared]]
        text = f"{view(w, source, apart(lead + targets), full=True)}.gather(-1, {_positions(w, indices[0], dims)})"
    else:
        steps = [build.position(wire.shape, positions(wire.shape)[k]) for k in shared]
        parts = [_positions(w, x, apart(chosen)) for x in (*steps, *indices)]
        text = f"{view(w, source, apart(shared + targets + whole), full=True)}[{listed(parts)}]"
        # Indexing with no dimensions at all gives a view.
        text, dims = text if chosen else f"{text}.clone()", apart(chosen + whole)
    return w.assign(text, wire.shape, dims, wire.dtype)


def scatter(w: Writer, wire: Wire, op: ops.Scatter) -> Array:
    base, index, source = (w.read(x) for x in wire.operands)
    axes = layout([base, source, index], [wire.batch_rank])
    dims, at = apart(axes), axes.index(wire.batch_rank)
    start, values = (view(w, x, dims, full=True) for x in (base, source))
    if op.add and used(index) == [wire.batch_rank] and volume(source) > volume(index):
        text = f"{start}.index_add({at}, {_positions(w, index, [[wire.batch_rank]])}, {values})"
    else:
        method = "scatter_add" if op.add else "scatter"
        text = f"{start}.{method}({at}, {_positions(w, index, dims, full=True)}, {values})"
    return w.assign(text, wire.shape, dims, wire.dtype)


def top(w: Writer, wire: Wire, op: ops.TopK) -> Array:
    x = w.read(wire.operands[0])
    axes = layout([x], [wire.batch_rank])
    at, count = axes.index(wire.batch_rank), w.spell(op.k)
    text = view(w, x, apart(axes), full=True) + (".byte()" if x.dtype == "bool" else "")
    # A whole ranking is a sort, which on a CPU keeps ties in order even unasked. That decides who gets a gradient.
    stable = op.stable or op.k == wire.targets[0]
    if op.nan_last and stable:
        text += f".neg().argsort(dim={at}, stable=True).narrow({at}, 0, {count})"
    elif op.nan_last:
        text += f".neg().topk({count}, {at}, largest=False).indices"
    elif not stable:
        text += f".topk({count}, {at}).indices"
    elif op.k == 1:
        text += f".argmax({at}, keepdim=True)"
    else:
        text += f".argsort(dim={at}, descending=True, stable=True).narrow({at}, 0, {count})"
    return w.assign(text, wire.shape, apart(axes), wire.dtype)
