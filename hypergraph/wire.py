"""Wires, and arrays as wires seen through a reindexing."""

from __future__ import annotations

import dataclasses
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

from hypergraph.errors import AxisError
from hypergraph.index import (
    Atom,
    Index,
    Ix,
    Shape,
    Symbol,
    axis,
    exact_quotient,
    nonnegative,
    positions,
    product,
    substitute,
    symbols_of,
)
from hypergraph.ops import Carry, Op, Position, Scan, Type

T = TypeVar("T")

_interning = threading.RLock()


class Wire:
    """Result `port` of a hyperedge. Wires are interned: two with the same structure are one object.

    The first `batch_rank` axes of the edge are its *batch* axes: every operand and result starts with them, and the
    operator is repeated along them. The other axes are its *targets*. So `out[p] = op(a[p], b[p], ...)`,
    and as each operand is an `Array`, each is read through a reindexing of its own.
    """

    _interned: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Wire]] = weakref.WeakValueDictionary()

    op: Op
    operands: tuple[Array, ...]
    inputs: tuple[Wire, ...]
    """The wire of each operand."""
    batch_rank: int
    port: int
    ports: int
    shape: Shape
    dtype: str
    depth: int
    """The length of the longest path from a leaf."""
    varies: bool
    """Whether the value depends on an input, a weight or a draw."""
    digest: bytes
    """A hash of the whole computation up to here, the same in every process."""
    free: frozenset[Symbol]
    """The sizes and loop symbols that the value depends on. A `Carry` depends on its loop."""

    def __new__(cls, op: Op, operands: Sequence[Array] = (), batch_rank: int = 0, port: int = 0) -> Wire:
        key = (op, tuple(operands), batch_rank, port)
        self = cls._interned.get(key)
        if self is None:
            self = super().__new__(cls)
            self.op, self.operands, self.batch_rank, self.port = key
            self.inputs = tuple(x.wire for x in self.operands)
            self._derive()
            with _interning:  # Another thread may have made the same wire meanwhile.
                self = cls._interned.setdefault(key, self)
        return self

    def _derive(self) -> None:
        op, operands, batch_rank = self.op, self.operands, self.batch_rank
        batch = operands[0].shape[:batch_rank] if operands else ()
        if (
            len(batch) != batch_rank
            or (batch_rank and not op.broadcasts)
            or any(x.shape[:batch_rank] != batch for x in operands)
        ):
            raise AxisError(f"the operands of {op.label} do not share {batch_rank} batch axes")
        results = op.infer([Type(x.shape[batch_rank:], x.dtype) for x in operands])
        if not 0 <= self.port < len(results):
            raise AxisError(f"{op.label} has no result number {self.port}")
        self.ports, self.shape, self.dtype = len(results), batch + results[self.port].shape, results[self.port].dtype
        self.depth = max((x.wire.depth + 1 for x in operands), default=0)
        self.varies = op.variable or any(x.wire.varies for x in operands)
        free = [x.free for x in operands]
        if isinstance(op, Scan):
            free[op.carries :] = [symbols - op.symbols for symbols in free[op.carries :]]
            free.append(free_in((*op.lows, *op.highs)))
        elif isinstance(op, Carry):
            free.append(free_in((op.loop.ix,)))
        self.free = free_in(self.shape).union(*free)
        text = (
            f"({_text(op)},{batch_rank},{self.port},({','.join(_reading(x.index, x.shape) for x in operands)}))".encode(
                errors="surrogatepass"
            )
        )
        self.digest = hashlib.blake2b(text + b"".join(x.wire.digest for x in operands), digest_size=20).digest()

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def degree(self) -> int:
        """Another name for `batch_rank`."""
        return self.batch_rank

    @property
    def targets(self) -> Shape:
        """The target axes of the first operand."""
        return self.operands[0].shape[self.batch_rank :] if self.operands else ()

    @property
    def is_pointwise(self) -> bool:
        """Whether each entry is arithmetic on one entry of each operand: a map, a cast or a plain product."""
        return self.op.entrywise and not self.targets

    @property
    def in_loop(self) -> bool:
        """Whether the value depends on the step of a loop."""
        return any(s.kind == "loop" for s in self.free)

    @property
    def array(self) -> Array:
        """The whole wire, through the identity reindexing."""
        return Array(self, positions(self.shape), self.shape)

    def sibling(self, port: int) -> Wire:
        """Another result of the same edge."""
        return Wire(self.op, self.operands, self.batch_rank, port)

    def with_inputs(self, wires: Iterable[Wire]) -> Wire:
        """The same edge, reading other wires of the same types in the same way."""
        operands = [Array(w, x.index, x.shape) for w, x in zip(wires, self.operands, strict=True)]
        return Wire(self.op, operands, self.batch_rank, self.port)

    def __copy__(self) -> Wire:
        return self

    def __deepcopy__(self, memo: object) -> Wire:
        return self

    def __repr__(self) -> str:
        return f"<{self.op.label} {self.dtype}{list(self.shape)} #{self.digest.hex()[:6]}>"


