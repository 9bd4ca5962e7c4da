"""Helpers for generated code. Those that a program calls are copied into its source, so they may use only torch."""

from __future__ import annotations

import base64
import bisect
import functools
import os
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint

Refusal = ValueError
WEIGHTS: dict[str, tuple[tuple[int, ...] | None, torch.dtype]] = {}
forward: Callable[..., Any] = NotImplemented


def expect(name: str, x: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    if not isinstance(x, torch.Tensor) or x.shape != shape or x.dtype != dtype:
        found = f"{x.dtype} {list(x.shape)}" if isinstance(x, torch.Tensor) else type(x).__name__
        raise Refusal(f"{name} should be {dtype} {list(shape)}, not {found}. Optimise again for these arguments.")
    return x


def expect_weights(weights: dict[str, Any], converted: dict[torch.dtype, torch.dtype]) -> None:
    for name, (shape, made_for) in WEIGHTS.items():
        if shape is not None:
            expect(name, weights.get(name), shape, converted.get(made_for, made_for))


def size_of(name: str, x: Any, dim: int, scale: int = 1, offset: int = 0, low: int = 0, high: int | None = None) -> Any:
    """The size `n` for which `x.shape[dim]` is `scale * n + offset`."""
    if not isinstance(x, torch.Tensor) or x.dim() <= dim:
        raise Refusal(f"the size {name} is read from dimension {dim} of a tensor, but there is no such dimension")
    size = (x.shape[dim] - offset) // scale
    if size < low or (high is not None and size > high):
        covered = f"from {low}" + ("" if high is None else f" to {high}")
        raise Refusal(f"the size {name} is {size}, but this form covers sizes {covered}. Optimise for a wider range.")
    return size


def dtype_of(x: Any, *safe: torch.dtype) -> Any:
    """The datatype that the arguments have been converted to, if the code can follow."""
    if isinstance(x, torch.Tensor) and x.dtype not in safe:
        raise Refusal(f"this form was made for {safe[0]}, not {x.dtype}. Convert the model first, then optimise it.")
    return getattr(x, "dtype", safe[0])


def table(data: str, stored: torch.dtype, shape: tuple[int, ...]) -> Callable[[torch.dtype, torch.device], Any]:
    """A fixed array, from its compressed bytes. It is kept on each device that it is asked for on."""
    with torch.inference_mode(False):
        values = torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(data))), dtype=stored).reshape(shape)

    @functools.cache
    def kept(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):
            return values.to(device, dtype)

    return lambda dtype, device: values.to(device, dtype) if torch.compiler.is_compiling() else kept(dtype, device)


