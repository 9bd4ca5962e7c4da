"""What a wire of a term holds while its graph is built, and how an operator reads it through a weave."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hypergraph import build as b
from hypergraph.errors import AxisError
from hypergraph.exact import Exact
from hypergraph.index import Ix, Shape, axis, bounds, linear_in, nonnegative, positions, substitute
from hypergraph.terms.term import Weave
from hypergraph.wire import Array


@dataclass(frozen=True)
class Value:
    """One array, or the two parts of a complex one. An entry is *empty* unless all of `filled` hold there.

    Padding and sparse axes make empty entries. Pointwise operators keep them empty, and reductions skip them.
    """

    parts: tuple[Array, ...]
    filled: tuple[Array, ...] = ()
    zeroed: bool = False
    """Whether the empty entries are known to hold zero."""

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape

    def viewed(self, view: Callable[[Array], Array]) -> Value:
        return Value(tuple(map(view, self.parts)), tuple(map(view, self.filled)), self.zeroed)

    def dense(self, empty: Exact | int = 0, masks: Sequence[Array] | None = None) -> tuple[Array, ...]:
        """The parts, with `empty` wherever one of the masks is false."""
        masks = self.filled if masks is None else masks
        if not masks or (self.zeroed and empty == 0):
            return self.parts
        mask = b.pointwise("and", *masks) if len(masks) > 1 else masks[0]
        return tuple(b.where(mask, x, empty) for x in self.parts)


def read(value: Value, weave: Weave, batch: Shape, point: Sequence[Ix]) -> Value:
    """An operand with the axes `batch` and then its targets. `point` is where its own batch axes are read."""
    lead = len(value.shape) - len(weave.axes)
    shape = (*batch, *(value.shape[lead + k] for k in weave.targets))
    at = positions(shape)
    places = dict(zip((*weave.batch, *weave.targets), (*point, *at[len(batch) :]), strict=True))
    index = [*at[:lead], *(places[k] for k in range(len(weave.axes)))]
    inside: list[Array] = []
    for k, (x, extent) in enumerate(zip(index, value.shape, strict=True)):
        beyond = [over for over in (-x, x + 1 - extent) if 0 not in shape and not nonnegative(-over)]
        if beyond and not weave.padded:
            raise AxisError(f"position {x} may lie outside axis {weave.axes[k - lead].name!r} of size {extent}")
        if beyond:
            before, after = (_most(over, batch) if over in beyond else 0 for over in (-x, x + 1 - extent))
            inside += [b.holds(shape, -over) for over in beyond]
            value, index[k] = _padded(value, k, before, after), x + before
    value = value.viewed(lambda x: x.reindex(shape, index))
    return Value(value.parts, (*value.filled, *inside), value.zeroed)


def _padded(value: Value, number: int, before: Ix, after: Ix) -> Value:
    padded = value.viewed(lambda x: b.pad(x, number, before, after))
    return Value(padded.parts, padded.filled, value.zeroed or not value.filled)


def _most(x: Ix, shape: Shape) -> Ix:
    """A size that `x` does not exceed at any position in `shape`."""
    for k, extent in enumerate(shape):
        line = linear_in(x, axis(k, extent))
        if line is None:
            raise AxisError(f"a reindexing that pads must be affine, which {x} is not")
        x = substitute(x, {axis(k, extent): extent - 1 if nonnegative(line[0]) else 0})
    if math.isfinite(most := bounds(x)[1]):
        return int(most)
    if not nonnegative(x):
        raise AxisError(f"the padding is {x}, which may be negative; give values for its sizes")
    return x