@dataclass(frozen=True, slots=True)
class Array:
    """`wire`, read through a reindexing: the entry at `p` is `wire[index(p)]`.

    `index` is written in `positions(shape)`. Transposes, slices, broadcasts, reshapes, rolls and windows
    change only the reindexing, so none of them is an edge.
    """

    wire: Wire
    index: Shape
    shape: Shape

    @property
    def dtype(self) -> str:
        return self.wire.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def free(self) -> frozenset[Symbol]:
        return self.wire.free | free_in(self.index + self.shape)

    @property
    def is_whole(self) -> bool:
        return self.shape == self.wire.shape and self.index == positions(self.shape)

    def uses(self, number: int) -> bool:
        """Whether the entries can vary along an axis. If not, the axis is a broadcast."""
        position = axis(number, self.shape[number])
        return any(position in symbols_of(x) for x in self.index)

    def at(self, point: Sequence[Ix]) -> Shape:
        """Where in the wire the entry at `point` lies."""
        return _composed(self.index, self.shape, tuple(point))

    def reindex(self, shape: Sequence[Ix], point: Sequence[Ix] | Callable[..., Sequence[Ix]]) -> Array:
        """The array of `shape` whose entry at `p` is this one's at `point`, given in or as a function of `p`."""
        shape = tuple(shape)
        return Array(self.wire, self.at(point(*positions(shape)) if callable(point) else point), shape)

    def over(self, source: Array) -> Array:
        """This reindexing, applied to `source` in the place of the wire."""
        return Array(source.wire, source.at(self.index), self.shape)

    def permute(self, order: Sequence[int]) -> Array:
        order = [k % self.rank for k in order]
        return self.reindex([self.shape[k] for k in order], lambda *p: [p[order.index(k)] for k in range(self.rank)])

    def move(self, source: int, destination: int) -> Array:
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.permute(order)

    def narrow(self, number: int, start: Ix, length: Ix, step: Ix = 1) -> Array:
        k = number % self.rank
        shape = (*self.shape[:k], length, *self.shape[k + 1 :])
        return self.reindex(shape, lambda *p: (*p[:k], start + step * p[k], *p[k + 1 :]))

    def select(self, number: int, position: Ix) -> Array:
        k = number % self.rank
        return self.reindex(self.shape[:k] + self.shape[k + 1 :], lambda *p: (*p[:k], position, *p[k:]))

    def insert(self, number: int, extent: Ix = 1) -> Array:
        """Broadcast along a new axis, which gets this number."""
        k = number % (self.rank + 1)
        return self.reindex((*self.shape[:k], extent, *self.shape[k:]), lambda *p: p[:k] + p[k + 1 :])

    def expand(self, shape: Sequence[Ix]) -> Array:
        """Broadcast, as numpy does."""
        shape = tuple(shape)
        if shape == self.shape:
            return self
        extra = len(shape) - self.rank
        if extra < 0 or any(n not in (1, m) for n, m in zip(self.shape, shape[extra:], strict=True)):
            raise AxisError(f"cannot broadcast {list(self.shape)} to {list(shape)}")
        return self.reindex(shape, lambda *p: [0 if n == 1 else i for n, i in zip(self.shape, p[extra:], strict=True)])

    def reshape(self, shape: Sequence[Ix]) -> Array:
        shape = tuple(shape)
        return self.reindex(shape, _reshaping(self.shape, shape))

    def in_bounds(self) -> bool:
        """Whether every read certainly lies inside the wire."""
        if len(self.index) != len(self.wire.shape) or not all(nonnegative(n) for n in self.shape):
            return False
        own = {axis(k, n) for k, n in enumerate(self.shape)}
        if any(s.kind in ("axis", "local") and s not in own for x in self.index for s in symbols_of(x)):
            return False
        if isinstance(self.wire.op, Position) or 0 in self.shape:
            return True
        return all(nonnegative(x) and nonnegative(n - 1 - x) for x, n in zip(self.index, self.wire.shape, strict=True))

    def __repr__(self) -> str:
        return f"{self.wire}{list(self.index)} as {list(self.shape)}"