def dispatch(x: torch.Tensor, choice: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """`matrices[choice[n]] @ x[n]` for each row `n`, with one matrix product for each matrix that is chosen."""
    order = choice.argsort(stable=True)
    counts = choice.new_zeros(len(matrices)).index_add_(0, choice, torch.ones_like(choice)).tolist()
    groups = zip(order.split_with_sizes(counts), matrices.unbind(), strict=True)
    parts = [F.linear(x.index_select(0, rows), matrix) for rows, matrix in groups]
    return torch.cat(parts).index_select(0, order.argsort())


@functools.lru_cache(16)
def negative(offset: int, slopes: tuple[int, ...], shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Where `offset + slopes · position` is negative. Most tiles along an edge of a mask ask for the same."""
    total = torch.full((), offset, device=device)
    for slope, n in zip(slopes, shape, strict=True):
        total = total[..., None] + slope * torch.arange(n if slope else 1, device=device)
    return total < 0


def hide(x: torch.Tensor, fill: float, *edges: tuple[int, tuple[int, ...]]) -> torch.Tensor:
    """Fill `x` wherever some `offset + slopes · position` is negative. Only the columns where it may be are touched."""
    for offset, slopes in edges:
        *rows, width = x.shape
        least, step = offset + sum(min(0, s * (n - 1)) for s, n in zip(slopes, rows, strict=False)), slopes[-1]
        first, stop = (0, min(width, -(least // step))) if step > 0 else (max(0, least // -step + 1), width)
        if first < stop:
            mask = negative(offset + step * first, slopes, (*rows, stop - first), x.device)
            x[..., first:stop].masked_fill_(mask, fill)
    return x


def cover(positions: list[int], most: int) -> list[tuple[int, int]]:
    """The starts and lengths of the fewest steps, of at most some length, that take in some ascending positions."""
    steps, k = [], 0
    while k < len(positions):
        start = positions[k]
        k = bisect.bisect_left(positions, start + most, k)
        steps.append((start, positions[k - 1] + 1 - start))
    return steps


def needed_steps(needed: torch.Tensor, low: int, high: int, most: int) -> list[tuple[int, int]]:
    """The steps of a loop from `low` to `high` that leaves out the positions which are not needed."""
    if torch.compiler.is_compiling() or needed.is_meta or (needed.is_cuda and torch.cuda.is_current_stream_capturing()):
        return [(start, min(most, high - start)) for start in range(low, high, most)]
    steps = cover(needed[low : max(low, high)].nonzero().view(-1).tolist(), most)
    return [(low + start, length) for start, length in steps]


def is_autocast(device: torch.device | None) -> bool:
    return device is not None and device.type != "meta" and torch.is_autocast_enabled(device.type)


def may_overwrite(device: torch.device | None) -> bool:
    """Whether a dead intermediate can take the next result: nothing records it, and its datatype is as planned."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling() or is_autocast(device))


def needs_grad(*args: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, **options: Any) -> torch.Tensor:
    """Attention with an added mask, which may be hugely negative along a whole row, as under left padding.

    There the fused call rounds away the normaliser that its backward pass needs, and in float16 it keeps
    scores that the mask should swamp. So if there may be such a row, those two cases are written out.
    """
    if needs_grad(q, k, v, mask) or q.dtype == torch.float16:
        blind = torch.compiler.is_compiling() or q.is_meta or (q.is_cuda and torch.cuda.is_current_stream_capturing())
        if blind or (mask.amax(-1) < -1000).any():
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            return torch.softmax(q @ k.mT * options["scale"] + mask, -1).to(v.dtype) @ v
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


def recomputed(tile: Callable[..., Any], *args: Any) -> Any:
    """`tile(*args)`, which runs again in the backward pass so that nothing inside it is stored."""
    if not needs_grad(*args) or torch.compiler.is_exporting():
        return tile(*args)
    return torch.utils.checkpoint.checkpoint(tile, *args, use_reentrant=False, preserve_rng_state=False)


def needs_no_record(*args: Any) -> bool:
    """Whether a loop over these may work in place."""
    if is_autocast(next((x.device for x in args if isinstance(x, torch.Tensor)), None)):
        raise Refusal("this tiled loop was not made for autocast. Optimise the model inside `with torch.autocast`.")
    return not (needs_grad(*args) or torch.compiler.is_exporting())


class Parts:
    """What the steps of a loop give, end to end along `dim`. Autograd would copy a preallocated whole at each step."""

    def __init__(self, shape: tuple[int, ...], dim: int, in_place: bool, **options: Any) -> None:
        self.dim, self.filled, self.in_place = dim, 0, in_place
        self.parts = [torch.empty(shape, **options)] if in_place or not shape[dim] else []

    def append(self, part: torch.Tensor) -> None:
        if self.in_place:
            self.parts[0].narrow(self.dim, self.filled, part.shape[self.dim]).copy_(part)
            self.filled += part.shape[self.dim]
        else:
            self.parts.append(part)

    def joined(self) -> torch.Tensor:
        return self.parts[0] if self.in_place else torch.cat(self.parts, self.dim)


class Recompute(torch.autograd.Function):
    """A kernel in the forward pass, and its torch loop in the backward pass."""

    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Any], with_grad: Callable[..., Any], *args: Any) -> Any:
        ctx.with_grad, ctx.others = with_grad, [None if isinstance(x, torch.Tensor) else x for x in args]
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in args))
        return kernel(*args)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        wanted, again = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh views, because one argument may have been computed from another.
            args = [
                other if x is None else x.view_as(x) for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)
            ]
            results = ctx.with_grad(*args)
        results = results if isinstance(results, tuple) else (results,)
        pairs = [(y, grad) for y, grad in zip(results, grads, strict=True) if y.requires_grad]
        if not pairs:
            return (None,) * (2 + len(args))
        inputs = [x for x, want in zip(args, wanted, strict=True) if want]
        outputs, directions = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(outputs, inputs, directions, allow_unused=True, create_graph=again))
        return (None, None, *(next(found) if want else None for want in wanted))


