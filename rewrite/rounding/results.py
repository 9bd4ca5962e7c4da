"""What `precision` answers."""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from hypergraph.errors import RewriteError
from hypergraph.formats.files import jsonable
from hypergraph.graph import Hypergraph, Origin
from hypergraph.wire import Wire
from rewrite.notebook import Figure, cell, drawn
from rewrite.rounding import quantising
from rewrite.rounding.quantising import Width
from rewrite.rounding.widening import relative_error

_LISTED = 8
_LINEAR = 0.05
"""Up to this error, a model is taken to be linear in the errors of its weights."""


@dataclass(frozen=True)
class Source:
    """An operation, and its share of the squared error. The shares of all sources add up to one."""

    origin: Origin
    dtype: str
    share: float
    wires: Mapping[Wire, float] = field(default_factory=dict, repr=False, compare=False)
    """The share of each of its edges."""

    def __str__(self) -> str:
        return f"{self.share:.1%} from {self.origin}, in {self.dtype}"


@dataclass(frozen=True)
class Overflow:
    """An operation whose results leave the range of their datatype, at `count` of `size` entries."""

    origin: Origin
    dtype: str
    kind: Literal["overflow", "underflow"]
    count: int
    size: int
    largest: float
    """The largest size that one of those entries should have."""
    wire: Wire = field(repr=False, compare=False)

    def __str__(self) -> str:
        limits = torch.finfo(getattr(torch, self.dtype))
        entries = f"{self.count:,} of {self.size:,} entries"
        if self.kind == "overflow":
            detail = f"{entries} pass its largest number, {limits.max:.5g}"
            detail += f", and go up to {self.largest:.3g}" if self.largest < math.inf else ""
        else:
            detail = f"{entries} are {self.largest:.3g} or less, below its least normal number, {limits.tiny:.3g}"
        return f"{self.origin} {self.kind}s {self.dtype}: {detail}"