@lru_cache(1 << 12)
def _reshaping(old: Shape, shape: Shape) -> Shape:
    """Where each entry of `shape` lies in `old`."""
    if product(shape) != product(old):
        raise AxisError(f"cannot reshape {list(old)} to {list(shape)}")
    if product(shape) == 0:
        return (0,) * len(old)
    new = list(zip(positions(shape), shape, strict=True))
    point: list[Ix] = []
    group: list[Ix] = []
    flat: Ix = 0
    covered: Ix = 1
    # Axes are matched in the smallest groups of equal size, which keeps the expressions short.
    for extent in old:
        group.append(extent)
        while new and exact_quotient(covered, product(group)) is None:
            position, n = new.pop(0)
            flat, covered = flat * n + position, covered * n
        if covered == product(group):
            point += unflatten(flat, group)
            group, flat, covered = [], 0, 1
    return (*point, *unflatten(flat, group))


@lru_cache(1 << 15)
def _composed(index: Shape, shape: Shape, point: Shape) -> Shape:
    values = {axis(k, n): p for k, (n, p) in enumerate(zip(shape, point, strict=True))}
    return tuple(substitute(x, values) for x in index)


def unflatten(flat: Ix, shape: Sequence[Ix]) -> list[Ix]:
    """The point of `shape` that comes at `flat` in row-major order."""
    above = [0, *(flat // product(shape[k + 1 :]) for k in range(len(shape)))]
    return [above[k + 1] - above[k] * extent for k, extent in enumerate(shape)]


@lru_cache(1 << 14)
def free_in(expressions: Shape) -> frozenset[Symbol]:
    """The sizes and loop symbols in some expressions, and in the bounds of those symbols."""
    found = {s for x in expressions for s in symbols_of(x) if s.kind != "axis"}
    return frozenset(found).union(*(free_in((*s.lows, *s.highs)) for s in found if s.kind == "loop"))


def ordered(roots: Iterable[T], needs: Callable[[T], Sequence[T]]) -> Iterator[T]:
    """Each wire, or other node, once and after those that it needs."""
    seen: set[T] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        wire, ready = stack.pop()
        if ready:
            yield wire
        elif wire not in seen:
            seen.add(wire)
            stack.append((wire, True))
            stack += [(w, False) for w in reversed(needs(wire))]


def walk(roots: Iterable[Wire], stop: Callable[[Wire], bool] = lambda _: False) -> Iterator[Wire]:
    """Each wire that the roots need, once, inputs first. A wire at which to `stop` is given without its inputs."""
    return ordered(roots, lambda w: () if stop(w) else w.inputs)


def children(wire: Wire) -> tuple[Wire, ...]:
    """The inputs of a wire, if a scan counts as one edge that reads what its body takes from outside."""
    if not isinstance(wire.op, Scan):
        return wire.inputs
    outside = frozenset(s for s in wire.free if s.kind == "loop")

    def is_outer(w: Wire) -> bool:
        return all(s.kind != "loop" or s in outside for s in w.free)

    return tuple(w for w in walk(wire.inputs, is_outer) if is_outer(w))


def replace(roots: Sequence[Wire], change: Mapping[Wire, Wire]) -> dict[Wire, Wire]:
    """The image of every wire under the roots, when some are swapped for others of their type."""
    image: dict[Wire, Wire] = {}
    for wire in walk(roots, change.__contains__):
        inputs = () if wire in change else tuple(image[w] for w in wire.inputs)
        image[wire] = change.get(wire) or (wire if inputs == wire.inputs else wire.with_inputs(inputs))
    return image


@lru_cache(1 << 14)
def _reading(index: Shape, shape: Shape) -> str:
    return _text((index, shape))


def _text(value: Any) -> str:
    if isinstance(value, Index | Atom):
        return value.key
    if isinstance(value, tuple | list):
        return f"({','.join(map(_text, value))})"
    if dataclasses.is_dataclass(value):
        return type(value).__name__ + _text([getattr(value, f.name) for f in dataclasses.fields(value) if f.compare])
    return repr(value)
