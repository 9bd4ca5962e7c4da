"""Rounding weights to few bits: what that adds to the error, and the best widths for a budget."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from hypergraph.errors import RewriteError

Width: TypeAlias = int | str
"""The bits of a signed integer, or the name of an 8-bit float."""

INTEGERS = tuple(range(2, 17))
FLOATS = ("float8_e4m3fn", "float8_e5m2")
_PRIOR_PASSES = 4
"""How many backward passes the estimate for independent errors is worth."""
_CHUNK = 1 << 15
_BUCKETS = 4096


def checked(width: object) -> Width:
    name = str(width).removeprefix("torch.")
    if name not in (*map(str, INTEGERS), *FLOATS):
        raise RewriteError(f"a width is from 2 to 16 bits, or {' or '.join(FLOATS)}, not {width!r}")
    return name if name in FLOATS else int(name)


def bits_of(width: Width) -> int:
    return width if isinstance(width, int) else 8


def rounded(weight: Tensor, width: Width, group: int | None) -> Tensor:
    """To nearest, with one symmetric scale for each row, or for each `group` entries of a row."""
    if not weight.numel():
        return weight.clone()
    groups = _grouped(weight, group)
    nearest = _nearest(groups, _peaks(groups), width).view(_rows(weight).shape[0], -1)
    return nearest[:, : _rows(weight).shape[1]].reshape(weight.shape).to(weight.dtype)


def added_errors(
    weight: Tensor, gradients: Sequence[Tensor], widths: Sequence[Width], group: int | None
) -> dict[Width, float]:
    """What rounding a weight to each width adds to the squared relative error of the results.

    With errors `e` and a gradient `g` for each pass, `Σ g²e²` is a steady estimate, but holds only if the errors are
    independent. `(Σ ge)²` holds for any errors, but is one noisy sample for each pass. So the first is the prior, and
    the second corrects it: the mean of a variance's posterior.
    """
    if not gradients:
        return dict.fromkeys(widths, 0.0)
    rows = max(1, _CHUNK // _rows(weight).shape[1])
    independent, signed = torch.zeros(len(widths)).double(), torch.zeros(len(widths), len(gradients)).double()
    for part, *slopes in zip(*(torch.split(_rows(x), rows) for x in (weight, *gradients)), strict=True):
        groups = _grouped(part, group)
        peaks = _peaks(groups)
        errors = torch.stack([_nearest(groups, peaks, width).sub_(groups).flatten() for width in widths])
        passes = torch.stack([_grouped(x, group).flatten() for x in slopes]).to(errors.dtype)
        signed += (errors @ passes.T).cpu()
        independent += (errors.square_() @ passes.square_().sum(0)).cpu()
    trust = len(gradients) / (len(gradients) + _PRIOR_PASSES)
    return dict(zip(widths, torch.lerp(independent, signed.square().sum(1), trust).tolist(), strict=True))


def allocated(sizes: Mapping[str, int], errors: Mapping[str, Mapping[Width, float]], budget: float) -> dict[str, Width]:
    """One width for each weight, with the least sum of errors in at most `budget` bits.

    This is a knapsack with choices. It keeps the partial allocations that no other beats in both bits and error, and
    of those that are within a small fraction of the budget of each other, the one with the least error.
    """
    names = sorted(sizes, key=lambda name: -sizes[name])
    costs = {name: np.array([sizes[name] * bits_of(width) for width in errors[name]]) for name in names}
    reserved = sum(int(each.min()) for each in costs.values())
    spent, error, history = np.zeros(1, np.int64), np.zeros(1), []
    for name in names:
        reserved -= int(costs[name].min())
        spent, error = np.add.outer(spent, costs[name]).ravel(), np.add.outer(error, [*errors[name].values()]).ravel()
        kept = np.flatnonzero(spent + reserved <= budget)
        kept = kept[np.lexsort((error[kept], spent[kept]))]
        kept = kept[error[kept] < np.minimum.accumulate([math.inf, *error[kept]])[:-1]]
        if len(kept) > _BUCKETS:
            buckets = (spent[kept] - spent[kept[0]]) * _BUCKETS // (spent[kept[-1]] - spent[kept[0]])
            kept = kept[np.diff(buckets, append=math.inf) > 0]
        spent, error = spent[kept], error[kept]
        history.append(kept)
    chosen, at = {}, len(spent) - 1
    for name, kept in zip(reversed(names), reversed(history), strict=True):
        at, option = divmod(int(kept[at]), len(errors[name]))
        chosen[name] = list(errors[name])[option]
    return {name: chosen[name] for name in sizes}


def checked_widths(widths: Sequence[object]) -> list[Width]:
    if isinstance(widths, str) or not isinstance(widths, Sequence) or not widths:
        raise RewriteError(f"widths= takes a list of the widths to choose among, such as (4, 8), not {widths!r}")
    return list(dict.fromkeys(map(checked, widths)))


def _rows(weight: Tensor) -> Tensor:
    return weight.flatten(1) if weight.ndim > 1 else weight.reshape(1, -1)


def _grouped(weight: Tensor, group: int | None) -> Tensor:
    """A row for each scale. A last group that is short is filled up with zeros."""
    rows = _rows(weight if weight.dtype == torch.float64 else weight.float())
    if group is None or group >= rows.shape[1]:
        return rows
    return torch.nn.functional.pad(rows, (0, -rows.shape[1] % group)).reshape(-1, group)


def _peaks(groups: Tensor) -> Tensor:
    peaks = groups.abs().amax(1, keepdim=True)
    return torch.where(peaks > 0, peaks, 1)


def _largest(width: Width) -> float:
    return 2.0 ** (width - 1) - 1 if isinstance(width, int) else torch.finfo(getattr(torch, width)).max


def _nearest(groups: Tensor, peaks: Tensor, width: Width) -> Tensor:
    step = peaks / _largest(width)
    scaled = groups / step
    return (scaled.round_() if isinstance(width, int) else scaled.to(getattr(torch, width)).to(step.dtype)).mul_(step)
