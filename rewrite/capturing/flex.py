"""`flex_attention`, traced as the attention that it computes when it is not compiled.

Its score and mask functions take single entries. They are run here on whole arrays of positions, which is the same as
long as all that they do is entrywise.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hypergraph.errors import RewriteError
from rewrite.capturing import private

_KEEP_ENTRIES = frozenset(
    """to type_as float double half bfloat16 int long bool detach clone where masked_fill and or xor invert rsub rdiv
    rpow rmod floordiv rfloordiv floor_divide mod truediv rtruediv radd rmul rand ror rxor lshift rshift softplus
    logsigmoid gelu zeros_like ones_like full_like""".split()
)
"""What works entry by entry, beside the operators that torch tags as pointwise."""
_READ_NO_ENTRIES = frozenset("get new_ones new_zeros new_full new_tensor is_floating_point".split())


def written_out(seen: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Have `flex_attention` and `create_block_mask` make plain calls. `seen` is called for each attention."""

    def attention(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
        seen()
        return _attention(*args)

    return private.replacing_flex(attention, _mask, _blocks)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Sequence[Any], scale: float, kernel_options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and in base 2 the logarithm of each row's sum and its largest score."""
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False) if not q.is_meta else contextlib.nullcontext():
        scores = q.to(wide) @ k.to(wide).mT * scale
    places = _positions(scores.shape, q.device)
    *_, mask_mod = block_mask
    scores = torch.where(_entrywise(mask_mod, *places), _entrywise(score_mod, scores, *places), -math.inf)
    weights = private.safe_softmax(scores.expand(*q.shape[:3], k.shape[2]), -1)
    return weights.to(q.dtype) @ v, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _mask(function: Any, B: Any, H: Any, Q_LEN: Any, KV_LEN: Any, device: Any = None) -> Tensor:
    """As `create_mask`."""
    shape = (B or 1, H or 1, Q_LEN, KV_LEN)
    return _entrywise(function, *_positions(shape, device)).expand(shape)


def _blocks(counts: Tensor, columns: Tensor, width: Any = None) -> Tensor:
    """Ones at the first `counts` of the `columns` in each row."""
    listed = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
    hits = columns[..., None] == torch.arange(width or columns.shape[-1], device=columns.device)
    return (hits & listed[..., None]).any(-2).int()


def _positions(shape: Sequence[Any], device: Any) -> list[Tensor]:
    """The batch, head, query and key of each score."""
    lines = (torch.arange(n, device=device) for n in shape)
    return [line.view([-1 if j == k else 1 for j in range(4)]) for k, line in enumerate(lines)]


def _entrywise(function: Callable[..., Tensor], *arrays: Tensor) -> Tensor:
    with _Entrywise(arrays):
        return function(*arrays)


class _Entrywise(TorchFunctionMode):
    """Refuses any call that could treat an array of positions otherwise than it treats one position."""

    def __init__(self, arrays: Sequence[Tensor]) -> None:
        super().__init__()
        self._arrays = {id(x): x for x in arrays}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = func.__name__.strip("_")
        if name in _READ_NO_ENTRIES or not any(id(x) in self._arrays for x in private.tree_leaves((args, kwargs))):
            return result
        looks_up = name == "getitem" and id(args[0]) not in self._arrays
        if not (looks_up or _is_pointwise(name)) or not isinstance(result, Tensor) or result.dim() != 4:
            raise RewriteError(
                f"cannot capture flex_attention: its score or mask function calls {name} on more than one entry. "
                "Index a tensor with all its positions at once, as in bias[h, q, k]."
            )
        self._arrays[id(result)] = result
        return result


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    is_tagged = any(torch.Tag.pointwise in op.tags for op in overloads)
    # `max` and `min` are pointwise only with two operands, and otherwise lose an axis, which is refused.
    return is_tagged or name in _KEEP_ENTRIES