def launch(
    kernel: Any, programs: int, arrays: tuple[torch.Tensor, ...], sizes: tuple[int, ...], **options: int
) -> None:
    """Offsets have 64 bits only where 32 are too few. Float32 is multiplied as TF32 only if torch would."""
    reach = max(sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)) for x in arrays)
    if reach >= 1 << 30 and max(n for x in arrays for n in x.shape) >= 1 << 30:
        raise Refusal('an axis is too long for the positions in a Triton kernel. Use backend="torch".')
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    strides = [step for x in arrays for step in x.stride()]
    kernel[(programs,)](
        *arrays, *strides, *sizes, WIDE=reach >= 1 << 31, PRECISION=precision, enable_fp_fusion=True, **options
    )


def run_kernel(kernel: Callable[..., Any], with_grad: Callable[..., Any], *args: Any) -> Any:
    if torch.compiler.is_exporting():
        return with_grad(*args)
    devices = {x.device for x in args if isinstance(x, torch.Tensor)}
    # A kernel that works on positions alone reads no tensor.
    devices = devices or {x for x in args if isinstance(x, torch.device)}
    device = next((d for d in devices if d.type == "cuda"), None)
    on_gpu = device is not None or any(torch.empty(0, device=d).is_cuda for d in devices)  # as `prove` says
    if (not on_gpu or len(devices) > 1) and os.environ.get("TRITON_INTERPRET") != "1":
        raise Refusal(
            f"a Triton kernel needs its tensors on one GPU, not on {', '.join(sorted(map(str, devices)))}. "
            'Move them there, use backend="torch", or set TRITON_INTERPRET=1 before Triton is imported.'
        )
    with torch.cuda.device(device or -1):
        if needs_grad(*args):
            return Recompute.apply(kernel, with_grad, *args)  # type: ignore[no-untyped-call]
        return kernel(*args)


def blank_weight(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """What a weight holds until it is loaded: NaN, or the largest integer."""
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    return torch.full(shape, torch.iinfo(dtype).max if is_integer else torch.nan, dtype=dtype)


class Model(torch.nn.Module):
    """`forward` with weights of its own, under the original's `state_dict` names. Pass them here, or load them."""

    def __init__(self, state_dict: dict[str, torch.Tensor] | None = None) -> None:
        super().__init__()
        for name, (shape, dtype) in WEIGHTS.items():
            if state_dict is None and shape is None:
                raise Refusal(f"the shape of {name} is not fixed, so Model needs a state_dict")
            value = blank_weight(shape or (), dtype) if state_dict is None else state_dict[name].detach()
            *path, last = name.split(".")
            owner: Any = self
            for part in path:
                owner = owner._modules.setdefault(part, torch.nn.Module())
            owner._parameters[last] = torch.nn.Parameter(value, value.is_floating_point())
        self._may_be_blank = state_dict is None

    def forward(self, *inputs: torch.Tensor) -> Any:
        weights = dict(self.named_parameters(remove_duplicate=False))
        for name, x in weights.items() if self._may_be_blank else ():
            can_tell = x.numel() and not x.is_meta and x.dtype != torch.bool
            if can_tell and ((x != x) | (x == blank_weight((), x.dtype))).all():
                raise Refusal(f"the weight {name} was never loaded. Use Model(state_dict), or call load_state_dict.")
        self._may_be_blank = False
        return forward(weights, *inputs)