@dataclass(frozen=True, eq=False, repr=False)
class Precision:
    """Estimates of a model's error in floats, on one example, against exact arithmetic on the same weights."""

    error: float
    """The root-mean-square error of the results, relative to their own root mean square."""
    first_order: float
    """The error that the sources add up to, if they are small and independent."""
    simulated: float
    """The error of one run with real rounding. It also holds bias, overflow and choices that rounding changes."""
    tolerance: dict[str, float]
    """`rtol` and `atol` for `torch.testing.assert_close`. It does not cover overflows."""
    sources: tuple[Source, ...]
    overflows: tuple[Overflow, ...]
    notes: tuple[str, ...]
    graph: Hypergraph
    _weights: Mapping[str, Tensor]
    _gradients: Mapping[str, Sequence[Tensor]]
    _run: Callable[[Mapping[str, Tensor]], Tensor]
    """The results on the example, with some weights changed."""
    _added: dict[tuple[str, int | None], dict[Width, float]] = field(default_factory=dict)

    @property
    def sizes(self) -> dict[str, int]:
        """The number of entries in each weight that `allocate` gives a width to: those of two or more axes."""
        return {name: weight.numel() for name, weight in self._weights.items() if weight.ndim > 1}

    def weight_errors(self, bits: Mapping[str, Width] | Width, *, group: int | None = None) -> dict[str, float]:
        """The error that rounding each weight would cause alone, largest first. These add as squares."""
        widths = self._widths(bits, group)
        errors = {name: self._squares(name, [width], group)[width] ** 0.5 for name, width in widths.items()}
        return dict(sorted(errors.items(), key=lambda item: -item[1]))

    def quantised(self, bits: Mapping[str, Width] | Width, *, group: int | None = None) -> float:
        """The error with these weights rounded to these widths, or with all of `sizes` rounded to one width.

        Rounding is to nearest, with one symmetric scale for each row, or for each `group` entries of a row.
        """
        return math.hypot(self.error, *self.weight_errors(bits, group=group).values())

    def allocate(
        self, mean_bits: float, *, group: int | None = None, widths: Sequence[Width] = quantising.INTEGERS
    ) -> dict[str, Width]:
        """The widths with the least error, among those that take at most `mean_bits` for each entry on average.

        Predictions are least sure at narrow widths. So where the error is large, the best widths with none below 3, 4
        and 5 bits are found too, and a run of each on the example decides.
        """
        choices, sizes = quantising.checked_widths(widths), self.sizes
        least = min(map(quantising.bits_of, choices))
        if not isinstance(mean_bits, int | float) or not mean_bits >= least:
            raise RewriteError(f"mean_bits must be at least the narrowest width, {least}, not {mean_bits!r}")
        _require_group(group)
        errors = {name: self._squares(name, choices, group) for name in sizes}
        budget = mean_bits * sum(sizes.values())
        found = [quantising.allocated(sizes, errors, budget)]
        if self.error < _LINEAR < self.quantised(found[0], group=group):
            for floor in (3, 4, 5):
                wide = [width for width in choices if quantising.bits_of(width) >= floor]
                if wide and min(map(quantising.bits_of, wide)) <= mean_bits:
                    narrowed = {name: {width: errors[name][width] for width in wide} for name in sizes}
                    found.append(quantising.allocated(sizes, narrowed, budget))
        distinct = [x for k, x in enumerate(found) if x not in found[:k]]
        if len(distinct) == 1:
            return found[0]
        truth = self._run({})
        return min(distinct, key=lambda bits: relative_error(self._run(self.rounded(bits, group=group)), truth))

    def rounded(self, bits: Mapping[str, Width] | Width, *, group: int | None = None) -> dict[str, Tensor]:
        """Those weights as they are when rounded, for `load_state_dict(..., strict=False)`."""
        widths = self._widths(bits, group)
        return {name: quantising.rounded(self._weights[name], width, group) for name, width in widths.items()}

    def _widths(self, bits: Mapping[str, Width] | Width, group: int | None) -> dict[str, Width]:
        _require_group(group)
        aliases, found = self.graph.meta.get("aliases", {}), dict[str, Width]()
        for given, width in (bits if isinstance(bits, Mapping) else dict.fromkeys(self.sizes, bits)).items():
            name = aliases.get(given, given)
            if name not in self._weights:
                close = difflib.get_close_matches(str(name), self._weights, 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise RewriteError(f"the model has no float parameter called {given!r}.{hint}")
            if found.setdefault(name, quantising.checked(width)) != quantising.checked(width):
                raise RewriteError(f"{given!r} is tied to another weight, so the two need one width")
        return found

    def _squares(self, name: str, widths: Sequence[Width], group: int | None) -> dict[Width, float]:
        known = self._added.setdefault((name, group), {})
        if new := [width for width in widths if width not in known]:
            known |= quantising.added_errors(self._weights[name], self._gradients.get(name, ()), new, group)
        return {width: known[width] for width in widths}

    def figures(self) -> list[Figure]:
        """The model, with each part shaded by its share of the error, and the overflows marked."""
        shares = {wire: share for source in self.sources for wire, share in source.wires.items()}
        return [Figure("shares of the error", self.graph, tuple(x.wire for x in self.overflows), shares)]

    def __str__(self) -> str:
        size = f"{self.error:.2g} of the results' size" if self.error < math.inf else "the results are not finite"
        tolerance = ", ".join(f"{name}={value:g}" for name, value in self.tolerance.items())
        lines = [f"estimated error: {size}", f"estimated tolerance: {tolerance}"]
        for title, items in (("Out of range", self.overflows), ("Sources", self.sources), ("Notes", self.notes)):
            if items:
                lines += [f"{title}:", *(f"  {item}" for item in items[:_LISTED])]
            if len(items) > _LISTED:
                lines.append(f"  and {len(items) - _LISTED} more")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Precision(estimated error {self.error:.2g}; {len(self.overflows)} operations out of range)"

    def _repr_html_(self) -> str:
        return cell(str(self), drawn(self.figures()))

    def to_json(self) -> dict[str, Any]:
        def row(item: Source | Overflow, *names: str) -> dict[str, Any]:
            return dataclasses.asdict(item.origin) | {name: jsonable(getattr(item, name)) for name in names}

        return {
            **{name: jsonable(getattr(self, name)) for name in ("error", "first_order", "simulated")},
            "tolerance": self.tolerance,
            "sources": [row(x, "dtype", "share") for x in self.sources],
            "overflows": [row(x, "dtype", "kind", "count", "size", "largest") for x in self.overflows],
            "notes": list(self.notes),
        }


def _require_group(group: object) -> None:
    if group is not None and (type(group) is not int or group < 1):
        raise RewriteError(f"group= takes the number of entries that share a scale, such as 128, not {group!r}")
